//! One connection to an MCP server. Supports protocol versions with and without the `initialize` handshake.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use reqwest::{Method, header::HeaderMap};
use rmcp::{
    ClientHandler, RoleClient, ServiceError,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ClientConfig, Implementation,
        PaginatedRequestParams, ProtocolVersion, SubscriptionFilter, Tool,
    },
    service::{
        ClientInitializeError, ClientLifecycleMode, ClientServiceExt, NotificationContext,
        RunningService,
    },
    transport::{
        StreamableHttpClientTransport, Transport, async_rw::AsyncRwTransport,
        streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use sandboxctl_config::{HeaderSetting, ServiceUrl};
use sandboxctl_host::{
    lock,
    net::{Encoding, Guard},
};
use sandboxctl_sandbox::{Clock, RunningProgram, with_timeout};
use sandboxd_proto::{Failure, Reason, Result, daemon::StartRequest};
use serde_json::Value;
use tokio::{io::DuplexStream, time::Instant};
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::{errors, transport::BoundedTransport};
use crate::{
    declared::{
        auth::{Authenticator, Credential},
        build::ToolTable,
        function,
        request::header_name,
    },
    tool::{ActionError, MAX_ANSWER, ToolServices, mebibytes},
};

/// The timeout for connecting, and for listing tools.
pub(super) const TIMEOUT: Duration = Duration::from_secs(30);
/// How long a tool list is cached. The notification of a change can be lost.
const TOOL_LIST_TTL: Duration = Duration::from_secs(60);
const MAX_TOOLS: usize = 2000;
const MAX_TOOL_LIST_BYTES: usize = 16 << 20;

pub(super) enum Address {
    Url {
        url: Url,
        headers: HeaderMap,
        authenticator: Authenticator,
    },
    Command(StartRequest),
}

impl Address {
    pub(super) fn new(table: &ToolTable<'_>) -> Result<Self> {
        let Some(url) = &table.declared.url else {
            return function::command(table).map(Self::Command);
        };
        let invalid_url = |hint| table.setup_error("url", "has a wrong url", hint);
        let (without_query, _) = url.split_once('?').unwrap_or((url, ""));
        ServiceUrl::try_from(without_query.to_owned()).map_err(invalid_url)?;
        let url = Url::parse(url).map_err(|_| invalid_url("correct it"))?;
        let authenticator = Authenticator::new(table)?;
        if authenticator.is_in_query() {
            return Err(table.setup_error(
                "auth",
                "puts its key in the query, which MCP forbids",
                "use a header",
            ));
        }
        let mut headers = HeaderMap::new();
        for (name, setting) in &table.declared.headers {
            if let HeaderSetting::Text(text) = setting {
                let value = text.parse().map_err(|_| {
                    table.setup_error("headers", "has a line break in a header", "remove it")
                })?;
                headers.insert(header_name(table, "headers", name)?, value);
            }
        }
        Ok(Self::Url {
            url,
            headers,
            authenticator,
        })
    }

    pub(super) fn authenticator(&self) -> Option<&Authenticator> {
        match self {
            Self::Url { authenticator, .. } => Some(authenticator),
            Self::Command(_) => None,
        }
    }
}

/// Receives the server's notifications.
#[derive(Clone, Default)]
struct Listener {
    /// Whether the tool list has changed since it was last read.
    tools_changed: Arc<AtomicBool>,
}

impl ClientHandler for Listener {
    fn get_info(&self) -> ClientConfig {
        ClientConfig::new(
            Default::default(),
            Implementation::new("sandboxctl", env!("CARGO_PKG_VERSION")),
        )
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.tools_changed.store(true, Ordering::Release);
    }
}

type Service = RunningService<RoleClient, Listener>;

pub(super) struct Connection {
    pub credential: Credential,
    service: Service,
    listed_at: std::sync::Mutex<Instant>,
    is_broken: AtomicBool,
    /// The server's process, if it runs in the sandbox.
    program: Option<RunningProgram>,
    _subscription: Option<AbortOnDropHandle<()>>,
}

impl Connection {
    pub(super) async fn open(
        address: &Address,
        credential: Credential,
        services: &ToolServices,
    ) -> Result<Self> {
        let listener = Listener::default();
        let mut program = None;
        let connect = async {
            let handshake = match address {
                Address::Url { url, headers, .. } => {
                    let transport = http_transport(url, headers, &credential, services)?;
                    handshake(listener.clone(), transport).await
                }
                Address::Command(request) => {
                    let (stream, running) = start_server(request, services).await?;
                    program = Some(running);
                    let (output, input) = tokio::io::split(stream);
                    let transport = AsyncRwTransport::new_client(output, input)
                        .with_max_line_length(MAX_ANSWER);
                    handshake(listener.clone(), transport).await
                }
            };
            let service = handshake.map_err(|error| {
                errors::from_handshake(&error, program.as_ref(), &credential).failure
            })?;
            let mut notifications = None;
            if needs_subscription(&service) {
                let filter = SubscriptionFilter::builder().tools_list_changed().build();
                notifications = service.listen(filter).await.ok();
            }
            Ok::<_, Failure>((service, notifications))
        };
        let (service, notifications) =
            with_timeout(Clock::Real, TIMEOUT, connect, timed_out).await?;

        let mut subscription = None;
        if let Some(mut notifications) = notifications {
            let task = tokio::spawn(async move {
                while let Ok(Some(_)) = notifications.next().await {
                    listener.tools_changed.store(true, Ordering::Release);
                }
            });
            subscription = Some(AbortOnDropHandle::new(task));
        }
        Ok(Self {
            credential,
            service,
            listed_at: Instant::now().into(),
            is_broken: AtomicBool::new(false),
            program,
            _subscription: subscription,
        })
    }

    pub(super) fn is_open(&self) -> bool {
        !self.service.is_transport_closed() && !self.is_broken.load(Ordering::Acquire)
    }

    /// Whether the last tool list is still valid.
    pub(super) fn is_current(&self) -> bool {
        self.is_open()
            && !self.service.service().tools_changed.load(Ordering::Acquire)
            && lock(&self.listed_at).elapsed() < TOOL_LIST_TTL
    }

    pub(super) async fn list(&self) -> Result<Vec<Tool>> {
        self.service
            .service()
            .tools_changed
            .store(false, Ordering::Release);
        *lock(&self.listed_at) = Instant::now();
        let pages = async {
            let mut tools = Vec::new();
            let mut cursor = None;
            let mut bytes = 0;
            loop {
                self.service.clear_response_cache().await;
                let page = self
                    .service
                    .list_tools(Some(PaginatedRequestParams::default().with_cursor(cursor)))
                    .await;
                let page = page.map_err(|error| self.convert_error(error).failure)?;
                bytes += serde_json::to_vec(&page.tools).unwrap_or_default().len();
                tools.extend(page.tools);
                if tools.len() > MAX_TOOLS || bytes > MAX_TOOL_LIST_BYTES {
                    return Err(Reason::LimitExceeded.because(format!(
                        "it lists more than {MAX_TOOLS} tools, or {}",
                        mebibytes(MAX_TOOL_LIST_BYTES as u64)
                    )));
                }
                cursor = page.next_cursor;
                if cursor.is_none() {
                    return Ok(tools);
                }
            }
        };
        with_timeout(Clock::Real, TIMEOUT, pages, timed_out).await
    }

    /// Calls a tool. Dropping the future tells the server to cancel the call.
    pub(super) async fn call(
        &self,
        tool: &str,
        input: &Value,
    ) -> Result<CallToolResult, ActionError> {
        let request = CallToolRequestParams::new(tool.to_owned())
            .with_arguments(input.as_object().cloned().unwrap_or_default());
        let response = self
            .service
            .call_tool_once(request)
            .await
            .map_err(|error| self.convert_error(error))?;
        let CallToolResponse::Complete(result) = response else {
            return Err(Reason::Rejected
                .because("the server wants input from a user, which a provider cannot ask for")
                .into());
        };
        let mut result = serde_json::to_value(result).unwrap_or_default();
        self.credential.redact_json(&mut result);
        Ok(serde_json::from_value(result)
            .map_err(|error| Reason::InvalidOutput.because(error.to_string()))?)
    }

    /// Converts an error from rmcp. Anything but an error response from the server marks the connection as broken.
    fn convert_error(&self, error: ServiceError) -> ActionError {
        if let ServiceError::McpError(error) = &error {
            let reason = if error.code == rmcp::model::ErrorCode::INVALID_PARAMS {
                Reason::InvalidInput
            } else {
                Reason::ToolFailed
            };
            let failure = reason.because(format!(
                "the server refused the request, with code {}",
                error.code.0
            ));
            return ActionError {
                tool_output: self.credential.redact_text(&error.message),
                ..failure.into()
            };
        }
        self.is_broken.store(true, Ordering::Release);
        match &error {
            ServiceError::TransportSend(error) => {
                errors::from_transport(&*error.error, self.program.as_ref(), &self.credential)
            }
            other => errors::from_transport(other, self.program.as_ref(), &self.credential),
        }
    }
}

fn http_transport(
    url: &Url,
    headers: &HeaderMap,
    credential: &Credential,
    services: &ToolServices,
) -> Result<StreamableHttpClientTransport<reqwest::Client>> {
    let request = services.net()?.request(
        Method::POST,
        url.clone(),
        &Guard::TRUSTING,
        Encoding::Decoded,
    )?;
    let (client, _) = request.build_split();
    let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
    for (name, value) in headers.iter().chain(&credential.headers) {
        config.custom_headers.insert(name.clone(), value.clone());
    }
    config.max_sse_event_size = MAX_ANSWER;
    config.max_json_response_size = MAX_ANSWER;
    Ok(StreamableHttpClientTransport::with_client(client, config))
}

/// Starts a server in the sandbox. The stream is its standard input and output.
async fn start_server(
    request: &StartRequest,
    services: &ToolServices,
) -> Result<(DuplexStream, RunningProgram)> {
    let Some(sandbox) = services.scope.sandbox() else {
        return Err(
            Reason::Setup.because("it runs in a sandbox, so only a sandbox can list its tools")
        );
    };
    let request = StartRequest {
        init: sandbox.spec.machine.init.clone().unwrap_or_default(),
        ..request.clone()
    };
    sandbox.daemon().await?.start(request).await
}

async fn handshake(
    listener: Listener,
    transport: impl Transport<RoleClient> + 'static,
) -> Result<Service, Box<ClientInitializeError>> {
    let lifecycle = ClientLifecycleMode::Auto {
        preferred_versions: vec![ProtocolVersion::LATEST],
        legacy_version: None,
    };
    listener
        .serve_with_lifecycle(BoundedTransport::new(transport), lifecycle)
        .await
        .map_err(Box::new)
}

/// Whether the server reports changes to its tool list only to subscribers, as it does in versions without
/// `initialize`.
fn needs_subscription(service: &Service) -> bool {
    let Some(info) = service.peer_info() else {
        return false;
    };
    let Some(tools) = &info.capabilities.tools else {
        return false;
    };
    info.protocol_version >= ProtocolVersion::NO_INITIALIZE && tools.list_changed == Some(true)
}

fn timed_out() -> Failure {
    Reason::TimedOut
        .because("it did not answer in 30 seconds")
        .hint("try again later")
}
