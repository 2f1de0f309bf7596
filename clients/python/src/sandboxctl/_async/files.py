"""File operations on a sandbox. Content is transferred as raw bytes."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import aclosing
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import IO

from .. import _archives, errors
from .. import _io_async as io
from .._proto.sandboxctl.v1 import file_pb2, transfer_pb2
from .._proto.sandboxd.v1 import archive_pb2
from .._proto.sandboxd.v1 import file_pb2 as daemon_pb2
from .._target import StrPath
from ..results import Entry
from .connection import CHUNK_BYTES, Connection, Retry

MAX_READ_BYTES = 1 << 30
"""The most memory that a file's content or a directory listing may use."""
ENTRY_OVERHEAD_BYTES = 200
"""The estimated memory that a directory entry uses beyond its encoded size."""


class Files:
    """The file methods of `Sandbox`. Paths in the sandbox are absolute, or relative to its working directory."""

    _connection: Connection
    id: str

    async def read_file(self, path: StrPath) -> bytes:
        """Returns a file's content, up to 1 GiB. Use `download` for larger files."""
        content = BytesIO()
        request = file_pb2.ReadFileRequest(sandbox=self.id, path=os.fspath(path))
        responses = self._connection.stream(self._connection.files.ReadFile, request, retry=Retry.UNTIL_FIRST_RESPONSE)
        async with aclosing(responses):
            async for response in responses:
                content.write(response.data)
                if content.tell() > MAX_READ_BYTES:
                    raise errors.LimitExceeded(f"{path} is larger than 1 GiB", "use `download` instead")
        return content.getvalue()

    async def write_file(self, path: StrPath, content: str | bytes) -> None:
        """Writes a file atomically, and creates any missing parent directories. Text is encoded as UTF-8."""
        # `memoryview` raises TypeError for None, which `BytesIO` would treat as empty content.
        data = BytesIO(content.encode() if isinstance(content, str) else memoryview(content))
        target = daemon_pb2.Target(path=os.fspath(path))
        requests = (file_pb2.WriteFileRequest(sandbox=self.id, step=step) for step in _write_steps(target, data))
        response = await self._connection.call_once(self._connection.files.WriteFile, io.request_stream(requests))
        if response.written.split_links > 0:
            _archives.warn_about_split_links(1, [os.fspath(path)])

    async def list_files(self, path: StrPath = ".") -> list[Entry]:
        """Returns a directory's entries, sorted by name."""
        entries: list[Entry] = []
        size = 0
        request = file_pb2.ListFilesRequest(sandbox=self.id, path=os.fspath(path))
        pages = self._connection.stream(self._connection.files.ListFiles, request, retry=Retry.UNTIL_FIRST_RESPONSE)
        async with aclosing(pages):
            async for page in pages:
                size += page.ByteSize() + ENTRY_OVERHEAD_BYTES * len(page.entries)
                if size > MAX_READ_BYTES:
                    hint = "use `exec` to list only the files that you need"
                    raise errors.LimitExceeded(f"the listing of {path} is larger than 1 GiB", hint)
                entries += page.entries
        return entries

    async def upload(self, source: StrPath, path: StrPath) -> None:
        """Copies the local file or directory `source` to `path` in the sandbox.

        A directory is merged into any existing directory at `path`. Nothing is excluded, not even `.git`.
        """
        destination = _upload_destination(source, path)
        with tempfile.TemporaryFile() as archive:
            await io.run_blocking(_archives.pack, Path(source), destination.name, archive)
            steps = _unpack_steps(destination, archive)
            requests = (transfer_pb2.UploadRequest(sandbox=self.id, step=step) for step in steps)
            response = await self._connection.call_once(self._connection.transfers.Upload, io.request_stream(requests))
        _archives.warn_about_split_links(response.unpacked.split_count, response.unpacked.split_paths)

    async def download(self, path: StrPath, destination: StrPath) -> None:
        """Copies the file or directory at `path` in the sandbox to the local path `destination`.

        A file can replace an existing file. For a directory, `destination` must not exist.
        """
        request = transfer_pb2.DownloadRequest(sandbox=self.id, path=os.fspath(path))
        destination = Path(destination).absolute()
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=destination.parent) as archive:
            responses = self._connection.stream(
                self._connection.transfers.Download, request, retry=Retry.UNTIL_FIRST_RESPONSE
            )
            async with aclosing(responses):
                async for response in responses:
                    archive.write(response.piece.data)
                    if archive.tell() > _archives.MAX_BYTES:
                        raise errors.LimitExceeded(f"{path} is larger than 32 GiB", "download it in smaller parts")
            await io.run_blocking(_archives.unpack, archive, destination)


def _upload_destination(source: StrPath, path: StrPath) -> archive_pb2.Destination:
    """Splits `path` into the directory to unpack in, and the name that `source` has in the archive."""
    if Path(source).is_dir():
        directory = os.fspath(path) or "."
        return archive_pb2.Destination(path=f"{directory}/", name=".")
    name = os.fspath(path).rpartition("/")[2]
    if name in ("", ".", "..") or path == "~":
        message = f"the destination {path!r} is a directory, but the source is not"
        raise errors.InvalidInput(message, "include the file's name in the destination")
    return archive_pb2.Destination(path=f"{PurePosixPath(path).parent}/", name=name)


def _write_steps(target: daemon_pb2.Target, content: IO[bytes]) -> Iterator[daemon_pb2.WriteRequest]:
    yield daemon_pb2.WriteRequest(target=target)
    while chunk := content.read(CHUNK_BYTES):
        yield daemon_pb2.WriteRequest(data=chunk)
    yield daemon_pb2.WriteRequest(commit=True)


def _unpack_steps(destination: archive_pb2.Destination, archive: IO[bytes]) -> Iterator[archive_pb2.UnpackRequest]:
    yield archive_pb2.UnpackRequest(destination=destination)
    while chunk := archive.read(CHUNK_BYTES):
        yield archive_pb2.UnpackRequest(data=chunk)
    yield archive_pb2.UnpackRequest(commit=True)
