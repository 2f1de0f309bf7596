//! Each profile option turns on its tools, and nothing else is offered.

use std::sync::Arc;

use sandboxctl_config::ToolExposure;
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    builtin::{
        agents, artifacts,
        code::RunCode,
        computer, documents, git, knowledge, lsp, media, memory, questions,
        results::ReadToolResult,
        selection::{CallTool, SearchTools, ToolHistory},
        skills,
        todos::TodoWrite,
        utilities, web,
        workspace::{Bash, Edit, Glob, Grep, Ls, NotebookEdit, Process, Read, Write},
    },
    tool::Tool,
};

use super::{Listed, listed::BuiltIn};

pub(super) fn built_in(spec: &Spec) -> Vec<Arc<dyn Listed>> {
    let (mut tools, options) = (Vec::<Arc<dyn Listed>>::new(), &spec.options);
    macro_rules! offer {
        ($($is_on:expr => $($tool:expr),+;)*) => {$(
            if $is_on {
                $(tools.push(Arc::new(BuiltIn($tool)));)+
            }
        )*};
    }
    let web = spec.web.clone().unwrap_or_default();
    offer! {
        spec.has_files() && !options.no_workspace => Bash, Process, Read, Write, Edit, Ls, Glob, Grep, NotebookEdit;
        spec.lsp.is_some() => lsp::Lsp;
        spec.git.is_some() => git::GitClone, git::GitFetch, git::GitPush, git::OpenPullRequest;
        web.fetch => web::WebFetch;
        web.search.is_some() => web::WebSearch;
        web.feeds => web::RssFeedReader;
        options.utilities => utilities::GetCurrentTime, utilities::FormatDatetime, utilities::Calculate, utilities::UnitConvert;
        options.memory.is_some() => memory::SearchMemory, memory::GetMemorySubgraph;
        options.memory.as_ref().is_some_and(|memory| memory.auto_extract) =>
            memory::SaveMemory, memory::ForgetMemory, memory::CreateMemoryEntity, memory::CreateMemoryRelation, memory::UpdateMemoryEntity;
        options.knowledge.is_some() => knowledge::SearchKnowledge;
        options.skills.is_some() => skills::LoadSkill;
        options.documents => documents::Markitdown;
        options.artifacts => artifacts::KeepArtifact;
        options.ask_user => questions::AskUser;
        options.computer => computer::Computer, computer::ComputerScreenshot;
        options.image_generation.is_some() => media::GenerateImage;
        options.video_generation.is_some() => media::GenerateVideo;
        !options.subagents.is_empty() => agents::SpawnAgent;
        options.team => agents::SendMessage, agents::TeamTaskCreate, agents::TeamTaskClaim, agents::TeamTaskUpdate;
        !options.handoffs.is_empty() => agents::Handoff;
        true => ReadToolResult;
        // A sandbox has one list, which is its own agent's.
        !options.is_subagent => TodoWrite;
        options.selection.is_some() => SearchTools, CallTool;
        // It would show a sub-agent what its own rules keep from it.
        options.selection.is_some() && !options.is_subagent => ToolHistory;
        options.code_mode => RunCode;
    }
    tools
}

/// The tools by which a model reaches the others, and their results, keep their own whatever the default is.
pub(super) fn fixed_exposure(name: &str, code_mode: bool) -> Option<ToolExposure> {
    match name {
        ReadToolResult::NAME | ToolHistory::NAME if code_mode => {
            Some(ToolExposure::DirectAndCodeMode)
        }
        _ => is_always_offered(name).then_some(ToolExposure::DirectOnly),
    }
}

pub fn is_always_offered(name: &str) -> bool {
    [
        ReadToolResult::NAME,
        TodoWrite::NAME,
        SearchTools::NAME,
        CallTool::NAME,
        ToolHistory::NAME,
        RunCode::NAME,
    ]
    .contains(&name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every_tool() -> Vec<Arc<sandboxctl_tools::tool::Declaration>> {
        let home = sandboxctl_host::home::Home {
            config: concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/../../../tests/e2e/everything.toml"
            )
            .into(),
            state: "/".into(),
        };
        let spec =
            Spec::of_profile(&sandboxctl_host::principal::Principal::owner(), None, &home).unwrap();
        built_in(&spec)
            .iter()
            .map(|tool| tool.declaration(&spec))
            .collect()
    }

    #[test]
    fn rules_can_name_every_tool_and_no_other() {
        assert_eq!(
            Vec::from_iter(every_tool().into_iter().map(|tool| tool.name.clone())),
            Vec::from_iter(sandboxctl_policy::TOOLS.iter().map(|tool| tool.0))
        );
    }

    #[test]
    fn every_schema_is_a_flat_closed_object_with_described_fields() {
        for tool in every_tool() {
            let schema = &tool.input;
            assert_eq!(
                (&schema["type"], &schema["additionalProperties"]),
                (&"object".into(), &false.into()),
                "{}",
                tool.name
            );
            for keyword in ["$ref", "$defs", "oneOf", "anyOf", "allOf"] {
                assert!(
                    !schema.to_string().contains(keyword),
                    "{} has {keyword}",
                    tool.name
                );
            }
            for (name, field) in schema["properties"].as_object().unwrap() {
                assert!(
                    field["type"].is_string() && field["description"].is_string(),
                    "{}.{name}",
                    tool.name
                );
            }
        }
    }
}
