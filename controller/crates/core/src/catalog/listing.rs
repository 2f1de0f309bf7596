//! The list of tools that a model, a client or an operator is given.

use std::sync::Arc;

use sandboxctl_host::lock;
use sandboxctl_tools::tool::{AnyTool, ToolServices, code_mode_declarations, names};
use sandboxd_proto::{
    Result,
    controller::{self, ListToolsResponse, View},
};

use super::{ToolSession, selection::Query, tool_session::Bound};

impl ToolSession {
    /// Lists the tools. With `selection`, a `message` first binds the tools that match it.
    pub async fn list(
        &self,
        view: View,
        message: Option<&str>,
        services: &ToolServices,
    ) -> Result<ListToolsResponse> {
        let catalog = &self.catalog;
        let mut list = match view {
            View::All => catalog.tools(None, services).await,
            _ => self.visible(services).await,
        };
        let bound = if let Some(message) = message
            && let Some(selection) = catalog.active_selection()
        {
            let query = Query {
                text: message,
                max: selection.max,
                include_pinned: false,
            };
            let found = catalog.search(&list.tools, query, services).await?;
            if let Some(warning) = found.warning {
                list.problems.push(warning);
            }
            self.update_bound(|bound| bound.selected = found.names)?
        } else {
            lock(&self.bound).clone()
        };

        let offered = self.offered(&list.tools, &bound, view);
        let mut tools = Vec::new();
        if view == View::All {
            for tool in &list.tools {
                tools.push(self.describe(tool, &offered, services));
            }
        } else {
            for tool in &offered {
                // `call_tool` is only for a client whose list cannot change.
                let is_needed = view == View::Fixed || tool.name() != names::CALL_TOOL;
                if is_needed && catalog.exposure(tool).is_direct() {
                    tools.push(self.describe(tool, &offered, services));
                }
            }
        }

        let mut notes = Vec::new();
        for problem in &list.problems {
            notes.push(
                services
                    .secrets
                    .redactor()
                    .text(&problem.message)
                    .into_owned(),
            );
        }
        Ok(ListToolsResponse {
            tools,
            notes,
            needs_sandbox: list.needs_sandbox,
        })
    }

    /// The tools that a model is told of. Pinned tools come first, so that a prompt starts the same whatever is selected.
    fn offered<'a>(&self, tools: &'a [AnyTool], bound: &Bound, view: View) -> Vec<&'a AnyTool> {
        let (mut offered, unpinned): (Vec<_>, Vec<_>) = tools
            .iter()
            .partition(|tool| self.catalog.is_pinned(tool.name()));
        if view == View::Fixed {
            return offered;
        }
        let only_searched = bound
            .searched
            .iter()
            .filter(|name| !bound.selected.contains(name));
        for name in bound.selected.iter().chain(only_searched) {
            if let Some(tool) = unpinned.iter().find(|tool| tool.name() == name) {
                offered.push(tool);
            }
        }
        offered
    }

    fn describe(
        &self,
        tool: &AnyTool,
        offered: &[&AnyTool],
        services: &ToolServices,
    ) -> controller::Tool {
        let spec = &self.catalog.spec;
        let declaration = tool.declaration(spec);
        let metadata = tool.metadata();
        let mut description = declaration.description.clone();
        if metadata.name == names::RUN_CODE {
            description += &self.typescript_declarations(offered);
        }
        let setup_failure = tool.check_setup(spec, services).err();
        controller::Tool {
            name: declaration.name.clone(),
            description,
            input_schema_json: declaration.input.to_string(),
            output_schema_json: declaration.output.as_ref().map(ToString::to_string),
            safety: metadata.safety.name().into(),
            outward: metadata.outward,
            configuration_needed: setup_failure.map(|failure| failure.message),
            exposure: self.catalog.exposure(tool).to_string(),
            bound: self.is_bound(metadata.name),
        }
    }

    /// The signatures of the offered tools that a cell may call.
    fn typescript_declarations(&self, offered: &[&AnyTool]) -> String {
        let mut declarations = Vec::new();
        for tool in offered {
            if self.catalog.exposure(tool).is_in_code() {
                declarations.push(tool.declaration(&self.catalog.spec));
            }
        }
        code_mode_declarations(declarations.iter().map(Arc::as_ref))
    }
}
