//! The `kubernetes` backend: a daemon as the first process of a pod, in any image.
//!
//! [`resolve`] finds the [`cluster`], has it [`survey`] the image, and fixes what the pod's [`manifest`] will say. The one
//! [`watch`] tells each pod's [`status`] while it makes its [`start`]. Once its [`fence`] is proved, the relay carries its
//! connection on an [`exec`] stream.

mod backend;
mod cluster;
mod exec;
mod fence;
mod manifest;
mod resolve;
mod settings;
mod start;
mod status;
mod survey;
mod watch;

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use sandboxctl_sandbox::{
    Daemon,
    backend::{MachineStatus, SOCKET, SandboxContext, state_write_error},
    with_daemon_timeout,
};
use sandboxd_proto::{Failure, Reason, Result, daemon::ReadRequest};
use serde_json::json;
use tokio::time::{self, Instant};

pub use self::backend::KubernetesFactory;
use self::{
    cluster::{ANSWER, Cluster, Kind},
    manifest::{DAEMON, MAIN, TTL_ENDS, VOLUME_ID},
    status::{Seen, Stage},
};
use crate::{backend::KubernetesBackend, settings::Pod};

/// How long a node takes to report a container's end.
const NEWS: Duration = Duration::from_secs(6);

fn pod_name(sandbox: &SandboxContext) -> String {
    manifest::name(sandbox)
}

async fn open(
    sandbox: &SandboxContext,
    backend: &KubernetesBackend,
) -> Result<(Arc<Cluster>, String)> {
    let settings = &backend.settings;
    Ok((
        backend
            .clusters
            .get(&settings.cluster, &sandbox.host.home.state)
            .await?,
        pod_name(sandbox),
    ))
}

/// The only place where a claim is made, or a pod that has none. So lost files are never replaced by empty ones.
async fn create(sandbox: &SandboxContext, backend: &KubernetesBackend) -> Result<()> {
    let settings = &backend.settings;
    let (cluster, _) = open(sandbox, backend).await?;
    if let Some(claim) = &settings.claim {
        cluster
            .create(
                Kind::Claim,
                &manifest::claim(sandbox, settings, &cluster.controller, claim),
            )
            .await?;
    }
    cluster
        .create(
            Kind::Pod,
            &manifest::pod(sandbox, settings, &cluster.controller),
        )
        .await
        .map(drop)
}

/// Gives a warm pod the labels and the TTL of the sandbox that it has become.
async fn hand_out(
    sandbox: &SandboxContext,
    backend: &KubernetesBackend,
    warm_since_ms: i64,
) -> Result<()> {
    let settings = &backend.settings;
    let (cluster, name) = open(sandbox, backend).await?;
    let identity = manifest::identity(sandbox, settings, &cluster.controller, warm_since_ms);
    if settings.claim.is_some() {
        cluster
            .patch(
                Kind::Claim,
                &name,
                &json!({"metadata": identity["metadata"]}),
            )
            .await?;
    }
    cluster.patch(Kind::Pod, &name, &identity).await?;
    // Another policy may select its new labels.
    if settings.has_network {
        Ok(())
    } else {
        fence::check_others(&cluster, &name).await
    }
}

/// Holds the UID of the pod that was last connected to, and how often it had restarted.
fn record(sandbox: &SandboxContext) -> PathBuf {
    sandbox.directory.join("pod")
}

fn last_met(sandbox: &SandboxContext) -> Option<(String, u64)> {
    let text = fs::read_to_string(record(sandbox)).ok()?;
    text.split_once(' ')
        .and_then(|(uid, restarts)| Some((uid.to_owned(), restarts.parse().ok()?)))
}

