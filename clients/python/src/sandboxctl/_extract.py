"""Extracts a tar stream as it arrives. The stream comes from a sandbox, so it is untrusted."""

import errno
import os
import threading

from . import _tar
from .errors import InvalidInput, LimitExceeded

MAX_BYTES = 32 << 30
"""The size limit of a download."""
ENTRY_OVERHEAD_BYTES = 4096
"""Each entry counts this much toward `MAX_BYTES` on top of its content, which also limits the number of entries."""
MAX_LONG_TEXT_BYTES = 64 << 10
MAX_TRAILER_BYTES = 64 << 10
MAX_DEPTH = 256
MAX_DIRECTORY_PATH_BYTES = 256 << 20
"""The most memory that the paths of the directories may use."""
CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
ZERO_BLOCK = bytes(_tar.BLOCK_BYTES)


class Extractor:
    """Writes the archive's first entry to `root`, which must not exist, and the other entries below that."""

    def __init__(self, root: str):
        self._root = os.fsencode(root)
        # `close` may come from another thread than `feed`, when an asyncio task is cancelled.
        self._lock = threading.Lock()
        self._unparsed = b""
        self._remaining_bytes = MAX_BYTES
        self._has_ended = False
        # What the name of every entry but the first starts with.
        self._prefix: bytes | None = None
        # An entry's parent must be a directory that this object created, so no symbolic link is ever followed.
        self._directories: set[bytes] = set()
        self._directory_path_bytes = 0
        self._long_texts: dict[bytes, bytes] = {}
        # The modes that the umask leaves whole, for which a new file needs no further call.
        self._unmasked_modes: set[int] = set()
        # The file whose content is arriving.
        self._descriptor: int | None = None
        self._mtime = 0
        self._unwritten_bytes = 0
        self._padding_bytes = 0

    def feed(self, chunk: bytes) -> None:
        with self._lock:
            data = self._unparsed + chunk
            try:
                offset = self._parse(data)
            except (FileExistsError, ValueError, OverflowError) as error:
                raise _invalid(str(error)) from None
            except OSError as error:
                if error.errno != errno.ENAMETOOLONG:
                    raise
                raise _unfit("it has a path that is too long for this machine", errno.ENAMETOOLONG) from None
            self._unparsed = data[offset:]
            if self._has_ended and len(self._unparsed) > MAX_TRAILER_BYTES:
                raise _invalid("data follows its end")

    def finish(self) -> None:
        """Fails unless the archive was complete."""
        if not self._has_ended:
            raise _invalid("it is incomplete")
        if self._prefix is None:
            raise _unfit("it is a pipe, a socket or a device", errno.EINVAL)

    def close(self) -> None:
        with self._lock:
            self._has_ended = True
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None

    def _parse(self, data: bytes) -> int:
        """Handles as much of `data` as is complete, and returns the offset of the rest."""
        offset = 0
        while not self._has_ended:
            if self._descriptor is not None:
                offset += self._write_content(self._descriptor, memoryview(data)[offset:])
                if self._unwritten_bytes > 0:
                    break
            start = offset + self._padding_bytes
            end = start + _tar.BLOCK_BYTES
            if end > len(data):
                break
            if data.startswith(ZERO_BLOCK, start):
                self._has_ended = True
                break
            header = _tar.decode(data, start)
            if header.kind in (_tar.LONG_NAME, _tar.LONG_LINK):
                if header.size > MAX_LONG_TEXT_BYTES or header.kind in self._long_texts:
                    raise ValueError("it has an invalid long name")
                if end + header.size > len(data):
                    break
                self._long_texts[header.kind] = _tar.until_nul(data[end : end + header.size])
                end += header.size
            else:
                self._create(header)
            self._padding_bytes = _tar.padding(header.size)
            offset = end
        return offset

    def _create(self, header: _tar.Header) -> None:
        self._remaining_bytes -= header.size + ENTRY_OVERHEAD_BYTES
        if self._remaining_bytes < 0:
            raise LimitExceeded("the download is larger than 32 GiB", "download it in smaller parts")
        name = self._long_texts.pop(_tar.LONG_NAME, header.name)
        link = self._long_texts.pop(_tar.LONG_LINK, header.link)
        path = self._path_of(name)
        mode = header.mode & 0o777
        if header.kind == _tar.FILE:
            self._descriptor = os.open(path, CREATE_FLAGS, mode)
            if mode not in self._unmasked_modes:
                self._set_mode(self._descriptor, mode)
            self._unwritten_bytes = header.size
            self._mtime = header.mtime
        elif header.kind == _tar.DIRECTORY and header.size == 0:
            if name.count(b"/") > MAX_DEPTH:
                raise ValueError("it is nested too deeply")
            self._directory_path_bytes += len(path)
            if self._directory_path_bytes > MAX_DIRECTORY_PATH_BYTES:
                raise LimitExceeded("the download has too many directories", "download it in smaller parts")
            os.mkdir(path, mode | 0o700)
            self._directories.add(path)
        elif header.kind == _tar.SYMLINK and header.size == 0 and link and path != self._root:
            os.symlink(link, path)
        else:
            raise ValueError(f"{name!r} has an unsupported file type")

    def _set_mode(self, descriptor: int, mode: int) -> None:
        if os.fstat(descriptor).st_mode & 0o777 == mode:
            self._unmasked_modes.add(mode)
        else:
            os.fchmod(descriptor, mode)

    def _path_of(self, name: bytes) -> bytes:
        name = name.removeprefix(b"./").rstrip(b"/")
        if self._prefix is None:
            self._prefix = b"" if name in (b"", b".") else name + b"/"
            return self._root
        path = self._root + b"/" + name[len(self._prefix) :]
        parent, _, file_name = path.rpartition(b"/")
        if not name.startswith(self._prefix) or parent not in self._directories or file_name in (b"", b".", b".."):
            raise ValueError(f"{name!r} is outside the destination")
        return path

    def _write_content(self, descriptor: int, data: memoryview) -> int:
        """Writes the part of `data` that belongs to the open file, and returns its length."""
        content = data[: self._unwritten_bytes]
        length = len(content)
        while content:
            content = content[os.write(descriptor, content) :]
        self._unwritten_bytes -= length
        if self._unwritten_bytes == 0:
            os.utime(descriptor, (self._mtime, self._mtime))
            self._descriptor = None
            os.close(descriptor)
        return length


def _invalid(cause: str) -> InvalidInput:
    return InvalidInput(f"the sandbox sent an invalid archive: {cause}")


def _unfit(cause: str, number: int) -> InvalidInput:
    error = InvalidInput(f"cannot download the item: {cause}", "archive it in the sandbox, and download that file")
    error.errno = number
    return error
