//! `call_tool`. The core replaces a call of it with the inner call, before anything is recorded.

use sandboxctl_policy::{Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    CallToolInput, Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, names,
};
use sandboxd_proto::{Failure, Reason, Result};

pub(crate) struct CallTool;

/// Only a call with invalid input, or an inner call of `call_tool` itself, reaches these methods.
impl Tool for CallTool {
    type Input = CallToolInput;
    type Plan = ();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Calls a tool that search_tools has bound, and returns its result. Use it for a tool that \
            is not in your tool list.";
        ToolMetadata::new(names::CALL_TOOL, description, Safety::Execute)
    }

    fn intent(&self, _: &CallToolInput, _: &Spec) -> Result<Intent> {
        Err(recursion_error())
    }

    async fn prepare(&self, _: CallToolInput, _: &mut Intent, _: &Context) -> Result<()> {
        Err(recursion_error())
    }

    async fn run(&self, _: Permit<()>, _: &Context, _: &mut Output) -> Result<ToolOutcome> {
        Err(recursion_error())
    }
}

fn recursion_error() -> Failure {
    Reason::InvalidInput
        .because("call_tool cannot call itself")
        .hint("name the tool that you want")
}
