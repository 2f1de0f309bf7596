//! The `lsp` tool: with real servers, and with a mock for what no real one does on demand.

mod mock;
mod project_code;
mod real;
mod rename;
mod setup;
mod whole_project;

use sandboxd_tests::Sandbox;
use serde_json::{Value, json};

#[track_caller]
fn diagnostics(sandbox: &Sandbox, path: &str) -> Value {
    sandbox.call("lsp", json!({"operation": "diagnostics", "path": path}))
}

/// Offline, a recent rust-analyzer cannot load the standard library's own dependencies, and a note after each answer says so.
fn without_sysroot_note(text: &str) -> String {
    let lines = text.split_inclusive('\n');
    lines
        .take_while(|line| !line.contains("for sysroot"))
        .collect()
}

/// Runs an operation on a symbol, and returns the file and line of each result.
#[track_caller]
fn places(
    sandbox: &Sandbox,
    operation: &str,
    (path, line, name): (&str, u32, &str),
) -> Vec<String> {
    let text = sandbox.text(
        "lsp",
        json!({"operation": operation, "path": path, "line": line, "query": name}),
    );
    without_sysroot_note(&text)
        .lines()
        .map(|line| Vec::from_iter(line.split(':').take(2)).join(":"))
        .collect()
}
