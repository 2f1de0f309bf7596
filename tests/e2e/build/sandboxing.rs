//! The sandbox of a `RUN`: its network, what it is given, and its end.

use std::{fs, process::Stdio};

use sandboxd_tests::{
    Authority, Rig, Served, eventually,
    host::processes_with,
    loopback::{self, Response},
};
use serde_json::json;

use super::{FROM, build, build_log, config, context, layer_count, sh, with_busybox};

#[test]
#[ignore = "run by tests/run"]
fn docker_run_reaches_only_the_hosts_that_are_allowed() {
    let port = loopback::http(|_| Response::new(200, "text/plain", "served")).port();
    let rig = with_busybox(Rig::default());
    let get = format!("wget -q -O /page http://files.example.com:{port}/\n");
    let online = context(&rig, &format!("RUN {get}"));
    build(&rig, &online, &[]).refused(1, &["line 2", "exit code 1", "--allow-host"]);

    let hosts = "[profile.net.network]\nhosts = { 'files.example.com' = '127.0.0.1' }";
    rig.configure(hosts);
    let other = ["--profile", "net", "--allow-host", "other.example.com"];
    build(&rig, &online, &other)
        .refused(1, &[&format!("add --allow-host files.example.com:{port}")]);
    rig.configure(&format!(
        "{hosts}\nallow_private = ['files.example.com:{port}']"
    ));
    let allowed = [
        "--profile",
        "net",
        "--allow-host",
        &format!("files.example.com:{port}"),
    ];
    let offline = context(&rig, &format!("RUN --network=none {get}"));
    build(&rig, &offline, &allowed).refused(1, &["exit code 1"]);
    build_log(&rig, &online, &allowed);
    assert_eq!(sh(&rig, "cat /page"), "served");
    assert!(!config(&rig).to_string().contains("proxy"));
}

#[test]
#[ignore = "run by tests/run"]
fn docker_nothing_of_the_profile_or_the_daemon_gets_into_an_image() {
    let rig = with_busybox(Rig::default());
    rig.configure("[profile.own.sandbox]\nenv = { OF_PROFILE = '1' }\ninit = 'touch /init'\nworking_directory = '/own'");
    let instructions = "RUN mkdir .git && echo ref: refs/heads/main >.git/HEAD; sleep 600 &\n\
        RUN env | cut -d= -f1 | sort | grep -v ^APT_CONFIG | xargs; ls -A / /.git | xargs\n";
    let log = build_log(&rig, &context(&rig, instructions), &["--profile", "own"]);
    let expected =
        "HOME HOSTNAME PATH PWD SHLVL\n/: .git .sandboxd bin dev etc proc sys /.git: HEAD\n";
    assert!(log.ends_with(expected), "{log}");
    let history = rig.run(&["log", "--json"]).ok();
    assert!(
        history.contains("sleep 600") && history.contains("image_build"),
        "{history}"
    );
}

#[test]
#[ignore = "run by tests/run"]
fn docker_credential_files_stay_out_of_the_context_unless_shared() {
    let rig = with_busybox(Rig::default());
    let context = context(&rig, "COPY . /src\n");
    fs::write(context.join(".env"), "KEY=made-up").unwrap();
    let git = "git init -q && git remote add origin https://user:made-up@example.com/repo";
    assert!(
        rig.program("sh")
            .args(["-c", git])
            .current_dir(&context)
            .status()
            .unwrap()
            .success()
    );
    let log = build_log(&rig, &context, &[]);
    assert!(log.contains("Withheld from the sandbox: .env"), "{log}");
    assert_eq!(
        sh(&rig, "grep -rl made-up /src; ls /src/.git/HEAD"),
        "/src/.git/HEAD\n"
    );
    build_log(&rig, &context, &["--share", ".env"]);
    assert_eq!(sh(&rig, "grep -rl made-up /src"), "/src/.env\n");
}

#[test]
#[ignore = "run by tests/run"]
fn docker_a_failed_or_cancelled_build_leaves_no_sandbox_layer_or_tag() {
    let rig = with_busybox(Rig::default());
    let layers = layer_count(&rig);
    let assert_clean = || {
        eventually("the build has left nothing", || {
            rig.run(&["ls", "--json"]).json() == json!([]) && layer_count(&rig) == layers
        });
        assert!(!rig.run(&["image", "ls"]).ok().contains("built"));
    };
    let failing = context(&rig, "RUN touch /file; printf '\\033[2Jsaid'; exit 7");
    let ran = build(&rig, &failing, &[]);
    assert!(
        ran.stderr.contains("\nsaid\n") && !ran.stderr.contains('\x1b'),
        "{ran:?}"
    );
    ran.refused(1, &["exit code 7"]);
    assert_clean();

    let seconds = format!("9999{}", rig.controller_pid());
    let hanging = context(&rig, &format!("RUN touch /file; sleep {seconds}"));
    build(&rig, &hanging, &["--timeout", "1s"]).refused(1, &["took longer than 1 s"]);
    assert_clean();

    let mut command = rig.command(&[
        "image",
        "build",
        "--tag",
        "built",
        hanging.to_str().unwrap(),
    ]);
    let mut client = command.stderr(Stdio::null()).spawn().unwrap();
    eventually("the command runs", || !processes_with(&seconds).is_empty());
    client.kill().unwrap();
    client.wait().unwrap();
    assert_clean();
    assert!(processes_with(&seconds).is_empty());
}

