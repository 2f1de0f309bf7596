"""The Python client. The blocking one is generated from the other, so most cases run on one of the two."""

import asyncio
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sandboxctl
import sandboxctl.aio
from conftest import ctl, eventually, facts, kill_controller
from sandboxctl import errors

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_usage_is_reported_for_a_command_and_on_request_for_the_sandbox():
    with sandboxctl.connect().create() as box:
        result = box.exec("dd if=/dev/zero of=/dev/null bs=64M count=4").check()
        assert result.cpu_time_ms > 0 and 63 << 20 < result.peak_memory_bytes < 80 << 20
        assert not box.info().HasField("cpu_time_ms")
        total = box.info(usage=True)
        assert total.cpu_time_ms >= result.cpu_time_ms and total.peak_memory_bytes > 63 << 20
        assert box.exec("kill -9 $PPID; sleep 4321").cpu_time_ms is None


def test_commands_give_their_output_and_how_they_ended():
    with sandboxctl.connect().create(env={"A": "é"}) as box:
        result = box.exec("echo $A $B; printf '\\377' >&2; exit 3", env={"B": "b"})
        assert (result.stdout, result.stderr_bytes, result.exit_code, result.ok) == ("é b\n", b"\xff", 3, False)
        with pytest.raises(errors.CommandFailed, match="exited with 3"):
            result.check()
        assert box.exec(["echo", "$A; true"]).check().stdout == "$A; true\n"
        assert box.exec(["sleep", "600"], timeout=0.0001).timed_out
        data = random.Random(1).randbytes(5_000_000)
        assert box.exec(["cat"], input=data).stdout_bytes == data
        assert box.exec(["true"], input=data).ok
        long = box.exec("printf first; head -c 67108865 /dev/zero; printf last")
        assert (long.dropped_bytes, long.stdout_bytes.replace(b"\0", b"")) == (10, b"firstlast")

        events = box.stream("echo first; sleep 4321")
        assert next(events) == sandboxctl.Output("stdout", b"first\n")
        events.close()
        eventually(lambda: "4321" not in box.exec("cat /proc/[0-9]*/cmdline").stdout)

        job = box.start("read line; echo got $line")
        job.write("it\n")
        assert job.read(wait=60) == b"got it\n"
        assert eventually(lambda: job.read(wait=1) or job.exit).ok
    assert facts("ls") == []


def test_files_and_folders_cross_byte_for_byte(tmp_path):
    source = tmp_path / "source"
    (source / "deep/empty").mkdir(parents=True)
    (source / "café 1.txt").write_bytes(b"\xef\xbb\xbfa\r\n\xe9")
    (source / "café 1.txt").chmod(0o750)
    os.link(source / "café 1.txt", source / "deep/twin")
    (source / "link").symlink_to("/etc/passwd")
    os.mkfifo(source / "pipe")
    with sandboxctl.connect().create() as box:
        for place in ["made/here", ".", "/workspace", "/tmp/"]:
            box.upload(source, place)
            assert box.read_file(f"{place}/deep/twin") == b"\xef\xbb\xbfa\r\n\xe9"
        box.upload(source / "café 1.txt", "renamed")
        box.write_file(Path("new/empty"), "")
        with pytest.raises(errors.InvalidInput):
            box.upload(source / "café 1.txt", "folder/")
        with pytest.raises(errors.SandboxError, match="directory"):
            box.write_file("folder/", "text")
        with pytest.raises(TypeError):
            box.write_file("nothing", None)
        assert [entry.name for entry in box.list_files()] == ["café 1.txt", "deep", "link", "made", "new", "renamed"]

        for place, copy in [("made/here", tmp_path / "one"), (".", tmp_path / "new/two")]:
            box.download(place, copy)
            assert (copy / "café 1.txt").stat().st_mode & 0o777 == 0o750
            assert os.readlink(copy / "link") == "/etc/passwd" and (copy / "deep/empty").is_dir()
        box.write_file(f"long/{'n' * 200}", "name")
        box.download("long", tmp_path / "long")
        assert (tmp_path / "long" / ("n" * 200)).read_text() == "name"
        box.download("new/empty", tmp_path / "one/deep/twin")
        assert (tmp_path / "one/deep/twin").read_bytes() == b""
        with pytest.raises(errors.AlreadyExists):
            box.download("deep", source)


