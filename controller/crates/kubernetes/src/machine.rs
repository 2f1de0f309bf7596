//! Creates, updates, inspects and deletes the pod and the claim of a sandbox.

use std::time::Duration;

use sandboxctl_sandbox::backend::{MachineStatus, SandboxContext};
use sandboxd_proto::{Reason, Result};
use serde_json::json;
use tokio::time;

use crate::{
    backend::KubernetesBackend,
    cluster::Kind,
    errors::idle_needs_claim,
    manifest::{self, TTL_ENDS_ANNOTATION, pod_name},
    network_policy,
    records::{LastPod, lost_marker},
    status::Stage,
};

const OBSERVE_TIMEOUT: Duration = Duration::from_secs(5);

/// Only this function creates a claim, or a pod that has none. So lost files are never replaced by empty ones.
pub(crate) async fn create(sandbox: &SandboxContext, backend: &KubernetesBackend) -> Result<()> {
    let settings = &backend.settings;
    let cluster = backend.cluster(sandbox).await?;
    if let Some(claim) = &settings.claim {
        let claim = manifest::claim(sandbox, settings, &cluster.controller_id, claim);
        cluster.create(Kind::Claim, &claim).await?;
    }
    let pod = manifest::pod(sandbox, settings, &cluster.controller_id);
    cluster.create(Kind::Pod, &pod).await?;
    Ok(())
}

/// Gives a pooled pod the labels and the TTL of the sandbox that it has become.
pub(crate) async fn claim_from_pool(
    sandbox: &SandboxContext,
    backend: &KubernetesBackend,
    started_ms: i64,
) -> Result<()> {
    let settings = &backend.settings;
    let cluster = backend.cluster(sandbox).await?;
    let name = pod_name(sandbox);
    let identity = manifest::identity(sandbox, settings, &cluster.controller_id, started_ms);
    if settings.claim.is_some() {
        let metadata = json!({"metadata": identity["metadata"]});
        cluster.patch(Kind::Claim, &name, &metadata).await?;
    }
    cluster.patch(Kind::Pod, &name, &identity).await?;
    if !settings.has_network {
        // Another policy may select the pod's new labels.
        network_policy::check_other_policies(&cluster, &name).await?;
    }
    Ok(())
}

pub(crate) async fn observe(
    sandbox: &SandboxContext,
    backend: &KubernetesBackend,
) -> MachineStatus {
    let Ok(Ok(cluster)) = time::timeout(OBSERVE_TIMEOUT, backend.cluster(sandbox)).await else {
        return MachineStatus {
            relayed: true,
            ..MachineStatus::default()
        };
    };
    let mut is_running = false;
    let mut has_ended = true;
    if let Some(pod) = cluster.watch.pod(&pod_name(sandbox))
        && LastPod::load(sandbox).is_none_or(|last| last.uid == pod.uid)
    {
        is_running = pod.stage == Stage::Running;
        has_ended = pod.has_ended();
    }
    MachineStatus {
        running: Some(is_running),
        lost: lost_marker(sandbox).exists() || (has_ended && backend.settings.claim.is_none()),
        relayed: true,
        daemon_pid: None,
    }
}

/// Refuses an idle timeout or a TTL that the pod could not honour.
pub(crate) async fn validate_lifetimes(
    sandbox: &SandboxContext,
    backend: &KubernetesBackend,
    idle_ms: Option<u64>,
    ttl_ends_ms: Option<i64>,
) -> Result<()> {
    if idle_ms.is_some() && backend.settings.claim.is_none() {
        return Err(idle_needs_claim());
    }
    let cluster = backend.cluster(sandbox).await?;
    let pod = cluster
        .get_owned(Kind::Pod, &pod_name(sandbox))
        .await?
        .unwrap_or_default();
    if let Some(annotation) = pod["metadata"]["annotations"][TTL_ENDS_ANNOTATION].as_str()
        && let Ok(current_end) = annotation.parse::<i64>()
        && ttl_ends_ms.is_none_or(|requested_end| requested_end > current_end)
    {
        return Err(Reason::Setup
            .because("Kubernetes cannot put off a pod's deadline, so the TTL can only be shortened")
            .hint("for a sandbox that may need more time, use --lease"));
    }
    Ok(())
}

/// Deletes the pod if it has a claim. Without one the pod must stay, since it holds the files.
pub(crate) async fn stop(sandbox: &SandboxContext, backend: &KubernetesBackend) -> Result<()> {
    if backend.settings.claim.is_none() {
        return Ok(());
    }
    let cluster = backend.cluster(sandbox).await?;
    LastPod::clear(sandbox);
    cluster.delete_pod(&pod_name(sandbox)).await?;
    Ok(())
}

pub(crate) async fn remove(sandbox: &SandboxContext, backend: &KubernetesBackend) -> Result<()> {
    let cluster = backend.cluster(sandbox).await?;
    let name = pod_name(sandbox);
    if backend.settings.claim.is_some() {
        cluster.delete(Kind::Claim, &name).await?;
    }
    cluster.delete_pod(&name).await?;
    Ok(())
}
