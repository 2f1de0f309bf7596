//! Tracks the status of this controller's pods, with one watch for them all, and one for their warnings.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use sandboxd_proto::{Failure, Result};
use serde_json::{Value, json};
use tokio::{sync::watch, time};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    cluster::API_TIMEOUT,
    errors::{api_error, timeout_error},
    json::text,
    manifest::CONTROLLER_LABEL,
    settings::ClusterAddress,
    status::{PodStatus, Warning},
};

/// One particular pod. A pod that replaces it has the same name and another UID.
#[derive(Clone, Copy)]
pub(crate) struct PodRef<'a> {
    pub name: &'a str,
    pub uid: &'a str,
}

#[derive(Default)]
struct State {
    /// The pods by name. A deleted pod stays, with its last status, until [`Watch::forget`].
    pods: HashMap<String, PodStatus>,
    has_listed: bool,
    /// Why the pods could not be listed.
    list_error: Option<Failure>,
}

pub(crate) struct Watch {
    state: Arc<watch::Sender<State>>,
    server: String,
    _tasks: [AbortOnDropHandle<()>; 2],
}

type Events = BoxStream<'static, watcher::Result<Event<DynamicObject>>>;

impl Watch {
    pub(crate) fn start(client: &Client, address: &ClusterAddress, controller_id: &str) -> Self {
        let state = Arc::new(watch::Sender::new(State::default()));
        let own_pods =
            watcher::Config::default().labels(&format!("{CONTROLLER_LABEL}={controller_id}"));
        let only_warnings = watcher::Config::default().fields("type=Warning");
        let pods = watch_kind(client, &address.namespace, "Pod", own_pods);
        let warnings = watch_kind(client, &address.namespace, "Event", only_warnings);
        let tasks = [
            tokio::spawn(track_pods(pods, state.clone())),
            tokio::spawn(track_warnings(warnings, state.clone())),
        ];
        Self {
            state,
            server: address.server.clone(),
            _tasks: tasks.map(AbortOnDropHandle::new),
        }
    }

    pub(crate) async fn wait_for_first_list(&self) -> Result<()> {
        let mut receiver = self.state.subscribe();
        let answered = receiver.wait_for(|state| state.has_listed || state.list_error.is_some());
        let Ok(Ok(state)) = time::timeout(API_TIMEOUT, answered).await else {
            return Err(timeout_error(&self.server));
        };
        match &state.list_error {
            Some(failure) if !state.has_listed => Err(failure.clone()),
            _ => Ok(()),
        }
    }

    pub(crate) fn pod(&self, name: &str) -> Option<PodStatus> {
        self.state.borrow().pods.get(name).cloned()
    }

    /// The name and the status of each survey pod and probe pod.
    pub(crate) fn helpers(&self) -> Vec<(String, PodStatus)> {
        let mut helpers = Vec::new();
        for (name, status) in &self.state.borrow().pods {
            if status.is_helper && !status.is_gone {
                helpers.push((name.clone(), status.clone()));
            }
        }
        helpers
    }

    /// Returns the status of `pod` once it meets `condition`, or `None` after `timeout`.
    pub(crate) async fn wait_for(
        &self,
        pod: PodRef<'_>,
        timeout: Duration,
        condition: impl Fn(&PodStatus) -> bool,
    ) -> Option<PodStatus> {
        let mut receiver = self.state.subscribe();
        let met = receiver.wait_for(|state| match state.pods.get(pod.name) {
            Some(status) => status.uid == pod.uid && condition(status),
            None => false,
        });
        let Ok(Ok(state)) = time::timeout(timeout, met).await else {
            return None;
        };
        state.pods.get(pod.name).cloned()
    }

    pub(crate) fn forget(&self, name: &str) {
        self.state.send_if_modified(|state| {
            state.pods.remove(name);
            false
        });
    }
}

fn watch_kind(client: &Client, namespace: &str, kind: &str, config: watcher::Config) -> Events {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", kind));
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
    watcher::watcher(api, config).default_backoff().boxed()
}

async fn track_pods(mut events: Events, state: Arc<watch::Sender<State>>) {
    let mut partial_list = Vec::new();
    while let Some(event) = events.next().await {
        state.send_modify(|state| state.on_pod_event(event, &mut partial_list));
    }
}

async fn track_warnings(mut events: Events, state: Arc<watch::Sender<State>>) {
    while let Some(event) = events.next().await {
        if let Ok(Event::Apply(warning)) = event {
            state.send_if_modified(|state| state.on_warning(&warning.data));
        }
    }
}

impl State {
    /// `partial_list` gathers the pods of a list that is not yet complete.
    fn on_pod_event(
        &mut self,
        event: watcher::Result<Event<DynamicObject>>,
        partial_list: &mut Vec<(String, PodStatus)>,
    ) {
        match event {
            Ok(Event::Init) => partial_list.clear(),
            Ok(Event::InitApply(pod)) => partial_list.push(name_and_status(&pod)),
            Ok(Event::InitDone) => {
                // A pod that the new list does not replace has been deleted.
                for status in self.pods.values_mut() {
                    status.mark_deleted();
                }
                self.pods.extend(partial_list.drain(..));
                self.has_listed = true;
            }
            Ok(Event::Apply(pod)) => {
                let (name, mut status) = name_and_status(&pod);
                // A warning holds until its pod has an address.
                if let Some(previous) = self.pods.remove(&name)
                    && previous.uid == status.uid
                    && status.ip.is_empty()
                {
                    status.warning = previous.warning;
                }
                self.pods.insert(name, status);
            }
            Ok(Event::Delete(pod)) => {
                let (name, last_status) = name_and_status(&pod);
                if let Some(status) = self.pods.get_mut(&name) {
                    *status = last_status;
                    status.mark_deleted();
                }
            }
            Err(watcher::Error::InitialListFailed(error)) => {
                self.list_error = Some(api_error("list pods", &error));
            }
            // The watcher resumes where it was, or lists again.
            Err(_) => {}
        }
    }

    /// Attaches a warning event to the starting pod that it is about, and returns whether there was one.
    fn on_warning(&mut self, event: &Value) -> bool {
        let subject = &event["involvedObject"];
        // A sandbox's claim has the name of its pod, so this finds the pod for either.
        let Some(pod) = self.pods.get_mut(text(&subject["name"])) else {
            return false;
        };
        let is_about_another_pod = subject["kind"] == "Pod" && subject["uid"] != pod.uid;
        if is_about_another_pod || !pod.ip.is_empty() {
            return false;
        }
        let Some(warning) = Warning::parse(event) else {
            return false;
        };
        pod.warning = Some(warning);
        true
    }
}

fn name_and_status(pod: &DynamicObject) -> (String, PodStatus) {
    let name = pod.metadata.name.clone().unwrap_or_default();
    (name, PodStatus::parse(&json!(pod)))
}
