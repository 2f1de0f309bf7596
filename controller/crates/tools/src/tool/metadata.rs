//! The facts about a tool that do not depend on any call.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxctl_config::{Activity, ToolExposure};
use sandboxctl_host::lock;
use serde_json::Value;

use super::MAX_SHOWN;

pub const DEFAULT_STEP_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub struct ToolMetadata<'a> {
    pub name: &'a str,
    /// For the model: what the tool does, what it returns, and when to use it.
    pub description: &'a str,
    pub safety: Safety,
    /// A call may reach beyond the sandbox.
    pub outward: bool,
    /// How many bytes of text the model gets.
    pub max_shown: usize,
    /// How long each of `prepare`, `preview` and `run` may take.
    pub step_timeout: Duration,
    /// Every call waits for approval, whatever the mode and the allow rules say.
    pub requires_approval: bool,
    /// Overrides the profile's `activity`.
    pub activity: Option<Activity>,
    /// Overrides the profile's `exposure`.
    pub exposure: Option<ToolExposure>,
}

impl<'a> ToolMetadata<'a> {
    pub fn new(name: &'a str, description: &'a str, safety: Safety) -> Self {
        Self {
            name,
            description,
            safety,
            outward: matches!(safety, Safety::Execute | Safety::Publish),
            max_shown: MAX_SHOWN,
            step_timeout: DEFAULT_STEP_TIMEOUT,
            requires_approval: false,
            activity: None,
            exposure: None,
        }
    }
}

/// The most that any call of a tool can do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Safety {
    Read,
    /// Changes files in the sandbox.
    Write,
    Execute,
    /// Changes something on a forge. Repeating the call does nothing twice.
    Publish,
    /// Changes something, inside the sandbox or outside it.
    Change,
    /// Like `Change`, but cannot be undone.
    Destroy,
}

impl Safety {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write | Self::Change => "write",
            Self::Execute => "execute",
            Self::Publish => "publish",
            Self::Destroy => "destructive",
        }
    }
}

/// What a model is told of a tool.
pub struct Declaration {
    pub name: String,
    pub description: String,
    /// The JSON Schema of the input.
    pub input: Value,
    /// The JSON Schema of the output.
    pub output: Option<Value>,
    /// A hash of the name, the description and the input schema.
    pub digest: u64,
}

impl Declaration {
    pub fn new(name: String, description: String, input: Value, output: Option<Value>) -> Self {
        let mut hasher = DefaultHasher::new();
        (&name, &description, &input).hash(&mut hasher);
        Self {
            name,
            description,
            input,
            output,
            digest: hasher.finish(),
        }
    }

    /// The declaration of a tool whose schema comes from a type. Without a `suffix` it never changes, so it is built
    /// once for each name.
    pub(super) fn derive(
        metadata: ToolMetadata<'_>,
        suffix: &str,
        input_schema: fn() -> Value,
    ) -> Arc<Self> {
        static CACHE: Mutex<BTreeMap<String, Arc<Declaration>>> = Mutex::new(BTreeMap::new());

        let build = || {
            let description = [metadata.description, suffix].concat();
            Arc::new(Self::new(
                metadata.name.into(),
                description,
                input_schema(),
                None,
            ))
        };
        if !suffix.is_empty() {
            return build();
        }
        let mut cache = lock(&CACHE);
        if let Some(declaration) = cache.get(metadata.name) {
            return declaration.clone();
        }
        let declaration = build();
        cache.insert(metadata.name.into(), declaration.clone());
        declaration
    }

    /// The name and the schema of each field of the input.
    pub fn input_fields(&self) -> impl Iterator<Item = (&String, &Value)> {
        super::schema::properties(&self.input)
    }
}
