//! Pushes a sandbox's branch to the forge, in two steps.
//!
//! [`Push::pin`] copies the commits into a quarantine and validates them, before anyone is asked for approval.
//! [`Push::send`] then pushes from that copy, so the forge gets exactly what was approved.

use std::{collections::BTreeSet, path::Path, process::Stdio};

use futures_util::{StreamExt, TryStreamExt};
use sandboxctl_host::{
    git::{GitOutput, Remote},
    progress::ProgressReporter,
    secrets::Redactor,
};
use sandboxctl_sandbox::Daemon;
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{Range, SendRequest, SurveyResponse, send_request::Item},
    lfs::Pointer,
};
use tokio::io::AsyncReadExt;

use super::{
    ByteStream, Forge, GitHost, ObjectId, Quarantine, RefName, RepoName,
    lfs::LfsClient,
    mirror, object_ids,
    origin::open_mirror,
    pushed::PushLog,
    quarantine::secret_found,
    source::{MAX_BRANCHES_IN_HINT, Source},
};

const MAX_LISTED_COMMITS: u64 = 1000;
/// Older commits of one push cannot be replaced.
const MAX_RECORDED_COMMITS: u64 = 10_000;
const MAX_PATCH_BYTES: u64 = 1 << 20;
const MAX_LISTED_SUBMODULES: usize = 20;
const EMPTY_TREE: &str = "4b825dc642cb6eb9a060e54bf8d69288fbee4904";
/// Keeps git from running external programs on the sandbox's files, and from searching for renames.
const DIFF_OPTIONS: [&str; 3] = ["--no-ext-diff", "--no-textconv", "--no-renames"];

/// What a sandbox asks to push.
pub struct PushRequest<'a> {
    pub forge: &'a Forge,
    pub name: &'a RepoName,
    pub branch: RefName,
    /// The push may drop commits that this sandbox has pushed.
    pub replace: bool,
    /// The controller's own directory for the sandbox.
    pub state_directory: &'a Path,
}

pub struct Push {
    pub branch: RefName,
    /// The branch's commit on the forge. `None` for a new branch.
    pub old: Option<ObjectId>,
    pub new: ObjectId,
    /// How many commits the branch gains. A new branch is compared with the default branch.
    pub commits: u64,
    /// The LFS objects in the quarantine.
    pub lfs_files: Vec<Pointer>,
    /// The commits that the branch loses, newest first.
    pub dropped: Vec<String>,
    log: PushLog,
    quarantine: Quarantine,
    remote: Remote,
    /// The mirror. Its lease keeps the objects that the quarantine borrows.
    source: Source,
}

impl Push {
    /// Copies a branch out of the clone that `survey` describes, and validates it. Pushes nothing. Later changes in
    /// the sandbox do not affect the result.
    pub async fn pin(
        host: &GitHost,
        request: PushRequest<'_>,
        daemon: &Daemon,
        survey: &SurveyResponse,
        progress: &ProgressReporter,
    ) -> Result<Self> {
        let PushRequest {
            forge,
            name,
            branch,
            replace,
            state_directory,
        } = request;
        let repo = SandboxRepo { daemon, survey };
        let new = repo.branch_tip(&branch)?;
        let redactor = host.secrets.redactor();
        if redactor.finds(branch.as_str().as_bytes()) {
            return Err(secret_found("the name of the branch"));
        }
        let remote = forge.remote(name, host)?;
        let source = open_mirror(host, forge, name, false, progress).await?;
        let quarantine =
            Quarantine::new(&host.shared.scratch, &source.git_dir, source.refs.objects())?;
        let mut push = Self {
            old: source.refs.branches.get(&branch).cloned(),
            branch,
            new,
            commits: 0,
            lfs_files: Vec::new(),
            dropped: Vec::new(),
            log: PushLog::new(state_directory, &remote.url),
            quarantine,
            remote,
            source,
        };
        push.receive_commits(&repo, progress).await?;
        if replace {
            push.dropped = push.find_dropped().await?;
        } else {
            push.check_fast_forward().await?;
        }
        let count = push.run_on_new_commits(&["rev-list", "--count"]).await?;
        push.commits = count.trim().parse().unwrap_or(0);
        push.scan_and_receive_lfs_files(host, &repo, &redactor)
            .await?;
        Ok(push)
    }

