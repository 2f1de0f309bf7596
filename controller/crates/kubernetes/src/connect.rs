//! Connects to the daemon in a sandbox's pod, and explains why a connection was lost.

use std::{fs, time::Duration};

use sandboxctl_sandbox::{
    Daemon,
    backend::{SOCKET, SandboxContext, state_write_error},
    with_daemon_timeout,
};
use sandboxd_proto::{Failure, Reason, Result, daemon::ReadRequest};
use tokio::time::{self, Instant};

use crate::{
    backend::KubernetesBackend,
    cluster::{API_TIMEOUT, Cluster, Kind},
    manifest::{self, DAEMON_PATH, MAIN_CONTAINER, VOLUME_ID_PATH, pod_name},
    network_policy,
    records::{LastPod, lost_marker, volume_id_file},
    settings::PodSettings,
    status::{PodStatus, Stage},
    watch::PodRef,
};

/// How long a node takes to report a container's end.
const STATUS_LAG: Duration = Duration::from_secs(6);
const RETRY_DELAY: Duration = Duration::from_millis(300);
const MAX_VOLUME_ID_BYTES: usize = 64;

/// Waits for the existing pod, or starts another on its claim, and connects to its daemon.
pub(crate) async fn connect(
    sandbox: &SandboxContext,
    backend: &KubernetesBackend,
) -> Result<Daemon> {
    let settings = &backend.settings;
    let cluster = backend.cluster(sandbox).await?;
    let name = pod_name(sandbox);
    let uid = find_or_replace_pod(sandbox, settings, &cluster).await?;
    let pod = PodRef {
        name: &name,
        uid: &uid,
    };
    let mut retry_deadline = None;
    loop {
        let status = network_policy::wait_and_verify(&cluster, settings, pod, |status| {
            status.stage == Stage::Running
        })
        .await?;
        let failure = match handshake(sandbox, &cluster, pod, status).await {
            Ok(daemon) => return Ok(daemon),
            Err(failure) => failure,
        };
        // The cluster learns of a container's end, and its node of its start, a moment late.
        if failure.reason == Reason::Unavailable {
            let deadline = *retry_deadline.get_or_insert(Instant::now() + API_TIMEOUT);
            if Instant::now() < deadline {
                time::sleep(RETRY_DELAY).await;
                continue;
            }
        }
        let status = cluster.watch.pod(&name);
        if failure.reason != Reason::Setup && status.as_ref().is_some_and(PodStatus::has_ended) {
            return Err(report_pod_lost(sandbox, settings, status));
        }
        return Err(failure);
    }
}

/// Returns the UID of the pod to connect to.
async fn find_or_replace_pod(
    sandbox: &SandboxContext,
    settings: &PodSettings,
    cluster: &Cluster,
) -> Result<String> {
    let name = pod_name(sandbox);
    let current = cluster.fetch_pod(&name).await?;
    let last = LastPod::load(sandbox);
    if let Some(current) = current
        && !current.has_ended()
        && last.as_ref().is_none_or(|last| last.uid == current.uid)
    {
        return Ok(current.uid);
    }
    if last.is_none() && settings.claim.is_some() {
        return replace_pod(sandbox, settings, cluster).await;
    }
    Err(report_pod_lost(sandbox, settings, cluster.watch.pod(&name)))
}

/// Starts a new pod on the sandbox's claim, and returns its UID.
async fn replace_pod(
    sandbox: &SandboxContext,
    settings: &PodSettings,
    cluster: &Cluster,
) -> Result<String> {
    let name = pod_name(sandbox);
    let is_gone = cluster.delete_pod(&name).await?;
    if !is_gone {
        return Err(Reason::Unavailable
            .because(format!(
                "the earlier pod {name} has not ended, so its node may be cut off"
            ))
            .hint("try again once the cluster has deleted it"));
    }
    let claim = cluster.get_owned(Kind::Claim, &name).await?;
    if claim.is_none_or(|claim| !claim["metadata"]["deletionTimestamp"].is_null()) {
        let problem = format!("the claim {name} was deleted, with the sandbox's files");
        return Err(report_files_lost(sandbox, problem));
    }
    if !settings.has_network {
        network_policy::apply(cluster).await?;
    }
    let pod = manifest::pod(sandbox, settings, &cluster.controller_id);
    cluster.create(Kind::Pod, &pod).await
}

