//! The host's side of a sandbox's network. The sandbox has no route out: its daemon only announces the lookups and
//! connections of its programs over a [`link`].
//!
//! A [`lookup`] is answered from the settings. A connection is plain [`tcp`], or HTTP for the [`proxy`] or for a credential
//! [`route`]. All HTTP is read here. [`admit`] decides on each host, and each decision gets a [`record`] in the history.

mod admit;
mod ask;
mod grant;
mod limits;
mod link;
mod lookup;
mod message;
mod proxy;
mod record;
mod refusal;
mod route;
mod tcp;

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, atomic::AtomicBool},
    time::Instant,
};

use http::{Request, Response, StatusCode};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use reqwest::Body;
use sandboxctl_config::NetworkSettings;
use sandboxctl_host::{lock, net::Net, secrets::Redactor, store::Recorder};
use sandboxd_proto::{Failure, Reason, Result, pipe::Pipe};
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

pub use self::{admit::Endpoint, ask::ConnectionApprover, refusal::Refusal};
use self::{
    ask::PendingApprovals,
    grant::{Grant, transport_settings},
    limits::Limits,
    proxy::ProxyTarget,
    refusal::RefusalLog,
};
use crate::{Spec, host::Host, lifecycle::State};

const MAX_HTTP_BUFFER_BYTES: usize = 256 << 10;

/// All of one sandbox's traffic passes through its gateway.
pub struct Gateway {
    recorder: Recorder,
    sandbox_name: String,
    group: Option<String>,
    host: Arc<Host>,
    /// Each request is judged by the current settings, and each open connection watches them.
    settings: watch::Sender<Arc<NetworkSettings>>,
    /// No connection lasts while the sandbox is suspended.
    state: watch::Receiver<State>,
    net: Mutex<Option<Arc<Net>>>,
    refusals: Mutex<RefusalLog>,
    /// Whether the daemon that listened last has the redirect.
    pub(crate) is_redirected: AtomicBool,
    last_refused_lookup: Mutex<Option<(String, Instant)>>,
    pending_approvals: Mutex<PendingApprovals>,
    pub(crate) limits: Limits,
    accept_task: Mutex<Option<AbortOnDropHandle<()>>>,
    /// Ends every connection, even one whose server stays silent.
    pub(crate) closed: CancellationToken,
}

impl Gateway {
    pub(crate) fn new(
        recorder: Recorder,
        host: Arc<Host>,
        sandbox_name: &str,
        spec: &Spec,
        state: watch::Receiver<State>,
    ) -> Self {
        Self {
            recorder,
            sandbox_name: sandbox_name.to_owned(),
            group: spec.group.clone(),
            host,
            settings: watch::Sender::new(Arc::new(spec.restricted_network())),
            state,
            net: Mutex::default(),
            refusals: Mutex::default(),
            is_redirected: AtomicBool::new(false),
            last_refused_lookup: Mutex::default(),
            pending_approvals: Mutex::default(),
            limits: Limits::default(),
            accept_task: Mutex::default(),
            closed: CancellationToken::new(),
        }
    }

    pub(crate) fn settings(&self) -> Arc<NetworkSettings> {
        self.settings.borrow().clone()
    }

    /// Closes the connections that `settings` do not allow. The daemon's variables follow when it next listens.
    pub(crate) fn set_settings(&self, settings: NetworkSettings) {
        let mut net = lock(&self.net);
        if transport_settings(&settings) != transport_settings(&self.settings()) {
            *net = None;
        }
        self.settings.send_replace(Arc::new(settings));
    }

    /// The network client for this sandbox, and for the host's tools that work for it.
    pub fn net(&self) -> Result<Arc<Net>> {
        let mut net = lock(&self.net);
        if let Some(net) = &*net {
            return Ok(net.clone());
        }
        let created = Net::new(
            &self.settings(),
            self.recorder.secrets.clone(),
            &self.host.scratch,
        )?;
        Ok(net.insert(Arc::new(created)).clone())
    }

    /// Whether the sandbox has any egress.
    pub(crate) fn is_open(&self) -> bool {
        self.has_proxy() || !self.settings().routes.is_empty()
    }

    /// Whether a connection to a host that is not allowed waits for approval.
    pub fn asks(&self) -> bool {
        self.settings.borrow().ask
    }

    fn has_proxy(&self) -> bool {
        let settings = self.settings();
        settings.ask || self.group.is_some() || settings.listed_hosts().next().is_some()
    }

