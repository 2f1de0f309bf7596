//! A mounted project is at the path that it has on the host.

use std::fs;

use sandboxd_tests::Target;
use serde_json::json;

use super::Project;

with_a_mount!(both_spellings_lead_to_the_directory_and_match_path_rules);

fn usual_path(target: Target) -> &'static str {
    if target.has_image() {
        "/app"
    } else {
        "/workspace"
    }
}

fn both_spellings_lead_to_the_directory_and_match_path_rules(target: Target) {
    let project = Project::new(
        target,
        &[
            ("src/open", "text"),
            ("one/file", "text"),
            ("two/file", "text"),
        ],
    );
    let own = project.directory.display().to_string();
    let usual = usual_path(target);
    // The last rule names a directory above the project on the host, and must not match the project for that.
    let above = project.rig.root.file_name().unwrap().display();
    let rules = format!("['read({own}/one/**)', 'read({usual}/two/**)', 'read({above}/**)']");
    project
        .rig
        .configure(&format!("profile.default.permissions.deny = {rules}"));
    let mounted = project.mount(&["--workdir", "src"]);
    let sandbox = &mounted.sandbox;

    assert_eq!(
        sandbox.sh(&format!("pwd -P; cd {usual}; pwd -P")),
        format!("{own}/src\n{own}\n")
    );
    for top in [own.as_str(), usual] {
        for (path, status) in [
            ("one/file", "denied"),
            ("two/file", "denied"),
            ("src/open", "ok"),
        ] {
            let path = format!("{top}/{path}");
            assert_eq!(
                sandbox.call("read", json!({"path": path}))["status"],
                status,
                "{path}"
            );
            let checked = sandbox.rig.run(&[
                "policy",
                "check",
                "--sandbox",
                &sandbox.id,
                "read",
                &format!("path={path}"),
            ]);
            assert_eq!(
                checked.stdout.starts_with("deny"),
                status == "denied",
                "{path}: {}",
                checked.stdout
            );
        }
        let found = sandbox.text("grep", json!({"pattern": "^text", "path": top}));
        assert!(
            found.contains("open:1:text") && !found.contains("file:1:text"),
            "{found}"
        );
    }
    mounted.refuses(&format!("mv {} /tmp/aside", sandbox.rig.root.display()));

    let snapshot = sandbox.rig.run(&["snapshot", "create", &sandbox.id]).ok();
    let script = format!("pwd -P; cat {usual}/src/open");
    let restored = sandbox
        .rig
        .run(&["run", "--from", snapshot.trim(), "--", "sh", "-c", &script])
        .ok();
    assert_eq!(restored, format!("{own}/src\ntext"));
}

/// Makes `.venv` with `python`, and gives it the pytest of the `python3` on the PATH, as pip would install it.
fn a_virtual_environment_works_on_both_sides(target: Target, python: &str) {
    let files = [
        ("pkg/answer.py", "VALUE = 42\n"),
        (
            "test_it.py",
            "import answer\ndef test(): assert answer.VALUE\n",
        ),
    ];
    let project = Project::new(target, &files);
    project.on_host(&format!(
        "{python} -m venv --without-pip .venv; echo '*' >.venv/.gitignore"
    ));
    let packages = project
        .directory
        .join(project.on_host("echo .venv/lib/*/site-packages").trim());
    let copy = "import pytest, shutil, sys, pathlib; source = pathlib.Path(pytest.__file__).parents[1]\n\
        for name in 'pytest _pytest pluggy iniconfig packaging pygments'.split():\n\
        \tshutil.copytree(source / name, pathlib.Path(sys.argv[1], name))\n\
        shutil.copy(source / 'py.py', sys.argv[1])";
    assert!(
        project
            .rig
            .program("python3")
            .args(["-c", copy])
            .arg(&packages)
            .status()
            .unwrap()
            .success()
    );
    let script = format!(
        "#!{}/.venv/bin/python\nimport pytest\nraise SystemExit(pytest.main())\n",
        project.directory.display()
    );
    fs::write(project.directory.join("launcher"), script).unwrap();
    project.on_host("install launcher .venv/bin/pytest");
    let mounted = project.mount(&[]);

    // The image has its own Python at the same path, which may be of another version than the host's.
    let version =
        "$(.venv/bin/python -c 'import sys; print(\"python%d.%d\" % sys.version_info[:2])')";
    mounted.sandbox.sh(&format!(
        "cd .venv/lib; v=$(cd ../..; echo {version}); [ -e $v ] || ln -s python3* $v"
    ));
    // An editable install records the project's real path in the environment.
    mounted.sandbox.sh(&format!(
        "cd {}; realpath pkg >{}/editable.pth",
        usual_path(target),
        packages.display()
    ));
    assert!(
        mounted
            .sandbox
            .sh(".venv/bin/pytest -q")
            .contains("1 passed")
    );
    assert!(mounted.on_host(".venv/bin/pytest -q").contains("1 passed"));
    mounted.assert_host_git_is_safe();
}

#[test]
#[ignore = "run by tests/run"]
fn pytest_runs_from_a_virtual_environment_of_the_users_own_python() {
    a_virtual_environment_works_on_both_sides(Target::Local, "python3");
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_pytest_runs_from_a_virtual_environment_in_a_docker_container() {
    a_virtual_environment_works_on_both_sides(Target::Debian, "/usr/bin/python3");
}

#[test]
fn a_shared_directory_that_holds_the_project_does_not_uncover_its_credentials() {
    let mut project = Project::new(Target::Local, &[("file", "")]);
    project.on_host("mkdir app; echo made-up-token >app/.env; echo beside >sibling");
    project.rig.configure(&format!(
        "profile.default.sandbox.host_paths = [{:?}]",
        project.directory
    ));
    project.directory.push("app");
    let mounted = project.mount(&[]);
    assert_eq!(mounted.sandbox.sh("touch new; cat ../sibling"), "beside\n");
    assert!(mounted.sandbox.sh("cat ../app/.env").contains("withholds"));
}

#[test]
fn a_virtual_environment_cannot_point_a_sandbox_at_other_files_of_the_host() {
    let project = Project::new(Target::Local, &[(".venv/pyvenv.cfg", "")]);
    project
        .on_host("mkdir -p .venv/bin ~/tool/bin; echo private >~/tool/bin/python; ln -s ~/tool/bin/python .venv/bin");
    project.mount(&[]).refuses("cat .venv/bin/python");
}
