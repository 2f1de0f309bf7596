//! Work on hostile input, in a process of its own.
//!
//! Such input can make a parser recurse, loop or allocate without end. So a [`Worker`] has no environment and has limits, and
//! costs only its own call.

use std::{
    io::{self, Read, Write},
    process::Stdio,
    sync::LazyLock,
    time::Duration,
};

use nix::sys::resource::{Resource, setrlimit};
use sandboxd_proto::{Failure, Reason, Result};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::Semaphore,
};

/// The one variable of a worker. It holds its name.
const MARK: &str = "SANDBOXCTL_WORKER";
const TIME: Duration = Duration::from_secs(30);
const MAX_MEMORY: u64 = 2 << 30;
/// The largest text, with every character escaped.
const MAX_ANSWER: u64 = 128 << 20;

/// So many run at once, and more wait.
static TURNS: Semaphore = Semaphore::const_new(4);

pub struct Worker<Job, Answer> {
    pub name: &'static str,
    pub cpu_seconds: u64,
    /// Is given a job, and the bytes that go with it.
    pub work: fn(Job, &[u8]) -> Answer,
}

/// The program may be any that uses this library, so a worker takes its process over before `main`.
#[macro_export]
macro_rules! register_worker {
    ($worker:ident) => {
        #[used]
        #[allow(
            unsafe_code,
            reason = "the loader calls it once, with the C library ready, and it touches no other state"
        )]
        #[unsafe(link_section = ".init_array")]
        static BEFORE_MAIN: extern "C" fn() = {
            extern "C" fn serve_if_asked() {
                $worker.serve_if_asked();
            }
            serve_if_asked
        };
    };
}
pub use register_worker;

impl<Job: Serialize + DeserializeOwned, Answer: Serialize + DeserializeOwned> Worker<Job, Answer> {
    /// `None` if it crashed, or passed a limit.
    pub async fn ask(&self, job: Job, bytes: Vec<u8>) -> Result<Option<Answer>> {
        static IS_OWN: LazyLock<bool> = LazyLock::new(|| is_in_executable().unwrap_or(false));
        if !*IS_OWN {
            return Err(Reason::Setup
                .because(format!(
                    "the {} cannot run from a shared library",
                    self.name
                ))
                .hint("link sandboxctl into the executable, or use it through its API"));
        }
        let (mut command, _turn) = (
            tokio::process::Command::new("/proc/self/exe"),
            TURNS.acquire().await,
        );
        command
            .env_clear()
            .env(MARK, self.name)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut child = command
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| Failure::io(format_args!("start the {}", self.name), error))?;
        let line = format!("{}\n", serde_json::json!(job));
        let exchange = async {
            let (mut answer, mut input) = (Vec::new(), child.stdin.take()?);
            input
                .write_all(line.as_bytes())
                .await
                .and(input.write_all(&bytes).await)
                .ok()?;
            drop((input, bytes));
            child
                .stdout
                .take()?
                .take(MAX_ANSWER)
                .read_to_end(&mut answer)
                .await
                .ok()?;
            serde_json::from_slice(&answer).ok()
        };
        Ok(tokio::time::timeout(TIME, exchange).await.ok().flatten())
    }

    pub fn serve_if_asked(&self) {
        if std::env::var_os(MARK).is_none_or(|name| name != self.name) {
            return;
        }
        // Only a lower limit that is already there makes this fail.
        for (resource, most) in [
            (Resource::RLIMIT_DATA, MAX_MEMORY),
            (Resource::RLIMIT_CPU, self.cpu_seconds),
            (Resource::RLIMIT_CORE, 0),
        ] {
            let _ = setrlimit(resource, most, most);
        }
        let serve = || {
            let (mut line, mut bytes) = (String::new(), Vec::new());
            io::stdin()
                .read_line(&mut line)
                .and_then(|_| io::stdin().read_to_end(&mut bytes))?;
            let answer = serde_json::to_vec(&(self.work)(serde_json::from_str(&line)?, &bytes))?;
            io::stdout()
                .write_all(&answer)
                .and_then(|()| io::stdout().flush())
        };
        std::process::exit(serve().is_err().into());
    }
}

/// Otherwise the executable is some other program, such as an interpreter, which would take the input for its own.
fn is_in_executable() -> Option<bool> {
    let (here, maps) = (
        is_in_executable as *const () as usize,
        std::fs::read("/proc/self/maps").ok()?,
    );
    let holds_this_code = |line: &&[u8]| {
        let range = line
            .split(|byte| b"- ".contains(byte))
            .take(2)
            .map(|end| usize::from_str_radix(str::from_utf8(end).ok()?, 16).ok());
        matches!(Vec::from_iter(range)[..], [Some(start), Some(end)] if (start..end).contains(&here))
    };
    let line = maps.split(|byte| *byte == b'\n').find(holds_this_code)?;
    Some(
        line.ends_with(
            std::fs::read_link("/proc/self/exe")
                .ok()?
                .as_os_str()
                .as_encoded_bytes(),
        ),
    )
}
