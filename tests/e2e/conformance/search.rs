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
    grep_counts_and_stops_at_a_limit,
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
        "a.rs\nb.md\n[Not searched: 1 binary]"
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

fn grep_counts_and_stops_at_a_limit(target: Target) {
    let sandbox = target.sandbox();
    sandbox.put(&[("a", "x x\n2\n3\n4\nx\n"), ("b", "x\n"), ("c", "y\n")]);
    for (mut input, text, has_more) in [
        (
            json!({"count": true}),
            "a:2\nb:1\n[3 matching lines in 2 files]",
            None,
        ),
        (json!({"limit": 3}), "a:1:x x\na:5:x\nb:1:x\n", Some(false)),
        (
            json!({"limit": 1, "context": 1}),
            "a:1:x x\na-2-2\n[Stopped at the limit of 1 match. There are more]",
            Some(true),
        ),
        (
            json!({"limit": 1, "files_only": true}),
            "a\n[Stopped at the limit of 1 file. There are more]",
            Some(true),
        ),
        (
            json!({"limit": 1, "count": true}),
            "a:2\n[Stopped at the limit of 1 file. There are more]",
            Some(true),
        ),
    ] {
        input["pattern"] = "x".into();
        let result = sandbox.call("grep", input);
        assert_eq!(result["text"], text);
        assert_eq!(result["data"]["has_more"].as_bool(), has_more);
        assert_eq!(result["data"]["complete"], has_more != Some(true));
    }
    sandbox.failure("grep", json!({"pattern": "x", "limit": 0}), "invalid_input");
}

#[test]
fn a_limit_gives_the_first_results_and_leaves_the_rest_unsearched() {
    let sandbox = Target::Local.sandbox();
    sandbox.sh("for n in $(seq 1000 3999); do printf 'hit\\nhit\\n' >$n; done; printf '\\0' >last");
    let all = sandbox.call("grep", json!({"pattern": "hit"}));
    assert_eq!(all["data"]["omitted"]["binary"]["count"], 1);
    let all = sandbox.whole_output(&all);
    for limit in [1, 31, 32, 33, 101] {
        let result = sandbox.call("grep", json!({"pattern": "hit", "limit": limit}));
        let first: String = all.split_inclusive('\n').take(limit).collect();
        let text = result["text"].as_str().unwrap();
        assert_eq!(text.split_once('[').unwrap().0, first);
        assert_eq!(result["data"]["omitted"], json!({}));
    }
}

#[test]
fn what_was_skipped_takes_one_line_and_is_named_only_without_matches() {
    let sandbox = Target::Local.sandbox();
    sandbox.put(&[
        (".gitignore", "out/\n"),
        ("out/a", "word"),
        ("text", "word"),
        ("1.bin", "\0"),
        ("2.bin", "\0"),
        ("3.bin", "\0"),
    ]);
    assert_eq!(
        sandbox.text("grep", json!({"pattern": "word"})),
        "text:1:word\n[Not searched: 1 ignored (set include_ignored), 3 binary]"
    );
    assert_eq!(
        sandbox.text("grep", json!({"pattern": "absent"})),
        "No matches.\n[Not searched: 1 ignored (out/; set include_ignored), 3 binary (1.bin, 2.bin, …)]"
    );
}
