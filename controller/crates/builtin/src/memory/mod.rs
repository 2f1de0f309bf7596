//! The tools of the `memory` option. A plain memory and an entity are rows of one kind, so a search finds both.

mod graph;
mod notes;

use sandboxctl_host::{
    id::new_id,
    store::{MemoryRow, MemoryScope},
    time::now_ms,
};
use sandboxctl_tools::{corpus::Memory, tool::Context};
use sandboxd_proto::{Reason, Result};
use serde_json::{Value, json};

pub(crate) use self::{
    graph::{CreateMemoryEntity, CreateMemoryRelation, GetMemorySubgraph, UpdateMemoryEntity},
    notes::{ForgetMemory, SaveMemory, SearchMemory},
};

const MAX_CONTENT_BYTES: usize = 8192;
const MAX_NAME_BYTES: usize = 200;

/// Opens the memory for the call's team and scope. The default scope is the profile's name.
async fn open_memory(context: &Context) -> Memory {
    let options = &context.spec.tools.options;
    let name = options
        .memory
        .as_ref()
        .and_then(|memory| memory.scope.as_ref())
        .unwrap_or(&context.spec.profile);
    let scope = MemoryScope {
        team: context.sandbox.team().into(),
        name: json!([name, options.memory_scope]).to_string(),
    };
    context.corpora().memory(scope, context.store.clone()).await
}

/// Finds a memory or an entity by ID or by name.
fn find(memory: &Memory, id_or_name: &str, context: &Context) -> Result<MemoryRow> {
    if let Some(row) = context.store.memory(&memory.scope, id_or_name)? {
        return Ok(row);
    }
    let shortened = format!("{id_or_name:.80}");
    Err(Reason::NotFound
        .because(format!("there is no memory or entity {shortened:?}"))
        .hint("search_memory gives IDs and names"))
}

/// Checks that a text field is neither blank nor too long, and returns it trimmed and with secrets redacted.
fn sanitize_text(field: &str, text: &str, max_bytes: usize, context: &Context) -> Result<String> {
    if text.trim().is_empty() || text.len() > max_bytes {
        return Err(Reason::InvalidInput
            .because(format!(
                "{field} is empty, or longer than {max_bytes} bytes"
            ))
            .hint("keep one fact in each memory"));
    }
    Ok(context.secrets.redactor().text(text.trim()).into_owned())
}

/// Like [`sanitize_text`], but a description may be blank.
fn sanitize_description(text: &str, context: &Context) -> Result<String> {
    if text.trim().is_empty() {
        return Ok(String::new());
    }
    sanitize_text("description", text, MAX_CONTENT_BYTES, context)
}

/// Converts an entity or relation type to snake case, so that `Works on` and `works-on` are the same type.
fn normalize_type(given: &str) -> String {
    given.trim().to_lowercase().replace([' ', '-'], "_")
}

fn new_row(name: Option<String>, entity_type: String, content: String) -> Result<MemoryRow> {
    let now = now_ms();
    Ok(MemoryRow {
        id: new_id(6)?,
        name,
        entity_type,
        content,
        properties: Default::default(),
        created_ms: now,
        updated_ms: now,
    })
}

fn row_json(row: &MemoryRow) -> Value {
    json!({
        "id": row.id,
        "name": row.name,
        "entity_type": row.entity_type,
        "content": row.content,
        "properties": row.properties,
        "updated": format_timestamp(row.updated_ms),
    })
}

fn render_row(row: &MemoryRow) -> String {
    // The first 10 characters of the timestamp are the date.
    let mut text = format!("[{}, {:.10}] ", row.id, format_timestamp(row.updated_ms));
    if let Some(name) = &row.name {
        text += &format!("{name} ({}): ", row.entity_type);
    }
    text += &row.content.replace('\n', "\n  ");
    if !row.properties.is_empty() {
        text += &format!(" {}", json!(row.properties));
    }
    text + "\n"
}

fn format_timestamp(milliseconds: i64) -> String {
    format!(
        "{:.0}",
        jiff::Timestamp::from_millisecond(milliseconds).unwrap_or_default()
    )
}
