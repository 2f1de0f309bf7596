"""An environment for Harbor: `harbor run --env sandboxctl.harbor:SandboxctlEnvironment`."""

import asyncio
import codecs
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.docker.compose_env import legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode
from pydantic import Field

from . import _program, aio, errors
from ._compose import (
    Document,
    ImageCache,
    Project,
    RunningService,
    Settings,
    Stack,
    load,
    parse_project,
    project_variables,
)
from .results import Output

ROOT = "root"
"""Files are copied as root, as `docker cp` does."""

_image_caches: WeakKeyDictionary[asyncio.AbstractEventLoop, ImageCache] = WeakKeyDictionary()


class RuntimeRequestError(RuntimeError):
    """The infrastructure has failed. By this class's name, Harbor knows to retry the trial and not to grade it."""


class SandboxctlOptions(EnvironmentOptions):
    profile: str | None = Field(default=None, description="The profile. The default is SANDBOXCTL_PROFILE.")
    backend: str | None = Field(default=None, description="The backend. The default is SANDBOXCTL_BACKEND.")
    ignore_storage: bool = Field(default=False, description="Do not enforce storage_mb, which Docker does not either.")


class SandboxctlEnvironment(BaseEnvironment):
    options_model = SandboxctlOptions
    options: SandboxctlOptions
    _client: aio.Client | None = None
    _stack: Stack | None = None

    @staticmethod
    def type() -> str:
        return "sandboxctl"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files)

    @property
    def _compose_files(self) -> list[Path]:
        own_file = self.environment_dir / COMPOSE_FILE_NAME
        return [*([own_file] if own_file.exists() else []), *self.extra_docker_compose_paths]

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    async def start(self, force_build: bool) -> None:
        defaults = Settings.from_environment()
        settings = dataclasses.replace(
            defaults,
            profile=self.options.profile or defaults.profile,
            backend=self.options.backend or defaults.backend,
            needs_every_file=True,
        )
        project = self._project(force_build)
        cache = _image_caches.setdefault(asyncio.get_running_loop(), ImageCache())
        try:
            images = await cache.images_of(project, settings, await asyncio.to_thread(lambda: self.environment_id))
        except errors.BuildFailed as error:
            raise SandboxBuildFailedError(str(error)) from error

        storage_mb = None if self.options.ignore_storage else self._effective_storage_mb
        policies = [self.network_policy, *self._phase_network_policies]
        self._client = await aio.connect()
        self._stack = Stack(self._client, project, settings, {"harness": "harbor"})
        await self._stack.start(
            images,
            default_hosts=[host for policy in policies for host in _hosts_of(policy)],
            only_hosts=_restriction_of(self.network_policy),
            disks={MAIN_SERVICE_NAME: storage_mb << 20 if storage_mb else None},
        )
        self._warn_about_hosts(project, policies)
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    async def stop(self, delete: bool) -> None:
        """Without `delete`, the sandboxes stop when their leases end, and their files stay for a day."""
        stack, client = self._stack, self._client
        self._stack = self._client = None
        try:
            if stack and delete:
                await stack.remove()
            elif stack:
                for service in stack.services.values():
                    service.close()
                    self.logger.info("Kept the sandbox %s for a day", service.sandbox.id)
        finally:
            if client:
                await client.close()

    async def stop_service(self, service: str) -> None:
        await self._service(service).stop()

    async def attach(self) -> None:
        os.execvp(_program.path(), ["sandboxctl", "shell", self._service(None).sandbox.id])

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd = cwd or self.task_env_config.workdir
        return await self._exec(None, command, cwd, self._merge_env(env), timeout_sec, self._resolve_user(user))

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._exec(service, command, cwd, env, timeout_sec, user)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        main = self._service(None)
        if target_path.endswith("/"):
            target_path += Path(source_path).name
        with _as_harbor_error():
            await main.sandbox.upload(source_path, main.path(target_path), user=ROOT)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        main = self._service(None)
        with _as_harbor_error():
            await main.sandbox.upload(source_dir, main.path(target_dir), user=ROOT)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await self._download(service, source_path, Path(target_path))

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._download(service, f"{source_dir}/.", Path(target_dir))

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        with _as_harbor_error():
            await self._started_stack().restrict_hosts(_restriction_of(network_policy))

    def _project(self, force_build: bool) -> Project:
        """Lays the task's Compose files over the `main` service, in the order that the Docker environment does."""
        directory = self.environment_dir.resolve()
        image = self.task_env_config.docker_image
        is_prebuilt = should_use_prebuilt_docker_image(directory, docker_image=image, force_build=force_build)
        cpus = self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT)
        memory_mb = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        memory = f"{memory_mb}M" if memory_mb else None
        main: dict[str, Any] = {
            "command": ["sh", "-c", "sleep infinity"],
            "deploy": {"resources": {"limits": {"cpus": cpus, "memory": memory}}},
        }
        if is_prebuilt:
            main["image"] = "${PREBUILT_IMAGE_NAME}"
        else:
            main["build"] = {"context": "${CONTEXT_DIR}"}

        env = self._startup_env()
        harbor_variables = {
            "MAIN_IMAGE_NAME": f"hb__{self.environment_name.lower()}",
            "CONTEXT_DIR": str(directory),
            "PREBUILT_IMAGE_NAME": image if is_prebuilt else None,
            "CPUS": cpus,
            "MEMORY": memory,
            **legacy_log_mount_env_vars(self._mounts, host_value="source"),
        }
        overrides = env | {name: str(value) for name, value in harbor_variables.items() if value is not None}
        variables = project_variables(directory, overrides, trusted=False)
        if (directory / COMPOSE_FILE_NAME).is_symlink() and not _is_inside(
            directory / COMPOSE_FILE_NAME, directory.parent
        ):
            raise errors.ComposeError(f"{COMPOSE_FILE_NAME} leads out of the task's directory", "move it into the task")
        document = load([{"services": {MAIN_SERVICE_NAME: main}}, *self._compose_files], variables)
        self._add_trial_settings(document, env)
        # A task is data from elsewhere, so it may take files only from its own directory, or from where the user says.
        roots = [directory.parent, *(path.parent for path in self.extra_docker_compose_paths)]
        roots += [Path(mount["source"]) for mount in self._host_mounts if mount["type"] == "bind"]
        return parse_project(document, directory, variables, roots)

    def _add_trial_settings(self, document: Document, env: dict[str, str]) -> None:
        """Adds the trial's variables and mounts to `main`. Drops its mounts of the logs, which are downloaded instead."""
        main = document["services"][MAIN_SERVICE_NAME]
        main["environment"] = (main.get("environment") or {}) | env
        log_mounts = [mount for mount in self._mounts if mount not in self._host_mounts]
        log_volumes = [f"{mount['source']}:{mount['target']}" for mount in log_mounts]
        main["volumes"] = [volume for volume in main.get("volumes") or [] if volume not in log_volumes]
        for mount in self._host_mounts:
            main["volumes"].append({**mount, "read_only": str(mount.get("read_only", False))})

    def _warn_about_hosts(self, project: Project, policies: list[NetworkPolicy]) -> None:
        info = self._service(None).sandbox.created_as
        granted = {*info.allow_hosts, *info.allow_private}
        missing = {host for policy in policies for host in _hosts_of(policy)} - granted
        if missing and "*" not in granted and MAIN_SERVICE_NAME in project.online:
            self.logger.warning(
                "The task asks for the hosts %s, but the profile %s allows only: %s",
                ", ".join(sorted(missing)),
                info.profile,
                ", ".join(sorted(granted)) or "none",
            )

    def _started_stack(self) -> Stack:
        if self._stack is None:
            raise RuntimeError("The environment has not been started.")
        return self._stack

    def _service(self, name: str | None) -> RunningService:
        name = name or MAIN_SERVICE_NAME
        services = self._started_stack().services
        if name not in services:
            raise RuntimeError(f"The environment has no running service {name!r}.")
        return services[name]

    async def _exec(
        self,
        service_name: str | None,
        command: str,
        cwd: str | None,
        env: dict[str, str] | None,
        timeout_sec: int | None,
        user: str | int | None,
    ) -> ExecResult:
        service = self._service(service_name)
        callback = self._output_callback()
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

        async def report(output: Output) -> None:
            if callback:
                await callback(decoder.decode(output.data), output.stream)

        try:
            result = await service.sandbox.exec(
                command or ":",
                cwd=service.path(cwd),
                env=env,
                user="" if user is None else str(user),
                timeout=timeout_sec or None,
                # On Docker too, both streams arrive as one, and an agent's servers outlive its timeout.
                merge_output=True,
                spare_daemons=True,
                on_output=report,
            )
        except errors.SandboxError as error:
            if not error.caused_by_task:
                raise RuntimeRequestError(str(error)) from error
            # `docker exec` also reports a missing directory or user as the command's own failure.
            return ExecResult(stdout=f"{error.stdout}{error}\n", return_code=errors.NotExecutable.exit_status)
        if result.oom_killed:
            self.logger.warning("A process in the service %s was killed at its memory limit", service.service.name)
        for refusal in result.refusals:
            self.logger.debug("Network: %s", refusal)
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=result.stdout or None, return_code=result.exit_status)

    async def _download(self, service_name: str | None, source: str, target: Path) -> None:
        service = self._service(service_name)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".sandboxctl-", dir=target.parent) as staging:
            staged = Path(staging, "item")
            with _as_harbor_error():
                await service.sandbox.download(service.path(source), staged, user=ROOT)
            dropped = await asyncio.to_thread(lambda: list(_merge(staged, target, depth=0)))
        if dropped:
            self.logger.warning("Dropped %d links that lead out of %s, such as %r", len(dropped), source, dropped[0])


