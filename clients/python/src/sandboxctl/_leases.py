"""Renews the leases of a client's sandboxes and snapshots in the background."""

import contextlib
import threading
import time
from collections.abc import Iterable

import grpc

from . import _io_sync
from ._proto.sandboxctl.v1 import sandbox_pb2, sandbox_pb2_grpc, snapshot_pb2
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
        # Both dictionaries are keyed by the ID of a sandbox or a snapshot, and hold seconds.
        self._durations: dict[str, float] = {}
        self._renewed_at: dict[str, float] = {}
        self._snapshot_ids: set[str] = set()
        self._is_running = False

    def hold(self, leased: sandbox_pb2.Sandbox | snapshot_pb2.Snapshot) -> None:
        """Starts renewing the lease of a sandbox or a snapshot, if it has one."""
        if not leased.lease_ms:
            return
        with self._changed:
            self._durations[leased.id] = leased.lease_ms / 1000
            self._renewed_at[leased.id] = time.time()
            if isinstance(leased, snapshot_pb2.Snapshot):
                self._snapshot_ids.add(leased.id)
            self._changed.notify()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="sandboxctl leases", daemon=True).start()

    def release(self, *ids: str) -> None:
        """Stops renewing these leases."""
        with self._changed:
            for held_id in ids:
                self._durations.pop(held_id, None)
                self._renewed_at.pop(held_id, None)
                self._snapshot_ids.discard(held_id)
            self._changed.notify()

    def release_all(self) -> None:
        with self._changed:
            self.release(*self._durations)

    def holds(self, sandbox_id: str) -> bool:
        return sandbox_id in self._durations

    def overdue(self) -> list[str]:
        """Returns the IDs whose lease is more than half over, which happens if this process was suspended.

        Like the controller, this uses the wall clock, because the monotonic clock stops while the machine sleeps.
        """
        now = time.time()
        with self._changed:
            return [
                held_id
                for held_id, duration in self._durations.items()
                if now - self._renewed_at[held_id] > duration / 2
            ]

    def request_for(self, ids: Iterable[str]) -> sandbox_pb2.RenewRequest:
        request = sandbox_pb2.RenewRequest()
        with self._changed:
            for held_id in ids:
                if held_id in self._snapshot_ids:
                    request.snapshots.append(held_id)
                else:
                    request.sandboxes.append(held_id)
        return request

    def record_renewal(
        self, request: sandbox_pb2.RenewRequest, response: sandbox_pb2.RenewResponse, sent_at: float
    ) -> None:
        with self._changed:
            self.release(*response.missing, *response.missing_snapshots)
            for held_id in [*request.sandboxes, *request.snapshots]:
                if held_id in self._durations and held_id not in response.refused:
                    self._renewed_at[held_id] = sent_at

    def _run(self) -> None:
        with _io_sync.open_channel(self._target) as channel:
            stub = sandbox_pb2_grpc.SandboxServiceStub(channel)
            fraction = RENEW_FRACTION
            while durations := self._wait(fraction):
                request = self.request_for(durations)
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
