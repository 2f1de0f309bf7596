//! Git repositories, through libgit2. History comes in by [`receive`] and goes out by [`send`], always as packs.
//! The [`arrival`] of a repository sets its [`mark`], and a [`patch`] compares its [`worktree`] with that.
//!
//! This module runs no hook and no program of the repository, and reaches no remote.

mod arrival;
mod base;
mod files;
mod identity;
mod index;
mod lfs;
mod mark;
mod patch;
mod receive;
mod send;
mod shadow;
mod steps;
mod unpushed;
mod worktree;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Once},
};

use git2::{ErrorCode, Oid, Repository, RepositoryOpenFlags};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{repo_service_server::RepoService, send_request::Item, *},
};
use tokio::sync::mpsc;
use tonic::{Request, Response, Status, Streaming};

pub(crate) use self::mark::SANDBOX_ID;
pub(crate) use self::{arrival::Upload, lfs::filter};
use crate::{
    blocking::{self, Stream},
    setup::DaemonContext,
};

pub(crate) struct Repos {
    pub context: Arc<DaemonContext>,
}

impl Repos {
    /// Returns the context, after making sure that libgit2 is configured.
    fn configured_context(&self) -> &Arc<DaemonContext> {
        configure(&self.context.absolute("~"));
        &self.context
    }
}

#[tonic::async_trait]
impl RepoService for Repos {
    type SendStream = Stream<SendResponse>;

    async fn survey(
        &self,
        request: Request<SurveyRequest>,
    ) -> Result<Response<SurveyResponse>, Status> {
        let context = self.configured_context().clone();
        let find_and_survey = move || {
            let path = request.get_ref().path.as_deref();
            let surveyed = find_repository(path, &context).and_then(|top| survey(&top));
            let top = path.map_or_else(|| context.workspace.clone(), |path| context.absolute(path));
            if surveyed.is_err() && shadow::open(&top, &context).is_some() {
                return Ok(SurveyResponse {
                    path: top.to_string_lossy().into_owned(),
                    no_history: true,
                    ..Default::default()
                });
            }
            surveyed
        };
        Ok(Response::new(blocking::run(find_and_survey).await?))
    }

    async fn list_unpushed(
        &self,
        request: Request<ListUnpushedRequest>,
    ) -> Result<Response<ListUnpushedResponse>, Status> {
        let context = self.configured_context().clone();
        let list = move || Ok(unpushed::list(&context, request.get_ref().since_ms));
        let branches = blocking::run(list).await?;
        Ok(Response::new(ListUnpushedResponse { branches }))
    }

    async fn receive(
        &self,
        request: Request<Streaming<ReceiveRequest>>,
    ) -> Result<Response<ReceiveResponse>, Status> {
        let mut requests = request.into_inner();
        let context = self.configured_context().clone();
        let (sender, queue) = mpsc::channel(8);
        // The job sees that the call was cancelled when this is dropped.
        let call_alive = Arc::new(());
        let caller = Arc::downgrade(&call_alive);
        let outcome = blocking::run(move || {
            receive::receive(steps::StepReader::new(queue), &context, || {
                caller.strong_count() == 0
            })
        });
        while let Some(step) = requests.message().await?.and_then(|request| request.step) {
            if sender.send(step).await.is_err() {
                break;
            }
        }
        drop(sender);
        Ok(Response::new(outcome.await?))
    }

    async fn send(
        &self,
        request: Request<SendRequest>,
    ) -> Result<Response<Self::SendStream>, Status> {
        let SendRequest { path, item } = request.into_inner();
        let context = self.configured_context().clone();
        let path = context.absolute(&path);
        Ok(Response::new(blocking::stream(move |replies| match item {
            Some(Item::Pack(range)) => send::pack(&open(&path)?, &range, replies),
            Some(Item::Lfs(oid)) => send::lfs_object(&open(&path)?, &oid, replies),
            Some(Item::Patch(patch)) => patch::send(&path, &patch, &context, replies),
            None => Err(Reason::InvalidInput.because("nothing is named to send")),
        })))
    }

    async fn mark(&self, request: Request<MarkRequest>) -> Result<Response<MarkResponse>, Status> {
        let context = self.configured_context().clone();
        let mark_copy = move || {
            let MarkRequest { path, ignore_rules } = request.into_inner();
            let top = context.absolute(&path);
            let Ok(repository) = open(&top) else {
                return shadow::create(&top, &ignore_rules, &context);
            };
            if repository.commondir().join("lfs").exists() {
                lfs::install_filter(&repository).map_err(git_error)?;
            }
            mark::set_to_work_tree(&repository, None, &context).map_err(git_error)?;
            Ok(())
        };
        blocking::run(mark_copy).await?;
        Ok(Response::new(MarkResponse {}))
    }

    async fn set_default_author(
        &self,
        request: Request<SetDefaultAuthorRequest>,
    ) -> Result<Response<SetDefaultAuthorResponse>, Status> {
        let context = self.configured_context().clone();
        let set = move || identity::set_default(request.get_ref(), &context).map_err(git_error);
        blocking::run(set).await?;
        Ok(Response::new(SetDefaultAuthorResponse {}))
    }

