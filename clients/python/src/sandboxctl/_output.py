"""Collects a command's output in bounded memory."""

from .results import ExecResult, Exit

MAX_HEAD_BYTES = 32 << 20
MAX_TAIL_BYTES = 32 << 20


class OutputBuffer:
    """Keeps the start and the end of one output stream, and counts the bytes that it drops from the middle."""

    def __init__(self) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self.dropped_bytes = 0

    def append(self, data: bytes) -> None:
        head_space = MAX_HEAD_BYTES - len(self._head)
        self._head += data[:head_space]
        self._tail += data[head_space:]
        excess = len(self._tail) - MAX_TAIL_BYTES
        if excess > 0:
            del self._tail[:excess]
            self.dropped_bytes += excess

    def getvalue(self) -> bytes:
        return b"".join([self._head, self._tail])


def result_with_output(status: Exit, stdout: OutputBuffer, stderr: OutputBuffer) -> ExecResult:
    return ExecResult(
        **vars(status),
        stdout_bytes=stdout.getvalue(),
        stderr_bytes=stderr.getvalue(),
        dropped_bytes=stdout.dropped_bytes + stderr.dropped_bytes,
    )
