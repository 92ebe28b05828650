"""The cases that `--tools` and `gguf_eval.tools` name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cogexp import console
from cogexp.config.data import DataConfig
from cogexp.data.bundled import RTS, RTS_HELD_OUT, RTS_PROMPT, RTS_TOOLS
from cogexp.data.examples import Record, sample_indices
from cogexp.data.reading import ReadCounts, read_items
from cogexp.data.rows import whole_request
from cogexp.data.sources import find_sources
from cogexp.errors import DataError, suggest
from cogexp.evaluate.cases import Case, cases_of, schemas_of
from cogexp.evaluate.tool_calls.bfcl import is_bfcl, read_bfcl
from cogexp.evaluate.tool_calls.dialects import Schemas
from cogexp.evaluate.tool_calls.mcp_tools import mcp_tools
from cogexp.evaluate.tool_calls.verdicts import schema_fault

# The schemas of tools that a known system prompt describes in words.
DESCRIBED = {RTS_PROMPT: schemas_of(RTS_TOOLS)}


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
            "assistant's turn. docs/scoring.md shows how to write them."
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
            "gguf_eval.mcp), beside a file of chats that call them. docs/scoring.md shows one."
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
