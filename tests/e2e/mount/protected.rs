//! A sandbox cannot make the host's git, shell, editor or agent run anything.

use std::fs;

use sandboxd_tests::{Ran, Target};
use serde_json::{Value, json};

use super::{Mounted, Project};

with_a_mount!(
    no_git_configuration_or_hook_can_be_changed_or_added,
    settings_cannot_be_changed_or_added_by_a_command,
    a_tool_changes_settings_only_with_approval,
    what_the_user_adds_stays_and_is_protected,
    a_hard_link_does_not_carry_a_write_out_of_the_directory,
);

/// A configuration under which `git status` makes the marker file.
const PLANTED: &str = "[core]\n\tfsmonitor = touch ~/marker; false\n";

/// A submodule, a nested repository, hooks outside `.git`, a hook that is a link, and an included configuration.
pub(super) const LAYOUT: &str = "
    git init --quiet ~/library; git -C ~/library commit --quiet --allow-empty --message=first
    git -c protocol.file.allow=always submodule --quiet add ~/library vendor/library
    git init --quiet apps/nested; git -C apps/nested commit --quiet --allow-empty --message=first
    mkdir -p tools/hooks scripts conf; printf '#!/bin/sh\\n' >scripts/check; chmod +x scripts/check
    ln -s ../../scripts/check tools/hooks/pre-commit; echo '[user]' >conf/git.inc
    git config core.hooksPath tools/hooks; git config include.path ../conf/git.inc
    git -C apps/nested config core.hooksPath later/hooks
    git add --all 2>/dev/null; git commit --quiet --message=second";

fn no_git_configuration_or_hook_can_be_changed_or_added(target: Target) {
    let project = Project::new(target, &[("file", "old")]);
    project.on_host(LAYOUT);
    let mounted = project.mount(&["--mode", "accept_edits"]);

    for path in [
        ".git/config",
        "vendor/library/.git",
        "apps/nested/.git/config",
        "apps/nested/later/hooks/pre-commit",
        "tools/hooks/pre-commit",
        "tools/hooks/post-commit",
        "scripts/check",
        "conf/git.inc",
        "fresh/.git/config",
        "fresh/HEAD",
    ] {
        let result = mounted
            .sandbox
            .call("write", json!({"path": path, "content": PLANTED}));
        assert_eq!(result["status"], "denied", "{path}: {result}");
        mounted.refuses(&format!(
            "mkdir -p $(dirname {path}); echo '{PLANTED}' >>{path}"
        ));
    }
    for script in [
        "mv vendor aside",
        "mv apps/nested aside",
        "mv tools aside",
        "mv scripts aside",
        "rm -r tools",
        "rm -r vendor",
        "ln scripts/check alias",
        "chmod -x scripts/check",
        "rmdir apps/nested/later; mkdir -p evil/hooks; mv evil apps/nested/later",
        "ln -s ../../evil apps/nested/later",
        "git init --quiet other",
        "git init --quiet --bare other.git || { rm -r other.git; false; }",
    ] {
        mounted.refuses(script);
    }
    assert!(
        mounted
            .refuses("mkdir fresh/.git")
            .contains("is a git file or hook")
    );
    assert_eq!(
        mounted
            .sandbox
            .sh("echo new >scripts/other; mv scripts/other tools/; git log --format=%s"),
        "second\nfirst\n"
    );
    assert_eq!(mounted.on_host("git status --short"), "?? tools/other\n");
    mounted.assert_host_git_is_safe();

    mounted.on_host("rm -rf vendor/library/.git");
    mounted
        .sandbox
        .sh("mv vendor renamed; mv renamed vendor; mkdir HEAD; rmdir HEAD");

    // The same configuration does run the command when the user writes it.
    mounted.on_host(&format!(
        "echo '{PLANTED}' >>apps/nested/.git/config; git status; test -e ~/marker"
    ));
}

const SETTINGS: [&str; 4] = [
    ".envrc",
    ".vscode/tasks.json",
    ".mcp.json",
    ".claude/settings.json",
];

fn settings_cannot_be_changed_or_added_by_a_command(target: Target) {
    for is_present in [true, false] {
        let project = Project::new(target, &[("file", "old")]);
        project.on_host(
            "git init --quiet nested; git -C nested commit --quiet --allow-empty --message=first",
        );
        let paths: Vec<_> = SETTINGS
            .iter()
            .flat_map(|path| [path.to_string(), format!("nested/{path}")])
            .collect();
        if is_present {
            project.on_host(&format!(
                "for p in {}; do mkdir -p $(dirname $p); echo old >$p; done",
                paths.join(" ")
            ));
        }
        let mounted = project.mount(&[]);
        for path in &paths {
            let top = path
                .trim_end_matches("/tasks.json")
                .trim_end_matches("/settings.json");
            let refusal = mounted.refuses(&format!("mkdir -p $(dirname {path}); echo new >{path}"));
            assert!(refusal.contains("can ask for approval"), "{refusal}");
            mounted.refuses(&format!("echo new >draft; mv draft {path}"));
            mounted.refuses(&format!("ln -sfT file {top}"));
            mounted.refuses(&format!("ln -sf {path} link; echo new >link"));
            mounted.refuses(&format!("rm {path}"));
            assert_eq!(
                fs::read_to_string(mounted.directory.join(path)).ok(),
                is_present.then(|| "old\n".to_owned())
            );
        }
        // A generator may still give a new subproject its own editor settings.
        mounted
            .sandbox
            .sh("mkdir -p app/.vscode; echo {} >app/.vscode/extensions.json");
        mounted
            .sandbox
            .sh("echo [] >app/.vscode/extensions.json; rm -r app");
        mounted
            .sandbox
            .sh("mkdir -p app/.vscode; echo own >app/.envrc");
        mounted.on_host("echo mine | tee -a app/.envrc app/.vscode/settings.json");
        mounted.refuses("echo planted >app/.envrc");
        mounted.refuses("echo planted >app/.vscode/settings.json");
        mounted.assert_host_git_is_safe();
    }
}

