//! A kubeconfig's credentials, against a stand-in for an empty cluster.

use std::{
    fs,
    sync::{Arc, Mutex},
    time::{SystemTime, UNIX_EPOCH},
};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sandboxd_tests::{
    Rig, eventually,
    loopback::{self, Response},
};
use serde_json::json;

fn token_that_expires_in(seconds: u64) -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    let claims = json!({"exp": now.as_secs() + seconds}).to_string();
    format!("e30.{}.made-up", BASE64_URL_SAFE_NO_PAD.encode(claims))
}

#[test]
fn an_expired_oidc_token_is_named_and_the_one_that_replaces_it_is_used() {
    let headers = Arc::new(Mutex::new(String::new()));
    let seen = headers.clone();
    let server = loopback::http(move |request| {
        seen.lock().unwrap().push_str(&request.headers);
        let (status, body) = if request.method == "GET" && !request.path.contains("watch=") {
            let list = json!({"metadata": {"resourceVersion": "1"}, "items": []});
            (200, list)
        } else {
            let refusal = json!({"status": "Failure", "code": 403, "message": "far enough"});
            (403, refusal)
        };
        Response::new(status, "application/json", body.to_string())
    });
    let mut rig = Rig::default();
    let path = rig.root.join("kubeconfig");
    rig.env.push(("KUBECONFIG", path.clone().into()));
    let log_in = |token: &str| {
        let provider = json!({"name": "oidc", "config": {"id-token": token}});
        let kubeconfig = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": format!("http://{server}")}}],
            "users": [{"name": "test", "user": {"auth-provider": provider}}],
        });
        fs::write(&path, kubeconfig.to_string()).unwrap();
    };
    let create = || rig.run(&["create", "--backend", "kubernetes", "--image", "any"]);

    rig.run(&["ls"]).ok();
    log_in(&token_that_expires_in(2));
    eventually("the token has expired", || {
        create().stderr.contains("`oidc` auth provider has expired")
    });

    let refreshed = token_that_expires_in(3600);
    log_in(&refreshed);
    create().refused(2, &["far enough"]);
    assert!(headers.lock().unwrap().contains(&refreshed));
}
