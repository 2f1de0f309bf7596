"""The client's own tar writer and reader, against `tarfile` and against archives that no daemon sends."""

import io
import os
import random
import tarfile

import pytest
from sandboxctl import _pack, _staging, _tar, errors


@pytest.fixture
def home():
    """These tests need no controller."""


def unpack(data, destination, chunk_size=1 << 20):
    with _staging.receiving(destination, "top") as extractor:
        for start in range(0, len(data), chunk_size):
            extractor.feed(data[start : start + chunk_size])


def describe(root):
    found = {}
    for directory, directories, files in os.walk(os.fsencode(root)):
        for name in directories + files:
            path = os.path.join(directory, name)
            key = os.path.relpath(path, os.fsencode(root))
            if os.path.islink(path):
                found[key] = os.readlink(path)
            elif os.path.isfile(path):
                with open(path, "rb") as file:
                    found[key] = (file.read(), os.stat(path).st_mode, int(os.stat(path).st_mtime))
            else:
                found[key] = "directory"
    return found


def random_tree(rng, root):
    directories = [os.fsencode(root)]
    root.mkdir()
    for index in range(40):
        letters = rng.choice([b"a", "é".encode(), b"\xff", b" "]) * rng.choice([1, 45, 93, 94, 95, 120])
        path = os.path.join(rng.choice(directories[:6]), b"%d" % index + letters[:240])
        kind = rng.random()
        if kind < 0.2:
            os.mkdir(path)
            directories.append(path)
        elif kind < 0.35:
            os.symlink(b"../" + b"x" * rng.choice([1, 96, 97, 98, 300]), path)
        else:
            with open(path, "wb") as file:
                file.write(rng.randbytes(rng.choice([0, 1, 511, 512, 513, 300_000])))
            os.chmod(path, rng.choice([0o644, 0o755, 0o600, 0o666]))
            os.utime(path, (0, rng.randrange(1 << 33)))


@pytest.mark.parametrize("seed", range(8))
def test_archives_agree_with_tarfile_however_they_are_cut(tmp_path, seed):
    rng = random.Random(seed)
    source = tmp_path / "source"
    random_tree(rng, source)

    ours = b"".join(_pack.pack(os.fsencode(source), b"top"))
    with tarfile.open(fileobj=io.BytesIO(ours)) as archive:
        archive.extractall(tmp_path / "theirs", filter="fully_trusted")
    assert describe(tmp_path / "theirs/top") == describe(source)

    theirs = io.BytesIO()
    with tarfile.open(fileobj=theirs, mode="w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(source, rng.choice(["top", "."]))
    unpack(theirs.getvalue(), tmp_path / "ours", rng.choice([333, 512, 4097, 1 << 20]))
    assert describe(tmp_path / "ours") == describe(source)


def test_a_size_beyond_the_octal_field_is_encoded_as_gnu_tar_does():
    header = _tar.encode(_tar.FILE, b"big", 0o644, 9 << 30)
    assert tarfile.TarInfo.frombuf(header, "utf-8", "strict").size == _tar.decode(header, 0).size == 9 << 30


@pytest.mark.parametrize(
    "name", ["top/../../escaped", "/escaped", "top/link/escaped", "top/link", "other/escaped", "top/..", "top//escaped"]
)
def test_no_entry_of_an_archive_leads_out_of_its_destination(tmp_path, name):
    outside, archive = tmp_path / "outside", io.BytesIO()
    outside.mkdir()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as entries:
        for own, kind in [("top", tarfile.DIRTYPE), ("top/link", tarfile.SYMTYPE), (name, tarfile.REGTYPE)]:
            entry = tarfile.TarInfo(f"{outside}{own}" if own.startswith("/") else own)
            entry.type, entry.linkname = kind, str(outside)
            entries.addfile(entry)
    with pytest.raises(errors.InvalidInput):
        unpack(archive.getvalue(), outside / "copy")
    assert list(outside.iterdir()) == []


@pytest.mark.parametrize(
    ("kind", "size"), [(b"5", -(1 << 60)), (b"L", 1 << 30), (b"x", 0), (b"S", 0), (b"1", 0), (b"0", 1 << 20)]
)
def test_a_header_that_no_daemon_sends_or_that_is_cut_short_is_refused(tmp_path, kind, size):
    top, entry = tarfile.TarInfo("top"), tarfile.TarInfo("top/odd")
    top.type, entry.type, entry.size = tarfile.DIRTYPE, kind, size
    archive = b"".join(one.tobuf(tarfile.GNU_FORMAT) for one in [top, entry]) + bytes(2048)
    with pytest.raises((errors.InvalidInput, errors.LimitExceeded)):
        unpack(archive, tmp_path / "copy")
    assert list(tmp_path.iterdir()) == []
