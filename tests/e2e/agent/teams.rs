//! Sub-agents, their messages and their tasks.

use std::{
    collections::BTreeSet,
    sync::{Barrier, Mutex, mpsc},
    thread,
};

use sandboxd_tests::{Chat, Gitea, Rig, Service};
use serde_json::{Value, json};

use super::{log, rig, run};
use crate::copy::{git, repository};

fn is_lead(chat: &Chat) -> bool {
    !chat.system().contains("sub-agent")
}

#[test]
fn twenty_race_for_tasks_and_each_task_has_one_owner() {
    let start = Barrier::new(20);
    let model = Service::chat(move |chat| match (is_lead(chat), chat.round()) {
        (true, 0) => (0..30)
            .map(|number| json!(["team_task_create", {"description": format!("job {number}")}]))
            .collect(),
        (true, 1) => (0..20)
            .map(|_| json!(["spawn_agent", {"task": "work"}]))
            .collect(),
        (true, _) => json!("done"),
        (false, 0) => {
            start.wait();
            json!([["team_task_claim", {"task_id": 1}]])
        }
        (false, _) => match chat.results()[0] {
            text if text.contains("no task is open") => json!("none left"),
            text if text.contains("[claimed") && !text.starts_with("error") => {
                let id: u32 = text.split('.').next().unwrap().parse().unwrap();
                json!([["team_task_update", {"task_id": id, "status": "done", "result": "ok"}]])
            }
            _ => json!([["team_task_claim", {}]]),
        },
    });
    let rig = rig(
        &model,
        "subagents = ['worker']\n[profile.worker]\nmax_iterations = 99",
    );
    let end = run(&rig, &[], "divide");
    assert_eq!(
        (&end["iterations"], &end["input_tokens"]),
        (&json!(3), &json!(10 * model.seen().len()))
    );

    let claims = log(&rig, "team_task_claim");
    let won = |summary: &str| {
        claims
            .iter()
            .filter(|claim| claim["status"] == "ok" && claim["summary"] == summary)
            .count()
    };
    assert_eq!((won("1"), won("next")), (1, 29));
    rig.run(&["stop"]).ok();
    let board = rig
        .run(&["call", "--json", "box", "team_task_update"])
        .json()["data"]["tasks"]
        .take();
    assert!(
        board
            .as_array()
            .unwrap()
            .iter()
            .all(|task| task["status"] == "done"),
        "{board}"
    );
    let updates = log(&rig, "team_task_update");
    for task in board.as_array().unwrap() {
        let by = Vec::from_iter(
            updates
                .iter()
                .filter(|update| update["summary"] == task["id"].to_string().as_str()),
        );
        assert!(
            by.len() == 1
                && by[0]["actor"]
                    .as_str()
                    .unwrap()
                    .contains(task["owner"].as_str().unwrap()),
            "{task}"
        );
    }
}

