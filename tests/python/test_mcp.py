"""The official MCP client, over both transports and in both revisions."""

import asyncio
import base64
import json
import os
import re
import socket
import sqlite3
import subprocess
import tomllib
from contextlib import asynccontextmanager, closing
from pathlib import Path

import httpx2
import mcp
import pytest
import sandboxctl
from conftest import ctl, eventually, facts, kill_controller
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult

pytestmark = pytest.mark.anyio
REVISIONS = ["2026-07-28", "legacy"]
PNG = base64.b64decode("iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==")


def stdio(*options, cwd=None, **settings):
    server = mcp.StdioServerParameters(command="sandboxctl", args=["mcp", *options], env=dict(os.environ), cwd=cwd)
    return mcp.Client(server, **settings)


@asynccontextmanager
async def http(url, token, **settings):
    async with (
        httpx2.AsyncClient(headers={"authorization": f"Bearer {token}"}, timeout=120) as web,
        mcp.Client(streamable_http_client(f"{url}/mcp", http_client=web), **settings) as client,
    ):
        yield client


@pytest.fixture(params=["stdio", "http"])
def transport(request):
    return request.param


@pytest.fixture(params=REVISIONS)
def connect(request, transport, serve):
    """Makes the sandbox `box`, and returns a client of it."""

    def start(*options, **settings):
        if transport == "stdio":
            return stdio(ctl("create", "--name", "box", *options), mode=request.param, **settings)
        url = serve()
        token = ctl("token", "create", "--role", "caller", "--sandbox", ctl("create", "--name", "box", *options))
        return http(url, token, mode=request.param, **settings)

    return start


