"""Starts and removes the sandboxes of one instance of a project."""

import asyncio
import uuid
from collections.abc import Awaitable, Iterable, Mapping, Sequence

from .. import errors
from ..aio import Client, Sandbox
from .running import RunningService
from .services import Project, Service
from .settings import Settings


class Stack:
    """One instance of a project. Call `remove` even if `start` has failed or was cancelled."""

    def __init__(self, client: Client, project: Project, settings: Settings, labels: Mapping[str, str]):
        self._client = client
        self._project = project
        self._settings = settings
        self._labels = labels
        self._id = uuid.uuid4().hex[:12]
        self._creations: dict[str, asyncio.Task[Sandbox]] = {}
        self.services: dict[str, RunningService] = {}

    async def start(
        self,
        images: Mapping[str, str],
        *,
        default_hosts: Sequence[str] = ("*",),
        only_hosts: Sequence[str] | None = None,
        disks: Mapping[str, int | None] | None = None,
    ) -> None:
        """Returns once every service runs and is healthy.

        The hosts apply, as in `Client.create`, to the services that Compose would connect to the internet.
        """
        for name, service in self._project.services.items():
            is_online = name in self._project.online
            creation = self._create(
                service,
                images[name],
                default_hosts=default_hosts if is_online else (),
                only_hosts=only_hosts if is_online else (),
                disk=(disks or {}).get(name),
            )
            self._creations[name] = asyncio.create_task(creation)
        for name, task in self._creations.items():
            # A creation outlives a cancelled call, so it must finish for `remove` to find its sandbox.
            self.services[name] = RunningService(self._project.services[name], await asyncio.shield(task))
        await _all_or_cancel(service.prepare(self._settings) for service in self.services.values())
        await self._start_commands()

    async def restrict_hosts(self, hosts: Sequence[str] | None) -> None:
        await _all_or_cancel(self.services[name].sandbox.restrict_hosts(hosts) for name in self._project.online)

    async def keep(self) -> list[Sandbox]:
        """Lets the sandboxes outlive this process, and returns them."""
        sandboxes = await self._close()
        await asyncio.gather(*(sandbox.keep() for sandbox in sandboxes))
        return sandboxes

    async def remove(self) -> None:
        await asyncio.gather(*(sandbox.remove() for sandbox in await self._close()))

    async def _close(self) -> list[Sandbox]:
        for service in self.services.values():
            service.close()
        if self._creations:
            await asyncio.wait(self._creations.values())
        return [task.result() for task in self._creations.values() if not task.cancelled() and not task.exception()]

    async def _create(
        self,
        service: Service,
        image: str,
        *,
        default_hosts: Sequence[str],
        only_hosts: Sequence[str] | None,
        disk: int | None,
    ) -> Sandbox:
        group = self._project.groups.get(service.name)
        return await self._client.create(
            profile=self._settings.profile,
            backend=self._settings.backend,
            image=image,
            pull=service.pull and not service.build,
            labels={**self._labels, "service": service.name},
            env=service.env,
            workdir=service.workdir,
            user=service.user,
            memory=service.limits.memory,
            cpus=service.limits.cpus,
            pids=service.limits.pids,
            disk=disk,
            read_only_root=service.read_only_root,
            group=None if group is None else f"compose-{self._id}-{group}",
            hostname=service.hostname if group is None else service.name.lower(),
            default_hosts=default_hosts,
            only_hosts=only_hosts,
        )

    async def _start_commands(self) -> None:
        started = {name: asyncio.Event() for name in self.services}
        healthy = {name: asyncio.Event() for name in self.services}

        async def start(name: str, running: RunningService) -> None:
            for dependency, condition in running.service.dependencies.items():
                await started[dependency].wait()
                if condition == "service_completed_successfully":
                    await self.services[dependency].wait_until_completed()
                elif condition == "service_healthy":
                    self._require_health_check(name, dependency)
                    await healthy[dependency].wait()
            await running.start_command()
            started[name].set()
            await running.wait_until_healthy()
            healthy[name].set()

        await _all_or_cancel(start(name, running) for name, running in self.services.items())
        await _all_or_cancel(running.wait_until_settled() for running in self.services.values())

    def _require_health_check(self, name: str, dependency: str) -> None:
        if not self.services[dependency].health_check.command:
            message = f"{name} waits for {dependency} to be healthy, but that has no health check"
            raise errors.ComposeError(message, f"add `healthcheck` to {dependency}")


async def _all_or_cancel(steps: Iterable[Awaitable[None]]) -> None:
    """Runs the steps at the same time. The first failure cancels the rest."""
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
