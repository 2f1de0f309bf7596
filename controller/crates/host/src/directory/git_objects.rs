//! Finds the copies of untracked credential files in a repository's object store.
//!
//! `git stash -u` stores an untracked file as a blob, and so does `git add`. The blob stays after `git stash pop`,
//! `git reset` or `git commit --amend`. It must be withheld like the file itself, unless the history or the index holds
//! the same content.
//!
//! Every function here blocks, and must be called from a blocking thread of the runtime.

use std::{
    collections::{BTreeSet, HashSet},
    path::{Path, PathBuf},
};

use sandboxd_proto::{Reason, Result, host_files::names};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::{
    Root,
    copies::MAX_COMPARED_BYTES,
    git_reader::GitReader,
    git_store::{self, NewObjects, ObjectName, StoreListing, lists_object, read_index},
    repository,
    survey::is_package_dir,
};

/// A shorter line, such as `DEBUG=1`, is too common to say where a blob came from.
const MIN_DISTINCTIVE_LINE_BYTES: usize = 12;
/// How much of a file's start is compared line by line.
const MAX_RESEMBLANCE_BYTES: usize = 8192;
/// How much larger than the largest credential file an earlier version of one is assumed to be, at most.
const MAX_SHRINKAGE_BYTES: u64 = 4096;

/// The credentials in one repository's object store.
pub struct CredentialBlobs {
    /// The directory whose files the repository may have stored.
    tree: PathBuf,
    /// The git directory of a bare repository. That of a working tree is looked up each time, since it can change.
    bare_dir: Option<PathBuf>,
    withheld: BTreeSet<ObjectName>,
    /// Blobs with a credential's content that the history holds too, such as a `.env` that equals `.env.example`.
    in_history: BTreeSet<ObjectName>,
    searched: StoreListing,
}

/// What is needed to recognise the withheld files of a working tree, without holding their content in memory.
#[derive(Default)]
struct Credentials {
    /// The paths in the working tree.
    paths: HashSet<PathBuf>,
    /// The names that the files would have as blobs, also with the line endings that `core.autocrlf` gives them.
    blobs: BTreeSet<ObjectName>,
    lines: HashSet<Vec<u8>>,
    largest_size: u64,
}

impl Credentials {
    /// Whether at least half the distinctive lines of a blob are in a withheld file.
    fn resemble(&self, blob: &[u8]) -> bool {
        let lines = distinctive_lines(blob);
        let known = lines
            .iter()
            .filter(|line| self.lines.contains(**line))
            .count();
        known > 0 && known * 2 >= lines.len()
    }
}

impl CredentialBlobs {
    pub fn new(tree: &Path) -> Self {
        Self {
            tree: tree.to_owned(),
            bare_dir: None,
            withheld: BTreeSet::new(),
            in_history: BTreeSet::new(),
            searched: StoreListing::default(),
        }
    }

    /// A bare repository can have linked worktrees anywhere in the shared directory `root`, and holds their stash.
    pub fn of_bare_repository(git_dir: &Path, root: &Path) -> Self {
        Self {
            bare_dir: Some(git_dir.to_owned()),
            ..Self::new(root)
        }
    }

    pub fn is_empty(&self) -> bool {
        self.withheld.is_empty()
    }

