//! Checks what is wanted against the engine and the image, and fills in the rest of the spec.

use std::path::Path;

use sandboxctl_host::{principal::Role, progress::ProgressReporter};
use sandboxctl_sandbox::{
    MachineSpec,
    backend::{BackendSpec, DEFAULT_PIDS, Host, MachineRequest, Mount},
};
use sandboxd_proto::{Reason, Result};

use super::{
    engine::{self, Engine, Engines},
    image, snapshot,
};
use crate::{backend::NAME, settings::Container};

const NOGROUP: u32 = 65534;

pub(crate) async fn resolve(
    engines: &Engines,
    request: &MachineRequest,
    mut spec: MachineSpec,
    host: &Host,
    progress: &ProgressReporter,
) -> Result<MachineSpec> {
    let settings = &request.settings;
    let name = settings.image.clone().ok_or_else(|| {
        request.refuse(
            "backend",
            "the docker backend needs an image",
            "add --image, or `image` to the profile",
        )
    })?;
    let from: Option<Container> = request.snapshot_settings(NAME)?;
    let from = from.as_ref();
    let address = from.map_or_else(
        || engine::address(&request.host_env),
        |saved| saved.engine.clone(),
    );
    let engine = engines.get(&address).await?;
    check_limits(request, &mut spec, &engine)?;
    if let Some(runtime) = settings
        .runtime
        .as_ref()
        .filter(|runtime| !engine.runtimes().contains(runtime))
    {
        let hint = format!(
            "install it, or use one of: {}",
            engine.runtimes().join(", ")
        );
        return Err(request.refuse(
            "runtime",
            format!("the engine has no runtime {runtime:?}"),
            hint,
        ));
    }
    let mount_user = spec
        .mount
        .as_ref()
        .map(|mount| mount_user(mount, &engine))
        .transpose()?;
    let image = match from {
        Some(saved) => snapshot::image(&engine, saved).await,
        None => image::obtain(&engine, &name, request.pull, &request.host_env, progress).await,
    };
    let image = image.and_then(|image| {
        image::check_architecture(&image, &name, host.binary.architecture).map(|()| image)
    });
    let image = image.map_err(|failure| request.blame("image", failure))?;
    let mut config = image.config.unwrap_or_default();
    match request.snapshot.as_ref().zip(from) {
        // The form of its archives depends on this.
        Some((_, saved)) if saved.read_only_root != settings.read_only_root => {
            return Err(request.refuse(
                "read_only_root",
                "the snapshot is of a container whose root could be written",
                "leave read_only_root out",
            ));
        }
        Some((original, saved)) => {
            (config.working_dir, config.user) = (
                Some(original.workspace.to_string_lossy().into_owned()),
                saved.image_user.clone(),
            )
        }
        // It may be another team's.
        None if snapshot::is_snapshot(&config) => request
            .principal
            .require_host_owner("name the image of a snapshot")?,
        None => {}
    }
    let workdir = config
        .working_dir
        .filter(|directory| directory.starts_with('/') && Path::new(directory).parent().is_some());
    request.place_workspace(
        &mut spec,
        workdir.as_deref().unwrap_or("/workspace").as_ref(),
        |_| true,
    );
    let volumes = config.volumes.unwrap_or_default();
    let is_clear_of_volumes = |path: &Path| {
        !volumes
            .iter()
            .map(Path::new)
            .any(|volume| volume.starts_with(path) || path.starts_with(volume))
    };
    request.keep_host_path(&mut spec, |path| {
        !settings.read_only_root && is_clear_of_volumes(path)
    });
    let image_user = config.user.filter(|user| !user.is_empty());
    spec.user = mount_user.or(spec.user).or(image_user.clone());
    let image_home = config
        .env
        .iter()
        .flatten()
        .find_map(|variable| variable.strip_prefix("HOME="))
        .filter(|_| spec.mount.is_none());
    let home = spec
        .env
        .get("HOME")
        .map(String::as_str)
        .or(image_home)
        .map(str::to_owned);
    let (runtime, read_only_root) = (settings.runtime.clone(), settings.read_only_root);
    let container = Container {
        image_id: image.id.unwrap_or_default(),
        image_user,
        snapshot: from.and_then(|saved| saved.snapshot.clone()),
        engine: address,
        image: name,
        runtime,
        read_only_root,
        home,
    };
    spec.backend = BackendSpec::new(NAME, &container)?;
    Ok(spec)
}

/// Refuses a limit that the engine would ignore. Where it can, a container gets half of its memory at most.
fn check_limits(request: &MachineRequest, spec: &mut MachineSpec, engine: &Engine) -> Result<()> {
    let info = &engine.info;
    let (memory, pids) = (
        info.memory_limit == Some(true),
        info.pids_limit == Some(true),
    );
    let limits = [
        ("memory", spec.memory.is_some(), memory),
        ("pids", spec.pids.is_some(), pids),
        (
            "cpus",
            spec.cpus.is_some(),
            info.cpu_cfs_quota == Some(true),
        ),
    ];
    if let Some((key, ..)) = limits
        .iter()
        .find(|(_, wanted, enforced)| *wanted && !enforced)
    {
        return Err(request.refuse(
            key,
            format!("this engine cannot enforce `{key}`"),
            "give the engine that cgroup controller, or remove the limit",
        ));
    }
    let half = info
        .mem_total
        .filter(|_| memory)
        .map(|total| total.unsigned_abs() / 2);
    if spec
        .memory
        .zip(half)
        .is_some_and(|(asked, half)| asked > half)
        && !request.profile_limits_memory
    {
        request
            .principal
            .require_role(Role::Operator, "raise the memory limit")?;
    }
    spec.memory = spec.memory.or(half);
    spec.pids = spec.pids.or(pids.then_some(DEFAULT_PIDS));
    Ok(())
}

/// Who commands run as in order to be the directory's owner on the host.
fn mount_user(mount: &Mount, engine: &Engine) -> Result<String> {
    let refuse = |problem: &str| {
        Err(Reason::Setup
            .because(format!("cannot mount {}: {problem}", mount.path.display()))
            .hint("use --copy"))
    };
    let own = nix::unistd::geteuid().as_raw();
    match mount.owner.uid {
        _ if !engine.is_on_this_machine() => refuse("the engine may be on another machine"),
        _ if engine.has_security_option("userns") => {
            refuse("the engine remaps users, so none is the directory's owner")
        }
        0 => refuse("it belongs to root, and commands never run as the host's root"),
        uid if uid != own && own != 0 => refuse("it belongs to another user"),
        _ if engine.has_security_option("rootless") => Ok("0:0".into()),
        uid => Ok(format!(
            "{uid}:{}",
            if mount.owner.gid == 0 {
                NOGROUP
            } else {
                mount.owner.gid
            }
        )),
    }
}
