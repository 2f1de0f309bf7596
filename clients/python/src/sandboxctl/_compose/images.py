"""Builds each of a run's images once, however many samples ask for it at the same time."""

import asyncio
from collections.abc import Hashable

from .. import aio, errors
from .services import Build, Project, Service
from .settings import Settings

LOG_LINES_IN_ERROR = 20


class ImageCache:
    """Belongs to one event loop."""

    def __init__(self) -> None:
        self._builds: dict[Hashable, asyncio.Task[str]] = {}

    async def images_of(self, project: Project, settings: Settings, version: str = "") -> dict[str, str]:
        """Returns the image of each service. `version` must change when the files of a build context do."""
        images = {}
        built_by_name = {}
        for service in project.services.values():
            if service.build:
                images[service.name] = await self._build_or_use_named(service, service.build, settings, version)
                built_by_name[service.image] = images[service.name]
        for service in project.services.values():
            if service.image and not service.build:
                # As in Compose, a service can name the image that another one builds.
                images[service.name] = built_by_name.get(service.image, service.image)
        return images

    async def _build_or_use_named(self, service: Service, build: Build, settings: Settings, version: str) -> str:
        key = (build, service.image, settings, version)
        if key not in self._builds:
            self._builds[key] = asyncio.create_task(_build(build, service.image, settings))
        task = self._builds[key]
        try:
            # A sample that is cancelled must not cancel the build for the others.
            return await asyncio.shield(task)
        except errors.SandboxError:
            # Even a failed step may succeed next time, as when it downloads packages.
            if self._builds.get(key) is task:
                del self._builds[key]
            raise


async def _build(build: Build, prebuilt: str | None, settings: Settings) -> str:
    try:
        # The build has a connection of its own, because it may outlive the sample that started it.
        async with await aio.connect() as client:
            return await client.build_image(
                build.context,
                dockerfile=build.dockerfile,
                target=build.target,
                build_args=dict(build.arguments),
                no_cache=build.no_cache,
                pull=build.pull,
                profile=settings.profile,
                backend=settings.backend,
                share=settings.shared_in(build.context),
                on_withheld=settings.report_withheld,
                default_hosts=["*"],
            )
    except errors.BuildFailed as error:
        log = "\n".join(error.stdout.splitlines()[-LOG_LINES_IN_ERROR:])
        printable = "".join(character if character.isprintable() or character == "\n" else " " for character in log)
        error.message = f"cannot build {build.dockerfile}: {error.message}\n{printable}".rstrip()
        raise
    except errors.PrebuiltOnly:
        if not prebuilt:
            raise
        return prebuilt