#[test]
#[ignore = "run by tests/run"]
fn docker_an_ordinary_user_builds_an_image_with_users_in_it() {
    let rig = with_busybox(Rig::ordinary());
    let instructions = "COPY --chown=5:6 Dockerfile /locked/\nRUN chmod 0 /locked && mkdir -m 777 /out\nUSER 5\nRUN echo ran >/out/file\n\
        FROM sandboxd-test/busybox:2\nCOPY --from=0 /locked /out /copy/\n";
    build_log(&rig, &context(&rig, instructions), &[]);
    assert_eq!(
        sh(&rig, "ls /copy; cat /copy/file"),
        "Dockerfile\nfile\nran\n"
    );
}

#[test]
#[ignore = "run by tests/run"]
fn docker_an_image_gets_only_the_selected_parts_of_git_and_no_identity() {
    let rig = with_busybox(Rig::default());
    let context = context(&rig, "COPY . /src\n");
    let git = |script: &str| {
        let mut shell = rig.program("sh");
        assert!(
            shell
                .args(["-ec", script])
                .current_dir(&context)
                .status()
                .unwrap()
                .success()
        );
    };
    git(
        "git config --global user.name Builder; git config --global user.email b@example.com
        git init -q; git add .; git commit -qm first; git worktree add -q ../linked; git worktree add -q inner",
    );
    build_log(&rig, &context, &[]);
    assert_eq!(sh(&rig, "grep -c -i builder /src/.git/config; true"), "0\n");

    for rules in [".git/*\n!.git/HEAD", ".git\n!.git/HEAD"] {
        fs::write(context.join(".dockerignore"), rules).unwrap();
        build_log(&rig, &context, &[]);
        assert_eq!(
            sh(&rig, "test -f /src/inner/.git && ls -A /src/.git"),
            "HEAD\n"
        );
    }
    build_log(&rig, &context.with_file_name("linked"), &[]);
    assert!(sh(&rig, "cat /src/.git").starts_with("gitdir: "));
}

#[test]
#[ignore = "run by tests/run"]
fn docker_a_running_build_is_hidden_from_orchestrators_and_outlasts_a_prune() {
    let served = Served::start(Rig::default(), &[]);
    let rig = &served.rig;
    rig.import_image("busybox");
    let token = served.token(&["--role", "orchestrator", "--team", "default"]);
    let instructions = format!(
        "FROM scratch AS unused\n{FROM}RUN until [ -e /go ]; do sleep 0.02; done\n{FROM}COPY --from=1 /go /\nRUN true"
    );
    let context = rig.directory(&[("Dockerfile", instructions)]);
    std::thread::scope(|scope| {
        scope.spawn(|| build_log(rig, &context, &[]));
        let listed = || rig.run(&["ls", "--json"]).json();
        eventually("the command runs", || listed()[0]["state"] == "running");
        let seen_by_orchestrator = served.run_as(&token, &["ls", "--json"]).json();
        rig.run(&["image", "rm", "sandboxd-test/busybox:2"]).ok();
        rig.run(&["image", "prune", "--all"]).ok();
        // The end of the step may end this command too.
        rig.run(&["exec", listed()[0]["id"].as_str().unwrap(), "touch", "/go"]);
        assert_eq!(seen_by_orchestrator, json!([]));
    });
}

#[test]
#[ignore = "run by tests/run"]
fn docker_the_certificates_of_a_ca_file_serve_a_run_and_stay_out_of_the_image() {
    let rig = with_busybox(Rig::default());
    let file = Authority::default().file(&rig);
    rig.configure(&format!("profile.default.network.ca_file = {file:?}"));
    let context = context(
        &rig,
        "RUN mkdir /tmp\nRUN grep -q CERTIFICATE $SSL_CERT_FILE\n",
    );
    build_log(&rig, &context, &["--allow-host", "example.com"]);
    rig.configure("");
    assert_eq!(sh(&rig, "ls -A /tmp"), "");
}
