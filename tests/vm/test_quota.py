"""`--disk` as a project quota, with root's state on a loop device."""

import json
import re
import shlex

import pytest
from machine import wait_until
from sandboxes import IMAGE, Sandbox

MIB = 1 << 20
LIMIT = 16 * MIB
DISK = "/mnt/quota"
MKFS = {"xfs": "mkfs.xfs -q", "ext4": "mkfs.ext4 -q -O quota,project"}
OPTIONS = {"plain": "", "image": f"--backend local --image {IMAGE}"}
REFUSALS = {"xfs": "No space left on device", "ext4": "Disk quota exceeded"}

each_file_system = pytest.mark.parametrize("file_system", MKFS)
each_kind = pytest.mark.parametrize("kind", OPTIONS)


class Host:
    """Root's login, with the state on a new file system."""

    def __init__(self, machine, account, file_system, mount_options):
        self.machine = machine
        self.refusal = REFUSALS[file_system]
        machine.root.run(f"""
            truncate --size 2G {DISK}.img
            {MKFS[file_system]} {DISK}.img
            mount --mkdir -o loop,{mount_options} {DISK}.img {DISK}
        """)
        self.shell = account.login(f"env SANDBOXCTL_HOME={DISK}/home")

    def close(self):
        self.shell.attempt("sandboxctl rm --label test; sandboxctl stop --now")
        self.machine.root.run(f"umount --lazy {DISK}; rm {DISK}.img")

    def import_image(self):
        self.shell.run("sandboxctl image import /srv/busybox-image.tar")

    def options(self, kind):
        if kind == "image":
            self.import_image()
        return f"--disk {LIMIT} {OPTIONS[kind]}"

    def create_idle(self, name, kind):
        self.shell.run(f"sandboxctl create --name {name} --label test=yes {self.options(kind)}")

    def create_busy(self, kind):
        return Sandbox(self.machine, self.shell, kind, self.options(kind))

    def attempt(self, name, script):
        return self.shell.attempt(f"sandboxctl exec {name} -- sh -ec {shlex.quote(script)}")

    def run(self, name, script):
        result = self.attempt(name, script)
        assert result.code == 0, f"`{script}` in {name}: {result}"
        return result.stdout

    def assert_refused(self, name, script):
        result = self.attempt(name, script)
        assert result.code != 0 and self.refusal in result.stderr, f"`{script}` in {name}: {result}"

    def assert_fills_at(self, name, room):
        """Writes the file `fill` until that fails. A file system also needs some of the room for itself."""
        self.assert_refused(name, "dd if=/dev/zero of=fill bs=64k count=1024")
        assert room - MIB < int(self.run(name, "stat -c %s fill")) <= room

    def projects(self):
        """The hard limit of each project that has a file or a limit, in bytes."""
        report = self.machine.root.run(f"xfs_quota -x -f -c 'report -p -b -i -n -N' {DISK}")
        rows = [re.sub(r"\[.*?\]", "", line).split() for line in report.splitlines() if line]
        return {int(row[0][1:]): int(row[3]) << 10 for row in rows if row[0] != "#0" and (row[3], row[5]) != ("0", "0")}

    def mechanism(self):
        findings = json.loads(self.shell.attempt("sandboxctl doctor --json").stdout)
        return next(finding["detail"] for finding in findings if finding["check"] == "local --disk")

    def assert_stopped_by(self, name, script):
        result = self.attempt(name, f"{script}; sleep 200")
        assert "over its disk limit" in result.stderr, result


@pytest.fixture
def mount(request, machine, root):
    def mount(file_system, options="prjquota"):
        host = Host(machine, root, file_system, options)
        request.addfinalizer(host.close)
        return host

    return mount


def write(mebibytes, path):
    return f"dd if=/dev/zero of={path} bs=1M count={mebibytes}"


@each_kind
@each_file_system
def test_slow_writes_fail_at_the_limit_and_the_sandbox_goes_on(mount, file_system, kind):
    host = mount(file_system)
    sandbox = host.create_busy(kind)
    name = sandbox.name
    host.assert_refused(name, "fallocate -l 64M /tmp/reserved")
    host.run(name, "rm /tmp/reserved")
    host.assert_fills_at(name, LIMIT)

    host.run(name, "rm fill; mkdir many")
    host.assert_refused(name, "for i in $(seq 5000); do true >many/$i; done")
    assert LIMIT // 4096 - 32 < int(host.run(name, "ls many | wc -l")) < LIMIT // 4096
    host.run(name, f"rm -r many; {write(8, 'again')}")
    assert sandbox.is_running()


@each_kind
@each_file_system
def test_slow_a_sandbox_cannot_leave_its_project(mount, file_system, kind):
    host = mount(file_system)
    host.create_idle("box", kind)
    if kind == "image":
        files = "/usr/bin/chattr $(ldd /usr/bin/chattr | grep -o '/[^ ]*')"
        host.shell.run(f"tar -ch {files} | sandboxctl exec -i box -- tar -x -C /")
    host.run("box", "mkdir directory; touch fill; /usr/bin/chattr +d directory fill")
    for change in ["-P directory", "-p 0 directory", "-p 0 fill", "-P ."]:
        assert "Invalid argument" in host.attempt("box", f"/usr/bin/chattr {change}").stderr, change
    host.assert_refused("box", write(17, "directory/large"))


