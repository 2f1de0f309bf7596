//! A tool's input: its JSON Schema, and the parsing of arguments.

use jsonschema::error::ValidationErrorKind;
use sandboxctl_config as config;
use sandboxd_proto::{Failure, Reason, Result};
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::coerce::{coerce, normalize_whole_number};

/// A flat schema with no references and no unions, which is all that some model APIs accept.
pub(super) fn input_schema<Input: JsonSchema>() -> Value {
    let mut settings = SchemaSettings::draft2020_12();
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    let mut schema = settings
        .into_generator()
        .into_root_schema_for::<Input>()
        .to_value();
    simplify(&mut schema);
    schema
}

fn simplify(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else {
        return;
    };
    schema.retain(|keyword, value| keyword != "title" && keyword != "format" && !value.is_null());
    // A field is optional if it is not in `required`, so `null` need not be among its types or choices.
    if let Some(Value::Array(types)) = schema.get("type") {
        let non_null = types.iter().find(|name| *name != "null").cloned();
        schema.insert("type".into(), non_null.unwrap_or_default());
    }
    if let Some(Value::Array(choices)) = schema.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    if let Some(items) = schema.get_mut("items") {
        simplify(items);
    }
    if let Some(Value::Object(fields)) = schema.get_mut("properties") {
        for field in fields.values_mut() {
            simplify(field);
        }
    }
}

/// The name and the schema of each field of an object's schema.
pub(super) fn properties(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

pub(super) fn is_required(schema: &Value, name: &str) -> bool {
    schema["required"]
        .as_array()
        .is_some_and(|required| required.iter().any(|field| field == name))
}

pub(super) fn is_nullable(schema: &Value) -> bool {
    let Some(types) = schema["type"].as_array().or(schema["anyOf"].as_array()) else {
        return false;
    };
    types
        .iter()
        .any(|option| option == "null" || option["type"] == "null")
}

/// What is wrong with a value.
pub(crate) struct InputProblem {
    pub message: String,
    /// The field that the schema lacks, if that is the problem.
    unknown_field: Option<String>,
}

impl InputProblem {
    fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            unknown_field: None,
        }
    }

    /// Serde's errors have no structure, so this reads their text.
    fn from_serde(error: &serde_path_to_error::Error<serde_json::Error>) -> Self {
        let mut message = error
            .inner()
            .to_string()
            .replace("u64", "a whole number, 0 or more")
            .replace("u32", "a whole number, 0 or more");
        let mut unknown_field = None;
        if let Some(rest) = message.strip_prefix("unknown field `") {
            unknown_field = rest.split('`').next().map(str::to_owned);
        } else if error.path().iter().next().is_some() {
            message = format!("`{}`: {message}", error.path());
        }
        Self {
            message,
            unknown_field,
        }
    }
}

/// Parses the arguments of a built-in tool. `null` counts as absent, and so does an empty optional field.
///
/// Building the schema is slow, so that is done only for arguments that have an empty field or do not parse as written.
pub(super) fn parse_input<Input: DeserializeOwned + JsonSchema>(
    tool: &str,
    arguments: &str,
) -> Result<Input> {
    if let Ok(value) = parse_object(arguments)
        && !has_empty_field(tool, &value)
        && let Ok(input) = serde_json::from_value(value)
    {
        return Ok(input);
    }
    let schema = input_schema::<Input>();
    let invalid = |problem| invalid_input(tool, &schema, &problem);
    let mut value = parse_object(arguments).map_err(invalid)?;
    coerce(&mut value, &schema);
    remove_empty_fields(tool, &mut value, &schema);
    serde_path_to_error::deserialize(value)
        .map_err(|error| invalid(InputProblem::from_serde(&error)))
}

/// Whether the field `name` of `object` is empty, and says no more than if it were left out. Some models fill in every field.
fn is_meaningless(tool: &str, object: &Value, name: &str, value: &Value) -> bool {
    if value != "" && !value.as_array().is_some_and(Vec::is_empty) {
        return false;
    }
    // A new optional field must be listed here if its empty value has a meaning.
    let has_meaning = match (tool, name) {
        // The file must not exist.
        ("write", "expected_sha256") => true,
        // The text is deleted.
        ("edit", "new_string")
        | ("notebook_edit", "new_source")
        | ("update_memory_entity", "description")
        | ("update_pull_request", "body") => true,
        // Nothing is sent, and the output is read.
        ("process", "input") => object["action"] == "write",
        _ => false,
    };
    !has_meaning
}

