"""The types that the client returns. Some are dataclasses, and the rest are aliases of the API's protobuf messages."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from . import errors
from ._proto.sandboxctl.v1 import (
    agent_pb2,
    approval_pb2,
    artifact_pb2,
    history_pb2,
    image_pb2,
    progress_pb2,
    sandbox_pb2,
    snapshot_pb2,
    tool_pb2,
)
from ._proto.sandboxd.v1 import file_pb2, process_pb2, search_pb2

AgentEnd = agent_pb2.AgentEnd
AgentEvent = agent_pb2.RunAgentResponse
Approval = approval_pb2.Approval
Artifact = artifact_pb2.Artifact
Entry = file_pb2.Entry
Event = history_pb2.WatchResponse
Image = image_pb2.StoredImage
Info = sandbox_pb2.Sandbox
Omissions = search_pb2.Omissions
Progress = progress_pb2.Progress
Reloaded = sandbox_pb2.Reloaded
Snapshot = snapshot_pb2.Snapshot

TIMED_OUT_STATUS = 124
SIGNAL_STATUS_BASE = 128


@dataclass(frozen=True)
class Output:
    """A chunk of a command's output. A chunk may end in the middle of a multi-byte character."""

    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(frozen=True)
class Exit:
    """A command's exit status. `exit_code` is None if a signal killed the command."""

    exit_code: int | None
    signal: int | None
    timed_out: bool
    oom_killed: bool
    cpu_time_ms: int | None = field(default=None, kw_only=True, compare=False)
    """The user and system CPU time of the command and its descendants, or None if unknown."""
    peak_memory_bytes: int | None = field(default=None, kw_only=True, compare=False)
    """The largest resident set that any one of those processes had, or None if unknown."""
    refusals: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    """The network requests that were refused in the sandbox while the command ran."""

    @property
    def exit_status(self) -> int:
        """The status as one number: the exit code, 128 plus the signal, or 124 after a timeout."""
        if self.timed_out:
            return TIMED_OUT_STATUS
        if self.exit_code is not None:
            return self.exit_code
        return SIGNAL_STATUS_BASE + (self.signal or 0)

    @property
    def ok(self) -> bool:
        """Whether the command exited with 0 before its timeout."""
        return self.exit_code == 0 and not self.timed_out


def exit_of(end: process_pb2.Exit, refusals: Sequence[str] = ()) -> Exit:
    return Exit(
        refusals=tuple(refusals),
        exit_code=end.code if end.HasField("code") else None,
        signal=end.signal if end.HasField("signal") else None,
        timed_out=end.timed_out,
        oom_killed=end.oom_killed,
        cpu_time_ms=end.cpu_time_ms if end.HasField("cpu_time_ms") else None,
        peak_memory_bytes=end.peak_memory_bytes if end.HasField("peak_memory_bytes") else None,
    )


@dataclass(frozen=True)
class ExecResult(Exit):
    """A command's exit status and output."""

    stdout_bytes: bytes
    stderr_bytes: bytes
    dropped_bytes: int
    """The number of bytes dropped from the middle of output streams that exceeded 64 MiB."""

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def check(self) -> "ExecResult":
        """Returns this result if it is `ok`, and otherwise raises `CommandFailed`."""
        if self.ok:
            return self
        if self.timed_out:
            outcome = "timed out"
        elif self.signal is not None:
            outcome = f"was killed by signal {self.signal}"
        else:
            outcome = f"exited with {self.exit_code}"
        raise errors.CommandFailed(f"the command {outcome}: {self.stderr[-2000:]!r}")


@dataclass(frozen=True)
class Usage:
    """What a sandbox has used since it was created. A figure is None if it is unknown."""

    cpu_time_ms: int | None
    peak_memory_bytes: int | None
    disk_used_bytes: int | None


@dataclass(frozen=True)
class Lines:
    """A range of lines from a text file."""

    text: str
    """The lines with their own line endings, and without a byte order mark. Empty for a binary file."""
    total_lines: int | None
    """The number of lines in the whole file, or None if it is larger than 256 MiB and was not read to its end."""
    is_binary: bool
    is_malformed: bool
    """Whether some bytes were invalid in the file's encoding, and were replaced."""
    size: int


@dataclass(frozen=True)
class FoundFiles:
    """The result of a search by name."""

    paths: list[str]
    """Absolute paths, in depth-first order."""
    truncated: bool
    omissions: Omissions
    """The paths that the search skipped, by reason. Empty if the search was truncated."""


@dataclass(frozen=True)
class Match:
    """A line that matches a pattern. For a long line, `text` is only the part around the match."""

    path: str
    line: int
    text: str


@dataclass(frozen=True)
class FoundLines:
    """The result of a search by content."""

    matches: list[Match]
    truncated: bool
    omissions: Omissions
    """The paths that the search skipped, by reason. Empty if the search was truncated."""


@dataclass(frozen=True)
class ToolResult:
    """The result of a tool call."""

    call_id: str
    tool: str
    status: str
    """One of `ok`, `error`, `denied` or `pending`."""
    text: str
    """The text for the model, which does not need the other fields to understand it."""
    truncated: bool
    data: dict[str, Any]
    error: errors.SandboxError | None
    images: list[tuple[str, bytes]]
    """Pairs of a media type and the image's content."""


def result_of(result: tool_pb2.ToolResult) -> ToolResult:
    error = None
    if result.HasField("error"):
        failure = result.error
        error = errors.of_reason(failure.reason, failure.message, failure.hint or None, failure.retryable)
    return ToolResult(
        call_id=result.call_id,
        tool=result.tool,
        status=result.status,
        text=result.text,
        truncated=result.truncated,
        data=json.loads(result.data_json),
        error=error,
        images=[(image.media_type, image.data) for image in result.images],
    )
