//! Condenses a pod's status into a [`Stage`], and keeps the cluster's messages for errors.

use sandboxd_proto::{Failure, Reason, Result};
use serde_json::Value;

use crate::{
    json::{find_named, items, text},
    manifest::{GATE_CONTAINER, MAIN_CONTAINER, NETWORK_LABEL, SANDBOX_LABEL},
};

/// The reasons for a container to wait that will not clear by themselves.
const FATAL_WAIT_REASONS: [&str; 8] = [
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ErrImagePull",
    "ImageInspectError",
    "ImagePullBackOff",
    "InvalidImageName",
    "RunContainerError",
];
const DAEMON_IMAGE_HINT: &str =
    "check that `kubernetes.daemon_image` is one that `sandboxctl image build daemon` made";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Starting,
    Unschedulable(String),
    /// The pod will not start.
    Stuck(Failure),
    /// The pod waits for its network policy to be verified. Holds the ID of the gate container.
    Gated(String),
    Running,
    /// The daemon died, and the node will start it again.
    Restarting(String),
    Ended(Failure),
}

#[derive(Clone, Debug)]
pub(crate) struct PodStatus {
    pub uid: String,
    pub stage: Stage,
    /// The pod's object no longer exists.
    pub is_gone: bool,
    /// The pod is a survey or a probe, and not a sandbox.
    pub is_helper: bool,
    /// The pod's node answers, and its containers run.
    pub is_ready: bool,
    /// Empty until the pod has an address.
    pub ip: String,
    pub restarts: u64,
    /// How the daemon last exited.
    pub last_exit: Option<String>,
    /// For a helper pod, each container that has ended or cannot start.
    pub outcomes: Vec<Outcome>,
    pub warning: Option<Warning>,
}

#[derive(Clone, Debug)]
pub(crate) struct Outcome {
    pub container: String,
    /// The termination message of a container that succeeded, or why it failed.
    pub result: Result<String>,
}

/// A problem that only events report, before a pod has its address.
#[derive(Clone, Debug)]
pub(crate) struct Warning {
    pub message: String,
    /// A healthy start can have this problem for minutes.
    pub may_be_slow: bool,
}

impl Warning {
    pub(crate) fn parse(event: &Value) -> Option<Self> {
        let may_be_slow = match text(&event["reason"]) {
            "FailedAttachVolume" | "FailedMount" => true,
            "FailedCreatePodSandBox" | "ProvisioningFailed" => false,
            _ => return None,
        };
        Some(Self {
            message: describe(event),
            may_be_slow,
        })
    }
}

impl Outcome {
    fn parse(container: &Value) -> Option<Self> {
        let terminated = &container["state"]["terminated"];
        let result = if terminated["exitCode"] == 0 {
            Ok(text(&terminated["message"]).to_owned())
        } else {
            Err(container_failure(container)?)
        };
        Some(Self {
            container: text(&container["name"]).to_owned(),
            result,
        })
    }
}

impl PodStatus {
    pub(crate) fn parse(pod: &Value) -> Self {
        let status = &pod["status"];
        let containers = &status["containerStatuses"];
        let main = find_named(containers, MAIN_CONTAINER).unwrap_or(&Value::Null);
        let terminated = main["state"]
            .get("terminated")
            .or(main["lastState"].get("terminated"));
        let last_exit = terminated.map(describe);
        let is_helper = pod["metadata"]["labels"][SANDBOX_LABEL].is_null();
        let outcomes = if is_helper {
            items(containers).filter_map(Outcome::parse).collect()
        } else {
            Vec::new()
        };
        Self {
            uid: text(&pod["metadata"]["uid"]).to_owned(),
            stage: stage(pod, main, last_exit.as_deref()),
            is_gone: false,
            is_helper,
            is_ready: find_condition(status, "Ready", "True").is_some(),
            ip: text(&status["podIP"]).to_owned(),
            restarts: main["restartCount"].as_u64().unwrap_or(0),
            last_exit,
            outcomes,
            warning: None,
        }
    }

    pub(crate) fn mark_deleted(&mut self) {
        self.is_gone = true;
        if !self.has_ended() {
            self.stage = Stage::Ended(deleted());
        }
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.end_cause().is_some()
    }

    pub(crate) fn end_cause(&self) -> Option<&Failure> {
        match &self.stage {
            Stage::Ended(cause) => Some(cause),
            _ => None,
        }
    }
}

