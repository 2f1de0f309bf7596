//! The glob and grep tools.

use sandboxd_tests::Target;
use serde_json::json;

everywhere!(
    hidden_files_are_found_and_version_control_is_not,
    a_named_path_beats_ignore_rules_and_a_broad_search_says_what_they_hid,
    braces_alternate_and_can_be_escaped,
    a_match_can_span_lines,
    grep_takes_its_options,
    results_come_in_name_order,
);

fn hidden_files_are_found_and_version_control_is_not(target: Target) {
    let sandbox = target.sandbox();
    sandbox.put(&[
        (".github/workflows/ci.yml", "on: push\n"),
        (".git/stash.yml", "on: push\n"),
    ]);
    assert_eq!(
        sandbox.text("glob", json!({"pattern": "**/*.yml"})),
        ".github/workflows/ci.yml\n"
    );
    let result = sandbox.call("grep", json!({"pattern": "push"}));
    assert_eq!(
        (&result["text"], &result["data"]["complete"]),
        (
            &json!(".github/workflows/ci.yml:1:on: push\n"),
            &json!(true)
        )
    );
}

fn a_named_path_beats_ignore_rules_and_a_broad_search_says_what_they_hid(target: Target) {
    let sandbox = target.sandbox();
    for rule in ["build/\n", "\u{feff}/build/**\r\n", "build/*"] {
        sandbox.put(&[
            (".gitignore", rule),
            ("build/deep/out.js", "word\n"),
            ("src/in.js", "word\n"),
        ]);
        for (tool, pattern) in [("grep", "word"), ("glob", "*.js")] {
            let broad = sandbox.call(tool, json!({"pattern": pattern}));
            let text = broad["text"].as_str().unwrap();
            assert!(
                text.starts_with("src/in.js")
                    && !text.contains("out.js")
                    && text.contains("include_ignored"),
                "{text}"
            );
            assert_eq!(broad["data"]["complete"], false);
            for more in [
                json!({"path": "build"}),
                json!({"path": "build/deep/out.js"}),
                json!({"include_ignored": true}),
            ] {
                let mut input = more.clone();
                input["pattern"] = pattern.into();
                assert!(
                    sandbox.text(tool, input).starts_with("build/deep/out.js"),
                    "{rule:?} {tool} {more}"
                );
            }
        }
        assert_eq!(
            sandbox.text("glob", json!({"pattern": "build/**/*.js"})),
            "build/deep/out.js\n"
        );
    }
}

fn braces_alternate_and_can_be_escaped(target: Target) {
    let sandbox = target.sandbox();
    sandbox.put(&[("a.ts", ""), ("b.tsx", ""), ("c.js", ""), ("{d e}.ts", "")]);
    assert_eq!(
        sandbox.text("glob", json!({"pattern": "*.{ts,tsx}"})),
        "a.ts\nb.tsx\n{d e}.ts\n"
    );
    assert_eq!(
        sandbox.text("glob", json!({"pattern": r"\{d e\}.*"})),
        "{d e}.ts\n"
    );
    assert_eq!(
        sandbox.text("glob", json!({"pattern": "missing/*"})),
        "No files match."
    );
    sandbox.text("write", json!({"path": "~/d/note.txt", "content": ""}));
    assert!(
        sandbox
            .text("glob", json!({"pattern": "~/d/*.txt"}))
            .ends_with("/d/note.txt\n")
    );
    sandbox.failure("glob", json!({"pattern": "*.{ts"}), "invalid_input");
    sandbox.failure(
        "glob",
        json!({"pattern": "*", "path": "missing"}),
        "not_found",
    );
}

