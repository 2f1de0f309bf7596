"""A sandbox provider for Inspect: `inspect eval task.py --sandbox sandboxctl`."""

import asyncio
import errno
import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, overload
from weakref import WeakKeyDictionary

import anyio
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    is_dockerfile,
    sandboxenv,
)

from . import aio, errors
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
from ._output import MAX_TAIL_BYTES

NAME = "sandboxctl"
CONFIG_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]
DEFAULT_IMAGE = "python:3.12-bookworm"
"""What Inspect's Docker provider uses for a task without a configuration."""
DEFAULT_SERVICE = "default"
HARNESS_LABEL = {"harness": "inspect"}
METADATA_PREFIX = "SAMPLE_METADATA_"

logger = logging.getLogger("sandboxctl")


class _Run:
    """What the samples of one event loop share."""

    def __init__(self) -> None:
        self.settings = Settings.from_environment()
        self.images = ImageCache()
        self.stacks: set[Stack] = set()
        self._client: aio.Client | None = None
        self._connecting = asyncio.Lock()

    async def client(self) -> aio.Client:
        async with self._connecting:
            if self._client is None:
                self._client = await aio.connect()
            return self._client

    async def remove(self, stack: Stack) -> None:
        with anyio.CancelScope(shield=True):
            await stack.remove()
            self.stacks.discard(stack)

    async def close(self, cleanup: bool) -> None:
        try:
            if cleanup:
                await asyncio.gather(*(stack.remove() for stack in self.stacks))
            elif kept := [sandbox.id for stack in self.stacks for sandbox in await stack.keep()]:
                print(f"Kept the sandboxes {', '.join(kept)}. To remove them: inspect sandbox cleanup {NAME}")
        finally:
            if self._client:
                await self._client.close()


_runs: WeakKeyDictionary[asyncio.AbstractEventLoop, _Run] = WeakKeyDictionary()


def _current_run() -> _Run:
    loop = asyncio.get_running_loop()
    if loop not in _runs:
        _runs[loop] = _Run()
    return _runs[loop]


