//! The `secret` commands.

use std::io::{self, IsTerminal, Read, Write};

use sandboxctl_host::secrets::MAX_BYTES;
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{ListSecretsRequest, RemoveSecretRequest, SetSecretRequest},
};

use crate::{args::Secret, display, terminal::RawMode};

const CTRL_C: u8 = 0x03;
const CTRL_D: u8 = 0x04;
const BACKSPACE: u8 = 0x08;
const DELETE: u8 = 0x7f;

pub(crate) async fn run(client: &Client, command: Secret) -> Result<()> {
    match command {
        Secret::Set { value, .. } if !value.is_empty() => {
            return Err(Reason::InvalidInput
                .because("a secret cannot be passed as an argument, where other users and the shell's history can see it")
                .hint("pass it on standard input"));
        }
        Secret::Set { name, .. } => {
            let value = read_value()?;
            let request = SetSecretRequest { name, value };
            client.secrets().set_secret(request).await?;
        }
        Secret::Rm { name } => {
            let request = RemoveSecretRequest { name };
            client.secrets().remove_secret(request).await?;
        }
        Secret::Ls(listing) => {
            let response = client.secrets().list_secrets(ListSecretsRequest {}).await?;
            let secrets = response.into_inner().secrets.into_iter();
            let rows = secrets.map(|secret| [secret.name, display::time(secret.set_ms)].map(Some));
            display::records(["name", "set"], rows, listing);
        }
    }
    Ok(())
}

/// Reads a secret from standard input, without any byte-order mark or surrounding whitespace.
fn read_value() -> Result<String> {
    let bytes = if io::stdin().is_terminal() {
        prompt_without_echo()
    } else {
        read_piped()
    };
    let bytes = bytes.map_err(|error| Failure::io("read the secret", error))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        return Err(Reason::InvalidInput
            .because("the secret is not UTF-8 text")
            .hint("convert it to UTF-8, or encode it as base64"));
    }
    Ok(text.trim().replace("\r\n", "\n"))
}

fn read_piped() -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let limit = 4 * MAX_BYTES as u64;
    io::stdin().take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads one line. Ctrl-C arrives as a key and not as a signal, so the terminal is always restored.
fn prompt_without_echo() -> io::Result<Vec<u8>> {
    let raw_mode = RawMode::enter();
    write!(io::stderr(), "Value (not shown): ")?;
    let mut line = Vec::new();
    for key in io::stdin().lock().bytes() {
        match key? {
            b'\r' | b'\n' | CTRL_D => break,
            CTRL_C => return Err(io::ErrorKind::Interrupted.into()),
            BACKSPACE | DELETE => pop_character(&mut line),
            key => line.push(key),
        }
    }
    drop(raw_mode);
    writeln!(io::stderr())?;
    Ok(line)
}

/// Removes the last UTF-8 character.
fn pop_character(line: &mut Vec<u8>) {
    while let Some(byte) = line.pop() {
        let is_continuation = byte & 0xc0 == 0x80;
        if !is_continuation {
            break;
        }
    }
}
