"""A controller."""

import os
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing

from .. import _io_async as io
from .. import errors
from .._proto.sandboxctl.v1 import (
    approval_pb2,
    artifact_pb2,
    controller_pb2,
    history_pb2,
    sandbox_pb2,
    snapshot_pb2,
    tool_pb2,
)
from .._target import File, Target
from ..results import Approval, Artifact, Event, Info, Progress, Snapshot, ToolResult, result_of
from .connection import Connection, lifetimes
from .sandbox import LEASE, Sandbox


async def connect(
    url: str | None = None,
    *,
    token: str | None = None,
    token_file: File | None = None,
    ca_file: File | None = None,
    team: str | None = None,
) -> "Client":
    """What is left out comes from SANDBOXCTL_URL, SANDBOXCTL_TOKEN_FILE, SANDBOXCTL_CA_FILE and SANDBOXCTL_TEAM.

    With no url, it is this user's own controller, which is started if none runs.
    """
    connection = Connection(await io.blocking(Target, url, token, token_file, ca_file, team))
    await connection.attempt(connection.controller.Status, controller_pb2.StatusRequest())
    return Client(connection)


class Client:
    """One serves any number of sandboxes, threads or tasks. Times are in seconds."""

    def __init__(self, connection: Connection):
        self._api = connection

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Leases are no longer renewed."""
        self._api.leases.release_all()
        await self._api.channel.close()

    async def create(
        self,
        *,
        profile: str | None = None,
        image: str | None = None,
        snapshot: str | None = None,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        workdir: str | None = None,
        memory: int | None = None,
        cpus: float | None = None,
        pids: int | None = None,
        ttl: float | None = None,
        idle: float | None = None,
        lease: float | None = LEASE,
        memory_scope: str | None = None,
        if_absent: bool = False,
        idempotency_key: str | None = None,
        mode: str | None = None,
        user: str | None = None,
        allow_hosts: Sequence[str] = (),
        repo: str | None = None,
        mount: File | None = None,
        share: Sequence[str] = (),
        on_progress: Callable[[Progress], None] | None = None,
    ) -> Sandbox:
        """Starts a sandbox. Unless `lease` is None, it stops that long after this process ends, and is deleted a day later.

        `memory` is in bytes. `mode`, `user`, `allow_hosts`, `repo` and `mount` take an operator. `share` names
        the credential and settings files of the mounted folder that the sandbox may read and change.
        """
        if mount and not self._api.target.is_local:
            raise errors.InvalidInput("a remote controller does not see this machine's folders", "use upload")
        if isinstance(allow_hosts, str):
            raise TypeError("allow_hosts is a list of hosts, not one string")
        if isinstance(share, str):
            raise TypeError("share is a list of paths, not one string")
        if isinstance(memory, str):
            raise TypeError("memory is a number of bytes, such as 4 << 30")
        if not all(isinstance(text, str) for pairs in (labels, env) for pair in (pairs or {}).items() for text in pair):
            raise TypeError("the names and values of labels and env are strings")
        request = sandbox_pb2.CreateRequest(
            profile=profile,
            image=image,
            snapshot=snapshot,
            name=name,
            labels=labels,
            env=env,
            working_directory=workdir,
            memory=memory,
            cpus=cpus,
            pids=pids,
            lifetimes=lifetimes(ttl, idle, lease),
            memory_scope=memory_scope,
            if_absent=if_absent,
            idempotency_key=idempotency_key or str(uuid.uuid4()),
            mode=mode,
            user=user,
            allow_hosts=allow_hosts,
            repo=repo,
            mount=os.path.abspath(mount) if mount else None,
            share=share,
            host_env=self._api.target.host_env(),
        )
        ready = None
        async with aclosing(self._api.stream(self._api.sandboxes.Create, request, again=True)) as replies:
            async for reply in replies:
                if reply.HasField("ready"):
                    ready = reply
                elif on_progress:
                    on_progress(reply.progress)
        if ready is None:
            raise errors.Disconnected("the controller stopped before the sandbox was ready", retryable=True)
        self._api.leases.hold(ready.ready)
        return Sandbox(self._api, ready.ready, is_own=not ready.found_by_name)

    async def get(self, sandbox: str) -> Sandbox:
        """By its ID or its name. Its lease is not renewed, and `with` does not remove it."""
        reply = await self._api.ask(self._api.sandboxes.Inspect, sandbox_pb2.InspectRequest(sandbox=sandbox))
        return Sandbox(self._api, reply.sandbox, is_own=False)

    async def sandboxes(self, labels: Mapping[str, str] | None = None) -> list[Info]:
        request = sandbox_pb2.ListSandboxesRequest(labels=[f"{name}={value}" for name, value in (labels or {}).items()])
        return list((await self._api.ask(self._api.sandboxes.ListSandboxes, request)).sandboxes)

    async def snapshots(self) -> list[Snapshot]:
        reply = await self._api.ask(self._api.snapshots.ListSnapshots, snapshot_pb2.ListSnapshotsRequest())
        return list(reply.snapshots)

    async def remove_snapshot(self, snapshot: str) -> None:
        await self._api.ask(self._api.snapshots.RemoveSnapshot, snapshot_pb2.RemoveSnapshotRequest(snapshot=snapshot))

    async def artifacts(self, sandbox: str | None = None) -> list[Artifact]:
        """The files that tools have kept. A model chose their names."""
        request = artifact_pb2.ListArtifactsRequest(sandbox=sandbox)
        return list((await self._api.ask(self._api.artifacts.ListArtifacts, request)).artifacts)

    async def read_artifact(self, artifact: str) -> bytes:
        request = artifact_pb2.GetArtifactRequest(artifact=artifact)
        pieces = self._api.stream(self._api.artifacts.GetArtifact, request, reads=True)
        return b"".join([piece.data async for piece in pieces])

    async def remove_artifact(self, artifact: str) -> None:
        await self._api.ask(self._api.artifacts.RemoveArtifact, artifact_pb2.RemoveArtifactRequest(artifact=artifact))

    async def approvals(self) -> list[Approval]:
        """The calls that wait, without their details."""
        replies = self._api.stream(self._api.approvals.ListApprovals, approval_pb2.ListApprovalsRequest(), reads=True)
        return [reply.approval async for reply in replies]

    async def approval(self, call_id: str) -> Approval:
        """With the whole command or diff. A model wrote its texts, so escape them before you show them."""
        request = approval_pb2.GetApprovalRequest(call_id=call_id)
        approval: Approval = (await self._api.ask(self._api.approvals.GetApproval, request)).approval
        return approval

    async def approve(self, call_id: str, *, always: bool = False) -> None:
        request = approval_pb2.DecideRequest(call_id=call_id, approve=True, always=always)
        await self._api.ask(self._api.approvals.Decide, request)

    async def answer(self, call_id: str, *answers: str | Sequence[str]) -> None:
        """One for each of an approval's `questions`: a text or a choice, or a list of choices."""
        replies = [approval_pb2.Reply(values=[given] if isinstance(given, str) else given) for given in answers]
        request = approval_pb2.DecideRequest(call_id=call_id, approve=True, replies=replies)
        await self._api.ask(self._api.approvals.Decide, request)

    async def deny(self, call_id: str, reason: str | None = None) -> None:
        await self._api.ask(self._api.approvals.Decide, approval_pb2.DecideRequest(call_id=call_id, reason=reason))

    async def result(self, call_id: str) -> ToolResult:
        """Waits for a call to end."""
        reply = await self._api.ask(self._api.tools.AwaitResult, tool_pb2.AwaitResultRequest(call_id=call_id))
        return result_of(reply.result)

    async def cancel(self, call_id: str) -> None:
        await self._api.ask(self._api.tools.Cancel, tool_pb2.CancelRequest(call_id=call_id))

    async def events(
        self, *, after: int | None = None, sandbox: str | None = None, for_end_user: bool = False
    ) -> AsyncIterator[Event]:
        """Each change to the history, across restarts. `after` is an event's `cursor`, or 0 for all that is kept.

        `for_end_user` gives only what each tool's `activity` lets end users see.
        """
        request = history_pb2.WatchRequest(after=after, sandbox=sandbox, for_end_user=for_end_user)
        async with aclosing(self._api.stream(self._api.history.Watch, request, again=True)) as replies:
            async for reply in replies:
                request.after = reply.cursor
                if reply.HasField("entry"):
                    yield reply
