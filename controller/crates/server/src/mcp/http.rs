//! The Streamable HTTP transport. Each request acts as the caller whose token it carries, and can use only the sessions
//! of that token.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex},
};

use futures_util::future::BoxFuture;
use http::{HeaderMap, Method, Request, Response, StatusCode, request::Parts};
use hyper::body::Incoming;
use rmcp::transport::streamable_http_server::{
    StreamableHttpServerConfig, StreamableHttpService,
    session::{SessionId, SessionManager, local::LocalSessionManager},
};
use sandboxctl_core::tokens::Grant;
use sandboxctl_host::{id::new_id, lock};
use sandboxd_proto::{
    Reason, Result,
    controller::{ListToolsRequest, Tool, View},
    transport::MAX_REQUEST,
};
use sha2::{Digest, Sha256};
use tokio::sync::watch;
use tonic::body::Body;

use super::{Context, DEFAULT_RESPONSE_TIMEOUT, SandboxSource, Server};
use crate::client::Client;

/// A request extension that connects to the controller as the request's caller.
#[derive(Clone)]
pub(crate) struct CallerConnector(
    pub Arc<dyn Fn() -> BoxFuture<'static, Result<Client>> + Send + Sync>,
);

const SESSION_HEADER: &str = "mcp-session-id";
/// A session ID that is never issued.
const UNKNOWN_SESSION: &str = "none";
const MAX_SESSIONS_PER_TOKEN: usize = 256;

pub(crate) struct HttpService {
    service: StreamableHttpService<Server, LocalSessionManager>,
    /// The key that binds each session ID to a token.
    signing_key: String,
    sessions: Arc<LocalSessionManager>,
    /// The open sessions of each token, by its ID, least recently used first.
    sessions_by_token: Arc<Mutex<HashMap<String, VecDeque<SessionId>>>>,
}

impl HttpService {
    pub(crate) fn new() -> Result<Self> {
        let server = Server {
            source: Arc::new(TokenSandbox),
            response_timeout: DEFAULT_RESPONSE_TIMEOUT,
            calls: Default::default(),
        };
        // The `Host` check guards against DNS rebinding, and such a request has no token anyway.
        let config = StreamableHttpServerConfig::default()
            .disable_allowed_hosts()
            .with_max_request_body_bytes(MAX_REQUEST);
        let mut sessions = LocalSessionManager::default();
        // A session lasts as long as its token.
        sessions.session_config.keep_alive = None;
        let sessions = Arc::new(sessions);
        Ok(Self {
            service: StreamableHttpService::new(
                move || Ok(server.clone()),
                sessions.clone(),
                config,
            ),
            signing_key: new_id(32)?,
            sessions,
            sessions_by_token: Arc::default(),
        })
    }

    /// Handles a request that was authenticated with `grant`.
    pub(crate) async fn handle(
        &self,
        grant: &Arc<Grant>,
        mut request: Request<Incoming>,
    ) -> Response<Body> {
        let token = grant.principal.token.as_deref().unwrap_or_default();
        rewrite_session_id(request.headers_mut(), |signed| self.verify(token, signed));
        let used = session_id(request.headers());
        let is_delete = request.method() == Method::DELETE;
        let mut response = self.service.handle(request).await.map(Body::new);
        if response.status().is_success()
            && let Some(session) = used.or_else(|| session_id(response.headers()))
        {
            self.track(grant, session, !is_delete).await;
        }
        // rmcp responds with 202, which the official client treats as a failure.
        if is_delete && response.status().is_success() {
            *response.status_mut() = StatusCode::NO_CONTENT;
        }
        rewrite_session_id(response.headers_mut(), |id| self.sign(token, id));
        response
    }

    /// Records the use of a session. Clients often leave theirs open, so the least recently used one makes room.
    async fn track(&self, grant: &Arc<Grant>, session: SessionId, is_open: bool) {
        let token = grant.principal.token.clone().unwrap_or_default();
        let evicted = {
            let mut by_token = lock(&self.sessions_by_token);
            let own = by_token.entry(token.clone()).or_insert_with(|| {
                self.close_sessions_when_ended(grant.clone(), token);
                VecDeque::new()
            });
            own.retain(|other| *other != session);
            if is_open {
                own.push_back(session);
            }
            let is_over_limit = own.len() > MAX_SESSIONS_PER_TOKEN;
            own.pop_front_if(|_| is_over_limit)
        };
        if let Some(session) = evicted {
            let _ = self.sessions.close_session(&session).await;
        }
    }

    fn close_sessions_when_ended(&self, grant: Arc<Grant>, token: String) {
        let sessions = self.sessions.clone();
        let by_token = self.sessions_by_token.clone();
        tokio::spawn(async move {
            grant.ended().await;
            let own = lock(&by_token).remove(&token).unwrap_or_default();
            for session in own {
                let _ = sessions.close_session(&session).await;
            }
        });
    }

    fn sign(&self, token: &str, id: &str) -> String {
        let digest = Sha256::digest(format!("{} {token} {id}", self.signing_key));
        format!("{id}.{}", hex::encode(&digest[..16]))
    }

    /// Strips the signature from a session ID. Another token's session looks like one that does not exist.
    fn verify(&self, token: &str, signed: &str) -> String {
        match signed.split_once('.') {
            Some((id, _)) if self.sign(token, id) == signed => id.into(),
            _ => UNKNOWN_SESSION.into(),
        }
    }
}

fn session_id(headers: &HeaderMap) -> Option<SessionId> {
    Some(headers.get(SESSION_HEADER)?.to_str().ok()?.into())
}

/// Replaces the session header. A header that is not valid text is removed.
fn rewrite_session_id(headers: &mut HeaderMap, rewrite: impl Fn(&str) -> String) {
    if let Some(old) = headers.remove(SESSION_HEADER)
        && let Ok(old) = old.to_str()
        && let Ok(new) = rewrite(old).parse()
    {
        headers.insert(SESSION_HEADER, new);
    }
}

/// The sandbox that the request's token is for. The controller infers it, so requests leave its name empty.
struct TokenSandbox;

#[tonic::async_trait]
impl SandboxSource for TokenSandbox {
    async fn connect(&self, context: &Context) -> Result<Client> {
        let parts = context.extensions.get::<Parts>();
        let Some(CallerConnector(connect)) = parts.and_then(|parts| parts.extensions.get()) else {
            return Err(Reason::Internal.because("the request has no caller"));
        };
        connect().await
    }

    async fn list_tools(&self, client: &Client) -> Result<Vec<Tool>> {
        let request = ListToolsRequest {
            view: View::Fixed.into(),
            ..Default::default()
        };
        Ok(client.tools().list_tools(request).await?.into_inner().tools)
    }

    async fn ensure_sandbox(&self, _: &Client, _: watch::Sender<String>) -> Result<String> {
        Ok(String::new())
    }
}
