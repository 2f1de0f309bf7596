//! `diff` and `pull`.

use std::{
    collections::BTreeMap,
    fmt, fs,
    io::{self, IsTerminal},
    path::PathBuf,
    process::{Command, Stdio},
};

use futures_util::{StreamExt, TryStreamExt};
use sandboxctl_host::{progress::ProgressReporter, secrets::Redactor};
use sandboxctl_server::client::Client;
use sandboxctl_tools::git::{ObjectId, Pieces, Quarantine, RefName, object_ids};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{ExportRequest, SurveyRequest, SurveyResponse},
    daemon::{Patch, Range, SendRequest, SendResponse, send_request::Item},
    lfs::object_path,
};

use super::{args::Repository, bar::Bar, display};

/// How many paths of each kind `diff` names as left out. The rest are counted.
const MAX_NAMED: usize = 50;

pub(super) async fn diff(client: &Client, which: Repository, base: Option<String>) -> Result<()> {
    let path = survey(client, &which)
        .await?
        .repository
        .unwrap_or_default()
        .path;
    let mut pieces = export(
        client,
        &which.id,
        &path,
        Item::Patch(Patch {
            base: base.clone(),
            ..Default::default()
        }),
    );
    let mut next = pieces.try_next().await?;
    if base.is_some() && next.as_ref().is_none_or(|first| first.base != base) {
        return Err(Reason::Setup
            .because("the sandbox's daemon or its controller is too old for --base")
            .hint("restart them with this release, or run `git diff` in the sandbox"));
    }
    let on_terminal = io::stdout().is_terminal();
    let mut decoder = encoding_rs::UTF_8.new_decoder_without_bom_handling();
    let mut left_out = LeftOut::default();
    while let Some(SendResponse {
        data,
        nested,
        pointers,
        unreadable,
        ignored,
        base: _,
    }) = next
    {
        if on_terminal {
            let mut text = String::with_capacity(
                decoder
                    .max_utf8_buffer_length(data.len())
                    .unwrap_or_default(),
            );
            let _ = decoder.decode_to_string(&data, &mut text, false);
            display::write(display::harmless(&text).as_bytes());
        } else {
            display::write(&data);
        }
        for inner in nested {
            display::tell(&format!(
                "{inner} is a repository of its own, whose files this patch leaves out. See --path {path}/{inner}"
            ));
        }
        left_out.pointers.extend(pointers);
        left_out.unreadable.extend(unreadable);
        left_out.ignored.extend(ignored);
        next = pieces.try_next().await?;
    }
    left_out.tell();
    Ok(())
}

/// The files whose content a patch does not hold.
#[derive(Default)]
struct LeftOut {
    pointers: PathList,
    unreadable: PathList,
    ignored: PathList,
}

impl LeftOut {
    fn tell(&self) {
        if self.pointers.count > 0 {
            display::tell(&format!(
                "This patch has only LFS pointers for {} of its files, such as {}. Commit them and use `sandboxctl pull`",
                self.pointers.count,
                self.pointers.named.join(", ")
            ));
        }
        if self.unreadable.count > 0 {
            display::tell(&format!(
                "Left out, because the sandbox cannot read them: {}",
                self.unreadable
            ));
        }
        if self.ignored.count > 0 {
            display::tell(&format!(
                "Left out, because git ignores them: {}",
                self.ignored
            ));
        }
    }
}

/// The first paths of a list, and the length of all of it.
#[derive(Default)]
struct PathList {
    named: Vec<String>,
    count: usize,
}

impl PathList {
    fn extend(&mut self, paths: Vec<String>) {
        self.count += paths.len();
        self.named
            .extend(paths.into_iter().take(MAX_NAMED - self.named.len()));
    }
}

impl fmt::Display for PathList {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.named.join(", "))?;
        if self.count > self.named.len() {
            write!(out, " and {} more", self.count - self.named.len())?;
        }
        Ok(())
    }
}

