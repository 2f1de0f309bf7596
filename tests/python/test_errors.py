"""A harness must be able to tell the infrastructure's failures from its task's."""

import errno
import pickle
import socket
import subprocess
import threading
from urllib.parse import urlsplit

import pytest
import sandboxctl
from conftest import ctl, facts, kill_controller
from sandboxctl import errors


def raised(attempt):
    with pytest.raises(errors.SandboxError) as caught:
        attempt()
    error = pickle.loads(pickle.dumps(caught.value))
    return type(error), error.errno, error.caused_by_task


def test_each_cause_has_its_own_type_and_errno(tmp_path):
    client = sandboxctl.connect()
    with client.create() as box:
        box.exec("mkfifo pipe; mkdir folder; echo a a >file; echo >secret; chmod 0 secret").check()
        for attempt, kind, number in [
            (lambda: box.read_file("absent"), errors.FileNotFound, errno.ENOENT),
            (lambda: box.list_files("absent"), errors.FileNotFound, errno.ENOENT),
            (lambda: box.download("absent", tmp_path / "copy"), errors.FileNotFound, errno.ENOENT),
            (lambda: box.find_files("*", "absent"), errors.FileNotFound, errno.ENOENT),
            (lambda: box.search_files("x", "absent"), errors.FileNotFound, errno.ENOENT),
            (lambda: box.download("pipe", tmp_path / "copy"), errors.InvalidInput, errno.EINVAL),
            (lambda: box.read_file("folder"), errors.IsADirectory, errno.EISDIR),
            (lambda: box.write_file("folder", ""), errors.IsADirectory, errno.EISDIR),
            (lambda: box.write_files({"folder": ""}), errors.IsADirectory, errno.EISDIR),
            (lambda: box.read_file("file/below"), errors.NotADirectory, errno.ENOTDIR),
            (lambda: box.read_file("secret"), errors.FileAccessDenied, errno.EACCES),
            (lambda: box.exec("true", cwd="absent"), errors.WorkingDirectoryNotFound, errno.ENOENT),
            (lambda: box.exec("true", cwd="file"), errors.NotADirectory, errno.ENOTDIR),
            (lambda: box.exec(["nope"]), errors.CommandNotFound, errno.ENOENT),
            (lambda: box.exec(["./file"]), errors.NotExecutable, errno.EACCES),
            (lambda: box.exec("true", user="nobody-at-all"), errors.UnknownUser, None),
            (lambda: box.edit_file("file", "b", "c"), errors.NoMatch, None),
            (lambda: box.edit_file("file", "a", "c"), errors.SeveralMatches, None),
        ]:
            assert raised(attempt) == (kind, number, True)
        assert box.exec("nope").exit_status == errors.CommandNotFound.exit_status
        assert box.exec("./file").exit_status == errors.NotExecutable.exit_status
        assert raised(lambda: box.exec("true", user="4242")) == (errors.SingleUser, None, False)
        box.pause()
        assert raised(lambda: box.exec("true")) == (errors.Paused, None, False)
    for attempt in [lambda: box.read_file("file"), lambda: box.exec("true"), lambda: client.get(box.id), box.renew]:
        assert raised(attempt) == (errors.SandboxNotFound, None, False)


def test_filling_the_disk_limit_is_the_tasks_doing():
    with sandboxctl.connect().create(disk=8 << 20) as box:
        filling = "head -c 50000000 /dev/zero >large; sleep 4321"
        assert raised(lambda: box.exec(filling)) == (errors.DiskLimitExceeded, None, True)


def test_the_exit_status_is_always_a_number():
    with sandboxctl.connect().create() as box:
        statuses = [box.exec("exit 3"), box.exec("kill -TERM $$"), box.exec("sleep 4321", timeout=0.05)]
        assert [result.exit_status for result in statuses] == [3, 143, 124]


def test_a_command_that_outlives_the_ttl_leaves_its_output():
    with sandboxctl.connect().create() as box, pytest.raises(errors.SandboxRemoved, match="TTL") as caught:
        box.exec("echo so far >&2; sleep 4321", on_output=lambda _: box.update(ttl=0.05))
    assert (caught.value.stderr, caught.value.caused_by_task) == ("so far\n", False)
    assert isinstance(caught.value, errors.SandboxNotFound)


def test_arguments_of_the_wrong_type_are_named():
    client = sandboxctl.connect()
    with client.create() as box:
        for attempt in [lambda: client.create(env={"A": 1}), lambda: box.exec("true", env={"A": 1})]:
            with pytest.raises(TypeError, match="'A' maps to int"):
                attempt()
        with pytest.raises(TypeError, match="paths must be a list"):
            box.read_files("file")


def test_an_upload_says_what_became_of_it_when_the_controller_dies():
    class KillsTheController:
        def read(self, _size):
            kill_controller()
            return b""

    with sandboxctl.connect().create() as box:
        with pytest.raises(errors.Interrupted, match="whole upload or none") as caught:
            box.upload_archive(KillsTheController())
        assert isinstance(caught.value, errors.Disconnected) and not caught.value.retryable


def test_a_local_error_during_an_upload_is_raised_and_changes_nothing():
    class Fails:
        def read(self, _size):
            raise OSError("the disk is gone")

    with sandboxctl.connect().create() as box:
        with pytest.raises(OSError, match="the disk is gone"):
            box.upload_archive(Fails())
        assert box.list_files() == []


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["create"], "may or may not have been created"),
        (["fork", "ID"], "forks may or may not have been created"),
        (["rm", "ID"], "may or may not have been removed"),
        (["cp", __file__, "ID:"], "either the whole copy or none"),
        (["cp", "ID:.", "copy"], "nothing was copied"),
    ],
)
def test_the_cli_says_what_became_of_a_change_when_the_connection_is_lost(tmp_path, serve, command, said):
    port = urlsplit(serve()).port
    (tmp_path / "token").write_text(ctl("token", "create"))
    sandbox = ctl("create", "--name", "the-name-of-the-sandbox")

    def relay_until_the_change(listener):
        """Passes on the client's request for the status, and hangs up on its next one."""
        client, _ = listener.accept()
        with client, socket.create_connection(("127.0.0.1", port)) as server:

            def answer():
                while data := server.recv(65536):
                    client.sendall(data)

            threading.Thread(target=answer, daemon=True).start()
            while b"the-name" not in (data := client.recv(65536)):
                server.sendall(data)
            client.shutdown(socket.SHUT_RDWR)
            server.shutdown(socket.SHUT_RDWR)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay_until_the_change, args=[listener], daemon=True).start()
        arguments = [word.replace("ID", "the-name-of-the-sandbox", word.startswith("ID")) for word in command]
        arguments += ["--name", "the-name-of-another"] if command == ["create"] else []
        remote = ["--url", f"http://127.0.0.1:{listener.getsockname()[1]}", "--token-file", "token"]
        ran = subprocess.run(
            ["sandboxctl", *remote, *arguments], cwd=tmp_path, capture_output=True, text=True, check=False
        )
    assert (ran.returncode, said in ran.stderr, "hint: " in ran.stderr, "h2" in ran.stderr) == (1, True, True, False), (
        ran.stderr
    )
    assert [info["id"] for info in facts("ls")] == [sandbox]
