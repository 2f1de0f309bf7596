"""Has a released sandboxctl write a state directory, for the test that every later build opens it whole.

Usage, as root and after tests/images: write_state.py RELEASED_SANDBOXCTL format-2

This writes NAME.tar.gz beside this script. It holds the home directory, and expected.json with what the release printed for it.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

CONFIG = """
[profile.default]
permissions = { mode = "allow_all", deny = ["bash(rm *)"], ask = ["bash(touch *)"] }
network.allow = ["example.com"]
sandbox = { env.GREETING = "héllo", pids = 500 }
git = { repos = ["team/*"], credential.secret = "FORGE_TOKEN" }
web = { fetch = true, feeds = true }
utilities = true
memory = true
artifacts = true
code_mode = true

[profile.notes]
sandbox = false
utilities = true

[profile.container.sandbox]
image = "sandboxd-test/busybox:2"
"""

LISTINGS = [
    "ls",
    "inspect box",
    "inspect notes",
    "inspect container",
    "log box",
    "todos box",
    "snapshot ls",
    "token ls",
    "secret ls",
    "artifacts ls",
]


def is_stored(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Leaves out the copies of the daemon, which each controller installs again, and the logs."""
    path = Path(entry.name)
    return None if path.name in ("daemon", "sandboxd") or path.suffix == ".log" else entry


def main(binary: str, name: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        home = Path(directory)
        home.chmod(0o755)
        environment = {"PATH": os.environ["PATH"], "SANDBOXCTL_HOME": directory}

        def run(*arguments: str, stdin: str = "") -> str:
            command = [binary, *arguments]
            return subprocess.run(
                command, env=environment, input=stdin, text=True, check=True, stdout=subprocess.PIPE
            ).stdout

        (home / "config.toml").write_text(CONFIG)
        run("secret", "set", "FORGE_TOKEN", stdin="made-up-token-0123456789")
        run("create", "--name", "box", "--label", "task=é", "--allow-host", "option.example.com")
        run("create", "--name", "notes", "--profile", "notes")
        run("create", "--name", "container", "--profile", "container")
        run("create", "--name", "removed")
        run("call", "removed", "bash", "command=echo gone")
        run("rm", "removed")
        run("call", "box", "bash", "command=echo café | tee file ~/note")
        run("call", "box", "todo_write", json.dumps({"todos": [{"content": "stay", "status": "pending"}]}))
        run("call", "box", "save_memory", "content=the build needs make")
        run("call", "box", "artifact", "paths=file")
        run("snapshot", "create", "box", "--name", "saved")
        run("call", "box", "bash", "command=echo later >>file")
        run("token", "create", "--name", "ci", "--role", "orchestrator")

        expected = {listing: json.loads(run(*listing.split(), "--json")) for listing in LISTINGS}
        (home / "expected.json").write_text(json.dumps(expected, indent=1))
        run("stop")
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.gz"), "w:gz") as archive:
            archive.add(home, ".", filter=is_stored)
        run("rm", "box", "notes", "container")
        run("snapshot", "rm", "saved")
        run("stop")


if __name__ == "__main__":
    main(*sys.argv[1:])
