"""The docker backend on rootless Podman."""

import json

import pytest
from sandboxes import BUSY_LOOP, IMAGE, Sandbox


@pytest.fixture
def shell(user):
    shell = user.login("env DOCKER_HOST=unix://$XDG_RUNTIME_DIR/podman/podman.sock")
    shell.run(f"systemctl --user start podman.socket; podman import --quiet /srv/busybox.tar {IMAGE}")
    return shell


def create(machine, shell, options=""):
    return Sandbox(machine, shell, "podman", f"--backend docker --image {IMAGE} {options}")


def test_slow_a_memory_limit_allows_no_swap(machine, shell):
    sandbox = create(machine, shell, "--memory 64MiB")
    sandbox.cgroup_with("memory.swap.max", "0")
    sandbox.assert_hog_is_killed(shell)


def test_slow_a_cpu_limit_throttles(machine, shell):
    sandbox = create(machine, shell, "--cpus 0.2")
    throttled = sandbox.throttled_periods()
    sandbox.exec(shell, BUSY_LOOP)
    assert sandbox.throttled_periods() > throttled


def test_slow_removing_a_snapshot_removes_its_image(machine, shell):
    images = shell.run("podman images --all --quiet")
    sandbox = create(machine, shell)
    shell.run(f"sandboxctl snapshot create {sandbox.name} --name saved")
    assert shell.run("podman images --all --quiet") != images
    shell.run("sandboxctl snapshot rm saved")
    assert json.loads(shell.run("sandboxctl snapshot ls --json")) == []
    assert shell.run("podman images --all --quiet") == images


def test_slow_removing_a_fork_removes_its_container_and_its_image(machine, shell):
    sandbox = create(machine, shell)
    list_objects = "podman ps --all --quiet; podman images --all --quiet"
    objects = shell.run(list_objects)
    shell.run(f"sandboxctl fork {sandbox.name} --name fork")
    assert shell.run("sandboxctl exec fork -- cat kept") == sandbox.name
    shell.run("sandboxctl rm fork")
    assert shell.run(list_objects) == objects
    assert sandbox.is_running()
