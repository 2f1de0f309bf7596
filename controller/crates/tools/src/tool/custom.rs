//! A user's own tool: declared in `config.toml`, written in Rust, or from a provider such as an MCP server.
//!
//! The tool's [`Action`] does the work. [`CustomTool`] adds what all kinds share: validation of the input and the output,
//! the timeout, retries and the rate limit.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sandboxctl_config::{Activity, ToolExposure, ToolSafety};
use sandboxctl_policy::{Effect, Intent, Permit, Subject};
use sandboxctl_sandbox::{Clock, Spec, with_timeout};
use sandboxd_proto::{Failure, Reason, Result, controller::Image};
use serde_json::{Value, json};

use super::{
    Context, Declaration, Output, RateLimiter, Safety, SchemaValidator, Tool, ToolMetadata,
    ToolOutcome, ToolServices, check_image,
    coerce::coerce,
    count,
    schema::{InputProblem, invalid_input, is_nullable, parse_object},
    untrusted,
};

/// The largest output of an action, in bytes.
pub const MAX_ANSWER: usize = 8 << 20;
const DEFAULT_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(250);
/// If a service asks for a longer delay, the call is not retried.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);

pub struct CustomTool {
    pub declaration: Arc<Declaration>,
    pub limits: CallLimits,
    /// A provider's schemas are not trusted enough to be evaluated on the host, so its tools have no validators.
    pub(crate) input: Option<SchemaValidator>,
    pub(crate) output: Option<SchemaValidator>,
    pub(crate) action: Box<dyn Action>,
}

/// How a tool may be called.
#[derive(Clone, Default)]
pub struct CallLimits {
    pub safety: ToolSafety,
    pub requires_approval: bool,
    /// The timeout of each attempt.
    pub timeout: Option<Duration>,
    pub retries: u8,
    pub rate_limiter: Option<Arc<RateLimiter>>,
    pub activity: Option<Activity>,
    pub exposure: Option<ToolExposure>,
}

/// Where an action runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Location {
    /// An outside service. Its output is untrusted, and its input must hold no secret.
    Remote,
    Sandbox,
    /// The library user's own program.
    InProcess,
}

/// What differs between the types of [`CustomTool`], which adds validation, limits and retries.
#[tonic::async_trait]
pub(crate) trait Action: Send + Sync {
    fn location(&self) -> Location;

    fn needs_sandbox(&self) -> bool {
        self.location() == Location::Sandbox
    }

    /// What a call would do, if there is more to say than its input. Must not run, resolve or connect to anything.
    fn describe(&self, _input: &Value) -> Result<Option<String>> {
        Ok(None)
    }

    /// Like [`Tool::check_setup`]. A declared tool may need more than the caller's secrets, such as those of its owner.
    fn check_setup(&self, _services: &ToolServices) -> Result<()> {
        Ok(())
    }

    /// Makes one attempt.
    async fn run(&self, input: &Value, context: &Context) -> Result<ActionOutput, ActionError>;
}

#[derive(Default)]
pub(crate) struct ActionOutput {
    pub value: Value,
    /// What the model reads. By default, the value.
    pub text: Option<String>,
    pub http_status: Option<u16>,
    pub images: Vec<Image>,
}

impl From<Value> for ActionOutput {
    fn from(value: Value) -> Self {
        Self {
            value,
            ..Self::default()
        }
    }
}

/// A string as it is, and any other value as JSON.
pub(super) fn value_to_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

pub(crate) struct ActionError {
    pub failure: Failure,
    /// The attempt certainly had no effect, so it is safe to retry.
    pub is_harmless: bool,
    /// The change may have been made, whatever the failure's reason is.
    pub may_have_acted: bool,
    /// How long the service asks to wait before a retry.
    pub retry_delay: Option<Duration>,
    /// What the tool itself printed or replied.
    pub tool_output: String,
}

impl ActionError {
    pub(crate) fn harmless(failure: Failure) -> Self {
        Self {
            is_harmless: true,
            ..failure.into()
        }
    }
}

impl From<Failure> for ActionError {
    fn from(failure: Failure) -> Self {
        Self {
            failure,
            is_harmless: false,
            may_have_acted: false,
            retry_delay: None,
            tool_output: String::new(),
        }
    }
}

impl Tool for CustomTool {
    type Input = Value;
    type Plan = Value;

