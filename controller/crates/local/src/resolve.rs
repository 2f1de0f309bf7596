//! Validates a request for a `local` sandbox, and completes its spec.

use sandboxctl_sandbox::{
    MachineSpec,
    backend::{
        BackendSpec, DEFAULT_PIDS, Host, MachineRequest, expand_home, is_reserved,
        resolve_shareable,
    },
};
use sandboxd_proto::Result;

use crate::{
    backend::NAME,
    cgroup, host_user, jail,
    settings::{LocalSettings, Share},
    toolchains::Toolchains,
};

pub(crate) async fn resolve(
    request: &MachineRequest,
    mut spec: MachineSpec,
    id: &str,
    host: &Host,
) -> Result<MachineSpec> {
    if let Some(user) = &spec.user
        && !jail::USER_ALIASES.contains(&user.as_str())
    {
        let problem =
            format!("a local sandbox has only the user sandbox, so nothing can run as {user}");
        return Err(request.refuse("user", problem, "name no user, or use --image"));
    }
    for limit in cgroup::requested_limits(&spec) {
        cgroup::find_parent(limit.controller)
            .map_err(|failure| request.blame(limit.profile_key, failure))?;
    }
    request.place_workspace(&mut spec, "/workspace".as_ref(), |directory| {
        !is_reserved(directory)
    });
    request.keep_host_path(&mut spec, |_| true);

    let mut shares = resolve_host_paths(request, &spec, host)?;
    let toolchains = Toolchains::resolve(request, spec.mount.as_ref(), &mut spec.env, host).await?;
    for share in &toolchains.shares {
        if !shares.contains(share) {
            shares.push(share.clone());
        }
    }
    spec.pids = spec.pids.or(Some(DEFAULT_PIDS));
    let settings = LocalSettings {
        host_user: host_user::choose(spec.mount.as_ref(), id)?,
        shares,
        toolchains: Some(toolchains),
    };
    spec.backend = BackendSpec::new(NAME, &settings)?;
    Ok(spec)
}

fn resolve_host_paths(
    request: &MachineRequest,
    spec: &MachineSpec,
    host: &Host,
) -> Result<Vec<Share>> {
    let workspace = spec.workspace_alias.as_ref().unwrap_or(&spec.workspace);
    let mut shares = Vec::new();
    for configured in &request.settings.host_paths {
        let path = expand_home(configured);
        let source = resolve_shareable(&path, host)
            .map_err(|failure| request.blame("host_paths", failure))?;
        if workspace.starts_with(&path) {
            let problem = format!("{} would cover the workspace", path.display());
            return Err(request.refuse("host_paths", problem, "use --mount"));
        }
        shares.push(Share { source, path });
    }
    Ok(shares)
}
