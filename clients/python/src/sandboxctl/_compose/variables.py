"""Compose's variables: their substitution in a value, and the files that define them."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from ..errors import ComposeError

_REFERENCE = re.compile(r"\$(?:(?P<dollar>\$)|(?P<name>[A-Za-z_]\w*)|(?P<brace>\{))", re.ASCII)
_EXPRESSION = re.compile(
    r"(?P<name>[A-Za-z_]\w*)(?:(?P<colon>:?)(?P<operator>[-+?])(?P<word>.*))?", re.ASCII | re.DOTALL
)


def interpolate(text: str, variables: Mapping[str, str]) -> str:
    """Replaces `$NAME`, `${NAME}`, and `${NAME}` with `-`, `+` or `?` and an optional colon. `$$` is a dollar sign."""
    parts = []
    position = 0
    while reference := _REFERENCE.search(text, position):
        parts.append(text[position : reference.start()])
        position = reference.end()
        if reference["dollar"]:
            parts.append("$")
        elif reference["name"]:
            parts.append(variables.get(reference["name"], ""))
        else:
            end = _closing_brace(text, position)
            parts.append(_evaluate(text[position:end], variables))
            position = end + 1
    return "".join([*parts, text[position:]])


def project_variables(directory: Path, overrides: Mapping[str, str], *, trusted: bool = True) -> dict[str, str]:
    """The variables to substitute: those of the project's `.env`, and if the project is `trusted`, of this process."""
    env_file = directory / ".env"
    if not trusted and env_file.is_symlink():
        raise ComposeError(f"{env_file} is a symbolic link", "replace it with a file")
    own = read_env_file(env_file, expands=trusted) if env_file.is_file() else {}
    return {**own, **os.environ, **overrides} if trusted else UntrustedVariables({**own, **overrides})


class UntrustedVariables(dict[str, str]):
    """Refuses a variable that only this process has, which may be a secret. To leave it empty would change the task."""

    def get(self, name: str, default: Any = None, /) -> Any:
        if name not in self and name in os.environ:
            raise ComposeError(
                f"the task uses the variable {name} of this machine, and has not declared it",
                "add it to `[environment.env]` in task.toml",
            )
        return super().get(name, default)


def read_env_file(path: Path, *, expands: bool) -> dict[str, str]:
    """With `expands`, a value can refer to the variables of this process."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            values = dotenv_values(stream=file, interpolate=expands)
    except OSError as error:
        raise ComposeError(f"cannot read {path}: {error.strerror}", "check the path in `env_file`") from None
    except UnicodeDecodeError:
        raise ComposeError(f"{path} is not UTF-8 text", "save it as UTF-8") from None
    pairs = {name: value for name, value in values.items() if value is not None}
    if not expands and any("${" in value for value in pairs.values()):
        raise ComposeError(f"{path} refers to other variables", "write their values out, or use `environment`")
    return pairs


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for index in range(start, len(text)):
        if text[index] == "{":
            depth += 1
        elif text[index] == "}":
            depth -= 1
            if depth == 0:
                return index
    raise ComposeError(f"{text!r} has a `${{` that is never closed", "write `$$` for a dollar sign")


def _evaluate(expression: str, variables: Mapping[str, str]) -> str:
    parsed = _EXPRESSION.fullmatch(expression)
    if not parsed:
        raise ComposeError(f"${{{expression}}} is not a valid variable reference", "write `$$` for a dollar sign")
    value = variables.get(parsed["name"])
    is_set = bool(value) if parsed["colon"] else value is not None
    match parsed["operator"]:
        case "-" if not is_set:
            return interpolate(parsed["word"], variables)
        case "+":
            return interpolate(parsed["word"], variables) if is_set else ""
        case "?" if not is_set:
            message = interpolate(parsed["word"], variables)
            raise ComposeError(f"the variable {parsed['name']} is required: {message}", "set it in the environment")
        case _:
            return value or ""
