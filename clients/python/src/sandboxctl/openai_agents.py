"""A sandbox client for the OpenAI Agents SDK: `SandboxRunConfig(client=SandboxctlClient())`."""

import io
import tarfile
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal, cast

from agents.sandbox.entries import Mount
from agents.sandbox.errors import (
    ExecTimeoutError,
    ExecTransportError,
    MountConfigError,
    PtySessionNotFoundError,
    WorkspaceArchiveReadError,
    WorkspaceArchiveWriteError,
    WorkspaceReadNotFoundError,
)
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import SandboxSession, SandboxSessionState
from agents.sandbox.session.base_sandbox_session import BaseSandboxSession
from agents.sandbox.session.pty_types import (
    PtyExecUpdate,
    allocate_pty_process_id,
    clamp_pty_yield_time_ms,
    resolve_pty_write_yield_time_ms,
    truncate_text_by_tokens,
)
from agents.sandbox.session.sandbox_client import BaseSandboxClient, BaseSandboxClientOptions
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
from agents.sandbox.util.tar_utils import should_skip_tar_member

from . import aio, errors
from ._forward import Forward
from ._output import OutputBuffer

SESSION_LABEL = "openai-agents-session"
START_YIELD_MS = 10_000
WRITE_YIELD_MS = 250


class SandboxctlOptions(BaseSandboxClientOptions):
    """The settings of a session's sandbox, as in `Client.create`. Those that are unset come from the profile."""

    type: Literal["sandboxctl"] = "sandboxctl"
    image: str | None = None
    profile: str | None = None
    backend: str | None = None
    user: str | None = None
    memory: int | None = None
    cpus: float | None = None
    disk: int | None = None
    allow_hosts: tuple[str, ...] = ()
    exposed_ports: tuple[int, ...] = ()


class SandboxctlSessionState(SandboxSessionState):
    type: Literal["sandboxctl"] = "sandboxctl"
    sandbox_id: str | None = None
    options: SandboxctlOptions


