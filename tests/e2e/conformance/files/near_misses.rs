//! Paths, texts and patterns that are almost right, and files in unusual formats.

use sandboxd_tests::{Rig, Target};
use serde_json::json;

use super::{edit, utf16};

everywhere!(
    a_missing_path_suggests_near_names,
    a_failed_edit_names_the_characters_that_differ,
    grep_points_out_what_its_pattern_misses,
    lines_can_end_in_cr,
    utf32_is_named_as_the_cause,
    a_notebook_can_hold_nan,
);

fn a_missing_path_suggests_near_names(target: Target) {
    let sandbox = target.sandbox();
    sandbox.put(&[
        ("README.md", ""),
        ("src/main.rs", ""),
        ("src/views/[id],{a}.ts", ""),
        ("plots.ipynb", ""),
    ]);
    for (tool, input, expected) in [
        ("read", json!({"path": "readme.md"}), "README.md"),
        ("read", json!({"path": "scr/main.rs"}), "src/main.rs"),
        (
            "read",
            json!({"path": "[id],{a}.ts"}),
            "src/views/[id],{a}.ts",
        ),
        ("read", json!({"path": "plot.ipynb"}), "plots.ipynb"),
        (
            "edit",
            json!({"path": "src/mian.rs", "old_string": "a", "new_string": "b"}),
            "src/main.rs",
        ),
        ("ls", json!({"path": "views"}), "src/views"),
        ("grep", json!({"pattern": "a", "path": "scr"}), "src"),
        (
            "glob",
            json!({"pattern": "*", "path": "src/view/"}),
            "src/views",
        ),
    ] {
        let text = sandbox.failure(tool, input, "not_found");
        assert!(
            text.contains(&format!("did you mean {expected}?")),
            "{text}"
        );
    }
    let text = sandbox.failure("read", json!({"path": "unrelated"}), "not_found");
    assert!(!text.contains("did you mean"), "{text}");
}

#[test]
fn a_path_that_a_read_rule_restricts_is_never_suggested() {
    let rig = Rig::default();
    rig.configure("[profile.default.permissions]\nask = ['read(notes)']\ndeny = ['read(**/.env)']");
    let sandbox = Target::Local.sandbox_in(rig, &[]);
    sandbox.sh("mkdir src notes docs; touch src/.env notes/plan docs/plan; ln -s src/.env alias");
    for path in ["src/.enw", "aliass", "note"] {
        let text = sandbox.failure("read", json!({"path": path}), "not_found");
        assert!(!text.contains("did you mean"), "{text}");
    }
    let text = sandbox.failure("read", json!({"path": "plan"}), "not_found");
    assert!(text.contains("did you mean docs/plan?"), "{text}");
}

fn a_failed_edit_names_the_characters_that_differ(target: Target) {
    let sandbox = target.sandbox();
    let content =
        "table\r\nsay(\u{201c}hi\u{201d})\r\na\u{a0}b\r\ncafe\u{301}\r\n\treturn total;\r\n";
    sandbox.put(&[("file", content)]);
    for (old, expected) in [
        (
            "\"hi\"",
            "Line 2 has \"\u{201c}\" (U+201C) where old_string has \"\\\"\" (U+0022)",
        ),
        (
            "a b",
            "Line 3 has \"\u{a0}\" (U+00A0) where old_string has \" \" (U+0020)",
        ),
        (
            "b\ncaf\u{e9}",
            "Line 4 has \"e\u{301}\" (U+0065 U+0301) where old_string has \"\u{e9}\" (U+00E9)",
        ),
        (
            "  return total;\n",
            "Line 5 has \"\\t\" (U+0009) where old_string has \"  \" (U+0020 U+0020)",
        ),
        (
            "totel",
            "Line 5 has \"a\" (U+0061) where old_string has \"e\" (U+0065)",
        ),
    ] {
        let input = json!({"path": "file", "old_string": old, "new_string": "x"});
        let text = sandbox.failure("edit", input, "not_found");
        assert!(
            text.contains(expected) && !text.contains("U+000D"),
            "{text}"
        );
    }
}

fn grep_points_out_what_its_pattern_misses(target: Target) {
    let sandbox = target.sandbox();
    sandbox.put(&[("nfc", "caf\u{e9}\n"), ("nfd", "alpha\ncafe\u{301}\n")]);
    for (input, line) in [
        (
            json!({"pattern": "caf\u{e9}", "path": "nfd"}),
            "]\nnfd:2:cafe\u{301}",
        ),
        (
            json!({"pattern": "cafe\u{301}", "path": "nfc", "literal": true}),
            "]\nnfc:1:caf\u{e9}",
        ),
        (json!({"pattern": "caf\u{e9}"}), "]\nnfd:2:cafe\u{301}"),
    ] {
        let text = sandbox.text("grep", input);
        assert!(
            text.ends_with(line) && text.contains("U+0065 U+0301"),
            "{text}"
        );
        let suggested = text.split('`').nth(1).unwrap();
        assert_eq!(
            sandbox.text("grep", json!({"pattern": suggested})),
            "nfc:1:caf\u{e9}\nnfd:2:cafe\u{301}\n"
        );
    }
    assert_eq!(
        sandbox.text("grep", json!({"pattern": "th\u{e9}"})),
        "No matches."
    );
    let text = sandbox.text("grep", json!({"pattern": r"alpha\|beta"}));
    assert!(text.contains("write `a|b`"), "{text}");
}

