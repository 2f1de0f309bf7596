//! The host's side of a sandbox's egress. The sandbox has no route: its daemon only hands over the connections that
//! programs make to its loopback, and all HTTP is read here.

mod grant;
mod message;
mod proxy;
mod record;
mod refusal;
mod route;

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use http::{Request, Response, StatusCode};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use reqwest::Body;
use sandboxctl_config::NetworkSettings;
use sandboxctl_host::{lock, net::Net, secrets::Redactor, store::Recorder};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{ListenRequest, ListenResponse, carry_request::Step},
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use self::{
    grant::{Grant, listed_hosts, transport_settings},
    proxy::ProxyTarget,
    refusal::RefusalLog,
};
pub use self::{proxy::Endpoint, refusal::Refusal};
use crate::{Daemon, host::Host, lifecycle::State, with_daemon_timeout};

/// Further connections wait until one ends.
const MAX_CONNECTIONS: usize = 256;
const MAX_HTTP_BUFFER_BYTES: usize = 256 << 10;
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);

/// One sandbox's HTTP proxy and credential routes.
pub struct Gateway {
    recorder: Recorder,
    host: Arc<Host>,
    /// Each request is judged by the current settings, and each open connection watches them.
    settings: watch::Sender<Arc<NetworkSettings>>,
    /// No connection lasts while the sandbox is suspended.
    state: watch::Receiver<State>,
    net: Mutex<Option<Arc<Net>>>,
    refusals: Mutex<RefusalLog>,
    connection_slots: Arc<Semaphore>,
    accept_task: Mutex<Option<AbortOnDropHandle<()>>>,
    /// Ends every connection, even one whose server stays silent.
    pub(crate) closed: CancellationToken,
}

impl Gateway {
    pub(crate) fn new(
        recorder: Recorder,
        host: Arc<Host>,
        settings: NetworkSettings,
        state: watch::Receiver<State>,
    ) -> Self {
        Self {
            recorder,
            host,
            settings: watch::Sender::new(Arc::new(settings)),
            state,
            net: Mutex::default(),
            refusals: Mutex::default(),
            connection_slots: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            accept_task: Mutex::default(),
            closed: CancellationToken::new(),
        }
    }

    fn settings(&self) -> Arc<NetworkSettings> {
        self.settings.borrow().clone()
    }

    /// Closes the connections that `settings` do not allow. The daemon's variables follow at the next [`Self::listen`].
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

    pub(crate) fn has_proxy(&self) -> bool {
        listed_hosts(&self.settings()).next().is_some()
    }

    /// The requests that the gateway has refused since `start`, oldest first.
    pub fn refused_since(&self, start: Instant) -> Vec<Refusal> {
        lock(&self.refusals).since(start)
    }

    /// Listens, if the sandbox has any egress.
    pub(crate) async fn open(self: &Arc<Self>, daemon: &Daemon) -> Result<()> {
        if self.is_open() {
            self.listen(daemon).await
        } else {
            Ok(())
        }
    }

    /// Has the daemon listen, and serves the connections that it hands over. Commands that start afterwards get the
    /// proxy and route variables of the current settings.
    pub(crate) async fn listen(self: &Arc<Self>, daemon: &Daemon) -> Result<()> {
        let settings = self.settings();
        // If the CA file is gone, each connection reports that, and the sandbox must still start.
        let certificates = match self.net() {
            Ok(net) => net.certificates().to_owned(),
            Err(_) => Default::default(),
        };
        let request = ListenRequest {
            proxy: listed_hosts(&settings).next().is_some(),
            direct: direct_hosts(&settings),
            routes: settings
                .routes
                .iter()
                .map(|(name, route)| route.variable(name))
                .collect(),
            certificates,
        };
        let listen = async {
            let mut events = daemon.tunnels().listen(request).await?.into_inner();
            // The first message confirms that the daemon is listening.
            events.message().await?;
            Ok::<_, tonic::Status>(events)
        };
        let mut events = with_daemon_timeout(RESPONSE_TIMEOUT, listen).await??;
        let daemon = daemon.clone();
        let gateway = self.clone();
        let accept = async move {
            while let Ok(Some(incoming)) = events.message().await {
                let Ok(slot) = gateway.connection_slots.clone().acquire_owned().await else {
                    return;
                };
                gateway.spawn(gateway.clone().serve(daemon.clone(), incoming, slot));
            }
        };
        *lock(&self.accept_task) = Some(AbortOnDropHandle::new(tokio::spawn(accept)));
        Ok(())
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
    async fn serve(
        self: Arc<Self>,
        daemon: Daemon,
        incoming: ListenResponse,
        slot: OwnedSemaphorePermit,
    ) {
        let open_tunnel = daemon.open_tunnel(Step::Connection(incoming.connection), Some(slot));
        let Ok(Ok(pipe)) = tokio::time::timeout(RESPONSE_TIMEOUT, open_tunnel).await else {
            return;
        };
        // Subscribed before the first request, so that no change after its admission is missed.
        let mut settings = self.settings.subscribe();
        let latest_grant = Mutex::new(None::<Grant>);
        let service = service_fn(|request| async {
            let response = self
                .handle_request(&incoming.route, request, &latest_grant)
                .await;
            Ok::<_, Infallible>(response)
        });
        let connection = http1::Builder::new()
            .max_buf_size(MAX_HTTP_BUFFER_BYTES)
            .serve_connection(TokioIo::new(pipe), service)
            .with_upgrades();
        let revoked = async {
            while settings.changed().await.is_ok() {
                let current = self.settings();
                if let Some(grant) = &*lock(&latest_grant)
                    && !grant.is_valid_under(&current)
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
        &self,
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
        let failure = self.recorder.secrets.redactor().failure(failure);
        let mut response = Response::new(format!("{failure}\n").into());
        *response.status_mut() = match failure.reason {
            Reason::Denied | Reason::BlockedAddress => StatusCode::FORBIDDEN,
            Reason::InvalidInput => StatusCode::BAD_REQUEST,
            _ => StatusCode::BAD_GATEWAY,
        };
        lock(&self.refusals).push(failure, endpoint);
        response
    }
}

/// The loopback names that bypass the proxy. Loopback is the sandbox's own, unless the operator has listed the host's
/// under that name.
fn direct_hosts(settings: &NetworkSettings) -> Vec<String> {
    let mut direct = Vec::new();
    for name in ["127.0.0.1", "localhost", "::1"] {
        let is_listed =
            listed_hosts(settings).any(|pattern| pattern.host.trim_matches(['[', ']']) == name);
        if !is_listed {
            direct.push(name.to_owned());
        }
    }
    direct
}
