"""A sandbox backend for deepagents. Its file tools run in the daemon, so the image needs no Python."""

import base64
import errno
import mimetypes
import posixpath

from deepagents.backends.protocol import (
    BackendProtocol,
    EditResult,
    ExecuteResponse,
    FileData,
    FileDownloadResponse,
    FileInfo,
    FileUploadResponse,
    GlobResult,
    GrepMatch,
    GrepResult,
    LsResult,
    ReadResult,
    WriteResult,
)
from deepagents.backends.sandbox import BaseSandbox
from deepagents.backends.utils import InvalidGlobPatternError, compile_grep_include_glob, normalize_read_bounds

from . import Sandbox, errors
from ._proto.sandboxd.v1 import file_pb2

DEFAULT_TIMEOUT_SECONDS = 30 * 60
MAX_READ_BYTES = 500 << 10
"""The limit of deepagents' own `read`, for a page of text and for a binary file."""
MAX_RESULTS = 100_000
MEDIA_TYPES = ("audio/", "image/", "video/", "application/pdf")
"""The files that the model gets as they are, and not as lines of text."""
ERROR_CODES: dict[int | None, str] = {
    errno.ENOENT: "file_not_found",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: "invalid_path",
    errno.ENAMETOOLONG: "invalid_path",
}


class SandboxctlBackend(BaseSandbox):
    """Gives an agent a sandbox, which the caller creates and removes.

    A failure that the agent's own input has caused is returned to the model. Any other raises a `SandboxError`.
    """

    # `BaseSandbox` runs Python scripts in the sandbox for these. The protocol's versions call the methods below.
    als = BackendProtocol.als
    aread = BackendProtocol.aread
    awrite = BackendProtocol.awrite
    aedit = BackendProtocol.aedit
    agrep = BackendProtocol.agrep
    aglob = BackendProtocol.aglob

    def __init__(self, sandbox: Sandbox, *, timeout: float = DEFAULT_TIMEOUT_SECONDS):
        """`timeout` applies to each command for which the agent gives none."""
        self.sandbox = sandbox
        self._timeout = timeout

    @property
    def id(self) -> str:
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        seconds = self._timeout if timeout is None else timeout
        try:
            result = self.sandbox.exec(command, timeout=seconds or None, merge_output=True)
        except errors.SandboxError as error:
            return ExecuteResponse(output=f"Error: {_for_model(error)}", exit_code=1)
        notes = [f"Network: {refusal}" for refusal in result.refusals if not result.ok]
        if result.timed_out:
            notes.append(f"Command timed out after {seconds} seconds")
        if result.oom_killed:
            notes.append("A process was killed at the sandbox's memory limit")
        output = result.stdout + "".join(f"\n[{note}]" for note in notes)
        return ExecuteResponse(output=output, exit_code=result.exit_status, truncated=result.dropped_bytes > 0)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        failures = self.sandbox.write_files({path: data for path, data in files if _is_valid(path)}, check=False)
        codes = {path: _code_of(error) for path, error in failures.items()}
        return [FileUploadResponse(path, codes.get(path) if _is_valid(path) else "invalid_path") for path, _ in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        valid_paths = list(filter(_is_valid, paths))
        contents = dict(zip(valid_paths, self.sandbox.read_files(valid_paths), strict=True))
        responses = []
        for path in paths:
            content = contents.get(path)
            if isinstance(content, bytes):
                responses.append(FileDownloadResponse(path, content))
            else:
                responses.append(FileDownloadResponse(path, error=_code_of(content) if content else "invalid_path"))
        return responses

    def ls(self, path: str) -> LsResult:
        try:
            entries = self.sandbox.list_files(path)
        except errors.SandboxError as error:
            return LsResult(error=f"Path '{path}': {_code_of(error)}")
        infos = []
        for entry in entries:
            is_directory = entry.kind == file_pb2.ENTRY_KIND_FOLDER
            infos.append(FileInfo(path=posixpath.join(path, entry.name), is_dir=is_directory, size=entry.size))
        return LsResult(entries=infos)

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        offset, limit = normalize_read_bounds(offset, limit)
        try:
            if _is_media(file_path):
                return self._read_binary(file_path)
            lines = self.sandbox.read_lines(file_path, skip=offset, limit=max(limit, 1), max_bytes=MAX_READ_BYTES)
            if lines.is_binary:
                return self._read_binary(file_path)
        except errors.SandboxError as error:
            return ReadResult(error=f"File '{file_path}': {_code_of(error)}")
        if lines.total_lines == 0 or limit == 0:
            return ReadResult(
                file_data=FileData(content="", encoding="utf-8"), no_lines_requested=lines.total_lines != 0
            )
        if not lines.text:
            return ReadResult(error=f"Line offset {offset} exceeds file length ({lines.total_lines} lines)")

        page = lines.text.replace("\r\n", "\n").removesuffix("\n").split("\n")
        if len(page[-1]) > MAX_READ_BYTES:
            page[-1] = f"{page[-1][:MAX_READ_BYTES]} [The rest of this line was truncated due to size limits.]"
        end_line = offset + len(page)
        return ReadResult(
            file_data=FileData(content="\n".join(page), encoding="utf-8"),
            total_lines=lines.total_lines,
            start_line=offset + 1,
            end_line=end_line,
            next_offset=None if end_line == lines.total_lines else end_line,
        )

    def write(self, file_path: str, content: str) -> WriteResult:
        try:
            self.sandbox.write_files({file_path: content})
        except errors.SandboxError as error:
            return WriteResult(error=f"Failed to write file '{file_path}': {_for_model(error)}")
        return WriteResult(path=file_path)

    def edit(self, file_path: str, old_string: str, new_string: str, replace_all: bool = False) -> EditResult:
        try:
            count = self.sandbox.edit_file(file_path, old_string, new_string, replace_all=replace_all)
        except errors.FileNotFound:
            return EditResult(error=f"Error: File '{file_path}' not found")
        except errors.SeveralMatches as error:
            return EditResult(error=f"Error: The string appears multiple times: {error}")
        except errors.SandboxError as error:
            return EditResult(error=f"Error: {_for_model(error)}")
        return EditResult(path=file_path, occurrences=count)

    def glob(self, pattern: str, path: str | None = None) -> GlobResult:
        root = self._absolute(path)
        try:
            matches = compile_grep_include_glob(pattern)
            found = self.sandbox.find_files(_wider_glob(pattern), root, include_ignored=True, limit=MAX_RESULTS)
        except InvalidGlobPatternError as error:
            return GlobResult(error=str(error))
        except errors.SandboxError as error:
            return GlobResult(error=f"Path '{root}': {_for_model(error)}")
        infos = [FileInfo(path=file, is_dir=False) for file in found.paths if matches(posixpath.relpath(file, root))]
        if found.truncated:
            return GlobResult(matches=infos, truncated=True, truncation_reason="budget")
        if found.omissions.unreadable.count:
            return GlobResult(matches=infos, truncated=True, truncation_reason="unreadable")
        return GlobResult(matches=infos)

    def grep(
        self,
        pattern: str,
        path: str | None = None,
        glob: str | None = None,
        *,
        max_count: int | None = None,
        ignore_case: bool = False,
    ) -> GrepResult:
        root = self._absolute(path)
        try:
            includes = compile_grep_include_glob(glob) if glob else None
            found = self.sandbox.search_files(
                pattern,
                root,
                glob=_wider_glob(glob or ""),
                literal=True,
                ignore_case=ignore_case,
                include_ignored=True,
                limit=MAX_RESULTS if glob or max_count is None else max_count,
            )
        except InvalidGlobPatternError as error:
            return GrepResult(error=str(error))
        except errors.SandboxError as error:
            return GrepResult(error=f"Path '{root}': {_for_model(error)}")
        matches = [
            GrepMatch(path=match.path, line=match.line, text=match.text)
            for match in found.matches
            if includes is None or match.path == root or includes(posixpath.relpath(match.path, root))
        ]
        kept = matches[:max_count]
        return GrepResult(matches=kept, truncated=found.truncated or len(kept) < len(matches))

    def _absolute(self, path: str | None) -> str:
        return posixpath.normpath(posixpath.join(self.sandbox.workdir, path or ""))

    def _read_binary(self, path: str) -> ReadResult:
        content = self.sandbox.read_file(path, length=MAX_READ_BYTES + 1)
        if len(content) > MAX_READ_BYTES:
            return ReadResult(
                error=f"File '{path}': Binary file exceeds maximum preview size of {MAX_READ_BYTES} bytes"
            )
        return ReadResult(file_data=FileData(content=base64.b64encode(content).decode(), encoding="base64"))


def _is_valid(path: str) -> bool:
    return path.startswith("/") and "\0" not in path


def _is_media(path: str) -> bool:
    # `.ts` is registered as a video format, and SVG is text.
    media_type = mimetypes.guess_type(path)[0] or ""
    return media_type.startswith(MEDIA_TYPES) and not path.endswith((".ts", ".mts", ".svg"))


def _wider_glob(pattern: str) -> str:
    """A glob for the daemon that matches at least the files that `pattern` does, whose rules differ in detail."""
    name = pattern.rpartition("/")[2]
    return "" if any(character in pattern for character in "{}[]\\!#") or name in ("", "**") else name


def _for_model(error: errors.SandboxError) -> str:
    """The text of an error that the agent can do something about. Raises any other."""
    if error.caused_by_task or isinstance(error, errors.InvalidInput | errors.LimitExceeded):
        return str(error)
    raise error


def _code_of(error: errors.SandboxError) -> str:
    return ERROR_CODES.get(error.errno) or _for_model(error)
