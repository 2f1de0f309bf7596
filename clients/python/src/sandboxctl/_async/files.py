"""Reads, writes and searches the files of a sandbox."""

import os
import posixpath
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from io import BytesIO, StringIO
from typing import Any

from .. import errors
from .._arguments import require_lists
from .._proto.sandboxctl.v1 import file_pb2
from .._proto.sandboxd.v1 import file_pb2 as daemon_pb2
from .._proto.sandboxd.v1 import search_pb2
from .._staging import warn_about_split_links
from .._target import StrPath
from ..results import Entry, FoundFiles, FoundLines, Lines, Match, Omissions
from .connection import CHUNK_BYTES, Connection, Retry

MAX_READ_BYTES = 1 << 30
"""The most memory that the result of one call may use."""
ITEM_OVERHEAD_BYTES = 200
"""The estimated memory that an item of a list uses beyond its encoded size."""
MAX_FILES_PER_REQUEST = 1024
MAX_REQUEST_BYTES = 4 << 20
DEFAULT_SEARCH_LIMIT = 10_000

Content = str | bytes
"""A file's content. Text is encoded as UTF-8."""


class Files:
    """The file methods of `Sandbox`.

    Paths in the sandbox are absolute, or relative to its working directory. A call that takes `user` has
    that user's permissions, and the files that it creates belong to that user.
    """

    _connection: Connection
    id: str
    workdir: str

    async def read_file(self, path: StrPath, *, offset: int = 0, length: int | None = None, user: str = "") -> bytes:
        """Returns a file's content, or `length` bytes from `offset` on. Use `download` for more than 1 GiB."""
        if offset < 0 or (length or 0) < 0:
            raise errors.InvalidInput("the offset or the length is negative", "count from the start of the file")
        content = BytesIO()
        request = file_pb2.ReadFileRequest(
            sandbox=self.id, path=os.fspath(path), offset=offset, length=length, user=user
        )
        async with aclosing(self._read(self._connection.files.ReadFile, request)) as responses:
            async for response in responses:
                content.write(response.data)
                if length is not None and content.tell() > length:
                    raise errors.LimitExceeded(f"the sandbox sent more than {length} bytes of {path}")
                _check_size(content.tell(), path, "use `download` instead")
        return content.getvalue()

    async def read_files(self, paths: Sequence[StrPath], *, user: str = "") -> list[bytes | errors.SandboxError]:
        """Returns the content of each file, up to 1 GiB in all. A file that cannot be read has its error instead."""
        require_lists(paths=paths)
        contents = [BytesIO() for _ in paths]
        failures: dict[int, errors.SandboxError] = {}
        size = 0
        for start in range(0, len(paths), MAX_FILES_PER_REQUEST):
            batch = [os.fspath(path) for path in paths[start : start + MAX_FILES_PER_REQUEST]]
            request = file_pb2.ReadFilesRequest(
                sandbox=self.id, read=daemon_pb2.ReadManyRequest(paths=batch, user=user)
            )
            async with aclosing(self._read(self._connection.files.ReadFiles, request)) as responses:
                async for response in responses:
                    size += response.ByteSize()
                    _check_size(size, "the content of the files", "read fewer at once, or use `download`")
                    for chunk in response.piece.chunks:
                        contents[start + _checked_index(chunk.index, batch)].write(chunk.data)
                    for failure in response.piece.failures:
                        failures[start + _checked_index(failure.index, batch)] = _error_of(failure)
        return [failures.get(index) or content.getvalue() for index, content in enumerate(contents)]

    async def read_lines(
        self, path: StrPath, *, skip: int = 0, limit: int = 2000, max_bytes: int = 1 << 20, user: str = ""
    ) -> Lines:
        """Returns up to `limit` lines of a UTF-8 or UTF-16 file. No further line is started after `max_bytes`."""
        read = daemon_pb2.ReadTextRequest(
            path=os.fspath(path), skip_lines=skip, max_lines=limit, max_bytes=max_bytes, user=user
        )
        request = file_pb2.ReadLinesRequest(sandbox=self.id, read=read)
        text = StringIO(newline="")
        summary = daemon_pb2.TextSummary()
        async with aclosing(self._read(self._connection.files.ReadLines, request)) as responses:
            async for response in responses:
                text.write(response.piece.text)
                _check_size(text.tell(), f"a line of {path}", "use `read_file` with a range")
                summary = response.piece.summary
        total_lines = summary.total_lines if summary.HasField("total_lines") else None
        return Lines(text.getvalue(), total_lines, summary.binary, summary.malformed, summary.size)

    async def write_file(self, path: StrPath, content: Content, *, user: str = "") -> None:
        """Writes a file atomically, and creates any missing parent directories."""
        target = daemon_pb2.Target(path=os.fspath(path), user=user)
        steps = _write_steps(target, _to_bytes(content))
        requests = (file_pb2.WriteFileRequest(sandbox=self.id, step=step) for step in steps)
        response = await self._connection.send_stream(self._connection.files.WriteFile, requests, _lost_write())
        if response.written.split_links > 0:
            warn_about_split_links(1, [target.path])

    async def write_files(
        self, files: Mapping[str, Content], *, user: str = "", check: bool = True
    ) -> dict[str, errors.SandboxError]:
        """Writes many files far faster than `write_file`, which waits for the disk each time.

        Each file is written atomically, and a failure does not stop the others. The first error is then raised. With
        `check=False`, the errors are returned by path instead.
        """
        failures: dict[str, errors.SandboxError] = {}
        for batch in _batches([(os.fspath(path), _to_bytes(content)) for path, content in files.items()]):
            failures |= await self._write_batch(batch, user)
        if check and failures:
            raise next(iter(failures.values()))
        return failures

    async def edit_file(self, path: StrPath, old: str, new: str, *, replace_all: bool = False, user: str = "") -> int:
        """Replaces text in a file, and returns the number of replacements. The file keeps its line endings and encoding.

        Raises `NoMatch` if `old` is not there, and `SeveralMatches` if it is not unique and `replace_all` is not set.
        """
        target = daemon_pb2.Target(path=os.fspath(path), user=user)
        edit = daemon_pb2.EditRequest(target=target, old_text=old, new_text=new, replace_all=replace_all)
        request = file_pb2.EditFileRequest(sandbox=self.id, edit=edit)
        outcome = (await self._connection.call_once(self._connection.files.EditFile, request, _lost_write())).edited
        if outcome.HasField("several_matches"):
            message = f"the text appears {outcome.several_matches.count} times in {path}"
            raise errors.SeveralMatches(message, "include more of the surrounding text, or set replace_all")
        if not outcome.HasField("edited"):
            raise errors.NoMatch(f"the text was not found in {path}", "read the file, and copy the text exactly")
        if outcome.edited.split_links > 0:
            warn_about_split_links(1, [target.path])
        return int(outcome.edited.replacements)

    async def list_files(self, path: StrPath = ".", *, user: str = "") -> list[Entry]:
        """Returns a directory's entries, sorted by name."""
        entries: list[Entry] = []
        size = 0
        request = file_pb2.ListFilesRequest(sandbox=self.id, path=os.fspath(path), user=user)
        async with aclosing(self._read(self._connection.files.ListFiles, request)) as pages:
            async for page in pages:
                size += page.ByteSize() + ITEM_OVERHEAD_BYTES * len(page.entries)
                _check_size(size, f"the listing of {path}", "use `find_files` to list only the files that you need")
                entries += page.entries
        return entries

    async def find_files(
        self, glob: str = "", path: StrPath = ".", *, include_ignored: bool = False, limit: int = DEFAULT_SEARCH_LIMIT
    ) -> FoundFiles:
        """Finds the files below `path` that match `glob`. A glob without a slash matches names at any depth.

        As in the `glob` tool, `.git` and symbolic links are skipped, and by default so is what git ignores.
        """
        scope = search_pb2.Scope(path=os.fspath(path), glob=glob, include_ignored=include_ignored)
        request = file_pb2.FindFilesRequest(sandbox=self.id, glob=search_pb2.GlobRequest(scope=scope))
        paths: list[str] = []
        omissions = Omissions()
        size = 0
        async with aclosing(self._read(self._connection.files.FindFiles, request)) as responses:
            async for response in responses:
                size += response.ByteSize()
                _check_size(size, "the result", "lower the limit")
                paths += [posixpath.join(self.workdir, found) for found in response.piece.paths]
                if len(paths) > limit:
                    return FoundFiles(paths[:limit], truncated=True, omissions=Omissions())
                omissions = response.piece.omissions
        return FoundFiles(paths, truncated=False, omissions=omissions)

    async def search_files(
        self,
        pattern: str,
        path: StrPath = ".",
        *,
        glob: str = "",
        literal: bool = False,
        ignore_case: bool = False,
        include_ignored: bool = False,
        limit: int = DEFAULT_SEARCH_LIMIT,
    ) -> FoundLines:
        """Finds the lines that match a regular expression, in the files that `find_files` would find."""
        scope = search_pb2.Scope(path=os.fspath(path), glob=glob, include_ignored=include_ignored)
        grep = search_pb2.GrepRequest(scope=scope, pattern=pattern, literal=literal, ignore_case=ignore_case)
        request = file_pb2.SearchFilesRequest(sandbox=self.id, grep=grep)
        matches: list[Match] = []
        omissions = Omissions()
        size = 0
        async with aclosing(self._read(self._connection.files.SearchFiles, request)) as responses:
            async for response in responses:
                size += response.ByteSize()
                _check_size(size, "the result", "lower the limit")
                for file in response.piece.files:
                    found = posixpath.join(self.workdir, file.path)
                    matches += [Match(found, line.number, line.text) for line in file.lines]
                if len(matches) > limit:
                    return FoundLines(matches[:limit], truncated=True, omissions=Omissions())
                omissions = response.piece.omissions
        return FoundLines(matches, truncated=False, omissions=omissions)

    def _read(self, method: Any, request: Any) -> AsyncGenerator[Any, None]:
        return self._connection.stream(method, request, retry=Retry.UNTIL_FIRST_RESPONSE)

    async def _write_batch(self, batch: list[tuple[str, bytes]], user: str) -> dict[str, errors.SandboxError]:
        first_path, first_content = batch[0]
        if len(first_content) > MAX_REQUEST_BYTES:
            try:
                await self.write_file(first_path, first_content, user=user)
            except errors.SandboxError as error:
                if error.errno is None:
                    raise
                return {first_path: error}
            return {}

        request = file_pb2.WriteFilesRequest(sandbox=self.id, write=daemon_pb2.WriteManyRequest(user=user))
        for path, content in batch:
            request.write.files.add(path=path, data=content)
        written = (await self._connection.call_once(self._connection.files.WriteFiles, request, _lost_write())).written
        paths = [path for path, _ in batch]
        warn_about_split_links(len(written.split), [paths[_checked_index(index, paths)] for index in written.split])
        return {paths[_checked_index(failure.index, paths)]: _error_of(failure) for failure in written.failures}


