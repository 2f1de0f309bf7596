//! A connection to a sandbox's daemon. All that comes back on it is untrusted, and no call has a deadline of its own.

use std::{path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use sandboxctl_policy::Places;
use sandboxd_proto::{
    PROTOCOL_VERSION, Reason, Result,
    daemon::{
        CarryRequest, FreezeRequest, HelloRequest, HelloResponse, ListOwnFilesRequest,
        ListOwnFilesResponse, ListProcessesRequest, ListProcessesResponse, ListRequest,
        ListResponse, ReadRequest, SendRequest, SendResponse, SetDeadlineRequest, SetRulesRequest,
        Target, WriteRequest, WriteResponse, archive_service_client::ArchiveServiceClient,
        carry_request::Step, daemon_service_client::DaemonServiceClient,
        file_service_client::FileServiceClient, guard_service_client::GuardServiceClient,
        language_service_client::LanguageServiceClient,
        notebook_service_client::NotebookServiceClient,
        process_service_client::ProcessServiceClient, repo_service_client::RepoServiceClient,
        search_service_client::SearchServiceClient, tunnel_service_client::TunnelServiceClient,
    },
    pipe::{self, Pipe},
    transport::{CHUNK, Channel},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::OwnedSemaphorePermit,
};
use tokio_util::sync::CancellationToken;
use tonic::{Response, Status, Streaming};

/// Room for about 200,000 refs.
const MAX_REFS: usize = 16 << 20;
/// Room for the longest answer of a language server. Empty findings take eighty times their size once decoded.
const MAX_FINDINGS: usize = 2 << 20;
/// Room for the processes of a sandbox, and for the paths that a patch leaves out.
const MAX_LIST: usize = 1 << 20;
const GREETING: Duration = Duration::from_secs(15);
/// A daemon sends listings, search results and tunnelled bytes in messages far smaller than this.
const MAX_PIECE: usize = 512 * 1024;

#[derive(Clone)]
pub struct Daemon {
    channel: Channel,
    pub facts: Arc<HelloResponse>,
    /// For a stream that can drop while the daemon lives. It is cancelled then.
    pub(super) cut: Option<CancellationToken>,
    /// The other spelling of the workspace, which path rules also match.
    pub(super) workspace_alias: Option<Arc<Path>>,
}

impl Daemon {
    pub(super) async fn greet(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> Result<Self> {
        Self::greet_on(Channel::open(stream).await?).await
    }

    pub(super) async fn greet_on(channel: Channel) -> Result<Self> {
        let unknown = Self {
            channel,
            facts: Arc::default(),
            cut: None,
            workspace_alias: None,
        };
        let facts = unknown.hello(false).await?;
        if facts.protocol_version != PROTOCOL_VERSION {
            let theirs = facts.protocol_version;
            return Err(Reason::Setup
                .because(format!(
                    "the sandbox's daemon speaks protocol {theirs}, and this controller {PROTOCOL_VERSION}"
                ))
                .hint("use a daemon and a controller of the same release"));
        }
        Ok(Self {
            facts: Arc::new(facts),
            ..unknown
        })
    }

    pub(super) fn ending_with(self, cut: CancellationToken) -> Self {
        Self {
            cut: Some(cut),
            ..self
        }
    }

    /// With `strict`, a working directory or a shell that cannot be used is a failure.
    pub(super) async fn hello(&self, strict: bool) -> Result<HelloResponse> {
        promptly(self.itself().hello(HelloRequest { strict })).await
    }

    pub(super) async fn set_deadline(&self, after_ms: Option<u64>) -> Result<()> {
        promptly(self.itself().set_deadline(SetDeadlineRequest { after_ms }))
            .await
            .map(drop)
    }

    pub(super) async fn freeze(&self, request: FreezeRequest) -> Result<()> {
        promptly(self.itself().freeze(request)).await.map(drop)
    }

    pub(super) async fn set_guard_rules(&self, rules: SetRulesRequest) -> Result<()> {
        promptly(GuardServiceClient::new(self.channel.clone()).set_rules(rules))
            .await
            .map(drop)
    }

    pub(super) async fn list_own_files(&self) -> Result<ListOwnFilesResponse> {
        let mut guard =
            GuardServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_PIECE);
        promptly(guard.list_own_files(ListOwnFilesRequest {})).await
    }

    fn itself(&self) -> DaemonServiceClient<Channel> {
        DaemonServiceClient::new(self.channel.clone())
    }

    pub(super) fn is_connected(&self) -> bool {
        !self.channel.is_closed()
    }

    pub fn places(&self) -> Places {
        let HelloResponse {
            workspace,
            workdir,
            home,
            ..
        } = &*self.facts;
        Places {
            workspace: workspace.into(),
            workspace_alias: self.workspace_alias.as_deref().map(Path::to_owned),
            workdir: workdir.into(),
            home: home.into(),
            mount_rules: None,
        }
    }

    pub fn processes(&self) -> ProcessServiceClient<Channel> {
        ProcessServiceClient::new(self.channel.clone())
    }

    pub fn files(&self) -> FileServiceClient<Channel> {
        FileServiceClient::new(self.channel.clone())
    }

    pub async fn list(&self, path: String) -> Result<Response<Streaming<ListResponse>>, Status> {
        self.files()
            .max_decoding_message_size(MAX_PIECE)
            .list(ListRequest { path })
            .await
    }

    /// A whole file, of up to `limit` bytes.
    pub async fn read_file(&self, path: &str, limit: usize) -> Result<Vec<u8>> {
        let (mut pieces, mut content) = (
            self.files()
                .read(ReadRequest { path: path.into() })
                .await?
                .into_inner(),
            Vec::new(),
        );
        while let Some(piece) = pieces.message().await? {
            content.extend_from_slice(&piece.data);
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
        let size = content.len();
        let data = (0..size)
            .step_by(CHUNK)
            .map(|start| Step::Data(content.slice(start..size.min(start + CHUNK))));
        let steps = [Step::Target(target)]
            .into_iter()
            .chain(data)
            .chain([Step::Commit(true)]);
        let steps = Vec::from_iter(steps.map(|step| WriteRequest { step: Some(step) }));
        Ok(self
            .files()
            .write(tokio_stream::iter(steps))
            .await?
            .into_inner())
    }

    pub async fn list_processes(&self) -> Result<Response<ListProcessesResponse>, Status> {
        self.processes()
            .max_decoding_message_size(MAX_LIST)
            .list_processes(ListProcessesRequest {})
            .await
    }

    pub async fn send(
        &self,
        request: SendRequest,
    ) -> Result<Response<Streaming<SendResponse>>, Status> {
        self.repos()
            .max_decoding_message_size(MAX_LIST)
            .send(request)
            .await
    }

    pub fn notebooks(&self) -> NotebookServiceClient<Channel> {
        NotebookServiceClient::new(self.channel.clone())
    }

    pub fn languages(&self) -> LanguageServiceClient<Channel> {
        LanguageServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_FINDINGS)
    }

    pub fn archives(&self) -> ArchiveServiceClient<Channel> {
        ArchiveServiceClient::new(self.channel.clone())
    }

    pub fn repos(&self) -> RepoServiceClient<Channel> {
        RepoServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_REFS)
    }

    pub(super) fn tunnels(&self) -> TunnelServiceClient<Channel> {
        TunnelServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_PIECE)
    }

    /// A connection on the sandbox's loopback. It holds `place` for as long as it holds any memory.
    pub async fn carry(&self, target: Step, place: Option<OwnedSemaphorePermit>) -> Result<Pipe> {
        /// Keeps `place` for as long as the stream lives.
        fn holding<S: Stream, T>(stream: S, place: T) -> impl Stream<Item = S::Item> {
            stream.inspect(move |_| {
                let _held = &place;
            })
        }
        let ((sender, outgoing), place) = (pipe::outgoing(), Arc::new(place));
        let steps = futures_util::stream::iter([target])
            .chain(outgoing.map(Step::Data))
            .map(|step| CarryRequest { step: Some(step) });
        let replies = self
            .tunnels()
            .carry(holding(steps, place.clone()))
            .await?
            .into_inner();
        Ok(Pipe::of_client(
            sender,
            holding(replies, place).map(|reply| Some(reply.ok()?.data)),
        ))
    }

    pub fn search(&self) -> SearchServiceClient<Channel> {
        SearchServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_PIECE)
    }
}

async fn promptly<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    let silent = |_| Reason::TimedOut.because("the sandbox's daemon does not answer");
    Ok(tokio::time::timeout(GREETING, call)
        .await
        .map_err(silent)??
        .into_inner())
}
