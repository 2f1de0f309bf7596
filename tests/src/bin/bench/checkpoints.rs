//! Checkpoints and `apply`, on a copy of a large project.

use std::{fs, path::Path, process::Command, thread};

use sandboxd_tests::{Api, Rig};
use serde_json::json;

use crate::{compare, direct, figures::heading, images::SETTLE, succeed, timed};

const FILES: usize = 50_000;

pub(crate) fn measure() {
    heading("Checkpoints");
    let rig = Rig::default();
    rig.configure(
        "profile.default.permissions.mode = 'allow_sandbox'\n\
                   profile.undo = { permissions.mode = 'allow_sandbox', sandbox.checkpoints = 20 }",
    );
    let project = rig.directory::<&str>(&[]);
    let script = format!(
        "for n in $(seq {}); do mkdir $n; seq ${{n}}0000 ${{n}}2999 | (cd $n; split -l 30); done
         git init -q; git add .; git -c user.name=Test -c user.email=test@example.com -c gc.auto=0 commit -qm first; git gc -q",
        FILES / 100
    );
    direct(
        Command::new("sh")
            .args(["-ec", &script])
            .current_dir(&project),
    );
    let [with, without] = ["undo", "default"].map(|profile| copy(&rig, profile, &project));
    let api = Api::connect(&rig);
    direct(&mut Command::new("sync"));

    let change = |id: &str| {
        let took = timed(|| succeed(&api, id, "echo >>1/xaa; echo >>2/xab; echo >>3/xac"));
        thread::sleep(SETTLE);
        took
    };
    compare(
        "`bash` with a checkpoint; without",
        None,
        200,
        || change(&with),
        || change(&without),
    );
    for id in [&with, &without] {
        api.call(
            id,
            "bash",
            &json!({"command": "sleep 3600", "background": true}),
        );
    }
    compare(
        "The same beside a process; without",
        None,
        200,
        || change(&with),
        || change(&without),
    );

    let apply = || {
        change(&without);
        direct(&mut rig.command(&["apply", &without]))
    };
    let status = || direct(Command::new("git").arg("status").current_dir(&project));
    compare(
        "`apply` of three files; `git status`",
        None,
        10,
        apply,
        status,
    );

    let folder = rig.directory::<&str>(&[]);
    direct(Command::new("cp").arg("-aT").arg(&project).arg(&folder));
    fs::remove_dir_all(folder.join(".git")).unwrap();
    let create = |directory: &Path| {
        let mut id = String::new();
        let took = timed(|| id = copy(&rig, "default", directory));
        api.remove(id);
        took
    };
    compare(
        "`create --copy` of a folder without git; of a repository",
        None,
        3,
        || create(&folder),
        || create(&project),
    );
}

fn copy(rig: &Rig, profile: &str, directory: &Path) -> String {
    let arguments = [
        "create",
        "--profile",
        profile,
        "--copy",
        directory.to_str().unwrap(),
    ];
    rig.run(&arguments).ok().trim().to_owned()
}
