"""Reading tool calls from a reply in any dialect: strictly, as a client does, and leniently.

A reader takes the text between a call's tags, and the tools' schemas. It gives the name and the
arguments of each call there, or raises ValueError.
"""

import ast
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from cogexp.runtime.chat.renderer import without_thoughts

Pairs = list[tuple[str, Any]]
Schemas = dict[str, dict[str, Any]]  # the JSON schema of each tool's arguments, by its name

_GEMMA_PART = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*([^\s{}\[\],:<"]+)(?=:)', re.DOTALL)

NAME_KEYS = ("tool", "name", "function")
ARGUMENT_KEYS = ("args", "arguments", "parameters")


def _matched(pattern: str, text: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text, re.DOTALL):
        return match
    raise ValueError("it is not in the template's form")


def _untyped(whole: str, pair: str) -> Callable[[str, Schemas], Pairs]:
    """For forms that write text without quotes, so that only the schema tells "7" from 7."""

    def read(body: str, schemas: Schemas) -> Pairs:
        name, rest = _matched(whole, body).groups()
        _matched(r"\s*", re.sub(pair, "", rest, flags=re.DOTALL))
        declared = schemas.get(name, {}).get("properties", {})
        found = re.findall(pair, rest, re.DOTALL)
        return [(name, {key: _typed(text, declared.get(key)) for key, text in found})]

    return read


def _typed(text: str, schema: Any) -> Any:
    if not (isinstance(schema, dict) and schema.get("type") == "string"):
        with suppress(ValueError):  # then it is text after all
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text


def _mistral(body: str, _: Schemas) -> Pairs:
    name, arguments = _matched(r"(.+?)\[ARGS\](.*)", body).groups()
    return [(name, json.loads(arguments))]


def _gemma(body: str, _: Schemas) -> Pairs:
    """JSON with bare keys, and a token in place of quotes."""
    name, arguments = _matched(r"call:([^{]+)(\{.*\})", body).groups()
    return [(name, json.loads(_GEMMA_PART.sub(lambda m: json.dumps(m[2] or m[1]), arguments)))]


def _python(body: str, _: Schemas) -> Pairs:
    """Calls with keyword arguments, in a list or on a line each. Nothing is run."""
    try:
        statements = ast.parse(body).body
    except (SyntaxError, MemoryError) as error:
        raise ValueError("it is not Python's syntax") from error
    nodes = [getattr(statement, "value", None) for statement in statements]
    if len(nodes) == 1 and isinstance(nodes[0], ast.List):
        nodes = list(nodes[0].elts)
    calls: Pairs = []
    for node in nodes:
        if not isinstance(node, ast.Call) or node.args or not all(k.arg for k in node.keywords):
            raise ValueError("it is not a call with named arguments")
        calls.append((ast.unparse(node.func), {k.arg: _value(k.value) for k in node.keywords}))
    return calls


def _value(node: ast.expr | None) -> Any:
    if isinstance(node, ast.List | ast.Tuple):
        return [_value(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        return {str(_value(k)): _value(v) for k, v in zip(node.keys, node.values, strict=True)}
    if isinstance(node, ast.UnaryOp | ast.Constant | ast.Name):
        value = json.loads(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)
        if isinstance(value, str | int | float | None):
            return value
    raise ValueError("an argument is not a plain value")


# Each one's opening tag, closing tag and reader.
DIALECTS: dict[str, tuple[str, str, Callable[[str, Schemas], Pairs]]] = {
    "qwen_xml": (
        "<tool_call>",
        "</tool_call>",
        _untyped(
            r"<function=([^>]+)>(.*)</function>", r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"
        ),
    ),
    "glm": (
        "<tool_call>",
        "</tool_call>",
        _untyped(r"([^<\s]+)(.*)", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
    ),
    "mistral": ("[TOOL_CALLS]", "", _mistral),
    "gemma4": ("<|tool_call>", "<tool_call|>", _gemma),
    "lfm2": ("<|tool_call_start|>", "<|tool_call_end|>", _python),
    "olmo3": ("<function_calls>", "</function_calls>", _python),
}


# Some templates open the thoughts themselves, in the prompt.


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")


STRICT_JSON = json.JSONDecoder(parse_constant=_refuse_constant)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


class Malformed(Exception):
    """A reply starts a call, and no client could read it."""


@dataclass(frozen=True)
class CallFormat:
    """How a prompt or a template asks for calls. With no `opening`, they are the whole reply."""

    name_key: str = "name"
    arguments_key: str = "arguments"
    opening: str = ""  # such as "<tool_call>"; ordinary text may come before it
    closing: str = ""
    listed: bool = False  # the calls are one JSON list, instead of following each other
    padding: str = ""  # the white space that the template puts inside the tags
    dialect: str = ""  # a key of DIALECTS, where the tags hold no JSON object

    def write(self, calls: Sequence[Call]) -> str:
        """Always as JSON, which for a dialect only shows the calls to a reader."""
        objects = [{self.name_key: call.name, self.arguments_key: call.arguments} for call in calls]
        values: list[Any] = [objects] if self.listed else objects
        texts = [json.dumps(value, ensure_ascii=False) for value in values]
        pad = self.padding
        return "\n".join(f"{self.opening}{pad}{text}{pad}{self.closing}".strip() for text in texts)

    def read_json(self, reply: str, schemas: Schemas | None = None) -> list[Any]:
        """The JSON of each call in a reply, or nothing if it holds only text."""
        text = without_thoughts(reply).strip()
        if not (self.opening in text if self.opening else text.startswith(("{", "["))):
            return []
        rest, values = text[text.index(self.opening) :], list[Any]()
        while rest:
            if not rest.startswith(self.opening or ("{", "[")) or (self.listed and values):
                raise Malformed("text follows the call")
            rest = rest.removeprefix(self.opening).lstrip()
            found, end = (
                self._read_dialect(rest, schemas or {}) if self.dialect else self._read(rest)
            )
            rest = rest[end:].lstrip()
            if not rest.startswith(self.closing):
                raise Malformed(f"{self.closing} does not follow the call")
            rest = rest.removeprefix(self.closing).lstrip()
            values += found
        return values

    def _read(self, text: str) -> tuple[list[Any], int]:
        """The calls at the start of `text`, and where they end."""
        try:
            value, end = STRICT_JSON.raw_decode(text)
        except (ValueError, RecursionError) as error:
            raise Malformed(f"not valid JSON: {getattr(error, 'msg', error)}") from error
        if isinstance(value, list) != self.listed:
            raise Malformed(f"the calls must {'' if self.listed else 'not '}be one JSON list")
        return value if self.listed else [value], end

    def _read_dialect(self, text: str, schemas: Schemas) -> tuple[list[Any], int]:
        body = text.partition(self.closing or self.opening)[0]
        try:
            pairs = DIALECTS[self.dialect][2](body.strip(), schemas)
        except (ValueError, RecursionError) as error:
            raise Malformed(f"the call cannot be read: {getattr(error, 'msg', error)}") from error
        return [{self.name_key: name, self.arguments_key: given} for name, given in pairs], len(
            body
        )

    def as_call(self, value: Any) -> Call | None:
        if not isinstance(value, dict):
            return None
        name, arguments = value.get(self.name_key), value.get(self.arguments_key)
        if isinstance(name, str) and isinstance(arguments, dict):
            return Call(name, arguments)
        return None


def json_values(text: str) -> Iterator[tuple[Any, int, int]]:
    """Each outermost JSON object in a text, with where it starts and ends."""
    start = text.find("{")
    while start >= 0:
        try:
            value, end = STRICT_JSON.raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
        else:
            yield value, start, end
        start = text.find("{", end)


def find_calls(reply: str, known: Collection[str]) -> list[Call]:
    """Calls in any common shape, anywhere in a reply: between tags, in a fence, or amid text."""
    values = json_values(without_thoughts(reply))
    return [call for value, _, _ in values for call in _calls_in(value, known)]


def _calls_in(value: Any, known: Collection[str]) -> list[Call]:
    if not isinstance(value, dict):
        return []
    if isinstance(value.get("tool_calls"), list):
        return [call for item in value["tool_calls"] for call in _calls_in(item, known)]
    if isinstance(value.get("function"), dict):
        return _calls_in(value["function"], known)
    name = next((value[key] for key in NAME_KEYS if isinstance(value.get(key), str)), None)
    # Without arguments, {"name": "Ada"} is just data, unless there is such a tool.
    absent: Any = {} if name in known else None
    arguments = next((value[key] for key in ARGUMENT_KEYS if key in value), absent)
    if isinstance(arguments, str):
        arguments = next((found for found, _, _ in json_values(arguments)), None)
    return [Call(name, arguments)] if name is not None and isinstance(arguments, dict) else []


def same_json(first: Any, second: Any) -> bool:
    """Equality as in JSON: 1 equals 1.0, and true is not 1."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_json(first[k], second[k]) for k in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_json, first, second))
    return isinstance(first, bool) == isinstance(second, bool) and bool(first == second)


def show(value: Any, longest: int = 60) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= longest else text[: longest - 1] + "…"
