//! A user's own tool: declared, written in Rust, or a provider's.
//!
//! Its [`Action`] does the work. All else is the same for each kind, and is here: the checks of input and output, the
//! timeout, retries and the rate limit.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sandboxctl_config::{Activity, ToolExposure, ToolSafety};
use sandboxctl_policy::{Effect, Intent, Permit, Subject};
use sandboxd_proto::{Failure, Reason, Result, controller::Image};
use serde_json::{Value, json};

use super::{
    Checker, Context, Declaration, Output, ProviderContext, RateLimiter, Safety, ToolOutcome,
    parse_object, schema::wrong_input, untrusted,
};

pub const MAX_ANSWER: usize = 8 << 20;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A service that asks for more is not waited for.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Custom {
    pub declaration: Arc<Declaration>,
    pub terms: CallLimits,
    /// A provider's schemas are not trusted enough to be run on the host, so its tools have neither.
    pub input: Option<Checker>,
    pub output: Option<Checker>,
    pub action: Box<dyn Action>,
}

/// How a tool may be called.
#[derive(Clone, Default)]
pub struct CallLimits {
    pub safety: ToolSafety,
    pub requires_approval: bool,
    /// For each try.
    pub timeout: Option<Duration>,
    pub retries: u8,
    pub pace: Option<Arc<RateLimiter>>,
    pub activity: Option<Activity>,
    pub exposure: Option<ToolExposure>,
}

/// Where an action happens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// So what it brings is untrusted, and no secret may go along.
    Outside,
    Sandbox,
    ThisProgram,
}

#[tonic::async_trait]
pub trait Action: Send + Sync {
    fn place(&self) -> Place;

    fn needs_sandbox(&self) -> bool {
        self.place() == Place::Sandbox
    }

    /// What a call would do, if there is more to say than its input. It runs, resolves and dials nothing.
    fn describe(&self, _input: &Value) -> Result<Option<String>> {
        Ok(None)
    }

    /// What must be set up before any call can work.
    fn needs(&self, _means: &ProviderContext) -> Result<()> {
        Ok(())
    }

    async fn run(&self, input: &Value, context: &Context) -> Result<Answer, ActionError>;
}

#[derive(Default)]
pub struct Answer {
    pub value: Value,
    /// What the model reads, if not the value.
    pub text: Option<String>,
    pub http_status: Option<u16>,
    pub images: Vec<Image>,
}

impl From<Value> for Answer {
    fn from(value: Value) -> Self {
        Self {
            value,
            ..Self::default()
        }
    }
}

pub struct ActionError {
    pub failure: Failure,
    /// It is certain that nothing was done.
    pub is_harmless: bool,
    /// Whatever the failure is, the change may be made.
    pub may_have_acted: bool,
    /// How long the service asks to be left alone.
    pub pause: Option<Duration>,
    /// The tool's own words.
    pub said: String,
}

impl ActionError {
    pub fn harmless(failure: Failure) -> Self {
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
            pause: None,
            said: String::new(),
        }
    }
}

/// Has tools that may change while a sandbox lives.
#[tonic::async_trait]
pub trait Provider: Send + Sync {
    /// Adds those that it has now. Where only one is `wanted`, it may leave out the others.
    async fn supply(&self, wanted: Option<&str>, means: &ProviderContext, supply: &mut Supply);
}

#[derive(Default)]
pub struct Supply {
    pub tools: Vec<Arc<Custom>>,
    /// Why there are not more.
    pub gaps: Vec<Failure>,
    /// Some are known only once a sandbox runs.
    pub needs_sandbox: bool,
}

impl Custom {
    pub fn safety(&self) -> Safety {
        match self.terms.safety {
            ToolSafety::Read => Safety::Read,
            ToolSafety::Write => Safety::Change,
            ToolSafety::Destructive => Safety::Destroy,
        }
    }

