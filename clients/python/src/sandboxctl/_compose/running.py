"""One service of a project, in its sandbox."""

import asyncio
import contextlib
import posixpath
import re
import tarfile
import time
from io import BytesIO

from .. import errors
from .._forward import Forward
from ..aio import Process, Sandbox
from ..results import ExecResult
from .health import HealthCheck
from .services import Service
from .settings import Settings
from .volumes import Volume

KEEP_ALIVE_COMMANDS = ("tail -f /dev/null", "sleep infinity")
"""These only keep a container from stopping, which a sandbox does not do."""
ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
SETTLE_SECONDS = 1
"""About as long as Docker Compose takes from starting a container to the first command in it."""
MAX_RESTART_DELAY_SECONDS = 10
OUTPUT_CHARACTERS_IN_ERROR = 2000


class RunningService:
    """A service's sandbox, and the command that an engine would run in it."""

    def __init__(self, service: Service, sandbox: Sandbox):
        self.service = service
        self.sandbox = sandbox
        config = sandbox.image_config
        self.workdir: str = sandbox.workdir
        """Where commands run, and where relative paths start."""
        if config is not None and not service.workdir and config.get("WorkingDir") in (None, "", "/"):
            # The sandbox has made a workspace, where a container would start at the root.
            self.workdir = "/"
        self.health_check = service.health_check.over(HealthCheck.of_image(config or {}))
        self.forwards: dict[int, Forward] = {}
        self._command = self._resolve_command()
        self._process: Process | None = None
        self._settled_at = 0.0
        self._restarter: asyncio.Task[None] | None = None

    def path(self, path: str | None) -> str:
        """Makes a path absolute, as it would be in the container."""
        return posixpath.join(self.workdir, path) if path else self.workdir

    async def prepare(self, settings: Settings) -> None:
        await self._check_platform()
        await self._check_shared_memory()
        for volume in self.service.volumes:
            await self._fill(volume, settings)
        for port, host_port in self.service.ports.items():
            self.forwards[port] = self.sandbox.forward(port, local_port=host_port)

    async def start_command(self) -> None:
        if not self._command:
            return
        try:
            self._process = await self._spawn()
        except (errors.CommandNotFound, errors.NotExecutable) as error:
            raise self._failure(f"cannot start: {error.message}") from None
        self._settled_at = time.monotonic() + SETTLE_SECONDS
        if self.service.restart not in ("no", "false"):
            self._restarter = asyncio.create_task(self._restart_on_exit(self._process))

    async def wait_until_healthy(self) -> None:
        """Fails as soon as the service's command does."""
        if not self.health_check.command:
            return
        checking = asyncio.create_task(self.health_check.wait(self.sandbox, self.workdir))
        try:
            while not checking.done():
                await asyncio.wait([checking], timeout=1)
                await self.check_not_failed()
        finally:
            checking.cancel()
        if last_result := checking.result():
            raise self._failure(f"is unhealthy, as its check ended with {last_result}", await self._output())

    async def wait_until_completed(self) -> None:
        if self._process:
            self._check_result(await (await self.sandbox.process(self._process.id)).wait())

    async def wait_until_settled(self) -> None:
        """Without a health check, only time shows whether a command fails at once, or lets it finish its setup."""
        if self._process and not self.health_check.command:
            with contextlib.suppress(errors.TimedOut):
                remaining = self._settled_at - time.monotonic()
                await (await self.sandbox.process(self._process.id)).wait(timeout=max(remaining, 0))
        await self.check_not_failed()

    async def check_not_failed(self) -> None:
        if self._process and not self._restarter:
            process = await self.sandbox.process(self._process.id)
            if process.exit:
                self._check_result(await process.wait())

    async def stop(self) -> None:
        """Ends the service's processes, and refuses new ones. Its files can still be read."""
        self.close()
        for process in await self.sandbox.processes():
            if process.running:
                await process.kill()
        await self.sandbox.pause()

    def close(self) -> None:
        """Ends what this process does for the service."""
        if self._restarter:
            self._restarter.cancel()
        for forward in self.forwards.values():
            forward.close()

    def _resolve_command(self) -> list[str]:
        service = self.service
        config = self.sandbox.image_config
        if service.entrypoint is not None:
            command = service.entrypoint + (service.command or [])
        elif config is not None:
            arguments = config.get("Cmd") if service.command is None else service.command
            entrypoint = config.get("Entrypoint") or []
            command = [*([] if entrypoint == [""] else entrypoint), *(arguments or [])]
        elif service.command and _is_keep_alive(service.command):
            command = []
        else:
            raise errors.ComposeError(
                f"`services.{service.name}` needs `entrypoint`, because the backend cannot read the image's own",
                "copy the image's ENTRYPOINT and CMD into the service, with `entrypoint: []` if it has none",
            )
        return [] if _is_keep_alive(command) else command

    async def _spawn(self) -> Process:
        return await self.sandbox.start(self._command, cwd=self.workdir, tty=self.service.tty, stdin=self.service.stdin)

    async def _restart_on_exit(self, process: Process) -> None:
        delay = 0.1
        # If the sandbox itself fails, the harness's next call to it reports that.
        with contextlib.suppress(errors.SandboxError):
            while True:
                result = await process.wait()
                if result.ok and self.service.restart == "on-failure":
                    return
                await process.kill()
                await asyncio.sleep(delay)
                delay = min(delay * 2, MAX_RESTART_DELAY_SECONDS)
                process = self._process = await self._spawn()

    async def _fill(self, volume: Volume, settings: Settings) -> None:
        user = "root" if self.sandbox.created_as.user else ""
        if volume.source is None:
            await self._ensure_directory(volume, user)
        elif volume.source.is_dir():
            share = settings.shared_in(volume.source)
            await self.sandbox.copy(
                volume.source,
                volume.target,
                share=share,
                on_withheld=settings.report_withheld,
                include_ignored=True,
                user=user,
            )
        else:
            await self.sandbox.upload(volume.source, volume.target, user=user)

    async def _ensure_directory(self, volume: Volume, user: str) -> None:
        """Uses an archive, because the image may have no `mkdir`. A directory that exists stays as it is."""
        with contextlib.suppress(errors.FileNotFound):
            await self.sandbox.list_files(volume.target, user=user)
            return
        parent, name = posixpath.split(posixpath.normpath(volume.target))
        entry = tarfile.TarInfo(name)
        entry.type = tarfile.DIRTYPE
        entry.mode = volume.mode
        await self.sandbox.upload_archive(BytesIO(entry.tobuf(tarfile.GNU_FORMAT)), parent, user=user)

    async def _check_platform(self) -> None:
        if not self.service.platform:
            return
        system, _, architecture = self.service.platform.partition("/")
        architecture = architecture.partition("/")[0]
        actual = ""
        # Kernels before 6.1 lack the file.
        with contextlib.suppress(errors.FileNotFound):
            actual = (await self.sandbox.read_file("/proc/sys/kernel/arch", length=64)).decode(errors="replace").strip()
        if system != "linux" or (architecture and actual and ARCHITECTURES.get(architecture, architecture) != actual):
            raise errors.ComposeError(
                f"sandboxctl cannot honour `services.{self.service.name}.platform`: the sandbox is Linux on {actual!r}",
                "use a controller on a machine of that platform",
            )

    async def _check_shared_memory(self) -> None:
        wanted = self.service.limits.shared_memory
        if not wanted:
            return
        mounts = await self.sandbox.read_file("/proc/mounts", length=1 << 20)
        sizes = re.findall(rb"(?m)^\S+ /dev/shm tmpfs \S*size=(\d+)k", mounts)
        if sizes and int(sizes[-1]) << 10 < wanted:
            raise errors.ComposeError(
                f"sandboxctl cannot honour `services.{self.service.name}.shm_size`: /dev/shm holds only "
                f"{int(sizes[-1]) >> 10} MiB",
                "set `mem_limit` to at least four times `shm_size`",
            )

    def _check_result(self, result: ExecResult) -> None:
        if not result.ok:
            cause = "ran out of memory" if result.oom_killed else f"exited with {result.exit_status}"
            raise self._failure(cause, result.stdout_bytes)

    async def _output(self) -> bytes:
        if not self._process:
            return b""
        return await (await self.sandbox.process(self._process.id)).read()

    def _failure(self, problem: str, output: bytes = b"") -> errors.ServiceFailed:
        message = f"the service {self.service.name} {problem}"
        if output:
            message += f". Its output ends with {output[-OUTPUT_CHARACTERS_IN_ERROR:].decode(errors='replace')!r}"
        error = errors.ServiceFailed(message)
        error.stdout_bytes = output
        return error


def _is_keep_alive(command: list[str]) -> bool:
    words = command[2:] if command[:2] in (["sh", "-c"], ["/bin/sh", "-c"]) else command
    return " ".join(words) in KEEP_ALIVE_COMMANDS
