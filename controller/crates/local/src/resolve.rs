//! Validates a request for a `local` sandbox, and completes its spec.

use sandboxctl_host::progress::ProgressReporter;
use sandboxctl_images::ImageRequest;
use sandboxctl_layers::{Holder, UserMode};
use sandboxctl_sandbox::{
    MachineSpec,
    backend::{
        BackendSpec, DEFAULT_PIDS, Host, MachineRequest, Owner, expand_home, is_reserved,
        require_architecture, resolve_shareable,
    },
};
use sandboxd_proto::Result;

use crate::{
    backend::NAME,
    cgroup::Limit,
    host_user, jail,
    settings::{ImageSettings, LocalSettings, Share},
    toolchains::Toolchains,
};

pub(crate) async fn resolve(
    request: &MachineRequest,
    mut spec: MachineSpec,
    id: &str,
    host: &Host,
    progress: &ProgressReporter,
) -> Result<MachineSpec> {
    for limit in Limit::all_of(&spec) {
        limit
            .require(host)
            .await
            .map_err(|failure| request.blame(limit.profile_key(), failure))?;
    }
    spec.pids = spec.pids.or(Some(DEFAULT_PIDS));
    let host_user = host_user::choose(spec.mount.as_ref(), id)?;
    let settings = match &request.settings.image {
        Some(name) => with_image(request, name, &mut spec, host, progress).await?,
        None => without_image(request, host_user, &mut spec, host).await?,
    };
    spec.backend = BackendSpec::new(NAME, &settings)?;
    Ok(spec)
}

async fn without_image(
    request: &MachineRequest,
    host_user: Owner,
    spec: &mut MachineSpec,
    host: &Host,
) -> Result<LocalSettings> {
    if let Some(user) = &spec.user
        && !jail::USER_ALIASES.contains(&user.as_str())
    {
        let problem =
            format!("a local sandbox has only the user sandbox, so nothing can run as {user}");
        return Err(request.refuse("user", problem, "name no user, or use --image"));
    }
    if request.pull {
        return Err(request.refuse("pull", "there is no image to pull", "add --image"));
    }
    request.place_workspace(spec, "/workspace".as_ref(), |directory| {
        !is_reserved(directory)
    });
    request.keep_host_path(spec, |_| true);

    let mut shares = resolve_host_paths(request, spec, host)?;
    let toolchains = Toolchains::resolve(request, spec.mount.as_ref(), &mut spec.env, host).await?;
    for share in &toolchains.shares {
        if !shares.contains(share) {
            shares.push(share.clone());
        }
    }
    Ok(LocalSettings {
        host_user,
        shares,
        toolchains: Some(toolchains),
        image: None,
    })
}

async fn with_image(
    request: &MachineRequest,
    name: &str,
    spec: &mut MachineSpec,
    host: &Host,
    progress: &ProgressReporter,
) -> Result<LocalSettings> {
    if !request.settings.toolchains.is_empty() {
        return Err(request.refuse(
            "toolchains",
            "`toolchains` shares the host's programs, and an image brings its own",
            "remove `toolchains` and --toolchain, or else the image",
        ));
    }
    let owners = host.layers.image_owners().await?;
    host.layers.require_overlays(&owners, false).await?;
    let user_mode = owners.mode.unwrap_or(UserMode::Emulated);

    let saved: Option<LocalSettings> = request.snapshot_settings(NAME)?;
    let (mut image, workdir) = match (saved, &request.snapshot) {
        (
            Some(LocalSettings {
                image: Some(image), ..
            }),
            Some(original),
        ) => (
            image,
            Some(original.workspace.to_string_lossy().into_owned()),
        ),
        (Some(_), _) => {
            let problem = "the snapshot is of a sandbox without an image";
            return Err(request.refuse("image", problem, "use a profile that names no image"));
        }
        _ => find_image(request, name, user_mode, spec, host, progress)
            .await
            .map_err(|failure| request.blame("image", failure))?,
    };
    image.read_only_root = request.settings.read_only_root;
    request.place_image_workspace(spec, workdir.as_deref(), |_| true);
    choose_user(request, spec, &image, progress)?;
    Ok(LocalSettings {
        host_user: Owner {
            uid: owners.host_root.uid,
            gid: owners.host_root.gid,
        },
        shares: resolve_host_paths(request, spec, host)?,
        toolchains: None,
        image: Some(image),
    })
}

/// Returns the image's settings and its WORKDIR.
async fn find_image(
    request: &MachineRequest,
    name: &str,
    user_mode: UserMode,
    spec: &mut MachineSpec,
    host: &Host,
    progress: &ProgressReporter,
) -> Result<(ImageSettings, Option<String>)> {
    if request.settings.bare {
        // The build has already found the image for its team, and gives the command its own variables and user.
        let settings = ImageSettings {
            name: name.into(),
            id: name.into(),
            layer_count: host.layers.stack(Holder::Image(name))?.len(),
            env: Vec::new(),
            user: None,
            user_mode,
            read_only_root: false,
        };
        return Ok((settings, None));
    }
    let wanted = ImageRequest {
        name,
        pull: request.pull,
        principal: &request.principal,
        host_env: &request.host_env,
        progress,
    };
    let image = host.images.find_or_pull(&wanted).await?;
    require_architecture(name, &image.config.architecture, host.binary.architecture)?;
    let config = image.config.config.unwrap_or_default();
    spec.set_image_config(&config);
    let settings = ImageSettings {
        name: name.into(),
        id: image.id,
        layer_count: image.layers.len(),
        env: config.env.unwrap_or_default(),
        user: config.user.filter(|user| !user.is_empty()),
        user_mode,
        read_only_root: false,
    };
    Ok((settings, config.working_dir))
}

/// With a mounted directory, commands run as root, which is then the directory's owner.
fn choose_user(
    request: &MachineRequest,
    spec: &mut MachineSpec,
    image: &ImageSettings,
    progress: &ProgressReporter,
) -> Result<()> {
    // A snapshot without a user was of a mounted directory, whose copy belongs to root, or of an image that names none.
    let stays_root = request
        .snapshot
        .as_ref()
        .is_some_and(|original| original.user.is_none());
    if spec.mount.is_some() || (stays_root && spec.user.is_none()) {
        return Ok(());
    }
    if image.user_mode != UserMode::Emulated {
        spec.user = spec.user.take().or_else(|| image.user.clone());
        return Ok(());
    }
    if let Some(user) = &spec.user
        && !is_root(user)
    {
        let problem =
            format!("images have only an emulated root here, so nothing can run as {user}");
        return Err(request.refuse(
            "user",
            problem,
            "name no user; `sandboxctl doctor` says how to get more",
        ));
    }
    if spec.user.is_none()
        && let Some(user) = &image.user
        && !is_root(user)
    {
        progress.announce(&format!(
            "Images have only an emulated root here, so commands run as root and not as the image's user {user:?}"
        ));
    }
    Ok(())
}

pub(crate) fn is_root(user: &str) -> bool {
    user.split(':').all(|part| ["0", "root"].contains(&part))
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
