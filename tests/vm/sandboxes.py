"""Sandboxes in the machine, and checks that the kernel enforces their limits."""

import itertools
import json
import shlex
from pathlib import PurePosixPath

IMAGE = "localhost/busybox"
LIMITS = "--memory 64MiB --cpus 0.2"
BUSY_LOOP = "i=0 && while [ $i -lt 500 ]; do i=$((i + 1)); done"
CGROUP_ROOT = PurePosixPath("/sys/fs/cgroup")

numbers = itertools.count(1_000_000)


def allocate(size):
    """A command that fills SIZE bytes of memory, in Debian and in BusyBox."""
    return f"dd if=/dev/zero of=/dev/null bs={size} count=1"


class Sandbox:
    """A sandbox that holds a file and a background process. Root watches the process from outside any session."""

    def __init__(self, machine, shell, kind, options=""):
        self.root = machine.root
        number = next(numbers)
        self.name = f"{kind}-{number}"
        self.background = f"sleep {number}"
        shell.run(f"sandboxctl create --name {self.name} --label test=yes {options}")
        self.pid = self.start_background(shell, f"echo {self.name} >kept")

    def exec(self, shell, script):
        return json.loads(shell.attempt(self._command(script, "--json")).stdout)

    def start_background(self, shell, first):
        shell.run(self._command(f"{first} && {{ setsid {self.background} </dev/null >/dev/null 2>&1 & }}"))
        return self.root.run(f"for _ in {{1..300}}; do pgrep -fx '{self.background}' && exit; sleep 0.1; done; false")

    def is_running(self):
        """Whether the same background process still runs, which means that the sandbox was not restarted."""
        command_line = self.root.attempt(f"mapfile -d '' words </proc/{self.pid}/cmdline; echo ${{words[*]}}")
        return command_line.stdout == self.background

    def restart(self, shell):
        """Uses a sandbox whose processes have ended, and checks that it has kept its file."""
        assert not self.is_running()
        self.pid = self.start_background(shell, f"grep -x {self.name} kept")

    def cgroup_with(self, file, value):
        """The cgroup, at or above the background process, whose FILE holds VALUE."""
        cgroup = PurePosixPath(self.root.run(f"echo $(</proc/{self.pid}/cgroup)").replace("0::", str(CGROUP_ROOT)))
        paths = [str(path / file) for path in [cgroup, *cgroup.parents] if CGROUP_ROOT in path.parents]
        values = self.root.attempt(f"grep -sH '' {shlex.join(paths)}").stdout.splitlines()
        found = [line.removesuffix(f"/{file}:{value}") for line in values if line.endswith(f":{value}")]
        assert found, f"{self.name} is in {cgroup}, where no {file} is {value}: {values}"
        return found[0]

    def assert_limits_are_set(self):
        """Checks the limits without a controller, which could put them back."""
        assert self.is_running(), f"the processes of {self.name} have ended"
        self.cgroup_with("memory.max", str(64 << 20))
        self.cgroup_with("cpu.max", "20000 100000")

    def assert_hog_is_killed(self, shell):
        # The hog would fit if the sandbox could use as much swap as memory.
        hog = self.exec(shell, f"{allocate('8M')} && echo fits && {BUSY_LOOP} && exec {allocate('80M')}")
        assert (hog["stdout"], hog["signal"], hog["oom_killed"]) == ("fits\n", 9, True), f"{self.name}: {hog}"

    def throttled_periods(self):
        stat = self.root.run(f"echo $(<'{self.cgroup_with('cpu.max', '20000 100000')}/cpu.stat')").split()
        return int(stat[stat.index("nr_throttled") + 1])

    def _command(self, script, options=""):
        return f"sandboxctl exec {options} {self.name} -- sh -c {shlex.quote(script)}"


def create_both(machine, shell, options=LIMITS):
    """Creates a `local` sandbox without an image, and one with an image."""
    shell.run("sandboxctl image import /srv/busybox-image.tar")
    return [
        Sandbox(machine, shell, "plain", options),
        Sandbox(machine, shell, "image", f"--backend local --image {IMAGE} {options}"),
    ]


def assert_limits_are_set(sandboxes):
    for sandbox in sandboxes:
        sandbox.assert_limits_are_set()


def assert_limits_bind(shell, sandboxes):
    """Checks that each sandbox still runs the same processes, and throttles and kills a hog."""
    assert_limits_are_set(sandboxes)
    for sandbox in sandboxes:
        throttled = sandbox.throttled_periods()
        sandbox.assert_hog_is_killed(shell)
        assert sandbox.throttled_periods() > throttled, f"{sandbox.name} was not throttled"
        assert sandbox.is_running()
