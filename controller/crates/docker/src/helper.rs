//! Short-lived containers that do for a sandbox what needs a capability, so that the sandbox's own container gains none.
//!
//! A helper holds nothing of the sandbox's image, only the daemon's program.

use std::{collections::HashMap, fs, path::PathBuf};

use bollard::{
    errors::Error,
    models::{ContainerCreateBody, HostConfig, HostConfigLogConfig},
    query_parameters::{CreateImageOptions, RemoveContainerOptions, WaitContainerOptions},
};
use futures_util::{StreamExt, TryStreamExt};
use sandboxctl_sandbox::backend::{SandboxContext, state_write_error};
use sandboxd_proto::{Failure, Reason, Result};

use crate::{
    container::{container_name, create_named, exit_message},
    engine::{Engine, http_status},
    mounts::bind_read_only,
};

/// An image with no files.
const EMPTY_IMAGE: &str = "sandboxctl-empty:1";
const SUBCOMMANDS: [&str; 2] = ["protect", "redirect"];

pub(crate) struct Helper<'a> {
    /// The daemon's arguments. The first is one of [`SUBCOMMANDS`].
    pub command: &'a [&'a str],
    /// What the helper is for, to follow "cannot" in an error.
    pub action: &'a str,
    pub capabilities: &'a [&'a str],
    /// What the helper shares with the sandbox. Without a network mode, it has no network.
    pub host_config: HostConfig,
}

impl Helper<'_> {
    pub(crate) async fn run(&self, engine: &Engine, sandbox: &SandboxContext) -> Result<()> {
        let subcommand = self.command[0];
        let name = helper_name(sandbox, subcommand);
        let engine_error = |error| engine.failure(self.action, error);
        fs::write(marker(sandbox, subcommand), "").map_err(state_write_error)?;
        let run = async {
            self.create(engine, sandbox, &name)
                .await
                .map_err(engine_error)?;
            let client = &engine.client;
            client
                .start_container(&name, None)
                .await
                .map_err(engine_error)?;
            let mut exits = client.wait_container(&name, None::<WaitContainerOptions>);
            if let Some(Ok(_)) = exits.next().await {
                return Ok(());
            }
            let printed = exit_message(engine, &name).await;
            Err(Failure::from_printed(Reason::Setup, &printed))
        };
        let result = run.await;
        remove(engine, &name).await;
        result
    }

    async fn create(
        &self,
        engine: &Engine,
        sandbox: &SandboxContext,
        name: &str,
    ) -> Result<(), Error> {
        match create_named(engine, name, self.body(sandbox)).await {
            // The image is missing, or an earlier helper was interrupted.
            Err(error) if matches!(http_status(&error), Some(404 | 409)) => {}
            result => return result,
        }
        import_empty_image(engine).await?;
        remove(engine, name).await;
        create_named(engine, name, self.body(sandbox)).await
    }

    fn body(&self, sandbox: &SandboxContext) -> ContainerCreateBody {
        let mut host_config = HostConfig {
            cap_drop: Some(vec!["ALL".into()]),
            cap_add: Some(self.capabilities.iter().map(ToString::to_string).collect()),
            readonly_rootfs: Some(true),
            init: Some(false),
            log_config: Some(HostConfigLogConfig {
                typ: Some("json-file".into()),
                config: None,
            }),
            ..self.host_config.clone()
        };
        let program = bind_read_only(&sandbox.host.binary.path, "/sandboxd");
        host_config.mounts.get_or_insert_default().push(program);
        let security_options = host_config.security_opt.get_or_insert_default();
        security_options.push("no-new-privileges".into());
        let has_no_network = host_config.network_mode.is_none();
        if has_no_network {
            host_config.network_mode = Some("none".into());
        }
        let entrypoint = ["/sandboxd"].iter().chain(self.command);
        let label = ("sandboxctl.helper".to_owned(), sandbox.id.clone());
        ContainerCreateBody {
            image: Some(EMPTY_IMAGE.into()),
            entrypoint: Some(entrypoint.map(ToString::to_string).collect()),
            user: Some("0:0".into()),
            labels: Some(HashMap::from([label])),
            network_disabled: Some(has_no_network),
            host_config: Some(host_config),
            ..Default::default()
        }
    }
}

/// Removes any helper that an interruption has left behind.
pub(crate) async fn remove_all(engine: &Engine, sandbox: &SandboxContext) {
    for subcommand in SUBCOMMANDS {
        if marker(sandbox, subcommand).exists() {
            remove(engine, &helper_name(sandbox, subcommand)).await;
        }
    }
}

/// This file shows that a helper has been run. Most sandboxes have none, and need not ask the engine.
fn marker(sandbox: &SandboxContext, subcommand: &str) -> PathBuf {
    sandbox.directory.join(format!("{subcommand}.helper"))
}

fn helper_name(sandbox: &SandboxContext, subcommand: &str) -> String {
    format!("{}-{subcommand}", container_name(sandbox))
}

/// Errors are ignored: the helper has ended anyway, and the next one replaces it.
async fn remove(engine: &Engine, name: &str) {
    let options = RemoveContainerOptions {
        force: true,
        ..Default::default()
    };
    let _ = engine.client.remove_container(name, Some(options)).await;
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
