//! `--mount`.

mod credentials;
mod git_objects;
mod own_path;
mod property;
mod protected;
mod sharing;
mod system_calls;
mod worktrees;

use std::{
    fs,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
};

use sandboxd_tests::{Ran, Rig, Sandbox, Target};

use crate::copy::repository;

/// Owns the directory in a container, whose commands never run as the host's root.
const CONTAINER_USER: u32 = 4321;

/// A repository on the host, and its user.
pub(crate) struct Project {
    rig: Rig,
    target: Target,
    directory: PathBuf,
}

/// A project that a sandbox has mounted.
pub(crate) struct Mounted {
    pub sandbox: Sandbox,
    pub directory: PathBuf,
    /// What `create` printed on standard error.
    notes: String,
}

impl Project {
    pub(crate) fn new(target: Target, tracked: &[(&str, &str)]) -> Self {
        let rig = target.rig();
        let directory = repository(&rig, tracked);
        if !target.is_local() {
            let owner = format!("{CONTAINER_USER}:{CONTAINER_USER}");
            let mut chown = rig.program("chown");
            assert!(
                chown
                    .args(["-R", &owner])
                    .arg(&directory)
                    .arg(rig.root.join("user"))
                    .status()
                    .unwrap()
                    .success()
            );
        }
        Self {
            rig,
            target,
            directory,
        }
    }

    #[track_caller]
    pub(crate) fn on_host(&self, script: &str) -> String {
        run_as_owner(&self.rig, &self.directory, script)
    }

    #[track_caller]
    pub(crate) fn mount(self, options: &[&str]) -> Mounted {
        let created = self.target.run(
            &self.rig,
            "create",
            &[&["--mount", self.directory.to_str().unwrap()], options].concat(),
        );
        let notes = created.stderr.clone();
        let sandbox = Sandbox {
            id: created.ok().trim().to_owned(),
            rig: self.rig,
            target: self.target,
        };
        Mounted {
            sandbox,
            directory: self.directory,
            notes,
        }
    }
}

impl Mounted {
    #[track_caller]
    fn on_host(&self, script: &str) -> String {
        run_as_owner(&self.sandbox.rig, &self.directory, script)
    }

    /// Runs a script in the sandbox that must fail, and not for lack of a program. Returns its error output.
    #[track_caller]
    fn refuses(&self, script: &str) -> String {
        let ran = self.sandbox.exec(&[], &["sh", "-ec", script]);
        assert!(
            ![0, 125, 126, 127].contains(&ran.code),
            "{script}: exit {}: {}",
            ran.code,
            ran.stderr
        );
        ran.stderr
    }

    /// Runs the host's real git, and checks that it ran nothing that would have made the marker file.
    #[track_caller]
    fn assert_host_git_is_safe(&self) {
        self.on_host("git status --short; git add --all; git commit --quiet --allow-empty --message=next; git status");
        assert!(
            !self.sandbox.rig.root.join("user/marker").exists(),
            "the host ran a planted command"
        );
    }
}

/// Runs a script in the directory, as the user who owns it.
#[track_caller]
fn run_as_owner(rig: &Rig, directory: &Path, script: &str) -> String {
    let owner = fs::metadata(directory).unwrap();
    let mut shell = rig.program("sh");
    shell.uid(owner.uid()).gid(owner.gid());
    for role in ["AUTHOR", "COMMITTER"] {
        shell
            .env(format!("GIT_{role}_NAME"), "Test")
            .env(format!("GIT_{role}_EMAIL"), "test@example.com");
    }
    Ran::from(
        shell
            .current_dir(directory)
            .args(["-ec", script])
            .output()
            .unwrap(),
    )
    .ok()
}
