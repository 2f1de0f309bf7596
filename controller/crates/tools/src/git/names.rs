//! Names that are safe to put in a command line, a URL or a path, because nothing else can be made into one.

use std::fmt;

use sandboxd_proto::{Reason, Result};

macro_rules! name {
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

name! {
    /// `OWNER/NAME`, with more parts for a subgroup.
    RepoName
}

name! {
    /// A branch, a tag or the start of a commit's ID. It cannot pass for an option, a range or a refspec.
    RefName
}

name! {
    /// A whole SHA-1, in lower-case hex.
    ObjectId
}

impl RepoName {
    pub fn new(text: &str) -> Result<Self> {
        let name = text.trim_end_matches('/');
        let name = name.strip_suffix(".git").unwrap_or(name);
        // A part that ends in .git or a dot would be another spelling of a repository, which rules would not know.
        let is_part = |part: &str| {
            let plain = part
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
            plain
                && !["", "-"].contains(&part)
                && !part.ends_with('.')
                && !part.to_lowercase().ends_with(".git")
        };
        if name.len() <= 255
            && name.contains('/')
            && !name.starts_with('-')
            && name.split('/').all(is_part)
        {
            return Ok(Self(name.to_owned()));
        }
        Err(Reason::InvalidInput
            .because("that is not the name of a repository")
            .hint("write it as OWNER/NAME"))
    }

    /// The last part.
    pub fn short(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    pub fn owner(&self) -> &str {
        self.0.split('/').next().unwrap_or_default()
    }
}

impl RefName {
    pub fn new(name: &str) -> Result<Self> {
        let is_part =
            |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
        let fits = name.len() <= 250
            && name.split('/').all(is_part)
            && !name.starts_with(['-', '+'])
            && !name.ends_with('.')
            && !name.contains(|character: char| {
                character.is_control() || " ~^:?*[\\".contains(character)
            })
            && !["..", "@{"].iter().any(|pair| name.contains(pair))
            && name != "@";
        if fits {
            return Ok(Self(name.to_owned()));
        }
        Err(Reason::InvalidInput
            .because(format!("{:?} is not a valid name for a branch or a tag", &name[..name.floor_char_boundary(250)]))
            .hint("give the plain name, such as main or agent/fix; it cannot start with - or +, or hold spaces or any of ~^:?*["))
    }

    /// A branch's name without `refs/heads/`, so that it has one spelling.
    pub fn branch(name: &str) -> Result<Self> {
        match name.strip_prefix("refs/heads/").unwrap_or(name) {
            other if other == "HEAD" || other.starts_with("refs/") => Err(Reason::InvalidInput
                .because(format!("{:.250} is not a branch", name))
                .hint("give the name of a branch")),
            branch => Self::new(branch),
        }
    }

    /// Whether it could be a commit's ID, or the start of one.
    pub(super) fn is_hex(&self) -> bool {
        (4..=40).contains(&self.0.len()) && self.0.bytes().all(|byte| byte.is_ascii_hexdigit())
    }
}

impl ObjectId {
    pub fn new(hex: &str) -> Option<Self> {
        (hex.len() == 40 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()))
            .then(|| Self(hex.to_lowercase()))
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
