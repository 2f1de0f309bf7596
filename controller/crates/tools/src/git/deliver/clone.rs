//! Clones a repository and its submodules into a sandbox.

use sandboxctl_config::Author;
use sandboxd_proto::{Reason, Result, daemon::Checkout};

use super::{
    Delivery, DeliveryReport, DeliveryRequest,
    transfer::{Branches, Transfer, new_arrival},
};
use crate::git::{
    RefName, RepoName,
    contents::Submodule,
    origin::Origin,
    pack::{PackRequest, PackStream},
    source::Target,
};

const MAX_SUBMODULES: usize = 200;

struct ClonedRepo {
    origin: Origin,
    report: DeliveryReport,
    /// The repository's direct submodules, which are not cloned yet.
    submodules: Vec<Submodule>,
}

struct PendingSubmodule {
    parent: Origin,
    /// The path relative to the top-level repository.
    full_path: String,
    submodule: Submodule,
}

impl Delivery<'_> {
    /// Clones a repository and, depth first, its submodules. `authorize` may deny a submodule's repository.
    ///
    /// A submodule that fails is listed in [`DeliveryReport::missing`], and does not fail the clone.
    pub async fn clone_recursive(
        &self,
        origin: Origin,
        order: DeliveryRequest,
        author: &Author,
        authorize: &(dyn Fn(&RepoName) -> Result<()> + Sync),
    ) -> Result<DeliveryReport> {
        let root = self.clone_one(origin, &order, author).await?;
        let mut report = root.report;
        let mut stack = Vec::new();
        push_submodules(&mut stack, &root.origin, "", root.submodules);
        let mut attempts = 0;
        while let Some(pending) = stack.pop() {
            attempts += 1;
            let result = if attempts > MAX_SUBMODULES {
                Err(Reason::LimitExceeded
                    .because(format!("there are more than {MAX_SUBMODULES} submodules")))
            } else {
                self.clone_submodule(&pending, &order, author, authorize)
                    .await
            };
            let path = pending.full_path;
            match result {
                Ok(cloned) => {
                    report.bytes += cloned.report.bytes;
                    for (item, reason) in cloned.report.missing {
                        report.missing.push((format!("{item} in {path}"), reason));
                    }
                    let prefix = format!("{path}/");
                    push_submodules(&mut stack, &cloned.origin, &prefix, cloned.submodules);
                    report.submodules.push(path);
                }
                Err(failure) => {
                    let item = format!("submodule {path}");
                    report.missing.push((item, failure.message));
                }
            }
        }
        Ok(report)
    }

    async fn clone_submodule(
        &self,
        pending: &PendingSubmodule,
        root_order: &DeliveryRequest,
        author: &Author,
        authorize: &(dyn Fn(&RepoName) -> Result<()> + Sync),
    ) -> Result<ClonedRepo> {
        let Submodule { path, commit, url } = &pending.submodule;
        let is_unsafe = |segment| matches!(segment, "" | "." | ".." | ".git");
        if path.split('/').any(is_unsafe) {
            return Err(Reason::LimitExceeded
                .because("its path has an empty, `.`, `..` or `.git` component"));
        }
        let origin = pending.parent.submodule(path, url.as_deref())?;
        if let Origin::Forge(_, name) = &origin {
            authorize(name)?;
        }
        let order = DeliveryRequest {
            path: format!("{}/{}", root_order.path, pending.full_path),
            reference: Some(RefName::new(commit.as_str())?),
            depth: root_order.depth,
        };
        self.clone_one(origin, &order, author).await
    }

    async fn clone_one(
        &self,
        origin: Origin,
        order: &DeliveryRequest,
        author: &Author,
    ) -> Result<ClonedRepo> {
        let has_full_history = order.depth.is_none();
        let names_commit = order.reference.as_ref().is_some_and(RefName::is_hex);
        let is_full_clone = has_full_history && !names_commit;
        let mut source = origin.open(self.host, is_full_clone, self.progress).await?;
        let target = source.resolve(order.reference.as_ref()).await?;

        // As with `git clone --depth`, a shallow clone gets only one branch.
        let mut branches = Branches::new();
        for (branch, commit) in &source.refs.branches {
            if has_full_history || target.branch.as_ref() == Some(branch) {
                branches.insert(branch, commit);
            }
        }

        let mut request = PackRequest {
            depth: order.depth,
            ..Default::default()
        };
        let mut existing_packs = Vec::new();
        if has_full_history && let Some(packs) = &source.exact_packs {
            existing_packs.clone_from(packs);
        } else {
            if has_full_history {
                request.wants.extend(source.refs.objects().cloned());
            }
            if let Some(commit) = &target.commit {
                request.wants.push(commit.clone());
            }
        }
        let pack = PackStream::start(&source, &request).await?;
        let shallow = !pack.shallow.is_empty();

        let checkout = new_checkout(&target, author);
        let mut arrival = new_arrival(&source, &order.path, "origin", &branches, &pack);
        arrival.track = checkout.branch.clone();
        arrival.checkout = Some(checkout);
        let transfer = Transfer {
            source: &source,
            arrival,
            existing_packs,
            pack,
            commit: target.commit.as_ref(),
            existing_clone: None,
        };
        let sent = match self.send(transfer).await {
            Ok(sent) => sent,
            Err(failure) => {
                // A corrupt mirror fails with one of these reasons.
                if matches!(failure.reason, Reason::Unavailable | Reason::Internal) {
                    source.schedule_repack();
                }
                return Err(failure);
            }
        };
        Ok(ClonedRepo {
            origin,
            report: DeliveryReport {
                branch: target.branch,
                commit: target.commit,
                shallow,
                ..sent.report
            },
            submodules: sent.submodules,
        })
    }
}

/// Pushes in reverse, so that the submodules are popped in their original order.
fn push_submodules(
    stack: &mut Vec<PendingSubmodule>,
    parent: &Origin,
    path_prefix: &str,
    submodules: Vec<Submodule>,
) {
    for submodule in submodules.into_iter().rev() {
        stack.push(PendingSubmodule {
            parent: parent.clone(),
            full_path: format!("{path_prefix}{}", submodule.path),
            submodule,
        });
    }
}

fn new_checkout(target: &Target, author: &Author) -> Checkout {
    let branch = target.branch.as_ref().map(ToString::to_string);
    let commit = target.commit.as_ref().map(ToString::to_string);
    Checkout {
        branch: branch.unwrap_or_default(),
        commit: commit.unwrap_or_default(),
        author_name: author.name.clone(),
        author_email: author.email.clone(),
    }
}
