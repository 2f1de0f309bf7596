//! Adds mounts to a running container, which the engine's API cannot do.
//!
//! A short-lived helper container runs `sandboxd protect` with the right to mount. It holds nothing of the sandbox's image:
//! only the daemon's program and the plan. The sandbox's own container gains no capability.

use std::{collections::HashMap, fs, path::Path};

use bollard::{
    models::{ContainerCreateBody, HostConfig, HostConfigLogConfig, Mount, MountType},
    query_parameters::{
        ContainerArchiveInfoOptions, CreateContainerOptions, CreateImageOptions,
        RemoveContainerOptions, WaitContainerOptions,
    },
};
use futures_util::{StreamExt, TryStreamExt};
use prost::Message;
use sandboxctl_sandbox::backend::{RUN, SandboxContext, state_write_error};
use sandboxd_proto::{Reason, Result, daemon::ProtectPlan};

use super::{
    container_name,
    engine::{Engine, status},
    last_words,
};
use crate::backend::DockerBackend;

/// An image with no files.
const IMAGE: &str = "sandboxctl-empty:1";
/// To enter the namespace of another user's process, mount there, and reach every file of the directory.
const CAPABILITIES: [&str; 4] = ["DAC_OVERRIDE", "SYS_ADMIN", "SYS_CHROOT", "SYS_PTRACE"];

pub(crate) async fn protect(
    sandbox: &SandboxContext,
    backend: &DockerBackend,
    plan: ProtectPlan,
) -> Result<()> {
    let engine = backend.engine().await?;
    let cannot = |error| {
        engine
            .failure("protect the mounted directory", error)
            .hint("use --copy")
    };
    let plan_path = sandbox.directory.join("protect.plan");
    fs::write(
        &plan_path,
        ProtectPlan {
            daemon_pid: 1,
            ..plan
        }
        .encode_to_vec(),
    )
    .map_err(state_write_error)?;

    let name = helper_name(sandbox);
    let create = || {
        let options = CreateContainerOptions {
            name: Some(name.clone()),
            ..Default::default()
        };
        engine
            .client
            .create_container(Some(options), helper(sandbox, &plan_path))
    };
    if let Err(error) = create().await {
        if !matches!(status(&error), Some(404 | 409)) {
            return Err(cannot(error));
        }
        // The image is missing, or an earlier helper was interrupted.
        import_image(&engine).await.map_err(cannot)?;
        remove_helper(&engine, sandbox).await;
        create().await.map_err(cannot)?;
    }
    let run = async {
        engine
            .client
            .start_container(&name, None)
            .await
            .map_err(cannot)?;
        if let Some(Ok(_)) = engine
            .client
            .wait_container(&name, None::<WaitContainerOptions>)
            .next()
            .await
        {
            return Ok(());
        }
        let cause = last_words(&engine, &name).await;
        Err(Reason::Setup
            .because(cause.trim_start_matches("error: "))
            .hint("use --copy"))
    };
    let outcome = run.await;
    remove_helper(&engine, sandbox).await;
    outcome
}

/// Refuses a container with a mounted directory whose image would run another program in place of the daemon.
///
/// A volume of the image can cover the daemon's file through a symbolic link. That program would start before the directory is
/// protected, and with no guard.
pub(super) async fn require_own_daemon(engine: &Engine, sandbox: &SandboxContext) -> Result<()> {
    if sandbox.spec.mount.is_none() {
        return Ok(());
    }
    let name = container_name(sandbox);
    let cannot = |error| engine.failure("check the container's daemon", error);
    let mounts = engine
        .client
        .inspect_container(&name, None)
        .await
        .map_err(cannot)?
        .mounts
        .unwrap_or_default();
    if mounts.iter().all(|mount| mount.name.is_none()) {
        return Ok(());
    }
    // The image cannot know this file's name, so the file shows only if the daemon's own directory is in view.
    let marker = sandboxctl_host::stamp::new_id(16)?;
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
        Err(error) if status(&error) == Some(404) => Err(Reason::Setup
            .because(format!(
                "cannot mount a directory: a volume of the image covers {RUN}, which holds the daemon"
            ))
            .hint("use another image, or --copy")),
        Err(error) => Err(cannot(error)),
    }
}

/// A helper that cannot be removed now has ended anyway, and the next one replaces it.
pub(super) async fn remove_helper(engine: &Engine, sandbox: &SandboxContext) {
    let options = RemoveContainerOptions {
        force: true,
        ..Default::default()
    };
    let _ = engine
        .client
        .remove_container(&helper_name(sandbox), Some(options))
        .await;
}

fn helper_name(sandbox: &SandboxContext) -> String {
    format!("{}-protect", container_name(sandbox))
}

fn helper(sandbox: &SandboxContext, plan_path: &Path) -> ContainerCreateBody {
    let bind = |source: &Path, target: &str| Mount {
        typ: Some(MountType::BIND),
        source: Some(source.to_string_lossy().into_owned()),
        target: Some(target.into()),
        read_only: Some(true),
        ..Default::default()
    };
    let host_config = HostConfig {
        mounts: Some(vec![
            bind(&sandbox.host.binary.path, "/sandboxd"),
            bind(plan_path, "/plan"),
        ]),
        pid_mode: Some(format!("container:{}", container_name(sandbox))),
        network_mode: Some("none".into()),
        cap_drop: Some(vec!["ALL".into()]),
        cap_add: Some(CAPABILITIES.map(str::to_owned).into()),
        // The engine's AppArmor profile and SELinux label both forbid mounting.
        security_opt: Some(vec![
            "apparmor=unconfined".into(),
            "label=disable".into(),
            "no-new-privileges".into(),
        ]),
        readonly_rootfs: Some(true),
        init: Some(false),
        log_config: Some(HostConfigLogConfig {
            typ: Some("json-file".into()),
            config: None,
        }),
        ..Default::default()
    };
    ContainerCreateBody {
        image: Some(IMAGE.into()),
        entrypoint: Some(["/sandboxd", "protect", "/plan"].map(str::to_owned).into()),
        user: Some("0:0".into()),
        labels: Some(HashMap::from([(
            "sandboxctl.helper".to_owned(),
            sandbox.id.clone(),
        )])),
        network_disabled: Some(true),
        host_config: Some(host_config),
        ..Default::default()
    }
}

async fn import_image(engine: &Engine) -> Result<(), bollard::errors::Error> {
    // A second import at the same time would leave an image with no tag.
    static IMPORTING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _sole = IMPORTING.lock().await;
    if engine
        .client
        .inspect_image(
            IMAGE,
            None::<bollard::query_parameters::InspectImageOptions>,
        )
        .await
        .is_ok()
    {
        return Ok(());
    }
    let empty_archive = bollard::body_full(vec![0; 1024].into());
    let options = CreateImageOptions {
        from_src: Some("-".into()),
        repo: Some(IMAGE.into()),
        ..Default::default()
    };
    engine
        .client
        .create_image(Some(options), Some(empty_archive), None)
        .try_collect::<Vec<_>>()
        .await
        .map(drop)
}
