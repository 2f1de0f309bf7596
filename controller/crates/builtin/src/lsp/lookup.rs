//! Finds the one symbol that a name stands for.

use sandboxctl_sandbox::Daemon;
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{self, Finding, QueryRequest, QueryResponse},
};

use super::{
    Operation, query_servers,
    report::{self, Reporter},
};

const MAX_LISTED: usize = 30;

pub(super) struct Lookup {
    /// The request, with the symbol's position. `None` only if there are `gaps`.
    pub request: Option<QueryRequest>,
    /// The answers that did not cover every file, so that another symbol may have the name. They hold no findings.
    pub gaps: Vec<QueryResponse>,
}

/// `requests` has one request for each server that may know the name. Fails if several symbols have it, or surely none.
pub(super) async fn find(
    daemon: &Daemon,
    requests: Vec<QueryRequest>,
    reporter: &Reporter<'_>,
) -> Result<Lookup> {
    let original = requests.first().cloned().unwrap_or_default();
    let mut searches = requests;
    for search in &mut searches {
        search.set_operation(daemon::Operation::Declarations);
    }
    let mut symbols = Vec::new();
    let mut gaps = Vec::new();
    for (search, mut answer) in query_servers(daemon, searches).await? {
        for symbol in std::mem::take(&mut answer.findings) {
            symbols.push((symbol, search.server.clone()));
        }
        if report::is_indexing(&answer) || report::unchecked_files(&answer) > 0 {
            gaps.push(answer);
        }
    }
    if symbols.len() > 1 {
        let symbols = Vec::from_iter(symbols.into_iter().map(|(symbol, _)| symbol));
        return Err(ambiguous(&original.query, &symbols, reporter));
    }
    let Some((symbol, server)) = symbols.pop() else {
        if !gaps.is_empty() {
            return Ok(Lookup {
                request: None,
                gaps,
            });
        }
        return Err(Reason::NotFound
            .because(format!("no source file in {} declares {}", original.path, original.query))
            .hint("for a local or a library's symbol, give the path and line of a use; to search for a part of a name, use workspace_symbols"));
    };
    if !reporter.may_read(&symbol.path) {
        return Err(Reason::Denied
            .because(format!(
                "{} is declared in a file that a permission rule withholds",
                original.query
            ))
            .hint("take another approach, or ask the user"));
    }
    let request = Some(QueryRequest {
        server,
        path: symbol.path,
        line: symbol.line,
        column: symbol.column,
        ..original
    });
    Ok(Lookup { request, gaps })
}

fn ambiguous(name: &str, symbols: &[Finding], reporter: &Reporter<'_>) -> Failure {
    let mut message = format!("{} symbols are named {name}:", symbols.len());
    let readable = Vec::from_iter(
        symbols
            .iter()
            .filter(|symbol| reporter.may_read(&symbol.path)),
    );
    for symbol in readable.iter().take(MAX_LISTED) {
        let line = reporter.format_finding(Operation::WorkspaceSymbols, symbol);
        message += &format!("\n  {:.500}", line.trim_end());
    }
    if readable.len() > MAX_LISTED {
        message += &format!("\n  and {} more", readable.len() - MAX_LISTED);
    }
    if readable.len() < symbols.len() {
        message += &format!(
            "\n  and {} that a permission rule withholds",
            symbols.len() - readable.len()
        );
    }
    Reason::AmbiguousMatch
        .because(message)
        .hint("pick one with its path and line, or qualify the name, as in Type.method")
}
