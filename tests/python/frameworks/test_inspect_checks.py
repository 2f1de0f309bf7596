"""Inspect's own conformance checks, for the local operator and for an orchestrator of a remote controller."""

import pytest
import pytest_asyncio
from conftest import configure, ctl, own_controller, start_server, write_tree
from inspect_ai.util._sandbox.self_check import *
from sandboxctl.inspect_ai import SandboxctlEnvironment

pytestmark = pytest.mark.asyncio(loop_scope="module")

BASE = "sandboxd-test/debian:2"
# The checks of permissions need a default user who is not root.
DOCKERFILE = f"FROM {BASE}\nENTRYPOINT []\nUSER app\nWORKDIR /home/app\n"


@pytest.fixture(scope="module", params=["operator", "orchestrator", "slow_docker"])
def home(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inspect")
    with own_controller(directory) as folder, pytest.MonkeyPatch.context() as patch:
        backend = "docker" if request.param == "slow_docker" else "local"
        configure(folder, f"sandbox = {{ backend = '{backend}', images = ['{BASE}'] }}\nbuilds = true\nusers = ['*']")
        url = start_server(directory)
        if backend == "local":
            ctl("image", "import", BASE)
        if request.param == "orchestrator":
            (directory / "token").write_text(ctl("token", "create"))
            patch.setenv("SANDBOXCTL_URL", url)
            patch.setenv("SANDBOXCTL_TOKEN_FILE", str(directory / "token"))
        yield folder


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def sandbox_env(home):
    dockerfile = str(write_tree(home.parent / "task", {"Dockerfile": DOCKERFILE}) / "Dockerfile")
    await SandboxctlEnvironment.task_init("checks", dockerfile)
    environment = (await SandboxctlEnvironment.sample_init("checks", dockerfile, {}))["default"]
    yield environment
    await SandboxctlEnvironment.task_cleanup("checks", dockerfile, True)
