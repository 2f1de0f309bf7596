//! The file tools and `cp`, none of which needs a shell.

mod cp;
mod editing;
mod near_misses;
mod placeholders;
mod reading;
mod several_edits;
mod writing;

use sandboxd_tests::Sandbox;
use serde_json::json;

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn edit(sandbox: &Sandbox, path: &str, old: &str, new: &str) -> String {
    sandbox.text(
        "edit",
        json!({"path": path, "old_string": old, "new_string": new}),
    )
}
