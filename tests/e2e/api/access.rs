//! Access control: every call is tried with every role, and against another team.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxd_proto::Reason;
use sandboxd_tests::{Rig, Rpc, Served, Service, methods};
use serde_json::{Value, json};

use super::ask;
use crate::image_store::fixtures::TestImage;

const ROLES: [&str; 3] = ["caller", "orchestrator", "operator"];
const CALLER: usize = 0;
const ORCHESTRATOR: usize = 1;
const OPERATOR: usize = 2;
/// An operator of every team.
const OWNER: usize = 3;

/// One object of each kind that a team can own.
struct Things {
    sandbox: String,
    /// A finished call, and a call that waits for approval.
    calls: [String; 2],
    process: String,
    snapshot: String,
    artifact: String,
    image: String,
    /// The ID of a caller's token.
    token: String,
    /// A token of each role.
    secrets: [String; 3],
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value}")).into()
}

/// A request to import an image that no other request has.
fn import_request(name: &str) -> Value {
    let mut image = TestImage::new([]);
    image.config["comment"] = name.into();
    json!({"data": BASE64_STANDARD.encode(image.archive(name)), "commit": true})
}

impl Things {
    fn make(owner: &Rpc) -> Self {
        let sandbox = text(&owner.last("Create", json!({}))["ready"]["id"]);
        let call = |tool, arguments: &str| {
            text(
                &owner.last(
                    "Call",
                    json!({"sandbox": sandbox, "tool": tool, "argumentsJson": arguments, "noWait": true}),
                )["result"]["callId"],
            )
        };
        let waits = json!({"sandbox": sandbox, "tool": "bash", "argumentsJson": r#"{"command": "date"}"#, "noWait": true});
        let asking = owner.open("Call", waits).unwrap().next().unwrap().unwrap();
        owner.last(
            "Exec",
            json!({"sandbox": sandbox, "command": {"script": "git init -q; touch file"}}),
        );
        owner.last(
            "SetSecret",
            json!({"name": format!("KEY_{sandbox}"), "value": "made-up"}),
        );
        let job = owner.last(
            "Exec",
            json!({"sandbox": sandbox, "command": {"script": "sleep 600", "background": true}}),
        );
        let tokens = ROLES.map(|role| {
            owner.last(
                "CreateToken",
                json!({"role": role, "sandbox": (role == "caller").then_some(&sandbox)}),
            )
        });
        call("artifact", r#"{"paths": "file"}"#);
        let name = format!("image:{sandbox}");
        owner.last("ImportImages", import_request(&name));
        Self {
            image: text(
                &owner.last("PullImage", json!({"name": name, "ifMissing": true}))["pulled"]["id"],
            ),
            artifact: text(
                &owner.last("ListArtifacts", json!({"sandbox": sandbox}))["artifacts"][0]["id"],
            ),
            calls: [call("ls", "{}"), text(&asking["asking"]["callId"])],
            process: text(&job["event"]["started"]),
            snapshot: text(
                &owner.last("CreateSnapshot", json!({"sandbox": sandbox}))["snapshot"]["id"],
            ),
            token: text(&tokens[CALLER]["token"]["id"]),
            secrets: tokens.map(|token| text(&token["secret"])),
            sandbox,
        }
    }

    /// Lists each method with its minimum role, and a request that refers to these objects.
    fn table(&self) -> Vec<(&'static str, usize, Value)> {
        let Self {
            sandbox,
            calls: [ended, waiting],
            process,
            snapshot,
            artifact,
            image,
            token,
            ..
        } = self;
        let it = json!({"sandbox": sandbox});
        let file = json!({"sandbox": sandbox, "path": "file"});
        let mut archive = tar::Builder::new(Vec::new());
        archive
            .append_path_with_name(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml"), "new")
            .unwrap();
        let archive = BASE64_STANDARD.encode(archive.into_inner().unwrap());
        let steps = |first, data: &str| json!([{"sandbox": sandbox, "step": first}, {"step": {"data": data}}, {"step": {"commit": true}}]);
        let secret = format!("KEY_{sandbox}");
        vec![
            ("Status", CALLER, json!({})),
            ("ListTools", CALLER, it.clone()),
            ("GetInstructions", CALLER, it.clone()),
            (
                "Call",
                CALLER,
                json!({"sandbox": sandbox, "tool": "ls", "argumentsJson": "{}"}),
            ),
            ("AwaitResult", CALLER, json!({"callId": ended})),
            ("Cancel", CALLER, json!({"callId": waiting})),
            ("Create", ORCHESTRATOR, json!({"snapshot": snapshot})),
            (
                "RunAgent",
                ORCHESTRATOR,
                json!({"sandbox": sandbox, "task": "Go"}),
            ),
            ("Keep", ORCHESTRATOR, it.clone()),
            ("ListSandboxes", ORCHESTRATOR, json!({})),
            ("Inspect", ORCHESTRATOR, it.clone()),
            (
                "Update",
                ORCHESTRATOR,
                json!({"sandbox": sandbox, "lifetimes": {"ttlMs": 3_600_000}}),
            ),
            (
                "Update",
                OPERATOR,
                json!({"sandbox": sandbox, "mode": "allow_all"}),
            ),
            (
                "Update",
                OPERATOR,
                json!({"sandbox": sandbox, "reload": true}),
            ),
            (
                "Update",
                OPERATOR,
                json!({"sandbox": sandbox, "allowHosts": ["example.com"]}),
            ),
            (
                "Update",
                OPERATOR,
                json!({"sandbox": sandbox, "allowRules": ["web_fetch"]}),
            ),
            ("Remove", ORCHESTRATOR, it.clone()),
            ("Renew", ORCHESTRATOR, json!({"sandboxes": [sandbox]})),
            ("Pause", ORCHESTRATOR, it.clone()),
            ("Resume", ORCHESTRATOR, it.clone()),
            ("CreateSnapshot", ORCHESTRATOR, it.clone()),
            ("ListSnapshots", ORCHESTRATOR, json!({})),
            (
                "RemoveSnapshot",
                ORCHESTRATOR,
                json!({"snapshot": snapshot}),
            ),
            ("Fork", ORCHESTRATOR, it.clone()),
            (
                "Rollback",
                ORCHESTRATOR,
                json!({"sandbox": sandbox, "snapshot": snapshot}),
            ),
            ("Renew", ORCHESTRATOR, json!({"snapshots": [snapshot]})),
            (
                "CheckPolicy",
                ORCHESTRATOR,
                json!({"scope": it, "tool": "ls", "argumentsJson": "{}"}),
            ),
            (
                "Exec",
                ORCHESTRATOR,
                json!({"sandbox": sandbox, "command": {"script": "true"}}),
            ),
            (
                "Exec",
                OPERATOR,
                json!({"sandbox": sandbox, "command": {"script": "true", "user": "sandbox"}}),
            ),
            (
                "Control",
                ORCHESTRATOR,
                json!({"sandbox": sandbox, "kill": {"processId": process}}),
            ),
            (
                "ReadProcess",
                ORCHESTRATOR,
                json!({"sandbox": sandbox, "read": {"processId": process}}),
            ),
            ("ListProcesses", ORCHESTRATOR, it.clone()),
            ("ReadFile", ORCHESTRATOR, file.clone()),
            (
                "WriteFile",
                ORCHESTRATOR,
                steps(json!({"target": {"path": "new"}}), ""),
            ),
            ("ListFiles", ORCHESTRATOR, it.clone()),
            (
                "ReadFile",
                OPERATOR,
                json!({"sandbox": sandbox, "path": file["path"], "user": "sandbox"}),
            ),
            (
                "ReadFiles",
                ORCHESTRATOR,
                json!({"sandbox": sandbox, "read": {"paths": [file["path"]]}}),
            ),
            (
                "ReadLines",
                ORCHESTRATOR,
                json!({"sandbox": sandbox, "read": {"path": file["path"]}}),
            ),
            (
                "WriteFiles",
                ORCHESTRATOR,
                json!({"sandbox": sandbox, "write": {"files": [{"path": "many"}]}}),
            ),
            (
                "EditFile",
                ORCHESTRATOR,
                json!({"sandbox": sandbox, "edit": {"target": {"path": file["path"]}, "oldText": "absent"}}),
            ),
            ("FindFiles", ORCHESTRATOR, it.clone()),
            (
                "SearchFiles",
                ORCHESTRATOR,
                json!({"sandbox": sandbox, "grep": {"pattern": "a"}}),
            ),
            (
                "Upload",
                ORCHESTRATOR,
                steps(
                    json!({"destination": {"path": ".", "name": "new"}}),
                    &archive,
                ),
            ),
            ("Download", ORCHESTRATOR, file),
            (
                "Forward",
                ORCHESTRATOR,
                json!({"sandbox": sandbox, "port": 1}),
            ),
            ("Survey", ORCHESTRATOR, it.clone()),
            (
                "Export",
                ORCHESTRATOR,
                json!({"sandbox": sandbox, "item": {"path": ".", "patch": {}}}),
            ),
            ("ListUnpushed", ORCHESTRATOR, it.clone()),
            ("Log", ORCHESTRATOR, json!({})),
            ("ListUnpushed", ORCHESTRATOR, it.clone()),
            ("Log", ORCHESTRATOR, it.clone()),
            ("Watch", CALLER, json!({"after": 0})),
            ("Watch", CALLER, json!({"after": 0, "sandbox": sandbox})),
            ("ListArtifacts", ORCHESTRATOR, json!({})),
            ("ListArtifacts", ORCHESTRATOR, it.clone()),
            ("GetArtifact", ORCHESTRATOR, json!({"artifact": artifact})),
            (
                "RemoveArtifact",
                ORCHESTRATOR,
                json!({"artifact": artifact}),
            ),
            ("ListTodos", ORCHESTRATOR, it.clone()),
            ("ListApprovals", ORCHESTRATOR, json!({})),
            ("GetApproval", ORCHESTRATOR, json!({"callId": waiting})),
            (
                "CreateToken",
                ORCHESTRATOR,
                json!({"role": "caller", "sandbox": sandbox}),
            ),
            ("CreateToken", OPERATOR, json!({"role": "orchestrator"})),
            ("ListTokens", ORCHESTRATOR, json!({})),
            ("RevokeToken", ORCHESTRATOR, json!({"token": token})),
            (
                "Decide",
                OPERATOR,
                json!({"callId": waiting, "approve": true}),
            ),
            (
                "Decide",
                OPERATOR,
                json!({"callId": waiting, "approve": true, "byClient": true}),
            ),
            (
                "SetSecret",
                OPERATOR,
                json!({"name": "NEW", "value": "made-up"}),
            ),
            (
                "Build",
                OPERATOR,
                json!([{"options": {"dockerfile": "FROM scratch", "tag": "built"}}, {"end": true}]),
            ),
            ("ListSecrets", OPERATOR, json!({})),
            ("RemoveSecret", OPERATOR, json!({"name": secret})),
            ("ListImages", ORCHESTRATOR, json!({})),
            ("PullImage", OPERATOR, json!({"name": image})),
            ("ImportImages", OPERATOR, import_request("new:1")),
            ("ExportImage", OPERATOR, json!({"name": image})),
            ("RemoveImage", OPERATOR, json!({"name": image})),
            ("PruneImages", OPERATOR, json!({"all": true})),
            ("Prune", OPERATOR, json!({"olderThanMs": 0})),
            ("Stop", OWNER, json!({"now": true})),
        ]
    }
}

#[test]
fn each_call_takes_its_role_and_neither_shows_nor_changes_what_is_another_teams() {
    let rig = Rig::default();
    let model = Service::chat(|_| json!("done"));
    rig.configure(&format!(
        "[profile.default]\nartifacts = true\npermissions.allow = ['artifact']\n{}",
        model.as_model()
    ));
    let served = Served::start(rig, &[]);
    let owner = served.token(&["--role", "operator"]);
    let [red, blue] =
        ["red", "blue"].map(|team| served.rpc(&owner).with_header("sandboxctl-team", team));
    let target = Things::make(&red);
    let other = Things::make(&blue);
    let listed = BTreeSet::from_iter(target.table().into_iter().map(|row| row.0.to_owned()));
    assert_eq!(
        listed,
        methods()
            .iter()
            .map(|method| method.name().to_owned())
            .collect()
    );

    let everything = || {
        let lists = [
            "Log",
            "ListSandboxes",
            "ListSnapshots",
            "ListTokens",
            "ListSecrets",
            "ListApprovals",
            "ListArtifacts",
            "ListImages",
        ];
        lists.map(|method| ask(&red, method, &json!({})).unwrap())
    };
    let before = everything();
    for (method, least, request) in target.table() {
        let refusal = |secret: &str| {
            ask(&served.rpc(secret), method, &request)
                .expect_err(method)
                .reason
        };
        assert_eq!(
            [refusal(""), refusal(&owner[..owner.len() - 1])],
            [Reason::Unauthorized; 2],
            "{method}"
        );
        for (role, secret) in ROLES.iter().zip(&target.secrets).take(least) {
            assert_eq!(
                refusal(secret),
                Reason::PermissionDenied,
                "{method} as {role}"
            );
        }
        for secret in &other.secrets {
            match ask(&served.rpc(secret), method, &request) {
                Ok(said) if method == "Renew" => assert!(said.contains("missing")),
                Ok(said) => {
                    let ids = [
                        &target.sandbox,
                        &target.snapshot,
                        &target.artifact,
                        &target.image,
                        &target.token,
                        &target.calls[0],
                        &target.calls[1],
                    ];
                    assert!(
                        !ids.iter()
                            .any(|id| said.contains(*id) || request.to_string().contains(*id)),
                        "{method}: {said}"
                    );
                }
                Err(failure) => assert!(
                    [Reason::NotFound, Reason::PermissionDenied].contains(&failure.reason),
                    "{method}: {failure}"
                ),
            }
        }
    }
    assert_eq!(everything(), before);
    // A caller cannot reach its team's other sandboxes either.
    let neighbour = Things::make(&red);
    for (method, _, request) in target.table().into_iter().filter(|(_, least, request)| {
        *least == CALLER
            && ["sandbox", "callId"]
                .iter()
                .any(|name| request.get(name).is_some())
    }) {
        assert_eq!(
            ask(&served.rpc(&neighbour.secrets[CALLER]), method, &request)
                .unwrap_err()
                .reason,
            Reason::NotFound
        );
    }

    assert!(
        !ask(
            &served.rpc(&neighbour.secrets[CALLER]),
            "Watch",
            &json!({"after": 0})
        )
        .unwrap()
        .contains(&target.sandbox)
    );

    for row in 0..target.table().len() {
        for (role, name) in ROLES.iter().enumerate().skip(target.table()[row].1) {
            let things = Things::make(&red);
            let (method, _, request) = &things.table()[row];
            match ask(&served.rpc(&things.secrets[role]), method, request) {
                // Nothing listens on the forwarded port.
                Err(failure) if *method == "Forward" && failure.reason == Reason::Unavailable => {}
                said => assert!(
                    !said
                        .unwrap_or_else(|failure| panic!("{method} as {name}: {failure}"))
                        .contains(r#"{"missing"#)
                ),
            }
            let _ = ask(&red, "Remove", &json!({"sandbox": things.sandbox}));
        }
    }
    served.rpc(&owner).last("Stop", json!({"now": true}));
}

#[test]
fn a_teams_secrets_and_names_are_its_own() {
    let mut rig = Rig::default();
    rig.env.push(("KEY", "value-of-the-environment".into()));
    rig.configure("profile.default.permissions.mode = 'allow_all'\nprofile.git.git = { repos = ['a/b'], credential.secret = 'KEY' }");
    let served = Served::start(rig, &[]);
    let rig = &served.rig;
    rig.run_with_input(&["secret", "set", "KEY", "--team", "red"], b"value-of-red")
        .ok();
    rig.run(&["create", "--profile", "git", "--team", "red"])
        .ok();
    rig.run(&["create", "--profile", "git", "--team", "blue"])
        .refused(2, &["the secret KEY is not set"]);
    rig.run(&["create", "--profile", "git"]).ok();
    // Redacting the value for another team would confirm that team's guess.
    for (team, shown) in [("red", "[redacted]\n"), ("blue", "value-of-red\n")] {
        rig.run(&["create", "--name", "same", "--team", team]).ok();
        assert_eq!(
            rig.run(&[
                "call",
                "--team",
                team,
                "same",
                "bash",
                "command=echo value-of-red"
            ])
            .ok(),
            shown
        );
    }
    rig.run(&["rm", "same"]).refused(1, &["add --team"]);
    // The default team's tokens get neither the operator's own directories, nor a profile that nobody wrote.
    let token = served.token(&[]);
    let directory = rig.directory(&[("file", "")]);
    rig.run(&[
        "create",
        "--name",
        "mine",
        "--mount",
        directory.to_str().unwrap(),
    ])
    .ok();
    served
        .run_as(&token, &["exec", "mine", "true"])
        .refused(125, &["there is no sandbox"]);
    served
        .run_as(&token, &["create", "--name", "mine", "--if-absent"])
        .refused(1, &["is there"]);
    served
        .run_as(
            &served.token(&["--role", "caller", "--sandbox", "mine"]),
            &["call", "mine", "ls"],
        )
        .ok();
    rig.configure("profile.other = {}");
    served
        .run_as(&token, &["create"])
        .refused(1, &["default is not for the team"]);
    rig.run(&["ls", "--team", "../red"])
        .refused(2, &["cannot be the name of a team"]);
}
