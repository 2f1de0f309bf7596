//! Keeps the sandbox from creating, in a mounted host directory, files that the host would run.
//!
//! Read-only mounts protect the files that exist. A mount cannot cover a name that does not exist yet, so a seccomp filter
//! sends every system call that makes a name, or opens a file for writing, to one thread of the daemon. That thread
//! resolves the path, checks it against the [`Rules`], and makes the call itself. It never lets the original call
//! continue, because the caller could change the path, or a link in it, after the check. And since all renames pass
//! through this one thread, none can move a directory between a check and its call.
//!
//! [`filter`] selects the calls, and [`broker`] checks and runs them with the help of [`crate::intercept`].
//! [`own_files`] and [`sockets`] tell the controller what the sandbox made itself, so that it is not withheld as if it
//! were the user's. [`git_note`] explains why a git command cannot write.

mod broker;
mod filter;
mod git_note;
mod own_files;
mod sockets;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, mpsc},
    thread,
};

use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{
        ListOwnFilesRequest, ListOwnFilesResponse, SetRulesRequest, SetRulesResponse,
        guard_service_server::GuardService,
    },
    host_files::Rules,
};
use tonic::{Request, Response, Status};

use self::{broker::Broker, own_files::OwnFiles};
use crate::{
    blocking,
    intercept::{caller, listener::Listener},
    lock,
};

pub(crate) struct Guard {
    workspace: PathBuf,
    /// The read-only repository of a workspace that is a linked worktree.
    main_git_dir: Option<PathBuf>,
    /// The broker holds this lock from a check until its call is made.
    rules: Mutex<Rules>,
    own_files: OwnFiles,
}

impl Guard {
    /// Call this before any other thread starts. Every later thread and process inherits the filter.
    pub(crate) fn start(workspace: &Path, main_git_dir: Option<&Path>) -> Result<Arc<Self>> {
        require_readable_callers()?;
        caller::open_daemon_memory().map_err(unsupported)?;
        let guard = Arc::new(Self {
            workspace: workspace.to_owned(),
            main_git_dir: main_git_dir.map(Path::to_owned),
            rules: Mutex::default(),
            own_files: OwnFiles::default(),
        });
        let broker = Broker::new(guard.clone()).map_err(unsupported)?;
        // The broker's thread starts before the filter is installed, so that its own calls are not sent to it.
        let (sender, receiver) = mpsc::channel();
        let serve = move || {
            if let Ok(listener) = receiver.recv() {
                broker.serve(&listener);
            }
        };
        thread::Builder::new().spawn(serve).map_err(unsupported)?;
        let listener = Listener::install(filter::program()).map_err(unsupported)?;
        sender
            .send(listener)
            .map_err(|error| Reason::Internal.because(error.to_string()))?;
        Ok(guard)
    }
}

/// The broker reads each path from the memory of the process that made the call, which Yama can forbid.
fn require_readable_callers() -> Result<()> {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    if matches!(scope.trim(), "2" | "3") {
        return Err(Reason::Setup
            .because(format!(
                "cannot guard a mounted directory: kernel.yama.ptrace_scope is {}",
                scope.trim()
            ))
            .hint("use --copy, or set kernel.yama.ptrace_scope to 1"));
    }
    Ok(())
}

fn unsupported(error: std::io::Error) -> Failure {
    let cause = Failure::io(
        "guard a mounted directory with seccomp notifications",
        error,
    )
    .message;
    Reason::Setup
        .because(cause)
        .hint("use --copy; --mount needs Linux 5.14 or later, and does not work under gVisor")
}

#[tonic::async_trait]
impl GuardService for Guard {
    async fn set_rules(
        &self,
        request: Request<SetRulesRequest>,
    ) -> Result<Response<SetRulesResponse>, Status> {
        let rules = Rules::new(request.get_ref());
        *lock(&self.rules) = rules;
        Ok(Response::new(SetRulesResponse {}))
    }

    async fn list_own_files(
        &self,
        _: Request<ListOwnFilesRequest>,
    ) -> Result<Response<ListOwnFilesResponse>, Status> {
        // The controller may have seen a file that the broker has made and not yet recorded. The lock waits for that.
        drop(lock(&self.rules));
        let workspace = self.workspace.clone();
        // If the kernel cannot list sockets, all of them count as the host's and are withheld.
        let socket_inodes =
            blocking::run(move || Ok(sockets::bound_on(&workspace).unwrap_or_default())).await?;
        Ok(Response::new(ListOwnFilesResponse {
            socket_inodes,
            ..self.own_files.list()
        }))
    }
}
