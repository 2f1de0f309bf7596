//! Memories and their graph.

use sandboxd_tests::{Rig, Sandbox, Service};
use serde_json::{Value, json};

use super::sandbox_with;

fn found(sandbox: &Sandbox, input: Value) -> Vec<String> {
    let data = sandbox.data("search_memory", input);
    let label = |row: &Value| {
        row["name"]
            .as_str()
            .or(row["content"].as_str())
            .unwrap()
            .to_owned()
    };
    data["memories"]
        .as_array()
        .unwrap()
        .iter()
        .map(label)
        .collect()
}

#[test]
fn a_memory_outlives_its_sandbox_and_stays_in_its_team_and_scope() {
    let keys = "sandbox = false\nmemory = true\n[profile.reader]\nmemory = { scope = 'default', auto_extract = false }\n\
                [profile.other]\nmemory = true";
    let mut sandbox = sandbox_with(Rig::default(), keys);
    sandbox.rig.set_secret("KEY", "made-up-value");
    let id = sandbox.data(
        "save_memory",
        json!({"content": "Prefers crème brûlée; key made-up-value"}),
    )["id"]
        .take();
    assert_eq!(
        sandbox.data(
            "save_memory",
            json!({"content": " Prefers crème brûlée; key made-up-value "})
        )["id"],
        id
    );
    sandbox.data("save_memory", json!({"content": "用户住在北京"}));
    sandbox.rig.run(&["rm", &sandbox.id]).ok();
    sandbox.rig.run(&["stop"]).ok();

    for options in [
        ["--team", "red"],
        ["--memory-scope", "someone"],
        ["--profile", "other"],
    ] {
        sandbox.id = sandbox
            .rig
            .run(&[&["create", "--mode", "allow_all"], &options[..]].concat())
            .ok()
            .trim()
            .into();
        assert_eq!(
            found(&sandbox, json!({"query": ""})),
            [""; 0],
            "{options:?}"
        );
        sandbox.failure("forget_memory", json!({"id": id}), "not_found");
        sandbox.failure(
            "get_memory_subgraph",
            json!({"entity_ids": [id]}),
            "not_found",
        );
    }
    sandbox.id = sandbox
        .rig
        .run(&["create", "--profile", "reader"])
        .ok()
        .trim()
        .into();
    assert_eq!(
        found(&sandbox, json!({"query": "CREME preference"})),
        ["Prefers crème brûlée; key [redacted]"]
    );
    assert_eq!(found(&sandbox, json!({"query": "北京"})), ["用户住在北京"]);
    sandbox
        .rig
        .run(&["call", &sandbox.id, "forget_memory", "id=a"])
        .refused(1, &["forget_memory"]);

    sandbox.id = sandbox
        .rig
        .run(&["create", "--mode", "allow_all"])
        .ok()
        .trim()
        .into();
    assert!(
        sandbox
            .text("forget_memory", json!({"id": id}))
            .contains("crème")
    );
    assert_eq!(found(&sandbox, json!({"query": "creme"})), [""; 0]);
    for content in [" ".into(), "a".repeat(8193)] {
        sandbox.failure("save_memory", json!({"content": content}), "invalid_input");
    }
}

#[test]
fn a_scope_holds_through_a_snapshot_a_fork_and_a_name() {
    let mut sandbox = sandbox_with(
        Rig::default(),
        "memory = true\npermissions.mode = 'allow_all'",
    );
    sandbox
        .rig
        .run(&["create", "--name", "one", "--memory-scope", "one"])
        .ok();
    sandbox
        .rig
        .run(&["call", "one", "save_memory", "content=mine"])
        .ok();
    sandbox
        .rig
        .run(&["snapshot", "create", "one", "--name", "saved"])
        .ok();
    for command in [&["create", "--from", "saved"][..], &["fork", "one"]] {
        sandbox.id = sandbox.rig.run(command).ok().trim().into();
        assert_eq!(found(&sandbox, json!({"query": ""})), ["mine"]);
    }
    for scope in [&["--memory-scope", "two"][..], &[]] {
        sandbox
            .rig
            .run(&[&["create", "--name", "one", "--if-absent"], scope].concat())
            .refused(1, &["memory scope"]);
    }
}

