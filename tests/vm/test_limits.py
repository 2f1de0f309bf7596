"""Limits hold, and sandboxes stay alive, whatever happens to the controller and the sessions around it."""

import pytest
from accounts import controller_pid
from sandboxes import assert_limits_are_set, assert_limits_bind, create_both


def restart_controller(shell, sandboxes):
    shell.run("sandboxctl stop")
    assert_limits_are_set(sandboxes)
    shell.run("sandboxctl ls")


def restart_unit(shell, sandboxes, systemctl):
    shell.run(f"{systemctl} stop sandboxctl")
    assert_limits_are_set(sandboxes)
    shell.run(f"{systemctl} start sandboxctl")


def reload_managers(shell):
    shell.run("sudo systemctl daemon-reload; systemctl --user daemon-reload")


def end_unrelated_units(shell):
    """When the last unit that uses a cgroup controller ends, systemd turns it off in the cgroups that systemd owns."""
    unit = "--quiet --wait -p CPUQuota=50% -p MemoryMax=100M true"
    shell.run(f"sudo systemd-run {unit}; systemd-run --user {unit}")


def test_limits_work_over_plain_ssh_and_outlast_the_login(machine, user):
    shell = user.login()
    sandboxes = create_both(machine, shell)
    restart_controller(shell, sandboxes)
    reload_managers(shell)
    end_unrelated_units(shell)
    user.logout()
    assert_limits_are_set(sandboxes)
    assert_limits_bind(user.login(), sandboxes)


def test_limits_outlast_the_system_unit(machine, root):
    shell = root.login()
    shell.run("systemctl start sandboxctl")
    sandboxes = create_both(machine, shell)
    restart_unit(shell, sandboxes, "systemctl")
    assert_limits_bind(shell, sandboxes)


def test_slow_closing_a_terminal_ends_neither_its_controller_nor_the_sandboxes(machine, user):
    terminal = user.open_terminal("terminal")
    sandboxes = create_both(machine, terminal)
    controller = controller_pid(terminal)
    shell = user.login()
    shell.run("systemctl --user stop terminal.scope")
    assert_limits_bind(shell, sandboxes)
    assert controller_pid(shell) == controller


@pytest.mark.parametrize(
    ("who", "place"),
    [("user", "ssh"), ("root", "ssh"), ("user", "terminal"), ("user", "unit"), ("root", "unit")],
)
def test_slow_limits_bind_after_each_event(request, machine, who, place):
    account = request.getfixturevalue(who)
    shell = account.open_terminal("terminal") if place == "terminal" else account.login()
    systemctl = "systemctl" if who == "root" else "systemctl --user"
    if place == "unit":
        shell.run(f"{systemctl} start sandboxctl")
    sandboxes = create_both(machine, shell)
    assert_limits_bind(shell, sandboxes)

    if place == "unit":
        restart_unit(shell, sandboxes, systemctl)
    else:
        restart_controller(shell, sandboxes)
    assert_limits_bind(shell, sandboxes)

    reload_managers(shell)
    assert_limits_bind(shell, sandboxes)

    end_unrelated_units(shell)
    assert_limits_bind(shell, sandboxes)


@pytest.mark.parametrize(("who", "linger"), [("user", False), ("user", True), ("root", False)])
def test_slow_limits_outlast_a_logout_with_the_controller_stopped(request, machine, who, linger):
    account = request.getfixturevalue(who)
    shell = account.login()
    if linger:
        shell.run("loginctl enable-linger")
    sandboxes = create_both(machine, shell)
    shell.run("sandboxctl stop")
    account.logout()
    assert_limits_are_set(sandboxes)
    assert_limits_bind(account.login(), sandboxes)


@pytest.mark.parametrize(
    ("who", "start"),
    [("user", "loginctl enable-linger; systemctl --user start sandboxctl"), ("root", "systemctl start sandboxctl")],
    ids=["lingering_user", "root"],
)
def test_slow_a_unit_and_its_limits_outlast_a_logout(request, machine, who, start):
    account = request.getfixturevalue(who)
    shell = account.login()
    shell.run(start)
    sandboxes = create_both(machine, shell)
    controller = controller_pid(shell)
    account.logout()
    assert_limits_are_set(sandboxes)
    shell = account.login()
    assert_limits_bind(shell, sandboxes)
    assert controller_pid(shell) == controller


def test_slow_sandboxes_that_end_with_the_user_unit_start_again_with_their_limits(machine, user):
    shell = user.login()
    shell.run("systemctl --user enable --now sandboxctl")
    sandboxes = create_both(machine, shell)
    user.logout()
    assert user.manager_state() == "inactive"
    shell = user.login()
    for sandbox in sandboxes:
        sandbox.restart(shell)
    assert_limits_bind(shell, sandboxes)


def test_slow_nothing_holds_a_session_open_once_the_sandboxes_are_gone(machine, user):
    shell = user.login()
    names = [sandbox.name for sandbox in create_both(machine, shell)]
    shell.run(f"sandboxctl rm {' '.join(names)}; sandboxctl stop")
    user.logout()
    assert user.manager_state() == "inactive"
    assert machine.root.attempt(f"pgrep -a -u {user.name}").stdout == ""
