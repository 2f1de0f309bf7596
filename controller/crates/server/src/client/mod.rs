//! The connection to a controller: a remote one, or this user's own, which is started if none runs.

mod remote;
pub mod text;

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    sync::Once,
    time::Duration,
};

use sandboxctl_host::home::Home;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        StatusRequest, StatusResponse, agent_service_client::AgentServiceClient,
        approval_service_client::ApprovalServiceClient,
        artifact_service_client::ArtifactServiceClient,
        controller_service_client::ControllerServiceClient, exec_service_client::ExecServiceClient,
        forward_service_client::ForwardServiceClient, history_service_client::HistoryServiceClient,
        repository_service_client::RepositoryServiceClient,
        sandbox_service_client::SandboxServiceClient, secret_service_client::SecretServiceClient,
        snapshot_service_client::SnapshotServiceClient, token_service_client::TokenServiceClient,
        tool_service_client::ToolServiceClient, transfer_service_client::TransferServiceClient,
    },
    transport::Channel,
};
use tokio::time::{self, Instant};

pub use self::remote::Remote;

/// All that a controller inherits: where its files are, and what Docker's helpers and ssh need. No secret is among it.
const INHERITED: [&str; 12] = [
    "DBUS_SESSION_BUS_ADDRESS",
    "GNUPGHOME",
    "HOME",
    "KUBECONFIG",
    "PASSWORD_STORE_DIR",
    "PATH",
    "SANDBOXD_BINARY",
    "SSH_AUTH_SOCK",
    "USER",
    "XDG_CONFIG_HOME",
    "XDG_RUNTIME_DIR",
    "XDG_STATE_HOME",
];
/// The one before it may take a while to end.
const START: Duration = Duration::from_secs(40);
/// An approval holds a diff of the largest arguments, with their escapes.
const MAX_REPLY: usize = 128 << 20;

#[derive(Clone)]
pub struct Client {
    channel: Channel,
    pub status: StatusResponse,
    /// It is on this machine, and knows this user's paths.
    pub is_local: bool,
}

/// Which controller, and as whom.
#[derive(Clone, Default)]
pub struct Target {
    pub remote: Option<Remote>,
    pub team: Option<String>,
}

impl Target {
    pub async fn connect(&self) -> Result<Client> {
        let mut client = match &self.remote {
            Some(remote) => remote.connect().await?,
            None => Client::connect(&Home::from_env()?).await?,
        };
        client.channel = client.channel.with_warning_handler(warn_once);
        let Some(team) = &self.team else {
            return Ok(client);
        };
        sandboxctl_host::principal::check_name("team", team)?;
        Ok(Client {
            is_local: client.is_local,
            ..Client::greet(client.channel.with_header("sandboxctl-team", team)?).await?
        })
    }
}

impl Client {
    pub async fn greet(channel: Channel) -> Result<Self> {
        let status = ControllerServiceClient::new(channel.clone())
            .status(StatusRequest {})
            .await?
            .into_inner();
        Ok(Self {
            channel,
            status,
            is_local: false,
        })
    }

    /// Its calls are part of the caller's trace.
    pub fn in_trace(self, traceparent: &str) -> Result<Self> {
        Ok(Self {
            channel: self.channel.with_header("traceparent", traceparent)?,
            ..self
        })
    }

    pub async fn connect(home: &Home) -> Result<Self> {
        let client = match Self::connect_if_running(home).await? {
            Some(client) => client,
            None => Self::start(home).await?,
        };
        let (theirs, ours) = (&client.status.version, env!("CARGO_PKG_VERSION"));
        if theirs != ours {
            return Err(Reason::Setup
                .because(format!(
                    "the running controller is version {theirs}, and this program {ours}"
                ))
                .hint("run `sandboxctl stop`; sandboxes keep running"));
        }
        Ok(client)
    }

    pub async fn connect_if_running(home: &Home) -> Result<Option<Self>> {
        let Ok(stream) = home.socket().connect().await else {
            return Ok(None);
        };
        let own = nix::unistd::geteuid().as_raw();
        if !stream.peer_cred().is_ok_and(|peer| peer.uid() == own) {
            return Err(Reason::Setup
                .because(format!(
                    "the controller on {} is another user's",
                    home.state.display()
                ))
                .hint("run as that user, or set SANDBOXCTL_HOME to a folder of your own"));
        }
        let greet = async {
            Some(Self {
                is_local: true,
                ..Self::greet(Channel::open(stream).await.ok()?).await.ok()?
            })
        };
        time::timeout(START, greet).await.map_err(|_| {
            Reason::TimedOut
                .because("the controller does not answer")
                .hint("kill its process; the next command starts another")
        })
    }

