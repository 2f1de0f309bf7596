//! A library user's provider of tools that are written in Rust.

use std::{sync::Arc, time::Duration};

use sandboxd_proto::Reason;
use tokio::sync::Mutex;

use super::{FunctionTool, ProvidedTools, Provider, ToolServices};

const LIST_TIMEOUT: Duration = Duration::from_secs(30);

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A source of tools that may come and go.
#[tonic::async_trait]
pub trait DynamicToolProvider: Send + Sync + 'static {
    /// The provider's current tools. A tool whose name is already taken is left out.
    async fn tools(&self) -> Result<Vec<FunctionTool>, Box<dyn std::error::Error + Send + Sync>>;

    /// With a revision, [`tools`](Self::tools) is called only when the number has changed. Without one, it is called
    /// each time the tools are needed.
    fn revision(&self) -> Option<u64> {
        None
    }
}

/// Adapts a [`DynamicToolProvider`], and caches the tools of its latest revision.
pub struct CachedProvider {
    provider: Arc<dyn DynamicToolProvider>,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    revision: Option<u64>,
    provided: ProvidedTools,
}

impl CachedProvider {
    pub fn new(provider: Arc<dyn DynamicToolProvider>) -> Self {
        Self {
            provider,
            cache: Mutex::default(),
        }
    }

    async fn fetch(&self) -> Result<ProvidedTools, BoxError> {
        let tools = tokio::time::timeout(LIST_TIMEOUT, self.provider.tools()).await??;
        let mut provided = ProvidedTools::default();
        for tool in tools {
            let name = tool.name().to_owned();
            match tool.into_custom() {
                Ok(tool) => provided.tools.push(tool),
                Err(problem) => {
                    let failure = Reason::Setup.because(format!("{name} is left out: {problem}"));
                    provided.problems.push(failure);
                }
            }
        }
        Ok(provided)
    }
}

#[tonic::async_trait]
impl Provider for CachedProvider {
    async fn provide(&self, _: Option<&str>, _: &ToolServices, provided: &mut ProvidedTools) {
        let mut cache = self.cache.lock().await;
        let revision = self.provider.revision();
        if revision.is_none() || cache.revision != revision {
            match self.fetch().await {
                Ok(provided) => *cache = Cache { revision, provided },
                Err(error) => {
                    let failure =
                        Reason::Unavailable.because(format!("a provider failed: {error}"));
                    provided.problems.push(failure);
                    return;
                }
            }
        }
        provided.tools.extend_from_slice(&cache.provided.tools);
        provided
            .problems
            .extend_from_slice(&cache.provided.problems);
    }
}
