//! Entities, and the relations between them.

use sandboxctl_host::{
    store::{Directions, MemoryRow, Relation},
    time::now_ms,
};
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    corpus::Memory,
    tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, count, plan_is_input},
};
use sandboxd_proto::{Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    MAX_CONTENT_BYTES, MAX_NAME_BYTES, find, new_row, normalize_type, open_memory, render_row,
    row_json, sanitize_description, sanitize_text,
};

const MAX_START_ENTITIES: usize = 5;
const MAX_DEPTH: u32 = 3;
const MAX_RELATIONS: usize = 200;

pub(crate) struct CreateMemoryEntity;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CreateInput {
    /// The entity's name, which must be unique.
    name: String,
    /// For example person, project, preference, organization or concept.
    entity_type: String,
    /// What is known about it.
    description: Option<String>,
    /// Key-value facts, such as {"role": "editor"}.
    #[serde(default)]
    properties: Map<String, Value>,
}

impl Tool for CreateMemoryEntity {
    type Input = CreateInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Saves a named entity, such as a person or project, for later conversations. Use it for \
            something you will update or link to others. For a single fact, use save_memory. Returns the entity's \
            ID.";
        ToolMetadata::new("create_memory_entity", description, Safety::Change)
    }

    fn intent(&self, input: &CreateInput, _: &Spec) -> Result<Intent> {
        Ok(Intent::bare(Effect::Remote, &input.name))
    }

    async fn run(
        &self,
        permit: Permit<CreateInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let CreateInput {
            name,
            entity_type,
            description,
            properties,
        } = permit.into_plan();
        let mut memory = open_memory(context).await;
        let name = sanitize_text("name", &name, MAX_NAME_BYTES, context)?;
        let entity_type = sanitize_text("entity_type", &entity_type, MAX_NAME_BYTES, context)?;
        if let Some(existing) =
            context
                .store
                .find_duplicate_memory(&memory.scope, Some(&name), "")?
        {
            return Err(Reason::AlreadyExists
                .because(format!(
                    "that entity already exists: {}",
                    render_row(&existing).trim()
                ))
                .hint("change it with update_memory_entity"));
        }
        let mut row = new_row(Some(name), normalize_type(&entity_type), String::new())?;
        apply_changes(&mut row, description, properties, context)?;
        memory.put(&row)?;
        output.push(&format!("Created {}", render_row(&row)));
        Ok(ToolOutcome::new("created", row_json(&row)))
    }
}

/// Replaces the description, if one is given, and merges in `properties`. A null value removes its property.
fn apply_changes(
    row: &mut MemoryRow,
    description: Option<String>,
    properties: Map<String, Value>,
    context: &Context,
) -> Result<()> {
    if let Some(text) = description {
        row.content = sanitize_description(&text, context)?;
    }
    let mut redacted = Value::Object(properties);
    context.secrets.redactor().json(&mut redacted);
    if let Value::Object(properties) = redacted {
        row.properties.extend(properties);
    }
    row.properties.retain(|_, value| !value.is_null());
    // Only the size check matters here: the values are already redacted.
    let serialized = json!(row.properties).to_string();
    sanitize_text("properties", &serialized, MAX_CONTENT_BYTES, context)?;
    Ok(())
}

pub(crate) struct UpdateMemoryEntity;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct UpdateInput {
    /// The entity's name or ID.
    #[serde(alias = "entity_name", alias = "id")]
    name: String,
    /// The new description.
    description: Option<String>,
    /// The new type.
    entity_type: Option<String>,
    /// Merged into the existing properties. null removes one.
    #[serde(default)]
    properties: Map<String, Value>,
}

