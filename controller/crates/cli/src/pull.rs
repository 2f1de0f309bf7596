//! The `pull` command.
//!
//! A sandbox's objects go to a quarantine, where they are checked before the user's git fetches them. Only refs under
//! `refs/remotes/sandbox` change, and no tags are fetched.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use futures_util::{StreamExt, TryStreamExt};
use sandboxctl_host::{progress::ProgressReporter, secrets::Redactor};
use sandboxctl_server::client::Client;
use sandboxctl_tools::git::{ByteStream, ObjectId, Quarantine, RefName, object_ids};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{Range, send_request::Item},
    lfs::object_path,
};

use crate::{
    args::Repository,
    bar::Bar,
    display,
    repository::{export, survey},
};

type Branches = BTreeMap<RefName, ObjectId>;
/// The commit of each ref that an earlier pull created, by the ref's full name.
type TrackingRefs = BTreeMap<String, String>;

pub(crate) async fn run(client: &Client, args: Repository) -> Result<()> {
    let git_dir = find_git_dir()?;
    let survey = survey(client, &args).await?;
    let repository = survey.repository.unwrap_or_default();
    let remote = format!("sandbox/{}", to_ref_component(&survey.sandbox_name));
    let prefix = format!("refs/remotes/{remote}");

    let mut branches = valid_branches(&repository.refs);
    // A clone of a tag or a commit starts on no branch, and commits can still be made there.
    if let Some(head) = repository.refs.get("HEAD")
        && let Some(head) = ObjectId::new(head)
        && !branches.values().any(|commit| *commit == head)
    {
        let name = RefName::new("detached-head")?;
        branches.entry(name).or_insert(head);
    }
    let previous = tracking_refs(&prefix)?;
    skip_conflicting(&mut branches, &prefix, &previous);
    if repository.no_history {
        return Err(Reason::NotFound
            .because(format!(
                "{} is not a git repository that can be pulled",
                repository.path
            ))
            .hint("run `sandboxctl apply` or `sandboxctl diff` to get its changes"));
    }
    if branches.is_empty() {
        return Err(Reason::NotFound
            .because(format!("{} has no branch with a commit", repository.path))
            .hint("run `sandboxctl diff` to see uncommitted changes"));
    }

    let local_tips: Vec<_> = git(&["for-each-ref", "--format=%(objectname)"])?
        .lines()
        .filter_map(ObjectId::new)
        .collect();
    let mut quarantine = Quarantine::new(&git_dir, &git_dir, local_tips.iter())?;
    let advertised = object_ids(repository.refs.values().chain(&repository.shallow));
    let mut haves = Vec::from_iter(quarantine.known_commits(advertised).await?);
    haves.extend(local_tips);
    let wants = Vec::from_iter(branches.values().cloned());
    let source = Source {
        client,
        sandbox: &args.id,
        path: &repository.path,
    };
    tokio::select! {
        downloaded = source.download(&mut quarantine, &wants, &haves, &git_dir) => downloaded?,
        _ = tokio::signal::ctrl_c() => {
            return Err(Reason::Cancelled.because("the pull was interrupted; no refs were changed"));
        }
    }
    fetch_from_quarantine(quarantine.path(), &branches, &prefix)?;

    let mut rows = Vec::new();
    for (name, commit) in &branches {
        let change = match previous.get(&format!("{prefix}/{name}")) {
            Some(old) if old != commit.as_str() => format!("was {old:.12}"),
            _ => String::new(),
        };
        rows.push([
            commit.short().to_owned(),
            format!("{remote}/{name}"),
            change,
        ]);
    }
    display::table(rows);
    Ok(())
}

/// Finds the git directory of the repository that contains the current directory.
fn find_git_dir() -> Result<PathBuf> {
    match git(&["rev-parse", "--path-format=absolute", "--git-common-dir"]) {
        Ok(output) => Ok(output.trim_end_matches('\n').into()),
        Err(_) => Err(Reason::Setup
            .because("the current directory is not in a git repository")
            .hint("run this command in the repository that should receive the branches")),
    }
}

/// A sandbox's name can have dots in places where a ref's cannot.
fn to_ref_component(name: &str) -> String {
    if RefName::new(name).is_ok() {
        name.to_owned()
    } else {
        name.replace('.', "-")
    }
}

/// Picks the branches out of the sandbox's refs, and reports those that are not valid.
fn valid_branches<'a>(refs: impl IntoIterator<Item = (&'a String, &'a String)>) -> Branches {
    let mut branches = Branches::new();
    for (full_name, commit) in refs {
        let Some(name) = full_name.strip_prefix("refs/heads/") else {
            continue;
        };
        if let Ok(name) = RefName::branch(name)
            && let Some(commit) = ObjectId::new(commit)
        {
            branches.insert(name, commit);
        } else {
            display::notice(&format!(
                "Left out the branch {name:?}, because its name is not allowed"
            ));
        }
    }
    branches
}

