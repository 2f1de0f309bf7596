//! Takes history in: as a new repository, or into one that is there.
//!
//! Objects come first and refs last, so a transfer that fails leaves nothing that git would see.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use git2::{Repository, RepositoryInitOptions, build::CheckoutBuilder};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{
        Arrival, Checkout, LfsObject, Part, ReceiveResponse, part::Kind, receive_request::Step,
    },
};
use sha1::{Digest, Sha1};

use super::{failed, id, lfs, mark, open, shallow, steps::Steps};
use crate::setup::DaemonContext;

pub(super) fn receive(
    mut steps: Steps,
    context: &DaemonContext,
    wanted: impl Fn() -> bool,
) -> Result<ReceiveResponse> {
    let Step::Arrival(arrival) = steps.next()? else {
        return Err(out_of_order());
    };
    let path = context.absolute(&arrival.path);
    let Some(checkout) = &arrival.checkout else {
        let repository = open(&path)?;
        take_parts(&repository, &mut steps)?;
        return move_refs(&repository, &arrival);
    };
    let site = Site::claim(&path)?;
    let mut options = RepositoryInitOptions::new();
    let first_branch = [&checkout.branch, "main"]
        .into_iter()
        .find(|name| !name.is_empty())
        .unwrap_or_default();
    options
        .external_template(false)
        .initial_head(&format!("refs/heads/{first_branch}"))
        .map_err(failed)?;
    let repository = Repository::init_opts(&site.hidden, &options).map_err(failed)?;
    let large_files = take_parts(&repository, &mut steps)?;
    let mut config = repository.config().map_err(failed)?;
    config
        .set_str("user.name", &checkout.author_name)
        .and_then(|()| config.set_str("user.email", &checkout.author_email))
        .map_err(failed)?;
    let response = move_refs(&repository, &arrival)?;
    // The shallow boundary is read only when a repository is opened.
    check_out(&open(&site.hidden)?, checkout, &large_files)?;
    if !wanted() {
        return Err(Reason::Cancelled.because("the caller has gone"));
    }
    site.finish()?;
    mark::note_arrival_at(&path, context);
    Ok(response)
}

/// The place of a new repository. It is built in a hidden folder there, and moved up when it is whole.
struct Site {
    folder: PathBuf,
    hidden: PathBuf,
    /// The folders that were made for it, innermost first.
    made: Vec<PathBuf>,
}

impl Site {
    fn claim(folder: &Path) -> Result<Self> {
        let cannot = |error| Failure::io(format_args!("clone into {}", folder.display()), error);
        let taken = || {
            Reason::AlreadyExists
                .because(format!(
                    "{} already exists, and is not an empty folder",
                    folder.display()
                ))
                .hint("give another path; to update a clone that is there, use git_fetch")
        };
        let made = folder
            .ancestors()
            .take_while(|folder| folder.symlink_metadata().is_err())
            .map(Path::to_owned)
            .collect();
        fs::create_dir_all(folder).map_err(|error| {
            if folder.exists() {
                taken()
            } else {
                cannot(error)
            }
        })?;
        let hidden = tempfile::Builder::new()
            .prefix(".sandboxd-")
            .tempdir_in(folder)
            .map_err(cannot)?
            .keep();
        let site = Self {
            folder: folder.to_owned(),
            hidden,
            made,
        };
        // Counting after the hidden folder is made also keeps two clones apart.
        if fs::read_dir(folder).map_err(cannot)?.nth(1).is_some() {
            Err(taken())
        } else {
            Ok(site)
        }
    }

    fn finish(mut self) -> Result<()> {
        let cannot =
            |error| Failure::io(format_args!("clone into {}", self.folder.display()), error);
        let names = fs::read_dir(&self.hidden).and_then(|entries| {
            entries
                .map(|entry| Ok(entry?.file_name()))
                .collect::<io::Result<Vec<_>>>()
        });
        let names = names.map_err(cannot)?;
        if names
            .iter()
            .any(|name| self.folder.join(name).symlink_metadata().is_ok())
        {
            return Err(Reason::AlreadyExists.because(format!(
                "files were put in {} during the clone",
                self.folder.display()
            )));
        }
        names
            .iter()
            .try_for_each(|name| fs::rename(self.hidden.join(name), self.folder.join(name)))
            .map_err(cannot)?;
        self.made.clear();
        Ok(())
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        // The transfer's own outcome is the one to report.
        let _ = sandboxd_archive::remove_tree(&self.hidden)
            .and_then(|()| self.made.iter().try_for_each(fs::remove_dir));
    }
}

