//! A tool's declaration as a TypeScript signature.

use sandboxctl_policy::is_built_in;
use serde_json::Value;

use super::{Declaration, schema::is_required};

/// A provider's schema may refer to itself, or fan out without end. What lies beyond these is `any`.
const MAX_DEPTH: usize = 8;
const MAX_PARTS: usize = 400;
const MAX_BYTES: usize = 16 << 10;

/// A member of `tools`.
pub fn signature(
    Declaration {
        name,
        description,
        input,
        output,
        ..
    }: &Declaration,
) -> String {
    let of = |root| {
        Writer {
            root,
            parts: 0,
            bytes: 0,
        }
        .kind(root, 0)
    };
    let optional = if input["required"].as_array().is_none_or(Vec::is_empty) {
        "?"
    } else {
        ""
    };
    let output = output
        .as_ref()
        .map_or(if is_built_in(name) { "Result" } else { "any" }.into(), of);
    format!(
        "{}\n{}(input{optional}: {}): Promise<{output}>;",
        comment(description),
        key(name),
        of(input)
    )
}

struct Writer<'a> {
    root: &'a Value,
    parts: usize,
    bytes: usize,
}

impl<'a> Writer<'a> {
    fn kind(&mut self, schema: &'a Value, depth: usize) -> String {
        self.parts += 1;
        if depth > MAX_DEPTH || self.parts > MAX_PARTS || self.bytes > MAX_BYTES {
            return "any".into();
        }
        if let Some(target) = schema["$ref"]
            .as_str()
            .and_then(|path| self.root.pointer(path.strip_prefix('#')?))
        {
            return self.kind(target, depth + 1);
        }
        let choices = schema["enum"]
            .as_array()
            .map(Vec::as_slice)
            .or(schema.get("const").map(std::slice::from_ref));
        let kinds = match (
            choices,
            schema["anyOf"].as_array().or(schema["oneOf"].as_array()),
            &schema["type"],
        ) {
            (Some(choices), ..) if choices.len() <= MAX_PARTS - self.parts => {
                (self.parts, self.bytes) = (
                    self.parts + choices.len(),
                    self.bytes
                        + choices
                            .iter()
                            .map(|choice| choice.to_string().len())
                            .sum::<usize>(),
                );
                Vec::from_iter(
                    choices
                        .iter()
                        .map(|choice| format!("{:.200}", choice.to_string())),
                )
            }
            (_, Some(schemas), _) => schemas
                .iter()
                .take(32)
                .map(|schema| self.kind(schema, depth + 1))
                .collect(),
            (.., Value::Array(names)) => names
                .iter()
                .take(7)
                .map(|name| self.named(name, schema, depth))
                .collect(),
            (.., name) => vec![self.named(name, schema, depth)],
        };
        if kinds.is_empty() {
            "never".into()
        } else {
            kinds.join(" | ")
        }
    }

    fn named(&mut self, name: &Value, schema: &'a Value, depth: usize) -> String {
        match (name.as_str(), schema["properties"].as_object()) {
            (Some("integer" | "number"), _) => "number".into(),
            (Some(plain @ ("string" | "boolean" | "null")), _) => plain.into(),
            (Some("array"), _) => format!("Array<{}>", self.kind(&schema["items"], depth + 1)),
            (Some("object") | None, Some(fields)) => {
                let room = MAX_PARTS.saturating_sub(self.parts);
                let fields = fields.iter().take(room).map_while(|(name, field)| {
                    let about = field["description"]
                        .as_str()
                        .map(|text| comment(text) + " ")
                        .unwrap_or_default();
                    let optional = if is_required(schema, name) { "" } else { "?" };
                    self.bytes += about.len() + name.len();
                    (self.bytes <= MAX_BYTES).then(|| {
                        format!(
                            "{about}{}{optional}: {}",
                            key(name),
                            self.kind(field, depth + 1)
                        )
                    })
                });
                format!("{{ {} }}", Vec::from_iter(fields).join("; "))
            }
            (Some("object"), None) => {
                format!(
                    "Record<string, {}>",
                    self.kind(&schema["additionalProperties"], depth + 1)
                )
            }
            _ => "any".into(),
        }
    }
}

fn comment(text: &str) -> String {
    format!("/** {:.4000} */", text.trim().replace("*/", "*\\/"))
}

fn key(name: &str) -> String {
    let is_plain = name.starts_with(|first: char| !first.is_ascii_digit())
        && name
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || character == '_');
    if is_plain {
        name.into()
    } else {
        Value::from(name).to_string()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_schema_becomes_its_type_and_one_that_never_ends_is_cut() {
        let input = json!({
            "type": "object", "required": ["a-b"], "$defs": {"size": {"enum": ["s", 2]}},
            "properties": {"a-b": {"type": ["integer", "null"], "description": "x */ y"}, "c": {"type": "array", "items": {"$ref": "#/$defs/size"}}},
        });
        assert_eq!(
            signature(&Declaration::new(
                "f".into(),
                "Does.".into(),
                input,
                Some(json!({"type": "boolean"}))
            )),
            "/** Does. */\nf(input: { /** x *\\/ y */ \"a-b\": number | null; c?: Array<\"s\" | 2> }): Promise<boolean>;"
        );
        let endless = json!({"anyOf": vec![json!({"$ref": "#"}); 30]});
        assert!(
            signature(&Declaration::new("f".into(), String::new(), endless, None)).len() < 10_000
        );
    }
}
