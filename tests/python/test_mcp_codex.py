"""The real Codex CLI as an MCP client, with the settings of docs/guides/mcp.md."""

import json
import os
import pathlib
import re
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor

import codex_cli_bin
import pytest
from conftest import ctl, eventually, facts
from responses_api import assistant_message, responses_api, script_call, tool_outputs

GUIDE = pathlib.Path(__file__).parents[2] / "docs/guides/mcp.md"
BLOCKS = re.findall("```toml\n(.*?)```", GUIDE.read_text(), re.DOTALL)
SETTING, HEADLESS_KEYS = (tomllib.loads(block)["mcp_servers"]["sandbox"] for block in BLOCKS[:2])
HEADLESS_PROFILE = BLOCKS[2]


@pytest.fixture
def project(tmp_path):
    directory = tmp_path / "project"
    directory.mkdir()
    (directory / "greeting").write_text("helo\n")
    return directory


def codex_exec(project, setting, *calls):
    """Has the model make these calls, and returns what it is told about them."""
    script = '// @exec: {"yield_time_ms": 600000}\n'
    for tool, arguments in calls:
        script += f"text(await tools.mcp__sandbox__{tool}({json.dumps(arguments)}));\n"

    def reply(body):
        return [assistant_message("Done.") if tool_outputs(body) else script_call(script)]

    with responses_api("made-up", reply) as model:
        codex_home = project.parent / "codex"
        codex_home.mkdir()
        keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in setting.items())
        (codex_home / "config.toml").write_text(
            f"""model_provider = "test"
            [model_providers.test]
            name = "test"
            base_url = "http://127.0.0.1:{model.server_port}/v1"
            env_key = "MODEL_KEY"
            [mcp_servers.sandbox]
            {keys}"""
        )
        ran = subprocess.run(
            [codex_cli_bin.bundled_codex_path(), "exec", "--skip-git-repo-check", "Fix the greeting"],
            cwd=project,
            env={**os.environ, "CODEX_HOME": str(codex_home), "MODEL_KEY": "made-up"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
    assert (ran.returncode, ran.stdout) == (0, "Done.\n"), ran.stderr
    return json.dumps(tool_outputs(model.request_bodies[-1]))


def test_with_the_headless_setting_commands_run_and_other_calls_wait_for_an_operator(home, project):
    (home / "config.toml").write_text(HEADLESS_PROFILE + 'ask = ["bash(date)"]')
    calls = [
        ("edit", {"path": "greeting", "old_string": "helo", "new_string": "hello"}),
        ("bash", {"command": "tr a-z A-Z <greeting"}),
        ("bash", {"command": "date"}),
    ]
    with ThreadPoolExecutor() as threads:
        told = threads.submit(codex_exec, project, SETTING | HEADLESS_KEYS, *calls)
        eventually(lambda: told.done() or facts("approvals"))
        assert not told.done(), told.result()
        ctl("deny", facts("approvals")[0]["call_id"], "--reason", "not now")

    assert "HELLO" in told.result() and "the operator denied this call: not now" in told.result()
    assert (project / "greeting").read_text() == "helo\n"
    ctl("apply", facts("ls")[0]["id"])
    assert (project / "greeting").read_text() == "hello\n"


def test_a_form_that_codex_declines_is_not_blamed_on_the_operator(project):
    setting = SETTING | HEADLESS_KEYS | {"args": SETTING["args"]}
    told = codex_exec(project, setting, ("read", {"path": "greeting"}), ("bash", {"command": "date"}))
    assert "helo" in told and "the MCP client denied this call" in told and "approver" in told


def test_without_the_headless_keys_codex_refuses_a_command_itself(project):
    setting = SETTING | {"required": True}
    told = codex_exec(project, setting, ("read", {"path": "greeting"}), ("bash", {"command": "pwd"}))
    assert "helo" in told
    assert [entry["tool"] for entry in facts("log") if entry["tool"] in ("read", "bash")] == ["read"]
