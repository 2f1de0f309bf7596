//! The examples of the README and the docs. Those that need a forge, a cluster or an image run in those suites, and here
//! their configuration is loaded and their commands are parsed.

use std::{fs, path::Path, thread};

use sandboxd_tests::{Ran, Rig, Service, loopback::Response};

use crate::copy::repository;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Returns the path and text of every Markdown page at the repository's root and under `docs/`.
fn pages() -> Vec<(String, String)> {
    let mut pages = Vec::new();
    let mut pending = vec!["docs".to_owned()];
    for entry in fs::read_dir(ROOT).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if name.ends_with(".md") {
            pending.push(name);
        }
    }
    while let Some(name) = pending.pop() {
        let path = Path::new(ROOT).join(&name);
        if path.is_dir() {
            for entry in fs::read_dir(path).unwrap() {
                pending.push(format!("{name}/{}", entry.unwrap().file_name().display()));
            }
        } else if name.ends_with(".md") {
            pages.push((name, fs::read_to_string(path).unwrap()));
        }
    }
    pages
}

fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = fs::read_to_string(format!("{ROOT}/{page}")).unwrap();
    text.split(&format!("```{language}\n"))
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap().into())
        .collect()
}

fn shell(rig: &Rig, directory: &Path, script: &str) -> String {
    let script = format!("sandboxctl() {{ \"$0\" \"$@\"; }}\n{script}");
    Ran::from(
        rig.program("sh")
            .args(["-ec", &script])
            .arg(&rig.binary)
            .current_dir(directory)
            .output()
            .unwrap(),
    )
    .ok()
}

#[test]
fn every_configuration_loads() {
    let rig = Rig::default();
    let mut profiles = 0;
    for (page, _) in pages()
        .into_iter()
        .filter(|(page, _)| page != "docs/guides/library.md")
    {
        for block in blocks(&page, "toml") {
            let declared = if page == "docs/guides/tool-selection.md" {
                blocks("docs/guides/declared.md", "toml").remove(0)
            } else {
                String::new()
            };
            let table: toml::Table = block.parse().unwrap();
            // This block is Codex's configuration.
            if table.contains_key("mcp_servers") {
                continue;
            }
            let own = if table.contains_key("profile") || table.contains_key("images") {
                ""
            } else {
                "[profile.default]\ntools = ['*']"
            };
            rig.configure(&format!("{block}\n{declared}\n{own}"));
            for name in table.get("profile").map_or(vec!["default"], |all| {
                all.as_table().unwrap().keys().map(String::as_str).collect()
            }) {
                let ran = rig.run(&[
                    "policy",
                    "check",
                    "--profile",
                    name,
                    "todo_write",
                    "todos=[]",
                ]);
                assert_eq!(ran.code, 0, "{page}: {}", ran.stderr);
                profiles += 1;
            }
        }
    }
    assert!(profiles > 20);
}

#[test]
fn every_command_parses() {
    let rig = Rig::default();
    let mut commands = 0;
    for (page, _) in pages() {
        for line in [blocks(&page, "sh"), blocks(&page, "console")]
            .concat()
            .concat()
            .lines()
        {
            // Take the line's innermost command, without the shell syntax around it.
            let Some((_, rest)) = line.rsplit_once("sandboxctl ").filter(|(start, _)| {
                ["", "$ ", "$(", "-- ", "sudo "]
                    .iter()
                    .any(|end| start.ends_with(end) && (start.is_empty() || !end.is_empty()))
            }) else {
                continue;
            };
            let rest = if line.contains("$(sandboxctl") {
                rest.split(')').next().unwrap()
            } else {
                rest
            };
            let rest = [" <", " >", " | git "]
                .iter()
                .fold(rest, |rest, end| rest.split(end).next().unwrap());
            let words = shell(
                &rig,
                &rig.root,
                &format!("id=ID; printf '%s\\0' sandboxctl {rest}"),
            );
            let parsed =
                sandboxctl::cli::command().try_get_matches_from(words.split_terminator('\0'));
            assert!(parsed.is_ok(), "{page}: {line}: {}", parsed.unwrap_err());
            commands += 1;
        }
    }
    assert!(commands > 50);
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        heading
            .trim_start_matches(['#', ' '])
            .to_lowercase()
            .replace(
                |sign: char| !sign.is_alphanumeric() && !" -_".contains(sign),
                "",
            )
            .replace(' ', "-")
    };
    for (page, text) in pages() {
        for link in text
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap())
            .filter(|link| !link.contains("://"))
        {
            let (file, part) = link.split_once('#').unwrap_or((link, ""));
            let path = if file.is_empty() {
                Path::new(ROOT).join(&page)
            } else {
                Path::new(ROOT).join(&page).with_file_name(file)
            };
            let has_part = || {
                fs::read_to_string(&path)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == part)
            };
            assert!(
                path.exists() && (part.is_empty() || has_part()),
                "{page}: {link}"
            );
        }
    }
}

