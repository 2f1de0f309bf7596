"""A Debian machine under QEMU, and shells in it that the host drives through serial ports."""

import os
import shlex
import signal
import socket
import subprocess
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
UNIT = HERE.parents[1] / "packaging/sandboxctl.service"
MEMORY_MIB = 2048
# Port 0 belongs to the root service, and each of the others carries one login at a time.
PORTS = 6
# Generous, because emulation on a busy host is slow.
TIMEOUT = 300


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out waiting until {what}")
        time.sleep(0.5)


class Shell:
    """A connection to one `agent`. Each script runs in a subshell of its own, with `set -e`."""

    def __init__(self, path: Path) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(path))
        self.socket.settimeout(TIMEOUT)
        self.received = b""

    def attempt(self, script: str, stdin: bytes = b"") -> Result:
        request = uuid.uuid4().hex
        self.socket.sendall(f"{request}\0{script}\0{len(stdin)}\0".encode() + stdin)
        # An interrupted client can leave its reply behind.
        while self._read_field() != request:
            pass
        return Result(int(self._read_field()), self._read_field(), self._read_field())

    def run(self, script: str, stdin: bytes = b"") -> str:
        """Returns the output of a script that must succeed."""
        result = self.attempt(script, stdin)
        assert result.code == 0, f"`{script}` exited with {result.code}:\n{result.stdout}\n{result.stderr}"
        return result.stdout

    def succeeds(self, script: str) -> bool:
        return self.attempt(script).code == 0

    def close(self) -> None:
        self.socket.close()

    def _read_field(self) -> str:
        while b"\0" not in self.received:
            chunk = self.socket.recv(1 << 16)
            if not chunk:
                raise ConnectionError("the virtual machine has stopped")
            self.received += chunk
        field, self.received = self.received.split(b"\0", 1)
        return field.decode(errors="replace")


class Machine:
    """A running machine, whose sockets, process ID and console log are in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.console = directory / "console.log"
        self.root = Shell(directory / "port0")

    @staticmethod
    def boot(directory: Path, *, detach: bool = False) -> "Machine":
        """Boots a machine whose disk is discarded when it stops. Unless detached, it stops with this process."""
        built = subprocess.check_output([HERE / "build-root"], text=True).strip()
        # An old processor model is quicker to emulate: the guest then uses no AVX and no `rep stosb`.
        command = shlex.split(f"""
            qemu-system-x86_64 -accel tcg -cpu Westmere -smp 1 -m {MEMORY_MIB} -nodefaults -nic none -display none
            -pidfile pid -serial file:console.log -kernel '{built}/kernel'
            -append 'root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet mitigations=off'
            -device nvme,serial=vm,drive=disk -device virtio-blk-pci,drive=swap
            -device virtio-rng-pci -device virtio-serial-pci
        """)
        for name in ["disk", "swap"]:
            command += ["-drive", f"id={name},file={built}/{name},format=raw,if=none,snapshot=on,cache=unsafe"]
        for port in [f"port{number}" for number in range(PORTS)]:
            command += ["-chardev", f"socket,id={port},path={directory / port},server=on,wait=off"]
            command += ["-device", f"virtserialport,chardev={port},name={port}"]
        if not detach:
            command = ["setpriv", "--pdeathsig", "KILL", *command]
        with (directory / "qemu.log").open("w") as log:
            qemu = subprocess.Popen(
                command, cwd=directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        wait_until(lambda: qemu.poll() is not None or (directory / f"port{PORTS - 1}").exists(), "QEMU listens")
        assert qemu.poll() is None, (directory / "qemu.log").read_text()
        machine = Machine(directory)
        try:
            machine.root.run("true")
        except OSError as error:
            qemu.terminate()
            raise RuntimeError(f"the machine did not boot:\n{machine.console.read_text(errors='replace')}") from error
        return machine

    def install(self, sandboxctl: Path) -> None:
        """Installs the program and both units, where the release archive puts them."""
        stripped = self.directory / "sandboxctl"
        subprocess.run(["strip", "-o", stripped, sandboxctl], check=True)
        self.root.run("install /dev/stdin /usr/local/bin/sandboxctl", stripped.read_bytes())
        stripped.unlink()
        for scope in ["system", "user"]:
            path = f"/usr/local/lib/systemd/{scope}/sandboxctl.service"
            self.root.run(f"install -D -m 644 /dev/stdin {path}", UNIT.read_bytes())

    def add_user(self, name: str) -> None:
        """Adds an ordinary user who has subordinate IDs and may use sudo."""
        self.root.run(f"useradd --create-home --shell /bin/bash --groups sudo {name}")

    def login(self, user: str, wrapper: str = "") -> Shell:
        """Logs in over ssh, until the shell is closed. `wrapper` is a command that runs the shell."""
        free = f"""
            for port in {{1..{PORTS - 1}}}; do
              if true </dev/virtio-ports/port$port; then echo port$port; exit; fi
            done
            false
        """
        port = self.root.run(free)
        shell = Shell(self.directory / port)
        # The first reply shows that the guest has seen the connection, without which the port would read as ended.
        self.root.run("true")
        command = shlex.quote(f"exec {wrapper} vm-agent")
        self.root.run(f"ssh {user}@localhost {command} <>/dev/virtio-ports/{port} >&0 2>/dev/console &")
        shell.run("true")
        return shell

    def stop(self) -> None:
        self.root.close()
        os.kill(int((self.directory / "pid").read_text()), signal.SIGTERM)
        wait_until(lambda: not (self.directory / "pid").exists(), "QEMU exits")