    /// Copies the commits that the mirror lacks into the quarantine.
    async fn receive_commits(
        &mut self,
        repo: &SandboxRepo<'_>,
        progress: &ProgressReporter,
    ) -> Result<()> {
        let candidates = object_ids(repo.survey.refs.values().chain(&repo.survey.shallow));
        let known = self.quarantine.known_commits(candidates).await?;
        if known.contains(&self.new) {
            return Ok(());
        }
        let haves = known.iter().chain(self.source.refs.branches.values());
        let pack = repo.export(Item::Pack(Range {
            wants: vec![self.new.to_string()],
            haves: haves.map(ToString::to_string).collect(),
        }));
        let tips = std::slice::from_ref(&self.new);
        self.quarantine.receive_pack(pack, tips, progress).await
    }

    async fn check_fast_forward(&self) -> Result<()> {
        let Some(old) = &self.old else {
            return Ok(());
        };
        if self.is_ancestor(old, &self.new).await? {
            return Ok(());
        }
        if self.is_ancestor(&self.new, old).await? {
            return Err(Reason::Rejected
                .because(format!(
                    "{} is behind the remote's, and has nothing to push",
                    self.branch
                ))
                .hint("use git_fetch, and merge"));
        }
        if self.find_dropped().await.is_ok() {
            return Err(Reason::Rejected
                .because(format!("the remote's {} has commits that this sandbox pushed, and that the local branch lacks", self.branch))
                .hint("if you amended or rebased them on purpose, push again with replace set to true"));
        }
        Err(self.not_fast_forward())
    }

    /// Returns the commits that the branch would lose. Fails unless this sandbox has pushed them all.
    async fn find_dropped(&self) -> Result<Vec<String>> {
        let Some(old) = &self.old else {
            return Ok(Vec::new());
        };
        let range = format!("{}..{old}", self.new);
        let listed = self
            .quarantine
            .git()
            .args(["rev-list", &range])
            .run()
            .await?;
        let dropped = Vec::from_iter(listed.lines().map(str::to_owned));
        let pushed = self.log.read()?;
        let problem = match dropped.iter().find(|commit| !pushed.has_commit(commit)) {
            Some(commit) => format!("has the commit {commit:.12}, which this sandbox did not push"),
            None if dropped.is_empty() || pushed.has_tip(&self.branch, old) => return Ok(dropped),
            None => "was last moved by someone else".into(),
        };
        Err(Reason::Rejected
            .because(format!("the remote's {} {problem}, so it cannot be replaced", self.branch))
            .hint("fetch with git_fetch, and build on the remote branch; or push under a new branch name"))
    }

    /// Records the commits that the forge is about to get for the first time.
    async fn record(&self) -> Result<()> {
        let range = self
            .quarantine
            .untrusted_range(std::slice::from_ref(&self.new));
        let max_count = format!("--max-count={MAX_RECORDED_COMMITS}");
        let commits = self
            .quarantine
            .git()
            .args(["rev-list", &max_count, "--stdin"])
            .run_with(range)
            .await?;
        self.log.add(&self.branch, &self.new, commits.lines())
    }

