"""Uploads and downloads over files that are already there."""

import os
import sqlite3
from contextlib import closing

import pytest
import sandboxctl
from sandboxctl import errors


def mode(path):
    return path.stat().st_mode & 0o7777


def test_a_read_only_file_is_not_replaced_in_either_direction(tmp_path):
    source, locked = tmp_path / "source", tmp_path / "locked"
    source.mkdir()
    for name in ["a", "locked", "z"]:
        (source / name).write_text("new")
    locked.write_text("old")
    locked.chmod(0o444)
    with sandboxctl.connect().create() as box:
        box.upload(locked, "locked")
        box.write_file("other", "new")

        for upload in [(source, "."), (source / "a", "locked")]:
            with pytest.raises(errors.PermissionDenied, match="read-only"):
                box.upload(*upload)
        with pytest.raises(errors.PermissionDenied, match="read-only"):
            box.download("other", locked)
        box.upload(locked, "locked")
        box.download("locked", locked)

        assert [(entry.name, entry.mode) for entry in box.list_files()][:1] == [("locked", 0o444)]
        assert (len(box.list_files()), box.read_file("locked")) == (2, b"old")
        assert (locked.read_text(), mode(locked)) == ("old", 0o444)
        assert not list(tmp_path.glob(".sandboxctl-*"))


@pytest.mark.parametrize(
    ("old", "new", "result"), [(0o664, 0o600, 0o664), (0o755, 0o644, 0o755), (0o640, 0o777, 0o750)]
)
def test_a_downloaded_file_takes_the_mode_of_the_one_that_it_replaces(tmp_path, old, new, result):
    file = tmp_path / "file"
    file.write_text("old")
    file.chmod(old)
    with sandboxctl.connect().create() as box:
        box.exec(f"printf new >file; chmod {new:o} file").check()
        box.download("file", file)
    assert (file.read_text(), mode(file)) == ("new", result)


def test_splitting_a_hard_link_warns(tmp_path):
    file = tmp_path / "file"
    file.write_text("host")
    os.link(file, tmp_path / "twin")
    with sandboxctl.connect().create() as box:
        box.exec("printf old >a; ln a b; ln a c").check()
        with pytest.warns(UserWarning, match="hard links.*'b'"):
            box.upload(file, "b")
        with pytest.warns(UserWarning, match="hard links.*'c'"):
            box.write_file("c", "new")
        with pytest.warns(UserWarning, match="hard links.*file"):
            box.download("a", file)
    assert (file.read_text(), (tmp_path / "twin").read_text()) == ("old", "host")


def test_a_call_that_the_history_lacks_warns(home):
    with sandboxctl.connect().create() as box:
        box.write_file("file", "content")
        with closing(sqlite3.connect(home / "state/state.db", timeout=60)) as store:
            store.execute("CREATE TRIGGER refuse BEFORE INSERT ON calls BEGIN SELECT RAISE(FAIL, 'made-up'); END")
        with pytest.warns(UserWarning, match="history cannot be written"):
            assert box.exec("cat file").stdout == "content"
        with pytest.warns(UserWarning, match="history cannot be written"):
            assert box.read_file("file") == b"content"
