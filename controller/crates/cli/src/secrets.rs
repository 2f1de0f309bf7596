//! `secret`.

use std::io::{self, IsTerminal, Read, Write};

use sandboxctl_host::secrets::MAX_BYTES;
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{ListSecretsRequest, RemoveSecretRequest, SetSecretRequest},
};

use super::{args::Secret, display, terminal::RawMode};

pub(super) async fn secret(client: &Client, command: Secret) -> Result<()> {
    match command {
        Secret::Set { value, .. } if !value.is_empty() => {
            return Err(Reason::InvalidInput
                .because("a secret is not taken as an argument, where other users and the shell's history can see it")
                .hint("give it on standard input"));
        }
        Secret::Set { name, .. } => drop(
            client
                .secrets()
                .set_secret(SetSecretRequest {
                    name,
                    value: read_value()?,
                })
                .await?,
        ),
        Secret::Rm { name } => drop(
            client
                .secrets()
                .remove_secret(RemoveSecretRequest { name })
                .await?,
        ),
        Secret::Ls(listing) => {
            let secrets = client
                .secrets()
                .list_secrets(ListSecretsRequest {})
                .await?
                .into_inner()
                .secrets;
            let rows = secrets
                .into_iter()
                .map(|secret| [secret.name, display::time(secret.set_ms)].map(Some));
            display::records(["name", "set"], rows, listing);
        }
    }
    Ok(())
}

/// The white space around a value is never part of it, and nor is a byte-order mark.
fn read_value() -> Result<String> {
    let mut bytes = Vec::new();
    let read = if io::stdin().is_terminal() {
        read_unseen(&mut bytes)
    } else {
        io::stdin()
            .take(4 * MAX_BYTES as u64)
            .read_to_end(&mut bytes)
            .map(drop)
    };
    read.map_err(|error| Failure::io("read the secret", error))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.trim().replace("\r\n", "\n")),
        _ => Err(Reason::InvalidInput
            .because("the secret is not UTF-8 text")
            .hint("convert it, or store it in base64")),
    }
}

/// One line, with nothing echoed. Ctrl-C is read as a key, so that the terminal is always put back.
fn read_unseen(line: &mut Vec<u8>) -> io::Result<()> {
    let raw = RawMode::enter();
    write!(io::stderr(), "Value (not shown): ")?;
    for key in io::stdin().lock().bytes() {
        match key? {
            b'\r' | b'\n' | 0x04 => break,
            0x03 => return Err(io::ErrorKind::Interrupted.into()),
            0x08 | 0x7f => while line.pop().is_some_and(|byte| byte & 0xc0 == 0x80) {},
            key => line.push(key),
        }
    }
    drop(raw);
    writeln!(io::stderr())
}
