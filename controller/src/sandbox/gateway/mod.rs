//! The host's side of a sandbox's one way out. The sandbox has no route: its daemon only hands over the connections that
//! programs make to its loopback, and all HTTP is read here.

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
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{ListenRequest, ListenResponse, carry_request::Step},
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{Daemon, Host};
use crate::{
    config::{HostPattern, NetworkSettings},
    lock,
    net::Net,
    secrets::Redactor,
    store::{Entry, Ledger, Status},
    who::Who,
};

/// More wait until one ends.
const MAX_CONNECTIONS: usize = 256;
const MAX_REMEMBERED: usize = 20;
const ANSWER: Duration = Duration::from_secs(30);

pub(crate) struct Gateway {
    ledger: Ledger,
    host: Arc<Host>,
    /// `allow` is in `allowed`, where it can change.
    settings: NetworkSettings,
    pub(super) allowed: Mutex<Vec<HostPattern>>,
    net: Mutex<Option<Arc<Net>>>,
    /// What was refused of late, in words for the model, and when.
    refused: Mutex<VecDeque<(Instant, String)>>,
    room: Arc<Semaphore>,
    listening: Mutex<Option<AbortOnDropHandle<()>>>,
    /// Ends every connection, even one whose server stays silent.
    pub(super) closed: CancellationToken,
}

impl Gateway {
    pub(super) fn new(ledger: Ledger, host: Arc<Host>, settings: NetworkSettings) -> Self {
        let (allowed, room) = (Mutex::new(settings.allow.clone()), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        let (net, refused, listening, closed) = Default::default();
        Self { ledger, host, settings, allowed, net, refused, room, listening, closed }
    }

    /// The way to the network for this sandbox, and for the host's tools that work for it.
    pub(crate) fn net(&self) -> Result<Arc<Net>> {
        let mut net = lock(&self.net);
        let made = net.take().map_or_else(
            || Net::new(&self.settings, self.ledger.secrets.clone(), &self.host.scratch).map(Arc::new),
            Ok,
        )?;
        Ok(net.insert(made).clone())
    }

    /// Whether the sandbox has any way out.
    pub(super) fn is_open(&self) -> bool {
        self.has_proxy() || !self.settings.routes.is_empty()
    }

    pub(super) fn has_proxy(&self) -> bool {
        !self.hosts().is_empty()
    }

    pub(crate) fn refused_since(&self, start: Instant) -> Vec<String> {
        lock(&self.refused).iter().filter(|(when, _)| *when >= start).map(|(_, words)| words.clone()).collect()
    }

    /// Has the daemon listen, and serves what comes. Commands that start after this have the variables.
    pub(super) async fn open(self: &Arc<Self>, daemon: &Daemon) -> Result<()> {
        if !self.is_open() {
            return Ok(());
        }
        let hosts = self.hosts();
        // Loopback is the sandbox's own, unless the operator has opened the host's under that name.
        let direct = ["127.0.0.1", "localhost", "::1"]
            .into_iter()
            .filter(|name| !hosts.iter().any(|open| open.host.trim_matches(['[', ']']) == *name));
        let request = ListenRequest {
            proxy: !hosts.is_empty(),
            direct: direct.map(str::to_owned).collect(),
            routes: self.settings.routes.iter().map(|(name, route)| route.variable(name)).collect(),
            // If the file is gone, each connection says so, and the sandbox must still start.
            certificates: self.net().map(|net| net.certificates().to_owned()).unwrap_or_default(),
        };
        let listen = async {
            let mut events = daemon.tunnels().listen(request).await?.into_inner();
            events.message().await.map(|_| events)
        };
        let silent = |_| Reason::TimedOut.because("the sandbox's daemon does not answer");
        let (mut events, daemon, gateway) =
            (tokio::time::timeout(ANSWER, listen).await.map_err(silent)??, daemon.clone(), self.clone());
        let accept = async move {
            while let (Ok(Some(waiting)), Ok(place)) =
                (events.message().await, gateway.room.clone().acquire_owned().await)
            {
                gateway.spawn(gateway.clone().serve(daemon.clone(), waiting, place));
            }
        };
        *lock(&self.listening) = Some(AbortOnDropHandle::new(tokio::spawn(accept)));
        Ok(())
    }

    /// For the answer to a request that carried these secrets, and perhaps the upstream proxy's.
    fn redactor_for<'a>(&'a self, sent: impl IntoIterator<Item = &'a str>) -> Result<Arc<Redactor>> {
        let password = self.settings.upstream_proxy_auth.iter().map(|name| name.secret.as_str());
        self.ledger.secrets.redactor_of(sent.into_iter().chain(password).map(str::to_owned).collect())
    }

    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(work));
    }

    fn hosts(&self) -> Vec<HostPattern> {
        [&lock(&self.allowed)[..], &self.settings.allow_private].concat()
    }

    async fn serve(self: Arc<Self>, daemon: Daemon, waiting: ListenResponse, place: OwnedSemaphorePermit) {
        let Ok(Ok(pipe)) =
            tokio::time::timeout(ANSWER, daemon.carry(Step::Connection(waiting.connection), Some(place))).await
        else {
            return;
        };
        let route = self.settings.routes.iter().find(|(name, route)| route.variable(name) == waiting.route);
        let answer = service_fn(|request| async {
            let answered = match route {
                Some((name, route)) => self.forward_route(name, route, request).await,
                None => self.proxy(request).await,
            };
            Ok::<_, Infallible>(answered.unwrap_or_else(|failure| self.refusal(failure)))
        });
        // However the connection ends, the program in the sandbox sees that, and the history has each request.
        let _ = http1::Builder::new()
            .max_buf_size(256 << 10)
            .serve_connection(TokioIo::new(pipe), answer)
            .with_upgrades()
            .await;
    }

    fn refusal(&self, failure: Failure) -> Response<Body> {
        let failure = self.ledger.secrets.redactor().failure(failure);
        let mut response = Response::new(format!("{failure}\n").into());
        *response.status_mut() = match failure.reason {
            Reason::Denied | Reason::BlockedAddress => StatusCode::FORBIDDEN,
            Reason::InvalidInput => StatusCode::BAD_REQUEST,
            _ => StatusCode::BAD_GATEWAY,
        };
        // Many programs show no more of a refusal than its status.
        let (words, mut refused) =
            (failure.message + &failure.hint.map(|hint| format!(": {hint}")).unwrap_or_default(), lock(&self.refused));
        refused.retain(|(_, earlier)| *earlier != words);
        refused.push_back((Instant::now(), words));
        if refused.len() > MAX_REMEMBERED {
            refused.pop_front();
        }
        response
    }

    /// Nothing goes out that is not on record.
    fn record(&self, tool: &str, summary: &str, rule: Option<String>) -> Result<Record> {
        let mut entry = self.ledger.call(&Who { title: Some("sandbox"), ..Who::default() }, tool, "{}")?;
        entry.summarize(summary);
        (entry.decision, entry.decided_by, entry.rule) =
            (Some(if rule.is_some() { "allow" } else { "deny" }), Some("policy".into()), rule);
        self.host.store.save(&entry)?;
        Ok(Record { entry, host: self.host.clone() })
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
            self.entry.decision = if refused { Some("deny") } else { self.entry.decision };
            self.entry.end(if refused { Status::Denied } else { Status::Error }, &failure.message);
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
            tracing::error!("connection {} was not recorded: {}", self.entry.id, failure.message);
        }
    }
}
