"""Jobs through Harbor's own command. The slow tests compare the scores with those of Harbor's Docker environment."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import busybox_context, configure, ctl, facts, write_tree

TASKS = Path(__file__).parent / "harbor_tasks"
OURS = "sandboxctl.harbor:SandboxctlEnvironment"


@pytest.fixture(autouse=True)
def quiet(monkeypatch, tmp_path):
    monkeypatch.setenv("HARBOR_TELEMETRY", "0")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")


def run_job(directory, path, agent, *options, environment=OURS):
    """Returns the reward and the type of the exception for each task."""
    harbor = Path(sys.executable).with_name("harbor")
    arguments = ["--path", path, "--agent", agent, "--env", environment, "--jobs-dir", directory, "--job-name", agent]
    subprocess.run([harbor, "run", "--quiet", "--yes", *arguments, *options], capture_output=True, check=True)
    results = {}
    for file in directory.glob(f"{agent}/*/result.json"):
        trial = json.loads(file.read_text())
        reward = trial["verifier_result"] and trial["verifier_result"]["rewards"]["reward"]
        results[trial["task_name"]] = (reward, (trial["exception_info"] or {}).get("exception_type"))
    return results


def assert_scores(directory, names, *options, environment=OURS):
    options = [*options, *(f"--include-task-name={name}" for name in names)]
    expected = {name: (1, "AgentTimeoutError" if name == "timeout" else None) for name in names}
    assert run_job(directory, TASKS, "oracle", *options, environment=environment) == expected
    assert run_job(directory, TASKS, "nop", *options, environment=environment) == dict.fromkeys(names, (0, None))
    assert facts("ls") == []


def test_the_oracle_scores_1_and_no_agent_0_on_images_from_docker(tmp_path):
    ctl("image", "import", "sandboxd-test/bootstrap:2")
    assert_scores(tmp_path, ["apt", "memory", "timeout"], "--ek", "backend=local")


@pytest.mark.parametrize("backend", ["local", "docker", "harbors_own"])
def test_slow_every_task_scores_the_same_as_on_harbors_docker_environment(tmp_path, backend):
    names = [task.name for task in TASKS.iterdir()]
    if backend == "harbors_own":
        assert_scores(tmp_path, names, environment="docker")
        return
    if backend == "local":
        for image in ["bootstrap", "postgres"]:
            ctl("image", "import", f"sandboxd-test/{image}:2")
    assert_scores(tmp_path, names, "--ek", f"backend={backend}")


def write_task(directory, toml, solve, test, files=None):
    busybox_context(directory / "environment")
    scripts = {
        "solution/solve.sh": f"#!/bin/sh\n{solve}\n",
        "tests/test.sh": f"#!/bin/sh\nif {test} >/dev/null; then echo 1; else echo 0; fi >/logs/verifier/reward.txt\n",
    }
    write_tree(directory, {"task.toml": toml, "instruction.md": "Go", **scripts, **(files or {})})


def test_network_policies_sidecars_and_refusals_with_an_orchestrators_token(tmp_path, home, serve, web, monkeypatch):
    configure(
        home,
        f"""builds = true
groups = true
users = ['root']
sandbox.backend = 'local'
network.allow_private = ['host.sandbox.internal:{web}']""",
    )
    url = serve()
    monkeypatch.setenv("SANDBOXCTL_TOKEN_FILE", str(write_tree(tmp_path, {"token": ctl("token", "create")}) / "token"))
    monkeypatch.setenv("SANDBOXCTL_URL", url)
    tasks = tmp_path / "tasks"
    fetch = f"wget -qO- http://host.sandbox.internal:{web}/"
    write_task(
        tasks / "phases",
        '[agent]\nnetwork_mode = "no-network"',
        f"{fetch} >/agent; true",
        f"[ -e /agent ] && [ ! -s /agent ] && {fetch}",
    )
    write_task(
        tasks / "allowlist",
        '[environment]\nnetwork_mode = "allowlist"\nallowed_hosts = ["example.com"]',
        "true",
        f"! {fetch}",
    )
    compose = """services:
  main:
    depends_on: {web: {condition: service_healthy}}
    volumes: ["${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}"]
  web:
    build: .
    command: sh -c 'test -e /ran || { touch /ran; exit 1; }; echo evidence >/tmp/page; httpd -f -p 80 -h /tmp'
    restart: on-failure
    healthcheck: {test: wget -q 127.0.0.1/page, interval: 100ms, retries: 600}
"""
    write_task(
        tasks / "sidecar",
        'artifacts = [{ source = "/tmp/page", service = "web" }]',
        "wget -q web/page; ln -s /etc/passwd /logs/agent/leak; mkdir /logs/agent/bin; ln -s ../oracle.txt /logs/agent/bin/alias; ln -s ../../leak /logs/agent/bin/up",
        "grep evidence /page",
        {"environment/docker-compose.yaml": compose},
    )
    write_task(
        tasks / "greedy",
        "",
        "true",
        "true",
        {"environment/docker-compose.yaml": "services: {main: {volumes: ['/etc:/in:ro']}}"},
    )
    write_task(tasks / "keyed", "", "true", "true", {"environment/.env": "KEY=value"})
    crashing = "services: {web: {build: ., command: sh -c 'sleep 0.1; exit 3'}}"
    write_task(tasks / "crash", "", "true", "true", {"environment/docker-compose.yaml": crashing})
    daemon = "setsid sleep 1111 >/dev/null 2>&1 & sleep 2222"
    write_task(tasks / "daemon", "[agent]\ntimeout_sec = 3", daemon, "ps | grep '[s]leep 1111'")
    write_task(tasks / "broken", "", "true", "true", {"environment/Dockerfile": "FROM scratch\nCOPY absent /"})

    assert run_job(tmp_path, tasks, "oracle") == {
        "phases": (1, None),
        "allowlist": (1, None),
        "sidecar": (1, None),
        "greedy": (None, "ComposeError"),
        "keyed": (None, "SetupError"),
        "crash": (None, "ServiceFailed"),
        "daemon": (1, "AgentTimeoutError"),
        "broken": (None, "SandboxBuildFailedError"),
    }
    (trial,) = tmp_path.glob("oracle/sidecar*")
    assert next(trial.glob("artifacts/**/page")).read_text() == "evidence\n"
    assert sorted(path.name for path in (trial / "agent").rglob("*")) == ["alias", "bin", "oracle.txt"]
    assert facts("ls") == []