    fn metadata(&self) -> ToolMetadata<'_> {
        let safety = match self.limits.safety {
            ToolSafety::Read => Safety::Read,
            ToolSafety::Write => Safety::Change,
            ToolSafety::Destructive => Safety::Destroy,
        };
        ToolMetadata {
            outward: self.action.location() != Location::Sandbox,
            requires_approval: self.limits.requires_approval,
            activity: self.limits.activity,
            exposure: self.limits.exposure,
            ..ToolMetadata::new(
                &self.declaration.name,
                &self.declaration.description,
                safety,
            )
        }
    }

    fn declaration(&self, _: &Spec) -> Arc<Declaration> {
        self.declaration.clone()
    }

    fn parse(&self, arguments: &str) -> Result<Value> {
        let invalid = |problem: InputProblem| {
            invalid_input(&self.declaration.name, &self.declaration.input, &problem)
        };
        let mut input = parse_object(arguments).map_err(invalid)?;
        self.fill_absent_fields(&mut input, arguments);
        if let Some(validator) = &self.input
            && validator.validate(&input).is_ok()
        {
            return Ok(input);
        }
        coerce(&mut input, &self.declaration.input);
        self.fill_absent_fields(&mut input, arguments);
        if let Some(validator) = &self.input {
            validator.validate(&input).map_err(invalid)?;
        }
        Ok(input)
    }

    fn intent(&self, input: &Value, _: &Spec) -> Result<Intent> {
        let description = self.action.describe(input)?;
        let effect = match (self.limits.safety, self.action.location()) {
            (ToolSafety::Read, _) => Effect::Read,
            (_, Location::Sandbox) => Effect::Execute,
            _ => Effect::Remote,
        };
        Ok(Intent {
            effect,
            subject: Subject::None,
            summary: description.unwrap_or_else(|| input.to_string()),
        })
    }

    async fn prepare(&self, input: Value, _: &mut Intent, context: &Context) -> Result<Value> {
        if self.action.location() != Location::InProcess {
            context.refuse_secrets(&input.to_string())?;
        }
        Ok(input)
    }

    async fn preview(&self, input: &mut Value, _: &Context) -> Result<String> {
        let description = self.action.describe(input)?;
        Ok(description.unwrap_or_else(|| format!("{input:#}")))
    }

    /// Long enough for every attempt, and the delays between them.
    fn run_timeout(&self, _: &Value) -> Duration {
        self.attempt_timeout()
            .saturating_add(MAX_RETRY_DELAY)
            .saturating_mul(u32::from(self.limits.retries) + 1)
    }

    async fn run(
        &self,
        permit: Permit<Value>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let ActionOutput {
            value,
            text,
            http_status,
            images,
        } = match self.run_with_retries(permit.plan(), context).await {
            Ok(action_output) => action_output,
            Err(error) => {
                self.write_text(&error.tool_output, output)?;
                return Err(self.classify_error(error));
            }
        };
        let text = text.unwrap_or_else(|| value_to_text(&value));
        self.write_text(&text, output)?;
        self.validate_output(&value)?;
        let images = acceptable_images(images, output);

        let mut outcome = "done".to_owned();
        let mut data = json!({"result": value});
        if let Some(status) = http_status {
            outcome = format!("HTTP {status}");
            data["status"] = status.into();
        }
        if text.is_empty() && images.is_empty() {
            output.note(format!("[no content; {outcome}]"));
        } else if text.is_empty() {
            output.note(format!(
                "[{}]",
                count(images.len() as u64, "image", "images")
            ));
        }
        Ok(ToolOutcome {
            images,
            ..ToolOutcome::new(outcome, data)
        })
    }
}

impl CustomTool {
    /// Parsing drops every `null`. This restores it in the fields that accept it, and gives other absent fields their
    /// defaults. A provider applies its own defaults.
    fn fill_absent_fields(&self, input: &mut Value, arguments: &str) {
        for (name, field) in self.declaration.input_fields() {
            if input.get(name).is_some() {
                continue;
            }
            if is_nullable(field) && was_given_as_null(arguments, name) {
                input[name] = Value::Null;
            } else if self.input.is_some() && !field["default"].is_null() {
                input[name] = field["default"].clone();
            }
        }
    }

    fn validate_output(&self, value: &Value) -> Result<()> {
        let Some(validator) = &self.output else {
            return Ok(());
        };
        validator.validate(value).map_err(|problem| {
            Reason::InvalidOutput
                .because(format!(
                    "the tool ran, but its answer does not fit its output schema: {}",
                    problem.message
                ))
                .hint("do not rely on the answer; the operator must fix the tool or its schema")
        })
    }

