//! Reads git's configuration files: which settings are safe to show, and which other files they point to.

use std::{
    env,
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use crate::git::without_credentials;

const MAX_BYTES: u64 = 16 << 20;

/// Sections of the configuration, each with some of its keys.
type Keys = [(&'static str, &'static [&'static str])];

/// The settings that hold no credential, and that a copy of a repository keeps.
const PORTABLE_SETTINGS: &Keys = &[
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
    (
        "extensions",
        &["objectformat", "partialclone", "refstorage"],
    ),
    ("index", &["sparse"]),
    (
        "remote",
        &[
            "fetch",
            "partialclonefilter",
            "promisor",
            "push",
            "pushurl",
            "url",
        ],
    ),
    ("submodule", &["active", "url"]),
    ("user", &["email", "name"]),
];

/// Further settings that hold no credential. They describe the repository where it is, so only a mount keeps them.
const LOCAL_SETTINGS: &Keys = &[
    ("branch", &["pushremote", "vscode"]),
    (
        "core",
        &[
            "bare",
            "excludesfile",
            "hookspath",
            "precomposeunicode",
            "untrackedcache",
            "worktree",
        ],
    ),
    ("extensions", &["relativeworktrees", "worktreeconfig"]),
    ("include", &["path"]),
    ("lfs", &["access", "repositoryformatversion"]),
    ("pull", &["ff", "rebase"]),
    ("push", &["autosetupremote", "default"]),
    ("remote", &["gh", "tagopt"]),
];

/// The last part of each key whose value is a command that git runs by itself.
const COMMAND_KEYS: [&str; 15] = [
    "askpass",
    "clean",
    "cmd",
    "command",
    "driver",
    "editor",
    "external",
    "fsmonitor",
    "helper",
    "pager",
    "process",
    "program",
    "smudge",
    "sshcommand",
    "textconv",
];

/// A path that a configuration file names.
#[derive(Debug, PartialEq)]
pub(super) enum Reference {
    /// Another configuration file, relative to this one.
    Include(PathBuf),
    /// The directory of the hooks, relative to the working tree.
    HooksPath(PathBuf),
    /// One word of a command, which may name a script relative to the working tree.
    CommandWord(PathBuf),
}

/// Reads a small regular file. A pipe in its place would block for ever.
pub(super) fn read(file: &Path) -> Option<Vec<u8>> {
    let metadata = fs::metadata(file).ok()?;
    if metadata.is_file() && metadata.len() <= MAX_BYTES {
        fs::read(file).ok()
    } else {
        None
    }
}

/// The configuration files that apply to every repository of this user.
pub(super) fn user_files() -> Vec<PathBuf> {
    let mut files = vec![PathBuf::from("/etc/gitconfig")];
    if let Some(home) = env::home_dir() {
        files.extend([home.join(".gitconfig"), home.join(".config/git/config")]);
    }
    files.extend(
        env::var_os("XDG_CONFIG_HOME").map(|directory| Path::new(&directory).join("git/config")),
    );
    files.extend(env::var_os("GIT_CONFIG_GLOBAL").map(PathBuf::from));
    files.retain(|file| file.is_absolute());
    files
}

/// The paths that a configuration file names. A conditional include counts whether or not its condition holds.
pub(super) fn references(file: &Path) -> Vec<Reference> {
    let content = read(file).unwrap_or_default().to_ascii_lowercase();
    let mentions = |word: &&str| memchr::memmem::find(&content, word.as_bytes()).is_some();
    if !["include", "hookspath"]
        .iter()
        .chain(&COMMAND_KEYS)
        .any(mentions)
    {
        return Vec::new();
    }
    // Git parses the one file, outside any repository. That runs nothing that the file names.
    let mut git = Command::new("git");
    git.args(["config", "--no-includes", "--null", "--list", "--file"])
        .arg(file);
    git.env("GIT_CONFIG_GLOBAL", "/dev/null")
        .env_remove("GIT_DIR")
        .current_dir("/")
        .stdin(Stdio::null());
    let listing = git.output().map(|output| output.stdout).unwrap_or_default();
    let mut references = Vec::new();
    for setting in listing.split(|byte| *byte == 0) {
        let Some(newline) = memchr::memchr(b'\n', setting) else {
            continue;
        };
        let key = String::from_utf8_lossy(&setting[..newline]);
        let value = &setting[newline + 1..];
        if key == "core.hookspath" {
            references.push(Reference::HooksPath(expand_home(value)));
        } else if key == "include.path" || (key.starts_with("includeif.") && key.ends_with(".path"))
        {
            references.push(Reference::Include(expand_home(value)));
        } else if key
            .rsplit('.')
            .next()
            .is_some_and(|name| COMMAND_KEYS.contains(&name))
        {
            let words = value
                .split(|byte| b" \t!\"';|&".contains(byte))
                .filter(|word| !word.is_empty());
            references.extend(words.map(expand_home).map(Reference::CommandWord));
        }
    }
    references
}

fn expand_home(value: &[u8]) -> PathBuf {
    let path = Path::new(OsStr::from_bytes(value));
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(inside), Some(home)) => home.join(inside),
        _ => path.to_owned(),
    }
}

/// The last value of a key, in whichever section.
pub(super) fn last_value(config: &[u8], key: &str) -> Option<String> {
    String::from_utf8_lossy(config)
        .lines()
        .rev()
        .find_map(|line| {
            let (name, value) = without_comment(line).split_once('=')?;
            name.trim()
                .eq_ignore_ascii_case(key)
                .then(|| value.trim().trim_matches('"').to_owned())
        })
}

/// The configuration for a copy of a repository. What is not known to be safe stays out.
pub fn safe_settings(config: &[u8]) -> Vec<u8> {
    without_credentials(Filtered::new(config, &[PORTABLE_SETTINGS]).kept.as_bytes())
}

/// The configuration for a mounted repository, if that differs from the file as it is.
pub(super) fn without_private_settings(config: &[u8]) -> Option<Vec<u8>> {
    let filtered = Filtered::new(config, &[PORTABLE_SETTINGS, LOCAL_SETTINGS]);
    let cleaned = without_credentials(filtered.kept.as_bytes());
    (filtered.has_dropped_text || cleaned != filtered.kept.as_bytes()).then_some(cleaned)
}

/// A log without the users, passwords and queries of its URLs, if it has any.
pub(super) fn without_url_passwords(log: &[u8]) -> Option<Vec<u8>> {
    memchr::memmem::find(log, b"://")?;
    Some(without_credentials(log)).filter(|cleaned| cleaned != log)
}

/// A configuration with only the allowed settings.
struct Filtered {
    kept: String,
    /// A setting or a comment was left out.
    has_dropped_text: bool,
}

impl Filtered {
    fn new(config: &[u8], allowed: &[&Keys]) -> Self {
        let text = encoding_rs::UTF_8
            .decode(config)
            .0
            .replace("\r\n", "\n")
            .replace("\\\n", "");
        let mut filtered = Self {
            kept: String::new(),
            has_dropped_text: false,
        };
        let mut keys: Vec<&str> = Vec::new();
        for whole_line in text.lines() {
            let mut line = without_comment(whole_line).trim();
            filtered.has_dropped_text |= line != whole_line.trim();
            if let Some(header) = line.strip_prefix('[') {
                let bracket = header
                    .find("\"]")
                    .map(|quote| quote + 1)
                    .or(header.find(']'));
                let end = bracket.map_or(line.len(), |bracket| bracket + 2);
                let sections = allowed
                    .iter()
                    .copied()
                    .flatten()
                    .filter(|(name, _)| *name == first_word(header));
                keys = sections
                    .flat_map(|(_, keys)| keys.iter().copied())
                    .collect();
                filtered.keep_if(!keys.is_empty(), &line[..end]);
                line = line[end..].trim();
            }
            if !line.is_empty() {
                filtered.keep_if(
                    keys.contains(&first_word(line).as_str()),
                    &format!("\t{line}"),
                );
            }
        }
        filtered
    }

    fn keep_if(&mut self, is_allowed: bool, line: &str) {
        if is_allowed {
            self.kept += line;
            self.kept.push('\n');
        } else {
            self.has_dropped_text = true;
        }
    }
}

fn first_word(text: &str) -> String {
    text.split(|character: char| !character.is_ascii_alphanumeric())
        .next()
        .unwrap_or_default()
        .to_lowercase()
}

fn without_comment(line: &str) -> &str {
    let mut quoted = false;
    let mut escaped = false;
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
        assert_eq!(
            String::from_utf8(safe_settings(config.as_bytes())).unwrap(),
            expected
        );
    }
}
