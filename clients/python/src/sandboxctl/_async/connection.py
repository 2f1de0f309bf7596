"""The gRPC channel and stubs, and the retry logic that all calls share."""

import time
import warnings
from collections.abc import AsyncGenerator, Iterator
from enum import Enum, auto
from typing import Any

import grpc

from .. import _io_async as io
from .. import errors
from .._leases import LeaseRenewer
from .._proto.sandboxctl.v1 import (
    agent_pb2_grpc,
    approval_pb2_grpc,
    artifact_pb2_grpc,
    build_pb2_grpc,
    controller_pb2,
    controller_pb2_grpc,
    exec_pb2_grpc,
    file_pb2_grpc,
    history_pb2_grpc,
    image_pb2_grpc,
    repository_pb2_grpc,
    sandbox_pb2,
    sandbox_pb2_grpc,
    snapshot_pb2_grpc,
    token_pb2_grpc,
    tool_pb2_grpc,
    transfer_pb2_grpc,
)
from .._target import Target

API_LEVEL = 1
"""The lowest `api_level` of a controller that understands every field that this client sends."""
CHUNK_BYTES = 1 << 20
"""The most file content or command input to send in one message."""
RECONNECT_TIMEOUT_SECONDS = 45
"""How long to keep retrying while the controller is unreachable, for example during a restart."""
RETRY_DELAY_SECONDS = 0.2
READY_CACHE_SECONDS = 1
"""How long a successful readiness check remains valid."""


class Retry(Enum):
    """When to resend a streaming request after the connection is lost."""

    NEVER = auto()
    """For a request that must not run twice."""
    UNTIL_FIRST_RESPONSE = auto()
    """For a read. After the first response, a retry would deliver the same data again."""
    ALWAYS = auto()
    """For a request with an idempotency key or a cursor."""


