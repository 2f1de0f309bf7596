//! Runs the host's git: in a cleared environment, with no user or system configuration, no hooks and no redirects.

use std::{env, ffi::OsStr, path::Path, process::Stdio, sync::LazyLock};

use regex::Regex;
use rustix::process::{Pid, Resource, Rlimit, Signal};
use sandboxd_proto::{Failure, Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStderr, ChildStdin, ChildStdout, Command},
    task::JoinHandle,
};

use crate::progress::ProgressReporter;

/// The first to take configuration from the environment, which is how the credential stays out of arguments.
const OLDEST: [u32; 2] = [2, 31];
const MAX_OUTPUT: u64 = 256 << 20;
const MAX_COMPLAINT: usize = 4000;

/// A repository on a forge.
#[derive(Clone)]
pub struct Remote {
    pub url: String,
    /// The value of an `Authorization` header.
    pub authorization: Option<SecretString>,
    /// The way there: a proxy, and certificates.
    pub settings: Vec<(&'static str, String)>,
}

pub struct Git {
    command: Command,
    settings: usize,
    progress: Option<(ProgressReporter, String)>,
    memory: Option<u64>,
}

/// How a run ended.
pub struct Ran {
    pub succeeded: bool,
    pub output: Vec<u8>,
    /// The end of what it said, without its progress.
    pub complaint: String,
}

impl Git {
    /// Outside any repository.
    pub fn new() -> Self {
        let mut command = Command::new("git");
        command
            .env_clear()
            .envs(env::var_os("PATH").map(|path| ("PATH", path)))
            .current_dir("/")
            .process_group(0);
        command.envs([
            ("HOME", "/dev/null"),
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_ATTR_NOSYSTEM", "1"),
            ("LC_ALL", "C"),
        ]);
        command.envs([
            ("GIT_TERMINAL_PROMPT", "0"),
            ("GIT_ALLOW_PROTOCOL", ""),
            ("GIT_NO_REPLACE_OBJECTS", "1"),
            ("GIT_NO_LAZY_FETCH", "1"),
        ]);
        let settings = [
            ("core.hooksPath", "/dev/null"),
            ("core.fsmonitor", "false"),
            ("gc.auto", "0"),
            ("maintenance.auto", "false"),
        ];
        settings.into_iter().fold(
            Self {
                command,
                settings: 0,
                progress: None,
                memory: None,
            },
            |git, (key, value)| git.set(key, value),
        )
    }

    pub fn at(git_folder: &Path) -> Self {
        Self::new().env("GIT_DIR", git_folder)
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn set(mut self, key: &str, value: &str) -> Self {
        let index = self.settings;
        self.settings += 1;
        self.env(&format!("GIT_CONFIG_KEY_{index}"), key)
            .env(&format!("GIT_CONFIG_VALUE_{index}"), value)
            .env("GIT_CONFIG_COUNT", (index + 1).to_string())
    }

    /// Lets it reach one remote. The header is for that address alone, and a redirect would carry it elsewhere.
    pub fn reaching(self, remote: &Remote) -> Self {
        let git = self
            .env(
                "GIT_ALLOW_PROTOCOL",
                remote.url.split(':').next().unwrap_or_default(),
            )
            .env("GIT_SMART_HTTP", "1");
        let git = git
            .set("http.followRedirects", "false")
            .set("http.lowSpeedLimit", "1")
            .set("http.lowSpeedTime", "300");
        let git = remote
            .settings
            .iter()
            .fold(git, |git, (key, value)| git.set(key, value));
        match &remote.authorization {
            Some(value) => git.set(
                &format!("http.{}.extraHeader", remote.url),
                &format!("Authorization: {}", value.expose_secret()),
            ),
            None => git,
        }
    }

    /// For hostile objects: a few small trees can stand for billions of files.
    pub fn within(self, bytes: u64) -> Self {
        Self {
            memory: Some(bytes),
            ..self
        }
    }

    /// Passes on the progress that it prints.
    pub fn reporting(self, reporter: &ProgressReporter, action: String) -> Self {
        Self {
            progress: Some((reporter.clone(), action)),
            ..self
        }
    }

    pub fn spawn(mut self, input: Stdio) -> Result<Running> {
        let child = self
            .command
            .stdin(input)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn();
        let mut child = child.map_err(|error| {
            Reason::Setup
                .because(format!("cannot run git on the host: {error}"))
                .hint("install git")
        })?;
        if let Some((bytes, pid)) = self
            .memory
            .zip(child.id().and_then(|id| Pid::from_raw(id as i32)))
        {
            // It fails only if git has ended, or has a lower limit already.
            let _ = rustix::process::prlimit(
                Some(pid),
                Resource::Data,
                Rlimit {
                    current: Some(bytes),
                    maximum: Some(bytes),
                },
            );
        }
        let (Some(output), Some(errors)) = (child.stdout.take(), child.stderr.take()) else {
            return Err(Reason::Internal.because("git has no pipes"));
        };
        let (output, complaint) = (
            BufReader::with_capacity(128 << 10, output),
            tokio::spawn(listen(errors, self.progress)),
        );
        Ok(Running {
            input: child.stdin.take(),
            output,
            complaint,
            child,
        })
    }

    /// Fails only if git cannot be run.
    pub async fn attempt(self, input: Vec<u8>) -> Result<Ran> {
        let mut running = self.spawn(Stdio::piped())?;
        running.feed(input);
        running.finish().await
    }

    /// Its output, if it succeeds.
    pub async fn run_with(self, input: impl Into<Vec<u8>>) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.attempt(input.into()).await?.checked()?).into_owned())
    }

    pub async fn run(self) -> Result<String> {
        self.run_with([]).await
    }
}

