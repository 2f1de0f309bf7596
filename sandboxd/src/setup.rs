//! Makes the sandbox fit to work in: its user, folders, environment and shell.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Mutex,
};

use nix::unistd::{self, Gid, Uid};
use rustix::fs::{Access, Mode, OFlags};
use sandboxd_proto::{Failure, Reason, Result};

use crate::{options::Options, seccomp, users::User};

pub(crate) const DEFAULT_PATH: &str =
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What every call works with.
pub(crate) struct DaemonContext {
    pub user: User,
    /// Commands can run as someone else.
    pub privileged: bool,
    pub workspace: PathBuf,
    pub workdir: PathBuf,
    pub env: BTreeMap<OsString, OsString>,
    /// The addresses of the proxy and the routes. They win over `env`, whose own would lead nowhere.
    pub network_env: Mutex<BTreeMap<String, String>>,
    pub shell: Option<PathBuf>,
    /// Why the working directory or the shell cannot be used.
    pub flaw: Option<Failure>,
}

impl DaemonContext {
    /// Call it before any thread starts: threads inherit the user that file calls run as.
    pub(crate) fn prepare(options: &Options) -> Result<Self> {
        let own = Uid::effective();
        let user = User::find(options.user.as_deref().unwrap_or(&own.to_string()))?;
        let workdir: PathBuf = options
            .workspace
            .join(&options.workdir)
            .components()
            .collect();
        let mut env: BTreeMap<_, _> = env::vars_os().collect();
        env.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        if own.is_root() {
            open_up_tmp();
            provide(&options.workspace, &user)
                .map_err(|error| unusable(&options.workspace, error))?;
            if let Some(alias) = &options.alias {
                link_to_workspace(alias, &options.workspace)
                    .map_err(|error| unusable(alias, error))?;
            }
            if !options.shared_workspace {
                // If this fails, so does the user's own attempt below.
                let _ = provide(&workdir, &user);
            }
            if !options.keep_home {
                env.insert("HOME".into(), home(&user).into());
            }
            act_as(&user, options.shared_workspace)
                .map_err(|error| Failure::io("become the user", error))?;
            if options.shared_workspace {
                seccomp::forbid_setuid_files()?;
            }
        }

        let resolved = |path: &Path| fs::canonicalize(path).map_err(|error| unusable(path, error));
        let usable = fs::create_dir_all(&workdir)
            .map_err(|error| unusable(&workdir, error))
            .and_then(|()| resolved(&workdir));
        let shell = shell(options.shell.as_deref(), &env[&OsString::from("PATH")]);
        Ok(Self {
            flaw: usable.as_ref().err().or(shell.as_ref().err()).cloned(),
            privileged: Uid::effective().is_root(),
            workspace: resolved(&options.workspace)?,
            workdir: usable.unwrap_or(workdir),
            shell: shell.unwrap_or_default(),
            user,
            env,
            network_env: Mutex::default(),
        })
    }

    /// Makes a caller's path absolute.
    pub(crate) fn absolute(&self, path: &str) -> PathBuf {
        match (
            path.strip_prefix('~'),
            self.env.get(&OsString::from("HOME")),
        ) {
            (Some(rest), Some(home)) if rest.is_empty() || rest.starts_with('/') => {
                Path::new(home).join(rest.trim_start_matches('/'))
            }
            _ if path.is_empty() => self.workdir.clone(),
            _ => self.workdir.join(path),
        }
    }
}

fn unusable(folder: &Path, error: io::Error) -> Failure {
    let message = Failure::io(format_args!("work in {}", folder.display()), error).message;
    Reason::Setup
        .because(message)
        .hint("choose another folder with --workdir")
}

/// Makes a folder if it is missing, and hands it to `user` if it is root's and empty, as a fresh volume is.
fn provide(folder: &Path, user: &User) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let Ok(opened) = rustix::fs::open(folder, flags, Mode::empty()) else {
        return Ok(());
    };
    if user.uid != 0
        && rustix::fs::fstat(&opened)?.st_uid == 0
        && fs::read_dir(folder)?.next().is_none()
    {
        std::os::unix::fs::fchown(opened, Some(user.uid), Some(user.gid))?;
    }
    Ok(())
}

/// Replaces the image's own folder at `alias`, as a mount there would have hidden it.
fn link_to_workspace(alias: &Path, workspace: &Path) -> io::Result<()> {
    let Some(parent) = alias.parent() else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    fs::create_dir_all(parent)?;
    // Through a link in the image, the alias could be part of the mounted folder, which must never be deleted.
    let alias = fs::canonicalize(parent)?.join(alias.file_name().unwrap_or_default());
    let real_workspace = fs::canonicalize(workspace)?;
    if alias.starts_with(&real_workspace) || real_workspace.starts_with(&alias) {
        return Ok(());
    }
    match fs::symlink_metadata(&alias) {
        Ok(metadata) if metadata.is_dir() => sandboxd_archive::remove_tree(&alias)?,
        Ok(_) => fs::remove_file(&alias)?,
        Err(_) => {}
    }
    std::os::unix::fs::symlink(workspace, alias)
}

/// An image may have no `/tmp`. Where none can be made, the commands that need one say so themselves.
fn open_up_tmp() {
    let _ = fs::create_dir("/tmp");
    if fs::read_dir("/tmp").is_ok_and(|mut entries| entries.next().is_none()) {
        let _ = rustix::fs::chmod("/tmp", Mode::from_raw_mode(0o1777));
    }
}

/// The first folder that the user can have as a writable home.
fn home(user: &User) -> &str {
    let listed = user.home.as_deref().filter(|home| {
        *home != "/" && (home.starts_with("/home/") || fs::exists(home).is_ok_and(|is| is))
    });
    let usable = |home: &&str| {
        provide(home.as_ref(), user).is_ok()
            && fs::metadata(home).is_ok_and(|metadata| metadata.uid() == user.uid)
            && rustix::fs::access(*home, Access::WRITE_OK).is_ok()
    };
    listed
        .into_iter()
        .chain(["/home/sandbox", "/tmp/home"])
        .find(usable)
        .unwrap_or("/")
}

/// File calls get the user's rights. Unless `for_good`, the daemon stays root in order to start and end commands.
fn act_as(user: &User, for_good: bool) -> nix::Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    unistd::setgroups(
        &user
            .groups
            .iter()
            .copied()
            .map(Gid::from_raw)
            .collect::<Vec<_>>(),
    )?;
    if for_good {
        unistd::setresgid(gid, gid, gid)?;
        return unistd::setresuid(uid, uid, uid);
    }
    unistd::setfsgid(gid);
    unistd::setfsuid(uid);
    // These two report no error, only the value before the call.
    if unistd::setfsgid(gid) == gid && unistd::setfsuid(uid) == uid {
        Ok(())
    } else {
        Err(nix::Error::EPERM)
    }
}

fn shell(wanted: Option<&str>, path: &OsString) -> Result<Option<PathBuf>> {
    let find = |name: &str| {
        let folders = env::split_paths(path).chain(env::split_paths(DEFAULT_PATH));
        folders
            .map(|folder| folder.join(name))
            .find(|file| file.is_absolute() && file.is_file())
    };
    let Some(wanted) = wanted else {
        return Ok(find("bash").or_else(|| find("sh")));
    };
    find(wanted).map(Some).ok_or_else(|| {
        Reason::Setup
            .because(format!("the sandbox has no shell {wanted:?}"))
            .hint("install it in the image, or remove `shell` from the profile")
    })
}