async def text(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    [block] = result.content
    assert result.structured_content is None
    return "failed: " * bool(result.is_error) + block.text


async def until(holds):
    async with asyncio.timeout(90):
        while not (found := holds()):
            await asyncio.sleep(0.02)
    return found


async def test_tools_are_listed_and_each_result_is_one_text_with_its_images(connect):
    async with connect("--mode", "allow_all") as client:
        tools = (await client.list_tools()).tools
        listed = [
            {"name": tool.name, "description": tool.description, "inputSchema": tool.input_schema} for tool in tools
        ]
        assert listed == facts("tools", "box")
        hints = {tool.name: tool.annotations for tool in tools}
        assert [
            (hints[name].read_only_hint, hints[name].destructive_hint, hints[name].open_world_hint)
            for name in ["grep", "edit", "bash"]
        ] == [(True, False, False), (False, True, False), (False, True, True)]

        await text(client, "write", path="a.txt", content="café\n")
        assert await text(client, "bash", command="cat a.txt; exit 3") == "café\n[exit code 3]"
        assert (await text(client, "read", path="absent")).startswith("failed: error:")
        assert (await text(client, "read", file="a.txt")).startswith("failed: error:")
        with pytest.raises(mcp.MCPError) as caught:
            await client.call_tool("absent", {})
        assert caught.value.code == -32602
        sandboxctl.connect().get("box").write_file("dot.png", PNG)
        _, image = (await client.call_tool("read", {"path": "dot.png"})).content
        assert (image.type, image.mime_type, base64.b64decode(image.data)) == ("image", "image/png", PNG)


async def test_a_long_call_sends_progress_and_cancelling_it_kills_its_tree(connect):
    reports = []

    async def note(progress, total, message):
        reports.append(progress)

    def processes():
        return ctl("exec", "box", "sh", "-c", "cat /proc/[0-9]*/cmdline; :")

    async with connect("--mode", "allow_all") as client:
        arguments = {"command": "setsid sleep $((4320 + 1)) & sleep $((4320 + 1))"}
        call = asyncio.create_task(client.call_tool("bash", arguments, progress_callback=note))
        await until(lambda: len(reports) >= 2 and processes().count("4321") == 2)
        call.cancel()
        await until(lambda: "4321" not in processes())
        assert reports == sorted(set(reports)) and await text(client, "bash", command="echo next") == "next\n"


async def test_the_clients_user_approves_where_the_profile_lets_them(connect, home):
    (home / "config.toml").write_text("profile.default.permissions.approver = 'client'")
    questions, answers = [], [("accept", {"approve": True}), ("accept", {"approve": False, "reason": "not that"})]
    answers += [("accept", {}), ("decline", None)]

    async def answer(context, form):
        questions.append(form.message)
        action, content = answers.pop(0)
        return ElicitResult(action=action, content=content)

    async with connect(elicitation_callback=answer) as client:
        said = [await text(client, "bash", command="echo >>runs; wc -l <runs #\x1b[2K") for _ in range(4)]
    assert said[0] == "1\n" and "not that" in said[1] and all("the MCP client denied" in words for words in said[1:])
    assert len(questions) == 4 and "wc -l <runs #\\u{1b}[2K" in questions[0]
    assert [entry["decided_by"] for entry in facts("log") if entry["tool"] == "bash"] == ["client"] * 4


@pytest.mark.parametrize("revision", REVISIONS)
async def test_the_form_can_allow_a_command_or_its_prefix_from_now_on(revision):
    asked = []
    choices = ["always", "always with any arguments"]

    async def answer(context, form):
        assert form.requested_schema["properties"]["remember"]["enum"] == ["once", *choices]
        asked.append(form.message.splitlines()[0])
        return ElicitResult(action="accept", content={"approve": True, "remember": choices[len(asked) - 1]})

    async with stdio(mode=revision, elicitation_callback=answer) as client:
        for command in ["date -u", "date -u", "date -R", "date -I"]:
            assert "failed" not in await text(client, "bash", command=command)
    assert asked == ["  | date -u", "  | date -R"]


@pytest.mark.parametrize("connect", ["auto", "legacy"], indirect=True)
async def test_the_model_is_told_about_its_sandbox(connect):
    async with connect("--mode", "allow_sandbox", "--allow-host", "example.com") as client:
        assert all(fact in client.instructions for fact in ["/workspace", "allow_sandbox", "example.com"])


async def test_a_new_sandbox_stops_when_idle_and_is_listed_with_its_folder(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    async with stdio("--new", "--copy", ".", cwd=project) as client:
        await text(client, "ls")
    [sandbox] = facts("ls")
    assert (sandbox["idle_ms"], sandbox["copied_from"]) == (600_000, str(project))
    assert str(project) in ctl("ls")


async def test_otherwise_the_call_waits_for_an_operator(connect, transport, home):
    if transport == "stdio":
        (home / "config.toml").write_text("profile.default.permissions.approver = 'operator'")
    reports = []

    async def approve(context, form):
        return ElicitResult(action="accept", content={"approve": True})

    async def note(progress, total, message):
        reports.append(message)

    async with connect(elicitation_callback=approve) as client:
        call = asyncio.create_task(client.call_tool("bash", {"command": "date"}, progress_callback=note))
        ctl("deny", (await until(lambda: re.findall(r"sandboxctl approve (\w+)", str(reports))))[0])
        assert (await call).is_error


async def test_an_answer_that_nobody_asked_for_approves_nothing_over_http(serve):
    url = serve()
    token = ctl("token", "create", "--role", "caller", "--sandbox", ctl("create"))
    forged = {"approval": ElicitResult(action="accept", content={"approve": True})}
    async with http(url, token) as client:
        first = asyncio.create_task(client.call_tool("bash", {"command": "date"}, request_state="mine"))
        [waiting] = await until(lambda: facts("approvals"))
        state = f"mine {waiting['call_id']}"
        result = await client.call_tool("bash", {"command": "date"}, input_responses=forged, request_state=state)
        assert result.is_error and facts("approvals") == [waiting]
        ctl("deny", waiting["call_id"])
        assert (await first).is_error

    async with httpx2.AsyncClient() as web:

        async def status(token, **headers):
            return (await web.post(f"{url}/mcp", headers={"authorization": f"Bearer {token}", **headers})).status_code

        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}

        async def send(token, method, headers, **params):
            headers |= {"authorization": f"Bearer {token}", "accept": "application/json, text/event-stream"}
            message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            return await web.post(f"{url}/mcp", headers=headers, json=message)

        session = {"mcp-session-id": (await send(token, "initialize", {}, **hello)).headers["mcp-session-id"]}
        other = ctl("token", "create", "--role", "caller", "--sandbox", ctl("create"))
        assert [(await send(own, "ping", session)).status_code for own in [token, other]] == [200, 404]

        operator = ctl("token", "create", "--role", "operator")
        assert [await status("wrong"), await status(operator), await status(token, origin=url)] == [401, 403, 403]


@pytest.mark.parametrize("revision", REVISIONS)
async def test_past_its_patience_a_call_is_pending_and_read_tool_result_waits_for_it(revision):
    async with stdio(ctl("create", "--name", "box"), "--patience", "4s", mode=revision) as client:
        said = await text(client, "bash", command="echo late; exit 3")
        [call_id] = re.findall(r"pending.*`sandboxctl approve (\w+)`", said)
        outcome = asyncio.create_task(text(client, "read_tool_result", call_id=call_id))
        await until(lambda: "read_tool_result" in ctl("log"))
        ctl("approve", call_id)
        assert re.fullmatch(r"late\n.*exit code 3.", await outcome, re.DOTALL)

        ctl("update", "box", "--mode", "allow_all")
        said = await text(client, "bash", command="until [ -e go ]; do sleep 0.02; done; echo whole")
        ctl("exec", "box", "touch", "go")
        [call_id] = re.findall(r"Call (\w+) is pending: it is still running", said)
        assert (await text(client, "read_tool_result", call_id=call_id)).startswith("whole\n")


async def test_one_sandbox_is_made_on_first_use_for_each_folder_and_set_of_options(tmp_path):
    async def hostname(folder, *options):
        async with stdio("--mode", "allow_all", *options, cwd=folder) as client:
            before = facts("ls")
            assert (await client.list_tools()).tools and facts("ls") == before
            names = await asyncio.gather(*(text(client, "bash", command="hostname") for _ in range(3)))
            kill_controller()
            [name] = {*names, await text(client, "bash", command="hostname")}
            return name

    first = await hostname(tmp_path)
    others = [await hostname("/"), await hostname(tmp_path, "--new"), await hostname(tmp_path, "--env", "A=b")]
    assert await hostname(tmp_path) == first and len({first, *others}) == len(facts("ls", "--label", "mcp")) == 4


async def test_a_sandbox_that_is_slow_to_come_holds_up_nothing(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent_engine:
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{silent_engine.getsockname()[1]}")
        async with stdio("--image", "slow", "--patience", "1s") as client:
            assert (await client.list_tools()).tools
            assert "still being created" in await text(client, "ls")


def test_nothing_but_the_protocol_is_on_its_standard_streams(tmp_path):
    # `--copy` says on its standard error what it leaves out, and the controller is a child that starts meanwhile.
    project = tmp_path / "project"
    project.mkdir()
    os.mkfifo(project / "pipe")
    hello = {"protocolVersion": "2024-11-05", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "ls"}},
    ]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(["sandboxctl", "mcp", "--copy", project], text=True, **pipes) as server:
        print(*(json.dumps({"jsonrpc": "2.0", **one}) for one in messages), sep="\n", file=server.stdin, flush=True)
        replies = [json.loads(server.stdout.readline()) for _ in range(2)]
        streams = [os.readlink(f"/proc/{server.pid}/fd/{number}") for number in range(3)]
        rest, noise = server.communicate()
    assert (replies[0]["result"]["protocolVersion"], replies[1]["result"]["isError"]) == ("2024-11-05", False)
    assert (streams[0], streams[1], rest, server.returncode) == ("/dev/null", streams[2], "", 0) and "Left out" in noise


