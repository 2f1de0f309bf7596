//! `search_tools`: lists the available tools, or binds some so that the model can call them.

use sandboxctl_config as config;
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, VisibleTool, count, names,
    plan_is_input, signature,
};
use sandboxd_proto::{Failure, Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

const MAX_BOUND: usize = 20;
const PAGE_SIZE: usize = 100;

pub(crate) struct SearchTools;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// What you need to do, in a few words. The best matches are bound.
    query: Option<String>,
    /// The exact names of tools to bind.
    #[serde(default)]
    names: Vec<String>,
    /// How many tools a query binds, up to 20.
    #[serde(default = "default_limit")]
    #[schemars(range(min = 1))]
    limit: usize,
    /// When listing all tools, how many to skip.
    #[serde(default)]
    offset: usize,
}

fn default_limit() -> usize {
    5
}

impl Tool for SearchTools {
    type Input = Input;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Finds additional tools and binds them, which makes them callable. Use it before \
            concluding that something cannot be done. Given a query or exact names, returns JSON with each tool's \
            input_schema. With neither, lists every tool with its state and the call that binds it. If a bound tool \
            is not in your tool list, call it through call_tool.";
        ToolMetadata {
            max_shown: 100_000,
            ..ToolMetadata::new(names::SEARCH_TOOLS, description, Safety::Read)
        }
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        if input.limit == 0 || input.names.len() > MAX_BOUND {
            return Err(Reason::InvalidInput
                .because("limit is 0, or there are too many names")
                .hint("ask for 1 to 20 tools"));
        }
        let terms: Vec<_> = input.query.iter().chain(&input.names).cloned().collect();
        Ok(Intent::bare(Effect::Read, terms.join(", ")))
    }

    async fn run(
        &self,
        permit: Permit<Input>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let Input {
            query,
            mut names,
            limit,
            offset,
        } = permit.into_plan();
        let query = query.filter(|query| !query.trim().is_empty());
        let (tools, mut warnings) = context.visible_tools().await;
        for name in &names {
            if find_tool(&tools, name).is_none() {
                return Err(unknown_tool(name, &tools, &warnings));
            }
        }
        if let Some(query) = &query {
            let found = context.search_tools(query, limit.min(MAX_BOUND)).await?;
            names.retain(|name| !found.names.contains(name));
            names.extend(found.names);
            if let Some(warning) = found.warning {
                warnings.push(warning);
            }
        }

        let mut data;
        let summary;
        if query.is_none() && names.is_empty() {
            data = list_page(&tools, offset);
            summary = "listed".to_owned();
        } else {
            context.toolbox.bind(&names)?;
            let bound: Value = names
                .iter()
                .filter_map(|name| find_tool(&tools, name))
                .map(bound_json)
                .collect();
            data = json!({"tools": bound});
            summary = format!("bound {}", count(names.len() as u64, "tool", "tools"));
        }

        let mut notes: Vec<_> = warnings
            .into_iter()
            .map(|warning| warning.message)
            .collect();
        if query.is_some() && names.is_empty() {
            notes.push("No tool has those words. Try others, or list all with no query".to_owned());
        }
        if !notes.is_empty() {
            data["notes"] = notes.into();
        }
        output.push(&data.to_string());
        Ok(ToolOutcome::new(summary, data))
    }
}

fn find_tool<'a>(tools: &'a [VisibleTool], name: &str) -> Option<&'a VisibleTool> {
    tools.iter().find(|tool| tool.declaration.name == name)
}

fn unknown_tool(name: &str, tools: &[VisibleTool], warnings: &[Failure]) -> Failure {
    let mut message = format!("no tool is named {name:?}, so nothing was bound");
    // The tool may belong to a provider that could not be listed.
    if let Some(warning) = warnings.first() {
        message += &format!(" ({})", warning.message);
    }
    let known = tools.iter().map(|tool| tool.declaration.name.as_str());
    let hint = match config::closest(name, known) {
        Some(closest) => format!("did you mean {closest}?"),
        None => "give a query in place of names".to_owned(),
    };
    Reason::NotFound.because(message).hint(hint)
}

fn list_page(tools: &[VisibleTool], offset: usize) -> Value {
    let page: Value = tools
        .iter()
        .skip(offset)
        .take(PAGE_SIZE)
        .map(listed_json)
        .collect();
    let end = offset.saturating_add(PAGE_SIZE);
    let next_offset = (end < tools.len()).then_some(end);
    json!({"tools": page, "total": tools.len(), "next_offset": next_offset})
}

/// Describes a tool in the list: one sentence, and the call that would bind it.
fn listed_json(tool: &VisibleTool) -> Value {
    let name = &tool.declaration.name;
    let mut sentences = tool.declaration.description.split_inclusive(". ");
    let first_sentence = sentences.next().unwrap_or_default().trim();
    let mut entry = json!({"name": name, "description": format!("{first_sentence:.160}")});
    if tool.is_bound {
        entry["state"] = "bound".into();
    } else {
        entry["state"] = "unbound".into();
        entry["bind"] = json!({"tool": names::SEARCH_TOOLS, "input": {"names": [name]}});
    }
    entry
}

/// Describes a newly bound tool, with all that the model needs to call it.
fn bound_json(tool: &VisibleTool) -> Value {
    let declaration = &tool.declaration;
    let mut entry = json!({"name": declaration.name, "state": "bound"});
    if tool.exposure.is_direct() {
        entry["description"] = declaration.description.as_str().into();
        entry["input_schema"] = declaration.input.clone();
    } else {
        entry["in_run_code"] = signature(declaration).into();
    }
    entry
}
