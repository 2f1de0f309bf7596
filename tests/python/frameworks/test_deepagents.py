"""deepagents' own suite, and a real agent in an image that has no Python."""

import pytest
import sandboxctl
from conftest import busybox_context, own_controller
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_tests.integration_tests import SandboxIntegrationTests
from sandboxctl import errors
from sandboxctl.deepagents import SandboxctlBackend

CONTRADICT_THE_PROTOCOL = {
    "test_write_existing_file_fails": "`write` overwrites a file",
    **dict.fromkeys(
        [
            "test_glob",
            "test_glob_basic_pattern",
            "test_glob_hidden_files_explicitly",
            "test_glob_with_character_class",
            "test_glob_with_directories",
            "test_glob_with_question_mark",
        ],
        "`glob` returns absolute paths",
    ),
}
"""Tests that expect the opposite of what deepagents' own protocol specifies."""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with own_controller(tmp_path_factory.mktemp("deepagents")) as folder:
        yield folder


class TestTheStandardSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @staticmethod
    def sandbox(home):
        with sandboxctl.connect().create(env={"PATH": "/tmp/bin:/usr/bin:/bin"}) as box:
            # Two of the tests run `python`.
            box.exec("mkdir /tmp/bin && ln -s /usr/bin/python3 /tmp/bin/python").check()
            yield SandboxctlBackend(box)

    @pytest.fixture(autouse=True)
    def expect_known_failures(self, request):
        if reason := CONTRADICT_THE_PROTOCOL.get(request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, *_, **__):
        return self


@pytest.fixture
def backend(home, tmp_path):
    client = sandboxctl.connect()
    with client.create(image=client.build_image(busybox_context(tmp_path), backend="local"), backend="local") as box:
        yield SandboxctlBackend(box)


async def test_an_agent_uses_every_file_tool_in_an_image_without_python(backend):
    path = "/workspace/src/a.py"
    calls = [
        ("write_file", {"file_path": path, "content": "one\r\ntwo\r\n"}, "a.py"),
        ("edit_file", {"file_path": path, "old_string": "one\ntwo", "new_string": "1\ntwo"}, "1 instance"),
        ("read_file", {"file_path": path, "offset": 1}, "two"),
        ("ls", {"path": "/workspace/src"}, path),
        ("glob", {"pattern": "*.py", "path": "/workspace"}, path),
        ("grep", {"pattern": "two", "path": "/workspace"}, path),
        ("execute", {"command": f"command -v python3 || wc -c <{path}"}, "8\n"),
    ]
    messages = [AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}]) for name, args, _ in calls]
    agent = create_deep_agent(model=ScriptedModel(messages=iter([*messages, AIMessage("Done")])), backend=backend)
    state = await agent.ainvoke({"messages": [{"role": "user", "content": "Go"}]})
    results = [message.text for message in state["messages"] if isinstance(message, ToolMessage)]
    for (name, _, expected), result in zip(calls, results, strict=True):
        assert expected in result and "Error" not in result, name


def test_globs_follow_deepagents_rules_and_give_absolute_paths(backend):
    names = ["top.py", "src/app/main.py", ".github/ci.yml", ".env", "a1.txt", "b1.txt", "ignored.log"]
    backend.sandbox.write_files({**dict.fromkeys(names, "text"), ".ignore": "*.log"})
    for pattern, expected in {
        "*.py": ["src/app/main.py", "top.py"],
        "/*.py": ["top.py"],
        "src/**/*.py": ["src/app/main.py"],
        "*.yml": [".github/ci.yml"],
        "**/*.yml": [],
        ".env": [".env"],
        "[!a]?.{txt,md}": ["b1.txt"],
        "*.log": ["ignored.log"],
    }.items():
        paths = [f"/workspace/{name}" for name in expected]
        assert [info["path"] for info in backend.glob(pattern).matches] == paths, pattern
        assert [match["path"] for match in backend.grep("text", glob=pattern).matches] == paths, pattern
    limited = backend.grep("text", max_count=2)
    assert (len(limited.matches), limited.truncated) == (2, True)
    backend.sandbox.exec("ln -s /workspace/src /tmp/link").check()
    assert [info["path"] for info in backend.glob("app/*.py", "/tmp/link").matches] == ["/tmp/link/app/main.py"]


def test_only_the_agents_own_mistakes_go_to_the_model(backend):
    assert backend.read("/absent").error == "File '/absent': file_not_found"
    assert "/absent" in backend.grep("x", "/absent").error and "/absent" in backend.glob("*", "/absent").error
    assert backend.execute("sleep 4321", timeout=1).exit_code == 124
    backend.sandbox.remove()
    for call in [lambda: backend.read("/absent"), lambda: backend.execute("true"), lambda: backend.ls("/")]:
        with pytest.raises(errors.SandboxNotFound):
            call()