/// Dropping it kills git and its helpers.
pub struct Running {
    pub input: Option<ChildStdin>,
    pub output: BufReader<ChildStdout>,
    complaint: JoinHandle<String>,
    child: Child,
}

impl Running {
    /// Writes all of its input, while its output is being read.
    pub fn feed(&mut self, input: Vec<u8>) {
        if let Some(mut pipe) = self.input.take() {
            // If git stops reading, how it ends says why.
            tokio::spawn(async move { pipe.write_all(&input).await });
        }
    }

    pub async fn finish(mut self) -> Result<Ran> {
        let (mut output, cannot) = (Vec::new(), |error| Failure::io("read from git", error));
        self.input.take();
        if (&mut self.output)
            .take(MAX_OUTPUT)
            .read_to_end(&mut output)
            .await
            .map_err(cannot)? as u64
            == MAX_OUTPUT
        {
            return Err(Reason::LimitExceeded
                .because("the repository has more refs, files or objects than can be listed"));
        }
        let succeeded = self.child.wait().await.map_err(cannot)?.success();
        Ok(Ran {
            succeeded,
            output,
            complaint: (&mut self.complaint).await.unwrap_or_default(),
        })
    }
}

impl Drop for Running {
    /// SIGTERM lets each delete its lock files.
    fn drop(&mut self) {
        if let Some(group) = self.child.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = rustix::process::kill_process_group(group, Signal::TERM);
        }
    }
}

impl Ran {
    pub fn checked(self) -> Result<Vec<u8>> {
        if !self.succeeded && self.complaint.to_lowercase().contains("out of memory") {
            return Err(Reason::LimitExceeded
                .because("the commits need more memory to check than git on the host may take"));
        }
        if self.succeeded {
            Ok(self.output)
        } else {
            Err(Reason::Internal.because(format!("git failed on the host: {}", self.complaint)))
        }
    }

