//! What the cluster says of this controller's pods: one watch for them all, and one for their warnings.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::StreamExt;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use sandboxd_proto::{Failure, Result};
use serde_json::json;
use tokio::{sync::watch, time};
use tokio_util::task::AbortOnDropHandle;

use super::{
    cluster::{ANSWER, refusal, silence},
    manifest::CONTROLLER,
    status::{Seen, Warning},
};
use crate::settings::ClusterAddress;

#[derive(Default)]
struct Known {
    /// By name. One that is gone stays, with its last words, until it is forgotten.
    pods: HashMap<String, Seen>,
    has_listed: bool,
    /// Why this may be out of date.
    trouble: Option<Failure>,
}

pub(super) struct Watch {
    known: Arc<watch::Sender<Known>>,
    server: String,
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl Watch {
    pub(super) fn start(client: &Client, address: &ClusterAddress, controller: &str) -> Self {
        let known = Arc::new(watch::Sender::new(Known::default()));
        let follow = |kind, config| {
            let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", kind));
            let api = Api::<DynamicObject>::namespaced_with(
                client.clone(),
                &address.namespace,
                &resource,
            );
            watcher::watcher(api, config).default_backoff().boxed()
        };
        let mut pods = follow(
            "Pod",
            watcher::Config::default().labels(&format!("{CONTROLLER}={controller}")),
        );
        let mut warnings = follow("Event", watcher::Config::default().fields("type=Warning"));
        let (of_pods, of_warnings) = (known.clone(), known.clone());
        let note_pods = async move {
            let mut listed = Vec::new();
            while let Some(event) = pods.next().await {
                of_pods.send_modify(|known| known.note(event, &mut listed));
            }
        };
        let note_warnings = async move {
            while let Some(event) = warnings.next().await {
                // A sandbox's claim has the name of its pod.
                let Ok(Event::Apply(DynamicObject { data, .. })) = event else {
                    continue;
                };
                of_warnings.send_if_modified(|known| {
                    let pod = known
                        .pods
                        .get_mut(data["involvedObject"]["name"].as_str().unwrap_or_default());
                    let about = &data["involvedObject"];
                    let pod = pod.filter(|pod| {
                        pod.ip.is_empty() && (about["kind"] != "Pod" || about["uid"] == pod.uid)
                    });
                    pod.zip(Warning::read(&data))
                        .map(|(pod, warning)| pod.warning = Some(warning))
                        .is_some()
                });
            }
        };
        let tasks =
            [tokio::spawn(note_pods), tokio::spawn(note_warnings)].map(AbortOnDropHandle::new);
        Self {
            known,
            server: address.server.clone(),
            _tasks: tasks,
        }
    }

    pub(super) async fn until_first_list(&self) -> Result<()> {
        let mut known = self.known.subscribe();
        match time::timeout(
            ANSWER,
            known.wait_for(|known| known.has_listed || known.trouble.is_some()),
        )
        .await
        {
            Ok(Ok(known)) => known
                .trouble
                .clone()
                .filter(|_| !known.has_listed)
                .map_or(Ok(()), Err),
            _ => Err(silence(&self.server)),
        }
    }

    pub(super) fn pod(&self, name: &str) -> Option<Seen> {
        self.known.borrow().pods.get(name).cloned()
    }

    /// The pods that are no sandboxes.
    pub(super) fn helpers(&self) -> Vec<(String, Seen)> {
        let known = self.known.borrow();
        let helpers = known
            .pods
            .iter()
            .filter(|(_, pod)| pod.is_helper && !pod.is_gone);
        helpers
            .map(|(name, pod)| (name.clone(), pod.clone()))
            .collect()
    }

    /// The pod of that name and UID, once it `holds`.
    pub(super) async fn until(
        &self,
        (name, uid): (&str, &str),
        patience: Duration,
        holds: impl Fn(&Seen) -> bool,
    ) -> Option<Seen> {
        let mut known = self.known.subscribe();
        let is_so = known.wait_for(|known| {
            known
                .pods
                .get(name)
                .is_some_and(|pod| pod.uid == uid && holds(pod))
        });
        time::timeout(patience, is_so)
            .await
            .ok()?
            .ok()?
            .pods
            .get(name)
            .cloned()
    }

    pub(super) fn forget(&self, name: &str) {
        self.known.send_if_modified(|known| {
            known.pods.remove(name);
            false
        });
    }
}

impl Known {
    /// `listed` gathers the pods of a list that is not yet whole.
    fn note(
        &mut self,
        event: watcher::Result<Event<DynamicObject>>,
        listed: &mut Vec<(String, Seen)>,
    ) {
        let read = |pod: DynamicObject| {
            (
                pod.metadata.name.clone().unwrap_or_default(),
                Seen::read(&json!(pod)),
            )
        };
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(pod)) => listed.push(read(pod)),
            Ok(Event::InitDone) => {
                self.pods.values_mut().for_each(Seen::bury);
                self.pods.extend(listed.drain(..));
                self.has_listed = true;
            }
            Ok(Event::Apply(pod)) => {
                let (name, mut seen) = read(pod);
                seen.warning = self
                    .pods
                    .remove(&name)
                    .filter(|old| old.uid == seen.uid && seen.ip.is_empty())
                    .and_then(|old| old.warning);
                self.pods.insert(name, seen);
            }
            Ok(Event::Delete(pod)) => {
                let (name, last) = read(pod);
                if let Some(seen) = self.pods.get_mut(&name) {
                    *seen = last;
                    seen.bury();
                }
            }
            Err(watcher::Error::InitialListFailed(error)) => {
                self.trouble = Some(refusal("list pods", &error))
            }
            // It goes on where it was, or lists again.
            Err(_) => {}
        }
    }
}
