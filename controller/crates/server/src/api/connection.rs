//! One client's connection: who each request is from, and whether it is for gRPC, MCP or the metrics.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderMap, Request, Response, StatusCode, header, request::Parts};
use hyper::body::Incoming;
use sandboxctl_core::{service::Service, tokens::Grant};
use sandboxctl_host::{
    http_server, lock,
    principal::{Principal, Role, TraceParent},
};
use sandboxd_proto::{Failure, Reason, Result, transport, unauthenticated::AuthState};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{body::Body, codegen::Service as _, service::Routes};

use super::{
    access,
    handlers::{self, Api},
};
use crate::{client::Client, mcp};

/// What all connections share.
pub(super) struct Server {
    service: Service,
    routes: Routes,
    mcp: mcp::HttpService,
    /// Cancelled to close every connection.
    pub closing: CancellationToken,
    pub connections: TaskTracker,
}

/// Who is at the other end of a connection.
pub(super) enum Peer {
    /// A process on the private socket, or a client in this process.
    Known(Principal),
    /// A TCP client, which must send a token with each request.
    Remote(AuthState),
}

struct Connection {
    server: Arc<Server>,
    peer: Peer,
    /// Cancelled to close the connection.
    closing: CancellationToken,
    /// The IDs of the tokens that the connection has used.
    tokens: Mutex<HashSet<String>>,
}

impl Server {
    pub(super) fn new(api: Api) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            service: api.service.clone(),
            routes: handlers::routes(api)?,
            mcp: mcp::HttpService::new()?,
            closing: CancellationToken::new(),
            connections: TaskTracker::new(),
        }))
    }

    /// Serves until the peer goes away, a token that it used ends, or the server closes.
    pub(super) fn serve(
        self: Arc<Self>,
        stream: impl transport::ByteStream,
        peer: Peer,
    ) -> BoxFuture<'static, ()> {
        let closing = self.closing.child_token();
        let tracked = self.connections.token();
        let is_remote = matches!(peer, Peer::Remote(_));
        let connection = Arc::new(Connection {
            server: self,
            peer,
            closing: closing.clone(),
            tokens: Mutex::default(),
        });
        let handler = Box::new(move |request| connection.clone().handle(request).boxed());
        let serving = http_server::serve(Box::new(stream), is_remote, handler, closing.clone());
        Box::pin(async move {
            let _tracked = tracked;
            let _cancel_on_end = closing.drop_guard();
            serving.await;
        })
    }

    /// Connects a client in this process, which can do just what `principal` can.
    fn dial(self: Arc<Self>, principal: Principal) -> BoxFuture<'static, Result<Client>> {
        let (client_end, server_end) = tokio::io::duplex(transport::CHUNK);
        tokio::spawn(self.serve(server_end, Peer::Known(principal)));
        Box::pin(async { Client::handshake(transport::Channel::open(client_end).await?).await })
    }

    async fn handle_grpc(
        &self,
        principal: Principal,
        mut request: Request<Incoming>,
    ) -> Response<Body> {
        let role = principal.role;
        request.extensions_mut().insert(principal);
        let Ok(mut response) = self.routes.clone().call(request).await;
        if let Some(warning) = self.service.history_warning(role)
            && let Ok(warning) = header::HeaderValue::try_from(warning)
        {
            response
                .headers_mut()
                .insert(transport::WARNING_HEADER, warning);
        }
        response
    }

    async fn handle_mcp(
        self: &Arc<Self>,
        mut principal: Principal,
        mut request: Request<Incoming>,
    ) -> Response<Body> {
        // Only browsers send `Origin`, and no page may call tools, whatever token it has obtained.
        if request.headers().contains_key(header::ORIGIN) {
            return error_response(
                &Reason::PermissionDenied.because("requests from web pages are not served"),
            );
        }
        if principal.role != Role::Caller {
            let failure = Reason::PermissionDenied
                .because("MCP takes a caller's token, which names its sandbox")
                .hint("make one with `sandboxctl token create --role caller --sandbox ID`");
            return error_response(&failure);
        }
        let grant = match self
            .service
            .authenticate(bearer_token(request.headers()).unwrap_or_default())
        {
            Ok(grant) => grant,
            Err(failure) => return error_response(&failure),
        };
        principal.relays_answers = true;
        let server = self.clone();
        let dial = mcp::CallerConnector(Arc::new(move || server.clone().dial(principal.clone())));
        request.extensions_mut().insert(dial);
        self.mcp.handle(&grant, request).await
    }
}

