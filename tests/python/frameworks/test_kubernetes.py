"""The providers on a cluster, where images must be prebuilt. `tests/run full` runs this under `tests/cluster`."""

import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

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


def kubectl(*arguments):
    return subprocess.check_output(["kubectl", "--kubeconfig", os.environ["KUBECONFIG_ADMIN"], *arguments])


def enforce_policies(stopped):
    """Stands in for a network plugin, which the test cluster lacks: cuts off each pod that a policy without rules selects."""
    fenced = set()
    while not stopped.wait(0.5):
        items = json.loads(kubectl("get", "--all-namespaces", "networkpolicies,pods", "--output=json"))["items"]
        policies = [item["spec"] for item in items if item["kind"] == "NetworkPolicy"]
        selectors = [spec["podSelector"]["matchLabels"] for spec in policies if not spec.keys() & {"ingress", "egress"}]
        for pod in (item for item in items if item["kind"] == "Pod"):
            address = pod["status"].get("podIP")
            is_selected = any(selector.items() <= pod["metadata"].get("labels", {}).items() for selector in selectors)
            if address and is_selected and address not in fenced:
                fenced.add(address)
                for way in ("-s", "-d"):
                    subprocess.run(
                        ["iptables", "-A", "FORWARD", way, address, "-p", "tcp", "--syn", "-j", "DROP"], check=True
                    )


@pytest.fixture(autouse=True)
def on_the_cluster(home):
    configure(home, "sandbox = { backend = 'kubernetes', kubernetes.allow_root = true }")
    kubectl("label", "namespaces", "--all", "--overwrite", "pod-security.kubernetes.io/enforce=baseline")
    stopped = threading.Event()
    with ThreadPoolExecutor() as executor:
        enforcing = executor.submit(enforce_policies, stopped)
        yield
        stopped.set()
        enforcing.result()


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
