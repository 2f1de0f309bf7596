//! Streamable HTTP. Each request acts as the caller whose token it brought, and finds only that token's sessions.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::{HeaderMap, Method, Request, Response, StatusCode, request::Parts};
use hyper::body::Incoming;
use rmcp::transport::streamable_http_server::{
    StreamableHttpServerConfig, StreamableHttpService, session::local::LocalSessionManager,
};
use sandboxctl_host::stamp;
use sandboxd_proto::{
    Reason, Result,
    controller::{ListToolsRequest, Tool, View},
    transport::MAX_REQUEST,
};
use sha2::{Digest, Sha256};
use tokio::sync::watch;
use tonic::body::Body;

use super::{Context, Server, Source, TIMEOUT};
use crate::client::Client;

/// Among a request's extensions: connects as its caller.
#[derive(Clone)]
pub struct Dial(pub Arc<dyn Fn() -> BoxFuture<'static, Result<Client>> + Send + Sync>);

const SESSION: &str = "mcp-session-id";

pub struct Http {
    service: StreamableHttpService<Server, LocalSessionManager>,
    /// Seals each session's ID to its token.
    secret: String,
}

impl Http {
    pub fn new() -> Result<Self> {
        let server = Server {
            source: Arc::new(ByToken),
            patience: TIMEOUT,
            calls: Default::default(),
        };
        // A name that was made to lead here brings no token.
        let config = StreamableHttpServerConfig::default()
            .disable_allowed_hosts()
            .with_max_request_body_bytes(MAX_REQUEST);
        Ok(Self {
            service: StreamableHttpService::new(move || Ok(server.clone()), Arc::default(), config),
            secret: stamp::new_id(32)?,
        })
    }

    pub async fn answer(&self, token: &str, mut request: Request<Incoming>) -> Response<Body> {
        let seal = |id: &str| {
            format!(
                "{id}.{}",
                hex::encode(&Sha256::digest(format!("{} {token} {id}", self.secret))[..16])
            )
        };
        // One that is not theirs becomes one that nobody has.
        rewrite_session(request.headers_mut(), |given| {
            given
                .split_once('.')
                .filter(|(id, _)| seal(id) == given)
                .map_or("none", |(id, _)| id)
                .into()
        });
        let is_farewell = request.method() == Method::DELETE;
        let mut response = self.service.handle(request).await.map(Body::new);
        // The official client takes the library's 202 for a failure.
        if is_farewell && response.status().is_success() {
            *response.status_mut() = StatusCode::NO_CONTENT;
        }
        rewrite_session(response.headers_mut(), seal);
        response
    }
}

fn rewrite_session(headers: &mut HeaderMap, rewrite: impl Fn(&str) -> String) {
    if let Some(new) = headers
        .remove(SESSION)
        .and_then(|old| rewrite(old.to_str().ok()?).parse().ok())
    {
        headers.insert(SESSION, new);
    }
}

/// A caller need not name its sandbox.
struct ByToken;

#[tonic::async_trait]
impl Source for ByToken {
    async fn connect(&self, context: &Context) -> Result<Client> {
        let dial = context
            .extensions
            .get::<Parts>()
            .and_then(|parts| parts.extensions.get::<Dial>());
        dial.ok_or_else(|| Reason::Internal.because("the request has no caller"))?
            .0()
        .await
    }

    async fn tools(&self, client: &Client) -> Result<Vec<Tool>> {
        Ok(client
            .tools()
            .list_tools(ListToolsRequest {
                view: View::Fixed.into(),
                ..Default::default()
            })
            .await?
            .into_inner()
            .tools)
    }

    async fn sandbox(&self, _: &Client, _: watch::Sender<String>) -> Result<String> {
        Ok(String::new())
    }
}
