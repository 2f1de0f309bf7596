//! Connections that have yet to show a token. Whoever can reach a port may open them, so they are few and short-lived.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
    time::Duration,
};

use tokio::{sync::Notify, task::AbortHandle};

/// Past this, the oldest is closed.
pub const MAX_STRANGERS: usize = 256;
/// Each may hold memory for as long as the connection lasts.
const MAX_REQUESTS: u32 = 32;
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct UnauthenticatedConnections(VecDeque<(Standing, AbortHandle)>);

/// Whether one connection has shown a token.
#[derive(Clone, Default)]
pub struct Standing(Arc<Record>);

#[derive(Default)]
struct Record {
    is_confirmed: AtomicBool,
    requests: AtomicU32,
    too_many: Notify,
}

impl Standing {
    /// For each request. Returns false for those that are too many to look at.
    pub fn note(&self, has_token: bool) -> bool {
        if has_token {
            self.0.is_confirmed.store(true, Ordering::Relaxed);
        } else if !self.is_confirmed()
            && self.0.requests.fetch_add(1, Ordering::Relaxed) >= MAX_REQUESTS
        {
            self.0.too_many.notify_one();
            return false;
        }
        true
    }

    fn is_confirmed(&self) -> bool {
        self.0.is_confirmed.load(Ordering::Relaxed)
    }
}

impl UnauthenticatedConnections {
    /// Serves a connection in a task of its own, for as long as its standing allows.
    pub fn admit<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        serve: impl FnOnce(Standing) -> F,
    ) {
        self.0
            .retain(|(standing, task)| !standing.is_confirmed() && !task.is_finished());
        if self.0.len() >= MAX_STRANGERS {
            self.0
                .pop_front()
                .into_iter()
                .for_each(|(_, task)| task.abort());
        }
        let standing = Standing::default();
        let (serving, own) = (serve(standing.clone()), standing.clone());
        let task = tokio::spawn(async move {
            let mut serving = std::pin::pin!(serving);
            tokio::select! {
                () = &mut serving => {}
                _ = tokio::time::timeout(PATIENCE, own.0.too_many.notified()) => if own.is_confirmed() { serving.await }
            }
        });
        self.0.push_back((standing, task.abort_handle()));
    }
}