class SandboxctlSession(BaseSandboxSession):
    """After `shutdown`, the sandbox stops when its lease ends, and can be resumed with its files for a day."""

    state: SandboxctlSessionState

    def __init__(self, state: SandboxctlSessionState, connect_options: dict[str, Any]):
        self.state = state
        self._connect_options = connect_options
        self._client: aio.Client | None = None
        self._sandbox: aio.Sandbox | None = None
        self._forwards: dict[int, Forward] = {}
        self._processes: dict[int, aio.Process] = {}

    @property
    def sandbox(self) -> aio.Sandbox:
        if self._sandbox is None:
            raise errors.Unavailable("the session has been shut down", "start it again, or resume it")
        return self._sandbox

    async def _ensure_backend_started(self) -> None:
        if self._sandbox:
            return
        self._client = self._client or await aio.connect(**self._connect_options)
        if existing := await self._find_sandbox(self._client):
            await existing.renew()
            self._sandbox = existing
            self._set_start_state_preserved(True)
            return
        self._sandbox = await self._client.create(
            **{name: value for name, value in self.state.options if name not in ("type", "exposed_ports")},
            workdir=self.state.manifest.root,
            env=await self.state.manifest.environment.resolve(),
            labels={SESSION_LABEL: self.state.session_id.hex},
        )
        self.state.sandbox_id = self._sandbox.id
        self.state.workspace_root_ready = False
        self._set_start_state_preserved(False)

    async def _shutdown_backend(self) -> None:
        for forward in self._forwards.values():
            forward.close()
        self._forwards.clear()
        client = self._client
        self._client = self._sandbox = None
        if client:
            await client.close()

    async def _find_sandbox(self, client: aio.Client) -> aio.Sandbox | None:
        """The label keeps a state that was edited from leading to another session's sandbox."""
        if self.state.sandbox_id is None:
            return None
        try:
            sandbox = await client.get(self.state.sandbox_id)
        except errors.SandboxNotFound:
            return None
        return sandbox if sandbox.created_as.labels.get(SESSION_LABEL) == self.state.session_id.hex else None

    async def delete(self) -> None:
        await self.shutdown()
        async with await aio.connect(**self._connect_options) as client:
            if sandbox := await self._find_sandbox(client):
                await sandbox.remove()

    async def running(self) -> bool:
        with suppress(errors.SandboxNotFound):
            # A sandbox that was stopped as idle starts again on its next use.
            return self._sandbox is not None and (await self._sandbox.info()).state in ("running", "stopped")
        return False

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        # The SDK would put `sudo` in front for a user, which an image need not have.
        return await self._exec(self._prepare_exec_command(*command, shell=shell, user=None), timeout, _name_of(user))

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        return await self._exec([str(word) for word in command], timeout, "")

    async def _exec(self, argv: list[str], timeout: float | None, user: str) -> ExecResult:
        try:
            result = await self.sandbox.exec(argv, timeout=timeout or None, user=user)
        except errors.SandboxError as error:
            return ExecResult(stdout=b"", stderr=f"{error}\n".encode(), exit_code=_status_of(error, argv))
        if result.timed_out:
            raise ExecTimeoutError(command=argv, timeout_s=timeout)
        return ExecResult(stdout=result.stdout_bytes, stderr=result.stderr_bytes, exit_code=result.exit_status)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        try:
            process = await self.sandbox.start(argv, user=_name_of(user), tty=tty, stdin=tty)
        except errors.SandboxError as error:
            return PtyExecUpdate(None, f"{error}\n".encode(), _status_of(error, argv), None)
        number = allocate_pty_process_id(set(self._processes))
        self._processes[number] = process
        wait_ms = clamp_pty_yield_time_ms(START_YIELD_MS if yield_time_s is None else int(yield_time_s * 1000))
        return await self._collect_output(number, wait_ms, max_output_tokens)

    async def pty_write_stdin(
        self, *, session_id: int, chars: str, yield_time_s: float | None = None, max_output_tokens: int | None = None
    ) -> PtyExecUpdate:
        if session_id not in self._processes:
            raise PtySessionNotFoundError(session_id=session_id)
        if chars:
            # A command that has exited takes no input, and the update says so.
            with suppress(errors.InvalidInput, errors.NotFound):
                await self._processes[session_id].write(chars)
        wanted_ms = WRITE_YIELD_MS if yield_time_s is None else int(yield_time_s * 1000)
        wait_ms = resolve_pty_write_yield_time_ms(yield_time_ms=wanted_ms, input_empty=not chars)
        return await self._collect_output(session_id, wait_ms, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        while self._processes:
            _, process = self._processes.popitem()
            with suppress(errors.NotFound):
                await process.kill()

    async def _collect_output(self, number: int, wait_ms: int, max_tokens: int | None) -> PtyExecUpdate:
        process = self._processes[number]
        output = OutputBuffer()
        deadline = time.monotonic() + wait_ms / 1000
        try:
            while process.exit is None and (remaining := deadline - time.monotonic()) > 0:
                dropped_before = process.dropped_bytes
                output.append(await process.read(wait=remaining))
                if process.dropped_bytes > dropped_before:
                    output.append(
                        b"\n[%d bytes of the output above were dropped]\n" % (process.dropped_bytes - dropped_before)
                    )
        except errors.SandboxError as error:
            raise ExecTransportError(command=[process.command], cause=error, message=str(error)) from error
        text, token_count = truncate_text_by_tokens(output.getvalue().decode(errors="replace"), max_tokens)
        if process.exit is None:
            return PtyExecUpdate(number, text.encode(), None, token_count)
        self._processes.pop(number, None)
        return PtyExecUpdate(None, text.encode(), process.exit.exit_status, token_count)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        return io.BytesIO(await self._read(path, None, _name_of(user)))

    async def _read_bounded(self, path: Path, *, max_bytes: int) -> bytes:
        return await self._read(path, max_bytes, "")

    async def _read(self, path: Path, length: int | None, user: str) -> bytes:
        target = await self._validate_path_access(path)
        try:
            return await self.sandbox.read_file(target, length=length, user=user)
        except errors.FileNotFound as error:
            raise WorkspaceReadNotFoundError(path=path, cause=error) from error
        except errors.SandboxError as error:
            raise WorkspaceArchiveReadError(path=path, cause=error, retryable=error.retryable) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        target = await self._validate_path_access(path, for_write=True)
        content = coerce_write_payload(path=path, data=data).stream.read()
        with _writing(path):
            await self.sandbox.write_files({target.as_posix(): content}, user=_name_of(user))

    async def persist_workspace(self) -> io.IOBase:
        root = self._workspace_root_path()
        with tempfile.TemporaryFile() as whole:
            try:
                await self.sandbox.download_archive(root, whole)
                return _without(whole, self._persist_workspace_skip_relpaths())
            except (errors.SandboxError, tarfile.TarError) as error:
                raise WorkspaceArchiveReadError(path=root, cause=error) from error

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root = self._workspace_root_path()
        with _writing(root):
            await self.sandbox.upload_archive(cast(IO[bytes], data), root)

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        if port not in self._forwards:
            self._forwards[port] = self.sandbox.forward(port)
        return ExposedPortEndpoint(host=self._forwards[port].host, port=self._forwards[port].port)


class SandboxctlClient(BaseSandboxClient[SandboxctlOptions | None]):
    backend_id = "sandboxctl"
    supports_default_options = True

    def __init__(self, **connect_options: Any):
        """Takes the arguments of `sandboxctl.connect`. They are never part of a session's state."""
        self._connect_options = connect_options

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: SandboxctlOptions | None = None,
    ) -> SandboxSession:
        manifest = manifest or Manifest()
        options = options or SandboxctlOptions()
        self._validate_manifest_for_create(manifest)
        session_id = uuid.uuid4()
        state = SandboxctlSessionState(
            session_id=session_id,
            manifest=manifest,
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            exposed_ports=options.exposed_ports,
            options=options,
        )
        return await self._open(state)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if not isinstance(state, SandboxctlSessionState):
            raise TypeError(f"cannot resume a session of the type {state.type!r}")
        state.assert_path_grants_rebound()
        return await self._open(state)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        if not isinstance(session._inner, SandboxctlSession):
            raise TypeError("the session belongs to another client")
        await session._inner.delete()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, SandboxctlSessionState)

    async def _open(self, state: SandboxctlSessionState) -> SandboxSession:
        _refuse_mounts(state.manifest)
        session = SandboxctlSession(state, self._connect_options)
        try:
            await session._ensure_backend_started()
        except BaseException:
            await session._shutdown_backend()
            raise
        return self._wrap_session(session)


