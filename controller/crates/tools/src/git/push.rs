//! A push: pinned and checked before anyone approves it, and then sent exactly as it was shown.

use std::collections::BTreeSet;

use futures_util::{StreamExt, TryStreamExt};
use sandboxctl_host::{
    git::{Ran, Remote},
    progress::ProgressReporter,
};
use sandboxctl_sandbox::Daemon;
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{Range, SendRequest, SurveyResponse, send_request::Item},
    lfs::Pointer,
};

use super::{
    Forge, GitHost, ObjectId, Pieces, Quarantine, RefName, RepoName, lfs::Lfs, mirror, object_ids,
    origin::Origin, quarantine::holds_secret, source::Source,
};

const MAX_LISTED: u64 = 1000;
const EMPTY_TREE: &str = "4b825dc642cb6eb9a060e54bf8d69288fbee4904";

pub struct Push {
    pub branch: RefName,
    /// Where the forge has the branch. `None` for a new one.
    pub old: Option<ObjectId>,
    pub new: ObjectId,
    /// How many commits the branch gains. A new one is measured against the default branch.
    pub commits: u64,
    pub large_files: Vec<Pointer>,
    quarantine: Quarantine,
    remote: Remote,
    /// Keeps the objects that the quarantine borrows.
    source: Source,
}

impl Push {
    /// Takes a branch out of a sandbox. Nothing is sent anywhere, and whatever the sandbox does next changes nothing here.
    pub async fn pin(
        host: &GitHost,
        (forge, name): (&Forge, &RepoName),
        branch: RefName,
        (daemon, survey): (&Daemon, &SurveyResponse),
        progress: &ProgressReporter,
    ) -> Result<Self> {
        let (new, redactor) = (tip(survey, &branch)?, host.secrets.redactor());
        if redactor.finds(branch.as_str().as_bytes()) {
            return Err(holds_secret("the name of the branch"));
        }
        let remote = forge.remote(name, host)?;
        let source = Origin::Forge(forge.clone().into(), name.clone())
            .open(host, false, progress)
            .await?;
        let mut quarantine =
            Quarantine::new(&host.shared.scratch, &source.folder, source.refs.objects())?;
        let known = quarantine
            .known(object_ids(survey.refs.values().chain(&survey.shallow)))
            .await?;
        if !known.contains(&new) {
            let haves = known
                .iter()
                .chain(source.refs.branches.values())
                .map(ToString::to_string)
                .collect();
            let pack = take_out(
                daemon,
                survey,
                Item::Pack(Range {
                    wants: vec![new.to_string()],
                    haves,
                }),
            );
            quarantine
                .take(pack, std::slice::from_ref(&new), progress)
                .await?;
        }
        let old = source.refs.branches.get(&branch).cloned();
        let mut push = Self {
            branch,
            old,
            new,
            commits: 0,
            large_files: Vec::new(),
            quarantine,
            remote,
            source,
        };
        if let Some(old) = &push.old
            && !push.is_ancestor(old, &push.new).await?
        {
            if push.is_ancestor(&push.new, old).await? {
                return Err(Reason::Rejected
                    .because(format!(
                        "{} is behind the remote's, and has nothing to push",
                        push.branch
                    ))
                    .hint("use git_fetch, and merge"));
            }
            return Err(push.fetch_first());
        }
        push.commits = push
            .list(&["rev-list", "--count"])
            .await?
            .trim()
            .parse()
            .unwrap_or(0);
        let (pointers, mut absent) = (
            push.quarantine
                .scan(std::slice::from_ref(&push.new), &redactor)
                .await?,
            Vec::new(),
        );
        for (pointer, path) in &pointers {
            match push
                .quarantine
                .take_large_file(
                    pointer,
                    path,
                    take_out(daemon, survey, Item::Lfs(pointer.oid.clone())),
                    &redactor,
                )
                .await
            {
                Err(failure) if failure.reason == Reason::NotFound => absent.push(pointer.clone()),
                taken => push.large_files.push(taken.map(|_| pointer.clone())?),
            }
        }
        match (Lfs {
            host,
            remote: &push.remote,
        })
        .first_missing(&absent)
        .await
        {
            None => Ok(push),
            Some((pointer, failure)) => Err(Reason::NotFound
                .because(format!(
                    "{} is an LFS pointer whose content is not in the sandbox, and {}",
                    pointers[&pointer], failure.message
                ))
                .hint("commit the real file in its place")),
        }
    }

