"""Sessions of the OpenAI Agents SDK, and a run of its agent with a scripted model."""

import io
import json
import urllib.request
from pathlib import Path

import pytest
from agents import RunConfig, Runner
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File
from agents.sandbox.errors import (
    ExecTimeoutError,
    ExecTransportError,
    InvalidManifestPathError,
    WorkspaceArchiveReadError,
    WorkspaceReadNotFoundError,
)
from agents.sandbox.manifest import Environment
from agents.sandbox.snapshot import LocalSnapshotSpec
from agents.testing import ScriptedModel, assistant_message, function_call
from conftest import busybox_context, ctl, facts
from sandboxctl.openai_agents import SandboxctlClient, SandboxctlOptions

MANIFEST = Manifest(
    entries={"notes.txt": File(content=b"from the manifest\n"), "once": File(content=b"", ephemeral=True)},
    environment=Environment(value={"WORD": "café"}),
)


async def test_an_agent_runs_commands_and_its_sandbox_is_removed():
    model = ScriptedModel(
        [
            [function_call("exec_command", {"cmd": "cat notes.txt; echo $WORD; exit 3"}, call_id="one")],
            [assistant_message("Done")],
        ]
    )
    agent = SandboxAgent(name="Coder", model=model, default_manifest=MANIFEST)
    config = RunConfig(sandbox=SandboxRunConfig(client=SandboxctlClient()), tracing_disabled=True)
    result = await Runner.run(agent, "Go", run_config=config)
    (output,) = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
    assert "from the manifest\ncafé" in output and "code 3" in output
    assert (result.final_output, facts("ls")) == ("Done", [])


async def test_a_session_resumes_in_its_sandbox_or_else_from_its_snapshot(tmp_path, serve):
    client = SandboxctlClient(url=serve(), token=(token := ctl("token", "create")))
    async with await client.create(
        manifest=MANIFEST, snapshot=LocalSnapshotSpec(base_path=tmp_path / "saved")
    ) as session:
        await session.write(Path("dir/é.bin"), io.BytesIO(b"\0\xff"))
        assert (await session.exec("echo x >/tmp/outside; ln -s /usr/bin/env link; echo changed >once")).ok()
    assert not await session.running()
    saved = json.dumps(client.serialize_session_state(session.state))
    assert token not in saved

    for sandbox_is_kept in [True, False]:
        async with await client.resume(client.deserialize_session_state(json.loads(saved))) as session:
            assert (await session.read(Path("dir/é.bin"))).read() == b"\0\xff"
            assert (await session.exec("readlink link; cat once")).stdout == b"/usr/bin/env\n"
            assert (await session.exec("test", "-e", "/tmp/outside", shell=False)).ok() == sandbox_is_kept
            assert len(facts("ls")) == 1
        await client.delete(session)
    assert facts("ls") == []


async def test_users_ports_terminals_and_errors_as_root(tmp_path):
    ctl("image", "build", str(busybox_context(tmp_path / "image")), "--tag", "small", "--backend", "local")
    client = SandboxctlClient()
    options = SandboxctlOptions(image="small", backend="local", exposed_ports=(8000,))
    async with await client.create(manifest=MANIFEST, options=options) as session:
        assert (await session.exec("whoami", user="app")).stdout == b"app\n"
        assert (await session.exec("nope", shell=False)).exit_code == 127
        assert (await session.exec("httpd -p 8000; touch private; chmod 600 private; ln -s /etc out")).ok()
        endpoint = await session.resolve_exposed_port(8000)
        assert urllib.request.urlopen(endpoint.url_for("http") + "notes.txt").read() == b"from the manifest\n"  # noqa: ASYNC210

        started = await session.pty_exec_start("read line; echo got $line", tty=True, yield_time_s=0)
        ended = await session.pty_write_stdin(session_id=started.process_id, chars="it\n", yield_time_s=30)
        assert (b"got it" in ended.output, ended.exit_code, ended.process_id) == (True, 0, None)

        for kind, attempt in [
            (WorkspaceReadNotFoundError, lambda: session.read(Path("absent"))),
            (WorkspaceArchiveReadError, lambda: session.read(Path("private"), user="app")),
            (InvalidManifestPathError, lambda: session.read(Path("out/passwd"))),
            (ExecTimeoutError, lambda: session.exec("sleep 4321", timeout=0.05)),
        ]:
            with pytest.raises(kind):
                await attempt()
        ctl("pause", session.state.sandbox_id)
        with pytest.raises(ExecTransportError):
            await session.exec("true")
        ctl("resume", session.state.sandbox_id)
    await client.delete(session)
