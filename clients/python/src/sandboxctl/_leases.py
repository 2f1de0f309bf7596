"""Renews leases from a thread with a connection of its own, so that a busy event loop loses no sandbox."""

import contextlib
import threading
import time

import grpc

from . import _io_sync
from ._proto.sandboxctl.v1 import sandbox_pb2, sandbox_pb2_grpc
from ._target import Target
from .errors import SandboxError


class Leases:
    def __init__(self, target: Target):
        self._target = target
        self._changed = threading.Condition()
        self._seconds: dict[str, float] = {}
        self._renewed_at: dict[str, float] = {}
        self._is_running = False

    def hold(self, sandbox: sandbox_pb2.Sandbox) -> None:
        if not sandbox.lease_ms:
            return
        with self._changed:
            self._seconds[sandbox.id] = sandbox.lease_ms / 1000
            self._renewed_at[sandbox.id] = time.time()
            self._changed.notify()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="sandboxctl leases", daemon=True).start()

    def release(self, *ids: str) -> None:
        with self._changed:
            self._seconds = {held: seconds for held, seconds in self._seconds.items() if held not in ids}
            for sandbox in ids:
                self._renewed_at.pop(sandbox, None)
            self._changed.notify()

    def release_all(self) -> None:
        with self._changed:
            self.release(*self._seconds)

    def holds(self, sandbox: str) -> bool:
        return sandbox in self._seconds

    def overdue(self) -> list[str]:
        """The leases that the thread has failed to renew in time, as when the process was suspended.

        It goes by the wall clock, as the controller does, because the monotonic one stops while the machine sleeps.
        """
        now = time.time()
        with self._changed:
            return [held for held, seconds in self._seconds.items() if now - self._renewed_at[held] > seconds / 2]

    def record(self, request: sandbox_pb2.RenewRequest, reply: sandbox_pb2.RenewResponse, sent_at: float) -> None:
        with self._changed:
            self.release(*reply.missing)
            for sandbox in request.sandboxes:
                if sandbox in self._seconds and sandbox not in reply.refused:
                    self._renewed_at[sandbox] = sent_at

    def _run(self) -> None:
        with _io_sync.open_channel(self._target) as channel:
            stub, share = sandbox_pb2_grpc.SandboxServiceStub(channel), 1 / 4
            while held := self._wait(share):
                request, timeout = sandbox_pb2.RenewRequest(sandboxes=list(held)), max(min(held.values()) / 4, 1)
                try:
                    sent_at = time.time()
                    reply = stub.Renew(request, metadata=self._target.metadata(), timeout=timeout)
                    self.record(request, reply, sent_at)
                    share = 1 / 4
                except grpc.RpcError:
                    share = 1 / 30
                    with contextlib.suppress(SandboxError):
                        self._target.revive()

    def _wait(self, share: float) -> dict[str, float]:
        """Waits for a share of the shortest lease. Returns nothing once the thread is to end."""
        start = time.monotonic()
        with self._changed:
            while self._seconds and (left := start + min(self._seconds.values()) * share - time.monotonic()) > 0:
                self._changed.wait(left)
            self._is_running = bool(self._seconds)
            return dict(self._seconds)
