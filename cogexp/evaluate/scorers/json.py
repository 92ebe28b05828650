"""Extraction: the whole reply is JSON, and equals the answer whatever the order of its keys."""

import json
from collections import Counter
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

from cogexp.evaluate.grammar import ANY_ORDER, json_grammar
from cogexp.evaluate.scorers import Attempt, Mark, Scorer
from cogexp.evaluate.tool_calls.calls import STRICT_JSON, same_json, show

_NOT_JSON = object()
_MOST_KEYS = 64  # an object with more uses its keys as data
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", type(None): "null"}


class Json(Scorer):
    metrics = ("json_match", "json_field_f1", "json_valid")

    def mark(self, attempt: Attempt) -> Mark:
        given, due = _parsed(attempt.reply), _parsed(attempt.expected)
        if due is _NOT_JSON:
            return Mark({}, reason="the expected answer is not JSON")
        valid, right = given is not _NOT_JSON, same_json(given, due)
        ours, theirs = (x if isinstance(x, dict) else {} for x in (given, due))
        fields = {
            key: key in ours and key in theirs and same_json(ours[key], theirs[key])
            for key in theirs | ours
        }
        wrong = ", ".join(show(key) for key, same in fields.items() if not same)
        reason = f"it differs in {wrong}" if wrong else None
        values = {
            "json_match": right,
            "json_field_f1": valid and _f1(given, due),
            "json_valid": valid,
        }
        return Mark(values, right, reason if valid else "it is not valid JSON", {"fields": fields})

    def grammar(self) -> str | None:
        values = [value for value in map(_parsed, self.task.answers) if value is not _NOT_JSON]
        spread = any("\n" in text for text in self.task.answers)
        return json_grammar(_schema(values), spread) if values else None


def _parsed(text: str) -> Any:
    try:
        return STRICT_JSON.decode(text)
    except (ValueError, RecursionError):
        return _NOT_JSON


def _f1(given: Any, due: Any) -> float:
    ours, theirs = Counter(_leaves(given, ())), Counter(_leaves(due, ()))
    if not ours and not theirs:
        return float(same_json(given, due))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
    """Each plain value with the keys that lead to it. A list's order does not count."""
    if isinstance(value, dict) and (value or not path):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list) and (value or not path):
        for item in value:
            yield from _leaves(item, (*path, "[]"))
    else:
        yield (
            path,
            isinstance(value, bool),
            json.dumps(value) if isinstance(value, dict | list) else value,
        )


def _schema(values: list[Any]) -> dict[str, Any]:
    """The shape that all these values have."""
    plain = {_TYPES[type(value)] for value in values if type(value) in _TYPES}
    options: list[dict[str, Any]] = [{"type": kind} for kind in sorted(plain)]
    if lists := [value for value in values if isinstance(value, list)]:
        options.append({"type": "array", "items": _schema([x for items in lists for x in items])})
    if objects := [value for value in values if isinstance(value, dict)]:
        options.append(_object_schema(objects))
    return options[0] if len(options) == 1 else {"anyOf": options}


def _object_schema(objects: list[dict[str, Any]]) -> dict[str, Any]:
    counts = Counter(key for item in objects for key in item)
    if len(counts) > _MOST_KEYS:
        return {"type": "object"}
    order = TopologicalSorter(dict.fromkeys(counts, ()))
    for first, second in sorted({pair for item in objects for pair in pairwise(item)}):
        order.add(second, first)
    try:
        keys, fixed = list(order.static_order()), True
    except CycleError:  # the answers write them now in one order and now in another
        keys, fixed = list(counts), False
    return {
        "type": "object",
        "properties": {key: _schema([x[key] for x in objects if key in x]) for key in keys},
        "required": [key for key in keys if counts[key] == len(objects)],
        ANY_ORDER: not fixed,
    }
