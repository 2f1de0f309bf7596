//! The tools that a sandbox offers, and the one path that every [`call`] of them takes.

mod call;
mod result;

use futures_util::future::BoxFuture;
use sandboxd_proto::{Reason, Result, controller};

pub(crate) use self::{
    call::{Call, Caller, MAX_ARGUMENTS},
    result::{cut_off, pending, running},
};
use crate::{
    builtin::{git, lsp, results, todos, web, workspace},
    config,
    policy::{Intent, Policy, Ruling},
    sandbox::Spec,
    secrets::Secrets,
    tool::{self, Done, Output, Safety, Tool},
};

/// A [`Tool`] without its types.
trait Listed: Send + Sync {
    fn name(&self) -> &'static str;
    fn shown(&self) -> usize;
    fn describe(&self) -> controller::Tool;
    fn needs(&self, spec: &Spec, secrets: &Secrets) -> Result<()>;
    fn intent(&self, arguments: &str, spec: &Spec) -> Result<Intent>;
    fn call<'a>(&'a self, call: &'a mut Call<'_>, output: &'a mut Output) -> BoxFuture<'a, Result<Done>>;
}

impl<T: Tool> Listed for T {
    fn name(&self) -> &'static str {
        T::NAME
    }

    fn shown(&self) -> usize {
        T::SHOWN
    }

    fn describe(&self) -> controller::Tool {
        let safety = match T::SAFETY {
            Safety::Read => "read",
            Safety::Write => "write",
            Safety::Execute => "execute",
            Safety::Publish => "publish",
        };
        controller::Tool {
            name: T::NAME.into(),
            description: T::DESCRIPTION.into(),
            input_schema_json: tool::input_schema::<T::Input>().to_string(),
            safety: safety.into(),
            configuration_needed: None,
            outward: T::OUTWARD || matches!(T::SAFETY, Safety::Execute | Safety::Publish),
        }
    }

    fn needs(&self, spec: &Spec, secrets: &Secrets) -> Result<()> {
        T::needs(spec, secrets)
    }

    fn intent(&self, arguments: &str, spec: &Spec) -> Result<Intent> {
        T::intent(&tool::parse_input(T::NAME, arguments)?, spec)
    }

    fn call<'a>(&'a self, call: &'a mut Call<'_>, output: &'a mut Output) -> BoxFuture<'a, Result<Done>> {
        Box::pin(call.steps(self, output))
    }
}

/// Each profile option turns on its tools, and nothing else is offered.
pub(crate) struct Catalog(Vec<&'static dyn Listed>);

impl Catalog {
    pub(crate) fn new(spec: &Spec) -> Self {
        use workspace::{Bash, Edit, Glob, Grep, Ls, NotebookEdit, Process, Read, Write};
        let mut tools: Vec<&'static dyn Listed> = Vec::new();
        if spec.has_files() {
            tools.extend([&Bash as &dyn Listed, &Process, &Read, &Write, &Edit, &Ls, &Glob, &Grep, &NotebookEdit]);
        }
        if spec.lsp.is_some() {
            tools.push(&lsp::Lsp);
        }
        if spec.git.is_some() {
            tools.extend([&git::GitClone as &dyn Listed, &git::GitFetch, &git::GitPush, &git::OpenPullRequest]);
        }
        if let Some(settings) = &spec.web {
            let all = [
                (settings.fetch, &web::WebFetch as &dyn Listed),
                (settings.search.is_some(), &web::WebSearch),
                (settings.feeds, &web::RssFeedReader),
            ];
            tools.extend(all.into_iter().filter(|(on, _)| *on).map(|(_, tool)| tool));
        }
        tools.extend([&results::ReadToolResult as &dyn Listed, &todos::TodoWrite]);
        Self(tools)
    }

    pub(crate) fn describe(&self, spec: &Spec, secrets: &Secrets) -> Vec<controller::Tool> {
        let needed = |tool: &dyn Listed| tool.needs(spec, secrets).err().map(|failure| failure.message);
        self.0.iter().map(|tool| controller::Tool { configuration_needed: needed(*tool), ..tool.describe() }).collect()
    }

    /// What policy would make of a call, with its paths taken as they are written.
    pub(crate) fn check(&self, spec: &Spec, tool: &str, arguments: &str) -> Result<Ruling> {
        let intent = match self.find(tool)?.intent(arguments, spec) {
            Err(failure) if matches!(failure.reason, Reason::Denied | Reason::BlockedAddress) => {
                return Ok(Ruling::refusal(failure.message));
            }
            intent => intent?,
        };
        Ok(Policy::new(spec.permissions.clone(), &config::Origins::default())?.judge(tool, &intent, &spec.places()))
    }

    fn find(&self, name: &str) -> Result<&'static dyn Listed> {
        self.0.iter().copied().find(|tool| tool.name() == name).ok_or_else(|| {
            let names: Vec<_> = self.0.iter().map(|tool| tool.name()).collect();
            let guess = config::closest(name, names.iter().copied()).map(|name| format!("did you mean {name}? "));
            let hint = format!("{}the tools are: {}", guess.unwrap_or_default(), names.join(", "));
            Reason::NotFound.because(format!("there is no tool {name:?} here")).hint(hint)
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn every_tool() -> Vec<controller::Tool> {
        let folder = tempfile::tempdir().unwrap();
        let home = crate::home::Home { config: folder.path().join("config.toml"), state: folder.path().into() };
        std::fs::write(
            &home.config,
            "[profile.default]\ngit.repos = ['a/b']\nlsp.languages = ['go']\nweb = { fetch = true, search = true, feeds = true }",
        )
        .unwrap();
        Catalog::new(&Spec::of_profile(&crate::who::Who::owner(), None, &home).unwrap())
            .0
            .iter()
            .map(|tool| tool.describe())
            .collect()
    }

    #[test]
    fn rules_can_name_every_tool_and_no_other() {
        assert_eq!(
            Vec::from_iter(every_tool().into_iter().map(|tool| tool.name)),
            Vec::from_iter(crate::policy::TOOLS.iter().map(|tool| tool.0))
        );
    }

    #[test]
    fn every_schema_is_a_flat_closed_object_with_described_fields() {
        for tool in every_tool() {
            let schema: Value = serde_json::from_str(&tool.input_schema_json).unwrap();
            assert_eq!(
                (&schema["type"], &schema["additionalProperties"]),
                (&"object".into(), &false.into()),
                "{}",
                tool.name
            );
            for keyword in ["$ref", "$defs", "oneOf", "anyOf", "allOf"] {
                assert!(!tool.input_schema_json.contains(keyword), "{} has {keyword}", tool.name);
            }
            for (name, field) in schema["properties"].as_object().unwrap() {
                assert!(field["type"].is_string() && field["description"].is_string(), "{}.{name}", tool.name);
            }
        }
    }
}
