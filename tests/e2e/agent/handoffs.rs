//! `handoff`.

use sandboxd_tests::{Rig, Service};
use serde_json::json;

use super::{rig, run};

/// The front desk may write one file, and the expert, who has another model, may run commands.
fn desk() -> (Rig, Service, Service) {
    let front = Service::chat(
        |_| json!([["write", {"path": "note", "content": "from the front"}], ["handoff", {"note": "Read it"}]]),
    );
    let expert = Service::chat(|chat| match chat.results()[..] {
        [result] => json!(result),
        _ => json!([["bash", {"command": "cat note"}]]),
    });
    let keys = format!(
        "handoffs = ['expert']\npermissions = {{ allow = ['write'], deny = ['bash'] }}\n\
         [profile.expert]\nsandbox = {{}}\ninstructions = 'Know all.'\nutilities = true\npermissions.mode = 'allow_all'\n{}",
        expert.as_model()
    );
    (rig(&front, &keys), front, expert)
}

#[test]
fn the_conversation_and_the_sandbox_pass_to_the_other_profile_and_stay_there() {
    let (rig, front, expert) = desk();
    let end = run(&rig, &[], "Help");
    assert_eq!(
        [&end["answer"], &end["profile"], &end["iterations"]],
        [&json!("from the front"), &json!("expert"), &json!(3)]
    );
    let chat = expert.chats().remove(0);
    assert!(
        chat.system().starts_with("Know all.")
            && chat.task() == "Help"
            && chat.0.to_string().contains("Read it")
    );
    assert!(chat.tools().contains(&"calculate") && !chat.tools().contains(&"handoff"));

    assert_eq!(
        (rig.run(&["agent", "box", "More"]).ok(), front.seen().len()),
        ("from the front\n".into(), 1)
    );
    rig.run(&["call", "box", "bash", "command=true"])
        .refused(1, &["denied"]);
    rig.run(&["agent", "--fresh", "box", "Anew"]).ok();
    assert_eq!(front.seen().len(), 2);
}

#[test]
fn a_mode_that_the_operator_gave_outlasts_it() {
    let (rig, ..) = desk();
    assert!(
        run(&rig, &["--mode", "read_only"], "Help")["answer"]
            .as_str()
            .unwrap()
            .contains("mode read_only denies")
    );
}

#[test]
fn a_later_change_to_the_first_profile_gives_the_second_no_wider_mode() {
    let model = Service::chat(|chat| {
        if chat.round() == 0 {
            json!([["bash", {"command": "true"}]])
        } else {
            json!(chat.results()[0])
        }
    });
    let keys = |mode| {
        format!(
            "handoffs = ['reader']\npermissions.mode = '{mode}'\n[profile.reader]\npermissions.mode = 'read_only'"
        )
    };
    let rig = rig(&model, &keys("allow_all"));
    rig.run(&["create", "--name", "box"]).ok();
    rig.configure(&format!(
        "[profile.default]\n{}\n{}",
        model.as_model(),
        keys("default")
    ));
    assert!(
        rig.run(&["call", "box", "handoff", "note=Go"])
            .ok()
            .contains("mode read_only denies")
    );
}

#[test]
fn for_an_outside_model_the_other_agent_starts_from_the_note() {
    let (rig, _, expert) = desk();
    rig.run(&["create", "--name", "box"]).ok();
    rig.run(&["call", "box", "write", "path=note", "content=left here"])
        .ok();
    assert!(
        rig.run(&["call", "box", "handoff", "note=Read it"])
            .ok()
            .starts_with("left here")
    );
    assert_eq!(expert.chats()[0].task(), "Read it");
}
