"""All tests share one machine, which runs the program that SANDBOXCTL names. Each has an account to itself."""

import itertools
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("accounts", "sandboxes")

from accounts import Account
from machine import Machine

user_numbers = itertools.count()


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    sandboxctl = Path(os.environ.get("SANDBOXCTL", ""))
    if not sandboxctl.is_file():
        pytest.exit("set SANDBOXCTL to the path of sandboxctl, or use `tests/run vm`")
    machine = Machine.boot(tmp_path_factory.mktemp("vm"))
    machine.install(sandboxctl)
    yield machine
    machine.stop()


def pytest_runtest_makereport(item, call):
    """Ends the run when the machine hangs, because every later test would wait for its timeout too."""
    if call.excinfo and call.excinfo.errisinstance(OSError):
        item.session.shouldstop = "the virtual machine does not respond"


@pytest.fixture(autouse=True)
def journal(machine):
    """Prints the test's part of the journal, which pytest shows if the test fails."""
    start = machine.root.run("date +%s")
    yield
    print(machine.root.run(f"journalctl --since @{start} --no-hostname --facility daemon,user"))


@pytest.fixture
def user(machine):
    """A new ordinary user, so that no earlier session, controller or unit can hide a fault."""
    name = f"user{next(user_numbers)}"
    machine.add_user(name)
    account = Account(machine, name)
    yield account
    account.end_processes()


@pytest.fixture
def root(machine):
    account = Account(machine, "root")
    yield account
    machine.root.attempt("""
        export HOME=/root
        sandboxctl rm --label test || true
        sandboxctl stop --now || true
        systemctl disable --now --no-reload sandboxctl
    """)
    account.end_processes()


@pytest.fixture(params=["user", "root"])
def account(request):
    return request.getfixturevalue(request.param)