def _to_bytes(content: Content) -> bytes:
    if isinstance(content, str):
        return content.encode()
    if isinstance(content, bytes):
        return content
    # `memoryview` raises TypeError for None and for a number, which `bytes` would take as a length.
    return bytes(memoryview(content))


def _batches(files: list[tuple[str, bytes]]) -> Iterator[list[tuple[str, bytes]]]:
    """Groups files into requests. A file that is too large for a request is a group by itself."""
    batch: list[tuple[str, bytes]] = []
    size = 0
    for path, content in files:
        file_size = len(path) + len(content)
        if batch and (size + file_size > MAX_REQUEST_BYTES or len(batch) == MAX_FILES_PER_REQUEST):
            yield batch
            batch = []
            size = 0
        batch.append((path, content))
        size += file_size
    if batch:
        yield batch


def _write_steps(target: daemon_pb2.Target, content: bytes) -> Iterator[daemon_pb2.WriteRequest]:
    yield daemon_pb2.WriteRequest(target=target)
    for start in range(0, len(content), CHUNK_BYTES):
        yield daemon_pb2.WriteRequest(data=content[start : start + CHUNK_BYTES])
    yield daemon_pb2.WriteRequest(commit=True)


def _check_size(size: int, subject: StrPath, hint: str) -> None:
    if size > MAX_READ_BYTES:
        raise errors.LimitExceeded(f"{subject} is larger than 1 GiB", hint)


def _checked_index(index: int, paths: Sequence[str]) -> int:
    if index >= len(paths):
        raise errors.SandboxError("the sandbox answered for a file that was not requested")
    return index


def _error_of(failure: daemon_pb2.FileFailure) -> errors.SandboxError:
    number = failure.errno if failure.HasField("errno") else None
    return errors.of_reason(failure.reason, failure.message, failure.hint or None, False, "file", number)


def _lost_write() -> errors.Interrupted:
    return errors.interrupted("each file has either its old content or the new", "read it to find out which")
