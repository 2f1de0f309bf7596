//! One client's connection: who each request is from, and whether it is for gRPC, MCP or the metrics.

use std::{
    collections::HashSet,
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response, StatusCode, header, request::Parts};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use sandboxctl_core::tokens::Grant;
use sandboxctl_host::{
    lock,
    principal::{Principal, Role, TraceParent},
};
use sandboxd_proto::{Failure, Reason, Result, strangers::Standing, transport};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{Status, body::Body, codegen::Service, service::Routes};

use super::{Api, access};
use crate::{client::Client, mcp};

/// How long a connection that is to be closed has to send its last replies.
const FAREWELL: Duration = Duration::from_millis(200);
/// A client that has vanished must not keep its calls and throwaway sandboxes.
const PING: Duration = Duration::from_secs(30);
const MAX_STREAMS: u32 = 10_000;

pub(super) struct Site {
    api: Api,
    routes: Routes,
    mcp: mcp::Http,
    /// Cancelled to close every connection.
    pub closing: CancellationToken,
    pub connections: TaskTracker,
}

/// How a connection came.
pub(super) enum Door {
    /// Who it is from is known.
    Own(Principal),
    /// Each request must bring a token.
    Public(Standing),
}

struct Connection {
    site: Arc<Site>,
    door: Door,
    cut: CancellationToken,
    /// The IDs of the tokens that it has used.
    tokens: Mutex<HashSet<String>>,
}

impl Site {
    pub(super) fn new(api: Api) -> Result<Arc<Self>> {
        let (closing, connections) = Default::default();
        Ok(Arc::new(Self {
            routes: super::routes(api.clone())?,
            api,
            mcp: mcp::Http::new()?,
            closing,
            connections,
        }))
    }

    /// Serves until the peer goes away, a token that it used ends, or the site closes.
    pub(super) fn serve(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        door: Door,
    ) -> BoxFuture<'static, ()> {
        let (cut, open) = (self.closing.child_token(), self.connections.token());
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(matches!(door, Door::Public(_)).then_some(PING))
            .keep_alive_timeout(PING)
            .initial_stream_window_size(transport::STREAM_WINDOW)
            .initial_connection_window_size(transport::CONNECTION_WINDOW)
            .max_frame_size(transport::MAX_FRAME)
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(4096);
        let connection = Arc::new(Connection {
            site: self,
            door,
            cut: cut.clone(),
            tokens: Mutex::default(),
        });
        let answer =
            service_fn(move |request| connection.clone().answer(request).map(Ok::<_, Infallible>));
        Box::pin(async move {
            let _ends = (cut.clone().drop_guard(), open);
            let mut serving =
                std::pin::pin!(builder.serve_connection(TokioIo::new(stream), answer));
            // However the connection ends, the client's next step is the same.
            if cut.run_until_cancelled(serving.as_mut()).await.is_none() {
                serving.as_mut().graceful_shutdown();
                let _ = tokio::time::timeout(FAREWELL, serving).await;
            }
        })
    }

    /// A client in this process, which can do just what `principal` can.
    fn dial(self: Arc<Self>, principal: Principal) -> BoxFuture<'static, Result<Client>> {
        let (ours, theirs) = tokio::io::duplex(transport::CHUNK);
        tokio::spawn(self.serve(theirs, Door::Own(principal)));
        Box::pin(async { Client::greet(transport::Channel::open(ours).await?).await })
    }
}

