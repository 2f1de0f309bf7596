//! Waits for a pod to start, and gives up as soon as the cluster says that it will not.

use std::time::Duration;

use sandboxd_proto::{Failure, Reason, Result};
use tokio::time::Instant;

use super::{
    cluster::Cluster,
    manifest::DAEMON_IMAGE,
    status::{Seen, Stage},
};
use crate::settings::Pod;

/// With the pull of its image.
pub(crate) const START: Duration = Duration::from_secs(20 * 60);
/// For what a node or a provisioner tries again.
const SETBACK: Duration = Duration::from_secs(30);
/// A volume may first have to leave another node.
const ATTACHING: Duration = Duration::from_secs(7 * 60);
const BINDING: Duration = Duration::from_secs(60);
/// A node starts a container again at once, and then after 10, 20 and 40 seconds.
const RESTART: Duration = Duration::from_secs(50);

impl Cluster {
    /// `pod` is a name and a UID.
    pub(super) async fn await_pod(
        &self,
        settings: &Pod,
        pod: (&str, &str),
        is_done: impl Fn(&Seen) -> bool,
    ) -> Result<Seen> {
        let (name, start, scheduling) = (
            pod.0,
            Instant::now(),
            Duration::from_millis(settings.scheduling_ms),
        );
        let patience = |seen: &Seen| match &seen.stage {
            Stage::Starting | Stage::Unschedulable(_) if seen.warning.is_some() => scheduling.max(
                if seen
                    .warning
                    .as_ref()
                    .is_some_and(|warning| warning.may_be_slow)
                {
                    ATTACHING
                } else {
                    SETBACK
                },
            ),
            Stage::Starting | Stage::Gated(_) | Stage::Running => START,
            Stage::Unschedulable(words)
                if words.to_lowercase().contains("persistentvolumeclaim") =>
            {
                scheduling.max(BINDING)
            }
            Stage::Unschedulable(_) => scheduling,
            Stage::Restarting(_) => RESTART,
            Stage::Stuck(_) | Stage::Ended(_) => Duration::ZERO,
        };
        let mut last: Option<Seen> = None;
        loop {
            let limit = last.as_ref().map(patience);
            let is_news = |seen: &Seen| is_done(seen) || Some(patience(seen)) != limit;
            match self
                .watch
                .until(
                    pod,
                    limit.unwrap_or(BINDING).saturating_sub(start.elapsed()),
                    is_news,
                )
                .await
            {
                Some(seen) if is_done(&seen) => return Ok(seen),
                None => return Err(not_started(settings, name, self.watch.pod(name))),
                seen => last = seen,
            }
        }
    }
}

pub(super) fn not_started(settings: &Pod, name: &str, seen: Option<Seen>) -> Failure {
    let (stage, warning) = seen.map_or((Stage::Starting, None), |seen| (seen.stage, seen.warning));
    let describe = format!("see `kubectl -n {} get events`", settings.cluster.namespace);
    let (reason, words, hint) = match stage {
        Stage::Unschedulable(words) if warning.is_none() => (
            Reason::LimitExceeded,
            words,
            "ask for less, free some room, or wait for a node with a longer `kubernetes.scheduling_timeout`".into(),
        ),
        Stage::Stuck(words) if settings.daemon_image.is_none() && words.contains(DAEMON_IMAGE) => (
            Reason::Setup,
            words.lines().next().unwrap_or_default().into(),
            "run `sandboxctl image build daemon --tag NAME`, push it, and set `kubernetes.daemon_image`".into(),
        ),
        Stage::Stuck(words) | Stage::Ended(words) | Stage::Unschedulable(words) => match words.split_once("\nhint: ") {
            Some((words, hint)) => (Reason::Setup, words.into(), hint.into()),
            None => (Reason::Setup, words, describe),
        },
        Stage::Restarting(words) => (Reason::Unavailable, words, "its files are kept; try again".into()),
        Stage::Starting | Stage::Gated(_) | Stage::Running => {
            (Reason::Unavailable, "it is still pending".into(), describe)
        }
    };
    let warning = warning
        .map(|warning| format!("; {}", warning.words))
        .unwrap_or_default();
    reason
        .because(format!("the pod {name} did not start: {words}{warning}"))
        .hint(hint)
}
