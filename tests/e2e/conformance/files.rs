//! The read, write, edit and ls tools, and `cp`. None of them needs a shell.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    thread,
};

use sandboxd_tests::{Sandbox, Target};
use serde_json::json;
use sha2::{Digest, Sha256};

everywhere!(
    an_edit_changes_only_the_bytes_of_its_match,
    every_encoding_with_a_mark_reads_as_text,
    a_failed_edit_says_where_to_look,
    an_edit_keeps_the_mode_and_goes_through_links,
    reads_are_paged_by_lines_and_inside_a_huge_one,
    what_is_not_text_is_an_image_or_a_clear_error,
    large_files_cross_whole,
    parallel_edits_all_land,
    a_write_makes_directories_and_honours_a_hash,
    no_placeholder_is_written_over_the_data_that_it_stands_for,
    text_that_only_looks_like_a_placeholder_is_written,
    cp_refuses_a_read_only_file_and_copies_nothing,
    cp_keeps_the_mode_of_a_file_that_it_replaces,
);

with_a_shell!(
    a_huge_directory_is_listed_whole,
    an_edit_keeps_the_owner_and_obeys_permissions,
    splitting_a_hard_link_is_reported
);

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn edit(sandbox: &Sandbox, path: &str, old: &str, new: &str) -> String {
    sandbox.text(
        "edit",
        json!({"path": path, "old_string": old, "new_string": new}),
    )
}

fn an_edit_changes_only_the_bytes_of_its_match(target: Target) {
    let sandbox = target.sandbox();
    let latin1 = |word: &str| [word.as_bytes(), &b"\n".repeat(49), b"caf\xe9\n"].concat();
    let cases: [(Vec<u8>, &str, &str, Vec<u8>); 7] = [
        (
            b"a\r\nb\r\nc\r\n".into(),
            "a\nb",
            "x\ny\nz",
            b"x\r\ny\r\nz\r\nc\r\n".into(),
        ),
        (
            b"a\nb\r\nc\r\nd\n".into(),
            "b\nc",
            "x\ny",
            b"a\nx\r\ny\r\nd\n".into(),
        ),
        (latin1("old"), "old", "new", latin1("new")),
        (
            "\u{feff}old é\n".into(),
            "old",
            "nëw",
            "\u{feff}nëw é\n".into(),
        ),
        ("old é\n".into(), "old", "nëw", "nëw é\n".into()),
        (
            utf16("\u{feff}old\r\n😀\r\n"),
            "old\n",
            "nëw\nline\n",
            utf16("\u{feff}nëw\r\nline\r\n😀\r\n"),
        ),
        (
            b"\told\n\t\tlast".into(),
            "old",
            "$1 \\0",
            b"\t$1 \\0\n\t\tlast".into(),
        ),
    ];
    for (before, old, new, after) in cases {
        sandbox.put(&[("file", before)]);
        edit(&sandbox, "file", old, new);
        assert_eq!(sandbox.get("file"), after, "{old:?}");
    }
    sandbox.put(&[("file", latin1("old"))]);
    assert!(
        sandbox
            .failure(
                "edit",
                json!({"path": "file", "old_string": "old", "new_string": "€"}),
                "invalid_input"
            )
            .contains("not UTF-8")
    );
    assert_eq!(sandbox.get("file"), latin1("old"));
    // In Shift JIS, the second byte of this character is an "A".
    sandbox.put(&[("file", b"\x83A A")]);
    sandbox.failure(
        "edit",
        json!({"path": "file", "old_string": "A", "new_string": "B", "replace_all": true}),
        "invalid_input",
    );
}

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

