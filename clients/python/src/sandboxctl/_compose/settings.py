"""The choices of the person who runs a harness, which a Compose file cannot make."""

import logging
import os
from dataclasses import dataclass

from ..errors import SetupError

SHARE_HINT = "if the task needs these files, list them in SANDBOXCTL_SHARE"

logger = logging.getLogger("sandboxctl")


@dataclass(frozen=True)
class Settings:
    profile: str | None = None
    backend: str | None = None
    share: tuple[str, ...] = ()
    """Credential files that a build context or a volume includes nonetheless, relative to its directory."""
    needs_every_file: bool = False
    """Whether those directories hold only what the task is meant to have, so that it cannot run without a file."""

    @staticmethod
    def from_environment() -> "Settings":
        return Settings(
            profile=os.environ.get("SANDBOXCTL_PROFILE") or None,
            backend=os.environ.get("SANDBOXCTL_BACKEND") or None,
            share=tuple(path for path in os.environ.get("SANDBOXCTL_SHARE", "").split(",") if path),
        )

    def shared_in(self, directory: os.PathLike[str]) -> list[str]:
        """One list serves all of a run's directories, so each gets only the files that it has."""
        return [path for path in self.share if os.path.lexists(os.path.join(directory, path))]

    def report_withheld(self, notice: str) -> None:
        if self.needs_every_file:
            raise SetupError(notice, SHARE_HINT)
        logger.warning("%s (hint: %s)", notice, SHARE_HINT)
