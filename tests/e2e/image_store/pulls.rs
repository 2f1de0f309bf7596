//! Pulls from registries that a test plays itself, to make them misbehave.

use std::{
    fs,
    io::{Read, Write},
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use sandboxd_tests::{
    Authority, Ran, Rig, Served, eventually, host,
    loopback::{self, Request, Response, Untouched},
};
use serde_json::json;

use super::{
    assert_store_empties,
    fixtures::{MANIFEST, Tar, TestImage, digest, noise},
    layers, names, stored,
};

/// Answers as a registry that has `image` under every tag.
fn serve(image: &TestImage, request: &Request) -> Response {
    let last = request.path.rsplit('/').next().unwrap();
    match image.contents().remove(last) {
        Some(content) => Response::new(200, "application/octet-stream", content),
        None if request.path.contains("/blobs/") => Response::new(404, "text/plain", ""),
        None => Response::new(200, MANIFEST, image.manifest()),
    }
}

fn pull(rig: &Rig, registry: SocketAddr) -> Ran {
    rig.run(&["image", "pull", &format!("{registry}/app:1")])
}

fn redirect(to: &str) -> Response {
    Response::new(307, "text/plain", "").with("Location", to)
}

/// Saves a Docker login for the rig's user.
pub(super) fn log_in(rig: &Rig, registry: &str, login: serde_json::Value) {
    let directory = rig.root.join("user/.docker");
    fs::create_dir_all(&directory).unwrap();
    fs::write(
        directory.join("config.json"),
        json!({"auths": {registry: login}}).to_string(),
    )
    .unwrap();
}

#[test]
fn a_login_goes_to_the_token_service_and_a_token_only_to_the_registry() {
    let image = TestImage::with_files(&["a", "b"]);
    let storage = loopback::http({
        let image = image.clone();
        move |request| match request.header("authorization") {
            "" => serve(&image, request),
            _ => Response::new(400, "text/plain", ""),
        }
    });
    let tokens = loopback::http(|request| {
        let fields = format!(
            "{} {}",
            request.path,
            String::from_utf8_lossy(&request.body)
        );
        let is_known = request.header("authorization") == "Basic YW5uOm1hZGUtdXA="
            || fields.contains("refresh_token=lasting");
        if is_known && fields.contains("scope=repository%3Aapp%3Apull&service=ours") {
            return Response::json(200, &json!({"access_token": "issued"}));
        }
        Response::json(
            401,
            &json!({"errors": [{"message": "who\u{1b}[2J are you"}]}),
        )
    });
    let registry = loopback::http(move |request| {
        if request.header("authorization") != "Bearer issued" {
            let challenge = format!(r#"Bearer realm="http://{tokens}/token",service="ours""#);
            return Response::new(401, "text/plain", "").with("WWW-Authenticate", &challenge);
        }
        if request.path.contains("/blobs/") {
            return redirect(&format!("http://{storage}{}", request.path));
        }
        serve(&image, request)
    });

    let rig = Rig::default();
    pull(&rig, registry).refused(
        1,
        &[
            "401",
            r"who\u{1b}[2J are you",
            &format!("docker login {registry}"),
        ],
    );
    for login in [
        json!({"auth": "YW5uOm1hZGUtdXA="}),
        json!({"identitytoken": "lasting"}),
    ] {
        log_in(&rig, &registry.to_string(), login);
        let id = pull(&rig, registry).ok();
        assert_eq!(fs::read(stored(&rig, "b")).unwrap(), b"b");
        rig.run(&["image", "rm", id.trim()]).ok();
    }
    assert!(!rig.has_stored("YW5uOm1hZGUtdXA") && !rig.has_stored("lasting"));
}

#[test]
fn a_registry_that_lies_or_floods_is_refused() {
    let rig = Rig::default();
    let image = TestImage::with_files(&["a"]);
    let layer = digest(&image.blobs[0]);
    let config = digest(image.config.to_string().as_bytes());
    let tampered = |target: &str, change: fn(&mut Response)| {
        let image = image.clone();
        let target = target.to_owned();
        loopback::http(move |request| {
            let mut response = serve(&image, request);
            if request.path.ends_with(&target) {
                change(&mut response);
            }
            response
        })
    };
    // The fifth byte of a gzip stream is in its time, so only the digest can tell.
    let flip: fn(&mut Response) = |response| response.body[4] ^= 1;
    let cases = [
        (tampered(&layer, flip), "should have the digest"),
        (tampered(&config, flip), "should have the digest"),
        (
            tampered(&layer, |response| response.body.extend([0; 100])),
            "more than the manifest announced",
        ),
        (
            tampered("manifests/1", |response| {
                response.body = vec![b' '; 5 << 20]
            }),
            "larger than 4 MiB",
        ),
        (
            tampered("manifests/1", |response| response.body = b"<html>".into()),
            "manifest is not valid",
        ),
        (
            tampered("manifests/1", |response| {
                response.body = b"{\"fsLayers\": []}".into()
            }),
            "schema 2",
        ),
    ];
    for (registry, problem) in cases {
        pull(&rig, registry).refused(2, &["cannot pull", problem]);
    }
    pull(
        &rig,
        tampered("manifests/1", |response| *response = redirect("1")),
    )
    .refused(1, &["redirects too often"]);
    let busy = tampered("manifests/1", |response| {
        *response = Response::new(429, "text/plain", "").with("Retry-After", "3600")
    });
    pull(&rig, busy).refused(1, &["429", "images.mirrors"]);
    let any = digest(b"another manifest");
    rig.run(&[
        "image",
        "pull",
        &format!("{}/app@{any}", tampered("nothing", flip)),
    ])
    .refused(2, &["should have the digest"]);
    assert_store_empties(&rig);
}

#[test]
fn mirrors_are_tried_in_order_and_then_the_registry() {
    let rig = Rig::default();
    let image = TestImage::with_files(&["mirrored"]);
    let empty = loopback::http(|_| Response::new(404, "text/plain", ""));
    let mirror = loopback::http(move |request| {
        if request.path.starts_with("/cache/v2/app/") {
            return serve(&image, request);
        }
        Response::new(404, "text/plain", "")
    });
    let paths = Arc::new(Mutex::new(Vec::new()));
    let seen = paths.clone();
    let registry = loopback::http(move |request| {
        seen.lock().unwrap().push(request.path.clone());
        serve(&TestImage::with_files(&["original"]), request)
    });
    rig.configure(&format!(
        "[images.mirrors]\n'{registry}' = ['http://{empty}', 'http://{mirror}/cache/']"
    ));
    let ran = pull(&rig, registry);
    assert!(
        ran.stderr
            .contains(&format!("The mirror http://{empty} failed")),
        "{ran:?}"
    );
    ran.ok();
    assert!(stored(&rig, "mirrored").exists() && paths.lock().unwrap().is_empty());
    rig.run(&["image", "pull", &format!("{registry}/other")])
        .ok();
    assert!(stored(&rig, "original").exists());
    assert_eq!(
        names(&rig),
        [
            format!("{registry}/app:1"),
            format!("{registry}/other:latest")
        ]
    );
}

#[test]
fn a_pull_takes_the_company_proxy_and_its_authority() {
    let rig = Rig::default();
    let authority = Authority::default();
    let plain = Untouched::default();
    let plain_port = plain.port();
    let registry = authority.https(move |request| {
        if request.path.contains("/downgraded/") {
            return redirect(&format!("http://127.0.0.1:{plain_port}/"));
        }
        serve(&TestImage::with_files(&["a"]), request)
    });
    let proxy = loopback::proxy(|request| {
        let is_known = request.header("proxy-authorization") == "Basic YW5uOm1hZGUtdXA=";
        (!is_known).then(|| Response::new(407, "text/plain", ""))
    });
    rig.set_secret("PROXY", "ann:made-up");
    let host = format!("images.example.com:{}", registry.port());
    let pull = |path: &str| rig.run(&["image", "pull", &format!("{host}/{path}")]);
    let mut settings = format!("[images]\nupstream_proxy = 'http://{proxy}'\n");
    rig.configure(&settings);
    pull("app").refused(1, &["images.upstream_proxy_auth"]);
    settings += "upstream_proxy_auth.secret = 'PROXY'\n";
    rig.configure(&settings);
    pull("app").refused(1, &["images.ca_file"]);
    rig.configure(&format!("{settings}ca_file = {:?}", authority.file(&rig)));
    pull("app").ok();
    assert!(stored(&rig, "a").exists());
    pull("downgraded").refused(1, &["without HTTPS"]);
    plain.check();
}

#[test]
fn a_teams_pull_reaches_only_the_private_addresses_that_are_listed() {
    let served = Served::start(Rig::default(), &[]);
    let token = served.token(&["--role", "operator", "--team", "red"]);
    let private = Untouched::default();
    let address = format!("127.0.0.1:{}", private.port());
    let elsewhere = format!("http://{address}/");
    let registry = loopback::http(move |request| match request.path.split('/').nth(2) {
        Some("redirected") => redirect(&elsewhere),
        Some("challenged") => Response::new(401, "text/plain", "")
            .with("WWW-Authenticate", &format!("Bearer realm=\"{elsewhere}\"")),
        _ => serve(&TestImage::with_files(&["a"]), request),
    });
    served.rig.configure(&format!(
        "images.allow_private = ['{registry}']\nimages.hosts.'inner.example.com' = '127.0.0.1'"
    ));
    let blocked = [
        format!("{address}/app"),
        format!("inner.example.com:{}/app", private.port()),
        format!("{registry}/redirected"),
        format!("{registry}/challenged"),
    ];
    for name in blocked {
        served
            .run_as(&token, &["image", "pull", &name])
            .refused(1, &["is not a public address", "[images]"]);
    }
    private.check();
    served
        .run_as(&token, &["image", "pull", &format!("{registry}/app")])
        .ok();
}

#[test]
fn a_pull_that_is_killed_leaves_nothing_and_can_be_repeated() {
    let rig = Rig::default();
    let content = noise(1 << 20);
    let image = TestImage::new([Tar::new()
        .file("early", "")
        .file("noise", &content)
        .finish()]);
    let layer = digest(&image.blobs[0]);
    let is_stalling = Arc::new(AtomicBool::new(true));
    let stalls = is_stalling.clone();
    let registry = loopback::listen(move |mut client| {
        let request = loopback::read_request(&mut client).unwrap();
        let body = serve(&image, &request).body;
        let head = format!("HTTP/1.1 200 -\r\nContent-Length: {}\r\n\r\n", body.len());
        client.write_all(head.as_bytes()).unwrap();
        if request.path.ends_with(&layer) && stalls.load(Ordering::SeqCst) {
            let _ = client.write_all(&body[..body.len() / 2]);
            let _ = client.read(&mut [0]);
        } else {
            let _ = client.write_all(&body);
        }
    });
    for kills_controller in [false, true] {
        let mut client = rig
            .command(&["image", "pull", &format!("{registry}/app:1")])
            .spawn()
            .unwrap();
        eventually("a part is unpacked", || {
            rig.home().join("state/layers").exists()
                && layers(&rig)
                    .iter()
                    .any(|layer| layer.join("early").exists())
        });
        host::kill(if kills_controller {
            rig.controller_pid()
        } else {
            client.id() as i32
        });
        assert!(!client.wait().unwrap().success());
        assert_store_empties(&rig);
    }
    is_stalling.store(false, Ordering::SeqCst);
    pull(&rig, registry).ok();
    assert!(fs::read(stored(&rig, "noise")).unwrap() == content);
}

#[test]
fn a_registry_can_redirect_to_another_that_gets_no_login() {
    let tokens = loopback::http(|request| {
        let is_right = request.header("authorization").is_empty() && request.path.contains("moved");
        Response::json(
            if is_right { 200 } else { 400 },
            &json!({"token": "anonymous"}),
        )
    });
    let other = loopback::http(move |request| {
        if request.header("authorization") == "Bearer anonymous" {
            return serve(&TestImage::with_files(&["a"]), request);
        }
        let challenge = format!(r#"Bearer realm="http://{tokens}/",scope="repository:moved:pull""#);
        Response::new(401, "text/plain", "").with("WWW-Authenticate", &challenge)
    });
    let registry = loopback::http(move |request| match request.path.as_str() {
        "/v2/" => Response::new(200, "text/plain", ""),
        path => redirect(&format!("http://{other}{}", path.replace("app", "moved"))),
    });
    let rig = Rig::default();
    log_in(
        &rig,
        &registry.to_string(),
        json!({"auth": "YW5uOm1hZGUtdXA="}),
    );
    pull(&rig, registry).ok();
    assert!(stored(&rig, "a").exists());
}

#[test]
fn sandboxes_that_need_one_image_at_once_make_one_pull() {
    let paths = Arc::new(Mutex::new(Vec::new()));
    let seen = paths.clone();
    let registry = loopback::http(move |request| {
        seen.lock().unwrap().push(request.path.clone());
        std::thread::sleep(std::time::Duration::from_millis(100));
        serve(&TestImage::with_files(&["a"]), request)
    });
    let rig = Rig::default();
    let image = format!("{registry}/app:1");
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                rig.run(&["create", "--backend", "local", "--image", &image])
                    .ok()
            });
        }
    });
    let paths = paths.lock().unwrap();
    assert_eq!(
        paths.len(),
        4,
        "a probe, a manifest, a configuration and a layer: {paths:?}"
    );
}
