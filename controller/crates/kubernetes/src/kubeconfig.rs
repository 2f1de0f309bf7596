//! Finds a cluster through a kubeconfig, or through the service account of the controller's own pod.

use std::{
    env,
    path::{Path, PathBuf},
};

use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use sandboxctl_config::KubernetesSettings;
use sandboxctl_sandbox::backend::HostEnv;
use sandboxd_proto::{Reason, Result};

use crate::settings::ClusterAddress;

pub(crate) struct LoadedConfig {
    pub config: Config,
    /// The name of the kubeconfig context that `config` came from.
    context: Option<String>,
}

/// Pins what a caller's kubeconfig means now, so that a later change of its current context moves no sandbox.
pub(crate) async fn resolve_address(
    settings: &KubernetesSettings,
    host_env: &HostEnv,
) -> Result<ClusterAddress> {
    let files = existing_files(host_env);
    if files.is_empty() && (host_env.contains_key("KUBECONFIG") || settings.context.is_some()) {
        return Err(Reason::Setup
            .because("there is no kubeconfig")
            .hint("set KUBECONFIG to a file that exists"));
    }
    let LoadedConfig { config, context } = load(&files, settings.context.clone()).await?;
    let namespace = settings
        .namespace
        .clone()
        .unwrap_or(config.default_namespace);
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    if namespace.is_empty() || !namespace.bytes().all(is_allowed) {
        return Err(Reason::Setup
            .because(format!("{namespace:?} is not the name of a namespace"))
            .hint("use small letters, digits and `-`"));
    }
    Ok(ClusterAddress {
        kubeconfig: files,
        context,
        server: config.cluster_url.to_string(),
        namespace,
    })
}

fn existing_files(host_env: &HostEnv) -> Vec<PathBuf> {
    let mut files = Vec::new();
    if let Some(paths) = host_env.get("KUBECONFIG") {
        files.extend(env::split_paths(paths));
    } else if let Some(home) = host_env.get("HOME") {
        files.push(Path::new(home).join(".kube/config"));
    }
    files.retain(|path| path.is_file());
    files
}

/// Loads `context`, or else the current one. With no files, loads the cluster that the controller runs in.
pub(crate) async fn load(files: &[PathBuf], context: Option<String>) -> Result<LoadedConfig> {
    let Some(first) = files.first() else {
        let config = Config::incluster().map_err(|_| {
            Reason::Setup
                .because("there is no kubeconfig, and the controller does not run in a cluster")
                .hint("set KUBECONFIG, or write ~/.kube/config")
        })?;
        return Ok(LoadedConfig {
            config,
            context: None,
        });
    };
    load_files(files, context).await.map_err(|error| {
        // The later lines quote the file, which holds credentials.
        let message = error.to_string();
        let first_line = message.lines().next().unwrap_or_default();
        Reason::Setup
            .because(format!(
                "cannot use the kubeconfig {}: {first_line}",
                first.display()
            ))
            .hint("check it with `kubectl config get-contexts`")
    })
}

async fn load_files(
    files: &[PathBuf],
    context: Option<String>,
) -> Result<LoadedConfig, KubeconfigError> {
    let mut merged = Kubeconfig::default();
    for file in files {
        merged = merged.merge(Kubeconfig::read_from(file)?)?;
    }
    let options = KubeConfigOptions {
        context: context.or(merged.current_context.clone()),
        ..Default::default()
    };
    let config = Config::from_custom_kubeconfig(merged, &options).await?;
    Ok(LoadedConfig {
        config,
        context: options.context,
    })
}
