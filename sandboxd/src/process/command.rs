//! Turns a request into what a supervisor runs, and a supervisor's refusal into words.

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Write},
    os::{
        fd::OwnedFd,
        unix::ffi::{OsStrExt, OsStringExt},
    },
    path::Path,
};

use nix::errno::Errno;
use rustix::fs::{MemfdFlags, SealFlags};
use sandboxd_proto::{Failure, Reason, Result, daemon::StartRequest};

use super::wire::{Credentials, Launch, Report};
use crate::{setup::DaemonContext, users::User};

/// The kernel takes no argument of 128 KiB or more.
const MAX_INLINE_SCRIPT: usize = 127 * 1024;

/// Without a terminal nobody can answer a prompt or leave a pager. The sandbox's own variables win over these.
const UNATTENDED: [(&str, &str); 7] = [
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("GIT_EDITOR", "true"),
    ("GIT_PAGER", "cat"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("PAGER", "cat"),
    ("PYTHONUNBUFFERED", "1"),
    ("TERM", "dumb"),
];

pub(super) struct Command {
    pub launch: Launch,
    /// A script too long to be an argument. It becomes descriptor 3.
    pub script: Option<OwnedFd>,
}

impl Command {
    pub(super) fn new(request: &StartRequest, context: &DaemonContext) -> Result<Self> {
        let user = user(&request.user, context)?;
        let cwd = context.absolute(&request.cwd);
        let env = environment(request, &user, &cwd, context)?;
        let (argv, script) = arguments(request, context)?;
        let launch = Launch {
            programs: programs(&argv[0], &env),
            argv,
            env: env
                .into_iter()
                .map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat())
                .collect(),
            cwd: cwd.into_os_string().into_vec(),
            user: context.privileged.then_some(Credentials {
                uid: user.uid,
                gid: user.gid,
                groups: user.groups,
            }),
            terminal: request.terminal.is_some(),
        };
        let has_nul = launch
            .argv
            .iter()
            .chain(&launch.env)
            .chain([&launch.cwd])
            .any(|text| text.contains(&0));
        if has_nul
            || request
                .script
                .as_ref()
                .is_some_and(|text| text.contains('\0'))
        {
            return Err(Reason::InvalidInput
                .because("the command holds a NUL byte, which no program can be given")
                .hint("have the command make the byte, as with printf '\\0'"));
        }
        Ok(Self { launch, script })
    }

    /// Says why the command did not start.
    pub(super) fn failure(&self, report: Report) -> Failure {
        let name = String::from_utf8_lossy(&self.launch.argv[0]);
        let exists = |program: &Vec<u8>| {
            Path::new(OsStr::from_bytes(&self.launch.cwd))
                .join(OsStr::from_bytes(program))
                .is_file()
        };
        match report {
            Report::CannotEnter(code) => Failure::io(
                format_args!("work in {}", String::from_utf8_lossy(&self.launch.cwd)),
                Errno::from_raw(code),
            ),
            Report::CannotExecute(libc::ENOENT) if self.launch.programs.iter().any(exists) => Reason::NotExecutable
                .because(format!("cannot run {name}: its interpreter is missing"))
                .hint("check its first line, which must not end in CRLF, or the C library that it was built for"),
            Report::CannotExecute(libc::ENOENT) => Reason::CommandNotFound
                .because(format!("{name}: command not found in the sandbox"))
                .hint("give a program and its arguments, or a script through `sh -c`"),
            Report::CannotExecute(libc::E2BIG) => Reason::LimitExceeded
                .because("the arguments or variables are longer than the kernel takes")
                .hint("pass the data in a file or on standard input"),
            Report::CannotExecute(code) if code != libc::EAGAIN => {
                Reason::NotExecutable.because(format!("cannot run {name}: {}", Errno::from_raw(code).desc()))
            }
            Report::CannotStart(code) | Report::CannotExecute(code) => cannot_start(io::Error::from_raw_os_error(code)),
            _ => Reason::Internal.because("the command's supervisor answered out of turn"),
        }
    }
}

pub(super) fn cannot_start(error: io::Error) -> Failure {
    if error.kind() != io::ErrorKind::WouldBlock {
        return Failure::io("start the command", error);
    }
    Reason::LimitExceeded
        .because("the sandbox has reached its limit on processes")
        .hint("kill a background process, or create the sandbox with a higher --pids")
}

fn user(wanted: &str, context: &DaemonContext) -> Result<User> {
    if wanted.is_empty() {
        return Ok(context.user.clone());
    }
    let user = User::find(wanted)?;
    let same_group = user.gid == context.user.gid || !wanted.contains(':');
    if context.privileged || (user.uid == context.user.uid && same_group) {
        return Ok(user);
    }
    Err(Reason::Setup
        .because(format!(
            "this sandbox has only the user {}, so nothing can run as {wanted}",
            context.user.label()
        ))
        .hint("for more users, use --image without --mount, or for a pod `kubernetes.allow_root`"))
}

