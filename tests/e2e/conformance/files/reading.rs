//! The `read` and `ls` tools.

use sandboxd_tests::Target;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::utf16;

everywhere!(
    every_encoding_with_a_mark_reads_as_text,
    reads_are_paged_by_lines_and_inside_a_huge_one,
    what_is_not_text_is_an_image_or_a_clear_error
);

with_a_shell!(a_huge_directory_is_listed_whole);

fn every_encoding_with_a_mark_reads_as_text(target: Target) {
    let sandbox = target.sandbox();
    for content in [
        "é\nb".into(),
        "\u{feff}é\r\nb\r\n".into(),
        utf16("\u{feff}é\r\nb\r\n"),
    ] {
        sandbox.put(&[("file", &content)]);
        let result = sandbox.call("read", json!({"path": "file"}));
        assert_eq!(result["text"], "     1\té\n     2\tb\n");
        assert_eq!(
            result["data"]["sha256"],
            hex::encode(Sha256::digest(&content))
        );
        assert_eq!(
            sandbox.text("grep", json!({"pattern": "^é$"})),
            "file:1:é\n"
        );
    }
    sandbox.put(&[("file", b"caf\xe9 noir\n")]);
    assert!(
        sandbox
            .text("read", json!({"path": "file"}))
            .starts_with("     1\tcaf\u{fffd} noir\n[The file is not valid UTF-8")
    );
    assert_eq!(
        sandbox.text("grep", json!({"pattern": "caf. noir"})),
        "file:1:caf\u{fffd} noir\n"
    );
    assert!(
        sandbox
            .text("grep", json!({"pattern": "café"}))
            .contains("not in UTF-8")
    );
}

fn reads_are_paged_by_lines_and_inside_a_huge_one(target: Target) {
    let sandbox = target.sandbox();
    let lines: String = (1..=3000)
        .map(|number| format!("this is line number {number}\n"))
        .collect();
    let huge = format!("{}needle at the end", "é ".repeat(1_700_000));
    sandbox.put(&[
        ("lines", &lines),
        ("huge", &huge),
        ("empty", &String::new()),
    ]);
    let mut joined = String::new();
    let mut offset = json!(1);
    while !offset.is_null() {
        let page = sandbox.call("read", json!({"path": "lines", "offset": offset}));
        joined.extend(
            page["text"]
                .as_str()
                .unwrap()
                .split_inclusive('\n')
                .filter_map(|line| Some(line.split_once('\t')?.1)),
        );
        offset = page["data"]["next_offset"].clone();
    }
    assert!(joined == lines);
    let two = sandbox.text("read", json!({"path": "lines", "offset": 7, "limit": 1}));
    assert_eq!(
        two,
        "     7\tthis is line number 7\n[Lines 7 to 7 of 3000. Read on with offset 8]"
    );
    assert!(
        sandbox
            .failure(
                "read",
                json!({"path": "lines", "offset": 3001}),
                "invalid_input"
            )
            .contains("3000 lines")
    );
    assert_eq!(
        sandbox.text("read", json!({"path": "empty"})),
        "[The file is empty]"
    );

    let found = sandbox.text("grep", json!({"pattern": "needle"}));
    assert!(
        found.len() < 1000
            && found.starts_with("huge:1:[…3399")
            && found.ends_with("é needle at the end\n"),
        "{found}"
    );
    let read = sandbox.call("read", json!({"path": "huge"}));
    let page = sandbox.call(
        "read_tool_result",
        json!({"call_id": read["call_id"], "offset": 7 + huge.len() - 20}),
    );
    assert_eq!(
        (&read["truncated"], &page["data"]["content"]),
        (&json!(true), &json!("é needle at the end\n"))
    );
}

fn what_is_not_text_is_an_image_or_a_clear_error(target: Target) {
    let sandbox = target.sandbox();
    let png = crate::builtin::images::blank_png(1, 1);
    sandbox.put(&[("picture", &png[..]), ("program", b"\x7fELF\0\0")]);
    let image = sandbox.call("read", json!({"path": "picture"}));
    assert_eq!(
        image["images"],
        json!([{"media_type": "image/png", "data": base64::Engine::encode(&base64::prelude::BASE64_STANDARD, &png)}])
    );
    for (path, reason, cause) in [
        ("program", "invalid_input", "binary"),
        (".", "invalid_input", "directory"),
        ("/dev/zero", "invalid_input", "device"),
        ("missing", "not_found", "/missing"),
    ] {
        assert!(
            sandbox
                .failure("read", json!({"path": path}), reason)
                .contains(cause),
            "{path}"
        );
    }
}

fn a_huge_directory_is_listed_whole(target: Target) {
    let sandbox = target.sandbox();
    // The directory is in memory, where this many files are quick to create and delete.
    sandbox.sh("cd /dev/shm; seq 1000001 1200000 | sed s/^/a-name-of-some-length-/ | xargs touch");
    for (tool, input, count) in [
        ("ls", json!({"path": "/dev/shm"}), "entries"),
        ("glob", json!({"pattern": "/dev/shm/*"}), "files"),
    ] {
        let result = sandbox.call(tool, input);
        assert_eq!(result["data"][count], 200_000, "{}", result["error"]);
        assert!(
            result["text"]
                .as_str()
                .unwrap()
                .lines()
                .last()
                .unwrap()
                .contains("-1200000")
        );
    }
}