    /// Scans the new objects for secrets, and copies the LFS files that they point at into the quarantine. An LFS file
    /// that the sandbox lacks must already be on the forge.
    async fn scan_and_receive_lfs_files(
        &mut self,
        host: &GitHost,
        repo: &SandboxRepo<'_>,
        redactor: &Redactor,
    ) -> Result<()> {
        let tips = std::slice::from_ref(&self.new);
        let pointer_paths = self.quarantine.scan(tips, redactor).await?;
        let mut not_in_sandbox = Vec::new();
        for (pointer, path) in &pointer_paths {
            let content = repo.export(Item::Lfs(pointer.oid.clone()));
            let result = self
                .quarantine
                .receive_lfs_file(pointer, path, content, redactor)
                .await;
            match result {
                Ok(_) => self.lfs_files.push(pointer.clone()),
                Err(failure) if failure.reason == Reason::NotFound => {
                    not_in_sandbox.push(pointer.clone())
                }
                Err(failure) => return Err(failure),
            }
        }
        if let Some((pointer, failure)) = self.lfs(host).first_missing(&not_in_sandbox).await {
            return Err(Reason::NotFound
                .because(format!(
                    "{} is an LFS pointer whose content is not in the sandbox, and {}",
                    pointer_paths[&pointer], failure.message
                ))
                .hint("commit the real file in its place"));
        }
        Ok(())
    }

    /// Returns how many bytes were received from the sandbox.
    pub fn bytes(&self) -> u64 {
        self.quarantine.received_bytes()
    }

    pub fn url(&self) -> &str {
        &self.remote.url
    }

    pub fn is_to_default_branch(&self) -> bool {
        self.source.refs.default_branch.as_ref() == Some(&self.branch)
    }

    /// Describes the push for an approver: each commit with its size, then the combined diffstat.
    pub async fn describe(&self) -> Result<String> {
        let log = self.commit_log(&self.new_commits(), self.commits).await?;
        let diffstat = self.diffstat().await?;
        let Some(old) = self.old.as_ref().filter(|_| !self.dropped.is_empty()) else {
            return Ok(format!("{log}\n{diffstat}"));
        };
        let dropped = self
            .commit_log(&[format!("{}..{old}", self.new)], self.dropped.len() as u64)
            .await?;
        Ok(format!("dropped:\n{dropped}\nadded:\n{log}\n{diffstat}"))
    }

    /// Each commit that the branch gains, with its changes. A patch that is too long is cut.
    pub async fn patch(&self) -> Result<String> {
        let git = self.quarantine.git().set("core.quotePath", "false");
        let git = git
            .args(["log", "--reverse", "--patch", "--cc"])
            .args(DIFF_OPTIONS)
            .args(self.new_commits());
        let mut process = git.spawn(Stdio::null())?;
        let mut patch = Vec::new();
        let read = (&mut process.output)
            .take(MAX_PATCH_BYTES)
            .read_to_end(&mut patch)
            .await;
        read.map_err(|error| Failure::io("read from git", error))?;
        if patch.len() as u64 == MAX_PATCH_BYTES {
            // A part of a line could be a part of a secret, which would not be redacted.
            patch.truncate(patch.iter().rposition(|byte| *byte == b'\n').unwrap_or(0));
            patch.extend(b"\n[The patch is cut here. `sandboxctl pull` gets all the commits]");
        } else {
            process.finish().await?.checked()?;
        }
        Ok(String::from_utf8_lossy(&patch).into_owned())
    }

    /// Lists the `total` commits that `range` selects.
    async fn commit_log(&self, range: &[String], total: u64) -> Result<String> {
        const FORMAT: &str = "--format=%h %<(60,trunc)%an%x00%<(200,trunc)%s";
        let max_count = format!("--max-count={MAX_LISTED_COMMITS}");
        let mut arguments = vec!["log", &max_count, "--shortstat", FORMAT];
        arguments.extend(DIFF_OPTIONS);
        let log = self
            .quarantine
            .git()
            .args(arguments)
            .args(range)
            .run()
            .await?;
        let mut text = String::new();
        for line in log.split('\n').filter(|line| !line.is_empty()) {
            // Git pads the fields that it may truncate.
            let fields: Vec<_> = line.split('\0').map(str::trim_end).collect();
            text += &fields.join(": ");
            text.push('\n');
        }
        if total > MAX_LISTED_COMMITS {
            text += &format!("and {} earlier commits\n", total - MAX_LISTED_COMMITS);
        }
        Ok(text)
    }