impl Tool for UpdateMemoryEntity {
    type Input = UpdateInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Updates an entity and keeps its relations. Use it when a fact has changed or you learn \
            more. Returns the updated entity.";
        ToolMetadata::new("update_memory_entity", description, Safety::Change)
    }

    fn intent(&self, input: &UpdateInput, _: &Spec) -> Result<Intent> {
        if input.description.is_none() && input.entity_type.is_none() && input.properties.is_empty()
        {
            return Err(Reason::InvalidInput
                .because("nothing is to be changed")
                .hint("give description, entity_type or properties"));
        }
        Ok(Intent::bare(Effect::Remote, &input.name))
    }

    async fn run(
        &self,
        permit: Permit<UpdateInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let UpdateInput {
            name,
            description,
            entity_type,
            properties,
        } = permit.into_plan();
        let mut memory = open_memory(context).await;
        let mut row = find(&memory, &name, context)?;
        row.updated_ms = now_ms();
        apply_changes(&mut row, description, properties, context)?;
        if row.name.is_none() {
            return Err(Reason::InvalidInput
                .because(format!("{name} is a plain memory"))
                .hint("save the new fact, and forget this one"));
        }
        if let Some(kind) = entity_type {
            row.entity_type = normalize_type(&sanitize_text(
                "entity_type",
                &kind,
                MAX_NAME_BYTES,
                context,
            )?);
        }
        memory.put(&row)?;
        output.push(&format!("Updated {}", render_row(&row)));
        Ok(ToolOutcome::new("updated", row_json(&row)))
    }
}

pub(crate) struct CreateMemoryRelation;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RelateInput {
    /// The source entity's name or ID.
    #[serde(alias = "source_entity_name")]
    source: String,
    /// The target entity's name or ID.
    #[serde(alias = "target_entity_name")]
    target: String,
    /// For example works_on, prefers or depends_on.
    relation_type: String,
    /// Details of the relation.
    #[serde(default)]
    description: String,
}

impl Tool for CreateMemoryRelation {
    type Input = RelateInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Links two saved entities, as in SOURCE works_on TARGET. get_memory_subgraph follows these \
            links.";
        ToolMetadata::new("create_memory_relation", description, Safety::Change)
    }

    fn intent(&self, input: &RelateInput, _: &Spec) -> Result<Intent> {
        let summary = format!("{} {} {}", input.source, input.relation_type, input.target);
        Ok(Intent::bare(Effect::Remote, summary))
    }

    async fn run(
        &self,
        permit: Permit<RelateInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let input = permit.into_plan();
        let memory = open_memory(context).await;
        let source = find(&memory, &input.source, context)?;
        let target = find(&memory, &input.target, context)?;
        let relation_type = sanitize_text(
            "relation_type",
            &input.relation_type,
            MAX_NAME_BYTES,
            context,
        )?;
        let relation = Relation {
            source: source.id.clone(),
            target: target.id.clone(),
            relation_type: normalize_type(&relation_type),
            description: sanitize_description(&input.description, context)?,
        };
        context.store.relate(&relation)?;
        let rendered = render_relation(&relation, &[source, target]);
        output.push(&format!("Linked {rendered}"));
        Ok(ToolOutcome::new("linked", json!(relation)))
    }
}

/// Renders `SOURCE -TYPE-> TARGET`. Each end is shown by its name in `rows`, or else by its ID.
fn render_relation(relation: &Relation, rows: &[MemoryRow]) -> String {
    let label = |id: &str| {
        let row = rows.iter().find(|row| row.id == id);
        let name = row.and_then(|row| row.name.as_deref());
        name.unwrap_or(id).to_owned()
    };
    let mut text = format!(
        "{} -{}-> {}",
        label(&relation.source),
        relation.relation_type,
        label(&relation.target)
    );
    if !relation.description.is_empty() {
        text += &format!(": {}", relation.description);
    }
    text + "\n"
}

pub(crate) struct GetMemorySubgraph;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SubgraphInput {
    /// The names or IDs of up to 5 entities to start from.
    entity_ids: Vec<String>,
    /// How many relations deep to go, up to 3.
    #[serde(default = "default_depth")]
    #[schemars(range(min = 1, max = 3))]
    max_depth: u32,
    /// The direction to follow relations in.
    #[serde(default)]
    direction: Direction,
}

