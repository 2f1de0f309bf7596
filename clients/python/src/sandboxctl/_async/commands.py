"""Runs commands in a sandbox, directly and not as tool calls."""

import contextlib
import os
import shlex
import warnings
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from .. import _io_async as io
from .. import errors
from .._arguments import require_strings
from .._output import OutputBuffer, result_with_output
from .._proto.sandboxctl.v1 import exec_pb2
from .._proto.sandboxd.v1 import process_pb2
from ..results import ExecResult, Exit, Output, exit_of
from .connection import Connection, to_milliseconds
from .process import Process

Command = str | Sequence[str]
"""A script for the sandbox's shell, or a program and its arguments."""
OutputCallback = Callable[[Output], None | Awaitable[None]]


class Commands:
    """The command methods of `Sandbox`. A command never needs approval."""

    _connection: Connection
    id: str

    async def exec(
        self,
        command: Command,
        *,
        timeout: float | None = None,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
        user: str = "",
        input: str | bytes | None = None,
        merge_output: bool = False,
        spare_daemons: bool = False,
        on_output: OutputCallback | None = None,
    ) -> ExecResult:
        """Runs a command, and returns its exit status and output.

        A timeout or a cancellation kills the command and all its descendants, or with `spare_daemons` only its process
        group. With `merge_output`, standard error goes to standard output, in the order written.

        An error that cuts the command short has the output so far, in `stdout` and `stderr`.

        Where a script would exit with 127 or 126, a list of arguments raises `CommandNotFound` or `NotExecutable`.
        """
        buffers = {"stdout": OutputBuffer(), "stderr": OutputBuffer()}
        events = self.stream(
            command,
            timeout=timeout,
            cwd=cwd,
            env=env,
            user=user,
            input=input,
            merge_output=merge_output,
            spare_daemons=spare_daemons,
        )
        try:
            async with aclosing(events):
                async for event in events:
                    if isinstance(event, Output):
                        buffers[event.stream].append(event.data)
                        if on_output:
                            await io.maybe_await(on_output(event))
                    else:
                        status = event
        except errors.SandboxError as error:
            error.stdout_bytes = buffers["stdout"].getvalue()
            error.stderr_bytes = buffers["stderr"].getvalue()
            raise
        return result_with_output(status, buffers["stdout"], buffers["stderr"])

    async def stream(
        self,
        command: Command,
        *,
        timeout: float | None = None,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
        user: str = "",
        input: str | bytes | None = None,
        merge_output: bool = False,
        spare_daemons: bool = False,
    ) -> AsyncGenerator[Output | Exit, None]:
        """Like `exec`, but yields output as it arrives, then one `Exit`. Closing the generator kills the command."""
        request = self._exec_request(
            command,
            timeout,
            env,
            cwd=cwd,
            user=user,
            stdin=input is not None,
            merge_output=merge_output,
            spare_daemons=spare_daemons,
        )
        process = None
        status = None
        cause = None
        await self._connection.wait_until_ready()

        async def write_input() -> None:
            # The command may exit without reading all its input.
            with contextlib.suppress(errors.SandboxError):
                if process and input is not None:
                    await process.write(input, close=True)

        try:
            responses = self._connection.stream(self._connection.commands.Exec, request)
            async with aclosing(responses):
                async for response in responses:
                    kind = response.event.WhichOneof("event")
                    if kind == "started" and process is None:
                        process = Process(self._connection, self.id, response.event.started)
                        if input is not None:
                            # The variable keeps the background task alive.
                            _input_task = io.spawn(write_input)
                    elif kind == "exit":
                        status = exit_of(response.event.exit, response.refusals)
                        if response.history_warning:
                            warnings.warn(response.history_warning, stacklevel=2)
                    elif kind in ("stdout", "stderr"):
                        yield Output(kind, getattr(response.event, kind))
        except errors.Unavailable as error:
            # The command is known not to have run only if the controller itself refused it before it started. After a
            # lost connection, the request may or may not have arrived.
            if process is None and not isinstance(error, errors.Disconnected):
                raise
            cause = error
        if status is None:
            message = "the connection was lost during the command"
            raise errors.OutcomeUnknown(message, "check its effects before you retry") from cause
        yield status

    async def start(
        self,
        command: Command,
        *,
        timeout: float | None = None,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
        user: str = "",
        tty: bool = False,
        stdin: bool = True,
    ) -> Process:
        """Starts a background command, which keeps running after this client or the controller exits.

        The command's standard error is merged into its standard output. Without `stdin`, its input is empty.
        """
        terminal = process_pb2.TerminalSize(rows=24, columns=80) if tty else None
        request = self._exec_request(
            command,
            timeout,
            env,
            cwd=cwd,
            user=user,
            terminal=terminal,
            stdin=stdin,
            background=True,
            merge_output=True,
        )
        summary = command if isinstance(command, str) else shlex.join(map(os.fsdecode, command))
        responses = self._connection.stream(self._connection.commands.Exec, request)
        async with aclosing(responses):
            async for response in responses:
                return Process(self._connection, self.id, response.event.started, summary)
        raise errors.OutcomeUnknown(
            "the sandbox did not confirm that the command started", "check its effects before you retry"
        )

    async def processes(self) -> list[Process]:
        """Returns the background commands, and those that have left children running, oldest first.

        Any client can find them, and the first `read` of each returns its output from the start.
        """
        request = exec_pb2.ListProcessesRequest(sandbox=self.id)
        response = await self._connection.call_with_retry(self._connection.commands.ListProcesses, request)
        processes = []
        for state in response.processes:
            process = Process(self._connection, self.id, state.process_id)
            process._update(state)
            processes.append(process)
        return processes

    async def process(self, process_id: str) -> Process:
        """Returns the one of the `processes` that has this `id`."""
        for process in await self.processes():
            if process.id == process_id:
                return process
        hint = "processes end when their sandbox is stopped or rolled back"
        raise errors.NotFound(f"the sandbox has no process {process_id!r}", hint)

    def _exec_request(
        self, command: Command, timeout: float | None, env: Mapping[str, str] | None, **options: Any
    ) -> exec_pb2.ExecRequest:
        if not command:
            raise errors.InvalidInput("the command is empty", "pass a script, or a program and its arguments")
        if timeout == 0:
            raise errors.InvalidInput("the timeout is zero", "pass None for no timeout")
        require_strings(env=env)
        if isinstance(command, str):
            options["script"] = command
        else:
            options["argv"] = [os.fsencode(argument) for argument in command]
        start = process_pb2.StartRequest(timeout_ms=to_milliseconds(timeout), env=env, **options)
        return exec_pb2.ExecRequest(sandbox=self.id, command=start)
