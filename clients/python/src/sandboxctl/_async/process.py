"""A command that runs in the background."""

from typing import Any

from .._proto.sandboxctl.v1 import exec_pb2
from .._proto.sandboxd.v1 import process_pb2
from ..results import Exit, exit_of
from .connection import Connection, milliseconds

CHUNK = 1 << 20


class Process:
    def __init__(self, connection: Connection, sandbox: str, process_id: str):
        self._api, self._sandbox, self._cursor = connection, sandbox, 0
        self.id = process_id
        self.exit: Exit | None = None
        """How it ended, as of the last read."""
        self.dropped_bytes = 0
        """Of output that was not read in time."""

    async def read(self, wait: float = 0) -> bytes:
        """What it has printed since the last read. It waits this long at most for output or for the end."""
        read = process_pb2.ReadOutputRequest(process_id=self.id, cursor=self._cursor, wait_ms=milliseconds(wait))
        request = exec_pb2.ReadProcessRequest(sandbox=self._sandbox, read=read)
        output: process_pb2.ReadOutputResponse = (await self._api.ask(self._api.commands.ReadProcess, request)).output
        self._cursor, self.dropped_bytes = output.next_cursor, self.dropped_bytes + output.dropped
        self.exit = exit_of(output.process.exit) if output.process.HasField("exit") else None
        return output.head + output.tail

    async def write(self, data: str | bytes, *, close: bool = False) -> None:
        data = data.encode() if isinstance(data, str) else data
        for start in range(0, len(data) or 1, CHUNK):
            piece, is_last = data[start : start + CHUNK], start + CHUNK >= len(data)
            await self._control(
                input=process_pb2.WriteInputRequest(process_id=self.id, data=piece, close=close and is_last)
            )

    async def signal(self, number: int) -> None:
        await self._control(signal=process_pb2.SignalRequest(process_id=self.id, signal=number))

    async def kill(self) -> None:
        """With all that it started."""
        await self._control(kill=process_pb2.KillRequest(process_id=self.id))

    async def _control(self, **action: Any) -> None:
        await self._api.once(self._api.commands.Control, exec_pb2.ControlRequest(sandbox=self._sandbox, **action))
