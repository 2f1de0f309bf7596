//! Entities, and the relations between them.

use sandboxctl_host::{
    stamp::now_ms,
    store::{Directions, MemoryRow, Relation},
};
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, count, plan_is_input,
};
use sandboxd_proto::{Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{MAX_CONTENT, MAX_NAME, facts, find, kept, line, new_row, open, type_name};

const MAX_STARTS: usize = 5;
const MAX_DEPTH: u32 = 3;
const MAX_RELATIONS: usize = 200;

pub(crate) struct CreateMemoryEntity;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CreateInput {
    /// What it is called. No two entities share a name.
    name: String,
    /// Such as person, project, preference, organization or concept.
    entity_type: String,
    /// What is known of it.
    description: Option<String>,
    /// Facts by name, such as {"role": "editor"}.
    #[serde(default)]
    properties: Map<String, Value>,
}

impl Tool for CreateMemoryEntity {
    type Input = CreateInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Keeps a named thing, such as a person or a project, for later conversations. Use it for what \
            you will add to or link to others; for a lone fact, use save_memory. Returns its ID.";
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
        let (
            CreateInput {
                name,
                entity_type,
                description,
                properties,
            },
            mut memory,
        ) = (permit.into_plan(), open(context).await);
        let (name, kind) = (
            kept("name", &name, MAX_NAME, context)?,
            kept("entity_type", &entity_type, MAX_NAME, context)?,
        );
        if let Some(same) = context.store.same_memory(&memory.scope, Some(&name), "")? {
            return Err(Reason::AlreadyExists
                .because(format!("that entity is there: {}", line(&same).trim()))
                .hint("change it with update_memory_entity"));
        }
        let row = changed(
            new_row(Some(name), type_name(&kind), String::new())?,
            description,
            properties,
            context,
        )?;
        memory.put(&row)?;
        output.push(&format!("Created {}", line(&row)));
        Ok(ToolOutcome::new("created", facts(&row)))
    }
}

/// A property that is null is taken out.
fn changed(
    mut row: MemoryRow,
    description: Option<String>,
    properties: Map<String, Value>,
    context: &Context,
) -> Result<MemoryRow> {
    if let Some(text) = description {
        row.content = if text.trim().is_empty() {
            String::new()
        } else {
            kept("description", &text, MAX_CONTENT, context)?
        };
    }
    let mut given = Value::Object(properties);
    context.secrets.redactor().json(&mut given);
    row.properties
        .extend(given.as_object().cloned().unwrap_or_default());
    row.properties.retain(|_, value| !value.is_null());
    kept(
        "properties",
        &json!(row.properties).to_string(),
        MAX_CONTENT,
        context,
    )
    .map(|_| row)
}

pub(crate) struct UpdateMemoryEntity;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct UpdateInput {
    /// Its name or its ID.
    #[serde(alias = "entity_name", alias = "id")]
    name: String,
    /// Takes the place of its description.
    description: Option<String>,
    /// Takes the place of its type.
    entity_type: Option<String>,
    /// Are laid over its own. One that is null is taken out.
    #[serde(default)]
    properties: Map<String, Value>,
}

impl Tool for UpdateMemoryEntity {
    type Input = UpdateInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Changes what is known of an entity, and keeps its relations. Use it when a fact has changed \
            or you learn more. Returns the entity as it is then.";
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
        let (
            UpdateInput {
                name,
                description,
                entity_type,
                properties,
            },
            mut memory,
        ) = (permit.into_plan(), open(context).await);
        let mut row = changed(
            MemoryRow {
                updated_ms: now_ms(),
                ..find(&memory, &name, context)?
            },
            description,
            properties,
            context,
        )?;
        if row.name.is_none() {
            return Err(Reason::InvalidInput
                .because(format!("{name} is a plain memory"))
                .hint("save the new fact, and forget this one"));
        }
        if let Some(kind) = entity_type {
            row.entity_type = type_name(&kept("entity_type", &kind, MAX_NAME, context)?);
        }
        memory.put(&row)?;
        output.push(&format!("Updated {}", line(&row)));
        Ok(ToolOutcome::new("updated", facts(&row)))
    }
}

pub(crate) struct CreateMemoryRelation;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RelateInput {
    /// The name or the ID of the entity that it starts from.
    #[serde(alias = "source_entity_name")]
    source: String,
    /// Of the one that it leads to.
    #[serde(alias = "target_entity_name")]
    target: String,
    /// Such as works_on, prefers or depends_on.
    relation_type: String,
    /// More about it.
    #[serde(default)]
    description: String,
}