def test_tools_are_listed_called_and_approved():
    client = sandboxctl.connect()
    with client.create() as box:
        for kind in ["mcp", "openai", "anthropic"]:
            assert box.tools(format=kind) == json.loads(ctl("tools", "--format", kind))
        box.write_file("file", "x\n")
        assert box.call("grep", pattern="x").text == "file:1:x\n"
        assert isinstance(box.call("read", '{"path": "absent"}').error, errors.NotFound)
        assert box.call("bash", {"command": "true", "wait": False}).error.reason == "invalid_input"
        assert (
            box.call("bash", command="env echo yes", on_approval=lambda asked: "echo yes" in asked.detail).text
            == "yes\n"
        )
        denied = box.call("bash", command="rm file", on_approval=lambda _: "keep it")
        assert denied.status == "denied" and "keep it" in denied.text

        pending = box.call("bash", command="cat file", wait=False)
        assert (pending.status, [asked.call_id for asked in client.approvals()]) == ("pending", [pending.call_id])
        assert "cat file" in client.approval(pending.call_id).detail
        client.approve(pending.call_id)
        assert client.result(pending.call_id).text == "x\n"
        with pytest.raises(ZeroDivisionError):
            box.call("bash", command="date", on_approval=lambda _: 1 / 0)
        eventually(lambda: client.approvals() == [])


def test_errors_have_a_type_and_say_whether_to_try_again(serve, monkeypatch):
    url = serve()
    client = sandboxctl.connect(url, token=ctl("token", "create"))
    with client.create(name="a") as box:
        for kind, attempt in [
            (errors.AlreadyExists, lambda: client.create(name="a")),
            (errors.PermissionDenied, lambda: client.create(mode="allow_all")),
            (errors.SetupError, lambda: client.create(profile="absent")),
            (errors.NotFound, lambda: box.exec(["absent"])),
            (errors.NotFound, lambda: box.read_file("absent")),
            (errors.Unauthorized, lambda: sandboxctl.connect(url, token="wrong")),
            (errors.SetupError, lambda: sandboxctl.connect("http://example.com:1", token="secret")),
            (errors.SetupError, lambda: sandboxctl.connect(token="secret")),
            (errors.Paused, lambda: box.pause() or box.exec("true")),
        ]:
            with pytest.raises(kind) as caught:
                attempt()
            copy = pickle.loads(pickle.dumps(caught.value))
            assert (copy.retryable, copy.reason, str(copy)) == (False, caught.value.reason, str(caught.value))
    ctl("stop")
    with pytest.raises(errors.Unavailable) as caught:
        sandboxctl.connect(url, token="any")
    assert caught.value.retryable


def test_tls_with_a_private_authority(serve, tmp_path, monkeypatch):
    certificate, key, token = (str(tmp_path / name) for name in ["certificate", "key", "token"])
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    own = ["-addext", "basicConstraints=CA:FALSE", "-out", certificate, "-keyout", key]
    subprocess.run(["openssl", "req", *options.split(), *own], check=True, capture_output=True)
    url = serve("--tls-cert", certificate, "--tls-key", key)
    Path(token).write_text(ctl("token", "create") + "\r\n", "utf-8-sig")
    with pytest.raises(errors.Disconnected):
        sandboxctl.connect(url, token_file=token)
    with monkeypatch.context() as changed:
        for name, value in {"URL": url, "TOKEN_FILE": token, "CA_FILE": certificate}.items():
            changed.setenv(f"SANDBOXCTL_{name}", value)
        with sandboxctl.connect().create() as box:
            assert ctl("exec", box.id, "echo", "both") == "both"


