//! Learns an image's WORKDIR and USER from a short-lived pod, because no Kubernetes API reports them.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use sandboxctl_host::{id::new_id, lock, progress::ProgressReporter};
use sandboxctl_sandbox::backend::Owner;
use sandboxd_proto::{Reason, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::{
    cluster::{Cluster, Kind},
    json::merge,
    manifest::{self, DAEMON_PATH, DEFAULT_USER},
    network_policy,
    settings::PodSettings,
    start::{START_TIMEOUT, start_error},
    status::{PodStatus, Stage},
    watch::PodRef,
};

/// How long a survey may take before the caller is told what it waits for.
const ANNOUNCE_DELAY: Duration = Duration::from_secs(10);
/// How long a survey is reused. A tag can move to another image.
const CACHE_TTL: Duration = Duration::from_secs(3600);
/// The container that inspects the image as [`DEFAULT_USER`].
const AS_DEFAULT_USER: &str = "ours";
/// The container that runs as the image's USER. The node refuses it if that is root or not a number, and says which.
const AS_IMAGE_USER: &str = "theirs";

/// Finished and running surveys, by the settings that affect their result.
#[derive(Default)]
pub(crate) struct SurveyCache(Mutex<HashMap<String, CacheEntry>>);

struct CacheEntry {
    started: Instant,
    survey: Arc<OnceCell<Survey>>,
}

impl SurveyCache {
    fn entry(&self, settings: &PodSettings) -> Arc<OnceCell<Survey>> {
        let key = json!([settings.image, settings.template, settings.runtime]).to_string();
        let mut entries = lock(&self.0);
        entries.retain(|_, entry| entry.started.elapsed() < CACHE_TTL);
        if settings.pull {
            entries.remove(&key);
        }
        let entry = entries.entry(key).or_insert_with(|| CacheEntry {
            started: Instant::now(),
            survey: Arc::default(),
        });
        entry.survey.clone()
    }
}

/// What `sandboxd pod survey` reports of an image.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Survey {
    pub workdir: String,
    /// HOME, if the image sets it.
    pub home: Option<String>,
    pub has_tmp: bool,
    accounts: Vec<Account>,
    uid: u32,
    gid: u32,
    /// The image's USER, or `None` for root.
    #[serde(skip)]
    pub user: Option<String>,
}

/// An entry of the image's `/etc/passwd`. The report has it as an array, so the order of the fields matters.
#[derive(Clone, Deserialize)]
struct Account {
    name: String,
    uid: u32,
    gid: u32,
    home: String,
}

pub(crate) struct User {
    pub owner: Owner,
    pub home: Option<String>,
}

impl Survey {
    /// Looks up `NAME` or `UID`, with an optional numeric `:GROUP`. Only a user with an account has a home.
    pub(crate) fn find_user(&self, user_and_group: &str) -> Option<User> {
        let (user, group) = match user_and_group.split_once(':') {
            Some((user, group)) => (user, Some(group)),
            None => (user_and_group, None),
        };
        let account = self
            .accounts
            .iter()
            .find(|account| account.name == user || account.uid.to_string() == user);
        let uid = match account {
            Some(account) => account.uid,
            None => user.parse().ok()?,
        };
        let gid = match (group, account) {
            (Some(group), _) if group != user => group.parse().ok()?,
            (_, Some(account)) => account.gid,
            (Some(_), None) => uid,
            (None, None) => 0,
        };
        Some(User {
            owner: Owner { uid, gid },
            home: account.map(|account| account.home.clone()),
        })
    }
}

impl Cluster {
    pub(crate) async fn survey(
        self: &Arc<Self>,
        settings: &PodSettings,
        progress: &ProgressReporter,
    ) -> Result<Survey> {
        let cached = self.surveys.entry(settings);
        let announce_if_slow = async {
            tokio::time::sleep(ANNOUNCE_DELAY).await;
            progress.announce(&format!(
                "Waiting for the cluster to pull and start {}",
                settings.image
            ));
            std::future::pending().await
        };
        tokio::select! {
            survey = cached.get_or_try_init(|| run(self, settings)) => survey.cloned(),
            never = announce_if_slow => never,
        }
    }
}