    /// The requests that the gateway has refused since `start`, oldest first.
    pub fn refused_since(&self, start: Instant) -> Vec<Refusal> {
        lock(&self.refusals).since(start)
    }

    async fn connection_slot(&self) -> Result<OwnedSemaphorePermit> {
        let slot = self.limits.connection_slots.clone().acquire_owned().await;
        slot.map_err(|error| Reason::Internal.because(error.to_string()))
    }

    /// A redactor for the response to a request that carried the secrets named in `sent`, and the upstream proxy's
    /// password if there is one.
    fn redactor_for<'a>(
        &'a self,
        sent: impl IntoIterator<Item = &'a str>,
    ) -> Result<Arc<Redactor>> {
        let mut names: Vec<String> = sent.into_iter().map(str::to_owned).collect();
        if let Some(password) = &self.settings().upstream_proxy_auth {
            names.push(password.secret.clone());
        }
        self.recorder.secrets.redactor_for(names)
    }

    /// Runs `work` in a task that ends when the sandbox is suspended or the gateway is closed.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        // Unboxed, each wrapper below would hold another copy of it.
        let work = Box::pin(work);
        let mut state = self.state.clone();
        let until_suspended = async move {
            tokio::select! {
                biased;
                _ = state.wait_for(|state| state.suspended) => {}
                () = work => {}
            }
        };
        tokio::spawn(
            self.closed
                .clone()
                .run_until_cancelled_owned(until_suspended),
        );
    }

    /// Serves HTTP on one connection, until it ends or the settings no longer allow it.
    async fn serve_http(self: &Arc<Self>, pipe: Pipe, route: &str) {
        // Subscribed before the first request, so that no change after its admission is missed.
        let mut settings = self.settings.subscribe();
        let latest_grant = Mutex::new(None::<Grant>);
        let service = service_fn(|request| async {
            self.limits.requests.wait().await;
            let response = self.handle_request(route, request, &latest_grant).await;
            Ok::<_, Infallible>(response)
        });
        let connection = http1::Builder::new()
            .max_buf_size(MAX_HTTP_BUFFER_BYTES)
            .serve_connection(TokioIo::new(pipe), service)
            .with_upgrades();
        let revoked = async {
            while settings.changed().await.is_ok() {
                let current = self.settings();
                if let Some(grant) = &mut *lock(&latest_grant)
                    && !grant.follow(&current)
                {
                    return;
                }
            }
        };
        // However the connection ends, the program in the sandbox sees that, and the history has each request.
        tokio::select! {
            biased;
            () = revoked => {}
            _ = connection => {}
        }
    }

    /// Answers one request. `route` is the variable of the route that was dialled, or empty for the proxy.
    async fn handle_request(
        self: &Arc<Self>,
        route: &str,
        request: Request<Incoming>,
        latest_grant: &Mutex<Option<Grant>>,
    ) -> Response<Body> {
        if !route.is_empty() {
            let response = self.forward_route(route, request, latest_grant).await;
            return response.unwrap_or_else(|failure| self.refuse(failure, None));
        }
        let target = match ProxyTarget::parse(&request) {
            Ok(target) => target,
            Err(failure) => return self.refuse(failure, None),
        };
        let endpoint = target.endpoint.clone();
        let response = self.proxy(target, request, latest_grant).await;
        response.unwrap_or_else(|failure| self.refuse(failure, Some(endpoint)))
    }

    /// Makes the error response for `failure`, and remembers it for [`Self::refused_since`].
    fn refuse(&self, failure: Failure, endpoint: Option<Endpoint>) -> Response<Body> {
        let failure = self.note_refusal(failure, endpoint);
        let mut response = Response::new(format!("{failure}\n").into());
        *response.status_mut() = match failure.reason {
            Reason::Denied | Reason::BlockedAddress => StatusCode::FORBIDDEN,
            Reason::InvalidInput => StatusCode::BAD_REQUEST,
            _ => StatusCode::BAD_GATEWAY,
        };
        response
    }

    /// Remembers a failure for [`Self::refused_since`], and returns it as the sandbox may see it.
    fn note_refusal(&self, mut failure: Failure, endpoint: Option<Endpoint>) -> Failure {
        if let (Reason::BlockedAddress, Some(endpoint)) = (failure.reason, &endpoint) {
            failure = failure.hint(self.private_hint(&endpoint.host, endpoint.port));
        }
        let failure = self.recorder.secrets.redactor().failure(failure);
        lock(&self.refusals).push(failure.clone(), endpoint);
        failure
    }
}
