//! Receives history, as a new repository or into an existing one.
//!
//! Objects come first and refs last, so a transfer that fails leaves nothing that git would see.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use git2::{Odb, Oid, Repository, RepositoryInitOptions, build::CheckoutBuilder};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{
        Arrival, Checkout, LfsObject, Part, ReceiveResponse, part::Kind, receive_request::Step,
    },
};
use sha1::{Digest, Sha1};

use super::{git_error, lfs, mark, open, parse_oid, shallow_commits, steps::StepReader};
use crate::setup::DaemonContext;

pub(super) fn receive(
    mut steps: StepReader,
    context: &DaemonContext,
    is_cancelled: impl Fn() -> bool,
) -> Result<ReceiveResponse> {
    let Step::Arrival(arrival) = steps.next()? else {
        return Err(out_of_order());
    };
    let path = context.absolute(&arrival.path);
    let Some(checkout) = &arrival.checkout else {
        let repository = open(&path)?;
        store_parts(&repository, &mut steps)?;
        return update_refs(&repository, &arrival);
    };
    let target = CloneTarget::claim(&path)?;
    let mut options = RepositoryInitOptions::new();
    let first_branch = if checkout.branch.is_empty() {
        "main"
    } else {
        &checkout.branch
    };
    options
        .external_template(false)
        .initial_head(&format!("refs/heads/{first_branch}"))
        .map_err(git_error)?;
    let repository = Repository::init_opts(&target.staging, &options).map_err(git_error)?;
    let lfs_objects = store_parts(&repository, &mut steps)?;
    let mut config = repository.config().map_err(git_error)?;
    config
        .set_str("user.name", &checkout.author_name)
        .map_err(git_error)?;
    config
        .set_str("user.email", &checkout.author_email)
        .map_err(git_error)?;
    let response = update_refs(&repository, &arrival)?;
    // The shallow boundary is read only when a repository is opened.
    check_out(&open(&target.staging)?, checkout, &lfs_objects)?;
    if is_cancelled() {
        return Err(Failure::caller_gone());
    }
    target.finish()?;
    mark::note_arrival_at(&path, context);
    Ok(response)
}

/// The directory of a new repository. The clone is built in a hidden subdirectory, and moved up once it is complete.
struct CloneTarget {
    directory: PathBuf,
    staging: PathBuf,
    /// The directories that were created for the clone, innermost first. They are removed if it fails.
    created: Vec<PathBuf>,
}

impl CloneTarget {
    fn claim(directory: &Path) -> Result<Self> {
        let clone_error =
            |error| Failure::io(format_args!("clone into {}", directory.display()), error);
        let not_empty = || {
            Reason::AlreadyExists
                .because(format!(
                    "{} already exists, and is not an empty directory",
                    directory.display()
                ))
                .hint("give another path; to update a clone that is there, use git_fetch")
        };
        let created = directory
            .ancestors()
            .take_while(|directory| directory.symlink_metadata().is_err())
            .map(Path::to_owned)
            .collect();
        fs::create_dir_all(directory).map_err(|error| {
            if directory.exists() {
                not_empty()
            } else {
                clone_error(error)
            }
        })?;
        let staging = tempfile::Builder::new()
            .prefix(".sandboxd-")
            .tempdir_in(directory)
            .map_err(clone_error)?
            .keep();
        let target = Self {
            directory: directory.to_owned(),
            staging,
            created,
        };
        // Checking after the hidden directory exists also stops two concurrent clones into one directory.
        if fs::read_dir(directory)
            .map_err(clone_error)?
            .nth(1)
            .is_some()
        {
            Err(not_empty())
        } else {
            Ok(target)
        }
    }

