//! Ranks tools by how well they fit a message.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, Mutex, Weak},
};

use sandboxctl_config::{Endpoint, SelectionMode, ToolExposure};
use sandboxctl_host::lock;
use sandboxctl_tools::{
    rank,
    rank::Keywords,
    tool::{Declaration, ProviderContext},
};
use sandboxd_proto::{Failure, Result};
use tokio::sync::OnceCell;

use super::{Catalog, Listed, ToolSession, options};

/// Of a long message, its start and its end count.
const MAX_MESSAGE: usize = 1800;

/// Every sandbox that has the same tools shares one.
static INDEXES: Mutex<Vec<Weak<Index>>> = Mutex::new(Vec::new());

pub(super) struct Index {
    /// Of the tools, in order, and of the model.
    digest: u64,
    keywords: Keywords,
    vectors: OnceCell<Vec<Vec<f32>>>,
}

impl ToolSession {
    pub async fn search(
        &self,
        query: &str,
        most: usize,
        means: &ProviderContext,
    ) -> Result<(Vec<String>, Option<Failure>)> {
        self.catalog
            .rank(
                &self.visible(means).await.tools,
                (query, most),
                |_| true,
                means,
            )
            .await
    }
}

impl Catalog {
    /// The names of the best of those that are `wanted`. If embeddings fail in the hybrid mode, words alone decide, and the
    /// failure comes along.
    pub(super) async fn rank(
        &self,
        tools: &[Arc<dyn Listed>],
        (message, most): (&str, usize),
        wanted: impl Fn(&str) -> bool,
        means: &ProviderContext,
    ) -> Result<(Vec<String>, Option<Failure>)> {
        let is_ranked = |tool: &&Arc<dyn Listed>| {
            !options::is_always_offered(tool.name())
                && self.exposure(&***tool) != ToolExposure::Hidden
        };
        let tools = Vec::from_iter(
            tools
                .iter()
                .filter(is_ranked)
                .map(|tool| tool.declaration(&self.spec)),
        );
        let mode = self
            .narrowing()
            .map_or(SelectionMode::Keyword, |selection| selection.mode);
        let endpoint = self
            .spec
            .options
            .embeddings
            .as_ref()
            .filter(|_| mode != SelectionMode::Keyword);
        let (index, message) = (
            self.index(
                &tools,
                endpoint.map(|endpoint| means.model(endpoint).identity()),
            ),
            ends_of(message, means),
        );
        let (by_words, mut gap) = (index.keywords.scores(&message), None);
        let by_meaning = match endpoint.filter(|_| !message.trim().is_empty()) {
            None => None,
            Some(endpoint) => {
                match means
                    .model(endpoint)
                    .promptly(index.likeness(&tools, &message, endpoint, means))
                    .await
                {
                    Err(failure) if mode == SelectionMode::Hybrid => {
                        gap = Some(Failure {
                            message: format!("only keywords chose the tools: {}", failure.message),
                            ..failure
                        });
                        None
                    }
                    scores => Some(scores?),
                }
            }
        };
        let (scores, least) = match by_meaning {
            Some(by_meaning) if mode == SelectionMode::Hybrid => {
                (rank::blend(&by_words, &by_meaning), f32::MIN)
            }
            Some(by_meaning) => (by_meaning, f32::MIN),
            None => (by_words, 0.0),
        };
        let fitting = scores
            .into_iter()
            .enumerate()
            .filter(|(place, score)| *score > least && wanted(&tools[*place].name));
        Ok((
            rank::best(fitting, most)
                .into_iter()
                .map(|place| tools[place].name.clone())
                .collect(),
            gap,
        ))
    }

    fn index(&self, tools: &[Arc<Declaration>], model: Option<String>) -> Arc<Index> {
        let mut hasher = DefaultHasher::new();
        (model, Vec::from_iter(tools.iter().map(|tool| tool.digest))).hash(&mut hasher);
        let digest = hasher.finish();
        let known = lock(&INDEXES)
            .iter()
            .filter_map(Weak::upgrade)
            .find(|index| index.digest == digest);
        let index = known.unwrap_or_else(|| {
            let mut keywords = Keywords::default();
            for tool in tools {
                let fields = fields(tool).flat_map(|(name, field)| {
                    [
                        name.as_str(),
                        field["description"].as_str().unwrap_or_default(),
                    ]
                });
                keywords.add(
                    [(tool.name.as_str(), 2.0), (&tool.description, 1.0)]
                        .into_iter()
                        .chain(fields.map(|text| (text, 0.5))),
                );
            }
            let (index, mut all) = (
                Arc::new(Index {
                    digest,
                    keywords,
                    vectors: OnceCell::new(),
                }),
                lock(&INDEXES),
            );
            all.retain(|index| index.strong_count() > 0);
            all.push(Arc::downgrade(&index));
            index
        });
        lock(&self.index).insert(index).clone()
    }
}

impl Index {
    async fn likeness(
        &self,
        tools: &[Arc<Declaration>],
        message: &str,
        endpoint: &Endpoint,
        means: &ProviderContext,
    ) -> Result<Vec<f32>> {
        let model = means.model(endpoint);
        let embed = async || {
            let texts = Vec::from_iter(tools.iter().map(|tool| in_words(tool)));
            model
                .embed_once(
                    &Vec::from_iter(texts.iter().map(String::as_str)),
                    &means.store,
                )
                .await
        };
        let (vectors, asked) = (
            self.vectors.get_or_try_init(embed).await?,
            model.embed(&[message]).await?.concat(),
        );
        model.compare(&asked, vectors)
    }
}

fn fields(tool: &Declaration) -> impl Iterator<Item = (&String, &serde_json::Value)> {
    tool.input["properties"].as_object().into_iter().flatten()
}

/// What is embedded of a tool.
fn in_words(tool: &Declaration) -> String {
    let fields = Vec::from_iter(fields(tool).map(|(name, _)| name.as_str())).join(", ");
    format!("{}: {} {fields}", tool.name, tool.description).replace('_', " ")
}

fn ends_of(message: &str, means: &ProviderContext) -> String {
    // A secret must be found before a cut can halve it.
    let message = means.secrets.redactor().text(message);
    if message.len() <= MAX_MESSAGE {
        return message.into_owned();
    }
    let (head, tail) = (
        message.floor_char_boundary(MAX_MESSAGE / 2),
        message.ceil_char_boundary(message.len() - MAX_MESSAGE / 2),
    );
    format!("{}\n{}", &message[..head], &message[tail..])
}
