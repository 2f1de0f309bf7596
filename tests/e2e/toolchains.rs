//! Go and Java from the host, and how a sandbox's PATH comes about.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use sandboxd_tests::{Rig, Target};
use serde_json::json;

on_local_and_docker!(path_in_env_builds_on_the_sandboxs_own);

/// Creates the files, and makes the scripts among them executable.
fn install(rig: &Rig, files: &[(&str, &str)]) -> PathBuf {
    let directory = rig.directory(files);
    for (name, content) in files {
        if content.starts_with("#!") {
            fs::set_permissions(directory.join(name), PermissionsExt::from_mode(0o755)).unwrap();
        }
    }
    directory
}

fn set_path(rig: &mut Rig, root: &Path, directories: &[&str]) {
    let directories = directories.iter().map(|name| root.join(name));
    rig.env
        .push(("PATH", std::env::join_paths(directories).unwrap()));
}

/// Runs a script with a toolchain, and checks that the sandbox sees no token.
#[track_caller]
fn run_with(rig: &Rig, toolchain: &str, script: &str) -> String {
    let script = format!("{script}; ! grep -r made-up-token {}", rig.root.display());
    rig.run(&["run", "--toolchain", toolchain, "--", "sh", "-ec", &script])
        .ok()
}

#[test]
fn go_comes_with_gopls_through_a_link_or_a_shim_and_without_credentials() {
    for first in ["goroot/bin", "links", "shims"] {
        let mut rig = Rig::default();
        let root = install(
            &rig,
            &[
                (
                    "goroot/bin/go",
                    "#!/bin/sh\ncd ${0%/*}/..; cat VERSION src/fmt pkg/tool/compile",
                ),
                ("goroot/VERSION", "1\n"),
                ("goroot/src/fmt", "2\n"),
                ("goroot/pkg/tool/compile", "3\n"),
                ("goroot/pkg/mod/private", "made-up-token"),
                (
                    "goroot/go.env",
                    "GOPROXY=https://user:made-up-token@proxy.example.com\n",
                ),
                ("gopath/bin/gopls", "#!/bin/sh\necho gopls"),
                ("gopath/bin/other", "made-up-token"),
                ("links/other", "made-up-token"),
                (
                    "shims/go",
                    "#!/bin/sh\n[ \"$*\" = 'env GOROOT' ] && echo ${0%/shims/go}/goroot",
                ),
                ("shims/gopls", "#!/bin/sh\nexit 1"),
            ],
        );
        symlink("../goroot/bin/go", root.join("links/go")).unwrap();
        set_path(&mut rig, &root, &[first, "gopath/bin"]);

        assert_eq!(
            run_with(&rig, "go", "go; gopls"),
            "1\n2\n3\ngopls\n",
            "{first}"
        );
    }
}

#[test]
fn java_comes_with_maven_and_gradle_and_without_credentials() {
    let java = "#!/bin/sh\ncat $JAVA_HOME/release";
    for (first, java_home, expected) in [
        ("new/bin", None, "21\nsecurity\n"),
        ("shims", None, "21\nsecurity\n"),
        ("old/jre/bin", None, "8\nsecurity\n"),
        ("new/bin", Some("old"), "8\nsecurity\n"),
        ("new/bin", Some("absent"), "21\nsecurity\n"),
    ] {
        let mut rig = Rig::default();
        let root = install(
            &rig,
            &[
                ("new/bin/java", java),
                ("new/release", "21\n"),
                ("new/conf/security/java.security", "security\n"),
                ("new/conf/management/jmxremote.password", "made-up-token"),
                ("old/bin/java", java),
                ("old/jre/bin/java", java),
                ("old/release", "8\n"),
                ("old/jre/lib/security/java.security", "security\n"),
                ("old/jre/lib/net.properties", "made-up-token"),
                (
                    "shims/java",
                    "#!/bin/sh\necho \"    java.home = ${0%/shims/java}/new\" >&2",
                ),
                ("maven/bin/mvn", "#!/bin/sh\necho maven"),
                ("maven/bin/m2.conf", ""),
                ("maven/conf/settings.xml", "made-up-token"),
                ("gradle/bin/gradle", "#!/bin/sh\necho gradle"),
                ("gradle/lib/plugins/a.jar", ""),
                ("gradle/init.d/login.gradle", "made-up-token"),
            ],
        );
        set_path(&mut rig, &root, &[first, "maven/bin", "gradle/bin"]);
        if let Some(home) = java_home {
            rig.env.push(("JAVA_HOME", root.join(home).into()));
        }

        let script = "mvn; gradle; java; find $JAVA_HOME -name java.security -exec cat {} +";
        assert_eq!(
            run_with(&rig, "java", script),
            format!("maven\ngradle\n{expected}"),
            "{first} {java_home:?}"
        );
    }
}

