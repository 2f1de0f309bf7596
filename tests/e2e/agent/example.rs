//! The worked example of docs/guides/agents.md, on a real Gitea.

use std::{process::Stdio, thread};

use sandboxd_tests::{Gitea, Ran, Rig, Service, eventually};
use serde_json::{Value, json};

use crate::copy::{git, repository};

#[test]
#[ignore = "run by tests/run"]
fn gitea_an_agent_mends_a_failing_test_and_opens_a_pull_request() {
    let gitea = Gitea::shared();
    let rig = Rig::default();
    let page = include_str!("../../../docs/guides/agents.md");
    let files = [
        ("sum.sh", "echo $(($1 - $2))\n"),
        ("test.sh", "[ $(sh sum.sh 2 3) = 5 ]\n"),
    ];
    let (repo, address) = gitea.repository(&rig, "app");
    let work = repository(&rig, &files);
    git(&rig, &work, &["push", &address, "main:trunk"]);
    gitea.await_content(&repo);
    let name = repo.clone();
    let model = Service::chat(move |chat| {
        let test = json!([["bash", {"cwd": "app", "command": "sh test.sh"}]]);
        let last = chat.results().concat();
        match chat.round() {
            0 => json!([["git_clone", {"repo": name, "path": "app"}]]),
            1 | 3 => test,
            2 if last.contains("exit code 1") => {
                json!([["edit", {"path": "app/sum.sh", "old_string": "-", "new_string": "+"}]])
            }
            4 if !last.contains("exit code 1") => {
                json!([["bash", {"cwd": "app", "command": "git switch -c agent/sum && git commit -am 'Add'"}]])
            }
            5 => json!([["git_push", {"repo": name, "path": "app", "branch": "agent/sum"}]]),
            6 => {
                json!([["open_pull_request", {"repo": name, "head": "agent/sum", "title": "Mend the sum"}]])
            }
            _ => json!(last),
        }
    });
    let block = |language: &str| {
        page.split(&format!("```{language}\n"))
            .nth(1)
            .unwrap()
            .split("```")
            .next()
            .unwrap()
    };
    let ours = |text: &str| {
        let text = text
            .replace("https://git.example.com", &gitea.url)
            .replace("https://models.example.com", &model.url);
        text.replace("acme/app", &repo)
            .replace("acme/", &format!("{}/", repo.split('/').next().unwrap()))
    };
    rig.configure(&ours(block("toml")));
    rig.set_secret("GITEA_TOKEN", &gitea.token);
    rig.set_secret("MODEL_KEY", "made-up-key");
    let shown = ours(block("console"));
    let (words, task) = shown
        .lines()
        .next()
        .unwrap()
        .trim_start_matches("$ sandboxctl ")
        .split_once(" '")
        .unwrap();
    let mut command = rig.command(&Vec::from_iter(
        words.split(' ').chain([task.trim_end_matches('\'')]),
    ));

    let ran = thread::scope(|scope| {
        let agent = scope.spawn(|| Ran::from(command.stdin(Stdio::null()).output().unwrap()));
        eventually("it asks, or ends", || {
            agent.is_finished() || rig.run(&["approvals", "--json"]).json() != json!([])
        });
        assert!(!agent.is_finished(), "{}", agent.join().unwrap().stderr);
        let waiting = rig.next_approval();
        assert_eq!(waiting["tool"], "git_push");
        rig.run(&["approve", waiting["call_id"].as_str().unwrap()])
            .ok();
        agent.join().unwrap()
    });
    let calls = |text: &str| {
        Vec::from_iter(
            text.lines()
                .filter(|line| line.starts_with("> "))
                .map(str::to_owned),
        )
    };
    assert_eq!(calls(&ran.stderr), calls(&ours(page)));
    let answer = ran.ok();
    assert!(
        answer.contains(&format!("{}/{repo}/pulls/1", gitea.url)),
        "{answer}"
    );
    assert_eq!(
        gitea.api("GET", &format!("/repos/{repo}/pulls/1"), &Value::Null)["title"],
        "Mend the sum"
    );
    git(&rig, &work, &["pull", &address, "agent/sum"]);
    assert!(
        rig.program("sh")
            .arg("test.sh")
            .current_dir(&work)
            .status()
            .unwrap()
            .success()
    );
    assert!(
        model
            .seen()
            .iter()
            .all(|request| !request.json().to_string().contains(&gitea.token))
    );
}
