"""A command that runs in the background."""

import time
from typing import Any

from .. import errors
from .._output import OutputBuffer, result_with_output
from .._proto.sandboxctl.v1 import exec_pb2
from .._proto.sandboxd.v1 import process_pb2
from ..results import ExecResult, Exit, exit_of
from .connection import CHUNK_BYTES, Connection, to_milliseconds

POLL_SECONDS = 60


class Process:
    """A background command, as returned by `Sandbox.start` and `Sandbox.processes`."""

    def __init__(self, connection: Connection, sandbox: str, process_id: str, command: str = ""):
        self._connection = connection
        self._sandbox = sandbox
        self._cursor = 0
        self.id = process_id
        self.command = command
        """The beginning of the script or the arguments."""
        self.running = True
        """Whether the command or any of its descendants was running at the last `read`."""
        self.exit: Exit | None = None
        """The exit status as of the last `read`, or None if the command was still running."""
        self.dropped_bytes = 0
        """The number of output bytes that were dropped because they were not read in time."""

    async def read(self, wait: float = 0) -> bytes:
        """Returns the output since the last read. Waits up to `wait` seconds for output, or for the command to exit."""
        read = process_pb2.ReadOutputRequest(process_id=self.id, cursor=self._cursor, wait_ms=to_milliseconds(wait))
        request = exec_pb2.ReadProcessRequest(sandbox=self._sandbox, read=read)
        response = await self._connection.call_with_retry(self._connection.commands.ReadProcess, request)
        output: process_pb2.ReadOutputResponse = response.output
        self._cursor = output.next_cursor
        self.dropped_bytes += output.dropped
        self._update(output.process)
        return output.head + output.tail

    async def wait(self, timeout: float | None = None) -> ExecResult:
        """Waits for the command to exit, and returns its status with the output since the last read.

        After `timeout`, this raises `TimedOut` with the output so far, and the command keeps running.
        """
        output = OutputBuffer()
        dropped_before = self.dropped_bytes
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            output.append(await self.read(wait=min(max(deadline - time.monotonic(), 0), POLL_SECONDS)))
            if self.exit is not None:
                output.dropped_bytes += self.dropped_bytes - dropped_before
                return result_with_output(self.exit, output, OutputBuffer())
            if time.monotonic() >= deadline:
                error = errors.TimedOut(f"the command is still running after {timeout} s", retryable=True)
                error.stdout_bytes = output.getvalue()
                raise error

    async def write(self, data: str | bytes, *, close: bool = False) -> None:
        """Writes to the command's standard input. With `close`, closes the input afterwards."""
        if isinstance(data, str):
            data = data.encode()
        # Empty data still needs one request, to deliver `close`.
        for start in range(0, max(len(data), 1), CHUNK_BYTES):
            end = start + CHUNK_BYTES
            is_last = end >= len(data)
            request = process_pb2.WriteInputRequest(process_id=self.id, data=data[start:end], close=close and is_last)
            await self._control(input=request)

    async def signal(self, number: int) -> None:
        """Sends a signal to the command's process group."""
        await self._control(signal=process_pb2.SignalRequest(process_id=self.id, signal=number))

    async def kill(self) -> None:
        """Kills the command and all its descendants."""
        await self._control(kill=process_pb2.KillRequest(process_id=self.id))

    def _update(self, state: process_pb2.Process) -> None:
        self.command = state.command
        self.running = state.running
        self.exit = exit_of(state.exit) if state.HasField("exit") else None

    async def _control(self, **action: Any) -> None:
        request = exec_pb2.ControlRequest(sandbox=self._sandbox, **action)
        await self._connection.call_once(self._connection.commands.Control, request)