    /// For a run that talked to a forge. The forge's own words are kept.
    pub fn answered(self, remote: &Remote) -> Result<Vec<u8>> {
        if self.succeeded {
            return Ok(self.output);
        }
        let said = |words: &[&str]| {
            words
                .iter()
                .any(|words| self.complaint.to_lowercase().contains(words))
        };
        let (reason, hint) = if said(&["error: 429", "rate limit"]) {
            (Reason::RateLimited, "wait, and try again")
        } else if said(&[
            "could not read username",
            "authentication failed",
            "error: 401",
            "error: 403",
        ]) {
            let hint = match remote.authorization {
                Some(_) => {
                    "the forge refused the profile's credential; the operator must check that it is valid and has this right"
                }
                None => "check the name; a private repository needs `credential` in the profile",
            };
            (Reason::Unauthorized, hint)
        } else if said(&["not found", "error: 404"]) {
            (
                Reason::NotFound,
                "check the name, and that the profile's credential can see it",
            )
        } else if said(&["returned error: 30"]) {
            (
                Reason::NotFound,
                "the forge redirects, which is never followed; use the repository's current name, and check forge_url",
            )
        } else {
            (Reason::Unavailable, "try again")
        };
        let lines: Vec<_> = self
            .complaint
            .lines()
            .map(|line| {
                if line.contains("could not read Username") {
                    "authentication failed"
                } else {
                    line
                }
            })
            .collect();
        Err(reason
            .because(format!("{}: {}", remote.url, lines.join("\n")))
            .hint(hint))
    }
}

async fn listen(mut errors: ChildStderr, progress: Option<(ProgressReporter, String)>) -> String {
    static METER: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^(?:remote: )?([A-Za-z ]+): +\d+% \((\d+)/(\d+)\)")
            .expect("the pattern is fixed")
    });
    const CHATTER: [&str; 5] = [
        "Cloning into",
        "Enumerating objects",
        "Total ",
        "Delta compression",
        "hint: ",
    ];
    let (mut complaint, mut unread) = (String::new(), Vec::new());
    loop {
        unread.reserve(4096);
        let ended = !matches!(errors.read_buf(&mut unread).await, Ok(1..));
        let whole = unread
            .iter()
            .rposition(|byte| b"\r\n".contains(byte))
            .filter(|_| !ended)
            .map(|end| end + 1);
        let whole = whole.unwrap_or(if ended || unread.len() > 16 * MAX_COMPLAINT {
            unread.len()
        } else {
            0
        });
        for line in String::from_utf8_lossy(unread.drain(..whole).as_slice())
            .split(['\r', '\n'])
            .map(str::trim)
        {
            let bare = line.trim_start_matches("remote:").trim();
            match (METER.captures(line), &progress) {
                (Some(meter), Some((reporter, action))) => {
                    reporter.items(
                        &format!("{action}: {}", meter[1].to_lowercase()),
                        meter[2].parse().unwrap_or(0),
                        meter[3].parse().unwrap_or(0),
                    );
                }
                (None, _)
                    if !bare.is_empty() && !CHATTER.iter().any(|start| bare.starts_with(start)) =>
                {
                    complaint = complaint + line.trim_start_matches("fatal: ") + "\n";
                    // Whole lines go, so that no secret is cut in two before it is redacted.
                    while complaint.len() > MAX_COMPLAINT && complaint.trim_end().contains('\n') {
                        complaint.drain(..=complaint.find('\n').unwrap_or(0));
                    }
                }
                _ => {}
            }
        }
        if ended {
            return complaint.trim_end().to_owned();
        }
    }
}

/// Describes the host's git, if it will do.
pub async fn check_installed() -> Result<String> {
    let said = Git::new().args(["version"]).run().await?;
    let version: Vec<u32> = said
        .trim_start_matches("git version ")
        .split('.')
        .take(2)
        .flat_map(str::parse)
        .collect();
    if version[..] < OLDEST[..] {
        return Err(Reason::Setup
            .because(format!("the host has {}", said.trim()))
            .hint("install git 2.31 or later"));
    }
    Ok(said.trim().to_owned())
}

/// Takes the user, the password and the query out of every web address, and the password out of any other.
pub fn without_credentials(text: &[u8]) -> Vec<u8> {
    static ADDRESS: LazyLock<regex::bytes::Regex> = LazyLock::new(|| {
        let web =
            r#"((?:https?|ftps?)://)(?:[^/\s:]*:\S*@)?(?:[^/\s]*@)?([^\s?"']*)(?:\?[^\s"']*)?"#;
        regex::bytes::Regex::new(&format!(r"(?i-u){web}|(://[^/\s:@]*):\S*(@)"))
            .expect("the pattern is fixed")
    });
    ADDRESS.replace_all(text, &b"$1$2$3$4"[..]).into_owned()
}