/// Stores parts until the commit. Returns the LFS objects among them.
fn take_parts(repository: &Repository, steps: &mut Steps) -> Result<Vec<LfsObject>> {
    let damaged = |error: &dyn std::fmt::Display| {
        Reason::Unavailable
            .because(format!("what arrived was not stored: {error}"))
            .hint("try again")
    };
    let mut large_files = Vec::new();
    loop {
        match steps.next()? {
            Step::Commit(true) => return Ok(large_files),
            Step::Part(Part {
                kind: Some(Kind::Pack(_)),
            }) => {
                let objects = repository.odb().map_err(failed)?;
                let mut writer = objects.packwriter().map_err(failed)?;
                steps
                    .copy_to(&mut writer)
                    .map_err(|error| damaged(&error))?;
                writer.commit().map_err(|error| damaged(&error.message()))?;
            }
            Step::Part(Part {
                kind: Some(Kind::Indexed(name)),
            }) if name.starts_with("pack-") && !name.contains('/') => {
                store_checked(&repository.commondir().join("objects/pack"), &name, steps)
                    .map_err(|error| damaged(&error))?;
            }
            Step::Part(Part {
                kind: Some(Kind::Lfs(object)),
            }) => {
                if lfs::store(repository.commondir(), &mut *steps)
                    .map_err(|error| damaged(&error))?
                    .oid
                    != object.oid
                {
                    return Err(damaged(&"an LFS object does not match its hash"));
                }
                large_files.push(object);
            }
            _ => return Err(out_of_order()),
        }
    }
}

/// A pack and an index both end in the SHA-1 of all that comes before.
fn store_checked(folder: &Path, name: &str, steps: &mut Steps) -> io::Result<()> {
    struct Checked<'a>(&'a File, Sha1, Vec<u8>);

    impl Write for Checked<'_> {
        fn write(&mut self, data: &[u8]) -> io::Result<usize> {
            let Self(file, hash, last) = self;
            file.write_all(data)?;
            last.extend_from_slice(data);
            hash.update(last.drain(..last.len().saturating_sub(Sha1::output_size())));
            Ok(data.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let draft = tempfile::Builder::new()
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o444))
        .tempfile_in(folder)?;
    let mut checked = Checked(draft.as_file(), Sha1::new(), Vec::new());
    steps.copy_to(&mut checked)?;
    if checked.1.finalize()[..] != checked.2 {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "a pack does not match its checksum",
        ));
    }
    Ok(draft.persist(folder.join(name)).map(drop)?)
}

fn move_refs(repository: &Repository, arrival: &Arrival) -> Result<ReceiveResponse> {
    let (objects, prefix) = (
        repository.odb().map_err(failed)?,
        format!("refs/remotes/{}/", arrival.remote),
    );
    objects.refresh().map_err(failed)?;
    let commits = arrival
        .branches
        .values()
        .chain(arrival.checkout.iter().map(|checkout| &checkout.commit))
        .chain([&arrival.fetch_head]);
    for commit in commits.filter(|commit| !commit.is_empty()) {
        if !objects.exists(id(commit)?) {
            return Err(Reason::Unavailable
                .because(format!("the commit {commit} did not arrive"))
                .hint("try again"));
        }
    }
    set_shallow(repository, arrival)
        .map_err(|error| Failure::io("note the shallow boundary", error))?;
    if repository.find_remote(&arrival.remote).is_err() {
        repository
            .remote(&arrival.remote, &arrival.url)
            .map_err(failed)?;
    }
    for mut old in repository
        .references_glob(&format!("{prefix}*"))
        .map_err(failed)?
        .flatten()
        .filter(|_| arrival.prune)
        .collect::<Vec<_>>()
    {
        if old
            .name()
            .is_ok_and(|name| !arrival.branches.contains_key(&name[prefix.len()..]))
        {
            old.delete().map_err(failed)?;
        }
    }
    for (branch, commit) in &arrival.branches {
        repository
            .reference(&format!("{prefix}{branch}"), id(commit)?, true, "fetch")
            .map_err(failed)?;
    }
    let default = format!("{prefix}{}", arrival.default_branch);
    if repository.find_reference(&default).is_ok() {
        repository
            .reference_symbolic(&format!("{prefix}HEAD"), &default, true, "fetch")
            .map_err(failed)?;
    }
    let mut kept_tags = Vec::new();
    for (tag, object) in &arrival.tags {
        let (name, object) = (format!("refs/tags/{tag}"), id(object)?);
        let differs = match repository.refname_to_id(&name) {
            Ok(own) => own != object,
            Err(_) => {
                objects.exists_ext(object, git2::OdbLookupFlags::NO_REFRESH)
                    && repository.reference(&name, object, false, "fetch").is_err()
            }
        };
        kept_tags.extend(differs.then(|| tag.clone()));
    }
    if !arrival.fetch_head.is_empty() {
        let line = format!("{}\t\t{}\n", arrival.fetch_head, arrival.url);
        fs::write(repository.path().join("FETCH_HEAD"), line)
            .map_err(|error| Failure::io("write FETCH_HEAD", error))?;
    }
    let (mut config, key) = (repository.config().map_err(failed)?, |key| {
        format!("branch.{}.{key}", arrival.track)
    });
    if !arrival.track.is_empty() && config.get_string(&key("remote")).is_err() {
        config
            .set_str(&key("remote"), &arrival.remote)
            .map_err(failed)?;
        config
            .set_str(&key("merge"), &format!("refs/heads/{}", arrival.track))
            .map_err(failed)?;
    }
    Ok(ReceiveResponse { kept_tags })
}