@contextmanager
def _as_harbor_error() -> Iterator[None]:
    try:
        yield
    except errors.SandboxError as error:
        if error.caused_by_task:
            raise
        raise RuntimeRequestError(str(error)) from error


def _is_inside(path: Path, directory: Path) -> bool:
    return path.resolve().is_relative_to(directory)


def _hosts_of(policy: NetworkPolicy) -> list[str]:
    if policy.network_mode == NetworkMode.PUBLIC:
        return ["*"]
    return list(policy.allowed_hosts) if policy.network_mode == NetworkMode.ALLOWLIST else []


def _restriction_of(policy: NetworkPolicy) -> list[str] | None:
    return None if policy.network_mode == NetworkMode.PUBLIC else _hosts_of(policy)


def _stays_inside(link: Path, depth: int) -> bool:
    """For a link that is `depth` levels below the top of a download. A `..` after a name could follow another link."""
    names = list(dropwhile(lambda part: part == "..", link.parts))
    return not link.is_absolute() and ".." not in names and len(link.parts) - len(names) < depth


def _merge(source: Path, target: Path, depth: int) -> Iterator[str]:
    """Moves a download over what `target` has.

    Harbor reads these files on the host, so each link that could lead out of the download is yielded instead.
    """
    if source.is_symlink() and not _stays_inside(source.readlink(), depth):
        yield str(target)
        return
    is_directory = source.is_dir() and not source.is_symlink()
    if target.is_symlink() or (is_directory and target.is_file()):
        target.unlink()
    if not is_directory:
        if target.is_dir():
            raise errors.AlreadyExists(f"{target} is a directory, and the sandbox has a file there")
        shutil.move(source, target)
        return
    target.mkdir(exist_ok=True)
    for child in source.iterdir():
        yield from _merge(child, target / child.name, depth + 1)
