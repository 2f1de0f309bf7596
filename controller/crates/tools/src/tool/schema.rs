//! A tool's input: its JSON Schema, and the reading of arguments against it.

use sandboxctl_config as config;
use sandboxd_proto::{Failure, Reason, Result};
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// A flat schema with no references and no unions, which is all that some model APIs take.
pub fn input_schema<Input: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| (settings.inline_subschemas, settings.meta_schema) = (true, None));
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
    schema.retain(|keyword, value| {
        !["title", "format"].contains(&keyword.as_str()) && !value.is_null()
    });
    // An optional field is one that is not required. That it may be null goes without saying.
    if let Some(Value::Array(types)) = schema.get("type") {
        schema.insert(
            "type".into(),
            types
                .iter()
                .find(|name| *name != "null")
                .cloned()
                .unwrap_or_default(),
        );
    }
    if let Some(Value::Array(choices)) = schema.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    schema.get_mut("items").into_iter().for_each(simplify);
    schema
        .get_mut("properties")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flatten()
        .for_each(|(_, field)| simplify(field));
}

/// Unknown fields are errors, and `null` counts as absent.
pub fn parse_input<Input: DeserializeOwned + JsonSchema>(
    tool: &str,
    arguments: &str,
) -> Result<Input> {
    let wrong = |problem: String| wrong_input(tool, &input_schema::<Input>(), &problem);
    let value = parse_object(arguments).map_err(wrong)?;
    serde_path_to_error::deserialize(value).map_err(|error| {
        let problem = error
            .inner()
            .to_string()
            .replace("u64", "a whole number, 0 or more")
            .replace("u32", "a whole number, 0 or more");
        wrong(
            if problem.starts_with("unknown field") || error.path().iter().next().is_none() {
                problem
            } else {
                format!("`{}`: {problem}", error.path())
            },
        )
    })
}

/// Fails with what is wrong with it.
pub fn parse_object(arguments: &str) -> Result<Value, String> {
    let arguments = if arguments.trim().is_empty() {
        "{}"
    } else {
        arguments
    };
    let mut value: Value =
        serde_json::from_str(arguments).map_err(|error| format!("it is not JSON ({error})"))?;
    let fields = value.as_object_mut().ok_or("it is not a JSON object")?;
    fields.retain(|_, field| !field.is_null());
    // To JSON Schema, 2.0 is an integer.
    for field in fields.values_mut().filter(|field| field.is_f64()) {
        if let Some(whole) = field
            .as_f64()
            .filter(|number| number.fract() == 0.0 && number.abs() < 1e15)
        {
            *field = (whole as i64).into();
        }
    }
    Ok(value)
}

pub(super) fn wrong_input(tool: &str, schema: &Value, problem: &str) -> Failure {
    let names = || {
        schema["properties"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, _)| name.as_str())
    };
    let fields = Vec::from_iter(
        names().map(|name| format!("{name}{}", if is_required(schema, name) { "" } else { "?" })),
    );
    let slip = problem
        .split_once("unknown field `")
        .and_then(|(_, rest)| config::closest(rest.split('`').next()?, names()));
    let guess = slip
        .map(|name| format!("did you mean `{name}`? "))
        .unwrap_or_default();
    let fields = if fields.is_empty() {
        "no field".into()
    } else {
        fields.join(", ")
    };
    Reason::InvalidInput
        .because(format!("the input of {tool} is wrong: {problem:.500}"))
        .hint(format!("{guess}{tool} takes: {fields}"))
}

pub(super) fn is_required(schema: &Value, name: &str) -> bool {
    schema["required"]
        .as_array()
        .is_some_and(|required| required.iter().any(|own| own == name))
}

/// A schema that an operator or a library's user wrote. It fetches nothing, and its patterns take linear time.
pub struct Checker(jsonschema::Validator);

impl Checker {
    /// Fails with what is wrong with the schema.
    pub fn new(schema: &Value) -> Result<Self, String> {
        let options = jsonschema::options()
            .offline()
            .with_pattern_options(jsonschema::PatternOptions::regex());
        options
            .build(schema)
            .map(Self)
            .map_err(|error| format!("{error} at {:?}", error.instance_path().as_str()))
    }

    /// The first thing that is wrong. It quotes no value, which may be long or from outside.
    pub fn problem(&self, value: &Value) -> Option<String> {
        let error = self.0.validate(value).err()?;
        let problem = match error.kind() {
            jsonschema::error::ValidationErrorKind::AdditionalProperties { unexpected } => {
                format!(
                    "unknown field `{:.80}`",
                    unexpected.first().map_or("", String::as_str)
                )
            }
            _ => error.masked_with("the value").to_string(),
        };
        Some(match error.instance_path().as_str() {
            "" => problem,
            path => format!("`{:.200}`: {problem}", &path[1..]),
        })
    }
}

/// For a list of strings that a model may give as one string.
pub fn one_or_many<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    match <Value as serde::Deserialize>::deserialize(input)? {
        Value::String(one) => Ok(vec![one]),
        many => serde_json::from_value(many).map_err(serde::de::Error::custom),
    }
}
