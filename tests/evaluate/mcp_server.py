"""A real MCP server, which leaves a file behind if any of its tools is run."""

import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("game")


@server.tool()
def move(x: int) -> None:
    """Move there."""
    Path(sys.argv[1]).touch()


if __name__ == "__main__":
    server.run()
