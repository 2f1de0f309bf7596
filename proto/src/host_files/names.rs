//! The list of credential files, and of files that the host runs.
//!
//! Names are compared without regard to ASCII case, because a directory may lie on a file system that ignores case. In a
//! pattern, `*` stands for any text.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path, sync::LazyLock};

const CREDENTIAL_FILES: &[&str] = &[
    ".env",
    ".env.*",
    ".env-*",
    ".env_*",
    "*.env",
    ".envrc.*",
    ".dev.vars",
    ".authinfo",
    ".boto",
    ".dockercfg",
    ".git-credentials",
    ".htpasswd",
    ".my.cnf",
    ".netrc",
    "_netrc",
    ".npmrc",
    ".pgpass",
    ".pypirc",
    ".s3cfg",
    ".terraformrc",
    ".vault-token",
    ".yarnrc.yml",
    "client_secret*.json",
    ".credentials.json",
    "credentials",
    "credentials.json",
    "credentials.toml",
    "kubeconfig",
    "*.kubeconfig",
    "secrets.json",
    "secrets.toml",
    "secrets.yaml",
    "secrets.yml",
    "service-account*.json",
    "service_account*.json",
    "id_dsa*",
    "id_ecdsa*",
    "id_ed25519*",
    "id_rsa*",
    "*.jks",
    "*.key",
    "*.keystore",
    "*.p12",
    "*.p8",
    "*.pem",
    "*.pfx",
    "*.ppk",
    "*.tfstate",
    "*.tfvars",
];

/// Names that match a credential pattern, and by convention hold no secret.
const PUBLIC_FILES: &[&str] = &[
    "*.dist",
    "*.example",
    "*.pub",
    "*.sample",
    "*.template",
    "example.env",
    "sample.env",
];

/// Vim's swap and undo files.
const VIM_SUFFIXES: &[&str] = &[".swo", ".swp", ".un~"];
const BACKUP_SUFFIXES: &[&str] = &["~", "#", ".backup", ".bak", ".old", ".orig"];

/// Every file below one of these directories is a credential.
const CREDENTIAL_DIRS: &[&str] = &[
    ".aws",
    ".azure",
    ".gnupg",
    ".kube",
    ".password-store",
    ".ssh",
];

/// Files and directories that a shell, a version control tool, an editor or an agent loads when it enters a project.
const SETTINGS: &[&str] = &[
    // Shells and their environment managers.
    ".bash_login",
    ".bash_profile",
    ".bashrc",
    ".direnv",
    ".envrc",
    ".envrc.local",
    ".envrc.private",
    ".mise",
    ".mise*.toml",
    ".profile",
    ".zprofile",
    ".zshenv",
    ".zshrc",
    "mise.*.toml",
    "mise.toml",
    // Hook managers, and version control tools other than git.
    ".gitconfig",
    ".githooks",
    ".hg",
    ".husky",
    ".jj",
    ".lefthook*",
    ".pre-commit-config.yaml",
    "lefthook*.toml",
    "lefthook*.yaml",
    "lefthook*.yml",
    // Editors.
    "*.code-workspace",
    "*.sublime-project",
    ".devcontainer",
    ".devcontainer.json",
    ".dir-locals*.el",
    ".exrc",
    ".helix",
    ".idea",
    ".lazy.lua",
    ".nvim.lua",
    ".nvimrc",
    ".vimrc",
    ".vscode",
    ".zed",
    // Agents.
    ".aider.conf.yml",
    ".amazonq",
    ".claude",
    ".codex",
    ".continue",
    ".cursor",
    ".gemini",
    ".kiro",
    ".mcp.json",
    ".opencode",
    ".roo",
    ".windsurf",
    "opencode.json",
    "opencode.jsonc",
];

/// Settings that lie one directory below the top of a project.
pub const NESTED_SETTINGS: [&str; 3] = [".config/mise", ".config/mise.toml", ".github/hooks"];

/// Whether a file at this relative path is named like a credential. Git may still track it, which makes it shared.
pub fn is_credential(path: &Path) -> bool {
    let Some(name) = path.file_name() else {
        return false;
    };
    if is_credential_name(name) {
        return true;
    }
    path.parent()
        .is_some_and(|directory| directory.iter().any(is_credential_dir))
}