def test_a_script_that_is_killed_leaks_nothing_and_one_that_lives_loses_nothing():
    script = """import sandboxctl
client = sandboxctl.connect()
client.create(lease=7).fork(lease=7)
client.create(name="kept", lease=7).keep()
print(flush=True)
input()"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        ctl("create", "--name", "unrenewed", "--lease", "9s")
        eventually(lambda: facts("inspect", "unrenewed")["state"] == "stopped")
        assert len(running()) == 3
        child.kill()
    eventually(lambda: running() == ["kept"])


def running():
    return [sandbox["name"] for sandbox in facts("ls") if sandbox["state"] == "running"]


@pytest.mark.parametrize("hindrance", ["suspended", "holds the GIL"])
@pytest.mark.parametrize("next_step", ["box.exec('true').check()", "box.write_file('a', '')", "box.call('ls')"])
def test_a_script_that_cannot_renew_its_lease_for_a_while_finds_its_files_again(hindrance, next_step):
    # PyDLL keeps the GIL during a call. With so long an interval, the main thread then runs before the renewing one.
    script = f"""import ctypes, sandboxctl, sys
box = sandboxctl.connect().create(lease=3)
box.write_file("file", "work")
print(flush=True)
sys.setswitchinterval(100)
ctypes.{"CDLL" if hindrance == "suspended" else "PyDLL"}(None).getchar()
{next_step}
print(box.read_file("file").decode())"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        if hindrance == "suspended":
            child.send_signal(signal.SIGSTOP)
        eventually(lambda: not running())
        child.send_signal(signal.SIGCONT)
        assert child.communicate(b"\n")[0] == b"work\n"


def test_the_ended_lease_of_another_is_named_and_can_be_taken_over(home):
    (home / "config.toml").write_text("max_sandboxes = 1")
    client = sandboxctl.connect()
    box = client.get(ctl("create", "--lease", "2s"))
    eventually(lambda: box.info().lease_ended)
    for use in [lambda: box.exec("true"), lambda: box.call("ls"), lambda: box.read_file("a")]:
        with pytest.raises(errors.LeaseEnded, match="lease"):
            use()
    with client.create(), pytest.raises(errors.LeaseEnded, match="max_sandboxes"):
        box.renew()
    box.renew()
    first = box.info().expires_ms
    eventually(lambda: box.info().expires_ms > first)
    assert box.exec("echo back").stdout == "back\n"
    client.close()


def test_a_sandbox_over_its_disk_limit_is_stopped_and_says_why():
    with sandboxctl.connect().create(disk=8 << 20) as box:
        assert box.info().disk == 8 << 20
        with pytest.raises(errors.OutcomeUnknown, match="over its disk limit"):
            box.exec("head -c 9000000 /dev/zero >large; sleep 60")
        assert box.exec("rm large && echo gone").stdout == "gone\n"


def test_reload_applies_the_profile_and_warns_of_what_it_cannot(home):
    with sandboxctl.connect().create(mode="allow_all") as box:
        (home / "config.toml").write_text("[profile.default]\npermissions.deny = ['bash']\nsandbox.pids = 99")
        with pytest.warns(match="sandbox.pids"):
            assert box.reload().changed == ["permissions.deny"]
        assert box.call("bash", command="true").status == "denied"


def test_a_call_and_the_events_go_on_with_the_next_controller():
    client = sandboxctl.connect()
    with client.create() as box, ThreadPoolExecutor() as threads:
        events = client.events(after=0)
        assert next(events).entry.tool == "create"
        call = threads.submit(box.call, "bash", command="echo >>runs; wc -l <runs")
        [waiting] = eventually(client.approvals)
        kill_controller()
        client.approve(waiting.call_id)
        assert call.result().text == "1\n"
        assert next(event for event in events if event.entry.status == "ok").entry.call_id == waiting.call_id


def test_a_call_is_undone_and_rules_are_added(home):
    (home / "config.toml").write_text("profile.default.sandbox.checkpoints = 2")
    with sandboxctl.connect() as client, client.create(mode="allow_sandbox") as box:
        box.call("bash", command="echo good >file")
        bad = box.call("bash", command="rm file")
        assert box.info().checkpoints[-1] == bad.call_id
        box.rollback(before=bad.call_id)
        assert box.read_file("file") == b"good\n"

        box.update(deny=["bash(rm *)"])
        assert box.call("bash", command="rm file").status == "denied"
        assert "allow_sandbox" in box.instructions() and "Denied: bash(rm *)" in box.instructions()


