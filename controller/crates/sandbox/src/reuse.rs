//! Finds the sandbox that a repeated create refers to: by its idempotency key, or with `--if-absent` by its name.

use std::{collections::BTreeSet, fs, path::Path, sync::Arc};

use sandboxctl_config::{HostPattern, parse_choice};
use sandboxctl_host::{directory::relative_to, lock, principal::Principal};
use sandboxd_proto::{Failure, Reason, Result, controller::CreateRequest};

use crate::{MachineSpec, Sandbox, Sandboxes, Spec, lifecycle::Identity, parse_hosts};

impl Sandboxes {
    /// Returns the sandbox of an earlier request, and renews its lease. If that request is still under way, this waits for it.
    pub(crate) async fn find_existing(
        &self,
        principal: &Principal,
        identity: &Identity,
        request: &CreateRequest,
    ) -> Result<Option<Arc<Sandbox>>> {
        loop {
            let Some(existing) = self.find_by_identity(identity, request.if_absent) else {
                if self.has_key_appeared(identity)? {
                    continue;
                }
                return Ok(None);
            };
            tokio::select! {
                () = existing.committed.cancelled() => {}
                () = existing.removed.cancelled() => {}
            }
            if existing.is_being_removed() {
                self.remove(&Principal::controller(), &existing).await?;
                continue;
            }
            match (&identity.idempotency_key, &existing.idempotency_key) {
                (Some(key), Some(recorded)) if identity.has_key_of(&existing) => {
                    key.check(&recorded.digest)?
                }
                _ => check_reusable(principal, &existing, request).await?,
            }
            self.renew(&existing)?;
            return Ok(Some(existing));
        }
    }

    fn find_by_identity(&self, identity: &Identity, match_name: bool) -> Option<Arc<Sandbox>> {
        let all = lock(&self.all);
        let found = all.values().find(|other| {
            identity.has_key_of(other) || (match_name && identity.has_name_of(other))
        });
        found.cloned()
    }

    /// Whether a sandbox with this key has been created since the last lookup. Fails if the key's sandbox was removed.
    fn has_key_appeared(&self, identity: &Identity) -> Result<bool> {
        let Some(key) = &identity.idempotency_key else {
            return Ok(false);
        };
        let Some(id) = self.store.sandbox_by_key(&identity.team, key)? else {
            return Ok(false);
        };
        if lock(&self.all).contains_key(&id) {
            return Ok(true);
        }
        Err(Reason::NotFound
            .because(format!(
                "this idempotency key made the sandbox {id}, which has since been removed"
            ))
            .hint("use a new key"))
    }
}

/// Refuses a sandbox that has the requested name, but not what the request asks for.
async fn check_reusable(
    principal: &Principal,
    sandbox: &Sandbox,
    request: &CreateRequest,
) -> Result<()> {
    let name = &sandbox.name;
    if !sandbox.is_visible_to(principal) || !has_same_source(sandbox, request) {
        return Err(conflict(
            name,
            format!("the sandbox {name} is there, but of another profile, image or memory scope"),
        ));
    }
    if sandbox.observe().await.lost {
        return Err(Reason::AlreadyExists
            .because(format!(
                "the sandbox {name} is there, but it has lost its files"
            ))
            .hint(format!("run `sandboxctl rm {name}`")));
    }
    let differing = differing_options(sandbox, request)?;
    if !differing.is_empty() {
        return Err(conflict(
            name,
            format!(
                "the sandbox {name} exists, but differs in {}",
                differing.join(", ")
            ),
        ));
    }
    Ok(())
}

fn conflict(name: &str, problem: String) -> Failure {
    Reason::AlreadyExists.because(problem).hint(format!(
        "choose another name, or run `sandboxctl rm {name}`"
    ))
}

fn has_same_source(sandbox: &Sandbox, request: &CreateRequest) -> bool {
    let memory_scope = &sandbox.spec.tools.options.memory_scope;
    // A request for a snapshot may leave the scope to the snapshot.
    let inherits_scope = request.snapshot.is_some() && request.memory_scope.is_none();
    is_unset_or_equal(request.profile.as_ref(), Some(&sandbox.spec.profile))
        && is_unset_or_equal(request.image.as_deref(), sandbox.image().as_deref())
        && (inherits_scope || request.memory_scope == *memory_scope)
}

