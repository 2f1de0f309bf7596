//! Limits connections that have not yet sent a valid token. Anyone who can reach the port can open them, so they are
//! kept few and short-lived.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
    time::Duration,
};

use tokio::{sync::Notify, task::AbortHandle};

/// Beyond this many unauthenticated connections, the oldest is closed.
pub const MAX_UNAUTHENTICATED: usize = 256;
/// The maximum number of requests before authentication. Each may hold memory for as long as the connection lasts.
const MAX_REQUESTS: u32 = 32;
const AUTH_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct UnauthenticatedConnections(VecDeque<(AuthState, AbortHandle)>);

/// Whether one connection has shown a token.
#[derive(Clone, Default)]
pub struct AuthState(Arc<Counters>);

#[derive(Default)]
struct Counters {
    is_authenticated: AtomicBool,
    requests: AtomicU32,
    too_many: Notify,
}

impl AuthState {
    /// Records a request. Returns false once an unauthenticated connection has sent too many.
    pub fn record_request(&self, has_token: bool) -> bool {
        if has_token {
            self.0.is_authenticated.store(true, Ordering::Relaxed);
        } else if !self.is_authenticated()
            && self.0.requests.fetch_add(1, Ordering::Relaxed) >= MAX_REQUESTS
        {
            self.0.too_many.notify_one();
            return false;
        }
        true
    }

    fn is_authenticated(&self) -> bool {
        self.0.is_authenticated.load(Ordering::Relaxed)
    }
}

impl UnauthenticatedConnections {
    /// Serves a connection in its own task, and closes it if it does not authenticate in time.
    pub fn admit<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        serve: impl FnOnce(AuthState) -> F,
    ) {
        self.0
            .retain(|(standing, task)| !standing.is_authenticated() && !task.is_finished());
        if self.0.len() >= MAX_UNAUTHENTICATED
            && let Some((_, oldest)) = self.0.pop_front()
        {
            oldest.abort();
        }
        let standing = AuthState::default();
        let connection = serve(standing.clone());
        let task = tokio::spawn(serve_if_authenticated(connection, standing.clone()));
        self.0.push_back((standing, task.abort_handle()));
    }
}

async fn serve_if_authenticated(connection: impl Future<Output = ()>, standing: AuthState) {
    let mut connection = std::pin::pin!(connection);
    tokio::select! {
        () = &mut connection => return,
        _ = tokio::time::timeout(AUTH_TIMEOUT, standing.0.too_many.notified()) => {}
    }
    if standing.is_authenticated() {
        connection.await;
    }
}
