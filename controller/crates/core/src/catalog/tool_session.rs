//! One model's use of a catalog: which tools it has bound, and which it may call.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use sandboxctl_config::{self as config, PROVIDER_SEPARATOR};
use sandboxctl_host::{
    lock,
    store::{Notes, Store},
};
use sandboxctl_policy::{Policy, Ruling};
use sandboxctl_tools::tool::{AnyTool, CallToolInput, ToolServices, Via, VisibleTool, names};
use sandboxd_proto::{Failure, Reason, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Catalog, ToolList, call::apply_tool_requirements};

/// How many tools from searches are listed. Older ones can still be called.
const MAX_SEARCHED: usize = 20;
const MAX_NAMES_IN_HINT: usize = 50;

pub struct ToolSession {
    pub catalog: Arc<Catalog>,
    pub(super) bound: Mutex<Bound>,
    /// Where `bound` is stored, if this is a sandbox's own session.
    storage: Option<Storage>,
}

struct Storage {
    store: Arc<Store>,
    sandbox_id: String,
}

/// The names of the bound tools. This is stored as JSON, so a change here is a change of format.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Bound {
    /// Every tool that was ever bound. A model may go on calling a tool that it was once given.
    pub ever: BTreeSet<String>,
    /// The tools that the latest message selected.
    pub selected: Vec<String>,
    /// The tools that searches bound, oldest first.
    pub searched: Vec<String>,
}

impl ToolSession {
    /// A session that lives only in memory.
    pub(crate) fn new(catalog: Arc<Catalog>) -> Self {
        Self {
            catalog,
            bound: Mutex::default(),
            storage: None,
        }
    }

    /// A sandbox's own session, whose bound tools survive a restart.
    pub(crate) fn of_sandbox(
        catalog: Catalog,
        store: &Arc<Store>,
        sandbox_id: &str,
    ) -> Result<Self> {
        let mut bound = Bound::default();
        if catalog.active_selection().is_some() {
            bound =
                serde_json::from_str(&store.notes(sandbox_id, Notes::Bound)?).unwrap_or_default();
        }
        Ok(Self {
            catalog: Arc::new(catalog),
            bound: Mutex::new(bound),
            storage: Some(Storage {
                store: store.clone(),
                sandbox_id: sandbox_id.into(),
            }),
        })
    }

    pub(super) fn is_stored(&self) -> bool {
        self.storage.is_some()
    }

    /// Binds the tools that a search found.
    pub(crate) fn bind(&self, names: &[String]) -> Result<()> {
        self.update_bound(|bound| {
            bound.searched.retain(|name| !names.contains(name));
            for name in names {
                if !self.catalog.is_pinned(name) {
                    bound.searched.push(name.clone());
                }
            }
            let keep = MAX_SEARCHED.max(names.len());
            let excess = bound.searched.len().saturating_sub(keep);
            bound.searched.drain(..excess);
        })?;
        Ok(())
    }

    /// Applies `update`, and returns the new state. Nothing changes if that cannot be stored.
    pub(super) fn update_bound(&self, update: impl FnOnce(&mut Bound)) -> Result<Bound> {
        let mut bound = lock(&self.bound);
        let mut updated = bound.clone();
        update(&mut updated);
        updated.ever.extend(updated.selected.iter().cloned());
        updated.ever.extend(updated.searched.iter().cloned());
        if let Some(Storage { store, sandbox_id }) = &self.storage
            && updated != *bound
        {
            store.set_notes(sandbox_id, Notes::Bound, &json!(updated).to_string())?;
        }
        bound.clone_from(&updated);
        Ok(updated)
    }

    pub(super) fn is_bound(&self, name: &str) -> bool {
        self.catalog.is_pinned(name) || lock(&self.bound).ever.contains(name)
    }

    /// The tools that a model may know of.
    pub(super) async fn visible(&self, services: &ToolServices) -> ToolList {
        let mut list = self.catalog.tools(None, services).await;
        list.tools.retain(|tool| !self.catalog.is_hidden(tool));
        list
    }

    /// The tools that a model may know of, and the reasons why some may be missing.
    pub(crate) async fn visible_tools(
        &self,
        services: &ToolServices,
    ) -> (Vec<VisibleTool>, Vec<Failure>) {
        let list = self.visible(services).await;
        let mut tools = Vec::new();
        for tool in &list.tools {
            tools.push(VisibleTool {
                declaration: tool.declaration(&self.catalog.spec),
                exposure: self.catalog.exposure(tool),
                is_bound: self.is_bound(tool.name()),
            });
        }
        (tools, list.problems)
    }

    /// For a valid call of `call_tool`, the name and the arguments of the inner call, which takes its place.
    pub(crate) fn unwrap_call_tool(&self, tool: &str, arguments: &str) -> Option<(String, String)> {
        if tool != names::CALL_TOOL || self.catalog.spec.tools.options.selection.is_none() {
            return None;
        }
        CallToolInput::inner_call(arguments)
    }

    /// Finds a tool, and fails unless this kind of caller may call it.
    pub(super) async fn find(
        &self,
        name: &str,
        via: Via,
        services: &ToolServices,
    ) -> Result<AnyTool> {
        match self.try_find(name, via, services).await? {
            Some(tool) => Ok(tool),
            None => Err(self.unknown_tool(name, services).await),
        }
    }

