//! What is known of a mounted directory, and which mounts a sandbox has for it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use ignore::WalkBuilder;
use sandboxctl_host::directory::{Cover, CredentialBlobs, Found, Kind, Plan, Survey, path_bytes};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{ListOwnFilesResponse, OwnSettings, ProtectedPath, protected_path::Mount},
    host_files::{MAX_OWN_FILE_BYTES, MAX_OWN_SETTINGS_ENTRIES, Rules, birth_ns},
};
use sha2::{Digest, Sha256};

/// Each protected path takes a mount, and the kernel allows 100,000 in a namespace.
const MAX_MOUNTS: usize = 10_000;

/// The directory as it was just before the daemon was asked which files are the sandbox's own.
pub(super) struct Observation {
    found: Vec<Found>,
    /// The regular files at or below each settings path that may be the sandbox's own.
    settings_files: BTreeMap<PathBuf, Vec<PathBuf>>,
}

/// Turns a survey of the directory into a plan, and the plan into changes to the sandbox's mounts.
pub(super) struct Tracker {
    pub survey: Survey,
    pub plan: Plan,
    /// The survey has changed, and the sandbox does not reflect that yet.
    pub is_pending: bool,
    /// The credential files that stay readable because the sandbox wrote them.
    own_credentials: BTreeSet<PathBuf>,
    /// The settings that stay writable because the sandbox made them.
    own_settings: BTreeSet<PathBuf>,
    /// The credentials among the git objects of each working tree.
    credential_blobs: BTreeMap<PathBuf, CredentialBlobs>,
    mounted: Mounts,
}

type Mounts = BTreeMap<PathBuf, PathMounts>;

/// The mounts on one path, with the file that they were put on.
#[derive(PartialEq)]
struct PathMounts {
    mounts: Vec<Mount>,
    identity: FileIdentity,
}

/// The inode number and birth time of a file. Absent for one that the controller may not look at.
type FileIdentity = Option<(u64, i64)>;

/// What the helper must do for the sandbox to have the mounts of the plan.
pub(super) struct MountChanges {
    /// In the order to apply them.
    pub steps: Vec<ProtectedPath>,
    result: Mounts,
}

impl Tracker {
    pub(super) fn start(directory: &Path) -> Result<Self> {
        let survey = Survey::watching(directory).map_err(|error| scan_error(directory, error))?;
        Ok(Self {
            survey,
            plan: Plan::default(),
            is_pending: true,
            own_credentials: BTreeSet::new(),
            own_settings: BTreeSet::new(),
            credential_blobs: BTreeMap::new(),
            mounted: Mounts::new(),
        })
    }

    /// Updates the survey, and sets `is_pending` if the plan is affected or the update fails.
    /// `rules` are those of the current plan.
    pub(super) fn update(&mut self, rules: &Rules) -> Result<()> {
        let was_pending = std::mem::replace(&mut self.is_pending, true);
        let is_relevant = |path: &Path| {
            rules.protection(path).is_some()
                || rules.is_pinned(path)
                || self.own_credentials.contains(path)
                || path
                    .ancestors()
                    .any(|item| self.own_settings.contains(item))
        };
        let affects_plan = self
            .survey
            .update(is_relevant)
            .map_err(|error| scan_error(&self.survey.root.path, error))?;
        self.is_pending = was_pending || affects_plan;
        Ok(())
    }

    /// Looks at what the survey has found, and at the files in each settings directory that is not protected yet.
    pub(super) fn observe(&mut self) -> Observation {
        self.own_settings.clear();
        let found = self.survey.found();
        let mut settings_files = BTreeMap::new();
        for item in &found {
            if item.kind == Kind::Settings
                && !self.mounted.contains_key(&item.path)
                && let Some(files) = self.list_files(&item.path)
            {
                settings_files.insert(item.path.clone(), files);
            }
        }
        Observation {
            found,
            settings_files,
        }
    }