#[test]
fn the_readmes_session_runs_as_typed() {
    let rig = Rig::default();
    let script = blocks("README.md", "sh").remove(1);
    let project = repository(
        &rig,
        &[
            ("CHANGELOG.md", include_str!("../../CHANGELOG.md")),
            ("main.rs", "fn main() {}\n"),
        ],
    );
    let printed = thread::scope(|scope| {
        let session = scope.spawn(|| shell(&rig, &project, &script));
        rig.run(&["approve", rig.next_approval()["call_id"].as_str().unwrap()])
            .ok();
        session.join().unwrap()
    });
    assert!(
        printed.contains("fn main() {}") && printed.contains("CHANGELOG.md | 2 +-"),
        "{printed}"
    );
}

#[test]
fn those_of_rules_secrets_snapshots_and_options_run_as_typed() {
    let rig = Rig::default();
    let directory = rig.directory(&[("token.txt", "made-up")]);
    let run = |script: &str| shell(&rig, &directory, script);
    rig.configure(&blocks("docs/guides/permissions.md", "toml")[0]);
    let session = blocks("docs/guides/permissions.md", "console").remove(0);
    let (command, output) = session.split_once('\n').unwrap();
    assert_eq!(run(&command[2..]), output);
    assert!(run(&blocks("docs/reference/configuration.md", "sh")[0]).contains("GITHUB_TOKEN"));

    rig.configure("profile.offline = {}");
    assert_eq!(
        run(&format!(
            "id=$(sandboxctl create)\n{}",
            blocks("docs/guides/snapshots.md", "sh")[0]
        ))
        .lines()
        .count(),
        10
    );

    rig.configure(&blocks("docs/guides/optional-tools.md", "toml")[0]);
    for name in ["handbook", "skills/notes"] {
        fs::create_dir_all(rig.home().join(name)).unwrap();
    }
    fs::write(
        rig.home().join("skills/notes/SKILL.md"),
        &blocks("docs/guides/optional-tools.md", "markdown")[0],
    )
    .unwrap();
    run("id=$(sandboxctl create --profile assistant --mode allow_all); sandboxctl call $id load_skill name=release-notes
         sandboxctl call $id write path=report.pdf content=made; sandboxctl call $id artifact paths=report.pdf");
    run(&blocks("docs/guides/optional-tools.md", "sh")[0]);
    assert_eq!(fs::read(directory.join("report.pdf")).unwrap(), b"made");
}

#[test]
fn the_cell_of_code_mode_runs_as_typed() {
    let shop = Service::new(|request, _| {
        let id = request.path.rsplit('/').next().unwrap();
        Response::json(
            200,
            &serde_json::json!({"id": id, "state": if id == "2" { "late" } else { "sent" }}),
        )
    });
    let rig = Rig::default();
    let declared = blocks("docs/guides/declared.md", "toml").remove(0);
    rig.configure(&format!(
        "[profile.default]\ntools = ['*']\ncode_mode = true\n{}",
        declared.replace("https://shop.example.com", &shop.url)
    ));
    rig.set_secret("SHOP_TOKEN", "made-up");
    let sandbox = sandboxd_tests::Target::Local.sandbox_in(rig, &[]);
    sandbox.put(&[("orders.txt", "1\n2\n3\n")]);
    let printed = sandbox.text(
        "run_code",
        serde_json::json!({"code": blocks("docs/guides/tool-selection.md", "js")[0]}),
    );
    assert!(printed.contains("\n[\"2\"]\n"), "{printed}");
}
