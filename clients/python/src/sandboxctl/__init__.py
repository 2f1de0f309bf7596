"""The blocking Python client for sandboxctl. `sandboxctl.aio` has the same API for asyncio.

with sandboxctl.connect().create(image="sandboxd/python") as box:
    box.write_file("hello.py", "print('hello')")
    print(box.exec(["python", "hello.py"], timeout=60).stdout)
"""

from ._forward import Forward
from ._sync.client import Client, connect
from ._sync.process import Process
from ._sync.sandbox import Sandbox
from .errors import SandboxError
from .results import (
    AgentEnd,
    AgentEvent,
    Approval,
    Artifact,
    Entry,
    Event,
    ExecResult,
    Exit,
    FoundFiles,
    FoundLines,
    Image,
    Info,
    Lines,
    Match,
    Omissions,
    Output,
    Progress,
    Reloaded,
    Snapshot,
    ToolResult,
    Usage,
)

__all__ = [
    "AgentEnd",
    "AgentEvent",
    "Approval",
    "Artifact",
    "Client",
    "Entry",
    "Event",
    "ExecResult",
    "Exit",
    "Forward",
    "FoundFiles",
    "FoundLines",
    "Image",
    "Info",
    "Lines",
    "Match",
    "Omissions",
    "Output",
    "Process",
    "Progress",
    "Reloaded",
    "Sandbox",
    "SandboxError",
    "Snapshot",
    "ToolResult",
    "Usage",
    "connect",
]