#[test]
fn a_search_is_clamped_and_narrowed_by_type_and_age() {
    let sandbox = sandbox_with(Rig::default(), "sandbox = false\nmemory = true");
    for number in 0..12 {
        sandbox.data(
            "save_memory",
            json!({"content": format!("tea number {number}")}),
        );
    }
    sandbox.data(
        "create_memory_entity",
        json!({"name": "Tea house", "entity_type": "Local Shop"}),
    );
    for (top_k, count) in [
        (json!(null), 5),
        (json!(-3), 1),
        (json!(0), 1),
        (json!(7), 7),
        (json!(99), 10),
    ] {
        assert_eq!(
            found(&sandbox, json!({"query": "tea", "top_k": top_k})).len(),
            count
        );
    }
    assert_eq!(
        found(
            &sandbox,
            json!({"query": "tea", "entity_type": "local shop"})
        ),
        ["Tea house"]
    );
    assert_eq!(
        found(
            &sandbox,
            json!({"query": "tea 7", "time_window_days": 1, "top_k": 1})
        ),
        ["tea number 7"]
    );
    assert_eq!(
        found(&sandbox, json!({"query": "tea", "time_window_days": 1e-9})),
        [""; 0]
    );
    assert_eq!(found(&sandbox, json!({"query": "\" OR * NEAR("})), [""; 0]);
    sandbox.failure(
        "search_memory",
        json!({"query": "tea", "time_window_days": -1}),
        "invalid_input",
    );
}

#[test]
fn the_graph_is_followed_each_way_and_loses_the_links_of_what_is_forgotten() {
    let sandbox = sandbox_with(Rig::default(), "sandbox = false\nmemory = true");
    for name in ["A", "B", "C", "D", "É"] {
        sandbox.data(
            "create_memory_entity",
            json!({"name": name, "entity_type": "project", "properties": {"old": 1}}),
        );
    }
    for (source, target) in [
        ("a", "B"),
        ("B", "C"),
        ("C", "D"),
        ("D", "é"),
        ("É", "A"),
        ("A", "B"),
    ] {
        sandbox.data(
            "create_memory_relation",
            json!({"source": source, "target": target, "relation_type": "needs"}),
        );
    }
    let around = |depth: u32, direction: &str| {
        let data = sandbox.data(
            "get_memory_subgraph",
            json!({"entity_ids": ["A"], "max_depth": depth, "direction": direction}),
        );
        let mut names = Vec::from_iter(
            data["entities"]
                .as_array()
                .unwrap()
                .iter()
                .map(|row| row["name"].as_str().unwrap()),
        );
        names.sort_unstable();
        (names.concat(), data["relations"].as_array().unwrap().len())
    };
    assert_eq!(around(1, "both"), ("ABÉ".into(), 2));
    assert_eq!(around(2, "outgoing"), ("ABC".into(), 2));
    assert_eq!(around(2, "incoming"), ("ADÉ".into(), 2));
    assert_eq!(around(3, "both"), ("ABCDÉ".into(), 5));

    let change = json!({"name": "b", "description": "Builds kites", "properties": {"old": null, "new": [2]}});
    assert_eq!(
        sandbox.data("update_memory_entity", change)["properties"],
        json!({"new": [2]})
    );
    assert_eq!(found(&sandbox, json!({"query": "kite"})), ["B"]);
    assert_eq!(
        sandbox.data(
            "update_memory_entity",
            json!({"name": "B", "description": ""})
        )["content"],
        ""
    );
    sandbox.data("forget_memory", json!({"id": "B"}));
    assert_eq!(around(3, "outgoing"), ("A".into(), 0));

    sandbox.failure(
        "create_memory_entity",
        json!({"name": "é", "entity_type": "x"}),
        "already_exists",
    );
    sandbox.failure(
        "create_memory_relation",
        json!({"source": "A", "target": "B", "relation_type": "x"}),
        "not_found",
    );
    sandbox.failure(
        "update_memory_entity",
        json!({"name": "A"}),
        "invalid_input",
    );
    for input in [
        json!({"entity_ids": []}),
        json!({"entity_ids": ["A", "A", "A", "A", "A", "A"]}),
        json!({"entity_ids": ["A"], "max_depth": 4}),
        json!({"entity_ids": ["A"], "direction": "up"}),
    ] {
        sandbox.failure("get_memory_subgraph", input, "invalid_input");
    }
}

#[test]
fn with_embeddings_a_memory_is_found_by_its_meaning() {
    let api = Service::embeddings(&["car automobile", "tea drink"]);
    let keys = format!(
        "sandbox = false\nmemory = true\nembeddings = {{ base_url = '{}/v1', name = 'small' }}",
        api.url
    );
    let sandbox = sandbox_with(Rig::default(), &keys);
    for content in ["Owns a car", "Likes tea"] {
        sandbox.data("save_memory", json!({"content": content}));
    }
    assert_eq!(
        found(&sandbox, json!({"query": "automobile", "top_k": 1})),
        ["Owns a car"]
    );
}
