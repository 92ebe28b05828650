"""The tools of an MCP server, from a saved tools/list reply or from the server. None is run."""

import asyncio
import logging
import os
import shlex
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import IO, Any

from cogexp.data.calls import read_tools
from cogexp.data.tool_lists import read_tool_list
from cogexp.errors import DataError, first_line
from cogexp.libraries import import_extra

SECONDS_TO_ANSWER = 60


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
