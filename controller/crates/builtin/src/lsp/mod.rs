//! The `lsp` tool, and the errors that `edit` and `write` report once a server is warm.

mod baseline;
mod lookup;
mod rename;
mod report;

use std::{path::Path, time::Duration};

use sandboxctl_policy::{Effect, Intent, Permit, Ruling};
use sandboxctl_sandbox::{Daemon, Spec};
use sandboxctl_tools::tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{self, EntryKind, LanguageServer, QueryRequest, QueryResponse, StatRequest},
};
use schemars::JsonSchema;
use serde::Deserialize;

pub(super) use self::baseline::Baseline;
use self::{lookup::Lookup, rename::Rename, report::Reporter};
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
    Rename,
}

impl Operation {
    /// Whether the operation applies to one symbol.
    fn takes_symbol(self) -> bool {
        !matches!(
            self,
            Self::Diagnostics | Self::Symbols | Self::WorkspaceSymbols
        )
    }
}

impl From<Operation> for daemon::Operation {
    fn from(operation: Operation) -> Self {
        match operation {
            Operation::Diagnostics => Self::Diagnostics,
            Operation::Definition => Self::Definition,
            Operation::References => Self::References,
            Operation::Hover => Self::Hover,
            Operation::Symbols => Self::Symbols,
            Operation::WorkspaceSymbols => Self::WorkspaceSymbols,
            Operation::Implementation => Self::Implementation,
            Operation::Rename => Self::Rename,
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// definition, references, hover, implementation and rename apply to the symbol that query names, or that is at path and line.
    operation: Operation,
    /// A file or a directory, absolute or relative to the working directory, which is the default. symbols and line need a file.
    path: Option<String>,
    /// The symbol's line, counting from 1. Needed only for a local or a library's symbol, or if several have the name.
    #[schemars(range(min = 1))]
    line: Option<u32>,
    /// The symbol's column, in characters from 1. Optional if query names the symbol.
    #[schemars(range(min = 1))]
    character: Option<u32>,
    /// The symbol's name, such as parse or Type.method. For workspace_symbols, a part of it.
    query: Option<String>,
    /// For rename, the symbol's new name.
    new_name: Option<String>,
}

impl Input {
    fn is_by_name(&self) -> bool {
        self.operation.takes_symbol() && self.line.is_none()
    }
}

pub(crate) enum Plan {
    Query(Query),
    Rename(Rename),
}

pub(crate) struct Query {
    operation: Operation,
    /// One request for each server to ask.
    requests: Vec<QueryRequest>,
    is_directory: bool,
    /// The requests have a symbol's name, and no position yet.
    is_by_name: bool,
}

impl Tool for Lsp {
    type Input = Input;
    type Plan = Plan;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Queries a language server about the code currently on disk. Use diagnostics to check a \
            file, a directory or the project, and the other operations when grep would confuse names. Returns each \
            location as path:line:column with its source line. Only rename changes files: it renames a symbol \
            everywhere, and returns the diff. The first call in a project may be slow. If the server is still \
            indexing, the result says so and may be incomplete.";
        ToolMetadata::new("lsp", description, Safety::Write)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        if let Some(field) = missing_field(input) {
            return Err(Reason::InvalidInput
                .because(format!("this operation needs {field}"))
                .hint("add it"));
        }
        let path = given(&input.path).unwrap_or(".");
        match given(&input.new_name) {
            None => path_intent(Effect::Read, path),
            Some(new_name) if input.operation == Operation::Rename => {
                rename::check_name(new_name)?;
                Ok(Intent {
                    summary: format!(
                        "rename {} to {new_name}",
                        given(&input.query).unwrap_or("a symbol")
                    ),
                    ..path_intent(Effect::Edit, path)?
                })
            }
            Some(_) => Err(Reason::InvalidInput
                .because("only rename takes new_name")
                .hint("leave it out, or set operation to rename")),
        }
    }

    async fn prepare(&self, input: Input, intent: &mut Intent, context: &Context) -> Result<Plan> {
        let query = Query::new(&input, checked_path(intent), context).await?;
        if input.operation != Operation::Rename {
            return Ok(Plan::Query(query));
        }
        let rename = Rename::plan(query, context).await?;
        intent.summary += &format!(" in {}", rename.describe_files());
        Ok(Plan::Rename(rename))
    }

    fn further_rulings(&self, plan: &Plan) -> Vec<Ruling> {
        match plan {
            Plan::Query(_) => Vec::new(),
            Plan::Rename(rename) => rename.rulings.clone(),
        }
    }

    async fn preview(&self, plan: &mut Plan, _: &Context) -> Result<String> {
        Ok(match plan {
            Plan::Query(_) => String::new(),
            Plan::Rename(rename) => rename.preview(),
        })
    }

    fn run_timeout(&self, plan: &Plan) -> Duration {
        let Plan::Query(query) = plan else {
            return GRACE_PERIOD;
        };
        let timeout_ms = query
            .requests
            .first()
            .map_or(0, |request| request.timeout_ms);
        let rounds = if query.is_by_name { 2 } else { 1 };
        Duration::from_millis(rounds * timeout_ms) + GRACE_PERIOD
    }

    async fn run(
        &self,
        permit: Permit<Plan>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let query = match permit.into_plan() {
            Plan::Query(query) => query,
            Plan::Rename(rename) => return rename.apply(context, output).await,
        };
        let daemon = context.daemon().await?;
        let reporter = Reporter {
            policy: &context.policy(),
            sandbox_paths: &daemon.sandbox_paths(),
        };
        let answers = if query.is_by_name {
            let Lookup {
                request,
                gaps: mut answers,
            } = lookup::find(&daemon, query.requests, &reporter).await?;
            if let Some(request) = request {
                answers.push(query_server(&daemon, request).await?);
            }
            answers
        } else {
            let answers = query_servers(&daemon, query.requests).await?;
            answers.into_iter().map(|(_, answer)| answer).collect()
        };
        Ok(reporter.report(query.operation, query.is_directory, answers, output))
    }
}

impl Query {
    async fn new(input: &Input, path: String, context: &Context) -> Result<Self> {
        let is_by_name = input.is_by_name();
        let is_directory = (is_by_name || input.operation == Operation::Diagnostics)
            && is_directory(&path, context).await?;
        let may_run_code = context.policy().may_run_code();
        let configured = context.spec.language_servers(may_run_code);
        let servers = match server_for(&path, &configured) {
            _ if is_directory => configured,
            Some(server) => vec![server],
            None if input.operation == Operation::WorkspaceSymbols => configured,
            None => return Err(unsupported_file(&path, &configured)),
        };
        let settings = context.spec.tools.lsp.as_ref();
        let timeout_ms = settings
            .and_then(|lsp| lsp.timeout_ms)
            .unwrap_or(DEFAULT_TIMEOUT_MS);
        let request = |server| QueryRequest {
            server: Some(server),
            operation: daemon::Operation::from(input.operation).into(),
            path: path.clone(),
            line: input.line.unwrap_or(0),
            column: input.character.unwrap_or(0),
            query: input.query.clone().unwrap_or_default(),
            timeout_ms: timeout_ms.into(),
            compile: may_run_code,
            new_name: input.new_name.clone().unwrap_or_default(),
            ..Default::default()
        };
        Ok(Self {
            operation: input.operation,
            requests: servers.into_iter().map(request).collect(),
            is_directory,
            is_by_name,
        })
    }
}

/// The value of an optional field, unless it is empty.
fn given(field: &Option<String>) -> Option<&str> {
    field.as_deref().filter(|text| !text.is_empty())
}

/// Describes the field that the operation needs and the input lacks, if there is one.
fn missing_field(input: &Input) -> Option<&'static str> {
    let has_path = given(&input.path).is_some();
    let has_query = given(&input.query).is_some();
    let has_line = input.line.is_some_and(|line| line > 0);
    let has_column = match input.character {
        Some(character) => character > 0,
        None => has_query,
    };
    match input.operation {
        Operation::Diagnostics => None,
        Operation::Symbols if has_path => None,
        Operation::Symbols => Some("path"),
        Operation::WorkspaceSymbols if has_query => None,
        Operation::WorkspaceSymbols => Some("query"),
        Operation::Rename if given(&input.new_name).is_none() => Some("new_name"),
        _ if input.is_by_name() && has_query => None,
        _ if !has_line => Some("line, which counts from 1, or the symbol's name alone as query"),
        _ if !has_path => Some("path, to go with line"),
        _ if !has_column => Some("character, which counts from 1, or the name as query"),
        _ => None,
    }
}

async fn is_directory(path: &str, context: &Context) -> Result<bool> {
    let daemon = context.daemon().await?;
    let request = StatRequest { path: path.into() };
    let entry = daemon.files().stat(request).await?.into_inner().entry;
    Ok(entry.is_some_and(|entry| entry.kind() == EntryKind::Folder))
}

/// Asks several servers at once. Returns each answer with its request.
async fn query_servers(
    daemon: &Daemon,
    requests: Vec<QueryRequest>,
) -> Result<Vec<(QueryRequest, QueryResponse)>> {
    let queries = requests
        .iter()
        .map(|request| query_server(daemon, request.clone()));
    let results = futures_util::future::join_all(queries).await;
    let any_succeeded = results.iter().any(Result::is_ok);
    let mut answers = Vec::new();
    for (request, result) in requests.into_iter().zip(results) {
        match result {
            Ok(answer) => answers.push((request, answer)),
            // A directory need not have a file of every language.
            Err(failure) if any_succeeded && failure.reason == Reason::NotFound => {}
            Err(failure) => return Err(failure),
        }
    }
    Ok(answers)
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
