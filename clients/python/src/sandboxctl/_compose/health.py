"""A service's health check, which Compose and the image define together."""

import asyncio
import time
from dataclasses import dataclass, fields
from typing import Any

from .. import errors
from ..aio import Sandbox
from .fields import Fields

NANOSECONDS = 1e9


@dataclass(frozen=True)
class HealthCheck:
    """A field is None if it is not set. Durations are in seconds."""

    test: list[str] | None = None
    interval: float | None = None
    timeout: float | None = None
    start_period: float | None = None
    start_interval: float | None = None
    retries: int | None = None

    @staticmethod
    def parse(values: Fields) -> "HealthCheck":
        test = values.words("test", split=lambda script: ["CMD-SHELL", script])
        if test and (test[0] not in ("CMD", "CMD-SHELL", "NONE") or (test[0] != "NONE" and len(test) < 2)):
            values.refuse("test", "it names no command", "start the list with CMD or CMD-SHELL")
        check = HealthCheck(
            test=["NONE"] if values.flag("disable") else test,
            interval=values.seconds("interval"),
            timeout=values.seconds("timeout"),
            start_period=values.seconds("start_period"),
            start_interval=values.seconds("start_interval"),
            retries=values.integer("retries"),
        )
        values.finish()
        return check

    @staticmethod
    def of_image(config: dict[str, Any]) -> "HealthCheck":
        check = config.get("Healthcheck") or {}
        return HealthCheck(
            test=check.get("Test"),
            interval=(check.get("Interval") or 0) / NANOSECONDS,
            timeout=(check.get("Timeout") or 0) / NANOSECONDS,
            start_period=(check.get("StartPeriod") or 0) / NANOSECONDS,
            start_interval=(check.get("StartInterval") or 0) / NANOSECONDS,
            retries=check.get("Retries"),
        )

    def over(self, base: "HealthCheck") -> "HealthCheck":
        """This check, with the values of `base` for those that it does not set."""
        return HealthCheck(*(getattr(self, field.name) or getattr(base, field.name) for field in fields(self)))

    @property
    def command(self) -> list[str] | None:
        match self.test:
            case ["CMD", *arguments] if arguments:
                return arguments
            case ["CMD-SHELL", *script] if script:
                return ["/bin/sh", "-c", *script]
            case _:
                return None

    async def wait(self, sandbox: Sandbox, cwd: str) -> str | None:
        """Waits until the check passes. If it fails too often, returns its last output.

        The schedule and its defaults are Docker's. Checking sooner would see states that tasks rely on missing, such as
        the temporary server with which a database initializes itself.
        """
        start_period_end = time.monotonic() + (self.start_period or 0)
        failures = 0
        while command := self.command:
            is_starting = time.monotonic() < start_period_end
            await asyncio.sleep((self.start_interval or 5) if is_starting else (self.interval or 30))
            is_starting = time.monotonic() < start_period_end
            try:
                result = await sandbox.exec(command, cwd=cwd, timeout=self.timeout or 30, merge_output=True)
            except (errors.CommandNotFound, errors.NotExecutable) as error:
                output = error.message
            else:
                if result.ok:
                    break
                output = f"exit status {result.exit_status}: {result.stdout[-500:]!r}"
            if not is_starting:
                failures += 1
            if failures >= (self.retries or 3):
                return output
        return None
