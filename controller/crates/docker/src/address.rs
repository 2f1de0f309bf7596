//! Finds the engine that a caller's variables or Docker context name, and makes a client for it.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use bollard::{API_DEFAULT_VERSION, Docker, context, errors::Error};
use sandboxctl_host::docker_login::config_dir;
use sandboxctl_sandbox::backend::{HostEnv, copy_variables};
use sandboxd_proto::{Reason, Result};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::settings::EngineAddress;

const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";
const REQUEST_TIMEOUT_SECS: u64 = 120;
/// Either variable turns TLS on. The engine's certificate is verified with both.
const TLS_SWITCHES: [&str; 2] = ["DOCKER_TLS", "DOCKER_TLS_VERIFY"];

/// Adds this process's variables that locate an engine. A Docker context becomes the variables that mean the same.
pub(crate) fn collect_host_env(host_env: &mut HostEnv) {
    copy_variables(&["DOCKER_CONFIG", "HOME", "PATH"], host_env);
    let has_host = env::var_os("DOCKER_HOST").is_some_and(|host| !host.is_empty());
    match context::current_context_name() {
        Some(name) if !has_host && name != "default" => add_context(&name, host_env),
        _ => {
            copy_variables(&["DOCKER_CERT_PATH", "DOCKER_HOST"], host_env);
            copy_variables(&TLS_SWITCHES, host_env);
        }
    }
}

fn add_context(name: &str, host_env: &mut HostEnv) {
    // A context that cannot be read must fail where an engine is needed, and not fall back to another engine.
    let host = context::host_for_context(name, "").unwrap_or_else(|error| format!("({error})"));
    host_env.insert("DOCKER_HOST".into(), host);
    if let Some(directory) = context_certificates(name, host_env) {
        host_env.insert("DOCKER_TLS_VERIFY".into(), "1".into());
        host_env.insert("DOCKER_CERT_PATH".into(), directory.display().to_string());
    }
}

/// The directory of a context's certificates, if the context uses TLS.
///
/// Docker stores a context under the SHA-256 of its name. It uses TLS if the context has certificates or skips verification.
fn context_certificates(name: &str, host_env: &HostEnv) -> Option<PathBuf> {
    let store = config_dir(host_env)?.join("contexts");
    let id = hex::encode(Sha256::digest(name));
    let directory = store.join("tls").join(&id).join("docker");
    let metadata = fs::read(store.join("meta").join(&id).join("meta.json")).unwrap_or_default();
    let metadata: Value = serde_json::from_slice(&metadata).unwrap_or_default();
    let skips_verification = metadata["Endpoints"]["docker"]["SkipTLSVerify"] == true;
    // A directory that cannot be looked at counts as present.
    let has_certificates = directory.try_exists().unwrap_or(true);
    (has_certificates || skips_verification).then_some(directory)
}

/// The address of the engine that a caller's variables name.
pub(crate) fn resolve(host_env: &HostEnv) -> Result<EngineAddress> {
    let host = host_env
        .get("DOCKER_HOST")
        .map_or(DEFAULT_HOST, String::as_str);
    let asks_for_tls = TLS_SWITCHES.iter().any(|name| host_env.contains_key(*name));
    let uses_tls = host.starts_with("https://") || (is_tcp(host) && asks_for_tls);
    let certificates = if uses_tls {
        Some(certificate_directory(host, host_env)?)
    } else {
        None
    };
    Ok(EngineAddress {
        host: host.to_owned(),
        certificates,
    })
}

fn is_tcp(host: &str) -> bool {
    host.starts_with("tcp://") || host.starts_with("http://")
}

fn certificate_directory(host: &str, host_env: &HostEnv) -> Result<PathBuf> {
    let directory = match host_env.get("DOCKER_CERT_PATH") {
        Some(directory) => Some(PathBuf::from(directory)),
        None => config_dir(host_env),
    };
    let authority = directory.clone().unwrap_or_default().join("ca.pem");
    match directory {
        Some(directory) if authority.is_file() => Ok(directory),
        _ => Err(Reason::Setup
            .because(format!(
                "the engine at {host} uses TLS, and there is no {} to verify it with",
                authority.display()
            ))
            .hint(
                "give the Docker context a `ca`, or set DOCKER_CERT_PATH; skipping verification is not supported",
            )),
    }
}

/// Whether a caller names an engine, or the machine has the default socket or an engine's program.
pub(crate) fn is_installed(host_env: &HostEnv) -> bool {
    let default_socket = Path::new(DEFAULT_HOST.trim_start_matches("unix://"));
    if host_env.contains_key("DOCKER_HOST") || default_socket.exists() {
        return true;
    }
    let search_path = host_env.get("PATH").map_or("", String::as_str);
    env::split_paths(search_path).any(|directory| directory.join("dockerd").is_file())
}

pub(crate) fn new_client(address: &EngineAddress) -> Result<Docker, Error> {
    let host = &address.host;
    match &address.certificates {
        Some(directory) => Docker::connect_with_ssl(
            host.trim_start_matches("http://"),
            &directory.join("key.pem"),
            &directory.join("cert.pem"),
            &directory.join("ca.pem"),
            REQUEST_TIMEOUT_SECS,
            API_DEFAULT_VERSION,
        ),
        // `connect_with_host` would apply the TLS variables of the controller, which may have been started for another engine.
        None if is_tcp(host) => {
            Docker::connect_with_http(host, REQUEST_TIMEOUT_SECS, API_DEFAULT_VERSION)
        }
        None => Docker::connect_with_host(host),
    }
}
