//! The tools that come with the controller, one module for each profile option.
//!
//! Only the facade depends on this crate. It hands [`BUILT_INS`] to the core, so an edit to a tool rebuilds neither the
//! core nor a front end.
//!
//! To add a tool:
//!
//! 1. Implement [`Tool`](sandboxctl_tools::tool::Tool) in a new module. `todos.rs` is a short example.
//! 2. Register it in `enabled_tools` below, under the option that turns it on.
//! 3. Declare a new option in `config/src/profile.rs`.
//! 4. Add the name to `TOOLS` in `policy/src/rule.rs`, so that rules can name it and no custom tool can take it.

mod agents;
mod artifacts;
mod code;
mod computer;
mod documents;
mod git;
mod knowledge;
mod lsp;
mod media;
mod memory;
mod questions;
mod results;
mod selection;
mod skills;
mod todos;
mod utilities;
mod web;
mod workspace;

use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{AnyTool, BuiltIns};

/// Everything that the core needs from this crate.
pub const BUILT_INS: BuiltIns = BuiltIns {
    tools: enabled_tools,
    read_page: web::read_page,
};

/// The tools that `spec` turns on, in the order in which they are listed.
fn enabled_tools(spec: &Spec) -> Vec<AnyTool> {
    let options = &spec.tools.options;
    let web = spec.tools.web.clone().unwrap_or_default();
    let mut tools = Vec::new();
    if spec.has_files() && !options.no_workspace {
        tools.push(AnyTool::new(workspace::Bash));
        tools.push(AnyTool::new(workspace::Process));
        tools.push(AnyTool::new(workspace::Read));
        tools.push(AnyTool::new(workspace::Write));
        tools.push(AnyTool::new(workspace::Edit));
        tools.push(AnyTool::new(workspace::Ls));
        tools.push(AnyTool::new(workspace::Glob));
        tools.push(AnyTool::new(workspace::Grep));
        tools.push(AnyTool::new(workspace::NotebookEdit));
    }
    if spec.tools.lsp.is_some() {
        tools.push(AnyTool::new(lsp::Lsp));
    }
    if spec.tools.git.is_some() {
        tools.push(AnyTool::new(git::GitClone));
        tools.push(AnyTool::new(git::GitFetch));
        tools.push(AnyTool::new(git::GitPush));
        tools.push(AnyTool::new(git::OpenPullRequest));
        tools.push(AnyTool::new(git::ReadPullRequest));
        tools.push(AnyTool::new(git::UpdatePullRequest));
    }
    if web.fetch {
        tools.push(AnyTool::new(web::WebFetch));
    }
    if web.search.is_some() {
        tools.push(AnyTool::new(web::WebSearch));
    }
    if web.feeds {
        tools.push(AnyTool::new(web::RssFeedReader));
    }
    if options.utilities {
        tools.push(AnyTool::new(utilities::GetCurrentTime));
        tools.push(AnyTool::new(utilities::FormatDatetime));
        tools.push(AnyTool::new(utilities::Calculate));
        tools.push(AnyTool::new(utilities::UnitConvert));
    }
    if let Some(settings) = &options.memory {
        tools.push(AnyTool::new(memory::SearchMemory));
        tools.push(AnyTool::new(memory::GetMemorySubgraph));
        if settings.auto_extract {
            tools.push(AnyTool::new(memory::SaveMemory));
            tools.push(AnyTool::new(memory::ForgetMemory));
            tools.push(AnyTool::new(memory::CreateMemoryEntity));
            tools.push(AnyTool::new(memory::CreateMemoryRelation));
            tools.push(AnyTool::new(memory::UpdateMemoryEntity));
        }
    }
    if options.knowledge.is_some() {
        tools.push(AnyTool::new(knowledge::SearchKnowledge));
    }
    if options.skills.is_some() {
        tools.push(AnyTool::new(skills::LoadSkill));
    }
    if options.documents {
        tools.push(AnyTool::new(documents::Markitdown));
    }
    if options.artifacts {
        tools.push(AnyTool::new(artifacts::KeepArtifact));
    }
    if options.ask_user {
        tools.push(AnyTool::new(questions::AskUser));
    }
    if options.computer {
        tools.push(AnyTool::new(computer::Computer));
        tools.push(AnyTool::new(computer::ComputerScreenshot));
    }
    if options.image_generation.is_some() {
        tools.push(AnyTool::new(media::GenerateImage));
    }
    if options.video_generation.is_some() {
        tools.push(AnyTool::new(media::GenerateVideo));
    }
    if !options.subagents.is_empty() {
        tools.push(AnyTool::new(agents::SpawnAgent));
    }
    if options.team {
        tools.push(AnyTool::new(agents::SendMessage));
        tools.push(AnyTool::new(agents::TeamTaskCreate));
        tools.push(AnyTool::new(agents::TeamTaskClaim));
        tools.push(AnyTool::new(agents::TeamTaskUpdate));
    }
    if !options.handoffs.is_empty() {
        tools.push(AnyTool::new(agents::Handoff));
    }
    tools.push(AnyTool::new(results::ReadToolResult));
    // A sandbox has one to-do list, which belongs to its main agent.
    if !options.is_subagent {
        tools.push(AnyTool::new(todos::TodoWrite));
    }
    if options.selection.is_some() {
        tools.push(AnyTool::new(selection::SearchTools));
        tools.push(AnyTool::new(selection::CallTool));
    }
    // The history would show a sub-agent results that its own rules deny it.
    if options.selection.is_some() && !options.is_subagent {
        tools.push(AnyTool::new(selection::ToolHistory));
    }
    if options.code_mode {
        tools.push(AnyTool::new(code::RunCode));
    }
    tools
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use sandboxctl_tools::settings::ProfileSpec;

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
        enabled_tools(&spec)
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
