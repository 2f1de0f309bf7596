"""Builds, and the users of an image, for an operator and for an orchestrator."""

import io
import json
import subprocess
import uuid

import pytest
import sandboxctl
from conftest import busybox_context, configure, ctl, write_tree
from sandboxctl import errors

BACKENDS = ["local", "docker"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_file_calls_as_root_and_as_other_users_have_those_users_permissions(tmp_path, home, backend):
    configure(home, f"sandbox.backend = '{backend}'")
    client = sandboxctl.connect()
    groups = "RUN echo staff:x:50:other >>/etc/group && echo other:x:1001:1001::/tmp:/bin/sh >>/etc/passwd\nUSER app\n"
    image = client.build_image(busybox_context(tmp_path / "image", groups))
    with client.create(image=image) as box:
        box.exec("mkdir -m 770 /staff && chgrp staff /staff && echo x >/staff/file", user="root").check()
        local = write_tree(tmp_path / "tree", {"file": "x"})
        calls = [
            lambda user: box.read_file("/staff/file", user=user),
            lambda user: box.read_lines("/staff/file", user=user),
            lambda user: box.list_files("/staff", user=user),
            lambda user: box.download("/staff", tmp_path / f"copy-{user}", user=user),
            lambda user: box.write_file(f"/staff/{user}-one", "x", user=user),
            lambda user: box.edit_file(f"/staff/{user}-one", "x", "y", user=user),
            lambda user: box.write_files({f"/staff/{user}-many/file": "x"}, user=user),
            lambda user: box.upload(local, f"/staff/{user}-tree", user=user),
        ]
        # The sandbox's own user follows each other one, so a thread that kept the wrong user would show.
        for call in calls:
            for user in ["root", "", "other", "", "other:app"]:
                if user in ("root", "other"):
                    call(user)
                else:
                    with pytest.raises(errors.FileAccessDenied):
                        call(user)
        owners = box.exec("find /staff/other-* | xargs stat -c %U:%g | sort -u", user="root").stdout
        assert owners == "other:1001\n"
        assert [type(box.read_files(["/staff/file"], user=user)[0]) for user in ["other", ""]] == [
            bytes,
            errors.FileAccessDenied,
        ]
        box.write_file("~/mine", "x", user="root")
        assert box.exec("cat mine /root/mine", cwd="~", user="root").stdout == "xx"


def test_an_orchestrator_names_only_the_profiles_users_even_as_root(tmp_path, home, serve):
    profile = "sandbox = { backend = 'local', image = 'small' }\n"
    configure(home, profile + "users = ['app']")
    url = serve()
    sandboxctl.connect().build_image(busybox_context(tmp_path / "image"), tag="small")
    client = sandboxctl.connect(url, token=ctl("token", "create"))
    with client.create(user="app") as box:
        assert box.exec("id -u", user="app").stdout == "1000\n"
        for user in ["root", "0", "app:root"]:
            for attempt in [
                lambda user: client.create(user=user),
                lambda user: box.exec("true", user=user),
                lambda user: box.read_file("/etc/passwd", user=user),
                lambda user: box.read_files(["/etc/passwd"], user=user),
                lambda user: box.read_lines("/etc/passwd", user=user),
                lambda user: box.list_files("/", user=user),
                lambda user: box.write_file("file", "", user=user),
                lambda user: box.write_files({"file": ""}, user=user),
                lambda user: box.edit_file("/etc/passwd", "app", "x", user=user),
                lambda user: box.upload(__file__, "file", user=user),
                lambda user: box.download("/etc", tmp_path / "copy", user=user),
            ]:
                with pytest.raises(errors.UserNotAllowed, match="`users`"):
                    attempt(user)
        configure(home, profile + "users = ['root']")
        assert list(sandboxctl.connect().get(box.id).reload().changed) == ["users"]
        assert box.exec("id -u", user="root").stdout == "0\n"
        with pytest.raises(errors.UserNotAllowed):
            box.exec("true", user="app")


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_orchestrator_builds_within_its_profile_even_as_root(tmp_path, home, serve, backend):
    base = f"sandboxd-test/built-base:{uuid.uuid4().hex}"
    profiles = f"""sandbox = {{ backend = '{backend}', images = ['{base}'] }}
builds = true
[profile.plain]
sandbox.backend = '{backend}'
[profile.theirs]
builds = true
teams = ['other']
[profile.small]
builds = true
sandbox = {{ backend = 'local', disk = '1MiB' }}
[profile.cluster]
builds = true
sandbox.backend = 'kubernetes'"""
    configure(home, profiles)
    url = serve()
    ctl("image", "build", str(busybox_context(tmp_path / "base")), "--tag", base, "--backend", backend)
    client = sandboxctl.connect(url, token=ctl("token", "create"))
    dockerfile = (
        f'FROM {base}\r\nARG WORD\r\nCOPY . /app/\r\nRUN echo $WORD | tee /word\r\nWORKDIR /app\r\nCMD ["x"]\r\n'
    )
    context = write_tree(
        tmp_path / "app", {"Dockerfile": "\ufeff" + dockerfile, ".dockerignore": "big", "big": "", ".env": "K=v"}
    )

    log = []
    with pytest.warns(UserWarning, match=r"\.env"):
        image = client.build_image(context, build_args={"WORD": "café"}, on_output=log.append)
    assert "café\n" in b"".join(log).decode()
    (context / ".env").unlink()
    assert client.build_image(context, build_args={"WORD": "café"}) == image
    with client.create(image=image) as box:
        assert box.exec("cat /word; ls -A").stdout == "café\n.dockerignore\nDockerfile\n"
        assert (box.image_config["Cmd"], box.image_config["WorkingDir"], box.info().backend) == (["x"], "/app", backend)

    for options in [{"tag": base}, {"allow_hosts": ["*"]}, {"pull": True}, {"profile": "plain"}, {"profile": "theirs"}]:
        with pytest.raises(errors.PermissionDenied):
            client.build_image(context, **options)
    with pytest.raises(errors.PermissionDenied):
        client.create(image=image, profile="plain")
    with pytest.raises(errors.PermissionDenied):
        client.create(image=sandboxctl.connect().build_image(context))
    with pytest.raises(errors.LimitExceeded, match="context"):
        client.build_image(
            write_tree(tmp_path / "big", {"Dockerfile": "FROM scratch", "a": bytes(2 << 20)}), profile="small"
        )
    if backend == "docker":
        of_one_team = sandboxctl.connect(url, token=ctl("token", "create", "--role", "operator", "--team", "other"))
        with pytest.raises(errors.PermissionDenied, match="tag in the engine"):
            of_one_team.build_image(context, tag=base)
    with pytest.raises(errors.PrebuiltOnly):
        client.build_image(context, profile="cluster")
    for text in ["FROM example.com/other", f"FROM {base}\nCOPY --from=example.com/other /a /a"]:
        with pytest.raises(errors.PermissionDenied, match="example.com/other"):
            client.build_image(write_tree(context, {"Dockerfile": text}))
    for text in ["RUN echo why; false", "COPY absent /", "NONSENSE"]:
        with pytest.raises(errors.BuildFailed) as caught:
            client.build_image(write_tree(context, {"Dockerfile": f"FROM {base}\n{text}"}))
        assert caught.value.caused_by_task and ("\nwhy\n" in caught.value.stdout) == ("why" in text)


def test_an_empty_entrypoint_clears_that_of_the_base(tmp_path):
    client = sandboxctl.connect()
    context = busybox_context(tmp_path / "image", 'ENTRYPOINT ["false"]\nentrypoint [ ]\n')
    with client.create(image=client.build_image(context, backend="local"), backend="local") as box:
        assert box.image_config["Entrypoint"] == []


def test_images_are_listed_exported_imported_and_removed(tmp_path):
    client = sandboxctl.connect()
    assert client.build_image(busybox_context(tmp_path / "image"), tag="first", backend="local") == "first"
    archive = io.BytesIO()
    client.export_image("first", archive)
    assert client.import_images(io.BytesIO(archive.getvalue()), tag="second") == ["second:latest"]
    client.remove_image("first")
    assert [image.name for image in client.images()] == ["second:latest"]
    assert client.prune_images(all=True) == ["second:latest"]
    with pytest.raises(errors.InvalidInput):
        client.pull_image("Not A Name")


def check(image, *options):
    ran = subprocess.run(
        ["sandboxctl", "image", "check", image, "--backend", "local", "--json", *options],
        capture_output=True,
        check=False,
    )
    return ran.returncode, {row["check"]: row for row in json.loads(ran.stdout)["checks"]}


def test_image_check_runs_commands_and_says_that_bash_is_missing(tmp_path):
    image = sandboxctl.connect().build_image(busybox_context(tmp_path / "image"), backend="local")
    status, rows = check(image, "--run", "test -e /bin/busybox")
    assert (status, rows["run test -e /bin/busybox"]["result"], rows["bash"]["result"]) == (0, "ok", "ok")
    assert "has no bash" in rows["bash"]["detail"]
    status, rows = check(image, "--run", "seq 100; exit 7", "--run", "true")
    assert (status, rows["run true"]["result"], rows["run seq 100; exit 7"]["result"]) == (1, "ok", "failed")
    assert "100\n[exit code 7]" in rows["run seq 100; exit 7"]["detail"]


def test_image_check_as_root_reports_an_unwritable_workdir_once(tmp_path):
    context = busybox_context(tmp_path / "image", "WORKDIR /app\nRUN touch file\nUSER app\n")
    status, rows = check(sandboxctl.connect().build_image(context, backend="local"))
    assert (status, [name for name, row in rows.items() if row["result"] == "failed"]) == (1, ["write"])
    assert "can be written" in rows["edit"]["detail"]
