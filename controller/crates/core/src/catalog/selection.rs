//! Ranks tools by how well they match a message or a query.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, Mutex, Weak},
};

use sandboxctl_config::SelectionMode;
use sandboxctl_host::{lock, store::Store};
use sandboxctl_ranking::{self as ranking, KeywordIndex};
use sandboxctl_tools::{
    model::Model,
    tool::{AnyTool, Declaration, SearchResult, ToolServices},
};
use sandboxd_proto::{Failure, Result};
use tokio::sync::OnceCell;

use super::{Catalog, ToolSession, is_always_offered};

/// Only the start and the end of a longer query count.
const MAX_QUERY_BYTES: usize = 1800;

const NAME_WEIGHT: f32 = 2.0;
const DESCRIPTION_WEIGHT: f32 = 1.0;
const FIELD_WEIGHT: f32 = 0.5;

/// The indexes that are in use. Sandboxes with the same tools share one.
static INDEXES: Mutex<Vec<Weak<Index>>> = Mutex::new(Vec::new());

pub(super) struct Query<'a> {
    pub text: &'a str,
    /// How many tools to return at most.
    pub max: usize,
    pub include_pinned: bool,
}

impl ToolSession {
    pub(crate) async fn search(
        &self,
        text: &str,
        max: usize,
        services: &ToolServices,
    ) -> Result<SearchResult> {
        let visible = self.visible(services).await;
        let query = Query {
            text,
            max,
            include_pinned: true,
        };
        self.catalog.search(&visible.tools, query, services).await
    }
}

impl Catalog {
    /// Finds the best matches among `tools`. If embeddings fail in the hybrid mode, keywords alone decide, and the
    /// result has a warning.
    pub(super) async fn search(
        &self,
        tools: &[AnyTool],
        query: Query<'_>,
        services: &ToolServices,
    ) -> Result<SearchResult> {
        let mut candidates = Vec::new();
        for tool in tools {
            if !is_always_offered(tool.name()) && !self.is_hidden(tool) {
                candidates.push(tool.declaration(&self.spec));
            }
        }
        let mode = match self.active_selection() {
            Some(selection) => selection.mode,
            None => SelectionMode::Keyword,
        };
        let client = services.model_client()?;
        let model = match &self.spec.tools.options.embeddings {
            Some(endpoint) if mode != SelectionMode::Keyword => Some(client.model(endpoint)),
            _ => None,
        };
        let index = Index::shared(&candidates, model.as_ref());
        *lock(&self.index) = Some(index.clone());
        // Redact first, since a secret that was cut in half would not be found.
        let text = shorten(&services.secrets.redactor().text(query.text));

        // By keywords alone, a tool must share a word with the query. With embeddings, every tool has a rank.
        let mut scores = index.keywords.scores(&text);
        let mut threshold = 0.0;
        let mut warning = None;
        if let Some(model) = &model
            && !text.trim().is_empty()
        {
            let similarities = index.similarities(&candidates, &text, model, &services.store);
            match model.with_search_timeout(similarities).await {
                Ok(similarities) => {
                    scores = match mode {
                        SelectionMode::Hybrid => ranking::blend(&scores, &similarities),
                        _ => similarities,
                    };
                    threshold = f32::MIN;
                }
                Err(failure) if mode == SelectionMode::Hybrid => {
                    warning = Some(Failure {
                        message: format!("only keywords chose the tools: {}", failure.message),
                        ..failure
                    });
                }
                Err(failure) => return Err(failure),
            }
        }

        let matches = scores.into_iter().enumerate().filter(|&(position, score)| {
            score > threshold
                && (query.include_pinned || !self.is_pinned(&candidates[position].name))
        });
        let mut names = Vec::new();
        for position in ranking::best(matches, query.max) {
            names.push(candidates[position].name.clone());
        }
        Ok(SearchResult { names, warning })
    }
}

/// A search index of one list of tools.
pub(super) struct Index {
    /// A hash of the embedding model and of the tools, in order.
    digest: u64,
    keywords: KeywordIndex,
    /// The embedding of each tool, computed at the first search that needs them.
    vectors: OnceCell<Vec<Vec<f32>>>,
}

impl Index {
    /// The index of these tools, which is built unless another catalog has it.
    fn shared(tools: &[Arc<Declaration>], model: Option<&Model<'_>>) -> Arc<Self> {
        let mut hasher = DefaultHasher::new();
        model.map(Model::identity).hash(&mut hasher);
        for tool in tools {
            tool.digest.hash(&mut hasher);
        }
        let digest = hasher.finish();
        for index in lock(&INDEXES).iter().filter_map(Weak::upgrade) {
            if index.digest == digest {
                return index;
            }
        }

        let index = Arc::new(Self {
            digest,
            keywords: index_keywords(tools),
            vectors: OnceCell::new(),
        });
        let mut indexes = lock(&INDEXES);
        indexes.retain(|index| index.strong_count() > 0);
        indexes.push(Arc::downgrade(&index));
        index
    }

    /// How similar each tool's embedding is to that of `query`.
    async fn similarities(
        &self,
        tools: &[Arc<Declaration>],
        query: &str,
        model: &Model<'_>,
        store: &Store,
    ) -> Result<Vec<f32>> {
        let embed_tools = async || {
            let texts: Vec<String> = tools.iter().map(|tool| embedding_text(tool)).collect();
            let texts: Vec<&str> = texts.iter().map(String::as_str).collect();
            model.embed_cached(&texts, store).await
        };
        let tool_vectors = self.vectors.get_or_try_init(embed_tools).await?;
        let query_vector = model.embed(&[query]).await?.concat();
        model.compare(&query_vector, tool_vectors)
    }
}

fn index_keywords(tools: &[Arc<Declaration>]) -> KeywordIndex {
    let mut keywords = KeywordIndex::default();
    for tool in tools {
        let mut texts = vec![
            (tool.name.as_str(), NAME_WEIGHT),
            (tool.description.as_str(), DESCRIPTION_WEIGHT),
        ];
        for (name, field) in tool.input_fields() {
            texts.push((name, FIELD_WEIGHT));
            texts.push((
                field["description"].as_str().unwrap_or_default(),
                FIELD_WEIGHT,
            ));
        }
        keywords.add(texts);
    }
    keywords
}

fn embedding_text(tool: &Declaration) -> String {
    let fields: Vec<&str> = tool.input_fields().map(|(name, _)| name.as_str()).collect();
    format!("{}: {} {}", tool.name, tool.description, fields.join(", ")).replace('_', " ")
}

/// Cuts the middle out of a long query.
fn shorten(query: &str) -> String {
    if query.len() <= MAX_QUERY_BYTES {
        return query.to_owned();
    }
    let head_end = query.floor_char_boundary(MAX_QUERY_BYTES / 2);
    let tail_start = query.ceil_char_boundary(query.len() - MAX_QUERY_BYTES / 2);
    format!("{}\n{}", &query[..head_end], &query[tail_start..])
}