impl Connection {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        let (mut parts, body) = request.into_parts();
        let is_grpc = text(&parts, header::CONTENT_TYPE.as_str())
            .is_some_and(|kind| kind.starts_with("application/grpc"));
        let (site, principal) = match self.admit(&parts) {
            Ok(principal) => (self.site.clone(), principal),
            Err(failure) if is_grpc => return Status::from(failure).into_http(),
            Err(failure) => return refusal(&failure),
        };
        match parts.uri.path() {
            _ if is_grpc => {
                // A caller's tool results say when the history lacks them.
                let gets_warnings = principal.role > Role::Caller;
                parts.extensions.insert(principal);
                let Ok(mut response) = site
                    .routes
                    .clone()
                    .call(Request::from_parts(parts, body))
                    .await;
                if gets_warnings
                    && let Some(warning) = site.api.controller.store.history_warning()
                    && let Ok(warning) = header::HeaderValue::try_from(warning)
                {
                    response
                        .headers_mut()
                        .insert(transport::WARNING_HEADER, warning);
                }
                response
            }
            "/metrics" => {
                let metrics = site
                    .api
                    .controller
                    .telemetry
                    .metrics
                    .render(&principal, &site.api.gauges(&principal));
                plain(StatusCode::OK, metrics)
            }
            // A page in a browser has no business here, whatever token it has come by.
            "/mcp" if parts.headers.contains_key(header::ORIGIN) => {
                refusal(&Reason::PermissionDenied.because("requests from web pages are not served"))
            }
            "/mcp" if principal.role == Role::Caller => {
                let token = principal.token.clone().unwrap_or_default();
                let (dialler, principal) = (
                    site.clone(),
                    Principal {
                        relays_answers: true,
                        ..principal
                    },
                );
                parts.extensions.insert(mcp::Dial(Arc::new(move || {
                    dialler.clone().dial(principal.clone())
                })));
                site.mcp
                    .answer(&token, Request::from_parts(parts, body))
                    .await
            }
            "/mcp" => refusal(
                &Reason::PermissionDenied
                    .because("MCP takes a caller's token, which names its sandbox")
                    .hint("make one with `sandboxctl token create --role caller --sandbox ID`"),
            ),
            _ => plain(
                StatusCode::NOT_FOUND,
                "This address serves gRPC, /mcp and /metrics.\n".into(),
            ),
        }
    }

    fn admit(&self, parts: &Parts) -> Result<Principal> {
        let (path, controller) = (parts.uri.path(), &self.site.api.controller);
        let mut principal = match &self.door {
            Door::Own(principal) => principal.clone(),
            Door::Public(standing) if path == access::HEALTH && standing.note(false) => {
                Principal::default()
            }
            Door::Public(standing) => {
                let given = text(parts, header::AUTHORIZATION.as_str())
                    .and_then(|value| value.split_once(' '));
                let secret = given
                    .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
                    .map_or("", |(_, secret)| secret.trim());
                let grant = controller.tokens.check(secret);
                standing.note(grant.is_ok());
                let grant = grant?;
                self.end_with(grant.clone());
                grant.principal.clone()
            }
        };
        if let Some(team) = parts.headers.get("sandboxctl-team") {
            principal = principal.for_team(&String::from_utf8_lossy(team.as_bytes()))?;
        }
        principal.trace = text(parts, "traceparent")
            .and_then(TraceParent::parse)
            .or(principal.trace);
        principal.must_be(
            access::least_role(path),
            &format!("call {:.100}", path.rsplit('/').next().unwrap_or(path)),
        )?;
        if controller.stopping.is_cancelled() && !access::helps_to_end(path) {
            return Err(Reason::Unavailable
                .because("the controller is stopping")
                .hint("try again"));
        }
        Ok(principal)
    }

    /// A stream that a token has opened must not outlast it.
    fn end_with(&self, grant: Arc<Grant>) {
        if grant
            .principal
            .token
            .clone()
            .is_some_and(|id| lock(&self.tokens).insert(id))
        {
            let cut = self.cut.clone();
            tokio::spawn(async move {
                cut.run_until_cancelled(grant.ended()).await;
                cut.cancel();
            });
        }
    }
}

fn text<'a>(parts: &'a Parts, name: &str) -> Option<&'a str> {
    parts.headers.get(name)?.to_str().ok()
}

fn refusal(failure: &Failure) -> Response<Body> {
    let status = match failure.reason {
        Reason::Unauthorized => StatusCode::UNAUTHORIZED,
        Reason::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::FORBIDDEN,
    };
    let mut response = plain(status, format!("{failure}\n"));
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(
            header::WWW_AUTHENTICATE,
            header::HeaderValue::from_static("Bearer"),
        );
    }
    response
}

fn plain(status: StatusCode, text: String) -> Response<Body> {
    let mut response = Response::new(Body::new(text));
    *response.status_mut() = status;
    response.headers_mut().insert(
        header::CONTENT_TYPE,
        header::HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"),
    );
    response
}
