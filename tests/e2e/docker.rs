//! Behaviour that is specific to the `docker` backend.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    sync::{Arc, Mutex, mpsc},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxd_tests::{
    Rig, Target, eventually, host, image,
    loopback::{self, Response},
};
use serde_json::json;
use sha2::{Digest, Sha256};

#[test]
#[ignore = "run by tests/run"]
fn an_image_keeps_its_env_and_workdir_and_loses_its_entrypoint() {
    for (target, transport) in [(Target::Debian, "socket"), (Target::Relay, "relay")] {
        let sandbox = target.sandbox();
        assert_eq!(
            sandbox.bash("echo $FROM_IMAGE $PWD $HOME; tool-of-the-image -un"),
            "yes /app /root\nroot\n"
        );
        assert_eq!(
            sandbox
                .exec(&["--user", "app"], &["tool-of-the-image", "-un"])
                .ok(),
            "app\n"
        );
        assert_eq!(sandbox.facts()["transport"], transport);
        let container = sandbox.facts()["container"].as_str().unwrap().to_owned();
        assert_eq!(host::docker(&["logs", &container]).ok(), "");
        let limits = host::docker(&[
            "inspect",
            "--format",
            "{{.HostConfig.PidsLimit}} {{gt .HostConfig.Memory 0}}",
            &container,
        ]);
        assert_eq!(limits.ok(), "4096 true\n");
    }
}

#[test]
#[ignore = "run by tests/run"]
fn file_tools_have_only_the_rights_of_the_sandboxs_user() {
    let sandbox =
        Target::Debian.sandbox_in(Rig::default(), &["--mode", "allow_all", "--user", "app"]);
    assert_eq!(
        sandbox.bash("echo $(id -un) $HOME; touch ~/a b"),
        "app /home/app\n"
    );
    sandbox.failure("read", json!({"path": "/etc/shadow"}), "permission_denied");
    sandbox.failure(
        "write",
        json!({"path": "/etc/new", "content": ""}),
        "permission_denied",
    );
    sandbox
        .exec(
            &["--user", "root"],
            &["sh", "-c", "echo old >shared; chmod 666 shared"],
        )
        .ok();
    sandbox.text(
        "edit",
        json!({"path": "shared", "old_string": "old", "new_string": "new"}),
    );
    assert_eq!(sandbox.sh("stat -c %U shared; cat shared"), "root\nnew\n");
}

#[test]
#[ignore = "run by tests/run"]
fn without_a_shell_bash_says_so() {
    let sandbox = Target::NoShell.sandbox();
    assert!(
        sandbox
            .failure("bash", json!({"command": "true"}), "command_not_found")
            .contains("no shell")
    );
    assert_eq!(
        sandbox.text("read", json!({"path": "/readme"})),
        "     1\tThis image holds no program.\n"
    );
    assert!(
        sandbox
            .exec(&[], &["/.sandboxd/sandboxd", "--version"])
            .ok()
            .starts_with("sandboxd ")
    );
}

#[test]
#[ignore = "run by tests/run"]
fn a_runtime_is_used_or_refused() {
    let rig = Rig::default();
    rig.configure(
        "[profile.default.sandbox]\nruntime = 'io.containerd.runc.v2'\n[profile.absent.sandbox]\nruntime = 'absent'",
    );
    Target::Busybox
        .run(&rig, "create", &["--profile", "absent"])
        .refused(2, &["no runtime \"absent\"", "config.toml:4", "runc"]);
    let container = Target::Busybox.sandbox_in(rig, &[]);
    let runtime = host::docker(&[
        "inspect",
        "--format",
        "{{.HostConfig.Runtime}}",
        container.facts()["container"].as_str().unwrap(),
    ]);
    assert_eq!(runtime.ok(), "io.containerd.runc.v2\n");
}

#[test]
#[ignore = "run by tests/run"]
fn a_daemon_for_another_architecture_is_refused() {
    let mut rig = Rig::default();
    rig.env.push((
        "SANDBOXD_BINARY",
        rig.directory(&[("riscv", [&b"\x7fELF"[..], &[0; 14], &[243, 0]].concat())])
            .join("riscv")
            .into(),
    ));
    Target::Busybox
        .run(&rig, "create", &[])
        .refused(2, &["the daemon for riscv64", "SANDBOXD_BINARY"]);
}

#[test]
#[ignore = "run by tests/run"]
fn a_container_that_was_stopped_starts_again_and_one_that_was_deleted_says_so() {
    let sandbox = Target::Busybox.sandbox();
    let container = sandbox.facts()["container"].as_str().unwrap().to_owned();
    sandbox.sh("echo kept >/bin/anywhere");
    host::docker(&["stop", &container]).ok();
    assert_eq!(sandbox.sh("cat /bin/anywhere"), "kept\n");
    host::docker(&["rm", "--force", &container]).ok();
    sandbox
        .exec(&[], &["true"])
        .refused(125, &["was deleted", "sandboxctl rm"]);
    sandbox.rig.run(&["rm", &sandbox.id]).ok();
}

