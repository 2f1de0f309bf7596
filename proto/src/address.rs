//! The address of a listening daemon, and the token that it requires.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
    str::FromStr,
};

use crate::{Failure, Reason, Result};

const MIN_TOKEN_LENGTH: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Unix(PathBuf),
    /// `HOST:PORT`.
    Tcp(String),
}

impl FromStr for Address {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = || {
            Reason::InvalidInput
                .because(format!("{text:?} is not an address"))
                .hint("give unix:PATH or HOST:PORT")
        };
        if let Some(path) = unix_path(text) {
            return std::path::absolute(path)
                .map(Self::Unix)
                .map_err(|_| invalid());
        }
        let host_and_port = text.strip_prefix("tcp://").unwrap_or(text);
        let (host, port) = host_and_port.rsplit_once(':').ok_or_else(invalid)?;
        if host.is_empty() || host.contains('/') || port.parse::<u16>().is_err() {
            return Err(invalid());
        }
        Ok(Self::Tcp(host_and_port.into()))
    }
}

/// Returns the socket's path if `text` has a `unix:` scheme, or is a path with no scheme.
fn unix_path(text: &str) -> Option<&str> {
    if let Some(path) = text.strip_prefix("unix://").or(text.strip_prefix("unix:")) {
        return Some(path);
    }
    let is_path = text.contains('/') && !text.contains("://");
    is_path.then_some(text)
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(out, "unix:{}", path.display()),
            Self::Tcp(host) => out.write_str(host),
        }
    }
}

pub fn read_token(file: &Path) -> Result<String> {
    let bytes = fs::read(file).map_err(|error| {
        Reason::Setup.because(Failure::io(format_args!("read {}", file.display()), error).message)
    })?;
    let token = encoding_rs::UTF_8.decode(&bytes).0.trim().to_owned();
    if token.len() < MIN_TOKEN_LENGTH || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Reason::Setup
            .because(format!(
                "{} must hold one word of {MIN_TOKEN_LENGTH} ASCII characters or more",
                file.display()
            ))
            .hint("make one with `openssl rand -hex 32`"));
    }
    Ok(token)
}