    /// How many bytes came out of the sandbox.
    pub fn bytes(&self) -> u64 {
        self.quarantine.bytes
    }

    pub fn url(&self) -> &str {
        &self.remote.url
    }

    pub fn is_to_default_branch(&self) -> bool {
        self.source.refs.default_branch.as_ref() == Some(&self.branch)
    }

    /// The commits that would leave, each with its size, and what they change together.
    pub async fn describe(&self) -> Result<String> {
        let limit = format!("--max-count={MAX_LISTED}");
        let options = ["--no-ext-diff", "--no-textconv", "--no-renames"];
        let log = self
            .list(
                &[
                    &[
                        "log",
                        &limit,
                        "--shortstat",
                        "--format=%h %<(60,trunc)%an%x00%<(200,trunc)%s",
                    ],
                    &options[..],
                ]
                .concat(),
            )
            .await?;
        let tidy = |line: &str| {
            line.split('\0')
                .map(str::trim_end)
                .collect::<Vec<_>>()
                .join(": ")
                + "\n"
        };
        let mut text: String = log
            .split('\n')
            .filter(|line| !line.is_empty())
            .map(tidy)
            .collect();
        if self.commits > MAX_LISTED {
            text += &format!("and {} earlier commits\n", self.commits - MAX_LISTED);
        }
        // A new branch is measured from where it leaves the default one.
        let edge = self
            .list(&["rev-list", "--boundary", "--topo-order"])
            .await?;
        let edge = edge
            .lines()
            .find_map(|line| line.strip_prefix('-'))
            .unwrap_or(if self.commits == 0 {
                self.new.as_str()
            } else {
                EMPTY_TREE
            });
        let range = [
            self.old.as_ref().map_or(edge, ObjectId::as_str),
            self.new.as_str(),
        ];
        let stat = self.quarantine.git().set("core.quotePath", "false").args([
            "diff",
            "--stat=200,150",
            "--stat-graph-width=20",
            "--stat-count=1000",
        ]);
        Ok(text + "\n" + &stat.args(options).args(range).run().await?)
    }

    /// The submodules that the push points at other commits. Those commits do not leave with it.
    pub async fn moved_submodules(&self) -> Result<BTreeSet<String>> {
        let changes = self
            .list(&[
                "log",
                "--max-count=1000",
                "--format=",
                "--raw",
                "--no-renames",
                "--diff-filter=M",
            ])
            .await?;
        let links = changes
            .lines()
            .filter(|line| line.starts_with(":160000 160000 "));
        Ok(links
            .filter_map(|line| Some(line.split_once('\t')?.1.to_owned()))
            .take(20)
            .collect())
    }

    /// Returns what the forge said. LFS files go first, so that no pointer arrives without its content.
    pub async fn send(&self, host: &GitHost, progress: &ProgressReporter) -> Result<String> {
        Lfs {
            host,
            remote: &self.remote,
        }
        .upload(self.quarantine.path(), &self.large_files, progress)
        .await?;
        let target = format!("refs/heads/{}", self.branch);
        // This forces nothing: `new` descends from `old`, and the lease makes the forge refuse if the branch is anywhere
        // else. Without it, a branch that was rewound meanwhile would get back commits that nobody was shown.
        let lease = format!(
            "--force-with-lease={target}:{}",
            self.old.as_ref().map_or("", ObjectId::as_str)
        );
        let git = self
            .quarantine
            .git()
            .reaching(&self.remote)
            .reporting(progress, format!("Pushing to {}", self.remote.url));
        let git = git.args([
            "push",
            "--porcelain",
            "--progress",
            "--no-verify",
            &lease,
            "--",
            &self.remote.url,
            &format!("{}:{target}", self.new),
        ]);
        let ran = git.attempt(Vec::new()).await?;
        let report = String::from_utf8_lossy(&ran.output).into_owned();
        let words: Vec<_> = ran
            .complaint
            .lines()
            .filter_map(|line| line.strip_prefix("remote: "))
            .collect();
        match report.lines().find_map(|line| line.strip_prefix("!\t")?.rsplit('\t').next()) {
            _ if ran.succeeded => Ok(words.join("\n")),
            Some(status) if status.starts_with("[rejected]") => Err(self.fetch_first()),
            Some(status) if status.starts_with("[remote rejected]") => Err(Reason::Rejected
                .because(format!("the forge refused the push: {status}\n{}", words.join("\n")).trim_end())
                .hint("nothing was pushed; if the branch has moved, use git_fetch first, and if it is protected, push another")),
            _ => self.settle(ran).await,
        }
    }

