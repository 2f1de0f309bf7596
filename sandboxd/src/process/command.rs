//! Turns a start request into a [`Launch`] for a supervisor, and a failed launch into an error.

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
use sandboxd_proto::{Detail, Failure, INIT_STATUS_VARIABLE, Reason, Result, daemon::StartRequest};

use super::{
    protocol::{Credentials, Launch, Report},
    user_path,
};
use crate::{setup::DaemonContext, users::User};

/// The kernel takes no argument of 128 KiB or more.
const MAX_INLINE_SCRIPT: usize = 127 * 1024;

/// Defaults for commands without a terminal, where nobody can answer a prompt. The sandbox's variables override them.
const NON_INTERACTIVE_ENV: [(&str, &str); 7] = [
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
        let user = context.resolve_user(&request.user)?;
        let cwd = context.absolute_for(&user, &request.cwd);
        let env = if context.bare {
            bare_environment(request, &user, context)
        } else {
            environment(request, &user, &cwd, context)?
        };
        let (argv, script) = arguments(request, context)?;
        // As in a container, another user can run a command although the working directory is private, such as a home.
        let enters_cwd_as_root =
            context.privileged && user.uid != context.user.uid && cwd == context.workdir;
        let launch = Launch {
            enters_cwd_as_root,
            programs: candidate_programs(&argv[0], &env),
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
        let script_has_nul = request
            .script
            .as_ref()
            .is_some_and(|text| text.contains('\0'));
        if has_nul || script_has_nul {
            return Err(Reason::InvalidInput
                .because("the command holds a NUL byte, which no program can be given")
                .hint("have the command make the byte, as with printf '\\0'"));
        }
        Ok(Self { launch, script })
    }

    /// Explains a report that the command did not start.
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
            )
            .detail(Detail::WorkingDirectory(code)),
            Report::CannotExecute(libc::ENOENT) if self.launch.programs.iter().any(exists) => {
                let hint = "check its first line, which must not end in CRLF, or the C library that it was built for";
                Reason::NotExecutable
                    .because(format!("cannot run {name}: its interpreter is missing"))
                    .hint(hint)
                    .detail(Detail::File(libc::ENOENT))
            }
            Report::CannotExecute(libc::ENOENT) => Reason::CommandNotFound
                .because(format!("{name}: command not found in the sandbox"))
                .hint("give a program and its arguments, or a script through `sh -c`")
                .detail(Detail::File(libc::ENOENT)),
            Report::CannotExecute(libc::E2BIG) => Reason::LimitExceeded
                .because("the arguments or variables are longer than the kernel takes")
                .hint("pass the data in a file or on standard input")
                .detail(Detail::File(libc::E2BIG)),
            Report::CannotExecute(code) if code != libc::EAGAIN => Reason::NotExecutable
                .because(format!(
                    "cannot run {name}: {}",
                    Errno::from_raw(code).desc()
                ))
                .detail(Detail::File(code)),
            Report::CannotStart(code) | Report::CannotExecute(code) => {
                cannot_start(io::Error::from_raw_os_error(code))
            }
            _ => Reason::Internal.because("the command's supervisor sent an unexpected report"),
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
        .detail(Detail::File(libc::EAGAIN))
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
        &NON_INTERACTIVE_ENV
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
    if context.user_path {
        user_path::append(&mut env, &context.workspace);
    }
    if let Some(name) = &user.name {
        env.insert("USER".into(), name.into());
    }
    env.insert("PWD".into(), cwd.into());
    if !request.init.is_empty() {
        env.insert("SANDBOXD_INIT".into(), request.init.as_str().into());
        env.insert("SANDBOXD_CWD".into(), cwd.into());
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

/// The variables of a build's command. The network's come last, because an image's own proxy is unreachable.
fn bare_environment(
    request: &StartRequest,
    user: &User,
    context: &DaemonContext,
) -> BTreeMap<OsString, OsString> {
    let mut env = context.env.clone();
    env.insert("HOME".into(), user.home.as_deref().unwrap_or("/").into());
    let network_env = crate::lock(&context.network_env);
    for (name, value) in request.env.iter().chain(network_env.iter()) {
        env.insert(name.into(), value.into());
    }
    env
}

/// Returns the command's `argv`, and the file that holds its script if that is too long for an argument.
fn arguments(
    request: &StartRequest,
    context: &DaemonContext,
) -> Result<(Vec<Vec<u8>>, Option<OwnedFd>)> {
    let init = init_prefix(request);
    if let Some(script) = &request.script {
        if !request.argv.is_empty() {
            return Err(
                Reason::InvalidInput.because("a command is a script or arguments, not both")
            );
        }
        if script.len() <= MAX_INLINE_SCRIPT {
            return Ok((shell_argv(&init, script, context)?, None));
        }
        let file = sealed_memfd(script).map_err(|error| Failure::io("store the script", error))?;
        return Ok((shell_argv(&init, ". /proc/self/fd/3", context)?, Some(file)));
    }
    let argv = if request.argv.is_empty() {
        vec![shell_path(context)?]
    } else {
        request.argv.iter().map(|word| word.to_vec()).collect()
    };
    if init.is_empty() {
        return Ok((argv, None));
    }
    // A shell runs the init and then replaces itself with the program. The shell's path fills `$0`.
    let mut wrapped = shell_argv(&init, r#"exec "$@""#, context)?;
    wrapped.push(shell_path(context)?);
    wrapped.extend(argv);
    Ok((wrapped, None))
}

/// Returns the shell code that runs the profile's `init`, or "" if there is none. The code has no line break, so that
/// line numbers in the shell's messages match the script.
fn init_prefix(request: &StartRequest) -> String {
    if request.init.is_empty() {
        return String::new();
    }
    let is_file = request.init.starts_with('/') && !request.init.contains(char::is_whitespace);
    let builtin = if is_file { "." } else { "eval" };
    let restore_cwd = if request.cwd.is_empty() {
        ""
    } else {
        r#"cd "$SANDBOXD_CWD" || exit; "#
    };
    let save_status = format!("{INIT_STATUS_VARIABLE}=$?");
    let report =
        format!(r#"echo "[The profile's init ended with status ${INIT_STATUS_VARIABLE}]" >&2"#);
    format!(r#"{builtin} "$SANDBOXD_INIT" || {{ {save_status}; {report}; }}; {restore_cwd}"#)
}

fn shell_argv(init: &str, script: &str, context: &DaemonContext) -> Result<Vec<Vec<u8>>> {
    // The shell would take a script that starts with `-` or `+` for an option.
    let padding = if script.starts_with(['-', '+']) {
        " "
    } else {
        ""
    };
    Ok(vec![
        shell_path(context)?,
        b"-c".to_vec(),
        format!("{init}{padding}{script}").into_bytes(),
    ])
}

fn shell_path(context: &DaemonContext) -> Result<Vec<u8>> {
    let Some(shell) = &context.shell else {
        return Err(Reason::CommandNotFound
            .because("the sandbox has no shell: neither bash nor sh is in its image")
            .hint("the file and search tools need none; for commands, use an image that has one"));
    };
    Ok(shell.as_os_str().as_bytes().to_vec())
}

fn sealed_memfd(script: &str) -> io::Result<OwnedFd> {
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

/// Returns the paths to try for the program `name`, in the order of `PATH`.
fn candidate_programs(name: &[u8], env: &BTreeMap<OsString, OsString>) -> Vec<Vec<u8>> {
    if name.is_empty() || name.contains(&b'/') {
        return vec![name.to_vec()];
    }
    let Some(path) = env.get(OsStr::new("PATH")) else {
        return Vec::new();
    };
    env::split_paths(path)
        .map(|directory| {
            directory
                .join(OsStr::from_bytes(name))
                .into_os_string()
                .into_vec()
        })
        .collect()
}
