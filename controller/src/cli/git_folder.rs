//! Packs a repository's `.git` without anything that may hold a credential. What is not known to be safe stays out.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use super::{copy::Archive, display, git_index};
use crate::git::without_credentials;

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
const QUOTING: [&str; 5] = ["FETCH_HEAD", "MERGE_MSG", "logs", "rebase-apply", "rebase-merge"];
/// Each section of the configuration that is kept, and its keys.
const SETTINGS: [(&str, &[&str]); 7] = [
    ("branch", &["merge", "rebase", "remote"]),
    (
        "core",
        &[
            "autocrlf",
            "eol",
            "filemode",
            "ignorecase",
            "logallrefupdates",
            "repositoryformatversion",
            "sparsecheckout",
            "sparsecheckoutcone",
            "symlinks",
        ],
    ),
    ("extensions", &["objectformat", "partialclone", "refstorage"]),
    ("index", &["sparse"]),
    ("remote", &["fetch", "partialclonefilter", "promisor", "push", "pushurl", "url"]),
    ("submodule", &["active", "url"]),
    ("user", &["email", "name"]),
];

/// Packs the repository of the working tree `tree`, which travels as `name`, as a `.git` folder of its own.
///
/// That of a submodule or a linked worktree lies elsewhere, possibly outside `root`, and is gathered from there.
pub(super) fn pack(archive: &mut Archive, tree: &Path, name: &Path, root: &Path) -> io::Result<()> {
    let Some(own) = locate(tree, root) else {
        display::tell(&format!("Left out {}/.git, which leads to no repository of that folder", tree.display()));
        return Ok(());
    };
    let common =
        pointed_to(&own.join("commondir"), "").filter(|_| own.join("gitdir").exists()).unwrap_or_else(|| own.clone());
    gather(Packing { archive, name: name.join(".git"), packed: HashSet::new() }, &own, &common, safe_settings)
}

/// Whether this is a git folder, whatever its name.
pub(super) fn is_one(folder: &Path) -> bool {
    folder.join("HEAD").is_file() && folder.join("objects").is_dir() && folder.join("refs").is_dir()
}

/// Packs a git folder that is no working tree's `.git`.
pub(super) fn pack_bare(archive: &mut Archive, folder: &Path, name: &Path) -> io::Result<()> {
    let bare = |config: &[u8]| [&safe_settings(config)[..], b"[core]\n\tbare = true\n"].concat();
    gather(Packing { archive, name: name.to_owned(), packed: HashSet::new() }, folder, folder, bare)
}

fn own_folder(tree: &Path) -> PathBuf {
    pointed_to(&tree.join(".git"), "gitdir:").unwrap_or_else(|| tree.join(".git"))
}

/// The last value of a key in the configuration of a working tree's repository, in whichever section.
pub(super) fn setting(tree: &Path, key: &str) -> Option<String> {
    let own = own_folder(tree);
    let config = pointed_to(&own.join("commondir"), "").unwrap_or(own).join("config");
    let config = fs::read(Some(config).filter(|config| config.is_file())?).ok()?;
    String::from_utf8_lossy(&config).lines().rev().find_map(|line| {
        let (name, value) = without_comment(line).split_once('=')?;
        name.trim().eq_ignore_ascii_case(key).then(|| value.trim().trim_matches('"').to_owned())
    })
}

/// The files that the repository of a working tree tracks.
pub(super) fn tracked(tree: &Path) -> Vec<PathBuf> {
    let own = own_folder(tree);
    let hash_bytes = if setting(tree, "objectformat").as_deref() == Some("sha256") { 32 } else { 20 };
    git_index::tracked(&own, hash_bytes).into_iter().map(|path| tree.join(path)).collect()
}

fn gather(mut packing: Packing<'_>, own: &Path, common: &Path, settings: Rewrite) -> io::Result<()> {
    // A worktree's own files come first, and stand in for the main one's.
    for (folder, is_own) in [(own, true), (common, false)].into_iter().take(1 + usize::from(own != common)) {
        let loose = fs::read_dir(folder)?.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
        let loose: Vec<_> =
            loose.filter(|name| name.starts_with("sharedindex.") || (is_own && name.ends_with("_HEAD"))).collect();
        for part in QUOTING.iter().filter(|part| is_own || **part == "logs") {
            packing.add(&folder.join(part), part.as_ref(), Some(without_credentials))?;
        }
        for part in PLAIN.into_iter().chain(loose.iter().map(String::as_str)) {
            packing.add(&folder.join(part), part.as_ref(), None)?;
        }
    }
    let read =
        |file: PathBuf| file.symlink_metadata().is_ok_and(|kind| kind.is_file()).then(|| fs::read(file)).transpose();
    let Some(shared) = read(common.join("config"))? else { return Ok(()) };
    let config =
        [identity(), settings(&shared), safe_settings(&read(own.join("config.worktree"))?.unwrap_or_default())]
            .concat();
    packing.archive.rewritten(&common.join("config"), &packing.name.join("config"), &config)
}

/// The user's own name and address, without which nothing can be committed. Git is asked outside any repository.
fn identity() -> Vec<u8> {
    let mut git = Command::new("git");
    git.args(["config", "--global", "--includes", "--get-regexp", r"^user\.(name|email)$"])
        .current_dir("/")
        .stdin(Stdio::null());
    let listed = git.output().map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    let pairs = listed.lines().filter_map(|line| line.strip_prefix("user.")?.split_once(' '));
    pairs
        .flat_map(|(key, value)| {
            format!("[user]\n\t{key} = \"{}\"\n", value.replace('\\', r"\\").replace('"', "\\\"")).into_bytes()
        })
        .collect()
}

