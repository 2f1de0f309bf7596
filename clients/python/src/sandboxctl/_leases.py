"""Renews the leases of a client's sandboxes in the background."""

import contextlib
import threading
import time

import grpc

from . import _io_sync
from ._proto.sandboxctl.v1 import sandbox_pb2, sandbox_pb2_grpc
from ._target import Target
from .errors import SandboxError

# The delay before the next renewal, as a fraction of the shortest lease.
RENEW_FRACTION = 1 / 4
RETRY_FRACTION = 1 / 30


class LeaseRenewer:
    """Renews leases from a thread with its own connection, so that a busy event loop cannot make a lease expire.

    The thread runs only while at least one lease is held.
    """

    def __init__(self, target: Target):
        self._target = target
        self._changed = threading.Condition()
        # Both dictionaries are keyed by sandbox ID, and hold seconds.
        self._durations: dict[str, float] = {}
        self._renewed_at: dict[str, float] = {}
        self._is_running = False

    def hold(self, sandbox: sandbox_pb2.Sandbox) -> None:
        """Starts renewing the sandbox's lease, if it has one."""
        if not sandbox.lease_ms:
            return
        with self._changed:
            self._durations[sandbox.id] = sandbox.lease_ms / 1000
            self._renewed_at[sandbox.id] = time.time()
            self._changed.notify()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="sandboxctl leases", daemon=True).start()

    def release(self, *sandbox_ids: str) -> None:
        """Stops renewing these leases."""
        with self._changed:
            for sandbox_id in sandbox_ids:
                self._durations.pop(sandbox_id, None)
                self._renewed_at.pop(sandbox_id, None)
            self._changed.notify()

    def release_all(self) -> None:
        with self._changed:
            self.release(*self._durations)

    def holds(self, sandbox_id: str) -> bool:
        return sandbox_id in self._durations

    def overdue(self) -> list[str]:
        """Returns the sandboxes whose lease is more than half over, which happens if this process was suspended.

        Like the controller, this uses the wall clock, because the monotonic clock stops while the machine sleeps.
        """
        now = time.time()
        with self._changed:
            return [
                sandbox_id
                for sandbox_id, duration in self._durations.items()
                if now - self._renewed_at[sandbox_id] > duration / 2
            ]

    def record_renewal(
        self, request: sandbox_pb2.RenewRequest, response: sandbox_pb2.RenewResponse, sent_at: float
    ) -> None:
        with self._changed:
            self.release(*response.missing)
            for sandbox_id in request.sandboxes:
                if sandbox_id in self._durations and sandbox_id not in response.refused:
                    self._renewed_at[sandbox_id] = sent_at

    def _run(self) -> None:
        with _io_sync.open_channel(self._target) as channel:
            stub = sandbox_pb2_grpc.SandboxServiceStub(channel)
            fraction = RENEW_FRACTION
            while durations := self._wait(fraction):
                request = sandbox_pb2.RenewRequest(sandboxes=list(durations))
                timeout = max(min(durations.values()) * RENEW_FRACTION, 1)
                try:
                    sent_at = time.time()
                    response = stub.Renew(request, metadata=self._target.metadata(), timeout=timeout)
                    self.record_renewal(request, response, sent_at)
                    fraction = RENEW_FRACTION
                except grpc.RpcError:
                    fraction = RETRY_FRACTION
                    with contextlib.suppress(SandboxError):
                        self._target.ensure_running()

    def _wait(self, fraction: float) -> dict[str, float]:
        """Waits for a fraction of the shortest lease, then returns the held leases. With none, the thread must exit."""
        start = time.monotonic()
        with self._changed:
            while self._durations:
                deadline = start + min(self._durations.values()) * fraction
                remaining = deadline - time.monotonic()
                if remaining <= 0:
                    break
                self._changed.wait(remaining)
            self._is_running = bool(self._durations)
            return dict(self._durations)
