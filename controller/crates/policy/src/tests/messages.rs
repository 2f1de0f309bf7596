//! Commit messages in here-documents.

use std::{fs, process::Command};

use proptest::{sample::select, strategy::Strategy, strategy::ValueTree, test_runner::TestRunner};

use super::{bash, expect, policy};
use crate::Decision::{Allow, Ask, Deny};

#[test]
fn a_message_in_a_quoted_here_document_is_plain_text() {
    let git = policy(&["bash(git *)", "bash(sh)"], &[], &["bash(rm *)"]);
    expect(
        &git,
        Allow,
        &[
            "git add . && git commit -m \"$(cat <<'EOF'\nDon't run `rm a` or $(rm b)\n\nMore\nEOF\n)\" && git log | head",
            "git commit -F - <<'EOF'\nFix $HOME\nEOF\ngit status",
        ],
    );
    expect(
        &git,
        Ask,
        &[
            "git commit -m \"$(cat <<EOF\n$(touch a)\nEOF\n)\"",
            "git commit -m \"$(cat <<'EOF'\nFix\nEOF\ntouch a\n)\"",
            "git commit -m \"$(cat file <<'EOF'\nFix\nEOF\n)\"",
            "git commit -F - <<'EOF'\nFix\nEOF\ntouch a",
            "sh <<'EOF'\ntouch a\nEOF",
        ],
    );
    expect(&git, Deny, &["git commit -F - <<'EOF'\nFix\nEOF\nrm a"]);
}

#[test]
fn no_shell_runs_a_part_of_a_message_that_was_allowed_as_text() {
    let pieces = [
        "\n", "\n", "\n", "EOF", "EOF", ")", ")\"", "\"", "'", "\\", "`", "$(", "(", " ", "\t",
        "#", ";", "text", "bad", "\nbad\n", "\r", "\u{1}",
    ];
    let frames = [
        ("git commit -m \"$(cat <<'EOF'\n", "\nEOF\n)\""),
        ("git commit -F - <<'EOF'\n", "\nEOF\n"),
    ];
    let scripts = (
        select(frames.to_vec()),
        proptest::collection::vec(select(pieces.to_vec()), 0..8),
    );
    let policy = policy(&["bash(git commit *)"], &[], &[]);
    let directory = tempfile::tempdir().unwrap();
    let mut runner = TestRunner::deterministic();
    let mut allowed = 0;
    for _ in 0..600 {
        let ((start, end), text) = scripts.new_tree(&mut runner).unwrap().current();
        let script = format!("{start}{}{end}", text.concat());
        if bash(&policy, &script).decision != Allow {
            continue;
        }
        allowed += 1;
        for shell in ["/bin/bash", "/bin/sh"] {
            let output = Command::new(shell)
                .args([
                    "-c",
                    &format!("git() {{ :; }}; bad() {{ : >ran; }}\n{script}"),
                ])
                .current_dir(directory.path())
                .output()
                .unwrap();
            let errors = String::from_utf8_lossy(&output.stderr);
            let files = fs::read_dir(directory.path()).unwrap().count();
            assert!(
                files == 0 && !errors.contains("not found"),
                "{shell}: {script:?}: {errors}"
            );
        }
    }
    assert!(allowed > 200, "only {allowed} were allowed");
}
