//! A placeholder from a tool's result never overwrites the data that it stands for.

use sandboxd_tests::{Sandbox, Target};
use serde_json::json;

use super::{edit, utf16};

everywhere!(
    no_placeholder_is_written_over_the_data_that_it_stands_for,
    text_that_only_looks_like_a_placeholder_is_written
);

/// Returns the text of a `read` without its line numbers, as a model would write it back.
fn read_without_numbers(sandbox: &Sandbox, path: &str) -> String {
    let shown = sandbox.text("read", json!({"path": path}));
    shown
        .split_inclusive('\n')
        .map(|line| line.split_once('\t').map_or(line, |(_, text)| text))
        .collect()
}

fn no_placeholder_is_written_over_the_data_that_it_stands_for(target: Target) {
    let sandbox = target.sandbox();
    sandbox.rig.set_secret("KEY", "made-up-secret");
    let files: [(&str, Vec<u8>); 6] = [
        ("secret", b"DEBUG=0\nKEY=made-up-secret\n".into()),
        ("both", b"# [redacted]\nKEY=made-up-secret\n".into()),
        ("wide", utf16("\u{feff}KEY=made-up-secret\r\n")),
        ("latin", b"caf\xe9\n".into()),
        ("paged", b"line\n".repeat(2500)),
        ("long", [&b"a ".repeat(40_000)[..], b"needle\n"].concat()),
    ];
    sandbox.put(&files);
    for (path, original) in &files {
        let content = read_without_numbers(&sandbox, path);
        for content in [content.clone(), content.replace('\n', "\r\n")] {
            let refusal = sandbox.failure(
                "write",
                json!({"path": path, "content": content}),
                "invalid_input",
            );
            assert!(refusal.contains("hint: use edit"), "{refusal}");
        }
        assert!(sandbox.get(path) == *original, "{path}");
    }
    let found = sandbox.text("grep", json!({"pattern": "needle"}));
    sandbox.failure(
        "write",
        json!({"path": "long", "content": found}),
        "invalid_input",
    );
    sandbox.failure(
        "write",
        json!({"path": "both", "content": "KEY=[redacted]\n"}),
        "invalid_input",
    );
    for (path, old, new) in [
        ("secret", "DEBUG=0", "COPY=[redacted]"),
        ("latin", "caf", "caf\u{fffd} caf"),
    ] {
        sandbox.failure(
            "edit",
            json!({"path": path, "old_string": old, "new_string": new}),
            "invalid_input",
        );
    }

    edit(&sandbox, "secret", "DEBUG=0", "DEBUG=1");
    assert_eq!(sandbox.get("secret"), b"DEBUG=1\nKEY=made-up-secret\n");
    edit(&sandbox, "both", "# [redacted]", "## [redacted]");
    assert_eq!(sandbox.get("both"), b"## [redacted]\nKEY=made-up-secret\n");
}

fn text_that_only_looks_like_a_placeholder_is_written(target: Target) {
    let sandbox = target.sandbox();
    sandbox.rig.set_secret("KEY", "made-up-secret");
    let manual = "[redacted] \u{fffd} […9 characters…]\n[Lines 1 to 2 of 3. Read on with offset 3]\n[9 bytes are left out]\n";
    sandbox.put(&[("plain", "old\n")]);
    for path in ["new", "plain"] {
        for content in [
            manual.to_owned(),
            format!("{manual}More on [redacted] and \u{fffd}.\n"),
        ] {
            sandbox.text("write", json!({"path": path, "content": content}));
            assert_eq!(sandbox.get(path), content.as_bytes());
        }
        edit(
            &sandbox,
            path,
            "More on",
            "[redacted]\n[40000 of 70000 bytes are left out here. And so on]\n",
        );
    }
}
