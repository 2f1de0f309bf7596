//! Validates a `[tool.NAME]` table and builds its tool. Each error names the line of the file that causes it.

use std::{sync::Arc, time::Duration};

use sandboxctl_config::{
    Declarations, DeclaredTool, PROVIDER_SEPARATOR, ToolSafety, ToolType, is_valid_tool_name,
};
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::{Map, Value, json};

use super::{
    agent::Agent, browser::Browser, file::File, function::Function, http::Http, mcp::Server,
    oauth::TokenCache, retriever::Retriever, template::Template,
};
use crate::tool::{
    Action, CallLimits, CustomTool, Declaration, RateLimiter, SchemaValidator, ToolServices,
};

const MAX_RETRIES: u8 = 10;
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

const SECRET_HINT: &str =
    r#"a secret goes in `auth`, or in a header as { secret = "NAME", prefix = "Bearer " }"#;

/// The keys that only some types of tool accept.
const TYPE_SPECIFIC_KEYS: &str = "input output method url headers query body body_type allowed_domains auth signing_key \
    command env include read_only_tools path content paths top_k profile task fork";

/// What a table declares: one tool, or an MCP server with tools of its own.
#[derive(Clone)]
pub(super) enum BuiltTool {
    Tool(Arc<CustomTool>),
    Server(Arc<Server>),
}

impl BuiltTool {
    pub(super) fn is_in_sandbox(&self) -> bool {
        match self {
            Self::Tool(tool) => tool.action.needs_sandbox(),
            Self::Server(server) => server.is_in_sandbox(),
        }
    }

    pub(super) fn check_setup(&self, services: &ToolServices) -> Result<()> {
        match self {
            Self::Tool(tool) => tool.action.check_setup(services),
            Self::Server(server) => server.check_setup(services),
        }
    }
}

/// A `[tool.NAME]` table whose tool is being built.
pub(super) struct ToolTable<'a> {
    pub name: &'a str,
    pub declared: &'a DeclaredTool,
    pub file: &'a Declarations,
    pub token_cache: &'a Arc<TokenCache>,
    /// The JSON Schema of the tool's input.
    pub input: Value,
}

