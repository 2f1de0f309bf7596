//! Reaches a container engine, and knows what it can do.

use std::{
    collections::BTreeMap,
    error::Error as _,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use bollard::{Docker, errors::Error, models::SystemInfo};
use sandboxctl_host::lock;
use sandboxd_proto::{Failure, Reason, Result};
use tokio::time::{self, Instant};

use crate::settings::EngineAddress;

const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";
const ANSWER: Duration = Duration::from_secs(20);
/// How long what an engine said of itself is believed.
const FRESH: Duration = Duration::from_secs(60);

pub(super) struct Engine {
    pub client: Docker,
    pub info: SystemInfo,
    host: String,
    asked: Instant,
}

#[derive(Default)]
pub(crate) struct Engines(Mutex<BTreeMap<EngineAddress, Arc<Engine>>>);

impl Engines {
    pub(super) async fn get(&self, address: &EngineAddress) -> Result<Arc<Engine>> {
        if let Some(engine) = lock(&self.0)
            .get(address)
            .filter(|engine| engine.asked.elapsed() < FRESH)
        {
            return Ok(engine.clone());
        }
        let engine = Arc::new(Engine::connect(address).await?);
        lock(&self.0).insert(address.clone(), engine.clone());
        Ok(engine)
    }
}

/// The engine that a caller's variables name.
pub(super) fn address(caller: &BTreeMap<String, String>) -> EngineAddress {
    let host = caller
        .get("DOCKER_HOST")
        .map_or(DEFAULT_HOST, String::as_str)
        .to_owned();
    let secure = host.starts_with("https://")
        || (host.starts_with("tcp://") && caller.contains_key("DOCKER_TLS_VERIFY"));
    let certificates = caller
        .get("DOCKER_CERT_PATH")
        .map(PathBuf::from)
        .or_else(|| config_dir(caller));
    EngineAddress {
        host,
        certificates: certificates.filter(|_| secure),
    }
}

pub(super) fn config_dir(caller: &BTreeMap<String, String>) -> Option<PathBuf> {
    caller
        .get("DOCKER_CONFIG")
        .map(PathBuf::from)
        .or_else(|| Some(Path::new(caller.get("HOME")?).join(".docker")))
}

/// Describes the engine that a caller's variables name.
pub(crate) async fn probe(caller: &BTreeMap<String, String>) -> Result<String> {
    let engine = Engine::connect(&address(caller)).await?;
    let (version, api) = (
        engine.info.server_version.as_deref().unwrap_or("?"),
        engine.client.client_version(),
    );
    let transport = if engine.shares_sockets(None) {
        "a shared socket"
    } else {
        "the relay"
    };
    Ok(format!(
        "engine {version} (API {api}) at {}, through {transport}",
        engine.host
    ))
}

/// The HTTP status that the engine refused with.
pub(super) fn status(error: &Error) -> Option<u16> {
    match error {
        Error::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

impl Engine {
    async fn connect(EngineAddress { host, certificates }: &EngineAddress) -> Result<Self> {
        let connect = async {
            let client = match certificates {
                None => Docker::connect_with_host(host)?,
                Some(directory) => {
                    let [key, certificate, authority] =
                        ["key.pem", "cert.pem", "ca.pem"].map(|name| directory.join(name));
                    Docker::connect_with_ssl(
                        host,
                        &key,
                        &certificate,
                        &authority,
                        120,
                        bollard::API_DEFAULT_VERSION,
                    )?
                }
            };
            let client = client.negotiate_version().await?;
            Ok(Self {
                info: client.info().await?,
                client,
                host: host.clone(),
                asked: Instant::now(),
            })
        };
        time::timeout(ANSWER, connect)
            .await
            .unwrap_or(Err(Error::RequestTimeoutError))
            .map_err(|error| unreachable(host, &error))
    }

    /// `action` completes "cannot ...".
    pub(super) fn failure(&self, action: &str, error: Error) -> Failure {
        match error {
            Error::DockerResponseServerError { message, .. }
            | Error::DockerStreamError { error: message } => {
                Reason::Setup.because(format!("cannot {action}: {message}"))
            }
            other => unreachable(&self.host, &other),
        }
    }

    pub(super) fn runtimes(&self) -> Vec<String> {
        let mut names: Vec<_> = self
            .info
            .runtimes
            .iter()
            .flatten()
            .map(|(name, _)| name.clone())
            .collect();
        names.sort();
        names
    }

    pub(super) fn has_security_option(&self, name: &str) -> bool {
        self.info
            .security_options
            .iter()
            .flatten()
            .any(|option| option.split(',').next() == Some(&format!("name={name}")))
    }

    pub(super) fn is_on_this_machine(&self) -> bool {
        self.host.starts_with("unix://")
    }

    /// A socket in a mounted directory works only within one kernel, and where no label or remapped user stands between.
    pub(super) fn shares_sockets(&self, runtime: Option<&str>) -> bool {
        let kernel = nix::sys::utsname::uname()
            .ok()
            .map(|names| names.release().to_string_lossy().into_owned());
        let runtime = runtime
            .or(self.info.default_runtime.as_deref())
            .unwrap_or("runc");
        self.is_on_this_machine()
            && self.info.kernel_version == kernel
            && self.info.operating_system.as_deref() != Some("Docker Desktop")
            && ["runc", "crun", "io.containerd.runc.v2"].contains(&runtime)
            && !self.has_security_option("selinux")
            && !self.has_security_option("userns")
    }
}

fn unreachable(host: &str, error: &Error) -> Failure {
    let root = std::iter::successors(error.source(), |cause| (*cause).source()).last();
    let cause = root.map_or_else(|| error.to_string(), ToString::to_string);
    let hint = if cause.contains("Permission denied") {
        "add this user to the engine's group, or use a rootless engine"
    } else {
        "start the engine or set DOCKER_HOST; a sandbox without an image needs none"
    };
    Reason::Unavailable
        .because(format!(
            "cannot reach the container engine at {host}: {cause}"
        ))
        .hint(hint)
}
