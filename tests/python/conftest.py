"""Each test has a controller of its own. `tests/run` puts sandboxctl on PATH and the client on PYTHONPATH."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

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


@contextmanager
def own_controller(directory):
    """Points the CLI and the client at a new home, which it yields, and cleans up afterwards."""
    folder = directory / f"home of {'sandboxctl-' * 10}"
    folder.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SANDBOXCTL_", "OTEL_"))]:
            patch.delenv(name)
        patch.setenv("SANDBOXCTL_HOME", str(folder))
        yield folder
        patch.delenv("SANDBOXCTL_URL", raising=False)
        for command in (["rm"], ["snapshot", "rm"]):
            if ids := [item["id"] for item in facts(*command[:-1], "ls")]:
                subprocess.run(["sandboxctl", *command, *ids], check=False)
        # A build for Docker leaves a copy of its image in the engine.
        built = [image["name"] for image in facts("image", "ls") if "/built" in (image["name"] or "")]
        if built and shutil.which("docker"):
            subprocess.run(["docker", "image", "rm", *built], capture_output=True, check=False)
        ctl("stop", "--now")


def start_server(directory, *options):
    """Starts `serve --listen`, and returns its address."""
    with (directory / "serve.log").open("w") as log:
        subprocess.Popen(["sandboxctl", "serve", "--listen", "127.0.0.1:0", *options], stderr=log)
    eventually(lambda: "listening" in (directory / "serve.log").read_text())
    return facts("status")["url"]


def configure(home, profile):
    (home / "config.toml").write_text(f"[profile.default]\n{profile}\n")


def write_tree(directory, files):
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def busybox_context(directory, more=""):
    """Writes a build context for a small image with the users root and app. `more` continues its Dockerfile."""
    dockerfile = """FROM scratch
COPY --chmod=755 busybox /bin/
RUN ["/bin/busybox", "--install", "-s", "/bin"]
RUN mkdir -p /home /root /usr/bin && mkdir -m 1777 /tmp && ln -s /bin/env /usr/bin/env
COPY passwd group /etc/
RUN mkdir /home/app && chown app /home/app
"""
    files = {
        "Dockerfile": dockerfile + more,
        "busybox": Path(shutil.which("busybox")).read_bytes(),
        "passwd": "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n",
        "group": "root:x:0:\napp:x:1000:\n",
    }
    return write_tree(directory, files)


@pytest.fixture(autouse=True)
def home(tmp_path):
    with own_controller(tmp_path) as folder:
        yield folder


@pytest.fixture
def serve(tmp_path):
    return lambda *options: start_server(tmp_path, *options)


@pytest.fixture
def web():
    """A server on loopback that answers every request with `reached`. Yields its port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"reached")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture
def anyio_backend():
    return "asyncio"
