//! The type `agent`: a sub-agent behind a tool's name.

use sandboxctl_config::ToolSafety;
use sandboxd_proto::Result;
use serde_json::Value;

use super::{build::ToolTable, template::Template};
use crate::tool::{
    AGENT_TIMEOUT, Action, ActionError, ActionOutput, CallLimits, Context, Location,
    SubagentRequest,
};

pub(super) struct Agent {
    request: SubagentRequest,
    task: Template,
}

impl Agent {
    pub(super) fn new(table: &mut ToolTable<'_>, limits: &mut CallLimits) -> Result<Self> {
        let declared = table.declared;
        if declared.task.is_none() {
            table.set_string_input(
                "task",
                "All that the agent needs to know. It sees nothing of your conversation.",
            );
        }
        limits.timeout.get_or_insert(AGENT_TIMEOUT);
        let profile = table.required("profile", &declared.profile)?.clone();
        let only_reads = limits.safety == ToolSafety::Read;
        Ok(Self {
            request: SubagentRequest {
                profile,
                fork: declared.fork,
                only_reads,
                is_private: true,
                ..Default::default()
            },
            task: table.template("task", declared.task.as_deref().unwrap_or("{{task}}"))?,
        })
    }
}

#[tonic::async_trait]
impl Action for Agent {
    fn location(&self) -> Location {
        Location::InProcess
    }

    async fn run(&self, input: &Value, context: &Context) -> Result<ActionOutput, ActionError> {
        let request = SubagentRequest {
            task: self.task.render_unescaped(input)?,
            ..self.request.clone()
        };
        let report = context.toolbox.spawn(request).await?;
        Ok(ActionOutput {
            text: Some(report.text()),
            ..report.data().into()
        })
    }
}