impl ToolTable<'_> {
    /// Creates a setup error at the line of `key`, or of the table if `key` is not set. `problem` completes "the tool
    /// NAME ...".
    pub(super) fn setup_error(
        &self,
        key: &str,
        problem: impl std::fmt::Display,
        hint: impl Into<String>,
    ) -> Failure {
        let origins = &self.file.origins;
        let table_path = format!("tool.{}", self.name);
        let key_path = format!("{table_path}.{key}");
        let path = if origins.has(&key_path) {
            key_path
        } else {
            table_path
        };
        let failure = Reason::Setup
            .because(format!("the tool {} {problem}", self.name))
            .hint(hint);
        origins.locate_error(&path, failure)
    }

    pub(super) fn required<'v, T>(&self, key: &str, value: &'v Option<T>) -> Result<&'v T> {
        value
            .as_ref()
            .ok_or_else(|| self.setup_error(key, format_args!("has no `{key}`"), "add it"))
    }

    /// The names of the input's fields.
    pub(super) fn input_fields(&self) -> impl Iterator<Item = &String> {
        self.input["properties"]
            .as_object()
            .into_iter()
            .flat_map(Map::keys)
    }

    pub(super) fn has_input_field(&self, name: &str) -> bool {
        self.input["properties"].get(name).is_some()
    }

    /// Makes the input a single required string.
    pub(super) fn set_string_input(&mut self, name: &str, description: &str) {
        self.input["properties"] = json!({name: {"type": "string", "description": description}});
        self.input["required"] = json!([name]);
    }

    /// Parses the value of `key` as a template, and checks that it uses only fields of the input.
    pub(super) fn template(&self, key: &str, text: &str) -> Result<Template> {
        let template = Template::parse(text);
        // These catch other template syntaxes: `{id}` in a URL, and `${TOKEN}` in a header.
        let has_stray_brace = match key {
            "url" => template.literal_contains("{"),
            "headers" => template.literal_contains("${"),
            _ => false,
        };
        if has_stray_brace {
            return Err(self.setup_error(
                key,
                "has a `{` that starts no placeholder",
                format!("write {{{{field}}}}, or %7B; {SECRET_HINT}"),
            ));
        }
        for field in template.fields() {
            if !self.has_input_field(field) {
                return Err(self.setup_error(
                    key,
                    format_args!("uses {{{{{field}}}}}, which its input lacks"),
                    format!("add it to input.properties; {SECRET_HINT}"),
                ));
            }
        }
        Ok(template)
    }

    fn validate_name(&self) -> Result<()> {
        if !is_valid_tool_name(self.name)
            || self.name.contains(PROVIDER_SEPARATOR)
            || self.name.ends_with('_')
        {
            let hint = "use up to 64 ASCII letters, digits, `-` and single `_` between those";
            return Err(self.setup_error("", "has a name that a model cannot be given", hint));
        }
        Ok(())
    }

    /// Rejects keys that belong to another type of tool.
    fn validate_keys(&self, kind: ToolType) -> Result<()> {
        let allowed = match kind {
            ToolType::Http => {
                "input output method url headers query body body_type allowed_domains auth"
            }
            ToolType::Webhook => {
                "input output url headers query body allowed_domains auth signing_key"
            }
            ToolType::Function => "input output command env",
            ToolType::File => "input output path content",
            ToolType::Agent if self.declared.task.is_some() => "input profile task fork",
            ToolType::Agent => "profile task fork",
            ToolType::Retriever => "paths top_k",
            ToolType::Browser if self.declared.url.is_some() => "input url query",
            ToolType::Browser => "url",
            ToolType::Mcp if self.declared.url.is_some() => {
                "url headers auth include read_only_tools"
            }
            ToolType::Mcp => "command env include read_only_tools",
        };
        for key in TYPE_SPECIFIC_KEYS.split(' ') {
            let is_set = self.file.origins.has(&format!("tool.{}.{key}", self.name));
            if is_set && !allowed.split(' ').any(|allowed| allowed == key) {
                let hint = format!(
                    "remove it; its own keys are: {}",
                    allowed.replace(' ', ", ")
                );
                return Err(self.setup_error(
                    key,
                    format_args!("has `{key}`, which is not for its type"),
                    hint,
                ));
            }
        }
        Ok(())
    }

    /// Fills in the defaults of the input schema, and rejects a field that was written among the schema's keywords.
    fn complete_input_schema(&mut self) -> Result<()> {
        let is_object_type = self.input.get("type").is_none_or(|kind| kind == "object");
        let schema = match &mut self.input {
            Value::Object(schema) if is_object_type => schema,
            _ => {
                return Err(self.setup_error(
                    "input",
                    "has an input that is not an object",
                    r#"write type = "object""#,
                ));
            }
        };
        if let Some(name) = misplaced_field(schema) {
            let problem = format!("has {name:?} directly in its input");
            return Err(self.setup_error("input", problem, "put it under input.properties"));
        }
        // Unknown fields are errors, as they are for the built-in tools.
        let is_composed = ["allOf", "anyOf", "oneOf", "$ref"]
            .iter()
            .any(|keyword| schema.contains_key(*keyword));
        let unknown_fields_keyword = if is_composed {
            "unevaluatedProperties"
        } else {
            "additionalProperties"
        };
        schema.entry("type").or_insert(json!("object"));
        schema.entry("properties").or_insert(json!({}));
        schema.entry(unknown_fields_keyword).or_insert(json!(false));
        Ok(())
    }

    /// Rejects an input schema that is valid JSON Schema, but that no call could satisfy.
    fn validate_input_schema(&self) -> Result<()> {
        if self.input["additionalProperties"] == false
            && let Some(required) = self.input["required"].as_array()
        {
            for name in required.iter().filter_map(Value::as_str) {
                if !self.has_input_field(name) {
                    let problem = format!("requires {name:?}, which its input lacks");
                    return Err(self.setup_error("input", problem, "add it to input.properties"));
                }
            }
        }
        for name in self.input_fields() {
            let field = &self.input["properties"][name];
            if let Some(default) = field.get("default")
                && let Ok(validator) = SchemaValidator::new(field)
                && validator.validate(default).is_err()
            {
                let problem = format!("has a default for {name:?} that does not fit it");
                return Err(self.setup_error("input", problem, "correct it"));
            }
        }
        Ok(())
    }

    fn compile_schema(&self, key: &str, schema: &Value) -> Result<SchemaValidator> {
        SchemaValidator::new(schema).map_err(|problem| {
            self.setup_error(
                key,
                format_args!("has an `{key}` that is no JSON Schema: {problem}"),
                "correct it",
            )
        })
    }

    /// Resolves `safety` and `read_only`, and checks that they agree with each other and with what the tool does.
    fn resolve_safety(&self, kind: ToolType) -> Result<ToolSafety> {
        let DeclaredTool {
            safety,
            read_only,
            content,
            method,
            ..
        } = self.declared;
        let reads_by_default =
            kind == ToolType::Retriever || (kind == ToolType::File && content.is_none());
        let implied = if read_only.unwrap_or(reads_by_default) {
            ToolSafety::Read
        } else {
            ToolSafety::Write
        };
        let safety = safety.unwrap_or(implied);
        if read_only.is_some_and(|read_only| read_only != (safety == ToolSafety::Read)) {
            return Err(self.setup_error(
                "read_only",
                "has a `read_only` and a `safety` that disagree",
                "remove one",
            ));
        }
        let method = method.as_deref().unwrap_or_default().to_uppercase();
        let writes = content.is_some() || matches!(method.as_str(), "PUT" | "PATCH" | "DELETE");
        if safety == ToolSafety::Read && writes {
            return Err(self.setup_error(
                "safety",
                "is said only to read, and it writes",
                r#"set safety = "write""#,
            ));
        }
        Ok(safety)
    }

    fn call_limits(&self, kind: ToolType) -> Result<CallLimits> {
        let declared = self.declared;
        let safety = self.resolve_safety(kind)?;
        let timeout = declared.timeout.map(|setting| setting.0);
        if declared.retry > MAX_RETRIES {
            return Err(self.setup_error(
                "retry",
                "has too many retries",
                format!("give up to {MAX_RETRIES}"),
            ));
        }
        if timeout.is_some_and(|timeout| timeout.is_zero() || timeout > MAX_TIMEOUT) {
            return Err(self.setup_error(
                "timeout",
                "has a timeout that is out of range",
                "give 1ms to 24h",
            ));
        }
        Ok(CallLimits {
            safety,
            requires_approval: declared.requires_approval,
            timeout,
            retries: declared.retry,
            rate_limiter: declared
                .rate_limit
                .map(|rate| Arc::new(RateLimiter::new(rate))),
            activity: declared.activity,
            exposure: declared.exposure,
        })
    }

    fn validate_teams(&self) -> Result<()> {
        let DeclaredTool {
            team, shared_with, ..
        } = self.declared;
        if team.is_none() && !shared_with.is_empty() {
            return Err(self.setup_error(
                "shared_with",
                "is shared, and no team owns it",
                "add `team`",
            ));
        }
        let named_teams = shared_with.iter().filter(|team| *team != "*");
        for team in team.iter().chain(named_teams) {
            if let Err(failure) = sandboxctl_host::principal::validate_name("team", team) {
                return Err(self.setup_error(
                    "team",
                    "names no team",
                    failure.hint.unwrap_or_default(),
                ));
            }
        }
        Ok(())
    }
}

