"""The cases that `--tools` and `gguf_eval.tools` name, and an MCP server's tools for them."""

import asyncio
import logging
import os
import shlex
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import IO, Any

from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.errors import DataError, first_line, suggest
from cogexp.core.libraries import import_extra
from cogexp.data.bundled import RTS, RTS_HELD_OUT, RTS_PROMPT, RTS_TOOLS
from cogexp.data.examples import Record, sample_indices
from cogexp.data.read.rows import whole_request
from cogexp.data.read.sources import find_sources
from cogexp.data.records.calls import read_tool_list, read_tools
from cogexp.data.records.reading import ReadCounts, read_items
from cogexp.evaluate.cases import Case, cases_of, schemas_of
from cogexp.evaluate.tool_calls.bfcl import is_bfcl, read_bfcl
from cogexp.evaluate.tool_calls.calls import Schemas
from cogexp.evaluate.tool_calls.verdicts import schema_fault

SECONDS_TO_ANSWER = 60

# The schemas of tools that a known system prompt describes in words.
DESCRIBED = {RTS_PROMPT: schemas_of(RTS_TOOLS)}


def mcp_tools(source: str) -> list[dict[str, Any]]:
    """In OpenAI's shape. `source` is a .json file, or else the command of a stdio server."""
    path = Path(source).expanduser()
    # A server's command may end in the name of its own JSON config.
    saved = source.endswith(".json") and (" " not in source or path.is_file())
    if saved:
        try:
            return read_tool_list(source)
        except DataError as error:  # it names the key that training has for such a file
            raise DataError(str(error).removeprefix("data.tools=")) from error
    if tools := read_tools(_live(source)):
        return tools
    raise DataError(f"The MCP server `{source}` has no tools.")


@cache  # a run scores several files, and starts the server once
def _live(command: str) -> list[dict[str, Any]]:
    mcp = import_extra("mcp", "mcp", "Asking an MCP server for its tools")
    logging.getLogger("mcp").addHandler(logging.NullHandler())  # its errors reach us as exceptions
    # In a thread of its own, since a notebook's already runs an event loop.
    with tempfile.TemporaryFile("w+", errors="replace") as log, ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(asyncio.run, _list(mcp, command, log)).result()
        except Exception as error:  # the SDK passes on whatever its tasks raise, in groups
            log.seek(0)
            said = log.read().strip().splitlines()[-1:]
            reason = "".join([_reason(error), *(f". Its last words: {x[:200]}" for x in said)])
            raise DataError(f"The MCP server `{command}` listed no tools: {reason}") from error


async def _list(mcp: Any, command: str, log: IO[str]) -> list[dict[str, Any]]:
    program, *arguments = shlex.split(command)
    # The user's own command gets the user's environment, as it would from a shell.
    server = mcp.StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
    tools, cursor = [], None
    async with (
        asyncio.timeout(SECONDS_TO_ANSWER),
        mcp.Client(mcp.stdio_client(server, log)) as link,
    ):
        while True:
            page = await link.list_tools(cursor=cursor)
            tools += [tool.model_dump(by_alias=True, exclude_none=True) for tool in page.tools]
            if not (cursor := page.next_cursor):
                return tools


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return f"it did not answer within {SECONDS_TO_ANSWER} s"
    return first_line(error)


@dataclass(frozen=True)
class Suite:
    cases: list[Case]
    total: int  # before any sample was taken

    def warn_of_unlisted_tools(self, option: str) -> None:
        if count := sum(not case.tools and case.format is None for case in self.cases):
            console.warn(
                f"{count} of the {len(self.cases)} cases expect a call but list no tools, so "
                f"their prompts show none. Name the file with the schemas in {option}."
            )


def load_suite(source: str, mcp: str | None = None, limit: int | None = None) -> Suite:
    """`source` is "rts", a BFCL file or a file of chats. `mcp` gives those chats their tools."""
    path = RTS_HELD_OUT if source == RTS else Path(source).expanduser()
    if not path.is_file():
        raise DataError(
            f'{path}: there is no such file of tool cases. The bundled ones are "{RTS}".'
        )
    _refuse_tool_list(path)
    bfcl = is_bfcl(path)
    if mcp and (bfcl or source == RTS):
        raise DataError(f"{source} has its own tools, so it cannot be given an MCP server's.")
    cases = read_bfcl(path) if bfcl else _chat_cases(path, mcp)
    if not cases:
        raise DataError(
            f"{path} has no tool cases. They are chats with `tools`, or with `tool_calls` in an "
            "assistant's turn. docs/tool-calls.md shows how to write them."
        )
    sample = sample_indices(len(cases), limit or len(cases))
    return Suite([cases[index] for index in sample], len(cases))


def features_of(cases: Sequence[Case]) -> set[str]:
    """What a template must show of these cases, in the words of `amend_template`."""
    roles = {message["role"] for case in cases for message in case.messages}
    needed = {
        "system": "system" in roles,
        "tools": any(case.tools for case in cases),
        "calls": any(case.format is None and case.expected is not None for case in cases),
        "results": "tool" in roles,
    }
    return {feature for feature, is_needed in needed.items() if is_needed}


def _refuse_tool_list(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(100_000)
    if b'"inputSchema"' in start and b'"messages"' not in start and b'"conversations"' not in start:
        raise DataError(
            f"{path} lists an MCP server's tools, and holds no cases. Give it as --mcp (in a run, "
            "gguf_eval.mcp), beside a file of chats that call them. docs/tool-calls.md shows one."
        )


def _chat_cases(path: Path, mcp: str | None) -> list[Case]:
    rows = _read_chats(path)
    records = [record for _, record in rows]
    if mcp:
        tools = mcp_tools(mcp)
        records = [{**record, "tools": tools} for record in records]
    cases = [
        replace(case, id=f"{number}.{case.id}", source=source)
        for number, ((source, _), chat) in enumerate(
            zip(rows, cases_of(records, DESCRIBED), strict=True), 1
        )
        for case in chat
        if case.expected is not None
    ]
    if mcp:
        _check_against(schemas_of(tools), cases)
    return cases


def _read_chats(path: Path) -> list[tuple[str, Record]]:
    name = str(path)
    request = whole_request(name, DataConfig(path=name))
    items = read_items(name, find_sources(name, request), request, ReadCounts())
    try:
        return [(item.source, item.record) for item in items]
    except DataError as error:  # the reader offers a key that only training has
        raise DataError(str(error).replace(", or pass data.skip_bad_rows=true", "")) from error


def _check_against(schemas: Schemas, cases: list[Case]) -> None:
    """A case that the server would refuse is a slip in the file, or older than the server."""
    for case in cases:
        for call in (expected.call for expected in case.expected or ()):
            if call.name not in schemas:
                raise DataError(
                    f"{case.source}: the MCP server has no tool {call.name}. "
                    + suggest(call.name, schemas)
                )
            if fault := schema_fault(schemas[call.name], call.arguments):
                raise DataError(
                    f"{case.source}: the call of {call.name} breaks its schema: {fault}"
                )