    /// The input with its defaults filled in, and what the call would do.
    pub fn read(&self, arguments: &str) -> Result<(Value, Intent)> {
        let Declaration {
            name,
            input: schema,
            ..
        } = &*self.declaration;
        let mut input =
            parse_object(arguments).map_err(|problem| wrong_input(name, schema, &problem))?;
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let allows_null = |kinds: &Vec<Value>| {
                kinds
                    .iter()
                    .any(|kind| kind == "null" || kind["type"] == "null")
            };
            let is_nullable = field["type"]
                .as_array()
                .or(field["anyOf"].as_array())
                .is_some_and(allows_null);
            // `null` counts as absent, unless the field takes it.
            let was_null = || {
                serde_json::from_str::<Value>(arguments)
                    .is_ok_and(|given| given.get(name) == Some(&Value::Null))
            };
            let null =
                (is_nullable && input.get(name).is_none() && was_null()).then_some(&Value::Null);
            let default = field
                .get("default")
                .filter(|default| !default.is_null() && self.input.is_some());
            if let Some(default) = null.or(default).filter(|_| input.get(name).is_none()) {
                input[name] = default.clone();
            }
        }
        if let Some(problem) = self
            .input
            .as_ref()
            .and_then(|checker| checker.problem(&input))
        {
            return Err(wrong_input(name, schema, &problem));
        }
        let summary = self
            .action
            .describe(&input)?
            .unwrap_or_else(|| input.to_string());
        let effect = match (self.terms.safety, self.action.place()) {
            (ToolSafety::Read, _) => Effect::Read,
            (_, Place::Sandbox) => Effect::Execute,
            _ => Effect::Remote,
        };
        Ok((
            input,
            Intent {
                effect,
                subject: Subject::None,
                summary,
            },
        ))
    }

    pub fn preview(&self, input: &Value) -> Result<String> {
        Ok(self
            .action
            .describe(input)?
            .unwrap_or_else(|| format!("{input:#}")))
    }

    /// All its tries are over by then.
    pub fn deadline(&self) -> Duration {
        self.timeout()
            .saturating_add(LONGEST_PAUSE)
            .saturating_mul(u32::from(self.terms.retries) + 1)
    }

    fn timeout(&self) -> Duration {
        self.terms.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    pub async fn run(
        &self,
        permit: Permit<Value>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let mut show = |text: &str| {
            let is_outside = self.action.place() == Place::Outside && !text.is_empty();
            output.push(&if is_outside {
                untrusted(text)?
            } else {
                text.into()
            });
            Ok::<_, Failure>(())
        };
        let Answer {
            value,
            text,
            http_status,
            images,
        } = match self.persist(permit.plan(), context).await {
            Ok(answer) => answer,
            Err(action_error) => {
                return show(&action_error.said).and(Err(self.qualify(action_error)));
            }
        };
        let text = text.unwrap_or_else(|| {
            value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned)
        });
        show(&text)?;
        if let Some(problem) = self
            .output
            .as_ref()
            .and_then(|checker| checker.problem(&value))
        {
            return Err(Reason::InvalidOutput
                .because(format!(
                    "the tool ran, but its answer does not fit its output schema: {problem}"
                ))
                .hint("do not rely on the answer; the operator must mend the tool or its schema"));
        }
        let outcome = http_status.map_or("done".into(), |status| format!("HTTP {status}"));
        if text.is_empty() {
            output.note(if images.is_empty() {
                format!("[no content; {outcome}]")
            } else {
                format!("[{}]", super::count(images.len() as u64, "image", "images"))
            });
        }
        let mut data = json!({"result": value});
        if let Some(status) = http_status {
            data["status"] = status.into();
        }
        Ok(ToolOutcome {
            images,
            ..ToolOutcome::new(outcome, data)
        })
    }

    /// Tries again only where that is safe: for a tool that reads, or a request that never left.
    async fn persist(&self, input: &Value, context: &Context) -> Result<Answer, ActionError> {
        let admit = || {
            self.terms
                .pace
                .iter()
                .try_for_each(|pace| pace.admit(Instant::now()))
        };
        admit().map_err(ActionError::harmless)?;
        let mut tries = 0;
        loop {
            let late = || {
                let failure = Reason::TimedOut.because(format!(
                    "no answer came in {}",
                    humantime::format_duration(self.timeout())
                ));
                Err(failure
                    .hint("try again, or have the operator raise the tool's timeout")
                    .into())
            };
            let attempt = self.action.run(input, context);
            let outcome = if self.action.place() == Place::Sandbox {
                context.sandbox.clock.timeout(self.timeout(), attempt).await
            } else {
                tokio::time::timeout(self.timeout(), attempt).await.ok()
            };
            let action_error = match outcome.unwrap_or_else(late) {
                Ok(answer) => return Ok(answer),
                Err(action_error) => action_error,
            };
            let is_safe = action_error.is_harmless || self.terms.safety == ToolSafety::Read;
            let pause = action_error
                .pause
                .unwrap_or((FIRST_PAUSE * (1 << tries.min(10))).min(LONGEST_PAUSE));
            if tries == self.terms.retries
                || !is_safe
                || !action_error.failure.reason.retryable()
                || pause > LONGEST_PAUSE
            {
                return Err(action_error);
            }
            tokio::time::sleep(pause).await;
            if admit().is_err() {
                return Err(action_error);
            }
            tries += 1;
        }
    }

    /// A change that was cut off must not be reported as safe to try again.
    fn qualify(
        &self,
        ActionError {
            failure,
            is_harmless,
            may_have_acted,
            ..
        }: ActionError,
    ) -> Failure {
        let was_cut_off = !is_harmless
            && matches!(
                failure.reason,
                Reason::TimedOut | Reason::Unavailable | Reason::LimitExceeded
            );
        if (may_have_acted || was_cut_off) && self.terms.safety != ToolSafety::Read {
            return Reason::OutcomeUnknown
                .because(format!(
                    "{}, and the call may have taken effect",
                    failure.message
                ))
                .hint("check what was done before you repeat it");
        }
        failure
    }
}
