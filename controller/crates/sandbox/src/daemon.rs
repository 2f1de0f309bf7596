//! A connection to a sandbox's daemon. All that comes back on it is untrusted, and no call has a deadline of its own.

use std::{path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use sandboxctl_policy::SandboxPaths;
use sandboxd_proto::{
    PROTOCOL_VERSION, Reason, Result,
    daemon::{
        CarryRequest, FreezeRequest, FreezeResponse, GetUsageRequest, HelloRequest, HelloResponse,
        ListOwnFilesRequest, ListOwnFilesResponse, ListProcessesRequest, ListProcessesResponse,
        ListRequest, ListResponse, MeasureDiskRequest, ReadRequest, SendRequest, SendResponse,
        SetDeadlineRequest, SetRulesRequest, Target, WriteRequest, WriteResponse,
        archive_service_client::ArchiveServiceClient, carry_request::Step,
        daemon_service_client::DaemonServiceClient, file_service_client::FileServiceClient,
        guard_service_client::GuardServiceClient, language_service_client::LanguageServiceClient,
        notebook_service_client::NotebookServiceClient,
        process_service_client::ProcessServiceClient, repo_service_client::RepoServiceClient,
        search_service_client::SearchServiceClient, tunnel_service_client::TunnelServiceClient,
    },
    pipe::{self, Pipe},
    transport::{CHUNK, Channel},
    usage::ResourceUsage,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::OwnedSemaphorePermit,
};
use tokio_util::sync::CancellationToken;
use tonic::{Response, Status, Streaming};

use crate::with_daemon_timeout;

/// Room for about 200,000 refs.
const MAX_REFS_BYTES: usize = 16 << 20;
/// Room for the longest answer of a language server. Empty findings take eighty times their size once decoded.
const MAX_FINDINGS_BYTES: usize = 2 << 20;
/// Room for the processes of a sandbox, and for the paths that a patch leaves out.
const MAX_LIST_BYTES: usize = 1 << 20;
/// Room for a few numbers. Every daemon is asked for them at once.
const MAX_USAGE_BYTES: usize = 1024;
const CONTROL_TIMEOUT: Duration = Duration::from_secs(15);
/// A daemon sends listings, search results and tunnelled bytes in messages far smaller than this.
const MAX_CHUNK_BYTES: usize = 512 * 1024;

#[derive(Clone)]
pub struct Daemon {
    channel: Channel,
    pub facts: Arc<HelloResponse>,
    /// Set if the stream can drop while the daemon lives. Fires when it does.
    pub(crate) stream_closed: Option<CancellationToken>,
    /// The other spelling of the workspace, which path rules also match.
    pub(crate) workspace_alias: Option<Arc<Path>>,
}

impl Daemon {
    /// Opens gRPC on a stream to a daemon, and checks that both sides speak the same protocol.
    pub async fn handshake(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> Result<Self> {
        Self::handshake_on(Channel::open(stream).await?).await
    }

    pub(crate) async fn handshake_on(channel: Channel) -> Result<Self> {
        let mut daemon = Self {
            channel,
            facts: Arc::default(),
            stream_closed: None,
            workspace_alias: None,
        };
        let facts = daemon.ping().await?;
        let version = facts.protocol_version;
        if version != PROTOCOL_VERSION {
            return Err(Reason::Setup
            .because(format!("the sandbox's daemon speaks protocol {version}, and this controller {PROTOCOL_VERSION}"))
            .hint("use a daemon and a controller of the same release"));
        }
        daemon.facts = Arc::new(facts);
        Ok(daemon)
    }

    /// Marks the stream as one that can drop while the daemon lives. The backend fires `closed` when it does.
    pub fn with_close_signal(self, closed: CancellationToken) -> Self {
        Self {
            stream_closed: Some(closed),
            ..self
        }
    }

    pub(crate) async fn ping(&self) -> Result<HelloResponse> {
        control_call(self.control().hello(HelloRequest { strict: false })).await
    }

    /// Fails if the sandbox's working directory or shell cannot be used.
    pub(crate) async fn check_setup(&self) -> Result<()> {
        control_call(self.control().hello(HelloRequest { strict: true })).await?;
        Ok(())
    }

    pub(crate) async fn set_deadline(&self, after_ms: Option<u64>) -> Result<()> {
        control_call(self.control().set_deadline(SetDeadlineRequest { after_ms })).await?;
        Ok(())
    }

    pub(crate) async fn set_frozen(&self, frozen: bool) -> Result<()> {
        control_call(self.control().freeze(FreezeRequest {
            frozen,
            brief: false,
        }))
        .await?;
        Ok(())
    }

    /// Freezes the sandbox's processes until they are thawed or, if `brief`, until the connection ends.
    pub(crate) async fn freeze(&self, brief: bool) -> Result<FreezeResponse> {
        let request = FreezeRequest {
            frozen: true,
            brief,
        };
        control_call(self.control().freeze(request)).await
    }

    pub(crate) async fn resource_usage(&self) -> Result<ResourceUsage> {
        let mut control = self.control().max_decoding_message_size(MAX_USAGE_BYTES);
        let response = control.get_usage(GetUsageRequest {}).await?;
        Ok(response.into_inner().into())
    }

    pub(crate) async fn disk_usage(&self, directories: Vec<String>) -> Result<u64> {
        let request = MeasureDiskRequest { directories };
        let mut control = self.control().max_decoding_message_size(MAX_USAGE_BYTES);
        let response = control.measure_disk(request).await?;
        Ok(response.into_inner().bytes)
    }

    pub(crate) async fn set_guard_rules(&self, rules: SetRulesRequest) -> Result<()> {
        control_call(GuardServiceClient::new(self.channel.clone()).set_rules(rules)).await?;
        Ok(())
    }

    pub(crate) async fn list_own_files(&self) -> Result<ListOwnFilesResponse> {
        let mut guard = GuardServiceClient::new(self.channel.clone())
            .max_decoding_message_size(MAX_CHUNK_BYTES);
        control_call(guard.list_own_files(ListOwnFilesRequest {})).await
    }

    fn control(&self) -> DaemonServiceClient<Channel> {
        DaemonServiceClient::new(self.channel.clone())
    }

    pub(crate) fn is_connected(&self) -> bool {
        !self.channel.is_closed()
    }

    pub fn sandbox_paths(&self) -> SandboxPaths {
        let HelloResponse {
            workspace,
            workdir,
            home,
            ..
        } = &*self.facts;
        SandboxPaths {
            workspace: workspace.into(),
            workspace_alias: self.workspace_alias.as_deref().map(Path::to_owned),
            workdir: workdir.into(),
            home: home.into(),
            ..SandboxPaths::default()
        }
    }

    pub fn processes(&self) -> ProcessServiceClient<Channel> {
        ProcessServiceClient::new(self.channel.clone())
    }

    pub fn files(&self) -> FileServiceClient<Channel> {
        FileServiceClient::new(self.channel.clone())
    }

    /// The file service, for calls whose messages hold many items. Those take far more memory decoded than encoded.
    pub fn files_with_small_messages(&self) -> FileServiceClient<Channel> {
        self.files().max_decoding_message_size(MAX_CHUNK_BYTES)
    }

    pub async fn list(&self, path: String) -> Result<Response<Streaming<ListResponse>>, Status> {
        let request = ListRequest {
            path,
            ..Default::default()
        };
        self.files_with_small_messages().list(request).await
    }

    /// Reads a whole file of up to `limit` bytes.
    pub async fn read_file(&self, path: &str, limit: usize) -> Result<Vec<u8>> {
        let request = ReadRequest {
            path: path.into(),
            ..Default::default()
        };
        let mut chunks = self.files().read(request).await?.into_inner();
        let mut content = Vec::new();
        while let Some(chunk) = chunks.message().await? {
            content.extend_from_slice(&chunk.data);
            if content.len() > limit {
                return Err(Reason::LimitExceeded
                    .because(format!("{path} is larger than {} MiB", limit >> 20)));
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(content)
    }

    pub async fn write_file(&self, target: Target, content: Bytes) -> Result<WriteResponse> {
        use sandboxd_proto::daemon::write_request::Step;
        let mut steps = vec![Step::Target(target)];
        for start in (0..content.len()).step_by(CHUNK) {
            let end = content.len().min(start + CHUNK);
            steps.push(Step::Data(content.slice(start..end)));
        }
        steps.push(Step::Commit(true));
        let steps = steps
            .into_iter()
            .map(|step| WriteRequest { step: Some(step) });
        Ok(self
            .files()
            .write(tokio_stream::iter(steps))
            .await?
            .into_inner())
    }

    pub async fn list_processes(&self) -> Result<Response<ListProcessesResponse>, Status> {
        self.processes()
            .max_decoding_message_size(MAX_LIST_BYTES)
            .list_processes(ListProcessesRequest {})
            .await
    }

    pub async fn send(
        &self,
        request: SendRequest,
    ) -> Result<Response<Streaming<SendResponse>>, Status> {
        self.repos()
            .max_decoding_message_size(MAX_LIST_BYTES)
            .send(request)
            .await
    }

    pub fn notebooks(&self) -> NotebookServiceClient<Channel> {
        NotebookServiceClient::new(self.channel.clone())
    }

    pub fn languages(&self) -> LanguageServiceClient<Channel> {
        LanguageServiceClient::new(self.channel.clone())
            .max_decoding_message_size(MAX_FINDINGS_BYTES)
    }

    pub fn archives(&self) -> ArchiveServiceClient<Channel> {
        ArchiveServiceClient::new(self.channel.clone())
    }

    pub fn repos(&self) -> RepoServiceClient<Channel> {
        RepoServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REFS_BYTES)
    }

    pub(crate) fn tunnels(&self) -> TunnelServiceClient<Channel> {
        TunnelServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_CHUNK_BYTES)
    }

    /// Opens a connection on the sandbox's loopback. The connection holds `permit` for as long as it holds any memory.
    pub async fn open_tunnel(
        &self,
        target: Step,
        permit: Option<OwnedSemaphorePermit>,
    ) -> Result<Pipe> {
        /// Keeps `permit` for as long as the stream lives.
        fn holding<S: Stream, T>(stream: S, permit: T) -> impl Stream<Item = S::Item> {
            stream.inspect(move |_| {
                let _held = &permit;
            })
        }
        let (sender, outgoing) = pipe::outgoing();
        let permit = Arc::new(permit);
        let steps = futures_util::stream::iter([target])
            .chain(outgoing.map(Step::Data))
            .map(|step| CarryRequest { step: Some(step) });
        let replies = self
            .tunnels()
            .carry(holding(steps, permit.clone()))
            .await?
            .into_inner();
        Ok(Pipe::for_client(
            sender,
            holding(replies, permit).map(|reply| Some(reply.ok()?.data)),
        ))
    }

    /// The tunnel calls that carry no data. Thousands of their messages can be held at once, so each must be small.
    pub(crate) fn tunnel_control(&self) -> TunnelServiceClient<Channel> {
        const MAX_MESSAGE_BYTES: usize = 4096;
        TunnelServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn search(&self) -> SearchServiceClient<Channel> {
        SearchServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_CHUNK_BYTES)
    }
}

/// Makes a call that a healthy daemon answers at once.
async fn control_call<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    let response = with_daemon_timeout(CONTROL_TIMEOUT, call).await??;
    Ok(response.into_inner())
}
