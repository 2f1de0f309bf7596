//! From a `[tool.NAME]` table to a tool, or to the setup error that names its line.

use std::{sync::Arc, time::Duration};

use sandboxctl_config::{Declarations, Declared, JOINT, ToolSafety, ToolType, is_name};
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::{Value, json};

use super::{
    agent::Agent, browser::Browser, file::File, function::Function, http::Http, mcp::Server,
    oauth::Grants, retriever::Retriever, template::Template,
};
use crate::tool::{
    Action, CallLimits, CustomTool, Declaration, ProviderContext, RateLimiter, SchemaValidator,
};

const MAX_RETRIES: u8 = 10;
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone)]
pub(super) enum Built {
    Tool(Arc<CustomTool>),
    Server(Arc<Server>),
}

impl Built {
    pub(super) fn is_in_sandbox(&self) -> bool {
        match self {
            Self::Tool(tool) => tool.action.needs_sandbox(),
            Self::Server(server) => server.is_in_sandbox(),
        }
    }

    pub(super) fn check_setup(&self, services: &ProviderContext) -> Result<()> {
        match self {
            Self::Tool(tool) => tool.action.check_setup(services),
            Self::Server(server) => server.check_setup(services),
        }
    }
}

/// One table, as it is being built.
pub(super) struct Table<'a> {
    pub name: &'a str,
    pub declared: &'a Declared,
    pub file: &'a Declarations,
    pub grants: &'a Arc<Grants>,
    /// The schema of its input.
    pub input: Value,
}

impl Table<'_> {
    /// `problem` completes "the tool NAME ...".
    pub(super) fn refuse(
        &self,
        key: &str,
        problem: impl std::fmt::Display,
        hint: impl Into<String>,
    ) -> Failure {
        let (whole, origins) = (format!("tool.{}", self.name), &self.file.origins);
        let place = Some(format!("{whole}.{key}"))
            .filter(|key| origins.has(key))
            .unwrap_or(whole);
        origins.blame(
            &place,
            Reason::Setup
                .because(format!("the tool {} {problem}", self.name))
                .hint(hint),
        )
    }

    pub(super) fn required<'v, T>(&self, key: &str, value: &'v Option<T>) -> Result<&'v T> {
        value
            .as_ref()
            .ok_or_else(|| self.refuse(key, format_args!("has no `{key}`"), "add it"))
    }

    /// It may name only fields of the input.
    pub(super) fn template(&self, key: &str, text: &str) -> Result<Template> {
        const OF_SECRET: &str =
            r#"a secret goes in `auth`, or in a header as { secret = "NAME", prefix = "Bearer " }"#;
        let template = Template::parse(text);
        if ["url", "headers"].contains(&key) && template.has_stray_brace(key == "url") {
            return Err(self.refuse(
                key,
                "has a `{` that starts no placeholder",
                format!("write {{{{field}}}}, or %7B; {OF_SECRET}"),
            ));
        }
        match template
            .fields()
            .find(|field| self.input["properties"].get(field).is_none())
        {
            Some(field) => Err(self.refuse(
                key,
                format_args!("uses {{{{{field}}}}}, which its input lacks"),
                format!("add it to input.properties; {OF_SECRET}"),
            )),
            None => Ok(template.clone()),
        }
    }

    fn check_keys(&self, kind: ToolType) -> Result<()> {
        let own = match kind {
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
        let all = "input output method url headers query body body_type allowed_domains auth signing_key command env \
                   include read_only_tools path content paths top_k profile task fork";
        let is_set = |key: &&str| self.file.origins.has(&format!("tool.{}.{key}", self.name));
        match all
            .split(' ')
            .filter(is_set)
            .find(|key| !own.split(' ').any(|own| own == *key))
        {
            Some(key) => {
                let hint = format!("remove it; its own keys are: {}", own.replace(' ', ", "));
                Err(self.refuse(
                    key,
                    format_args!("has `{key}`, which is not for its type"),
                    hint,
                ))
            }
            None => Ok(()),
        }
    }

    /// What JSON Schema lets pass, and no call could satisfy. `stray` is a field that stands among its keywords.
    fn check_input(&self, stray: Option<String>) -> Result<()> {
        let (fields, refuse) = (&self.input["properties"], |problem: String, hint| {
            Err(self.refuse("input", problem, hint))
        });
        if let Some(name) = stray {
            return refuse(
                format!("has {name:?} directly in its input"),
                "put it under input.properties",
            );
        }
        let required = self.input["required"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str);
        if let Some(name) = required
            .filter(|_| self.input["additionalProperties"] == false)
            .find(|name| fields.get(name).is_none())
        {
            return refuse(
                format!("requires {name:?}, which its input lacks"),
                "add it to input.properties",
            );
        }
        let has_wrong_default = |field: &Value| {
            field.get("default").is_some_and(|default| {
                SchemaValidator::new(field).is_ok_and(|own| own.validate(default).is_err())
            })
        };
        match fields
            .as_object()
            .into_iter()
            .flatten()
            .find(|(_, field)| has_wrong_default(field))
        {
            Some((name, _)) => refuse(
                format!("has a default for {name:?} that does not fit it"),
                "correct it",
            ),
            None => Ok(()),
        }
    }

    fn terms(&self, only_reads: bool) -> Result<CallLimits> {
        let Declared {
            safety,
            read_only,
            retry,
            team,
            shared_with,
            ..
        } = self.declared;
        let implied = if read_only.unwrap_or(only_reads) {
            ToolSafety::Read
        } else {
            ToolSafety::Write
        };
        let (safety, timeout) = (
            safety.unwrap_or(implied),
            self.declared.timeout.map(|span| span.0),
        );
        if read_only.is_some_and(|read_only| read_only != (safety == ToolSafety::Read)) {
            return Err(self.refuse(
                "read_only",
                "has a `read_only` and a `safety` that disagree",
                "remove one",
            ));
        }
        let method = self
            .declared
            .method
            .as_deref()
            .unwrap_or_default()
            .to_uppercase();
        if safety == ToolSafety::Read
            && (self.declared.content.is_some() || ["PUT", "PATCH", "DELETE"].contains(&&*method))
        {
            return Err(self.refuse(
                "safety",
                "is said only to read, and it writes",
                r#"set safety = "write""#,
            ));
        }
        if *retry > MAX_RETRIES {
            return Err(self.refuse(
                "retry",
                "has too many retries",
                format!("give up to {MAX_RETRIES}"),
            ));
        }
        if timeout.is_some_and(|timeout| timeout.is_zero() || timeout > MAX_TIMEOUT) {
            return Err(self.refuse(
                "timeout",
                "has a timeout that is out of range",
                "give 1ms to 24h",
            ));
        }
        if team.is_none() && !shared_with.is_empty() {
            return Err(self.refuse(
                "shared_with",
                "is shared, and no team owns it",
                "add `team`",
            ));
        }
        for team in team
            .iter()
            .chain(shared_with.iter().filter(|team| *team != "*"))
        {
            sandboxctl_host::principal::check_name("team", team).map_err(|failure| {
                self.refuse("team", "names no team", failure.hint.unwrap_or_default())
            })?;
        }
        Ok(CallLimits {
            safety,
            requires_approval: self.declared.requires_approval,
            timeout,
            retries: *retry,
            rate_limiter: self
                .declared
                .rate_limit
                .map(|rate| Arc::new(RateLimiter::new(rate))),
            activity: self.declared.activity,
            exposure: self.declared.exposure,
        })
    }
}

