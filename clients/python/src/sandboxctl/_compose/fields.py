"""Reads typed values from one mapping of a Compose document, and refuses the keys that nobody has read."""

import re
import shlex
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from ..errors import ComposeError

T = TypeVar("T")

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([kmgt]?)i?b?")
_DURATION_PART = r"(\d+(?:\.\d+)?)(ns|us|ms|s|m|h)"
_SECONDS_BY_UNIT = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Fields:
    """Each method takes its key out of the mapping, so that `finish` can name those that are left."""

    def __init__(self, mapping: Any, path: str):
        self.path = path
        if mapping is not None and not isinstance(mapping, dict):
            raise ComposeError(f"`{path}` must be a mapping", "see the Compose specification")
        self._values: dict[str, Any] = dict(mapping or {})

    def name_of(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def refuse(self, key: str, cause: str, hint: str = "remove it") -> NoReturn:
        raise ComposeError(f"sandboxctl cannot honour `{self.name_of(key)}`: {cause}", hint)

    def finish(self) -> None:
        """Refuses every key that is left, except for extensions and keys without a value."""
        names = [
            f"`{self.name_of(key)}`"
            for key, value in self._values.items()
            if not key.startswith("x-") and value not in (None, [], {})
        ]
        if names:
            raise ComposeError(f"sandboxctl cannot honour {', '.join(names)}", "remove what the task does not need")

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self._values.pop(key, None)

    def nested(self, key: str) -> "Fields":
        return Fields(self._values.pop(key, None), self.name_of(key))

    def children(self, key: str) -> dict[str, "Fields"]:
        """For a mapping from names to mappings."""
        parent = self.nested(key)
        return {name: parent.nested(name) for name in list(parent._values)}

    def has(self, key: str) -> bool:
        return key in self._values

    def items(self, key: str) -> list[Any]:
        """For a list, or a single value in its place."""
        value = self._values.pop(key, None)
        if value is None:
            return []
        return value if isinstance(value, list) else [value]

    def texts(self, key: str) -> list[str]:
        items = self.items(key)
        if not all(isinstance(item, str) for item in items):
            raise self._invalid(key, "a list of strings")
        return items

    def text(self, key: str) -> str | None:
        value = self._values.pop(key, None)
        if value is not None and not isinstance(value, str):
            raise self._invalid(key, "a string")
        return value or None

    def pairs(self, key: str) -> dict[str, str | None]:
        values = self.nested(key)._values
        if not all(value is None or isinstance(value, str) for value in values.values()):
            raise self._invalid(key, "a mapping of strings")
        return values

    def words(self, key: str, split: Callable[[str], list[str]] = shlex.split) -> list[str] | None:
        """For a command: a list, or a string that `split` turns into one. None if it is absent, which differs from empty."""
        value = self._values.get(key)
        if isinstance(value, str):
            return self._convert(key, split, "a command with balanced quotes") or []
        return None if value is None else self.texts(key)

    def flag(self, key: str) -> bool | None:
        return self._convert(key, lambda text: _FLAGS[text.lower()], "true or false")

    def integer(self, key: str) -> int | None:
        return self._convert(key, int, "a whole number")

    def number(self, key: str) -> float | None:
        return self._convert(key, float, "a number")

    def size(self, key: str) -> int | None:
        return self._convert(key, _parse_size, "a size such as 512m")

    def seconds(self, key: str) -> float | None:
        return self._convert(key, _parse_duration, "a duration such as 1m30s")

    def _convert(self, key: str, convert: Callable[[str], T], expected: str) -> T | None:
        text = self.text(key)
        try:
            return None if text is None else convert(text)
        except (KeyError, ValueError):
            raise self._invalid(key, f"{expected}, not {text!r}") from None

    def _invalid(self, key: str, expected: str) -> ComposeError:
        return ComposeError(f"`{self.name_of(key)}` must be {expected}", "correct it")


def _parse_size(text: str) -> int:
    if text == "-1":
        return 0
    parsed = _SIZE.fullmatch(text.lower())
    if not parsed:
        raise ValueError(text)
    return int(float(parsed[1]) * (1 << 10 * " kmgt".index(parsed[2] or " ")))


def _parse_duration(text: str) -> float:
    if not re.fullmatch(f"0|({_DURATION_PART})+", text):
        raise ValueError(text)
    return sum(float(number) * _SECONDS_BY_UNIT[unit] for number, unit in re.findall(_DURATION_PART, text))
