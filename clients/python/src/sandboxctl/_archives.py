"""Packs and unpacks tar archives. An archive that comes from a sandbox is untrusted."""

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
"""The size limit of a download."""
ENTRY_OVERHEAD_BYTES = 4096
"""Each entry counts this much toward `MAX_BYTES` on top of its content, which also limits the number of entries."""
MAX_LONG_NAME_BYTES = 64 << 10
MAX_PATHS_IN_WARNING = 20

MAX_SIZE_BY_TYPE = {
    tarfile.REGTYPE: MAX_BYTES,
    tarfile.DIRTYPE: 0,
    tarfile.SYMTYPE: 0,
    tarfile.GNUTYPE_LONGNAME: MAX_LONG_NAME_BYTES,
    tarfile.GNUTYPE_LONGLINK: MAX_LONG_NAME_BYTES,
}
"""The entry types that a daemon sends, and the largest valid size of each."""


class _ValidatedTarInfo(tarfile.TarInfo):
    """Rejects a header that a daemon would never send, before `tarfile` acts on it."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type not in MAX_SIZE_BY_TYPE:
            raise _unsupported_type(self)
        if not 0 <= self.size <= MAX_SIZE_BY_TYPE[self.type]:
            raise ValueError(f"{self.name!r} has an invalid size")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


def pack(source: Path, name: str, output: IO[bytes]) -> None:
    """Archives `source` under `name`, and rewinds `output`.

    Symbolic links below `source` are not followed. Pipes, sockets and devices are skipped.
    """

    def filter_entry(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if entry.islnk():
            # The daemon does not accept hard links, so store another copy of the content.
            original = source / PurePosixPath(entry.name).relative_to(name)
            entry.type = tarfile.REGTYPE
            entry.linkname = ""
            entry.size = original.stat().st_size
        if entry.isfile() or entry.isdir() or entry.issym():
            return entry
        return None

    with tarfile.open(fileobj=output, mode="w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(source.resolve(strict=True), name, filter=filter_entry)
    output.seek(0)


def unpack(archive: IO[bytes], destination: Path) -> None:
    """Extracts the archive's single top-level file or directory to `destination`, completely or not at all.

    An existing `destination` is replaced only if both it and the extracted item are regular files.
    """
    archive.seek(0)
    with tempfile.TemporaryDirectory(prefix=".sandboxctl-", dir=destination.parent) as staging_dir:
        staged = Path(staging_dir, "item")
        try:
            with tarfile.open(fileobj=archive, mode="r:", tarinfo=_ValidatedTarInfo) as tar:
                _extract(tar, staged)
        except (tarfile.TarError, FileExistsError, ValueError, OverflowError, RecursionError) as error:
            raise InvalidInput(f"the sandbox sent an invalid archive: {error}") from None

        if destination.is_file() and not destination.is_symlink() and staged.is_file():
            _replace_file(staged, destination)
        elif os.path.lexists(destination):
            raise AlreadyExists(f"{destination} already exists", "choose a path that does not exist yet")
        else:
            staged.replace(destination)


def warn_about_split_links(count: int, paths: Sequence[str]) -> None:
    """Warns that `count` replaced files had other hard links. `paths` lists the first few of those files."""
    if count <= 0:
        return
    names = ", ".join(repr(path) for path in paths[:MAX_PATHS_IN_WARNING])
    if count > len(paths):
        names += f" and {count - len(paths)} more"
    warnings.warn(
        f"these files were split from their other hard links, which keep the old content: {names}", stacklevel=2
    )


def _replace_file(staged: Path, destination: Path) -> None:
    """Replaces a file as `sandboxctl cp` does: keeps its owner and mode, and refuses to change a read-only file."""
    old = destination.stat()
    # Both checks are needed: a rename ignores the permissions of the file that it replaces, and `os.access` always
    # succeeds for root.
    is_writable = old.st_mode & 0o222 and os.access(destination, os.W_OK)
    if not is_writable:
        with suppress(PermissionError):
            if filecmp.cmp(staged, destination, shallow=False):
                return
        raise PermissionDenied(f"{destination} is read-only", "make it writable with `chmod u+w`, or remove it")

    mode = old.st_mode & 0o777
    if staged.stat().st_mode & 0o100:
        # The new content is executable, so give execute permission to everyone who has read permission.
        mode |= (mode & 0o444) >> 2
    staged.chmod(mode)
    # Set the group first, which any member of the group may do. Only root may change the owner.
    with suppress(OSError):
        os.chown(staged, -1, old.st_gid)
    with suppress(OSError):
        os.chown(staged, old.st_uid, old.st_gid)

    staged.replace(destination)
    if old.st_nlink > 1:
        warn_about_split_links(1, [str(destination)])


def _extract(tar: tarfile.TarFile, root: Path) -> None:
    """Extracts the first entry to `root`, and the other entries below it."""
    # An entry's parent must be a directory that this function created, so no symbolic link is ever followed.
    directories = {root.parent}
    remaining_bytes = MAX_BYTES
    root_name = ""
    while entry := tar.next():
        if not root_name:
            root_name = entry.name
        # `tarfile` would otherwise keep every header in memory.
        tar.members.clear()  # type: ignore[attr-defined]

        parts = PurePosixPath(entry.name).relative_to(root_name).parts
        path = root.joinpath(*parts)
        if ".." in parts or path.parent not in directories:
            raise ValueError(f"{entry.name!r} is outside the destination")
        remaining_bytes -= entry.size + ENTRY_OVERHEAD_BYTES
        if remaining_bytes < 0:
            raise LimitExceeded("the download is larger than 32 GiB", "download it in smaller parts")

        if entry.isdir():
            path.mkdir(entry.mode & 0o777 | 0o700)
            directories.add(path)
        elif entry.issym() and path != root:
            path.symlink_to(entry.linkname)
        elif entry.type == tarfile.REGTYPE and (content := tar.extractfile(entry)):
            with path.open("xb") as file:
                shutil.copyfileobj(content, file)
            path.chmod(entry.mode & 0o777)
            os.utime(path, (entry.mtime, entry.mtime))
        else:
            raise _unsupported_type(entry)
    if not root.exists():
        raise ValueError("it has no entries")


def _unsupported_type(entry: tarfile.TarInfo) -> ValueError:
    return ValueError(f"{entry.name!r} has an unsupported file type")
