//! Clones and fetches into a sandbox.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use sandboxctl_config::Author;
use sandboxctl_host::progress::ProgressReporter;
use sandboxctl_sandbox::Daemon;
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{
        Arrival, Checkout, LfsObject, Part, ReceiveRequest, ReceiveResponse, SurveyResponse,
        part::Kind, receive_request::Step,
    },
    lfs::object_path,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{
    Forge, GitHost, ObjectId, RefName, RepoName, cannot,
    contents::Contents,
    lfs::Lfs,
    object_ids,
    origin::Origin,
    pack::{Pack, Request},
    source::Source,
};

const PIECE: u64 = 256 * 1024;
const MAX_SUBMODULES: usize = 200;

pub struct Delivery<'a> {
    pub host: &'a GitHost,
    pub daemon: &'a Daemon,
    pub progress: &'a ProgressReporter,
}

#[derive(Clone, Default)]
pub struct Order {
    /// The repository's top folder in the sandbox.
    pub path: String,
    pub reference: Option<RefName>,
    pub depth: Option<u32>,
}

#[derive(Default)]
pub struct Arrived {
    /// The branch and the commit that were asked for, or else the default ones.
    pub branch: Option<RefName>,
    pub commit: Option<ObjectId>,
    pub shallow: bool,
    /// How many bytes crossed.
    pub bytes: u64,
    /// The paths of the submodules that came too.
    pub submodules: Vec<String>,
    /// The submodules and LFS files that did not, each with why.
    pub missing: Vec<(String, String)>,
    /// The name of the remote.
    pub remote: String,
    /// The remote branches that moved, each with where it is now. One that is gone is nowhere.
    pub moved: Vec<(String, Option<ObjectId>)>,
    pub kept_tags: Vec<String>,
}

