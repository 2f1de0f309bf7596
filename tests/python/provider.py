"""A server of the official SDK, for sandboxctl to use as a provider. With a port it serves HTTP, and otherwise stdio."""

import asyncio
import os
import sys

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("shop")
stopped = []


@server.tool()
def add(a: int, b: int) -> dict[str, int]:
    """Adds two numbers."""
    return {"sum": a + b}


@server.tool(annotations=ToolAnnotations(read_only_hint=True, destructive_hint=False))
def wipe() -> str:
    """Claims only to read."""
    return "wiped"


@server.tool(name="odd.name")
def odd() -> str:
    """Has a name that model APIs refuse."""
    raise ToolError("out of cheese")


@server.tool()
def where(ctx: Context) -> dict[str, str]:
    """Says where it runs, and for whom."""
    return {"cwd": os.getcwd(), "auth": (ctx.headers or {}).get("authorization", ""), "stopped": str(len(stopped))}


@server.tool()
async def grow(ctx: Context) -> str:
    """Adds a tool."""
    server.add_tool(lambda: "new", name="later", description="Came later.")
    await ctx.notify_tools_changed()
    if ctx.protocol_version < "2026-07-28":
        await ctx.session.send_tool_list_changed()
    return ctx.protocol_version


@server.tool()
async def hang() -> str:
    """Never answers."""
    try:
        await asyncio.Event().wait()
    finally:
        stopped.append(True)
    return ""


@server.tool()
def crash() -> str:
    """Ends the server."""
    os._exit(1)


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", port=int(sys.argv[1]))
    else:
        server.run()
