//! Adds mounts to a running container, which the engine's API cannot do.
//!
//! A [`Helper`] runs `sandboxd protect` with the right to mount.

use std::fs;

use bollard::{models::HostConfig, query_parameters::ContainerArchiveInfoOptions};
use prost::Message;
use sandboxctl_sandbox::backend::{RUN, SandboxContext, state_write_error};
use sandboxd_proto::{Reason, Result, daemon::ProtectPlan};

use crate::{
    backend::DockerBackend,
    container::container_name,
    engine::{Engine, http_status},
    helper::Helper,
    mounts::bind_read_only,
};

/// What the helper needs to enter the namespace of another user's process, mount there, and reach every file of the directory.
const CAPABILITIES: [&str; 4] = ["DAC_OVERRIDE", "SYS_ADMIN", "SYS_CHROOT", "SYS_PTRACE"];

pub(crate) async fn protect_mount(
    sandbox: &SandboxContext,
    backend: &DockerBackend,
    plan: ProtectPlan,
) -> Result<()> {
    let engine = backend.engine().await?;
    let plan = ProtectPlan {
        daemon_pid: 1,
        ..plan
    };
    let plan_path = sandbox.directory.join("protect.plan");
    fs::write(&plan_path, plan.encode_to_vec()).map_err(state_write_error)?;

    let helper = Helper {
        command: &["protect", "/plan"],
        action: "protect the mounted directory",
        capabilities: &CAPABILITIES,
        host_config: HostConfig {
            mounts: Some(vec![bind_read_only(&plan_path, "/plan")]),
            pid_mode: Some(format!("container:{}", container_name(sandbox))),
            // The engine's AppArmor profile and SELinux label both forbid mounting.
            security_opt: Some(vec!["apparmor=unconfined".into(), "label=disable".into()]),
            ..Default::default()
        },
    };
    let result = helper.run(&engine, sandbox).await;
    result.map_err(|failure| failure.default_hint("use --copy"))
}

/// Refuses a container with a mounted directory whose image would run another program in place of the daemon.
///
/// A volume of the image can cover the daemon's file through a symbolic link. That program would start before the directory is
/// protected, and with no guard.
pub(crate) async fn require_own_daemon(engine: &Engine, sandbox: &SandboxContext) -> Result<()> {
    if sandbox.spec.mount.is_none() {
        return Ok(());
    }
    let name = container_name(sandbox);
    let check_error = |error| engine.failure("check the container's daemon", error);
    let container = engine.inspect(&name).await.map_err(check_error)?;
    let mounts = container.mounts.unwrap_or_default();
    // Only a volume has a name.
    if mounts.iter().all(|mount| mount.name.is_none()) {
        return Ok(());
    }
    // The image cannot know this file's name, so the file shows only if the daemon's own directory is in view.
    let marker = sandboxctl_host::id::new_id(16)?;
    let marker_on_host = sandbox.run_dir().join(&marker);
    fs::write(&marker_on_host, "").map_err(state_write_error)?;
    let options = ContainerArchiveInfoOptions {
        path: format!("{RUN}/{marker}"),
    };
    let found = engine
        .client
        .get_container_archive_info(&name, Some(options))
        .await;
    fs::remove_file(marker_on_host).map_err(state_write_error)?;
    match found {
        Ok(_) => Ok(()),
        Err(error) if http_status(&error) == Some(404) => Err(Reason::Setup
            .because(format!(
                "cannot mount a directory: a volume of the image covers {RUN}, which holds the daemon"
            ))
            .hint("use another image, or --copy")),
        Err(error) => Err(check_error(error)),
    }
}
