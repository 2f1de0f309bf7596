//! Tools that are written in Rust.

use std::{fmt::Display, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use sandboxctl_config::{Rate, ToolExposure, ToolSafety};
use sandboxd_proto::{Reason, Result};
use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    Action, ActionError, ActionOutput, CallLimits, Context, CustomTool, Declaration, Location,
    MAX_ANSWER, RateLimiter, SchemaValidator, custom::value_to_text, mebibytes,
    schema::input_schema,
};

type Handler = Arc<dyn Fn(Value) -> BoxFuture<'static, Result<Value>> + Send + Sync>;

/// A tool that runs in your own program. The `#[tool]` attribute makes one from a function.
///
/// The tool's safety is [`ToolSafety::Write`] unless you set another, so it asks for approval in the default mode.
#[derive(Clone)]
pub struct FunctionTool {
    declaration: Arc<Declaration>,
    limits: CallLimits,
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
        let mut settings = schemars::generate::SchemaSettings::draft2020_12().for_serialize();
        settings.meta_schema = None;
        let output = settings.into_generator().into_root_schema_for::<Output>();
        let handler = move |input| {
            let work = match serde_path_to_error::deserialize(input) {
                Ok(input) => Ok(handler(input)),
                Err(error) => {
                    Err(Reason::InvalidInput.because(format!("the input is wrong: {error}")))
                }
            };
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
            limits: CallLimits::default(),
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

    /// The name by which the tool is called.
    pub fn name(&self) -> &str {
        &self.declaration.name
    }

    /// The most that a call can do.
    #[must_use]
    pub fn safety(mut self, safety: ToolSafety) -> Self {
        self.limits.safety = safety;
        self
    }

    /// Asks about every call, whatever the mode and the allow rules.
    #[must_use]
    pub fn requires_approval(mut self) -> Self {
        self.limits.requires_approval = true;
        self
    }

    /// How long a call may take. By default, a minute.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.limits.timeout = Some(timeout);
        self
    }

    /// Refuses more than `calls` in any span of `per`.
    #[must_use]
    pub fn rate_limit(mut self, calls: std::num::NonZeroUsize, per: Duration) -> Self {
        self.limits.rate_limiter = Some(Arc::new(RateLimiter::new(Rate {
            calls: calls.get(),
            per,
        })));
        self
    }

    /// Who may call it, whatever the builder's default is.
    #[must_use]
    pub fn exposure(mut self, exposure: ToolExposure) -> Self {
        self.limits.exposure = Some(exposure);
        self
    }

    /// The error says what is wrong with the input schema.
    #[doc(hidden)]
    pub fn into_custom(self) -> Result<Arc<CustomTool>, String> {
        if self.declaration.input["type"] != "object" {
            return Err("its input is not an object".into());
        }
        Ok(Arc::new(CustomTool {
            input: Some(SchemaValidator::new(&self.declaration.input)?),
            output: None,
            declaration: self.declaration,
            limits: self.limits,
            action: Box::new(self.handler),
        }))
    }
}

#[tonic::async_trait]
impl Action for Handler {
    fn location(&self) -> Location {
        Location::InProcess
    }

    async fn run(&self, input: &Value, _: &Context) -> Result<ActionOutput, ActionError> {
        let work = AssertUnwindSafe(async { self(input.clone()).await });
        let value = match work.catch_unwind().await {
            Ok(result) => result?,
            Err(_) => return Err(Reason::ToolFailed.because("the tool panicked").into()),
        };
        let text = value_to_text(&value);
        if text.len() > MAX_ANSWER {
            return Err(Reason::LimitExceeded
                .because(format!(
                    "the answer is larger than {}",
                    mebibytes(MAX_ANSWER as u64)
                ))
                .hint("ask for less")
                .into());
        }
        Ok(ActionOutput {
            text: Some(text),
            ..value.into()
        })
    }
}
