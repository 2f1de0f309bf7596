//! The type `agent`: a sub-agent behind a tool's name.

use sandboxctl_config::ToolSafety;
use sandboxd_proto::Result;
use serde_json::{Value, json};

use super::{build::Table, template::Template};
use crate::tool::{
    Action, ActionError, ActionOutput, CallLimits, Context, Location, SubagentRequest, WORKING_TIME,
};

pub(super) struct Agent {
    errand: SubagentRequest,
    task: Template,
}

impl Agent {
    pub(super) fn new(table: &mut Table<'_>, terms: &mut CallLimits) -> Result<Self> {
        let declared = table.declared;
        if declared.task.is_none() {
            table.input["properties"] = json!({"task": {"type": "string", "description": "All that the agent needs to know. It sees nothing of your conversation."}});
            table.input["required"] = json!(["task"]);
        }
        terms.timeout.get_or_insert(WORKING_TIME);
        let (profile, only_reads) = (
            table.required("profile", &declared.profile)?.clone(),
            terms.safety == ToolSafety::Read,
        );
        Ok(Self {
            errand: SubagentRequest {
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
        let report = context
            .toolbox
            .spawn(SubagentRequest {
                task: self.task.fill_plain(input)?,
                ..self.errand.clone()
            })
            .await?;
        Ok(ActionOutput {
            text: Some(report.text()),
            ..report.data().into()
        })
    }
}
