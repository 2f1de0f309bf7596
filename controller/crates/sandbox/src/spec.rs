//! All that is needed to start a sandbox again. It is stored as JSON, so a change here is a change of format.

use std::{collections::BTreeMap, path::PathBuf};

use sandboxctl_config::{
    GitSettings, LspSettings, NetworkSettings, Options, Permissions, Route, WebSettings,
};
use sandboxctl_policy::Places;
use sandboxd_proto::{Reason, Result, daemon::LanguageServer};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{local::Toolchains, provenance::Provenance};

/// The folder inside a sandbox that holds the daemon and its socket.
pub(super) const RUN: &str = "/.sandboxd";
pub(super) const DAEMON: &str = "/.sandboxd/sandboxd";
pub(super) const SOCKET: &str = "/.sandboxd/controller.sock";
pub(super) const HOME: &str = "/home/sandbox";

/// What a package manager needs in order to work as root, and the daemon in order to run commands as another user.
pub(super) const CAPABILITIES: [&str; 7] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "KILL",
    "NET_BIND_SERVICE",
    "SETGID",
    "SETUID",
];

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Spec {
    pub profile: String,
    /// In `Sandbox::spec`, this field and those from `git` on date from load time. See `Sandbox::current_spec`.
    pub permissions: Permissions,
    /// It ends with the stream that made it.
    pub ephemeral: bool,
    pub backend: Backend,
    pub workspace: PathBuf,
    /// A symbolic link to the workspace, at its usual place, where a mounted folder is at its own path.
    #[serde(default)]
    pub workspace_alias: Option<PathBuf>,
    pub working_directory: PathBuf,
    pub user: Option<String>,
    pub shell: Option<String>,
    pub init: Option<String>,
    pub env: BTreeMap<String, String>,
    pub mount: Option<Mount>,
    /// In a snapshot's spec: the sandbox that it was taken of.
    #[serde(default)]
    pub original: Original,
    pub memory: Option<u64>,
    pub cpus: Option<f64>,
    pub pids: Option<u64>,
    pub git: Option<GitSettings>,
    pub web: Option<WebSettings>,
    pub lsp: Option<LspSettings>,
    pub network: NetworkSettings,
    pub options: Options,
    #[serde(default)]
    pub provenance: Provenance,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Backend {
    /// A profile with `sandbox = false`.
    None,
    Local(Local),
    Docker(Container),
    Kubernetes(Box<Pod>),
    Attached {
        address: String,
    },
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Local {
    /// Who its one user is on the host.
    pub host_user: Owner,
    pub shares: Vec<Share>,
    /// The part of `shares` and of the variables that toolchains brought. An earlier release did not record it.
    #[serde(default)]
    pub toolchains: Option<Toolchains>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Container {
    pub engine: EngineAddress,
    /// As it was named. Under a snapshot, it is what the first sandbox of that line was made from.
    pub image: String,
    pub image_id: String,
    /// That image's own.
    pub image_user: Option<String>,
    pub snapshot: Option<Saved>,
    pub runtime: Option<String>,
    pub read_only_root: bool,
    /// The image or the profile sets HOME.
    pub home: Option<String>,
}

/// What a snapshot holds of a container besides its image.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Saved {
    pub id: String,
    /// The folders that were no part of the image. The snapshot has an archive of each.
    pub volumes: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct EngineAddress {
    pub host: String,
    /// The folder of `ca.pem`, `cert.pem` and `key.pem`, for TLS.
    pub certificates: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Pod {
    pub cluster: ClusterAddress,
    pub image: String,
    pub pull: bool,
    pub daemon_image: Option<String>,
    pub runtime: Option<String>,
    pub read_only_root: bool,
    pub template: serde_json::Value,
    pub claim: Option<Claim>,
    /// The cluster's.
    pub has_network: bool,
    /// How long it may wait for a node.
    pub scheduling_ms: u64,
    pub run_as: Owner,
    /// Absent where the daemon picks one.
    pub home: Option<String>,
    /// The image's own /tmp cannot be written.
    pub needs_tmp: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Claim {
    pub class: String,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct ClusterAddress {
    /// None for the cluster that the controller runs in.
    pub kubeconfig: Vec<PathBuf>,
    pub context: Option<String>,
    pub server: String,
    pub namespace: String,
}

/// What `diff` needs to know of the sandbox that a snapshot was taken of.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Original {
    /// Absent in a snapshot from an earlier release.
    pub created_ms: Option<i64>,
    pub was_mounted: bool,
    /// The IDs of that sandbox and of those that it descends from.
    #[serde(default)]
    pub ancestors: Vec<String>,
}

/// A host folder that is the workspace.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Mount {
    pub path: PathBuf,
    pub owner: Owner,
    /// The credential and settings files that the operator has shared, relative to the folder.
    #[serde(default)]
    pub shared: Vec<PathBuf>,
}

/// Something of the host that is shown read-only.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Share {
    pub source: PathBuf,
    pub path: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Backend {
    pub fn name(&self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Local(_) => "local",
            Self::Docker(_) => "docker",
            Self::Kubernetes(_) => "kubernetes",
            Self::Attached { .. } => "attached",
        }
    }
}

pub(super) fn encode(part: &impl Serialize) -> Result<String> {
    serde_json::to_string(part)
        .map_err(|error| Reason::Setup.because(format!("cannot store the sandbox: {error}")))
}

pub(super) fn decode<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json)
        .map_err(|error| Reason::Internal.because(format!("a stored sandbox is damaged: {error}")))
}

impl Spec {
    /// All that is fixed once its daemon has started. Two sandboxes that agree in this can stand in for each other.
    pub(super) fn machine(&self) -> Result<String> {
        let Self {
            workspace,
            working_directory,
            user,
            shell,
            env,
            mount,
            memory,
            cpus,
            pids,
            ..
        } = self;
        let backend = match &self.backend {
            Backend::Local(local) => encode(&local.shares)?,
            other => encode(other)?,
        };
        encode(&(
            backend,
            workspace,
            working_directory,
            user,
            shell,
            env,
            mount,
            memory,
            cpus,
            pids,
        ))
    }

    /// False for a profile with `sandbox = false`.
    pub fn has_files(&self) -> bool {
        !matches!(self.backend, Backend::None)
    }

    /// The names of the secrets that it needs, each with the key of the profile that names it.
    pub fn secrets(&self) -> Vec<(&'static str, &str)> {
        let search = self
            .web
            .iter()
            .flat_map(|web| &web.search)
            .flat_map(|search| &search.of(search.first()).key)
            .map(|name| ("search", name));
        let named = self
            .git
            .iter()
            .flat_map(|git| &git.credential)
            .map(|name| ("credential", name))
            .chain(search);
        let named = named.chain(
            self.network
                .upstream_proxy_auth
                .iter()
                .map(|name| ("upstream_proxy_auth", name)),
        );
        let named = named.chain(
            self.options
                .endpoints()
                .flat_map(|(key, endpoint)| Some((key, endpoint.key.as_ref()?))),
        );
        let headers = self
            .network
            .routes
            .values()
            .flat_map(Route::secrets)
            .map(|name| ("routes", name));
        named
            .map(|(key, name)| (key, name.secret.as_str()))
            .chain(headers)
            .collect()
    }

    pub fn language_servers(&self, may_run_code: bool) -> Vec<LanguageServer> {
        let servers = self.lsp.iter().flat_map(|lsp| lsp.servers(may_run_code));
        servers
            .map(|server| LanguageServer {
                init: self.init.clone().unwrap_or_default(),
                ..server
            })
            .collect()
    }

    /// As far as they are known without asking the daemon.
    pub fn places(&self) -> Places {
        let home = self.env.get("HOME").map_or(HOME, String::as_str);
        Places {
            workspace: self.workspace.clone(),
            workspace_alias: self.workspace_alias.clone(),
            workdir: self.working_directory.clone(),
            home: home.into(),
            mount_rules: None,
        }
    }

    pub(super) fn image(&self) -> Option<&str> {
        match &self.backend {
            Backend::Docker(container) => Some(&container.image),
            Backend::Kubernetes(pod) => Some(&pod.image),
            _ => None,
        }
    }

    /// What /dev/shm may hold. No kill frees it, so it must leave room for the command that would.
    pub(super) fn shared_memory(&self) -> Option<u64> {
        self.memory.map(|bytes| bytes / 4)
    }

    /// The daemon's path and the arguments that every backend gives it.
    pub(super) fn daemon_command(&self) -> Vec<String> {
        let (workspace, workdir) = (
            self.workspace.to_string_lossy(),
            self.working_directory.to_string_lossy(),
        );
        let mut words = vec![
            DAEMON,
            "--connect",
            SOCKET,
            "--workspace",
            &workspace,
            "--workdir",
            &workdir,
        ];
        words.extend(self.shell.iter().flat_map(|shell| ["--shell", shell]));
        words.extend(self.mount.as_ref().map(|_| "--shared-workspace"));
        words.extend(self.ephemeral.then_some("--exit-on-disconnect"));
        words.into_iter().map(str::to_owned).collect()
    }
}
