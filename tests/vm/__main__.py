"""Keeps one virtual machine running, to try things by hand."""

import argparse
import os
import shutil
import sys
from pathlib import Path

from machine import Machine

DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sandboxd-ci-vm/running"
USER = "alice"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 tests/vm", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, description in [("start", "boot the machine"), ("push", "replace the program and the units")]:
        commands.add_parser(name, help=description).add_argument("sandboxctl", type=Path)
    run = commands.add_parser("run", help="run a bash script as root, in a system service")
    ssh = commands.add_parser("ssh", help="log in, run a bash script and log out")
    ssh.add_argument("user", help=f"{USER} or root")
    for command in [run, ssh]:
        command.add_argument("script", nargs="?", help="default: standard input")
    commands.add_parser("stop", help="stop the machine and discard its disk")
    return parser.parse_args()


def connect() -> Machine | None:
    try:
        return Machine(DIRECTORY)
    except (FileNotFoundError, ConnectionRefusedError):
        return None


def start(sandboxctl: Path) -> None:
    shutil.rmtree(DIRECTORY, ignore_errors=True)
    DIRECTORY.mkdir(parents=True)
    machine = Machine.boot(DIRECTORY, detach=True)
    machine.add_user(USER)
    machine.install(sandboxctl)


def main() -> int | str:
    arguments = parse_arguments()
    machine = connect()
    if arguments.command in ["start", "push"] and not arguments.sandboxctl.is_file():
        return f"{arguments.sandboxctl} is not a file. Run `cargo build` first"
    if arguments.command == "start":
        if machine:
            return "The machine is already running. Use `push` or `stop`"
        start(arguments.sandboxctl)
    elif not machine:
        return "The machine is not running. Use `start`"
    elif arguments.command == "push":
        machine.install(arguments.sandboxctl)
    elif arguments.command == "stop":
        machine.stop()
    else:
        script = arguments.script or sys.stdin.read()
        shell = machine.login(arguments.user) if arguments.command == "ssh" else machine.root
        result = shell.attempt(f"set +e; exec 2>&1\n{script}")
        print(result.stdout)
        return result.code
    return 0


sys.exit(main())
