//! All that is needed to start a sandbox again. A spec is stored as JSON, so a change here is a change of format.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use sandboxctl_config::{
    GitSettings, HostPattern, LspSettings, NetworkSettings, Options, Permissions, UserPatterns,
    WebSettings,
};
use sandboxctl_policy::SandboxPaths;
use sandboxd_proto::{Failure, Reason, Result, daemon::LanguageServer};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{
    layout::{DAEMON, HOME, SOCKET, would_hide_system_files},
    provenance::Provenance,
};

/// A sandbox's settings. `machine` is fixed at creation, except that a rollback can change its `backend`. An update or a reload can replace the rest.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Spec {
    pub profile: String,
    pub permissions: Permissions,
    #[serde(flatten)]
    pub machine: MachineSpec,
    /// The sandbox whose files a snapshot has, or that a sandbox's own files came from.
    #[serde(default)]
    pub original: Original,
    /// A machine that is yet to be removed: the one that a rollback is building, or the one that it has replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spare_machine: Option<BackendSpec>,
    #[serde(flatten)]
    pub tools: ToolSettings,
    pub network: NetworkSettings,
    /// If set, the sandbox reaches only those of the network's hosts that also match one of these.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only_hosts: Option<Vec<HostPattern>>,
    /// The users that an orchestrator may name.
    #[serde(default, skip_serializing_if = "UserPatterns::is_empty")]
    pub users: UserPatterns,
    /// The group that the sandbox is in. It is fixed at creation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// How many of the latest calls that can change files keep a checkpoint. It is fixed at creation.
    #[serde(default)]
    pub checkpoints: u16,
    /// The directory of the host that the workspace is a copy of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copied_from: Option<String>,
    #[serde(default)]
    pub provenance: Provenance,
}

/// Where and how a sandbox's daemon runs. This is the only part of a spec that a backend sees.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct MachineSpec {
    /// The sandbox ends with the stream that created it.
    pub ephemeral: bool,
    pub backend: BackendSpec,
    pub workspace: PathBuf,
    /// A symbolic link at the workspace's usual path, when a mounted directory keeps its host path.
    #[serde(default)]
    pub workspace_alias: Option<PathBuf>,
    pub working_directory: PathBuf,
    /// `None` if the host name is the sandbox's ID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
    pub user: Option<String>,
    pub shell: Option<String>,
    pub init: Option<String>,
    pub env: BTreeMap<String, String>,
    pub mount: Option<Mount>,
    pub memory: Option<u64>,
    pub cpus: Option<f64>,
    pub pids: Option<u64>,
    /// The limit on the sandbox's files, in bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk: Option<u64>,
    /// The sandbox's files become a layer of an image, so nothing but its command may change them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub bare: bool,
    /// How a container engine would run the image, as JSON. Only clients use it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_config: Option<String>,
}

impl MachineSpec {
    /// Keeps the keys of an image's OCI configuration that say how to run it as a service.
    pub fn set_image_config(&mut self, config: &impl Serialize) {
        const KEYS: [&str; 4] = ["Entrypoint", "Cmd", "WorkingDir", "Healthcheck"];
        const MAX_BYTES: usize = 64 * 1024;

        let Ok(serde_json::Value::Object(mut fields)) = serde_json::to_value(config) else {
            return;
        };
        fields.retain(|key, _| KEYS.contains(&key.as_str()));
        let json = serde_json::Value::Object(fields).to_string();
        self.image_config = (json.len() <= MAX_BYTES).then_some(json);
    }
}

/// Which tools a sandbox offers, and how they are configured.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ToolSettings {
    pub git: Option<GitSettings>,
    pub web: Option<WebSettings>,
    pub lsp: Option<LspSettings>,
    /// The release of format 2 could carry along older rows, which lack this field.
    #[serde(default)]
    pub options: Options,
}

/// A backend's name with its own settings, which only that backend parses.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct BackendSpec {
    kind: Kind,
    #[serde(flatten)]
    settings: Map<String, Value>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
enum Kind {
    /// The profile says `sandbox = false`, so there is nothing for a backend to run.
    #[serde(rename = "none")]
    NoMachine,
    #[serde(untagged)]
    Backend(String),
}

impl BackendSpec {
    /// `settings` must serialize as a JSON object.
    pub fn new(name: &str, settings: &impl Serialize) -> Result<Self> {
        let settings = serde_json::to_value(settings).map_err(encode_error)?;
        let settings = serde_json::from_value(settings).map_err(encode_error)?;
        Ok(Self {
            kind: Kind::Backend(name.into()),
            settings,
        })
    }

