//! Removes what a Docker engine finishes creating after the controller that asked for it has died.
//!
//! An engine carries on with a commit or a `create` whose client is gone, and has no call that tells whether one is still
//! under way. So the next controller can find nothing to remove, and must look again later.

use std::time::Duration;

use sandboxctl_host::time::{add_ms, now_ms};
use sandboxctl_sandbox::backend::SandboxContext;
use sandboxd_proto::Result;

use crate::{backend::DockerBackend, container, snapshot};

const FIRST_DELAY: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(10);
/// An image that has not appeared this long after its snapshot began is taken never to come.
const COMMIT_WINDOW_MS: u64 = 6 * 3_600_000;
/// How long after the controller's start a late container may still appear.
const CREATE_WINDOW: Duration = Duration::from_secs(45);

/// Removes the image of an interrupted snapshot when it appears.
pub(crate) async fn remove_late_image(
    backend: &DockerBackend,
    id: &str,
    began_ms: i64,
) -> Result<()> {
    let mut delay = FIRST_DELAY;
    loop {
        let window_has_passed = now_ms() > add_ms(began_ms, COMMIT_WINDOW_MS);
        match snapshot::remove_unfinished(backend, id).await {
            Ok(removed) if removed || window_has_passed => return Ok(()),
            Err(failure) if window_has_passed => return Err(failure),
            _ => tokio::time::sleep(delay).await,
        }
        delay = MAX_DELAY.min(delay * 2);
    }
}

/// Removes the container of a half-made sandbox if it appears late. A fork's container would also pin its image forever.
pub(crate) async fn remove_late_container(sandbox: &SandboxContext, backend: &DockerBackend) {
    let mut delay = FIRST_DELAY;
    while delay < CREATE_WINDOW {
        tokio::time::sleep(delay).await;
        if let Err(failure) = container::remove(sandbox, backend).await {
            tracing::warn!(
                "the container of {} may be left: {}",
                sandbox.id,
                failure.message
            );
        }
        delay *= 2;
    }
}
