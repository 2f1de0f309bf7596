//! The `lsp` tool, and the errors that `edit` and `write` report once a server is warm.

mod baseline;
mod report;

use std::{path::Path, time::Duration};

use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::{Daemon, Spec};
use sandboxctl_tools::tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{self, LanguageServer, QueryRequest, QueryResponse},
};
use schemars::JsonSchema;
use serde::Deserialize;

pub(super) use self::baseline::Baseline;
use super::workspace::{checked_path, path_intent};

const DEFAULT_TIMEOUT_MS: u32 = 60_000;
/// The daemon applies the same limit, but is not trusted to.
const MAX_FINDINGS: usize = 500;
/// How long the daemon may take beyond the language server's timeout.
const GRACE_PERIOD: Duration = Duration::from_secs(120);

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
    /// The query. definition, references, hover and implementation apply to the symbol at line and character.
    operation: Operation,
    /// File path, absolute or relative to the working directory. For workspace_symbols, any file or directory in the project.
    path: String,
    /// The symbol's line, counting from 1.
    #[schemars(range(min = 1))]
    line: Option<u32>,
    /// The symbol's column, in characters from 1. Optional if query names the symbol.
    #[schemars(range(min = 1))]
    character: Option<u32>,
    /// The symbol's name: to search for with workspace_symbols, otherwise to find on the line.
    query: Option<String>,
}

pub(crate) struct Plan {
    operation: Operation,
    /// One request for each server to ask.
    requests: Vec<QueryRequest>,
}

impl Tool for Lsp {
    type Input = Input;
    type Plan = Plan;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Queries a language server about the code currently on disk. Use diagnostics to check a \
            file after changing it, and the other operations when grep would confuse names. Returns each location as \
            path:line:column with its source line. The first call in a project may be slow. If the server is still \
            indexing, the result says so and may be incomplete.";
        ToolMetadata::new("lsp", description, Safety::Read)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        if let Some(field) = missing_field(input) {
            return Err(Reason::InvalidInput
                .because(format!("this operation needs {field}"))
                .hint("add it"));
        }
        path_intent(Effect::Read, &input.path)
    }

    async fn prepare(&self, input: Input, intent: &mut Intent, context: &Context) -> Result<Plan> {
        let path = checked_path(intent);
        let configured = context
            .spec
            .language_servers(context.policy().may_run_code());
        let servers = match server_for(&path, &configured) {
            Some(server) => vec![server],
            None if input.operation == Operation::WorkspaceSymbols => configured,
            None => return Err(unsupported_file(&path, &configured)),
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
        let timeout_ms = plan
            .requests
            .first()
            .map_or(0, |request| request.timeout_ms);
        Duration::from_millis(timeout_ms) + GRACE_PERIOD
    }

    async fn run(
        &self,
        permit: Permit<Plan>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let Plan {
            operation,
            requests,
        } = permit.into_plan();
        let daemon = context.daemon().await?;
        let queries = requests
            .into_iter()
            .map(|request| query_server(&daemon, request));
        let results = futures_util::future::join_all(queries).await;

        let any_succeeded = results.iter().any(Result::is_ok);
        let mut answers = Vec::new();
        for result in results {
            match result {
                Ok(answer) => answers.push(answer),
                // A directory need not have a file of every language.
                Err(failure) if any_succeeded && failure.reason == Reason::NotFound => {}
                Err(failure) => return Err(failure),
            }
        }
        let reporter = report::Reporter {
            policy: &context.policy(),
            sandbox_paths: &daemon.sandbox_paths(),
        };
        Ok(reporter.report(operation, answers, output))
    }
}

/// Describes the field that the operation needs and the input lacks, if there is one.
fn missing_field(input: &Input) -> Option<&'static str> {
    let has_query = input.query.as_ref().is_some_and(|query| !query.is_empty());
    let has_line = input.line.is_some_and(|line| line > 0);
    let has_column = match input.character {
        Some(character) => character > 0,
        None => has_query,
    };
    match input.operation {
        Operation::Diagnostics | Operation::Symbols => None,
        Operation::WorkspaceSymbols if has_query => None,
        Operation::WorkspaceSymbols => Some("query"),
        _ if !has_line => Some("line, which counts from 1"),
        _ if !has_column => Some("character, which counts from 1, or the name as query"),
        _ => None,
    }
}

fn unsupported_file(path: &str, servers: &[LanguageServer]) -> Failure {
    let mut extensions = Vec::new();
    for server in servers {
        for extension in server.extensions.keys() {
            extensions.push(format!(".{extension}"));
        }
    }
    Reason::InvalidInput
        .because(format!("no language server takes {path}"))
        .hint(format!(
            "name one file that ends in {}",
            extensions.join(", ")
        ))
}

async fn query_server(daemon: &Daemon, request: QueryRequest) -> Result<QueryResponse> {
    let mut answer = daemon.languages().query(request).await?.into_inner();
    let excess = answer.findings.len().saturating_sub(MAX_FINDINGS);
    answer.omitted = answer.omitted.saturating_add(excess as u64);
    answer.findings.truncate(MAX_FINDINGS);
    answer.findings.shrink_to_fit();
    Ok(answer)
}

fn server_for(path: &str, servers: &[LanguageServer]) -> Option<LanguageServer> {
    let extension = Path::new(path).extension()?.to_str()?.to_lowercase();
    servers
        .iter()
        .find(|server| server.extensions.contains_key(&extension))
        .cloned()
}