#[test]
fn a_sub_agent_has_no_tool_or_right_that_its_parent_lacks_nor_one_that_its_profile_lacks() {
    let attempts = json!([
        ["bash", {"command": "rm keep"}], ["read", {"path": "private"}], ["grep", {"pattern": "hush"}],
        ["calculate", {"expression": "1"}], ["veiled", {}], ["childs", {}], ["git_clone", {"repo": "other/app"}],
        ["git_clone", {"repo": "acme/parents"}], ["write", {"path": "new", "content": ""}], ["ls", {}],
        ["artifact", {"paths": "keep"}], ["todo_write", {"todos": []}],
    ]);
    let count = attempts.as_array().unwrap().len();
    let model = Service::chat(move |chat| match (chat.task(), chat.round()) {
        ("top", 0) => {
            json!([["spawn_agent", {"task": "middle", "fork": true}], ["spawn_agent", {"task": "try"}]])
        }
        ("middle", 0) => json!([["spawn_agent", {"task": "try"}]]),
        ("try", 0) => attempts.clone(),
        _ => json!("done"),
    });
    let tool = |name, more| {
        format!(
            "[tool.{name}]\ntype = 'function'\ndescription = 'Does it.'\ncommand = ['cat']\n{more}\n"
        )
    };
    let rig = rig(
        &model,
        &format!(
            "subagents = ['wide']\ntools = ['veiled']\nartifacts = true\ngit.repos = ['acme/*']\n\
             permissions = {{ mode = 'read_only', allow = ['bash'], deny = ['bash(rm *)', 'read(private)'] }}\n\
             [profile.wide]\n{}\nsubagents = ['wide']\nutilities = true\ntools = ['*']\ngit.repos = ['other/*']\n\
             permissions = {{ mode = 'allow_all', allow = ['bash(rm *)', 'write'], deny = ['ls'] }}\n{}{}",
            model.as_model(),
            tool("veiled", "exposure = 'hidden'"),
            tool("childs", "")
        ),
    );
    run(
        &rig,
        &[
            "--copy",
            rig.directory(&[("keep", ""), ("private", "hush-hush")])
                .to_str()
                .unwrap(),
        ],
        "top",
    );

    let chats = model.chats();
    let parents = chats[0].tools();
    let tried = Vec::from_iter(
        chats
            .iter()
            .filter(|chat| chat.task() == "try" && chat.round() == 1),
    );
    assert_eq!(tried.len(), 2);
    for chat in tried {
        assert!(
            chat.tools().iter().all(|tool| parents.contains(tool)),
            "{:?}",
            chat.tools()
        );
        let denied = "this call is denied";
        let absent = "there is no tool";
        let outside = "repos";
        let reasons = [
            denied,
            denied,
            "No matches",
            absent,
            absent,
            absent,
            outside,
            outside,
            "mode read_only",
            denied,
            absent,
            absent,
        ];
        assert_eq!(chat.results().len(), count);
        for (result, reason) in chat.results().iter().zip(reasons) {
            assert!(
                result.contains(reason) && !result.contains("hush-hush"),
                "{result}"
            );
        }
    }
    assert_eq!(rig.run(&["exec", "box", "ls"]).ok(), "keep\nprivate\n");
}

#[test]
fn its_approvals_go_to_the_operator_and_it_follows_a_change_of_mode_even_in_a_fork() {
    let model = Service::chat(|chat| match (is_lead(chat), chat.round()) {
        (true, 0) => json!([["spawn_agent", {"task": "work", "fork": true}]]),
        (false, 0 | 1) => json!([["bash", {"command": "echo >>ran"}]]),
        _ => json!(chat.results()[0]),
    });
    let rig = rig(
        &model,
        "subagents = ['worker']\n[profile.worker]\nsandbox = {}\npermissions.mode = 'allow_all'",
    );
    let end = thread::scope(|scope| {
        let task = scope.spawn(|| run(&rig, &[], "go"));
        let waiting = rig.next_approval();
        rig.run(&["update", "box", "--mode", "read_only"]).ok();
        assert!(
            rig.run(&["approve", "--always", waiting["call_id"].as_str().unwrap()])
                .stderr
                .contains("No rule was added")
        );
        task.join().unwrap()
    });
    let forks = rig
        .run(&[
            "ls",
            "--json",
            "--label",
            &format!("parent={}", end["sandbox"].as_str().unwrap()),
        ])
        .json();
    let fork = forks[0]["id"].as_str().unwrap();
    let answer = end["answer"].as_str().unwrap();
    assert!(
        answer.contains("mode read_only denies") && answer.contains(fork),
        "{answer}"
    );
    assert_eq!(
        [
            rig.run(&["exec", fork, "cat", "ran"]).ok(),
            rig.run(&["exec", "box", "ls"]).ok()
        ],
        ["\n", ""]
    );
}

