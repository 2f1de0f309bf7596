"""Turns a local file or directory into a tar stream."""

import os
import stat
from collections.abc import Iterator

from . import _tar

CHUNK_BYTES = 256 << 10
"""Small enough that the sandbox unpacks one chunk while the next is read."""
OPEN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def pack(source: bytes, name: bytes) -> Iterator[bytes]:
    """Yields an archive that has `source` under `name`.

    Symbolic links are not followed. Pipes, sockets and devices are skipped, and each hard link becomes a file.
    """
    chunk = bytearray()
    for piece in _entries(source, name):
        chunk += piece
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk) + _tar.END


def _entries(source: bytes, name: bytes) -> Iterator[bytes]:
    if not os.path.isdir(source):
        yield from _file(source, name)
        return
    directories = [(source, name)]
    while directories:
        directory, directory_name = directories.pop()
        yield _tar.encode(_tar.DIRECTORY, directory_name, os.lstat(directory).st_mode & 0o777)
        with os.scandir(directory) as entries:
            for entry in entries:
                entry_name = directory_name + b"/" + entry.name
                if entry.is_file(follow_symlinks=False):
                    yield from _file(entry.path, entry_name)
                elif entry.is_symlink():
                    yield _tar.encode(_tar.SYMLINK, entry_name, 0o777, link=os.readlink(entry.path))
                elif entry.is_dir():
                    directories.append((entry.path, entry_name))


def _file(path: bytes, name: bytes) -> Iterator[bytes]:
    descriptor = os.open(path, OPEN_FLAGS)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(f"{os.fsdecode(path)} is not a regular file")
        yield _tar.encode(_tar.FILE, name, status.st_mode & 0o777, status.st_size, int(status.st_mtime))
        remaining = status.st_size
        while remaining > 0:
            data = os.read(descriptor, min(remaining, CHUNK_BYTES))
            if not data:
                raise OSError(f"{os.fsdecode(path)} shrank while it was being copied")
            remaining -= len(data)
            yield data
        yield bytes(_tar.padding(status.st_size))
    finally:
        os.close(descriptor)