/// Waits for the pod that is there, or starts another on its claim.
async fn connect(sandbox: &SandboxContext, backend: &KubernetesBackend) -> Result<Daemon> {
    let settings = &backend.settings;
    let (cluster, name) = open(sandbox, backend).await?;
    let (found, met) = (
        cluster.pod(&name).await?,
        last_met(sandbox).map(|(uid, _)| uid),
    );
    let uid = match (found.filter(|seen| seen.ending().is_none()), &met) {
        (Some(seen), met) if met.as_ref().is_none_or(|met| *met == seen.uid) => seen.uid,
        (_, None) if settings.claim.is_some() => replace(sandbox, settings, &cluster).await?,
        _ => return Err(lose(sandbox, settings, cluster.watch.pod(&name))),
    };
    let mut give_up = None;
    loop {
        let seen = fence::await_behind(&cluster, settings, (&name, &uid), |seen| {
            seen.stage == Stage::Running
        })
        .await?;
        let meet = async {
            let (stream, cut) = cluster
                .exec((&name, MAIN), &[DAEMON, "relay", SOCKET])
                .await?;
            let daemon = Daemon::handshake(stream).await?.with_close_signal(cut);
            check_volume(sandbox, &daemon).await?;
            // The exec stream can lead to a container of which the watch has yet to hear.
            let seen = cluster.pod(&name).await?.unwrap_or(seen);
            if last_met(sandbox).is_some_and(|(_, restarts)| seen.restarts > restarts) {
                sandbox.set_notice(
                    death(sandbox, &seen).message
                        + ". Its processes are gone, and so are files outside its workspace and home",
                );
            }
            fs::write(record(sandbox), format!("{uid} {}", seen.restarts))
                .map_err(state_write_error)?;
            Ok::<_, Failure>(daemon)
        };
        match meet.await {
            // The cluster learns of a container's end, and its node of its start, a moment late.
            Err(failure)
                if failure.reason == Reason::Unavailable
                    && *give_up.get_or_insert(Instant::now() + ANSWER) > Instant::now() =>
            {
                time::sleep(Duration::from_millis(300)).await
            }
            Err(failure)
                if cluster
                    .watch
                    .pod(&name)
                    .is_some_and(|seen| seen.ending().is_some())
                    && failure.reason != Reason::Setup =>
            {
                return Err(lose(sandbox, settings, cluster.watch.pod(&name)));
            }
            met => return met,
        }
    }
}

/// A node that is rebuilt starts its pods again, with empty volumes.
async fn check_volume(sandbox: &SandboxContext, daemon: &Daemon) -> Result<()> {
    let read = async {
        daemon
            .files()
            .read(ReadRequest {
                path: VOLUME_ID.into(),
            })
            .await?
            .into_inner()
            .message()
            .await
    };
    let id = with_daemon_timeout(ANSWER, read).await??;
    let (id, file) = (
        id.unwrap_or_default().data,
        sandbox.directory.join("volume-id"),
    );
    match fs::read(&file).unwrap_or_default() {
        known if known.is_empty() => {
            fs::write(file, &id[..id.len().min(64)]).map_err(state_write_error)
        }
        // It may have been put back.
        known if known == id => fs::remove_file(sandbox.directory.join("lost")).or(Ok(())),
        _ => Err(without_files(
            sandbox,
            format!(
                "the volume of the pod {} has lost the sandbox's files, as when a node is rebuilt",
                pod_name(sandbox)
            ),
        )),
    }
}

/// From now on it is listed as lost.
fn without_files(sandbox: &SandboxContext, problem: String) -> Failure {
    let _ = fs::write(sandbox.directory.join("lost"), "");
    Reason::NotFound
        .because(problem)
        .hint(format!("run `sandboxctl rm {}`", sandbox.name))
}

/// Returns the new pod's UID.
async fn replace(sandbox: &SandboxContext, settings: &Pod, cluster: &Cluster) -> Result<String> {
    let name = pod_name(sandbox);
    if !cluster.delete_pod(&name).await? {
        return Err(Reason::Unavailable
            .because(format!(
                "the earlier pod {name} has not ended, so its node may be cut off"
            ))
            .hint("try again once the cluster has deleted it"));
    }
    if cluster
        .own(Kind::Claim, &name)
        .await?
        .is_none_or(|claim| !claim["metadata"]["deletionTimestamp"].is_null())
    {
        return Err(without_files(
            sandbox,
            format!("the claim {name} was deleted, with the sandbox's files"),
        ));
    }
    if !settings.has_network {
        fence::raise(cluster).await?;
    }
    cluster
        .create(
            Kind::Pod,
            &manifest::pod(sandbox, settings, &cluster.controller),
        )
        .await
}

/// Reports a pod's end. With a claim that is done once, and the next use starts another.
fn lose(sandbox: &SandboxContext, settings: &Pod, seen: Option<Seen>) -> Failure {
    let words = seen
        .as_ref()
        .and_then(Seen::ending)
        .unwrap_or("it was deleted");
    let problem = format!("the pod {} is lost: {words}", pod_name(sandbox));
    if settings.claim.is_none() {
        return Reason::NotFound.because(problem).hint(format!(
            "its files ended with it; run `sandboxctl rm {}`",
            sandbox.name
        ));
    }
    let failure = Reason::Unavailable
        .because(problem)
        .hint("its processes are gone; the next call starts a new pod on its claim");
    let _ = fs::remove_file(record(sandbox));
    recorded(sandbox, failure)
}

