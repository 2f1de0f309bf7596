//! Converts arguments that a model or its client wrote with the wrong JSON type, such as `"2"` for `2`.
//!
//! A value changes only if the schema rules it out as written, and allows what it spells. So a string stays a string
//! wherever one is allowed. A provider's schema may be hostile, so only its types are read, and only within limits.

use serde_json::{Map, Value};

use super::schema::is_required;

/// How deep in the arguments values are converted.
const MAX_DEPTH: usize = 32;
/// The most references, alternatives, types or choices that are read for one value. A schema with more allows anything.
const MAX_ALTERNATIVES: usize = 64;

pub(super) fn coerce(arguments: &mut Value, schema: &Value) {
    Coercion { root: schema }.convert(arguments, schema, 0);
}

/// JSON Schema counts 2.0 as an integer, and serde does not.
pub(super) fn normalize_whole_number(value: &mut Value) {
    if value.is_f64()
        && let Some(number) = value.as_f64()
        && number.fract() == 0.0
        && number.abs() < 1e15
    {
        *value = (number as i64).into();
    }
}

struct Coercion<'a> {
    /// The schema in which references are resolved.
    root: &'a Value,
}

impl<'a> Coercion<'a> {
    fn convert(&self, value: &mut Value, schema: &'a Value, depth: usize) {
        if depth > MAX_DEPTH {
            return;
        }
        if !self.allows(schema, value)
            && let Some(converted) = reinterpret(value)
            && self.allows(schema, &converted)
        {
            *value = converted;
        }
        if !value.is_object() && !value.is_array() {
            return;
        }
        let mut matching = self.alternatives(schema).unwrap_or_default();
        matching.retain(|alternative| allows_type(alternative, value));
        let [schema] = matching[..] else {
            return;
        };
        match value {
            Value::Object(fields) => self.convert_fields(fields, schema, depth),
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    let item_schema = schema["prefixItems"].get(index).unwrap_or(&schema["items"]);
                    self.convert(item, item_schema, depth + 1);
                }
            }
            _ => {}
        }
    }

    fn convert_fields(&self, fields: &mut Map<String, Value>, schema: &'a Value, depth: usize) {
        fields.retain(|name, value| {
            let field_schema = match schema["properties"].get(name) {
                Some(field_schema) => field_schema,
                None if schema.get("patternProperties").is_some() => return true,
                None => &schema["additionalProperties"],
            };
            // An optional field is absent if it is blank, and its type has no such value.
            let is_blank = value.is_null() || *value == "";
            if is_blank && !self.allows(field_schema, value) {
                return is_required(schema, name);
            }
            self.convert(value, field_schema, depth + 1);
            true
        });
    }

    /// Whether `schema` may allow a value of this type.
    fn allows(&self, schema: &'a Value, value: &Value) -> bool {
        let Some(alternatives) = self.alternatives(schema) else {
            return true;
        };
        alternatives
            .iter()
            .any(|alternative| allows_type(alternative, value))
    }

    /// Follows references and unions, and returns the schemas at their ends. `None` if they cannot all be followed.
    fn alternatives(&self, schema: &'a Value) -> Option<Vec<&'a Value>> {
        let mut found = Vec::new();
        let mut pending = vec![schema];
        for _ in 0..MAX_ALTERNATIVES {
            let Some(schema) = pending.pop() else {
                return Some(found);
            };
            if schema.get("type").is_some() || schema.get("properties").is_some() {
                found.push(schema);
            } else if let Some(reference) = schema["$ref"].as_str() {
                pending.push(self.root.pointer(reference.strip_prefix('#')?)?);
            } else if let Some(members) = schema["anyOf"].as_array().or(schema["oneOf"].as_array())
            {
                pending.extend(members.iter().take(MAX_ALTERNATIVES));
            } else if let Some(first) = schema["allOf"].get(0) {
                pending.push(first);
            } else {
                found.push(schema);
            }
        }
        None
    }
}

/// Returns the value that a string spells, or the integer that a float equals.
fn reinterpret(value: &Value) -> Option<Value> {
    let mut converted = match value {
        // Python writes `True` and `False`.
        Value::String(text) if text.eq_ignore_ascii_case("true") => true.into(),
        Value::String(text) if text.eq_ignore_ascii_case("false") => false.into(),
        Value::String(text) => serde_json::from_str(text).ok()?,
        Value::Number(_) => value.clone(),
        _ => return None,
    };
    normalize_whole_number(&mut converted);
    Some(converted)
}