    /// Writes the action's text, marked as untrusted if it comes from outside.
    fn write_text(&self, text: &str, output: &mut Output) -> Result<()> {
        if self.action.location() == Location::Remote && !text.is_empty() {
            output.push(&untrusted(text)?);
        } else {
            output.push(text);
        }
        Ok(())
    }

    async fn run_with_retries(
        &self,
        input: &Value,
        context: &Context,
    ) -> Result<ActionOutput, ActionError> {
        self.check_rate_limit().map_err(ActionError::harmless)?;
        let mut retries = 0;
        loop {
            let error = match self.attempt(input, context).await {
                Ok(action_output) => return Ok(action_output),
                Err(error) => error,
            };
            let Some(delay) = self.delay_before_retry(&error, retries) else {
                return Err(error);
            };
            tokio::time::sleep(delay).await;
            if self.check_rate_limit().is_err() {
                return Err(error);
            }
            retries += 1;
        }
    }

    async fn attempt(&self, input: &Value, context: &Context) -> Result<ActionOutput, ActionError> {
        let timeout = self.attempt_timeout();
        let clock = match self.action.location() {
            Location::Sandbox => Clock::Sandbox(&context.sandbox),
            Location::Remote | Location::InProcess => Clock::Real,
        };
        let timed_out = || {
            Reason::TimedOut
                .because(format!(
                    "no answer came in {}",
                    humantime::format_duration(timeout)
                ))
                .hint("try again, or have the operator raise the tool's timeout")
                .into()
        };
        with_timeout(clock, timeout, self.action.run(input, context), timed_out).await
    }

    fn attempt_timeout(&self) -> Duration {
        self.limits.timeout.unwrap_or(DEFAULT_ATTEMPT_TIMEOUT)
    }

    fn check_rate_limit(&self) -> Result<()> {
        match &self.limits.rate_limiter {
            Some(limiter) => limiter.admit(Instant::now()),
            None => Ok(()),
        }
    }

    /// `None` if the call must not be retried. A retry is safe only if the tool just reads, or the attempt had no effect.
    fn delay_before_retry(&self, error: &ActionError, retries: u8) -> Option<Duration> {
        let is_safe = error.is_harmless || self.limits.safety == ToolSafety::Read;
        if retries == self.limits.retries || !is_safe || !error.failure.reason.retryable() {
            return None;
        }
        match error.retry_delay {
            Some(requested) if requested > MAX_RETRY_DELAY => None,
            Some(requested) => Some(requested),
            None => Some((FIRST_RETRY_DELAY * (1 << retries.min(10))).min(MAX_RETRY_DELAY)),
        }
    }

    /// Reports an interrupted change as `OutcomeUnknown`, so that the caller does not take it as safe to retry.
    fn classify_error(&self, error: ActionError) -> Failure {
        let was_interrupted = !error.is_harmless
            && matches!(
                error.failure.reason,
                Reason::TimedOut | Reason::Unavailable | Reason::LimitExceeded
            );
        if (error.may_have_acted || was_interrupted) && self.limits.safety != ToolSafety::Read {
            return Reason::OutcomeUnknown
                .because(format!(
                    "{}, and the call may have taken effect",
                    error.failure.message
                ))
                .hint("check what was done before you repeat it");
        }
        error.failure
    }
}

/// Leaves out the images that model APIs would refuse, and labels the rest by their content.
fn acceptable_images(images: Vec<Image>, output: &mut Output) -> Vec<Image> {
    let mut accepted = Vec::new();
    let mut problems = Vec::new();
    for image in images {
        match check_image(&image.data) {
            Ok(media_type) => accepted.push(Image {
                media_type: media_type.into(),
                ..image
            }),
            Err(problem) => problems.push(problem),
        }
    }
    match problems.as_slice() {
        [] => {}
        [problem] => output.note(format!("[An image is left out: {problem}]")),
        [first, ..] => output.note(format!(
            "[{} images are left out. As for the first, {first}]",
            problems.len()
        )),
    }
    accepted
}

fn was_given_as_null(arguments: &str, field: &str) -> bool {
    serde_json::from_str::<Value>(arguments)
        .is_ok_and(|given| given.get(field) == Some(&Value::Null))
}
