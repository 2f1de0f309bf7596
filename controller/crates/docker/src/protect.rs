//! Adds mounts to a running container, which the engine's API cannot do.
//!
//! A short-lived helper container runs `sandboxd protect` with the right to mount. It holds nothing of the sandbox's image:
//! only the daemon's program and the plan. The sandbox's own container gains no capability.

use std::{collections::HashMap, fs, path::Path};

use bollard::{
    errors::Error,
    models::{ContainerCreateBody, HostConfig, HostConfigLogConfig},
    query_parameters::{
        ContainerArchiveInfoOptions, CreateImageOptions, RemoveContainerOptions,
        WaitContainerOptions,
    },
};
use futures_util::{StreamExt, TryStreamExt};
use prost::Message;
use sandboxctl_sandbox::backend::{RUN, SandboxContext, state_write_error};
use sandboxd_proto::{Failure, Reason, Result, daemon::ProtectPlan};

use crate::{
    backend::DockerBackend,
    container::{container_name, create_named, exit_message},
    engine::{Engine, http_status},
    mounts::bind_read_only,
};

/// An image with no files.
const EMPTY_IMAGE: &str = "sandboxctl-empty:1";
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

    create_helper(&engine, sandbox, &plan_path)
        .await
        .map_err(|error| protect_error(&engine, error))?;
    let result = run_helper(&engine, &helper_name(sandbox)).await;
    remove_helper(&engine, sandbox).await;
    result
}

async fn create_helper(
    engine: &Engine,
    sandbox: &SandboxContext,
    plan_path: &Path,
) -> Result<(), Error> {
    let name = helper_name(sandbox);
    match create_named(engine, &name, helper_body(sandbox, plan_path)).await {
        // The image is missing, or an earlier helper was interrupted.
        Err(error) if matches!(http_status(&error), Some(404 | 409)) => {}
        result => return result,
    }
    import_empty_image(engine).await?;
    remove_helper(engine, sandbox).await;
    create_named(engine, &name, helper_body(sandbox, plan_path)).await
}

async fn run_helper(engine: &Engine, name: &str) -> Result<()> {
    let client = &engine.client;
    client
        .start_container(name, None)
        .await
        .map_err(|error| protect_error(engine, error))?;
    let exit = client
        .wait_container(name, None::<WaitContainerOptions>)
        .next()
        .await;
    if let Some(Ok(_)) = exit {
        return Ok(());
    }
    let printed = exit_message(engine, name).await;
    Err(Failure::from_printed(Reason::Setup, &printed).default_hint("use --copy"))
}

fn protect_error(engine: &Engine, error: Error) -> Failure {
    engine
        .failure("protect the mounted directory", error)
        .hint("use --copy")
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

/// Removes the helper container. Errors are ignored: the helper has ended anyway, and the next one replaces it.
pub(crate) async fn remove_helper(engine: &Engine, sandbox: &SandboxContext) {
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

fn helper_body(sandbox: &SandboxContext, plan_path: &Path) -> ContainerCreateBody {
    let host_config = HostConfig {
        mounts: Some(vec![
            bind_read_only(&sandbox.host.binary.path, "/sandboxd"),
            bind_read_only(plan_path, "/plan"),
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
        image: Some(EMPTY_IMAGE.into()),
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

async fn import_empty_image(engine: &Engine) -> Result<(), Error> {
    // A second import at the same time would leave an image with no tag.
    static IMPORTING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _guard = IMPORTING.lock().await;
    if engine.inspect_image(EMPTY_IMAGE).await.is_ok() {
        return Ok(());
    }
    let empty_archive = bollard::body_full(vec![0; 1024].into());
    let options = CreateImageOptions {
        from_src: Some("-".into()),
        repo: Some(EMPTY_IMAGE.into()),
        ..Default::default()
    };
    let events = engine
        .client
        .create_image(Some(options), Some(empty_archive), None);
    events.try_collect::<Vec<_>>().await?;
    Ok(())
}
