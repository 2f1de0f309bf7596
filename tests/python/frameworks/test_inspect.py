"""Evaluations through Inspect's own command."""

import subprocess
import sys

import pytest
from conftest import busybox_context, configure, ctl, facts, write_tree
from inspect_ai.log import read_eval_log

TASK = """
import os, signal
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def run():
    async def solve(state, generate):
        {body}
        return state
    return solve

@task
def example():
    samples = [Sample(input="", files={{"given.txt": f"file {{i}}"}}, metadata={{"word": f"w{{i}}"}}) for i in range({count})]
    return Task(dataset=samples, solver=run(), sandbox={sandbox})
"""


@pytest.fixture(autouse=True)
def on_local(monkeypatch, home, tmp_path):
    configure(home, "sandbox.backend = 'local'")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def inspect(directory, *arguments):
    command = [sys.executable, "-m", "inspect_ai._cli.main", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)


def evaluate(directory, body, *options, count=1, sandbox="'docker'"):
    """Runs a task that was written for Docker. Returns the log, or the command's output if there is none."""
    (directory / "task.py").write_text(TASK.format(body=body, count=count, sandbox=sandbox))
    ran = inspect(
        directory, "eval", "task.py", "--sandbox", "sandboxctl", "--model", "none", "--display", "plain", *options
    )
    logs = list(directory.glob("logs/*.eval"))
    log = read_eval_log(logs[0]) if logs else None
    return log if log and log.status != "started" else ran.stdout + ran.stderr


def outputs(directory, script, *options, **task):
    body = f"state.metadata['out'] = (await sandbox().exec(['sh', '-c', {script!r}])).stdout"
    log = evaluate(directory, body, *options, **task)
    assert getattr(log, "status", log) == "success", getattr(log, "error", log)
    return [sample.metadata["out"] for sample in log.samples]


def history(tool):
    return [entry for entry in facts("log") if entry["tool"] == tool]


def test_a_dockerfile_is_built_once_and_has_no_network(tmp_path, home, web):
    configure(home, f"sandbox.backend = 'local'\nnetwork.allow_private = ['host.sandbox.internal:{web}']")
    fetch = f"wget -qO- http://host.sandbox.internal:{web}/"
    task = busybox_context(tmp_path / "task", f"RUN {fetch} >/built\n")
    found = outputs(task, f"cat /built given.txt; pwd; {fetch}", count=6)
    assert found == [f"reachedfile {index}/\n" for index in range(6)]
    assert (len(history("image_build")), facts("ls")) == (1, [])


COMPOSE = """
services:
  db:
    build: {context: ., dockerfile: db.Dockerfile}
    environment: {WORD: "${SAMPLE_METADATA_WORD}"}
    depends_on: {setup: {condition: service_completed_successfully}}
    volumes: ["./pages:/pages:ro", "data:/data"]
    mem_limit: 256m
    shm_size: 64m
  setup:
    image: shared-name
    command: sleep 0.2
  agent:
    x-default: true
    build: .
    image: shared-name
    user: app
    working_dir: /home/app/work
    entrypoint: [sh, -c]
    command: ["wget -qO /tmp/at-start http://db:8000/word; touch /tmp/up; sleep 4321"]
    healthcheck: {test: [CMD, test, -e, /tmp/up], interval: 100ms, retries: 600}
    depends_on: {db: {condition: service_healthy}}
  alone:
    image: shared-name
    network_mode: none
    command: httpd -f -p 8000
networks: {default: {internal: true}}
volumes: {data: }
"""
DATABASE = """ENTRYPOINT ["sh", "-c"]
CMD ["sleep 0.3; echo $WORD >/pages/word; ls -d /data >/pages/data; exec httpd -f -p 8000 -h /pages"]
HEALTHCHECK --interval=100ms --retries=600 CMD wget -q -O /dev/null http://127.0.0.1:8000/word
"""


@pytest.mark.parametrize("backend", ["local", "slow_docker"])
def test_compose_services_start_in_order_and_each_sample_has_its_own(tmp_path, home, serve, monkeypatch, backend):
    configure(
        home, f"sandbox.backend = '{backend.removeprefix('slow_')}'\nbuilds = true\ngroups = true\nusers = ['app']"
    )
    task = busybox_context(tmp_path / "task")
    files = {
        "compose.yaml": COMPOSE,
        "db.Dockerfile": (task / "Dockerfile").read_text() + DATABASE,
        "pages/page": "page",
    }
    write_tree(task, files)
    url = serve()
    monkeypatch.setenv("SANDBOXCTL_TOKEN_FILE", str(write_tree(tmp_path, {"token": ctl("token", "create")}) / "token"))
    monkeypatch.setenv("SANDBOXCTL_URL", url)

    script = "cat /tmp/at-start; wget -qO- db:8000/data db:8000/page; whoami; pwd; wget -qO- alone:8000/etc/passwd"
    assert outputs(task, script, count=3) == [f"w{index}\n/data\npageapp\n/home/app/work\n" for index in range(3)]
    assert facts("ls") == []


@pytest.mark.parametrize(
    ("service", "said"),
    [
        ("privileged: true", "services.default.privileged"),
        (
            "command: sh -c 'echo broken; exit 3', healthcheck: {test: 'false'}",
            "exited with 3. Its output ends with 'broken",
        ),
        ("healthcheck: {test: 'echo ill; false', interval: 10ms}", "unhealthy"),
    ],
)
def test_a_task_that_cannot_start_says_why_and_leaves_nothing(tmp_path, service, said):
    task = write_tree(
        busybox_context(tmp_path / "task"), {"compose.yaml": f"services: {{default: {{build: ., {service}}}}}"}
    )
    log = evaluate(task, "pass")
    message = " ".join(log.split()) if isinstance(log, str) else log.error.message.replace("\\", "")
    assert said in message
    assert facts("ls") == []


def test_a_lost_controller_fails_the_sample_and_a_kept_sandbox_is_cleaned_up_later(tmp_path):
    task = busybox_context(tmp_path / "task")
    assert outputs(task, "echo kept", "--no-sandbox-cleanup") == ["kept\n"]
    (kept,) = facts("ls")
    other = ctl("create")
    assert kept.get("lease_ms") is None and kept["id"] in inspect(task, "sandbox", "cleanup", "sandboxctl").stdout
    assert [info["id"] for info in facts("ls")] == [other]

    next(task.glob("logs/*.eval")).unlink()
    kill = f"lambda _: os.kill({facts('status')['pid']}, signal.SIGKILL)"
    body = (
        "from sandboxctl.inspect_ai import SandboxctlEnvironment as E; import functools; own = sandbox().as_type(E); "
        f"own.sandbox.exec = functools.partial(own.sandbox.exec, on_output={kill}); "
        "await sandbox().exec(['sh', '-c', 'echo; sleep 4321'])"
    )
    assert "lost during the command" in evaluate(task, body).samples[0].error.message
