"""Puts a download in place, completely or not at all."""

import filecmp
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ._extract import Extractor
from .errors import AlreadyExists, PermissionDenied

MAX_PATHS_IN_WARNING = 20


@contextmanager
def receiving(destination: Path, name: str) -> Iterator[Extractor]:
    """Extracts an archive into a hidden directory, and moves it to `destination` if the block succeeds.

    A file can replace a file. An empty directory receives the contents of a directory, or a file under `name`.
    """
    is_empty_directory = destination.is_dir() and not any(destination.iterdir())
    directory = destination if is_empty_directory else destination.parent
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".sandboxctl-", dir=directory) as staging_dir:
        staged = Path(staging_dir, "item")
        with closing(Extractor(str(staged))) as extractor:
            yield extractor
            extractor.finish()
        if not is_empty_directory:
            _move(staged, destination)
        elif staged.is_dir():
            for child in list(staged.iterdir()):
                _move(child, destination / child.name)
        else:
            _move(staged, destination / name)


def _move(staged: Path, destination: Path) -> None:
    if not os.path.lexists(destination):
        staged.replace(destination)
    elif destination.is_file() and not destination.is_symlink() and staged.is_file() and not staged.is_symlink():
        _replace_file(staged, destination)
    else:
        raise AlreadyExists(f"{destination} already exists", "choose a new path, or an empty directory")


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