/// Finds a key that looks like a field's definition, and so belongs under `properties`.
fn misplaced_field(schema: &Map<String, Value>) -> Option<&String> {
    for (key, value) in schema {
        // The substring matches `properties`, `additionalProperties`, `patternProperties` and the like.
        let is_keyword =
            key.contains("roperties") || matches!(key.as_str(), "not" | "if" | "then" | "else");
        if !is_keyword && value["type"].is_string() {
            return Some(key);
        }
    }
    None
}

pub(super) fn build(
    name: &str,
    file: &Declarations,
    token_cache: &Arc<TokenCache>,
) -> Result<BuiltTool> {
    let declared = &file.tools[name];
    let mut table = ToolTable {
        name,
        declared,
        file,
        token_cache,
        input: declared.input.clone().unwrap_or(json!({})),
    };
    table.validate_name()?;
    let kind = *table.required("type", &declared.kind)?;
    table.validate_keys(kind)?;
    let mut limits = table.call_limits(kind)?;
    table.validate_teams()?;
    table.complete_input_schema()?;
    table.validate_input_schema()?;

    let action: Box<dyn Action> = match kind {
        ToolType::Mcp => return Ok(BuiltTool::Server(Arc::new(Server::new(&table, limits)?))),
        ToolType::Http | ToolType::Webhook => Box::new(Http::new(&table)?),
        ToolType::Function => Box::new(Function::new(&table)?),
        ToolType::Retriever => Box::new(Retriever::new(&mut table)?),
        ToolType::Browser => Box::new(Browser::new(&mut table)?),
        ToolType::Agent => Box::new(Agent::new(&mut table, &mut limits)?),
        ToolType::File => Box::new(File::new(&table)?),
    };

    let input = table.compile_schema("input", &table.input)?;
    let description = table
        .required("description", &declared.description)?
        .trim()
        .to_owned();
    let output = match &declared.output {
        Some(schema) => Some(table.compile_schema("output", schema)?),
        None => None,
    };
    let declaration = Arc::new(Declaration::new(
        name.into(),
        description,
        table.input.clone(),
        declared.output.clone(),
    ));
    Ok(BuiltTool::Tool(Arc::new(CustomTool {
        declaration,
        limits,
        input: Some(input),
        output,
        action,
    })))
}