fn set_shallow(repository: &Repository, arrival: &Arrival) -> io::Result<()> {
    if arrival.shallow.is_empty() && arrival.unshallow.is_empty() {
        return Ok(());
    }
    let boundary = shallow(repository)
        .into_iter()
        .chain(arrival.shallow.clone())
        .filter(|commit| !arrival.unshallow.contains(commit));
    let text: String = boundary
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .map(|commit| commit + "\n")
        .collect();
    let (file, draft) = (
        repository.commondir().join("shallow"),
        repository.commondir().join("shallow.new"),
    );
    if text.is_empty() {
        fs::remove_file(file)
    } else {
        fs::write(&draft, text).and_then(|()| fs::rename(draft, file))
    }
}

fn check_out(
    repository: &Repository,
    checkout: &Checkout,
    large_files: &[LfsObject],
) -> Result<()> {
    lfs::install_filter(repository).map_err(failed)?;
    if checkout.commit.is_empty() {
        return Ok(());
    }
    let commit = repository
        .find_commit(id(&checkout.commit)?)
        .map_err(failed)?;
    let steps = || {
        match checkout.branch.as_str() {
            "" => repository.set_head_detached(commit.id())?,
            branch => drop(repository.reference(
                &format!("refs/heads/{branch}"),
                commit.id(),
                true,
                "clone",
            )?),
        }
        repository.checkout_head(Some(CheckoutBuilder::new().force()))?;
        // One whose address is odd stays as it is, and the controller lists it.
        repository
            .submodules()
            .into_iter()
            .flatten()
            .for_each(|mut submodule| drop(submodule.init(false)));
        mark::set(repository, commit.tree_id())
    };
    steps().map_err(failed)?;
    lfs::put_in_work_tree(repository, large_files)
}

fn out_of_order() -> Failure {
    Reason::InvalidInput.because("a transfer is its arrival, then parts, then a commit")
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn sh(folder: &Path, script: &str) -> Vec<u8> {
        let script = format!(
            "git() {{ command git -c user.name=Test -c user.email=test@example.com \"$@\"; }}; set -e; {script}"
        );
        let output = Command::new("sh")
            .current_dir(folder)
            .args(["-c", &script])
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    }

    #[test]
    fn a_fetch_whose_pack_is_truncated_corrupt_or_never_committed_changes_no_ref() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path();
        sh(
            folder,
            "git init -q far; cd far; seq 999 >a; git add a; git commit -qm one; git clone -q . ../near; seq 1200 >a; git commit -qam two",
        );
        let pack = sh(
            &folder.join("far"),
            "printf 'HEAD\\n^HEAD~\\n' | git pack-objects --revs --thin --stdout -q",
        );
        let commit = String::from_utf8(sh(folder, "git -C far rev-parse HEAD"))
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
            let repository = open(&folder.join("near")).unwrap();
            take_parts(&repository, &mut Steps::new(queue))
                .and_then(|_| move_refs(&repository, &arrival))
        };
        let state = || sh(folder, "find near -type f -exec cksum {} + | sort");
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
                folder,
                "git -C near fsck --strict; git -C near log --format=%s origin/new"
            ),
            b"two\none\n"
        );
    }
}
