//! The `lsp` tool, and the errors that `edit` and `write` report once a server is warm.

mod introduced;
mod report;

use std::{path::Path, time::Duration};

use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::{Daemon, Spec};
use sandboxctl_tools::tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome};
use sandboxd_proto::{
    Reason, Result,
    daemon::{self, LanguageServer, QueryRequest, QueryResponse},
};
use schemars::JsonSchema;
use serde::Deserialize;

pub(super) use self::introduced::Baseline;
use super::workspace::{judged_path, on_path};

const DEFAULT_TIMEOUT_MS: u32 = 60_000;
/// A daemon sends no more, unless it is hostile.
const MAX_FINDINGS: usize = 500;
/// What the daemon may take on top of the server's time.
const GRACE: Duration = Duration::from_secs(120);

pub(crate) struct Lsp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Operation {
    Diagnostics,
    Definition,
    References,
    Hover,
    Symbols,
    WorkspaceSymbols,
    Implementation,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// What to ask. definition, references, hover and implementation are about the name at line and character.
    operation: Operation,
    /// The file: absolute, or relative to the working directory. For workspace_symbols, a file or a folder of the project.
    path: String,
    /// The line of the name, counting from 1.
    #[schemars(range(min = 1))]
    line: Option<u32>,
    /// Its column, in characters from 1. Leave it out and give the name as query, and it is found on the line.
    #[schemars(range(min = 1))]
    character: Option<u32>,
    /// The name: for workspace_symbols the one to look for, and otherwise the one on the line.
    query: Option<String>,
}

pub(crate) struct Plan {
    operation: Operation,
    /// One for each server to ask.
    requests: Vec<QueryRequest>,
}

impl Tool for Lsp {
    type Input = Input;
    type Plan = Plan;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Asks a language server about code as it is on the disk now. Use diagnostics to check a \
            file after you change it, and the other operations where grep would confuse names. Returns each place as \
            path:line:column with its source line. The first call for a project may take a while. If the server is still \
            indexing, the result says so, and may be incomplete.";
        ToolMetadata::new("lsp", description, Safety::Read)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        let has_query = input.query.as_ref().is_some_and(|query| !query.is_empty());
        let lacking = match input.operation {
            Operation::Diagnostics | Operation::Symbols => None,
            Operation::WorkspaceSymbols => Some("query").filter(|_| !has_query),
            _ if input.line.is_none_or(|line| line == 0) => Some("line, which counts from 1"),
            _ if input
                .character
                .map_or(!has_query, |character| character == 0) =>
            {
                Some("character, which counts from 1, or the name as query")
            }
            _ => None,
        };
        match lacking {
            Some(field) => Err(Reason::InvalidInput
                .because(format!("this operation needs {field}"))
                .hint("add it")),
            None => on_path(Effect::Read, &input.path),
        }
    }

    async fn prepare(&self, input: Input, intent: &mut Intent, context: &Context) -> Result<Plan> {
        let (path, all) = (
            judged_path(intent),
            context
                .spec
                .language_servers(context.policy().may_run_code()),
        );
        let servers = match server_of(&path, &all) {
            Some(server) => vec![server],
            None if input.operation == Operation::WorkspaceSymbols => all,
            None => {
                let extensions =
                    Vec::from_iter(all.iter().flat_map(|server| {
                        server.extensions.keys().map(|name| format!(".{name}"))
                    }));
                return Err(Reason::InvalidInput
                    .because(format!("no language server takes {path}"))
                    .hint(format!(
                        "name one file that ends in {}",
                        extensions.join(", ")
                    )));
            }
        };
        let operation = match input.operation {
            Operation::Diagnostics => daemon::Operation::Diagnostics,
            Operation::Definition => daemon::Operation::Definition,
            Operation::References => daemon::Operation::References,
            Operation::Hover => daemon::Operation::Hover,
            Operation::Symbols => daemon::Operation::Symbols,
            Operation::WorkspaceSymbols => daemon::Operation::WorkspaceSymbols,
            Operation::Implementation => daemon::Operation::Implementation,
        };
        let timeout_ms = context
            .spec
            .tools
            .lsp
            .as_ref()
            .and_then(|lsp| lsp.timeout_ms)
            .unwrap_or(DEFAULT_TIMEOUT_MS);
        let request = |server| QueryRequest {
            server: Some(server),
            operation: operation.into(),
            path: path.clone(),
            line: input.line.unwrap_or(0),
            column: input.character.unwrap_or(0),
            query: input.query.clone().unwrap_or_default(),
            timeout_ms: timeout_ms.into(),
            only_if_warm: false,
            compile: context.policy().may_run_code(),
        };
        Ok(Plan {
            operation: input.operation,
            requests: servers.into_iter().map(request).collect(),
        })
    }

    fn run_timeout(&self, plan: &Plan) -> Duration {
        GRACE
            + Duration::from_millis(
                plan.requests
                    .first()
                    .map_or(0, |request| request.timeout_ms),
            )
    }

    async fn run(
        &self,
        permit: Permit<Plan>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let (
            Plan {
                operation,
                requests,
            },
            daemon,
        ) = (permit.into_plan(), context.daemon().await?);
        let ask = |request| ask(&daemon, request);
        let mut answers: Vec<Result<_>> =
            futures_util::future::join_all(requests.into_iter().map(ask)).await;
        // A folder need not hold a file of every language.
        if answers.iter().any(Result::is_ok) {
            answers.retain(|answer| {
                !answer
                    .as_ref()
                    .is_err_and(|failure| failure.reason == Reason::NotFound)
            });
        }
        let (policy, places) = (context.policy(), daemon.places());
        let reader = report::Reader {
            policy: &policy,
            places: &places,
        };
        Ok(reader.report(
            operation,
            answers.into_iter().collect::<Result<_>>()?,
            output,
        ))
    }
}

async fn ask(daemon: &Daemon, request: QueryRequest) -> Result<QueryResponse> {
    let mut answer = daemon.languages().query(request).await?.into_inner();
    answer.omitted = answer
        .omitted
        .saturating_add(answer.findings.len().saturating_sub(MAX_FINDINGS) as u64);
    answer.findings.truncate(MAX_FINDINGS);
    answer.findings.shrink_to_fit();
    Ok(answer)
}

fn server_of(path: &str, servers: &[LanguageServer]) -> Option<LanguageServer> {
    let extension = Path::new(path).extension()?.to_str()?.to_lowercase();
    servers
        .iter()
        .find(|server| server.extensions.contains_key(&extension))
        .cloned()
}
