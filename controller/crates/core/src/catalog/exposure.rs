//! Who may call each tool of a catalog, and which tools a model has from the start.

use sandboxctl_config::{Selection, SelectionMode, ToolExposure, matches_tool};
use sandboxctl_policy::is_built_in;
use sandboxctl_tools::tool::{AnyTool, names};

use super::Catalog;

/// Whether this is one of the tools by which a model reaches the others and their results. Neither the profile's
/// `exposure` nor its `selection` applies to them.
pub fn is_always_offered(name: &str) -> bool {
    matches!(
        name,
        names::READ_TOOL_RESULT
            | names::TODO_WRITE
            | names::SEARCH_TOOLS
            | names::CALL_TOOL
            | names::TOOL_HISTORY
            | names::RUN_CODE
    )
}

impl Catalog {
    pub(super) fn exposure(&self, tool: &AnyTool) -> ToolExposure {
        let options = &self.spec.tools.options;
        let metadata = tool.metadata();
        match metadata.name {
            names::READ_TOOL_RESULT | names::TOOL_HISTORY if options.code_mode => {
                ToolExposure::DirectAndCodeMode
            }
            name if is_always_offered(name) => ToolExposure::DirectOnly,
            _ => metadata.exposure.unwrap_or(options.exposure),
        }
    }

    pub(super) fn is_hidden(&self, tool: &AnyTool) -> bool {
        self.exposure(tool) == ToolExposure::Hidden
    }

    /// Whether a model has the tool without a message or a search to bind it.
    pub(super) fn is_pinned(&self, name: &str) -> bool {
        let Some(selection) = self.active_selection() else {
            return true;
        };
        if is_always_offered(name) {
            return true;
        }
        selection
            .pinned
            .iter()
            .any(|pattern| match pattern.as_str() {
                Selection::BUILT_IN => is_built_in(name),
                _ => matches_tool(pattern, name),
            })
    }

    /// The profile's `selection`, unless its mode offers every tool.
    pub(super) fn active_selection(&self) -> Option<&Selection> {
        let selection = self.spec.tools.options.selection.as_ref()?;
        (selection.mode != SelectionMode::All).then_some(selection)
    }
}
