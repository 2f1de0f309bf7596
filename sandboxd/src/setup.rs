//! Prepares the sandbox's user, directories, environment and shell.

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
use sandboxd_proto::{Detail, Failure, Reason, Result};

use crate::{options::Options, seccomp, users::User};

pub(crate) const DEFAULT_PATH: &str =
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Where a sandbox's programs come from, which decides how to add one.
#[derive(Clone, Copy)]
pub(crate) enum ProgramSource {
    Image,
    /// The host of a `local` sandbox.
    Host,
    /// Whatever machine someone has started the daemon on.
    Machine,
}

impl ProgramSource {
    fn of(options: &Options) -> Self {
        if options.host_programs {
            Self::Host
        } else if options.listen.is_some() {
            Self::Machine
        } else {
            Self::Image
        }
    }

    /// The start of a hint about a missing program.
    pub(crate) fn how_to_add(self) -> &'static str {
        match self {
            Self::Image => "install it in the sandbox's image",
            Self::Host => {
                "add its directory on the host to the profile's `host_paths` and `env.PATH`"
            }
            Self::Machine => "install it on the daemon's PATH",
        }
    }
}

/// The settings that all services share.
pub(crate) struct DaemonContext {
    pub user: User,
    /// Whether the daemon is root, and so can run commands as other users.
    pub privileged: bool,
    /// Whether commands get only the variables that a container engine would give them.
    pub bare: bool,
    /// Whether commands also find the programs that are installed in their home directory.
    pub user_path: bool,
    /// Whether the daemon's cgroup is known to hold processes outside the sandbox.
    pub shared_cgroup: bool,
    pub program_source: ProgramSource,
    pub workspace: PathBuf,
    pub workdir: PathBuf,
    pub env: BTreeMap<OsString, OsString>,
    /// Variables with the addresses of the proxy and the routes. They override `env`, whose proxies are unreachable.
    pub network_env: Mutex<BTreeMap<String, String>>,
    pub shell: Option<PathBuf>,
    /// Why the working directory or the shell cannot be used.
    pub setup_error: Option<Failure>,
}

impl DaemonContext {
    /// Must run before any thread starts, because threads inherit the user that file calls run as.
    pub(crate) fn prepare(options: &Options) -> Result<Self> {
        let own_uid = Uid::effective();
        let user = User::find(options.user.as_deref().unwrap_or(&own_uid.to_string()))?;
        let workdir: PathBuf = options
            .workspace
            .join(&options.workdir)
            .components()
            .collect();
        let mut env: BTreeMap<_, _> = env::vars_os().collect();
        let path = env.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        if let Some(template) = &options.path {
            *path = template.replace("$PATH", &path.to_string_lossy()).into();
        }
        if own_uid.is_root() && !options.bare {
            ensure_tmp();
            ensure_owned_dir(&options.workspace, &user)
                .map_err(|error| unusable_dir(&options.workspace, error))?;
            if let Some(alias) = &options.alias {
                link_to_workspace(alias, &options.workspace)
                    .map_err(|error| unusable_dir(alias, error))?;
            }
            if !options.shared_workspace {
                // If this fails, so does the user's own attempt below.
                let _ = ensure_owned_dir(&workdir, &user);
            }
            if !options.keep_home {
                env.insert("HOME".into(), choose_home(&user).into());
            }
            if !options.emulate_root {
                switch_user(&user, options.shared_workspace)
                    .map_err(|error| Failure::io("become the user", error))?;
            }
            if options.shared_workspace {
                seccomp::forbid_setuid_files()?;
            }
        }

        let resolve =
            |path: &Path| fs::canonicalize(path).map_err(|error| unusable_dir(path, error));
        let resolved_workdir = match fs::create_dir_all(&workdir) {
            Ok(()) => resolve(&workdir),
            Err(error) => Err(unusable_dir(&workdir, error)),
        };
        let shell = find_shell(options, &env[&OsString::from("PATH")]);
        let setup_error = match (&resolved_workdir, &shell) {
            (Err(failure), _) | (_, Err(failure)) => Some(failure.clone()),
            _ => None,
        };
        Ok(Self {
            setup_error,
            privileged: Uid::effective().is_root() && !options.emulate_root,
            bare: options.bare,
            user_path: options.user_path,
            shared_cgroup: options.shared_cgroup,
            program_source: ProgramSource::of(options),
            workspace: resolve(&options.workspace)?,
            workdir: resolved_workdir.unwrap_or(workdir),
            shell: shell.unwrap_or_default(),
            user,
            env,
            network_env: Mutex::default(),
        })
    }

    /// Whether every entry of PATH is absolute, and stays outside the workspace when its links are resolved.
    pub(crate) fn has_system_path(&self) -> bool {
        let is_outside = |entry: PathBuf| {
            let real = entry.canonicalize().unwrap_or_else(|_| entry.clone());
            entry.is_absolute()
                && !entry.starts_with(&self.workspace)
                && !real.starts_with(&self.workspace)
        };
        let path = self.env.get(&OsString::from("PATH"));
        path.is_some_and(|path| env::split_paths(path).all(is_outside))
    }

    /// Makes a caller's path absolute.
    pub(crate) fn absolute(&self, path: &str) -> PathBuf {
        let home = self.env.get(&OsString::from("HOME"));
        self.absolute_with_home(path, home.map(Path::new))
    }

    /// Like `absolute`, with `~` as the home directory of `user`.
    pub(crate) fn absolute_for(&self, user: &User, path: &str) -> PathBuf {
        if user.uid == self.user.uid {
            return self.absolute(path);
        }
        let home = user.home.as_deref().unwrap_or("/");
        self.absolute_with_home(path, Some(Path::new(home)))
    }

