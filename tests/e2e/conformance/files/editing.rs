//! The `edit` tool.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    thread,
};

use sandboxd_tests::{Target, UserMode};
use serde_json::json;

use super::{edit, utf16};

everywhere!(
    an_edit_changes_only_the_bytes_of_its_match,
    a_failed_edit_says_where_to_look,
    an_edit_keeps_the_mode_and_goes_through_links,
    parallel_edits_all_land
);

with_a_shell!(an_edit_keeps_the_owner_and_obeys_permissions);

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
        let owner = match target {
            Target::LocalImage(UserMode::Emulated) => "0 0",
            _ => "1234 2345",
        };
        assert_eq!(
            sandbox.sh("stat -c '%a %u %g' script; cat script"),
            format!("750 {owner}\nnew\n")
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
