//! Which options each role may use to override a profile.

use sandboxctl_config as config;
use sandboxctl_config::{Profile, UserPatterns};
use sandboxctl_host::{
    lock,
    principal::{Principal, Role},
};
use sandboxd_proto::{
    Detail, Reason, Result,
    controller::{BuildOptions, CreateRequest},
};

use crate::{Sandbox, layout::DEFAULT_PIDS, request::DEFAULT_PROFILE};

pub(crate) fn check(
    principal: &Principal,
    request: &CreateRequest,
    profile: &Profile,
) -> Result<()> {
    // No `..`, so that a new field must be given its place here.
    let CreateRequest {
        name: _,
        labels: _,
        memory_scope: _,
        env: _,
        working_directory: _,
        lifetimes: _,
        if_absent: _,
        reload: _,
        idempotency_key: _,
        snapshot: _,
        ephemeral: _,
        provisional: _,
        host_env: _,
        read_only_root: _,
        profile: name,
        backend,
        image,
        pull,
        mode,
        mount,
        share,
        user,
        memory,
        cpus,
        pids,
        disk,
        repo,
        allow_hosts,
        allow_private,
        group,
        hostname: _,
        default_hosts: _,
        only_hosts: _,
        languages,
        toolchains,
        attach,
        trial,
    } = request;
    let is_on_forge =
        |repo: &String| profile.git.is_some() && !repo.starts_with('/') && !repo.contains(':');
    let needs_host_owner = [
        ("mount a directory", mount.is_some() || !share.is_empty()),
        (
            "clone from anywhere but the profile's forge",
            repo.as_ref().is_some_and(|repo| !is_on_forge(repo)),
        ),
        ("attach a daemon", attach.is_some()),
        ("share a toolchain", !toolchains.is_empty()),
        ("allow private hosts", !allow_private.is_empty()),
        (
            "set the configuration aside",
            name.as_deref() == Some(config::BUILT_IN),
        ),
    ];
    for (action, is_requested) in needs_host_owner {
        if is_requested {
            principal.require_host_owner(action)?;
        }
    }
    check_team(principal, name.as_deref(), profile)?;

    let settings = profile.sandbox.clone().unwrap_or_default();
    let implied_backend = match image {
        Some(_) => settings.backend_for_images(),
        None => settings.effective_backend(),
    };
    let needs_operator = [
        (
            "choose the backend",
            backend
                .as_ref()
                .is_some_and(|backend| backend != implied_backend.as_str()),
        ),
        (
            "pick an image that the profile's `images` does not list",
            image
                .as_ref()
                .is_some_and(|image| !profile.lists_image(image)),
        ),
        ("force a pull", *pull),
        ("set the mode", mode.is_some() || *trial),
        (
            "raise the memory limit",
            memory
                .zip(settings.memory)
                .is_some_and(|(requested, max)| requested > max.0),
        ),
        (
            "raise the CPU limit",
            cpus.zip(settings.cpus)
                .is_some_and(|(requested, max)| requested > max),
        ),
        (
            "raise the process limit",
            pids.is_some_and(|requested| requested > settings.pids.unwrap_or(DEFAULT_PIDS)),
        ),
        (
            "raise the disk limit",
            disk.zip(settings.disk)
                .is_some_and(|(requested, max)| requested > max.0),
        ),
        (
            "clone as it creates, but only with git_clone",
            repo.is_some(),
        ),
        ("allow hosts", !allow_hosts.is_empty()),
        ("add language servers", !languages.is_empty()),
    ];
    for (action, is_requested) in needs_operator {
        if is_requested {
            principal.require_role(Role::Operator, action)?;
        }
    }
    if let Some(user) = user {
        check_user(principal, &profile.users, user)?;
    }
    if group.is_some() {
        check_may_join_group(principal, profile)?;
    }
    Ok(())
}

pub(crate) fn check_may_join_group(principal: &Principal, profile: &Profile) -> Result<()> {
    if profile.groups {
        return Ok(());
    }
    principal
        .require_role(Role::Operator, "put a sandbox in a group")
        .map_err(|failure| failure.hint("have the operator add `groups = true` to the profile"))
}

/// Checks the options of a build. The images that its Dockerfile names are checked once it is parsed.
pub fn check_may_build(
    principal: &Principal,
    options: &BuildOptions,
    profile: &Profile,
) -> Result<()> {
    // No `..`, so that a new field must be given its place here.
    let BuildOptions {
        dockerfile: _,
        target: _,
        arguments: _,
        no_cache: _,
        host_env: _,
        timeout_ms: _,
        default_hosts: _,
        profile: name,
        tag,
        pull,
        allow_hosts,
        backend,
    } = options;
    if principal.role == Role::Operator {
        return Ok(());
    }
    if !profile.builds {
        return principal
            .require_role(Role::Operator, "build an image")
            .map_err(|failure| {
                failure.hint("have the operator add `builds = true` to the profile")
            });
    }
    check_team(principal, name.as_deref(), profile)?;
    let needs_operator = [
        // A tag can take the place of an image that a profile names.
        ("choose an image's tag", !tag.is_empty()),
        ("force a pull", *pull),
        ("allow hosts", !allow_hosts.is_empty()),
        ("choose the backend", backend.as_deref() != Some("auto")),
    ];
    for (action, is_requested) in needs_operator {
        if is_requested {
            principal.require_role(Role::Operator, action)?;
        }
    }
    Ok(())
}

fn check_team(principal: &Principal, name: Option<&str>, profile: &Profile) -> Result<()> {
    if !principal.owns_host
        && let Some(teams) = &profile.teams
        && !teams.iter().any(|team| team == principal.own_team())
    {
        return Err(Reason::PermissionDenied
            .because(format!(
                "the profile {} is not for the team {}",
                name.unwrap_or(DEFAULT_PROFILE),
                principal.own_team()
            ))
            .hint(
                "name another, or have the operator write this one with that team in its `teams`",
            ));
    }
    Ok(())
}

pub(crate) fn check_user(principal: &Principal, users: &UserPatterns, user: &str) -> Result<()> {
    if principal.role == Role::Orchestrator && users.allows(user) {
        return Ok(());
    }
    principal
        .require_role(Role::Operator, "choose the user")
        .map_err(|failure| {
            failure
                .hint(format!(
                    "have the operator add {user:?} to the profile's `users`"
                ))
                .detail(Detail::UnlistedUser)
        })
}

impl Sandbox {
    /// Refuses a `user` that the principal may not name for a command or a file call. An empty one is the sandbox's own.
    pub fn check_user(&self, principal: &Principal, user: &str) -> Result<()> {
        if user.is_empty() {
            return Ok(());
        }
        check_user(principal, &lock(&self.settings).spec.users, user)
    }
}
