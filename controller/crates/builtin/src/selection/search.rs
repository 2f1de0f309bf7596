//! `search_tools`.

use sandboxctl_config as config;
use sandboxctl_policy::{Effect, Intent, Permit, Subject};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, SearchResult, Tool, ToolMetadata, ToolOutcome, VisibleTool, count,
    names, plan_is_input, signature,
};
use sandboxd_proto::{Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

const MAX_BOUND: usize = 20;
const PAGE: usize = 100;

pub(crate) struct SearchTools;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// What you need done, in a few words. The tools that fit best are bound.
    query: Option<String>,
    /// Binds the tools of exactly these names.
    #[serde(default)]
    names: Vec<String>,
    /// How many tools a query binds, 20 at most.
    #[serde(default = "default_limit")]
    #[schemars(range(min = 1))]
    limit: usize,
    /// With no query and no names: how many tools of the list to pass over.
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
        let description = "Finds more tools than those that you have, and binds them so that you can call them. Use \
            it before you conclude that something cannot be done. Give a query, or exact names; it returns JSON with each \
            tool's input_schema. With neither, it lists every tool with its state and the call that would bind it. If a \
            bound tool does not appear among yours, call it through call_tool.";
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
        let summary = Vec::from_iter(input.query.iter().chain(&input.names).cloned()).join(", ");
        Ok(Intent {
            effect: Effect::Read,
            subject: Subject::None,
            summary,
        })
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
        let (query, (visible_tools, mut gaps)) = (
            query.filter(|query| !query.trim().is_empty()),
            context.toolbox.visible_tools(context).await,
        );
        let find = |name: &str| {
            visible_tools
                .iter()
                .find(|offer| offer.declaration.name == name)
        };
        if let Some(unknown) = names.iter().find(|name| find(name).is_none()) {
            let near = config::closest(
                unknown,
                visible_tools
                    .iter()
                    .map(|offer| offer.declaration.name.as_str()),
            );
            let gap = gaps
                .first()
                .map(|gap| format!(" ({})", gap.message))
                .unwrap_or_default();
            return Err(Reason::NotFound
                .because(format!(
                    "no tool is named {unknown:?}, so nothing was bound{gap}"
                ))
                .hint(
                    near.map_or("give a query in place of names".into(), |near| {
                        format!("did you mean {near}?")
                    }),
                ));
        }
        if let Some(query) = &query {
            let SearchResult {
                names: found,
                warning: gap,
            } = context
                .toolbox
                .search(query, limit.min(MAX_BOUND), context)
                .await?;
            names.retain(|name| !found.contains(name));
            names.extend(found);
            gaps.extend(gap);
        }
        let (mut data, outcome) = if query.is_none() && names.is_empty() {
            let next = Some(offset.saturating_add(PAGE)).filter(|next| *next < visible_tools.len());
            let page = Value::from_iter(visible_tools.iter().skip(offset).take(PAGE).map(brief));
            (
                json!({"tools": page, "total": visible_tools.len(), "next_offset": next}),
                "listed".to_owned(),
            )
        } else {
            context.toolbox.bind(&names)?;
            let bound = Value::from_iter(names.iter().filter_map(|name| find(name)).map(whole));
            (
                json!({"tools": bound}),
                format!("bound {}", count(names.len() as u64, "tool", "tools")),
            )
        };
        let none = (query.is_some() && names.is_empty())
            .then(|| "No tool has those words. Try others, or list all with no query".to_owned());
        let notes = Vec::from_iter(gaps.into_iter().map(|gap| gap.message).chain(none));
        if !notes.is_empty() {
            data["notes"] = notes.into();
        }
        output.push(&data.to_string());
        Ok(ToolOutcome::new(outcome, data))
    }
}

fn brief(
    VisibleTool {
        declaration,
        is_bound,
        ..
    }: &VisibleTool,
) -> Value {
    let purpose = format!(
        "{:.160}",
        declaration
            .description
            .split_inclusive(". ")
            .next()
            .unwrap_or_default()
            .trim()
    );
    let mut facts = json!({"name": declaration.name, "description": purpose, "state": if *is_bound { "bound" } else { "unbound" }});
    if !is_bound {
        facts["bind"] =
            json!({"tool": names::SEARCH_TOOLS, "input": {"names": [declaration.name]}});
    }
    facts
}

fn whole(
    VisibleTool {
        declaration,
        exposure,
        ..
    }: &VisibleTool,
) -> Value {
    let mut facts = json!({"name": declaration.name, "state": "bound"});
    if exposure.is_direct() {
        (facts["description"], facts["input_schema"]) = (
            declaration.description.as_str().into(),
            declaration.input.clone(),
        );
    } else {
        facts["in_run_code"] = signature(declaration).into();
    }
    facts
}
