//! A gRPC client of the controller.
//!
//! A [`Target`] says which controller to use: a [`Remote`] one, or this user's own, which is started if it is not
//! running. Connecting to it gives a [`Client`], which has a method for each gRPC service.

mod local;
mod remote;
pub mod text;

use std::{
    io::{self, Write},
    sync::Once,
};

use sandboxctl_host::home::Home;
use sandboxd_proto::{
    Result,
    controller::{
        StatusRequest, StatusResponse, agent_service_client::AgentServiceClient,
        approval_service_client::ApprovalServiceClient,
        artifact_service_client::ArtifactServiceClient, build_service_client::BuildServiceClient,
        controller_service_client::ControllerServiceClient, exec_service_client::ExecServiceClient,
        forward_service_client::ForwardServiceClient, history_service_client::HistoryServiceClient,
        image_service_client::ImageServiceClient,
        repository_service_client::RepositoryServiceClient,
        sandbox_service_client::SandboxServiceClient, secret_service_client::SecretServiceClient,
        snapshot_service_client::SnapshotServiceClient, token_service_client::TokenServiceClient,
        tool_service_client::ToolServiceClient, transfer_service_client::TransferServiceClient,
    },
    transport::Channel,
};

pub use self::remote::Remote;

/// An approval can hold a diff of the largest allowed arguments, with escapes.
const MAX_RESPONSE: usize = 128 << 20;

#[derive(Clone)]
pub struct Client {
    channel: Channel,
    /// The controller's status at the time of connecting.
    pub status: StatusResponse,
    /// Whether this is the user's own controller, which can access paths on this machine.
    pub is_local: bool,
}

/// Which controller to connect to, and for which team.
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
        sandboxctl_host::principal::validate_name("team", team)?;
        // The status depends on the team, so it is fetched again.
        let channel = client.channel.with_header("sandboxctl-team", team)?;
        let mut team_client = Client::handshake(channel).await?;
        team_client.is_local = client.is_local;
        Ok(team_client)
    }
}

impl Client {
    /// Makes a client from an open channel, by fetching the controller's status.
    pub(crate) async fn handshake(channel: Channel) -> Result<Self> {
        let mut controller = ControllerServiceClient::new(channel.clone());
        let status = controller.status(StatusRequest {}).await?.into_inner();
        Ok(Self {
            channel,
            status,
            is_local: false,
        })
    }

    /// Fails if the controller would ignore the request fields that are needed to do `action`.
    pub fn require_current_api(&self, action: &str) -> Result<()> {
        if self.status.api_level >= sandboxd_proto::API_LEVEL {
            return Ok(());
        }
        Err(sandboxd_proto::Reason::Setup
            .because(format!("the controller is too old to {action}"))
            .hint("upgrade it, and restart it with `sandboxctl stop`"))
    }

    /// Makes this client's requests part of the caller's trace.
    pub(crate) fn with_traceparent(mut self, traceparent: &str) -> Result<Self> {
        self.channel = self.channel.with_header("traceparent", traceparent)?;
        Ok(self)
    }

    pub fn is_closed(&self) -> bool {
        self.channel.is_closed()
    }

    pub fn controller(&self) -> ControllerServiceClient<Channel> {
        ControllerServiceClient::new(self.channel.clone())
    }

    pub fn sandboxes(&self) -> SandboxServiceClient<Channel> {
        SandboxServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE)
    }

    pub fn tools(&self) -> ToolServiceClient<Channel> {
        ToolServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE)
    }

    pub fn approvals(&self) -> ApprovalServiceClient<Channel> {
        ApprovalServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE)
    }

    pub fn agents(&self) -> AgentServiceClient<Channel> {
        AgentServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE)
    }

    pub fn artifacts(&self) -> ArtifactServiceClient<Channel> {
        ArtifactServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE)
    }

    pub fn builds(&self) -> BuildServiceClient<Channel> {
        BuildServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE)
    }

    pub fn history(&self) -> HistoryServiceClient<Channel> {
        HistoryServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE)
    }

    pub fn secrets(&self) -> SecretServiceClient<Channel> {
        SecretServiceClient::new(self.channel.clone())
    }

    pub fn repositories(&self) -> RepositoryServiceClient<Channel> {
        RepositoryServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE)
    }

    pub fn images(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE)
    }

    pub fn snapshots(&self) -> SnapshotServiceClient<Channel> {
        SnapshotServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE)
    }

    pub fn tokens(&self) -> TokenServiceClient<Channel> {
        TokenServiceClient::new(self.channel.clone())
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
        let _ = writeln!(io::stderr(), "warning: {}", text::sanitize(warning));
    });
}
