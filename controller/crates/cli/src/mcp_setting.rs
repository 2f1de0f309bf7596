//! `mcp --print-setting`: an MCP client's setting that carries the variables of this shell.
//!
//! Many clients start a server with only a few variables. The server would then read another configuration, or use
//! another engine, than the user's own commands do.

use std::{collections::BTreeMap, env};

use sandboxd_proto::{Failure, Result};
use serde_json::json;

use super::display;

/// The variables that choose a configuration, a controller, an engine or a cluster. None of them holds a secret.
const LOCATORS: [&str; 19] = [
    "DOCKER_CERT_PATH",
    "DOCKER_CONFIG",
    "DOCKER_CONTEXT",
    "DOCKER_HOST",
    "DOCKER_TLS_VERIFY",
    "GNUPGHOME",
    "KUBECONFIG",
    "PASSWORD_STORE_DIR",
    "PATH",
    "RUSTUP_HOME",
    "SANDBOXCTL_CA_FILE",
    "SANDBOXCTL_HOME",
    "SANDBOXCTL_TEAM",
    "SANDBOXCTL_TOKEN_FILE",
    "SANDBOXCTL_URL",
    "SANDBOXD_BINARY",
    "XDG_CONFIG_HOME",
    "XDG_RUNTIME_DIR",
    "XDG_STATE_HOME",
];

/// A client starts the server in a folder of its own choice, so these must not be relative.
const PATHS: [&str; 6] = [
    "DOCKER_CERT_PATH",
    "DOCKER_CONFIG",
    "SANDBOXCTL_CA_FILE",
    "SANDBOXCTL_HOME",
    "SANDBOXCTL_TOKEN_FILE",
    "SANDBOXD_BINARY",
];

pub(super) fn print() -> Result<()> {
    let mut variables = BTreeMap::new();
    for name in LOCATORS {
        let Some(mut value) = env::var(name).ok().filter(|value| !value.is_empty()) else {
            continue;
        };
        if PATHS.contains(&name) {
            let path = std::path::absolute(&value)
                .map_err(|error| Failure::io(format_args!("find {value}"), error))?;
            value = path.display().to_string();
        }
        variables.insert(name, value);
    }
    let arguments = env::args_os()
        .skip(1)
        .map(|argument| argument.to_string_lossy().into_owned());
    let arguments = Vec::from_iter(arguments.filter(|argument| argument != "--print-setting"));
    display::json(
        &json!({"mcpServers": {"sandbox": {"command": "sandboxctl", "args": arguments, "env": variables}}}),
    );
    Ok(())
}