fn a_failed_edit_says_where_to_look(target: Target) {
    let sandbox = target.sandbox();
    let content = "import os\n\n\n\ndef total(items):\n\treturn sum(items)\n\nx = 1\nx = 1\n";
    sandbox.put(&[("a.py", content)]);
    let missing = sandbox.failure(
        "edit",
        json!({"path": "a.py", "old_string": "    return sum(item)", "new_string": "y"}),
        "not_found",
    );
    assert!(
        missing.contains("closest match") && missing.contains("     6\t\treturn sum(items)"),
        "{missing}"
    );
    let several = sandbox.failure(
        "edit",
        json!({"path": "a.py", "old_string": "x = 1", "new_string": "y"}),
        "ambiguous_match",
    );
    assert!(
        several.contains("2 times:\n  line 8: x = 1\n  line 9: x = 1"),
        "{several}"
    );
    sandbox.failure(
        "edit",
        json!({"path": "b.py", "old_string": "x", "new_string": "y"}),
        "not_found",
    );
    sandbox.failure(
        "edit",
        json!({"path": "a.py", "old_string": "os", "new_string": "y", "expected_sha256": "0".repeat(64)}),
        "stale_file",
    );
    assert_eq!(sandbox.get("a.py"), content.as_bytes());
    let all = sandbox.text(
        "edit",
        json!({"path": "a.py", "old_string": "x = 1", "new_string": "x = 2", "replace_all": true}),
    );
    assert!(
        all.contains("@@ -5,5 +5,5 @@")
            && all.contains("-x = 1\n-x = 1\n+x = 2\n+x = 2\n[Made 2 replacements"),
        "{all}"
    );
}