def _refuse_mounts(manifest: Manifest) -> None:
    for path, entry in manifest.iter_entries():
        if isinstance(entry, Mount):
            raise MountConfigError(message=f"sandboxctl cannot mount storage at {path}. Use a LocalDir entry instead.")
    for grant in manifest.extra_path_grants:
        if grant.host_path is not None:
            raise MountConfigError(
                message=f"sandboxctl cannot grant a host_path for {grant.path}. Use a LocalDir entry."
            )


def _name_of(user: str | User | None) -> str:
    return user.name if isinstance(user, User) else user or ""


def _status_of(error: errors.SandboxError, argv: list[str]) -> int:
    """The status that a shell gives a command that cannot start. Raises if the sandbox itself has failed."""
    if not error.caused_by_task:
        raise ExecTransportError(command=argv, cause=error, message=str(error), retryable=error.retryable) from error
    return error.exit_status if isinstance(error, errors.CommandNotFound) else errors.NotExecutable.exit_status


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except errors.SandboxError as error:
        raise WorkspaceArchiveWriteError(
            path=path, cause=error, message=str(error), retryable=error.retryable
        ) from error


def _without(archive: IO[bytes], skipped: set[Path]) -> io.IOBase:
    """Copies an archive without the entries at or below the `skipped` paths. The caller closes the result."""
    archive.seek(0)
    result = tempfile.TemporaryFile()  # noqa: SIM115
    with tarfile.open(fileobj=archive, mode="r:") as source, tarfile.open(fileobj=result, mode="w") as copy:
        for member in source:
            if member.issparse() or not (member.isfile() or member.isdir() or member.issym()):
                raise tarfile.ReadError(f"{member.name!r} has an unsupported file type")
            if not should_skip_tar_member(member.name, skip_rel_paths=skipped, root_name=None):
                copy.addfile(member, source.extractfile(member) if member.isfile() else None)
    result.seek(0)
    return result