/// Connects to the daemon of a running pod, and records that pod.
async fn handshake(
    sandbox: &SandboxContext,
    cluster: &Cluster,
    pod: PodRef<'_>,
    watched: PodStatus,
) -> Result<Daemon> {
    let relay = cluster
        .exec(pod.name, MAIN_CONTAINER, &[DAEMON_PATH, "relay", SOCKET])
        .await?;
    let daemon = Daemon::handshake(relay.stream)
        .await?
        .with_close_signal(relay.closed);
    check_volume(sandbox, &daemon).await?;
    // The exec stream can lead to a container of which the watch has yet to hear.
    let status = cluster.fetch_pod(pod.name).await?.unwrap_or(watched);
    if LastPod::load(sandbox).is_some_and(|last| status.restarts > last.restarts) {
        let message = report_daemon_died(sandbox, &status).message;
        sandbox.set_notice(format!(
            "{message}. Its processes are gone, and so are files outside its workspace and home"
        ));
    }
    let last = LastPod {
        uid: pod.uid.to_owned(),
        restarts: status.restarts,
    };
    last.save(sandbox).map_err(state_write_error)?;
    Ok(daemon)
}

/// Checks that the pod still has its original volume. A node that is rebuilt starts its pods again with empty ones.
async fn check_volume(sandbox: &SandboxContext, daemon: &Daemon) -> Result<()> {
    let read = async {
        let request = ReadRequest {
            path: VOLUME_ID_PATH.into(),
            ..Default::default()
        };
        let mut chunks = daemon.files().read(request).await?.into_inner();
        chunks.message().await
    };
    let first_chunk = with_daemon_timeout(API_TIMEOUT, read).await??;
    let id = first_chunk.unwrap_or_default().data;
    let id_file = volume_id_file(sandbox);
    let original_id = fs::read(&id_file).unwrap_or_default();
    if original_id.is_empty() {
        let length = id.len().min(MAX_VOLUME_ID_BYTES);
        return fs::write(id_file, &id[..length]).map_err(state_write_error);
    }
    if original_id != id {
        let problem = format!(
            "the volume of the pod {} has lost the sandbox's files, as when a node is rebuilt",
            pod_name(sandbox)
        );
        return Err(report_files_lost(sandbox, problem));
    }
    // A volume that was lost may have been put back.
    let _ = fs::remove_file(lost_marker(sandbox));
    Ok(())
}

/// Says why a connection has just dropped, if the pod is the cause.
pub(crate) async fn explain_disconnect(
    sandbox: &SandboxContext,
    backend: &KubernetesBackend,
) -> Option<Failure> {
    let cluster = backend.cluster(sandbox).await.ok()?;
    let mut last = LastPod::load(sandbox)?;
    let name = pod_name(sandbox);
    let pod = PodRef {
        name: &name,
        uid: &last.uid,
    };
    let has_changed =
        |status: &PodStatus| status.stage != Stage::Running || status.restarts > last.restarts;
    let status = cluster.watch.wait_for(pod, STATUS_LAG, has_changed).await?;
    if status.has_ended() {
        return Some(report_pod_lost(sandbox, &backend.settings, Some(status)));
    }
    // Count this restart now, so that the next call is not told again.
    last.restarts += 1;
    let _ = last.save(sandbox);
    Some(report_daemon_died(sandbox, &status))
}

/// Marks the sandbox as lost, and returns the error that says so.
fn report_files_lost(sandbox: &SandboxContext, problem: String) -> Failure {
    let _ = fs::write(lost_marker(sandbox), "");
    Reason::NotFound
        .because(problem)
        .hint(format!("run `sandboxctl rm {}`", sandbox.name))
}

/// Reports a pod's end. With a claim the end is reported once, and the next use starts another pod.
fn report_pod_lost(
    sandbox: &SandboxContext,
    settings: &PodSettings,
    status: Option<PodStatus>,
) -> Failure {
    let cause = status
        .as_ref()
        .and_then(PodStatus::end_cause)
        .map_or("it was deleted", |cause| &cause.message);
    let problem = format!("the pod {} is lost: {cause}", pod_name(sandbox));
    if settings.claim.is_none() {
        return Reason::NotFound.because(problem).hint(format!(
            "its files ended with it; run `sandboxctl rm {}`",
            sandbox.name
        ));
    }
    let failure = Reason::Unavailable
        .because(problem)
        .hint("its processes are gone; the next call starts a new pod on its claim");
    LastPod::clear(sandbox);
    record_stop(sandbox, &failure);
    failure
}

fn report_daemon_died(sandbox: &SandboxContext, status: &PodStatus) -> Failure {
    let cause = status
        .last_exit
        .as_deref()
        .unwrap_or("its node no longer says why");
    let failure = Reason::Unavailable
        .because(format!(
            "the daemon in the pod {} died: {cause}",
            pod_name(sandbox)
        ))
        .hint("it starts again with its workspace");
    record_stop(sandbox, &failure);
    failure
}

fn record_stop(sandbox: &SandboxContext, failure: &Failure) {
    sandbox.record_external_stop("by the cluster", failure);
}
