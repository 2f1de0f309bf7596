//! Declared tools, selection and Code Mode. MCP providers are tested in `tests/python`.

mod auth;
mod code;
mod http;
mod sandboxed;
mod selection;
mod terms;

use sandboxd_tests::{Rig, Sandbox, Target};

/// Returns the TOML table of a tool that takes a string `id`.
fn tool(name: &str, kind: &str, keys: &str) -> String {
    format!(
        "[tool.{name}]\ntype = '{kind}'\ndescription = 'Does {name}.'\ninput.properties.id.type = 'string'\n{keys}\n"
    )
}

/// Returns a profile that enables every declared tool, with the keys in `more`.
fn config(more: &str, tools: &str) -> String {
    format!("[profile.default]\ntools = ['*']\n{more}\n{tools}")
}

/// Creates a sandbox with these tools. No call in it needs approval.
fn sandbox_with(rig: Rig, more: &str, tools: &str) -> Sandbox {
    rig.configure(&config(more, tools));
    Target::Local.sandbox_in(rig, &["--mode", "allow_all"])
}
