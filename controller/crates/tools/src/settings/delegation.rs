//! The settings of another profile's agent, in an existing sandbox.

use sandboxctl_config::WebSettings;
use sandboxctl_sandbox::{Spec, ToolSettings};

/// Derives the spec that another profile's agent works under.
pub trait Delegation {
    /// For a handoff: this spec's machine and network, with the tools and the rules of `next`.
    fn handed_to(&self, next: Self) -> Self;

    /// For a sub-agent: only the tools that both specs have, configured as in this one. So a child brings no credential or
    /// directory of its own.
    fn shared_with(&self, child: &Self) -> Self;
}

impl Delegation for Spec {
    fn handed_to(&self, next: Self) -> Self {
        let mut tools = next.tools;
        tools.options.memory_scope = self.tools.options.memory_scope.clone();
        if tools.options.model.is_none() {
            tools.options.model = self.tools.options.model.clone();
        }
        Self {
            profile: next.profile,
            permissions: next.permissions,
            tools,
            ..self.clone()
        }
    }

    fn shared_with(&self, child: &Self) -> Self {
        let options = self
            .tools
            .options
            .for_subagent(&self.profile, child.tools.options.clone());
        let mut web = None;
        if let Some(own) = &self.tools.web
            && let Some(requested) = &child.tools.web
        {
            web = Some(intersect_web(own.clone(), requested));
        }
        Self {
            profile: child.profile.clone(),
            tools: ToolSettings {
                git: if_requested(self.tools.git.clone(), child.tools.git.is_some()),
                lsp: if_requested(self.tools.lsp.clone(), child.tools.lsp.is_some()),
                web,
                options,
            },
            ..self.clone()
        }
    }
}

fn intersect_web(own: WebSettings, requested: &WebSettings) -> WebSettings {
    WebSettings {
        fetch: own.fetch && requested.fetch,
        feeds: own.feeds && requested.feeds,
        search: if_requested(own.search, requested.search.is_some()),
        allow_private: own.allow_private,
    }
}

/// The parent's settings for a tool, if the child's profile has that tool too.
fn if_requested<T>(own: Option<T>, is_requested: bool) -> Option<T> {
    if is_requested { own } else { None }
}
