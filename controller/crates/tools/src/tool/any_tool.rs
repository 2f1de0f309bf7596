//! Type erasure, so that the core can hold tools with different `Input` and `Plan` types in one list. The author of a
//! tool needs nothing here but [`AnyTool::new`].
//!
//! Each stage of a call is a value that the next stage consumes:
//!
//! ```text
//! AnyTool::parse -> ParsedCall::prepare -+-> PermittedCall::run
//!                                        +-> HeldCall::resolve -> PermittedCall::run
//!                                        +-> denied
//! ```
//!
//! A [`PermittedCall`] wraps the policy's [`Permit`], so there is no way to `run` without one.

use std::{sync::Arc, time::Duration};

use sandboxctl_host::secrets::Secrets;
use sandboxctl_policy::{Answer, Intent, PendingPlan, Permit, Ruling, Verdict};
use sandboxctl_sandbox::Spec;
use sandboxd_proto::{Failure, Result, controller::Question};

use super::{
    Context, CustomTool, Declaration, Output, Tool, ToolMetadata, ToolOutcome, ToolServices,
};

/// A [`Tool`] of any type.
#[derive(Clone)]
pub struct AnyTool {
    tool: Arc<dyn ErasedTool>,
    /// The same tool, if it is a custom one.
    custom: Option<Arc<CustomTool>>,
}

impl AnyTool {
    pub fn new(tool: impl Tool) -> Self {
        Self {
            tool: Arc::new(tool),
            custom: None,
        }
    }

    pub fn custom(tool: Arc<CustomTool>) -> Self {
        Self {
            tool: tool.clone(),
            custom: Some(tool),
        }
    }

    pub fn name(&self) -> &str {
        self.metadata().name
    }

    pub fn metadata(&self) -> ToolMetadata<'_> {
        self.tool.metadata()
    }

    pub fn declaration(&self, spec: &Spec) -> Arc<Declaration> {
        self.tool.declaration(spec)
    }

    pub fn check_setup(&self, spec: &Spec, services: &ToolServices) -> Result<()> {
        match &self.custom {
            Some(custom) => custom.action.check_setup(services),
            None => self.tool.check_setup(spec, &services.secrets),
        }
    }

    /// Parses and validates the arguments, and says what the call would do. Has no effects.
    pub fn parse(&self, arguments: &str, spec: &Spec) -> Result<(Box<dyn ParsedCall>, Intent)> {
        self.tool.clone().parse(arguments, spec)
    }

    /// Like [`parse`](Self::parse), for a call that will not be made.
    pub fn intent(&self, arguments: &str, spec: &Spec) -> Result<Intent> {
        let (_, intent) = self.parse(arguments, spec)?;
        Ok(intent)
    }
}

/// A call whose input is valid.
#[tonic::async_trait]
pub trait ParsedCall: Send {
    /// Applies the policy's ruling. The tool's `prepare` runs only if the ruling does not deny the call.
    async fn prepare(
        self: Box<Self>,
        ruling: &mut Ruling,
        intent: &mut Intent,
        context: &Context,
    ) -> Result<PreparedCall>;
}

pub enum PreparedCall {
    Permitted(Box<dyn PermittedCall>),
    NeedsApproval(Box<dyn HeldCall>),
    Denied(Failure),
}

/// A call that waits for an operator.
#[tonic::async_trait]
pub trait HeldCall: Send {
    async fn preview(&mut self, context: &Context) -> Result<String>;

    async fn patch(&mut self) -> Result<String>;

    fn questions(&mut self) -> Vec<Question>;

    /// Fails unless the answer is an approval.
    fn resolve(self: Box<Self>, answer: Answer) -> Result<Box<dyn PermittedCall>>;
}

/// A call that may run.
#[tonic::async_trait]
pub trait PermittedCall: Send {
    /// Whether an operator allowed the call, rather than the policy.
    fn was_approved(&self) -> bool;

