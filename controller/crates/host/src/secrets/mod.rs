//! Stores each team's secrets, and finds them in text so that they are never shown.
//!
//! The [`Vault`] holds a [`Secrets`] for each team. That keeps one file for each secret, readable only by its owner, and
//! a [`Redactor`] for all of the team's values. [`StreamRedactor`], [`StreamMasker`] and [`SecretScanner`] apply a redactor to streams.
//!
//! A team's results are not redacted for another team's secrets, because that would confirm a guess at one.

mod masking;
mod patterns;
mod redactor;
mod stream;
mod team;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use sandboxd_proto::{Reason, Result};
use secrecy::SecretString;

pub use self::{
    masking::StreamMasker,
    redactor::{REDACTED, Redactor},
    stream::{SecretScanner, StreamRedactor},
    team::Secrets,
};
use crate::{lock, principal::DEFAULT_TEAM};

/// A shorter secret would be redacted all over ordinary text, which would reveal it.
const MIN_BYTES: usize = 4;
pub const MAX_BYTES: usize = 8192;

/// A credential that is never stored, such as an end user's token.
pub struct EphemeralSecret {
    pub value: SecretString,
    pub redactor: Arc<Redactor>,
}

impl EphemeralSecret {
    pub fn new(value: &str) -> Result<Arc<Self>> {
        if !has_valid_length(value) || !value.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Reason::InvalidInput
                .because(format!(
                    "a token must be {MIN_BYTES} to {MAX_BYTES} ASCII characters, with no space"
                ))
                .hint("give the token alone, without `Bearer`"));
        }
        Ok(Arc::new(Self {
            value: value.into(),
            redactor: Arc::new(Redactor::new(&[value.into()])?),
        }))
    }
}

/// The secrets of all teams.
pub struct Vault {
    directory: PathBuf,
    /// The default team may also use this process's environment variables as secrets.
    from_environment: bool,
    teams: Mutex<BTreeMap<String, Arc<Secrets>>>,
}

impl Vault {
    pub fn new(state: &Path, from_environment: bool) -> Self {
        Self {
            directory: state.join("secrets"),
            from_environment,
            teams: Mutex::default(),
        }
    }

    /// Returns a team's secrets, which are loaded on first use.
    pub fn for_team(&self, team: &str) -> Result<Arc<Secrets>> {
        let mut teams = lock(&self.teams);
        if let Some(secrets) = teams.get(team) {
            return Ok(secrets.clone());
        }
        let from_environment = self.from_environment && team == DEFAULT_TEAM;
        let secrets = Arc::new(Secrets::open(self.directory.join(team), from_environment)?);
        teams.insert(team.into(), secrets.clone());
        Ok(secrets)
    }
}

fn has_valid_length(secret: &str) -> bool {
    (MIN_BYTES..=MAX_BYTES).contains(&secret.len())
}