    async fn diffstat(&self) -> Result<String> {
        let commits = self
            .run_on_new_commits(&["rev-list", "--boundary", "--topo-order"])
            .await?;
        // A new branch is compared with the commit at which it leaves the default branch.
        let fork_point = commits.lines().find_map(|line| line.strip_prefix('-'));
        let base = match (&self.old, fork_point) {
            (Some(old), _) => old.as_str(),
            (None, Some(fork_point)) => fork_point,
            (None, None) if self.commits == 0 => self.new.as_str(),
            (None, None) => EMPTY_TREE,
        };
        self.quarantine
            .git()
            .set("core.quotePath", "false")
            .args(["diff", "--stat=200,150"])
            .args(["--stat-graph-width=20", "--stat-count=1000"])
            .args(DIFF_OPTIONS)
            .args([base, self.new.as_str()])
            .run()
            .await
    }

    /// Returns the paths of submodules that the push points at other commits. The push does not include those commits.
    pub async fn moved_submodules(&self) -> Result<BTreeSet<String>> {
        let arguments = [
            "log",
            "--max-count=1000",
            "--format=",
            "--raw",
            "--no-renames",
            "--diff-filter=M",
        ];
        let changes = self.run_on_new_commits(&arguments).await?;
        let paths = changes.lines().filter_map(changed_submodule_path);
        Ok(paths
            .take(MAX_LISTED_SUBMODULES)
            .map(str::to_owned)
            .collect())
    }

    /// Pushes, and returns the forge's messages. LFS files go first, so that no pointer arrives without its content.
    pub async fn send(&self, host: &GitHost, progress: &ProgressReporter) -> Result<String> {
        self.lfs(host)
            .upload(self.quarantine.path(), &self.lfs_files, progress)
            .await?;
        // This comes first, because the push may arrive even if its answer does not.
        self.record().await?;
        let result = self.run_git_push(progress).await?;
        let remote_lines: Vec<_> = result
            .stderr_tail
            .lines()
            .filter_map(|line| line.strip_prefix("remote: "))
            .collect();
        let forge_messages = remote_lines.join("\n");
        if result.succeeded {
            return Ok(forge_messages);
        }
        let porcelain = String::from_utf8_lossy(&result.output);
        let status = failed_ref_status(&porcelain).unwrap_or_default();
        if status.starts_with("[rejected]") {
            return Err(self.not_fast_forward());
        }
        if status.starts_with("[remote rejected]") {
            let message = format!("the forge refused the push: {status}\n{forge_messages}");
            return Err(Reason::Rejected
                .because(message.trim_end())
                .hint("nothing was pushed; if the branch has moved, use git_fetch first, and if it is protected, push another"));
        }
        self.resolve_unknown_outcome(result).await
    }

    async fn run_git_push(&self, progress: &ProgressReporter) -> Result<GitOutput> {
        let target = format!("refs/heads/{}", self.branch);
        let expected = self.old.as_ref().map_or("", ObjectId::as_str);
        // The lease makes the forge refuse unless the branch is still at `old`. So only `dropped` can be lost, and a branch
        // that was rewound meanwhile does not get back commits that nobody approved.
        let lease = format!("--force-with-lease={target}:{expected}");
        let refspec = format!("{}:{target}", self.new);
        self.quarantine
            .git()
            .remote(&self.remote)
            .progress(progress, format!("Pushing to {}", self.remote.url))
            .args(["push", "--porcelain", "--progress", "--no-verify", &lease])
            .args(["--", &self.remote.url, &refspec])
            .attempt(Vec::new())
            .await
    }

    /// Asks the forge whether a push arrived, after git failed without a status for the branch. Never retries the push.
    async fn resolve_unknown_outcome(&self, result: GitOutput) -> Result<String> {
        let mut failure = match result.checked_remote(&self.remote) {
            Err(failure) => failure,
            Ok(_) => Reason::Unavailable.because("the push failed"),
        };
        if let Ok(refs) = mirror::list_remote_refs(&self.remote).await {
            let tip = refs.branches.get(&self.branch);
            if tip == Some(&self.new) {
                return Ok("The connection broke, but the forge has the push.".into());
            }
            if tip == self.old.as_ref() {
                failure.message += "\nThe forge does not have the push.";
                return Err(failure);
            }
        }
        if failure.reason != Reason::Unavailable {
            return Err(failure);
        }
        Err(Reason::OutcomeUnknown
            .because(format!(
                "the push may or may not have arrived: {}",
                failure.message
            ))
            .hint("call git_push again: it asks the forge first, and sends nothing twice"))
    }