impl Delivery<'_> {
    /// Clones a repository and its submodules. `admits` may refuse a submodule's repository.
    pub async fn clone_all(
        &self,
        origin: Origin,
        order: Order,
        author: &Author,
        admits: &(dyn Fn(&RepoName) -> Result<()> + Sync),
    ) -> Result<Arrived> {
        let (mut arrived, contents) = self.clone_one(&origin, &order, author).await?;
        let mut waiting: Vec<_> = contents
            .submodules
            .into_iter()
            .rev()
            .map(|submodule| (origin.clone(), String::new(), submodule))
            .collect();
        let mut tried = 0;
        while let Some((parent, above, submodule)) = waiting.pop() {
            let path = format!("{above}{}", submodule.path);
            tried += 1;
            let cloned = async {
                if tried > MAX_SUBMODULES
                    || submodule
                        .path
                        .split('/')
                        .any(|part| ["", ".", "..", ".git"].contains(&part))
                {
                    return Err(Reason::LimitExceeded
                        .because("there are too many submodules, or its path is not a plain one"));
                }
                let origin = parent.submodule(&submodule.path, submodule.url.as_deref())?;
                if let Origin::Forge(_, name) = &origin {
                    admits(name)?;
                }
                let order = Order {
                    path: format!("{}/{path}", order.path),
                    reference: Some(RefName::new(submodule.commit.as_str())?),
                    depth: order.depth,
                };
                self.clone_one(&origin, &order, author)
                    .await
                    .map(|cloned| (origin, cloned))
            };
            match cloned.await {
                Err(failure) => arrived
                    .missing
                    .push((format!("submodule {path}"), failure.message)),
                Ok((origin, (inner, contents))) => {
                    arrived.bytes += inner.bytes;
                    arrived.missing.extend(
                        inner
                            .missing
                            .into_iter()
                            .map(|(what, why)| (format!("{what} in {path}"), why)),
                    );
                    waiting.extend(
                        contents
                            .submodules
                            .into_iter()
                            .rev()
                            .map(|submodule| (origin.clone(), format!("{path}/"), submodule)),
                    );
                    arrived.submodules.push(path);
                }
            }
        }
        Ok(arrived)
    }

    async fn clone_one(
        &self,
        origin: &Origin,
        order: &Order,
        author: &Author,
    ) -> Result<(Arrived, Contents)> {
        let whole = order.depth.is_none() && !order.reference.as_ref().is_some_and(RefName::is_hex);
        let mut source = origin.open(self.host, whole, self.progress).await?;
        let target = source.resolve(order.reference.as_ref()).await?;
        // As with git, a shallow clone has one branch.
        let branches = source
            .refs
            .branches
            .iter()
            .filter(|(name, _)| order.depth.is_none() || target.branch.as_ref() == Some(name));
        let branches: BTreeMap<_, _> = branches.collect();
        let packs = source.packs.clone().filter(|_| order.depth.is_none());
        let wants = source
            .refs
            .objects()
            .filter(|_| order.depth.is_none())
            .chain(&target.commit)
            .filter(|_| packs.is_none());
        let pack = Pack::start(
            &source,
            &Request {
                wants: wants.cloned().collect(),
                depth: order.depth,
                ..Default::default()
            },
        )
        .await?;
        let branch = target
            .branch
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default();
        let checkout = Checkout {
            branch: branch.clone(),
            commit: target
                .commit
                .as_ref()
                .map(ToString::to_string)
                .unwrap_or_default(),
            author_name: author.name.clone(),
            author_email: author.email.clone(),
        };
        let arrival = Arrival {
            checkout: Some(checkout),
            track: branch,
            ..arrival(&source, &order.path, "origin", &branches, &pack)
        };
        let shallow = !pack.shallow.is_empty();
        let sent = self
            .send(
                &source,
                arrival,
                packs.unwrap_or_default(),
                pack,
                target.commit.as_ref(),
                None,
            )
            .await;
        let may_be_damage =
            |failure: &Failure| matches!(failure.reason, Reason::Unavailable | Reason::Internal);
        let (arrived, contents) = sent.inspect_err(|failure| {
            source
                .lease
                .iter()
                .filter(|_| may_be_damage(failure))
                .for_each(|lease| lease.doubt(&source.folder))
        })?;
        Ok((
            Arrived {
                branch: target.branch,
                commit: target.commit,
                shallow,
                ..arrived
            },
            contents,
        ))
    }

    /// Brings a repository's remote branches and tags up to date, or only the ref that is asked for.
    pub async fn fetch(
        &self,
        forge: &Forge,
        name: &RepoName,
        order: &Order,
        survey: &SurveyResponse,
    ) -> Result<Arrived> {
        let mut source = Origin::Forge(forge.clone().into(), name.clone())
            .open(self.host, false, self.progress)
            .await?;
        let target = source.resolve(order.reference.as_ref()).await?;
        let remote = remote_of(survey, forge, name).unwrap_or_else(|| new_remote(survey, name));
        let prefix = format!("refs/remotes/{remote}/");
        let tracked = |branch: &RefName| survey.refs.get(&format!("{prefix}{branch}"));
        let is_whole =
            order.reference.is_none() && order.depth.is_none() && survey.shallow.is_empty();
        // A shallow repository stays with the branches that it has.
        let is_wanted = |branch: &RefName| {
            is_whole
                || target.branch.as_ref() == Some(branch)
                || (order.reference.is_none() && tracked(branch).is_some())
        };
        let branches: BTreeMap<_, _> = source
            .refs
            .branches
            .iter()
            .filter(|(branch, _)| is_wanted(branch))
            .collect();
        let haves: BTreeSet<_> = object_ids(survey.refs.values()).collect();
        let tags =
            source.refs.tags.iter().filter(|(tag, _)| {
                is_whole && !survey.refs.contains_key(&format!("refs/tags/{tag}"))
            });
        let named_tag = order
            .reference
            .as_ref()
            .and_then(|tag| source.refs.tags.get(tag));
        let wants = branches
            .values()
            .copied()
            .chain(&target.commit)
            .chain(named_tag)
            .chain(tags.map(|(_, object)| object));
        let wants: BTreeSet<_> = wants
            .filter(|object| order.depth.is_some() || !haves.contains(object))
            .cloned()
            .collect();
        let request = Request {
            wants: Vec::from_iter(wants),
            haves: Vec::from_iter(haves),
            shallow: object_ids(&survey.shallow).collect(),
            depth: order.depth,
        };
        let pack = Pack::start(&source, &request).await?;
        let changed = branches.iter().filter(|(branch, commit)| {
            tracked(branch).is_none_or(|known| known != commit.as_str())
        });
        let mut moved: Vec<_> = changed
            .map(|(branch, commit)| (branch.to_string(), Some((*commit).clone())))
            .collect();
        let known = survey
            .refs
            .keys()
            .filter_map(|name| RefName::new(name.strip_prefix(&prefix)?).ok())
            .filter(|_| order.reference.is_none());
        moved.extend(
            known
                .filter(|branch| branch.as_str() != "HEAD" && !branches.contains_key(branch))
                .map(|branch| (branch.to_string(), None)),
        );
        let fetch_head = target
            .commit
            .iter()
            .filter(|_| order.reference.is_some())
            .map(ToString::to_string)
            .collect();
        let arrival = Arrival {
            prune: order.reference.is_none(),
            fetch_head,
            ..arrival(&source, &survey.path, &remote, &branches, &pack)
        };
        let shallow = survey
            .shallow
            .iter()
            .chain(&pack.shallow)
            .any(|commit| !pack.unshallow.contains(commit));
        let (arrived, _) = self
            .send(
                &source,
                arrival,
                Vec::new(),
                pack,
                target.commit.as_ref(),
                Some(&survey.path),
            )
            .await?;
        Ok(Arrived {
            branch: target.branch,
            commit: target.commit,
            shallow,
            remote,
            moved,
            ..arrived
        })
    }

    /// Sends whole `packs`, then `pack`, then the LFS files of `commit` that the repository at `existing` lacks.
    async fn send(
        &self,
        source: &Source,
        arrival: Arrival,
        packs: Vec<PathBuf>,
        mut pack: Pack,
        commit: Option<&ObjectId>,
        existing: Option<&str>,
    ) -> Result<(Arrived, Contents)> {
        let files: Vec<_> = packs
            .iter()
            .flat_map(|pack| [pack.clone(), pack.with_extension("idx")])
            .collect();
        let total = files
            .iter()
            .filter_map(|file| file.metadata().ok())
            .map(|metadata| metadata.len())
            .sum();
        let (sender, steps) = mpsc::channel(8);
        let mut outbox = Outbox {
            sender,
            bytes: 0,
            total,
            progress: self.progress,
        };
        let feed = async move {
            let history = async {
                outbox.put(Step::Arrival(arrival)).await?;
                for file in &files {
                    outbox
                        .put_file(
                            Kind::Indexed(
                                file.file_name()
                                    .unwrap_or_default()
                                    .to_string_lossy()
                                    .into_owned(),
                            ),
                            file,
                        )
                        .await?;
                }
                let mut part = Some(Step::Part(Part {
                    kind: Some(Kind::Pack(true)),
                }));
                while let Some(data) = pack.next().await? {
                    for step in part.take().into_iter().chain([Step::Data(data)]) {
                        outbox.put(step).await?;
                    }
                }
                Ok(())
            };
            let ((), mut contents) = tokio::try_join!(history, Contents::of(source, commit))?;
            if let Some(path) = existing {
                self.leave_out_present(path, &mut contents).await;
            }
            let missing = self
                .send_large_files(source, &contents, &mut outbox)
                .await?;
            outbox.put(Step::Commit(true)).await?;
            Ok((
                Arrived {
                    bytes: outbox.bytes,
                    missing,
                    ..Default::default()
                },
                contents,
            ))
        };
        let mut repos = self.daemon.repos();
        let (fed, received): (Result<(Arrived, Contents)>, _) =
            tokio::join!(feed, repos.receive(ReceiverStream::new(steps)));
        match (fed, received) {
            (Ok((arrived, contents)), Ok(received)) => {
                let ReceiveResponse { kept_tags } = received.into_inner();
                Ok((
                    Arrived {
                        kept_tags,
                        ..arrived
                    },
                    contents,
                ))
            }
            (Err(failure), _) if failure.reason != Reason::Cancelled => Err(failure),
            (_, received) => Err(received.err().map_or_else(stopped, Failure::from)),
        }
    }

    async fn leave_out_present(&self, path: &str, contents: &mut Contents) {
        for pointer in contents.large_files.keys().cloned().collect::<Vec<_>>() {
            let path = object_path(&Path::new(path).join(".git"), &pointer.oid)
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned();
            let found = self
                .daemon
                .files()
                .stat(sandboxd_proto::daemon::StatRequest { path })
                .await;
            if found.is_ok_and(|found| {
                found
                    .get_ref()
                    .entry
                    .as_ref()
                    .is_some_and(|entry| entry.size == pointer.size)
            }) {
                contents.large_files.remove(&pointer);
            }
        }
    }

    /// Returns the files that could not be had.
    async fn send_large_files(
        &self,
        source: &Source,
        contents: &Contents,
        outbox: &mut Outbox<'_>,
    ) -> Result<Vec<(String, String)>> {
        let stored = |oid: &str| object_path(&source.folder, oid).filter(|path| path.exists());
        let absent: Vec<_> = contents
            .large_files
            .keys()
            .filter(|pointer| stored(&pointer.oid).is_none())
            .cloned()
            .collect();
        let failures: BTreeMap<_, _> = match &source.lease {
            Some(lease) => Lfs {
                host: self.host,
                remote: &lease.remote,
            }
            .download(&source.folder, &absent, self.progress)
            .await
            .into_iter()
            .collect(),
            None => BTreeMap::new(),
        };
        let mut missing = Vec::new();
        outbox.total = outbox.bytes.saturating_add(
            contents
                .large_files
                .keys()
                .fold(0, |sum, pointer| pointer.size.saturating_add(sum)),
        );
        for (pointer, paths) in &contents.large_files {
            if let Some(file) = stored(&pointer.oid) {
                outbox
                    .put_file(
                        Kind::Lfs(LfsObject {
                            oid: pointer.oid.clone(),
                            paths: paths.clone(),
                        }),
                        &file,
                    )
                    .await?;
                continue;
            }
            let why = failures
                .get(pointer)
                .map_or("the repository on the host does not have it", |failure| {
                    &failure.message
                });
            missing.extend(paths.iter().map(|path| {
                (
                    format!("LFS file {}", String::from_utf8_lossy(path)),
                    why.to_owned(),
                )
            }));
        }
        Ok(missing)
    }
}