@each_kind
@each_file_system
def test_slow_the_files_of_a_snapshot_count_after_a_fork_and_a_rollback(mount, file_system, kind):
    host = mount(file_system)
    host.create_idle("box", kind)
    host.run("box", f"mkdir tree; {write(10, 'tree/shared')}")
    host.shell.run("sandboxctl snapshot create box --name saved; sandboxctl fork box --name fork")
    assert len(host.machine.root.run(f"find {DISK} -name shared").splitlines()) == 1, "the snapshot is a copy"
    for name in ["box", "fork"]:
        host.assert_fills_at(name, 6 * MIB)

    host.shell.run("sandboxctl rollback box saved")
    host.run("box", "test ! -e fill")
    host.assert_fills_at("box", 6 * MIB)

    host.run("fork", "rm fill; rm -r tree")
    wait_until(lambda: host.attempt("fork", "fallocate -l 8M fill").code == 0, "the quota is raised")
    host.assert_fills_at("fork", LIMIT)

    host.shell.run("sandboxctl rm box fork; sandboxctl snapshot rm saved")
    wait_until(lambda: host.projects() == {}, "all projects are released")


@each_file_system
def test_slow_small_files_within_the_quota_do_not_stop_a_sandbox(mount, file_system):
    host = mount(file_system)
    original = host.create_busy("plain")
    host.run(original.name, write(4, "shared"))
    host.shell.run(f"sandboxctl fork {original.name} --name fork")
    host.run("fork", "touch /dev/shm/running")
    # At 4 KiB each, the empty files take the sandbox over its limit even without the snapshot's file.
    host.run("fork", f"for i in $(seq 2500); do true >$i; done; {write(10, 'own')}; rm shared")
    wait_until(lambda: host.attempt("fork", "fallocate -l 4M more").code == 0, "the watchdog has raised the quota")
    host.assert_fills_at("fork", 2 * MIB)
    host.run("fork", "test -e /dev/shm/running")


@each_file_system
def test_slow_a_full_sandbox_starts_and_deletes_files(mount, file_system):
    host = mount(file_system)
    host.create_idle("box", "image")
    host.run("box", "mkdir -p a/b/c; touch a/b/c/file")
    host.assert_fills_at("box", LIMIT)
    host.shell.run("sandboxctl stop")
    host.assert_refused("box", write(1, "more"))

    # The files are now in a lower layer, and deleting them takes room in the top one.
    host.shell.run("sandboxctl snapshot create box")
    host.assert_refused("box", write(2, "more"))
    host.run("box", "rm more; rm -r a fill")
    wait_until(lambda: host.attempt("box", write(8, "more")).code == 0, "the quota is raised")


@each_file_system
def test_slow_a_chain_of_snapshots_is_merged_and_keeps_its_limit(mount, file_system):
    host = mount(file_system)
    host.create_idle("box", "plain")
    for number in range(26):
        host.run("box", f"dd if=/dev/zero of={number} bs=256k count=1")
        host.shell.run("sandboxctl snapshot rm $(sandboxctl snapshot create box)")
    wait_until(lambda: len(host.projects()) < 24, "the projects of the merged layers are released")
    host.assert_fills_at("box", LIMIT - 26 * MIB // 4)


def test_slow_each_step_of_a_build_has_a_quota(mount):
    host = mount("xfs")
    host.import_image()
    host.shell.run(f"cat >{DISK}/home/config.toml", b'[profile.default.sandbox]\ndisk = "16MiB"\n')
    steps = [f"FROM {IMAGE}", f"RUN {write(10, '/first')}", f"RUN ! {write(17, '/second')} && rm /second"]
    host.shell.run(f"mkdir {DISK}/context; cat >{DISK}/context/Dockerfile", "\n".join(steps).encode())
    host.shell.run(f"sandboxctl image build {DISK}/context --tag built")
    host.shell.run("sandboxctl create --name box --label test=yes --backend local --image built")
    assert int(host.run("box", "stat -c %s /first")) == 10 * MIB
    host.assert_fills_at("box", LIMIT)


def test_slow_the_watchdog_covers_the_hosts_file_which_is_outside_the_quota(mount):
    host = mount("xfs")
    host.create_idle("box", "image")
    host.assert_stopped_by("box", write(32, "/etc/hosts"))


@each_file_system
def test_slow_only_a_sandbox_with_a_limit_takes_a_project(mount, file_system):
    host = mount(file_system)
    host.shell.run("sandboxctl create --name unlimited --label test=yes")
    assert host.projects() == {}
    host.create_idle("box", "plain")
    assert list(host.projects().values()) == [LIMIT]
    assert host.mechanism().startswith("a project quota")


@pytest.mark.parametrize(("file_system", "options"), [("xfs", "pqnoenforce"), ("ext4", "defaults")])
def test_slow_the_watchdog_holds_the_limit_where_quotas_are_only_counted(mount, file_system, options):
    host = mount(file_system, options)
    host.create_idle("box", "plain")
    host.assert_stopped_by("box", write(32, "large"))
    assert host.mechanism().startswith("a watchdog")


def test_slow_sandboxes_stay_in_the_project_that_an_administrator_gave_the_state(mount):
    host = mount("xfs")
    host.machine.root.run(
        f"mkdir {DISK}/home; xfs_quota -x -c 'project -s -p {DISK}/home 7' -c 'limit -p bhard=1g 7' {DISK}"
    )
    host.create_idle("box", "plain")
    host.assert_stopped_by("box", write(32, "large"))
    host.shell.run("sandboxctl rm box")
    assert host.projects() == {7: 1 << 30}