/// The options whose values the sandbox does not have. An option that the request leaves out matches any value.
fn differing_options(sandbox: &Sandbox, request: &CreateRequest) -> Result<Vec<&'static str>> {
    // No `..`, so that a new option cannot be ignored silently.
    let CreateRequest {
        backend,
        mode,
        mount,
        share,
        user,
        memory,
        cpus,
        pids,
        disk,
        read_only_root,
        working_directory,
        env,
        allow_hosts,
        allow_private,
        only_hosts,
        group,
        hostname,
        languages,
        toolchains,
        reload,
        // `has_same_source` compares these.
        profile: _,
        image: _,
        memory_scope: _,
        snapshot: _,
        // These apply only when a sandbox is created.
        default_hosts: _,
        name: _,
        labels: _,
        lifetimes: _,
        if_absent: _,
        idempotency_key: _,
        ephemeral: _,
        provisional: _,
        host_env: _,
        pull: _,
        repo: _,
        attach: _,
        trial: _,
    } = request;
    let spec = sandbox.current_spec();
    let machine = &spec.machine;
    let mount = mount
        .as_ref()
        .map(|directory| fs::canonicalize(directory).unwrap_or_else(|_| directory.into()));
    let actual_mount = machine.mount.as_ref().map(|mount| &mount.path);
    // A request with `reload` takes the sandbox with whatever `update` has changed since.
    let same_mode =
        *reload || is_unset_or_equal(mode.as_ref(), Some(&spec.permissions.mode.to_string()));
    let has_hosts = *reload || lists_all(&spec.network.allow, allow_hosts)?;
    let has_private_hosts = *reload || lists_all(&spec.network.allow_private, allow_private)?;
    let has_languages = *reload
        || languages
            .iter()
            .all(|language| has_language(&spec, language));
    let has_restriction = match only_hosts {
        Some(only) => spec.only_hosts == Some(parse_hosts(&only.hosts)?),
        None => true,
    };
    let mut has_toolchains = true;
    for name in toolchains {
        let toolchain = parse_choice("toolchain", name)?;
        let fixed = spec.provenance.fixed.as_ref();
        has_toolchains &= fixed.is_some_and(|fixed| fixed.has_toolchain(toolchain));
    }
    let options = [
        ("--toolchain", has_toolchains),
        ("only_hosts", has_restriction),
        (
            "--backend",
            is_unset_or_equal(backend.as_deref(), Some(machine.backend.name())),
        ),
        ("--mode", same_mode),
        ("--mount", is_unset_or_equal(mount.as_ref(), actual_mount)),
        (
            "--share",
            mount.is_none() || shares_same_files(machine, share),
        ),
        (
            "--user",
            is_unset_or_equal(user.as_ref(), machine.user.as_ref()),
        ),
        ("--memory", is_unset_or_equal(*memory, machine.memory)),
        ("--cpus", is_unset_or_equal(*cpus, machine.cpus)),
        ("--pids", is_unset_or_equal(*pids, machine.pids)),
        ("--disk", is_unset_or_equal(*disk, machine.disk)),
        (
            "--read-only-root",
            !read_only_root || sandbox.has_read_only_root(),
        ),
        (
            "--workdir",
            working_directory
                .as_ref()
                .is_none_or(|directory| is_working_directory(machine, directory)),
        ),
        (
            "--env",
            env.iter()
                .all(|(name, value)| machine.env.get(name) == Some(value)),
        ),
        ("--allow-host", has_hosts),
        ("--allow-private", has_private_hosts),
        (
            "--group",
            is_unset_or_equal(group.as_ref(), spec.group.as_ref()),
        ),
        (
            "--hostname",
            is_unset_or_equal(hostname.as_ref(), machine.hostname.as_ref()),
        ),
        ("--lsp", has_languages),
    ];
    let mut differing = Vec::new();
    for (option, agrees) in options {
        if !agrees {
            differing.push(option);
        }
    }
    Ok(differing)
}

fn is_unset_or_equal<T: PartialEq>(requested: Option<T>, actual: Option<T>) -> bool {
    requested.is_none() || requested == actual
}

fn lists_all(listed: &[HostPattern], hosts: &[String]) -> Result<bool> {
    Ok(parse_hosts(hosts)?.iter().all(|host| listed.contains(host)))
}

fn has_language(spec: &Spec, name: &str) -> bool {
    let Some(lsp) = &spec.tools.lsp else {
        return false;
    };
    lsp.languages
        .iter()
        .any(|language| language.to_string() == name)
}

fn is_working_directory(machine: &MachineSpec, directory: &str) -> bool {
    let mut directory = Path::new(directory);
    if let Some(alias) = &machine.workspace_alias
        && let Ok(inside) = directory.strip_prefix(alias)
    {
        directory = inside;
    }
    machine.workspace.join(directory) == machine.working_directory
}

/// The sets must be equal, because a sandbox that shares more than is asked for would hand out a credential.
fn shares_same_files(machine: &MachineSpec, requested: &[String]) -> bool {
    let Some(mount) = &machine.mount else {
        return false;
    };
    let requested: BTreeSet<_> = requested
        .iter()
        .map(|path| relative_to(path.as_ref(), &mount.path))
        .collect();
    requested == mount.shared.iter().cloned().collect()
}
