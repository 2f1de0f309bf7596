"""Every command that `doctor` prints works when pasted, and fixes what it is printed for."""

import json
import re

import pytest

# A command stands in backticks, or runs to the end of its line from the line's start or from a colon.
COMMAND = re.compile(
    r"`([^`]+)`|(?:^|: )\s*((?:sudo|export|loginctl|systemctl|systemd-run|sandboxctl) .*)", re.MULTILINE
)
LOCAL_CHECKS = {"local", "local --image", "local --memory", "local --cpus", "local --disk", "local network"}


def doctor(shell, first=""):
    """Runs `doctor` after the script FIRST, and returns the findings by check."""
    result = shell.attempt(f"{{ :\n{first}\n}} >&2\nsandboxctl doctor --json")
    assert result.stdout, f"`{first}` failed: {result.stderr}"
    return {finding["check"]: finding for finding in json.loads(result.stdout)}


def passed(findings):
    return {check for check, finding in findings.items() if finding["ok"]}


def paste_fixes(shell, findings):
    """Runs the commands in all findings, and returns the checks that had any."""
    commands = {}
    for check, finding in findings.items():
        text = f"{finding['detail']}\n{finding['fix'] or ''}"
        if found := [quoted or bare for quoted, bare in COMMAND.findall(text)]:
            commands[check] = "\n".join(found)
    after = doctor(shell, "\n".join(commands.values()))
    assert passed(after) >= passed(findings) | set(commands), f"after {commands}: {after}"
    return set(commands)


def test_over_ssh_everything_local_works_and_the_fixes_turn_on_lingering(user):
    shell = user.login()
    findings = doctor(shell)
    assert passed(findings) >= LOCAL_CHECKS, findings
    paste_fixes(shell, findings)
    assert shell.run(f"loginctl show-user --value --property Linger {user.name}") == "yes"


def test_slow_the_fixes_work_in_a_terminal(account):
    terminal = account.open_terminal("terminal")
    findings = doctor(terminal)
    assert passed(findings) >= LOCAL_CHECKS, findings
    paste_fixes(terminal, findings)


@pytest.mark.parametrize("setting", ["user.max_user_namespaces", "kernel.unprivileged_userns_clone"])
def test_slow_the_fix_turns_on_user_namespaces(request, machine, user, setting):
    before = machine.root.run(f"sysctl --values {setting}; sysctl --quiet {setting}=0")
    request.addfinalizer(lambda: machine.root.run(f"sysctl {setting}={before}"))
    shell = user.login()
    findings = doctor(shell)
    assert "local" not in passed(findings)
    assert "local" in paste_fixes(shell, findings)
