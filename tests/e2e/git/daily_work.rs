//! A whole job against a real Gitea, over MCP, in the mode `allow_sandbox`.

use std::{
    io::{BufRead, BufReader, Lines, Write},
    process::{Child, ChildStdout, Stdio},
};

use sandboxd_tests::{
    Gitea, Ran, Rig,
    loopback::{self, Response},
};
use serde_json::{Value, json};

use crate::copy::{git, repository};

/// An MCP client whose user approves every call.
struct Client {
    server: Child,
    messages: Lines<BufReader<ChildStdout>>,
    /// The tools for which the user was asked.
    asked: Vec<&'static str>,
}

impl Client {
    /// Returns the server's instructions too.
    fn start(rig: &Rig, options: &[&str]) -> (Self, String) {
        let mut command = rig.command(&[&["mcp", "--backend", "local"], options].concat());
        let mut server = command
            .stdin(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let messages = BufReader::new(server.stdout.take().unwrap()).lines();
        let mut client = Self {
            server,
            messages,
            asked: Vec::new(),
        };
        let parameters = json!({"protocolVersion": "2025-06-18", "capabilities": {"elicitation": {}}, "clientInfo": {"name": "test", "version": "1"}});
        let result = client.request("initialize", parameters, "");
        client.send(json!({"method": "notifications/initialized"}));
        (client, result["instructions"].as_str().unwrap().into())
    }

    fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        writeln!(self.server.stdin.as_ref().unwrap(), "{message}").unwrap();
    }

    fn request(&mut self, method: &str, parameters: Value, tool: &'static str) -> Value {
        self.send(json!({"id": "request", "method": method, "params": parameters}));
        loop {
            let message: Value =
                serde_json::from_str(&self.messages.next().unwrap().unwrap()).unwrap();
            if message["method"] == "elicitation/create" {
                self.asked.push(tool);
                self.send(json!({"id": message["id"], "result": {"action": "accept", "content": {"approve": true}}}));
            } else if message["id"] == "request" {
                return message["result"].clone();
            }
        }
    }

    #[track_caller]
    fn call(&mut self, tool: &'static str, arguments: Value) -> String {
        let result = self.request(
            "tools/call",
            json!({"name": tool, "arguments": arguments}),
            tool,
        );
        assert_ne!(result["isError"], true, "{result}");
        result["content"][0]["text"].as_str().unwrap().into()
    }

    #[track_caller]
    fn bash(&mut self, command: &str) -> String {
        self.call("bash", json!({"command": format!("cd app && {command}")}))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.server.stdin.take();
        let _ = self.server.wait();
    }
}

/// Serves the Python package `greet`, and returns the server's port.
fn serve_package(rig: &Rig) -> u16 {
    let source = rig.directory(&[
        ("greet.py", "WORD = 'hello'\n"),
        (
            "greet-1.dist-info/METADATA",
            "Metadata-Version: 2.1\nName: greet\nVersion: 1\n",
        ),
        (
            "greet-1.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        ),
        ("greet-1.dist-info/RECORD", ""),
    ]);
    let mut zip = rig.program("python3");
    zip.args("-m zipfile --create wheel greet.py greet-1.dist-info".split(' '));
    Ran::from(zip.current_dir(&source).output().unwrap()).ok();
    let wheel = std::fs::read(source.join("wheel")).unwrap();
    loopback::http(move |_| Response::new(200, "application/zip", wheel.clone())).port()
}

#[test]
#[ignore = "run by tests/run"]
fn on_gitea_only_the_calls_that_reach_the_forge_ask() {
    let gitea = Gitea::shared();
    let rig = Rig::default();
    let (repo, address) = gitea.repository(&rig, "app");
    let test = "import greet\nassert greet.WORD == 'helo', 'wrong word'\nprint('passed')\n";
    let work = repository(&rig, &[("test.py", test)]);
    git(&rig, &work, &["push", &address, "main:trunk"]);
    gitea.await_content(&repo);
    gitea.configure(&rig);
    let packages = format!("host.sandbox.internal:{}", serve_package(&rig));
    let (mut client, instructions) = Client::start(
        &rig,
        &["--mode", "allow_sandbox", "--allow-private", &packages],
    );
    for fact in ["/workspace", "allow_sandbox", &packages] {
        assert!(instructions.contains(fact), "{instructions}");
    }

    client.call("git_clone", json!({"repo": repo, "path": "app"}));
    client.bash(&format!(
        "python3 -m pip install --user --no-index http://{packages}/greet-1-py3-none-any.whl"
    ));
    assert!(client.bash("python3 test.py").contains("wrong word"));
    client.call(
        "edit",
        json!({"path": "app/test.py", "old_string": "helo", "new_string": "hello"}),
    );
    assert_eq!(
        client.bash("python3 test.py && git switch -qc fix && git commit -qam Fix"),
        "passed\n"
    );
    let push = json!({"repo": repo, "path": "app", "branch": "fix"});
    client.call("git_push", push.clone());
    client.call(
        "open_pull_request",
        json!({"repo": repo, "head": "fix", "title": "Fix"}),
    );

    let first = client.bash("git rev-parse HEAD");
    let comments = json!([{"path": "test.py", "new_position": 2, "body": "Say why"}]);
    let review = json!({"event": "COMMENT", "body": "Almost", "comments": comments});
    gitea.api("POST", &format!("/repos/{repo}/pulls/1/reviews"), &review);
    let status = json!({"context": "lint", "state": "failure", "description": "Short message"});
    gitea.api(
        "POST",
        &format!("/repos/{repo}/statuses/{}", first.trim()),
        &status,
    );
    let read = client.call("read_pull_request", json!({"repo": repo, "number": 1}));
    for part in [
        "    Almost\n",
        "commented on test.py:2",
        "    Say why\n",
        "failed: lint Short message",
    ] {
        assert!(
            read.contains(part) && !read.contains("could not be read"),
            "{part}: {read}"
        );
    }

    client.bash("git commit -q --amend -m 'Fix the spelling of the expected word'");
    let mut replace = push.clone();
    replace["replace"] = true.into();
    client.call("git_push", replace);
    client.call("git_push", push);
    let update = json!({"repo": repo, "number": 1, "title": "Fix the spelling", "comment": "Done"});
    client.call("update_pull_request", update.clone());
    client.call("update_pull_request", update);

    let get = |path: &str| gitea.api("GET", &format!("/repos/{repo}/{path}"), &Value::Null);
    let tip = git(&rig, &work, &["ls-remote", &address, "refs/heads/fix"]);
    assert!(tip.starts_with(client.bash("git rev-parse HEAD").trim()));
    assert_eq!(get("pulls/1")["title"], "Fix the spelling");
    assert_eq!(get("issues/1/comments").as_array().unwrap().len(), 1);
    assert_eq!(
        client.asked,
        [
            "git_clone",
            "git_push",
            "open_pull_request",
            "read_pull_request",
            "git_push",
            "update_pull_request"
        ]
    );
}
