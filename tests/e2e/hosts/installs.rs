//! Programs that a command installs for its own user.

use sandboxd_tests::{Rig, Target, host};

/// Defines `plant NAME`, which installs a program that prints "planted".
const PLANT: &str = r#"plant() { mkdir -p ~/.local/bin; printf '#!/bin/sh\necho planted\n' >~/.local/bin/$1; chmod +x ~/.local/bin/$1; }"#;

#[test]
fn a_program_in_the_home_runs_and_shadows_none_of_the_systems() {
    let sandbox = Target::Local.sandbox();
    sandbox.sh(&format!("{PLANT}; plant tool; plant echo; plant bash"));
    host::kill(host::daemon_pid(&sandbox));

    assert_eq!(sandbox.exec(&[], &["tool"]).ok(), "planted\n");
    assert_eq!(sandbox.bash("tool; env echo own").trim(), "planted\nown");
}

#[test]
fn toolchains_keep_the_home_on_the_path_and_a_profiles_own_settings_hold() {
    let mut rig = Rig::default();
    let bin = rig.directory(&[("bin/node", "")]).join("bin");
    rig.env.push(("PATH", bin.clone().into()));
    rig.configure(
        "profile.default.sandbox.toolchains = ['node']
         profile.own.sandbox.env = { PATH = '/usr/bin:/bin', HOME = '/tmp/home', PIP_BREAK_SYSTEM_PACKAGES = '0' }",
    );

    let path = rig.run(&["run", "printenv", "PATH"]).ok();
    assert!(
        path.starts_with(bin.to_str().unwrap()) && path.contains(":/bin:/home/sandbox/.local/bin:"),
        "{path}"
    );
    let names = ["PATH", "GEM_HOME", "PIP_BREAK_SYSTEM_PACKAGES"];
    let command = [&["run", "--profile", "own", "printenv"][..], &names].concat();
    assert_eq!(rig.run(&command).ok(), "/usr/bin:/bin\n/tmp/home/.gem\n0\n");
}

#[test]
fn the_daemon_takes_neither_its_shell_nor_a_language_server_from_the_home() {
    let sandbox = Target::Local.sandbox();
    sandbox.sh(&format!("{PLANT}; plant tool"));
    let rig = &sandbox.rig;
    rig.run(&["snapshot", "create", &sandbox.id, "--name", "planted"])
        .ok();
    let server = "lsp.servers.own = { command = ['tool'], extensions = ['a'] }";
    for (settings, problem) in [
        ("sandbox.shell = 'tool'".to_owned(), "has no shell"),
        (server.to_owned(), "there is no tool"),
        (
            format!("sandbox.init = 'true'\n{server}"),
            "there is no tool",
        ),
    ] {
        rig.configure(&format!("[profile.default]\n{settings}"));
        rig.run(&["create", "--from", "planted"])
            .refused(2, &[problem]);
    }
}

#[test]
#[ignore = "run by tests/run"]
fn docker_saved_as_root_an_image_gains_the_home_where_its_system_is_not_writable() {
    let target = Target::LocalImage(sandboxd_tests::UserMode::Reserved);
    let script = format!("{PLANT}; plant tool; tool; echo $PATH | cut -d : -f 1-4");
    let as_app = target.sandbox_in(target.rig(), &["--user", "app"]);
    assert_eq!(
        as_app.sh(&script),
        "planted\n/opt/tools:/usr/sbin:/usr/bin:/home/app/.local/bin\n"
    );
    as_app
        .exec(&["--user", "root"], &["tool"])
        .refused(127, &["not found"]);

    let read_only = target.run(
        &as_app.rig,
        "run",
        &["--read-only-root", "sh", "-ec", &script],
    );
    assert!(read_only.ok().starts_with("planted\n"));
}

#[test]
#[ignore = "run by tests/run"]
fn programs_from_npm_install_global_run_and_npms_own_setting_moves_them() {
    let sandbox = Target::Local.sandbox();
    sandbox.put(&[
        (
            "package.json",
            r#"{"name": "greet", "version": "1.0.0", "bin": "greet.js"}"#,
        ),
        ("greet.js", "#!/usr/bin/env node\nconsole.log('from npm')"),
    ]);
    sandbox.sh("npm install --global --offline --install-links .");
    assert_eq!(sandbox.exec(&[], &["greet"]).ok(), "from npm\n");

    sandbox.sh("echo prefix=/tmp/elsewhere >~/.npmrc");
    assert_eq!(sandbox.sh("npm prefix --global"), "/tmp/elsewhere\n");
}

#[test]
#[ignore = "run by tests/run"]
fn programs_from_pip_and_gem_run() {
    let sandbox = Target::Local.sandbox();
    let gemspec = "Gem::Specification.new('greet', '1.0') { |s| s.summary = 'Greets'; s.authors = ['none']; s.executables = ['from-gem'] }";
    sandbox.put(&[
        ("greet.gemspec", gemspec),
        ("bin/from-gem", "puts 'from gem'"),
        ("greet.py", "def main(): print('from pip')"),
        (
            "greet-1.dist-info/METADATA",
            "Metadata-Version: 2.1\nName: greet\nVersion: 1\n",
        ),
        (
            "greet-1.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        ),
        (
            "greet-1.dist-info/entry_points.txt",
            "[console_scripts]\nfrom-pip = greet:main\n",
        ),
        ("greet-1.dist-info/RECORD", ""),
    ]);
    sandbox.sh(
        "set -e; python3 -m zipfile --create greet-1-py3-none-any.whl greet.py greet-1.dist-info
         python3 -m pip install --user --no-index *.whl
         gem build greet.gemspec; gem install --local greet-1.0.gem",
    );
    assert_eq!(sandbox.sh("from-pip; from-gem"), "from pip\nfrom gem\n");
}
