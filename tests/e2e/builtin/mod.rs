//! The options for built-in tools. `markitdown` is tested in `tests/python`, where its program is installed.

mod arguments;
mod artifacts;
mod desktop;
pub(crate) mod images;
mod knowledge;
mod media;
mod memory;
mod questions;
mod skills;
mod utilities;

use sandboxd_tests::{Rig, Sandbox, Target};

/// Creates a sandbox from a default profile that holds `keys`. No call in it needs approval.
fn sandbox_with(rig: Rig, keys: &str) -> Sandbox {
    rig.configure(&format!("[profile.default]\n{keys}"));
    Target::Local.sandbox_in(rig, &["--mode", "allow_all"])
}

/// Encodes `text` in each of the ways that editors save files.
fn as_saved(text: &str) -> [(&'static str, Vec<u8>); 6] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    [
        ("plain", text.into()),
        ("crlf", text.replace('\n', "\r\n").into()),
        ("cr", text.replace('\n', "\r").into()),
        ("bom", windows.clone().into()),
        (
            "utf16le",
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ),
        (
            "utf16be",
            windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ),
    ]
}

#[test]
fn each_option_turns_on_its_tools_and_no_other() {
    let rig = Rig::default();
    let directory = rig.directory(&[("SKILL.md", "---\nname: one\ndescription: Does it.\n---\n")]);
    let paths = format!("paths = [{directory:?}]");
    let model = "{ base_url = 'http://127.0.0.1:1', name = 'a' }";
    let listed = |keys: &str| {
        rig.configure(&format!("[profile.default]\n{keys}"));
        let tools = rig.run(&["tools", "--json"]).json();
        Vec::from_iter(
            tools
                .as_array()
                .unwrap()
                .iter()
                .map(|tool| tool["name"].as_str().unwrap().to_owned()),
        )
    };
    let usual = listed("");
    for (keys, tools) in [
        (
            "utilities = true",
            "get_current_time format_datetime calculate unit_convert",
        ),
        (
            "memory.auto_extract = false",
            "search_memory get_memory_subgraph",
        ),
        (
            "memory = true",
            "search_memory get_memory_subgraph save_memory forget_memory create_memory_entity create_memory_relation update_memory_entity",
        ),
        (&format!("knowledge.{paths}"), "search_knowledge"),
        (&format!("skills.{paths}"), "load_skill"),
        ("documents = true", "markitdown"),
        ("artifacts = true", "artifact"),
        ("ask_user = true", "ask_user"),
        ("computer = true", "computer computer_screenshot"),
        (&format!("image_generation = {model}"), "generate_image"),
        (&format!("video_generation = {model}"), "generate_video"),
    ] {
        let mut added = listed(keys);
        assert!(usual.iter().all(|name| added.contains(name)), "{keys}");
        added.retain(|name| !usual.contains(name));
        assert_eq!(added.join(" "), tools);
    }
}

#[test]
fn an_option_that_the_setup_cannot_support_is_a_setup_error() {
    let rig = Rig::default();
    let empty = rig.directory(&[("notes", "")]);
    let state = rig.home();
    for (keys, words) in [
        (
            "sandbox = false\nartifacts = true",
            "artifacts needs a sandbox",
        ),
        (
            "sandbox = false\ncomputer = true",
            "computer needs a sandbox",
        ),
        (
            "sandbox = false\ndocuments = true",
            "documents needs a sandbox",
        ),
        (
            "documents = true\nsandbox.env.PATH = '/usr/lib'",
            "the sandbox has no markitdown",
        ),
        ("computer = true\nsandbox.env.PATH = '/usr/lib'", "Xvfb"),
        ("knowledge.paths = []", "`paths` is empty"),
        ("knowledge.paths = ['/no/such/folder']", "/no/such/folder"),
        (&format!("knowledge.paths = [{state:?}]"), "it holds"),
        (&format!("skills.paths = [{empty:?}]"), "no SKILL.md"),
        (
            "image_generation = { base_url = 'http://127.0.0.1:1', name = 'a', key.secret = 'NONE' }",
            "NONE is not set",
        ),
        ("video_generation = true", "base_url"),
    ] {
        rig.configure(&format!("[profile.default]\n{keys}"));
        rig.run(&["create"]).refused(2, &[words]);
    }
    assert_eq!(rig.run(&["ls", "--json"]).json(), serde_json::json!([]));
}
