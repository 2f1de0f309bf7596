//! The type `retriever`: `search_knowledge` on directories of its own.

use std::path::PathBuf;

use sandboxd_proto::Result;
use serde_json::Value;

use super::build::ToolTable;
use crate::tool::{Action, ActionError, ActionOutput, Context, Location, ToolServices};

pub(super) struct Retriever {
    roots: Vec<PathBuf>,
    top_k: usize,
}

impl Retriever {
    pub(super) fn new(table: &mut ToolTable<'_>) -> Result<Self> {
        let top_k = table.declared.top_k.unwrap_or(5);
        if !(1..=20).contains(&top_k) {
            return Err(table.setup_error(
                "top_k",
                "has a top_k that is out of range",
                "give 1 to 20",
            ));
        }
        table.set_string_input(
            "query",
            "A question, or words that the passage is likely to hold.",
        );
        Ok(Self {
            roots: table.declared.paths.clone(),
            top_k,
        })
    }
}

#[tonic::async_trait]
impl Action for Retriever {
    fn location(&self) -> Location {
        Location::InProcess
    }

    fn check_setup(&self, services: &ToolServices) -> Result<()> {
        services.corpora.check(&self.roots)
    }

    async fn run(&self, input: &Value, context: &Context) -> Result<ActionOutput, ActionError> {
        let query = input["query"].as_str().unwrap_or_default();
        let found = context.search_files(&self.roots, query, self.top_k).await?;
        Ok(ActionOutput {
            text: Some(found.text()),
            ..found.data().into()
        })
    }
}