/// Like [`is_credential`], without looking at the directories above the file.
pub fn is_credential_name(name: &OsStr) -> bool {
    let is_listed = |name: &OsStr| INDEXED_CREDENTIAL_FILES.matches(name) && !is_public(name);
    // Vim's files start with a dot, which it adds unless the name has one already.
    if let Some(edited) = VIM_SUFFIXES
        .iter()
        .find_map(|suffix| name.as_bytes().strip_suffix(suffix.as_bytes()))
    {
        return [edited, edited.strip_prefix(b".").unwrap_or(edited)]
            .map(OsStr::from_bytes)
            .into_iter()
            .any(is_listed);
    }
    is_listed(without_backup_marks(name))
}

/// Whether a name is that of a template or a public key.
pub fn is_public(name: &OsStr) -> bool {
    matches_any(PUBLIC_FILES, name)
}

pub fn is_credential_dir(name: &OsStr) -> bool {
    matches_any(CREDENTIAL_DIRS, name)
}

/// Whether this is the name of an editor, shell or agent settings file or directory.
pub fn is_settings(name: &OsStr) -> bool {
    INDEXED_SETTINGS.matches(name)
}

pub fn is_dot_git(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case(".git")
}

/// Git takes a directory of any name for a repository, and obeys its configuration, if the directory holds this file.
pub const GIT_HEAD: &str = "HEAD";

/// The name of the file that an editor's or a person's backup copy was made from.
fn without_backup_marks(name: &OsStr) -> &OsStr {
    let name = name.as_bytes();
    let name = name.strip_prefix(b"#").unwrap_or(name);
    let original = BACKUP_SUFFIXES
        .iter()
        .find_map(|suffix| name.strip_suffix(suffix.as_bytes()));
    OsStr::from_bytes(original.unwrap_or(name))
}

static INDEXED_CREDENTIAL_FILES: LazyLock<Index> = LazyLock::new(|| Index::new(CREDENTIAL_FILES));
static INDEXED_SETTINGS: LazyLock<Index> = LazyLock::new(|| Index::new(SETTINGS));

/// A long list of patterns, grouped by the last byte of the names that they can match. A scan looks up every name of a directory.
struct Index(Vec<Vec<&'static str>>);

impl Index {
    fn new(patterns: &[&'static str]) -> Self {
        let can_end_in = |last: u8| {
            let fits =
                |pattern: &&str| pattern.ends_with('*') || pattern.as_bytes().ends_with(&[last]);
            patterns.iter().copied().filter(fits).collect()
        };
        Self((0..=u8::MAX).map(can_end_in).collect())
    }

    fn matches(&self, name: &OsStr) -> bool {
        name.as_bytes()
            .last()
            .is_some_and(|last| matches_any(&self.0[usize::from(last.to_ascii_lowercase())], name))
    }
}

fn matches_any(patterns: &[&str], name: &OsStr) -> bool {
    let name = name.as_bytes();
    patterns
        .iter()
        .any(|pattern| matches(pattern.as_bytes(), name))
}

/// A pattern has at most one `*`.
fn matches(pattern: &[u8], name: &[u8]) -> bool {
    let Some(star) = pattern.iter().position(|byte| *byte == b'*') else {
        return pattern.eq_ignore_ascii_case(name);
    };
    let prefix = &pattern[..star];
    let suffix = &pattern[star + 1..];
    name.len() >= prefix.len() + suffix.len()
        && name[..prefix.len()].eq_ignore_ascii_case(prefix)
        && name[name.len() - suffix.len()..].eq_ignore_ascii_case(suffix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_told_from_their_templates_and_public_halves() {
        for path in [
            ".env",
            "api/.env.local",
            "prod.ENV",
            "id_rsa",
            "keys/id_ed25519_deploy",
            "a/.ssh/config",
        ] {
            assert!(is_credential(path.as_ref()), "{path}");
        }
        for backup in [
            ".env~",
            "#.env#",
            ".npmrc.bak",
            ".npmrc.swp",
            ".secrets.yaml.swp",
            "terraform.tfstate.backup",
        ] {
            assert!(is_credential(backup.as_ref()), "{backup}");
        }
        for path in [
            ".env.example",
            "id_rsa.pub",
            "environment",
            "src/credentials.rs",
            ".envrc",
            "monkey",
            ".ssh",
        ] {
            assert!(!is_credential(path.as_ref()), "{path}");
        }
    }

    #[test]
    fn every_pattern_matches_its_own_example_in_either_case() {
        for pattern in [CREDENTIAL_FILES, PUBLIC_FILES, CREDENTIAL_DIRS, SETTINGS].concat() {
            let example = pattern.replacen('*', "x", 1);
            assert!(!example.contains('*'), "{pattern} has two stars");
            let index = Index::new(&[pattern]);
            assert!(
                index.matches(example.as_ref()) && index.matches(example.to_uppercase().as_ref()),
                "{pattern}"
            );
        }
    }
}
