//! Queries about symbols: their definitions, references, implementations and documentation.

use std::path::{Path, PathBuf};

use sandboxd_proto::{
    Reason, Result,
    daemon::{Finding, Operation, QueryRequest},
};
use serde_json::{Value, json};

use super::{
    connection::list,
    findings::{RawAnswer, RawFinding},
    rename,
    session::Session,
    text,
};

/// The protocol's kinds of symbol, in the order of their numbers.
const SYMBOL_KINDS: &str = "symbol file module namespace package class method property field constructor enum interface function \
    variable constant string number boolean array object key null variant struct event operator parameter";

impl Session {
    /// Returns the LSP method and parameters for `request`, or `None` for diagnostics.
    pub(super) fn lsp_request(
        &self,
        request: &QueryRequest,
        file: &Path,
    ) -> Result<Option<(&'static str, Value)>> {
        let mut params = json!({"textDocument": {"uri": text::uri(file)}});
        let method = match request.operation() {
            Operation::Unspecified => {
                return Err(Reason::InvalidInput.because("no operation is given"));
            }
            Operation::Diagnostics | Operation::Declarations | Operation::CausedErrors => {
                return Ok(None);
            }
            Operation::Rename => {
                params["newName"] = request.new_name.as_str().into();
                rename::METHOD
            }
            Operation::Symbols => return Ok(Some(("textDocument/documentSymbol", params))),
            Operation::WorkspaceSymbols => {
                return Ok(Some(("workspace/symbol", json!({"query": request.query}))));
            }
            Operation::Definition => "textDocument/definition",
            Operation::Hover => "textDocument/hover",
            Operation::Implementation => "textDocument/implementation",
            Operation::References => {
                params["context"] = json!({"includeDeclaration": true});
                "textDocument/references"
            }
        };
        params["position"] =
            self.documents[file]
                .text
                .position(request.line, request.column, &request.query)?;
        Ok(Some((method, params)))
    }

    pub(super) async fn navigate(
        &self,
        method: &str,
        params: Value,
        file: &Path,
    ) -> Result<RawAnswer> {
        let answer = self.ask(method, params).await?;
        let complaint = self
            .dialect
            .complaint(&self.connection.server_state())
            .into();
        let mut raw = RawAnswer {
            complaint,
            ..Default::default()
        };
        if method == "textDocument/hover" {
            let parts = one_or_many(&answer["contents"])
                .filter_map(|part| part.as_str().or(part["value"].as_str()));
            raw.text =
                Vec::from_iter(parts.map(str::trim).filter(|part| !part.is_empty())).join("\n\n");
        } else if matches!(method, "textDocument/documentSymbol" | "workspace/symbol") {
            add_symbols(&answer, file, 0, &mut raw.findings);
        } else {
            raw.findings.extend(
                one_or_many(&answer).map(|location| from_location(location, Finding::default())),
            );
            raw.findings.sort_by(|one, other| {
                (&one.path, one.position).cmp(&(&other.path, other.position))
            });
            raw.findings
                .dedup_by(|one, other| (&one.path, one.position) == (&other.path, other.position));
        }
        Ok(raw)
    }
}

fn one_or_many(value: &Value) -> impl Iterator<Item = &Value> {
    match value {
        Value::Null => [].iter(),
        Value::Array(items) => items.iter(),
        single => std::slice::from_ref(single).iter(),
    }
}

/// Accepts a `Location` or a `LocationLink`.
fn from_location(location: &Value, finding: Finding) -> RawFinding {
    let (uri, range) = match location.get("targetUri") {
        Some(uri) => (uri, &location["targetSelectionRange"]),
        None => (&location["uri"], &location["range"]),
    };
    let path: Result<PathBuf, String> =
        text::path_of(uri).ok_or_else(|| uri.as_str().unwrap_or_default().into());
    RawFinding::new(path, range, finding)
}

pub(super) fn symbol_kind(symbol: &Value) -> &'static str {
    SYMBOL_KINDS
        .split(' ')
        .nth(symbol["kind"].as_u64().unwrap_or(0) as usize)
        .unwrap_or("symbol")
}

pub(super) fn is_function(kind: &str) -> bool {
    ["function", "method", "constructor"].contains(&kind)
}

/// Adds a tree of symbols. The recursion is bounded by the JSON parser's depth limit.
fn add_symbols(symbols: &Value, file: &Path, depth: u32, findings: &mut Vec<RawFinding>) {
    let mut symbols: Vec<_> = list(symbols).collect();
    symbols.sort_by_key(|symbol| symbol["range"]["start"]["line"].as_u64());
    for symbol in symbols {
        let kind = symbol_kind(symbol);
        let finding = Finding {
            kind: kind.into(),
            text: symbol["name"].as_str().unwrap_or_default().into(),
            depth,
            ..Default::default()
        };
        findings.push(match symbol.get("location") {
            Some(location) => from_location(location, finding),
            None => RawFinding::new(Ok(file.into()), &symbol["selectionRange"], finding),
        });
        // Symbols that are local to a function are left out.
        if !is_function(kind) {
            add_symbols(&symbol["children"], file, depth + 1, findings);
        }
    }
}
