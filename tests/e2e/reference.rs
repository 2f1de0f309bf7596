//! The reference pages are generated from the binary. `UPDATE_DOCS=1 cargo test reference` writes them anew.

use std::{env, fs, path::Path};

use sandboxd_tests::Rig;
use serde_json::Value;

const MARK: &str = "<!-- The rest is generated: UPDATE_DOCS=1 cargo test reference -->\n";

fn check(page: &str, generated: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../docs/reference")
        .join(page);
    let text = fs::read_to_string(&path).unwrap();
    let (written, old) = text.split_once(MARK).unwrap();
    if env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(&path, [written, MARK, generated].concat()).unwrap();
    }
    assert!(
        old == generated,
        "docs/reference/{page} is out of date: run `UPDATE_DOCS=1 cargo test reference`"
    );
}

#[test]
fn the_page_of_commands_is_current() {
    let rig = Rig::default();
    let overview = rig.run(&["--help"]).ok();
    let names = overview
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next());
    let of = |name: &str, rest: &[&str]| {
        rest.iter()
            .map(|last| format!("{name} {last}"))
            .collect::<Vec<_>>()
    };
    let names = names.flat_map(|name| match name {
        "help" => Vec::new(),
        "policy" => of(name, &["check"]),
        "secret" => of(name, &["set", "ls", "rm"]),
        "snapshot" => of(name, &["create", "ls", "rm"]),
        "token" => of(name, &["create", "ls", "revoke"]),
        "image" => of(name, &["build", "add", "check"]),
        "artifacts" => of(name, &["ls", "get", "rm"]),
        "daemon" => of(name, &["export"]),
        _ => vec![name.to_owned()],
    });
    let section = |name: String| {
        let help: Vec<_> = rig
            .run(&Vec::from_iter(name.split(' ').chain(["-h"])))
            .ok()
            .lines()
            .take_while(|line| *line != "Controller:")
            .filter(|line| !line.contains("--help"))
            .map(|line| line.trim_end().to_owned())
            .collect();
        format!(
            "\n## {name}\n\n```text\n{}\n```\n",
            help.join("\n")
                .trim_end()
                .trim_end_matches("Options:")
                .trim_end()
        )
    };
    check("commands.md", &names.map(section).collect::<String>());
}

#[test]
fn the_page_of_tools_is_current() {
    let mut page = String::new();
    let text = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    let rig = Rig::default();
    rig.configure(include_str!("everything.toml"));
    for tool in rig
        .run(&["tools", "--json", "--all"])
        .json()
        .as_array()
        .unwrap()
    {
        page += &format!(
            "\n## {}\n\n{}\n\n| Input | Type | Default | Meaning |\n|---|---|---|---|\n",
            text(&tool["name"]),
            text(&tool["description"]).split("\n\n").next().unwrap()
        );
        let schema = &tool["inputSchema"];
        for (name, field) in schema["properties"].as_object().unwrap() {
            let required = schema["required"]
                .as_array()
                .is_some_and(|required| required.contains(&name.as_str().into()));
            let default = if required {
                "required".into()
            } else {
                field.get("default").map(text).unwrap_or_default()
            };
            let choices = field["enum"]
                .as_array()
                .map(|choices| choices.iter().map(text).collect::<Vec<_>>().join(", "));
            page += &format!(
                "| `{name}` | {} | {default} | {} |\n",
                choices.unwrap_or_else(|| text(&field["type"])),
                text(&field["description"])
            );
        }
    }
    check("tools.md", &page);
}
