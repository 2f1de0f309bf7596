//! Keeps the withheld files of a mounted directory out of snapshots and forks, which copy the directory as the host sees it.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufReader, BufWriter, Write},
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use rustix::fs::OFlags;
use sandboxctl_host::{
    blocking,
    directory::{Cover, Plan, Root, Survey},
};
use sandboxd_proto::Result;

use super::tracker::scan_error;
use crate::{Sandbox, backend::WorkspaceCopy, host::state_write_error};

type Withheld = BTreeMap<PathBuf, Cover>;

/// Removes the withheld files from a copy of the mounted directory.
pub(crate) async fn remove_withheld_files(
    sandbox: &Arc<Sandbox>,
    copy: &WorkspaceCopy,
) -> Result<()> {
    let withheld = currently_withheld(sandbox).await?;
    if withheld.is_empty() {
        return Ok(());
    }
    let copy = copy.clone();
    let remove = move || match &copy {
        WorkspaceCopy::Directory(path) => remove_from_dir(path, &withheld),
        WorkspaceCopy::TarArchive(path) => remove_from_archive(path, &withheld),
    };
    blocking(move || remove().map_err(state_write_error)).await
}

async fn currently_withheld(sandbox: &Arc<Sandbox>) -> Result<Withheld> {
    let Some(mount) = sandbox.spec.machine.mount.clone() else {
        return Ok(Withheld::new());
    };
    if let Some(daemon) = sandbox.connected() {
        sandbox.protect_mount(&daemon).await?;
        return Ok(sandbox.withheld());
    }
    blocking(move || {
        let survey = Survey::once(&mount.path).map_err(|error| scan_error(&mount.path, error))?;
        let mut plan = Plan::new(&survey.root, &survey.found(), &mount.shared);
        plan.withhold_git_objects(&survey.root, &mount.shared, &mut BTreeMap::new())?;
        Ok(plan.withheld)
    })
    .await
}

fn remove_from_dir(copy: &Path, withheld: &Withheld) -> io::Result<()> {
    let root = Root::open(copy)?;
    for (path, cover) in withheld {
        // This lookup follows no link, so nothing outside the copy is deleted. A socket was never copied.
        match root.metadata(path) {
            Ok(metadata) if metadata.is_dir() => sandboxd_archive::remove_tree(&copy.join(path))?,
            Ok(_) => fs::remove_file(copy.join(path))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            Err(error) => return Err(error),
        }
        if let Cover::Replaced(content) = cover {
            root.open_file(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?
                .write_all(content)?;
        }
    }
    Ok(())
}

fn remove_from_archive(path: &Path, withheld: &Withheld) -> io::Result<()> {
    let cleaned_path = path.with_extension("cleaned");
    let mut original = tar::Archive::new(BufReader::new(File::open(path)?));
    let mut cleaned = tar::Builder::new(BufWriter::new(File::create(&cleaned_path)?));
    for entry in original.entries()? {
        let entry = entry?;
        let name = entry.path()?.into_owned();
        let mut header = entry.header().clone();
        let link_target = entry.link_name()?.map(|target| target.into_owned());
        match cover_of(&name, withheld) {
            Some(Cover::Hidden) => continue,
            Some(Cover::Replaced(content)) => {
                header.set_entry_type(tar::EntryType::Regular);
                header.set_size(content.len() as u64);
                cleaned.append_data(&mut header, name, &content[..])?;
                continue;
            }
            None => {}
        }
        if let Some(target) = link_target {
            let links_to_withheld =
                header.entry_type().is_hard_link() && cover_of(&target, withheld).is_some();
            if !links_to_withheld {
                cleaned.append_link(&mut header, name, target)?;
            }
        } else {
            header.set_size(entry.size());
            cleaned.append_data(&mut header, name, entry)?;
        }
    }
    cleaned.into_inner()?.flush()?;
    fs::rename(cleaned_path, path)
}

/// The cover of an archive entry, or of a directory above it. The first component of each entry's name is the mounted
/// directory itself, and may be `.`.
fn cover_of<'a>(name: &Path, withheld: &'a Withheld) -> Option<&'a Cover> {
    let relative: PathBuf = name
        .components()
        .skip(1)
        .filter(|part| *part != Component::CurDir)
        .collect();
    relative.ancestors().find_map(|path| withheld.get(path))
}
