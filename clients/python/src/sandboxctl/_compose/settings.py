"""The choices of the person who runs a harness. A task's own files can never make them."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    profile: str | None = None
    backend: str | None = None
    share: tuple[str, ...] = ()
    """Credential files that a build context or a volume includes nonetheless, relative to its directory."""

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
