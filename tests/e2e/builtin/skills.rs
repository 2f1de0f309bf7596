//! `load_skill`.

use std::{fs, os::unix::fs::symlink};

use sandboxd_tests::{Rig, Target};
use serde_json::json;

use super::{as_saved, sandbox_with};

const SKILL: &str =
    "---\ndescription: >\n  Writes a résumé,\n  in full.\n---\n\n# Steps\n\nRun scripts/go.\n";

with_a_shell!(a_skill_is_listed_and_its_files_are_copied_in);

fn a_skill_is_listed_and_its_files_are_copied_in(target: Target) {
    let rig = target.rig();
    let directory = rig.directory(&[
        ("cv/SKILL.md", SKILL),
        ("cv/scripts/go", "\u{feff}#!/bin/sh\r\necho ran\r\n"),
        ("cv/.env", ""),
        ("cv/scripts/plain.sh", "cd /tmp\r\necho too\r\n"),
    ]);
    symlink(
        rig.directory(&[("private", "")]).join("private"),
        directory.join("cv/link"),
    )
    .unwrap();
    let config = fs::read_to_string(rig.home().join("config.toml")).unwrap_or_default();
    fs::write(
        rig.home().join("config.toml"),
        format!("{config}\n[profile.default.skills]\npaths = [{directory:?}]"),
    )
    .unwrap();
    let sandbox = target.sandbox_in(rig, &[]);
    assert!(
        sandbox
            .rig
            .run(&["tools", "--json", &sandbox.id])
            .ok()
            .contains(r"\n- cv: Writes a résumé, in full.")
    );
    for _ in 0..2 {
        let result = sandbox.call("load_skill", json!({"name": "cv"}));
        let text = result["text"].as_str().unwrap();
        assert!(
            text.starts_with("# Steps\n\nRun scripts/go.") && text.contains("link is left out"),
            "{text}"
        );
        let script = format!(
            "cd '{}' && ls -A && scripts/go && sh scripts/plain.sh",
            result["data"]["path"].as_str().unwrap()
        );
        assert_eq!(sandbox.sh(&script), "SKILL.md\nscripts\nran\ntoo\n");
    }
    for name in ["../cv", "/etc", "cv/scripts", ".", ""] {
        sandbox.failure("load_skill", json!({"name": name}), "invalid_input");
    }
    assert!(
        sandbox
            .failure("load_skill", json!({"name": "other"}), "not_found")
            .contains("the skills are: cv")
    );
}

#[test]
fn a_skill_as_people_save_it_loads_the_same_or_names_its_flaw() {
    let rig = Rig::default();
    let saved = as_saved(SKILL);
    let directory = rig.directory::<&str>(&[]);
    let save = |name: &str, bytes: &[u8]| {
        fs::create_dir_all(directory.join(name))
            .and_then(|()| fs::write(directory.join(name).join("SKILL.md"), bytes))
            .unwrap();
    };
    for (name, bytes) in &saved {
        save(name, bytes);
    }
    let sandbox = sandbox_with(rig, &format!("skills.paths = [{directory:?}]"));
    assert_eq!(
        sandbox
            .rig
            .run(&["tools", "--json", &sandbox.id])
            .ok()
            .matches("Writes a résumé, in full.")
            .count(),
        6
    );
    for (name, _) in saved {
        assert!(
            sandbox
                .text("load_skill", json!({"name": name}))
                .starts_with("# Steps\n\nRun scripts/go.\n"),
            "{name}"
        );
    }
    for (bytes, words) in [
        (&*encoding_rs::WINDOWS_1252.encode(SKILL).0, "is not UTF-8"),
        (b"# Steps", "has no front matter"),
        (b"---\nname: x\n---\n", "description"),
        (
            b"---\nname: ../x\ndescription: A\n---\n",
            "has the name \"../x\"",
        ),
        (
            b"---\nname: plain\ndescription: A\n---\n",
            "has the name of the one in",
        ),
    ] {
        save("wrong", bytes);
        let listed = sandbox.rig.run(&["tools", "--json"]);
        let failure = sandbox.failure("load_skill", json!({"name": "wrong"}), "not_found");
        for report in [&*listed.ok(), &*failure] {
            let report = report.replace("\\\"", "\"");
            assert!(
                report.contains("wrong/SKILL.md") && report.contains(words),
                "{report}"
            );
        }
        sandbox.data("load_skill", json!({"name": "plain"}));
    }
}

#[test]
fn a_bad_skill_stops_create_only_if_no_other_loads() {
    let rig = Rig::default();
    let directory = rig.directory(&[
        ("bad/SKILL.md", "# Steps"),
        (
            "pdf/SKILL.md",
            "---\ndescription: Use when: a PDF is named\n---\nRead it.",
        ),
    ]);
    let sandbox = sandbox_with(rig, &format!("skills.paths = [{directory:?}]"));
    let text = sandbox.text("load_skill", json!({"name": "pdf"}));
    assert!(text.starts_with("Read it."), "{text}");

    fs::remove_dir_all(directory.join("pdf")).unwrap();
    let created = sandbox.rig.run(&["create"]);
    created.refused(2, &["bad/SKILL.md", "has no front matter"]);
}