fn stage(pod: &Value, main: &Value, last_exit: Option<&str>) -> Stage {
    let status = &pod["status"];
    if !pod["metadata"]["deletionTimestamp"].is_null() {
        return Stage::Ended(disruption(status).unwrap_or_else(deleted));
    }
    if status["phase"] == "Failed" || status["phase"] == "Succeeded" {
        let cause = disruption(status).or_else(|| first_container_failure(status));
        return Stage::Ended(cause.unwrap_or_else(|| Reason::Setup.because("its daemon ended")));
    }
    if main["state"]["running"].is_object() {
        return Stage::Running;
    }
    let running_gate = items(&status["initContainerStatuses"]).find(|container| {
        container["name"] == GATE_CONTAINER && container["state"]["running"].is_object()
    });
    if let Some(gate) = running_gate
        && pod["metadata"]["labels"][NETWORK_LABEL] != "cluster"
        && status["podIP"].is_string()
    {
        return Stage::Gated(gate["containerID"].to_string());
    }
    if let Some(last_exit) = last_exit {
        return Stage::Restarting(match main["state"].get("waiting") {
            Some(waiting) => format!("{last_exit}; {}", describe(waiting)),
            None => last_exit.to_owned(),
        });
    }
    if let Some(condition) = find_condition(status, "PodScheduled", "False") {
        return Stage::Unschedulable(describe(condition));
    }
    match first_container_failure(status) {
        Some(failure) => Stage::Stuck(failure),
        None => Stage::Starting,
    }
}

fn find_condition<'a>(status: &'a Value, kind: &str, value: &str) -> Option<&'a Value> {
    items(&status["conditions"])
        .find(|condition| condition["type"] == kind && condition["status"] == value)
}

fn deleted() -> Failure {
    Reason::Setup.because("it was deleted")
}

/// Why the cluster ended the pod, such as an eviction.
fn disruption(status: &Value) -> Option<Failure> {
    let subject = if status["reason"].is_string() {
        status
    } else {
        find_condition(status, "DisruptionTarget", "True")?
    };
    Some(Reason::Setup.because(describe(subject)))
}

fn first_container_failure(status: &Value) -> Option<Failure> {
    items(&status["initContainerStatuses"])
        .chain(items(&status["containerStatuses"]))
        .find_map(container_failure)
}

/// Why a container has crashed or cannot start.
fn container_failure(container: &Value) -> Option<Failure> {
    let waiting = &container["state"]["waiting"];
    let mut terminated = container["state"].get("terminated");
    if terminated.is_none() && waiting.is_object() {
        terminated = container["lastState"].get("terminated");
    }
    let message = match terminated {
        Some(terminated) if terminated["exitCode"] != 0 => describe(terminated),
        _ if FATAL_WAIT_REASONS.contains(&text(&waiting["reason"])) => describe(waiting),
        _ => return None,
    };
    // A node lets only so many pulls start in a second, and tries the rest again.
    if message.contains("pull QPS") {
        return None;
    }
    // The termination message of one of our containers is what the daemon printed.
    let failure = Failure::from_printed(Reason::Setup, &message);
    if container["name"] == GATE_CONTAINER {
        return Some(failure.default_hint(DAEMON_IMAGE_HINT));
    }
    Some(failure)
}

/// Joins the reason, exit code and message of a state, a condition or an event.
/// The message is truncated, because a sandbox can write that of its own container.
fn describe(subject: &Value) -> String {
    let mut description = subject["reason"].as_str().unwrap_or("Error").to_owned();
    if let Some(code) = subject["exitCode"].as_i64() {
        description += &format!(", exit code {code}");
    }
    let message = text(&subject["message"]).trim();
    if !message.is_empty() {
        description += &format!(": {message:.1000}");
    }
    description
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn gate_failure(termination_message: &str) -> Failure {
        let terminated = json!({"exitCode": 1, "message": termination_message});
        let gate = json!({"name": GATE_CONTAINER, "state": {"terminated": terminated}});
        container_failure(&gate).unwrap()
    }

    #[test]
    fn a_gate_that_prints_a_hint_keeps_it() {
        let printed = Reason::Setup.because("no room").hint("make some");
        let failure = gate_failure(&printed.to_string());
        assert!(failure.message.ends_with("no room"), "{}", failure.message);
        assert_eq!(failure.hint, printed.hint);
    }

    #[test]
    fn a_gate_that_prints_no_hint_points_at_the_daemon_image() {
        let failure = gate_failure("exec format error");
        assert_eq!(failure.hint.as_deref(), Some(DAEMON_IMAGE_HINT));
    }
}
