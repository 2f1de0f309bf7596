"""A sandbox with no limit of its own cannot take the machine's memory from everything else."""

from accounts import controller_pid
from sandboxes import create_both

# `tail` keeps a line in memory until it ends.
HOG = "exec tail /dev/zero"


def test_slow_a_memory_hog_harms_neither_the_terminal_nor_the_controller_nor_another_sandbox(machine, account):
    terminal = account.open_terminal("terminal")
    sandboxes = create_both(machine, terminal, options="")
    controller = controller_pid(terminal)
    for sandbox in sandboxes:
        machine.root.run("dmesg --clear")
        hog = sandbox.exec(terminal, HOG)
        assert (hog["signal"], hog["oom_killed"]) == (9, True), hog
        # The hog ran into a cgroup's limit, and the machine itself never ran out of memory.
        assert set(machine.root.run(r"dmesg | grep -o 'constraint=\w*'").split()) == {"constraint=CONSTRAINT_MEMCG"}
        assert terminal.run("systemctl --user is-active terminal.scope") == "active"
        assert controller_pid(terminal) == controller
        assert all(other.is_running() for other in sandboxes)
