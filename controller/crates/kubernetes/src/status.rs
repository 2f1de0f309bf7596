//! Reads how a pod stands, and keeps the cluster's words for it.

use serde_json::Value;

use super::manifest::{GATE, MAIN, NETWORK, SANDBOX};

/// Why a container waits for what will not come by itself.
const HOPELESS: [&str; 8] = [
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ErrImagePull",
    "ImageInspectError",
    "ImagePullBackOff",
    "InvalidImageName",
    "RunContainerError",
];
/// What only events tell of, before a pod has its address, and whether a healthy start can meet it for minutes.
const SETBACKS: [(&str, bool); 4] = [
    ("FailedAttachVolume", true),
    ("FailedCreatePodSandBox", false),
    ("FailedMount", true),
    ("ProvisioningFailed", false),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Starting,
    Unschedulable(String),
    /// It will not start.
    Stuck(String),
    /// It waits for its fence to be proved. This is the ID of the container that does.
    Gated(String),
    Running,
    /// Its daemon died, and the node will start it again.
    Restarting(String),
    Ended(String),
}

#[derive(Clone, Debug)]
pub(super) struct Seen {
    pub uid: String,
    pub stage: Stage,
    pub is_gone: bool,
    pub is_helper: bool,
    /// Its node answers, and its containers run.
    pub is_ready: bool,
    pub ip: String,
    pub restarts: u64,
    /// How its daemon last died.
    pub death: Option<String>,
    /// For a helper, each container that has ended or cannot start: its name, whether it ended well, and its words.
    pub outcomes: Vec<(String, bool, String)>,
    pub warning: Option<Warning>,
}

#[derive(Clone, Debug)]
pub(super) struct Warning {
    pub words: String,
    pub may_be_slow: bool,
}

impl Warning {
    pub(super) fn read(event: &Value) -> Option<Self> {
        let (_, may_be_slow) = *SETBACKS
            .iter()
            .find(|(reason, _)| event["reason"] == *reason)?;
        Some(Self {
            words: words(event),
            may_be_slow,
        })
    }
}

impl Seen {
    pub(super) fn read(pod: &Value) -> Self {
        let (status, text) = (&pod["status"], |value: &Value| {
            value.as_str().unwrap_or_default().to_owned()
        });
        let main = list(&status["containerStatuses"])
            .find(|one| one["name"] == MAIN)
            .unwrap_or(&Value::Null);
        let death = ["state", "lastState"]
            .iter()
            .find_map(|when| main[when].get("terminated"))
            .map(words);
        let is_helper = pod["metadata"]["labels"][SANDBOX].is_null();
        let outcome = |one: &Value| match one["state"]
            .get("terminated")
            .filter(|end| end["exitCode"] == 0)
        {
            Some(end) => Some((text(&one["name"]), true, text(&end["message"]))),
            None => Some((text(&one["name"]), false, failure(one)?)),
        };
        Self {
            uid: text(&pod["metadata"]["uid"]),
            stage: stage(pod, main, death.clone()),
            is_gone: false,
            is_helper,
            is_ready: list(&status["conditions"])
                .any(|one| one["type"] == "Ready" && one["status"] == "True"),
            ip: text(&status["podIP"]),
            restarts: main["restartCount"].as_u64().unwrap_or(0),
            death,
            outcomes: list(&status["containerStatuses"])
                .filter(|_| is_helper)
                .filter_map(outcome)
                .collect(),
            warning: None,
        }
    }

    pub(super) fn bury(&mut self) {
        self.is_gone = true;
        if self.ending().is_none() {
            self.stage = Stage::Ended("it was deleted".into());
        }
    }

    pub(super) fn ending(&self) -> Option<&str> {
        if let Stage::Ended(words) = &self.stage {
            Some(words)
        } else {
            None
        }
    }
}

fn stage(pod: &Value, main: &Value, death: Option<String>) -> Stage {
    let status = &pod["status"];
    let condition = |kind: &str, is: &str| {
        list(&status["conditions"]).find(|one| one["type"] == kind && one["status"] == is)
    };
    let cause = Some(status)
        .filter(|status| status["reason"].is_string())
        .or(condition("DisruptionTarget", "True"))
        .map(words);
    if !pod["metadata"]["deletionTimestamp"].is_null() {
        return Stage::Ended(cause.unwrap_or("it was deleted".into()));
    }
    let mut containers =
        list(&status["initContainerStatuses"]).chain(list(&status["containerStatuses"]));
    if status["phase"] == "Failed" || status["phase"] == "Succeeded" {
        return Stage::Ended(
            cause
                .or(containers.find_map(failure))
                .unwrap_or("its daemon ended".into()),
        );
    }
    if main["state"]["running"].is_object() {
        return Stage::Running;
    }
    let gate = list(&status["initContainerStatuses"])
        .find(|one| one["name"] == GATE && one["state"]["running"].is_object());
    if let Some(gate) = gate
        .filter(|_| pod["metadata"]["labels"][NETWORK] != "cluster" && status["podIP"].is_string())
    {
        return Stage::Gated(gate["containerID"].to_string());
    }
    if let Some(death) = death {
        let wait = main["state"]
            .get("waiting")
            .map(|waiting| format!("; {}", words(waiting)));
        return Stage::Restarting(death + &wait.unwrap_or_default());
    }
    let unscheduled =
        condition("PodScheduled", "False").map(|why| Stage::Unschedulable(words(why)));
    unscheduled
        .or(containers.find_map(failure).map(Stage::Stuck))
        .unwrap_or(Stage::Starting)
}

fn failure(container: &Value) -> Option<String> {
    let (state, last) = (&container["state"], &container["lastState"]);
    let crashed = state.get("terminated").or(last
        .get("terminated")
        .filter(|_| state["waiting"].is_object()));
    let hopeless = state
        .get("waiting")
        .filter(|waiting| HOPELESS.iter().any(|reason| waiting["reason"] == *reason));
    // A node lets only so many pulls start in a second, and tries the rest again.
    let found = crashed
        .filter(|end| end["exitCode"] != 0)
        .or(hopeless)
        .map(words)
        .filter(|words| !words.contains("pull QPS"));
    let is_ours = |words: &str| container["name"] == GATE && !words.contains("\nhint: ");
    let hint = "\nhint: check that `kubernetes.daemon_image` is one that `sandboxctl image build daemon` made";
    found.map(|words| if is_ours(&words) { words + hint } else { words })
}

/// A sandbox can write the message of its own container.
fn words(about: &Value) -> String {
    let code = about["exitCode"]
        .as_i64()
        .map(|code| format!(", exit code {code}"))
        .unwrap_or_default();
    let message = about["message"]
        .as_str()
        .map(str::trim)
        .filter(|message| !message.is_empty());
    let message = message
        .map(|message| format!(": {message:.1000}"))
        .unwrap_or_default();
    format!(
        "{}{code}{message}",
        about["reason"].as_str().unwrap_or("Error")
    )
}

pub(super) fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
