//! One connection to an MCP server, of either era of the protocol.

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
    service::{ClientLifecycleMode, ClientServiceExt, NotificationContext, RunningService},
    transport::{
        StreamableHttpClientTransport, async_rw::AsyncRwTransport,
        streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use sandboxctl_config::{HeaderSetting, ServiceUrl};
use sandboxctl_host::{
    lock,
    net::{Encoding, Guard},
};
use sandboxctl_sandbox::Running;
use sandboxd_proto::{Failure, Reason, Result, daemon::StartRequest};
use serde_json::Value;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::{calm::BoundedTransport, trouble};
use crate::{
    declared::{
        auth::{Access, Credential},
        build::Table,
        function,
        request::header_name,
    },
    tool::{ActionError, Clock, MAX_ANSWER, ProviderContext, mebibytes, with_timeout},
};

/// For connecting, and for listing.
pub(super) const TIMEOUT: Duration = Duration::from_secs(30);
/// Word of a change can be lost, so no list is trusted for longer.
const LIST_LIFE: Duration = Duration::from_secs(60);
const MAX_TOOLS: usize = 2000;
const MAX_LIST: usize = 16 << 20;

pub(super) enum Address {
    Url(Url, HeaderMap, Access),
    Command(StartRequest),
}

impl Address {
    pub(super) fn new(table: &Table<'_>) -> Result<Self> {
        let Some(url) = &table.declared.url else {
            return function::command(table).map(Self::Command);
        };
        let (origin, _) = url.split_once('?').unwrap_or((url, ""));
        let url = ServiceUrl::try_from(origin.to_owned())
            .and_then(|_| Url::parse(url).map_err(|_| "correct it"));
        let (url, access) = (
            url.map_err(|form| table.refuse("url", "has a wrong url", form))?,
            Access::new(table)?,
        );
        if access.is_in_query() {
            return Err(table.refuse(
                "auth",
                "puts its key in the query, which MCP forbids",
                "use a header",
            ));
        }
        let mut headers = HeaderMap::new();
        for (name, setting) in &table.declared.headers {
            if let HeaderSetting::Text(text) = setting {
                let value = text.parse().map_err(|_| {
                    table.refuse("headers", "has a line break in a header", "remove it")
                })?;
                headers.insert(header_name(table, "headers", name)?, value);
            }
        }
        Ok(Self::Url(url, headers, access))
    }

    pub(super) fn access(&self) -> Option<&Access> {
        if let Self::Url(.., access) = self {
            Some(access)
        } else {
            None
        }
    }
}

/// Holds whether the list has changed since it was last read.
#[derive(Clone, Default)]
struct Listener(Arc<AtomicBool>);

impl ClientHandler for Listener {
    fn get_info(&self) -> ClientConfig {
        ClientConfig::new(
            Default::default(),
            Implementation::new("sandboxctl", env!("CARGO_PKG_VERSION")),
        )
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.0.store(true, Ordering::Release);
    }
}

pub(super) struct Link {
    pub credential: Credential,
    service: RunningService<RoleClient, Listener>,
    listed: std::sync::Mutex<Instant>,
    is_broken: AtomicBool,
    program: Option<Running>,
    _listening: Option<AbortOnDropHandle<()>>,
}

impl Link {
    pub(super) async fn open(
        address: &Address,
        credential: Credential,
        services: &ProviderContext,
    ) -> Result<Self> {
        let (listener, mut program) = (Listener::default(), None);
        let eras = ClientLifecycleMode::Auto {
            preferred_versions: vec![ProtocolVersion::LATEST],
            legacy_version: None,
        };
        let connect = async {
            let service = match address {
                Address::Url(url, headers, _) => {
                    let (client, _) = services
                        .net()?
                        .request(
                            Method::POST,
                            url.clone(),
                            &Guard::TRUSTING,
                            Encoding::Decoded,
                        )?
                        .build_split();
                    let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
                    config.custom_headers = headers
                        .iter()
                        .chain(&credential.headers)
                        .map(|(name, value)| (name.clone(), value.clone()))
                        .collect();
                    (config.max_sse_event_size, config.max_json_response_size) =
                        (MAX_ANSWER, MAX_ANSWER);
                    listener
                        .clone()
                        .serve_with_lifecycle(
                            BoundedTransport::new(StreamableHttpClientTransport::with_client(
                                client, config,
                            )),
                            eras,
                        )
                        .await
                }
                Address::Command(request) => {
                    let absent = || {
                        Reason::Setup
                            .because("it runs in a sandbox, so only a sandbox can list its tools")
                    };
                    let sandbox = services.scope.sandbox().ok_or_else(absent)?;
                    let request = StartRequest {
                        init: sandbox.spec.machine.init.clone().unwrap_or_default(),
                        ..request.clone()
                    };
                    let (stream, running) = sandbox.daemon().await?.start(request).await?;
                    let ((output, input), _) = (tokio::io::split(stream), program.insert(running));
                    let transport = AsyncRwTransport::new_client(output, input)
                        .with_max_line_length(MAX_ANSWER);
                    listener
                        .clone()
                        .serve_with_lifecycle(BoundedTransport::new(transport), eras)
                        .await
                }
            };
            let service = service.map_err(|error| {
                trouble::of_start(&error, program.as_ref(), &credential).failure
            })?;
            let info = service.peer_info();
            let must_ask = info.is_some_and(|info| {
                info.protocol_version >= ProtocolVersion::NO_INITIALIZE
                    && info
                        .capabilities
                        .tools
                        .as_ref()
                        .is_some_and(|tools| tools.list_changed == Some(true))
            });
            let filter = SubscriptionFilter::builder().tools_list_changed().build();
            let news = if must_ask {
                service.listen(filter).await.ok()
            } else {
                None
            };
            Ok::<_, Failure>((service, news))
        };
        let (service, news) = with_timeout(Clock::Real, TIMEOUT, connect, silence).await?;
        let listening = news.map(|mut news| {
            AbortOnDropHandle::new(tokio::spawn(async move {
                while let Ok(Some(_)) = news.next().await {
                    listener.0.store(true, Ordering::Release);
                }
            }))
        });
        let is_broken = AtomicBool::new(false);
        Ok(Self {
            credential,
            service,
            listed: Instant::now().into(),
            is_broken,
            program,
            _listening: listening,
        })
    }

    pub(super) fn is_open(&self) -> bool {
        !self.service.is_transport_closed() && !self.is_broken.load(Ordering::Acquire)
    }

    /// Whether the last list still holds.
    pub(super) fn is_current(&self) -> bool {
        self.is_open()
            && !self.service.service().0.load(Ordering::Acquire)
            && lock(&self.listed).elapsed() < LIST_LIFE
    }

    pub(super) async fn list(&self) -> Result<Vec<Tool>> {
        self.service.service().0.store(false, Ordering::Release);
        *lock(&self.listed) = Instant::now();
        let pages = async {
            let (mut tools, mut cursor, mut bytes) = (Vec::new(), None, 0);
            loop {
                self.service.clear_response_cache().await;
                let page = self
                    .service
                    .list_tools(Some(PaginatedRequestParams::default().with_cursor(cursor)))
                    .await;
                let page = page.map_err(|error| self.explain(error).failure)?;
                bytes += serde_json::to_vec(&page.tools).unwrap_or_default().len();
                tools.extend(page.tools);
                if tools.len() > MAX_TOOLS || bytes > MAX_LIST {
                    return Err(Reason::LimitExceeded.because(format!(
                        "it lists more than {MAX_TOOLS} tools, or {}",
                        mebibytes(MAX_LIST as u64)
                    )));
                }
                cursor = page.next_cursor;
                if cursor.is_none() {
                    return Ok(tools);
                }
            }
        };
        with_timeout(Clock::Real, TIMEOUT, pages, silence).await
    }

    /// Dropping this tells the server to stop.
    pub(super) async fn call(
        &self,
        tool: &str,
        input: &Value,
    ) -> Result<CallToolResult, ActionError> {
        let request = CallToolRequestParams::new(tool.to_owned())
            .with_arguments(input.as_object().cloned().unwrap_or_default());
        let CallToolResponse::Complete(result) = self
            .service
            .call_tool_once(request)
            .await
            .map_err(|error| self.explain(error))?
        else {
            return Err(Reason::Rejected
                .because("the server wants input from a user, which a provider cannot ask for")
                .into());
        };
        let mut result = serde_json::to_value(result).unwrap_or_default();
        self.credential.hide_in_json(&mut result);
        Ok(serde_json::from_value(result)
            .map_err(|error| Reason::InvalidOutput.because(error.to_string()))?)
    }

    fn explain(&self, error: ServiceError) -> ActionError {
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
                tool_output: self.credential.hide_in_text(&error.message),
                ..failure.into()
            };
        }
        self.is_broken.store(true, Ordering::Release);
        match &error {
            ServiceError::TransportSend(error) => {
                trouble::of_transport(&*error.error, self.program.as_ref(), &self.credential)
            }
            other => trouble::of_transport(other, self.program.as_ref(), &self.credential),
        }
    }
}

fn silence() -> Failure {
    Reason::TimedOut
        .because("it did not answer in 30 seconds")
        .hint("try again later")
}