    fn finish(mut self) -> Result<()> {
        let clone_error = |error| {
            Failure::io(
                format_args!("clone into {}", self.directory.display()),
                error,
            )
        };
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.staging).map_err(clone_error)? {
            names.push(entry.map_err(clone_error)?.file_name());
        }
        if names
            .iter()
            .any(|name| self.directory.join(name).symlink_metadata().is_ok())
        {
            return Err(Reason::AlreadyExists.because(format!(
                "files were put in {} during the clone",
                self.directory.display()
            )));
        }
        for name in &names {
            fs::rename(self.staging.join(name), self.directory.join(name)).map_err(clone_error)?;
        }
        self.created.clear();
        Ok(())
    }
}

impl Drop for CloneTarget {
    fn drop(&mut self) {
        // Cleanup errors are ignored, so that the transfer's own outcome is reported.
        if sandboxd_archive::remove_tree(&self.staging).is_err() {
            return;
        }
        for directory in &self.created {
            if fs::remove_dir(directory).is_err() {
                break;
            }
        }
    }
}

/// Stores parts until the commit. Returns the LFS objects among them.
fn store_parts(repository: &Repository, steps: &mut StepReader) -> Result<Vec<LfsObject>> {
    let store_error = |error: &dyn std::fmt::Display| {
        Reason::Unavailable
            .because(format!("what arrived was not stored: {error}"))
            .hint("try again")
    };
    let mut lfs_objects = Vec::new();
    loop {
        match steps.next()? {
            Step::Commit(true) => return Ok(lfs_objects),
            Step::Part(Part {
                kind: Some(Kind::Pack(_)),
            }) => {
                let objects = repository.odb().map_err(git_error)?;
                let mut writer = objects.packwriter().map_err(git_error)?;
                steps
                    .copy_to(&mut writer)
                    .map_err(|error| store_error(&error))?;
                writer
                    .commit()
                    .map_err(|error| store_error(&error.message()))?;
            }
            Step::Part(Part {
                kind: Some(Kind::Indexed(name)),
            }) if name.starts_with("pack-") && !name.contains('/') => {
                store_verified(&repository.commondir().join("objects/pack"), &name, steps)
                    .map_err(|error| store_error(&error))?;
            }
            Step::Part(Part {
                kind: Some(Kind::Lfs(object)),
            }) => {
                let stored = lfs::store(repository.commondir(), &mut *steps)
                    .map_err(|error| store_error(&error))?;
                if stored.oid != object.oid {
                    return Err(store_error(&"an LFS object does not match its hash"));
                }
                lfs_objects.push(object);
            }
            _ => return Err(out_of_order()),
        }
    }
}

/// Writes a pack or an index, and hashes all but its trailer, which is the SHA-1 of what precedes it.
struct ChecksumWriter<'a> {
    file: &'a File,
    hash: Sha1,
    /// The last bytes written, which are not hashed yet because they may be the trailer.
    trailer: Vec<u8>,
}

impl Write for ChecksumWriter<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.file.write_all(data)?;
        self.trailer.extend_from_slice(data);
        let hashable = self.trailer.len().saturating_sub(Sha1::output_size());
        self.hash.update(self.trailer.drain(..hashable));
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Stores the current part as the pack or index `name`, if its checksum matches.
fn store_verified(directory: &Path, name: &str, steps: &mut StepReader) -> io::Result<()> {
    let temporary = tempfile::Builder::new()
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o444))
        .tempfile_in(directory)?;
    let mut writer = ChecksumWriter {
        file: temporary.as_file(),
        hash: Sha1::new(),
        trailer: Vec::new(),
    };
    steps.copy_to(&mut writer)?;
    if writer.hash.finalize()[..] != writer.trailer {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "a pack does not match its checksum",
        ));
    }
    temporary.persist(directory.join(name))?;
    Ok(())
}

