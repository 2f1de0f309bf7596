//! Announces lookups and connections to the controller, and waits for its verdict on each.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use sandboxd_proto::daemon::ListenResponse;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, mpsc, oneshot, watch},
};
use tonic::Status;

use super::Network;
use crate::lock;

/// How many accepted connections of one listener may wait for the controller. More wait in the kernel's backlog.
const MAX_WAITING: usize = 64;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

pub(super) enum Verdict {
    Refused,
    /// The name of a lookup can be reached, on these ports if the sandbox has no redirect.
    Resolved(Vec<u16>),
    /// The controller takes the connection, and waits for its socket.
    Carry(oneshot::Sender<TcpStream>),
}

/// A controller's `Listen` stream.
#[derive(Clone)]
pub(super) struct Subscriber {
    pub events: mpsc::Sender<Result<ListenResponse, Status>>,
    /// Whether the sandbox may reach anything. If so, requests wait for the next controller once this one has gone.
    pub has_network: bool,
}

#[derive(Default)]
pub(super) struct Link {
    subscriber: watch::Sender<Option<Subscriber>>,
    waiting: Mutex<BTreeMap<u64, oneshot::Sender<Verdict>>>,
    last_id: AtomicU64,
}

impl Link {
    /// Ends any earlier stream. What was announced there and has no verdict yet is announced again.
    pub(super) fn subscribe(&self, subscriber: Subscriber) {
        self.subscriber.send_replace(Some(subscriber));
    }

    /// Returns whether the request was still waiting.
    pub(super) fn decide(&self, id: u64, verdict: Verdict) -> bool {
        let request = lock(&self.waiting).remove(&id);
        request.is_some_and(|request| request.send(verdict).is_ok())
    }

    pub(super) async fn ask(&self, mut event: ListenResponse) -> Verdict {
        let mut subscribers = self.subscriber.subscribe();
        loop {
            let subscriber = subscribers.borrow_and_update().clone();
            event.connection = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
            let (sender, receiver) = oneshot::channel();
            lock(&self.waiting).insert(event.connection, sender);
            let announce = async {
                let Some(Subscriber {
                    events,
                    has_network,
                }) = subscriber
                else {
                    return;
                };
                let _ = events.send(Ok(event.clone())).await;
                events.closed().await;
                if has_network {
                    std::future::pending().await
                }
            };
            let verdict = tokio::select! {
                biased;
                Ok(verdict) = receiver => Some(verdict),
                _ = subscribers.changed() => None,
                () = announce => Some(Verdict::Refused),
            };
            lock(&self.waiting).remove(&event.connection);
            if let Some(verdict) = verdict {
                return verdict;
            }
        }
    }
}

impl Network {
    /// Announces each connection to `listener` as `event`. One that the controller refuses is reset.
    pub(super) async fn announce_all(
        self: Arc<Self>,
        listener: TcpListener,
        event: ListenResponse,
    ) {
        let slots = Arc::new(Semaphore::new(MAX_WAITING));
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let stream = accept(&listener).await;
            let network = self.clone();
            let event = event.clone();
            tokio::spawn(async move {
                let _slot = slot;
                if let Verdict::Carry(taker) = network.link.ask(event).await {
                    let _ = taker.send(stream);
                } else {
                    let _ = stream.set_zero_linger();
                }
            });
        }
    }
}

/// Waits out any time in which the process has no file descriptor to spare.
pub(super) async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        if let Ok((stream, _)) = listener.accept().await {
            return stream;
        }
        tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
    }
}
