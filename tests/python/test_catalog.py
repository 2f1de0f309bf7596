"""A real MCP server as a provider, and selection and Code Mode from the official MCP client."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import sandboxctl
from conftest import ctl, eventually, facts
from mcp.types import ElicitResult
from test_mcp import REVISIONS, stdio, text

PROVIDER = Path(__file__).with_name("provider.py")
# Turns away the first request, `server/discover`, as a server of the older era does.
OLDER = r"""read -r first; id=${first#*\"id\":}
echo "{\"jsonrpc\":\"2.0\",\"id\":${id%%[,\}]*},\"error\":{\"code\":-32601,\"message\":\"no\"}}"
"""


@pytest.fixture
def http_provider():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]

    def answers():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, PROVIDER, str(port)], stderr=subprocess.DEVNULL) as server:
        eventually(answers)
        yield f"url = 'http://127.0.0.1:{port}/mcp'"
        server.kill()


def configure(home, keys, profile=""):
    (home / "config.toml").write_text(
        f"[profile.default]\ntools = ['shop']\nsandbox = {{ toolchains = ['python'], host_paths = ['{PROVIDER}'] }}\n"
        f"{profile}\n[tool.shop]\ntype = 'mcp'\nread_only_tools = ['add']\n{keys}\n"
    )


def names(box):
    return [tool["name"] for tool in box.tools() if tool["name"].startswith("shop")]


@pytest.mark.parametrize("transport", ["http", "stdio", "older stdio"])
def test_a_providers_tools_take_the_call_path_and_its_list_is_followed(transport, request, home):
    script = f"{OLDER * (transport == 'older stdio')}exec python3 {PROVIDER}"
    configure(
        home, request.getfixturevalue("http_provider") if transport == "http" else f"command = {json.dumps(script)}"
    )
    with sandboxctl.connect().create() as box:
        odd = names(box)[2]
        assert names(box)[:2] == ["shop__add", "shop__wipe"] and odd.startswith("shop__odd_name_")
        assert box.call("shop__add", a=1, b=2).data["result"] == {"sum": 3}
        # Its own word that it only reads counts for nothing.
        assert box.call("shop__wipe", on_approval=lambda _: False).status == "denied"
        assert facts("policy", "check", "shop__wipe")["decision"] == "ask"
        ctl("update", box.id, "--mode", "allow_all")

        failed = box.call(odd)
        assert failed.error.reason == "tool_failed" and "out of cheese" in failed.text
        assert box.call("shop__add", a="x").status == "error"
        assert (box.call("shop__where").data["result"]["cwd"] == "/workspace") == (transport != "http")

        era = box.call("shop__grow").data["result"]["result"]
        assert (era < "2026-07-28") == (transport == "older stdio")
        # Sooner than the list would be read again anyway.
        give_up = time.monotonic() + 45
        eventually(lambda: "shop__later" in names(box) or time.monotonic() > give_up)
        assert "new" in box.call("shop__later").text

        assert box.call("shop__crash").error.reason == "outcome_unknown"
        if transport == "http":
            with pytest.warns(UserWarning, match="the provider shop"):
                assert names(box) == []
            assert box.call("bash", command="true").status == "ok"
        else:
            assert box.call("shop__add", a=1, b=1).data["result"] == {"sum": 2}


@pytest.mark.parametrize("auth", ["{ type = 'bearer', token.secret = 'KEY' }", "{ type = 'user_token' }"])
def test_a_provider_gets_its_credential_and_hears_of_a_timeout(auth, home, http_provider):
    configure(home, f"{http_provider}\nauth = {auth}\ntimeout = '5s'\ninclude = ['where', 'h*']")
    subprocess.run(["sandboxctl", "secret", "set", "KEY"], input=b"made-up-key", check=True)
    with sandboxctl.connect().create(mode="allow_all") as box:
        assert names(box) == ["shop__where", "shop__hang"]
        assert box.call("shop__where", user_token="made-up-token").data["result"]["auth"] == "Bearer [redacted]"
        assert box.call("shop__hang", user_token="made-up-token").error.reason == "outcome_unknown"
        eventually(lambda: box.call("shop__where", user_token="made-up-token").data["result"]["stopped"] == "1")


def test_a_provider_that_cannot_start_says_why(home):
    configure(home, "command = 'python3 -m absent_module'")
    with sandboxctl.connect().create() as box:
        assert "No module named absent_module" in box.call("shop__add").text


@pytest.mark.anyio
@pytest.mark.parametrize("revision", REVISIONS)
async def test_over_mcp_the_list_stays_and_call_tool_runs_what_is_bound(revision, home):
    configure(home, f"command = ['python3', '{PROVIDER}']", "selection.pinned = ['shop__wipe']")
    async with stdio(mode=revision) as client:
        before = [tool.name for tool in (await client.list_tools()).tools]
        assert before[-4:] == ["search_tools", "call_tool", "tool_history", "shop__wipe"]
        call = {"name": "shop__add", "arguments": {"a": 1, "b": 2}}
        assert "not bound" in await text(client, "call_tool", **call)
        [found] = json.loads(await text(client, "search_tools", query="add two numbers", limit=1))["tools"]
        assert found["input_schema"]["required"] == ["a", "b"]
        assert json.loads(await text(client, "call_tool", **call)) == {"sum": 3}
        assert [tool.name for tool in (await client.list_tools()).tools] == before


@pytest.mark.anyio
@pytest.mark.parametrize("revision", REVISIONS)
async def test_each_call_of_a_cell_gets_its_own_answer_from_the_clients_user(revision, home):
    (home / "config.toml").write_text("[profile.default]\ncode_mode = true")

    async def answer(_, question):
        return ElicitResult(action="accept", content={"approve": "echo yes" in question.message})

    code = """const all = await Promise.allSettled(["no", "yes", "never"].map(word => tools.bash({command: `env echo ${word}`})));
        console.log(all.map(one => one.value?.text.trim() ?? one.reason.reason).join())"""
    async with stdio(mode=revision, elicitation_callback=answer) as client:
        assert await text(client, "run_code", code=code) == "denied,yes,denied\n"