    /// Names a backend that has not resolved its settings yet. `None` is for a sandbox with no machine.
    pub(crate) fn unresolved(name: Option<&str>) -> Self {
        let kind = match name {
            Some(name) => Kind::Backend(name.into()),
            None => Kind::NoMachine,
        };
        Self {
            kind,
            settings: Map::new(),
        }
    }

    /// The name that users see.
    pub fn name(&self) -> &str {
        self.factory_name().unwrap_or("none")
    }

    /// The backend's name in the registry, or `None` if the sandbox has no machine.
    pub(crate) fn factory_name(&self) -> Option<&str> {
        match &self.kind {
            Kind::Backend(name) => Some(name),
            Kind::NoMachine => None,
        }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.settings).map_err(decode_error)
    }
}

/// What `diff` needs to know of the sandbox that a snapshot was taken of.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Original {
    /// Absent in a snapshot from an earlier release.
    pub created_ms: Option<i64>,
    pub was_mounted: bool,
    /// The IDs of that sandbox and of its ancestors, except those that have marked no repository.
    #[serde(default)]
    pub ancestors: Vec<String>,
    /// When the first of the sandboxes whose changes belong in a patch was created. If absent, a new sandbox must record
    /// where each of its repositories starts, which takes a search of the workspace.
    #[serde(default)]
    pub patches_since_ms: Option<i64>,
    /// The sandbox with this spec has marked no repository itself. Its forks then need not list it among their `ancestors`,
    /// so that list does not grow along a chain of forks.
    #[serde(default)]
    pub has_no_own_marks: bool,
}

/// A host directory that is the workspace.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Mount {
    pub path: PathBuf,
    pub owner: Owner,
    /// The credential and settings files that the operator has shared, relative to the directory.
    #[serde(default)]
    pub shared: Vec<PathBuf>,
    /// The git directory that a linked worktree shares with the main one. It is fixed at creation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub main_git_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

pub(crate) fn encode(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(encode_error)
}

pub(crate) fn decode<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(decode_error)
}

fn encode_error(error: serde_json::Error) -> Failure {
    Reason::Setup.because(format!("cannot store the sandbox: {error}"))
}

fn decode_error(error: serde_json::Error) -> Failure {
    Reason::Internal.because(format!("a stored sandbox is damaged: {error}"))
}

impl Spec {
    /// False for a profile with `sandbox = false`.
    pub fn has_files(&self) -> bool {
        self.machine.backend.factory_name().is_some()
    }

    /// The names of the secrets that the sandbox needs, each after the profile key that refers to it.
    pub fn secrets(&self) -> Vec<(&'static str, &str)> {
        let mut references = Vec::new();
        if let Some(git) = &self.tools.git
            && let Some(credential) = &git.credential
        {
            references.push(("credential", credential.secret.as_str()));
        }
        if let Some(web) = &self.tools.web
            && let Some(search) = &web.search
            && let Some(key) = &search.of(search.first()).key
        {
            references.push(("search", key.secret.as_str()));
        }
        if let Some(auth) = &self.network.upstream_proxy_auth {
            references.push(("upstream_proxy_auth", auth.secret.as_str()));
        }
        for (profile_key, endpoint) in self.tools.options.endpoints() {
            if let Some(key) = &endpoint.key {
                references.push((profile_key, key.secret.as_str()));
            }
        }
        for route in self.network.routes.values() {
            for name in route.secrets() {
                references.push(("routes", name));
            }
        }
        references
    }

    pub fn language_servers(&self, may_run_code: bool) -> Vec<LanguageServer> {
        let Some(lsp) = &self.tools.lsp else {
            return Vec::new();
        };
        let mut servers = lsp.servers(may_run_code);
        for server in &mut servers {
            server.init = self.machine.init.clone().unwrap_or_default();
        }
        servers
    }

    /// The sandbox's well-known paths, as far as they are known without asking the daemon.
    pub fn sandbox_paths(&self) -> SandboxPaths {
        let machine = &self.machine;
        let home = machine.env.get("HOME").map_or(HOME, String::as_str);
        SandboxPaths {
            workspace: machine.workspace.clone(),
            workspace_alias: machine.workspace_alias.clone(),
            workdir: machine.working_directory.clone(),
            home: home.into(),
            mount_rules: None,
            has_startup_script: machine.init.is_some()
                || machine.shell.is_some()
                || machine.env.contains_key("BASH_ENV"),
            has_workspace_on_path: false,
        }
    }
}

