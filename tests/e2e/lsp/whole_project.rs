//! Diagnostics of a directory, lookup by name, and the errors that an edit causes in other files.

use sandboxd_tests::eventually;
use serde_json::json;

use super::{
    diagnostics,
    mock::{with_rust_analyzer, with_server},
};

#[test]
fn a_directory_covers_the_sources_of_each_project_in_it() {
    let sandbox = with_server("pull", "");
    sandbox.put(&[
        (".gitignore", "ignored\n"),
        ("ignored/a.txt", "BAD"),
        ("node_modules/a.txt", "BAD"),
        ("inner.js/project", ""),
        ("inner.js/b.txt", "BAD"),
        ("good/c.txt", ""),
        ("empty/notes.md", ""),
    ]);
    assert_eq!(
        sandbox.text("lsp", json!({"operation": "diagnostics"})),
        "a.txt:2:1: error: bad\n    | BAD\ninner.js/b.txt:1:1: error: bad\n    | BAD\n"
    );
    assert_eq!(
        diagnostics(&sandbox, "good")["text"],
        "[Clean: no problems in 1 file]"
    );
    assert_eq!(
        diagnostics(&sandbox, "empty")["error"]["reason"],
        "not_found"
    );
}

#[test]
fn a_directory_is_not_clean_if_time_runs_out_or_a_problem_is_withheld() {
    let sandbox = with_server("pull", "lsp.timeout_ms = 8000");
    sandbox.put(&[("a.txt", ""), ("b.txt", "HANG")]);
    let result = diagnostics(&sandbox, ".");
    assert!(
        result["data"]["state"] == "incomplete"
            && result["data"]["checked_files"] == 1
            && result["text"]
                .to_string()
                .contains("2 files were not checked: time ran out"),
        "{result}"
    );

    let sandbox = with_server("pull", "permissions.deny = ['read(a.txt)']");
    let result = diagnostics(&sandbox, ".");
    assert!(
        result["data"]["state"] == "incomplete" && !result.to_string().contains("a.txt"),
        "{result}"
    );
}

#[test]
fn one_run_of_cargo_checks_a_project_and_files_that_it_did_not_reach_are_counted() {
    let sandbox = with_rust_analyzer("allow_all");
    sandbox.put(&[
        ("build.rs", "fn main() {}"),
        (
            "src/lib.rs",
            "pub mod one;\n#[path = \"t wo.rs\"]\npub mod two;\n",
        ),
        ("src/one.rs", "pub const A: u8 = \"\";"),
        ("src/t wo.rs", "pub const B: u8 = \"\";"),
    ]);
    let check = || diagnostics(&sandbox, ".")["data"].take();
    let data = check();
    assert!(
        data["results"][0]["path"] == "/workspace/src/one.rs"
            && data["results"][1]["path"] == "/workspace/src/t wo.rs",
        "{data}"
    );
    sandbox.sh("sed -i 's/\"\"/1/' src/*.rs");
    let data = check();
    assert!(
        data["state"] == "clean" && data["checked_files"] == 4,
        "{data}"
    );
    sandbox.put(&[("src/stray.rs", "nonsense")]);
    let data = check();
    assert!(
        data["state"] == "incomplete" && data["unchecked_files"] == 1,
        "{data}"
    );
}

#[test]
fn a_name_must_stand_for_one_symbol_that_may_be_read() {
    let sandbox = with_server(
        "typescript outline",
        "permissions.deny = ['read(secret.txt)']",
    );
    sandbox.put(&[
        ("one.txt", "def shared\ndef single\n"),
        ("two.txt", "def shared\nuse single\n"),
        ("secret.txt", "def shared\ndef hidden\n"),
    ]);
    let find = |query, path| json!({"operation": "definition", "query": query, "path": path});
    for (query, path) in [
        ("single", ""),
        ("single", "two.txt"),
        ("shared", "two.txt"),
        ("one.shared", ""),
    ] {
        assert_eq!(sandbox.data("lsp", find(query, path))["state"], "complete");
    }
    let several = sandbox.failure("lsp", find("shared", ""), "ambiguous_match");
    assert!(
        several.contains("one.txt:1:5")
            && several.contains("two.txt:1:5")
            && !several.contains("secret"),
        "{several}"
    );
    sandbox.failure("lsp", find("sing", ""), "not_found");
    let hidden = sandbox.call("lsp", find("hidden", ""));
    assert!(
        hidden["error"]["reason"] == "permission_denied" && !hidden.to_string().contains("secret"),
        "{hidden}"
    );
}

#[test]
fn a_search_that_missed_a_file_is_incomplete_and_renames_nothing() {
    let sandbox = with_server("typescript outline", "");
    sandbox.sh("echo 'def single' >one.txt; truncate -s 17M huge.txt");
    let data = sandbox.data("lsp", json!({"operation": "definition", "query": "single"}));
    assert!(
        data["state"] == "incomplete" && data["results"][0].is_object(),
        "{data}"
    );
    let rename = json!({"operation": "rename", "query": "single", "new_name": "only"});
    assert!(
        sandbox
            .failure("lsp", rename, "unavailable")
            .contains("1 file was not checked")
    );
}

#[test]
fn an_edit_reports_new_errors_in_other_files_that_may_be_read() {
    let sandbox = with_server("pull", "permissions.deny = ['read(secret.txt)']");
    sandbox.put(&[
        ("user.txt", "BAD\nuse parse\n"),
        ("secret.txt", "use parse\n"),
    ]);
    diagnostics(&sandbox, "a.txt");
    let write = |content| sandbox.call("write", json!({"path": "library.txt", "content": content}));
    // A busy machine may miss the short time limit.
    eventually("the error in the other file is reported", || {
        write("def parse\n");
        let result = write("def other\n");
        assert!(!result.to_string().contains("secret"), "{result}");
        result["text"].as_str().unwrap().ends_with(
            "[This change brought 1 error to other files:]\nuser.txt:2:1: error: bad\n    | use parse",
        )
    });

    sandbox.put(&[("user.txt", "HANG other")]);
    let late = write("def parse\n");
    assert!(
        late["text"]
            .to_string()
            .contains("did not check other files in time"),
        "{late}"
    );
}
