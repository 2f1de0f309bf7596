//! What all direct file calls share: the check of their user, their history entry, and their way to the daemon.

use std::sync::Arc;

use sandboxctl_host::{
    principal::Principal,
    store::{Entry, Store},
};
use sandboxctl_sandbox::{Daemon, InUse, Sandbox};
use sandboxd_proto::{Reason, Result};
use serde_json::Value;

use super::{Operation, ResponseStream, Service, relay::spawn_recorded_read, stream::Responder};
use crate::controller::run_to_completion;

/// The most files that one call may name.
const MAX_FILES: usize = 1024;

/// A file call as its client has asked for it.
pub(super) struct FileRequest<'a> {
    pub operation: Operation,
    pub sandbox: &'a str,
    /// Empty for the sandbox's own user.
    pub user: &'a str,
    /// The name, the summary and the arguments of the history entry.
    pub command: &'static str,
    pub summary: &'a str,
    pub arguments: Value,
}

/// A file call that is authorized, and has not started.
pub(super) struct FileCall {
    sandbox: InUse,
    store: Arc<Store>,
    entry: Entry,
    /// Whether the request has a field that an older daemon would ignore.
    needs_file_options: bool,
}

impl Service {
    pub(super) fn file_call(
        &self,
        principal: &Principal,
        mut request: FileRequest<'_>,
    ) -> Result<FileCall> {
        let controller = self.authorize(principal, request.operation)?;
        let sandbox = controller.use_sandbox(principal, request.sandbox)?;
        sandbox.check_user(principal, request.user)?;
        if !request.user.is_empty() {
            request.arguments["user"] = request.user.into();
        }
        let entry = sandbox.recorder.command(
            principal,
            request.command,
            request.summary,
            &request.arguments,
        )?;
        Ok(FileCall {
            sandbox,
            store: controller.store.clone(),
            entry,
            needs_file_options: !request.user.is_empty(),
        })
    }
}

impl FileCall {
    /// Notes that the call is for a range or for several files.
    pub(super) fn require_file_options(&mut self) {
        self.needs_file_options = true;
    }

    /// Streams what `read` takes out of the sandbox, which may be paused. `on_success` is the outcome in the history.
    pub(super) fn read<T, F>(
        self,
        on_success: &'static str,
        read: impl FnOnce(Arc<Sandbox>, Daemon, Responder<T>) -> F + Send + 'static,
    ) -> ResponseStream<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<()>> + Send,
    {
        let needs_file_options = self.needs_file_options;
        let read = move |sandbox: Arc<Sandbox>, responder| async move {
            let daemon = sandbox.daemon_even_if_paused().await?;
            check_daemon(&daemon, needs_file_options)?;
            read(sandbox, daemon, responder).await
        };
        spawn_recorded_read(&self.store, self.sandbox, self.entry, on_success, read)
    }

    /// Runs `write` to its end, even if the client disconnects. `describe` gives the outcome in the history.
    pub(super) async fn write<T, F>(
        self,
        describe: fn(&T) -> String,
        write: impl FnOnce(Arc<Sandbox>, Daemon) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let Self {
            sandbox,
            store,
            entry,
            needs_file_options,
        } = self;
        store.save(&entry)?;
        run_to_completion(async move {
            let _writing = sandbox.writing().await;
            let writing = async {
                let daemon = sandbox.daemon().await?;
                check_daemon(&daemon, needs_file_options)?;
                write(Arc::clone(&sandbox), daemon).await
            };
            let written = match sandbox.unless_rolled_back(writing).await {
                Ok(written) => Ok(written),
                Err(_) if sandbox.removed.is_cancelled() => Err(sandbox.removed_error()),
                Err(failure) => Err(sandbox.explain(failure).await),
            };
            sandbox.wait_for_room().await;
            let outcome = written.as_ref().map(describe);
            store.conclude(entry, outcome.as_deref().map_err(|failure| *failure));
            written
        })
        .await
    }
}

/// A daemon outlives an upgrade of its controller, and an older one would act as the wrong user or read too much.
fn check_daemon(daemon: &Daemon, needs_file_options: bool) -> Result<()> {
    if !needs_file_options || daemon.facts.has_file_options {
        return Ok(());
    }
    Err(Reason::Setup
        .because(
            "the sandbox's daemon is too old for a file call with a user, a range or several files",
        )
        .hint("create a new sandbox, or a fork of this one"))
}

/// The history's summary of a call for several files. Refuses too many.
pub(super) fn summarize_paths(paths: &[&str]) -> Result<String> {
    if paths.len() > MAX_FILES {
        return Err(Reason::LimitExceeded
            .because(format!("one call takes at most {MAX_FILES} files"))
            .hint("split the files over several calls"));
    }
    Ok(match paths {
        [] => "no files".to_owned(),
        [path] => (*path).to_owned(),
        [first, rest @ ..] => format!("{first} and {} more", rest.len()),
    })
}