fn default_depth() -> u32 {
    1
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, serde::Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Direction {
    #[default]
    Both,
    Incoming,
    Outgoing,
}

impl Tool for GetMemorySubgraph {
    type Input = SubgraphInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Returns the given entities, the entities linked to them, and their relations. Use it \
            after search_memory to see what a person or project is connected to.";
        ToolMetadata::new("get_memory_subgraph", description, Safety::Read)
    }

    fn intent(&self, input: &SubgraphInput, _: &Spec) -> Result<Intent> {
        if !(1..=MAX_START_ENTITIES).contains(&input.entity_ids.len())
            || !(1..=MAX_DEPTH).contains(&input.max_depth)
        {
            return Err(Reason::InvalidInput
                .because("entity_ids or max_depth is out of range")
                .hint("give 1 to 5 entities, and a depth of 1 to 3"));
        }
        Ok(Intent::bare(Effect::Read, input.entity_ids.join(", ")))
    }

    async fn run(
        &self,
        permit: Permit<SubgraphInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let input = permit.into_plan();
        let memory = open_memory(context).await;
        let Subgraph {
            entities,
            relations,
            is_truncated,
        } = Subgraph::collect(&input, &memory, context)?;
        for entity in &entities {
            output.push(&render_row(entity));
        }
        for relation in &relations {
            output.push(&render_relation(relation, &entities));
        }
        let found = count(relations.len() as u64, "relation", "relations");
        if is_truncated {
            output.note(format!(
                "[The nearest {found}. There are more: go less deep, or one way]"
            ));
        } else {
            output.note(format!("[{found}]"));
        }
        let entities: Value = entities.iter().map(row_json).collect();
        let data = json!({"entities": entities, "relations": relations, "complete": !is_truncated});
        Ok(ToolOutcome {
            cut_short: is_truncated,
            ..ToolOutcome::new(found, data)
        })
    }
}

#[derive(Default)]
struct Subgraph {
    entities: Vec<MemoryRow>,
    relations: Vec<Relation>,
    /// Whether relations were left out because of [`MAX_RELATIONS`].
    is_truncated: bool,
}

impl Subgraph {
    /// Searches breadth first, so that a truncated result has the nearest relations.
    fn collect(input: &SubgraphInput, memory: &Memory, context: &Context) -> Result<Self> {
        let directions = Directions {
            outgoing: input.direction != Direction::Incoming,
            incoming: input.direction != Direction::Outgoing,
        };
        let mut graph = Self::default();
        for id_or_name in &input.entity_ids {
            graph.add_entity(find(memory, id_or_name, context)?);
        }
        let mut level_start = 0;
        for _ in 0..input.max_depth {
            let level_end = graph.entities.len();
            for index in level_start..level_end {
                let id = &graph.entities[index].id;
                for relation in context.store.relations(id, directions, MAX_RELATIONS + 1)? {
                    graph.add_relation(relation, memory, context)?;
                }
            }
            level_start = level_end;
        }
        Ok(graph)
    }

    fn add_entity(&mut self, entity: MemoryRow) {
        if !self.entities.iter().any(|known| known.id == entity.id) {
            self.entities.push(entity);
        }
    }

    /// Adds a new relation and the entities at its ends, if there is room.
    fn add_relation(
        &mut self,
        relation: Relation,
        memory: &Memory,
        context: &Context,
    ) -> Result<()> {
        if self.relations.contains(&relation) {
            return Ok(());
        }
        if self.relations.len() >= MAX_RELATIONS {
            self.is_truncated = true;
            return Ok(());
        }
        self.add_entity(find(memory, &relation.source, context)?);
        self.add_entity(find(memory, &relation.target, context)?);
        self.relations.push(relation);
        Ok(())
    }
}
