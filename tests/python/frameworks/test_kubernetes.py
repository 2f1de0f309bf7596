"""The providers on a cluster, where images must be prebuilt. `tests/run full` runs this under `tests/cluster`."""

import os
import subprocess

import pytest
import sandboxctl
from conftest import configure, facts, write_tree
from sandboxctl import errors
from sandboxctl.deepagents import SandboxctlBackend
from sandboxctl.inspect_ai import SandboxctlEnvironment
from sandboxctl.openai_agents import SandboxctlClient, SandboxctlOptions
from test_harbor import quiet, run_job, write_task  # noqa: F401

pytestmark = pytest.mark.skipif("KUBECONFIG_ADMIN" not in os.environ, reason="needs tests/cluster")

IMAGE = "sandboxd-test/busybox:2"


@pytest.fixture(autouse=True)
def on_the_cluster(home):
    # The test cluster's network plugin enforces no policy, so this rule keeps its pods apart instead.
    subprocess.run(["iptables", "-A", "FORWARD", "-p", "tcp", "--syn", "-j", "DROP"], check=True)
    configure(home, "sandbox = { backend = 'kubernetes', kubernetes.allow_root = true }")


async def test_inspect_runs_prebuilt_services_and_refuses_what_it_cannot_know(tmp_path):
    compose = f"""services:
  default: {{image: '{IMAGE}', build: ., command: tail -f /dev/null, depends_on: {{web: {{condition: service_healthy}}}}}}
  web:
    image: '{IMAGE}'
    entrypoint: [sh, -c, 'echo page >/tmp/page; httpd -f -p 8000 -h /tmp']
    healthcheck: {{test: 'wget -qO- localhost:8000/page', interval: 200ms, retries: 300}}
"""
    files = {
        "compose.yaml": compose,
        "Dockerfile": "FROM scratch",
        "bare.yaml": f"services: {{default: {{image: '{IMAGE}'}}}}",
    }
    write_tree(tmp_path, files)
    environments = await SandboxctlEnvironment.sample_init("task", str(tmp_path / "compose.yaml"), {})
    assert (await environments["default"].exec(["wget", "-qO-", "web:8000/page"])).stdout == "page\n"
    with pytest.raises(errors.SetupError, match="prebuilt"):
        await SandboxctlEnvironment.task_init("task", str(tmp_path / "Dockerfile"))
    with pytest.raises(errors.ComposeError, match="needs `entrypoint`"):
        await SandboxctlEnvironment.sample_init("task", str(tmp_path / "bare.yaml"), {})
    await SandboxctlEnvironment.task_cleanup("task", None, True)
    assert facts("ls") == []


def test_harbor_runs_a_prebuilt_image(tmp_path):
    write_task(tmp_path / "task", f'[environment]\ndocker_image = "{IMAGE}"', "touch solved", "test -e solved")
    assert run_job(tmp_path, tmp_path / "task", "oracle") == {"task": (1, None)}


async def test_the_agent_frameworks_run_commands():
    client = SandboxctlClient()
    async with await client.create(options=SandboxctlOptions(image=IMAGE)) as session:
        assert (await session.exec("echo text >file")).ok()
        backend = SandboxctlBackend(sandboxctl.connect().get(session.state.sandbox_id))
        assert [match["path"] for match in backend.grep("text").matches] == ["/workspace/file"]
    await client.delete(session)