fn update_refs(repository: &Repository, arrival: &Arrival) -> Result<ReceiveResponse> {
    let objects = repository.odb().map_err(git_error)?;
    objects.refresh().map_err(git_error)?;
    require_commits(&objects, arrival)?;
    set_shallow(repository, arrival)
        .map_err(|error| Failure::io("note the shallow boundary", error))?;
    if repository.find_remote(&arrival.remote).is_err() {
        repository
            .remote(&arrival.remote, &arrival.url)
            .map_err(git_error)?;
    }
    update_remote_branches(repository, arrival).map_err(git_error)?;
    let kept_tags = add_tags(repository, &objects, arrival)?;
    if !arrival.fetch_head.is_empty() {
        let line = format!("{}\t\t{}\n", arrival.fetch_head, arrival.url);
        fs::write(repository.path().join("FETCH_HEAD"), line)
            .map_err(|error| Failure::io("write FETCH_HEAD", error))?;
    }
    set_upstream(repository, arrival).map_err(git_error)?;
    Ok(ReceiveResponse { kept_tags })
}

/// Fails unless every commit that a ref will point to has arrived.
fn require_commits(objects: &Odb<'_>, arrival: &Arrival) -> Result<()> {
    let checked_out = arrival.checkout.as_ref().map(|checkout| &checkout.commit);
    let commits = arrival
        .branches
        .values()
        .chain(checked_out)
        .chain([&arrival.fetch_head]);
    for commit in commits {
        if !commit.is_empty() && !objects.exists(parse_oid(commit)?) {
            return Err(Reason::Unavailable
                .because(format!("the commit {commit} did not arrive"))
                .hint("try again"));
        }
    }
    Ok(())
}

fn update_remote_branches(repository: &Repository, arrival: &Arrival) -> Result<(), git2::Error> {
    let prefix = format!("refs/remotes/{}/", arrival.remote);
    let existing: Vec<_> = repository
        .references_glob(&format!("{prefix}*"))?
        .flatten()
        .collect();
    if arrival.prune {
        for mut reference in existing {
            if let Ok(name) = reference.name()
                && !arrival.branches.contains_key(&name[prefix.len()..])
            {
                reference.delete()?;
            }
        }
    }
    for (branch, commit) in &arrival.branches {
        repository.reference(
            &format!("{prefix}{branch}"),
            Oid::from_str(commit)?,
            true,
            "fetch",
        )?;
    }
    let default = format!("{prefix}{}", arrival.default_branch);
    if repository.find_reference(&default).is_ok() {
        repository.reference_symbolic(&format!("{prefix}HEAD"), &default, true, "fetch")?;
    }
    Ok(())
}

/// Adds the new tags whose objects are present. Returns the tags that conflict with local ones, which are kept.
fn add_tags(repository: &Repository, objects: &Odb<'_>, arrival: &Arrival) -> Result<Vec<String>> {
    let mut kept_tags = Vec::new();
    for (tag, object) in &arrival.tags {
        let name = format!("refs/tags/{tag}");
        let object = parse_oid(object)?;
        let conflicts = match repository.refname_to_id(&name) {
            Ok(local) => local != object,
            Err(_) => {
                objects.exists_ext(object, git2::OdbLookupFlags::NO_REFRESH)
                    && repository.reference(&name, object, false, "fetch").is_err()
            }
        };
        if conflicts {
            kept_tags.push(tag.clone());
        }
    }
    Ok(kept_tags)
}

/// Makes the branch `arrival.track` follow the remote, unless it already has an upstream.
fn set_upstream(repository: &Repository, arrival: &Arrival) -> Result<(), git2::Error> {
    let mut config = repository.config()?;
    let branch = &arrival.track;
    let remote_key = format!("branch.{branch}.remote");
    if branch.is_empty() || config.get_string(&remote_key).is_ok() {
        return Ok(());
    }
    config.set_str(&remote_key, &arrival.remote)?;
    config.set_str(
        &format!("branch.{branch}.merge"),
        &format!("refs/heads/{branch}"),
    )
}

fn set_shallow(repository: &Repository, arrival: &Arrival) -> io::Result<()> {
    if arrival.shallow.is_empty() && arrival.unshallow.is_empty() {
        return Ok(());
    }
    let mut boundary = BTreeSet::from_iter(shallow_commits(repository));
    boundary.extend(arrival.shallow.iter().cloned());
    boundary.retain(|commit| !arrival.unshallow.contains(commit));
    let file = repository.commondir().join("shallow");
    if boundary.is_empty() {
        return fs::remove_file(file);
    }
    let text: String = boundary.into_iter().map(|commit| commit + "\n").collect();
    let temporary = repository.commondir().join("shallow.new");
    fs::write(&temporary, text)?;
    fs::rename(temporary, file)
}