    fn absolute_with_home(&self, path: &str, home: Option<&Path>) -> PathBuf {
        if path.is_empty() {
            return self.workdir.clone();
        }
        if let Some(rest) = path.strip_prefix('~')
            && (rest.is_empty() || rest.starts_with('/'))
            && let Some(home) = home
        {
            return home.join(rest.trim_start_matches('/'));
        }
        self.workdir.join(path)
    }

    /// The user that a request names. An empty name means the sandbox's own.
    pub(crate) fn resolve_user(&self, requested: &str) -> Result<User> {
        if requested.is_empty() {
            return Ok(self.user.clone());
        }
        let user = User::find(requested)?;
        let same_group = user.gid == self.user.gid || !requested.contains(':');
        if self.privileged || (user.uid == self.user.uid && same_group) {
            return Ok(user);
        }
        Err(Reason::Setup
            .because(format!(
                "this sandbox has only the user {}, so nothing can run as {requested}",
                self.user.label()
            ))
            .hint("more users need --image without --mount; on `local`, see `sandboxctl doctor`, and for a pod `kubernetes.allow_root`")
            .detail(Detail::SingleUser))
    }
}

fn unusable_dir(directory: &Path, error: io::Error) -> Failure {
    let message = Failure::io(format_args!("work in {}", directory.display()), error).message;
    Reason::Setup
        .because(message)
        .hint("choose another directory with --workdir")
        .detail(Detail::UnusableDirectory)
}

/// Creates `directory` if it is missing. If it is empty and owned by root, as a fresh volume is, gives it to `user`.
fn ensure_owned_dir(directory: &Path, user: &User) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let Ok(opened) = rustix::fs::open(directory, flags, Mode::empty()) else {
        return Ok(());
    };
    if user.uid != 0
        && rustix::fs::fstat(&opened)?.st_uid == 0
        && fs::read_dir(directory)?.next().is_none()
    {
        std::os::unix::fs::fchown(opened, Some(user.uid), Some(user.gid))?;
    }
    Ok(())
}

/// Replaces the image's own directory at `alias`, as a mount there would have hidden it.
pub(crate) fn link_to_workspace(alias: &Path, workspace: &Path) -> io::Result<()> {
    let Some(parent) = alias.parent() else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    fs::create_dir_all(parent)?;
    // Through a link in the image, the alias could be part of the mounted directory, which must never be deleted.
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

/// Creates a world-writable `/tmp` if the image has none. On failure, commands that need it report the error.
fn ensure_tmp() {
    let _ = fs::create_dir("/tmp");
    // A needless `chmod` would copy the directory into an overlay's upper layer.
    let is_shared = fs::metadata("/tmp").is_ok_and(|metadata| metadata.mode() & 0o7777 == 0o1777);
    if !is_shared && fs::read_dir("/tmp").is_ok_and(|mut entries| entries.next().is_none()) {
        let _ = rustix::fs::chmod("/tmp", Mode::from_raw_mode(0o1777));
    }
}

/// Returns the first candidate directory that the user owns and can write to, creating it if needed.
fn choose_home(user: &User) -> &str {
    let is_usable = |home: &str| {
        ensure_owned_dir(home.as_ref(), user).is_ok()
            && fs::metadata(home).is_ok_and(|metadata| metadata.uid() == user.uid)
            && rustix::fs::access(home, Access::WRITE_OK).is_ok()
    };
    if let Some(home) = user.home.as_deref()
        && home != "/"
        && (home.starts_with("/home/") || fs::exists(home).unwrap_or(false))
        && is_usable(home)
    {
        return home;
    }
    ["/home/sandbox", "/tmp/home"]
        .into_iter()
        .find(|home| is_usable(home))
        .unwrap_or("/")
}

/// Makes file calls run as `user`. Unless `permanent`, the daemon stays root so that it can start and kill commands.
fn switch_user(user: &User, permanent: bool) -> nix::Result<()> {
    let uid = Uid::from_raw(user.uid);
    let gid = Gid::from_raw(user.gid);
    let groups: Vec<Gid> = user.groups.iter().copied().map(Gid::from_raw).collect();
    unistd::setgroups(&groups)?;
    if permanent {
        unistd::setresgid(gid, gid, gid)?;
        return unistd::setresuid(uid, uid, uid);
    }
    unistd::setfsgid(gid);
    unistd::setfsuid(uid);
    // `setfsgid` and `setfsuid` return the previous value and never an error, so a second call checks the first.
    if unistd::setfsgid(gid) == gid && unistd::setfsuid(uid) == uid {
        Ok(())
    } else {
        Err(nix::Error::EPERM)
    }
}

fn find_shell(options: &Options, path: &OsString) -> Result<Option<PathBuf>> {
    let find = |name: &str| {
        let directories = env::split_paths(path).chain(env::split_paths(DEFAULT_PATH));
        directories
            .map(|directory| directory.join(name))
            .find(|file| file.is_absolute() && file.is_file())
    };
    let Some(requested) = options.shell.as_deref() else {
        return Ok(find("bash").or_else(|| find("sh")));
    };
    find(requested).map(Some).ok_or_else(|| {
        Reason::Setup
            .because(format!("the sandbox has no shell {requested:?}"))
            .hint(format!(
                "{}, or remove `shell` from the profile",
                ProgramSource::of(options).how_to_add()
            ))
            .detail(Detail::MissingShell)
    })
}
