//! The tools that a sandbox offers, and the one path that every [`call`] of them takes.
//!
//! A [`CatalogBuilder`] makes a [`Catalog`], for a profile as for the library. A [`ToolSession`] is one model's use of a catalog: it
//! knows which tools are bound, gives the [`listing`], and finds the tool of a call.

mod builder;
mod call;
mod listed;
mod listing;
mod options;
mod result;
mod selection;
mod tool_session;

use std::{collections::HashSet, sync::Arc};

use sandboxctl_config::{Selection, SelectionMode, ToolExposure, is_name, names_tool};
use sandboxctl_policy::is_built_in;
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{CodeModeHost, Provider, ProviderContext, Supply};
use sandboxd_proto::{Failure, Reason};

pub use self::{
    builder::{Addition, CatalogBuilder},
    call::{Call, Caller, MAX_ARGUMENTS},
    options::is_always_offered,
    result::{cut_off, is_unknown_tool, pending, running},
    tool_session::ToolSession,
};
use self::{listed::Listed, selection::Index};

pub struct Catalog {
    pub spec: Arc<Spec>,
    /// See [`Context::bounds`](sandboxctl_tools::tool::Context::bounds).
    pub bounds: Vec<Arc<Spec>>,
    pub cell_host: Option<Arc<dyn CodeModeHost>>,
    /// Those that never change.
    fixed: Vec<Arc<dyn Listed>>,
    providers: Vec<Arc<dyn Provider>>,
    /// The one that it last ranked by.
    index: std::sync::Mutex<Option<Arc<Index>>>,
}

/// A catalog's tools at one moment.
struct ToolList {
    tools: Vec<Arc<dyn Listed>>,
    /// Why there are not more.
    gaps: Vec<Failure>,
    needs_sandbox: bool,
}

impl Catalog {
    /// Where only one is `wanted`, others may be missing.
    async fn stock(&self, wanted: Option<&str>, means: &ProviderContext) -> ToolList {
        let mut supply = Supply::default();
        for provider in &self.providers {
            provider.supply(wanted, means, &mut supply).await;
        }
        let (
            Supply {
                tools: supplied,
                mut gaps,
                needs_sandbox,
            },
            mut tools,
        ) = (supply, self.fixed.clone());
        let mut taken = HashSet::<&str>::from_iter(self.fixed.iter().map(|tool| tool.name()));
        for tool in &supplied {
            let name = &tool.declaration.name;
            if !self.spec.options.code_mode && self.exposure(&**tool) == ToolExposure::CodeModeOnly
            {
                gaps.push(Reason::Setup.because(format!(
                    "{name} is only for Code Mode, which was off when the profile was last loaded"
                )));
            } else if is_name(name) && !is_built_in(name) && taken.insert(name) {
                tools.push(tool.clone());
            } else {
                gaps.push(Reason::Setup.because(format!(
                    "a provider's tool {name:?} is left out: its name is taken, or not valid"
                )));
            }
        }
        ToolList {
            tools,
            gaps,
            needs_sandbox,
        }
    }

    fn exposure(&self, tool: &dyn Listed) -> ToolExposure {
        let own = options::fixed_exposure(tool.name(), self.spec.options.code_mode);
        own.or(tool.conduct().exposure)
            .unwrap_or(self.spec.options.exposure)
    }

    /// Whether a model has it without a message or a search to bind it.
    fn is_pinned(&self, name: &str) -> bool {
        let pins = |pattern: &String| {
            if pattern == Selection::BUILT_IN {
                is_built_in(name)
            } else {
                names_tool(pattern, name)
            }
        };
        self.narrowing().is_none_or(|selection| {
            options::is_always_offered(name) || selection.pinned.iter().any(pins)
        })
    }

    /// Its selection, unless that offers everything.
    fn narrowing(&self) -> Option<&Selection> {
        self.spec
            .options
            .selection
            .as_ref()
            .filter(|selection| selection.mode != SelectionMode::All)
    }
}
