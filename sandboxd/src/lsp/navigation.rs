//! Asks about names: where they are defined and used, and what they are.

use std::path::{Path, PathBuf};

use sandboxd_proto::{
    Reason, Result,
    daemon::{Finding, Operation, QueryRequest},
};
use serde_json::{Value, json};

use super::{
    connection::list,
    findings::{Raw, Unplaced},
    session::Session,
    text,
};

/// The protocol's kinds of symbol, in the order of their numbers.
const KINDS: &str = "symbol file module namespace package class method property field constructor enum interface function \
    variable constant string number boolean array object key null variant struct event operator parameter";

impl Session {
    /// The method and its parameters. Diagnostics have none.
    pub(super) fn question(
        &self,
        request: &QueryRequest,
        file: &Path,
    ) -> Result<Option<(&'static str, Value)>> {
        let mut params = json!({"textDocument": {"uri": text::uri(file)}});
        let method = match request.operation() {
            Operation::Unspecified => {
                return Err(Reason::InvalidInput.because("no operation is given"));
            }
            Operation::Diagnostics => return Ok(None),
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

    pub(super) async fn navigate(&self, method: &str, params: Value, file: &Path) -> Result<Raw> {
        let (answer, mut raw) = (self.ask(method, params).await?, Raw::default());
        raw.complaint = self.dialect.complaint(&self.connection.heard()).into();
        if method.ends_with("hover") {
            let parts = one_or_many(&answer["contents"])
                .filter_map(|part| part.as_str().or(part["value"].as_str()));
            raw.text =
                Vec::from_iter(parts.map(str::trim).filter(|part| !part.is_empty())).join("\n\n");
        } else if method.ends_with("ymbol") {
            add_symbols(&answer, file, 0, &mut raw.findings);
        } else {
            raw.findings
                .extend(one_or_many(&answer).map(|place| located(place, Finding::default())));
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
    list(value).chain(Some(value).filter(|value| !value.is_array() && !value.is_null()))
}

/// Takes a location or a link to one.
fn located(place: &Value, finding: Finding) -> Unplaced {
    let (uri, range) = match place.get("targetUri") {
        Some(uri) => (uri, &place["targetSelectionRange"]),
        None => (&place["uri"], &place["range"]),
    };
    let path: Result<PathBuf, String> =
        text::path_of(uri).ok_or_else(|| uri.as_str().unwrap_or_default().into());
    Unplaced::new(path, range, finding)
}

/// The depth of JSON is bounded by its parser.
fn add_symbols(symbols: &Value, file: &Path, depth: u32, all: &mut Vec<Unplaced>) {
    let mut symbols: Vec<_> = list(symbols).collect();
    symbols.sort_by_key(|symbol| symbol["range"]["start"]["line"].as_u64());
    for symbol in symbols {
        let kind = KINDS
            .split(' ')
            .nth(symbol["kind"].as_u64().unwrap_or(0) as usize)
            .unwrap_or("symbol");
        let finding = Finding {
            kind: kind.into(),
            text: symbol["name"].as_str().unwrap_or_default().into(),
            depth,
            ..Default::default()
        };
        all.push(match symbol.get("location") {
            Some(place) => located(place, finding),
            None => Unplaced::new(Ok(file.into()), &symbol["selectionRange"], finding),
        });
        // What is inside a function is its own affair.
        if !["function", "method", "constructor"].contains(&kind) {
            add_symbols(&symbol["children"], file, depth + 1, all);
        }
    }
}
