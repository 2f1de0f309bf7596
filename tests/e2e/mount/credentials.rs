//! Untracked credential files, and the host's sockets, stay out of a sandbox.

use std::{fs, os::unix::net::UnixListener};

use sandboxd_tests::{Sandbox, Target, eventually, host};
use serde_json::json;

use super::Project;
use crate::copy::repository;

with_a_mount!(
    untracked_credentials_are_withheld_and_named,
    a_credential_that_the_user_adds_or_saves_is_withheld_but_not_one_that_the_sandbox_made,
    a_copy_of_a_credential_is_withheld_under_any_name,
    a_file_is_uncovered_once_git_tracks_it,
    a_credential_cannot_be_moved_out_of_sight_before_a_restart,
    a_socket_of_the_host_is_unreachable_and_the_sandboxs_own_works,
);
everywhere!(a_copy_leaves_out_untracked_credentials_unless_they_are_shared);
on_local_and_docker!(a_store_of_credentials_is_refused_and_so_is_a_share_that_names_nothing);

const SECRET_FILES: [&str; 6] = [
    ".env",
    "id_rsa",
    ".npmrc",
    "api/.env.local",
    "deploy/.ssh/config",
    "tls/server.pem",
];
const SEARCH: &str = "find . ! -type d -exec cat {} + 2>/dev/null | grep -ac made-up-token || true";

fn untracked_credentials_are_withheld_and_named(target: Target) {
    let project = Project::new(
        target,
        &[(".gitignore", ".env\n"), (".env.test", "TRACKED=1\n")],
    );
    project.on_host(&format!(
        "for p in {}; do mkdir -p $(dirname $p); echo made-up-token >$p; done
         echo made-up-token >unlisted; ln -s unlisted .pypirc; ln .env api/hard-link; echo shared >.netrc
         echo '-----BEGIN CERTIFICATE-----' >tls/ca.pem
         git remote add origin https://user:made-up-token@git.example.com/a.git
         git config http.extraheader 'Authorization: made-up-token'
         cp .git/config .git/config.bak; git config include.path ../local.inc; cp .git/config.bak local.inc
         echo 'pull https://made-up-token@git.example.com/a.git' >>.git/logs/HEAD",
        SECRET_FILES.join(" ")
    ));
    let mounted = project.mount(&["--mode", "accept_edits", "--share", ".netrc"]);
    let sandbox = &mounted.sandbox;

    for name in SECRET_FILES.iter().chain(&[".git/config", "--share"]) {
        assert!(mounted.notes.contains(name), "{name}: {}", mounted.notes);
    }
    assert!(
        ![".env.test", ".netrc", "ca.pem"]
            .iter()
            .any(|name| mounted.notes.contains(name)),
        "{}",
        mounted.notes
    );
    assert_eq!(sandbox.sh(SEARCH), "0\n");
    assert_eq!(sandbox.sh("cat .env.test .netrc tls/ca.pem | wc -l"), "3\n");
    assert_eq!(
        sandbox.sh("git remote get-url origin"),
        "https://git.example.com/a.git\n"
    );
    assert!(
        sandbox
            .sh("cp -a . /tmp/copy; . ./.env; cat .env")
            .starts_with("# sandboxd withholds this file")
    );
    let denied = sandbox.call("read", json!({"path": ".env"}));
    assert!(
        denied["status"] == "denied" && denied["text"].as_str().unwrap().contains("--share .env"),
        "{denied}"
    );
    assert!(
        !sandbox
            .text(
                "grep",
                json!({"pattern": "made-up", "include_ignored": true})
            )
            .contains("token")
    );
    for script in [
        "echo lost >.env",
        "rm .env",
        "mv .env other",
        "ln .env other",
    ] {
        mounted.refuses(script);
    }

    let out = |path: &str| {
        sandbox.rig.run(&[
            "cp",
            &format!("{}:{path}", sandbox.id),
            mounted.directory.to_str().unwrap(),
        ])
    };
    out(".env").refused(1, &["withheld"]);
    out(".git/config").refused(1, &["withheld"]);
    assert!(!sandbox.fetch(".").join("id_rsa").exists());

    let fork = sandbox.rig.run(&["fork", &sandbox.id]).ok();
    let in_fork = |script| {
        sandbox
            .rig
            .run(&["exec", fork.trim(), "--", "sh", "-c", script])
            .ok()
    };
    assert_eq!(in_fork(SEARCH), "0\n");
    assert_eq!(
        in_fork("cat .netrc; git remote get-url origin"),
        "shared\nhttps://git.example.com/a.git\n"
    );
    assert_eq!(mounted.on_host("cat .env"), "made-up-token\n");
    mounted.assert_host_git_is_safe();
}