    async fn mark_all(
        &self,
        request: Request<MarkAllRequest>,
    ) -> Result<Response<MarkAllResponse>, Status> {
        let context = self.configured_context().clone();
        let mark_all = move || Ok(arrival::mark_all(&context, request.into_inner()));
        Ok(Response::new(blocking::run(mark_all).await?))
    }
}

/// Sets libgit2's global options. Must run before any other use of libgit2.
#[allow(unsafe_code)]
fn configure(home: &Path) {
    static ONCE: Once = Once::new();
    // SAFETY: these set libgit2's globals, and `Once` holds back every other user of the library until they are set.
    ONCE.call_once(|| unsafe {
        // In a container the daemon is root but acts as the user, so libgit2's owner check would fail.
        let _ = git2::opts::set_verify_owner_validation(false);
        // The daemon's own HOME is not the user's.
        let _ = git2::opts::set_search_path(git2::ConfigLevel::Global, home);
        let _ = git2::opts::set_search_path(git2::ConfigLevel::XDG, home.join(".config/git"));
        // Mapped packs count as the daemon's memory.
        let _ = git2::opts::set_mwindow_size(4 << 20);
        let _ = git2::opts::set_mwindow_mapped_limit(24 << 20);
        let _ = git2::opts::set_cache_max_size(16 << 20);
        // A pack's checksum is checked as it arrives, and the host checks all that leaves.
        git2::opts::strict_hash_verification(false);
        // A partial clone lacks the content of the files that a sparse checkout leaves out.
        git2::opts::strict_object_creation(false);
    });
}

fn open(path: &Path) -> Result<Repository> {
    let repository =
        Repository::open_ext(path, RepositoryOpenFlags::NO_SEARCH, [""; 0]).map_err(|error| {
            match error.code() {
                ErrorCode::NotFound => Reason::NotFound
                    .because(format!(
                        "{} is not the top directory of a git repository",
                        path.display()
                    ))
                    .hint("give that directory as the path, or clone first"),
                _ => git_error(error),
            }
        })?;
    if repository.object_format() != git2::ObjectFormat::Sha1 {
        return Err(Reason::InvalidInput.because(format!(
            "{} is a SHA-256 repository, and only SHA-1 ones can cross",
            path.display()
        )));
    }
    Ok(repository)
}

/// Returns `path`, or else the repository at the working directory or workspace, or else the only one directly inside.
fn find_repository(path: Option<&str>, context: &DaemonContext) -> Result<PathBuf> {
    if let Some(path) = path {
        return Ok(context.absolute(path).components().collect());
    }
    let is_repository = |path: &Path| path.join(".git").exists();
    for directory in [&context.workdir, &context.workspace] {
        if is_repository(directory) {
            return Ok(directory.clone());
        }
    }
    let mut found = Vec::new();
    if let Ok(entries) = fs::read_dir(&context.workdir) {
        for entry in entries.flatten() {
            let path = entry.path();
            if is_repository(&path) {
                found.push(path);
            }
        }
    }
    if found.len() > 1 {
        let mut names: Vec<_> = found
            .iter()
            .map(|path| path.file_name().unwrap_or_default().to_string_lossy())
            .collect();
        names.sort();
        return Err(Reason::AmbiguousMatch
            .because(format!(
                "there are several repositories: {}",
                names.join(", ")
            ))
            .hint("name one with --path"));
    }
    found.pop().ok_or_else(|| {
        Reason::NotFound
            .because(format!(
                "there is no git repository in {}",
                context.workdir.display()
            ))
            .hint("name its directory with --path")
    })
}

fn survey(path: &Path) -> Result<SurveyResponse> {
    let repository = open(path)?;
    let mut survey = SurveyResponse {
        path: path.to_string_lossy().into_owned(),
        shallow: shallow_commits(&repository),
        ..Default::default()
    };
    for reference in repository
        .references()
        .map_err(git_error)?
        .flatten()
        .chain(repository.find_reference("HEAD"))
    {
        let name = reference.name().unwrap_or_default();
        let is_listed = ["HEAD", "refs/heads/", "refs/remotes/", "refs/tags/"]
            .iter()
            .any(|start| name.starts_with(start));
        if is_listed && let Ok(commit) = reference.peel_to_commit() {
            survey.refs.insert(name.to_owned(), commit.id().to_string());
        }
    }
    for name in repository.remotes().map_err(git_error)?.iter().flatten() {
        let url = repository
            .find_remote(name)
            .ok()
            .and_then(|remote| remote.url().ok().map(str::to_owned));
        survey
            .remotes
            .insert(name.to_owned(), url.unwrap_or_default());
    }
    Ok(survey)
}

fn shallow_commits(repository: &Repository) -> Vec<String> {
    fs::read_to_string(repository.commondir().join("shallow"))
        .unwrap_or_default()
        .lines()
        .map(str::to_owned)
        .collect()
}

fn parse_oid(hex: &str) -> Result<Oid> {
    Oid::from_str(hex).map_err(git_error)
}

fn git_error(error: git2::Error) -> Failure {
    let message = format!("git failed in the sandbox: {}", error.message());
    match error.code() {
        ErrorCode::Locked => Reason::Unavailable
            .because(message)
            .hint("wait for the git that runs there, or delete its lock file"),
        _ if message.contains("mandatory extension") => Reason::InvalidInput
            .because(message)
            .hint("run `git update-index --no-split-index` there, or turn off its sparse index"),
        _ => Reason::InvalidInput.because(message),
    }
}