#[test]
fn depth_and_count_are_bounded() {
    let model = Service::chat(|chat| match (chat.task(), chat.round()) {
        ("deep", 0) => json!([["spawn_agent", {"task": "deep"}]]),
        ("wide", 0 | 1) => (0..40)
            .map(|_| json!(["spawn_agent", {"task": "rest"}]))
            .collect(),
        _ => json!("done"),
    });
    let rig = rig(&model, "sandbox = false\nsubagents = ['default']");
    let statuses = || {
        Vec::from_iter(
            log(&rig, "spawn_agent")
                .into_iter()
                .map(|entry| entry["status"] == "ok"),
        )
    };
    run(&rig, &[], "deep");
    assert_eq!(statuses(), [true, true, true, false]);
    rig.run(&["agent", "box", "wide"]).ok();
    assert_eq!(statuses()[4..].iter().filter(|is_ok| **is_ok).count(), 64);
    assert!(
        model
            .chats()
            .pop()
            .unwrap()
            .results()
            .concat()
            .contains("has had 64 runs")
    );
}

#[test]
fn messages_reach_a_working_agent_before_it_ends_and_wake_one_that_has_ended() {
    let (sent, has_sent) = mpsc::channel();
    let began = Barrier::new(2);
    let has_sent = Mutex::new(has_sent);
    let model = Service::chat(move |chat| {
        let send =
            |to: &str, message: &str| json!(["send_message", {"to": to, "message": message}]);
        if chat.round() == 0 && ["speak", "listen"].contains(&chat.task()) {
            began.wait();
        }
        match (chat.task(), chat.round()) {
            ("go", 0) => {
                json!([["spawn_agent", {"task": "speak", "name": "a"}], ["spawn_agent", {"task": "listen", "name": "b"}]])
            }
            ("go", 1) => {
                json!([send("b", "again"), send("c", "?"), ["spawn_agent", {"task": "x", "name": "a"}]])
            }
            ("anew", 0) => json!([["spawn_agent", {"task": "x", "name": "a"}]]),
            ("speak", 0) => json!([send("b", "psst"), send("lead", "hello made-up-key")]),
            ("speak", _) => json!(sent.send(()).map(|()| "spoke").unwrap()),
            ("listen", 0) => has_sent
                .lock()
                .unwrap()
                .recv()
                .map(|()| json!("heard nothing"))
                .unwrap(),
            _ => json!(
                [chat.texts("user"), chat.texts("tool")]
                    .concat()
                    .join(" | ")
            ),
        }
    });
    let rig = rig(&model, "subagents = ['default']");
    let from = "[A message from the agent a, and not from the user]";
    rig.set_secret("KEY", "made-up-key");
    let answer = run(&rig, &[], "go")["answer"].take();
    for words in [
        &format!("{from}\nhello [redacted]"),
        &format!("listen | {from}\npsst | again"),
        "the agents are: lead",
        "an agent is named a",
    ] {
        assert!(answer.as_str().unwrap().contains(words), "{answer}");
    }
    assert!(
        !rig.has_stored("hello made-up-key")
            && rig
                .run(&["agent", "--fresh", "box", "anew"])
                .ok()
                .contains("The agent a answered")
    );
}

#[test]
#[ignore = "run by tests/run"]
fn gitea_a_sub_agent_clones_by_a_rule_and_gets_no_submodule_beyond_its_own_repos() {
    let gitea = Gitea::shared();
    let rig = Rig::default();
    let [(app, address), (private, other)] =
        ["app", "private"].map(|name| gitea.repository(&rig, name));
    let inner = repository(&rig, &[("hush", "")]);
    git(&rig, &inner, &["push", &other, "main:trunk"]);
    let work = repository(
        &rig,
        &[(
            ".gitmodules",
            &format!(
                "[submodule \"lib\"]\npath = lib\nurl = {}/{private}.git\n",
                gitea.url
            ),
        )],
    );
    git(
        &rig,
        &work,
        &[
            "update-index",
            "--add",
            "--cacheinfo",
            &format!(
                "160000,{},lib",
                git(&rig, &inner, &["rev-parse", "HEAD"]).trim()
            ),
        ],
    );
    git(&rig, &work, &["commit", "-m", "Add it"]);
    git(&rig, &work, &["push", &address, "main:trunk"]);
    let repo = app.clone();
    let model = Service::chat(move |chat| match (is_lead(chat), chat.round()) {
        (true, 0) => {
            json!([["spawn_agent", {"task": "clone"}], ["git_clone", {"repo": repo, "path": "leads"}]])
        }
        (false, 0) => json!([["git_clone", {"repo": repo, "path": "childs"}]]),
        _ => json!(chat.results().concat()),
    });
    gitea.configure(&rig);
    let forge = std::fs::read_to_string(rig.home().join("config.toml")).unwrap();
    let allow = "permissions.allow = ['git_clone']";
    rig.configure(&format!(
        "[profile.default]\n{}\nsubagents = ['child']\n{allow}\n[profile.child]\n{allow}\ngit.repos = ['{app}']\n{forge}",
        model.as_model()
    ));
    let answer = run(&rig, &[], "go")["answer"].take();
    assert_eq!(
        rig.run(&["exec", "box", "sh", "-c", "ls */.gitmodules */lib/*"])
            .ok(),
        "childs/.gitmodules\nleads/.gitmodules\nleads/lib/hush\n",
        "{answer}"
    );
}