async def test_a_name_is_not_reused_with_other_options_and_their_spelling_makes_no_difference(tmp_path):
    async def listing(*options):
        async with stdio("--name", "mine", *options, cwd=tmp_path) as client:
            return await text(client, "ls")

    (tmp_path / "project").mkdir()
    (tmp_path / "project/kept").touch()
    assert "kept" in await listing("--copy", "project", "-e", "A=1", "-e", "B=2")
    assert "kept" in await listing("-e", "B=2", "-e", "A=1", "--copy", "./project/")
    for options in [[], ["--mode", "read_only"]]:
        assert re.match("failed: .*not created with the options", await listing(*options))


@pytest.mark.parametrize("options_were_recorded", [True, False])
async def test_a_reused_sandbox_follows_its_profile_as_it_is_now(home, options_were_recorded):
    options = ["--mode", "allow_all", "--allow-host", "option.example.com"]
    (home / "config.toml").write_text("[profile.default]\nnetwork.allow = ['old.example.com']\nweb.fetch = true")
    async with stdio(*options) as client:
        await text(client, "bash", command="echo work >file")
    if not options_were_recorded:
        ctl("stop")
        with closing(sqlite3.connect(home / "state/state.db")) as store, store:
            store.execute("UPDATE sandboxes SET spec = json_remove(spec, '$.provenance')")
    (home / "config.toml").write_text("[profile.default]\npermissions.deny = ['bash(rm *)']\nsandbox.pids = 99")

    async with stdio(*options) as client:
        assert "web_fetch" not in [tool.name for tool in (await client.list_tools()).tools]
        [sandbox] = facts("ls")
        assert sandbox["allow_hosts"] == ["option.example.com"]
        assert re.match("work\n.*need a new sandbox: sandbox.pids", await text(client, "bash", command="cat file"))
        assert re.match(r"failed: .*bash\(rm \*\)", await text(client, "bash", command="rm file"))

    (home / "config.toml").write_text("[profile.default]\npermissions.deny = [")
    async with stdio(*options) as client:
        assert re.match("(?s)failed: .*config.toml:2", await text(client, "bash", command="rm file"))


