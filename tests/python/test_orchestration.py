"""The parts of the client that a harness builds on, beyond running one command."""

import io
import socket
import subprocess
import urllib.request
from contextlib import closing

import pytest
import sandboxctl
from conftest import configure, ctl, eventually, facts, write_tree
from sandboxctl import errors


def test_ranges_and_many_files_are_read_and_written():
    with sandboxctl.connect().create() as box:
        files = {f"d{index % 7}/é{index}": bytes([index % 256]) * (index % 300) for index in range(2500)}
        files["large"] = bytes(range(256)) * 20_000
        box.write_files(files)
        assert box.read_files(list(files)) == list(files.values())
        assert box.read_file("large", offset=70_000, length=100_000) == files["large"][70_000:170_000]
        assert box.read_file("large", offset=1 << 40) == box.read_file("large", length=0) == b""

        failures = box.write_files({"first": "1", "d0": "", "d1": files["large"], "last": "2"}, check=False)
        assert {path: type(error) for path, error in failures.items()} == dict.fromkeys(
            ["d0", "d1"], errors.IsADirectory
        )
        first, absent, last = box.read_files(["first", "absent", "last"])
        assert (first, type(absent), last) == (b"1", errors.FileNotFound, b"2")
        box.write_files({f"full/{index}": bytes(4096) for index in range(2000)})
        assert len(box.write_files({f"first/{'x' * 2000}{index}": "" for index in range(1024)}, check=False)) == 1024
        assert "write_files" in ctl("log", box.id)


def test_files_are_paged_edited_and_searched_without_approval():
    with sandboxctl.connect().create() as box:
        box.write_files({"a/one.txt": "\ufeffone\r\ntwo\r\nthree\r\n", "b.py": "two()\n", ".ignore": "b.py"})
        lines = box.read_lines("a/one.txt", skip=1, limit=1)
        assert (lines.text, lines.total_lines) == ("two\r\n", 3)
        assert box.edit_file("a/one.txt", "one\ntwo", "1\ntwo") == 1
        assert box.read_file("a/one.txt") == "\ufeff1\r\ntwo\r\nthree\r\n".encode()
        assert box.find_files("*.txt").paths == ["/workspace/a/one.txt"]
        assert box.search_files("tw.").matches == [sandboxctl.Match("/workspace/a/one.txt", 2, "two")]
        assert box.search_files("tw.").omissions.ignored.count == 1
        assert box.search_files("two", include_ignored=True, limit=1).truncated


def test_a_download_goes_into_an_empty_directory_and_no_other(tmp_path):
    for name in ["tree", "file"]:
        (tmp_path / name).mkdir()
    with sandboxctl.connect().create() as box:
        box.write_files({"d/a": "a", "d/e/b": "b"})
        box.download("d", tmp_path / "tree")
        box.download("d/a", tmp_path / "file")
        with pytest.raises(errors.AlreadyExists):
            box.download("d", tmp_path / "tree")
    assert sorted(path.name for path in (tmp_path / "tree").rglob("*")) == ["a", "b", "e"]
    assert (tmp_path / "file/a").read_text() == "a"


def test_another_client_finds_a_background_process_with_all_its_output():
    with sandboxctl.connect().create() as box:
        assert box.exec("echo 1; echo 2 >&2; echo 3", merge_output=True).stdout == "1\n2\n3\n"
        started = box.start("echo first; read line; echo $line >&2; exit 4")
        assert started.read(wait=60) == b"first\n"

        again = sandboxctl.connect().get(box.name)
        assert [(found.id, found.running) for found in again.processes()] == [(started.id, True)]
        found = again.process(started.id)
        with pytest.raises(errors.TimedOut) as caught:
            found.wait(timeout=0.05)
        found.write("second\n")
        result = found.wait()
        assert (caught.value.stdout, result.stdout, result.exit_status) == ("first\n", "second\n", 4)
        assert box.start(["cat"], stdin=False).wait().ok
        with pytest.raises(errors.NotFound):
            again.process("p999")


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_timeout_or_a_cancellation_can_spare_daemons(is_cancelled):
    script = "setsid sh -c 'echo >/tmp/up; exec sleep 1111' & sleep 2222 & until [ -e /tmp/up ]; do :; done; echo; wait"
    with sandboxctl.connect().create() as box:
        if is_cancelled:
            with closing(box.stream(script, spare_daemons=True)) as events:
                next(events)
        else:
            assert box.exec(script, timeout=2, spare_daemons=True).timed_out

        def running():
            return box.exec("cat /proc/[0-9]*/cmdline").stdout

        eventually(lambda: "2222" not in running())
        assert "1111" in running()
        eventually(box.processes)[0].kill()
        assert "1111" not in running()


def test_forks_have_names_and_labels_and_a_snapshot_object_starts_a_sandbox():
    client = sandboxctl.connect()
    with client.create(labels={"run": "1"}, group="team") as box:
        box.write_file("file", "saved")
        forks = box.forks(2, name="try", labels={"depth": "1"})
        assert [info.name for info in client.sandboxes({"run": "1", "depth": "1"})] == ["try-1", "try-2"]
        snapshot = box.snapshot()
        with client.create(snapshot=snapshot) as copy:
            assert copy.read_file("file") == b"saved"
            assert {info.id for info in client.sandboxes(group="team")} == {box.id, *(fork.id for fork in forks)}
        client.remove_snapshot(snapshot)
        box.update(mode="read_only", ttl=3600, allow_hosts=["example.com"])
        assert (box.info().mode, list(box.info().allow_hosts)) == ("read_only", ["example.com"])
        assert box.usage().disk_used_bytes > 0