impl Tool for CreateMemoryRelation {
    type Input = RelateInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Links two entities that are already kept, as in SOURCE works_on TARGET. \
            get_memory_subgraph follows such links.";
        ToolMetadata::new("create_memory_relation", description, Safety::Change)
    }

    fn intent(
        &self,
        RelateInput {
            source,
            target,
            relation_type,
            ..
        }: &RelateInput,
        _: &Spec,
    ) -> Result<Intent> {
        Ok(Intent::bare(
            Effect::Remote,
            format!("{source} {relation_type} {target}"),
        ))
    }

    async fn run(
        &self,
        permit: Permit<RelateInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let (
            RelateInput {
                source,
                target,
                relation_type,
                description,
            },
            memory,
        ) = (permit.into_plan(), open(context).await);
        let ends = [
            find(&memory, &source, context)?,
            find(&memory, &target, context)?,
        ];
        let relation = Relation {
            source: ends[0].id.clone(),
            target: ends[1].id.clone(),
            relation_type: type_name(&kept("relation_type", &relation_type, MAX_NAME, context)?),
            description: if description.trim().is_empty() {
                String::new()
            } else {
                kept("description", &description, MAX_CONTENT, context)?
            },
        };
        context.store.relate(&relation)?;
        output.push(&format!("Linked {}", link(&relation, &ends)));
        Ok(ToolOutcome::new("linked", json!(relation)))
    }
}

fn link(
    Relation {
        source,
        target,
        relation_type,
        description,
    }: &Relation,
    rows: &[MemoryRow],
) -> String {
    let name = |id: &String| {
        rows.iter()
            .find(|row| row.id == *id)
            .and_then(|row| row.name.clone())
            .unwrap_or_else(|| id.clone())
    };
    format!(
        "{} -{relation_type}-> {}{}{description}\n",
        name(source),
        name(target),
        if description.is_empty() { "" } else { ": " }
    )
}

pub(crate) struct GetMemorySubgraph;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SubgraphInput {
    /// The names or IDs of up to 5 entities to start from.
    entity_ids: Vec<String>,
    /// How many relations away to go, up to 3.
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = 3))]
    max_depth: u32,
    /// Which way relations are followed.
    #[serde(default)]
    direction: Direction,
}

fn one() -> u32 {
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
        let description = "Gives some entities, those that are linked to them, and the relations between them. Use it \
            after search_memory, to learn what surrounds a person or a project.";
        ToolMetadata::new("get_memory_subgraph", description, Safety::Read)
    }

    fn intent(&self, input: &SubgraphInput, _: &Spec) -> Result<Intent> {
        if !(1..=MAX_STARTS).contains(&input.entity_ids.len())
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
        let (
            SubgraphInput {
                entity_ids,
                max_depth,
                direction,
            },
            memory,
        ) = (permit.into_plan(), open(context).await);
        let (mut rows, mut relations) = (Vec::<MemoryRow>::new(), Vec::<Relation>::new());
        let reach = |wanted: &str, rows: &mut Vec<MemoryRow>| {
            find(&memory, wanted, context).map(|row| {
                rows.extend(Some(row).filter(|row| rows.iter().all(|known| known.id != row.id)))
            })
        };
        entity_ids
            .iter()
            .try_for_each(|wanted| reach(wanted, &mut rows))?;
        let (ways, mut followed, mut is_whole) = (
            Directions {
                outgoing: direction != Direction::Incoming,
                incoming: direction != Direction::Outgoing,
            },
            0,
            true,
        );
        for _ in 0..max_depth {
            for place in std::mem::replace(&mut followed, rows.len())..rows.len() {
                for relation in context
                    .store
                    .relations(&rows[place].id, ways, MAX_RELATIONS + 1)?
                {
                    if !relations.contains(&relation) {
                        is_whole &= relations.len() < MAX_RELATIONS;
                        if is_whole {
                            reach(&relation.source, &mut rows)
                                .and(reach(&relation.target, &mut rows))?;
                            relations.push(relation);
                        }
                    }
                }
            }
        }
        rows.iter()
            .map(line)
            .chain(relations.iter().map(|relation| link(relation, &rows)))
            .for_each(|line| output.push(&line));
        let found = count(relations.len() as u64, "relation", "relations");
        output.note(if is_whole {
            format!("[{found}]")
        } else {
            format!("[The nearest {found}. There are more: go less deep, or one way]")
        });
        let data = json!({"entities": Value::from_iter(rows.iter().map(facts)), "relations": relations, "complete": is_whole});
        Ok(ToolOutcome {
            cut_short: !is_whole,
            ..ToolOutcome::new(found, data)
        })
    }
}