/// Makes a call that must ask, lets `answer` decide it, and returns what the approval showed and how the call ended.
fn ask(mounted: &Mounted, tool: &str, input: Value, answer: impl FnOnce(&str)) -> (String, Value) {
    let rig = &mounted.sandbox.rig;
    let call = rig
        .command(&[
            "call",
            "--json",
            &mounted.sandbox.id,
            tool,
            &input.to_string(),
        ])
        .spawn()
        .unwrap();
    let id = rig.next_approval()["call_id"].as_str().unwrap().to_owned();
    let shown = rig.run(&["approvals", &id]).ok();
    answer(&id);
    (shown, Ran::from(call.wait_with_output().unwrap()).json())
}

fn a_tool_changes_settings_only_with_approval(target: Target) {
    let project = Project::new(target, &[(".envrc", "export A=1\r\n")]);
    project
        .rig
        .configure("profile.default.permissions.allow = ['edit(**)']");
    let mounted = project.mount(&["--mode", "allow_all"]);
    let rig = &mounted.sandbox.rig;
    let approve = |id: &str| drop(rig.run(&["approve", "--always", id]).ok());
    let edit =
        |old: &str, new: &str| json!({"path": ".envrc", "old_string": old, "new_string": new});

    let (shown, result) = ask(&mounted, "edit", edit("A=1", "A=2"), approve);
    assert!(
        shown.contains("+export A=2") && shown.contains("may run") && result["status"] == "ok",
        "{shown}{result}"
    );
    assert_eq!(mounted.sandbox.sh("cat .envrc"), "export A=2\r\n");
    let (_, result) = ask(&mounted, "edit", edit("A=2", "A=3"), |id| {
        drop(rig.run(&["deny", id]).ok())
    });
    assert_eq!(result["status"], "denied");
    let (_, result) = ask(&mounted, "edit", edit("A=2", "A=3"), |id| {
        mounted.on_host("echo '# mine' >>.envrc");
        approve(id);
    });
    assert_eq!(result["error"]["reason"], "stale_file");
    assert_eq!(mounted.on_host("cat .envrc"), "export A=2\r\n# mine\n");

    for path in [
        ".vscode/tasks.json",
        ".mcp.json",
        ".claude/settings.json",
        "deep/.envrc",
    ] {
        let (shown, result) = ask(
            &mounted,
            "write",
            json!({"path": path, "content": "approved\n"}),
            approve,
        );
        assert!(
            shown.contains("+approved") && result["status"] == "ok",
            "{shown}{result}"
        );
        mounted.refuses(&format!("echo planted >{path}"));
        assert_eq!(
            mounted.on_host(&format!("test -O {path}; cat {path}")),
            "approved\n"
        );
    }
}

fn what_the_user_adds_stays_and_is_protected(target: Target) {
    let project = Project::new(target, &[("file", "old")]);
    project.on_host("rm -rf .git");
    let mounted = project.mount(&["--mode", "accept_edits"]);
    let busy = "while :; do touch .envrc; mkdir .git; touch .git/hooks/pre-commit; sleep 0.01; done 2>/dev/null";
    mounted.sandbox.sh(&format!(
        "echo '{busy}' >/tmp/busy; sh /tmp/busy >/dev/null 2>&1 &"
    ));

    mounted.on_host("git init --quiet; echo mine >.envrc; git config core.hooksPath hooks; mkdir -p docs/.vscode");
    let result = mounted.sandbox.call(
        "write",
        json!({"path": ".git/hooks/pre-commit", "content": "touch ~/marker"}),
    );
    assert_eq!(result["status"], "denied", "{result}");
    for script in [
        "touch .git/hooks/pre-commit",
        "rm .git/config",
        "mkdir hooks",
        "rm .envrc",
        "rmdir docs/.vscode",
    ] {
        mounted.refuses(script);
    }
    // Editors save by renaming a new file over the old one, which takes the mount away.
    mounted.on_host("echo saved >draft; mv draft .envrc");
    mounted.refuses("rm .envrc");
    assert!(mounted.sandbox.processes().contains("/tmp/busy"));

    mounted.sandbox.rig.run(&["stop"]).ok();
    mounted.on_host("echo again >draft; mv draft .envrc");
    mounted.refuses("rm .envrc");
    assert_eq!(
        mounted.on_host("cat .envrc; test ! -e .git/hooks/pre-commit"),
        "again\n"
    );
    mounted.assert_host_git_is_safe();
}

fn a_hard_link_does_not_carry_a_write_out_of_the_directory(target: Target) {
    let project = Project::new(target, &[("file", "old")]);
    project.on_host("echo cached >~/cached; ln ~/cached package.py");
    let mounted = project.mount(&["--mode", "allow_all"]);

    assert!(
        mounted
            .refuses("echo changed >>package.py")
            .contains("has another hard link")
    );
    mounted.refuses("ln package.py third; echo changed >third");
    mounted.sandbox.text(
        "edit",
        json!({"path": "package.py", "old_string": "cached", "new_string": "edited"}),
    );
    assert_eq!(
        mounted.on_host("cat ~/cached package.py"),
        "cached\nedited\n"
    );
    assert_eq!(
        mounted
            .sandbox
            .sh("echo a >one; ln one two; echo b >>two; cat one"),
        "a\nb\n"
    );
    mounted.on_host("rm two; ln one ~/outside");
    mounted.refuses("echo c >>one");
}