pub(super) fn build(name: &str, file: &Declarations, grants: &Arc<Grants>) -> Result<Built> {
    let declared = &file.tools[name];
    let mut table = Table {
        name,
        declared,
        file,
        grants,
        input: declared.input.clone().unwrap_or(json!({})),
    };
    if !is_name(name) || name.contains(JOINT) || name.ends_with('_') {
        let hint = "use up to 64 ASCII letters, digits, `-` and single `_` between those";
        return Err(table.refuse("", "has a name that a model cannot be given", hint));
    }
    let kind = *table.required("type", &declared.kind)?;
    table.check_keys(kind)?;
    let mut terms = table.terms(
        kind == ToolType::Retriever || kind == ToolType::File && declared.content.is_none(),
    )?;
    let schema = table
        .input
        .as_object_mut()
        .filter(|schema| schema.get("type").is_none_or(|kind| kind == "object"));
    let Some(schema) = schema else {
        return Err(table.refuse(
            "input",
            "has an input that is not an object",
            r#"write type = "object""#,
        ));
    };
    // Unknown fields are errors, as they are for the built-in tools.
    let is_composed = ["allOf", "anyOf", "oneOf", "$ref"]
        .iter()
        .any(|keyword| schema.contains_key(*keyword));
    let closing = if is_composed {
        "unevaluatedProperties"
    } else {
        "additionalProperties"
    };
    let stray = schema.iter().find(|(key, value)| {
        value["type"].is_string()
            && !key.contains("roperties")
            && !["not", "if", "then", "else"].contains(&key.as_str())
    });
    let stray = stray.map(|(key, _)| key.clone());
    for (keyword, value) in [
        ("type", json!("object")),
        ("properties", json!({})),
        (closing, json!(false)),
    ] {
        schema.entry(keyword).or_insert(value);
    }
    table.check_input(stray)?;
    let action: Box<dyn Action> = match kind {
        ToolType::Mcp => return Ok(Built::Server(Arc::new(Server::new(&table, terms)?))),
        ToolType::Http | ToolType::Webhook => Box::new(Http::new(&table)?),
        ToolType::Function => Box::new(Function::new(&table)?),
        ToolType::Retriever => Box::new(Retriever::new(&mut table)?),
        ToolType::Browser => Box::new(Browser::new(&mut table)?),
        ToolType::Agent => Box::new(Agent::new(&mut table, &mut terms)?),
        ToolType::File => Box::new(File::new(&table)?),
    };
    let checker = |key: &str, schema: &Value| {
        SchemaValidator::new(schema).map_err(|problem| {
            table.refuse(
                key,
                format_args!("has an `{key}` that is no JSON Schema: {problem}"),
                "correct it",
            )
        })
    };
    let (input, output) = (
        checker("input", &table.input)?,
        declared
            .output
            .as_ref()
            .map(|schema| checker("output", schema)),
    );
    let description = table
        .required("description", &declared.description)?
        .trim()
        .to_owned();
    let declaration = Arc::new(Declaration::new(
        name.into(),
        description,
        table.input.clone(),
        declared.output.clone(),
    ));
    Ok(Built::Tool(Arc::new(CustomTool {
        declaration,
        terms,
        input: Some(input),
        output: output.transpose()?,
        action,
    })))
}