    fn run_timeout(&self) -> Duration;

    async fn run(self: Box<Self>, context: &Context, output: &mut Output) -> Result<ToolOutcome>;
}

/// The object-safe part of [`Tool`].
trait ErasedTool: Send + Sync {
    fn metadata(&self) -> ToolMetadata<'_>;

    fn declaration(&self, spec: &Spec) -> Arc<Declaration>;

    fn check_setup(&self, spec: &Spec, secrets: &Secrets) -> Result<()>;

    fn parse(
        self: Arc<Self>,
        arguments: &str,
        spec: &Spec,
    ) -> Result<(Box<dyn ParsedCall>, Intent)>;
}

/// A tool, with the state of one call: its input, its held plan or its permit.
struct Adapter<T, State> {
    tool: Arc<T>,
    state: State,
}

impl<T, State> Adapter<T, State> {
    fn boxed(tool: Arc<T>, state: State) -> Box<Self> {
        Box::new(Self { tool, state })
    }
}

impl<T: Tool> ErasedTool for T {
    fn metadata(&self) -> ToolMetadata<'_> {
        Tool::metadata(self)
    }

    fn declaration(&self, spec: &Spec) -> Arc<Declaration> {
        Tool::declaration(self, spec)
    }

    fn check_setup(&self, spec: &Spec, secrets: &Secrets) -> Result<()> {
        Tool::check_setup(self, spec, secrets)
    }

    fn parse(
        self: Arc<Self>,
        arguments: &str,
        spec: &Spec,
    ) -> Result<(Box<dyn ParsedCall>, Intent)> {
        let input = Tool::parse(&*self, arguments)?;
        let intent = self.intent(&input, spec)?;
        Ok((Adapter::boxed(self, input), intent))
    }
}

#[tonic::async_trait]
impl<T: Tool> ParsedCall for Adapter<T, T::Input> {
    async fn prepare(
        self: Box<Self>,
        ruling: &mut Ruling,
        intent: &mut Intent,
        context: &Context,
    ) -> Result<PreparedCall> {
        let Self { tool, state: input } = *self;
        let prepare = async { tool.prepare(input, intent, context).await };
        let verdict = ruling
            .prepare(
                prepare,
                |plan| tool.further_rulings(plan),
                |plan| tool.is_already_done(plan),
            )
            .await?;
        Ok(match verdict {
            Verdict::Allow(permit) => PreparedCall::Permitted(Adapter::boxed(tool, permit)),
            Verdict::Ask(held) => PreparedCall::NeedsApproval(Adapter::boxed(tool, held)),
            Verdict::Deny(failure) => PreparedCall::Denied(failure),
        })
    }
}

#[tonic::async_trait]
impl<T: Tool> HeldCall for Adapter<T, PendingPlan<T::Plan>> {
    async fn preview(&mut self, context: &Context) -> Result<String> {
        self.tool.preview(self.state.plan_mut(), context).await
    }

    async fn patch(&mut self) -> Result<String> {
        self.tool.patch(self.state.plan_mut()).await
    }

    fn questions(&mut self) -> Vec<Question> {
        self.tool.questions(self.state.plan_mut())
    }

    fn resolve(self: Box<Self>, answer: Answer) -> Result<Box<dyn PermittedCall>> {
        let permit = self.state.into_permit(answer)?;
        Ok(Adapter::boxed(self.tool, permit))
    }
}

#[tonic::async_trait]
impl<T: Tool> PermittedCall for Adapter<T, Permit<T::Plan>> {
    fn was_approved(&self) -> bool {
        self.state.was_approved()
    }

    fn run_timeout(&self) -> Duration {
        self.tool.run_timeout(self.state.plan())
    }

    async fn run(self: Box<Self>, context: &Context, output: &mut Output) -> Result<ToolOutcome> {
        let Self {
            tool,
            state: permit,
        } = *self;
        tool.run(permit, context, output).await
    }
}
