//! `search_knowledge` and the type `retriever`.

use std::{fs, os::unix::fs::symlink};

use sandboxd_tests::{Rig, Sandbox, Service};
use serde_json::{Value, json};

use super::{as_saved, sandbox_with};

/// Returns each passage's relative path and first line number.
fn places(sandbox: &Sandbox, tool: &str, query: &str) -> Vec<String> {
    let place = |hit: &Value| {
        format!(
            "{}:{}",
            hit["file"].as_str().unwrap().split_once('/').unwrap().1,
            hit["line"]
        )
    };
    let data = sandbox.data(tool, json!({"query": query}));
    data.get("result").unwrap_or(&data)["passages"]
        .as_array()
        .unwrap()
        .iter()
        .map(place)
        .collect()
}

#[test]
fn passages_come_with_file_and_line_from_an_index_that_follows_changes() {
    let rig = Rig::default();
    let directory = rig.directory(&[
        (
            "rules.md",
            "# Travel\n\nBook trains early.\n\n# Refunds\n\nMoney comes back within 14 days.\n",
        ),
        ("zh/退货.md", "# 退货政策\n\n顾客可以在三十天内退货。\n"),
        ("fr.txt", "Le café est fermé en août.\n"),
        (".hidden/notes", "refund"),
    ]);
    symlink(
        rig.directory(&[("private", "refund of a zebra")])
            .join("private"),
        directory.join("link"),
    )
    .unwrap();
    let tool = format!(
        "[tool.handbook]\ntype = 'retriever'\ndescription = 'Searches it.'\npaths = [{:?}]\ntop_k = 1",
        directory.join("zh")
    );
    let sandbox = sandbox_with(
        rig,
        &format!(
            "sandbox = false\nknowledge.paths = [{directory:?}]\ntools = ['handbook']\n{tool}"
        ),
    );
    let search = |query| places(&sandbox, "search_knowledge", query);
    assert_eq!(search("how do I get refunded?"), ["rules.md:5"]);
    assert_eq!(search("几天可以退货"), ["zh/退货.md:1"]);
    assert_eq!(
        [search("CAFE aout"), search("cafe\u{301}")],
        [["fr.txt:1"]; 2]
    );
    assert_eq!(
        [
            places(&sandbox, "handbook", "退货"),
            places(&sandbox, "handbook", "trains")
        ],
        [vec!["退货.md:1"], vec![]]
    );
    let text = sandbox.text("search_knowledge", json!({"query": "zebra"}));
    assert!(
        text.contains("No passage") && text.contains("link is not searched"),
        "{text}"
    );

    fs::write(directory.join("fr.txt"), "Le thé  est fermé en août.\n").unwrap();
    fs::rename(directory.join("rules.md"), directory.join("new.md")).unwrap();
    assert_eq!(
        [search("café"), search("thé"), search("trains")],
        [vec![], vec!["fr.txt:1"], vec!["new.md:1"]]
    );
    fs::remove_dir_all(&directory).unwrap();
    sandbox.failure("search_knowledge", json!({"query": "trains"}), "setup");
}

#[test]
fn a_file_as_people_save_it_gives_the_same_passage_or_is_named() {
    let rig = Rig::default();
    let text = "# One\n\nFirst.\n\n# Two\n\nThe café\nopens late.\n";
    let directory = rig.directory(&as_saved(text));
    fs::write(
        directory.join("latin"),
        encoding_rs::WINDOWS_1252.encode("Déjà vu at noon").0,
    )
    .unwrap();
    fs::write(directory.join("scan.pdf"), "%PDF-1.7 café").unwrap();
    let sandbox = sandbox_with(
        rig,
        &format!("sandbox = false\nknowledge.paths = [{directory:?}]"),
    );
    let result = sandbox.call("search_knowledge", json!({"query": "café", "top_k": 20}));
    let passages = result["data"]["passages"].as_array().unwrap();
    assert_eq!(passages.len(), 6, "{result}");
    for hit in passages {
        assert_eq!(
            [&hit["line"], &hit["end_line"], &hit["text"]],
            [
                &json!(5),
                &json!(8),
                &json!("# Two\n\nThe café\nopens late.")
            ]
        );
    }
    let notes = result["text"].as_str().unwrap();
    assert!(
        notes.contains("latin is not UTF-8") && notes.contains("scan.pdf is not searched"),
        "{notes}"
    );
    assert_eq!(places(&sandbox, "search_knowledge", "noon"), ["latin:1"]);
}

#[test]
fn with_embeddings_it_is_hybrid_and_no_secret_is_sent_or_shown() {
    let rig = Rig::default();
    let api = Service::embeddings(&["car automobile", "tea drink"]);
    rig.set_secret("KEY", "made-up-value");
    let directory = rig.directory(&[
        ("a", "Park the car outside. made-up-value"),
        ("b", "Brew the tea."),
    ]);
    let model = format!(
        "embeddings = {{ base_url = '{}/v1', name = 'small' }}",
        api.url
    );
    let sandbox = sandbox_with(
        rig,
        &format!("sandbox = false\nknowledge.paths = [{directory:?}]\n{model}"),
    );
    let result = sandbox.call(
        "search_knowledge",
        json!({"query": "automobile", "top_k": 1}),
    );
    assert_eq!(
        result["data"]["passages"][0]["text"],
        "Park the car outside. [redacted]"
    );
    assert!(
        api.seen()
            .iter()
            .all(|request| !request.json().to_string().contains("made-up-value"))
    );
    assert_eq!(places(&sandbox, "search_knowledge", "drink")[0], "b:1");
    assert_eq!(api.last().json()["input"], json!(["drink"]));
}