#[test]
#[ignore = "run by tests/run"]
fn the_current_context_names_the_engine() {
    let mut rig = Rig::default();
    rig.env.retain(|(name, _)| *name != "DOCKER_HOST");
    let endpoint = format!("host=tcp://{}", loopback::engine_proxy());
    for command in [
        &["context", "create", "desktop", "--docker", &endpoint][..],
        &["context", "use", "desktop"],
    ] {
        assert!(
            rig.program("docker")
                .args(command)
                .output()
                .unwrap()
                .status
                .success()
        );
    }
    assert_eq!(
        Target::Busybox.sandbox_in(rig, &[]).facts()["transport"],
        "relay"
    );
}

#[test]
#[ignore = "run by tests/run"]
fn the_api_version_is_one_that_the_engine_takes() {
    for (minimum, maximum) in [("1.12", "1.40"), ("1.44", "1.47"), ("1.44", "1.99")] {
        let paths = Arc::new(Mutex::new(Vec::new()));
        let seen = paths.clone();
        let engine = loopback::http(move |request| {
            seen.lock().unwrap().push(request.path.clone());
            let (status, body) = match request.path.rsplit('/').next().unwrap() {
                "version" => (
                    200,
                    json!({"ApiVersion": maximum, "MinAPIVersion": minimum}),
                ),
                "info" => (200, json!({})),
                _ => (500, json!({"message": "far enough"})),
            };
            Response::new(status, "application/json", body.to_string())
        });
        let mut rig = Rig::default();
        rig.env
            .push(("DOCKER_HOST", format!("tcp://{engine}").into()));
        rig.run(&["create", "--image", "any"])
            .refused(2, &["far enough"]);
        rig.run(&["create", "--image", "any", "--memory", "1GiB"])
            .refused(2, &["cannot enforce `memory`"]);
        let paths = paths.lock().unwrap();
        assert!(paths[0] == "/version" && paths.len() == 3, "{paths:?}");
        assert!(
            paths[1..]
                .iter()
                .all(|path| path.starts_with("/v") && (minimum..=maximum).contains(&&path[2..6])),
            "{paths:?}"
        );
    }
}

/// The engine must reach the mock registry, so `tests/run` runs this test in the host's network.
#[test]
#[ignore = "run by tests/run"]
fn a_private_image_is_pulled_from_a_registry_with_a_credential_helper() {
    let mut rig = Rig::default();
    let registry = registry("made-up-password", &rig.root.to_string_lossy());
    let name = format!("{registry}/private");
    rig.run(&["create", "--image", &name])
        .refused(2, &["cannot pull", "docker login"]);

    let helper = "#!/bin/sh\ncat >/dev/null; echo '{\"Username\": \"user\", \"Secret\": \"made-up-password\"}'";
    let config = json!({"credHelpers": {&registry: "test"}}).to_string();
    let directory = rig.directory(&[("docker-credential-test", helper), ("config.json", &config)]);
    fs::set_permissions(
        directory.join("docker-credential-test"),
        PermissionsExt::from_mode(0o755),
    )
    .unwrap();
    rig.run(&["stop"]).ok();
    rig.env.extend([
        ("DOCKER_CONFIG", directory.clone().into()),
        (
            "PATH",
            format!("{}:/usr/bin:/bin", directory.display()).into(),
        ),
    ]);
    let runs = [&[][..], &[], &["--pull"]].map(|pull| {
        rig.run(
            &[
                &["run", "--image", &name],
                pull,
                &["/.sandboxd/sandboxd", "--version"],
            ]
            .concat(),
        )
    });
    host::docker(&["image", "rm", &name]).ok();

    assert_eq!(
        runs.map(|ran| (ran.code, ran.stderr.starts_with("Pulling"))),
        [(0, true), (0, false), (0, true)]
    );
    assert_eq!(
        rig.program("grep")
            .args(["-r", "made-up-password"])
            .arg(rig.home())
            .output()
            .unwrap()
            .stdout,
        b""
    );
}

