//! Assembles a catalog, for a profile or for a library user.

use std::sync::Arc;

use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{AnyTool, BuiltIns, CodeModeHost, CustomTool, Provider};

use super::Catalog;

/// The tools that a program gives its controller, for every sandbox.
#[derive(Clone)]
pub struct CatalogBuilder {
    built_ins: BuiltIns,
    pub added: Vec<Addition>,
    pub cell_host: Option<Arc<dyn CodeModeHost>>,
}

#[derive(Clone)]
pub enum Addition {
    Tool(Arc<CustomTool>),
    Provider(Arc<dyn Provider>),
}

impl CatalogBuilder {
    pub fn new(built_ins: BuiltIns) -> Self {
        Self {
            built_ins,
            added: Vec::new(),
            cell_host: None,
        }
    }

    /// A catalog of the built-in tools that `spec` turns on, followed by the added ones.
    pub(crate) fn build(self, spec: Spec) -> Catalog {
        let mut fixed = (self.built_ins.tools)(&spec);
        let mut providers = Vec::new();
        for addition in self.added {
            match addition {
                Addition::Tool(tool) => fixed.push(AnyTool::custom(tool)),
                Addition::Provider(provider) => providers.push(provider),
            }
        }
        Catalog {
            spec: Arc::new(spec),
            ancestor_specs: Vec::new(),
            cell_host: self.cell_host,
            read_page: self.built_ins.read_page,
            fixed,
            providers,
            index: Default::default(),
        }
    }
}
