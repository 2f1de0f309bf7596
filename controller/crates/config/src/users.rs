//! A profile's `users`: the users that an orchestrator may name.

use serde::{Deserialize, Serialize};

use super::patterns::matches_wildcard;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(transparent)]
pub struct UserPatterns(Vec<String>);

impl UserPatterns {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a pattern matches `user`, which is `NAME` or `NAME:GROUP`. A group brings permissions of its own, so only `*`
    /// or a pattern that also has a group matches one.
    pub fn allows(&self, user: &str) -> bool {
        self.0.iter().any(|pattern| {
            let covers_group = pattern.contains(':') || !user.contains(':');
            pattern == "*" || (covers_group && matches_wildcard(pattern.split('*'), user))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_must_be_listed_with_its_user() {
        let users = UserPatterns(["app", "ci-*", "db:*"].map(String::from).into());
        for user in ["app", "ci-1", "db:root"] {
            assert!(users.allows(user), "{user}");
        }
        for user in ["root", "0", "app:root", "ci-1:root", "apple", "db"] {
            assert!(!users.allows(user), "{user}");
        }
        assert!(UserPatterns(vec!["*".into()]).allows("0:0"));
    }
}