/// Only checked objects reach the user's repository, and only under `refs/remotes/sandbox`. No tag comes with them.
pub(super) async fn pull(client: &Client, which: Repository) -> Result<()> {
    let not_one = |_| {
        Reason::Setup
            .because("the current folder is not in a git repository")
            .hint("run this in the repository that is to get the branches")
    };
    let own = PathBuf::from(
        git(&["rev-parse", "--path-format=absolute", "--git-common-dir"])
            .map_err(not_one)?
            .trim_end_matches('\n'),
    );
    let SurveyResponse {
        repository,
        sandbox_name,
    } = survey(client, &which).await?;
    let (repository, prefix) = (
        repository.unwrap_or_default(),
        format!("refs/remotes/sandbox/{}", ref_part(&sandbox_name)),
    );
    let mut branches = BTreeMap::new();
    for (name, commit) in repository
        .refs
        .iter()
        .filter_map(|(name, commit)| Some((name.strip_prefix("refs/heads/")?, commit)))
    {
        match RefName::branch(name).ok().zip(ObjectId::new(commit)) {
            Some((name, commit)) => drop(branches.insert(name, commit)),
            None => display::tell(&format!(
                "Left out the branch {name:?}, whose name is not a plain one"
            )),
        }
    }
    // A clone at a tag or a commit starts on no branch, and commits are made there all the same.
    let head = repository
        .refs
        .get("HEAD")
        .and_then(|head| ObjectId::new(head));
    if let Some(head) = head.filter(|head| !branches.values().any(|commit| commit == head)) {
        branches
            .entry(RefName::new("detached-head")?)
            .or_insert(head);
    }
    let earlier = git(&["for-each-ref", "--format=%(refname) %(objectname)", &prefix])?;
    let earlier: BTreeMap<_, _> = earlier
        .lines()
        .filter_map(|line| line.split_once(' '))
        .collect();
    branches.retain(|name, _| {
        let own = format!("{prefix}/{name}");
        let clash =
            earlier.keys().find(|other| own.starts_with(&format!("{other}/")) || other.starts_with(&format!("{own}/")));
        clash
            .inspect(|other| {
                display::tell(&format!(
                    "Left out {name}: an earlier pull is in its way. `git update-ref -d {other}` deletes that"
                ))
            })
            .is_none()
    });
    if branches.is_empty() {
        return Err(Reason::NotFound
            .because(format!("{} has no branch with a commit", repository.path))
            .hint("`sandboxctl diff` shows what is not committed"));
    }
    let tips: Vec<_> = git(&["for-each-ref", "--format=%(objectname)"])?
        .lines()
        .filter_map(ObjectId::new)
        .collect();
    let (mut quarantine, wants) = (
        Quarantine::new(&own, &own, tips.iter())?,
        Vec::from_iter(branches.values().cloned()),
    );
    let known = quarantine
        .known(object_ids(
            repository.refs.values().chain(&repository.shallow),
        ))
        .await?;
    let range = Range {
        wants: wants.iter().map(ToString::to_string).collect(),
        haves: known.iter().chain(&tips).map(ToString::to_string).collect(),
    };
    let take = |item| -> Pieces<'static> {
        export(client, &which.id, &repository.path, item)
            .map_ok(|piece| piece.data)
            .boxed()
    };
    let receive = async {
        let bar = Bar::default();
        quarantine
            .take(
                take(Item::Pack(range)),
                &wants,
                &ProgressReporter::new(move |progress| bar.show(progress)),
            )
            .await?;
        for (pointer, path) in quarantine.scan(&wants, &Redactor::default()).await? {
            let Some(place) = object_path(&own, &pointer.oid).filter(|place| !place.exists())
            else {
                continue;
            };
            match quarantine
                .take_large_file(
                    &pointer,
                    &path,
                    take(Item::Lfs(pointer.oid.clone())),
                    &Redactor::default(),
                )
                .await
            {
                Err(failure) if failure.reason == Reason::NotFound => display::tell(&format!(
                    "The sandbox has only a pointer for the LFS file {path}"
                )),
                taken => {
                    let (taken, folder) = (taken?, place.parent().unwrap_or(&own));
                    fs::create_dir_all(folder)
                        .and_then(|()| fs::rename(taken, &place))
                        .map_err(|error| Failure::io("store an LFS file", error))?;
                }
            }
        }
        Ok::<_, Failure>(())
    };
    tokio::select! {
        received = receive => received?,
        _ = tokio::signal::ctrl_c() => return Err(Reason::Cancelled.because("the pull was interrupted, and no ref was changed")),
    }
    let packed: String = branches
        .iter()
        .map(|(name, commit)| format!("{commit} refs/heads/{name}\n"))
        .collect();
    fs::write(quarantine.path().join("packed-refs"), packed)
        .map_err(|error| Failure::io("note the branches", error))?;
    let options = [
        "--quiet",
        "--atomic",
        "--no-tags",
        "--no-prune",
        "--no-recurse-submodules",
        "--no-write-fetch-head",
        "--no-auto-maintenance",
    ];
    let (from, refspec) = (
        quarantine.path().to_string_lossy(),
        format!("+refs/heads/*:{prefix}/*"),
    );
    git(&[
        &["-c", "protocol.file.allow=always", "fetch"],
        &options[..],
        &["--", &from, &refspec],
    ]
    .concat())?;
    let row = |(name, commit): (&RefName, &ObjectId)| {
        let before = earlier
            .get(format!("{prefix}/{name}").as_str())
            .filter(|before| **before != commit.as_str());
        [
            commit.short().to_owned(),
            format!("{}/{name}", &prefix["refs/remotes/".len()..]),
            before
                .map(|before| format!("was {before:.12}"))
                .unwrap_or_default(),
        ]
    };
    display::table(branches.iter().map(row));
    Ok(())
}

/// A sandbox's name can hold dots where a ref's cannot.
fn ref_part(name: &str) -> String {
    if RefName::new(name).is_ok() {
        name.to_owned()
    } else {
        name.replace('.', "-")
    }
}

async fn survey(client: &Client, which: &Repository) -> Result<SurveyResponse> {
    Ok(client
        .repositories()
        .survey(SurveyRequest {
            sandbox: which.id.clone(),
            path: which.path.clone(),
        })
        .await?
        .into_inner())
}

fn export(
    client: &Client,
    sandbox: &str,
    path: &str,
    item: Item,
) -> futures_util::stream::BoxStream<'static, Result<SendResponse>> {
    let (mut repositories, item) = (
        client.repositories(),
        Some(SendRequest {
            path: path.into(),
            item: Some(item),
        }),
    );
    let request = ExportRequest {
        sandbox: sandbox.into(),
        item,
    };
    let pieces = futures_util::stream::once(async move {
        repositories
            .export(request)
            .await
            .map(tonic::Response::into_inner)
    })
    .try_flatten();
    pieces
        .map(|piece| Ok(piece?.piece.unwrap_or_default()))
        .boxed()
}

/// The user's own git, in the user's own repository.
fn git(arguments: &[&str]) -> Result<String> {
    let output = Command::new("git")
        .args(arguments)
        .stdin(Stdio::null())
        .output()
        .map_err(|error| Failure::io("run git", error))?;
    if !output.status.success() {
        return Err(Reason::Rejected.because(format!(
            "git failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        )));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
