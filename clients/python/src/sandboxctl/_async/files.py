"""A sandbox's files, byte for byte."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import aclosing
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import IO, Any

from .. import _archives, errors
from .. import _io_async as io
from .._proto.sandboxctl.v1 import file_pb2, transfer_pb2
from .._proto.sandboxd.v1 import archive_pb2
from .._proto.sandboxd.v1 import file_pb2 as daemon_pb2
from .._target import File
from ..results import Entry
from .connection import Connection

CHUNK = 1 << 20
MAX_READ = 1 << 30


class Files:
    """Paths in the sandbox are absolute, or relative to its working directory."""

    _api: Connection
    id: str

    async def read_file(self, path: File) -> bytes:
        content, request = BytesIO(), file_pb2.ReadFileRequest(sandbox=self.id, path=os.fspath(path))
        async with aclosing(self._api.stream(self._api.files.ReadFile, request, reads=True)) as pieces:
            async for piece in pieces:
                if content.write(piece.data) and content.tell() > MAX_READ:
                    raise errors.LimitExceeded(f"{path} is larger than 1 GiB", "use download")
        return content.getvalue()

    async def write_file(self, path: File, content: str | bytes) -> None:
        """Text is written as UTF-8. Missing folders are made, and the file is replaced whole or not at all."""
        data = BytesIO(content.encode() if isinstance(content, str) else memoryview(content))
        steps = (
            daemon_pb2.WriteRequest(**step)
            for step in _steps({"target": daemon_pb2.Target(path=os.fspath(path))}, data)
        )
        requests = (file_pb2.WriteFileRequest(sandbox=self.id, step=step) for step in steps)
        reply = await self._api.once(self._api.files.WriteFile, io.requests(requests))
        if reply.written.split_links > 0:
            _archives.warn_of_split_links(1, [os.fspath(path)])

    async def list_files(self, path: File = ".") -> list[Entry]:
        entries: list[Entry] = []
        request, size = file_pb2.ListFilesRequest(sandbox=self.id, path=os.fspath(path)), 0
        async with aclosing(self._api.stream(self._api.files.ListFiles, request, reads=True)) as pages:
            async for page in pages:
                if (size := size + page.ByteSize() + 200 * len(page.entries)) > MAX_READ:
                    raise errors.LimitExceeded(f"the listing of {path} would take more than 1 GiB", "use exec")
                entries += page.entries
        return entries

    async def upload(self, source: File, path: File) -> None:
        """Makes a file or folder `path`. A folder is merged into one that is there. All of it goes, `.git` too."""
        name = os.fspath(path).rpartition("/")[2]
        if Path(source).is_dir():
            folder, name = os.fspath(path) or ".", "."
        elif name in ("", ".", "..") or path == "~":
            raise errors.InvalidInput(f"{path!r} is a folder, and the source is not", "give the file's whole path")
        else:
            folder = str(PurePosixPath(path).parent)
        with tempfile.TemporaryFile() as archive:
            await io.blocking(_archives.pack, Path(source), name, archive)
            first = {"destination": archive_pb2.Destination(path=f"{folder}/", name=name)}
            steps = (archive_pb2.UnpackRequest(**step) for step in _steps(first, archive))
            requests = (transfer_pb2.UploadRequest(sandbox=self.id, step=step) for step in steps)
            reply = await self._api.once(self._api.transfers.Upload, io.requests(requests))
        _archives.warn_of_split_links(reply.unpacked.split_count, reply.unpacked.split_paths)

    async def download(self, path: File, destination: File) -> None:
        """Makes a file or folder `destination`. A file replaces a file, and a folder needs a path that is free."""
        request, destination = (
            transfer_pb2.DownloadRequest(sandbox=self.id, path=os.fspath(path)),
            Path(destination).absolute(),
        )
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=destination.parent) as archive:
            async with aclosing(self._api.stream(self._api.transfers.Download, request, reads=True)) as pieces:
                async for reply in pieces:
                    if archive.write(reply.piece.data) and archive.tell() > _archives.MAX_BYTES:
                        raise errors.LimitExceeded(f"{path} is larger than 32 GiB", "download less at a time")
            await io.blocking(_archives.unpack, archive, destination)


def _steps(first: dict[str, Any], content: IO[bytes]) -> Iterator[dict[str, Any]]:
    yield first
    while piece := content.read(CHUNK):
        yield {"data": piece}
    yield {"commit": True}
