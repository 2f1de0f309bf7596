"""The `Sandbox` class, which runs commands, tools and agents in one sandbox."""

import contextlib
import json
import uuid
import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Literal

from .. import _io_async as io
from .. import errors
from .._arguments import host_restriction, require_lists, require_strings
from .._forward import Forward
from .._proto.sandboxctl.v1 import agent_pb2, approval_pb2, sandbox_pb2, snapshot_pb2, token_pb2, tool_pb2
from ..results import AgentEnd, AgentEvent, Approval, Info, Reloaded, Snapshot, ToolResult, Usage, result_of
from .commands import Commands
from .connection import Connection, Retry, lifetimes, to_milliseconds
from .files import Files
from .transfers import Transfers

DEFAULT_LEASE_SECONDS = 60
SCHEMA_KEY_BY_FORMAT = {"mcp": "inputSchema", "openai": "parameters", "anthropic": "input_schema"}

Verdict = bool | str | None
"""True approves a call. False, or a string with the reason, denies it. None leaves the decision to an operator."""
ApprovalCallback = Callable[[Approval], Verdict | Awaitable[Verdict]]


class Sandbox(Commands, Files, Transfers):
    """A handle to a sandbox. Durations are in seconds.

    If this client created the sandbox, leaving a `with` block removes it.
    """

    def __init__(self, connection: Connection, info: Info, *, is_own: bool):
        self._connection = connection
        self._is_own = is_own
        self.id = info.id
        self.name = info.name
        self.workdir = info.working_directory
        self.created_as = info
        """The settings and state when this handle was made. `info` returns the current ones."""
        self.image_config: dict[str, Any] | None = None
        """After `Client.create`, the image's `Entrypoint`, `Cmd`, `WorkingDir` and `Healthcheck`, where known."""

    def __repr__(self) -> str:
        return f"<Sandbox {self.name}>"

    async def __aenter__(self) -> "Sandbox":
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._is_own:
            await self.remove()

    async def tools(
        self,
        format: Literal["mcp", "openai", "anthropic"] = "mcp",
        *,
        message: str | None = None,
        user_token: str | None = None,
    ) -> list[dict[str, Any]]:
        """Returns the tool definitions to give a model now, in the format of the chosen API.

        If the profile uses `selection`, pass the user's `message` to bind the tools that are relevant to it.
        """
        if format not in SCHEMA_KEY_BY_FORMAT:
            raise errors.InvalidInput(f"{format!r} is not a supported tool format", "use mcp, openai or anthropic")
        request = tool_pb2.ListToolsRequest(sandbox=self.id, message=message, user_token=user_token)
        response = await self._connection.call_with_retry(self._connection.tools.ListTools, request)
        for note in response.notes:
            warnings.warn(note, stacklevel=2)
        return [_format_tool(tool, format) for tool in response.tools]

    async def instructions(self) -> str:
        """Returns text for a model's system prompt: its workspace, mode, allowed hosts and read-only paths."""
        request = tool_pb2.GetInstructionsRequest(sandbox=self.id)
        response = await self._connection.call_with_retry(self._connection.tools.GetInstructions, request)
        text: str = response.text
        return text

    async def call(
        self,
        tool: str,
        arguments: Mapping[str, Any] | str | None = None,
        /,
        *,
        on_approval: ApprovalCallback | None = None,
        wait: bool = True,
        idempotency_key: str | None = None,
        user_token: str | None = None,
        as_host: bool = False,
        **fields: Any,
    ) -> ToolResult:
        """Calls a tool as an agent would, subject to policy. The call runs only once, even if the connection is lost.

        Pass a model's input as `arguments` (a mapping or a JSON string) and not as keywords, so that it cannot set this
        method's own options.

        If the call needs approval, `on_approval` decides it, which requires the operator role. Without a verdict, the
        call waits for an operator, or returns a `pending` result if `wait` is false. Questions from `ask_user` do not
        go to `on_approval`: answer them with `Client.answer`.

        `user_token` is an end user's token, for tools that forward one. `as_host` also allows hidden and unbound tools.
        """
        if isinstance(arguments, str) and fields:
            raise errors.InvalidInput(
                "cannot combine a JSON string with keyword arguments", "pass the tool's arguments in one form"
            )
        arguments_json = arguments if isinstance(arguments, str) else json.dumps({**(arguments or {}), **fields})
        request = tool_pb2.CallRequest(
            sandbox=self.id,
            tool=tool,
            arguments_json=arguments_json,
            idempotency_key=idempotency_key or str(uuid.uuid4()),
            user_token=user_token,
            as_host=as_host,
        )
        call_id = None
        try:
            responses = self._connection.stream(self._connection.tools.Call, request, retry=Retry.ALWAYS)
            async with aclosing(responses):
                async for response in responses:
                    if response.started:
                        call_id = response.started
                    if response.HasField("result"):
                        return result_of(response.result)
                    if response.HasField("asking"):
                        decided = await self._decide(response.asking, on_approval)
                        if not decided and not wait:
                            return await self._poll_result(call_id)
        except BaseException:
            # A call with an idempotency key outlives its stream, so cancel it explicitly. If the caller chose the key,
            # leave the call running, because they may use the key to fetch the result later.
            if call_id and not idempotency_key:
                with contextlib.suppress(errors.SandboxError):
                    cancel = tool_pb2.CancelRequest(call_id=call_id)
                    await self._connection.call(self._connection.tools.Cancel, cancel)
            raise
        raise errors.OutcomeUnknown("the controller did not send the call's result", "check `sandboxctl log`")

    async def agent(
        self,
        task: str,
        *,
        on_event: Callable[[AgentEvent], None] | None = None,
        on_approval: ApprovalCallback | None = None,
        fresh: bool = False,
        max_iterations: int | None = None,
        user_token: str | None = None,
    ) -> AgentEnd:
        """Runs a task with the profile's model.

        The model remembers this sandbox's earlier tasks, unless `fresh` is set. Check the result's `reason` before you
        rely on its `answer`. Approvals work as in `call`.
        """
        request = agent_pb2.RunAgentRequest(
            sandbox=self.id, task=task, fresh=fresh, max_iterations=max_iterations, user_token=user_token
        )
        events = self._connection.stream(self._connection.agents.RunAgent, request)
        async with aclosing(events):
            async for event in events:
                if event.HasField("end"):
                    end: AgentEnd = event.end
                    return end
                if on_event:
                    on_event(event)
                if event.HasField("asking"):
                    await self._decide(event.asking, on_approval)
        raise errors.OutcomeUnknown("the controller did not send the task's result", "check `sandboxctl log`")

    async def info(self, *, usage: bool = False) -> Info:
        """Returns the sandbox's current settings and state.

        With `usage`, also measures `cpu_time_ms`, `peak_memory_bytes` and `disk_used_bytes`. An unknown one is unset.
        """
        request = sandbox_pb2.InspectRequest(sandbox=self.id, usage=usage)
        response = await self._connection.call_with_retry(self._connection.sandboxes.Inspect, request)
        info: Info = response.sandbox
        return info

    async def usage(self) -> Usage:
        """Measures the CPU time, peak memory and disk space that the sandbox has used."""
        info = await self.info(usage=True)
        return Usage(
            cpu_time_ms=info.cpu_time_ms if info.HasField("cpu_time_ms") else None,
            peak_memory_bytes=info.peak_memory_bytes if info.HasField("peak_memory_bytes") else None,
            disk_used_bytes=info.disk_used_bytes if info.HasField("disk_used_bytes") else None,
        )

    async def update(
        self,
        *,
        ttl: float | None = None,
        idle: float | None = None,
        mode: str | None = None,
        allow_hosts: Sequence[str] = (),
        allow_private: Sequence[str] = (),
        remove_hosts: Sequence[str] = (),
        allow: Sequence[str] = (),
        ask: Sequence[str] = (),
        deny: Sequence[str] = (),
        remove_rules: Sequence[str] = (),
    ) -> None:
        """Changes settings at once. `ttl` counts from now, and 0 removes a limit. The rest require the operator role.

        `allow`, `ask` and `deny` add permission rules. `remove_rules` removes some that were added.
        """
        require_lists(allow=allow, ask=ask, deny=deny, remove_rules=remove_rules)
        require_lists(allow_hosts=allow_hosts, allow_private=allow_private, remove_hosts=remove_hosts)
        request = sandbox_pb2.UpdateRequest(
            sandbox=self.id,
            lifetimes=lifetimes(ttl=ttl, idle=idle, lease=None),
            mode=mode,
            allow_hosts=allow_hosts,
            allow_private=allow_private,
            remove_hosts=remove_hosts,
            allow_rules=allow,
            ask_rules=ask,
            deny_rules=deny,
            remove_rules=remove_rules,
        )
        if_lost = errors.interrupted("the sandbox may or may not have been updated", "`info` shows its settings")
        await self._connection.call_once(self._connection.sandboxes.Update, request, if_lost)

    async def restrict_hosts(self, hosts: Sequence[str] | None) -> None:
        """Limits the sandbox to those of its allowed hosts that `hosts` also match. None lifts the restriction."""
        request = sandbox_pb2.UpdateRequest(sandbox=self.id, only_hosts=host_restriction(hosts))
        if hosts is None:
            request.lift_restriction = True
        await self._connection.call_with_retry(self._connection.sandboxes.Update, request)

    def forward(self, port: int, *, local_port: int = 0, any_user: bool = False) -> Forward:
        """Forwards a port on 127.0.0.1, by default a free one, to `port` in the sandbox, until the result is closed.

        Without `any_user`, only this user and root can connect.
        """
        return Forward(self._connection.target, self.id, port, local_port, any_user)

    async def pause(self) -> None:
        """Suspends the sandbox's processes. The sandbox rejects calls until `resume`."""
        request = sandbox_pb2.PauseRequest(sandbox=self.id)
        await self._connection.call_with_retry(self._connection.sandboxes.Pause, request)

    async def resume(self) -> None:
        """Resumes a paused sandbox."""
        request = sandbox_pb2.ResumeRequest(sandbox=self.id)
        await self._connection.call_with_retry(self._connection.sandboxes.Resume, request)

    async def snapshot(
        self,
        name: str | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        ttl: float | None = None,
        lease: float | None = None,
    ) -> Snapshot:
        """Saves a copy of the sandbox's files. By default, it remains until `Client.remove_snapshot` deletes it.

        The client renews a `lease` in the background. If this process exits, the snapshot is deleted after `lease`
        seconds.
        """
        require_strings(labels=labels)
        request = snapshot_pb2.CreateSnapshotRequest(
            sandbox=self.id, name=name, labels=labels, ttl_ms=to_milliseconds(ttl), lease_ms=to_milliseconds(lease)
        )
        if_lost = errors.interrupted("the snapshot may or may not have been taken", "`snapshots` lists it if it was")
        response = await self._connection.call_once(self._connection.snapshots.CreateSnapshot, request, if_lost)
        snapshot: Snapshot = response.snapshot
        self._connection.leases.hold(snapshot)
        return snapshot

    async def rollback(self, snapshot: Snapshot | str | None = None, *, before: str | None = None) -> None:
        """Replaces the sandbox's files with those of a snapshot. Its processes and running calls end.

        Instead of a snapshot, pass a call's ID as `before` to undo that call and all later ones. For that, the profile
        must set `checkpoints`.
        """
        if (snapshot is None) == (before is None):
            raise TypeError("pass either a snapshot or `before`")
        name = snapshot.id if isinstance(snapshot, Snapshot) else snapshot
        request = snapshot_pb2.RollbackRequest(sandbox=self.id, snapshot=name, before_call=before)
        if_lost = errors.interrupted("the sandbox has either its own files or the snapshot's", "roll it back again")
        await self._connection.call_once(self._connection.snapshots.Rollback, request, if_lost)

    async def fork(
        self,
        *,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        ttl: float | None = None,
        lease: float | None = DEFAULT_LEASE_SECONDS,
    ) -> "Sandbox":
        """Creates a sandbox with a copy of this sandbox's files, settings and labels. Processes are not copied."""
        forks = await self.forks(1, name=name, labels=labels, ttl=ttl, lease=lease)
        return forks[0]

    async def forks(
        self,
        count: int,
        *,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        ttl: float | None = None,
        lease: float | None = DEFAULT_LEASE_SECONDS,
    ) -> list["Sandbox"]:
        """Creates `count` forks from the same point in time. This is faster than calling `fork` repeatedly.

        If there are several, their names get the suffixes `-1`, `-2` and so on.
        """
        if count == 0:
            return []
        require_strings(labels=labels)
        request = snapshot_pb2.ForkRequest(
            sandbox=self.id, count=count, name=name, labels=labels, lifetimes=lifetimes(ttl=ttl, lease=lease)
        )
        if_lost = errors.interrupted("the forks may or may not have been created", "`sandboxes` lists those that were")
        response = await self._connection.call_once(self._connection.snapshots.Fork, request, if_lost)
        for fork in response.sandboxes:
            self._connection.leases.hold(fork)
        return [Sandbox(self._connection, fork, is_own=True) for fork in response.sandboxes]

    async def reload(self) -> Reloaded:
        """Applies the current version of the sandbox's profile. Requires the operator role.

        Warns about settings that were not applied because they need a new sandbox.
        """
        request = sandbox_pb2.UpdateRequest(sandbox=self.id, reload=True)
        response = await self._connection.call_with_retry(self._connection.sandboxes.Update, request)
        reloaded: Reloaded = response.reloaded
        if reloaded.needs_new_sandbox:
            settings = ", ".join(reloaded.needs_new_sandbox)
            warnings.warn(f"not applied, because they need a new sandbox: {settings}", stacklevel=2)
        return reloaded

    async def renew(self) -> None:
        """Renews the lease, and revives the sandbox if the lease has expired. This client then keeps renewing it."""
        await self._connection.renew_lease(self.id)
        self._connection.leases.hold(await self.info())

    async def keep(self, *, ttl: float | None = None) -> None:
        """Removes the lease, so that the sandbox outlives this process and the `with` block."""
        request = sandbox_pb2.UpdateRequest(sandbox=self.id, lifetimes=lifetimes(ttl=ttl, lease=0))
        await self._connection.call_with_retry(self._connection.sandboxes.Update, request)
        self._connection.leases.release(self.id)
        self._is_own = False

    async def caller_token(self, *, ttl: float | None = None) -> str:
        """Creates a token for an agent's MCP client. The token gives access only to this sandbox's tools."""
        request = token_pb2.CreateTokenRequest(role="caller", sandbox=self.id, ttl_ms=to_milliseconds(ttl))
        response = await self._connection.call_once(self._connection.tokens.CreateToken, request)
        return str(response.secret)

    async def remove(self) -> None:
        """Deletes the sandbox. Does nothing if the sandbox no longer exists."""
        self._connection.leases.release(self.id)
        request = sandbox_pb2.RemoveRequest(sandbox=self.id)
        try:
            await self._connection.call_with_retry(self._connection.sandboxes.Remove, request)
        except errors.NotFound:
            pass
        except errors.Disconnected as error:
            raise errors.interrupted("the sandbox may or may not have been removed", "remove it again") from error

    async def _poll_result(self, call_id: str | None) -> ToolResult:
        """Returns a call's result without waiting. The status is `pending` if the call has not finished."""
        request = tool_pb2.AwaitResultRequest(call_id=call_id, no_wait=True)
        response = await self._connection.call_with_retry(self._connection.tools.AwaitResult, request)
        return result_of(response.result)

    async def _decide(self, approval: Approval, on_approval: ApprovalCallback | None) -> bool:
        """Asks the callback for a verdict, and sends it to the controller. Returns whether there was a verdict."""
        if not on_approval or approval.questions:
            return False
        verdict: Verdict = await io.maybe_await(on_approval(approval))
        if verdict is None:
            return False
        if not isinstance(verdict, bool | str):
            raise TypeError(f"on_approval must return True, False, a reason or None, not {type(verdict).__name__}")
        reason = verdict if isinstance(verdict, str) else None
        request = approval_pb2.DecideRequest(call_id=approval.call_id, approve=verdict is True, reason=reason)
        # An operator may already have decided the call.
        with contextlib.suppress(errors.NotFound):
            await self._connection.call_with_retry(self._connection.approvals.Decide, request)
        return True


def _format_tool(tool: tool_pb2.Tool, format: str) -> dict[str, Any]:
    definition = {
        "name": tool.name,
        "description": tool.description,
        SCHEMA_KEY_BY_FORMAT[format]: json.loads(tool.input_schema_json),
    }
    if format == "openai":
        return {"type": "function", "function": definition}
    return definition
