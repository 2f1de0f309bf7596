//! The `write` tool, and replacing a file.

use std::fs;

use sandboxd_tests::Target;
use serde_json::json;

everywhere!(
    large_files_cross_whole,
    a_write_makes_directories_and_honours_a_hash
);

with_a_shell!(splitting_a_hard_link_is_reported);

fn large_files_cross_whole(target: Target) {
    let sandbox = target.sandbox();
    let large = (0..=250).collect::<Vec<u8>>().repeat((50 << 20) / 251 + 1);
    sandbox.put(&[("large", &large)]);
    assert!(sandbox.get("large") == large);
    for size in [300 << 10, 6 << 20] {
        sandbox.text(
            "write",
            json!({"path": "text", "content": "y".repeat(size)}),
        );
        assert!(sandbox.get("text") == b"y".repeat(size));
    }
}

fn a_write_makes_directories_and_honours_a_hash(target: Target) {
    let sandbox = target.sandbox();
    let path = "new directory/$(odd) 'ñame'.txt";
    let first = sandbox.call(
        "write",
        json!({"path": path, "content": "one\r\n", "expected_sha256": ""}),
    );
    assert_eq!(
        (&first["data"]["created"], sandbox.get(path)),
        (&json!(true), b"one\r\n".to_vec())
    );
    let again = json!({"path": path, "content": "two", "expected_sha256": first["data"]["sha256"]});
    sandbox.text("write", again.clone());
    sandbox.failure("write", again, "stale_file");
    sandbox.failure(
        "write",
        json!({"path": "new directory", "content": ""}),
        "invalid_input",
    );
    assert_eq!(
        sandbox.text("ls", json!({"path": "new directory"})),
        "$(odd) 'ñame'.txt  (3 bytes)\n"
    );
}

fn splitting_a_hard_link_is_reported(target: Target) {
    let sandbox = target.sandbox();
    let notebook = r#"{"cells": [], "nbformat": 4, "nbformat_minor": 5}"#;
    sandbox.put(&[("twin", notebook)]);
    for (tool, input) in [
        (
            "edit",
            json!({"path": "file", "old_string": "5", "new_string": "4"}),
        ),
        ("write", json!({"path": "file", "content": "new"})),
        (
            "notebook_edit",
            json!({"path": "file", "mode": "insert", "new_source": "1"}),
        ),
    ] {
        sandbox.sh("ln -f twin file");
        let result = sandbox.call(tool, input);
        assert!(
            result["text"]
                .as_str()
                .unwrap()
                .contains("split from its 1 other hard link"),
            "{result}"
        );
        assert_eq!(result["data"]["split_links"], 1);
    }
    assert!(
        !sandbox
            .text("write", json!({"path": "file", "content": "alone"}))
            .contains("hard link")
    );

    sandbox.sh("ln -f twin file");
    let directory = sandbox.rig.directory(&[("file", "host")]);
    fs::hard_link(directory.join("file"), directory.join("twin")).unwrap();
    let on_host = directory.join("file").display().to_string();
    let inside = format!("{}:file", sandbox.id);
    sandbox
        .rig
        .run(&["cp", &on_host, &inside])
        .refused(0, &["\"file\" was split"]);
    sandbox
        .rig
        .run(&["cp", &inside, &on_host])
        .refused(0, &["\"file\" was split"]);
    assert_eq!(sandbox.rig.run(&["cp", &inside, &on_host]).stderr, "");
    assert_eq!(sandbox.get("twin"), notebook.as_bytes());
}