fn check_out(
    repository: &Repository,
    checkout: &Checkout,
    lfs_objects: &[LfsObject],
) -> Result<()> {
    lfs::install_filter(repository).map_err(git_error)?;
    if checkout.commit.is_empty() {
        return Ok(());
    }
    let commit = repository
        .find_commit(parse_oid(&checkout.commit)?)
        .map_err(git_error)?;
    if checkout.branch.is_empty() {
        repository
            .set_head_detached(commit.id())
            .map_err(git_error)?;
    } else {
        let name = format!("refs/heads/{}", checkout.branch);
        repository
            .reference(&name, commit.id(), true, "clone")
            .map_err(git_error)?;
    }
    repository
        .checkout_head(Some(CheckoutBuilder::new().force()))
        .map_err(git_error)?;
    for mut submodule in repository.submodules().unwrap_or_default() {
        // A submodule with an unusual URL stays uninitialized, and the controller lists it.
        let _ = submodule.init(false);
    }
    mark::set(repository, commit.tree_id()).map_err(git_error)?;
    lfs::replace_pointers(repository, lfs_objects)
}

fn out_of_order() -> Failure {
    Reason::InvalidInput.because("a transfer is its arrival, then parts, then a commit")
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn sh(directory: &Path, script: &str) -> Vec<u8> {
        let script = format!(
            "git() {{ command git -c user.name=Test -c user.email=test@example.com \"$@\"; }}; set -e; {script}"
        );
        let output = Command::new("sh")
            .current_dir(directory)
            .args(["-c", &script])
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    }

    #[test]
    fn a_fetch_whose_pack_is_truncated_corrupt_or_never_committed_changes_no_ref() {
        let scratch = tempfile::tempdir().unwrap();
        let directory = scratch.path();
        sh(
            directory,
            "git init -q far; cd far; seq 999 >a; git add a; git commit -qm one; git clone -q . ../near; seq 1200 >a; git commit -qam two",
        );
        let pack = sh(
            &directory.join("far"),
            "printf 'HEAD\\n^HEAD~\\n' | git pack-objects --revs --thin --stdout -q",
        );
        let commit = String::from_utf8(sh(directory, "git -C far rev-parse HEAD"))
            .unwrap()
            .trim()
            .to_owned();
        let send = |pack: &[u8], committed: bool| {
            let arrival = Arrival {
                remote: "origin".into(),
                branches: [("new".into(), commit.clone())].into(),
                ..Default::default()
            };
            let (sender, queue) = tokio::sync::mpsc::channel(4);
            let steps = [
                Step::Part(Part {
                    kind: Some(Kind::Pack(true)),
                }),
                Step::Data(pack.to_vec().into()),
                Step::Commit(true),
            ];
            steps
                .into_iter()
                .take(2 + usize::from(committed))
                .for_each(|step| sender.try_send(step).unwrap());
            drop(sender);
            let repository = open(&directory.join("near")).unwrap();
            store_parts(&repository, &mut StepReader::new(queue))
                .and_then(|_| update_refs(&repository, &arrival))
        };
        let state = || sh(directory, "find near -type f -exec cksum {} + | sort");
        let before = state();
        for cut in [0, 11, pack.len() / 2, pack.len() - 1] {
            let mut corrupt = pack.clone();
            corrupt[cut] ^= 0x55;
            assert!(
                send(&pack[..cut], true).is_err() && send(&corrupt, true).is_err(),
                "{cut}"
            );
        }
        assert!(send(&pack, false).is_err());
        assert_eq!(state(), before);
        send(&pack, true).unwrap();
        assert_eq!(
            sh(
                directory,
                "git -C near fsck --strict; git -C near log --format=%s origin/new"
            ),
            b"two\none\n"
        );
    }
}