def test_a_project_is_copied_without_its_credentials_and_its_patch_applies(tmp_path):
    project = write_tree(tmp_path / "project", {"a.txt": "old\n", ".gitignore": "built\n", "built": ""})
    git = ["git", "-C", project, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        subprocess.run([*git, *command], check=True)
    (project / ".env").write_text("KEY=value")
    client = sandboxctl.connect()
    with pytest.warns(UserWarning, match=r"Withheld from the sandbox: \.env"):
        box = client.create(copy=project)
    assert [entry.name for entry in box.list_files()] == [".git", ".gitignore", "a.txt"]
    box.write_files({"a.txt": "new\n", "b.bin": b"\0\xff"})
    subprocess.run([*git, "apply"], input=box.diff(), check=True)
    assert ((project / "a.txt").read_text(), (project / "b.bin").read_bytes()) == ("new\n", b"\0\xff")
    (project / ".env").rename(tmp_path / ".env")
    first = client.create(copy=project, idempotency_key="key")
    first.write_file("a.txt", "work")
    with client.create(copy=project, idempotency_key="key") as again:
        assert again.read_file("a.txt") == b"work"
    (tmp_path / ".env").rename(project / ".env")
    box.copy(project, "second", share=[".env"])
    assert box.read_file("second/.env") == b"KEY=value"
    box.remove()
    with pytest.raises(errors.SetupError, match="absent"):
        client.create(copy=tmp_path / "absent")
    assert facts("ls") == []


def test_a_port_is_forwarded_until_it_is_closed_and_as_root_not_for_other_users():
    with sandboxctl.connect().create() as box:
        box.write_file("page", b"x" * 3_000_000)
        server = box.start("/usr/bin/python3 -m http.server 8000")
        eventually(lambda: b"Serving" in server.read(wait=1))
        with box.forward(8000) as forward:
            assert urllib.request.urlopen(f"{forward.url}/page").read() == b"x" * 3_000_000
            curl = ["/usr/bin/curl", "--silent", "--noproxy", "*", "--head", forward.url]
            assert subprocess.run(curl, user=65534, capture_output=True, check=False).stdout == b""
            with box.forward(8000, any_user=True) as open_forward:
                assert b"200" in subprocess.check_output([*curl[:-1], open_forward.url], user=65534)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((forward.host, forward.port))


def test_an_orchestrator_narrows_the_network_and_cannot_widen_it(home, serve, web):
    host = f"host.sandbox.internal:{web}"
    configure(home, f"network = {{ allow_private = ['{host}'], ask = true }}")
    client = sandboxctl.connect(serve(), token=ctl("token", "create"))
    with client:
        box = client.create(only_hosts=[])
        assert not box.exec(["curl", "--fail", f"http://{host}/"], timeout=60).ok
        for hosts, is_reached in [([host], True), (["example.com"], False), (None, True), ([], False)]:
            box.restrict_hosts(hosts)
            for proxy_options in [[], ["--noproxy", "*"]]:
                result = box.exec(["curl", "--fail", *proxy_options, f"http://{host}/"], timeout=60)
                assert (result.stdout == "reached", result.timed_out) == (is_reached, False), hosts
        assert "only_hosts" in result.refusals[0]
        assert not box.fork().exec(["curl", "--fail", f"http://{host}/"]).ok
        ctl("update", box.id, "--reload")
        ctl("stop", "--now")
        assert not sandboxctl.connect().get(box.id).exec(["curl", "--fail", f"http://{host}/"]).ok


def test_default_hosts_apply_only_to_an_operator_whose_profile_has_no_network(home, serve):
    configure(home, "[profile.strict]\nnetwork.allow = ['example.com']")
    orchestrator = sandboxctl.connect(serve(), token=ctl("token", "create"))
    operator = sandboxctl.connect()
    for client, profile, expected in [
        (operator, None, ["*"]),
        (operator, "strict", ["example.com"]),
        (orchestrator, None, []),
    ]:
        with client.create(profile=profile, default_hosts=["*"]) as box:
            assert list(box.info().allow_hosts) == expected
            operator.get(box.id).reload()
            assert list(box.info().allow_hosts) == expected
    with operator.create(default_hosts=["*"]) as box:
        configure(home, "network.allow = []")
        box.reload()
        assert list(box.info().allow_hosts) == []


def test_a_directory_crosses_as_an_archive():
    with sandboxctl.connect().create() as box:
        box.exec("mkdir -p a/b; echo text >a/b/c; ln -s /etc a/link").check()
        archive = io.BytesIO()
        box.download_archive("a", archive)
        box.upload_archive(io.BytesIO(archive.getvalue()), "z")
        assert box.exec("cat z/b/c; readlink z/link").stdout == "text\n/etc\n"
