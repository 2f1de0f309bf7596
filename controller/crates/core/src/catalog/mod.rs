//! The tools that a sandbox offers, and the one path that every [`call`] takes.
//!
//! A [`CatalogBuilder`] makes a [`Catalog`] from a spec. A [`ToolSession`] is one model's use of a catalog: it lists the
//! tools, finds the tool of a call, and remembers which tools are *bound*. With `selection`, a model may call a tool only
//! once a message or a search has bound it, or if the profile *pins* it. Without `selection`, every tool is pinned.

mod builder;
mod call;
mod exposure;
mod listing;
mod result;
mod selection;
mod tool_session;

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use sandboxctl_config::{ToolExposure, is_valid_tool_name};
use sandboxctl_policy::{Intent, is_built_in};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    AnyTool, CodeModeHost, PageReader, ParsedCall, ProvidedTools, Provider, ToolServices,
};
use sandboxd_proto::{Failure, Reason, Result};

pub(crate) use self::call::{Call, CallRequest};
use self::selection::Index;
pub use self::{
    builder::{Addition, CatalogBuilder},
    call::{Caller, MAX_ARGUMENTS},
    exposure::is_always_offered,
    result::{interrupted, is_unknown_tool, pending, running},
    tool_session::ToolSession,
};

pub struct Catalog {
    pub spec: Arc<Spec>,
    /// In a sub-agent's catalog, the specs of the agents above it. Each of them must allow a call too.
    pub(crate) ancestor_specs: Vec<Arc<Spec>>,
    pub(crate) cell_host: Option<Arc<dyn CodeModeHost>>,
    pub(crate) read_page: PageReader,
    /// The tools that never change: the built-in ones, and those that a library user added.
    fixed: Vec<AnyTool>,
    providers: Vec<Arc<dyn Provider>>,
    /// Keeps the latest search index alive.
    index: Mutex<Option<Arc<Index>>>,
}

/// A catalog's tools at one moment.
struct ToolList {
    tools: Vec<AnyTool>,
    /// Why some tools are missing.
    problems: Vec<Failure>,
    /// Some tools can be listed only once a sandbox runs.
    needs_sandbox: bool,
}

impl Catalog {
    /// The fixed tools, and those that the providers have now. If only one is `requested`, others may be missing.
    async fn tools(&self, requested: Option<&str>, services: &ToolServices) -> ToolList {
        let mut provided = ProvidedTools::default();
        for provider in &self.providers {
            provider.provide(requested, services, &mut provided).await;
        }
        let mut list = ToolList {
            tools: self.fixed.clone(),
            problems: provided.problems,
            needs_sandbox: provided.needs_sandbox,
        };
        let mut taken: HashSet<&str> = self.fixed.iter().map(AnyTool::name).collect();
        for custom in &provided.tools {
            let name = &custom.declaration.name;
            let tool = AnyTool::custom(custom.clone());
            if !self.spec.tools.options.code_mode
                && self.exposure(&tool) == ToolExposure::CodeModeOnly
            {
                list.problems.push(Reason::Setup.because(format!(
                    "{name} is only for Code Mode, which was off when the profile was last loaded"
                )));
            } else if is_valid_tool_name(name) && !is_built_in(name) && taken.insert(name) {
                list.tools.push(tool);
            } else {
                list.problems.push(Reason::Setup.because(format!(
                    "a provider's tool {name:?} is left out: its name is taken, or not valid"
                )));
            }
        }
        list
    }

    /// Parses a call, which must be valid under the spec of every agent above this one, and then under its own.
    fn parse(&self, tool: &AnyTool, arguments: &str) -> Result<(Box<dyn ParsedCall>, Intent)> {
        for ancestor in &self.ancestor_specs {
            tool.intent(arguments, ancestor)?;
        }
        tool.parse(arguments, &self.spec)
    }
}
