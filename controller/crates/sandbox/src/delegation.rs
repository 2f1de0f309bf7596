//! The settings of another profile's agent, in a sandbox that is already there.

use sandboxctl_config::{
    Folders, MemorySettings, Options, Selection, SelectionMode, ToolExposure, WebSettings,
};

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
        let (own, asked) = (&self.options, child.options.clone());
        let code_mode = own.code_mode && asked.code_mode;
        let memory = own
            .memory
            .clone()
            .zip(asked.memory)
            .map(|(own, asked)| MemorySettings {
                scope: own.scope.or_else(|| Some(self.profile.clone())),
                auto_extract: own.auto_extract && asked.auto_extract,
            });
        // No `..`, so that a new option must be given its place here.
        let options = Options {
            tools: asked
                .tools
                .into_iter()
                .filter(|name| own.tools.contains(name))
                .collect(),
            exposure: match asked.exposure {
                _ if own.exposure == ToolExposure::Hidden => ToolExposure::Hidden,
                exposure if exposure.is_in_code() && !code_mode => ToolExposure::DirectOnly,
                exposure => exposure,
            },
            activity: own.activity,
            code_mode,
            no_workspace: own.no_workspace || asked.no_workspace,
            selection: own
                .selection
                .as_ref()
                .and(asked.selection)
                .map(|selection| match selection.mode {
                    SelectionMode::Vector | SelectionMode::Hybrid if own.embeddings.is_none() => {
                        Selection {
                            mode: SelectionMode::Keyword,
                            ..selection
                        }
                    }
                    _ => selection,
                }),
            embeddings: own.embeddings.clone(),
            utilities: own.utilities && asked.utilities,
            memory,
            memory_scope: own.memory_scope.clone(),
            knowledge: overlap(&own.knowledge, &asked.knowledge),
            skills: overlap(&own.skills, &asked.skills),
            documents: own.documents && asked.documents,
            artifacts: own.artifacts && asked.artifacts,
            ask_user: own.ask_user && asked.ask_user,
            computer: own.computer && asked.computer,
            browser: own.browser && asked.browser,
            image_generation: asked.image_generation.and(own.image_generation.clone()),
            video_generation: asked.video_generation.and(own.video_generation.clone()),
            model: asked.model.or_else(|| own.model.clone()),
            instructions: asked.instructions,
            max_iterations: asked.max_iterations,
            subagents: if own.subagents.is_empty() {
                Vec::new()
            } else {
                asked.subagents
            },
            handoffs: Vec::new(),
            mode: own.mode,
            team: own.team,
            is_subagent: true,
        };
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

fn overlap(one: &Option<Folders>, other: &Option<Folders>) -> Option<Folders> {
    let (one, other) = (&one.as_ref()?.paths, &other.as_ref()?.paths);
    let inner = other
        .iter()
        .filter(|path| one.iter().any(|root| path.starts_with(root)));
    let more = one
        .iter()
        .filter(|path| !other.contains(path) && other.iter().any(|root| path.starts_with(root)));
    Some(Folders {
        paths: inner.chain(more).cloned().collect(),
    })
    .filter(|both| !both.paths.is_empty())
}