fn death(sandbox: &SandboxContext, seen: &Seen) -> Failure {
    let words = seen
        .death
        .as_deref()
        .unwrap_or("its node no longer says why");
    let problem = format!("the daemon in the pod {} died: {words}", pod_name(sandbox));
    recorded(
        sandbox,
        Reason::Unavailable
            .because(problem)
            .hint("it starts again with its workspace"),
    )
}

fn recorded(sandbox: &SandboxContext, failure: Failure) -> Failure {
    sandbox.record_external_stop("by the cluster", &failure);
    failure
}

/// Why a connection has just dropped, if the pod is the cause.
async fn explain(sandbox: &SandboxContext, backend: &KubernetesBackend) -> Option<Failure> {
    let settings = &backend.settings;
    let ((cluster, name), (uid, restarts)) =
        (open(sandbox, backend).await.ok()?, last_met(sandbox)?);
    let has_news = |seen: &Seen| seen.stage != Stage::Running || seen.restarts > restarts;
    let seen = cluster.watch.until((&name, &uid), NEWS, has_news).await?;
    if seen.ending().is_some() {
        return Some(lose(sandbox, settings, Some(seen)));
    }
    // The next call need not be told again.
    let _ = fs::write(record(sandbox), format!("{uid} {}", restarts + 1));
    Some(death(sandbox, &seen))
}

async fn observe(sandbox: &SandboxContext, backend: &KubernetesBackend) -> MachineStatus {
    let settings = &backend.settings;
    let Ok(Ok((cluster, name))) =
        time::timeout(Duration::from_secs(5), open(sandbox, backend)).await
    else {
        return MachineStatus {
            relayed: true,
            ..MachineStatus::default()
        };
    };
    let seen = cluster
        .watch
        .pod(&name)
        .filter(|seen| last_met(sandbox).is_none_or(|(uid, _)| uid == seen.uid));
    MachineStatus {
        running: Some(
            seen.as_ref()
                .is_some_and(|seen| seen.stage == Stage::Running),
        ),
        lost: sandbox.directory.join("lost").exists()
            || settings.claim.is_none() && seen.is_none_or(|seen| seen.ending().is_some()),
        relayed: true,
        daemon_pid: None,
    }
}

/// Refuses what the pod could not honour.
async fn check_life(
    sandbox: &SandboxContext,
    backend: &KubernetesBackend,
    idle_ms: Option<u64>,
    ttl_ends_ms: Option<i64>,
) -> Result<()> {
    let settings = &backend.settings;
    if idle_ms.is_some() && settings.claim.is_none() {
        return Err(resolve::cannot_rest());
    }
    let (cluster, name) = open(sandbox, backend).await?;
    let pod = cluster.own(Kind::Pod, &name).await?.unwrap_or_default();
    match pod["metadata"]["annotations"][TTL_ENDS]
        .as_str()
        .and_then(|end| end.parse::<i64>().ok())
    {
        Some(end) if ttl_ends_ms.is_none_or(|wanted| wanted > end) => Err(Reason::Setup
            .because("Kubernetes cannot put off a pod's deadline, so the TTL can only be shortened")
            .hint("for a sandbox that may need more time, use --lease")),
        _ => Ok(()),
    }
}

/// Without a claim the pod must stay, since it holds the files.
async fn stop(sandbox: &SandboxContext, backend: &KubernetesBackend) -> Result<()> {
    let settings = &backend.settings;
    if settings.claim.is_none() {
        return Ok(());
    }
    let (cluster, name) = open(sandbox, backend).await?;
    let _ = fs::remove_file(record(sandbox));
    cluster.delete_pod(&name).await.map(drop)
}

async fn remove(sandbox: &SandboxContext, backend: &KubernetesBackend) -> Result<()> {
    let settings = &backend.settings;
    let (cluster, name) = open(sandbox, backend).await?;
    if settings.claim.is_some() {
        cluster.delete(Kind::Claim, &name).await?;
    }
    cluster.delete_pod(&name).await.map(drop)
}
