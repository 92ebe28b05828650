"""A file that lists tools: OpenAI's `tools` array, or an MCP server's saved `tools/list` reply."""

from pathlib import Path

from cogexp.data.calls import read_tools
from cogexp.data.examples import Record
from cogexp.data.rows import BadRow
from cogexp.data.values import parse_json
from cogexp.errors import DataError


def read_tool_list(path: str) -> list[Record]:
    """The tools in OpenAI's shape."""
    try:
        data = Path(path).expanduser().read_bytes()
        listing = parse_json(data.decode("utf-16" if b"\0" in data[:4] else "utf-8-sig"))
        for wrapper in ("result", "tools"):
            listing = listing.get(wrapper, listing) if isinstance(listing, dict) else listing
        if tools := read_tools(listing):
            return tools
    except OSError as error:
        raise DataError(f"data.tools={path} cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise DataError(f"data.tools={path} is not UTF-8 text. Save it as that.") from error
    except BadRow as error:
        raise DataError(f"data.tools={path}: {error}. {error.remedy}.") from error
    raise DataError(f"data.tools={path} lists no tools.")
