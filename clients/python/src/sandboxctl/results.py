"""What calls return. Those that are no dataclass are the API's own messages."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from . import errors
from ._proto.sandboxctl.v1 import (
    agent_pb2,
    approval_pb2,
    artifact_pb2,
    history_pb2,
    progress_pb2,
    sandbox_pb2,
    snapshot_pb2,
    tool_pb2,
)
from ._proto.sandboxd.v1 import file_pb2, process_pb2

AgentEnd = agent_pb2.AgentEnd
AgentEvent = agent_pb2.RunAgentResponse
Approval = approval_pb2.Approval
Artifact = artifact_pb2.Artifact
Entry = file_pb2.Entry
Event = history_pb2.WatchResponse
Info = sandbox_pb2.Sandbox
Progress = progress_pb2.Progress
Reloaded = sandbox_pb2.Reloaded
Snapshot = snapshot_pb2.Snapshot


@dataclass(frozen=True)
class Output:
    """A piece of what a command prints. It may end inside a character."""

    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(frozen=True)
class Exit:
    """How a command ended. `exit_code` is None if a signal ended it."""

    exit_code: int | None
    signal: int | None
    timed_out: bool
    oom_killed: bool

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and not self.timed_out


def exit_of(end: process_pb2.Exit) -> Exit:
    code, signal = (end.code if end.HasField("code") else None), (end.signal if end.HasField("signal") else None)
    return Exit(code, signal, end.timed_out, end.oom_killed)


@dataclass(frozen=True)
class ExecResult(Exit):
    stdout_bytes: bytes
    stderr_bytes: bytes
    dropped_bytes: int
    """From the middle of a stream that is longer than 64 MiB."""

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def check(self) -> "ExecResult":
        """Raises `CommandFailed` unless it is `ok`."""
        if self.ok:
            return self
        ended = f"exited with {self.exit_code}" if self.signal is None else f"was killed by signal {self.signal}"
        raise errors.CommandFailed(f"the command {'timed out' if self.timed_out else ended}: {self.stderr[-2000:]!r}")


@dataclass(frozen=True)
class ToolResult:
    call_id: str
    tool: str
    status: str
    """`ok`, `error`, `denied` or `pending`."""
    text: str
    """What the model reads. It is enough on its own."""
    truncated: bool
    data: dict[str, Any]
    error: errors.SandboxError | None
    images: list[tuple[str, bytes]]
    """Each with its media type."""


def result_of(result: tool_pb2.ToolResult) -> ToolResult:
    failure = result.error
    error = errors.of_reason(failure.reason, failure.message, failure.hint or None, failure.retryable)
    return ToolResult(
        call_id=result.call_id,
        tool=result.tool,
        status=result.status,
        text=result.text,
        truncated=result.truncated,
        data=json.loads(result.data_json),
        error=error if result.HasField("error") else None,
        images=[(image.media_type, image.data) for image in result.images],
    )
