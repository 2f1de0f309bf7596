//! What a jail adds to an image: its mounts, its variables and the powers of its root.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    io,
    os::unix::fs::{PermissionsExt, chown},
    path::Path,
};

use rustix::thread::CapabilitySet;
use sandboxctl_layers::UserMode;
use sandboxctl_sandbox::backend::{LINUX_CAPABILITIES, RUN, resolver_file, state_write_error};
use sandboxd_proto::{
    Result,
    daemon::{ImageRoot, Node, node::Kind},
};

use super::{
    Parts, hosts_path,
    nodes::{bind_read_only, bind_writable, node},
    sysfs,
};
use crate::settings::ImageSettings;

/// apt checks that it has really become its own user, unless that user is root.
const APT_AS_ROOT: &str = "APT::Sandbox::User \"root\";\n";

pub(super) fn root(parts: &Parts<'_>, image: &ImageSettings) -> ImageRoot {
    // The guard of a mounted directory makes calls for every process, so all must stay the daemon's user.
    let mut capabilities = CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER;
    if parts.sandbox.spec.mount.is_none() {
        capabilities.extend(
            LINUX_CAPABILITIES
                .into_iter()
                .filter_map(CapabilitySet::from_name),
        );
        // Packages install programs with the setgid bit of a group that root is not in.
        capabilities |= CapabilitySet::FSETID;
    }
    ImageRoot {
        users: Some(parts.owners.mapping.clone()),
        read_only: image.read_only_root,
        capabilities: capabilities.bits(),
    }
}

fn emulates_root(parts: &Parts<'_>, image: &ImageSettings) -> bool {
    image.user_mode == UserMode::Emulated || parts.sandbox.spec.mount.is_some()
}

pub(super) fn daemon_command(parts: &Parts<'_>, image: &ImageSettings) -> Vec<String> {
    let spec = &parts.sandbox.spec;
    let mut command = spec.image_daemon_command(
        &parts.sandbox.id,
        spec.configured_home(&image.env).as_deref(),
    );
    if emulates_root(parts, image) {
        command.push("--emulate-root".into());
    }
    command
}

/// The variables that the sandbox's own are laid over.
pub(super) fn default_environment(
    parts: &Parts<'_>,
    image: &ImageSettings,
) -> BTreeMap<String, String> {
    let mut env = BTreeMap::from([("HOSTNAME".to_owned(), parts.sandbox.hostname().to_owned())]);
    if emulates_root(parts, image) {
        env.insert("APT_CONFIG".into(), format!("{RUN}/apt.conf"));
    }
    for variable in &image.env {
        if let Some((name, value)) = variable.split_once('=') {
            env.insert(name.into(), value.into());
        }
    }
    env
}

/// All that lies below the workspace and the shares. Also writes the files that those nodes show.
pub(super) fn nodes(parts: &Parts<'_>, image: &ImageSettings) -> Result<Vec<Node>> {
    let sandbox = parts.sandbox;
    let run_dir = sandbox.run_dir();
    let mut nodes = Vec::new();
    if image.read_only_root {
        let home = sandbox.spec.configured_home(&image.env);
        for directory in sandbox.spec.writable_directories(home.as_deref()) {
            nodes.push(node(directory, Kind::Writable(true)));
        }
    }
    let hostname = run_dir.join("hostname");
    write_readable(&hostname, &format!("{}\n", sandbox.hostname())).map_err(state_write_error)?;
    nodes.push(bind_read_only(hostname, "/etc/hostname"));
    let resolver = run_dir.join("resolv.conf");
    write_readable(&resolver, &resolver_file()).map_err(state_write_error)?;
    nodes.push(bind_read_only(resolver, "/etc/resolv.conf"));
    // As on Docker, root may add names. They must outlast the restart that a snapshot can cause.
    let hosts = hosts_path(sandbox);
    if !hosts.exists() {
        let root = parts.owners.host_root;
        write_readable(&hosts, &sandbox.hosts_file())
            .and_then(|()| chown(&hosts, Some(root.uid), Some(root.gid)))
            .map_err(state_write_error)?;
    }
    nodes.push(if image.read_only_root {
        bind_read_only(hosts, "/etc/hosts")
    } else {
        bind_writable(hosts, "/etc/hosts")
    });
    if emulates_root(parts, image) {
        write_readable(&run_dir.join("apt.conf"), APT_AS_ROOT).map_err(state_write_error)?;
    }
    nodes.push(node("/sys", Kind::Cover(true)));
    nodes.extend(sysfs::nodes());
    Ok(nodes)
}

fn write_readable(path: &Path, content: &str) -> io::Result<()> {
    fs::write(path, content)?;
    fs::set_permissions(path, Permissions::from_mode(0o644))
}
