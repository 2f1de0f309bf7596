//! The secrets of one team.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, DirBuilder, DirEntry},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::UNIX_EPOCH,
};

use sandboxctl_config::is_valid_tool_name;
use sandboxd_proto::{Failure, Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::{MAX_BYTES, MIN_BYTES, Redactor, has_valid_length};
use crate::lock;

/// One team's secrets. A name is looked up in the stored files, then in memory, and then in the environment.
pub struct Secrets {
    directory: PathBuf,
    /// This process's environment variables count as secrets.
    from_environment: bool,
    /// The secrets that a user of the library has provided. They are never written to disk.
    in_memory: Mutex<BTreeMap<String, SecretString>>,
    /// The directory will be deleted when this process ends.
    is_temporary: AtomicBool,
    /// Every value seen since the start, because one that was replaced or removed may still be valid.
    seen: Mutex<RedactedValues>,
    /// The cache of [`Self::redactor_for`], by the list of names.
    subsets: Mutex<BTreeMap<Vec<String>, RedactedValues>>,
}

/// Secret values, and the redactor that was built for them.
#[derive(Default)]
struct RedactedValues {
    values: Vec<SecretString>,
    redactor: Arc<Redactor>,
}

impl RedactedValues {
    fn new(values: Vec<SecretString>) -> Result<Self> {
        let redactor = Arc::new(Redactor::new(&values)?);
        Ok(Self { values, redactor })
    }

    fn has_exactly(&self, values: &[SecretString]) -> bool {
        let own = self.values.iter().map(ExposeSecret::expose_secret);
        own.eq(values.iter().map(ExposeSecret::expose_secret))
    }
}

impl Secrets {
    pub(super) fn open(directory: PathBuf, from_environment: bool) -> Result<Self> {
        let secrets = Self {
            directory,
            from_environment,
            in_memory: Mutex::default(),
            is_temporary: AtomicBool::new(false),
            seen: Mutex::default(),
            subsets: Mutex::default(),
        };
        let mut values = Vec::new();
        for (name, _) in secrets.list()? {
            if let Some(value) = secrets.read_file(&name)? {
                values.push(value);
            }
        }
        secrets.add_to_redactor(values)?;
        Ok(secrets)
    }

    /// Returns a secret's value, which is redacted from then on.
    pub fn get(&self, name: &str) -> Result<SecretString> {
        let Some(value) = self.find(name)? else {
            return Err(Reason::Setup
                .because(format!("the secret {name} is not set"))
                .hint(format!("run `sandboxctl secret set {name}`")));
        };
        self.add_to_redactor([value.clone()])?;
        Ok(value)
    }

    /// Stores a secret on disk.
    pub fn set(&self, name: &str, value: SecretString) -> Result<()> {
        let path = self.path(name)?;
        self.add_to_redactor([value.clone()])?;
        self.write_file(&path, &value).map_err(storage_failure)
    }

    /// Provides a secret for the life of this process, without storing it.
    ///
    /// A stored secret takes precedence. But if [`Self::rotate`] stored it as the successor of a different provided
    /// value, then it belongs to an older login, and is deleted.
    pub fn set_in_memory(&self, name: &str, value: SecretString) -> Result<()> {
        validate_name(name)?;
        self.add_to_redactor([value.clone()])?;
        let origin = self.origin_path(name);
        if self.is_persistent()
            && let Ok(origin_digest) = fs::read(&origin)
            && origin_digest != digest(&value)
        {
            fs::remove_file(origin).map_err(storage_failure)?;
            self.remove(name)?;
        }
        lock(&self.in_memory).insert(name.into(), value);
        Ok(())
    }

    /// Stores a value that its issuer has replaced, such as a refresh token. The `old` value is no longer redacted,
    /// because such values would pile up.
    pub fn rotate(&self, name: &str, old: &str, new: SecretString) -> Result<()> {
        lock(&self.seen)
            .values
            .retain(|value| value.expose_secret() != old);
        self.set(name, new)?;
        let origin_digest = lock(&self.in_memory).get(name).map(digest);
        if let Some(origin_digest) = origin_digest {
            fs::write(self.origin_path(name), origin_digest).map_err(storage_failure)?;
        }
        Ok(())
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        match fs::remove_file(self.path(name)?) {
            Ok(()) => Ok(()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Reason::NotFound
                .because(format!("there is no secret {name}"))
                .hint("`sandboxctl secret ls` lists them")),
            Err(error) => Err(storage_failure(error)),
        }
    }

    /// Returns the stored secrets' names in order, each with the time that it was set, in milliseconds since 1970.
    pub fn list(&self) -> Result<Vec<(String, i64)>> {
        if !self.directory.exists() {
            return Ok(Vec::new());
        }
        let entries = fs::read_dir(&self.directory).map_err(storage_failure)?;
        let mut secrets = Vec::new();
        for entry in entries.flatten() {
            if let Ok(name) = entry.file_name().into_string()
                && is_valid_tool_name(&name)
                && let Some(set_ms) = modified_ms(&entry)
            {
                secrets.push((name, set_ms));
            }
        }
        secrets.sort();
        Ok(secrets)
    }

    /// Records that the directory will be deleted when this process ends.
    pub fn mark_temporary(&self) {
        self.is_temporary.store(true, Ordering::Release);
    }

    /// Whether a stored secret will be there for the next process.
    pub fn is_persistent(&self) -> bool {
        !self.is_temporary.load(Ordering::Acquire)
    }

    /// Redacts a credential that is kept elsewhere.
    pub fn redact_value(&self, value: &str) -> Result<()> {
        self.add_to_redactor([value.into()])
    }

    /// Returns a redactor for every value seen so far.
    pub fn redactor(&self) -> Arc<Redactor> {
        lock(&self.seen).redactor.clone()
    }

    /// Returns a redactor for the named secrets only, so that it alters as little data as possible.
    pub fn redactor_for(&self, names: Vec<String>) -> Result<Arc<Redactor>> {
        let mut values = Vec::new();
        for name in &names {
            values.push(self.get(name)?);
        }
        let mut subsets = lock(&self.subsets);
        let cached = subsets.entry(names).or_default();
        if !cached.has_exactly(&values) {
            *cached = RedactedValues::new(values)?;
        }
        Ok(cached.redactor.clone())
    }

    fn find(&self, name: &str) -> Result<Option<SecretString>> {
        if let Some(value) = self.read_file(name)? {
            return Ok(Some(value));
        }
        if let Some(value) = lock(&self.in_memory).get(name) {
            return Ok(Some(value.clone()));
        }
        if self.from_environment
            && let Ok(value) = env::var(name)
            && !value.is_empty()
        {
            return Ok(Some(value.trim().into()));
        }
        Ok(None)
    }

    /// Validates `new_values`, and rebuilds the team's redactor if any of them has not been seen before.
    fn add_to_redactor(&self, new_values: impl IntoIterator<Item = SecretString>) -> Result<()> {
        let mut seen = lock(&self.seen);
        let mut values = seen.values.clone();
        for value in new_values {
            let text = value.expose_secret();
            if !has_valid_length(text) {
                return Err(Reason::InvalidInput
                    .because(format!(
                        "a secret must have {MIN_BYTES} to {MAX_BYTES} bytes"
                    ))
                    .hint("give its value on standard input"));
            }
            if !values.iter().any(|known| known.expose_secret() == text) {
                values.push(value);
            }
        }
        if values.len() > seen.values.len() {
            *seen = RedactedValues::new(values)?;
        }
        Ok(())
    }

    fn read_file(&self, name: &str) -> Result<Option<SecretString>> {
        match fs::read_to_string(self.path(name)?) {
            Ok(value) => Ok(Some(value.into())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(storage_failure(error)),
        }
    }

    /// Replaces the file atomically. A temporary file is created readable only by its owner.
    fn write_file(&self, path: &Path, value: &SecretString) -> io::Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.directory)?;
        let mut file = NamedTempFile::new_in(&self.directory)?;
        file.write_all(value.expose_secret().as_bytes())?;
        file.as_file().sync_data()?;
        file.persist(path)?;
        Ok(())
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        validate_name(name)?;
        Ok(self.directory.join(name))
    }

    /// The file with the digest of the in-memory value that the stored secret `name` was rotated from.
    fn origin_path(&self, name: &str) -> PathBuf {
        self.directory.join(format!(".{name}"))
    }
}

/// The error does not repeat the name, because the user may have given the secret's value in its place.
fn validate_name(name: &str) -> Result<()> {
    if is_valid_tool_name(name) {
        return Ok(());
    }
    Err(Reason::InvalidInput
        .because("that cannot be the name of a secret")
        .hint("use up to 64 ASCII letters, digits, `_` and `-`"))
}

fn digest(value: &SecretString) -> Vec<u8> {
    Sha256::digest(value.expose_secret()).to_vec()
}

fn modified_ms(entry: &DirEntry) -> Option<i64> {
    let modified = entry.metadata().ok()?.modified().ok()?;
    let since_epoch = modified.duration_since(UNIX_EPOCH).ok()?;
    Some(since_epoch.as_millis() as i64)
}

fn storage_failure(error: io::Error) -> Failure {
    Failure::io("use the stored secrets", error)
}
