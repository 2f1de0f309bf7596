"""The `Client` class, which creates sandboxes and handles everything that is not specific to one sandbox."""

import contextlib
import json
import os
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing

from .. import _io_async as io
from .. import errors
from .._arguments import host_restriction, require_lists, require_strings
from .._proto.sandboxctl.v1 import (
    approval_pb2,
    artifact_pb2,
    controller_pb2,
    history_pb2,
    sandbox_pb2,
    snapshot_pb2,
    tool_pb2,
)
from .._target import StrPath, Target
from ..results import Approval, Artifact, Event, Info, Progress, Snapshot, ToolResult, result_of
from .connection import API_LEVEL, Connection, Retry, lifetimes
from .images import Images
from .sandbox import DEFAULT_LEASE_SECONDS, Sandbox


async def connect(
    url: str | None = None,
    *,
    token: str | None = None,
    token_file: StrPath | None = None,
    ca_file: StrPath | None = None,
    team: str | None = None,
) -> "Client":
    """Connects to a controller.

    Omitted arguments default to SANDBOXCTL_URL, SANDBOXCTL_TOKEN_FILE, SANDBOXCTL_CA_FILE and SANDBOXCTL_TEAM. Without
    a URL, this connects to the current user's local controller, and starts it if necessary.
    """
    target = await io.run_blocking(Target, url, token, token_file, ca_file, team)
    connection = Connection(target)
    status = await connection.call(connection.controller.Status, controller_pb2.StatusRequest())
    if status.api_level < API_LEVEL:
        await connection.channel.close()
        hint = "upgrade it, and restart it with `sandboxctl stop`. Its sandboxes keep running"
        raise errors.SetupError("the controller is older than this client", hint)
    return Client(connection)