@pytest.mark.parametrize("source", ["the page's setting for Codex", "--print-setting"])
async def test_a_client_that_passes_on_few_variables_gets_the_users_configuration(home, tmp_path, monkeypatch, source):
    (home / "config.toml").write_text("profile.default.permissions.deny = ['ls']")
    page = (Path(__file__).parents[2] / "docs/guides/mcp.md").read_text()
    codex = tomllib.loads(re.search("(?s)```toml\n(.*?)```", page)[1])["mcp_servers"]["sandbox"]
    with monkeypatch.context() as changed:
        read_by_sandboxctl = (Path(__file__).parents[2] / "controller/crates/cli/src/mcp/client_config.rs").read_text()
        for name in re.findall('"([A-Z_]+)",', read_by_sandboxctl):
            assert name == "PATH" or name in codex["env_vars"]
        changed.setenv("DOCKER_HOST", "unix:///made/up.sock")
        printed = json.loads(ctl("mcp", "--print-setting", "--mount", "."))["mcpServers"]["sandbox"]
        assert (printed["args"], printed["env"]["DOCKER_HOST"]) == (codex["args"], "unix:///made/up.sock")
    forwarded = {name: os.environ[name] for name in codex["env_vars"] if name in os.environ}
    project = tmp_path / "project"
    project.mkdir()
    # Like Codex, this client adds only HOME, PATH and a few more to `env`.
    env = {"HOME": str(tmp_path / "user"), **(printed["env"] if source == "--print-setting" else forwarded)}
    server = mcp.StdioServerParameters(command=codex["command"], args=codex["args"], env=env, cwd=project)
    async with mcp.Client(server) as client:
        assert (await text(client, "ls")).startswith("failed: ")
    assert [sandbox["deny"] for sandbox in facts("ls")] == [["ls"]]