fn a_match_can_span_lines(target: Target) {
    let sandbox = target.sandbox();
    sandbox.put(&[
        ("crlf", "zero\r\none\r\ntwo\r\n"),
        ("lf", "zero\none\ntwo\n"),
    ]);
    assert_eq!(
        sandbox.text("grep", json!({"pattern": "one\\ntwo", "multiline": true})),
        "crlf:2:one\ncrlf:3:two\nlf:2:one\nlf:3:two\n"
    );
    assert_eq!(
        sandbox.text(
            "grep",
            json!({"pattern": "o\\r\\n", "multiline": true, "files_only": true})
        ),
        "crlf\n"
    );
    for input in [
        json!({"pattern": "one\ntwo"}),
        json!({"pattern": "one\\ntwo"}),
        json!({"pattern": "one\ntwo", "literal": true}),
    ] {
        assert!(
            sandbox
                .failure("grep", input, "invalid_input")
                .contains("multiline")
        );
    }
}

fn grep_takes_its_options(target: Target) {
    let sandbox = target.sandbox();
    sandbox.put(&[
        ("a.rs", "1\nf(x)\n3\n4\n5\nF(X)\n"),
        ("b.md", "f(x)\n"),
        ("c.bin", "\0f(x)\n"),
    ]);
    let found = sandbox
        .text("grep", json!({"pattern": "f(x)", "literal": true, "ignore_case": true, "context": 1, "glob": "*.rs"}));
    assert_eq!(
        found,
        "a.rs-1-1\na.rs:2:f(x)\na.rs-3-3\n--\na.rs-5-5\na.rs:6:F(X)\n"
    );
    assert_eq!(
        sandbox.text("grep", json!({"pattern": r"f\(", "files_only": true})),
        "a.rs\nb.md\n[Not searched: 1 path, binary (c.bin)]"
    );
    assert_eq!(
        sandbox.text("grep", json!({"pattern": "absent", "glob": "!*.bin"})),
        "No matches."
    );
    assert!(
        sandbox
            .text("grep", json!({"pattern": "f", "glob": "*.rs,*.md"}))
            .contains("pick no file. Put alternatives in braces")
    );
    assert!(
        sandbox
            .failure("grep", json!({"pattern": "f)(x"}), "invalid_input")
            .contains("literal")
    );
}

fn results_come_in_name_order(target: Target) {
    let sandbox = target.sandbox();
    // Files of very different sizes finish out of turn.
    let file = |number: usize| {
        (
            format!("{}/{number:03}", number / 40),
            "hit\n".repeat(if number.is_multiple_of(97) { 6000 } else { 1 }),
        )
    };
    let files: Vec<_> = (0..300).map(file).collect();
    sandbox.put(
        &files
            .iter()
            .map(|(name, content)| (name.as_str(), content))
            .collect::<Vec<_>>(),
    );
    let lines = files.iter().flat_map(|(name, content)| {
        (1..=content.len() / 4).map(move |line| format!("{name}:{line}:hit\n"))
    });
    let result = sandbox.call("grep", json!({"pattern": "hit"}));
    assert!(sandbox.whole_output(&result) == lines.collect::<String>());
    assert_eq!(result["data"]["files"], 300);
}

#[test]
fn a_tree_larger_than_what_is_read_ahead_comes_whole_and_in_order() {
    let sandbox = Target::Local.sandbox();
    let mut random = sandboxd_fuzz::Random(1);
    let mut expected = Vec::new();
    let mut files = vec![("7/.gitignore".to_owned(), "3/\n")];
    for number in 0..25_000 {
        let directories =
            Vec::from_iter((0..random.below(4)).map(|_| format!("{}/", random.below(10))));
        let path = format!("{}f{number}.txt", directories.concat());
        if !(path.starts_with("7/") && path.contains("/3/")) {
            expected.push(path.clone() + "\n");
        }
        files.push((path, ""));
    }
    expected.sort();
    sandbox.put(&Vec::from_iter(
        files.iter().map(|(path, content)| (path.as_str(), content)),
    ));
    for _ in 0..3 {
        let result = sandbox.call("glob", json!({"pattern": "*.txt"}));
        assert!(sandbox.whole_output(&result) == expected.concat());
        assert_eq!(
            result["data"]["omitted"]["ignored"]["examples"],
            json!(["7/0/3/", "7/1/3/", "7/2/3/", "7/3/", "7/4/3/"])
        );
    }
}
