//! The settings of another profile's agent, in a sandbox that is already there.

use sandboxctl_config::{Options, WebSettings};

use super::Spec;

impl Spec {
    /// This one's machine and network, with the tools and the rules of `next`.
    pub fn handed_to(&self, next: Self) -> Self {
        let Self {
            profile,
            permissions,
            git,
            web,
            lsp,
            options,
            ..
        } = next;
        let options = Options {
            memory_scope: self.options.memory_scope.clone(),
            model: options.model.or_else(|| self.options.model.clone()),
            ..options
        };
        Self {
            profile,
            permissions,
            git,
            web,
            lsp,
            options,
            ..self.clone()
        }
    }

    /// Only the tools that both have, set up as this one's are. So a child brings no credential or folder of its own.
    pub fn shared_with(&self, child: &Self) -> Self {
        let options = self
            .options
            .for_subagent(&self.profile, child.options.clone());
        let web = self
            .web
            .clone()
            .zip(child.web.as_ref())
            .map(|(own, asked)| WebSettings {
                fetch: own.fetch && asked.fetch,
                feeds: own.feeds && asked.feeds,
                search: own.search.filter(|_| asked.search.is_some()),
                allow_private: own.allow_private,
            });
        Self {
            profile: child.profile.clone(),
            git: self.git.clone().filter(|_| child.git.is_some()),
            lsp: self.lsp.clone().filter(|_| child.lsp.is_some()),
            web,
            options,
            ..self.clone()
        }
    }
}