    /// Git did not hear how the push ended, so the forge is asked. The push is never simply made again.
    async fn settle(&self, ran: Ran) -> Result<String> {
        let failure = ran
            .answered(&self.remote)
            .err()
            .unwrap_or_else(|| Reason::Unavailable.because("the push failed"));
        match mirror::ask(&self.remote).await {
            Ok(refs) if refs.branches.get(&self.branch) == Some(&self.new) => {
                Ok("The connection broke, but the forge has the push.".into())
            }
            Ok(refs) if refs.branches.get(&self.branch) == self.old.as_ref() => Err(Failure {
                message: format!("{}\nThe forge does not have the push.", failure.message),
                ..failure
            }),
            _ if failure.reason != Reason::Unavailable => Err(failure),
            _ => Err(Reason::OutcomeUnknown
                .because(format!(
                    "the push may or may not have arrived: {}",
                    failure.message
                ))
                .hint("call git_push again: it asks the forge first, and sends nothing twice")),
        }
    }

    /// Runs a command on the commits that the branch gains, whether or not the forge has them on another.
    async fn list(&self, arguments: &[&str]) -> Result<String> {
        let refs = &self.source.refs;
        let start = self
            .old
            .as_ref()
            .or_else(|| refs.branches.get(refs.default_branch.as_ref()?));
        self.quarantine
            .git()
            .args(arguments)
            .args([self.new.to_string()])
            .args(start.map(|start| format!("^{start}")))
            .run()
            .await
    }

    async fn is_ancestor(&self, old: &ObjectId, new: &ObjectId) -> Result<bool> {
        Ok(self
            .quarantine
            .git()
            .args(["merge-base", "--is-ancestor", old.as_str(), new.as_str()])
            .attempt(Vec::new())
            .await?
            .succeeded)
    }

    fn fetch_first(&self) -> Failure {
        Reason::Rejected
            .because(format!(
                "the remote's {} is not where this push starts from, and a push is never forced",
                self.branch
            ))
            .hint("fetch first with git_fetch, merge or rebase, and push again; or push under a new branch name")
    }
}

fn tip(survey: &SurveyResponse, branch: &RefName) -> Result<ObjectId> {
    survey
        .refs
        .get(&format!("refs/heads/{branch}"))
        .and_then(|commit| ObjectId::new(commit))
        .ok_or_else(|| {
            let branches: Vec<_> = survey
                .refs
                .keys()
                .filter_map(|name| name.strip_prefix("refs/heads/"))
                .take(20)
                .collect();
            let hint = format!(
                "commit on it first, after `git switch -c {branch}`; the branches are: {}",
                branches.join(", ")
            );
            Reason::NotFound
                .because(format!("{} has no branch {branch}", survey.path))
                .hint(hint)
        })
}

fn take_out(daemon: &Daemon, survey: &SurveyResponse, item: Item) -> Pieces<'static> {
    let (daemon, request) = (
        daemon.clone(),
        SendRequest {
            path: survey.path.clone(),
            item: Some(item),
        },
    );
    let pieces = futures_util::stream::once(async move {
        daemon.send(request).await.map(tonic::Response::into_inner)
    })
    .try_flatten();
    pieces.map(|piece| Ok(piece?.data)).boxed()
}
