//! Builds a `local` sandbox and starts a daemon in it.
//!
//! `sandboxd jail` reads a [`Jail`] on stdin, and prints the daemon's process ID. Whatever goes wrong on either side of
//! the new namespaces is printed on stderr, which closes once the daemon runs. The daemon is a child of whoever ran
//! this, so that the caller can wait for it.
#![allow(unsafe_code, reason = "namespaces need raw system calls")]

mod mounts;
mod namespaces;
mod protect;

use std::{
    convert::Infallible,
    fs::{self, File},
    io::{self, Read, Write},
    os::{fd::AsFd, unix::process::CommandExt},
    path::Path,
    process::{self, Command},
};

use nix::{
    sched::CloneFlags,
    sys::resource::{self, Resource},
    unistd::{self, Gid, Uid},
};
use prost::Message;
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{Jail, node::Kind},
};

use self::mounts::Sources;
pub(crate) use self::protect::protect;
use crate::seccomp;

pub(crate) fn start() -> Result<()> {
    let mut plan = Vec::new();
    io::stdin().read_to_end(&mut plan).step("read the plan")?;
    let jail = Jail::decode(plan.as_slice())
        .map_err(io::Error::other)
        .step("read the plan")?;
    let sources = Sources::open_as_root(&jail)?;
    let (mut ready_reader, mut ready_writer) = io::pipe().step("make a pipe")?;
    let flags = CloneFlags::CLONE_PARENT
        | CloneFlags::CLONE_NEWUSER
        | CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWPID
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWUTS;
    let Some(daemon) = namespaces::fork(flags).step("create namespaces")? else {
        drop(ready_writer);
        if ready_reader.read_exact(&mut [0]).is_err() {
            // The parent has already printed the error.
            process::exit(1);
        }
        match enter(&jail, sources)? {}
    };
    println!("{daemon}");
    namespaces::map_ids(
        daemon,
        jail.inside.unwrap_or_default(),
        jail.outside.unwrap_or_default(),
    )
    .step("map the sandbox's user")?;
    for cgroup in &jail.cgroups {
        fs::write(Path::new(cgroup).join("cgroup.procs"), daemon.to_string())
            .step("join the sandbox's cgroup")?;
    }
    ready_writer.write_all(&[1]).step("start the sandbox")
}

/// Runs as the first process of the new namespaces, with every capability in them.
fn enter(jail: &Jail, mut sources: Sources) -> Result<Infallible> {
    nix::sched::unshare(CloneFlags::CLONE_NEWCGROUP).step("create a cgroup namespace")?;
    sources.open_remaining(jail)?;
    let ids = jail.inside.unwrap_or_default();
    let uid = Uid::from_raw(ids.uid);
    let gid = Gid::from_raw(ids.gid);
    // Only a jail that root created may drop its supplementary groups. No other jail inherits root's groups.
    if fs::read("/proc/self/setgroups")
        .step("read the group policy")?
        .starts_with(b"allow")
    {
        unistd::setgroups(&[]).step("leave the host's groups")?;
    }
    unistd::setresgid(gid, gid, gid).step("become the user")?;
    unistd::setresuid(uid, uid, uid).step("become the user")?;
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    mounts::build(jail, sources)?;
    unistd::sethostname(&jail.hostname).step("set the host name")?;
    namespaces::bring_up_loopback().step("bring up the loopback interface")?;
    unistd::setsid().step("leave the terminal")?;
    let (_, hard_limit) = resource::getrlimit(Resource::RLIMIT_NPROC).step("limit processes")?;
    let processes = jail.max_processes.min(hard_limit);
    resource::setrlimit(Resource::RLIMIT_NPROC, processes, processes).step("limit processes")?;
    namespaces::drop_capabilities().step("drop capabilities")?;
    seccomp::confine()?;
    if jail.forbid_setuid_files {
        seccomp::forbid_setuid_files()?;
    }
    run_daemon(jail)
}

fn run_daemon(jail: &Jail) -> Result<Infallible> {
    let (program, arguments) = jail
        .argv
        .split_first()
        .ok_or_else(|| Reason::Setup.because("no daemon is named"))?;
    let null = || {
        File::options()
            .read(true)
            .write(true)
            .open("/dev/null")
            .step("open /dev/null")
    };
    let original_stderr = io::stderr()
        .as_fd()
        .try_clone_to_owned()
        .step("keep stderr")?;
    namespaces::close_inherited_on_exec().step("close the host's files")?;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .env_clear()
        .envs(&jail.env)
        .stdin(null()?)
        .stdout(null()?)
        .stderr(null()?);
    let error = command.exec();
    unistd::dup2_stderr(original_stderr).step("restore stderr")?;
    Err(error).step("run the daemon")
}

/// Yields one item for each node: its bind mount, or `None` for other kinds.
fn binds(jail: &Jail) -> impl Iterator<Item = Option<&sandboxd_proto::daemon::Bind>> {
    jail.nodes.iter().map(|node| match &node.kind {
        Some(Kind::Bind(bind)) => Some(bind),
        _ => None,
    })
}

/// Names the step of the build that failed.
trait Step<T> {
    fn step(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| Failure::io(action, error))
    }
}
