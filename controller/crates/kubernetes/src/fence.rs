//! Cuts a pod off from the network, and proves it.
//!
//! Any cluster takes a NetworkPolicy, but only some network plugins enforce one. So a pod starts under a policy that lets it
//! and a probe of our own reach each other, and they must. Then it is labelled for the deny-all policy, and they must not.
//! Until then its first container, which is of our own image, lets no other start.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use sandboxctl_host::stamp;
use sandboxd_proto::{Failure, PROBE_PORT, Reason, Result};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    time::{self, Instant},
};

use super::{
    cluster::{ANSWER, Cluster, Kind},
    manifest::{self, GATE, IN_ITS_IMAGE, MAIN, NETWORK, PROGRAM},
    status::{Seen, Stage, list},
};
use crate::settings::Pod;

/// How long a network plugin has to follow a pod's labels.
const LAG: Duration = Duration::from_secs(15);
const PROBE: &str = "sandboxctl-probe-";
/// A probe ends by itself, in case its controller is killed.
const PROBE_SECONDS: u64 = 24 * 3600;
const LIFT: &str =
    r#"or set network = "cluster" in the profile to give sandboxes the cluster's network"#;

/// Before the pod is made, so that a plugin that fences from the start can.
pub(super) async fn raise(cluster: &Cluster) -> Result<()> {
    let policy = |name: &str, network: &str, rules: Value| {
        let mut spec = json!({"podSelector": {"matchLabels": {NETWORK: network}}, "policyTypes": ["Ingress", "Egress"]});
        manifest::merge(&mut spec, rules);
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": name}, "spec": spec})
    };
    let (all, ports) = (json!([{"podSelector": {}}]), json!([{"port": PROBE_PORT}]));
    // Open to every pod, so that only a sandbox's own policy can keep it from the probe.
    let open = json!({"ingress": [{"from": all, "ports": ports}], "egress": [{"to": all, "ports": ports}]});
    cluster
        .apply(
            Kind::Policy,
            &policy("sandboxctl-deny-all", "none", json!({})),
        )
        .await?;
    cluster
        .apply(Kind::Policy, &policy("sandboxctl-probes", "probe", open))
        .await
}

/// Like [`Cluster::await_pod`], for a pod that may wait for its proof. It does so again if its node rebuilds its network.
pub(super) async fn await_behind(
    cluster: &Cluster,
    settings: &Pod,
    pod: (&str, &str),
    is_done: impl Fn(&Seen) -> bool,
) -> Result<Seen> {
    let mut opened = None;
    loop {
        let waits = |seen: &Seen| {
            matches!(seen.stage, Stage::Gated(_)) && opened.as_ref() != Some(&seen.stage)
        };
        let seen = cluster
            .await_pod(settings, pod, |seen| is_done(seen) || waits(seen))
            .await?;
        if !waits(&seen) {
            return Ok(seen);
        }
        let give_up = Instant::now() + ANSWER;
        while let Err(failure) = prove(cluster, settings, pod.0, &seen.ip).await {
            let has_moved_on = cluster
                .watch
                .until(pod, Duration::from_secs(1), |now| now.stage != seen.stage);
            if failure.reason != Reason::Unavailable || Instant::now() > give_up {
                return Err(failure);
            } else if has_moved_on.await.is_some() {
                break;
            }
        }
        opened = Some(seen.stage);
    }
}

/// The name and the address of a pod that listens. One is started if need be.
async fn probe(cluster: &Cluster, settings: &Pod) -> Result<(String, String)> {
    let _sole = cluster.probes.lock().await;
    for (name, seen) in cluster
        .watch
        .helpers()
        .into_iter()
        .filter(|(name, _)| name.starts_with(PROBE))
    {
        if seen.stage == Stage::Running && seen.is_ready {
            return Ok((name, seen.ip));
        }
        cluster.delete(Kind::Pod, &name).await?;
        cluster.watch.forget(&name);
    }
    let (name, own) = (
        format!("{PROBE}{}", stamp::new_id(6)?),
        json!({"containers": [manifest::in_daemon_image(MAIN, settings, ["listen".into()])]}),
    );
    let uid = cluster
        .create(
            Kind::Pod,
            &manifest::helper(settings, (&name, &cluster.controller), PROBE_SECONDS, own),
        )
        .await?;
    let seen = cluster
        .await_pod(settings, (&name, &uid), |seen| {
            seen.stage == Stage::Running && seen.is_ready
        })
        .await?;
    Ok((name, seen.ip))
}