class Client(Images):
    """A client for one controller. Any number of sandboxes, threads or tasks can share it. Durations are in seconds."""

    def __init__(self, connection: Connection):
        self._connection = connection

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Stops renewing leases, and closes the connection."""
        self._connection.leases.release_all()
        await self._connection.channel.close()

    async def create(
        self,
        *,
        profile: str | None = None,
        image: str | None = None,
        snapshot: Snapshot | str | None = None,
        copy: StrPath | None = None,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        workdir: str | None = None,
        memory: int | None = None,
        cpus: float | None = None,
        pids: int | None = None,
        disk: int | None = None,
        read_only_root: bool = False,
        ttl: float | None = None,
        idle: float | None = None,
        lease: float | None = DEFAULT_LEASE_SECONDS,
        memory_scope: str | None = None,
        if_absent: bool = False,
        idempotency_key: str | None = None,
        backend: str | None = None,
        pull: bool = False,
        mode: str | None = None,
        user: str | None = None,
        allow_hosts: Sequence[str] = (),
        allow_private: Sequence[str] = (),
        default_hosts: Sequence[str] = (),
        only_hosts: Sequence[str] | None = None,
        group: str | None = None,
        hostname: str | None = None,
        repo: str | None = None,
        mount: StrPath | None = None,
        share: Sequence[str] = (),
        on_progress: Callable[[Progress], None] | None = None,
    ) -> Sandbox:
        """Creates a sandbox.

        The client renews the sandbox's lease in the background. If this process exits, the sandbox stops after `lease`
        seconds, and is deleted a day later. Pass `lease=None` to disable this.

        `memory` and `disk` are in bytes. `copy` is a project for the workspace, as in `Sandbox.copy`. `share` lists the
        credential and settings files in that or the mounted directory that the sandbox gets nonetheless.

        `backend`, `pull`, `mode`, `allow_hosts`, `allow_private`, `repo` and `mount` require the operator role. So do
        `image`, `user` and `group`, unless the profile's `images`, `users` and `groups` allow them.

        `default_hosts` are allowed only for an operator, and only if the profile has no `network` table. `only_hosts`
        narrows the allowed hosts, as in `Sandbox.restrict_hosts`.
        """
        if copy and (mount or repo):
            raise errors.InvalidInput("`copy` cannot be combined with `mount` or `repo`", "pass one of them")
        if mount and not self._connection.target.is_local:
            raise errors.InvalidInput("a remote controller cannot mount a local directory", "use `upload` instead")
        require_lists(allow_hosts=allow_hosts, allow_private=allow_private, default_hosts=default_hosts, share=share)
        if isinstance(memory, str):
            raise TypeError("memory must be a number of bytes, such as 4 << 30")
        if isinstance(disk, str):
            raise TypeError("disk must be a number of bytes, such as 10 << 30")
        require_strings(labels=labels, env=env)

        request = sandbox_pb2.CreateRequest(
            profile=profile,
            image=image,
            snapshot=snapshot.id if isinstance(snapshot, Snapshot) else snapshot,
            name=name,
            labels=labels,
            env=env,
            working_directory=workdir,
            memory=memory,
            cpus=cpus,
            pids=pids,
            disk=disk,
            lifetimes=lifetimes(ttl=ttl, idle=idle, lease=lease),
            memory_scope=memory_scope,
            if_absent=if_absent,
            idempotency_key=idempotency_key or str(uuid.uuid4()),
            read_only_root=read_only_root,
            backend=backend,
            pull=pull,
            mode=mode,
            user=user,
            allow_hosts=allow_hosts,
            allow_private=allow_private,
            default_hosts=default_hosts,
            only_hosts=host_restriction(only_hosts),
            group=group,
            hostname=hostname,
            repo=repo,
            mount=os.path.abspath(mount) if mount else None,
            share=() if copy else share,
            host_env=self._connection.target.host_env(),
        )
        request.provisional = bool(copy)
        sandbox = None
        cause = None
        responses = self._connection.stream(self._connection.sandboxes.Create, request, retry=Retry.ALWAYS)
        try:
            async with aclosing(responses):
                async for response in responses:
                    if response.HasField("ready"):
                        sandbox = self._adopt(response)
                        if copy and not response.existed:
                            await self._fill(sandbox, copy, share)
                    elif on_progress:
                        on_progress(response.progress)
        except errors.Disconnected as error:
            sandbox = None
            cause = error
        if sandbox is None:
            hint = f"repeat the call with idempotency_key={request.idempotency_key!r} to get it in either case"
            raise errors.interrupted("the sandbox may or may not have been created", hint) from cause
        return sandbox

    def _adopt(self, response: sandbox_pb2.CreateResponse) -> Sandbox:
        self._connection.leases.hold(response.ready)
        sandbox = Sandbox(self._connection, response.ready, is_own=not response.found_by_name)
        if response.HasField("image_config_json"):
            sandbox.image_config = json.loads(response.image_config_json)
        return sandbox

    async def _fill(self, sandbox: Sandbox, directory: StrPath, share: Sequence[str]) -> None:
        """Copies a project into a provisional sandbox, which the controller removes unless it is then kept."""
        try:
            await sandbox.copy(directory, sandbox.created_as.workspace, share=share)
        except BaseException:
            with contextlib.suppress(errors.SandboxError):
                await sandbox.remove()
            raise
        await self._connection.call(self._connection.sandboxes.Keep, sandbox_pb2.KeepRequest(sandbox=sandbox.id))

    async def get(self, sandbox: str) -> Sandbox:
        """Returns an existing sandbox by name or ID.

        The client does not renew the sandbox's lease, and leaving a `with` block does not remove it.
        """
        request = sandbox_pb2.InspectRequest(sandbox=sandbox)
        response = await self._connection.call_with_retry(self._connection.sandboxes.Inspect, request)
        return Sandbox(self._connection, response.sandbox, is_own=False)

    async def sandboxes(self, labels: Mapping[str, str] | None = None, *, group: str | None = None) -> list[Info]:
        """Lists the sandboxes that have all the given labels, oldest first. With `group`, lists only its members."""
        request = sandbox_pb2.ListSandboxesRequest(labels=_selectors(labels))
        response = await self._connection.call_with_retry(self._connection.sandboxes.ListSandboxes, request)
        return [info for info in response.sandboxes if group in (None, info.group)]

    async def snapshots(self, labels: Mapping[str, str] | None = None) -> list[Snapshot]:
        """Lists the snapshots that have all the given labels, oldest first."""
        request = snapshot_pb2.ListSnapshotsRequest(labels=_selectors(labels))
        response = await self._connection.call_with_retry(self._connection.snapshots.ListSnapshots, request)
        return list(response.snapshots)

    async def remove_snapshot(self, snapshot: Snapshot | str) -> None:
        """Deletes a snapshot, which may be given by its name or ID."""
        name = snapshot if isinstance(snapshot, str) else snapshot.id
        self._connection.leases.release(name)
        request = snapshot_pb2.RemoveSnapshotRequest(snapshot=name)
        await self._connection.call_with_retry(self._connection.snapshots.RemoveSnapshot, request)

    async def artifacts(self, sandbox: str | None = None) -> list[Artifact]:
        """Lists the files that tools have stored on the host. Their names come from a model, so do not trust them."""
        request = artifact_pb2.ListArtifactsRequest(sandbox=sandbox)
        response = await self._connection.call_with_retry(self._connection.artifacts.ListArtifacts, request)
        return list(response.artifacts)

    async def read_artifact(self, artifact: str) -> bytes:
        """Returns an artifact's content."""
        request = artifact_pb2.GetArtifactRequest(artifact=artifact)
        chunks = self._connection.stream(
            self._connection.artifacts.GetArtifact, request, retry=Retry.UNTIL_FIRST_RESPONSE
        )
        return b"".join([chunk.data async for chunk in chunks])

    async def remove_artifact(self, artifact: str) -> None:
        """Deletes an artifact."""
        request = artifact_pb2.RemoveArtifactRequest(artifact=artifact)
        await self._connection.call_with_retry(self._connection.artifacts.RemoveArtifact, request)

    async def approvals(self) -> list[Approval]:
        """Lists the calls that are waiting for approval. Use `approval` to get a call's `detail`."""
        request = approval_pb2.ListApprovalsRequest()
        responses = self._connection.stream(
            self._connection.approvals.ListApprovals, request, retry=Retry.UNTIL_FIRST_RESPONSE
        )
        return [response.approval async for response in responses]

    async def approval(self, call_id: str) -> Approval:
        """Returns a pending approval, including the full command or diff.

        The text comes from a model, so escape it before you display it.
        """
        request = approval_pb2.GetApprovalRequest(call_id=call_id)
        response = await self._connection.call_with_retry(self._connection.approvals.GetApproval, request)
        approval: Approval = response.approval
        return approval

    async def approve(self, call_id: str, *, always: bool = False, prefix: bool = False) -> None:
        """Approves a pending call.

        `always` also adds the approval's `narrowest_rules` to its sandbox, and `prefix` adds its `prefix_rules` instead.
        """
        request = approval_pb2.DecideRequest(call_id=call_id, approve=True, always=always or prefix, prefix=prefix)
        await self._connection.call_with_retry(self._connection.approvals.Decide, request)

    async def answer(self, call_id: str, *answers: str | Sequence[str]) -> None:
        """Answers an approval's `questions`, in order. Each answer is free text, a choice, or a list of choices."""
        replies = [approval_pb2.Reply(values=[answer] if isinstance(answer, str) else answer) for answer in answers]
        request = approval_pb2.DecideRequest(call_id=call_id, approve=True, replies=replies)
        await self._connection.call_with_retry(self._connection.approvals.Decide, request)

    async def deny(self, call_id: str, reason: str | None = None) -> None:
        """Denies a pending call. The model sees `reason`."""
        request = approval_pb2.DecideRequest(call_id=call_id, reason=reason)
        await self._connection.call_with_retry(self._connection.approvals.Decide, request)

    async def result(self, call_id: str) -> ToolResult:
        """Waits for a call to finish, and returns its result."""
        request = tool_pb2.AwaitResultRequest(call_id=call_id)
        response = await self._connection.call_with_retry(self._connection.tools.AwaitResult, request)
        return result_of(response.result)

    async def cancel(self, call_id: str) -> None:
        """Cancels a running or pending call. Has no effect on a finished call."""
        request = tool_pb2.CancelRequest(call_id=call_id)
        await self._connection.call_with_retry(self._connection.tools.Cancel, request)

    async def events(
        self, *, after: int | None = None, sandbox: str | None = None, for_end_user: bool = False
    ) -> AsyncIterator[Event]:
        """Yields each change to the history, and continues across controller restarts.

        `after` is the `cursor` of the event to resume after, or 0 for all retained entries. By default, only new
        changes are yielded. `for_end_user` limits events to what each tool's `activity` setting lets end users see.
        """
        request = history_pb2.WatchRequest(after=after, sandbox=sandbox, for_end_user=for_end_user)
        responses = self._connection.stream(self._connection.history.Watch, request, retry=Retry.ALWAYS)
        async with aclosing(responses):
            async for response in responses:
                # After a reconnect, the stream resumes from this cursor.
                request.after = response.cursor
                if response.HasField("entry"):
                    yield response


def _selectors(labels: Mapping[str, str] | None) -> list[str]:
    return [f"{name}={value}" for name, value in (labels or {}).items()]
