//! Plans a sandbox's jail: the file system, user, limits and environment that `sandboxd jail` sets up.
//!
//! The root is either the host's programs ([`host_root`]) or an image ([`image_root`]).

mod host_root;
mod image_root;
mod nodes;
mod sysfs;

use std::{collections::BTreeMap, path::PathBuf};

use nix::unistd::Uid;
use sandboxctl_layers::{Owners, Stack};
use sandboxctl_sandbox::backend::{DEFAULT_PIDS, Mount, Owner, RUN, SandboxContext};
use sandboxd_proto::{
    Result,
    daemon::{Ids, Jail, Node, Overlay, node::Kind},
};

pub(crate) use self::host_root::{default_path, system_nodes};
use self::nodes::{Access, bind, bind_read_only, bind_share, node, path_string};
use crate::{cgroup::Cgroup, resolve::is_root, settings::LocalSettings, toolchains::Toolchains};

/// The one user of a sandbox without an image.
const USER: Ids = Ids {
    uid: 1000,
    gid: 1000,
};
/// The values of `user` that mean [`USER`].
pub(crate) const USER_ALIASES: [&str; 4] = ["sandbox", "sandbox:sandbox", "1000", "1000:1000"];
pub(crate) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The user that the daemon starts as.
pub(crate) fn user(settings: &LocalSettings) -> Ids {
    match settings.image {
        Some(_) => Ids { uid: 0, gid: 0 },
        None => USER,
    }
}

/// The file that an image's sandbox has as `/etc/hosts`. It is written again if it is missing.
pub(crate) fn hosts_path(sandbox: &SandboxContext) -> PathBuf {
    sandbox.run_dir().join("hosts")
}

/// What a jail is planned from.
pub(crate) struct Parts<'a> {
    pub sandbox: &'a SandboxContext,
    pub settings: &'a LocalSettings,
    pub cgroups: &'a [Cgroup],
    /// The result of [`system_nodes`], for a sandbox without an image.
    pub system_nodes: &'a [Node],
    pub stack: &'a Stack,
    /// The owners of the files in `stack`.
    pub owners: &'a Owners,
}