fn lines_can_end_in_cr(target: Target) {
    let sandbox = target.sandbox();
    let encodings: [fn(&str) -> Vec<u8>; 2] =
        [|text| text.into(), |text| utf16(&format!("\u{feff}{text}"))];
    for encode in encodings {
        sandbox.put(&[("file", encode("one\rtwo\rthree\r"))]);
        assert_eq!(
            sandbox.text("read", json!({"path": "file", "offset": 2})),
            "     2\ttwo\n     3\tthree\n[The lines end in CR, so most commands see one line]"
        );
        assert_eq!(
            sandbox.text("grep", json!({"pattern": "^two$"})),
            "file:2:two\n"
        );
        let diff = edit(&sandbox, "file", "two\nthree", "2\n3\n4");
        assert!(diff.contains(" one\n-two\n-three\n+2\n+3\n+4\n"), "{diff}");
        assert_eq!(sandbox.get("file"), encode("one\r2\r3\r4\r"));
    }
    let long = "line\r".repeat(500_000) + "last";
    sandbox.put(&[("file", long.clone()), ("mixed", long + "\n")]);
    assert_eq!(
        sandbox.text("grep", json!({"pattern": "last", "path": "file"})),
        "file:500001:last\n"
    );
    assert_eq!(
        sandbox.data("read", json!({"path": "file"}))["total_lines"],
        500_001
    );
    let mixed = sandbox.call("read", json!({"path": "mixed"}));
    assert_eq!(mixed["data"]["total_lines"], 1);
    assert!(
        mixed["text"]
            .as_str()
            .unwrap()
            .contains("[Some lines hold a CR")
    );
}

fn utf32_is_named_as_the_cause(target: Target) {
    let sandbox = target.sandbox();
    for to_bytes in [u32::to_le_bytes, u32::to_be_bytes] {
        let content: Vec<u8> = "\u{feff}word\n"
            .chars()
            .map(u32::from)
            .flat_map(to_bytes)
            .collect();
        sandbox.put(&[("file", &content)]);
        let change = json!({"path": "file", "old_string": "w", "new_string": "c"});
        for text in [
            sandbox.failure("read", json!({"path": "file"}), "invalid_input"),
            sandbox.failure("edit", change, "invalid_input"),
            sandbox.text("grep", json!({"pattern": "word"})),
        ] {
            assert!(
                text.contains("in UTF-32") && text.contains("iconv"),
                "{text}"
            );
        }
        assert_eq!(sandbox.get("file"), content);
    }
}

fn a_notebook_can_hold_nan(target: Target) {
    let sandbox = target.sandbox();
    let notebook = r#"{"cells": [{"cell_type": "code", "id": "a", "metadata": {}, "source": "NaN", "outputs":
        [{"output_type": "display_data", "data": {"application/json": [NaN, -Infinity], "text/plain": "plot"}}]},
        {"cell_type": "raw", "id": "b", "metadata": {"max": Infinity}, "source": "old"}],
        "metadata": {"loss": NaN}, "nbformat": 4, "nbformat_minor": 5}"#;
    sandbox.put(&[("a.ipynb", notebook)]);
    let text = sandbox.text("read", json!({"path": "a.ipynb"}));
    assert!(
        text.starts_with("[cell 0") && text.contains("plot"),
        "{text}"
    );
    sandbox.text(
        "notebook_edit",
        json!({"path": "a.ipynb", "cell_id": "b", "new_source": "new"}),
    );
    assert_eq!(
        sandbox.get("a.ipynb"),
        notebook.replace("old", "new").as_bytes()
    );
}

#[test]
fn a_secret_is_not_spelled_out_as_differences() {
    let sandbox = Target::Local.sandbox();
    sandbox.rig.set_secret("KEY", "made-up-secret");
    sandbox.put(&[("file", "KEY=made-up-secret\n")]);
    let input = json!({"path": "file", "old_string": "KEY=made-up-sacred", "new_string": "x"});
    let text = sandbox.failure("edit", input, "not_found");
    assert!(
        text.contains("KEY=[redacted]") && !text.contains("U+"),
        "{text}"
    );
}