impl Connection {
    async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        let (parts, body) = request.into_parts();
        let content_type = header_text(&parts, header::CONTENT_TYPE.as_str());
        let is_grpc =
            content_type.is_some_and(|content_type| content_type.starts_with("application/grpc"));
        let principal = match self.admit(&parts) {
            Ok(principal) => principal,
            Err(rejection) if is_grpc => return rejection.into_status().into_http(),
            Err(rejection) => return error_response(&rejection.into_failure()),
        };
        let request = Request::from_parts(parts, body);
        if is_grpc {
            return self.server.handle_grpc(principal, request).await;
        }
        match request.uri().path() {
            access::METRICS_PATH => match self.server.service.metrics(&principal).await {
                Ok(metrics) => text_response(StatusCode::OK, metrics),
                Err(failure) => error_response(&failure),
            },
            access::MCP_PATH => self.server.handle_mcp(principal, request).await,
            _ => text_response(
                StatusCode::NOT_FOUND,
                "This address serves gRPC, /mcp and /metrics.\n".into(),
            ),
        }
    }

    /// Returns who a request is from, if they may make it.
    fn admit(&self, parts: &Parts) -> Result<Principal, access::Rejection> {
        let mut principal = self.authenticate(parts)?;
        if let Some(team) = parts.headers.get("sandboxctl-team") {
            principal = principal.for_team(&String::from_utf8_lossy(team.as_bytes()))?;
        }
        if let Some(trace) = header_text(parts, "traceparent").and_then(TraceParent::parse) {
            principal.trace = Some(trace);
        }
        access::check(&self.server.service, &principal, parts.uri.path())?;
        Ok(principal)
    }

    fn authenticate(&self, parts: &Parts) -> Result<Principal> {
        let standing = match &self.peer {
            Peer::Known(principal) => return Ok(principal.clone()),
            Peer::Remote(standing) => standing,
        };
        if parts.uri.path() == access::HEALTH_PATH && standing.record_request(false) {
            return Ok(Principal::default());
        }
        let secret = bearer_token(&parts.headers).unwrap_or_default();
        let grant = self.server.service.authenticate(secret);
        standing.record_request(grant.is_ok());
        let grant = grant?;
        self.close_when_ended(&grant);
        Ok(grant.principal.clone())
    }

    /// Closes the connection when the token ends, because a stream that a token has opened must not outlast it.
    fn close_when_ended(&self, grant: &Arc<Grant>) {
        let Some(token_id) = grant.principal.token.clone() else {
            return;
        };
        let is_first_use = lock(&self.tokens).insert(token_id);
        if !is_first_use {
            return;
        }
        let closing = self.closing.clone();
        let grant = grant.clone();
        tokio::spawn(async move {
            closing.run_until_cancelled(grant.ended()).await;
            closing.cancel();
        });
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, secret) = headers
        .get(header::AUTHORIZATION)?
        .to_str()
        .ok()?
        .split_once(' ')?;
    scheme
        .eq_ignore_ascii_case("bearer")
        .then_some(secret.trim())
}

fn header_text<'a>(parts: &'a Parts, name: &str) -> Option<&'a str> {
    parts.headers.get(name)?.to_str().ok()
}

fn error_response(failure: &Failure) -> Response<Body> {
    let status = match failure.reason {
        Reason::Unauthorized => StatusCode::UNAUTHORIZED,
        Reason::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::FORBIDDEN,
    };
    let mut response = text_response(status, format!("{failure}\n"));
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(
            header::WWW_AUTHENTICATE,
            header::HeaderValue::from_static("Bearer"),
        );
    }
    response
}

fn text_response(status: StatusCode, text: String) -> Response<Body> {
    let mut response = Response::new(Body::new(text));
    *response.status_mut() = status;
    response.headers_mut().insert(
        header::CONTENT_TYPE,
        header::HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"),
    );
    response
}