/// A `.git` that points elsewhere may have been written in a sandbox, so the repository must point back.
fn locate(tree: &Path, root: &Path) -> Option<PathBuf> {
    let git = tree.join(".git");
    let folder = if git.is_dir() { git.canonicalize().ok()? } else { pointed_to(&git, "gitdir:")? };
    let points_back = || {
        let config = String::from_utf8_lossy(&fs::read(folder.join("config")).unwrap_or_default()).into_owned();
        let worktree =
            config.lines().find_map(|line| folder.join(line.trim().strip_prefix("worktree = ")?).canonicalize().ok());
        worktree.as_deref() == Some(tree) || pointed_to(&folder.join("gitdir"), "").as_ref() == Some(&git)
    };
    let shared = pointed_to(&folder.join("commondir"), "");
    let stays_inside = folder.starts_with(root) && shared.is_none_or(|shared| shared.starts_with(root));
    (stays_inside || (!folder.starts_with(root) && points_back())).then_some(folder)
}

/// The path that a file holds, which may be relative to its folder.
fn pointed_to(file: &Path, prefix: &str) -> Option<PathBuf> {
    let text = fs::read_to_string(Some(file).filter(|file| file.is_file())?).ok()?;
    file.parent()?.join(text.strip_prefix(prefix)?.trim()).canonicalize().ok()
}

type Rewrite = fn(&[u8]) -> Vec<u8>;

struct Packing<'a> {
    archive: &'a mut Archive,
    name: PathBuf,
    packed: HashSet<PathBuf>,
}

impl Packing<'_> {
    /// Adds a file or a folder, if it is there. It follows no link.
    fn add(&mut self, source: &Path, part: &Path, rewrite: Option<Rewrite>) -> io::Result<()> {
        let behind_link = part.starts_with("lfs") && source.parent().is_some_and(Path::is_symlink);
        let Some(metadata) = fs::symlink_metadata(source).ok().filter(|_| !behind_link) else { return Ok(()) };
        if part.ends_with("info/alternates") || part.ends_with("info/http-alternates") {
            display::tell(&format!(
                "{} borrows objects, which are not copied. `git repack -a` makes them its own",
                source.display()
            ));
            return Ok(());
        }
        if self.packed.insert(part.to_owned()) {
            match rewrite.filter(|_| metadata.is_file()) {
                Some(rewrite) => self.archive.rewritten(source, &self.name.join(part), &rewrite(&fs::read(source)?))?,
                None => drop(self.archive.entry(source, &self.name.join(part))?),
            }
        }
        for child in Some(source).filter(|_| metadata.is_dir()).map(fs::read_dir).transpose()?.into_iter().flatten() {
            let child = child?;
            self.add(&child.path(), &part.join(child.file_name()), rewrite)?;
        }
        Ok(())
    }
}

fn safe_settings(config: &[u8]) -> Vec<u8> {
    let (config, mut kept, mut keys) = (encoding_rs::UTF_8.decode(config).0, String::new(), &[][..]);
    let word = |text: &str| text.split(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or_default().to_lowercase();
    for line in config.replace("\r\n", "\n").replace("\\\n", "").lines() {
        let mut line = without_comment(line).trim();
        if let Some(header) = line.strip_prefix('[') {
            let end = header.find("\"]").map(|quote| quote + 1).or(header.find(']')).map_or(line.len(), |end| end + 2);
            keys = SETTINGS.iter().find(|(section, _)| *section == word(header)).map_or(&[], |(_, keys)| keys);
            if !keys.is_empty() {
                kept += &format!("{}\n", &line[..end]);
            }
            line = line[end..].trim();
        }
        if keys.contains(&word(line).as_str()) {
            kept += &format!("\t{line}\n");
        }
    }
    without_credentials(kept.as_bytes())
}

fn without_comment(line: &str) -> &str {
    let (mut quoted, mut escaped) = (false, false);
    let starts_comment = |character| {
        quoted ^= character == '"' && !escaped;
        escaped = character == '\\' && !escaped;
        !quoted && matches!(character, '#' | ';')
    };
    line.split(starts_comment).next().unwrap_or(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_form_of_credential_survives_in_the_configuration() {
        let config = "\u{feff}[core]\r\n\tfilemode = true # SECRET\r\n\tsshCommand = ssh -i SECRET\r\n\
            [remote \"origin\"] url = https://user:S@EC/RET@git.example.com/a.git?token=SECRET\n\
            \tpushurl = HTTPS://SEC\\\nRET@git.example.com:3000/a.git\n\tproxy = SECRET\n\
            [remote \"ssh\"]\n\turl = ssh://git:SECRET@git.example.com/a.git\n\tpushurl = git@git.example.com:a.git\n\
            [http]\n\textraheader = Authorization: SECRET\n[url \"https://SECRET@git.example.com/\"]\n\tinsteadOf = x\n\
            ;[remote \"old\"] url = SECRET\n[credential]\n\thelper = !echo SECRET\n[user]\n\tname = \"A # B\"\n";
        let expected = "[core]\n\tfilemode = true\n\
            [remote \"origin\"]\n\turl = https://git.example.com/a.git\n\tpushurl = HTTPS://git.example.com:3000/a.git\n\
            [remote \"ssh\"]\n\turl = ssh://git@git.example.com/a.git\n\tpushurl = git@git.example.com:a.git\n\
            [user]\n\tname = \"A # B\"\n";
        assert_eq!(String::from_utf8(safe_settings(config.as_bytes())).unwrap(), expected);
    }
}
