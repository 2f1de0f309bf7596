//! The type `retriever`: `search_knowledge` on folders of its own.

use std::path::PathBuf;

use sandboxd_proto::Result;
use serde_json::{Value, json};

use super::build::Table;
use crate::tool::{Action, ActionError, ActionOutput, Context, Location, ProviderContext};

pub(super) struct Retriever {
    roots: Vec<PathBuf>,
    most: usize,
}

impl Retriever {
    pub(super) fn new(table: &mut Table<'_>) -> Result<Self> {
        let most = table.declared.top_k.unwrap_or(5);
        if !(1..=20).contains(&most) {
            return Err(table.refuse("top_k", "has a top_k that is out of range", "give 1 to 20"));
        }
        table.input["properties"] = json!({"query": {"type": "string", "description": "A question, or words that the passage is likely to hold."}});
        table.input["required"] = json!(["query"]);
        Ok(Self {
            roots: table.declared.paths.clone(),
            most,
        })
    }
}

#[tonic::async_trait]
impl Action for Retriever {
    fn location(&self) -> Location {
        Location::InProcess
    }

    fn check_setup(&self, services: &ProviderContext) -> Result<()> {
        services.corpora.check(&self.roots)
    }

    async fn run(&self, input: &Value, context: &Context) -> Result<ActionOutput, ActionError> {
        let found = context
            .search_files(
                &self.roots,
                input["query"].as_str().unwrap_or_default(),
                self.most,
            )
            .await?;
        Ok(ActionOutput {
            text: Some(found.text()),
            ..found.data().into()
        })
    }
}
