//! Validates a request against the engine and the image, and fills in the rest of the spec.

use std::{fs, path::Path};

use bollard::models::ImageConfig;
use sandboxctl_host::progress::ProgressReporter;
use sandboxctl_sandbox::{
    MachineSpec,
    backend::{BackendSpec, Host, MachineRequest, Mount, Owner},
};
use sandboxd_proto::{Reason, Result};

use crate::{
    address,
    backend::NAME,
    disk,
    engine::{Engine, EngineCache},
    image,
    info::SELINUX_ENFORCE,
    limits,
    settings::ContainerSettings,
    snapshot,
};

const NOGROUP: u32 = 65534;

pub(crate) async fn resolve(
    engines: &EngineCache,
    request: &MachineRequest,
    mut spec: MachineSpec,
    host: &Host,
    progress: &ProgressReporter,
) -> Result<MachineSpec> {
    let settings = &request.settings;
    let Some(image_name) = settings.image.clone() else {
        return Err(request.refuse(
            "backend",
            "the docker backend needs an image",
            "add --image, or `image` to the profile",
        ));
    };
    let saved: Option<ContainerSettings> = request.snapshot_settings(NAME)?;
    let address = match &saved {
        Some(saved) => saved.engine.clone(),
        None => address::resolve(&request.host_env)?,
    };
    let engine = engines.get(&address).await?;
    limits::resolve(request, &mut spec, &engine)?;
    check_runtime(request, &engine)?;
    disk::check_limit(request, &engine)?;
    if let Some(mount) = &spec.mount {
        check_selinux(mount, &engine)?;
        spec.user = Some(mount_user(mount, &engine, settings.runtime.as_deref())?);
    }

    let image = match &saved {
        Some(saved) => snapshot::find_image(&engine, saved).await,
        None => {
            image::find_or_pull(
                &engine,
                &image_name,
                request.pull,
                &request.host_env,
                progress,
            )
            .await
        }
    };
    let image = image.map_err(|failure| request.blame("image", failure))?;
    image::check_architecture(&image, &image_name, host.binary.architecture)
        .map_err(|failure| request.blame("image", failure))?;
    let mut config = image.config.unwrap_or_default();
    if let Some(original) = &request.snapshot
        && let Some(saved) = &saved
    {
        // The layout of the snapshot's archives depends on `read_only_root`.
        if saved.read_only_root != settings.read_only_root {
            return Err(request.refuse(
                "read_only_root",
                "the snapshot is of a container whose root could be written",
                "leave read_only_root out",
            ));
        }
        config.working_dir = Some(original.workspace.to_string_lossy().into_owned());
        config.user = saved.image_user.clone();
        config
            .env
            .get_or_insert_default()
            .extend_from_slice(saved.snapshot_env());
    } else if snapshot::is_snapshot(&config) {
        // The snapshot may be another team's.
        request
            .principal
            .require_host_owner("name the image of a snapshot")?;
    }

    if request.snapshot.is_none() {
        spec.set_image_config(&config);
    }
    place_workspace(request, &mut spec, &config);
    let home = spec.configured_home(config.env.as_deref().unwrap_or_default());
    let image_user = config.user.filter(|user| !user.is_empty());
    if spec.user.is_none() {
        spec.user = image_user.clone();
    }
    let adds_account =
        spec.mount.is_some() || saved.as_ref().is_some_and(|saved| saved.adds_account);
    let container = ContainerSettings {
        engine: address,
        image: image_name,
        image_id: image.id.unwrap_or_default(),
        image_user,
        snapshot: saved.and_then(|saved| saved.snapshot),
        runtime: settings.runtime.clone(),
        read_only_root: settings.read_only_root,
        home,
        adds_account,
        name_suffix: None,
    };
    spec.backend = BackendSpec::new(NAME, &container)?;
    Ok(spec)
}

fn check_runtime(request: &MachineRequest, engine: &Engine) -> Result<()> {
    let Some(runtime) = &request.settings.runtime else {
        return Ok(());
    };
    let installed = engine.runtimes();
    if installed.contains(runtime) {
        return Ok(());
    }
    let problem = format!("the engine has no runtime {runtime:?}");
    let hint = format!("install it, or use one of: {}", installed.join(", "));
    Err(request.refuse("runtime", problem, hint))
}

fn place_workspace(request: &MachineRequest, spec: &mut MachineSpec, config: &ImageConfig) {
    let volumes = config.volumes.as_deref().unwrap_or_default();
    let overlaps_volume = |path: &Path| {
        volumes
            .iter()
            .map(Path::new)
            .any(|volume| volume.starts_with(path) || path.starts_with(volume))
    };
    request.place_image_workspace(spec, config.working_dir.as_deref(), |path| {
        !overlaps_volume(path)
    });
}

/// Refuses a directory that SELinux would deny to the container. Relabelling it would affect the host's own services, and
/// disabling the container's label would weaken its isolation.
fn check_selinux(mount: &Mount, engine: &Engine) -> Result<()> {
    if !engine.is_on_this_machine() || !engine.has_security_option("selinux") {
        return Ok(());
    }
    let is_permissive = fs::read(SELINUX_ENFORCE).is_ok_and(|mode| mode == b"0");
    let mut label = [0; 256];
    let length = rustix::fs::getxattr(&mount.path, "security.selinux", &mut label).unwrap_or(0);
    let is_for_containers = String::from_utf8_lossy(&label[..length])
        .trim_end_matches('\0')
        .ends_with(":container_file_t:s0");
    if is_permissive || is_for_containers {
        return Ok(());
    }
    Err(Reason::Setup
        .because(format!(
            "cannot mount {}: SELinux denies it to containers",
            mount.path.display()
        ))
        .hint("add `--backend local`, which runs the same image, or use --copy"))
}

/// Returns the container's `UID:GID` that maps to the mounted directory's owner on the host.
fn mount_user(mount: &Mount, engine: &Engine, runtime: Option<&str>) -> Result<String> {
    let refuse = |problem: &str| {
        Err(Reason::Setup
            .because(format!("cannot mount {}: {problem}", mount.path.display()))
            .hint("use --copy"))
    };
    let Owner { uid, gid } = mount.owner;
    let controller_uid = nix::unistd::geteuid().as_raw();
    if !engine.is_on_this_machine() {
        return refuse("the engine may be on another machine");
    }
    if engine.has_security_option("userns") {
        return refuse("the engine remaps users, so none is the directory's owner");
    }
    if uid == 0 {
        return refuse("it belongs to root, and commands never run as the host's root");
    }
    if uid != controller_uid && controller_uid != 0 {
        return refuse("it belongs to another user");
    }
    if engine.has_security_option("rootless") {
        // The relay runs from a volume that the container's root can write, and outside the guard of the directory.
        if !engine.shares_sockets(runtime) {
            return refuse("this rootless engine needs the relay, which commands could replace");
        }
        return Ok("0:0".into());
    }
    let gid = if gid == 0 { NOGROUP } else { gid };
    Ok(format!("{uid}:{gid}"))
}
