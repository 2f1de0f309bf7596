//! Packs a repository's `.git` without anything that may hold a credential. What is not known to be safe stays out.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use sandboxctl_host::{
    folder::{CredentialBlobs, PRIVATE_REFS, repository, safe_settings},
    git::without_credentials,
};

use super::{copy::Archive, display, project::Project};

/// What is copied as it is, besides the names that end in `_HEAD` or start with `sharedindex.`.
const PLAIN: [&str; 12] = [
    "HEAD",
    "MERGE_MODE",
    "index",
    "info",
    "lfs/objects",
    "objects",
    "packed-refs",
    "refs",
    "reftable",
    "rr-cache",
    "sequencer",
    "shallow",
];
/// What may quote the address of a remote.
const QUOTING: [&str; 5] = [
    "FETCH_HEAD",
    "MERGE_MSG",
    "logs",
    "rebase-apply",
    "rebase-merge",
];

/// Packs the repository of the working tree `tree`, which travels as `name`, as a `.git` folder of its own.
///
/// That of a submodule or a linked worktree lies elsewhere, possibly outside the project, and is gathered from there.
pub(super) fn pack(
    archive: &mut Archive,
    tree: &Path,
    name: &Path,
    project: &Project,
) -> io::Result<()> {
    let Some(own) = locate(tree, &project.root) else {
        display::tell(&format!(
            "Left out {}/.git, which leads to no repository of that folder",
            tree.display()
        ));
        return Ok(());
    };
    let common = pointed_to(&own.join("commondir"), "")
        .filter(|_| own.join("gitdir").exists())
        .unwrap_or_else(|| own.clone());
    let mut packing = Packing::new(archive, name.join(".git"));
    let credentials = project.credential_blobs(tree)?;
    if !credentials.is_empty() {
        display::tell(&format!(
            "Left out the stash and the reflogs of {}, because git has stored a credential file outside the history.",
            tree.display()
        ));
        packing.add_history_only(&credentials, &common)?;
    }
    gather(packing, &own, &common, safe_settings)
}

/// Packs a git folder that is no working tree's `.git`.
pub(super) fn pack_bare(archive: &mut Archive, folder: &Path, name: &Path) -> io::Result<()> {
    let bare = |config: &[u8]| [&safe_settings(config)[..], b"[core]\n\tbare = true\n"].concat();
    gather(Packing::new(archive, name.to_owned()), folder, folder, bare)
}

fn gather(
    mut packing: Packing<'_>,
    own: &Path,
    common: &Path,
    settings: Rewrite,
) -> io::Result<()> {
    // A worktree's own files come first, and stand in for the main one's.
    for (folder, is_own) in [(own, true), (common, false)]
        .into_iter()
        .take(1 + usize::from(own != common))
    {
        let loose = fs::read_dir(folder)?
            .flatten()
            .map(|entry| entry.file_name().to_string_lossy().into_owned());
        let loose: Vec<_> = loose
            .filter(|name| name.starts_with("sharedindex.") || (is_own && name.ends_with("_HEAD")))
            .collect();
        for part in QUOTING.iter().filter(|part| is_own || **part == "logs") {
            packing.add(&folder.join(part), part.as_ref(), Some(without_credentials))?;
        }
        for part in PLAIN.into_iter().chain(loose.iter().map(String::as_str)) {
            packing.add(&folder.join(part), part.as_ref(), None)?;
        }
    }
    let read = |file: PathBuf| {
        file.symlink_metadata()
            .is_ok_and(|kind| kind.is_file())
            .then(|| fs::read(file))
            .transpose()
    };
    let Some(shared) = read(common.join("config"))? else {
        return Ok(());
    };
    let config = [
        identity(),
        settings(&shared),
        safe_settings(&read(own.join("config.worktree"))?.unwrap_or_default()),
    ]
    .concat();
    packing.archive.rewritten(
        &common.join("config"),
        &packing.name.join("config"),
        &config,
    )
}

/// The user's own name and address, without which nothing can be committed. Git is asked outside any repository.
fn identity() -> Vec<u8> {
    let mut git = Command::new("git");
    git.args([
        "config",
        "--global",
        "--includes",
        "--get-regexp",
        r"^user\.(name|email)$",
    ])
    .current_dir("/")
    .stdin(Stdio::null());
    let listed = git
        .output()
        .map(|output| String::from_utf8_lossy(&output.stdout).into_owned())
        .unwrap_or_default();
    let pairs = listed
        .lines()
        .filter_map(|line| line.strip_prefix("user.")?.split_once(' '));
    pairs
        .flat_map(|(key, value)| {
            format!(
                "[user]\n\t{key} = \"{}\"\n",
                value.replace('\\', r"\\").replace('"', "\\\"")
            )
            .into_bytes()
        })
        .collect()
}

