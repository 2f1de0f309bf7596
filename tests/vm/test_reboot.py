from machine import wait_until
from sandboxes import assert_limits_bind, create_both


def test_slow_a_reboot_waits_for_no_sandbox_and_keeps_files_and_limits(machine, user, root):
    root_shell = root.login()
    root_shell.run("systemctl enable --now sandboxctl")
    owned = {root: create_both(machine, root_shell), user: create_both(machine, user.login())}

    machine.root.run("systemd-run --quiet --on-active 1 --timer-property AccuracySec=1ms systemctl reboot")
    wait_until(lambda: b"reboot: Restarting system" in machine.console.read_bytes(), "the machine restarts")

    for account, sandboxes in owned.items():
        account.disconnect()
        shell = account.login()
        for sandbox in sandboxes:
            sandbox.restart(shell)
        assert_limits_bind(shell, sandboxes)
    assert machine.root.run("systemctl is-active sandboxctl") == "active"
    # systemd logs this after it has waited 90 seconds for a process that ignores SIGTERM.
    assert "timed out" not in machine.root.run("journalctl --boot -1 --identifier systemd")
    # Its last wait comes after the journal has stopped.
    assert b"Waiting for process" not in machine.console.read_bytes()
