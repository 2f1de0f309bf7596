//! A profile's `web` option. A sandbox stores it as it is, so it holds only the names of secrets.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{HostPattern, SecretName, ServiceUrl, values};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct WebSettings {
    pub fetch: bool,
    pub feeds: bool,
    #[serde(
        deserialize_with = "values::table_or_bool",
        skip_serializing_if = "Option::is_none"
    )]
    pub search: Option<SearchSettings>,
    pub allow_private: Vec<HostPattern>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct SearchSettings {
    pub backend: Engine,
    pub tavily: EngineSettings,
    pub bocha: EngineSettings,
    pub exa: EngineSettings,
    pub brave: EngineSettings,
    pub duckduckgo: EngineSettings,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    #[default]
    Auto,
    Tavily,
    Bocha,
    Exa,
    Brave,
    DuckDuckGo,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct EngineSettings {
    pub key: Option<SecretName>,
    pub base_url: Option<ServiceUrl>,
}

impl fmt::Display for Engine {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

impl SearchSettings {
    pub fn of(&self, engine: Engine) -> &EngineSettings {
        match engine {
            Engine::Tavily => &self.tavily,
            Engine::Bocha => &self.bocha,
            Engine::Exa => &self.exa,
            Engine::Brave => &self.brave,
            Engine::DuckDuckGo | Engine::Auto => &self.duckduckgo,
        }
    }

    pub fn of_mut(&mut self, engine: Engine) -> &mut EngineSettings {
        match engine {
            Engine::Tavily => &mut self.tavily,
            Engine::Bocha => &mut self.bocha,
            Engine::Exa => &mut self.exa,
            Engine::Brave => &mut self.brave,
            Engine::DuckDuckGo | Engine::Auto => &mut self.duckduckgo,
        }
    }

    /// The engine that is tried first. For `auto`, that is the first with a key, or else DuckDuckGo.
    pub fn first(&self) -> Engine {
        if self.backend != Engine::Auto {
            return self.backend;
        }
        for engine in [Engine::Tavily, Engine::Bocha, Engine::Exa, Engine::Brave] {
            if self.of(engine).key.is_some() {
                return engine;
            }
        }
        Engine::DuckDuckGo
    }
}
