//! What a Docker engine finishes after the controller that asked for it has died.
//!
//! An engine carries on with a commit or a `create` whose client is gone, and has no call that tells whether one is still
//! under way. So the next controller can find nothing to remove, and must look again later.

use std::{sync::Arc, time::Duration};

use sandboxctl_host::stamp::{later, now_ms};

use super::{Backend, Host, Sandbox, docker, spec::Container};

const FIRST_DELAY: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(10);
/// An image that has not appeared this long after its snapshot began is taken never to come.
const COMMIT_WINDOW_MS: u64 = 6 * 3_600_000;
/// The same for a container, counted from when the controller starts.
const CREATE_WINDOW: Duration = Duration::from_secs(45);

/// Removes the image of an interrupted snapshot when it appears. The snapshot's row stays until then, so that a later
/// controller carries on if this one ends first.
pub(super) async fn remove_late_image(
    host: Arc<Host>,
    container: Container,
    snapshot: String,
    began_ms: i64,
) {
    let mut delay = FIRST_DELAY;
    loop {
        let window_has_passed = now_ms() > later(began_ms, COMMIT_WINDOW_MS);
        match docker::remove_unfinished(&host, &container, &snapshot).await {
            Ok(removed) if removed || window_has_passed => break,
            Err(failure) if window_has_passed => {
                tracing::error!(
                    "the image of snapshot {snapshot} was not removed: {}",
                    failure.message
                );
                return;
            }
            _ => tokio::time::sleep(delay).await,
        }
        delay = MAX_DELAY.min(delay * 2);
    }
    if let Err(failure) = host.store.forget_snapshot(&snapshot) {
        tracing::error!("snapshot {snapshot} was not forgotten: {}", failure.message);
    }
}

/// Removes the container of a half-made sandbox if it appears late. A fork's would also keep its image for good.
pub(super) async fn remove_late_container(sandbox: &Sandbox) {
    let Backend::Docker(container) = &sandbox.spec.backend else {
        return;
    };
    let mut delay = FIRST_DELAY;
    while delay < CREATE_WINDOW {
        tokio::time::sleep(delay).await;
        if let Err(failure) = docker::remove(sandbox, container).await {
            tracing::warn!(
                "the container of {} may be left: {}",
                sandbox.id,
                failure.message
            );
        }
        delay *= 2;
    }
}
