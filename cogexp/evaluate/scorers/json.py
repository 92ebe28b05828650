"""Extraction: the whole reply is JSON, and equals the answer whatever the order of its keys."""

from collections import Counter
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

from cogexp.evaluate.grammar import ANY_ORDER, json_grammar
from cogexp.evaluate.scorers.base import Attempt, Mark, Scorer, f1_of
from cogexp.evaluate.tool_calls.calls import STRICT_JSON, same_json, show

_NOT_JSON = object()
_MOST_KEYS = 64  # an object with more uses its keys as data
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", type(None): "null"}


class Json(Scorer):
    metrics = ("json_match", "json_field_f1", "json_valid")

    def mark(self, attempt: Attempt) -> Mark:
        given, due = parsed(attempt.reply), parsed(attempt.expected)
        if due is _NOT_JSON and attempt.reply != attempt.expected:
            return self.unmarked("the expected answer is not JSON")
        valid, right = given is not _NOT_JSON, same_json(given, due)
        ours, theirs = fields_of(given), fields_of(due)
        fields = {
            key: key in ours and key in theirs and same_json(ours[key], theirs[key])
            for key in theirs | ours
        }
        wrong = ", ".join(show(key) for key, same in fields.items() if not same)
        reason = f"it differs in {wrong}" if wrong else None
        found, wanted = Counter(_leaves(given, ())), Counter(_leaves(due, ()))
        counts = [(found & wanted).total(), (found - wanted).total() + (wanted - found).total()]
        f1 = (valid or right) and f1_of(*counts)
        return Mark(
            {"json_match": right, "json_field_f1": f1, "json_valid": valid},
            right,
            reason if valid or right else "it is not valid JSON",
            {"fields": fields},
            {"json_field_f1": {"": counts}},
        )

    def grammar(self) -> str | None:
        values = [value for value in map(parsed, self.task.answers) if value is not _NOT_JSON]
        spread = any("\n" in text for text in self.task.answers)
        return json_grammar(_schema(values), spread) if values else None


def parsed(text: str) -> Any:
    try:
        return STRICT_JSON.decode(text)
    except (ValueError, RecursionError):
        return _NOT_JSON


def fields_of(value: Any) -> dict[str, Any]:
    """Those of an object inside another are named by their path, as in ticket.urgent."""
    fields: dict[str, Any] = {}
    for key, item in value.items() if isinstance(value, dict) else ():
        fields |= {f"{key}.{name}": x for name, x in fields_of(item).items()} or {key: item}
    return fields


def is_filled(value: Any) -> bool:
    return value not in (None, "", [], {}, _NOT_JSON)


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
    """Each plain value with the keys that lead to it. A list's order does not count.

    Nor does an empty value: where most are, a reply that finds nothing would be mostly right.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, (*path, "[]"))
    elif is_filled(value):
        yield path, isinstance(value, bool), value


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