fn arrival(
    source: &Source,
    path: &str,
    remote: &str,
    branches: &BTreeMap<&RefName, &ObjectId>,
    pack: &Pack,
) -> Arrival {
    Arrival {
        path: path.into(),
        remote: remote.into(),
        url: source.url.clone(),
        branches: branches
            .iter()
            .map(|(name, commit)| (name.to_string(), commit.to_string()))
            .collect(),
        default_branch: source
            .refs
            .default_branch
            .iter()
            .map(RefName::as_str)
            .collect(),
        tags: source
            .refs
            .tags
            .iter()
            .map(|(name, object)| (name.to_string(), object.to_string()))
            .collect(),
        shallow: pack.shallow.clone(),
        unshallow: pack.unshallow.clone(),
        ..Default::default()
    }
}

/// The remote of a sandbox's repository that stands for this one.
pub fn remote_of(survey: &SurveyResponse, forge: &Forge, name: &RepoName) -> Option<String> {
    let is_it = |url: &str| {
        forge
            .locate(url)
            .is_some_and(|found| found.as_str().eq_ignore_ascii_case(name.as_str()))
    };
    let mut remotes = survey
        .remotes
        .get_key_value("origin")
        .into_iter()
        .chain(&survey.remotes);
    remotes
        .find(|(remote, url)| is_it(url) && RefName::new(remote).is_ok())
        .map(|(remote, _)| remote.clone())
}

