//! Connects to this user's own controller over its Unix socket, and starts one if none is running.

use std::{
    env,
    fs::{self, File},
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
    time::Duration,
};

use sandboxctl_host::home::Home;
use sandboxd_proto::{Failure, Reason, Result, transport::Channel};
use tokio::time::{self, Instant};

use super::Client;

/// The only variables that an auto-started controller inherits: where its files are, its log level, and what Docker's
/// credential helpers and ssh need. None of them holds a secret.
const INHERITED_VARIABLES: [&str; 13] = [
    "DBUS_SESSION_BUS_ADDRESS",
    "GNUPGHOME",
    "HOME",
    "KUBECONFIG",
    "PASSWORD_STORE_DIR",
    "PATH",
    "SANDBOXCTL_LOG_LEVEL",
    "SANDBOXD_BINARY",
    "SSH_AUTH_SOCK",
    "USER",
    "XDG_CONFIG_HOME",
    "XDG_RUNTIME_DIR",
    "XDG_STATE_HOME",
];
/// Long enough for the previous controller to shut down first.
const START_TIMEOUT: Duration = Duration::from_secs(40);
const FIRST_POLL_INTERVAL: Duration = Duration::from_micros(500);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

impl Client {
    /// Connects to the local controller, and starts it if necessary.
    pub async fn connect(home: &Home) -> Result<Self> {
        let client = match Self::connect_if_running(home).await? {
            Some(client) => client,
            None => start_controller(home).await?,
        };
        let controller_version = &client.status.version;
        let own_version = env!("CARGO_PKG_VERSION");
        if controller_version != own_version {
            return Err(Reason::Setup
                .because(format!(
                    "the running controller is version {controller_version}, but this program is version {own_version}"
                ))
                .hint("run `sandboxctl stop`; sandboxes keep running"));
        }
        Ok(client)
    }

    /// Connects to the local controller, whatever its version. Returns `None` if none is running.
    pub async fn connect_if_running(home: &Home) -> Result<Option<Self>> {
        let Ok(stream) = home.socket().connect().await else {
            return Ok(None);
        };
        let own_uid = nix::unistd::geteuid().as_raw();
        if !stream.peer_cred().is_ok_and(|peer| peer.uid() == own_uid) {
            return Err(Reason::Setup
                .because(format!(
                    "the controller for {} belongs to another user",
                    home.state.display()
                ))
                .hint("run as that user, or set SANDBOXCTL_HOME to a directory of your own"));
        }
        let handshake = async {
            let channel = Channel::open(stream).await.ok()?;
            let mut client = Self::handshake(channel).await.ok()?;
            client.is_local = true;
            Some(client)
        };
        time::timeout(START_TIMEOUT, handshake).await.map_err(|_| {
            Reason::TimedOut
                .because("the controller is not responding")
                .hint("kill its process; the next command starts a new one")
        })
    }
}

/// Starts a controller, and polls until it accepts a connection.
async fn start_controller(home: &Home) -> Result<Client> {
    let log = home.prepare()?.state.join("controller.log");
    let log_offset = fs::metadata(&log).map_or(0, |metadata| metadata.len() as usize);
    let mut process =
        spawn(home, &log).map_err(|error| Failure::io("start the controller", error))?;
    let deadline = Instant::now() + START_TIMEOUT;
    let mut interval = FIRST_POLL_INTERVAL;
    while Instant::now() < deadline {
        time::sleep(interval).await;
        interval = (interval * 5 / 4).min(MAX_POLL_INTERVAL);
        if let Some(client) = Client::connect_if_running(home).await? {
            return Ok(client);
        }
        // A successful exit means that another controller won the race to start, so keep polling.
        if let Ok(Some(status)) = process.try_wait()
            && !status.success()
        {
            break;
        }
    }
    Err(start_failure(&log, log_offset))
}

/// Explains a failed start with what the controller logged after `offset`.
fn start_failure(log: &Path, offset: usize) -> Failure {
    let bytes = fs::read(log).unwrap_or_default();
    let logged = String::from_utf8_lossy(bytes.get(offset..).unwrap_or_default());
    let mut cause = logged.trim().trim_start_matches("error: ").to_owned();
    if cause.is_empty() {
        cause = format!(
            "it logged nothing to {}; check that the disk is not full",
            log.display()
        );
    }
    Reason::Setup.because(format!("the controller did not start: {cause}"))
}

/// The controller outlives this command, so it inherits no terminal, working directory, file descriptor or secret.
#[allow(unsafe_code)]
fn spawn(home: &Home, log: &Path) -> io::Result<Child> {
    let log = File::options().create(true).append(true).open(log)?;
    let mut command = Command::new(env::current_exe()?);
    command
        .args(["serve", "--auto"])
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log)
        .env_clear();
    for name in INHERITED_VARIABLES {
        if let Some(value) = env::var_os(name) {
            command.env(name, value);
        }
    }
    if let Some(daemon) = env::var_os("SANDBOXD_BINARY") {
        command.env("SANDBOXD_BINARY", std::path::absolute(daemon)?);
    }
    if env::var_os("SANDBOXCTL_HOME").is_some_and(|value| !value.is_empty()) {
        command.env(
            "SANDBOXCTL_HOME",
            home.state.parent().unwrap_or(&home.state),
        );
    }
    let detach = || {
        // SAFETY: with this flag the call closes nothing now. It only marks descriptors to close at `exec`.
        unsafe {
            libc::syscall(
                libc::SYS_close_range,
                3,
                u32::MAX,
                libc::CLOSE_RANGE_CLOEXEC,
            )
        };
        rustix::process::setsid()?;
        Ok(())
    };
    // SAFETY: `detach` makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(detach) }.spawn()
}
