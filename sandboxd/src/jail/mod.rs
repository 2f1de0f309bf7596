//! Builds a `local` sandbox and starts a daemon in it.
//!
//! `sandboxd jail` reads a [`Jail`] on stdin, and prints the daemon's process ID. Whatever goes wrong on either side of
//! the new namespaces is printed on stderr, which closes once the daemon runs. The daemon is a child of whoever ran
//! this, so that the caller can wait for it.
#![allow(unsafe_code, reason = "namespaces need raw system calls")]

mod mounts;
mod namespaces;
pub(crate) mod overlay;
mod protect;
pub(crate) mod users;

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
    unistd,
};
use prost::Message;
use rustix::thread::CapabilitySet;
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{Jail, UserMapping, node::Kind},
};

use self::{mounts::Sources, users::IdMaps};
pub(crate) use self::{namespaces::close_inherited, protect::protect};
use crate::{network::redirect, renames, seccomp};

pub(crate) fn start() -> Result<()> {
    let mut plan = Vec::new();
    io::stdin().read_to_end(&mut plan).step("read the plan")?;
    let jail = Jail::decode(plan.as_slice())
        .map_err(io::Error::other)
        .step("read the plan")?;
    if let Some(overlay) = &jail.overlay {
        // The sandbox's user may have no right to walk to the store, but keeps this working directory.
        std::env::set_current_dir(&overlay.store).step("open the layer store")?;
    }
    let unified_cgroup = join_cgroups(&jail).step("join the sandbox's cgroup")?;
    let sources = Sources::open_as_root(&jail)?;
    let maps = match image_users(&jail) {
        Some(mapping) => {
            users::enter_parent(mapping).step("enter the controller's user namespace")?;
            IdMaps::of(mapping)
        }
        None => IdMaps::range(
            jail.inside.unwrap_or_default(),
            jail.outside.unwrap_or_default(),
            1,
        ),
    };
    let (mut ready_reader, mut ready_writer) = io::pipe().step("make a pipe")?;
    let flags = CloneFlags::CLONE_PARENT
        | CloneFlags::CLONE_NEWUSER
        | CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWPID
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWUTS;
    let forked = match &unified_cgroup {
        Some(cgroup) => namespaces::fork_into_cgroup(flags, cgroup),
        None => namespaces::fork(flags),
    };
    let Some(daemon) = forked.step("create namespaces")? else {
        drop(ready_writer);
        // The network needs no user, so it is set up while the parent maps those.
        namespaces::bring_up_loopback().step("bring up the loopback interface")?;
        // A kernel may lack nftables. The daemon then listens on each allowed port instead.
        let redirect = redirect::Sockets::install().ok();
        if ready_reader.read_exact(&mut [0]).is_err() {
            // The parent has already printed the error.
            process::exit(1);
        }
        match enter(&jail, sources, redirect)? {}
    };
    println!("{daemon}");
    maps.write(daemon).step("map the sandbox's user")?;
    ready_writer.write_all(&[1]).step("start the sandbox")
}

/// Joins the jail's cgroups of v1, which a child inherits. Returns its cgroup of v2, for a child to be created in.
fn join_cgroups(jail: &Jail) -> io::Result<Option<File>> {
    for cgroup in &jail.cgroups {
        let tasks = Path::new(cgroup).join("tasks");
        if !tasks.exists() {
            return File::open(cgroup).map(Some);
        }
        // This process has one thread. A thread that moves itself does not wait for the lock that `cgroup.procs` takes.
        fs::write(tasks, "0")?;
    }
    Ok(None)
}

/// Runs as the first process of the new namespaces, with every capability in them.
fn enter(
    jail: &Jail,
    mut sources: Sources,
    redirect: Option<redirect::Sockets>,
) -> Result<Infallible> {
    nix::sched::unshare(CloneFlags::CLONE_NEWCGROUP).step("create a cgroup namespace")?;
    sources.open_remaining(jail)?;
    users::become_user(jail.inside.unwrap_or_default()).step("become the user")?;
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    mounts::build(jail, sources)?;
    unistd::sethostname(&jail.hostname).step("set the host name")?;
    namespaces::tune_network();
    unistd::setsid().step("leave the terminal")?;
    let (_, hard_limit) = resource::getrlimit(Resource::RLIMIT_NPROC).step("limit processes")?;
    let processes = jail.max_processes.min(hard_limit);
    resource::setrlimit(Resource::RLIMIT_NPROC, processes, processes).step("limit processes")?;
    drop_privileges(jail)?;
    seccomp::confine()?;
    if jail.forbid_setuid_files {
        seccomp::forbid_setuid_files()?;
    }
    run_daemon(jail, redirect)
}

fn drop_privileges(jail: &Jail) -> Result<()> {
    let for_root = jail.image.as_ref().map_or(0, |image| image.capabilities);
    let for_root = CapabilitySet::from_bits_retain(for_root);
    if let Some(mapping) = image_users(jail)
        && mapping.others > 0
        && for_root.contains(CapabilitySet::SETUID)
    {
        users::share_process_limit(mapping.others).step("limit processes")?;
    }
    let for_daemon = if jail.brokers_renames {
        renames::CAPABILITIES
    } else {
        CapabilitySet::empty()
    };
    namespaces::limit_capabilities(for_root, for_daemon).step("drop capabilities")
}

fn image_users(jail: &Jail) -> Option<&UserMapping> {
    jail.image.as_ref()?.users.as_ref()
}

fn run_daemon(jail: &Jail, redirect: Option<redirect::Sockets>) -> Result<Infallible> {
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
    let redirect = redirect.map(redirect::Sockets::into_descriptors);
    if let Some(descriptors) = &redirect {
        let numbers = redirect::keep_across_exec(descriptors).step("pass on the redirect")?;
        command.args(["--redirect", &numbers]);
    }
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

/// Names the step that failed.
pub(crate) trait Step<T> {
    fn step(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| Failure::io(action, error))
    }
}