    async fn start(home: &Home) -> Result<Self> {
        let log = home.prepare()?.state.join("controller.log");
        let start = || spawn(home, File::options().create(true).append(true).open(&log)?);
        let earlier = fs::metadata(&log).map_or(0, |metadata| metadata.len() as usize);
        let mut controller = start().map_err(|error| Failure::io("start the controller", error))?;
        let (give_up, mut pause) = (Instant::now() + START, Duration::from_micros(500));
        while Instant::now() < give_up {
            time::sleep(pause).await;
            pause = (pause * 5 / 4).min(Duration::from_millis(100));
            if let Some(client) = Self::connect_if_running(home).await? {
                return Ok(client);
            }
            if controller
                .try_wait()
                .is_ok_and(|status| status.is_some_and(|status| !status.success()))
            {
                break;
            }
        }
        let said = fs::read(&log).unwrap_or_default();
        let said = String::from_utf8_lossy(said.get(earlier..).unwrap_or_default());
        let said = Some(said.trim().trim_start_matches("error: ")).filter(|said| !said.is_empty());
        let silence = format!(
            "{} has no word from it; check that its disk is not full",
            log.display()
        );
        Err(Reason::Setup.because(format!(
            "the controller did not start: {}",
            said.unwrap_or(&silence)
        )))
    }

    pub fn controller(&self) -> ControllerServiceClient<Channel> {
        ControllerServiceClient::new(self.channel.clone())
    }

    pub fn sandboxes(&self) -> SandboxServiceClient<Channel> {
        SandboxServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY)
    }

    pub fn tools(&self) -> ToolServiceClient<Channel> {
        ToolServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY)
    }

    pub fn approvals(&self) -> ApprovalServiceClient<Channel> {
        ApprovalServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY)
    }

    pub fn agents(&self) -> AgentServiceClient<Channel> {
        AgentServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY)
    }

    pub fn artifacts(&self) -> ArtifactServiceClient<Channel> {
        ArtifactServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY)
    }

    pub fn history(&self) -> HistoryServiceClient<Channel> {
        HistoryServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY)
    }

    pub fn secrets(&self) -> SecretServiceClient<Channel> {
        SecretServiceClient::new(self.channel.clone())
    }

    pub fn repositories(&self) -> RepositoryServiceClient<Channel> {
        RepositoryServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY)
    }

    pub fn snapshots(&self) -> SnapshotServiceClient<Channel> {
        SnapshotServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY)
    }

    pub fn tokens(&self) -> TokenServiceClient<Channel> {
        TokenServiceClient::new(self.channel.clone())
    }

    pub fn is_closed(&self) -> bool {
        self.channel.is_closed()
    }

    pub fn forwards(&self) -> ForwardServiceClient<Channel> {
        ForwardServiceClient::new(self.channel.clone())
    }

    pub fn commands(&self) -> ExecServiceClient<Channel> {
        ExecServiceClient::new(self.channel.clone())
    }

    pub fn transfers(&self) -> TransferServiceClient<Channel> {
        TransferServiceClient::new(self.channel.clone())
    }
}

/// Prints the controller's warning on standard error. Each response repeats it, so only the first is printed.
pub fn warn_once(warning: &str) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        let _ = writeln!(io::stderr(), "warning: {}", text::harmless(warning));
    });
}

/// The controller outlives this command, so it keeps none of its terminal, folder, descriptors or secrets.
#[allow(unsafe_code)]
fn spawn(home: &Home, log: File) -> io::Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command
        .args(["serve", "--auto"])
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log);
    command.env_clear().envs(
        INHERITED
            .iter()
            .filter_map(|name| Some((name, env::var_os(name)?))),
    );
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
        Ok(rustix::process::setsid().map(drop)?)
    };
    // SAFETY: `detach` makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(detach) }.spawn()
}
