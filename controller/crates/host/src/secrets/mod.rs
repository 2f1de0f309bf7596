//! Each team's secrets: a file for each, readable by its owner alone, and a [`Redactor`] that knows them all.
//!
//! A team's results are not redacted for another's secrets: that would confirm a guess at one.

mod masking;
mod redactor;

use std::{
    collections::BTreeMap,
    env,
    fs::{self, DirBuilder},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use sandboxctl_config::is_name;
use sandboxd_proto::{Failure, Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use sha2::{Digest, Sha256};

pub use self::{
    masking::Masking,
    redactor::{REDACTED, Redacting, Redactor, Watch},
};
use crate::{lock, principal::DEFAULT_TEAM};

/// Redacting a shorter one would riddle ordinary text, and so give it away.
const MIN_BYTES: usize = 4;
pub const MAX_BYTES: usize = 8192;

/// A credential that is in no store, such as an end user's token.
pub struct EphemeralSecret {
    pub value: SecretString,
    pub redactor: Arc<Redactor>,
}

impl EphemeralSecret {
    pub fn new(value: &str) -> Result<Arc<Self>> {
        if !(MIN_BYTES..=MAX_BYTES).contains(&value.len())
            || !value.bytes().all(|byte| byte.is_ascii_graphic())
        {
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

pub struct Vault {
    folder: PathBuf,
    /// The variables of this process are the default team's.
    from_environment: bool,
    teams: Mutex<BTreeMap<String, Arc<Secrets>>>,
}

impl Vault {
    pub fn new(state: &Path, from_environment: bool) -> Self {
        Self {
            folder: state.join("secrets"),
            from_environment,
            teams: Mutex::default(),
        }
    }

    pub fn of(&self, team: &str) -> Result<Arc<Secrets>> {
        let mut teams = lock(&self.teams);
        if !teams.contains_key(team) {
            let secrets = Secrets::open(
                self.folder.join(team),
                self.from_environment && team == DEFAULT_TEAM,
            )?;
            teams.insert(team.into(), Arc::new(secrets));
        }
        Ok(teams[team].clone())
    }
}

/// Those of one team.
pub struct Secrets {
    folder: PathBuf,
    /// A secret that is not stored may be a variable of this process.
    from_environment: bool,
    /// Those that a library's user has given. They are never written.
    lent: Mutex<BTreeMap<String, SecretString>>,
    /// Their folder will be deleted.
    is_fleeting: AtomicBool,
    /// Every value seen since the start. One that was replaced or removed may still be valid.
    known: Mutex<Known>,
    /// For a few names each. They are made again when a value changes.
    narrow: Mutex<BTreeMap<Vec<String>, Known>>,
}

type Known = (Vec<SecretString>, Arc<Redactor>);

impl Secrets {
    fn open(folder: PathBuf, from_environment: bool) -> Result<Self> {
        let secrets = Self {
            folder,
            from_environment,
            lent: Mutex::default(),
            is_fleeting: false.into(),
            known: Mutex::default(),
            narrow: Mutex::default(),
        };
        let values = secrets
            .list()?
            .into_iter()
            .map(|(name, _)| secrets.stored(&name))
            .collect::<Result<Vec<_>>>()?;
        secrets.learn(values.into_iter().flatten())?;
        Ok(secrets)
    }

    pub fn set(&self, name: &str, value: SecretString) -> Result<()> {
        let path = self.path(name)?;
        self.learn([value.clone()])?;
        let write = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&self.folder)?;
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            file.write_all(value.expose_secret().as_bytes())?;
            file.as_file().sync_data()?;
            file.persist(path).map(drop).map_err(io::Error::from)
        };
        write().map_err(cannot)
    }

    pub fn lend(&self, name: &str, value: SecretString) -> Result<()> {
        self.path(name).and_then(|_| self.learn([value.clone()]))?;
        // What has taken the place of another value must not take that of this one.
        let (origin, digest) = (
            self.folder.join(format!(".{name}")),
            Sha256::digest(value.expose_secret()),
        );
        if !self.is_fleeting.load(Ordering::Acquire)
            && fs::read(&origin).is_ok_and(|earlier| earlier != digest[..])
        {
            fs::remove_file(origin)
                .map_err(cannot)
                .and_then(|()| self.remove(name))?;
        }
        lock(&self.lent).insert(name.into(), value);
        Ok(())
    }

    pub fn mark_fleeting(&self) {
        self.is_fleeting.store(true, Ordering::Release);
    }

    /// Whether a value that is set will be there for the next process.
    pub fn lasts(&self) -> bool {
        !self.is_fleeting.load(Ordering::Acquire)
    }

    /// For a value that its issuer has replaced. The old one is no longer looked for, or they would pile up.
    pub fn rotate(&self, name: &str, old: &str, new: SecretString) -> Result<()> {
        lock(&self.known)
            .0
            .retain(|known| known.expose_secret() != old);
        self.set(name, new)?;
        let lent = lock(&self.lent)
            .get(name)
            .map(|value| Sha256::digest(value.expose_secret()));
        lent.into_iter()
            .try_for_each(|digest| fs::write(self.folder.join(format!(".{name}")), digest))
            .map_err(cannot)
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        fs::remove_file(self.path(name)?).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Reason::NotFound
                .because(format!("there is no secret {name}"))
                .hint("`sandboxctl secret ls` lists them"),
            _ => cannot(error),
        })
    }

    /// Each name, in order, and when it was set, in milliseconds since 1970.
    pub fn list(&self) -> Result<Vec<(String, i64)>> {
        if !self.folder.exists() {
            return Ok(Vec::new());
        }
        let describe = |entry: fs::DirEntry| {
            let set = entry
                .metadata()
                .ok()?
                .modified()
                .ok()?
                .duration_since(std::time::UNIX_EPOCH)
                .ok()?;
            Some((
                entry
                    .file_name()
                    .into_string()
                    .ok()
                    .filter(|name| is_name(name))?,
                set.as_millis() as i64,
            ))
        };
        let mut all: Vec<_> = fs::read_dir(&self.folder)
            .map_err(cannot)?
            .flatten()
            .filter_map(describe)
            .collect();
        all.sort();
        Ok(all)
    }

    /// Looks in the store, and then in the environment.
    pub fn get(&self, name: &str) -> Result<SecretString> {
        let variable = || {
            env::var(name)
                .ok()
                .filter(|value| self.from_environment && !value.is_empty())
                .map(|value| value.trim().into())
        };
        let value = self
            .stored(name)?
            .or_else(|| lock(&self.lent).get(name).cloned())
            .or_else(variable)
            .ok_or_else(|| {
                Reason::Setup
                    .because(format!("the secret {name} is not set"))
                    .hint(format!("run `sandboxctl secret set {name}`"))
            })?;
        self.learn([value.clone()]).map(|()| value)
    }

    /// For a credential that is kept elsewhere.
    pub fn watch_for(&self, value: &str) -> Result<()> {
        self.learn([value.into()])
    }

    pub fn redactor(&self) -> Arc<Redactor> {
        lock(&self.known).1.clone()
    }

    /// One that knows only these, so that it changes as little as it can.
    pub fn redactor_of(&self, names: Vec<String>) -> Result<Arc<Redactor>> {
        let values = names
            .iter()
            .map(|name| self.get(name))
            .collect::<Result<Vec<_>>>()?;
        let mut narrow = lock(&self.narrow);
        let known = narrow.entry(names).or_default();
        if !known
            .0
            .iter()
            .map(ExposeSecret::expose_secret)
            .eq(values.iter().map(ExposeSecret::expose_secret))
        {
            *known = (values.clone(), Arc::new(Redactor::new(&values)?));
        }
        Ok(known.1.clone())
    }

    fn stored(&self, name: &str) -> Result<Option<SecretString>> {
        match fs::read_to_string(self.path(name)?) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            value => Ok(Some(value.map_err(cannot)?.into())),
        }
    }

    fn learn(&self, values: impl IntoIterator<Item = SecretString>) -> Result<()> {
        let mut known = lock(&self.known);
        let mut all = known.0.clone();
        for value in values {
            if !(MIN_BYTES..=MAX_BYTES).contains(&value.expose_secret().len()) {
                return Err(Reason::InvalidInput
                    .because(format!(
                        "a secret must have {MIN_BYTES} to {MAX_BYTES} bytes"
                    ))
                    .hint("give its value on standard input"));
            }
            if !all
                .iter()
                .any(|known| known.expose_secret() == value.expose_secret())
            {
                all.push(value);
            }
        }
        if all.len() > known.0.len() {
            *known = (all.clone(), Arc::new(Redactor::new(&all)?));
        }
        Ok(())
    }

    /// The name is not repeated in the error: what is wrong with it may be that it is the value.
    fn path(&self, name: &str) -> Result<PathBuf> {
        Some(self.folder.join(name))
            .filter(|_| is_name(name))
            .ok_or_else(|| {
                Reason::InvalidInput
                    .because("that cannot be the name of a secret")
                    .hint("use up to 64 ASCII letters, digits, `_` and `-`")
            })
    }
}

fn cannot(error: io::Error) -> Failure {
    Failure::io("use the stored secrets", error)
}