    /// Looks for new blobs. A blob that was found earlier stays withheld until git tracks its content.
    ///
    /// `credentials` are the withheld files of `root`, and `shared` is what the operator has shared there.
    pub fn update<'a>(
        &mut self,
        root: &Root,
        credentials: impl IntoIterator<Item = &'a PathBuf>,
        shared: &[PathBuf],
    ) -> Result<()> {
        if !repository::is_git_dir(&self.common_dir()) {
            return Ok(());
        }
        let credentials = self.read_credentials(root, credentials);
        let shared: Vec<PathBuf> = shared.iter().map(|path| root.path.join(path)).collect();
        match self.search(&credentials, &shared) {
            // The repository was deleted during the search.
            Err(_) if !repository::is_git_dir(&self.common_dir()) => Ok(()),
            Err(failure) => Err(Reason::Setup
                .because(format!(
                    "cannot look for credentials in {}: {}",
                    self.git_dir().display(),
                    failure.message
                ))
                .hint(
                    "check that `git fsck` works there, and that git is installed and on the controller's PATH",
                )),
            Ok(()) => Ok(()),
        }
    }

    fn read_credentials<'a>(
        &self,
        root: &Root,
        paths: impl IntoIterator<Item = &'a PathBuf>,
    ) -> Credentials {
        let hash = self.hash_function();
        let mut credentials = Credentials::default();
        for path in paths {
            let absolute = root.path.join(path);
            let Ok(path_in_tree) = absolute.strip_prefix(&self.tree) else {
                continue;
            };
            let content = root.read(path, MAX_COMPARED_BYTES).unwrap_or_default();
            credentials.paths.insert(path_in_tree.to_owned());
            credentials.blobs.insert(hash(&content));
            if let Ok(text) = str::from_utf8(&content) {
                credentials
                    .blobs
                    .insert(hash(text.replace("\r\n", "\n").as_bytes()));
            }
            let lines = distinctive_lines(&content).into_iter().map(Vec::from);
            credentials.lines.extend(lines);
            credentials.largest_size = credentials.largest_size.max(content.len() as u64);
        }
        credentials
    }

    fn search(&mut self, credentials: &Credentials, shared: &[PathBuf]) -> Result<()> {
        let git = self.git();
        let mut searched = self.searched.clone();
        let new_objects =
            searched.list_new(&self.objects_dir(), repository::hash_bytes(&git.git_dir));
        let mut candidates = credentials.blobs.clone();
        candidates.extend(self.other_versions(new_objects, credentials, shared)?);

        // An empty file holds no secret.
        candidates.remove(&self.hash_function()(b""));
        candidates.retain(|blob| !self.withheld.contains(blob) && !self.in_history.contains(blob));
        let mut new_blobs = git.keep_existing(candidates.into_iter().collect())?;
        if !new_blobs.is_empty() || !self.withheld.is_empty() {
            // Searching the index is quick, and often saves the walk through the history.
            let index = read_index(&git.git_dir.join("index")).unwrap_or_default();
            new_blobs.retain(|blob| !lists_object(&index, blob));
            self.withheld.retain(|blob| !lists_object(&index, blob));
        }
        let unreachable = git.blobs_outside_history(new_blobs.clone())?;
        self.in_history
            .extend(new_blobs.difference(&unreachable).cloned());
        self.withheld.extend(unreachable);
        self.searched = searched;
        Ok(())
    }

    /// Finds credentials by the name that a commit outside the history gives them. A blob that was only staged has no name,
    /// and is found by its resemblance to a withheld file.
    fn other_versions(
        &self,
        new_objects: NewObjects,
        credentials: &Credentials,
        shared: &[PathBuf],
    ) -> Result<Vec<ObjectName>> {
        let git = self.git();
        let max_size = credentials.largest_size + MAX_SHRINKAGE_BYTES;
        let mut commits = BTreeSet::from_iter(new_objects.packed_commits);
        let mut small_blobs = Vec::new();
        for object in git.describe(&new_objects.loose)? {
            match object.kind.as_str() {
                "commit" => {
                    commits.insert(object.name);
                }
                "blob" if object.size <= max_size && !credentials.lines.is_empty() => {
                    small_blobs.push(object.name)
                }
                _ => {}
            }
        }
        let mut blobs = git.filter_blobs(&small_blobs, |blob| credentials.resemble(blob))?;

        let mut commits = Vec::from_iter(git.commits_outside_history(commits)?);
        if !credentials.paths.is_empty() {
            // A deleted branch may hold test keys that were once pushed, so only the paths of withheld files count here.
            for file in git.committed_files(&commits)? {
                if credentials.paths.contains(&file.path) {
                    blobs.push(file.blob);
                }
            }
        }
        commits.extend(git.listed_stashes()?);
        for file in git.stashed_files(&commits)? {
            let absolute = self.tree.join(&file.path);
            let is_shared = shared.iter().any(|shared| absolute.starts_with(shared));
            let is_in_package = file.path.iter().any(is_package_dir);
            if names::is_credential(&file.path) && !is_in_package && !is_shared {
                blobs.push(file.blob);
            }
        }
        Ok(blobs)
    }

    /// The loose objects and the packs that hold a withheld blob, as absolute paths.
    pub fn files(&self) -> Vec<PathBuf> {
        if self.withheld.is_empty() {
            return Vec::new();
        }
        let objects = self.objects_dir();
        let mut files: Vec<_> = self
            .withheld
            .iter()
            .map(|blob| objects.join(&blob[..2]).join(&blob[2..]))
            .collect();
        for index_path in git_store::pack_indexes(&objects) {
            let index = read_index(&index_path).unwrap_or_default();
            if self.withheld.iter().any(|blob| lists_object(&index, blob)) {
                files.push(index_path.with_extension("pack"));
            }
        }
        files.retain(|file| file.exists());
        files
    }

    pub fn objects_dir(&self) -> PathBuf {
        let objects = self.common_dir().join("objects");
        objects.canonicalize().unwrap_or(objects)
    }

    /// Writes a pack of the history and the index to `pack`, and its index beside it. No withheld blob is in it.
    pub fn pack_history(&self, pack: &Path) -> Result<()> {
        self.git().pack_history(pack)
    }

    fn hash_function(&self) -> fn(&[u8]) -> ObjectName {
        if repository::uses_sha256(&self.git_dir()) {
            blob_name::<Sha256>
        } else {
            blob_name::<Sha1>
        }
    }

    fn git(&self) -> GitReader {
        GitReader {
            git_dir: self.git_dir(),
        }
    }

    fn git_dir(&self) -> PathBuf {
        match &self.bare_dir {
            Some(git_dir) => git_dir.clone(),
            None => repository::git_dir(&self.tree),
        }
    }

    fn common_dir(&self) -> PathBuf {
        repository::common_dir(&self.git_dir())
    }
}

fn blob_name<Hash: Digest>(content: &[u8]) -> ObjectName {
    hex::encode(
        Hash::new()
            .chain_update(format!("blob {}\0", content.len()))
            .chain_update(content)
            .finalize(),
    )
}

/// The lines at the start of a file that could hold a secret. Comments and the markers around a key are left out.
fn distinctive_lines(content: &[u8]) -> Vec<&[u8]> {
    content[..content.len().min(MAX_RESEMBLANCE_BYTES)]
        .split(|byte| *byte == b'\n')
        .map(<[u8]>::trim_ascii)
        .filter(|line| line.len() >= MIN_DISTINCTIVE_LINE_BYTES)
        .filter(|line| !line.starts_with(b"#") && !line.starts_with(b"-----"))
        .collect()
}