fn allows_type(schema: &Value, value: &Value) -> bool {
    let is_same_type = |other: &Value| type_name(other) == type_name(value);
    let is_named = |name: &Value| {
        name == type_name(value) || (name == "integer" && (value.is_i64() || value.is_u64()))
    };
    match (&schema["type"], &schema["enum"]) {
        (name @ Value::String(_), _) => is_named(name),
        (Value::Array(names), _) => names.len() > MAX_ALTERNATIVES || names.iter().any(is_named),
        (_, Value::Array(choices)) => {
            choices.len() > MAX_ALTERNATIVES || choices.iter().any(is_same_type)
        }
        _ => schema.get("const").is_none_or(is_same_type),
    }
}

fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    /// Converts `value` as the optional field `a`. Returns `None` if the field is removed.
    fn converted(schema: &Value, value: Value) -> Option<Value> {
        let definitions =
            json!({"count": {"type": "integer"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]}});
        let root = json!({"type": "object", "properties": {"a": schema}, "$defs": definitions});
        let mut arguments = json!({"a": value});
        coerce(&mut arguments, &root);
        arguments.get("a").cloned()
    }

    #[test]
    fn a_string_with_one_reading_is_converted() {
        let integer = json!({"type": "integer"});
        for (schema, text, expected) in [
            (integer.clone(), " 2.0", json!(2)),
            (json!({"type": "number"}), "-1.5", json!(-1.5)),
            (json!({"type": ["boolean", "null"]}), "True", json!(true)),
            (json!({"enum": [1, 2]}), "2", json!(2)),
            (
                json!({"anyOf": [{"$ref": "#/$defs/count"}, {"type": "null"}]}),
                "2",
                json!(2),
            ),
            (
                json!({"type": "array", "items": integer}),
                r#"["1", 2]"#,
                json!([1, 2]),
            ),
            (
                json!({"type": "array", "prefixItems": [{}], "items": integer}),
                r#"["1", "2"]"#,
                json!(["1", 2]),
            ),
            (
                json!({"type": "object", "additionalProperties": integer}),
                r#"{"b": "1"}"#,
                json!({"b": 1}),
            ),
        ] {
            assert_eq!(converted(&schema, text.into()), Some(expected), "{schema}");
        }
    }

    #[test]
    fn a_string_that_is_allowed_or_spells_nothing_allowed_stays() {
        for (schema, text) in [
            (json!({"type": "string"}), "2"),
            (json!({"type": "string"}), ""),
            (json!({}), "true"),
            (json!({"type": ["integer", "string"]}), "2"),
            (json!({"oneOf": [{"type": "integer"}, {"const": "2"}]}), "2"),
            (json!({"$ref": "#/$defs/loop"}), "2"),
            (json!({"$ref": "https://example.com/count"}), "2"),
            (json!({"type": "integer"}), "2.5"),
            (json!({"type": "integer"}), "010"),
            (json!({"type": "integer"}), "123456789012345678901234567890"),
            (json!({"type": "boolean"}), "1"),
            (json!({"type": "array"}), "a, b"),
        ] {
            assert_eq!(
                converted(&schema, text.into()),
                Some(text.into()),
                "{schema}"
            );
        }
    }

    #[test]
    fn a_blank_that_the_type_lacks_is_absent() {
        assert_eq!(converted(&json!({"type": "integer"}), "".into()), None);
        assert_eq!(converted(&json!({"type": "string"}), Value::Null), None);
    }

    /// A value with its schema, and the same value with any of its parts written as strings.
    fn cases() -> impl Strategy<Value = (Value, Value, Value)> {
        let scalar = prop_oneof![
            any::<i64>().prop_map(Value::from),
            any::<bool>().prop_map(Value::from),
            "[0-9]{0,2}|true|\\[\\]".prop_map(Value::from),
        ];
        let written = |value: Value, as_string: bool| match value {
            value if as_string && !value.is_string() => value.to_string().into(),
            value => value,
        };
        let leaf = (scalar, any::<bool>()).prop_map(move |(value, as_string)| {
            let schema = json!({"type": type_name(&value)});
            (value.clone(), schema, written(value, as_string))
        });
        leaf.prop_recursive(4, 8, 1, move |inner| {
            (inner, any::<[bool; 2]>()).prop_map(
                move |((value, schema, given), [is_list, as_string])| {
                    if is_list {
                        let schema = json!({"type": "array", "items": schema});
                        (json!([value]), schema, written(json!([given]), as_string))
                    } else {
                        let schema = json!({"type": "object", "properties": {"b": schema}});
                        (
                            json!({"b": value}),
                            schema,
                            written(json!({"b": given}), as_string),
                        )
                    }
                },
            )
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(256) })]

        #[test]
        fn a_value_is_recovered_whichever_parts_were_strings((value, schema, given) in cases()) {
            prop_assert_eq!(converted(&schema, given), Some(value));
        }
    }
}
