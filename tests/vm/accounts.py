"""The ways in which a user comes and goes."""

import json

from machine import wait_until

# logind stops a user's service manager 10 seconds after the last session. Nothing signals that it has decided not to.
MANAGER_STOP_SECONDS = 14


class Account:
    def __init__(self, machine, name):
        self.machine = machine
        self.name = name
        self.uid = machine.root.run(f"id -u {name}")
        self.shells = []

    def login(self, wrapper=""):
        self.shells.append(self.machine.login(self.name, wrapper))
        return self.shells[-1]

    def open_terminal(self, name):
        """Starts a shell in the scope NAME of the user's service manager, as a desktop does for a terminal."""
        return self.login(f"systemd-run --quiet --user --scope --unit {name}")

    def disconnect(self):
        while self.shells:
            self.shells.pop().close()
        wait_until(lambda: not self.machine.root.succeeds(f"pgrep -f '^sshd-session: {self.name}'"), "ssh has ended")

    def logout(self):
        """Ends every login, and waits for as long as systemd takes to react."""
        self.disconnect()
        self.machine.root.run(f"sleep {MANAGER_STOP_SECONDS}")
        wait_until(lambda: self.manager_state() != "deactivating", "the user's service manager has stopped")

    def manager_state(self):
        return self.machine.root.run(f"systemctl show --value --property ActiveState user@{self.uid}.service")

    def end_processes(self):
        self.disconnect()
        self.machine.root.attempt(f"""
            loginctl disable-linger {self.name}
            echo 1 >/sys/fs/cgroup/user.slice/user-{self.uid}.slice/cgroup.kill
            systemctl stop user-{self.uid}.slice
        """)


def controller_pid(shell):
    return json.loads(shell.run("sandboxctl status --json"))["pid"]
