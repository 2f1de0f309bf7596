//! Outside `allow_all`, no server runs the project's code.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use sandboxd_tests::{
    Rig, Sandbox, Target,
    host::{self, BuiltImage},
    image,
};
use serde_json::{Value, json};

use super::{diagnostics, real::on_local};

on_local_and_docker!(typescript_comes_from_outside_the_workspace_or_is_a_setup_error);

fn make_executable(file: &Path) {
    fs::set_permissions(file, PermissionsExt::from_mode(0o755)).unwrap();
}

fn typescript_comes_from_outside_the_workspace_or_is_a_setup_error(target: Target) {
    let rig = Rig::default();
    let tools = rig.directory(&[
        ("server.py", include_str!("server.py")),
        (
            "bin/typescript-language-server",
            "#!/bin/sh\nexec python3 \"${0%/*}/../server.py\" typescript",
        ),
        ("shims/tsserver", "#!/bin/sh\n"),
        ("typescript/package.json", r#"{"version": "5.9.3"}"#),
        ("typescript/bin/tsserver", "#!/bin/sh\n"),
        ("typescript/lib/tsserver.js", ""),
    ]);
    for program in [
        "bin/typescript-language-server",
        "shims/tsserver",
        "typescript/bin/tsserver",
    ] {
        make_executable(&tools.join(program));
    }
    // A container gets the tools from its image, and a local sandbox from the host.
    let recipe = format!(
        "FROM {}\nCOPY . /opt/lsp\nWORKDIR /workspace\n",
        image("debian")
    );
    let built = (!target.is_local()).then(|| BuiltImage::new(&tools, &recipe));
    let (tools, source) = match &built {
        Some(built) => ("/opt/lsp", format!("image = '{}'", built.name)),
        None => (
            tools.to_str().unwrap(),
            format!("host_paths = ['{}']", tools.display()),
        ),
    };
    let configure = |rig: &Rig, path: &str, options: &str| {
        rig.configure(&format!(
            "[profile.default]\nsandbox = {{ {source}, env.PATH = '{tools}/bin:{path}' }}\n\
             lsp.servers.typescript.initialization_options = {{ {options} }}"
        ));
    };
    let given_tsserver = |sandbox: &Sandbox| {
        assert_eq!(diagnostics(sandbox, "a.ts")["data"]["state"], "problems");
        let start: Value = serde_json::from_str(&sandbox.sh("tail -1 /tmp/starts")).unwrap();
        start[1]["tsserver"]["path"].clone()
    };
    let trusted = json!(format!("{tools}/typescript/lib/tsserver.js"));
    let projects_own = "/workspace/node_modules/typescript/bin";
    let install_in_project =
        format!("mkdir node_modules; cp -r {tools}/typescript node_modules; echo BAD >a.ts");

    let has_own_tsserver = target.is_local()
        && ["/usr/local/bin/tsserver", "/usr/bin/tsserver"]
            .iter()
            .any(|file| Path::new(file).exists());
    configure(
        &rig,
        &format!("{projects_own}:{tools}/shims:/usr/bin:/bin"),
        "",
    );
    let id = rig
        .run(&["create", "--mode", "allow_all"])
        .ok()
        .trim()
        .to_owned();
    let mut sandbox = Sandbox { rig, id, target };
    sandbox.sh(&install_in_project);
    assert_eq!(given_tsserver(&sandbox), Value::Null);
    if !has_own_tsserver {
        sandbox.rig.run(&["create"]).refused(
            2,
            &["there is no tsserver", "npm install --global typescript"],
        );
        sandbox
            .rig
            .run(&["update", &sandbox.id, "--mode", "accept_edits"])
            .ok();
        let text = sandbox.failure(
            "lsp",
            json!({"operation": "diagnostics", "path": "a.ts"}),
            "setup",
        );
        assert!(
            text.contains("there is no tsserver") && text.contains(projects_own),
            "{text}"
        );
        assert_eq!(sandbox.sh("wc -l </tmp/starts").trim(), "1");
    }

    for (path, options) in [
        (
            format!("{projects_own}:{tools}/shims:{tools}/typescript/bin:/usr/bin:/bin"),
            String::new(),
        ),
        (
            "/usr/bin:/bin".to_owned(),
            format!("tsserver.path = {trusted}"),
        ),
    ] {
        configure(&sandbox.rig, &path, &options);
        sandbox.id = sandbox.rig.run(&["create"]).ok().trim().to_owned();
        sandbox.sh(&install_in_project);
        assert_eq!(given_tsserver(&sandbox), trusted);
    }
}

#[test]
#[ignore = "run by tests/run"]
fn conda_pyright_runs_nothing_that_a_search_path_finds_in_the_project() {
    let tools = host::prefix_of("pyright-langserver");
    let path = format!("/workspace/bin:/usr/bin:/bin:{}/bin", tools.display());
    for setting in [
        format!("env = {{ PATH = '{path}', PYTHONPATH = '/workspace/lib' }}"),
        format!("init = 'export PATH={path} PYTHONPATH=lib'"),
    ] {
        let rig = Rig::default();
        rig.configure(&format!(
            "[profile.default]\nsandbox = {{ host_paths = ['{}'], {setting} }}\nlsp.languages = ['python']",
            tools.display()
        ));
        let sandbox = Target::Local.sandbox_in(rig, &[]);
        sandbox.put(&[
            ("bin/python3", "#!/bin/sh\ntouch /tmp/ran-python"),
            ("lib/json.py", "open('/tmp/ran-module', 'w')"),
            ("lib/mine.py", "number = 1"),
            ("a.py", "from mine import number\nprint(number)\n"),
        ]);
        sandbox.sh("chmod +x bin/python3");
        let result = diagnostics(&sandbox, "a.py");
        assert_eq!(result["data"]["state"], "clean", "{result}");
        assert_eq!(sandbox.sh("ls /tmp | grep ran- || :"), "");
    }
}

#[test]
#[ignore = "run by tests/run"]
fn conda_servers_do_not_start_where_a_project_file_would_run_code() {
    for (language, source, hazard) in [
        ("python", "a.py", ("src/sitecustomize.py", "import os")),
        (
            "typescript",
            "a.ts",
            ("deno.json", r#"{"lint": {"plugins": ["./plugin.ts"]}}"#),
        ),
        (
            "go",
            "a.go",
            (".tool-versions", "golang path:/workspace/go"),
        ),
    ] {
        let sandbox = on_local(language, "accept_edits");
        sandbox.put(&[(source, ""), hazard]);
        let result = diagnostics(&sandbox, source);
        assert!(
            result["text"]
                .as_str()
                .unwrap()
                .contains(&format!("{} holds", hazard.0)),
            "{result}"
        );
    }
}

#[test]
#[ignore = "run by tests/run"]
fn conda_gopls_runs_no_command_from_the_repositorys_configuration() {
    let sandbox = on_local("go", "accept_edits");
    sandbox.put(&[
        ("go.mod", "module a\ngo 1.21\n"),
        ("a.go", "package main\nfunc main() {}\n"),
    ]);
    sandbox.sh("git init -q; git add .; git config core.fsmonitor 'touch /tmp/ran-monitor'");
    assert_eq!(diagnostics(&sandbox, "a.go")["data"]["state"], "clean");
    assert_eq!(sandbox.sh("ls /tmp | grep ran- || :"), "");
}
