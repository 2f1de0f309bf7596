//! Finding servers, at `create`.

use std::{fs, os::unix::fs::PermissionsExt};

use sandboxd_tests::Rig;

#[test]
fn a_missing_server_or_interpreter_is_a_setup_error_that_names_what_was_searched() {
    let rig = Rig::default();
    let scripts = [
        ("works", "#!/usr/bin/env -S A=1 sh -e\n"),
        ("no-node", "#!/usr/bin/env absent-node\n"),
        ("no-python", "#!/opt/absent/python\n"),
        ("crlf", "#!/bin/sh\r\n"),
        (
            "rust-analyzer",
            "#!/bin/sh\necho not in this toolchain; false",
        ),
        ("cargo", ""),
        ("rustc", ""),
    ];
    let directory = rig.directory(&scripts);
    for (name, _) in &scripts {
        fs::set_permissions(directory.join(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let create = |path: &str, lsp: &str| {
        rig.configure(&format!(
            "[profile.default]\nsandbox = {{ host_paths = ['{}'], {path} }}\nlsp = {{ {lsp} }}",
            directory.display()
        ));
        rig.run(&["create"])
    };
    let by_env = format!("env.PATH = '{}'", directory.display());
    let server = |name| format!("servers.own = {{ command = ['{name}'], extensions = ['a'] }}");
    let searched = format!(
        "Searched {}, /usr/local/sbin, /usr/local/bin, /usr/sbin, /usr/bin, /sbin, /bin\n",
        directory.display()
    );
    for (name, words) in [
        ("absent", "there is no absent"),
        ("no-node", "needs \"absent-node\""),
        ("no-python", "/opt/absent/python"),
        ("crlf", "/bin/sh\\r"),
    ] {
        create(&by_env, &server(name)).refused(2, &[words, &searched, "config.toml:3"]);
    }
    if !["/usr/local/bin", "/usr/bin"]
        .iter()
        .any(|directory| fs::exists(format!("{directory}/rust-analyzer")).unwrap())
    {
        create(&by_env, "languages = ['rust']").refused(2, &["not in this toolchain"]);
    }
    create(&by_env, "").refused(2, &["names no language"]);
    create(&by_env, "languages = ['cobol']").refused(2, &["cobol", "python"]);
    create(&by_env, "servers.own.command = 'works'")
        .refused(2, &["lacks its command or its extensions"]);
    assert_eq!(rig.run(&["ls", "--json"]).ok().trim(), "[]");
    for (path, name) in [
        (by_env.clone(), "works"),
        (by_env, "cat"),
        (
            format!("init = 'echo hello; PATH={}'", directory.display()),
            "works",
        ),
    ] {
        create(&path, &server(name)).ok();
    }
    rig.configure("[profile.default]\nsandbox = false\nlsp.languages = ['go']");
    rig.run(&["create"])
        .refused(2, &["lsp needs a sandbox", "config.toml:3"]);
}
