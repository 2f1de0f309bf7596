//! `mcp --print-setting`: prints an MCP client's configuration, with this shell's environment variables.
//!
//! Many clients start a server with only a few variables. The server would then read another configuration, or use
//! another engine, than the user's own commands do.

use std::{collections::BTreeMap, env};

use sandboxd_proto::{Failure, Result};
use serde_json::json;

use crate::{display, non_empty_env};

/// The variables that choose a configuration, a controller, an engine or a cluster. None of them holds a secret.
const FORWARDED_VARIABLES: [&str; 21] = [
    "DOCKER_CERT_PATH",
    "DOCKER_CONFIG",
    "DOCKER_CONTEXT",
    "DOCKER_HOST",
    "DOCKER_TLS",
    "DOCKER_TLS_VERIFY",
    "GNUPGHOME",
    "JAVA_HOME",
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

/// A client starts the server in a directory of its own choice, so these variables are made absolute.
const PATH_VARIABLES: [&str; 6] = [
    "DOCKER_CERT_PATH",
    "DOCKER_CONFIG",
    "SANDBOXCTL_CA_FILE",
    "SANDBOXCTL_HOME",
    "SANDBOXCTL_TOKEN_FILE",
    "SANDBOXD_BINARY",
];

pub(crate) fn print_client_config() -> Result<()> {
    let mut variables = BTreeMap::new();
    for name in FORWARDED_VARIABLES {
        let Some(mut value) = non_empty_env(name) else {
            continue;
        };
        if PATH_VARIABLES.contains(&name) {
            let path = std::path::absolute(&value)
                .map_err(|error| Failure::io(format_args!("resolve {value}"), error))?;
            value = path.display().to_string();
        }
        variables.insert(name, value);
    }
    let mut arguments = Vec::new();
    for argument in env::args_os().skip(1) {
        if argument != "--print-setting" {
            arguments.push(argument.to_string_lossy().into_owned());
        }
    }
    let server = json!({"command": "sandboxctl", "args": arguments, "env": variables});
    display::json(&json!({"mcpServers": {"sandbox": server}}));
    Ok(())
}