/// A `.git` that points elsewhere may have been written in a sandbox, so the repository must point back.
fn locate(tree: &Path, root: &Path) -> Option<PathBuf> {
    let git = tree.join(".git");
    let folder = if git.is_dir() {
        git.canonicalize().ok()?
    } else {
        pointed_to(&git, "gitdir:")?
    };
    let points_back = || {
        let config = String::from_utf8_lossy(&fs::read(folder.join("config")).unwrap_or_default())
            .into_owned();
        let worktree = config.lines().find_map(|line| {
            folder
                .join(line.trim().strip_prefix("worktree = ")?)
                .canonicalize()
                .ok()
        });
        worktree.as_deref() == Some(tree)
            || pointed_to(&folder.join("gitdir"), "").as_ref() == Some(&git)
    };
    let shared = pointed_to(&folder.join("commondir"), "");
    let stays_inside =
        folder.starts_with(root) && shared.is_none_or(|shared| shared.starts_with(root));
    (stays_inside || (!folder.starts_with(root) && points_back())).then_some(folder)
}

/// The path that a file holds, which may be relative to its folder.
fn pointed_to(file: &Path, prefix: &str) -> Option<PathBuf> {
    repository::named_in(file, prefix)?.canonicalize().ok()
}

fn without_private_refs(packed_refs: &[u8]) -> Vec<u8> {
    let is_private = |line: &[u8]| {
        let name = line.split(|byte| *byte == b' ').nth(1).unwrap_or_default();
        PRIVATE_REFS
            .iter()
            .any(|prefix| name.starts_with(prefix.as_bytes()))
    };
    packed_refs
        .split_inclusive(|byte| *byte == b'\n')
        .filter(|line| !is_private(line))
        .flatten()
        .copied()
        .collect()
}

type Rewrite = fn(&[u8]) -> Vec<u8>;

struct Packing<'a> {
    archive: &'a mut Archive,
    name: PathBuf,
    packed: HashSet<PathBuf>,
    /// The parts of the git folder that are not copied as they are.
    skipped: Vec<&'static str>,
}

impl<'a> Packing<'a> {
    fn new(archive: &'a mut Archive, name: PathBuf) -> Self {
        Self {
            archive,
            name,
            packed: HashSet::new(),
            skipped: Vec::new(),
        }
    }

    /// Adds the history as one new pack, in place of the object store. What could refer to other objects is left out.
    fn add_history_only(
        &mut self,
        credentials: &CredentialBlobs,
        git_folder: &Path,
    ) -> io::Result<()> {
        let scratch = tempfile::tempdir()?;
        credentials
            .pack_history(&scratch.path().join("pack-history.pack"))
            .map_err(io::Error::other)?;
        self.add(scratch.path(), "objects/pack".as_ref(), None)?;
        self.add(
            &git_folder.join("packed-refs"),
            "packed-refs".as_ref(),
            Some(without_private_refs),
        )?;
        self.skipped.extend(["objects", "logs"]);
        self.skipped.extend(PRIVATE_REFS);
        Ok(())
    }

    /// Adds a file or a folder, if it is there. It follows no link.
    fn add(&mut self, source: &Path, part: &Path, rewrite: Option<Rewrite>) -> io::Result<()> {
        if self.skipped.iter().any(|skipped| part.starts_with(skipped)) {
            return Ok(());
        }
        let behind_link = part.starts_with("lfs") && source.parent().is_some_and(Path::is_symlink);
        let Some(metadata) = fs::symlink_metadata(source).ok().filter(|_| !behind_link) else {
            return Ok(());
        };
        if part.ends_with("info/alternates") || part.ends_with("info/http-alternates") {
            display::tell(&format!(
                "{} borrows objects, which are not copied. `git repack -a` makes them its own",
                source.display()
            ));
            return Ok(());
        }
        if self.packed.insert(part.to_owned()) {
            match rewrite.filter(|_| metadata.is_file()) {
                Some(rewrite) => self.archive.rewritten(
                    source,
                    &self.name.join(part),
                    &rewrite(&fs::read(source)?),
                )?,
                None => drop(self.archive.entry(source, &self.name.join(part))?),
            }
        }
        for child in Some(source)
            .filter(|_| metadata.is_dir())
            .map(fs::read_dir)
            .transpose()?
            .into_iter()
            .flatten()
        {
            let child = child?;
            self.add(&child.path(), &part.join(child.file_name()), rewrite)?;
        }
        Ok(())
    }
}