fn a_credential_that_the_user_adds_or_saves_is_withheld_but_not_one_that_the_sandbox_made(
    target: Target,
) {
    let project = Project::new(target, &[("file", "")]);
    project.on_host("echo made-up-token >.env");
    let mounted = project.mount(&["--mode", "allow_all"]);
    let sandbox = &mounted.sandbox;

    sandbox.sh("echo A=1 >app.env; echo B=2 >>app.env");
    sandbox.text("write", json!({"path": "test.key", "content": "own\n"}));
    assert_eq!(
        sandbox.sh("chmod 600 app.env; echo C=3 >>app.env; cat app.env test.key"),
        "A=1\nB=2\nC=3\nown\n"
    );

    mounted.on_host(
        "echo made-up-token >draft; mv draft .env; mkdir new; echo made-up-token >new/.npmrc; echo made-up-token >>app.env
         git remote add origin https://made-up-token@git.example.com/a.git",
    );
    let output = sandbox.bash(SEARCH);
    assert!(
        output.starts_with("0\n") && output.contains("were withheld"),
        "{output}"
    );
    assert_eq!(sandbox.sh("cat test.key"), "own\n");

    // Neither a reused inode, a time in the future, a link nor a command that still runs makes the user's file the sandbox's.
    sandbox
        .sh("mkdir credentials; rmdir credentials; touch -d 2099-01-01 future.env; touch plain; ln -s plain link.env");
    sandbox.sh("echo own >running.env; exec 3>>running.env; sleep 600 >/dev/null 2>&1 &");
    assert_eq!(sandbox.sh("cat running.env future.env link.env"), "own\n");
    mounted.on_host("echo made-up-token | tee -a reused.env future.env link.env running.env");
    assert_eq!(sandbox.sh(SEARCH), "0\n");

    // A writer may outlast its command, and an archive may hold any number of keys.
    sandbox.sh("mkfifo /tmp/go; (echo a; cat /tmp/go) >slow.env 2>/dev/null & until [ -s slow.env ]; do :; done");
    sandbox.sh("echo b >/tmp/go; until grep -q b slow.env; do :; done; mkdir keys; for n in $(seq 200); do echo $n >keys/$n.key; done");
    assert_eq!(
        sandbox.sh("cat slow.env keys/200.key; rm -r keys"),
        "a\nb\n200\n"
    );

    sandbox.sh("exec 3>>two.env; echo A=1 >>two.env; echo B=2 >>two.env; echo C=3 >&3");
    sandbox.sh("mkdir -p app/draft; echo '{}' >app/draft/settings.json; mv app/draft app/.vscode");
    assert_eq!(
        sandbox.sh("cat two.env; rm -r app two.env"),
        "A=1\nB=2\nC=3\n"
    );

    mounted.on_host("ln .env hard-link");
    assert_eq!(sandbox.sh(SEARCH), "0\n");

    // No call is needed. The host sees the sandbox's mounts in /proc.
    mounted.on_host("echo made-up-token >late.env");
    let mounts = format!("/proc/{}/mountinfo", host::daemon_pid(sandbox));
    eventually("the new file is covered", || {
        fs::read_to_string(&mounts).unwrap().contains("/late.env")
    });
}

fn a_copy_of_a_credential_is_withheld_under_any_name(target: Target) {
    // With this many files, the controller reads git's index to skip the tracked ones.
    let setup = "mkdir many build; (cd many; seq 1100 | xargs touch); git add many; git commit -qm many
        echo made-up-token >.env; ln .env notes.txt; git stash -qa; git stash apply -q
        mkdir -p build; cp .env build/app.conf; cp .env .envrc; echo made-up-other >same-size
        echo PUBLIC=value >.env.example; cp .env.example .env.local; echo {} | tee secrets.json >cache";
    let search = "grep -rl --exclude-dir=.git made-up-token . 2>/dev/null || true";
    let unrelated = "cat same-size .env.example cache";
    let unrelated_content = "made-up-other\nPUBLIC=value\n{}\n";

    let project = Project::new(target, &[(".gitignore", ".env\n")]);
    project.on_host(setup);
    let directory = project.directory.to_str().unwrap();
    let copy = target.sandbox_in(target.rig(), &["--copy", directory]);
    assert_eq!(copy.sh(search), "");
    assert_eq!(copy.sh(unrelated), unrelated_content);

    let mounted = project.mount(&[]);
    let sandbox = &mounted.sandbox;
    assert!(mounted.notes.contains("notes.txt"), "{}", mounted.notes);
    assert_eq!(sandbox.sh(search), "");
    assert_eq!(sandbox.sh(unrelated), unrelated_content);
    for step in [
        "cp .env later",
        "mkdir -p new/inner; cp .env new/inner/later",
        "git stash -qa; git stash apply -q",
    ] {
        mounted.on_host(step);
        assert_eq!(sandbox.sh(search), "", "{step}");
    }

    sandbox.sh("echo written-inside >own.env; cp own.env own-copy");
    assert_eq!(sandbox.sh("cat own-copy"), "written-inside\n");
    mounted.on_host("git add notes.txt");
    assert_eq!(sandbox.sh(search), "./notes.txt\n");
}