impl MachineSpec {
    /// The configured PATH, if it builds on the one that the sandbox would otherwise have. It spells that one `$PATH`.
    /// Only the daemon knows every image's PATH, so it is the daemon that fills this in.
    pub fn path_template(&self) -> Option<String> {
        let template = self.env.get("PATH")?.replace("${PATH}", "$PATH");
        template.contains("$PATH").then_some(template)
    }

    /// The variables to start the daemon with, which are all but a [`Self::path_template`].
    pub fn daemon_env(&self) -> BTreeMap<String, String> {
        let mut env = self.env.clone();
        if self.path_template().is_some() {
            env.remove("PATH");
        }
        env
    }

    /// The repository to show read-only at its host path, if the mounted directory is a linked worktree. The two name each other
    /// by path, so both must be able to keep theirs.
    pub fn main_git_dir(&self) -> Option<&Path> {
        let mount = self.mount.as_ref()?;
        let git_dir = mount.main_git_dir.as_deref()?;
        let is_below_alias = self
            .workspace_alias
            .as_ref()
            .is_some_and(|alias| git_dir.starts_with(alias));
        // In many sandboxes, this directory is a link.
        let is_below_link = git_dir.starts_with("/var/tmp");
        let keeps_paths = self.workspace == mount.path
            && !is_below_alias
            && !is_below_link
            && !would_hide_system_files(git_dir);
        keeps_paths.then_some(git_dir)
    }

    /// The size of /dev/shm. Killing a process does not free it, so it must leave room for the command that would.
    pub fn shared_memory(&self) -> Option<u64> {
        self.memory.map(|bytes| bytes / 4)
    }

    /// The HOME that the profile sets, or else that of an image with these variables. With a mount the image's is ignored,
    /// since commands run as another user.
    pub fn configured_home(&self, image_env: &[String]) -> Option<String> {
        if let Some(home) = self.env.get("HOME") {
            return Some(home.clone());
        }
        if self.mount.is_some() {
            return None;
        }
        let home = image_env
            .iter()
            .find_map(|variable| variable.strip_prefix("HOME="))?;
        Some(home.to_owned())
    }

    /// The directories that stay writable when an image's root is read-only. `home` is the configured one.
    pub fn writable_directories<'a>(&'a self, home: Option<&'a str>) -> [&'a Path; 3] {
        let home = match home.map(Path::new) {
            Some(home) if home.is_absolute() && home.parent().is_some() => home,
            _ => Path::new(HOME),
        };
        [Path::new("/tmp"), home, &self.workspace]
    }

    /// [`Self::daemon_command`] for an image, in which the daemon starts as root. `home` is the configured one.
    pub fn image_daemon_command(&self, id: &str, home: Option<&str>) -> Vec<String> {
        let mut command = self.daemon_command(id);
        if let Some(user) = &self.user {
            command.extend(["--user".to_owned(), user.clone()]);
        }
        if home.is_some() {
            command.push("--keep-home".to_owned());
        }
        command
    }

    /// The daemon's path and the arguments that every backend gives it in the sandbox `id`.
    pub fn daemon_command(&self, id: &str) -> Vec<String> {
        let workspace = self.workspace.to_string_lossy();
        let workdir = self.working_directory.to_string_lossy();
        let path_template = self.path_template();
        let main_git_dir = self.main_git_dir().map(Path::to_string_lossy);
        let mut argv = vec![
            DAEMON,
            "--connect",
            SOCKET,
            "--workspace",
            &workspace,
            "--workdir",
            &workdir,
        ];
        if let Some(shell) = &self.shell {
            argv.extend(["--shell", shell]);
        }
        if let Some(template) = &path_template {
            argv.extend(["--path", template]);
        }
        if let Some(git_dir) = &main_git_dir {
            argv.extend(["--main-git-dir", git_dir]);
        }
        if self.hostname.is_some() {
            argv.extend(["--sandbox-id", id]);
        }
        if self.mount.is_some() {
            argv.push("--shared-workspace");
        }
        if self.bare {
            argv.push("--bare");
        }
        // The controller enforces `disk`, so such a sandbox must not run without one.
        if self.ephemeral || self.disk.is_some() {
            argv.push("--exit-on-disconnect");
        }
        argv.into_iter().map(str::to_owned).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_backend_is_read_and_written_back_unchanged() {
        for (stored, factory_name) in [
            (r#"{"kind":"none"}"#, None),
            (r#"{"kind":"other","image":"debian"}"#, Some("other")),
        ] {
            let backend: BackendSpec = decode(stored).unwrap();
            assert_eq!(backend.factory_name(), factory_name);
            assert_eq!(encode(&backend).unwrap(), stored);
        }
    }
}
