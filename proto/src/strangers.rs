//! Connections that have yet to show a token. Whoever can reach a port may open them, so they are few and short-lived.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::task::AbortHandle;

/// Past this, the oldest is closed.
pub const MAX_STRANGERS: usize = 256;
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Strangers(VecDeque<(Standing, AbortHandle)>);

/// Whether one connection has shown a token.
#[derive(Clone, Default)]
pub struct Standing(Arc<AtomicBool>);

impl Standing {
    pub fn confirm(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    fn is_confirmed(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Strangers {
    /// Serves a connection in a task of its own, for as long as its standing allows.
    pub fn admit<F: Future<Output = ()> + Send + 'static>(&mut self, serve: impl FnOnce(Standing) -> F) {
        self.0.retain(|(standing, task)| !standing.is_confirmed() && !task.is_finished());
        if self.0.len() >= MAX_STRANGERS {
            self.0.pop_front().into_iter().for_each(|(_, task)| task.abort());
        }
        let standing = Standing::default();
        let (serving, own) = (serve(standing.clone()), standing.clone());
        let task = tokio::spawn(async move {
            let mut serving = std::pin::pin!(serving);
            if tokio::time::timeout(PATIENCE, &mut serving).await.is_err() && own.is_confirmed() {
                serving.await;
            }
        });
        self.0.push_back((standing, task.abort_handle()));
    }
}
