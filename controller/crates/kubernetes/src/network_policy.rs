//! Isolates a pod from the network, and verifies that the cluster enforces that.
//!
//! Any cluster accepts a NetworkPolicy, but only some network plugins enforce one. So a pod starts under a policy that lets it
//! and a probe pod reach each other, and they must. Then it is labelled for the deny-all policy, and they must not.
//! Until then the gate, its first init container, lets no other container start. The gate runs our own image.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use sandboxctl_host::id::new_id;
use sandboxd_proto::{Failure, PROBE_PORT, Reason, Result};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    time::{self, Instant},
};

use crate::{
    cluster::{API_TIMEOUT, Cluster, Kind},
    json::{items, merge},
    manifest::{
        self, DAEMON_IMAGE_PATH, GATE_CONTAINER, MAIN_CONTAINER, NETWORK_LABEL, PROGRAM_DIR,
    },
    settings::PodSettings,
    status::{PodStatus, Stage},
    watch::PodRef,
};

/// How long a network plugin has to follow a change of a pod's labels.
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_secs(1);
const PROBE_POD_PREFIX: &str = "sandboxctl-probe-";
/// A probe pod ends by itself, in case its controller is killed.
const PROBE_POD_LIFETIME_SECS: u64 = 24 * 3600;
const OPT_OUT_HINT: &str =
    r#"or set network = "cluster" in the profile to give sandboxes the cluster's network"#;

/// Applies both policies. Call this before creating a pod, so that a plugin can isolate the pod from its start.
pub(crate) async fn apply(cluster: &Cluster) -> Result<()> {
    let deny_all = policy("sandboxctl-deny-all", "none", json!({}));
    cluster.apply(Kind::Policy, &deny_all).await?;

    // The probe port is open to every pod, so that only a sandbox's own policy can keep it from the probe.
    let every_pod = json!([{"podSelector": {}}]);
    let ports = json!([{"port": PROBE_PORT}]);
    let rules = json!({
        "ingress": [{"from": every_pod, "ports": ports}],
        "egress": [{"to": every_pod, "ports": ports}],
    });
    let allow_probes = policy("sandboxctl-probes", "probe", rules);
    cluster.apply(Kind::Policy, &allow_probes).await
}

/// A policy for the pods whose [`NETWORK_LABEL`] label is `network`.
fn policy(name: &str, network: &str, rules: Value) -> Value {
    let mut spec = json!({
        "podSelector": {"matchLabels": {NETWORK_LABEL: network}},
        "policyTypes": ["Ingress", "Egress"],
    });
    merge(&mut spec, rules);
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": name},
        "spec": spec,
    })
}

/// Like [`Cluster::wait_for_pod`], but verifies the pod's isolation whenever it waits at its gate.
/// The gate runs again if the node rebuilds the pod's network.
pub(crate) async fn wait_and_verify(
    cluster: &Cluster,
    settings: &PodSettings,
    pod: PodRef<'_>,
    is_done: impl Fn(&PodStatus) -> bool,
) -> Result<PodStatus> {
    let mut handled_gate = None;
    loop {
        let is_at_new_gate = |status: &PodStatus| {
            matches!(status.stage, Stage::Gated(_)) && handled_gate.as_ref() != Some(&status.stage)
        };
        let status = cluster
            .wait_for_pod(settings, pod, |status| {
                is_done(status) || is_at_new_gate(status)
            })
            .await?;
        if !is_at_new_gate(&status) {
            return Ok(status);
        }
        verify_with_retries(cluster, settings, pod, &status).await?;
        handled_gate = Some(status.stage);
    }
}

/// Retries a test that broke off, until it passes or the pod has left the stage of `gated`.
async fn verify_with_retries(
    cluster: &Cluster,
    settings: &PodSettings,
    pod: PodRef<'_>,
    gated: &PodStatus,
) -> Result<()> {
    let deadline = Instant::now() + API_TIMEOUT;
    while let Err(failure) = verify_and_open_gate(cluster, settings, pod.name, &gated.ip).await {
        if failure.reason != Reason::Unavailable || Instant::now() > deadline {
            return Err(failure);
        }
        let changed = cluster
            .watch
            .wait_for(pod, RETRY_DELAY, |status| status.stage != gated.stage)
            .await;
        if changed.is_some() {
            break;
        }
    }
    Ok(())
}

