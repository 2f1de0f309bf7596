//! Whether the sandbox that `create --if-absent` finds by its name has what the request asks for.

use std::{collections::BTreeSet, fs, path::Path};

use sandboxctl_host::folder::relative_to;
use sandboxd_proto::{Reason, Result, controller::CreateRequest};

use super::{Backend, Sandbox, Spec, parse_hosts};

/// An option that the request leaves out matches any value.
pub(super) fn check_options(sandbox: &Sandbox, request: &CreateRequest) -> Result<()> {
    let spec = sandbox.current_spec();
    let hosts = parse_hosts(&request.allow_hosts)?;
    let languages = Vec::from_iter(
        spec.lsp
            .iter()
            .flat_map(|lsp| &lsp.languages)
            .map(ToString::to_string),
    );
    let mount = request
        .mount
        .as_ref()
        .map(|folder| fs::canonicalize(folder).unwrap_or_else(|_| folder.into()));
    let options = [
        (
            "--backend",
            matches(request.backend.as_deref(), Some(spec.backend.name())),
        ),
        (
            "--mode",
            matches(
                request.mode.clone(),
                Some(spec.permissions.mode.to_string()),
            ),
        ),
        (
            "--mount",
            matches(mount.as_ref(), spec.mount.as_ref().map(|mount| &mount.path)),
        ),
        (
            "--share",
            request.mount.is_none() || shares_same_files(&spec, &request.share),
        ),
        ("--user", matches(request.user.as_ref(), spec.user.as_ref())),
        ("--memory", matches(request.memory, spec.memory)),
        ("--cpus", matches(request.cpus, spec.cpus)),
        ("--pids", matches(request.pids, spec.pids)),
        (
            "--read-only-root",
            !request.read_only_root || has_read_only_root(&spec),
        ),
        (
            "--workdir",
            request
                .working_directory
                .iter()
                .all(|folder| is_working_directory(&spec, folder)),
        ),
        (
            "--env",
            request
                .env
                .iter()
                .all(|(name, value)| spec.env.get(name) == Some(value)),
        ),
        (
            "--allow-host",
            hosts.iter().all(|host| spec.network.allow.contains(host)),
        ),
        (
            "--lsp",
            request
                .languages
                .iter()
                .all(|language| languages.contains(language)),
        ),
    ];
    let differing = Vec::from_iter(
        options
            .into_iter()
            .filter(|(_, agrees)| !agrees)
            .map(|(option, _)| option),
    );
    if differing.is_empty() {
        return Ok(());
    }
    Err(Reason::AlreadyExists
        .because(format!(
            "the sandbox {} exists, but differs in {}",
            sandbox.name,
            differing.join(", ")
        ))
        .hint(format!(
            "choose another name, or run `sandboxctl rm {}`",
            sandbox.name
        )))
}

fn matches<T: PartialEq>(requested: Option<T>, actual: Option<T>) -> bool {
    requested.is_none() || requested == actual
}

fn is_working_directory(spec: &Spec, folder: &str) -> bool {
    let through_alias = spec
        .workspace_alias
        .as_ref()
        .and_then(|alias| Path::new(folder).strip_prefix(alias).ok());
    spec.workspace
        .join(through_alias.unwrap_or(folder.as_ref()))
        == spec.working_directory
}

/// A sandbox that shares more than is asked for would hand out a credential.
fn shares_same_files(spec: &Spec, requested: &[String]) -> bool {
    let Some(mount) = &spec.mount else {
        return false;
    };
    let requested: BTreeSet<_> = requested
        .iter()
        .map(|path| relative_to(path.as_ref(), &mount.path))
        .collect();
    requested == mount.shared.iter().cloned().collect()
}

fn has_read_only_root(spec: &Spec) -> bool {
    match &spec.backend {
        Backend::Docker(container) => container.read_only_root,
        Backend::Kubernetes(pod) => pod.read_only_root,
        Backend::Local(_) => true,
        Backend::None | Backend::Attached { .. } => false,
    }
}
