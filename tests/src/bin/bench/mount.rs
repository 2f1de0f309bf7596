//! What protecting a mounted directory costs.

use std::{fs, path::Path, thread, time::Duration};

use sandboxd_tests::{Api, Rig, image};
use serde_json::json;

use crate::{compare, direct, figures::heading, succeed, timed};

const DIRECTORIES: usize = 5_000;
const FILES_PER_DIR: usize = 20;

pub(crate) fn measure() {
    heading("A mounted directory of 100,000 files");
    let rig = Rig::default();
    let project = project(&rig);
    let directory = project.to_str().unwrap();
    let create = |options: &[&str]| {
        rig.run(&[&["create", "--mode", "allow_all"], options].concat())
            .ok()
            .trim()
            .to_owned()
    };
    let timed_create = |options: &[&str]| {
        let mut id = String::new();
        let took = timed(|| id = create(options));
        rig.run(&["rm", &id]).ok();
        // The kernel takes namespaces and watches down in its own time, and would do so during the next turn.
        thread::sleep(Duration::from_millis(100));
        took
    };
    let git_status = || direct(rig.program("git").args(["-C", directory, "status"]));
    let plain = create(&[]);
    compare(
        "`create --mount`, whole process; `git status`",
        Some(1.0),
        20,
        || timed_create(&["--mount", directory]),
        git_status,
    );

    let mounted = create(&["--mount", directory]);
    let api = Api::connect(&rig);
    let compare_calls = |what: &str, goal, rounds, tool: &str, input: serde_json::Value| {
        let call = |id: &str| timed(|| assert!(api.call(id, tool, &input).error.is_none()));
        compare(
            &format!("{what}; without a mount"),
            goal,
            rounds,
            || call(&mounted),
            || call(&plain),
        );
    };
    compare_calls(
        "`bash` running `true`",
        Some(1.1),
        1000,
        "bash",
        json!({"command": "true"}),
    );
    compare_calls(
        "`write` of 4 KiB",
        Some(1.1),
        300,
        "write",
        json!({"path": "note", "content": "line\n".repeat(819)}),
    );
    compare_calls(
        "`read` of 4 KiB",
        Some(1.1),
        1000,
        "read",
        json!({"path": "note"}),
    );
    let many_files = |id: &str| {
        let took = timed(|| {
            succeed(
                &api,
                id,
                "mkdir out; for n in {1..2000}; do echo text >out/$n; done",
            )
        });
        succeed(&api, id, "rm -r out");
        took
    };
    compare(
        "`bash` creating 2,000 files; without a mount",
        None,
        20,
        || many_files(&mounted),
        || many_files(&plain),
    );
    api.remove(mounted);

    if nix::unistd::geteuid().is_root() {
        direct(rig.program("chown").args(["-R", "4321:4321", directory]));
    }
    let image = image("debian");
    let with_mount = || timed_create(&["--image", &image, "--mount", directory]);
    compare(
        "`create --mount` on Docker; without a mount",
        None,
        10,
        with_mount,
        || timed_create(&["--image", &image]),
    );
}

/// A repository with an untracked `.env`, so that the index has to be read.
fn project(rig: &Rig) -> std::path::PathBuf {
    let project = rig.directory(&[
        (".gitignore", ".env\n"),
        (".env", "KEY=made-up\n"),
        (".vscode/settings.json", "{}"),
    ]);
    for directory in 0..DIRECTORIES {
        let path = project.join(format!(
            "packages/package-{}/module_{directory}",
            directory / 50
        ));
        fs::create_dir_all(&path).unwrap();
        for file in 0..FILES_PER_DIR {
            fs::write(path.join(format!("source_{file}.py")), "").unwrap();
        }
    }
    git(rig, &project, &["init"]);
    git(rig, &project, &["add", "."]);
    git(
        rig,
        &project,
        &[
            "-c",
            "user.name=Test",
            "-c",
            "user.email=test@example.com",
            "commit",
            "--message=first",
        ],
    );
    project
}

fn git(rig: &Rig, project: &Path, arguments: &[&str]) {
    direct(rig.program("git").current_dir(project).args(arguments));
}