fn an_edit_keeps_the_mode_and_goes_through_links(target: Target) {
    let sandbox = target.sandbox();
    let directory = sandbox
        .rig
        .directory(&[("real/script", "one two\n"), ("real/inner/other", "")]);
    fs::set_permissions(
        directory.join("real/script"),
        PermissionsExt::from_mode(0o750),
    )
    .unwrap();
    for (link, to) in [
        ("link", "real/script"),
        ("short", "real/inner"),
        ("real/inner/up", "../script"),
    ] {
        symlink(to, directory.join(link)).unwrap();
    }
    sandbox.put_dir(&directory);
    assert!(edit(&sandbox, "link", "one", "1").contains("/real/script\n"));
    edit(&sandbox, "short/up", "two", "2");
    let copy = sandbox.fetch(".");
    assert_eq!(fs::read(copy.join("real/script")).unwrap(), b"1 2\n");
    assert_eq!(
        fs::metadata(copy.join("real/script"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o750
    );
    assert!(copy.join("link").is_symlink() && copy.join("real/inner/up").is_symlink());
    assert_eq!(
        sandbox.text("ls", json!({})),
        "link -> real/script\nreal/\nshort -> real/inner\n"
    );
    assert_eq!(
        sandbox.text("ls", json!({"path": "real"})),
        "inner/\nscript  (4 bytes)\n"
    );
}

fn an_edit_keeps_the_owner_and_obeys_permissions(target: Target) {
    let sandbox = target.sandbox();
    sandbox.sh("echo old >script; chmod 750 script");
    if sandbox.sh("id -u") == "0\n" {
        sandbox.sh("chown 1234:2345 script");
        edit(&sandbox, "script", "old", "new");
        assert_eq!(
            sandbox.sh("stat -c '%a %u %g' script; cat script"),
            "750 1234 2345\nnew\n"
        );
        return;
    }
    sandbox.sh("chmod 444 script; mkdir closed; echo old >closed/open; chmod 555 closed");
    sandbox.failure(
        "edit",
        json!({"path": "script", "old_string": "old", "new_string": "new"}),
        "permission_denied",
    );
    sandbox.failure(
        "write",
        json!({"path": "/etc/passwd", "content": ""}),
        "permission_denied",
    );
    edit(&sandbox, "closed/open", "old", "n");
    assert_eq!(
        sandbox.sh("cat script closed/open; ls -A"),
        "old\nn\nclosed\nscript\n"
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
    sandbox.put(&[
        ("picture", &b"\x89PNG\r\n\x1a\n\0"[..]),
        ("program", b"\x7fELF\0\0"),
    ]);
    let image = sandbox.call("read", json!({"path": "picture"}));
    assert_eq!(
        image["images"],
        json!([{"media_type": "image/png", "data": "iVBORw0KGgoA"}])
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

fn parallel_edits_all_land(target: Target) {
    let sandbox = &target.sandbox();
    let content = |word: &str| {
        (0..20)
            .map(|number| format!("<{word} {number}>\n"))
            .collect::<String>()
    };
    let directory = sandbox.rig.directory(&[("file", content("old"))]);
    symlink("file", directory.join("link")).unwrap();
    sandbox.put_dir(&directory);
    thread::scope(|scope| {
        for number in 0..20 {
            scope.spawn(move || {
                edit(
                    sandbox,
                    ["file", "link"][number % 2],
                    &format!("<old {number}>"),
                    &format!("<new {number}>"),
                )
            });
        }
    });
    assert_eq!(sandbox.get("file"), content("new").as_bytes());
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

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o7777
}

fn cp_refuses_a_read_only_file_and_copies_nothing(target: Target) {
    let sandbox = target.sandbox();
    let rig = &sandbox.rig;
    let old = rig.directory(&[("a", "old"), ("sub/locked", "old")]);
    let new = rig.directory(&[("a", "new"), ("sub/locked", "new"), ("z", "new")]);
    set_mode(&old.join("sub/locked"), 0o444);
    let inside = |path: &str| format!("{}:{path}", sandbox.id);
    let contents = |directory: &Path| format!("{}/.", directory.display());
    // The second copy meets a read-only file that already has the content.
    for (directory, name) in [(&old, "old/"), (&old, "old/"), (&new, "new/")] {
        rig.run(&["cp", &contents(directory), &inside(name)]).ok();
    }

    rig.run(&["cp", &contents(&new), &inside("old")])
        .refused(1, &["sub/locked", "read-only"]);
    rig.run(&["cp", &inside("new/."), &contents(&old)])
        .refused(1, &["sub/locked", "read-only"]);
    rig.run(&[
        "cp",
        &inside("new/a"),
        old.join("sub/locked").to_str().unwrap(),
    ])
    .refused(1, &["read-only"]);

    for directory in [sandbox.fetch("old"), old] {
        assert_eq!(directory.read_dir().unwrap().count(), 2);
        assert_eq!(
            ["a", "sub/locked"].map(|name| fs::read_to_string(directory.join(name)).unwrap()),
            ["old", "old"]
        );
        assert_eq!(mode(&directory.join("sub/locked")), 0o444);
    }
}

fn cp_keeps_the_mode_of_a_file_that_it_replaces(target: Target) {
    let sandbox = target.sandbox();
    let rig = &sandbox.rig;
    for (old_mode, new_mode, result) in [
        (0o664, 0o600, 0o664),
        (0o755, 0o444, 0o755),
        (0o640, 0o777, 0o750),
    ] {
        let directory = rig.directory(&[("old", "old"), ("new", "new")]);
        set_mode(&directory.join("old"), old_mode);
        set_mode(&directory.join("new"), new_mode);
        let inside = format!("{}:{old_mode}", sandbox.id);
        rig.run(&["cp", directory.to_str().unwrap(), &inside]).ok();

        rig.run(&[
            "cp",
            directory.join("new").to_str().unwrap(),
            &format!("{inside}/old"),
        ])
        .ok();
        rig.run(&[
            "cp",
            &format!("{inside}/new"),
            directory.join("old").to_str().unwrap(),
        ])
        .ok();

        for file in [
            sandbox.fetch(&format!("{old_mode}/old")),
            directory.join("old"),
        ] {
            assert_eq!(
                (fs::read_to_string(&file).unwrap().as_str(), mode(&file)),
                ("new", result)
            );
        }
    }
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