class Connection:
    """A connection to one controller, shared by a `Client` and its sandboxes.

    If a request is rejected because a lease that this client holds has expired, the connection renews the lease and
    resends the request once. That is always safe, because a rejected request has not run.
    """

    def __init__(self, target: Target):
        self.target = target
        self.leases = LeaseRenewer(target)
        self.channel = io.open_channel(target)
        self._ready_until = 0.0
        self.agents = agent_pb2_grpc.AgentServiceStub(self.channel)
        self.approvals = approval_pb2_grpc.ApprovalServiceStub(self.channel)
        self.artifacts = artifact_pb2_grpc.ArtifactServiceStub(self.channel)
        self.builds = build_pb2_grpc.BuildServiceStub(self.channel)
        self.commands = exec_pb2_grpc.ExecServiceStub(self.channel)
        self.controller = controller_pb2_grpc.ControllerServiceStub(self.channel)
        self.files = file_pb2_grpc.FileServiceStub(self.channel)
        self.history = history_pb2_grpc.HistoryServiceStub(self.channel)
        self.images = image_pb2_grpc.ImageServiceStub(self.channel)
        self.repositories = repository_pb2_grpc.RepositoryServiceStub(self.channel)
        self.sandboxes = sandbox_pb2_grpc.SandboxServiceStub(self.channel)
        self.snapshots = snapshot_pb2_grpc.SnapshotServiceStub(self.channel)
        self.tokens = token_pb2_grpc.TokenServiceStub(self.channel)
        self.tools = tool_pb2_grpc.ToolServiceStub(self.channel)
        self.transfers = transfer_pb2_grpc.TransferServiceStub(self.channel)

    async def call(self, method: Any, request: Any) -> Any:
        """Makes a call with a single response, and fails immediately if the controller is unreachable."""
        may_renew = True
        while True:
            try:
                return await method(request, metadata=self.target.metadata())
            except grpc.RpcError as rpc_error:
                error = await self._handle_rpc_error(rpc_error)
                if not (may_renew and self._held_lease_expired(error, request)):
                    raise error from None
            await self.renew_lease(request.sandbox)
            may_renew = False

    async def call_with_retry(self, method: Any, request: Any) -> Any:
        """Makes a call that is safe to repeat, and retries while the controller is unreachable."""
        deadline = time.monotonic() + RECONNECT_TIMEOUT_SECONDS
        while True:
            try:
                return await self.call(method, request)
            except errors.Disconnected:
                if time.monotonic() > deadline:
                    raise
            await io.sleep(RETRY_DELAY_SECONDS)

    async def call_once(self, method: Any, request: Any, if_lost: errors.Interrupted | None = None) -> Any:
        """Makes a call that must not run twice, after waiting for the controller to be reachable.

        `if_lost` is raised if the controller is lost during the call.
        """
        await self.wait_until_ready()
        # Renew overdue leases first, because a request stream cannot be resent after it is rejected.
        if overdue := self.leases.overdue():
            await self._renew_leases(overdue)
        try:
            return await self.call(method, request)
        except errors.Disconnected as error:
            hint = "check with `sandboxctl log` before you retry"
            raise if_lost or errors.interrupted("the change may or may not have been made", hint) from error

    async def send_stream(self, method: Any, requests: Iterator[Any], if_lost: errors.Interrupted | None = None) -> Any:
        """Like `call_once`, for requests that end in a commit. If producing them fails, raises that error."""
        local_errors: list[Exception] = []

        def until_error() -> Iterator[Any]:
            try:
                yield from requests
            except Exception as error:  # noqa: BLE001 (gRPC would log the error, and report a lost connection.)
                local_errors.append(error)

        try:
            return await self.call_once(method, io.request_stream(until_error()), if_lost)
        except errors.SandboxError:
            if local_errors:
                raise local_errors[0] from None
            raise

    async def stream(self, method: Any, request: Any, *, retry: Retry = Retry.NEVER) -> AsyncGenerator[Any, None]:
        """Makes a call with a stream of responses. Closing the generator cancels the call.

        A retry sends `request` in its current state, so the caller can advance a cursor in it between responses.
        """
        if retry is Retry.NEVER:
            await self.wait_until_ready()
        may_retry = retry is not Retry.NEVER
        may_renew = True
        deadline = None
        while True:
            call = method(request, metadata=self.target.metadata())
            try:
                async for response in call:
                    deadline = None
                    may_retry = retry is Retry.ALWAYS
                    may_renew = may_retry
                    yield response
                headers = dict(iter(await call.initial_metadata() or ()))
                if warning := headers.get("sandboxctl-warning"):
                    warnings.warn(warning, stacklevel=2)
                return
            except grpc.RpcError as rpc_error:
                error = await self._handle_rpc_error(rpc_error)
                if deadline is None:
                    deadline = time.monotonic() + RECONNECT_TIMEOUT_SECONDS
                if may_renew and self._held_lease_expired(error, request):
                    await self.renew_lease(request.sandbox)
                    may_renew = False
                    continue
                if not may_retry or not isinstance(error, errors.Disconnected) or time.monotonic() >= deadline:
                    raise error from None
            finally:
                call.cancel()
            await io.sleep(RETRY_DELAY_SECONDS)

    async def wait_until_ready(self) -> None:
        """Waits until the controller is reachable. Use this before a request that cannot be retried."""
        if time.monotonic() > self._ready_until:
            await self.call_with_retry(self.controller.Status, controller_pb2.StatusRequest())
            self._ready_until = time.monotonic() + READY_CACHE_SECONDS

    async def renew_lease(self, sandbox_id: str) -> None:
        """Renews one lease, and raises if the sandbox no longer exists or cannot be revived."""
        response = await self._renew_leases([sandbox_id])
        if response.missing:
            hint = "a sandbox is removed when its TTL expires, or a day after its lease ends"
            raise errors.SandboxNotFound(f"there is no sandbox {sandbox_id}", hint)
        if response.refused:
            raise errors.LeaseEnded(response.refused[sandbox_id], "remove another sandbox, or raise `max_sandboxes`")

    async def _renew_leases(self, ids: list[str]) -> sandbox_pb2.RenewResponse:
        request = self.leases.request_for(ids)
        sent_at = time.time()
        response: sandbox_pb2.RenewResponse = await self.call_with_retry(self.sandboxes.Renew, request)
        self.leases.record_renewal(request, response, sent_at)
        return response

    def _held_lease_expired(self, error: errors.SandboxError, request: Any) -> bool:
        """Whether a request was rejected only because this client was late to renew a lease that it holds."""
        return isinstance(error, errors.LeaseEnded) and self.leases.holds(getattr(request, "sandbox", ""))

    async def _handle_rpc_error(self, rpc_error: grpc.RpcError) -> errors.SandboxError:
        """Converts a gRPC error, and restarts the local controller if it has exited."""
        error = errors.of_rpc(rpc_error)
        if isinstance(error, errors.Disconnected):
            self._ready_until = 0.0
            await io.run_blocking(self.target.ensure_running)
        return error


def to_milliseconds(seconds: float | None) -> int | None:
    """Converts a duration. A positive duration is never rounded down to zero, because zero means no limit."""
    if seconds is None:
        return None
    if seconds < 0:
        raise errors.InvalidInput(f"the duration {seconds} is negative", "pass a number of seconds from now")
    if seconds == 0:
        return 0
    return max(round(seconds * 1000), 1)


def lifetimes(*, ttl: float | None = None, idle: float | None = None, lease: float | None) -> sandbox_pb2.Lifetimes:
    return sandbox_pb2.Lifetimes(
        ttl_ms=to_milliseconds(ttl), idle_ms=to_milliseconds(idle), lease_ms=to_milliseconds(lease)
    )