/// Tests the isolation of the pod `name`, and only then lets its other containers start. The order of the steps matters.
async fn verify_and_open_gate(
    cluster: &Cluster,
    settings: &PodSettings,
    name: &str,
    ip: &str,
) -> Result<()> {
    let probe = find_or_start_probe_pod(cluster, settings).await?;
    let (inside, outside) = tokio::try_join!(
        Prober::start(cluster, name, GATE_CONTAINER),
        Prober::start(cluster, &probe.name, MAIN_CONTAINER)
    )?;
    let mut test = ConnectivityTest {
        inside,
        outside,
        sandbox_ip: ip,
        probe_ip: &probe.ip,
    };

    // 1. Under the probe policy, the pods must reach each other. Otherwise step 2 would prove nothing.
    set_network_label(cluster, name, "probe").await?;
    if test.poll_until(Connectivity::OPEN).await? != Connectivity::OPEN {
        return Err(Reason::Setup
            .because("cannot test the network policy: two pods that it lets through do not reach each other")
            .hint(format!("mend the cluster's network, {OPT_OUT_HINT}")));
    }

    // 2. Under the deny-all policy, neither may reach the other.
    set_network_label(cluster, name, "none").await?;
    let observed = test.poll_until(Connectivity::BLOCKED).await?;
    if observed != Connectivity::BLOCKED {
        let leak = if observed.egress {
            "reached another pod"
        } else {
            "was reached by another pod"
        };
        return Err(Reason::Setup
            .because(format!(
                "this cluster does not enforce network policies: the sandbox {leak} despite one"
            ))
            .hint(format!(
                "install a network plugin that does, {OPT_OUT_HINT}"
            )));
    }

    // 3. No other policy may allow the pod any traffic.
    check_other_policies(cluster, name).await?;

    // 4. Neither pod may have passed step 2 by ceasing to listen.
    if !test.outside.ask("127.0.0.1").await? || !test.inside.ask("127.0.0.1").await? {
        return Err(test_interrupted());
    }

    // 5. Open the gate.
    test.inside.ask("open").await?;
    Ok(())
}

async fn set_network_label(cluster: &Cluster, name: &str, network: &str) -> Result<()> {
    let patch = json!({"metadata": {"labels": {NETWORK_LABEL: network}}});
    cluster.patch(Kind::Pod, name, &patch).await
}

/// Refuses any policy that allows the pod `name` some traffic.
/// Policies add up, so one that lets the pod reach only the outside would pass the connectivity test.
pub(crate) async fn check_other_policies(cluster: &Cluster, name: &str) -> Result<()> {
    let (pod, policies) = tokio::try_join!(
        cluster.get_owned(Kind::Pod, name),
        cluster.list(Kind::Policy)
    )?;
    let labels = pod.unwrap_or_default()["metadata"]["labels"].take();
    let labels = serde_json::from_value(labels).unwrap_or_default();
    for policy in &policies {
        if allows_traffic(&policy["spec"]) && may_select(&policy["spec"], &labels) {
            return Err(Reason::Setup
                .because(format!(
                    "the network policy {} would open a way for the sandbox",
                    policy["metadata"]["name"]
                ))
                .hint(format!(
                    "have it pass over pods labelled {NETWORK_LABEL}=none, {OPT_OUT_HINT}"
                )));
        }
    }
    Ok(())
}

fn allows_traffic(spec: &Value) -> bool {
    let has_rules = |policy_type: &str| {
        let is_enabled = items(&spec["policyTypes"]).any(|listed| listed == policy_type);
        is_enabled && items(&spec[policy_type.to_lowercase()]).count() > 0
    };
    has_rules("Ingress") || has_rules("Egress")
}

/// Whether a policy selects a pod with `labels`. A selector that cannot be parsed is assumed to.
fn may_select(spec: &Value, labels: &BTreeMap<String, String>) -> bool {
    let Ok(selector) = serde_json::from_value::<LabelSelector>(spec["podSelector"].clone()) else {
        return true;
    };
    match Selector::try_from(selector) {
        Ok(selector) => selector.matches(labels),
        Err(_) => true,
    }
}

