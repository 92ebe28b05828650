"""Files of the Berkeley Function Calling Leaderboard, and its rules for an accepted answer.

An answer lists the accepted values of each argument. Among them, "" means that the argument
may be left out.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cogexp.core.errors import DataError, first_line
from cogexp.evaluate.cases import Case, Expected, schemas_of
from cogexp.evaluate.tool_calls.calls import Call, show

_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
_NUMBER_KINDS = {"integer": int, "number": float}
_IGNORED_IN_TEXT = re.compile(r"[ ,./\-_*^]")
_NOT_SCORED = ("_java", "_multi_turn", "_live_relevance", "_memory", "_web_search", "_format_")


@dataclass(frozen=True)
class Accepted(Expected):
    """`call` is one right call among those that `options` allow."""

    options: dict[str, list[Any]]
    schema: dict[str, Any]

    def fault(self, arguments: dict[str, Any]) -> str | None:
        declared = self.schema.get("properties", {})
        needed = [key for key, values in self.options.items() if "" not in values]
        for key in [*self.schema.get("required", []), *needed]:
            if key not in arguments:
                return f"{show(key)} is missing"
        for key, value in arguments.items():
            if key not in self.options or key not in declared:
                return f"{show(key)} is not expected"
            whole_for_real = type(value) is int and declared[key].get("type") == "number"
            schema = {} if whole_for_real else declared[key]
            if not any(_alike(value, option, schema) for option in self.options[key]):
                return f"{show(key)} is {show(value)}, not one of {show(self.options[key])}"
        return None


def _alike(value: Any, option: Any, schema: dict[str, Any]) -> bool:
    if isinstance(option, str):
        omission = option == "" and schema.get("type", "string") != "string"
        return isinstance(value, str) and not omission and _bare(value) == _bare(option)
    if isinstance(option, list):
        items = schema.get("items", {})
        return (
            isinstance(value, list)
            and len(value) == len(option)
            and all(_alike(item, wanted, items) for item, wanted in zip(value, option, strict=True))
        )
    if isinstance(option, dict):
        return isinstance(value, dict) and _alike_object(value, option)
    if isinstance(value, bool) != isinstance(option, bool) or value != option:
        return False
    kind = _NUMBER_KINDS.get(schema.get("type", ""))
    return kind is None or type(value) in (kind, type(option))


def _alike_object(value: dict[str, Any], option: dict[str, Any]) -> bool:
    choices = {key: _listed(values) for key, values in option.items()}
    return value.keys() <= choices.keys() and all(
        any(_alike(value[key], item, {}) for item in values) if key in value else "" in values
        for key, values in choices.items()
    )


def _listed(values: Any) -> list[Any]:
    return values if isinstance(values, list) else [values]


def _bare(text: str) -> str:
    return _IGNORED_IN_TEXT.sub("", text).lower().replace("'", '"')


def _one_of(option: Any) -> Any:
    """One value that an option accepts."""
    if isinstance(option, list):
        return [_one_of(item) for item in option]
    if not isinstance(option, dict):
        return option
    given = {key: [v for v in _listed(values) if v != ""] for key, values in option.items()}
    return {key: _one_of(values[0]) for key, values in given.items() if values}


def json_schema(schema: Any) -> Any:
    """BFCL's schemas name Python's types."""
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    if result.get("type") == "any":
        del result["type"]
    elif isinstance(result.get("type"), str):
        result["type"] = _JSON_TYPES.get(result["type"], result["type"])
    if "items" in result:
        result["items"] = json_schema(result["items"])
    if isinstance(result.get("properties"), dict):
        result["properties"] = {key: json_schema(v) for key, v in result["properties"].items()}
    return result


def is_bfcl(path: Path) -> bool:
    with path.open("rb") as file:
        line = file.readline(10_000_000)
    try:
        row = json.loads(line)
    except ValueError:  # not JSON Lines, which the reader of chats can cope with or explain
        return False
    return isinstance(row, dict) and {"question", "function"} <= row.keys()


def read_bfcl(path: Path) -> list[Case]:
    if any(word in path.name for word in _NOT_SCORED):
        raise DataError(
            f"{path}: of BFCL's categories, cogexp scores the single-turn Python ones: "
            "simple, multiple, parallel and irrelevance."
        )
    rows = list(_rows(path))
    answers_path = path.parent / "possible_answer" / path.name
    no_calls = all("irrelevance" in str(row.get("id")) for _, row in rows)
    if not no_calls and not answers_path.is_file():
        raise DataError(f"{path} needs its accepted answers, which BFCL keeps in {answers_path}.")
    answers = {} if no_calls else {row.get("id"): row for _, row in _rows(answers_path)}
    cases = []
    for number, row in rows:
        source = f"{path.name}, row {number}"
        if not no_calls and row.get("id") not in answers:
            raise DataError(f"{source}: {answers_path} has no answer for {show(row.get('id'))}.")
        try:
            truth = [] if no_calls else answers[row["id"]]["ground_truth"]
            cases.append(_case(row, truth, source))
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise DataError(f"{source} or its answer is not in BFCL's form: {error!r}") from error
    return cases


def _case(row: dict[str, Any], truth: list[dict[str, Any]], source: str) -> Case:
    tools = [
        {"type": "function", "function": {**item, "parameters": json_schema(item["parameters"])}}
        for item in row["function"]
    ]
    schemas = schemas_of(tools)
    expected = [
        Accepted(Call(name, _one_of(options)), options, schemas[name])
        for call in truth
        for name, options in call.items()
    ]
    messages = [{"role": m["role"], "content": m["content"]} for m in row["question"][0]]
    return Case(str(row["id"]), messages, tools, expected, schemas, source=source)


def _rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError as error:
            raise DataError(f"{path}, row {number} is not JSON: {first_line(error)}") from error
        if not isinstance(row, dict):
            raise DataError(f"{path}, row {number} is not a JSON object.")
        yield number, row
