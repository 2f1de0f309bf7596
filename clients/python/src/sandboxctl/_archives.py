"""Files and folders as tar. An archive from a sandbox is hostile."""

import filecmp
import os
import shutil
import tarfile
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from .errors import AlreadyExists, InvalidInput, LimitExceeded, PermissionDenied

MAX_BYTES = 32 << 30
ENTRY_COST = 4096
MAX_HEADER = 64 << 10


class _Entry(tarfile.TarInfo):
    """Refuses, before it is acted on, any header that a daemon would not send."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        most = {tarfile.REGTYPE: MAX_BYTES, tarfile.DIRTYPE: 0, tarfile.SYMTYPE: 0}
        most |= dict.fromkeys([tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK], MAX_HEADER)
        if not 0 <= self.size <= most.get(self.type, -1):
            raise ValueError(f"{self.name!r} is not a file, a folder or a symbolic link of a possible size")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


def pack(source: Path, name: str, into: IO[bytes]) -> None:
    """It follows no link below `source`, and leaves out pipes, sockets and devices."""

    def plain(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if entry.islnk():
            original = source / PurePosixPath(entry.name).relative_to(name)
            entry.type, entry.linkname, entry.size = tarfile.REGTYPE, "", original.stat().st_size
        return entry if entry.isfile() or entry.isdir() or entry.issym() else None

    with tarfile.open(fileobj=into, mode="w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(source.resolve(strict=True), name, filter=plain)
    into.seek(0)


def unpack(archive: IO[bytes], destination: Path) -> None:
    """Makes its one item `destination`. Only a file replaces a file, and nothing lands unless all does."""
    archive.seek(0)
    with tempfile.TemporaryDirectory(prefix=".sandboxctl-", dir=destination.parent) as hidden:
        item = Path(hidden, "item")
        try:
            with tarfile.open(fileobj=archive, mode="r:", tarinfo=_Entry) as entries:
                _extract(entries, item)
        except (tarfile.TarError, FileExistsError, ValueError, OverflowError, RecursionError) as error:
            raise InvalidInput(f"the sandbox sent a damaged archive: {error}") from None
        is_file = destination.is_file() and not destination.is_symlink()
        if os.path.lexists(destination) and not (is_file and item.is_file()):
            raise AlreadyExists(f"{destination} is in the way", "name a path that does not exist yet")
        if is_file:
            _replace_file(item, destination)
        else:
            item.replace(destination)


def warn_of_split_links(count: int, paths: Sequence[str]) -> None:
    """`count` files were replaced that had other hard links, and `paths` names the first few."""
    if count > 0:
        names = ", ".join(map(repr, paths[:20])) + (f" and {count - len(paths)} more" if count > len(paths) else "")
        warnings.warn(f"split from other hard links, which keep the old content: {names}", stacklevel=2)


def _replace_file(new: Path, destination: Path) -> None:
    """Follows `sandboxctl cp`: a read-only file is refused, and any other keeps its owner and mode."""
    old = destination.stat()
    # A rename ignores the permissions of the file that it replaces, and `os.access` allows root everything.
    if not old.st_mode & 0o222 or not os.access(destination, os.W_OK):
        with suppress(PermissionError):
            if filecmp.cmp(new, destination, shallow=False):
                return
        raise PermissionDenied(f"{destination} is read-only", "make it writable with `chmod u+w`, or remove it")
    mode = old.st_mode & 0o777
    if new.stat().st_mode & 0o100:
        # An executable stays so for all who may read it.
        mode |= (mode & 0o444) >> 2
    new.chmod(mode)
    # Only root may give a file away. Any other user keeps the group if they are in it.
    for owner in (-1, old.st_uid):
        with suppress(OSError):
            os.chown(new, owner, old.st_gid)
    new.replace(destination)
    if old.st_nlink > 1:
        warn_of_split_links(1, [str(destination)])


def _extract(entries: tarfile.TarFile, item: Path) -> None:
    # An entry may lie only in a folder that was made here, so no link is ever followed.
    folders, room, top = {item.parent}, MAX_BYTES, None
    while entry := entries.next():
        top = top or entry.name
        entries.members.clear()  # type: ignore[attr-defined]
        parts = PurePosixPath(entry.name).relative_to(top).parts
        place = item.joinpath(*parts)
        if ".." in parts or place.parent not in folders:
            raise ValueError(f"{entry.name!r} leads out of it")
        if (room := room - entry.size - ENTRY_COST) < 0:
            raise LimitExceeded("it is larger than 32 GiB", "download less at a time")
        if entry.isdir():
            place.mkdir(entry.mode & 0o777 | 0o700)
            folders.add(place)
        elif entry.issym() and place != item:
            place.symlink_to(entry.linkname)
        elif entry.type == tarfile.REGTYPE and (content := entries.extractfile(entry)):
            with place.open("xb") as file:
                shutil.copyfileobj(content, file)
            place.chmod(entry.mode & 0o777)
            os.utime(place, (entry.mtime, entry.mtime))
        else:
            raise ValueError(f"{entry.name!r} is not a file, a folder or a symbolic link")
    if not item.exists():
        raise ValueError("it is empty")