    /// The regular files at or below `path`, or `None` if it has too many entries to be the sandbox's own.
    fn list_files(&self, path: &Path) -> Option<Vec<PathBuf>> {
        let root = &self.survey.root;
        let walk = WalkBuilder::new(root.path.join(path))
            .standard_filters(false)
            .build();
        let entries: Vec<_> = walk.take(MAX_OWN_SETTINGS_ENTRIES).flatten().collect();
        if entries.len() >= MAX_OWN_SETTINGS_ENTRIES {
            return None;
        }
        let mut files = Vec::new();
        for entry in entries {
            if entry.file_type().is_some_and(|kind| kind.is_file())
                && let Some(relative) = root.relative(entry.path())
            {
                files.push(relative);
            }
        }
        Some(files)
    }

    /// Records which settings are the sandbox's own. Returns whether any that it created hold content that it did not write.
    pub(super) fn find_own_settings(
        &mut self,
        observation: &Observation,
        own: &ListOwnFilesResponse,
    ) -> bool {
        let mut has_foreign_content = false;
        for item in &observation.found {
            if !was_made_by_sandbox(item, own) {
                continue;
            }
            let Some(files) = observation.settings_files.get(&item.path) else {
                continue;
            };
            let is_own_or_gone =
                |file: &PathBuf| self.is_own_file(file, own) || self.identity(file).is_err();
            if files.iter().all(is_own_or_gone) {
                self.own_settings.insert(item.path.clone());
            } else {
                has_foreign_content = true;
            }
        }
        has_foreign_content
    }

    /// Makes a plan that withholds the sandbox's own credential files too. [`Self::adopt`] takes those out again.
    pub(super) fn draft(
        &mut self,
        observation: Observation,
        own: &ListOwnFilesResponse,
        shared: &[PathBuf],
    ) -> Result<Plan> {
        let mut found = observation.found;
        found.retain(|item| match item.kind {
            Kind::Socket => {
                self.mounted.contains_key(&item.path) || !was_made_by_sandbox(item, own)
            }
            _ => !self.own_settings.contains(&item.path),
        });
        let mut plan = Plan::new(&self.survey.root, &found, shared);
        plan.withhold_git_objects(&self.survey.root, shared, &mut self.credential_blobs)?;
        self.keep_git_paths(&mut plan);
        self.keep_covers(&mut plan);
        Ok(plan)
    }

    /// Carries the protected git paths over to `plan`, except those of deleted working trees. Otherwise the sandbox could
    /// drop a hooks path from the plan by making its repository unreadable for a moment.
    fn keep_git_paths(&self, plan: &mut Plan) {
        let deleted_trees: Vec<_> = self.plan.work_trees.difference(&plan.work_trees).collect();
        for path in &self.plan.git {
            if !deleted_trees.iter().any(|tree| path.starts_with(tree)) {
                plan.git.insert(path.clone());
            }
        }
    }

    /// Carries each cover over to `plan` for as long as its file exists, whatever the sandbox has done to hide that file
    /// from the survey.
    pub(super) fn keep_covers(&self, plan: &mut Plan) {
        for (path, cover) in &self.plan.withheld {
            if self.may_be_mounted_file(path) && !plan.tracked_credentials.contains(path) {
                plan.withheld
                    .entry(path.clone())
                    .or_insert_with(|| cover.clone());
            }
        }
    }

    /// Whether the file at `path` is the one that was mounted over. A file of unknown identity counts as the same.
    fn may_be_mounted_file(&self, path: &Path) -> bool {
        let Ok(current) = self.identity(path) else {
            return false;
        };
        let Some(mounted) = self.mounted.get(path) else {
            return false;
        };
        current.is_none() || mounted.identity.is_none() || current == mounted.identity
    }

    /// The credential files that `plan` would newly cover. The daemon is untrusted, so its answer never uncovers a file.
    pub(super) fn newly_withheld(&self, plan: &Plan) -> BTreeSet<PathBuf> {
        plan.credentials
            .keys()
            .filter(|path| !self.plan.withheld.contains_key(*path))
            .cloned()
            .collect()
    }

    /// Whether a file holds only what the sandbox wrote, or is being written by it.
    pub(super) fn is_own_file(&self, path: &Path, own: &ListOwnFilesResponse) -> bool {
        let root = &self.survey.root;
        if root
            .metadata(path)
            .is_ok_and(|metadata| own.open_inodes.contains(&metadata.ino()))
        {
            return true;
        }
        // One byte more than the daemon hashes, so that a longer file never matches.
        let Ok(content) = root.read(path, MAX_OWN_FILE_BYTES + 1) else {
            return false;
        };
        let hash = Sha256::digest(content);
        own.content_hashes
            .iter()
            .any(|own_hash| own_hash[..] == hash[..])
    }

