//! Processes hostile input in a separate process.
//!
//! Such input can make a parser recurse, loop or allocate without end. So a [`Worker`] runs in a new copy of this
//! executable, with resource limits and no environment, and a crash costs only one call.
//!
//! The parent writes the job as one line of JSON to the worker's standard input, followed by the raw bytes. The worker
//! writes its answer as JSON to its standard output.

use std::{
    io::{self, Read, Write},
    ops::Range,
    process::Stdio,
    sync::LazyLock,
    time::Duration,
};

use nix::sys::resource::{Resource, setrlimit};
use sandboxd_proto::{Failure, Reason, Result};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
    sync::Semaphore,
};

/// The only environment variable of a worker process. The value is the worker's name.
const WORKER_VARIABLE: &str = "SANDBOXCTL_WORKER";
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_MEMORY_BYTES: u64 = 2 << 30;
/// Enough for the largest text with every character escaped.
const MAX_ANSWER_BYTES: u64 = 128 << 20;

/// Limits how many workers run at once. Further jobs wait.
static WORKER_SLOTS: Semaphore = Semaphore::const_new(4);

/// A function that runs in a separate process. Each one must be passed to [`register_worker!`].
pub struct Worker<Job, Answer> {
    pub name: &'static str,
    pub cpu_seconds: u64,
    /// Receives the job and the raw bytes that go with it.
    pub work: fn(Job, &[u8]) -> Answer,
}

/// Makes the executable act as this worker when it is started as one. Any program may link this library, so the
/// worker takes over the process before `main`.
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
    /// Runs one job in a new process. Returns `None` if the worker crashed or exceeded a limit.
    pub async fn run(&self, job: Job, bytes: Vec<u8>) -> Result<Option<Answer>> {
        static IS_IN_EXECUTABLE: LazyLock<bool> =
            LazyLock::new(|| is_in_executable().unwrap_or(false));
        if !*IS_IN_EXECUTABLE {
            return Err(Reason::Setup
                .because(format!(
                    "the {} cannot run from a shared library",
                    self.name
                ))
                .hint("link sandboxctl into the executable, or use it through its API"));
        }
        let _slot = WORKER_SLOTS.acquire().await;
        let mut child = Command::new("/proc/self/exe")
            .env_clear()
            .env(WORKER_VARIABLE, self.name)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| Failure::io(format_args!("start the {}", self.name), error))?;
        let job_line = format!("{}\n", serde_json::json!(job));
        let answer = tokio::time::timeout(TIMEOUT, exchange(&mut child, &job_line, bytes)).await;
        Ok(answer.unwrap_or(None))
    }

    /// If this process was started as this worker, runs one job and exits. Only [`register_worker!`] calls this.
    #[doc(hidden)]
    pub fn serve_if_asked(&self) {
        if std::env::var_os(WORKER_VARIABLE).is_none_or(|name| name != self.name) {
            return;
        }
        for (resource, limit) in [
            (Resource::RLIMIT_DATA, MAX_MEMORY_BYTES),
            (Resource::RLIMIT_CPU, self.cpu_seconds),
            (Resource::RLIMIT_CORE, 0),
        ] {
            // This fails only if a lower limit is already in place.
            let _ = setrlimit(resource, limit, limit);
        }
        match self.serve() {
            Ok(()) => std::process::exit(0),
            Err(_) => std::process::exit(1),
        }
    }

    fn serve(&self) -> io::Result<()> {
        let mut job_line = String::new();
        io::stdin().read_line(&mut job_line)?;
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes)?;

        let job = serde_json::from_str(&job_line)?;
        let answer = serde_json::to_vec(&(self.work)(job, &bytes))?;
        io::stdout().write_all(&answer)?;
        io::stdout().flush()
    }
}

/// Sends a job to a worker process, and reads its answer.
async fn exchange<Answer: DeserializeOwned>(
    child: &mut Child,
    job_line: &str,
    bytes: Vec<u8>,
) -> Option<Answer> {
    let mut stdin = child.stdin.take()?;
    stdin.write_all(job_line.as_bytes()).await.ok()?;
    stdin.write_all(&bytes).await.ok()?;
    // The worker starts at the end of its input. The bytes may be large, so they are freed before the wait.
    drop(stdin);
    drop(bytes);

    let mut stdout = child.stdout.take()?.take(MAX_ANSWER_BYTES);
    let mut answer = Vec::new();
    stdout.read_to_end(&mut answer).await.ok()?;
    serde_json::from_slice(&answer).ok()
}

/// Whether this code is in the executable, and not in a shared library. In a shared library, `/proc/self/exe` is some
/// other program, such as an interpreter, which would run the hostile input as its own.
fn is_in_executable() -> Option<bool> {
    let address = is_in_executable as *const () as usize;
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let own_mapping = maps
        .split(|byte| *byte == b'\n')
        .find(|line| mapped_range(line).is_some_and(|range| range.contains(&address)))?;
    let executable = std::fs::read_link("/proc/self/exe").ok()?;
    Some(own_mapping.ends_with(executable.as_os_str().as_encoded_bytes()))
}

/// Parses the `START-END` at the beginning of a line of `/proc/self/maps`.
fn mapped_range(line: &[u8]) -> Option<Range<usize>> {
    let field = line.split(|byte| *byte == b' ').next()?;
    let (start, end) = str::from_utf8(field).ok()?.split_once('-')?;
    let start = usize::from_str_radix(start, 16).ok()?;
    let end = usize::from_str_radix(end, 16).ok()?;
    Some(start..end)
}