fn has_empty_field(tool: &str, value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.iter().any(|(name, field)| {
            is_meaningless(tool, value, name, field) || has_empty_field(tool, field)
        }),
        Value::Array(items) => items.iter().any(|item| has_empty_field(tool, item)),
        _ => false,
    }
}

/// Removes the optional fields that are empty. Leaves alone any object whose fields the schema does not list.
fn remove_empty_fields(tool: &str, value: &mut Value, schema: &Value) {
    if let Value::Array(items) = value {
        for item in items {
            remove_empty_fields(tool, item, &schema["items"]);
        }
        return;
    }
    for (name, field_schema) in properties(schema) {
        if !is_required(schema, name)
            && is_meaningless(tool, value, name, &value[name])
            && let Some(fields) = value.as_object_mut()
        {
            fields.shift_remove(name);
        }
        if let Some(field) = value.get_mut(name) {
            remove_empty_fields(tool, field, field_schema);
        }
    }
}

/// Parses arguments into a JSON object without its `null` fields. Empty text is an empty object.
pub(super) fn parse_object(arguments: &str) -> Result<Value, InputProblem> {
    let arguments = if arguments.trim().is_empty() {
        "{}"
    } else {
        arguments
    };
    let mut value: Value = serde_json::from_str(arguments)
        .map_err(|error| InputProblem::new(format!("it is not JSON ({error})")))?;
    let Some(fields) = value.as_object_mut() else {
        return Err(InputProblem::new("it is not a JSON object"));
    };
    fields.retain(|_, field| !field.is_null());
    for field in fields.values_mut() {
        normalize_whole_number(field);
    }
    Ok(value)
}

/// The failure for a wrong input. Its hint lists the tool's fields.
pub(super) fn invalid_input(tool: &str, schema: &Value, problem: &InputProblem) -> Failure {
    let names = || properties(schema).map(|(name, _)| name.as_str());
    let mut hint = String::new();
    if let Some(unknown) = &problem.unknown_field
        && let Some(name) = config::closest(unknown, names())
    {
        hint = format!("did you mean `{name}`? ");
    }
    let mut fields = Vec::new();
    for name in names() {
        let optional = if is_required(schema, name) { "" } else { "?" };
        fields.push(format!("{name}{optional}"));
    }
    if fields.is_empty() {
        fields.push("no field".into());
    }
    Reason::InvalidInput
        .because(format!(
            "the input of {tool} is wrong: {:.500}",
            problem.message
        ))
        .hint(format!("{hint}{tool} takes: {}", fields.join(", ")))
}

/// Validates values against a schema that an operator or a library user wrote. It fetches no remote references, and its
/// patterns match in linear time.
pub struct SchemaValidator(jsonschema::Validator);

impl SchemaValidator {
    /// The error says what is wrong with the schema.
    pub fn new(schema: &Value) -> Result<Self, String> {
        let options = jsonschema::options()
            .offline()
            .with_pattern_options(jsonschema::PatternOptions::regex());
        match options.build(schema) {
            Ok(validator) => Ok(Self(validator)),
            Err(error) => Err(format!("{error} at {:?}", error.instance_path().as_str())),
        }
    }

    /// Reports the first problem. The message quotes no value, since that may be long or untrusted.
    pub(crate) fn validate(&self, value: &Value) -> Result<(), InputProblem> {
        let Err(error) = self.0.validate(value) else {
            return Ok(());
        };
        let mut problem = match error.kind() {
            ValidationErrorKind::AdditionalProperties { unexpected } => {
                let field = format!("{:.80}", unexpected.first().map_or("", String::as_str));
                InputProblem {
                    message: format!("unknown field `{field}`"),
                    unknown_field: Some(field),
                }
            }
            _ => InputProblem::new(error.masked_with("the value").to_string()),
        };
        if let Some(path) = error.instance_path().as_str().strip_prefix('/') {
            problem.message = format!("`{path:.200}`: {}", problem.message);
        }
        Err(problem)
    }
}

/// Deserializes a list of strings that a model may give as a single string, or as the JSON text of the list.
pub fn one_or_many<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    match <Value as serde::Deserialize>::deserialize(input)? {
        Value::String(one) => Ok(serde_json::from_str(&one).unwrap_or_else(|_| vec![one])),
        many => serde_json::from_value(many).map_err(serde::de::Error::custom),
    }
}
