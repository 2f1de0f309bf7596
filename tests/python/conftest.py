"""Each test has a controller of its own. `tests/run` puts sandboxctl on PATH and the client on PYTHONPATH."""

import json
import os
import signal
import subprocess
import time

import pytest


def ctl(*arguments):
    return subprocess.run(["sandboxctl", *arguments], capture_output=True, text=True, check=True).stdout.strip()


def facts(*arguments):
    return json.loads(ctl(*arguments, "--json"))


def eventually(holds):
    give_up = time.monotonic() + 90
    while not (found := holds()):
        assert time.monotonic() < give_up
        time.sleep(0.02)
    return found


def kill_controller():
    os.kill(facts("status")["pid"], signal.SIGKILL)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    folder = tmp_path / f"home of {'sandboxctl-' * 10}"
    folder.mkdir()
    for name in [name for name in os.environ if name.startswith(("SANDBOXCTL_", "OTEL_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SANDBOXCTL_HOME", str(folder))
    yield folder
    for command in (["rm"], ["snapshot", "rm"]):
        if ids := [item["id"] for item in facts(*command[:-1], "ls")]:
            subprocess.run(["sandboxctl", *command, *ids], check=False)
    ctl("stop", "--now")


@pytest.fixture
def serve(tmp_path):
    """Starts `serve --listen`, and returns its address."""

    def start(*options):
        with (tmp_path / "serve.log").open("w") as log:
            subprocess.Popen(["sandboxctl", "serve", "--listen", "127.0.0.1:0", *options], stderr=log)
        eventually(lambda: "listening" in (tmp_path / "serve.log").read_text())
        return facts("status")["url"]

    return start


@pytest.fixture
def anyio_backend():
    return "asyncio"
