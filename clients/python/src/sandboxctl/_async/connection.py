"""The stubs, and the two shapes of call."""

import time
import warnings
from collections.abc import AsyncGenerator
from typing import Any

import grpc

from .. import _io_async as io
from .. import errors
from .._leases import Leases
from .._proto.sandboxctl.v1 import (
    agent_pb2_grpc,
    approval_pb2_grpc,
    artifact_pb2_grpc,
    controller_pb2,
    controller_pb2_grpc,
    exec_pb2_grpc,
    file_pb2_grpc,
    history_pb2_grpc,
    sandbox_pb2,
    sandbox_pb2_grpc,
    snapshot_pb2_grpc,
    token_pb2_grpc,
    tool_pb2_grpc,
    transfer_pb2_grpc,
)
from .._target import Target

PATIENCE = 45
"""How many seconds a controller may be away, as it is while it restarts."""


class Connection:
    def __init__(self, target: Target):
        self.target, self.leases, self.channel = target, Leases(target), io.open_channel(target)
        self._trusted_until = 0.0
        self.agents = agent_pb2_grpc.AgentServiceStub(self.channel)
        self.approvals = approval_pb2_grpc.ApprovalServiceStub(self.channel)
        self.artifacts = artifact_pb2_grpc.ArtifactServiceStub(self.channel)
        self.commands = exec_pb2_grpc.ExecServiceStub(self.channel)
        self.controller = controller_pb2_grpc.ControllerServiceStub(self.channel)
        self.files = file_pb2_grpc.FileServiceStub(self.channel)
        self.history = history_pb2_grpc.HistoryServiceStub(self.channel)
        self.sandboxes = sandbox_pb2_grpc.SandboxServiceStub(self.channel)
        self.snapshots = snapshot_pb2_grpc.SnapshotServiceStub(self.channel)
        self.tokens = token_pb2_grpc.TokenServiceStub(self.channel)
        self.tools = tool_pb2_grpc.ToolServiceStub(self.channel)
        self.transfers = transfer_pb2_grpc.TransferServiceStub(self.channel)

    async def ready(self) -> None:
        """Waits for a controller that may be away, before a call that cannot be made again."""
        if time.monotonic() > self._trusted_until:
            await self.ask(self.controller.Status, controller_pb2.StatusRequest())
            self._trusted_until = time.monotonic() + 1

    async def once(self, method: Any, request: Any) -> Any:
        """For a call that must not be made twice."""
        await self.ready()
        # The request may be a stream, which cannot be sent again after a refusal.
        if overdue := self.leases.overdue():
            await self.renew(overdue)
        return await self.attempt(method, request)

    async def renew(self, sandboxes: list[str]) -> sandbox_pb2.RenewResponse:
        request = sandbox_pb2.RenewRequest(sandboxes=sandboxes)
        sent_at = time.time()
        reply: sandbox_pb2.RenewResponse = await self.ask(self.sandboxes.Renew, request)
        self.leases.record(request, reply, sent_at)
        return reply

    async def revive(self, sandbox: str) -> None:
        """Renews one lease, and raises if the sandbox is gone or stays stopped."""
        reply = await self.renew([sandbox])
        if reply.missing:
            hint = "one is deleted when its TTL ends, or a day after its lease does"
            raise errors.NotFound(f"there is no sandbox {sandbox}", hint)
        if reply.refused:
            raise errors.LeaseEnded(reply.refused[sandbox], "remove another sandbox, or raise `max_sandboxes`")

    async def attempt(self, method: Any, request: Any) -> Any:
        """Waits for no controller."""
        may_revive = True
        while True:
            try:
                return await method(request, metadata=self.target.metadata())
            except grpc.RpcError as error:
                failure = await self._failure(error)
                if not (may_revive and self._is_own_ended_lease(failure, request)):
                    raise failure from None
            await self.revive(request.sandbox)
            may_revive = False

    async def ask(self, method: Any, request: Any) -> Any:
        """For a call that is safe to repeat."""
        give_up = time.monotonic() + PATIENCE
        while True:
            try:
                return await self.attempt(method, request)
            except errors.Disconnected:
                if time.monotonic() > give_up:
                    raise
            await io.sleep(0.2)

    async def stream(
        self, method: Any, request: Any, *, again: bool = False, reads: bool = False
    ) -> AsyncGenerator[Any, None]:
        """With `again`, `request` is sent anew, as it then is, whenever the connection is lost. Closing cancels.

        One that only `reads` is sent anew until it is first answered.
        """
        give_up = None
        may_revive = True
        if not again and not reads:
            await self.ready()
        while True:
            call = method(request, metadata=self.target.metadata())
            try:
                async for reply in call:
                    give_up, reads = None, False
                    may_revive = again
                    yield reply
                if warning := dict(iter(await call.initial_metadata() or ())).get("sandboxctl-warning"):
                    warnings.warn(warning, stacklevel=2)
                return
            except grpc.RpcError as error:
                failure, give_up = await self._failure(error), give_up or time.monotonic() + PATIENCE
                if may_revive and self._is_own_ended_lease(failure, request):
                    await self.revive(request.sandbox)
                    may_revive = False
                    continue
                if not ((again or reads) and isinstance(failure, errors.Disconnected) and time.monotonic() < give_up):
                    raise failure from None
            finally:
                call.cancel()
            await io.sleep(0.2)

    def _is_own_ended_lease(self, failure: errors.SandboxError, request: Any) -> bool:
        """Whether a request was refused only because this client was late to renew a lease that it holds."""
        return isinstance(failure, errors.LeaseEnded) and self.leases.holds(getattr(request, "sandbox", ""))

    async def _failure(self, error: grpc.RpcError) -> errors.SandboxError:
        failure = errors.of_rpc(error)
        if isinstance(failure, errors.Disconnected):
            self._trusted_until = 0.0
            await io.blocking(self.target.revive)
        return failure


def milliseconds(seconds: float | None) -> int | None:
    """Only zero stands for no limit, so no other time is rounded to it."""
    if seconds is not None and seconds < 0:
        raise errors.InvalidInput(f"{seconds} is a negative time", "give seconds from now")
    return None if seconds is None else max(round(seconds * 1000), int(seconds > 0))


def lifetimes(ttl: float | None, idle: float | None, lease: float | None) -> sandbox_pb2.Lifetimes:
    return sandbox_pb2.Lifetimes(ttl_ms=milliseconds(ttl), idle_ms=milliseconds(idle), lease_ms=milliseconds(lease))
