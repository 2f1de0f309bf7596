//! The list of tools that a model, a client or an operator is given.

use std::sync::Arc;

use sandboxctl_host::lock;
use sandboxctl_tools::{
    builtin::{code::RunCode, selection::CallTool},
    tool::{ProviderContext, Tool},
};
use sandboxd_proto::{
    Result,
    controller::{self, ListToolsResponse, View},
};

use super::{Listed, ToolSession};

impl ToolSession {
    /// Under selection, a `message` also binds the tools that fit it.
    pub async fn list(
        &self,
        view: View,
        message: Option<&str>,
        means: &ProviderContext,
    ) -> Result<ListToolsResponse> {
        let (catalog, mut stock) = (
            &self.catalog,
            if view == View::All {
                self.catalog.stock(None, means).await
            } else {
                self.visible(means).await
            },
        );
        let bound = match message.zip(catalog.narrowing()) {
            Some((message, selection)) => {
                let (names, gap) = catalog
                    .rank(
                        &stock.tools,
                        (message, selection.max),
                        |name| !catalog.is_pinned(name),
                        means,
                    )
                    .await?;
                stock.gaps.extend(gap);
                self.change(|bound| bound.selected = names)?
            }
            None => lock(&self.bound).clone(),
        };
        // The pinned ones come first, so that a prompt starts the same whatever is selected.
        let (mut given, rest): (Vec<_>, Vec<_>) = stock
            .tools
            .iter()
            .partition(|tool| catalog.is_pinned(tool.name()));
        let mut names = Vec::from_iter(
            bound.selected.iter().chain(
                bound
                    .searched
                    .iter()
                    .filter(|name| !bound.selected.contains(name)),
            ),
        );
        names.retain(|_| view != View::Fixed);
        given.extend(
            names
                .into_iter()
                .filter_map(|name| rest.iter().find(|tool| tool.name() == name)),
        );

        let describe = |tool: &Arc<dyn Listed>| {
            let mut described = self.describe(&**tool, means);
            if tool.name() == RunCode::NAME {
                let in_code = given
                    .iter()
                    .copied()
                    .filter(|tool| catalog.exposure(&***tool).is_in_code());
                let declarations =
                    Vec::from_iter(in_code.map(|tool| tool.declaration(&catalog.spec)));
                described.description += &RunCode::signatures(declarations.iter().map(Arc::as_ref));
            }
            described
        };
        let is_callable = |tool: &&Arc<dyn Listed>| {
            catalog.exposure(&***tool).is_direct()
                && (view == View::Fixed || tool.name() != CallTool::NAME)
        };
        let tools = match view {
            View::All => stock.tools.iter().map(describe).collect(),
            _ => given
                .iter()
                .copied()
                .filter(is_callable)
                .map(describe)
                .collect(),
        };
        let notes = stock
            .gaps
            .into_iter()
            .map(|gap| means.secrets.redactor().text(&gap.message).into_owned())
            .collect();
        Ok(ListToolsResponse {
            tools,
            notes,
            needs_sandbox: stock.needs_sandbox,
        })
    }

    fn describe(&self, tool: &dyn Listed, means: &ProviderContext) -> controller::Tool {
        let (declaration, conduct) = (tool.declaration(&self.catalog.spec), tool.conduct());
        controller::Tool {
            name: declaration.name.clone(),
            description: declaration.description.clone(),
            input_schema_json: declaration.input.to_string(),
            output_schema_json: declaration.output.as_ref().map(ToString::to_string),
            safety: conduct.safety.name().into(),
            outward: conduct.outward,
            configuration_needed: tool
                .needs(&self.catalog.spec, means)
                .err()
                .map(|failure| failure.message),
            exposure: self.catalog.exposure(tool).to_string(),
            bound: self.is_bound(tool.name()),
        }
    }
}
