//! Works out which limits an engine enforces, and validates a request against them.

use bollard::models::{SystemInfoCgroupDriverEnum, SystemInfoCgroupVersionEnum};
use sandboxctl_host::principal::Role;
use sandboxctl_sandbox::{
    MachineSpec,
    backend::{DEFAULT_PIDS, MachineRequest},
};
use sandboxd_proto::Result;

use crate::engine::Engine;

#[derive(Default)]
pub(crate) struct EnforcedLimits {
    pub memory: bool,
    pub swap: bool,
    pids: bool,
    cpus: bool,
}

impl EnforcedLimits {
    pub(crate) fn of(engine: &Engine) -> Self {
        if is_podman_without_cgroups(engine) {
            return Self::default();
        }
        // Podman reports swap and CPU limits only if it finds the files of cgroup v1. Under v2 it sets both, and a container
        // whose `cpu` controller is not delegated fails to start.
        let is_underreported = engine.is_podman && has_cgroup_v2(engine);
        let info = &engine.info;
        Self {
            memory: info.memory_limit == Some(true),
            swap: info.swap_limit == Some(true) || is_underreported,
            pids: info.pids_limit == Some(true),
            cpus: info.cpu_cfs_quota == Some(true) || is_underreported,
        }
    }
}

fn has_cgroup_v2(engine: &Engine) -> bool {
    engine.info.cgroup_version == Some(SystemInfoCgroupVersionEnum::_2)
}

/// Rootless Podman gets a cgroup only from systemd, under cgroup v2. Without one it still reports every limit that the kernel
/// has, and ignores them.
fn is_podman_without_cgroups(engine: &Engine) -> bool {
    let uses_systemd = engine.info.cgroup_driver == Some(SystemInfoCgroupDriverEnum::SYSTEMD);
    engine.is_podman
        && engine.has_security_option("rootless")
        && !(has_cgroup_v2(engine) && uses_systemd)
}

/// Refuses a limit that the engine would ignore, and sets the defaults that it can enforce.
/// By default a container gets at most half of the engine's memory.
pub(crate) fn resolve(
    request: &MachineRequest,
    spec: &mut MachineSpec,
    engine: &Engine,
) -> Result<()> {
    let enforced = EnforcedLimits::of(engine);
    let hint = if is_podman_without_cgroups(engine) {
        "rootless Podman needs cgroup v2 and its systemd cgroup manager for that; or remove the limit"
    } else {
        "give the engine that cgroup controller, or remove the limit"
    };
    let unenforceable =
        |key: &str| request.refuse(key, format!("this engine cannot enforce `{key}`"), hint);
    if spec.memory.is_some() && !enforced.memory {
        return Err(unenforceable("memory"));
    }
    if spec.pids.is_some() && !enforced.pids {
        return Err(unenforceable("pids"));
    }
    if spec.cpus.is_some() && !enforced.cpus {
        return Err(unenforceable("cpus"));
    }
    if enforced.memory
        && let Some(total) = engine.info.mem_total
    {
        let default = total.unsigned_abs() / 2;
        let memory = spec.memory.unwrap_or(default);
        if memory > default && !request.profile_limits_memory {
            request
                .principal
                .require_role(Role::Operator, "raise the memory limit")?;
        }
        spec.memory = Some(memory);
    }
    if enforced.pids && spec.pids.is_none() {
        spec.pids = Some(DEFAULT_PIDS);
    }
    Ok(())
}
