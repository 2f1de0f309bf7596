"""One sandbox."""

import contextlib
import json
import os
import uuid
import warnings
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Literal

from .. import _io_async as io
from .. import errors
from .._proto.sandboxctl.v1 import agent_pb2, approval_pb2, exec_pb2, sandbox_pb2, snapshot_pb2, token_pb2, tool_pb2
from .._proto.sandboxd.v1 import process_pb2
from ..results import (
    AgentEnd,
    AgentEvent,
    Approval,
    ExecResult,
    Exit,
    Info,
    Output,
    Reloaded,
    Snapshot,
    ToolResult,
    exit_of,
    result_of,
)
from .connection import Connection, lifetimes, milliseconds
from .files import Files
from .process import Process

LEASE = 60
MAX_KEPT = 32 << 20
"""Of each end of each stream."""

Command = str | Sequence[str]
"""A script for the sandbox's shell, or a program and its arguments."""
Verdict = bool | str | None
"""True approves, False or a reason denies, and None leaves it to an operator."""


class Sandbox(Files):
    """`with` removes it at the end, if this client made it. Times are in seconds."""

    def __init__(self, connection: Connection, info: Info, *, is_own: bool):
        self._api, self._is_own = connection, is_own
        self.id, self.name = info.id, info.name

    def __repr__(self) -> str:
        return f"<Sandbox {self.name}>"

    async def __aenter__(self) -> "Sandbox":
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._is_own:
            await self.remove()

    async def exec(
        self,
        command: Command,
        *,
        timeout: float | None = None,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
        user: str = "",
        input: str | bytes | None = None,
    ) -> ExecResult:
        """Runs your own command, which nobody is asked about. A timeout kills all that it started."""
        kept, dropped = {stream: (bytearray(), bytearray()) for stream in ("stdout", "stderr")}, 0
        async with aclosing(self.stream(command, timeout=timeout, cwd=cwd, env=env, user=user, input=input)) as events:
            async for event in events:
                if isinstance(event, Output):
                    head, tail = kept[event.stream]
                    room = MAX_KEPT - len(head)
                    head += event.data[:room]
                    tail += event.data[room:]
                    dropped += max(len(tail) - MAX_KEPT, 0)
                    del tail[:-MAX_KEPT]
                else:
                    end = event
        stdout, stderr = map(b"".join, kept.values())
        return ExecResult(end.exit_code, end.signal, end.timed_out, end.oom_killed, stdout, stderr, dropped)

    async def stream(
        self,
        command: Command,
        *,
        timeout: float | None = None,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
        user: str = "",
        input: str | bytes | None = None,
    ) -> AsyncGenerator[Output | Exit, None]:
        """Like `exec`, but yields output as it comes, and then one `Exit`. Closing it kills the command."""
        request = self._request(command, timeout, cwd=cwd, env=env, user=user, stdin=input is not None)
        process, end = None, None
        await self._api.ready()

        async def feed() -> None:
            # A command may end without reading it all.
            with contextlib.suppress(errors.SandboxError):
                if process and input is not None:
                    await process.write(input, close=True)

        try:
            async with aclosing(self._api.stream(self._api.commands.Exec, request)) as replies:
                async for reply in replies:
                    kind = reply.event.WhichOneof("event")
                    if kind == "started" and process is None:
                        process = Process(self._api, self.id, reply.event.started)
                        _feeding = io.beside(feed) if input is not None else None
                    elif kind == "exit":
                        end = exit_of(reply.event.exit)
                        if reply.history_warning:
                            warnings.warn(reply.history_warning, stacklevel=2)
                    elif kind in ("stdout", "stderr"):
                        yield Output(kind, getattr(reply.event, kind))
        except errors.Unavailable as error:
            # A connection that is lost says nothing of whether the request arrived.
            if process is None and not isinstance(error, errors.Disconnected):
                raise
        if end is None:
            raise errors.OutcomeUnknown("the connection was lost during the command", "check what it has done")
        yield end

    async def start(
        self,
        command: Command,
        *,
        timeout: float | None = None,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
        user: str = "",
        tty: bool = False,
    ) -> Process:
        """Starts a command that outlasts this client and the controller. Its two streams are one."""
        terminal = process_pb2.TerminalSize(rows=24, columns=80) if tty else None
        request = self._request(command, timeout, cwd=cwd, env=env, user=user, terminal=terminal, stdin=True)
        request.command.background = request.command.merge_output = True
        async with aclosing(self._api.stream(self._api.commands.Exec, request)) as replies:
            async for reply in replies:
                return Process(self._api, self.id, reply.event.started)
        raise errors.OutcomeUnknown("the sandbox did not say that the command started", "check what it has done")

    async def tools(
        self,
        format: Literal["mcp", "openai", "anthropic"] = "mcp",
        *,
        message: str | None = None,
        user_token: str | None = None,
    ) -> list[dict[str, Any]]:
        """What a model is to be given now, as that API takes it. Under `selection`, `message` binds those that fit it."""
        keys = {"mcp": "inputSchema", "openai": "parameters", "anthropic": "input_schema"}
        if format not in keys:
            raise errors.InvalidInput(f"{format!r} is not a format", "give mcp, openai or anthropic")
        request = tool_pb2.ListToolsRequest(sandbox=self.id, message=message, user_token=user_token)
        reply = await self._api.ask(self._api.tools.ListTools, request)
        for note in reply.notes:
            warnings.warn(note, stacklevel=2)
        tools = [
            {"name": tool.name, "description": tool.description, keys[format]: json.loads(tool.input_schema_json)}
            for tool in reply.tools
        ]
        return [{"type": "function", "function": tool} for tool in tools] if format == "openai" else tools

    async def call(
        self,
        tool: str,
        arguments: Mapping[str, Any] | str | None = None,
        /,
        *,
        on_approval: Callable[[Approval], Verdict | Awaitable[Verdict]] | None = None,
        wait: bool = True,
        idempotency_key: str | None = None,
        user_token: str | None = None,
        as_host: bool = False,
        **fields: Any,
    ) -> ToolResult:
        """Makes one call as an agent would, under policy. It runs once, even if the connection is lost on the way.

        Give a model's input as `arguments`, a mapping or its JSON, so that it cannot pass for an option of this method.
        A call that needs approval goes to `on_approval`, which takes an operator. Otherwise it waits for one, or without
        `wait` returns `pending`. `user_token` is an end user's, for a tool that forwards one. `as_host` reaches hidden
        and unbound tools too. The questions of `ask_user` wait for `Client.answer`.
        """
        if isinstance(arguments, str) and fields:
            raise errors.InvalidInput("the input is given both as JSON and by name", "give one or the other")
        text = arguments if isinstance(arguments, str) else json.dumps({**(arguments or {}), **fields})
        key = idempotency_key or str(uuid.uuid4())
        request = tool_pb2.CallRequest(
            sandbox=self.id, tool=tool, arguments_json=text, idempotency_key=key, user_token=user_token, as_host=as_host
        )
        call_id = None
        try:
            async with aclosing(self._api.stream(self._api.tools.Call, request, again=True)) as replies:
                async for reply in replies:
                    call_id = reply.started or call_id
                    if reply.HasField("result"):
                        return result_of(reply.result)
                    if reply.HasField("asking") and not await self._decide(reply.asking, on_approval) and not wait:
                        asked = tool_pb2.AwaitResultRequest(call_id=call_id, no_wait=True)
                        return result_of((await self._api.ask(self._api.tools.AwaitResult, asked)).result)
        except BaseException:
            # With a key of their own, the caller may mean to come back for it.
            if call_id and not idempotency_key:
                with contextlib.suppress(errors.SandboxError):
                    await self._api.attempt(self._api.tools.Cancel, tool_pb2.CancelRequest(call_id=call_id))
            raise
        raise errors.OutcomeUnknown("the controller did not say how the call ended", "look at the history")

    async def agent(
        self,
        task: str,
        *,
        on_event: Callable[[AgentEvent], None] | None = None,
        on_approval: Callable[[Approval], Verdict | Awaitable[Verdict]] | None = None,
        fresh: bool = False,
        max_iterations: int | None = None,
        user_token: str | None = None,
    ) -> AgentEnd:
        """Has the profile's model do a task. It remembers this sandbox's earlier ones, unless `fresh`.

        Check the result's `reason` before you rely on its `answer`. Approvals are as for `call`.
        """
        request = agent_pb2.RunAgentRequest(
            sandbox=self.id, task=task, fresh=fresh, max_iterations=max_iterations, user_token=user_token
        )
        async with aclosing(self._api.stream(self._api.agents.RunAgent, request)) as events:
            async for event in events:
                if event.HasField("end"):
                    end: AgentEnd = event.end
                    return end
                if on_event:
                    on_event(event)
                if event.HasField("asking"):
                    await self._decide(event.asking, on_approval)
        raise errors.OutcomeUnknown("the controller did not say how the task ended", "look at the history")

    async def info(self) -> Info:
        reply = await self._api.ask(self._api.sandboxes.Inspect, sandbox_pb2.InspectRequest(sandbox=self.id))
        info: Info = reply.sandbox
        return info

    async def pause(self) -> None:
        await self._api.ask(self._api.sandboxes.Pause, sandbox_pb2.PauseRequest(sandbox=self.id))

    async def resume(self) -> None:
        await self._api.ask(self._api.sandboxes.Resume, sandbox_pb2.ResumeRequest(sandbox=self.id))

    async def snapshot(self, name: str | None = None) -> Snapshot:
        """It lasts until `Client.remove_snapshot`."""
        request = snapshot_pb2.CreateSnapshotRequest(sandbox=self.id, name=name)
        snapshot: Snapshot = (await self._api.once(self._api.snapshots.CreateSnapshot, request)).snapshot
        return snapshot

    async def fork(self, *, lease: float | None = LEASE) -> "Sandbox":
        """A sandbox with the files and settings that this one has now, and none of its processes."""
        return (await self.forks(1, lease=lease))[0]

    async def forks(self, count: int, *, lease: float | None = LEASE) -> list["Sandbox"]:
        """Quicker than `fork` for each, and all of one moment."""
        if count == 0:
            return []
        request = snapshot_pb2.ForkRequest(sandbox=self.id, count=count, lifetimes=lifetimes(None, None, lease))
        forks = (await self._api.once(self._api.snapshots.Fork, request)).sandboxes
        for fork in forks:
            self._api.leases.hold(fork)
        return [Sandbox(self._api, fork, is_own=True) for fork in forks]

    async def reload(self) -> Reloaded:
        """Applies its profile as it is now, and warns of settings that need a new sandbox. It takes an operator."""
        request = sandbox_pb2.UpdateRequest(sandbox=self.id, reload=True)
        reloaded: Reloaded = (await self._api.ask(self._api.sandboxes.Update, request)).reloaded
        if reloaded.needs_new_sandbox:
            settings = ", ".join(reloaded.needs_new_sandbox)
            warnings.warn(f"not applied, because they need a new sandbox: {settings}", stacklevel=2)
        return reloaded

    async def renew(self) -> None:
        """Revives it if its lease has ended. This client then keeps the lease renewed."""
        await self._api.revive(self.id)
        self._api.leases.hold(await self.info())

    async def keep(self, *, ttl: float | None = None) -> None:
        """Ends its lease, so that it outlasts this process and `with`."""
        request = sandbox_pb2.UpdateRequest(sandbox=self.id, lifetimes=lifetimes(ttl, None, 0))
        await self._api.ask(self._api.sandboxes.Update, request)
        self._api.leases.release(self.id)
        self._is_own = False

    async def caller_token(self, *, ttl: float | None = None) -> str:
        """For an agent's MCP client. It gives this sandbox's tools, and nothing else."""
        request = token_pb2.CreateTokenRequest(role="caller", sandbox=self.id, ttl_ms=milliseconds(ttl))
        return str((await self._api.once(self._api.tokens.CreateToken, request)).secret)

    async def remove(self) -> None:
        """One that is already gone is no error."""
        self._api.leases.release(self.id)
        with contextlib.suppress(errors.NotFound):
            await self._api.ask(self._api.sandboxes.Remove, sandbox_pb2.RemoveRequest(sandbox=self.id))

    def _request(self, command: Command, timeout: float | None, **options: Any) -> exec_pb2.ExecRequest:
        if not command or timeout == 0:
            raise errors.InvalidInput("the command is empty, or has no time", "give None for no timeout")
        words = {"script": command} if isinstance(command, str) else {"argv": list(map(os.fsencode, command))}
        start = process_pb2.StartRequest(timeout_ms=milliseconds(timeout), **(options | words))
        return exec_pb2.ExecRequest(sandbox=self.id, command=start)

    async def _decide(
        self, approval: Approval, judge: Callable[[Approval], Verdict | Awaitable[Verdict]] | None
    ) -> bool:
        verdict: Verdict = await io.settled(judge(approval)) if judge and not approval.questions else None
        if verdict is None:
            return False
        if not isinstance(verdict, bool | str):
            raise TypeError(f"on_approval must return True, False, a reason or None, not {type(verdict).__name__}")
        reason = verdict if isinstance(verdict, str) else None
        request = approval_pb2.DecideRequest(call_id=approval.call_id, approve=verdict is True, reason=reason)
        # An operator may have been quicker.
        with contextlib.suppress(errors.NotFound):
            await self._api.ask(self._api.approvals.Decide, request)
        return True
