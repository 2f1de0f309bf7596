//! Streamable HTTP. Each request acts as the caller whose token it brought, whatever session it names.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::{Request, Response, request::Parts};
use hyper::body::Incoming;
use rmcp::transport::streamable_http_server::{
    StreamableHttpServerConfig, StreamableHttpService, session::local::LocalSessionManager,
};
use sandboxd_proto::{
    Reason, Result,
    controller::{ListToolsRequest, Tool},
    transport::MAX_REQUEST,
};
use tokio::sync::watch;
use tonic::body::Body;

use super::{Context, PATIENCE, Server, Source};
use crate::client::Client;

/// Among a request's extensions: connects as its caller.
#[derive(Clone)]
pub(crate) struct Dial(pub Arc<dyn Fn() -> BoxFuture<'static, Result<Client>> + Send + Sync>);

pub(crate) struct Http(StreamableHttpService<Server, LocalSessionManager>);

impl Http {
    pub(crate) fn new() -> Self {
        let server = Server { source: Arc::new(ByToken), patience: PATIENCE, calls: Default::default() };
        // A name that was made to lead here brings no token.
        let config =
            StreamableHttpServerConfig::default().disable_allowed_hosts().with_max_request_body_bytes(MAX_REQUEST);
        Self(StreamableHttpService::new(move || Ok(server.clone()), Arc::default(), config))
    }

    pub(crate) async fn answer(&self, request: Request<Incoming>) -> Response<Body> {
        self.0.handle(request).await.map(Body::new)
    }
}

/// A caller need not name its sandbox.
struct ByToken;

#[tonic::async_trait]
impl Source for ByToken {
    async fn connect(&self, context: &Context) -> Result<Client> {
        let dial = context.extensions.get::<Parts>().and_then(|parts| parts.extensions.get::<Dial>());
        dial.ok_or_else(|| Reason::Internal.because("the request has no caller"))?.0().await
    }

    async fn tools(&self, client: &Client) -> Result<Vec<Tool>> {
        Ok(client.tools().list_tools(ListToolsRequest::default()).await?.into_inner().tools)
    }

    async fn sandbox(&self, _: &Client, _: watch::Sender<String>) -> Result<String> {
        Ok(String::new())
    }
}
