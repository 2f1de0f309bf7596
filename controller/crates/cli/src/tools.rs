//! The `tools` command.

use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Reason, Result,
    controller::{ListToolsRequest, Tool, View},
};
use serde_json::{Value, json};

use crate::{
    args::{Format, Tools},
    display::{self, format_value},
};

pub(crate) async fn list(client: &Client, args: Tools) -> Result<()> {
    let format = if args.json { Format::Mcp } else { args.format };
    let is_overview = format == Format::Table && args.message.is_none();
    let view = if args.all || args.tool.is_some() || is_overview {
        View::All
    } else {
        View::Unspecified
    };
    let request = ListToolsRequest {
        sandbox: args.id,
        profile: args.profile,
        view: view.into(),
        message: args.message,
        user_token: None,
    };
    let response = client.tools().list_tools(request).await?.into_inner();
    for note in &response.notes {
        display::notice(&format!("note: {note}"));
    }
    let tools = match &args.tool {
        Some(name) => filter_by_name(response.tools, name)?,
        None => response.tools,
    };
    if format != Format::Table {
        let definitions = tools.iter().map(|tool| definition_json(tool, format));
        display::json(&definitions.collect());
    } else if args.tool.is_some() {
        for tool in &tools {
            print_details(tool);
        }
    } else {
        print_overview(&tools);
    }
    Ok(())
}

fn filter_by_name(mut tools: Vec<Tool>, name: &str) -> Result<Vec<Tool>> {
    if !tools.iter().any(|tool| tool.name == name) {
        let names: Vec<_> = tools.iter().map(|tool| tool.name.as_str()).collect();
        return Err(Reason::NotFound
            .because(format!("there is no tool named {name:?}"))
            .hint(format!("the tools are: {}", names.join(", "))));
    }
    tools.retain(|tool| tool.name == name);
    Ok(tools)
}

fn definition_json(tool: &Tool, format: Format) -> Value {
    let tool = sandboxctl_tools::tool::ToolDefinition::new(tool.clone());
    match format {
        Format::Openai => tool.to_openai(),
        Format::Anthropic => tool.to_anthropic(),
        Format::Mcp | Format::Table => json!({
            "name": tool.name,
            "description": tool.description,
            "inputSchema": tool.input_schema,
        }),
    }
}

/// Prints one row for each tool. The exposure column is omitted if every tool has the default.
fn print_overview(tools: &[Tool]) {
    let has_default_exposure = |tool: &Tool| tool.bound && tool.exposure == "direct_only";
    if tools.iter().all(has_default_exposure) {
        let row = |tool: &Tool| [tool.name.clone(), tool.safety.clone(), purpose(tool)];
        display::table_with_header(["TOOL", "SAFETY", "PURPOSE"], tools.iter().map(row));
        return;
    }
    let rows = tools.iter().map(|tool| {
        [
            tool.name.clone(),
            tool.safety.clone(),
            exposure(tool),
            purpose(tool),
        ]
    });
    display::table_with_header(["TOOL", "SAFETY", "EXPOSURE", "PURPOSE"], rows);
}

fn exposure(tool: &Tool) -> String {
    if tool.bound || tool.exposure == "hidden" {
        tool.exposure.clone()
    } else {
        format!("{}, unbound", tool.exposure)
    }
}

/// Returns the first sentence of the description, or the configuration that the tool is missing.
fn purpose(tool: &Tool) -> String {
    if let Some(missing) = &tool.configuration_needed {
        return format!("configuration needed: {missing}");
    }
    let first_sentence = tool.description.split_inclusive(". ").next();
    first_sentence.unwrap_or_default().to_owned()
}

fn print_details(tool: &Tool) {
    display::untrusted(&format!(
        "{} ({})\n\n{}\n\n",
        tool.name, tool.safety, tool.description
    ));
    let schema: Value = serde_json::from_str(&tool.input_schema_json).unwrap_or_default();
    let mut rows = Vec::new();
    for (name, parameter) in schema["properties"].as_object().into_iter().flatten() {
        let is_required = array(&schema["required"]).iter().any(|item| item == name);
        let choices: Vec<_> = array(&parameter["enum"]).iter().map(format_value).collect();
        rows.push([
            name.clone(),
            format_value(&parameter["type"]),
            if is_required { "yes" } else { "no" }.to_owned(),
            format_value(&parameter["default"]),
            choices.join(", "),
            format_value(&parameter["description"]),
        ]);
    }
    let header = [
        "PARAMETER",
        "TYPE",
        "REQUIRED",
        "DEFAULT",
        "CHOICES",
        "DESCRIPTION",
    ];
    display::table_with_header(header, rows);
}

/// Returns the items of a JSON array, and none for any other value.
fn array(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
