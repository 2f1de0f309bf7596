//! Updates the remote branches and tags of a clone in a sandbox.

use std::collections::BTreeSet;

use sandboxd_proto::{Result, daemon::SurveyResponse};

use super::{
    Delivery, DeliveryReport, DeliveryRequest,
    transfer::{Branches, Transfer, new_arrival},
};
use crate::git::{
    Forge, ObjectId, RefName, RepoName, object_ids,
    origin::open_mirror,
    pack::{PackRequest, PackStream},
    source::{Refs, Target},
};

impl Delivery<'_> {
    /// Fetches `order.reference`, or else all branches and tags, into the clone that `survey` describes.
    pub async fn fetch(
        &self,
        forge: &Forge,
        name: &RepoName,
        order: &DeliveryRequest,
        survey: &SurveyResponse,
    ) -> Result<DeliveryReport> {
        let mut source = open_mirror(self.host, forge, name, false, self.progress).await?;
        let target = source.resolve(order.reference.as_ref()).await?;
        let remote =
            find_remote(survey, forge, name).unwrap_or_else(|| unused_remote_name(survey, name));
        let planner = FetchPlanner {
            order,
            survey,
            refs: &source.refs,
            target: &target,
            tracking_prefix: format!("refs/remotes/{remote}/"),
        };
        let branches = planner.branches();
        let pack = PackStream::start(&source, &planner.pack_request(&branches)).await?;
        let moved = planner.moved_branches(&branches);

        let mut arrival = new_arrival(&source, &survey.path, &remote, &branches, &pack);
        if order.reference.is_none() {
            arrival.prune = true;
        } else if let Some(commit) = &target.commit {
            arrival.fetch_head = commit.to_string();
        }
        let mut boundary = survey.shallow.iter().chain(&pack.shallow);
        let shallow = boundary.any(|commit| !pack.unshallow.contains(commit));
        let transfer = Transfer {
            source: &source,
            arrival,
            existing_packs: Vec::new(),
            pack,
            commit: target.commit.as_ref(),
            existing_clone: Some(&survey.path),
        };
        let sent = self.send(transfer).await?;
        Ok(DeliveryReport {
            branch: target.branch,
            commit: target.commit,
            shallow,
            remote,
            moved,
            ..sent.report
        })
    }
}

/// Compares the forge's refs with the sandbox's, to decide what a fetch sends.
struct FetchPlanner<'a> {
    order: &'a DeliveryRequest,
    /// The state of the clone in the sandbox.
    survey: &'a SurveyResponse,
    /// The forge's refs.
    refs: &'a Refs,
    target: &'a Target,
    /// `refs/remotes/REMOTE/`.
    tracking_prefix: String,
}

impl<'a> FetchPlanner<'a> {
    fn is_full_fetch(&self) -> bool {
        self.order.reference.is_none()
            && self.order.depth.is_none()
            && self.survey.shallow.is_empty()
    }

    /// Returns the commit of the clone's remote-tracking branch for `branch`.
    fn tracked_commit(&self, branch: &RefName) -> Option<&str> {
        let name = format!("{}{branch}", self.tracking_prefix);
        self.survey.refs.get(&name).map(String::as_str)
    }

    /// Selects the branches to update. A shallow clone gets only the target and the branches that it already tracks.
    fn branches(&self) -> Branches<'a> {
        let mut branches = Branches::new();
        for (branch, commit) in &self.refs.branches {
            let is_requested = self.is_full_fetch()
                || self.target.branch.as_ref() == Some(branch)
                || (self.order.reference.is_none() && self.tracked_commit(branch).is_some());
            if is_requested {
                branches.insert(branch, commit);
            }
        }
        branches
    }

    fn pack_request(&self, branches: &Branches<'a>) -> PackRequest {
        let mut wants: BTreeSet<&ObjectId> = branches.values().copied().collect();
        if let Some(commit) = &self.target.commit {
            wants.insert(commit);
        }
        if let Some(reference) = &self.order.reference
            && let Some(tag) = self.refs.tags.get(reference)
        {
            wants.insert(tag);
        }
        if self.is_full_fetch() {
            for (tag, object) in &self.refs.tags {
                if !self.survey.refs.contains_key(&format!("refs/tags/{tag}")) {
                    wants.insert(object);
                }
            }
        }
        let haves: BTreeSet<_> = object_ids(self.survey.refs.values()).collect();
        // To deepen a commit's history, git must be asked for that commit even if the clone has it.
        if self.order.depth.is_none() {
            wants.retain(|object| !haves.contains(*object));
        }
        PackRequest {
            wants: wants.into_iter().cloned().collect(),
            haves: haves.into_iter().collect(),
            shallow: object_ids(&self.survey.shallow).collect(),
            depth: self.order.depth,
        }
    }

    /// Returns the value of [`DeliveryReport::moved`].
    fn moved_branches(&self, branches: &Branches<'a>) -> Vec<(String, Option<ObjectId>)> {
        let mut moved = Vec::new();
        for (&branch, &commit) in branches {
            if self.tracked_commit(branch) != Some(commit.as_str()) {
                moved.push((branch.to_string(), Some(commit.clone())));
            }
        }
        // A fetch of one ref deletes no branches.
        if self.order.reference.is_some() {
            return moved;
        }
        for name in self.survey.refs.keys() {
            if let Some(branch) = name.strip_prefix(&self.tracking_prefix)
                && let Ok(branch) = RefName::new(branch)
                && branch.as_str() != "HEAD"
                && !branches.contains_key(&branch)
            {
                moved.push((branch.to_string(), None));
            }
        }
        moved
    }
}

/// Returns the name of the clone's remote that points at the repository `name`. Prefers `origin`.
pub fn find_remote(survey: &SurveyResponse, forge: &Forge, name: &RepoName) -> Option<String> {
    let points_at_repo = |url: &str| {
        forge
            .locate(url)
            .is_some_and(|found| found.as_str().eq_ignore_ascii_case(name.as_str()))
    };
    if let Some(url) = survey.remotes.get("origin")
        && points_at_repo(url)
    {
        return Some("origin".to_owned());
    }
    for (remote, url) in &survey.remotes {
        if points_at_repo(url) && RefName::new(remote).is_ok() {
            return Some(remote.clone());
        }
    }
    None
}

/// Picks a name for a new remote, so that a second repository, such as a fork's upstream, does not overwrite the
/// remote branches of the first.
fn unused_remote_name(survey: &SurveyResponse, name: &RepoName) -> String {
    for remote in ["origin".to_owned(), name.owner().replace('.', "-")] {
        if !survey.remotes.contains_key(&remote) {
            return remote;
        }
    }
    let stem = name.as_str().replace(['/', '.'], "-");
    let mut number = 1;
    loop {
        let remote = format!("{stem}-{number}");
        if !survey.remotes.contains_key(&remote) {
            return remote;
        }
        number += 1;
    }
}
