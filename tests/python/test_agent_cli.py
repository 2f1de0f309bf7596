"""The real Codex CLI in a sandbox, with the profile and the commands of docs/guides/agent-clis.md."""

import json
import pathlib
import re
import secrets
import shlex
import subprocess
import tarfile

import codex_cli_bin
import pytest
from conftest import ctl
from responses_api import assistant_message, responses_api, script_call, tool_outputs

GUIDE = pathlib.Path(__file__).parents[2] / "docs/guides/agent-clis.md"
CODEX_INSTALLATION = codex_cli_bin.bundled_package_dir().parent
KEY = f"made-up-{secrets.token_hex(16)}"
MASKED_KEY_MESSAGE = f"Your key is {'*' * len(KEY)}."

# The task copies all that it can read into the mounted project, so that the test can search it without giving the key
# to the sandbox. The archive omits the kernel's file systems, and the host's programs, which are older than the key.
TASK = f"""
echo fixed >result.txt
env
cat /proc/[0-9]*/environ >environments
cat /proc/[0-9]*/cmdline >command-lines
tar --create --file files.tar --ignore-failed-read --directory / --anchored \
    --exclude ./proc --exclude ./sys --exclude ./usr --exclude ./bin --exclude ./sbin --exclude './lib*' \
    --exclude {shlex.quote(f".{CODEX_INSTALLATION}")} .
"""

# Codex gives its default model one tool, `exec`, which calls the other tools from JavaScript. Both `exec` and
# `exec_command` return early if their work is slow, so the script waits for the command to end.
TASK_SCRIPT = f"""// @exec: {{"yield_time_ms": 600000}}
let result = await tools.exec_command({{cmd: {json.dumps(TASK)}}});
text(result.output);
while (result.session_id) {{
    result = await tools.write_stdin({{session_id: result.session_id, chars: ""}});
    text(result.output);
}}
"""


def reply(request_body):
    if tool_outputs(request_body):
        return [assistant_message("The test passes now.")]
    # Some APIs quote the key in a response. Unless the route masks it, Codex prints it, saves it in its session file and
    # sends it back in the next request.
    return [assistant_message(f"Your key is {KEY}."), script_call(TASK_SCRIPT)]


@pytest.fixture
def model():
    with responses_api(KEY, reply) as server:
        yield server


def first_block_of_guide(language):
    return re.search(f"```{language}\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]


def read_archive(path):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}


def test_codex_does_a_task_and_never_sees_its_key(home, model, tmp_path):
    profile = first_block_of_guide("toml")
    profile = profile.replace("https://api.example.com", f"http://127.0.0.1:{model.server_port}")
    profile = profile.replace("/opt/codex", str(CODEX_INSTALLATION))
    (home / "config.toml").write_text(profile)
    project = tmp_path / "project"
    project.mkdir()

    # `secret set` reads the key from standard input, which leaves nothing there for Codex.
    commands = first_block_of_guide("sh")
    ran = subprocess.run(
        ["sh", "-ec", commands], cwd=project, input=KEY, capture_output=True, text=True, timeout=300, check=False
    )

    assert ran.returncode == 0, ran.stderr
    assert ran.stdout == "The test passes now.\n"
    assert (project / "result.txt").read_text() == "fixed\n"

    # Each place is first shown to hold what it should, so that an empty one cannot pass.
    assert MASKED_KEY_MESSAGE in ran.stderr
    assert KEY not in ran.stderr

    environments = (project / "environments").read_bytes()
    assert b"SANDBOX_ROUTE_MODEL=http://" in environments
    assert KEY.encode() not in environments

    command_lines = (project / "command-lines").read_bytes()
    assert b"codex\0exec\0" in command_lines
    assert KEY.encode() not in command_lines

    files = read_archive(project / "files.tar")
    (session,) = [name for name in files if name.startswith("./home/sandbox/.codex/sessions/")]
    assert MASKED_KEY_MESSAGE.encode() in files[session]
    assert [name for name, content in files.items() if KEY.encode() in content] == []

    first_request, second_request = model.request_bodies
    assert "SANDBOX_ROUTE_MODEL=http://" in json.dumps(tool_outputs(second_request))
    assert MASKED_KEY_MESSAGE in second_request
    assert KEY not in first_request + second_request

    # The history would show a key that reached it as `[redacted]`.
    history = ctl("log", "--json")
    assert [call["outcome"] for call in json.loads(history) if call["tool"] == "route"] == ["200", "200"]
    assert KEY not in history
    assert "[redacted]" not in history