fn environment(
    request: &StartRequest,
    user: &User,
    cwd: &Path,
    context: &DaemonContext,
) -> Result<BTreeMap<OsString, OsString>> {
    let defaults = if request.terminal.is_some() {
        &[("TERM", "xterm-256color")][..]
    } else {
        &UNATTENDED
    };
    let mut env: BTreeMap<OsString, OsString> = defaults
        .iter()
        .map(|(name, value)| (name.into(), value.into()))
        .collect();
    env.extend(context.env.clone());
    env.extend(
        crate::lock(&context.network_env)
            .iter()
            .map(|(name, value)| (name.into(), value.into())),
    );
    if user.uid != context.user.uid {
        env.insert("HOME".into(), user.home.as_deref().unwrap_or("/").into());
    }
    env.extend(user.name.as_ref().map(|name| ("USER".into(), name.into())));
    env.insert("PWD".into(), cwd.into());
    if !request.init.is_empty() {
        env.extend([
            ("SANDBOXD_INIT".into(), request.init.as_str().into()),
            ("SANDBOXD_CWD".into(), cwd.into()),
        ]);
    }
    for (name, value) in &request.env {
        if name.is_empty() || name.contains('=') {
            return Err(
                Reason::InvalidInput.because(format!("{name:?} cannot be the name of a variable"))
            );
        }
        env.insert(name.into(), value.into());
    }
    Ok(env)
}

fn arguments(
    request: &StartRequest,
    context: &DaemonContext,
) -> Result<(Vec<Vec<u8>>, Option<OwnedFd>)> {
    let shell = || {
        context.shell.as_ref().map(|shell| shell.as_os_str().as_bytes().to_vec()).ok_or_else(|| {
            Reason::CommandNotFound
                .because("the sandbox has no shell: neither bash nor sh is in its image")
                .hint("the file and search tools need none; for commands, use an image that has one")
        })
    };
    // It shares the script's first line, so that line numbers in the shell's messages stay true.
    let start = match request.init.as_str() {
        "" => None,
        file if file.starts_with('/') && !file.contains(char::is_whitespace) => Some("."),
        _ => Some("eval"),
    };
    let back = if request.cwd.is_empty() {
        ""
    } else {
        r#"cd "$SANDBOXD_CWD" || exit; "#
    };
    let init = start.map(|start| {
        format!(r#"{start} "$SANDBOXD_INIT" || echo "[The profile's init ended with status $?]" >&2; {back}"#)
    });
    let init = init.unwrap_or_default();
    // A script that starts like an option would be taken for one.
    let through_shell = |text: &str| {
        Ok::<_, Failure>(vec![
            shell()?,
            b"-c".to_vec(),
            format!(
                "{init}{}{text}",
                if text.starts_with(['-', '+']) {
                    " "
                } else {
                    ""
                }
            )
            .into_bytes(),
        ])
    };
    let argv = match (&request.script, request.argv.as_slice()) {
        (Some(script), []) if script.len() <= MAX_INLINE_SCRIPT => {
            return Ok((through_shell(script)?, None));
        }
        (Some(script), []) => {
            let file = sealed(script).map_err(|error| Failure::io("store the script", error))?;
            return Ok((through_shell(". /proc/self/fd/3")?, Some(file)));
        }
        (Some(_), _) => {
            return Err(
                Reason::InvalidInput.because("a command is a script or arguments, not both")
            );
        }
        (None, []) => vec![shell()?],
        (None, argv) => argv.iter().map(|word| word.to_vec()).collect(),
    };
    if init.is_empty() {
        return Ok((argv, None));
    }
    Ok((
        [through_shell(r#"exec "$@""#)?, vec![shell()?], argv].concat(),
        None,
    ))
}

fn sealed(script: &str) -> io::Result<OwnedFd> {
    let mut file = File::from(rustix::fs::memfd_create(
        "script",
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    )?);
    file.write_all(script.as_bytes())?;
    rustix::fs::fcntl_add_seals(
        &file,
        SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL,
    )?;
    Ok(file.into())
}

/// The files that `name` may stand for.
fn programs(name: &[u8], env: &BTreeMap<OsString, OsString>) -> Vec<Vec<u8>> {
    if name.is_empty() || name.contains(&b'/') {
        return vec![name.to_vec()];
    }
    let folders = env
        .get(OsStr::new("PATH"))
        .into_iter()
        .flat_map(env::split_paths);
    folders
        .map(|folder| {
            folder
                .join(OsStr::from_bytes(name))
                .into_os_string()
                .into_vec()
        })
        .collect()
}
