//! A connection to a sandbox's daemon. All that comes back on it is untrusted, and no call has a deadline of its own.

use std::{sync::Arc, time::Duration};

use sandboxd_proto::{
    PROTOCOL_VERSION, Reason, Result,
    daemon::{
        HelloRequest, HelloResponse, archive_service_client::ArchiveServiceClient,
        daemon_service_client::DaemonServiceClient, file_service_client::FileServiceClient,
        process_service_client::ProcessServiceClient, search_service_client::SearchServiceClient,
    },
    transport::Channel,
};
use tokio::io::{AsyncRead, AsyncWrite};

const GREETING: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Daemon {
    channel: Channel,
    pub facts: Arc<HelloResponse>,
}

impl Daemon {
    pub(super) async fn greet(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<Self> {
        let channel = Channel::open(stream).await?;
        let mut client = DaemonServiceClient::new(channel.clone());
        let silent = |_| Reason::TimedOut.because("the sandbox's daemon does not answer");
        let facts = tokio::time::timeout(GREETING, client.hello(HelloRequest {})).await.map_err(silent)??.into_inner();
        if facts.protocol_version != PROTOCOL_VERSION {
            let theirs = facts.protocol_version;
            return Err(Reason::Setup
                .because(format!(
                    "the sandbox's daemon speaks protocol {theirs}, and this controller {PROTOCOL_VERSION}"
                ))
                .hint("use a daemon and a controller of the same release"));
        }
        Ok(Self { channel, facts: Arc::new(facts) })
    }

    pub(super) fn is_connected(&self) -> bool {
        !self.channel.is_closed()
    }

    pub(crate) fn processes(&self) -> ProcessServiceClient<Channel> {
        ProcessServiceClient::new(self.channel.clone())
    }

    pub(crate) fn files(&self) -> FileServiceClient<Channel> {
        FileServiceClient::new(self.channel.clone())
    }

    pub(crate) fn archives(&self) -> ArchiveServiceClient<Channel> {
        ArchiveServiceClient::new(self.channel.clone())
    }

    pub(crate) fn search(&self) -> SearchServiceClient<Channel> {
        SearchServiceClient::new(self.channel.clone())
    }
}
