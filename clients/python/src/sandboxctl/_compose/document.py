"""Reads Compose files into one document, in which every scalar is a string or None."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from ..errors import ComposeError
from .variables import interpolate

Document = dict[str, Any]

MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 100_000
"""YAML aliases let a small file stand for any number of values."""
KEYS_WITH_PAIRS = ("args", "environment", "labels")
"""The keys whose value is a mapping, or a list of NAME=VALUE."""
KEYS_WITH_NAMES = ("depends_on", "networks")
"""The keys whose value is a mapping, or a list of its keys."""
KEYS_THAT_REPLACE = ("command", "entrypoint", "test")
"""The lists that a later file replaces. It appends to all others."""


class _Loader(yaml.SafeLoader):
    """Keeps scalars as they are written. YAML 1.1 would turn `no` into False, `1.10` into 1.1 and `22:22` into 1342."""


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def load(sources: Sequence[Path | Document], variables: Mapping[str, str]) -> Document:
    """Substitutes `variables` in each file or parsed document, and lays each over the earlier ones."""
    merged: Document = {}
    for source in sources:
        with _naming(source):
            document = _parse(_read(source)) if isinstance(source, Path) else source
            if not isinstance(document, dict):
                raise ComposeError("it is not a mapping", "start it with `services:`")
            merged = _merge(merged, _Normalizer(variables).normalize(document, ()), "")
    return merged


@contextmanager
def _naming(source: Path | Document) -> Iterator[None]:
    name = source if isinstance(source, Path) else "the Compose configuration"
    try:
        yield
    except ComposeError as error:
        raise ComposeError(f"{name}: {error.message}", error.hint) from None
    except RecursionError:
        raise ComposeError(f"{name}: it is nested too deeply", "check for an alias that contains itself") from None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ComposeError(str(error.strerror), "check its path") from None
    if len(content) > MAX_FILE_BYTES:
        raise ComposeError("it is larger than 1 MiB", "make it shorter")
    return content


@lru_cache(maxsize=16)
def _parse(content: bytes) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.reader.ReaderError as error:
        raise ComposeError(f"it is not UTF-8 or UTF-16 text: {error.reason}", "save it as UTF-8") from None
    except yaml.YAMLError as error:
        raise ComposeError(f"it is not valid YAML: {error}", "correct it") from None


class _Normalizer:
    """Copies a document with its variables substituted, and with the long form of each key that must be merged."""

    def __init__(self, variables: Mapping[str, str]):
        self._variables = variables
        self._remaining_values = MAX_VALUES

    def normalize(self, value: Any, path: tuple[str, ...]) -> Any:
        self._remaining_values -= 1
        if self._remaining_values < 0:
            raise ComposeError(f"it has more than {MAX_VALUES:,} values", "use fewer aliases")
        key = path[-1] if len(path) > 2 and path[0] == "services" and path[-2] not in KEYS_WITH_PAIRS else ""
        if isinstance(value, dict):
            return {str(name): self.normalize(item, (*path, str(name))) for name, item in value.items()}
        if isinstance(value, list):
            items = [self.normalize(item, (*path, "")) for item in value]
            if key in KEYS_WITH_PAIRS:
                return dict(_split_pair(str(item)) for item in items)
            return {str(item): None for item in items} if key in KEYS_WITH_NAMES else items
        if value is None:
            return None
        text = str(value).lower() if isinstance(value, bool) else interpolate(str(value), self._variables)
        return {"context": text} if key == "build" else text


def _split_pair(text: str) -> tuple[str, str | None]:
    name, separator, value = text.partition("=")
    return name, value if separator else None


def _merge(base: Any, override: Any, key: str) -> Any:
    if isinstance(base, dict) and isinstance(override, dict):
        return base | {name: _merge(base.get(name), value, name) for name, value in override.items()}
    if isinstance(base, list) and isinstance(override, list) and key not in KEYS_THAT_REPLACE:
        return base + [item for item in override if item not in base]
    return base if override is None and isinstance(base, dict) else override