/// A helper pod that listens on the probe port.
struct ProbePod {
    name: String,
    ip: String,
}

async fn find_or_start_probe_pod(cluster: &Cluster, settings: &PodSettings) -> Result<ProbePod> {
    let _guard = cluster.probe_lock.lock().await;
    let is_listening = |status: &PodStatus| status.stage == Stage::Running && status.is_ready;
    for (name, status) in cluster.watch.helpers() {
        if !name.starts_with(PROBE_POD_PREFIX) {
            continue;
        }
        if is_listening(&status) {
            return Ok(ProbePod {
                name,
                ip: status.ip,
            });
        }
        cluster.delete(Kind::Pod, &name).await?;
        cluster.watch.forget(&name);
    }
    let name = format!("{PROBE_POD_PREFIX}{}", new_id(6)?);
    let spec =
        json!({"containers": [manifest::in_daemon_image(MAIN_CONTAINER, settings, &["listen"])]});
    let manifest = manifest::helper_pod(
        settings,
        &name,
        &cluster.controller_id,
        PROBE_POD_LIFETIME_SECS,
        spec,
    );
    let uid = cluster.create(Kind::Pod, &manifest).await?;
    let pod = PodRef {
        name: &name,
        uid: &uid,
    };
    let status = cluster.wait_for_pod(settings, pod, is_listening).await?;
    Ok(ProbePod {
        name,
        ip: status.ip,
    })
}

/// Which connections succeed between the sandbox's pod and the probe pod.
#[derive(Clone, Copy, PartialEq)]
struct Connectivity {
    egress: bool,
    ingress: bool,
}

impl Connectivity {
    const OPEN: Self = Self {
        egress: true,
        ingress: true,
    };
    const BLOCKED: Self = Self {
        egress: false,
        ingress: false,
    };
}

struct ConnectivityTest<'a> {
    /// The prober in the sandbox's pod.
    inside: Prober,
    /// The prober in the probe pod.
    outside: Prober,
    sandbox_ip: &'a str,
    probe_ip: &'a str,
}

impl ConnectivityTest<'_> {
    /// Probes both directions until they are as `expected` or time runs out, and returns the last result.
    async fn poll_until(&mut self, expected: Connectivity) -> Result<Connectivity> {
        let deadline = Instant::now() + PROPAGATION_TIMEOUT;
        loop {
            let (egress, ingress) = tokio::try_join!(
                self.inside.ask(self.probe_ip),
                self.outside.ask(self.sandbox_ip)
            )?;
            let observed = Connectivity { egress, ingress };
            if observed == expected || Instant::now() >= deadline {
                return Ok(observed);
            }
            time::sleep(POLL_INTERVAL).await;
        }
    }
}

/// A running `sandboxd pod probe`. It answers `y` or `n` once when it starts, and once for each line that it is sent.
struct Prober(DuplexStream);

impl Prober {
    async fn start(cluster: &Cluster, pod: &str, container: &str) -> Result<Self> {
        let argv = [DAEMON_IMAGE_PATH, "pod", "probe", PROGRAM_DIR];
        let exec = cluster.exec(pod, container, &argv).await?;
        let mut prober = Self(exec.stream);
        prober.read_answer().await?;
        Ok(prober)
    }

    /// Sends an address to connect to, or `open` to open the gate.
    async fn ask(&mut self, line: &str) -> Result<bool> {
        let line = format!("{line}\n");
        self.0
            .write_all(line.as_bytes())
            .await
            .map_err(|_| test_interrupted())?;
        self.read_answer().await
    }

    async fn read_answer(&mut self) -> Result<bool> {
        match time::timeout(API_TIMEOUT, self.0.read_u8()).await {
            Ok(Ok(b'y')) => Ok(true),
            Ok(Ok(b'n')) => Ok(false),
            _ => Err(test_interrupted()),
        }
    }
}

fn test_interrupted() -> Failure {
    Reason::Unavailable
        .because("the test of the network policy broke off")
        .hint("try again")
}
