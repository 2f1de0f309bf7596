//! Puts a catalog together, for a profile as for the library.

use std::sync::Arc;

use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{CodeModeHost, Custom, Provider};

use super::{Catalog, options};

/// What a program adds to the built-in tools of every sandbox.
#[derive(Clone, Default)]
pub struct CatalogBuilder {
    pub added: Vec<Addition>,
    pub cell_host: Option<Arc<dyn CodeModeHost>>,
}

#[derive(Clone)]
pub enum Addition {
    Tool(Arc<Custom>),
    Provider(Arc<dyn Provider>),
}

impl CatalogBuilder {
    /// The built-in tools that `spec` turns on, and then those that were added.
    pub fn build(self, spec: Spec) -> Catalog {
        let mut fixed = options::built_in(&spec);
        let mut providers = Vec::new();
        for addition in self.added {
            match addition {
                Addition::Tool(tool) => fixed.push(tool),
                Addition::Provider(provider) => providers.push(provider),
            }
        }
        Catalog {
            spec: Arc::new(spec),
            bounds: Vec::new(),
            cell_host: self.cell_host,
            fixed,
            providers,
            index: Default::default(),
        }
    }
}