fn tracking_refs(prefix: &str) -> Result<TrackingRefs> {
    let output = git(&["for-each-ref", "--format=%(refname) %(objectname)", prefix])?;
    let mut refs = TrackingRefs::new();
    for line in output.lines() {
        if let Some((name, commit)) = line.split_once(' ') {
            refs.insert(name.to_owned(), commit.to_owned());
        }
    }
    Ok(refs)
}

/// Drops the branches that git cannot store beside an existing ref, such as `a/b` beside `a`.
fn skip_conflicting(branches: &mut Branches, prefix: &str, previous: &TrackingRefs) {
    let is_below = |child: &str, parent: &str| child.starts_with(&format!("{parent}/"));
    branches.retain(|name, _| {
        let new = format!("{prefix}/{name}");
        for old in previous.keys() {
            if is_below(&new, old) || is_below(old, &new) {
                display::notice(&format!(
                    "Left out {name}, because it conflicts with a ref from an earlier pull. To delete that ref, run \
                     `git update-ref -d {old}`"
                ));
                return false;
            }
        }
        true
    });
}

/// The repository in the sandbox.
struct Source<'a> {
    client: &'a Client,
    sandbox: &'a str,
    path: &'a str,
}

impl Source<'_> {
    fn stream(&self, item: Item) -> ByteStream<'static> {
        export(self.client, self.sandbox, self.path, item)
            .map_ok(|chunk| chunk.data)
            .boxed()
    }

    /// Downloads the commits into the quarantine, and their missing LFS objects into `git_dir`.
    async fn download(
        &self,
        quarantine: &mut Quarantine,
        wants: &[ObjectId],
        haves: &[ObjectId],
        git_dir: &Path,
    ) -> Result<()> {
        let pack = self.stream(Item::Pack(Range {
            wants: wants.iter().map(ToString::to_string).collect(),
            haves: haves.iter().map(ToString::to_string).collect(),
        }));
        let bar = Bar::default();
        let progress = ProgressReporter::new(move |progress| bar.show(progress));
        quarantine.receive_pack(pack, wants, &progress).await?;
        // Clear the bar before anything else is printed.
        drop(progress);

        let redactor = Redactor::default();
        for (pointer, path) in quarantine.scan(wants, &redactor).await? {
            let destination = match object_path(git_dir, &pointer.oid) {
                Some(destination) if !destination.exists() => destination,
                _ => continue,
            };
            let content = self.stream(Item::Lfs(pointer.oid.clone()));
            let downloaded = quarantine.receive_lfs_file(&pointer, &path, content, &redactor);
            match downloaded.await {
                Ok(file) => fs::create_dir_all(destination.parent().unwrap_or(git_dir))
                    .and_then(|()| fs::rename(file, &destination))
                    .map_err(|error| Failure::io("store an LFS file", error))?,
                Err(failure) if failure.reason == Reason::NotFound => display::notice(&format!(
                    "The sandbox has only a pointer for the LFS file {path}, not its content"
                )),
                Err(failure) => return Err(failure),
            }
        }
        Ok(())
    }
}

/// Fetches `branches` into the refs below `prefix`, either all of them or none.
fn fetch_from_quarantine(quarantine: &Path, branches: &Branches, prefix: &str) -> Result<()> {
    let mut packed_refs = String::new();
    for (name, commit) in branches {
        packed_refs += &format!("{commit} refs/heads/{name}\n");
    }
    fs::write(quarantine.join("packed-refs"), packed_refs)
        .map_err(|error| Failure::io("write the list of branches", error))?;
    git(&[
        "-c",
        "protocol.file.allow=always",
        "fetch",
        "--quiet",
        "--atomic",
        "--no-tags",
        "--no-prune",
        "--no-recurse-submodules",
        "--no-write-fetch-head",
        "--no-auto-maintenance",
        "--",
        &quarantine.to_string_lossy(),
        &format!("+refs/heads/*:{prefix}/*"),
    ])?;
    Ok(())
}

/// Runs the user's own git in the current directory, and returns its standard output.
fn git(arguments: &[&str]) -> Result<String> {
    let output = Command::new("git")
        .args(arguments)
        .stdin(Stdio::null())
        .output()
        .map_err(|error| Failure::io("run git", error))?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(Reason::Rejected.because(format!("git failed: {}", stderr.trim())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
