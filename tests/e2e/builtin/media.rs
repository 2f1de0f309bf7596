//! `generate_image` and `generate_video`, against stand-ins.

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxd_tests::{
    Rig, Sandbox, Service,
    loopback::{Response, Untouched},
};
use serde_json::json;

const PNG: &[u8] = b"\x89PNG\r\n\x1a\nmade up";

fn sandbox(option: &str, api: &Service) -> Sandbox {
    let rig = Rig::default();
    rig.set_secret("KEY", "made-up-key");
    let model = format!(
        "base_url = '{}/v1', name = 'painter', key.secret = 'KEY', parameters.quality = 'low'",
        api.url
    );
    super::sandbox_with(
        rig,
        &format!("{option} = {{ {model} }}\npermissions.allow = ['generate_image']"),
    )
}

fn bytes(sandbox: &Sandbox, id: &serde_json::Value) -> Vec<u8> {
    sandbox
        .rig
        .command(&["artifacts", "get", id.as_str().unwrap(), "-"])
        .output()
        .unwrap()
        .stdout
}

#[test]
fn an_image_becomes_an_artifact_and_the_key_goes_only_to_its_endpoint() {
    let elsewhere = Untouched::default();
    let port = elsewhere.port();
    let api = Service::new(move |request, before| {
        let data = |item| Response::json(200, &json!({"created": 1, "data": [item]}));
        match (request.path.as_str(), before) {
            ("/made.png", _) => Response::new(200, "image/png", PNG),
            (_, 0) => Response::json(429, &json!({"error": {"message": "slow down"}}))
                .with("retry-after-ms", "1"),
            _ => match request.json()["prompt"].as_str().unwrap() {
                "a cat" => data(json!({"b64_json": BASE64_STANDARD.encode(PNG)})),
                "by address" => data(json!({"url": "/made.png"})),
                "elsewhere" => data(json!({"url": format!("http://127.0.0.1:{port}/")})),
                "a page" => data(json!({"b64_json": BASE64_STANDARD.encode("<html>")})),
                _ => Response::json(
                    400,
                    &json!({"error": {"message": "not with made-up-key", "code": "moderation_blocked"}}),
                ),
            },
        }
    });
    let sandbox = sandbox("image_generation", &api);
    let data = sandbox.data(
        "generate_image",
        json!({"prompt": "a cat", "size": "1024x1024", "path": "out/cat.png"}),
    );
    assert_eq!(
        [
            bytes(&sandbox, &data["artifacts"][0]["id"]),
            sandbox.get("out/cat.png")
        ],
        [PNG; 2]
    );
    let request = api.last();
    assert_eq!(
        (&*request.path, request.header("authorization")),
        ("/v1/images/generations", "Bearer made-up-key")
    );
    assert_eq!(
        request.json(),
        json!({"model": "painter", "prompt": "a cat", "size": "1024x1024", "quality": "low"})
    );

    assert_eq!(
        bytes(
            &sandbox,
            &sandbox.data("generate_image", json!({"prompt": "by address"}))["artifacts"][0]["id"]
        ),
        PNG
    );
    assert_eq!(api.last().header("authorization"), "");
    sandbox.failure(
        "generate_image",
        json!({"prompt": "elsewhere"}),
        "blocked_address",
    );
    elsewhere.check();
    sandbox.failure(
        "generate_image",
        json!({"prompt": "a page"}),
        "invalid_output",
    );
    assert!(
        sandbox
            .failure("generate_image", json!({"prompt": "no"}), "rejected")
            .contains("not with [redacted]")
    );

    let asked = api.seen().len();
    sandbox.failure("generate_image", json!({"prompt": " "}), "invalid_input");
    sandbox.failure(
        "generate_image",
        json!({"prompt": "a cat", "n": 5}),
        "invalid_input",
    );
    sandbox.failure(
        "generate_image",
        json!({"prompt": "a cat", "path": "/tmp/cat.png"}),
        "permission_denied",
    );
    sandbox.failure(
        "generate_image",
        json!({"prompt": "a cat", "path": "out/cat.png"}),
        "permission_denied",
    );
    sandbox
        .rig
        .run(&["update", &sandbox.id, "--mode", "read_only"])
        .ok();
    sandbox.failure(
        "generate_image",
        json!({"prompt": "a cat", "path": "new.png"}),
        "permission_denied",
    );
    assert_eq!(api.seen().len(), asked);
    assert_eq!(
        sandbox
            .rig
            .run(&["artifacts", "ls", "--json"])
            .json()
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn a_video_is_waited_for_and_kept() {
    let api = Service::new(|request, before| {
        let job = |status| {
            Response::json(
                200,
                &json!({"id": "a/b", "status": status, "error": {"message": "too dark"}}),
            )
            .with("openai-poll-after-ms", "1")
        };
        match (request.path.as_str(), before) {
            ("/v1/videos", _) => job("queued"),
            ("/v1/videos/a%2Fb", 1) => job("in_progress"),
            ("/v1/videos/a%2Fb", 2) => job("completed"),
            ("/v1/videos/a%2Fb/content", _) => Response::new(200, "video/mp4", "frames"),
            _ => job("failed"),
        }
    });
    let sandbox = sandbox("video_generation", &api);
    let kept =
        sandbox.data("generate_video", json!({"prompt": "waves", "seconds": 4}))["artifacts"][0]
            .take();
    assert_eq!(
        (bytes(&sandbox, &kept["id"]), &kept["media_type"]),
        (b"frames".into(), &json!("video/mp4"))
    );
    let form = String::from_utf8(api.seen()[0].body.clone()).unwrap();
    for (name, value) in [("prompt", "waves"), ("seconds", "4"), ("model", "painter")] {
        assert!(
            form.contains(&format!("name=\"{name}\"\r\n\r\n{value}\r\n")),
            "{form}"
        );
    }
    assert!(
        api.seen()
            .iter()
            .all(|request| request.header("authorization") == "Bearer made-up-key")
    );
    assert!(
        sandbox
            .failure("generate_video", json!({"prompt": "night"}), "rejected")
            .contains("too dark")
    );
}
