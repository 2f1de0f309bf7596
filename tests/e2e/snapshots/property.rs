//! Through any sequence of file operations, snapshots, forks and rollbacks, a sandbox behaves like a plain directory.
//!
//! One program runs each operation in the sandbox and in a directory of the host, which is copied for each snapshot.

use std::path::{Path, PathBuf};

use sandboxd_fuzz::Random;
use sandboxd_tests::{Ran, Rig, Sandbox, Target};

use super::{move_to_fork, snapshot, wait_until_no_layer_is_left};

const PROGRAM: &str = include_str!("operations.py");
const OPERATIONS_PER_ROUND: usize = 12;
/// More than the 24 layers at which a stack is compacted.
const DEPTH: usize = 28;
const NAMES: [&str; 3] = ["a", "b", "c"];
/// Each lets the owner read a file and list a directory.
const MODES: [&str; 5] = ["755", "700", "775", "751", "555"];

#[test]
fn a_sandbox_behaves_like_a_plain_directory() {
    run(Target::Local, 1);
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_an_ordinary_users_sandbox_behaves_like_a_plain_directory() {
    run(Target::LocalAsUser, 2);
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_as_root_sandboxes_behave_like_plain_directories_with_more_seeds() {
    for seed in 3..7 {
        run(Target::Local, seed);
        run(Target::LocalAsUser, seed);
    }
}

struct Saved {
    id: String,
    directory: PathBuf,
    depth: usize,
}

struct Model {
    sandbox: Sandbox,
    seed: u64,
    random: Random,
    /// Runs the program on the host as an ordinary user, to whom modes apply as they do in the sandbox.
    host: Rig,
    directory: PathBuf,
    snapshots: Vec<Saved>,
    /// How many layers the sandbox would have below its top one, at least, if none were merged.
    depth: usize,
    has_background_process: bool,
    /// Every step so far, for the message of a failure.
    steps: Vec<String>,
    renames: usize,
}

fn run(target: Target, seed: u64) {
    let host = Rig::ordinary();
    let mut model = Model {
        sandbox: target.sandbox(),
        seed,
        random: Random(seed),
        directory: host.directory::<&str>(&[]),
        host,
        snapshots: Vec::new(),
        depth: 0,
        has_background_process: false,
        steps: Vec::new(),
        renames: 0,
    };
    while model.depth < DEPTH {
        model.change_files();
        match model.random.below(10) {
            0..4 => model.snapshot(),
            4..7 => model.fork(),
            7 => model.start_background_process(),
            _ => model.roll_back_to_recent(),
        }
    }
    // The snapshots of a sandbox that keeps running build on each other, and are compacted too.
    model.start_background_process();
    for _ in 0..DEPTH {
        model.change_files();
        model.snapshot();
    }
    for index in (0..model.snapshots.len()).rev().step_by(3) {
        model.roll_back(index);
        model.change_files();
    }
    assert!(
        model.renames > 20,
        "only {} renames succeeded",
        model.renames
    );

    let rig = &model.sandbox.rig;
    rig.run(&["rm", &model.sandbox.id]).ok();
    rig.run(&["snapshot", "rm", "--label", "model"]).ok();
    wait_until_no_layer_is_left(rig);
}

impl Model {
    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices[self.random.below(choices.len() as u64) as usize]
    }

    /// A relative path that stays below its start, as the target of a link too.
    fn path(&mut self) -> String {
        let length = [1, 2, 2, 3, 3][self.random.below(5) as usize];
        let names: Vec<_> = (0..length).map(|_| self.pick(&NAMES)).collect();
        names.join("/")
    }

    fn operation(&mut self) -> String {
        let path = self.path();
        let text = self.random.below(1000);
        match self.random.below(16) {
            0..2 => format!("write {path} {text},"),
            2..4 => format!("append {path} {text},"),
            4..6 => format!("delete {path} -"),
            6..9 => format!("mkdir {path} -"),
            9 => format!("chmod {path} {}", self.pick(&MODES)),
            10 => format!("symlink {path} {}", self.path()),
            _ => format!("rename {path} {}", self.path()),
        }
    }

    fn change_files(&mut self) {
        // One write always succeeds, so that each snapshot has a layer of its own.
        let mut operations = vec![format!("write step {}", self.steps.len())];
        for _ in 0..OPERATIONS_PER_ROUND {
            operations.push(self.operation());
        }
        let mut arguments = vec!["-IS", "-c", PROGRAM];
        arguments.extend(operations.iter().map(String::as_str));

        let mut on_host = self.host.program("python3");
        on_host.args(&arguments).current_dir(&self.directory);
        let expected = Ran::from(on_host.output().unwrap()).ok();
        let actual = self
            .sandbox
            .exec(&[], &[&["python3"], &arguments[..]].concat());
        assert!(
            actual.stdout == expected,
            "seed {}, after:\n{}\n\nthe directory gave:\n{expected}\nthe sandbox gave:\n{}{}",
            self.seed,
            self.steps.join("\n"),
            actual.stdout,
            actual.stderr
        );
        for step in expected.lines().filter(|line| line.ends_with(" ok")) {
            self.renames += usize::from(step.starts_with("rename"));
            self.steps.push(step.to_owned());
        }
    }

    fn copy(&self, directory: &Path) -> PathBuf {
        let copy = self.host.directory::<&str>(&[]);
        let mut command = self.host.program("cp");
        command.arg("-aT").arg(directory).arg(&copy);
        assert!(command.status().unwrap().success());
        copy
    }

    fn start_background_process(&mut self) {
        self.steps.push("start a process".into());
        self.sandbox
            .sh("sleep 600 >/dev/null 2>&1 & echo $! >/tmp/pid");
        self.has_background_process = true;
    }

    fn snapshot(&mut self) {
        self.steps
            .push(format!("snapshot {}", self.snapshots.len()));
        let saved = Saved {
            id: snapshot(&self.sandbox, &["--label", "model=1"]),
            directory: self.copy(&self.directory),
            depth: self.depth + 1,
        };
        self.snapshots.push(saved);
        if self.has_background_process {
            self.sandbox.sh("kill -0 $(cat /tmp/pid)");
        } else {
            self.depth += 1;
        }
    }

    fn fork(&mut self) {
        self.steps.push("fork".into());
        move_to_fork(&mut self.sandbox);
        self.depth += 1;
        self.has_background_process = false;
    }

    fn roll_back_to_recent(&mut self) {
        let age = 1 + self.random.below(2) as usize;
        if let Some(index) = self.snapshots.len().checked_sub(age) {
            self.roll_back(index);
        }
    }

    fn roll_back(&mut self, index: usize) {
        self.steps.push(format!("roll back to {index}"));
        let saved = &self.snapshots[index];
        self.sandbox
            .rig
            .run(&["rollback", &self.sandbox.id, &saved.id])
            .ok();
        self.directory = self.copy(&saved.directory);
        self.depth = saved.depth;
        self.has_background_process = false;
    }
}
