//! The tools of the `memory` option. A plain memory and an entity are rows of one kind, so a search finds both.

mod graph;
mod notes;

use sandboxctl_host::{
    stamp::{new_id, now_ms},
    store::{MemoryRow, MemoryScope},
};
use sandboxctl_tools::{corpus::Memory, tool::Context};
use sandboxd_proto::{Reason, Result};
use serde_json::{Value, json};

pub(crate) use self::{
    graph::{CreateMemoryEntity, CreateMemoryRelation, GetMemorySubgraph, UpdateMemoryEntity},
    notes::{ForgetMemory, SaveMemory, SearchMemory},
};

const MAX_CONTENT: usize = 8192;
const MAX_NAME: usize = 200;

/// That of the call's team and scope.
async fn open(context: &Context) -> Memory {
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
    context.corpora.memory(scope, context.store.clone()).await
}

/// By ID, or by name.
fn find(memory: &Memory, wanted: &str, context: &Context) -> Result<MemoryRow> {
    context.store.memory(&memory.scope, wanted)?.ok_or_else(|| {
        Reason::NotFound
            .because(format!(
                "there is no memory or entity {:?}",
                format!("{wanted:.80}")
            ))
            .hint("search_memory gives IDs and names")
    })
}

/// Text that is fit to be kept: it is there, is not too long, and holds no secret.
fn kept(field: &str, text: &str, most: usize, context: &Context) -> Result<String> {
    if text.trim().is_empty() || text.len() > most {
        return Err(Reason::InvalidInput
            .because(format!("{field} is empty, or longer than {most} bytes"))
            .hint("keep one fact in each memory"));
    }
    Ok(context.secrets.redactor().text(text.trim()).into_owned())
}

/// The one spelling of a type.
fn type_name(given: &str) -> String {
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

fn facts(
    MemoryRow {
        id,
        name,
        entity_type,
        content,
        properties,
        updated_ms,
        ..
    }: &MemoryRow,
) -> Value {
    json!({"id": id, "name": name, "entity_type": entity_type, "content": content, "properties": properties, "updated": date(*updated_ms)})
}

fn line(
    MemoryRow {
        id,
        name,
        entity_type,
        content,
        properties,
        updated_ms,
        ..
    }: &MemoryRow,
) -> String {
    let name = name
        .as_ref()
        .map(|name| format!("{name} ({entity_type}): "))
        .unwrap_or_default();
    let properties = if properties.is_empty() {
        String::new()
    } else {
        format!(" {}", json!(properties))
    };
    format!(
        "[{id}, {:.10}] {name}{}{properties}\n",
        date(*updated_ms),
        content.replace('\n', "\n  ")
    )
}

fn date(milliseconds: i64) -> String {
    format!(
        "{:.0}",
        jiff::Timestamp::from_millisecond(milliseconds).unwrap_or_default()
    )
}