impl Parts<'_> {
    pub(crate) fn plan(&self) -> Result<Jail> {
        let spec = &self.sandbox.spec;
        let image = self.settings.image.as_ref();
        let mut argv = match image {
            Some(image) => image_root::daemon_command(self, image),
            None => spec.daemon_command(&self.sandbox.id),
        };
        if image.is_none() {
            argv.push("--host-programs".into());
        }
        if self.needs_user_path() {
            argv.push("--user-path".into());
        }
        // A process can have only one broker, and a mounted directory's guard is one.
        let brokers_renames = self.has_overlay() && spec.mount.is_none();
        if brokers_renames {
            argv.push("--broker-renames".into());
        }
        let cgroups = self
            .cgroups
            .iter()
            .map(|cgroup| path_string(&cgroup.directory));
        Ok(Jail {
            hostname: self.sandbox.hostname().into(),
            inside: Some(user(self.settings)),
            outside: Some(self.settings.host_ids()),
            nodes: self.file_system()?,
            cgroups: cgroups.collect(),
            max_processes: spec.pids.unwrap_or(DEFAULT_PIDS),
            argv,
            env: self.environment(),
            forbid_setuid_files: spec.mount.is_some(),
            shared_memory: spec.shared_memory(),
            overlay: self.has_overlay().then(|| self.overlay()),
            image: image.map(|image| image_root::root(self, image)),
            brokers_renames,
        })
    }

    /// Whether commands can install programs only in their home directory. A PATH that the operator chose stays as it is.
    fn needs_user_path(&self) -> bool {
        let spec = &self.sandbox.spec;
        if spec.path_template().is_none() && spec.env.get("PATH") != self.toolchains_path().as_ref()
        {
            return false;
        }
        let is_root = spec.user.as_deref().is_none_or(is_root);
        let image = self.settings.image.as_ref();
        image.is_none_or(|image| image.read_only_root || !is_root)
    }

    fn toolchains_path(&self) -> Option<String> {
        self.settings.toolchains.as_ref().and_then(Toolchains::path)
    }

    fn has_overlay(&self) -> bool {
        self.settings.image.is_some() || self.stack.len() > 1
    }

    fn overlay(&self) -> Overlay {
        let stored_owner = self.owners.host_root;
        Overlay {
            mapped_owner: (stored_owner != self.settings.host_ids()).then_some(stored_owner),
            // An ephemeral sandbox does not outlive its controller, let alone a power cut.
            volatile: self.sandbox.spec.ephemeral,
            ..self.sandbox.host.layers.overlay(self.owners, self.stack)
        }
    }

    fn environment(&self) -> BTreeMap<String, String> {
        let mut env = match &self.settings.image {
            Some(image) => image_root::default_environment(self, image),
            None => host_root::default_environment(self),
        };
        if let Some(path) = self.toolchains_path() {
            env.insert("PATH".into(), path);
        }
        env.extend(self.sandbox.spec.daemon_env());
        env
    }

    /// Lists the jail's mounts, links and files. A later node lies on top of an earlier one.
    fn file_system(&self) -> Result<Vec<Node>> {
        let workspace = &self.sandbox.spec.workspace;
        let mut nodes = match &self.settings.image {
            Some(image) => image_root::nodes(self, image)?,
            None => host_root::nodes(self),
        };
        // A shared directory may hold the mounted one, which must then lie on top of it.
        let (outer_shares, other_shares): (Vec<_>, Vec<_>) = self
            .settings
            .shares
            .iter()
            .partition(|share| workspace.starts_with(&share.path));
        for share in outer_shares {
            nodes.push(bind_share(share)?);
        }
        nodes.extend(self.workspace_nodes()?);
        for share in other_shares {
            nodes.push(bind_share(share)?);
        }
        let spec = &self.sandbox.spec;
        if let Some(mount) = &spec.mount
            && let Some(git_dir) = spec.main_git_dir()
        {
            nodes.push(bind(
                git_dir,
                git_dir,
                Access::ReadOnly,
                self.mapped_owner(mount),
            ));
        }
        for cgroup in self.cgroups {
            nodes.push(bind_read_only(&cgroup.directory, &cgroup.mount_point));
        }
        // This comes last, so that no link in an image can lead another mount on top of the daemon.
        nodes.push(bind_read_only(self.sandbox.run_dir(), RUN));
        Ok(nodes)
    }

    /// A sandbox never runs as root, so root's files are ID-mapped. Under root, an image's users are no one's either.
    fn mapped_owner(&self, mount: &Mount) -> Option<Owner> {
        let has_image = self.settings.image.is_some();
        let is_mapped = mount.owner.uid == 0 || (has_image && Uid::effective().is_root());
        is_mapped.then_some(mount.owner)
    }

    fn workspace_nodes(&self) -> Result<Vec<Node>> {
        let spec = &self.sandbox.spec;
        let has_image = self.settings.image.is_some();
        let mut nodes = Vec::new();
        if let Some(mount) = &spec.mount {
            let mapped_owner = self.mapped_owner(mount);
            nodes.push(bind(
                &mount.path,
                &spec.workspace,
                Access::Writable,
                mapped_owner,
            ));
            if let Some(git_dir) = mount.repository()? {
                nodes.push(bind(
                    git_dir,
                    spec.workspace.join(".git"),
                    Access::ReadOnly,
                    mapped_owner,
                ));
            }
        } else if !has_image {
            nodes.push(host_root::own_directory(self, "workspace", &spec.workspace));
        }
        if let Some(alias) = &spec.workspace_alias {
            nodes.push(node(alias, Kind::Link(path_string(&spec.workspace))));
        }
        Ok(nodes)
    }
}