async fn prove(cluster: &Cluster, settings: &Pod, name: &str, ip: &str) -> Result<()> {
    let (probe, its_ip) = probe(cluster, settings).await?;
    let (mut inside, mut outside) = tokio::try_join!(
        Prober::start(cluster, (name, GATE)),
        Prober::start(cluster, (&probe, MAIN))
    )?;
    let refuse = |problem: &str, hint| {
        Err(Reason::Setup
            .because(problem)
            .hint(format!("{hint}, {LIFT}")))
    };
    for (network, is_open) in [("probe", true), ("none", false)] {
        cluster
            .patch(
                Kind::Pod,
                name,
                &json!({"metadata": {"labels": {NETWORK: network}}}),
            )
            .await?;
        let give_up = Instant::now() + LAG;
        loop {
            let (gets_out, gets_in) = tokio::try_join!(inside.ask(&its_ip), outside.ask(ip))?;
            if [gets_out, gets_in] == [is_open; 2] {
                break;
            } else if Instant::now() < give_up {
                time::sleep(Duration::from_millis(100)).await;
            } else if is_open {
                return refuse(
                    "cannot test the network policy: two pods that it lets through do not reach each other",
                    "mend the cluster's network",
                );
            } else {
                let what = if gets_out {
                    "reached another pod"
                } else {
                    "was reached by another pod"
                };
                let problem = format!(
                    "this cluster does not enforce network policies: the sandbox {what} despite one"
                );
                return refuse(&problem, "install a network plugin that does");
            }
        }
    }
    check_others(cluster, name).await?;
    // Neither has passed by ceasing to listen.
    if !(outside.ask("127.0.0.1").await? && inside.ask("127.0.0.1").await?) {
        return Err(broken());
    }
    inside.ask("open").await.map(drop)
}

/// Policies add up, so another that lets the pod reach only the outside would pass the test.
pub(super) async fn check_others(cluster: &Cluster, name: &str) -> Result<()> {
    let (pod, policies) =
        tokio::try_join!(cluster.own(Kind::Pod, name), cluster.list(Kind::Policy))?;
    let labels: BTreeMap<String, String> =
        serde_json::from_value(pod.unwrap_or_default()["metadata"]["labels"].take())
            .unwrap_or_default();
    let opens = |policy: &&Value| {
        let spec = &policy["spec"];
        let has_rules = |kind: &str| {
            list(&spec["policyTypes"]).any(|own| own == kind)
                && list(&spec[kind.to_lowercase()]).count() > 0
        };
        let selector = serde_json::from_value::<LabelSelector>(spec["podSelector"].clone()).ok();
        let selector = selector.and_then(|selector| Selector::try_from(selector).ok());
        (has_rules("Ingress") || has_rules("Egress"))
            && selector.is_none_or(|selector| selector.matches(&labels))
    };
    policies.iter().find(opens).map_or(Ok(()), |policy| {
        Err(Reason::Setup
            .because(format!(
                "the network policy {} would open a way for the sandbox",
                policy["metadata"]["name"]
            ))
            .hint(format!(
                "have it pass over pods labelled {NETWORK}=none, {LIFT}"
            )))
    })
}

/// `sandboxd pod probe` in some pod.
struct Prober(DuplexStream);

impl Prober {
    async fn start(cluster: &Cluster, container: (&str, &str)) -> Result<Self> {
        let mut prober = Self(
            cluster
                .exec(container, &[IN_ITS_IMAGE, "pod", "probe", PROGRAM])
                .await?
                .0,
        );
        prober.answer().await.map(|_| prober)
    }

    async fn ask(&mut self, line: &str) -> Result<bool> {
        self.0
            .write_all(format!("{line}\n").as_bytes())
            .await
            .map_err(|_| broken())?;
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
    Reason::Unavailable
        .because("the test of the network policy broke off")
        .hint("try again")
}