async fn run(cluster: &Arc<Cluster>, settings: &PodSettings) -> Result<Survey> {
    let name = format!("sandboxctl-survey-{}", new_id(6)?);
    let manifest = manifest::helper_pod(
        settings,
        &name,
        &cluster.controller_id,
        START_TIMEOUT.as_secs(),
        pod_spec(settings),
    );
    let _cleanup = DeletePodOnDrop {
        cluster,
        name: &name,
    };
    let uid = cluster.create(Kind::Pod, &manifest).await?;
    let pod = PodRef {
        name: &name,
        uid: &uid,
    };

    // One container may be refused for its user, so the first outcome ends this wait even if it is a failure.
    network_policy::wait_and_verify(cluster, settings, pod, |status| !status.outcomes.is_empty())
        .await?;
    let is_finished = |status: &PodStatus| status.outcomes.len() == 2 || status.has_ended();
    let Some(mut status) = cluster
        .watch
        .wait_for(pod, START_TIMEOUT, is_finished)
        .await
    else {
        return Err(start_error(settings, &name, None));
    };
    match parse(&status) {
        Ok(survey) => Ok(survey),
        Err(failure) => {
            status.stage = Stage::Stuck(failure);
            Err(start_error(settings, &name, Some(status)))
        }
    }
}

fn pod_spec(settings: &PodSettings) -> Value {
    let mut as_default_user = survey_container(AS_DEFAULT_USER, settings);
    as_default_user["securityContext"]["runAsUser"] = DEFAULT_USER.uid.into();
    json!({
        "volumes": [{"name": "sandboxd-program", "emptyDir": {}}],
        "initContainers": [manifest::installer(settings, None)],
        "containers": [as_default_user, survey_container(AS_IMAGE_USER, settings)],
    })
}

fn survey_container(name: &str, settings: &PodSettings) -> Value {
    let command = [DAEMON_PATH, "pod", "survey"].map(str::to_owned);
    let mut container = manifest::base_container(name, false);
    merge(
        &mut container,
        manifest::in_sandbox_image(name, settings, &command),
    );
    container["volumeMounts"] = json!([manifest::program_mount()]);
    container
}

/// Combines the outcomes of the two containers.
fn parse(status: &PodStatus) -> Result<Survey> {
    let mut survey = parse_report(status, AS_DEFAULT_USER)?;
    survey.user = match parse_report(status, AS_IMAGE_USER) {
        Ok(Survey { uid, gid, .. }) => Some(format!("{uid}:{gid}")),
        Err(refusal) if refusal.message.contains("will run as root") => None,
        Err(refusal) => match non_numeric_user(&refusal.message) {
            Some("root") => None,
            Some(name) => Some(name.to_owned()),
            None => return Err(refusal),
        },
    };
    Ok(survey)
}

fn parse_report(status: &PodStatus, container: &str) -> Result<Survey> {
    let Some(outcome) = status
        .outcomes
        .iter()
        .find(|outcome| outcome.container == container)
    else {
        let cause = status.end_cause().cloned();
        return Err(cause.unwrap_or_else(|| Reason::Setup.because("it gave no report")));
    };
    let report = outcome.result.clone()?;
    serde_json::from_str(&report)
        .map_err(|error| Reason::Setup.because(format!("its report is damaged: {error}")))
}

/// Extracts the user's name from the kubelet's refusal to run a non-numeric user.
fn non_numeric_user(message: &str) -> Option<&str> {
    let (_, rest) = message.split_once("non-numeric user (")?;
    let (name, _) = rest.split_once(')')?;
    Some(name)
}

/// Deletes a pod, even if the future that waits for it is cancelled.
struct DeletePodOnDrop<'a> {
    cluster: &'a Arc<Cluster>,
    name: &'a str,
}

impl Drop for DeletePodOnDrop<'_> {
    fn drop(&mut self) {
        self.cluster.delete_pod_in_background(self.name.to_owned());
    }
}
