"""Judging a reply, step by step."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cogexp.core.results import NO_CALL
from cogexp.evaluate.cases import Case, Expected
from cogexp.evaluate.tool_calls.calls import (
    Call,
    CallFormat,
    Malformed,
    find_calls,
    show,
    without_thoughts,
)
from cogexp.runtime.chat.renderer import is_still_thinking


@dataclass(frozen=True)
class Verdict:
    failed_step: str | None = None
    reason: str | None = None
    lenient: bool = True  # right, once calls in any format are read

    @property
    def correct(self) -> bool:
        return self.failed_step is None


def judge(case: Case, form: CallFormat, reply: str, ended: bool = True) -> Verdict:
    """`ended` is False for a reply that was cut off before the model ended it."""
    found = find_calls(reply, case.schemas)
    if not case.expected:
        reason = _needless_call(form, reply, found)
        if not reason and case.answer.strip() == "[]" != without_thoughts(reply).strip():
            reason = "it is not [], which is how these answers say that no call is due"
        return Verdict(NO_CALL, reason, lenient=False) if reason else Verdict()
    failure = _first_failure(case, form, reply, ended, found)
    if failure is None:
        return Verdict()
    return Verdict(*failure, lenient=_mismatch(case.expected, found) is None)


def _needless_call(form: CallFormat, reply: str, found: list[Call]) -> str | None:
    if found:
        return f"it calls {show(found[0].name)}, and no call is due"
    text = without_thoughts(reply).strip()
    if not text:
        return "the reply is empty"
    starts = (form.opening in text) if form.opening else text.startswith("{")
    return "it starts a call, and none is due" if starts else None


def _first_failure(
    case: Case, form: CallFormat, reply: str, ended: bool, found: list[Call]
) -> tuple[str, str] | None:
    cut = "" if ended else " (the reply was cut off)"
    if not ended and is_still_thinking(reply):
        return "valid_json", "the reply was cut off in its thoughts; raise the limit on its tokens"
    try:
        values = form.read_json(reply, case.schemas)
    except Malformed as error:
        return "valid_json", f"{error}{cut}"
    if not values:
        wrong_place = f"between {form.opening} tags" if form.opening else "the whole reply"
        return "valid_json", f"the call is not {wrong_place}" if found else f"it makes no call{cut}"
    if not ended:
        return "valid_json", "the reply does not end after the call"
    calls = [call for value in values if (call := form.as_call(value))]
    if len(calls) < len(values):
        return (
            "known_tool",
            f'the JSON is not {{"{form.name_key}": …, "{form.arguments_key}": {{…}}}}',
        )
    # An expected call is right even where it breaks its own schema, as some data sets' do.
    mismatch = _mismatch(case.expected or (), calls)
    if mismatch is None:
        return None
    for call in calls:
        if call.name not in case.schemas:
            return "known_tool", f"there is no tool {show(call.name)}"
    for call in calls:
        if fault := schema_fault(case.schemas[call.name], call.arguments):
            return "valid_schema", f"{call.name}: {fault}"
    return mismatch


def _mismatch(expected: Sequence[Expected], calls: list[Call]) -> tuple[str, str] | None:
    """Several calls may come in any order."""
    due, made = [item.call.name for item in expected], [call.name for call in calls]
    if Counter(due) != Counter(made):
        return "right_tool", f"it calls {', '.join(made)}, not {', '.join(due)}"
    partner: dict[int, Expected] = {}

    def place(item: Expected, tried: set[int]) -> bool:
        # Where several values are accepted, an earlier call may have to give up its partner.
        for at, call in enumerate(calls):
            if at not in tried and call.name == item.call.name and not item.fault(call.arguments):
                tried.add(at)
                if at not in partner or place(partner[at], tried):
                    partner[at] = item
                    return True
        return False

    for item in expected:
        if not place(item, set()):
            spare = (call for at, call in enumerate(calls) if at not in partner)
            call = next(call for call in spare if call.name == item.call.name)
            return "right_arguments", f"{call.name}: {item.fault(call.arguments)}"
    return None


def schema_fault(schema: dict[str, Any], arguments: dict[str, Any]) -> str | None:
    """How arguments break a schema. One that is itself broken, or refers to a URL, passes all."""
    from jsonschema import Draft202012Validator, SchemaError, validators
    from jsonschema.exceptions import best_match
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    validator = validators.validator_for(schema, default=Draft202012Validator)
    try:
        validator.check_schema(schema)
        # With a registry of our own, jsonschema fetches nothing.
        error = best_match(validator(schema, registry=Registry()).iter_errors(arguments))
    except (SchemaError, Unresolvable, RecursionError):
        return None
    if error is None:
        return None
    place = ".".join(map(str, error.absolute_path))
    return f"{place}: {error.message}"[:200] if place else error.message[:200]
