//! Tools that are written in Rust.

use std::{fmt::Display, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use sandboxctl_config::{Rate, ToolExposure, ToolSafety};
use sandboxd_proto::{Reason, Result};
use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::sync::Mutex;

use super::{
    Action, ActionError, Answer, CallLimits, Checker, Context, Custom, Declaration, MAX_ANSWER,
    Place, Provider, ProviderContext, RateLimiter, Supply, input_schema,
};

type Handler = Arc<dyn Fn(Value) -> BoxFuture<'static, Result<Value>> + Send + Sync>;

/// A tool that runs in your own program. [`macro@crate::tool`] makes one from a function.
///
/// It counts as [`ToolSafety::Write`] unless you say otherwise, and so asks for approval in the default mode.
#[derive(Clone)]
pub struct FunctionTool {
    declaration: Arc<Declaration>,
    terms: CallLimits,
    handler: Handler,
}

impl FunctionTool {
    /// The schemas derive from the types. `Input` is a struct, whose doc comments describe its fields.
    pub fn new<Input, Output, Error, Work>(
        name: impl Into<String>,
        description: impl Into<String>,
        handler: impl Fn(Input) -> Work + Send + Sync + 'static,
    ) -> Self
    where
        Input: DeserializeOwned + JsonSchema,
        Output: Serialize + JsonSchema,
        Error: Display,
        Work: Future<Output = Result<Output, Error>> + Send + 'static,
    {
        let settings = schemars::generate::SchemaSettings::draft2020_12().for_serialize();
        let output = settings
            .with(|settings| settings.meta_schema = None)
            .into_generator()
            .into_root_schema_for::<Output>();
        let handler = move |input| {
            let wrong =
                |error| Reason::InvalidInput.because(format!("the input is wrong: {error}"));
            let work = serde_path_to_error::deserialize(input)
                .map(&handler)
                .map_err(wrong);
            async move {
                let output = work?
                    .await
                    .map_err(|error| Reason::ToolFailed.because(format!("{error:#}")))?;
                serde_json::to_value(output)
                    .map_err(|error| Reason::InvalidOutput.because(error.to_string()))
            }
            .boxed()
        };
        let declaration = Declaration::new(
            name.into(),
            description.into(),
            input_schema::<Input>(),
            Some(output.into()),
        );
        Self {
            declaration: Arc::new(declaration),
            terms: CallLimits::default(),
            handler: Arc::new(handler),
        }
    }

    /// For a schema that is known only at run time. The input is checked against it.
    pub fn with_schema<
        Error: Display,
        Work: Future<Output = Result<Value, Error>> + Send + 'static,
    >(
        name: impl Into<String>,
        description: impl Into<String>,
        input_schema: Value,
        handler: impl Fn(Value) -> Work + Send + Sync + 'static,
    ) -> Self {
        let tool = Self::new("", "", handler);
        Self {
            declaration: Arc::new(Declaration::new(
                name.into(),
                description.into(),
                input_schema,
                None,
            )),
            ..tool
        }
    }

    /// What a call names.
    pub fn name(&self) -> &str {
        &self.declaration.name
    }

    /// The most that a call can do.
    #[must_use]
    pub fn safety(mut self, safety: ToolSafety) -> Self {
        self.terms.safety = safety;
        self
    }

    /// Asks about every call, whatever the mode and the allow rules.
    #[must_use]
    pub fn requires_approval(mut self) -> Self {
        self.terms.requires_approval = true;
        self
    }

    /// How long a call may take. By default, a minute.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.terms.timeout = Some(timeout);
        self
    }

    /// Refuses more than `calls` in any span of `per`.
    #[must_use]
    pub fn rate_limit(mut self, calls: std::num::NonZeroUsize, per: Duration) -> Self {
        self.terms.pace = Some(Arc::new(RateLimiter::new(Rate {
            calls: calls.get(),
            per,
        })));
        self
    }

    /// Who may call it, whatever the builder's default is.
    #[must_use]
    pub fn exposure(mut self, exposure: ToolExposure) -> Self {
        self.terms.exposure = Some(exposure);
        self
    }

    /// Fails with what is wrong with its schema.
    pub fn into_custom(self) -> Result<Arc<Custom>, String> {
        if self.declaration.input["type"] != "object" {
            return Err("its input is not an object".into());
        }
        Ok(Arc::new(Custom {
            input: Some(Checker::new(&self.declaration.input)?),
            output: None,
            declaration: self.declaration,
            terms: self.terms,
            action: Box::new(self.handler),
        }))
    }
}

#[tonic::async_trait]
impl Action for Handler {
    fn place(&self) -> Place {
        Place::ThisProgram
    }

    async fn run(&self, input: &Value, _: &Context) -> Result<Answer, ActionError> {
        let work = std::panic::AssertUnwindSafe(async { self(input.clone()).await }).catch_unwind();
        let answer = Answer::from(
            work.await
                .map_err(|_| Reason::ToolFailed.because("the tool panicked"))??,
        );
        let text = answer
            .value
            .as_str()
            .map_or_else(|| answer.value.to_string(), str::to_owned);
        if text.len() > MAX_ANSWER {
            return Err(Reason::LimitExceeded
                .because("the answer is larger than 8 MiB")
                .hint("ask for less")
                .into());
        }
        Ok(Answer {
            text: Some(text),
            ..answer
        })
    }
}

/// Has tools that may come and go.
#[tonic::async_trait]
pub trait DynamicToolProvider: Send + Sync + 'static {
    /// Those that it has now. One whose name is taken is left out.
    async fn tools(&self) -> Result<Vec<FunctionTool>, Box<dyn std::error::Error + Send + Sync>>;

    /// If it gives a number, it is asked for its tools only when that has changed. Otherwise it is asked each time.
    fn revision(&self) -> Option<u64> {
        None
    }
}

/// A provider, and the tools of its last revision.
pub struct Dynamic(Arc<dyn DynamicToolProvider>, Mutex<(Option<u64>, Supply)>);

impl Dynamic {
    pub fn new(provider: Arc<dyn DynamicToolProvider>) -> Self {
        Self(provider, Mutex::default())
    }
}

#[tonic::async_trait]
impl Provider for Dynamic {
    async fn supply(&self, _: Option<&str>, _: &ProviderContext, supply: &mut Supply) {
        let (mut last, revision) = (self.1.lock().await, self.0.revision());
        if revision.is_none() || last.0 != revision {
            let tools = tokio::time::timeout(Duration::from_secs(30), self.0.tools()).await;
            let tools = match tools.unwrap_or_else(|late| Err(late.into())) {
                Ok(tools) => tools,
                Err(error) => {
                    return supply
                        .gaps
                        .push(Reason::Unavailable.because(format!("a provider failed: {error}")));
                }
            };
            *last = (revision, Supply::default());
            for tool in tools {
                let name = tool.name().to_owned();
                match tool.into_custom() {
                    Ok(tool) => last.1.tools.push(tool),
                    Err(problem) => last
                        .1
                        .gaps
                        .push(Reason::Setup.because(format!("{name} is left out: {problem}"))),
                }
            }
        }
        supply.tools.extend_from_slice(&last.1.tools);
        supply.gaps.extend_from_slice(&last.1.gaps);
    }
}