    /// Makes `plan`, without `own_credentials`, the current plan. Returns the changes that enforce it.
    pub(super) fn adopt(
        &mut self,
        mut plan: Plan,
        own_credentials: BTreeSet<PathBuf>,
    ) -> Result<MountChanges> {
        for path in &own_credentials {
            plan.release(path);
        }
        self.plan = plan;
        self.own_credentials = own_credentials;
        let desired = self.desired_mounts();
        if desired.len() > MAX_MOUNTS {
            return Err(Reason::LimitExceeded
                .because(format!("{} has more than {MAX_MOUNTS} files to protect", self.survey.root.path.display()))
                .hint("delete generated keys and the like on the host, mount a smaller directory, or use --copy"));
        }
        let step = |path: &Path, mount: &Mount| ProtectedPath {
            path: path_bytes(path),
            mount: Some(mount.clone()),
        };
        let mut steps = Vec::new();
        // A file is uncovered once git tracks it, as during a checkout, which writes the index last.
        for (path, PathMounts { mounts, .. }) in &self.mounted {
            let was_covered = mounts
                .iter()
                .any(|mount| !matches!(mount, Mount::ReadOnly(_)));
            if was_covered && self.plan.tracked_credentials.contains(path) {
                steps.push(step(path, &Mount::Uncover(true)));
            }
        }
        for (path, entry) in &desired {
            let PathMounts { mounts, identity } = entry;
            if identity.is_none() || self.mounted.get(path) != Some(entry) {
                steps.extend(mounts.iter().map(|mount| step(path, mount)));
            }
        }
        Ok(MountChanges {
            steps,
            result: desired,
        })
    }

    /// Call this once the helper has made the changes.
    pub(super) fn commit(&mut self, changes: MountChanges) {
        self.mounted = changes.result;
        self.is_pending = false;
    }

    /// The mounts for the files of the plan that exist. A directory sorts before what is in it, and so is mounted first.
    fn desired_mounts(&self) -> Mounts {
        let read_only: BTreeSet<&PathBuf> = self.plan.git.union(&self.plan.settings).collect();
        let mut by_path: BTreeMap<&PathBuf, Vec<Mount>> = BTreeMap::new();
        for path in &read_only {
            let mut parents = path.ancestors().skip(1);
            let has_read_only_parent = parents.any(|parent| read_only.contains(&parent.to_owned()));
            if !has_read_only_parent {
                by_path.entry(path).or_default().push(Mount::ReadOnly(true));
            }
        }
        for (path, cover) in &self.plan.withheld {
            by_path.entry(path).or_default().push(match cover {
                Cover::Hidden => Mount::Hidden(true),
                Cover::Replaced(content) => Mount::Replacement(content.clone().into()),
            });
        }
        let mut desired = Mounts::new();
        for (path, mounts) in by_path {
            if let Ok(identity) = self.identity(path) {
                desired.insert(path.clone(), PathMounts { mounts, identity });
            }
        }
        desired
    }

    /// Fails if no file is there.
    fn identity(&self, path: &Path) -> io::Result<FileIdentity> {
        match self.survey.root.metadata(path) {
            Ok(metadata) => Ok(Some((metadata.ino(), birth_ns(&metadata)))),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(None),
            Err(error) => Err(error),
        }
    }
}

fn was_made_by_sandbox(item: &Found, own: &ListOwnFilesResponse) -> bool {
    let Some(metadata) = &item.metadata else {
        return false;
    };
    match item.kind {
        Kind::Socket => own.socket_inodes.contains(&(metadata.ino() as u32)),
        Kind::Settings => own.settings.contains(&OwnSettings {
            inode: metadata.ino(),
            birth_ns: birth_ns(metadata),
        }),
        _ => false,
    }
}

pub(super) fn scan_error(directory: &Path, error: io::Error) -> Failure {
    let cause = Failure::io(
        format_args!("look for credentials in {}", directory.display()),
        error,
    )
    .message;
    Reason::Setup
        .because(cause)
        .hint("make the directory readable, or mount another")
}
