//! Waits for a pod to start, and gives up as soon as the cluster says that it will not.

use std::time::Duration;

use sandboxd_proto::{Failure, Reason, Result};
use tokio::time::Instant;

use crate::{
    cluster::Cluster,
    manifest::DAEMON_IMAGE,
    settings::PodSettings,
    status::{PodStatus, Stage},
    watch::PodRef,
};

/// How long a pod may take to start, the pull of its image included.
pub(crate) const START_TIMEOUT: Duration = Duration::from_secs(20 * 60);
/// How long to wait after a warning about something that a node or a provisioner retries.
const WARNING_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to wait for a volume, which may first have to leave another node.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(7 * 60);
/// How long to wait for a claim to be bound.
const BIND_TIMEOUT: Duration = Duration::from_secs(60);
/// How long to wait for a pod to show in the watch.
const FIRST_STATUS_TIMEOUT: Duration = Duration::from_secs(60);
/// A node restarts a container at once, and then after 10, 20 and 40 seconds.
const RESTART_TIMEOUT: Duration = Duration::from_secs(50);

impl Cluster {
    /// Waits until `is_done` holds. The timeout counts from this call, and changes with the pod's status.
    pub(crate) async fn wait_for_pod(
        &self,
        settings: &PodSettings,
        pod: PodRef<'_>,
        is_done: impl Fn(&PodStatus) -> bool,
    ) -> Result<PodStatus> {
        let started = Instant::now();
        let mut timeout = None;
        loop {
            let remaining = timeout
                .unwrap_or(FIRST_STATUS_TIMEOUT)
                .saturating_sub(started.elapsed());
            let should_wake = |status: &PodStatus| {
                is_done(status) || Some(timeout_for(settings, status)) != timeout
            };
            let Some(status) = self.watch.wait_for(pod, remaining, should_wake).await else {
                return Err(start_error(settings, pod.name, self.watch.pod(pod.name)));
            };
            if is_done(&status) {
                return Ok(status);
            }
            timeout = Some(timeout_for(settings, &status));
        }
    }
}

fn timeout_for(settings: &PodSettings, status: &PodStatus) -> Duration {
    let scheduling = Duration::from_millis(settings.scheduling_ms);
    if let Some(warning) = &status.warning
        && matches!(status.stage, Stage::Starting | Stage::Unschedulable(_))
    {
        let timeout = if warning.may_be_slow {
            ATTACH_TIMEOUT
        } else {
            WARNING_TIMEOUT
        };
        return scheduling.max(timeout);
    }
    match &status.stage {
        Stage::Starting | Stage::Gated(_) | Stage::Running => START_TIMEOUT,
        Stage::Unschedulable(message)
            if message.to_lowercase().contains("persistentvolumeclaim") =>
        {
            scheduling.max(BIND_TIMEOUT)
        }
        Stage::Unschedulable(_) => scheduling,
        Stage::Restarting(_) => RESTART_TIMEOUT,
        Stage::Stuck(_) | Stage::Ended(_) => Duration::ZERO,
    }
}

/// Explains, from its last status, why the pod `name` did not start.
pub(crate) fn start_error(
    settings: &PodSettings,
    name: &str,
    status: Option<PodStatus>,
) -> Failure {
    let stage = status
        .as_ref()
        .map_or(&Stage::Starting, |status| &status.stage);
    let warning = status.as_ref().and_then(|status| status.warning.as_ref());
    let failure = |reason: Reason, cause: &str| {
        let mut message = format!("the pod {name} did not start: {cause}");
        if let Some(warning) = warning {
            message = format!("{message}; {}", warning.message);
        }
        reason.because(message)
    };
    let see_events = format!("see `kubectl -n {} get events`", settings.cluster.namespace);
    // The kubelet names the image that it cannot find.
    let lacks_default_image =
        |cause: &Failure| settings.daemon_image.is_none() && cause.message.contains(DAEMON_IMAGE);
    match stage {
        Stage::Unschedulable(message) if warning.is_none() => failure(Reason::LimitExceeded, message).hint(
            "ask for less, free some room, or wait for a node with a longer `kubernetes.scheduling_timeout`",
        ),
        Stage::Unschedulable(message) => failure(Reason::Setup, message).hint(see_events),
        Stage::Stuck(cause) if lacks_default_image(cause) => failure(Reason::Setup, &cause.message).hint(
            "run `sandboxctl image build daemon --tag NAME`, push it, and set `kubernetes.daemon_image`",
        ),
        Stage::Stuck(cause) | Stage::Ended(cause) => {
            failure(Reason::Setup, &cause.message).hint(cause.hint.clone().unwrap_or(see_events))
        }
        Stage::Restarting(message) => {
            failure(Reason::Unavailable, message).hint("its files are kept; try again")
        }
        Stage::Starting | Stage::Gated(_) | Stage::Running => {
            failure(Reason::Unavailable, "it is still pending").hint(see_events)
        }
    }
}
