//! The host's side of a sandbox's egress. The sandbox has no route: its daemon only hands over the connections that
//! programs make to its loopback, and all HTTP is read here.

mod grant;
mod message;
mod proxy;
mod route;

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use http::{Response, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use reqwest::Body;
use sandboxctl_config::NetworkSettings;
use sandboxctl_host::{
    lock,
    net::Net,
    principal::Principal,
    secrets::Redactor,
    store::{Entry, Recorder, Status},
};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{ListenRequest, ListenResponse, carry_request::Step},
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use self::grant::{Grant, listed_hosts, transport};
use crate::{Daemon, host::Host, lifecycle::State, with_daemon_timeout};

/// Further connections wait until one ends.
const MAX_CONNECTIONS: usize = 256;
const MAX_REMEMBERED: usize = 20;
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Gateway {
    recorder: Recorder,
    host: Arc<Host>,
    /// Each request is judged by the current settings, and each open connection watches them.
    settings: watch::Sender<Arc<NetworkSettings>>,
    /// No connection lasts while the sandbox is suspended.
    state: watch::Receiver<State>,
    net: Mutex<Option<Arc<Net>>>,
    /// The recent refusals, each with its time and its message for the model.
    refused: Mutex<VecDeque<(Instant, String)>>,
    room: Arc<Semaphore>,
    listening: Mutex<Option<AbortOnDropHandle<()>>>,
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
            refused: Mutex::default(),
            room: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            listening: Mutex::default(),
            closed: CancellationToken::new(),
        }
    }

    fn settings(&self) -> Arc<NetworkSettings> {
        self.settings.borrow().clone()
    }

    /// Closes the connections that `settings` do not allow. The daemon's variables follow at the next [`Self::listen`].
    pub(crate) fn set_settings(&self, settings: NetworkSettings) {
        let mut net = lock(&self.net);
        if transport(&settings) != transport(&self.settings()) {
            *net = None;
        }
        self.settings.send_replace(Arc::new(settings));
    }

    /// The way to the network for this sandbox, and for the host's tools that work for it.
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

    pub fn refused_since(&self, start: Instant) -> Vec<String> {
        lock(&self.refused)
            .iter()
            .filter(|(when, _)| *when >= start)
            .map(|(_, words)| words.clone())
            .collect()
    }

    /// Listens, if the sandbox has any egress.
    pub(crate) async fn open(self: &Arc<Self>, daemon: &Daemon) -> Result<()> {
        if self.is_open() {
            self.listen(daemon).await
        } else {
            Ok(())
        }
    }

    /// Has the daemon listen, and serves what comes. Commands that start after this have the variables of the current
    /// settings, and no others.
    pub(crate) async fn listen(self: &Arc<Self>, daemon: &Daemon) -> Result<()> {
        let settings = self.settings();
        let hosts = Vec::from_iter(listed_hosts(&settings));
        // Loopback is the sandbox's own, unless the operator has opened the host's under that name.
        let direct = ["127.0.0.1", "localhost", "::1"]
            .into_iter()
            .filter(|name| {
                !hosts
                    .iter()
                    .any(|open| open.host.trim_matches(['[', ']']) == *name)
            });
        let request = ListenRequest {
            proxy: !hosts.is_empty(),
            direct: direct.map(str::to_owned).collect(),
            routes: settings
                .routes
                .iter()
                .map(|(name, route)| route.variable(name))
                .collect(),
            // If the file is gone, each connection says so, and the sandbox must still start.
            certificates: self
                .net()
                .map(|net| net.certificates().to_owned())
                .unwrap_or_default(),
        };
        let listen = async {
            let mut events = daemon.tunnels().listen(request).await?.into_inner();
            events.message().await.map(|_| events)
        };
        let mut events = with_daemon_timeout(RESPONSE_TIMEOUT, listen).await??;
        let daemon = daemon.clone();
        let gateway = self.clone();
        let accept = async move {
            while let (Ok(Some(waiting)), Ok(place)) = (
                events.message().await,
                gateway.room.clone().acquire_owned().await,
            ) {
                gateway.spawn(gateway.clone().serve(daemon.clone(), waiting, place));
            }
        };
        *lock(&self.listening) = Some(AbortOnDropHandle::new(tokio::spawn(accept)));
        Ok(())
    }

    /// For the answer to a request that carried these secrets, and perhaps the upstream proxy's.
    fn redactor_for<'a>(
        &'a self,
        sent: impl IntoIterator<Item = &'a str>,
    ) -> Result<Arc<Redactor>> {
        let settings = self.settings();
        let password = settings
            .upstream_proxy_auth
            .iter()
            .map(|name| name.secret.clone());
        self.recorder.secrets.redactor_for(
            sent.into_iter()
                .map(str::to_owned)
                .chain(password)
                .collect(),
        )
    }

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

    async fn serve(
        self: Arc<Self>,
        daemon: Daemon,
        waiting: ListenResponse,
        place: OwnedSemaphorePermit,
    ) {
        let Ok(Ok(pipe)) = tokio::time::timeout(
            RESPONSE_TIMEOUT,
            daemon.open_tunnel(Step::Connection(waiting.connection), Some(place)),
        )
        .await
        else {
            return;
        };
        // Subscribed before the first request, so that no change after its admission is missed.
        let mut settings = self.settings.subscribe();
        let latest_grant = Mutex::new(None::<Grant>);
        let answer = service_fn(|request| async {
            let answered = match waiting.route.as_str() {
                "" => self.proxy(request, &latest_grant).await,
                variable => self.forward_route(variable, request, &latest_grant).await,
            };
            Ok::<_, Infallible>(answered.unwrap_or_else(|failure| self.refusal(failure)))
        });
        let connection = http1::Builder::new()
            .max_buf_size(256 << 10)
            .serve_connection(TokioIo::new(pipe), answer)
            .with_upgrades();
        let revoked = async {
            while settings.changed().await.is_ok() {
                let now = self.settings();
                if lock(&latest_grant)
                    .as_ref()
                    .is_some_and(|grant| !grant.holds_under(&now))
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

    fn refusal(&self, failure: Failure) -> Response<Body> {
        let failure = self.recorder.secrets.redactor().failure(failure);
        let mut response = Response::new(format!("{failure}\n").into());
        *response.status_mut() = match failure.reason {
            Reason::Denied | Reason::BlockedAddress => StatusCode::FORBIDDEN,
            Reason::InvalidInput => StatusCode::BAD_REQUEST,
            _ => StatusCode::BAD_GATEWAY,
        };
        // Many programs show no more of a refusal than its status.
        let (words, mut refused) = (
            failure.message
                + &failure
                    .hint
                    .map(|hint| format!(": {hint}"))
                    .unwrap_or_default(),
            lock(&self.refused),
        );
        refused.retain(|(_, earlier)| *earlier != words);
        refused.push_back((Instant::now(), words));
        if refused.len() > MAX_REMEMBERED {
            refused.pop_front();
        }
        response
    }

    /// Nothing goes out that is not on record.
    fn record(&self, tool: &str, summary: &str, rule: Option<String>) -> Result<Record> {
        let mut entry = self.recorder.call(
            &Principal {
                title: Some("sandbox"),
                ..Principal::default()
            },
            tool,
            "{}",
        )?;
        entry.summarize(summary);
        (entry.decision, entry.decided_by, entry.rule) = (
            Some(if rule.is_some() { "allow" } else { "deny" }),
            Some("policy".into()),
            rule,
        );
        self.host.store.save(&entry)?;
        Ok(Record {
            entry,
            host: self.host.clone(),
        })
    }
}

/// A connection's entry in the history. It ends when this is dropped.
struct Record {
    entry: Entry,
    host: Arc<Host>,
}

impl Record {
    /// Notes a failure, and hands the outcome on.
    fn checked<T>(&mut self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|failure| {
            let refused = matches!(failure.reason, Reason::Denied | Reason::BlockedAddress);
            self.entry.decision = if refused {
                Some("deny")
            } else {
                self.entry.decision
            };
            self.entry.end(
                if refused {
                    Status::Denied
                } else {
                    Status::Error
                },
                &failure.message,
            );
        })
    }

    fn done(&mut self, outcome: &str) {
        self.entry.end(Status::Ok, outcome);
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if self.entry.status == Status::Running {
            self.entry.end(Status::Error, "cut off");
        }
        if let Err(failure) = self.host.store.save(&self.entry) {
            tracing::error!(
                "connection {} was not recorded: {}",
                self.entry.id,
                failure.message
            );
        }
    }
}