    /// Like `find`, but returns `None` if no tool has this name. A provider's failure is still an error.
    pub(super) async fn try_find(
        &self,
        name: &str,
        via: Via,
        services: &ToolServices,
    ) -> Result<Option<AnyTool>> {
        let (found, problems) = self.look_up(name, services).await;
        match found {
            // Exposure and selection do not apply to the host.
            Some(tool) if via == Via::Host => Ok(Some(tool)),
            Some(tool) if !self.catalog.is_hidden(&tool) => {
                self.check_callable(&tool, via)?;
                Ok(Some(tool))
            }
            // To a model, a hidden tool looks like one that does not exist.
            _ => match problems.into_iter().next() {
                Some(problem) => Err(Failure {
                    message: format!("cannot call {name:.80}: {}", problem.message),
                    ..problem
                }),
                None => Ok(None),
            },
        }
    }

    /// The tool of that name, and the reasons why it may be missing. Providers are asked only if no fixed tool has the name.
    async fn look_up(
        &self,
        name: &str,
        services: &ToolServices,
    ) -> (Option<AnyTool>, Vec<Failure>) {
        if let Some(tool) = self.catalog.fixed.iter().find(|tool| tool.name() == name) {
            return (Some(tool.clone()), Vec::new());
        }
        let list = self.catalog.tools(Some(name), services).await;
        let tool = list.tools.into_iter().find(|tool| tool.name() == name);
        (tool, list.problems)
    }

    /// Applies exposure and selection to a call by a model or a cell.
    fn check_callable(&self, tool: &AnyTool, via: Via) -> Result<()> {
        let name = tool.name();
        let exposure = self.catalog.exposure(tool);
        if via == Via::Model && !exposure.is_direct() {
            return Err(Reason::InvalidInput
                .because(format!("{name} can be called only from a cell"))
                .hint(format!("use run_code, with `await tools.{name}(...)`")));
        }
        if via == Via::Cell && !exposure.is_in_code() {
            return Err(Reason::InvalidInput
                .because(format!("{name} cannot be called from a cell"))
                .hint("call it by itself"));
        }
        if !self.is_bound(name) {
            return Err(Reason::NotBound
                .because(format!("the tool {name} is not bound, so nothing has run"))
                .hint(format!(
                    "bind it first, with search_tools {}",
                    json!({"names": [name]})
                )));
        }
        Ok(())
    }

    pub(super) async fn unknown_tool(&self, name: &str, services: &ToolServices) -> Failure {
        let tools = self.visible(services).await.tools;
        let visible: Vec<&str> = tools.iter().map(AnyTool::name).collect();
        let mut hint = String::new();
        if let Some(suggestion) = suggest(name, &visible) {
            hint = format!("did you mean {suggestion}? ");
        }
        let mut listed = visible.clone();
        listed.retain(|name| self.is_bound(name));
        listed.truncate(MAX_NAMES_IN_HINT);
        hint += &format!("the tools are: {}", listed.join(", "));
        if visible.len() > listed.len() {
            hint += ", and more";
        }
        Reason::NotFound
            .because(format!("there is no tool {name:?} here"))
            .hint(hint)
    }

    /// The summary that the history will have for a model's call. For an invalid call, its arguments.
    pub(crate) async fn summary(
        &self,
        tool: &str,
        arguments: &str,
        services: &ToolServices,
    ) -> String {
        let offline = ToolServices {
            may_dial: false,
            ..services.clone()
        };
        let tool = self.find(tool, Via::Model, &offline).await;
        let intent = tool.and_then(|tool| tool.intent(arguments, &self.catalog.spec));
        let summary = match &intent {
            Ok(intent) => &intent.summary,
            Err(_) => arguments,
        };
        format!("{:.200}", services.secrets.redactor().text(summary))
    }

    /// How `policy` would rule on a call. Nothing runs, so paths are taken as they are written.
    pub async fn check(
        &self,
        policy: &Policy,
        tool: &str,
        arguments: &str,
        services: &ToolServices,
    ) -> Result<Ruling> {
        let (name, arguments) = self
            .unwrap_call_tool(tool, arguments)
            .unwrap_or_else(|| (tool.into(), arguments.into()));
        let offline = ToolServices {
            may_dial: false,
            is_for_host: true,
            ..services.clone()
        };
        let tool = self.find(&name, Via::Host, &offline).await?;
        let intent = match tool.intent(&arguments, &self.catalog.spec) {
            Ok(intent) => intent,
            Err(failure) if matches!(failure.reason, Reason::Denied | Reason::BlockedAddress) => {
                return Ok(Ruling::denial(failure.message));
            }
            Err(failure) => return Err(failure),
        };
        let mut sandbox_paths = self.catalog.spec.sandbox_paths();
        sandbox_paths.mount_rules = services
            .scope
            .sandbox()
            .and_then(|sandbox| sandbox.mount_rules());
        let mut ruling = policy.judge(&name, &intent, &sandbox_paths);
        apply_tool_requirements(&mut ruling, tool.metadata());
        Ok(ruling)
    }
}

/// The tool that `name` probably meant: one that has the name after its provider's prefix, or else the closest spelling.
fn suggest<'a>(name: &str, tools: &[&'a str]) -> Option<&'a str> {
    for tool in tools {
        if let Some((_provider, unprefixed)) = tool.split_once(PROVIDER_SEPARATOR)
            && unprefixed == name
        {
            return Some(tool);
        }
    }
    config::closest(name, tools.iter().copied())
}
