"""Copies directories and patches between this machine and a sandbox."""

import os
import tempfile
import warnings
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import IO

from .. import _io_async as io
from .. import _pack, _program, _staging, errors
from .._arguments import require_lists
from .._extract import MAX_BYTES
from .._proto.sandboxctl.v1 import repository_pb2, transfer_pb2
from .._proto.sandboxd.v1 import archive_pb2, repo_pb2
from .._target import StrPath
from .connection import CHUNK_BYTES, Connection, Retry
from .files import MAX_READ_BYTES

OMISSION_CAUSES = {
    "nested": "they are nested repositories",
    "pointers": "they are in LFS, so the patch has only their pointers",
    "unreadable": "they are withheld or unreadable",
    "ignored": "git ignores them",
}


class Transfers:
    """The methods of `Sandbox` that copy trees of files. An upload or a download is applied whole or not at all."""

    _connection: Connection
    id: str

    async def upload(self, source: StrPath, path: StrPath, *, user: str = "") -> None:
        """Copies the local file or directory `source` to `path` in the sandbox.

        A directory is merged into any existing directory at `path`. Nothing is excluded, not even `.git`: see `copy`.
        """
        real_source = Path(source).resolve(strict=True)
        destination = _directory_destination(path) if real_source.is_dir() else _file_destination(path)
        destination.user = user
        await self._upload(destination, _pack.pack(os.fsencode(real_source), destination.name.encode()))

    async def copy(
        self,
        directory: StrPath,
        path: StrPath = ".",
        *,
        share: Sequence[str] = (),
        on_withheld: Callable[[str], None] | None = None,
        include_ignored: bool = False,
        user: str = "",
    ) -> None:
        """Copies a project into the directory `path`, as `--copy` does. This needs the `sandboxctl` program.

        What git ignores is left out, and credential files are withheld unless `share` lists them. A warning names
        those, or `on_withheld` gets its text.
        """
        require_lists(share=share)
        options = ["--no-ignore"] if include_ignored else []
        with tempfile.TemporaryFile() as archive:
            await io.run_blocking(_program.pack, os.fspath(directory), options, share, on_withheld, archive)
            await self.upload_archive(archive, path, user=user)

    async def upload_archive(self, archive: IO[bytes], path: StrPath = ".", *, user: str = "") -> None:
        """Unpacks an uncompressed tar archive of files, directories and symbolic links in the directory `path`."""
        destination = _directory_destination(path)
        destination.user = user
        await self._upload(destination, iter(lambda: archive.read(CHUNK_BYTES), b""))

    async def download(self, path: StrPath, destination: StrPath, *, user: str = "") -> None:
        """Copies the file or directory at `path` in the sandbox to the local path `destination`.

        `destination` can be a new path or an empty directory. A file can also replace an existing file.
        """
        with _staging.receiving(Path(destination).absolute(), PurePosixPath(path).name) as extractor:
            async with aclosing(self._download(os.fspath(path), user)) as chunks:
                async for chunk in chunks:
                    await io.run_blocking(extractor.feed, chunk)

    async def download_archive(self, path: StrPath, archive: IO[bytes], *, user: str = "") -> None:
        """Writes the contents of the directory `path` to `archive`, as a tar archive. Treat that as untrusted."""
        size = 0
        async with aclosing(self._download(f"{os.fspath(path) or '.'}/.", user)) as chunks:
            async for chunk in chunks:
                size += archive.write(chunk)
                if size > MAX_BYTES:
                    raise errors.LimitExceeded(f"{path} is larger than 32 GiB", "download it in smaller parts")

    async def diff(self, path: StrPath | None = None, *, base: str | None = None) -> bytes:
        """Returns a patch of all changes since the repository came into the sandbox, or since the commit `base`.

        The patch includes uncommitted and new files, and `git apply` takes it. A warning names what it leaves out.
        """
        survey = repository_pb2.SurveyRequest(sandbox=self.id, path=None if path is None else os.fspath(path))
        repository = (await self._connection.call_with_retry(self._connection.repositories.Survey, survey)).repository
        item = repo_pb2.SendRequest(path=repository.path, patch=repo_pb2.Patch(base=base))
        request = repository_pb2.ExportRequest(sandbox=self.id, item=item)
        responses = self._connection.stream(
            self._connection.repositories.Export, request, retry=Retry.UNTIL_FIRST_RESPONSE
        )
        patch = BytesIO()
        examples: dict[str, str] = {}
        has_base = base is None
        async with aclosing(responses):
            async for response in responses:
                has_base = has_base or response.piece.base == base
                patch.write(response.piece.data)
                if patch.tell() > MAX_READ_BYTES:
                    raise errors.LimitExceeded("the patch is larger than 1 GiB", "use `sandboxctl diff`")
                for field, cause in OMISSION_CAUSES.items():
                    if paths := getattr(response.piece, field):
                        examples.setdefault(cause, paths[0])
        if not has_base:
            raise errors.SetupError("the sandbox's daemon is too old for `base`", "create a new sandbox")
        for cause, example in examples.items():
            warnings.warn(f"the patch leaves out files such as {example!r}, because {cause}", stacklevel=2)
        return patch.getvalue()

    async def _upload(self, destination: archive_pb2.Destination, chunks: Iterable[bytes]) -> None:
        requests = (transfer_pb2.UploadRequest(sandbox=self.id, step=step) for step in _steps(destination, chunks))
        if_lost = errors.interrupted("the sandbox has either the whole upload or none of it", "upload it again")
        unpacked = (await self._connection.send_stream(self._connection.transfers.Upload, requests, if_lost)).unpacked
        _staging.warn_about_split_links(unpacked.split_count, unpacked.split_paths)

    async def _download(self, path: str, user: str) -> AsyncGenerator[bytes, None]:
        request = transfer_pb2.DownloadRequest(sandbox=self.id, path=path, user=user)
        responses = self._connection.stream(
            self._connection.transfers.Download, request, retry=Retry.UNTIL_FIRST_RESPONSE
        )
        try:
            async with aclosing(responses):
                async for response in responses:
                    yield response.piece.data
        except errors.Disconnected as error:
            message = "the connection to the controller was lost, so the download did not finish"
            raise errors.Disconnected(message, "download it again", retryable=True) from error


def _directory_destination(path: StrPath) -> archive_pb2.Destination:
    return archive_pb2.Destination(path=f"{os.fspath(path) or '.'}/", name=".")


def _file_destination(path: StrPath) -> archive_pb2.Destination:
    """Splits `path` into the directory to unpack in, and the name that the file has in the archive."""
    name = os.fspath(path).rpartition("/")[2]
    if name in ("", ".", "..") or path == "~":
        message = f"the destination {path!r} is a directory, but the source is not"
        raise errors.InvalidInput(message, "include the file's name in the destination")
    return archive_pb2.Destination(path=f"{PurePosixPath(path).parent}/", name=name)


def _steps(destination: archive_pb2.Destination, chunks: Iterable[bytes]) -> Iterator[archive_pb2.UnpackRequest]:
    yield archive_pb2.UnpackRequest(destination=destination)
    for chunk in chunks:
        yield archive_pb2.UnpackRequest(data=chunk)
    yield archive_pb2.UnpackRequest(commit=True)
