//! One model's use of a catalog.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use sandboxctl_config as config;
use sandboxctl_config::{JOINT, ToolExposure};
use sandboxctl_host::{
    lock,
    store::{Notes, Store},
};
use sandboxctl_policy::{Policy, Ruling};
use sandboxctl_tools::{
    builtin::selection::CallTool,
    tool::{Offer, ProviderContext, Tool, Via},
};
use sandboxd_proto::{Failure, Reason, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Catalog, Listed, ToolList};

/// Older ones can still be called, but are no longer listed.
const MAX_SEARCHED: usize = 20;
/// How many names an error lists.
const MAX_NAMED: usize = 50;

pub struct ToolSession {
    pub catalog: Arc<Catalog>,
    pub(super) bound: Mutex<Bound>,
    /// The sandbox with which `bound` is stored.
    home: Option<(Arc<Store>, String)>,
}

/// It is stored as JSON, so a change here is a change of format.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Bound {
    /// What a model has once been given, it may go on calling.
    pub ever: BTreeSet<String>,
    /// By the latest message.
    pub selected: Vec<String>,
    /// Oldest first.
    pub searched: Vec<String>,
}

impl ToolSession {
    /// One that nothing remembers.
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self {
            catalog,
            bound: Mutex::default(),
            home: None,
        }
    }

    pub fn of_sandbox(catalog: Catalog, store: &Arc<Store>, id: &str) -> Result<Self> {
        let stored = if catalog.narrowing().is_some() {
            serde_json::from_str(&store.notes(id, Notes::Bound)?).ok()
        } else {
            None
        };
        Ok(Self {
            catalog: Arc::new(catalog),
            bound: Mutex::new(stored.unwrap_or_default()),
            home: Some((store.clone(), id.into())),
        })
    }

    pub(super) fn is_of_sandbox(&self) -> bool {
        self.home.is_some()
    }

    pub fn bind(&self, names: &[String]) -> Result<()> {
        self.change(|bound| {
            bound.searched.retain(|name| !names.contains(name));
            bound.searched.extend(
                names
                    .iter()
                    .filter(|name| !self.catalog.is_pinned(name))
                    .cloned(),
            );
            bound.searched.drain(
                ..bound
                    .searched
                    .len()
                    .saturating_sub(MAX_SEARCHED.max(names.len())),
            );
        })
        .map(drop)
    }

    /// Returns how it stands then.
    pub(super) fn change(&self, change: impl FnOnce(&mut Bound)) -> Result<Bound> {
        let mut bound = lock(&self.bound);
        let mut changed = bound.clone();
        change(&mut changed);
        changed
            .ever
            .extend(changed.selected.iter().chain(&changed.searched).cloned());
        if let Some((store, id)) = self.home.as_ref().filter(|_| changed != *bound) {
            store.set_notes(id, Notes::Bound, &json!(changed).to_string())?;
        }
        bound.clone_from(&changed);
        Ok(changed)
    }

    pub(super) fn is_bound(&self, name: &str) -> bool {
        self.catalog.is_pinned(name) || lock(&self.bound).ever.contains(name)
    }

    /// What a model may know of.
    pub(super) async fn visible(&self, means: &ProviderContext) -> ToolList {
        let mut stock = self.catalog.stock(None, means).await;
        stock
            .tools
            .retain(|tool| self.catalog.exposure(&**tool) != ToolExposure::Hidden);
        stock
    }

    pub async fn offers(&self, means: &ProviderContext) -> (Vec<Offer>, Vec<Failure>) {
        let ToolList { tools, gaps, .. } = self.visible(means).await;
        let offer = |tool: &Arc<dyn Listed>| Offer {
            declaration: tool.declaration(&self.catalog.spec),
            exposure: self.catalog.exposure(&**tool),
            is_bound: self.is_bound(tool.name()),
        };
        (tools.iter().map(offer).collect(), gaps)
    }

    /// A call of `call_tool` is one of the tool that it names.
    pub fn open(&self, tool: &str, arguments: &str) -> Option<(String, String)> {
        (tool == CallTool::NAME && self.catalog.spec.options.selection.is_some())
            .then(|| CallTool::open(arguments))?
    }

    /// `means` are needed only for a tool that is not fixed.
    pub(super) async fn find(
        &self,
        name: &str,
        via: Via,
        means: impl Fn() -> Result<ProviderContext>,
    ) -> Result<Arc<dyn Listed>> {
        match self.lookup(name, via, &means).await? {
            Some(tool) => Ok(tool),
            None => Err(self.unknown(name, &means()?).await),
        }
    }

    /// Like `find`, but returns `None` if no tool has this name.
    pub(super) async fn lookup(
        &self,
        name: &str,
        via: Via,
        means: impl Fn() -> Result<ProviderContext>,
    ) -> Result<Option<Arc<dyn Listed>>> {
        let catalog = &self.catalog;
        let (found, gaps) = match catalog.fixed.iter().find(|tool| tool.name() == name) {
            Some(tool) => (Some(tool.clone()), Vec::new()),
            None => {
                let ToolList { tools, gaps, .. } = catalog.stock(Some(name), &means()?).await;
                (tools.into_iter().find(|tool| tool.name() == name), gaps)
            }
        };
        let Some(tool) = found
            .filter(|tool| via == Via::Host || catalog.exposure(&**tool) != ToolExposure::Hidden)
        else {
            return match gaps.into_iter().next() {
                Some(gap) => Err(Failure {
                    message: format!("cannot call {name:.80}: {}", gap.message),
                    ..gap
                }),
                None => Ok(None),
            };
        };
        let misplaced = |problem: &str, hint: String| {
            Err(Reason::InvalidInput
                .because(format!("{name} {problem}"))
                .hint(hint))
        };
        match (via, catalog.exposure(&*tool)) {
            (Via::Host, _) => Ok(Some(tool)),
            (Via::Model, exposure) if !exposure.is_direct() => misplaced(
                "can be called only from a cell",
                format!("use run_code, with `await tools.{name}(...)`"),
            ),
            (Via::Cell, exposure) if !exposure.is_in_code() => {
                misplaced("cannot be called from a cell", "call it by itself".into())
            }
            _ if self.is_bound(name) => Ok(Some(tool)),
            _ => Err(Reason::NotBound
                .because(format!("the tool {name} is not bound, so nothing has run"))
                .hint(format!(
                    "bind it first, with search_tools {}",
                    json!({"names": [name]})
                ))),
        }
    }

    pub(super) async fn unknown(&self, name: &str, means: &ProviderContext) -> Failure {
        let tools = self.visible(means).await.tools;
        let guess = tools
            .iter()
            .map(|tool| tool.name())
            .find(|own| own.split_once(JOINT).is_some_and(|(_, own)| own == name))
            .or_else(|| config::closest(name, tools.iter().map(|tool| tool.name())))
            .map(|name| format!("did you mean {name}? "));
        let bound = Vec::from_iter(
            tools
                .iter()
                .map(|tool| tool.name())
                .filter(|name| self.is_bound(name)),
        );
        let more = if tools.len() > MAX_NAMED.min(bound.len()) {
            ", and more"
        } else {
            ""
        };
        let hint = format!(
            "{}the tools are: {}{more}",
            guess.unwrap_or_default(),
            bound[..MAX_NAMED.min(bound.len())].join(", ")
        );
        Reason::NotFound
            .because(format!("there is no tool {name:?} here"))
            .hint(hint)
    }

    /// What the history will say of a model's call. For one that cannot be made, its arguments.
    pub async fn summary(&self, tool: &str, arguments: &str, means: &ProviderContext) -> String {
        let tool = self
            .find(tool, Via::Model, || {
                Ok(ProviderContext {
                    may_dial: false,
                    ..means.clone()
                })
            })
            .await;
        let intent = tool.and_then(|tool| tool.intent(arguments, &self.catalog.spec));
        format!(
            "{:.200}",
            means
                .secrets
                .redactor()
                .text(intent.as_ref().map_or(arguments, |intent| &intent.summary))
        )
    }

    /// What `policy` would make of a call, with its paths taken as they are written.
    pub async fn check(
        &self,
        policy: &Policy,
        tool: &str,
        arguments: &str,
        means: &ProviderContext,
    ) -> Result<Ruling> {
        let (name, arguments) = self
            .open(tool, arguments)
            .unwrap_or_else(|| (tool.into(), arguments.into()));
        let (tool, spec) = (
            self.find(&name, Via::Host, || {
                Ok(ProviderContext {
                    may_dial: false,
                    is_for_host: true,
                    ..means.clone()
                })
            })
            .await?,
            &self.catalog.spec,
        );
        match tool.intent(&arguments, spec) {
            Err(failure) if matches!(failure.reason, Reason::Denied | Reason::BlockedAddress) => {
                Ok(Ruling::refusal(failure.message))
            }
            intent => {
                let mut places = spec.places();
                places.mount_rules = means
                    .sandbox
                    .as_ref()
                    .and_then(|sandbox| sandbox.mount_rules());
                Ok(tool
                    .conduct()
                    .tighten(policy.judge(&name, &intent?, &places)))
            }
        }
    }
}
