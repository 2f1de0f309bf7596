//! Validated names. A value of these types is safe to put in a command line, a URL or a path.

use std::fmt;

use sandboxd_proto::{Reason, Result};

const MAX_REPO_NAME_BYTES: usize = 255;
const MAX_REF_NAME_BYTES: usize = 250;

macro_rules! string_newtype {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str(&self.0)
            }
        }
    };
}

string_newtype! {
    /// `OWNER/NAME`, with more parts for a subgroup.
    RepoName
}

string_newtype! {
    /// A branch, a tag or a commit ID, which may be abbreviated. Git cannot mistake one for an option, a range or a refspec.
    RefName
}

string_newtype! {
    /// A full SHA-1, in lower-case hex.
    ObjectId
}

impl RepoName {
    pub fn new(text: &str) -> Result<Self> {
        let name = text.trim_end_matches('/');
        let name = name.strip_suffix(".git").unwrap_or(name);
        let is_valid = name.len() <= MAX_REPO_NAME_BYTES
            && name.contains('/')
            && !name.starts_with('-')
            && name.split('/').all(is_valid_repo_segment);
        if is_valid {
            return Ok(Self(name.to_owned()));
        }
        Err(Reason::InvalidInput
            .because("that is not the name of a repository")
            .hint("write it as OWNER/NAME"))
    }

    /// Returns the last path segment.
    pub fn short(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    pub fn owner(&self) -> &str {
        self.0.split('/').next().unwrap_or_default()
    }
}

fn is_valid_repo_segment(segment: &str) -> bool {
    let has_safe_characters = segment
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    // These endings would give a repository a second spelling, which policy rules would not match.
    let is_alias = segment.ends_with('.') || segment.to_lowercase().ends_with(".git");
    has_safe_characters && !is_alias && !segment.is_empty() && segment != "-"
}

fn is_valid_ref_segment(segment: &str) -> bool {
    !segment.is_empty() && !segment.starts_with('.') && !segment.ends_with(".lock")
}

fn is_forbidden_in_ref(character: char) -> bool {
    character.is_control() || " ~^:?*[\\".contains(character)
}

impl RefName {
    pub fn new(name: &str) -> Result<Self> {
        let is_valid = name.len() <= MAX_REF_NAME_BYTES
            && name.split('/').all(is_valid_ref_segment)
            && !name.starts_with(['-', '+'])
            && !name.ends_with('.')
            && !name.contains(is_forbidden_in_ref)
            && !name.contains("..")
            && !name.contains("@{")
            && name != "@";
        if is_valid {
            return Ok(Self(name.to_owned()));
        }
        let shown = &name[..name.floor_char_boundary(MAX_REF_NAME_BYTES)];
        Err(Reason::InvalidInput
            .because(format!("{shown:?} is not a valid name for a branch or a tag"))
            .hint("give the plain name, such as main or agent/fix; it cannot start with - or +, or hold spaces or any of ~^:?*["))
    }

    /// Parses a branch name. Strips `refs/heads/`, so that each branch has one spelling.
    pub fn branch(name: &str) -> Result<Self> {
        let branch = name.strip_prefix("refs/heads/").unwrap_or(name);
        if branch == "HEAD" || branch.starts_with("refs/") {
            return Err(Reason::InvalidInput
                .because(format!("{name:.250} is not a branch"))
                .hint("give the name of a branch"));
        }
        Self::new(branch)
    }

    /// Whether this name could be a full or abbreviated commit ID.
    pub(super) fn is_hex(&self) -> bool {
        (4..=40).contains(&self.0.len()) && self.0.bytes().all(|byte| byte.is_ascii_hexdigit())
    }
}

impl ObjectId {
    pub fn new(hex: &str) -> Option<Self> {
        if hex.len() != 40 || !hex.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
        Some(Self(hex.to_lowercase()))
    }

    pub fn short(&self) -> &str {
        &self.0[..12]
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_repository_has_one_spelling_and_leads_nowhere_else() {
        assert_eq!(
            RepoName::new("acme/.github.git/").unwrap().as_str(),
            "acme/.github"
        );
        for name in [
            "acme",
            "acme/..",
            "acme/a/../b",
            "/acme/a",
            "acme//a",
            "-acme/a",
            "acme/a?b",
            "acme/a%2f",
            "acme/a.GIT",
            "acme/a.git.git",
            "a/-/b",
        ] {
            assert!(RepoName::new(name).is_err(), "{name}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn git_takes_every_ref_name_as_a_name(name in r"(a|é|a|/|\.|-|\+|@|\{|:| |\.lock|\*|\\){1,5}") {
            let mut git = std::process::Command::new("git");
            let valid = git.args(["check-ref-format", &format!("refs/heads/{name}")]).status().unwrap().success();
            prop_assert_eq!(RefName::new(&name).is_ok(), valid && !name.starts_with(['-', '+']) && name != "@");
        }
    }
}
