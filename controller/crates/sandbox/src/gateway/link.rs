//! Has a daemon listen, and hands each lookup and connection that it announces to the part that serves it.

use std::{
    net::Ipv4Addr,
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

use sandboxctl_config::{HostPattern, NetworkSettings, WEB_PORTS};
use sandboxctl_host::lock;
use sandboxd_proto::{
    Result,
    daemon::{AnswerRequest, ListenRequest, ListenResponse, carry_request::Step},
    network::OWN_ADDRESS,
    pipe::Pipe,
};
use tokio::{
    sync::{OnceCell, OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::Streaming;

use super::{Gateway, admit::guard};
use crate::{Daemon, Sandbox, with_daemon_timeout};

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
/// Each call has buffers of its own, which would add up in a flood.
const MAX_CONCURRENT_ANSWERS: usize = 16;

/// One `Listen` call on one daemon.
pub(super) struct Link {
    daemon: Daemon,
    sandbox: Weak<Sandbox>,
    /// Whether the backend has added the redirect, once it has been asked to.
    has_added_redirect: OnceCell<bool>,
    answer_slots: Semaphore,
    /// Fires when the stream has ended, or another has replaced it.
    ended: CancellationToken,
}

impl Link {
    /// Gives up on deciding a request once this link has ended. The daemon announces it again on the next one.
    pub(super) async fn unless_replaced<T>(&self, decide: impl Future<Output = T>) -> Option<T> {
        self.ended.run_until_cancelled(decide).await
    }

    /// If this fails, the daemon has gone or has announced the request again.
    pub(super) async fn answer(&self, answer: AnswerRequest) {
        let _slot = self.answer_slots.acquire().await;
        let send = async { self.daemon.tunnel_control().answer(answer).await };
        let _ = timeout(RESPONSE_TIMEOUT, Box::pin(send)).await;
    }

    pub(super) async fn take_connection(
        &self,
        id: u64,
        slot: OwnedSemaphorePermit,
    ) -> Option<Pipe> {
        let open_tunnel = self.daemon.open_tunnel(Step::Connection(id), Some(slot));
        timeout(RESPONSE_TIMEOUT, Box::pin(open_tunnel))
            .await
            .ok()?
            .ok()
    }

    /// Has the backend add the redirect to a machine that started without it. Returns whether that worked.
    pub(super) async fn redirect(&self) -> bool {
        let add = || async {
            let Some(sandbox) = self.sandbox.upgrade() else {
                return false;
            };
            let backend = sandbox.backend();
            let added = with_daemon_timeout(RESPONSE_TIMEOUT, backend.redirect(&sandbox.context));
            let has_added = added.await.flatten().unwrap_or_else(|failure| {
                tracing::warn!(
                    "sandbox {} has no redirect: {}",
                    sandbox.id,
                    failure.message
                );
                false
            });
            sandbox
                .gateway
                .is_redirected
                .store(has_added, Ordering::Relaxed);
            has_added
        };
        *self.has_added_redirect.get_or_init(add).await
    }
}

impl Sandbox {
    /// Has the daemon listen, and serves what it announces. Commands that start afterwards get the proxy and route
    /// variables of the current settings.
    pub(crate) async fn open_gateway(self: &Arc<Self>, daemon: &Daemon) -> Result<()> {
        let gateway = &self.gateway;
        let settings = gateway.settings();
        let request = self.listen_request(&settings);
        let may_reach_address = settings.ask || settings.listed_hosts().any(is_outside_address);
        let needs_redirect_now = request.dns && may_reach_address;
        let listen = async {
            let mut events = daemon.tunnel_control().listen(request).await?.into_inner();
            // The first message confirms that the daemon is listening.
            let first = events.message().await?.unwrap_or_default();
            Ok::<_, tonic::Status>((first, events))
        };
        let (first, events) = with_daemon_timeout(RESPONSE_TIMEOUT, listen).await??;
        gateway
            .is_redirected
            .store(first.redirected, Ordering::Relaxed);
        let link = Arc::new(Link {
            daemon: daemon.clone(),
            sandbox: Arc::downgrade(self),
            has_added_redirect: OnceCell::new(),
            answer_slots: Semaphore::new(MAX_CONCURRENT_ANSWERS),
            ended: CancellationToken::new(),
        });
        let accept = tokio::spawn(gateway.clone().accept_all(link.clone(), events));
        *lock(&gateway.accept_task) = Some(AbortOnDropHandle::new(accept));
        // Otherwise the redirect is added at the first lookup, but a program connects to an address without one.
        if needs_redirect_now && !first.redirected {
            link.redirect().await;
        }
        Ok(())
    }

    fn listen_request(&self, settings: &NetworkSettings) -> ListenRequest {
        let mut request = ListenRequest {
            proxy: self.gateway.has_proxy(),
            direct: direct_hosts(settings, self.context.hostname()),
            dns: !settings.cluster && !self.capabilities().external_daemon,
            ..Default::default()
        };
        for (name, route) in &settings.routes {
            request.routes.push(route.variable(name));
        }
        // If the CA file is gone, each connection reports that, and the sandbox must still start.
        if self.gateway.is_open()
            && let Ok(net) = self.gateway.net()
        {
            request.certificates = net.certificates().to_owned();
        }
        request
    }
}

impl Gateway {
    async fn accept_all(self: Arc<Self>, link: Arc<Link>, mut events: Streaming<ListenResponse>) {
        let _end_on_drop = link.ended.clone().drop_guard();
        while let Ok(Some(event)) = events.message().await {
            self.limits.requests.wait().await;
            let Ok(slot) = self.limits.request_slots.clone().acquire_owned().await else {
                return;
            };
            let gateway = self.clone();
            let link = link.clone();
            self.spawn(async move {
                let _slot = slot;
                gateway.serve(&link, event).await;
            });
        }
    }

    /// Thousands of requests can wait, so the large futures that only open connections need are boxed.
    async fn serve(self: &Arc<Self>, link: &Link, event: ListenResponse) {
        let id = event.connection;
        if let Some(lookup) = event.lookup {
            self.serve_lookup(link, id, lookup, event.redirected).await;
        } else if let Some(target) = event.target {
            self.serve_tcp(link, id, target).await;
        } else if let Ok(slot) = self.connection_slot().await
            && let Some(pipe) = link.take_connection(id, slot).await
        {
            Box::pin(self.serve_http(pipe, &event.route)).await;
        }
    }
}

fn is_outside_address(pattern: &HostPattern) -> bool {
    let address = pattern.host.parse::<Ipv4Addr>();
    address.is_ok_and(|address| !address.is_loopback())
}

/// The sandbox's own names, which bypass the proxy. A profile's `allow_private` can claim one for the host.
fn direct_hosts(settings: &NetworkSettings, hostname: &str) -> Vec<String> {
    let own_address = OWN_ADDRESS.to_string();
    let guard = guard(settings);
    let mut direct = Vec::new();
    for name in [
        "127.0.0.1",
        "localhost",
        "::1",
        "0.0.0.0",
        hostname,
        &own_address,
    ] {
        let is_claimed = |pattern: &HostPattern| {
            let port = pattern.port.unwrap_or(WEB_PORTS[0]);
            pattern.host.trim_matches(['[', ']']) == name
                && guard.check_name(&pattern.host, port).is_ok()
        };
        if !settings.listed_hosts().any(is_claimed) {
            direct.push(name.to_owned());
        }
    }
    direct
}