@sandboxenv(name=NAME)
class SandboxctlEnvironment(SandboxEnvironment):
    """One service of a sample. `sandbox` gives access to the rest of the client, such as forks and snapshots."""

    def __init__(self, service: RunningService, stack: Stack):
        super().__init__()
        self.sandbox = service.sandbox
        self._service = service
        self._stack = stack

    @classmethod
    def config_files(cls) -> list[str]:
        return CONFIG_FILES

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def default_concurrency(cls) -> int:
        # The same as on Docker. A task's timeouts assume that it gets about as much of the machine.
        return 2 * (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """Reports a broken configuration or Dockerfile once, before any sample starts."""
        run = _current_run()
        await run.client()
        source, _ = _source_of(config)
        if not isinstance(source, Path) or not source.is_file() or METADATA_PREFIX.encode() not in source.read_bytes():
            await run.images.images_of(_project_of(config, {}), run.settings)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        run = _current_run()
        project = _project_of(config, metadata)
        default = _default_service(project)
        images = await run.images.images_of(project, run.settings)
        stack = Stack(await run.client(), project, run.settings, HARNESS_LABEL)
        run.stacks.add(stack)
        try:
            await stack.start(images)
        except BaseException:
            await run.remove(stack)
            raise
        names = sorted(stack.services, key=lambda name: name != default)
        return {name: cls(stack.services[name], stack) for name in names}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        if environments:
            await _current_run().remove(next(iter(environments.values())).as_type(cls)._stack)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        if run := _runs.pop(asyncio.get_running_loop(), None):
            with anyio.CancelScope(shield=True):
                await run.close(cleanup)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with await aio.connect() as client:
            infos = [info for info in await client.sandboxes(HARNESS_LABEL) if id in (None, info.id, info.name)]
            if id and not infos:
                raise errors.SandboxNotFound(f"Inspect has no sandbox {id}", "`sandboxctl ls` lists them")
            for info in infos:
                await (await client.get(info.id)).remove()
                print(f"Removed {info.id}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        _refuse_nul(*cmd, cwd or "", *(env or {}).values())
        with _inspect_errors():
            try:
                result = await self.sandbox.exec(
                    cmd,
                    input=input,
                    cwd=self._service.path(cwd),
                    env=env,
                    user=user or "",
                    timeout=timeout or None,
                    spare_daemons=True,
                )
            except errors.SandboxError as error:
                if error.errno is None or not error.caused_by_task:
                    raise
                if error.errno == errno.EACCES:
                    raise PermissionError(error.errno, error.message) from error
                status = error.exit_status if isinstance(error, errors.CommandNotFound) else 126
                return ExecResult(success=False, returncode=status, stdout="", stderr=f"{error.message}\n")

        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        stdout = result.stdout_bytes[-limit:].decode(errors="replace")
        stderr = result.stderr_bytes[-limit:].decode(errors="replace")
        if result.oom_killed:
            logger.warning("A process in the service %s was killed at its memory limit", self._service.service.name)
        for refusal in result.refusals:
            logger.info("Network: %s", refusal)
        if result.timed_out:
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, truncated_output=stdout + stderr or None, reason="command")
        if result.dropped_bytes and limit > MAX_TAIL_BYTES:
            raise OutputLimitExceededError("64 MiB", stdout + stderr)
        return ExecResult(success=result.ok, returncode=result.exit_status, stdout=stdout, stderr=stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        _refuse_nul(file)
        with _inspect_errors(file):
            await self.sandbox.write_files({self._service.path(file): contents}, user=_file_user(user))

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        _refuse_nul(file)
        with _inspect_errors(file):
            content = await self.sandbox.read_file(self._service.path(file), length=limit + 1, user=_file_user(user))
        if len(content) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        ports = [
            {
                "container_port": port,
                "protocol": "tcp",
                "mappings": [{"host_ip": forward.host, "host_port": forward.port}],
            }
            for port, forward in self._service.forwards.items()
        ]
        command = shlex.join(["sandboxctl", "shell", *(["--user", user] if user else []), self.sandbox.id])
        return SandboxConnection.model_validate({"type": NAME, "command": command, "ports": ports or None})

    def default_polling_interval(self) -> float:
        return 0.2


@contextmanager
def _inspect_errors(file: str | None = None) -> Iterator[None]:
    """Converts to the errors that Inspect shows to a model. Any other stays as it is, and fails the sample."""
    try:
        yield
    except (errors.SingleUser, errors.UnknownUser, errors.UserNotAllowed) as error:
        raise SandboxUserUnsupportedError(str(error)) from error
    except errors.SandboxError as error:
        if error.errno is not None and error.caused_by_task:
            raise OSError(error.errno, os.strerror(error.errno), file) from error
        if _is_sandbox_gone(error):
            raise SandboxUnavailableError(str(error)) from error
        raise


def _is_sandbox_gone(error: errors.SandboxError) -> bool:
    """Whether the sandbox was removed or has stopped, while the controller itself still works."""
    if isinstance(error, errors.Disconnected) or isinstance(error.__cause__, errors.Disconnected):
        return False
    return isinstance(error, errors.OutcomeUnknown | errors.SandboxNotFound)


def _refuse_nul(*texts: str) -> None:
    if any("\0" in text for text in texts):
        # Inspect recognizes these words of Python's own, and shows them to the model instead of failing the sample.
        raise ValueError("embedded null byte")


def _file_user(user: str | None) -> str:
    if user == "":
        raise SandboxUserUnsupportedError("The user must not be empty.")
    return user or ""


def _source_of(config: SandboxEnvironmentConfigType | None) -> tuple[Path | Document, Path]:
    """Returns the Compose file or document that a configuration stands for, and the directory of its relative paths."""
    if isinstance(config, ComposeConfig):
        return config.model_dump(mode="json", by_alias=True, exclude_none=True), Path.cwd()
    if config is not None and not isinstance(config, str):
        message = f"{type(config).__name__} is another provider's configuration"
        raise errors.ComposeError(message, "use a Dockerfile, a Compose file or a ComposeConfig")
    config = config or next((name for name in CONFIG_FILES if os.path.isfile(name)), None)
    if config is None:
        return _single_service({"image": DEFAULT_IMAGE}), Path.cwd()
    path = Path(config).absolute()
    if is_dockerfile(str(path)):
        return _single_service({"build": {"dockerfile": path.name.replace("$", "$$")}}), path.parent
    return path, path.parent


def _single_service(source: dict[str, Any]) -> Document:
    """The service that Inspect's Docker provider runs for an image or a Dockerfile."""
    return {"services": {DEFAULT_SERVICE: {**source, "command": "tail -f /dev/null", "network_mode": "none"}}}


def _project_of(config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]) -> Project:
    source, directory = _source_of(config)
    names = {METADATA_PREFIX + key.replace(" ", "_").upper(): str(value) for key, value in metadata.items()}
    variables = project_variables(directory, names)
    return parse_project(load([source], variables), directory, variables)


def _default_service(project: Project) -> str:
    marked = [name for name, service in project.services.items() if service.is_default]
    if not marked and DEFAULT_SERVICE not in project.services:
        raise errors.ComposeError("no service is the default one", "name one `default`, or give it `x-default: true`")
    return marked[-1] if marked else DEFAULT_SERVICE