async def test_a_session_renews_the_lease_that_an_earlier_one_gave_its_sandbox():
    async with stdio("--mode", "allow_all", "--lease", "3s") as client:
        await text(client, "write", path="file", content="work")
    async with stdio("--mode", "allow_all") as client:
        assert "work" in await text(client, "bash", command="sleep 5; cat file")


async def test_a_call_revives_its_sandbox_after_the_lease_has_ended():
    async with stdio("--mode", "allow_all", "--lease", "1h") as client:
        await text(client, "write", path="file", content="work")
        ctl("stop")
        with closing(sqlite3.connect(Path(os.environ["SANDBOXCTL_HOME"], "state/state.db"))) as store, store:
            store.execute("UPDATE sandboxes SET life = json_set(life, '$.lease_ends', strftime('%s') * 1000)")
        assert facts("ls")[0]["lease_ended"]
        assert await text(client, "bash", command="cat file") == "work"


async def test_its_lease_is_renewed_and_a_sandbox_that_is_removed_is_replaced_with_a_word():
    async with stdio("--mode", "allow_all", "--lease", "20s") as client:
        await text(client, "write", path="old", content="")
        [first] = facts("ls")
        await until(lambda: facts("ls")[0] != first)
        ctl("rm", first["id"])
        assert (await client.list_tools()).tools
        assert re.match("failed: .*has been removed", await text(client, "bash", command="touch early"))
        assert await text(client, "bash", command="touch new; ls") == "new\n"


@pytest.mark.parametrize("ending", ["terminate", "close"])
def test_lines_that_cannot_be_read_are_answered_and_its_end_cancels_its_calls(ending):
    def call(number, tool, arguments):
        head = b'{"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "%s", "arguments": %s}, "id": %d}'
        return head % (tool, arguments, number)

    def send(line):
        server.stdin.write(line + b"\r\n")
        server.stdin.flush()

    box = ctl("create", "--mode", "allow_all")
    hello = {"protocolVersion": "2024-11-05", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    with subprocess.Popen(["sandboxctl", "mcp", box], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        send(json.dumps({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": hello}).encode("utf-8-sig"))
        assert "result" in json.loads(server.stdout.readline())
        send(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}\n')
        for number, content, cause in [
            (1, rb"\ud83d", "partial characters"),
            (2, b"\xe9", "UTF-8"),
            (3, b"a" * (21 << 20), "20 MiB"),
        ]:
            send(call(number, b"write", b'{"path": "a", "content": "%s"}' % content))
            reply = json.loads(server.stdout.readline())
            assert reply["id"] == number and cause in reply["error"]["message"]
        send(b"garbage")
        assert json.loads(server.stdout.readline())["id"] is None

        def sleeps():
            return "4321" in ctl("exec", box, "--", "sh", "-c", "cat /proc/[0-9]*/cmdline || true")

        send(call(4, b"bash", b'{"command": "sleep 4321"}'))
        eventually(sleeps)
        server.terminate() if ending == "terminate" else server.stdin.close()
        assert server.wait() == 0
    eventually(lambda: not sleeps())


async def test_slow_a_session_over_http_outlasts_five_idle_minutes(serve):
    url = serve()
    token = ctl("token", "create", "--role", "caller", "--sandbox", ctl("create"))
    async with httpx2.AsyncClient(base_url=url, timeout=60) as web:
        web.headers.update({"authorization": f"Bearer {token}", "accept": "application/json, text/event-stream"})
        client = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        opened = await web.post("/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": client})
        web.headers["mcp-session-id"] = opened.headers["mcp-session-id"]
        await web.post("/mcp", json={"jsonrpc": "2.0", "method": "notifications/initialized"})
        await asyncio.sleep(320)
        listed = await web.post("/mcp", json={"jsonrpc": "2.0", "id": 2, "method": "tools/list"})
    assert listed.status_code == 200 and '"bash"' in listed.text
