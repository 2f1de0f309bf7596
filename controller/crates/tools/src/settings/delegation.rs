//! The settings of another profile's agent, in a sandbox that is already there.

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
        let web = self
            .tools
            .web
            .clone()
            .zip(child.tools.web.as_ref())
            .map(|(own, requested)| WebSettings {
                fetch: own.fetch && requested.fetch,
                feeds: own.feeds && requested.feeds,
                search: requested.search.as_ref().and(own.search),
                allow_private: own.allow_private,
            });
        Self {
            profile: child.profile.clone(),
            tools: ToolSettings {
                git: child.tools.git.as_ref().and(self.tools.git.clone()),
                lsp: child.tools.lsp.as_ref().and(self.tools.lsp.clone()),
                web,
                options,
            },
            ..self.clone()
        }
    }
}
