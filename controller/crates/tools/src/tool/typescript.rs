//! A tool's declaration as a TypeScript signature.

use sandboxctl_policy::is_built_in;
use serde_json::{Map, Value};

use super::{Declaration, schema::is_required};

// A provider's schema may refer to itself, or fan out without end. Whatever lies beyond these limits becomes `any`.
const MAX_DEPTH: usize = 8;
const MAX_NODES: usize = 400;
const MAX_BYTES: usize = 16 << 10;
const MAX_UNION_MEMBERS: usize = 32;
/// JSON Schema has this many type names.
const MAX_TYPE_NAMES: usize = 7;

/// The limit for the signatures of all tools together.
const MAX_SIGNATURES_BYTES: usize = 1 << 20;

/// The return type of the built-in tools.
const RESULT_TYPE: &str = "/** `text` is only the tool's own output, whole: from read, the file as it is, with no line numbers; from \
    ls, glob and grep, one item a line. `notes` is what it says besides. */\n\
    type Result = { text: string; notes: string; truncated: boolean; exit_code?: number };";

/// The declaration of the `tools` object, which follows the description of `run_code`.
pub fn code_mode_declarations<'a>(tools: impl Iterator<Item = &'a Declaration>) -> String {
    let mut members = String::new();
    for tool in tools {
        if members.len() > MAX_SIGNATURES_BYTES {
            members += "// There are more than can be listed.\n";
            break;
        }
        members += &signature(tool);
        members.push('\n');
    }
    format!("\n\n```ts\n{RESULT_TYPE}\ndeclare const tools: {{\n{members}}};\n```")
}

/// One member of the `tools` object.
pub fn signature(tool: &Declaration) -> String {
    let has_required_fields = tool.input["required"]
        .as_array()
        .is_some_and(|names| !names.is_empty());
    let optional = if has_required_fields { "" } else { "?" };
    let output = match &tool.output {
        Some(schema) => to_typescript(schema),
        None if is_built_in(&tool.name) => "Result".into(),
        None => "any".into(),
    };
    format!(
        "{}\n{}(input{optional}: {}): Promise<{output}>;",
        doc_comment(&tool.description),
        property_name(&tool.name),
        to_typescript(&tool.input)
    )
}

fn to_typescript(root: &Value) -> String {
    let mut converter = Converter {
        root,
        nodes: 0,
        bytes: 0,
    };
    converter.convert(root, 0)
}

/// Converts one schema, and counts what it has written against the limits.
struct Converter<'a> {
    root: &'a Value,
    nodes: usize,
    bytes: usize,
}

impl<'a> Converter<'a> {
    fn convert(&mut self, schema: &'a Value, depth: usize) -> String {
        self.nodes += 1;
        if depth > MAX_DEPTH || self.nodes > MAX_NODES || self.bytes > MAX_BYTES {
            return "any".into();
        }
        if let Some(target) = self.resolve_reference(schema) {
            return self.convert(target, depth + 1);
        }
        let members = self.union_members(schema, depth);
        if members.is_empty() {
            return "never".into();
        }
        members.join(" | ")
    }

    fn resolve_reference(&self, schema: &Value) -> Option<&'a Value> {
        let pointer = schema["$ref"].as_str()?.strip_prefix('#')?;
        self.root.pointer(pointer)
    }

    fn union_members(&mut self, schema: &'a Value, depth: usize) -> Vec<String> {
        let mut members = Vec::new();
        if let Some(literals) = literals(schema)
            && literals.len() <= MAX_NODES - self.nodes
        {
            self.nodes += literals.len();
            for literal in literals {
                let json = literal.to_string();
                self.bytes += json.len();
                members.push(format!("{json:.200}"));
            }
        } else if let Some(options) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
            for option in options.iter().take(MAX_UNION_MEMBERS) {
                members.push(self.convert(option, depth + 1));
            }
        } else if let Some(type_names) = schema["type"].as_array() {
            for type_name in type_names.iter().take(MAX_TYPE_NAMES) {
                members.push(self.convert_type(type_name, schema, depth));
            }
        } else {
            members.push(self.convert_type(&schema["type"], schema, depth));
        }
        members
    }

    fn convert_type(&mut self, type_name: &Value, schema: &'a Value, depth: usize) -> String {
        match (type_name.as_str(), schema["properties"].as_object()) {
            (Some("integer" | "number"), _) => "number".into(),
            (Some(name @ ("string" | "boolean" | "null")), _) => name.into(),
            (Some("array"), _) => format!("Array<{}>", self.convert(&schema["items"], depth + 1)),
            (Some("object") | None, Some(fields)) => self.convert_object(fields, schema, depth),
            (Some("object"), None) => {
                let values = self.convert(&schema["additionalProperties"], depth + 1);
                format!("Record<string, {values}>")
            }
            _ => "any".into(),
        }
    }

    fn convert_object(
        &mut self,
        fields: &'a Map<String, Value>,
        schema: &Value,
        depth: usize,
    ) -> String {
        let mut members = Vec::new();
        for (name, field) in fields.iter().take(MAX_NODES.saturating_sub(self.nodes)) {
            let comment = match field["description"].as_str() {
                Some(description) => doc_comment(description) + " ",
                None => String::new(),
            };
            self.bytes += comment.len() + name.len();
            if self.bytes > MAX_BYTES {
                break;
            }
            let optional = if is_required(schema, name) { "" } else { "?" };
            let field_type = self.convert(field, depth + 1);
            members.push(format!(
                "{comment}{}{optional}: {field_type}",
                property_name(name)
            ));
        }
        format!("{{ {} }}", members.join("; "))
    }
}

/// The values of an `enum` or a `const`.
fn literals(schema: &Value) -> Option<&[Value]> {
    match schema["enum"].as_array() {
        Some(choices) => Some(choices),
        None => schema.get("const").map(std::slice::from_ref),
    }
}

fn doc_comment(text: &str) -> String {
    format!("/** {:.4000} */", text.trim().replace("*/", "*\\/"))
}

/// Quotes a name that is not an identifier.
fn property_name(name: &str) -> String {
    let is_identifier = name.starts_with(|first: char| !first.is_ascii_digit())
        && name
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || character == '_');
    if is_identifier {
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