    /// Runs a git command on the commits that the branch gains, including any that the forge has on another branch.
    async fn run_on_new_commits(&self, arguments: &[&str]) -> Result<String> {
        self.quarantine
            .git()
            .args(arguments)
            .args(self.new_commits())
            .run()
            .await
    }

    fn new_commits(&self) -> Vec<String> {
        let mut range = vec![self.new.to_string()];
        range.extend(self.base_commit().map(|base| format!("^{base}")));
        range
    }

    /// Returns the branch's commit on the forge or, for a new branch, that of the default branch.
    fn base_commit(&self) -> Option<&ObjectId> {
        if let Some(old) = &self.old {
            return Some(old);
        }
        let refs = &self.source.refs;
        refs.branches.get(refs.default_branch.as_ref()?)
    }

    async fn is_ancestor(&self, ancestor: &ObjectId, descendant: &ObjectId) -> Result<bool> {
        let result = self
            .quarantine
            .git()
            .args(["merge-base", "--is-ancestor"])
            .args([ancestor.as_str(), descendant.as_str()])
            .attempt(Vec::new())
            .await?;
        Ok(result.succeeded)
    }

    fn lfs<'a>(&'a self, host: &'a GitHost) -> LfsClient<'a> {
        LfsClient {
            host,
            remote: &self.remote,
        }
    }

    fn not_fast_forward(&self) -> Failure {
        Reason::Rejected
            .because(format!(
                "the remote's {} is not where this push starts from, and nobody else's commits are ever dropped",
                self.branch
            ))
            .hint("fetch first with git_fetch, merge or rebase, and push again; or push under a new branch name")
    }
}

/// Returns the path in a line of `git log --raw`, if the line changes a submodule.
fn changed_submodule_path(line: &str) -> Option<&str> {
    let (_, path) = line.strip_prefix(":160000 160000 ")?.split_once('\t')?;
    Some(path)
}

/// Returns the status of the ref that failed, from the output of `git push --porcelain`.
fn failed_ref_status(porcelain: &str) -> Option<&str> {
    let fields = porcelain
        .lines()
        .find_map(|line| line.strip_prefix("!\t"))?;
    fields.rsplit('\t').next()
}

/// A clone in a sandbox. Everything that comes from it is untrusted.
struct SandboxRepo<'a> {
    daemon: &'a Daemon,
    survey: &'a SurveyResponse,
}

impl SandboxRepo<'_> {
    fn branch_tip(&self, branch: &RefName) -> Result<ObjectId> {
        let SurveyResponse { refs, path, .. } = self.survey;
        if let Some(commit) = refs.get(&format!("refs/heads/{branch}"))
            && let Some(commit) = ObjectId::new(commit)
        {
            return Ok(commit);
        }
        let branches: Vec<_> = refs
            .keys()
            .filter_map(|name| name.strip_prefix("refs/heads/"))
            .take(MAX_BRANCHES_IN_HINT)
            .collect();
        let hint = format!(
            "commit on it first, after `git switch -c {branch}`; the branches are: {}",
            branches.join(", ")
        );
        Err(Reason::NotFound
            .because(format!("{path} has no branch {branch}"))
            .hint(hint))
    }

    /// Streams a pack or an LFS object out of the sandbox. The request is sent when the stream is first polled.
    fn export(&self, item: Item) -> ByteStream<'static> {
        let daemon = self.daemon.clone();
        let request = SendRequest {
            path: self.survey.path.clone(),
            item: Some(item),
        };
        let response = async move { daemon.send(request).await.map(tonic::Response::into_inner) };
        let messages = futures_util::stream::once(response).try_flatten();
        messages.map(|message| Ok(message?.data)).boxed()
    }
}
