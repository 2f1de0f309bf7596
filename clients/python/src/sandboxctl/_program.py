"""Runs the `sandboxctl` program, which starts the local controller and selects the files of a project."""

import os
import subprocess
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from typing import IO

from .errors import SetupError

NAME = "sandboxctl"


@cache
def path() -> str:
    """The program of the platform wheel, which need not be on PATH, or else the name to look for on PATH."""
    try:
        files = metadata.files(NAME) or []
    except metadata.PackageNotFoundError:
        return NAME
    for file in files:
        if file.name == NAME and os.access(file.locate(), os.X_OK):
            return os.path.abspath(file.locate())
    return NAME


def run(arguments: Sequence[str], purpose: str, output: IO[bytes] | None = None) -> str:
    """Runs a command that needs no remote controller, and returns its notices. `purpose` completes "cannot ..."."""
    env = {name: value for name, value in os.environ.items() if name != "SANDBOXCTL_URL"}
    try:
        result = subprocess.run(
            [path(), *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output or subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            check=False,
        )
    except FileNotFoundError:
        hint = "install sandboxctl, or the wheel for this platform, which contains it"
        raise SetupError(f"cannot {purpose}, because sandboxctl is not on PATH", hint) from None
    notices = result.stderr.decode(errors="replace").strip()
    if result.returncode != 0:
        raise SetupError(notices.removeprefix("error: "))
    return notices


def pack(
    directory: str,
    options: Sequence[str],
    share: Sequence[str],
    on_withheld: Callable[[str], None] | None,
    output: IO[bytes],
) -> None:
    """Archives a directory without its credential files, reports those, and rewinds `output`."""
    arguments = ["pack", *options, *(f"--share={shared}" for shared in share), "--", directory]
    if notices := run(arguments, f"pack {directory}", output):
        (on_withheld or warnings.warn)(f"{directory}: {notices}")
    output.seek(0)