def test_a_leased_snapshot_serves_rollbacks_until_its_client_is_closed():
    client = sandboxctl.connect()
    with client.create() as box:
        box.write_file("file", "good")
        leased = box.snapshot(labels={"run": "1"}, lease=4)
        box.snapshot("brief", ttl=6)
        box.write_file("file", "bad")
        eventually(lambda: len(client.snapshots()) < 2)
        box.rollback(leased)
        assert box.read_file("file") == b"good"
    [listed] = client.snapshots({"run": "1"})
    assert (listed.id, listed.size_bytes > 0, client.snapshots({"run": "2"})) == (leased.id, True, [])
    client.close()
    eventually(lambda: not facts("snapshot", "ls"))


@pytest.mark.anyio
async def test_with_asyncio_a_cancelled_task_ends_its_call_and_a_blocked_loop_keeps_its_lease(tmp_path):
    async def approve(_):
        return True

    async with await sandboxctl.aio.connect() as client, await client.create(lease=7) as box:
        time.sleep(8)  # noqa: ASYNC251
        await box.write_file("a/file", "content")
        await box.download("a", tmp_path / "a")
        await box.upload(tmp_path / "a", "b")
        assert (await box.exec("cat - b/file", input="my ")).stdout == "my content"
        snapshot = await box.snapshot()
        async with await client.create(snapshot=snapshot.id) as later:
            assert await later.read_file("b/file") == b"content"

        async def runs():
            return "4321" in (await box.exec("cat /proc/[0-9]*/cmdline")).stdout

        for work in [box.exec("sleep 4321"), box.call("bash", command="sleep 4321", on_approval=approve)]:
            task = asyncio.create_task(work)
            while not await runs():
                assert not task.done()
            task.cancel()
            async with asyncio.timeout(90):
                while await runs():
                    pass


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["many.py"], "64 of 64 passed"),
        (["best_of_n.py"], "passes 5 of 5 tests: larger() { echo $(($1 > $2 ? $1 : $2)); }"),
        (["tree_search.py"], "Found in 5 steps: double, add 3, double, double, add 3"),
        pytest.param(["many.py", *["sandboxd-test/busybox:2"] * 8], "8 of 8 passed", id="docker_many"),
        pytest.param(["best_of_n.py", "sandboxd-test/busybox:2"], "passes 5 of 5", id="docker_best_of_n"),
    ],
)
def test_the_examples_run_and_leave_nothing(command, said):
    ran = subprocess.run([sys.executable, *command], cwd=EXAMPLES, capture_output=True, text=True, check=False)
    assert (ran.returncode, said in ran.stdout, facts("ls")) == (0, True, []), ran.stdout + ran.stderr


def test_calls_wait_for_a_controller_that_is_away_and_a_verdict_is_never_guessed():
    with sandboxctl.connect() as client, client.create() as box:
        box.write_file("a", "text")
        for read, expected in [(lambda: box.read_file("a"), b"text"), (client.approvals, [])]:
            kill_controller()
            assert read() == expected
        with pytest.raises(TypeError, match="not int"):
            box.call("bash", command="touch b", on_approval=lambda _: 1)
        with pytest.raises(errors.Cancelled, match="TTL"):
            for _ in box.stream("echo started; sleep 4321"):
                ctl("update", box.id, "--ttl", "1s")


def test_the_examples_of_the_page_run_as_typed(home, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/guides/python.md").read_text()
    first, approving = [part.split("```")[0] for part in page.split("```python\n")[1:]]
    (home / "config.toml").write_text("profile.default.sandbox.toolchains = ['python']")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/test_x.py").write_text("def test_x(): pass")
    monkeypatch.chdir(tmp_path)
    exec(first.replace('image="sandboxd/python"', ""), {"patch": ""})  # noqa: S102
    printed = capsys.readouterr().out
    assert printed.startswith("0 ") and "1 passed" in printed and "def test_x" in printed
    with sandboxctl.connect().create() as box:
        assert eval(approving, {"box": box}).status == "ok"