#[test]
fn a_toolchain_option_that_cannot_be_met_says_why() {
    let mut rig = Rig::default();
    let empty = rig.directory(&[("bin/other", "")]);
    set_path(&mut rig, &empty, &["bin"]);

    rig.run(&["create", "--toolchain", "go"])
        .refused(2, &["go is not on your PATH", "--toolchain"]);
    rig.run(&["create", "--toolchain", "cobol"])
        .refused(2, &["cobol", "java"]);
}

#[test]
#[ignore = "run by tests/run"]
fn the_users_own_go_and_java_check_and_run_programs() {
    let mut rig = Rig::default();
    rig.env.push(("PATH", std::env::var_os("PATH").unwrap()));
    let sandbox = Target::Local.sandbox_in(
        rig,
        &[
            "--toolchain",
            "go,java",
            "--lsp",
            "go",
            "--mode",
            "allow_all",
        ],
    );
    sandbox.put(&[
        ("go.mod", "module hello\n\ngo 1.21\n"),
        (
            "main.go",
            "package main\n\nvar count int = 1\n\nfunc main() { println(count) }\n",
        ),
        (
            "Hello.java",
            "class Hello { public static void main(String[] a) { System.out.println(2); } }",
        ),
    ]);

    assert_eq!(
        sandbox.sh("go run . 2>&1; $JAVA_HOME/bin/javac Hello.java; java Hello"),
        "1\n2\n"
    );
    sandbox.put(&[("wrong.go", "package main\n\nvar _ int = \"\"\n")]);
    let found = sandbox.text(
        "lsp",
        json!({"operation": "diagnostics", "path": "wrong.go"}),
    );
    assert!(found.contains("cannot use"), "{found}");
}

#[test]
fn without_an_image_no_hint_for_a_missing_program_mentions_one() {
    let rig = Rig::default();
    rig.configure(
        "profile.default = {}
         profile.own.lsp.servers.own = { command = ['absent'], extensions = ['a'] }
         profile.shell.sandbox.shell = 'absent'",
    );
    for (options, hint) in [
        (["--lsp", "go"], "--toolchain go"),
        (["--lsp", "rust"], "--toolchain rust"),
        (["--lsp", "python"], "--toolchain node"),
        (["--lsp", "typescript"], "--toolchain node"),
        (["--profile", "own"], "`host_paths`"),
        (["--profile", "shell"], "`host_paths`"),
    ] {
        let ran = rig.run(&["create", options[0], options[1]]);
        // The host's system directories may have a language's server.
        if ran.code != 0 || options[0] == "--profile" {
            assert!(
                ran.stderr.contains(hint) && !ran.stderr.contains("image"),
                "{options:?}: {}",
                ran.stderr
            );
        }
    }
}

fn path_in_env_builds_on_the_sandboxs_own(target: Target) {
    let print = "echo \"$PATH\"; echo \"$OTHER\"";
    let usual = target.sandbox().sh("echo \"$PATH\"");
    for path in ["PATH=/first:$PATH", "PATH=/first:${PATH}"] {
        let sandbox =
            target.sandbox_in(target.rig(), &["--env", path, "--env", "OTHER=$PATH:$USER"]);
        assert_eq!(sandbox.sh(print), format!("/first:{usual}$PATH:$USER\n"));
    }
}

#[test]
fn path_in_a_profile_includes_toolchains_and_expands_once_and_nothing_else() {
    let mut rig = Rig::default();
    let root = rig.directory(&[("bin/node", ""), ("private/other", "")]);
    set_path(&mut rig, &root, &["bin", "private"]);
    rig.configure(
        "profile.default.sandbox = { toolchains = ['node'], env.PATH = '/first:$PATH:/last' }",
    );
    let sandbox = Target::Local.sandbox_in(rig, &[]);
    let rig = &sandbox.rig;

    let path = sandbox.sh("printenv PATH");
    let start = format!("/first:{}/bin:/usr/local/sbin:", root.display());
    assert!(
        path.starts_with(&start) && path.contains(":/bin:/last:") && !path.contains("private"),
        "{path}"
    );
    let fork = rig.run(&["fork", &sandbox.id]).ok();
    assert_eq!(
        rig.run(&["exec", fork.trim(), "printenv", "PATH"]).ok(),
        path
    );
    for path in ["PATH=$HOME/bin:$PATH", "PATH=$PATHS"] {
        rig.run(&["create", "--env", path])
            .refused(2, &["only a whole entry $PATH", "`init`"]);
    }
}

#[test]
fn a_link_out_of_an_installation_is_not_followed() {
    let mut rig = Rig::default();
    let program = "#!/bin/sh\necho ran";
    let root = install(
        &rig,
        &[
            ("venv/bin/python3", program),
            ("venv/bin/mvn", program),
            ("venv/bin/m2.conf", ""),
            ("jdk/bin/java", program),
            ("jdk/release", ""),
            ("notes/token", "made-up-token"),
        ],
    );
    symlink(root.join("notes"), root.join("venv/lib")).unwrap();
    set_path(&mut rig, &root, &["venv/bin", "jdk/bin"]);
    assert_eq!(run_with(&rig, "python", "python3"), "ran\n");
    assert_eq!(run_with(&rig, "java", "mvn"), "ran\n");
}
