//! Connects to a container engine, and reports what it supports.

use std::{
    collections::BTreeMap,
    error::Error as _,
    sync::{Arc, Mutex},
    time::Duration,
};

use bollard::{
    Docker,
    errors::Error,
    models::{ContainerInspectResponse, ImageInspect, SystemInfo},
    query_parameters::InspectImageOptions,
};
use sandboxctl_host::lock;
use sandboxctl_sandbox::backend::HostEnv;
use sandboxd_proto::{Failure, Reason, Result};
use tokio::time::{self, Instant};

use crate::{
    address,
    info::{self, Report},
    settings::EngineAddress,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a connection and its [`SystemInfo`] are reused.
const CACHE_TTL: Duration = Duration::from_secs(60);

pub(crate) struct Engine {
    pub client: Docker,
    pub info: SystemInfo,
    /// Podman serves Docker's API, and differs in what it reports and in the options that it honours.
    pub is_podman: bool,
    pub host: String,
    connected_at: Instant,
}

/// A cache of connections, by address.
#[derive(Default)]
pub(crate) struct EngineCache(Mutex<BTreeMap<EngineAddress, Arc<Engine>>>);

impl EngineCache {
    pub(crate) async fn get(&self, address: &EngineAddress) -> Result<Arc<Engine>> {
        if let Some(engine) = lock(&self.0).get(address)
            && engine.connected_at.elapsed() < CACHE_TTL
        {
            return Ok(engine.clone());
        }
        let engine = Arc::new(Engine::connect(address).await?);
        lock(&self.0).insert(address.clone(), engine.clone());
        Ok(engine)
    }
}

/// Describes the engine that a caller's variables name.
pub(crate) async fn probe(host_env: &HostEnv) -> Result<String> {
    let engine = Engine::connect(&address::resolve(host_env)?).await?;
    let version = engine.info.server_version.as_deref().unwrap_or("?");
    let api = engine.client.client_version();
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
pub(crate) fn http_status(error: &Error) -> Option<u16> {
    match error {
        Error::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

impl Engine {
    async fn connect(address: &EngineAddress) -> Result<Self> {
        let connect = async {
            let client = address::new_client(address)?.negotiate_version().await?;
            let Report { info, is_podman } =
                info::fetch(&client, is_unix_socket(&address.host)).await?;
            Ok(Self {
                client,
                info,
                is_podman,
                host: address.host.clone(),
                connected_at: Instant::now(),
            })
        };
        time::timeout(CONNECT_TIMEOUT, connect)
            .await
            .unwrap_or(Err(Error::RequestTimeoutError))
            .map_err(|error| connection_error(&address.host, &error))
    }

    pub(crate) async fn inspect(&self, container: &str) -> Result<ContainerInspectResponse, Error> {
        self.client.inspect_container(container, None).await
    }

    pub(crate) async fn inspect_image(&self, image: &str) -> Result<ImageInspect, Error> {
        self.client
            .inspect_image(image, None::<InspectImageOptions>)
            .await
    }

    /// Converts an error of the engine's. `action` completes "cannot ...".
    pub(crate) fn failure(&self, action: &str, error: Error) -> Failure {
        match error {
            Error::DockerResponseServerError { message, .. }
            | Error::DockerStreamError { error: message } => {
                Reason::Setup.because(format!("cannot {action}: {message}"))
            }
            other => connection_error(&self.host, &other),
        }
    }

    pub(crate) fn runtimes(&self) -> Vec<String> {
        let Some(runtimes) = &self.info.runtimes else {
            return Vec::new();
        };
        let mut names: Vec<_> = runtimes.keys().cloned().collect();
        names.sort();
        names
    }

    pub(crate) fn has_security_option(&self, name: &str) -> bool {
        let expected = format!("name={name}");
        let options = self.info.security_options.as_deref().unwrap_or_default();
        options
            .iter()
            .any(|option| option.split(',').next() == Some(&expected))
    }

    pub(crate) fn is_on_this_machine(&self) -> bool {
        is_unix_socket(&self.host)
    }

    /// Whether a container can use a socket in a mounted directory. That needs one kernel, and no SELinux label or
    /// remapped user in between.
    pub(crate) fn shares_sockets(&self, runtime: Option<&str>) -> bool {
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

fn is_unix_socket(host: &str) -> bool {
    host.starts_with("unix://")
}

fn connection_error(host: &str, error: &Error) -> Failure {
    let root = std::iter::successors(error.source(), |cause| (*cause).source()).last();
    let cause = root.map_or_else(|| error.to_string(), ToString::to_string);
    let hint = if cause.contains("Permission denied") {
        "add this user to the engine's group, or use a rootless engine"
    } else if cause.to_lowercase().contains("certificate") {
        "check ca.pem, cert.pem and key.pem in DOCKER_CERT_PATH, or those of the Docker context"
    } else {
        "start the engine or set DOCKER_HOST; a sandbox without an image needs none"
    };
    Reason::Unavailable
        .because(format!(
            "cannot reach the container engine at {host}: {cause}"
        ))
        .hint(hint)
}
