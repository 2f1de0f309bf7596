//! Reads the inputs that `call`, `policy check` and `agent` take from standard input or a file.

use std::{
    io::{self, Read},
    path::Path,
};

use sandboxctl_core::catalog::MAX_ARGUMENTS;
use sandboxd_proto::{Failure, Reason, Result};

/// Reads standard input as text, up to just past the size limit of a call's arguments.
///
/// Input that is too large is replaced by as many spaces, so that the controller rejects the call and records that.
pub(crate) fn read_stdin() -> Result<String> {
    let limit = MAX_ARGUMENTS + 8;
    let mut bytes = Vec::new();
    io::stdin()
        .take(limit as u64)
        .read_to_end(&mut bytes)
        .map_err(|error| Failure::io("read standard input", error))?;
    if bytes.len() == limit {
        return Ok(" ".repeat(limit));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err(Reason::InvalidInput
            .because("standard input is not UTF-8")
            .hint("convert it to UTF-8, for example with iconv"));
    }
    Ok(text.into_owned())
}

/// Reads `--user-token-file`, if it was given.
pub(crate) fn read_user_token(file: Option<&Path>) -> Result<Option<String>> {
    let Some(file) = file else {
        return Ok(None);
    };
    let bytes = std::fs::read(file)
        .map_err(|error| Failure::io(format_args!("read {}", file.display()), error))?;
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    Ok(Some(text.trim().to_owned()))
}