/// Serves `private:latest`, an image with one file that holds `content`, to `user` with this password.
fn registry(password: &str, content: &str) -> String {
    let mut layer = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_gnu();
    header.set_size(content.len() as u64);
    layer
        .append_data(&mut header, "file", content.as_bytes())
        .unwrap();
    let layer = layer.into_inner().unwrap();
    let digest = |blob: &[u8]| format!("sha256:{}", hex::encode(Sha256::digest(blob)));
    let architecture = host::docker(&[
        "image",
        "inspect",
        "--format",
        "{{.Architecture}}",
        &image("busybox"),
    ])
    .ok();
    let config = json!({"architecture": architecture.trim(), "os": "linux", "config": {}, "rootfs": {"type": "layers", "diff_ids": [digest(&layer)]}});
    let config = config.to_string().into_bytes();
    let describe = |kind: &str, blob: &[u8]| json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "size": blob.len(), "digest": digest(blob)});
    let media_type = "application/vnd.oci.image.manifest.v1+json";
    let manifest = json!({"schemaVersion": 2, "mediaType": media_type, "config": describe("config.v1+json", &config), "layers": [describe("layer.v1.tar", &layer)]});
    let authorization = format!(
        "Basic {}",
        BASE64_STANDARD.encode(format!("user:{password}"))
    );
    let address = loopback::http(move |request| {
        match [&config, &layer]
            .into_iter()
            .find(|blob| request.path.ends_with(&digest(blob)))
        {
            _ if !request.headers.contains(&authorization) => Response {
                headers: "WWW-Authenticate: Basic realm=\"test\"\r\n".into(),
                ..Response::new(401, "", "")
            },
            Some(blob) => Response::new(200, "application/octet-stream", blob.clone()),
            None => Response::new(200, media_type, manifest.to_string()),
        }
    });
    address.to_string()
}

/// Kills the controller as it sends the engine a request that holds `marker`, during `command`. The engine never gets that
/// request. Returns the sandbox, and the request's first line, once the next controller has tidied up.
fn kill_controller_during(
    command: &[&str],
    marker: &'static str,
) -> (sandboxd_tests::Sandbox, String) {
    let (sender, intercepted) = mpsc::channel();
    let trap = Arc::new(Mutex::new(None::<mpsc::Sender<String>>));
    let proxy_trap = trap.clone();
    let proxy = loopback::tapped_engine_proxy(move |bytes| {
        let request = String::from_utf8_lossy(bytes);
        let Some(sender) = proxy_trap
            .lock()
            .unwrap()
            .take_if(|_| request.contains(marker))
        else {
            return;
        };
        sender
            .send(request.lines().next().unwrap().to_owned())
            .unwrap();
        loop {
            std::thread::park();
        }
    });
    let mut rig = Rig::default();
    rig.env
        .push(("DOCKER_HOST", format!("tcp://{proxy}").into()));
    let sandbox = Target::Busybox.sandbox_in(rig, &[]);
    let rig = &sandbox.rig;
    let controller = rig.controller_pid();
    *trap.lock().unwrap() = Some(sender);
    let mut client = rig.command(command).arg(&sandbox.id).spawn().unwrap();
    let request = intercepted.recv().unwrap();

    host::kill(controller);

    assert!(!client.wait().unwrap().success());
    eventually("the next controller has tidied up", || {
        rig.run(&["snapshot", "ls"]).ok();
        let count = |directory: &str| {
            rig.home()
                .join("state")
                .join(directory)
                .read_dir()
                .unwrap()
                .count()
        };
        count("snapshots") == 0 && count("sandboxes") == 1
    });
    (sandbox, request)
}

fn query_value<'a>(request: &'a str, name: &str) -> &'a str {
    request
        .split(['?', '&', ' '])
        .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
        .unwrap()
}

fn has_images(sandbox: &sandboxd_tests::Sandbox) -> bool {
    let filter = format!("label=sandboxctl.sandbox={}", sandbox.id);
    !host::docker(&["images", "--all", "--quiet", "--filter", &filter])
        .ok()
        .is_empty()
}

#[test]
#[ignore = "run by tests/run"]
fn an_image_that_the_engine_finishes_after_the_controller_died_is_removed() {
    for command in [&["snapshot", "create"][..], &["fork"]] {
        let (sandbox, request) = kill_controller_during(command, "/commit?");
        // The watch for the image must also outlast this controller.
        sandbox.rig.run(&["stop", "--now"]).ok();

        // The test makes the commit itself, to simulate a slow engine.
        let tag = query_value(&request, "tag");
        let label = format!("--change=LABEL sandboxctl.snapshot={tag}");
        host::docker(&[
            "commit",
            &label,
            query_value(&request, "container"),
            &format!("sandboxctl-snapshot:{tag}"),
        ])
        .ok();
        assert!(has_images(&sandbox));

        assert_eq!(sandbox.sh("echo alive"), "alive\n");
        eventually("the image is removed", || !has_images(&sandbox));
    }
}

#[test]
#[ignore = "run by tests/run"]
fn a_half_made_fork_leaves_no_image_and_no_container_even_if_that_comes_late() {
    let (sandbox, _) = kill_controller_during(&["fork"], "/start ");
    eventually("the image is removed", || !has_images(&sandbox));

    let (sandbox, request) = kill_controller_during(&["fork"], "/containers/create?");
    let name = query_value(&request, "name");
    host::docker(&["create", "--name", name, &image("busybox"), "true"]).ok();
    eventually("the container is removed", || {
        host::docker(&["inspect", name]).code != 0
    });
    eventually("the image is removed", || !has_images(&sandbox));
}
