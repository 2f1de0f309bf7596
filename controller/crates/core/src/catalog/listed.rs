//! One shape for the built-in tools and for users' own.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::BoxFuture;
use sandboxctl_config::{Activity, ToolExposure};
use sandboxctl_host::lock;
use sandboxctl_policy::{Intent, Permit, Ruling};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    tool,
    tool::{
        Context, Custom, DEADLINE, Declaration, MAX_SHOWN, Output, Place, ProviderContext, Safety,
        Tool, ToolOutcome,
    },
};
use sandboxd_proto::{Result, controller::Question};
use serde_json::Value;

use super::Call;

/// A tool without its types.
pub(super) trait Listed: Send + Sync {
    fn name(&self) -> &str;
    fn conduct(&self) -> ToolMetadata;
    fn declaration(&self, spec: &Spec) -> Arc<Declaration>;
    fn needs(&self, spec: &Spec, means: &ProviderContext) -> Result<()>;
    fn intent(&self, arguments: &str, spec: &Spec) -> Result<Intent>;
    fn call<'a>(
        &'a self,
        call: &'a mut Call<'_>,
        output: &'a mut Output,
    ) -> BoxFuture<'a, Result<ToolOutcome>>;
}

/// What the call path takes a tool through.
pub(super) trait Steps: Listed {
    type Input: Send;
    type Plan: Send;

    fn read(&self, arguments: &str, spec: &Spec) -> Result<(Self::Input, Intent)>;
    fn prepare(
        &self,
        input: Self::Input,
        intent: &mut Intent,
        context: &Context,
    ) -> impl Future<Output = Result<Self::Plan>> + Send;
    fn preview(
        &self,
        plan: &mut Self::Plan,
        context: &Context,
    ) -> impl Future<Output = Result<String>> + Send;
    fn questions(&self, _plan: &Self::Plan) -> Vec<Question> {
        Vec::new()
    }
    fn deadline(&self, plan: &Self::Plan) -> Duration;
    fn run(
        &self,
        permit: Permit<Self::Plan>,
        context: &Context,
        output: &mut Output,
    ) -> impl Future<Output = Result<ToolOutcome>> + Send;
}

#[derive(Clone, Copy)]
pub(super) struct ToolMetadata {
    pub safety: Safety,
    /// It may reach beyond the sandbox.
    pub outward: bool,
    pub shown: usize,
    pub patience: Duration,
    pub requires_approval: bool,
    pub activity: Option<Activity>,
    pub exposure: Option<ToolExposure>,
}

impl ToolMetadata {
    /// Adds the tool's own demands to what policy has ruled.
    pub(super) fn tighten(self, mut ruling: Ruling) -> Ruling {
        if self.safety == Safety::Destroy {
            ruling.narrowest =
                Err("the tool is destructive, so only the profile's own rules can allow it".into());
        }
        if self.requires_approval {
            ruling.insist();
        }
        ruling
    }
}

/// One of the product's own tools.
pub(super) struct BuiltIn<T>(pub T);

impl<T: Tool> Listed for BuiltIn<T> {
    fn name(&self) -> &str {
        T::NAME
    }

    fn conduct(&self) -> ToolMetadata {
        ToolMetadata {
            safety: T::SAFETY,
            outward: T::OUTWARD || matches!(T::SAFETY, Safety::Execute | Safety::Publish),
            shown: T::SHOWN,
            patience: T::TIMEOUT,
            requires_approval: T::ASKS,
            activity: None,
            exposure: None,
        }
    }

    fn declaration(&self, spec: &Spec) -> Arc<Declaration> {
        static PLAIN: Mutex<BTreeMap<&str, Arc<Declaration>>> = Mutex::new(BTreeMap::new());
        let with = |details: &str| {
            Arc::new(Declaration::new(
                T::NAME.into(),
                [T::DESCRIPTION, details].concat(),
                tool::input_schema::<T::Input>(),
                None,
            ))
        };
        match T::details(spec).as_str() {
            "" => lock(&PLAIN)
                .entry(T::NAME)
                .or_insert_with(|| with(""))
                .clone(),
            details => with(details),
        }
    }

    fn needs(&self, spec: &Spec, means: &ProviderContext) -> Result<()> {
        T::needs(spec, &means.secrets)
    }

    fn intent(&self, arguments: &str, spec: &Spec) -> Result<Intent> {
        Ok(self.read(arguments, spec)?.1)
    }

    fn call<'a>(
        &'a self,
        call: &'a mut Call<'_>,
        output: &'a mut Output,
    ) -> BoxFuture<'a, Result<ToolOutcome>> {
        Box::pin(call.steps(self, output))
    }
}

impl<T: Tool> Steps for BuiltIn<T> {
    type Input = T::Input;
    type Plan = T::Plan;

    fn read(&self, arguments: &str, spec: &Spec) -> Result<(T::Input, Intent)> {
        let input = tool::parse_input(T::NAME, arguments)?;
        T::intent(&input, spec).map(|intent| (input, intent))
    }

    async fn prepare(
        &self,
        input: T::Input,
        intent: &mut Intent,
        context: &Context,
    ) -> Result<T::Plan> {
        Tool::prepare(&self.0, input, intent, context).await
    }

    async fn preview(&self, plan: &mut T::Plan, context: &Context) -> Result<String> {
        Tool::preview(&self.0, plan, context).await
    }

    fn questions(&self, plan: &T::Plan) -> Vec<Question> {
        T::questions(plan)
    }

    fn deadline(&self, plan: &T::Plan) -> Duration {
        T::deadline(plan)
    }

    async fn run(
        &self,
        permit: Permit<T::Plan>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        Tool::run(&self.0, permit, context, output).await
    }
}

impl Listed for Custom {
    fn name(&self) -> &str {
        &self.declaration.name
    }

    fn conduct(&self) -> ToolMetadata {
        ToolMetadata {
            safety: self.safety(),
            outward: self.action.place() != Place::Sandbox,
            shown: MAX_SHOWN,
            patience: DEADLINE,
            requires_approval: self.terms.requires_approval,
            activity: self.terms.activity,
            exposure: self.terms.exposure,
        }
    }

    fn declaration(&self, _: &Spec) -> Arc<Declaration> {
        self.declaration.clone()
    }

    fn needs(&self, _: &Spec, means: &ProviderContext) -> Result<()> {
        self.action.needs(means)
    }

    fn intent(&self, arguments: &str, _: &Spec) -> Result<Intent> {
        Ok(Custom::read(self, arguments)?.1)
    }

    fn call<'a>(
        &'a self,
        call: &'a mut Call<'_>,
        output: &'a mut Output,
    ) -> BoxFuture<'a, Result<ToolOutcome>> {
        Box::pin(call.steps(self, output))
    }
}

impl Steps for Custom {
    type Input = Value;
    type Plan = Value;

    fn read(&self, arguments: &str, _: &Spec) -> Result<(Value, Intent)> {
        Custom::read(self, arguments)
    }

    async fn prepare(&self, input: Value, _: &mut Intent, context: &Context) -> Result<Value> {
        if self.action.place() != Place::ThisProgram {
            context.refuse_secrets(&input.to_string())?;
        }
        Ok(input)
    }

    async fn preview(&self, input: &mut Value, _: &Context) -> Result<String> {
        Custom::preview(self, input)
    }

    fn deadline(&self, _: &Value) -> Duration {
        Custom::deadline(self)
    }

    async fn run(
        &self,
        permit: Permit<Value>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        Custom::run(self, permit, context, output).await
    }
}