fn a_file_is_uncovered_once_git_tracks_it(target: Target) {
    let project = Project::new(target, &[("file", "")]);
    project.on_host("echo public >test.key");
    let mounted = project.mount(&[]);
    assert!(mounted.sandbox.sh("cat test.key").contains("withholds"));
    mounted.on_host("git add test.key; git commit --quiet --message=key");
    assert_eq!(
        mounted.sandbox.sh("cat test.key; git status --short"),
        "public\n"
    );
    assert_eq!(mounted.sandbox.facts()["withheld"], json!([]));

    mounted.sandbox.sh("mkdir -m 300 closed");
    mounted.sandbox.sh("chmod 755 closed");
    mounted.on_host(
        "git rm --quiet --cached test.key; echo made-up-token | tee -a test.key closed/.env",
    );
    assert_eq!(mounted.sandbox.sh(SEARCH), "0\n");
}

fn a_credential_cannot_be_moved_out_of_sight_before_a_restart(target: Target) {
    let project = Project::new(target, &[("fixtures/.env", "tracked")]);
    project.on_host("mkdir api; echo made-up-token | tee api/.env unlisted; ln -s unlisted .npmrc");
    let mounted = project.mount(&[]);

    mounted.refuses("mv api node_modules");
    mounted.refuses("rm -r fixtures; mv api fixtures");
    mounted.refuses("rm .npmrc");
    mounted.sandbox.sh("chmod 100 api");
    host::kill_daemon(&mounted.sandbox);
    assert!(
        !mounted
            .sandbox
            .exec(&[], &["sh", "-c", "chmod 755 api; cat api/.env"])
            .stdout
            .contains("made-up-token")
    );
    mounted.on_host("chmod 755 api");
}

fn a_socket_of_the_host_is_unreachable_and_the_sandboxs_own_works(target: Target) {
    let project = Project::new(target, &[("file", "")]);
    let directory = project.directory.clone();
    let listen = |name: &str| {
        let listener = UnixListener::bind(directory.join(name)).unwrap();
        fs::set_permissions(
            directory.join(name),
            std::os::unix::fs::PermissionsExt::from_mode(0o777),
        )
        .unwrap();
        listener.set_nonblocking(true).unwrap();
        listener
    };
    let early = listen("early.sock");
    let mounted = project.mount(&[]);
    let late = listen("late.sock");
    let python = |code: &str| {
        format!("python3 -c 'import os, socket, time; s = socket.socket(socket.AF_UNIX); {code}'")
    };

    for (name, listener) in [("early.sock", early), ("late.sock", late)] {
        mounted.refuses(&python(&format!("s.connect(\"{name}\")")));
        assert!(listener.accept().is_err());
    }
    let serve = python(
        r#"s.bind("own.sock"); s.listen(); open("ready", "w"); s.accept(); time.sleep(600)"#,
    );
    mounted.sandbox.sh(&format!(
        "{serve} >/dev/null 2>&1 & until [ -e ready ]; do sleep 0.01; done"
    ));
    mounted.sandbox.sh(&python(r#"s.connect("own.sock")"#));
    host::kill_daemon(&mounted.sandbox);
    mounted.sandbox.sh("rm own.sock");
}

fn a_copy_leaves_out_untracked_credentials_unless_they_are_shared(target: Target) {
    let rig = target.rig();
    let project = repository(
        &rig,
        &[(".gitignore", ".env\n.netrc\n"), (".env.test", "tracked")],
    );
    for path in SECRET_FILES
        .iter()
        .chain(&[".netrc"])
        .map(|name| project.join(name))
    {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "made-up-token").unwrap();
    }
    fs::hard_link(project.join("id_rsa"), project.join("hard-link")).unwrap();
    let created = target.run(
        &rig,
        "create",
        &["--copy", project.to_str().unwrap(), "--share", "./.netrc"],
    );
    assert!(
        SECRET_FILES
            .iter()
            .all(|name| created.stderr.contains(name)),
        "{}",
        created.stderr
    );
    let sandbox = Sandbox {
        id: created.ok().trim().to_owned(),
        rig,
        target,
    };

    let found = sandbox.text(
        "grep",
        json!({"pattern": "made-up-token|^tracked", "include_ignored": true}),
    );
    assert_eq!(found, ".env.test:1:tracked\n.netrc:1:made-up-token\n");
}

fn a_store_of_credentials_is_refused_and_so_is_a_share_that_names_nothing(target: Target) {
    let rig = target.rig();
    for store in ["user/.ssh", "user/.aws/sso", "user/.config/gh"] {
        fs::create_dir_all(rig.root.join(store)).unwrap();
        for option in ["--mount", "--copy"] {
            target
                .run(&rig, "create", &[option, store])
                .refused(2, &["it holds credentials"]);
        }
    }
    let project = repository(&rig, &[("file", "")]);
    target
        .run(
            &rig,
            "create",
            &["--mount", project.join(".git/hooks").to_str().unwrap()],
        )
        .refused(2, &["git's configuration"]);
    for option in ["--mount", "--copy"] {
        for (path, cause) in [
            (".evn", "no such file"),
            ("../x", "not inside"),
            (".", "not inside"),
            (".git", "never"),
        ] {
            target
                .run(
                    &rig,
                    "create",
                    &[option, project.to_str().unwrap(), "--share", path],
                )
                .refused(2, &[cause]);
        }
    }
    target
        .run(&rig, "create", &["--share", ".env"])
        .refused(2, &["--mount or --copy"]);
}
