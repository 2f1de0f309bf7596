"""A service's volumes. A sandbox shares no files with the host or with another sandbox, so few kinds can be honoured."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from .fields import Fields

HARMLESS_OPTIONS = {"ro", "rw", "z", "Z", "cached", "delegated", "consistent"}
TMPFS_MODE = 0o1777


@dataclass(frozen=True)
class Volume:
    target: str
    source: Path | None = None
    """The host file or directory that is copied to `target`. Without one, `target` is just a directory."""
    name: str | None = None
    mode: int = 0o755
    """The permissions of that directory, if the image lacks it."""


def parse_volumes(service: Fields, resolve: Callable[[Fields, str, str], Path]) -> list[Volume]:
    """`resolve` turns a key's path into one on the host."""
    volumes = [_parse_volume(service, item, resolve) for item in service.items("volumes")]
    for entry in service.texts("tmpfs"):
        if ":" in entry:
            service.refuse(
                "tmpfs", f"{entry!r} has options, and it would become a plain directory", "remove the options"
            )
        volumes.append(Volume(entry, mode=TMPFS_MODE))
    for volume in volumes:
        if not PurePosixPath(volume.target).is_absolute():
            service.refuse("volumes", f"the target {volume.target!r} is not an absolute path", "correct it")
    # A later file's volume replaces an earlier one at the same target, and a volume inside another must come second.
    by_target = {PurePosixPath(volume.target): volume for volume in volumes}
    return [by_target[target] for target in sorted(by_target)]


def _parse_volume(service: Fields, item: Any, resolve: Callable[[Fields, str, str], Path]) -> Volume:
    fields = Fields(_expand(service, item) if isinstance(item, str) else item, service.name_of("volumes"))
    kind = fields.text("type")
    source = fields.text("source")
    target = fields.text("target") or ""
    is_read_only = fields.flag("read_only")
    fields.ignore("bind", "consistency")
    fields.finish()
    if kind == "volume":
        return Volume(target, name=source)
    if kind == "tmpfs":
        return Volume(target, mode=TMPFS_MODE)
    if kind != "bind" or not source:
        service.refuse("volumes", f"the volume at {target} is not of the type bind, volume or tmpfs")
    if not is_read_only:
        cause = f"{source} is writable, and a sandbox gets only a copy of the host's files"
        service.refuse("volumes", cause, "add `:ro` to it")
    path = resolve(service, "volumes", source)
    if not path.is_dir() and not path.is_file():
        service.refuse("volumes", f"{path} is neither a file nor a directory", "check its path")
    return Volume(target, source=path)


def _expand(service: Fields, text: str) -> dict[str, str]:
    """Turns `[SOURCE:]TARGET[:OPTIONS]` into the long form."""
    source, _, rest = text.partition(":")
    if not rest:
        return {"type": "volume", "target": source}
    target, _, option_list = rest.partition(":")
    options = set(filter(None, option_list.split(",")))
    if unknown := options - HARMLESS_OPTIONS:
        service.refuse("volumes", f"{text!r} has the option {min(unknown)}", "remove the option")
    kind = "bind" if source.startswith((".", "/", "~")) else "volume"
    return {"type": kind, "source": source, "target": target, "read_only": str("ro" in options)}
