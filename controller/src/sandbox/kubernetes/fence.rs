//! Cuts a pod off from the network, and proves it.
//!
//! Any cluster takes a NetworkPolicy, but only some network plugins enforce one. So the pod tries to reach a probe of our
//! own, and another probe tries to reach the pod. That the two probes reach each other shows that the test can fail.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use sandboxd_proto::{Failure, PROBE_PORT, Reason, Result};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    time::{self, Instant},
};

use super::{
    cluster::{ANSWER, Cluster, Kind},
    manifest::{self, DAEMON, IN_ITS_IMAGE, MAIN, NETWORK},
    status::{Stage, list},
};
use crate::sandbox::spec::Pod;

/// How long a network plugin has to apply a policy to a new pod.
const LAG: Duration = Duration::from_secs(10);
/// A probe ends by itself, in case its controller is killed.
const PROBE_SECONDS: u64 = 24 * 3600;
const LIFT: &str = r#"or set network = "cluster" in the profile to give sandboxes the cluster's network"#;

/// Before the pod is made, so that a plugin that fences from the start can.
pub(super) async fn raise(cluster: &Cluster) -> Result<()> {
    let policy = |name: &str, network: &str, rules: Value| {
        let mut spec =
            json!({"podSelector": {"matchLabels": {NETWORK: network}}, "policyTypes": ["Ingress", "Egress"]});
        manifest::merge(&mut spec, rules);
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": name}, "spec": spec})
    };
    let (all, ports) = (json!([{"podSelector": {}}]), json!([{"port": PROBE_PORT}]));
    let open = json!({"ingress": [{"from": all, "ports": ports}], "egress": [{"to": all, "ports": ports}]});
    cluster.apply(Kind::Policy, &policy("sandboxctl-deny-all", "none", json!({}))).await?;
    cluster.apply(Kind::Policy, &policy("sandboxctl-probes", "probe", open)).await
}

/// The names and addresses of the listener and the caller. They are started if need be.
pub(super) async fn probes(cluster: &Cluster, settings: &Pod) -> Result<[(String, String); 2]> {
    let _sole = cluster.probes.lock().await;
    let start = async |role: &str| {
        let name = format!("sandboxctl-{role}-{}", cluster.controller);
        let uid = match cluster.watch.pod(&name).filter(|seen| seen.stage == Stage::Running) {
            Some(seen) => seen.uid,
            None => {
                cluster.delete_pod(&name).await?;
                let own = json!({"containers": [manifest::in_daemon_image(MAIN, settings, ["listen".into()])]});
                cluster
                    .create(
                        Kind::Pod,
                        &manifest::helper(settings, (&name, &cluster.controller), "probe", PROBE_SECONDS, own),
                    )
                    .await?
            }
        };
        cluster.await_running(settings, (&name, &uid)).await.map(|seen| (name, seen.ip))
    };
    tokio::try_join!(start("listener"), start("caller")).map(Into::into)
}

pub(super) async fn prove(cluster: &Cluster, settings: &Pod, name: &str, ip: &str) -> Result<()> {
    check_others(cluster, name).await?;
    let [(_, listener), (caller, _)] = probes(cluster, settings).await?;
    let (mut inside, mut outside) =
        tokio::try_join!(Prober::start(cluster, name, DAEMON), Prober::start(cluster, &caller, IN_ITS_IMAGE))?;
    let give_up = Instant::now() + LAG;
    loop {
        // The probes must work both before the test and after it.
        let worked = outside.reaches(&listener).await?;
        let (gets_out, gets_in) = tokio::try_join!(inside.reaches(&listener), outside.reaches(ip))?;
        let (problem, hint) = if gets_out || gets_in {
            let what = if gets_out { "reached another pod" } else { "was reached by another pod" };
            (
                format!("this cluster does not enforce network policies: the sandbox {what} despite one"),
                "install a network plugin that does",
            )
        } else if !worked || !outside.reaches(&listener).await? {
            (
                "cannot test the network policy: two pods that it lets through do not reach each other".into(),
                "mend the cluster's network",
            )
        } else {
            return Ok(());
        };
        if Instant::now() > give_up {
            return Err(Reason::Setup.because(problem).hint(format!("{hint}, {LIFT}")));
        }
        time::sleep(Duration::from_millis(200)).await;
    }
}

/// Policies add up, so another that lets the pod reach only the outside would pass the test.
async fn check_others(cluster: &Cluster, name: &str) -> Result<()> {
    let (pod, policies) = tokio::try_join!(cluster.own(Kind::Pod, name), cluster.list(Kind::Policy))?;
    let labels: BTreeMap<String, String> =
        serde_json::from_value(pod.unwrap_or_default()["metadata"]["labels"].take()).unwrap_or_default();
    let opens = |policy: &&Value| {
        let spec = &policy["spec"];
        let has_rules = |kind: &str| {
            list(&spec["policyTypes"]).any(|own| own == kind) && list(&spec[kind.to_lowercase()]).count() > 0
        };
        let selector = serde_json::from_value::<LabelSelector>(spec["podSelector"].clone()).ok();
        let selector = selector.and_then(|selector| Selector::try_from(selector).ok());
        (has_rules("Ingress") || has_rules("Egress")) && selector.is_none_or(|selector| selector.matches(&labels))
    };
    policies.iter().find(opens).map_or(Ok(()), |policy| {
        Err(Reason::Setup
            .because(format!("the network policy {} would open a way for the sandbox", policy["metadata"]["name"]))
            .hint(format!("have it pass over pods labelled {NETWORK}=none, {LIFT}")))
    })
}

/// `sandboxd pod probe` in some pod.
struct Prober(DuplexStream);

impl Prober {
    async fn start(cluster: &Cluster, pod: &str, program: &str) -> Result<Self> {
        let mut prober = Self(cluster.exec(pod, &[program, "pod", "probe"]).await?.0);
        prober.answer().await.map(|_| prober)
    }

    async fn reaches(&mut self, ip: &str) -> Result<bool> {
        self.0.write_all(format!("{ip}\n").as_bytes()).await.map_err(|_| broken())?;
        self.answer().await
    }

    async fn answer(&mut self) -> Result<bool> {
        match time::timeout(ANSWER, self.0.read_u8()).await {
            Ok(Ok(answer @ (b'y' | b'n'))) => Ok(answer == b'y'),
            _ => Err(broken()),
        }
    }
}

fn broken() -> Failure {
    Reason::Unavailable.because("the test of the network policy broke off").hint("try again")
}
