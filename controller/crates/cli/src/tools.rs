//! `tools`.

use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Reason, Result,
    controller::{ListToolsRequest, ListToolsResponse, Tool, View},
};
use serde_json::{Value, json};

use super::{
    args::{Format, Tools},
    display,
};

pub(super) async fn list(client: &Client, options: Tools) -> Result<()> {
    let format = if options.json {
        Format::Mcp
    } else {
        options.format
    };
    let shows_all = options.all
        || options.tool.is_some()
        || format == Format::Table && options.message.is_none();
    let view = if shows_all {
        View::All
    } else {
        View::Unspecified
    }
    .into();
    let request = ListToolsRequest {
        sandbox: options.id,
        profile: options.profile,
        view,
        message: options.message,
        user_token: None,
    };
    let ListToolsResponse {
        mut tools, notes, ..
    } = client.tools().list_tools(request).await?.into_inner();
    notes
        .iter()
        .for_each(|note| display::tell(&format!("note: {note}")));
    if let Some(name) = &options.tool {
        let names: Vec<_> = tools.iter().map(|tool| tool.name.clone()).collect();
        tools.retain(|tool| tool.name == *name);
        if tools.is_empty() {
            return Err(Reason::NotFound
                .because(format!("there is no tool {name:?} here"))
                .hint(format!("the tools are: {}", names.join(", "))));
        }
    }
    match format {
        Format::Table if options.tool.is_some() => tools.iter().for_each(describe),
        Format::Table => overview(&tools),
        format => display::json(&tools.iter().map(|tool| declaration(tool, format)).collect()),
    }
    Ok(())
}

fn declaration(tool: &Tool, format: Format) -> Value {
    let tool = sandboxctl_tools::tool::ToolDefinition::new(tool.clone());
    match format {
        Format::Openai => tool.to_openai(),
        Format::Anthropic => tool.to_anthropic(),
        Format::Mcp | Format::Table => {
            json!({"name": tool.name, "description": tool.description, "inputSchema": tool.input_schema})
        }
    }
}

fn overview(tools: &[Tool]) {
    let purpose = |tool: &Tool| match &tool.configuration_needed {
        Some(what) => format!("configuration needed: {what}"),
        None => tool
            .description
            .split_inclusive(". ")
            .next()
            .unwrap_or_default()
            .to_owned(),
    };
    let rows = tools.iter().map(|tool| {
        let state = if tool.bound || tool.exposure == "hidden" {
            ""
        } else {
            ", unbound"
        };
        [
            tool.name.clone(),
            tool.safety.clone(),
            format!("{}{state}", tool.exposure),
            purpose(tool),
        ]
    });
    let rows = [["TOOL", "SAFETY", "EXPOSURE", "PURPOSE"].map(str::to_owned)]
        .into_iter()
        .chain(rows);
    if tools
        .iter()
        .all(|tool| tool.bound && tool.exposure == "direct_only")
    {
        return display::table(rows.map(|[name, safety, _, purpose]| [name, safety, purpose]));
    }
    display::table(rows);
}

fn describe(tool: &Tool) {
    display::untrusted(&format!(
        "{} ({})\n\n{}\n\n",
        tool.name, tool.safety, tool.description
    ));
    let schema = schema(tool);
    let text = |value: &Value| {
        value.as_str().map_or_else(
            || {
                if value.is_null() {
                    String::new()
                } else {
                    value.to_string()
                }
            },
            str::to_owned,
        )
    };
    let row = |(name, field): (&String, &Value)| {
        let required = schema["required"]
            .as_array()
            .is_some_and(|required| required.contains(&name.as_str().into()));
        let choices: Vec<_> = field["enum"]
            .as_array()
            .into_iter()
            .flatten()
            .map(text)
            .collect();
        let required = if required { "yes" } else { "no" }.to_owned();
        [
            name.clone(),
            text(&field["type"]),
            required,
            text(&field["default"]),
            choices.join(", "),
            text(&field["description"]),
        ]
    };
    let heading = [
        "PARAMETER",
        "TYPE",
        "REQUIRED",
        "DEFAULT",
        "CHOICES",
        "DESCRIPTION",
    ]
    .map(str::to_owned);
    display::table(
        [heading].into_iter().chain(
            schema["properties"]
                .as_object()
                .into_iter()
                .flatten()
                .map(row),
        ),
    );
}

fn schema(tool: &Tool) -> Value {
    serde_json::from_str(&tool.input_schema_json).unwrap_or_default()
}