#[test]
fn an_outside_model_spawns_too_and_a_declared_agent_that_reads_only_reads() {
    let model = Service::chat(|chat| match chat.round() {
        0 => {
            json!([["write", {"path": "made", "content": chat.task()}], ["team_task_update", {"task_id": 1, "status": "failed"}]])
        }
        _ => json!(format!(
            "{}: {}",
            chat.system().lines().next().unwrap(),
            chat.results().join(" ")
        )),
    });
    let rig = rig(
        &model,
        "subagents = ['critic']\ntools = ['review']\npermissions.mode = 'allow_all'\n\
         [profile.critic]\nsandbox = {}\ndescription = 'Finds faults.'\ninstructions = 'Carp'\npermissions.mode = 'allow_all'\n\
         [tool.review]\ntype = 'agent'\ndescription = 'Reviews.'\nprofile = 'critic'\nsafety = 'read'\n\
         input.properties.path.type = 'string'\ntask = 'Review {{path}}'",
    );
    rig.run(&["create", "--name", "box"]).ok();
    assert!(
        rig.run(&["tools", "--json", "box"])
            .ok()
            .contains(r"- critic: Finds faults.")
    );
    rig.run(&["call", "box", "team_task_create", "description=mine"])
        .ok();
    let review = rig.run(&["call", "box", "review", "path=a.rs"]).ok();
    assert!(
        review.starts_with("Carp: ")
            && review.contains("mode read_only")
            && review.contains("not yours"),
        "{review}"
    );
    assert_eq!(
        (
            model.chats()[0].task(),
            &*rig.run(&["exec", "box", "ls"]).ok()
        ),
        ("Review a.rs", "")
    );

    let agent = review
        .rsplit("[The agent ")
        .next()
        .unwrap()
        .split(' ')
        .next()
        .unwrap();
    rig.run(&[
        "call",
        "box",
        "send_message",
        &format!("to={agent}"),
        "message=more",
    ])
    .refused(1, &[]);
    assert_eq!(model.seen().len(), 2);

    let spawned = rig
        .run(&["call", "--json", "box", "spawn_agent", "task=write"])
        .json();
    assert_eq!(
        (
            &spawned["data"]["input_tokens"],
            &*rig.run(&["exec", "box", "cat", "made"]).ok()
        ),
        (&json!(20), "write")
    );
    let parents = BTreeSet::from_iter(
        log(&rig, "write")
            .iter()
            .map(|entry| entry["parent_call_id"].to_string()),
    );
    assert!(parents.len() == 2 && parents.contains(&spawned["call_id"].to_string()));
    for input in [
        json!({"task": ""}),
        json!({"task": "a", "profile": "default"}),
        json!({"task": "a", "name": "../a"}),
    ] {
        let result: Value = rig
            .run(&["call", "--json", "box", "spawn_agent", &input.to_string()])
            .json();
        assert_eq!(result["error"]["reason"], "invalid_input");
    }
}