/// A second repository, such as the upstream of a fork, must not take over the branches of the first.
fn new_remote(survey: &SurveyResponse, name: &RepoName) -> String {
    let whole = name.as_str().replace(['/', '.'], "-");
    let names = ["origin".to_owned(), name.owner().replace('.', "-")]
        .into_iter()
        .chain((1..).map(|number| format!("{whole}-{number}")));
    names
        .into_iter()
        .find(|remote| !survey.remotes.contains_key(remote))
        .unwrap_or_default()
}

struct Outbox<'a> {
    sender: mpsc::Sender<ReceiveRequest>,
    bytes: u64,
    total: u64,
    progress: &'a ProgressReporter,
}

impl Outbox<'_> {
    async fn put(&mut self, step: Step) -> Result<()> {
        if let Step::Data(data) = &step {
            self.bytes += data.len() as u64;
            self.progress
                .bytes("Sending to the sandbox", self.bytes, self.total);
        }
        self.sender
            .send(ReceiveRequest { step: Some(step) })
            .await
            .map_err(|_| stopped())
    }

    async fn put_file(&mut self, kind: Kind, path: &Path) -> Result<()> {
        let file = File::open(path).map_err(cannot)?;
        self.put(Step::Part(Part { kind: Some(kind) })).await?;
        loop {
            let mut data = Vec::with_capacity(PIECE as usize);
            if (&file).take(PIECE).read_to_end(&mut data).map_err(cannot)? == 0 {
                return Ok(());
            }
            self.put(Step::Data(data.into())).await?;
        }
    }
}

fn stopped() -> Failure {
    Reason::Cancelled.because("the sandbox stopped taking the transfer")
}
