//! Where a daemon that listens is found, and the token that it takes.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
    str::FromStr,
};

use crate::{Failure, Reason, Result};

const MIN_TOKEN: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Unix(PathBuf),
    /// `HOST:PORT`.
    Tcp(String),
}

impl FromStr for Address {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self> {
        let path = ["unix://", "unix:"]
            .into_iter()
            .find_map(|scheme| text.strip_prefix(scheme));
        let host = text.strip_prefix("tcp://").unwrap_or(text);
        match path.or(Some(text).filter(|text| text.contains('/') && !text.contains("://"))) {
            Some(path) => std::path::absolute(path).ok().map(Self::Unix),
            None => host
                .rsplit_once(':')
                .filter(|(name, port)| {
                    !name.is_empty() && !name.contains('/') && port.parse::<u16>().is_ok()
                })
                .map(|_| Self::Tcp(host.into())),
        }
        .ok_or_else(|| {
            Reason::InvalidInput
                .because(format!("{text:?} is not an address"))
                .hint("give unix:PATH or HOST:PORT")
        })
    }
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
    if token.len() < MIN_TOKEN || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Reason::Setup
            .because(format!(
                "{} must hold one word of {MIN_TOKEN} ASCII characters or more",
                file.display()
            ))
            .hint("make one with `openssl rand -hex 32`"));
    }
    Ok(token)
}
