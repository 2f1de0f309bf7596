//! Runs the host's git in a cleared environment, with no user or system configuration, no hooks and no redirects.
//!
//! [`Git`] builds a command. Spawning it gives a [`GitProcess`] process, and that finishes as a [`GitOutput`].

mod outcome;
mod stderr;

use std::{env, ffi::OsStr, path::Path, process::Stdio, sync::LazyLock};

use regex::bytes::Regex;
use rustix::process::{Pid, Resource, Rlimit, Signal};
use sandboxd_proto::{Failure, Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, ChildStdout, Command},
    task::JoinHandle,
};

pub use self::outcome::GitOutput;
use self::stderr::ProgressTarget;
use crate::progress::ProgressReporter;

/// The first version that takes configuration from the environment, which keeps the credential out of the arguments.
const MIN_VERSION: [u32; 2] = [2, 31];
const MAX_OUTPUT_BYTES: u64 = 256 << 20;

/// The whole environment of git, apart from `PATH` and the configuration.
const BASE_ENVIRONMENT: [(&str, &str); 8] = [
    ("HOME", "/dev/null"),
    ("GIT_CONFIG_NOSYSTEM", "1"),
    ("GIT_ATTR_NOSYSTEM", "1"),
    ("LC_ALL", "C"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("GIT_ALLOW_PROTOCOL", ""),
    ("GIT_NO_REPLACE_OBJECTS", "1"),
    ("GIT_NO_LAZY_FETCH", "1"),
];

/// Keeps git from running a repository's programs, or starting work in the background.
const BASE_CONFIG: [(&str, &str); 4] = [
    ("core.hooksPath", "/dev/null"),
    ("core.fsmonitor", "false"),
    ("gc.auto", "0"),
    ("maintenance.auto", "false"),
];

/// A repository on a forge.
#[derive(Clone)]
pub struct Remote {
    pub url: String,
    /// The value of an `Authorization` header.
    pub authorization: Option<SecretString>,
    /// The git settings for the proxy and the certificates.
    pub settings: Vec<(&'static str, String)>,
}

/// A builder for one git command.
pub struct Git {
    command: Command,
    config_count: usize,
    progress: Option<ProgressTarget>,
    max_memory_bytes: Option<u64>,
}

impl Git {
    /// A command that runs outside any repository.
    pub fn new() -> Self {
        let mut command = Command::new("git");
        command.env_clear().envs(BASE_ENVIRONMENT);
        if let Some(path) = env::var_os("PATH") {
            command.env("PATH", path);
        }
        command.current_dir("/").process_group(0);
        let mut git = Self {
            command,
            config_count: 0,
            progress: None,
            max_memory_bytes: None,
        };
        for (key, value) in BASE_CONFIG {
            git = git.set(key, value);
        }
        git
    }

    /// A command that runs in the repository at `git_dir`.
    pub fn at(git_dir: &Path) -> Self {
        Self::new().env("GIT_DIR", git_dir)
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Sets a configuration key. The value goes through the environment, so other users cannot see it.
    pub fn set(mut self, key: &str, value: &str) -> Self {
        let index = self.config_count;
        self.config_count += 1;
        self.env(&format!("GIT_CONFIG_KEY_{index}"), key)
            .env(&format!("GIT_CONFIG_VALUE_{index}"), value)
            .env("GIT_CONFIG_COUNT", (index + 1).to_string())
    }

    /// Lets git connect to one remote. The credential is set for that URL alone, and redirects are off because one
    /// would carry it elsewhere.
    pub fn remote(self, remote: &Remote) -> Self {
        let scheme = remote.url.split(':').next().unwrap_or_default();
        let mut git = self
            .env("GIT_ALLOW_PROTOCOL", scheme)
            .env("GIT_SMART_HTTP", "1")
            .set("http.followRedirects", "false")
            .set("http.lowSpeedLimit", "1")
            .set("http.lowSpeedTime", "300");
        for (key, value) in &remote.settings {
            git = git.set(key, value);
        }
        if let Some(authorization) = &remote.authorization {
            let key = format!("http.{}.extraHeader", remote.url);
            let header = format!("Authorization: {}", authorization.expose_secret());
            git = git.set(&key, &header);
        }
        git
    }

    /// Limits git's memory. Use this for hostile objects, where a few small trees can expand to billions of files.
    pub fn max_memory(mut self, bytes: u64) -> Self {
        self.max_memory_bytes = Some(bytes);
        self
    }

    /// Forwards the progress that git prints to `reporter`, labelled with `action`.
    pub fn progress(mut self, reporter: &ProgressReporter, action: String) -> Self {
        self.progress = Some(ProgressTarget {
            reporter: reporter.clone(),
            action,
        });
        self
    }

    pub fn spawn(mut self, input: Stdio) -> Result<GitProcess> {
        let spawned = self
            .command
            .stdin(input)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn();
        let mut child = spawned.map_err(|error| {
            Reason::Setup
                .because(format!("cannot run git on the host: {error}"))
                .hint("install git")
        })?;
        if let Some(bytes) = self.max_memory_bytes {
            limit_memory(&child, bytes);
        }
        let (Some(stdout), Some(stderr)) = (child.stdout.take(), child.stderr.take()) else {
            return Err(Reason::Internal.because("git has no pipes"));
        };
        Ok(GitProcess {
            input: child.stdin.take(),
            output: BufReader::with_capacity(128 << 10, stdout),
            stderr: tokio::spawn(stderr::collect(stderr, self.progress)),
            child,
        })
    }

    /// Runs git to its end. An exit status other than 0 is not an error here.
    pub async fn attempt(self, input: Vec<u8>) -> Result<GitOutput> {
        let mut running = self.spawn(Stdio::piped())?;
        running.feed(input);
        running.finish().await
    }

    /// Runs git with `input` on its standard input, and returns its output. Fails if git does.
    pub async fn run_with(self, input: impl Into<Vec<u8>>) -> Result<String> {
        let output = self.attempt(input.into()).await?.checked()?;
        Ok(String::from_utf8_lossy(&output).into_owned())
    }

    /// Runs git with no input, and returns its output. Fails if git does.
    pub async fn run(self) -> Result<String> {
        self.run_with([]).await
    }
}

impl Default for Git {
    fn default() -> Self {
        Self::new()
    }
}

/// A git process. Dropping this kills git and its helpers.
pub struct GitProcess {
    pub input: Option<ChildStdin>,
    pub output: BufReader<ChildStdout>,
    stderr: JoinHandle<String>,
    child: Child,
}

impl GitProcess {
    /// Writes all of git's input in the background, so that the output can be read meanwhile.
    pub fn feed(&mut self, input: Vec<u8>) {
        if let Some(mut pipe) = self.input.take() {
            // A failed write needs no report: if git stops reading, its exit status and error output say why.
            tokio::spawn(async move { pipe.write_all(&input).await });
        }
    }

    /// Closes git's input, reads the rest of its output, and waits for it to exit.
    pub async fn finish(mut self) -> Result<GitOutput> {
        let read_failure = |error| Failure::io("read from git", error);
        self.input = None;
        let mut output = Vec::new();
        let mut stdout = (&mut self.output).take(MAX_OUTPUT_BYTES);
        stdout
            .read_to_end(&mut output)
            .await
            .map_err(read_failure)?;
        if output.len() as u64 == MAX_OUTPUT_BYTES {
            return Err(Reason::LimitExceeded
                .because("the repository has more refs, files or objects than can be listed"));
        }
        let status = self.child.wait().await.map_err(read_failure)?;
        Ok(GitOutput {
            succeeded: status.success(),
            output,
            stderr_tail: (&mut self.stderr).await.unwrap_or_default(),
        })
    }
}

impl Drop for GitProcess {
    fn drop(&mut self) {
        if let Some(group) = pid(&self.child) {
            // SIGTERM lets each process delete its lock files.
            let _ = rustix::process::kill_process_group(group, Signal::TERM);
        }
    }
}

/// Returns `None` once the child has been waited for.
fn pid(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()? as i32)
}

fn limit_memory(child: &Child, bytes: u64) {
    let Some(pid) = pid(child) else {
        return;
    };
    let limit = Rlimit {
        current: Some(bytes),
        maximum: Some(bytes),
    };
    // This fails only if git has exited, or already has a lower limit.
    let _ = rustix::process::prlimit(Some(pid), Resource::Data, limit);
}

/// Returns the output of `git version`. Fails if the host's git is missing or too old.
pub async fn check_installed() -> Result<String> {
    let output = Git::new().args(["version"]).run().await?;
    let numbers = output.trim_start_matches("git version ").split('.');
    let version: Vec<u32> = numbers.take(2).flat_map(str::parse).collect();
    if version[..] < MIN_VERSION[..] {
        return Err(Reason::Setup
            .because(format!("the host has {}", output.trim()))
            .hint("install git 2.31 or later"));
    }
    Ok(output.trim().to_owned())
}

/// Removes the user, the password and the query from every HTTP or FTP URL, and the password from any other URL.
pub fn without_credentials(text: &[u8]) -> Vec<u8> {
    // The capture groups are the parts that are kept.
    const WEB_URL: &str =
        r#"((?:https?|ftps?)://)(?:[^/\s:]*:\S*@)?(?:[^/\s]*@)?([^\s?"']*)(?:\?[^\s"']*)?"#;
    const OTHER_URL: &str = r"(://[^/\s:@]*):\S*(@)";
    static URL: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(&format!("(?i-u){WEB_URL}|{OTHER_URL}")).expect("the pattern is fixed")
    });
    URL.replace_all(text, &b"$1$2$3$4"[..]).into_owned()
}
