"""What a hosted model was asked and replied: request logs, batch jobs, and rows of tool calls."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from cogexp.core.errors import DataError
from cogexp.data.read.rows import BadRow, Request, Row, as_text, first_of, is_blank, simplify
from cogexp.data.records.annotations import parsed
from cogexp.data.records.exports import Export, each

Cells = Mapping[str, Any]

NO_CALL = "[]"
_FAILED, _CUT_OFF = "as failed calls", "as replies that were cut off"
_REQUESTS = (
    *("request", "request_body", "reqPayload", "proxy_server_request", "body", "params", "kwargs"),
    *("input", "inputs", "model_parameters", "optional_params"),
)
_REPLIES = (
    *("response", "response_body", "respPayload", "response_obj", "completion", "output"),
    *("outputs", "result", "body", "message"),
)
_CUTS = ("length", "content_filter", "max_tokens", "incomplete", "safety")
_COLUMNS = {"instruction": "messages", "output": "reply", "input": "", "history": ""}
_CALLS = ("answers", "answer", "output", "response", "completion", "tool_calls", "function_calls")


def logged(
    first: Sequence[Cells], everything: Callable[[], Iterator[Cells]], request: Request, path: str
) -> Export | None:
    """`everything` gives the rows of all the path's files, among which a batch has its halves."""
    if request.cfg.columns.get("output"):
        return _calls(first, request)
    if "custom_id" in first[0] and not request.is_for_prediction:
        is_half = not any(_reply_in(cells) and _asked_in(cells)["messages"] for cells in first)
        if is_half and (batch := _batch(first, everything, path)):
            return batch
    if any(_reply_in(cells) or {"call_type", "messages"} <= cells.keys() for cells in first):
        return Export("a log of requests", _COLUMNS, each(_exchange), is_annotated=False)
    return _calls(first, request)


def _exchange(cells: Cells) -> tuple[Cells, str]:
    turn, ending = _reply_in(cells) or ({}, None)
    said = first_of(turn, "content", "parts", "tool_calls", "function_call")
    has_failed = (
        str(cells.get("status")).lower() in ("failure", "failed", "error")
        or not (said or turn.get("tool_calls"))
        or said == "redacted-by-litellm"
    )
    why = _FAILED if has_failed else _CUT_OFF if str(ending).lower() in _CUTS else ""
    reply = turn["content"] if turn.get("role") == "items" else {"role": "assistant", **turn}
    return {**cells, **_asked_in(cells), "reply": reply}, why


def _reply_in(value: Any, depth: int = 3) -> tuple[Cells, Any] | None:
    """The model's turn and why it ended, in a whole response of OpenAI, Anthropic or Gemini."""
    if not isinstance(value := parsed(value), dict):
        return None
    listed = first_of(value, "choices", "candidates")
    if isinstance(listed, list) and listed and isinstance(choice := listed[0], dict):
        ending, turn = (
            first_of(choice, "finish_reason", "finishReason"),
            first_of(choice, "message", "content"),
        )
        if isinstance(turn, dict) or ending:
            return (turn if isinstance(turn, dict) else {"content": choice.get("text")}), ending
    if value.get("object") == "response":
        return {"role": "items", "content": value.get("output")}, value.get("status")
    if value.get("type") == "message" and "stop_reason" in value:
        return {"content": value.get("content")}, value["stop_reason"]
    inner = (_reply_in(value[key], depth - 1) for key in _REPLIES if depth and key in value)
    return next(filter(None, inner), None)


def _asked_in(cells: Cells) -> dict[str, Any]:
    holders = [cells]
    for _ in range(2):
        inner = (parsed(holder.get(key)) for holder in holders for key in _REQUESTS)
        holders = [cells, *(x for x in inner if isinstance(x, dict))]

    def given(*keys: str) -> Iterator[Any]:
        return filter(None, (parsed(holder.get(key)) for key in keys for holder in holders))

    asked = given("messages", "contents", "input", "prompt", "request")
    return {
        "messages": next((value for value in asked if not isinstance(value, dict)), None),
        "system": next(given("system", "systemInstruction", "instructions"), None),
        "tools": next(given("tools", "functions"), None),
    }


def _is_result(cells: Cells) -> bool:
    return "custom_id" in cells and not cells.keys().isdisjoint(("response", "result", "error"))


def _batch(
    first: Sequence[Cells], everything: Callable[[], Iterator[Cells]], path: str
) -> Export | None:
    """A batch's requests and its results are two files, which `custom_id` joins."""

    @cache
    def results() -> dict[str, Cells]:
        found: dict[str, Cells] = {}
        for cells in filter(_is_result, everything()):
            if _reply_in(found.get(key := as_text(cells["custom_id"]))) and _reply_in(cells):
                raise DataError(
                    f"Two results have the custom_id {key}, so their requests are not known. "
                    "Name the two files of one batch."
                )
            found[key] = cells if _reply_in(cells) else found.get(key, cells)
        return found

    def joined(cells: Cells) -> tuple[Cells, str]:
        return _exchange({**results().get(as_text(cells.get("custom_id")), {}), **cells})

    def no_rows(rows: Iterable[Row]) -> Iterator[Row]:
        return (row for row in rows if isinstance(row.cells, BadRow))

    export = Export("a batch's requests and results", _COLUMNS, each(joined), is_annotated=False)
    if not _is_result(first[0]):
        return export if _asked_in(first[0])["messages"] and results() else None
    if not any(map(_reply_in, first)) and "error" not in first[0]:
        return None
    if not any("custom_id" in cells and not _is_result(cells) for cells in everything()):
        raise DataError(
            f"{path} holds a batch's replies, but not what was asked. Put it in a folder with "
            "the batch's input file, and name that folder."
        )
    return replace(export, convert=no_rows)


def _calls(first: Sequence[Cells], request: Request) -> Export | None:
    """As xLAM and Needle write them: a query, the tools, and a list of calls."""
    names = {simplify(name): name for cells in first for name in cells}
    column = next((names[name] for name in _CALLS if name in names), None)
    if (
        not column
        or "messages" in names
        or not (names.keys() & {"tools", "functions"} or request.cfg.tools)
    ):
        return None
    lists = [_listed_calls(cells[column]) for cells in first if not is_blank(cells.get(column))]
    if not any(lists) and (None in lists or not lists):
        return None

    def convert(cells: Cells) -> tuple[Cells, str]:
        if (calls := _listed_calls(cells.get(column))) is None:
            if as_text(cells.get(column)).startswith("[{"):
                raise BadRow(f'"{column}" is not a list of calls, each with a name and arguments')
            return cells, ""  # an answer in words
        turn = {"role": "assistant", "tool_calls": calls} if calls else NO_CALL
        return {**cells, column: turn}, ""

    return Export("tool calls", {"output": column}, each(convert), is_annotated=False)


def _listed_calls(value: Any) -> list[Any] | None:
    listed = [value] if isinstance(value := parsed(value), dict) else value
    if not isinstance(listed, list):
        return None
    keys = {"name", "arguments", "parameters", "args", "id", "type", "function"}
    are_calls = all(
        isinstance(x, dict) and x.keys() <= keys and x.keys() & {"name", "function"} for x in listed
    )
    return listed if are_calls else None
