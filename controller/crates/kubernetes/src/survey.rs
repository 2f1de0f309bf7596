//! Learns an image's WORKDIR and USER, which no API of a cluster tells, from a short pod.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use sandboxctl_host::{lock, progress::ProgressReporter, stamp};
use sandboxctl_sandbox::backend::Owner;
use sandboxd_proto::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::{
    cluster::{Cluster, Kind},
    fence,
    manifest::{self, DAEMON, DEFAULT_USER},
    start::{START, not_started},
    status::{Seen, Stage},
};
use crate::settings::Pod;

const QUIET: Duration = Duration::from_secs(10);
/// A tag can move.
const KEPT_FOR: Duration = Duration::from_secs(3600);

/// By all that decides one, with when it was begun.
pub(super) type Surveys = Mutex<HashMap<String, (Instant, Arc<OnceCell<Survey>>)>>;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Survey {
    pub workdir: String,
    /// If the image sets it.
    pub home: Option<String>,
    pub has_tmp: bool,
    /// Name, user, group and home.
    pub accounts: Vec<(String, u32, u32, String)>,
    uid: u32,
    gid: u32,
    /// Absent for root.
    #[serde(skip)]
    pub user: Option<String>,
}

impl Survey {
    /// Takes NAME or UID, with a numeric :GROUP or none. With it comes its home, if it has an account.
    pub(super) fn find(&self, request: &str) -> Option<(Owner, Option<String>)> {
        let (user, group) = request
            .split_once(':')
            .map_or((request, None), |(user, group)| (user, Some(group)));
        let account = self
            .accounts
            .iter()
            .find(|(name, uid, ..)| name == user || uid.to_string() == user);
        let uid = account.map(|account| account.1).or(user.parse().ok())?;
        let gid = match group.filter(|group| *group != user) {
            Some(group) => group.parse().ok()?,
            None => account
                .map(|account| account.2)
                .or(group.and(Some(uid)))
                .unwrap_or(0),
        };
        Some((Owner { uid, gid }, account.map(|account| account.3.clone())))
    }
}

impl Cluster {
    pub(super) async fn survey(
        self: &Arc<Self>,
        settings: &Pod,
        progress: &ProgressReporter,
    ) -> Result<Survey> {
        let cell = {
            let (mut all, key) = (
                lock(&self.surveys),
                json!([settings.image, settings.template, settings.runtime]).to_string(),
            );
            all.retain(|other, (begun, _)| {
                begun.elapsed() < KEPT_FOR && !(settings.pull && *other == key)
            });
            all.entry(key)
                .or_insert_with(|| (Instant::now(), Arc::default()))
                .1
                .clone()
        };
        let survey = async || {
            let name = format!("sandboxctl-survey-{}", stamp::new_id(6)?);
            let pod = manifest::helper(
                settings,
                (&name, &self.controller),
                START.as_secs(),
                spec(settings),
            );
            let _dismissed = Dismissal(self.clone(), name.clone());
            let uid = self.create(Kind::Pod, &pod).await?;
            // One of the two may be refused for its user, so that alone is no reason to give up.
            fence::await_behind(self, settings, (&name, &uid), |seen| {
                !seen.outcomes.is_empty()
            })
            .await?;
            let is_whole = |seen: &Seen| seen.outcomes.len() == 2 || seen.ending().is_some();
            let seen = self.watch.until((&name, &uid), START, is_whole).await;
            let seen = seen.ok_or_else(|| not_started(settings, &name, None))?;
            read(&seen).map_err(|words| {
                not_started(
                    settings,
                    &name,
                    Some(Seen {
                        stage: Stage::Stuck(words),
                        ..seen
                    }),
                )
            })
        };
        let tell = async {
            tokio::time::sleep(QUIET).await;
            progress.announce(&format!(
                "Waiting for the cluster to pull and start {}",
                settings.image
            ));
            std::future::pending().await
        };
        tokio::select! { survey = cell.get_or_try_init(survey) => survey.cloned(), never = tell => never }
    }
}

/// One container looks around as our own user. The other is left to the image's, and is refused if that is no number or root.
fn spec(settings: &Pod) -> Value {
    let command = [DAEMON, "pod", "survey"].map(str::to_owned);
    let [mut ours, theirs] = ["ours", "theirs"].map(|name| {
        let mut container = manifest::container(name, false);
        manifest::merge(&mut container, manifest::in_image(name, settings, &command));
        container["volumeMounts"] = json!([manifest::program()]);
        container
    });
    ours["securityContext"]["runAsUser"] = DEFAULT_USER.uid.into();
    json!({
        "volumes": [{"name": "sandboxd-program", "emptyDir": {}}],
        "initContainers": [manifest::installer(settings, None)],
        "containers": [ours, theirs],
    })
}

/// Fails with the cluster's words.
fn read(seen: &Seen) -> Result<Survey, String> {
    let report = |name: &str| match seen.outcomes.iter().find(|(own, ..)| own == name) {
        Some((_, true, report)) => serde_json::from_str::<Survey>(report)
            .map_err(|error| format!("its report is damaged: {error}")),
        Some((_, false, words)) => Err(words.clone()),
        None => Err(seen.ending().unwrap_or_default().to_owned()),
    };
    let survey = report("ours")?;
    let user = match report("theirs") {
        Ok(Survey { uid, gid, .. }) => Some(format!("{uid}:{gid}")),
        Err(words) if words.contains("will run as root") => None,
        Err(words) => {
            let name = words
                .split_once("non-numeric user (")
                .and_then(|(_, rest)| rest.split_once(')'));
            Some(
                name.map(|(name, _)| name.to_owned())
                    .ok_or_else(|| words.clone())?,
            )
            .filter(|name| name != "root")
        }
    };
    Ok(Survey { user, ..survey })
}

/// Deletes a pod, also when whoever waited for it has gone.
struct Dismissal(Arc<Cluster>, String);

impl Drop for Dismissal {
    fn drop(&mut self) {
        let (cluster, name) = (self.0.clone(), std::mem::take(&mut self.1));
        tokio::spawn(async move { cluster.delete_pod(&name).await });
    }
}
