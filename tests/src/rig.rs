//! Runs the real binary in a home of its own.

use std::{
    env,
    ffi::OsString,
    fs::{self, Permissions},
    io::Write,
    os::unix::{
        fs::{PermissionsExt, lchown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;

/// The ordinary user that tests act as when root runs them. It has no account.
const ORDINARY: u32 = 61_234;

/// An account with subordinate IDs, which `.ci/run` creates.
const WITH_SUBUIDS: &str = "sandboxd-test";

pub struct Rig {
    /// Holds the home, the user's home, and whatever else the test puts on the host.
    pub root: PathBuf,
    pub binary: PathBuf,
    /// Variables to add to the cleared environment.
    pub env: Vec<(&'static str, OsString)>,
    user: Option<u32>,
    group: Option<u32>,
    /// Whether `configure` moves every profile to Kubernetes.
    pub(crate) in_cluster: bool,
}

/// The exit code and output of a command.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    pub bytes: Vec<u8>,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
            bytes: output.stdout,
        }
    }
}

impl Ran {
    /// Asserts that the command succeeded, and returns its stdout.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}: {}{}", self.stdout, self.stderr))
    }

    /// Asserts that the command exited with `code`, and printed each of `words`.
    #[track_caller]
    pub fn refused(self, code: i32, words: &[&str]) {
        let said = self.stdout + &self.stderr;
        assert!(
            self.code == code && words.iter().all(|word| said.contains(word)),
            "exit {}: {said}",
            self.code
        );
    }
}

impl Default for Rig {
    fn default() -> Self {
        let root = tempfile::Builder::new()
            .prefix("rig-")
            .tempdir()
            .unwrap()
            .keep()
            .canonicalize()
            .unwrap();
        fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
        // The path has a space, and is longer than a socket address can be.
        let home = root.join(format!("home of {}", "sandboxctl-".repeat(10)));
        fs::create_dir(&home).unwrap();
        fs::create_dir(root.join("user")).unwrap();
        let inherited = ["PATH", "DOCKER_HOST", "KUBECONFIG"]
            .into_iter()
            .filter_map(|name| Some((name, env::var_os(name)?)));
        let env = inherited
            .chain([
                ("SANDBOXCTL_HOME", home.into()),
                ("HOME", root.join("user").into()),
            ])
            .collect();
        Self {
            root,
            binary: built_binary(),
            env,
            user: None,
            group: None,
            in_cluster: false,
        }
    }
}

/// Finds `sandboxctl`, which Cargo puts next to the benchmark and one directory above a test.
pub(crate) fn built_binary() -> PathBuf {
    let beside = |own: PathBuf| {
        own.ancestors()
            .skip(1)
            .take(2)
            .map(|directory| directory.join("sandboxctl"))
            .find(|file| file.is_file())
    };
    let binary = env::var_os("SANDBOXCTL_BINARY")
        .map(PathBuf::from)
        .or_else(|| beside(env::current_exe().ok()?));
    binary.expect("sandboxctl is not built: run `cargo test` in the workspace's root")
}

impl Rig {
    /// Runs everything as an ordinary user, even if root runs the tests.
    pub fn ordinary() -> Self {
        Self::as_user(ORDINARY, ORDINARY)
    }

    /// Runs everything as an ordinary user who has subordinate IDs. Requires that root runs the tests.
    pub fn with_subuids() -> Self {
        let account = nix::unistd::User::from_name(WITH_SUBUIDS).unwrap();
        let account = account.unwrap_or_else(|| panic!("run `useradd {WITH_SUBUIDS}`"));
        Self::as_user(account.uid.as_raw(), account.gid.as_raw())
    }

    fn as_user(user: u32, group: u32) -> Self {
        let mut rig = Self::default();
        if nix::unistd::geteuid().is_root() {
            // The build may be in a directory that only root can enter. Another process copies the binary, so that no
            // thread here has it open.
            let reachable = rig.root.join("sandboxctl");
            if fs::hard_link(&rig.binary, &reachable).is_err() {
                assert!(
                    Command::new("cp")
                        .arg(&rig.binary)
                        .arg(&reachable)
                        .status()
                        .unwrap()
                        .success()
                );
            }
            rig.binary = reachable;
            rig.user = Some(user);
            rig.group = Some(group);
            for directory in &[rig.root.clone(), rig.home(), rig.root.join("user")] {
                rig.give(directory);
            }
        }
        rig
    }

    /// A rig in which rustup finds the toolchains of the user who runs the tests.
    pub fn with_rustup() -> Self {
        let mut rig = Self::default();
        let rustup_home = std::env::var_os("RUSTUP_HOME")
            .unwrap_or_else(|| std::env::home_dir().unwrap().join(".rustup").into());
        rig.env.push(("RUSTUP_HOME", rustup_home));
        rig
    }

    pub fn home(&self) -> PathBuf {
        self.env
            .iter()
            .rfind(|(name, _)| *name == "SANDBOXCTL_HOME")
            .unwrap()
            .1
            .clone()
            .into()
    }

    pub fn configure(&self, toml: &str) {
        let toml = if self.in_cluster {
            crate::cluster::in_cluster(toml)
        } else {
            toml.into()
        };
        fs::write(self.home().join("config.toml"), toml).unwrap();
    }

    /// Makes a new directory with these files in it, for the rig's user.
    pub fn directory<Content: AsRef<[u8]>>(&self, files: &[(&str, Content)]) -> PathBuf {
        let directory = tempfile::tempdir_in(&self.root).unwrap().keep();
        fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
        for (name, content) in files {
            let path = directory.join(name);
            fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| fs::write(&path, content))
                .unwrap();
            for path in path.ancestors().take_while(|path| *path != directory) {
                self.give(path);
            }
        }
        self.give(&directory);
        directory
    }

    pub(crate) fn give(&self, path: &Path) {
        lchown(path, self.user, self.group).unwrap();
    }

    /// Returns a command that runs `program` in the rig's environment, as the rig's user.
    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .env_clear()
            .envs(self.env.iter().cloned())
            .current_dir(&self.root)
            .stdin(Stdio::null());
        if let Some((user, group)) = self.user.zip(self.group) {
            command.uid(user).gid(group);
        }
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(&self.binary);
        command
            .args(arguments)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        self.command(arguments).output().unwrap().into()
    }

    pub fn run_with_input(&self, arguments: &[&str], input: &[u8]) -> Ran {
        let mut child = self
            .command(arguments)
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        let mut stdin = child.stdin.take().unwrap();
        thread::scope(|scope| {
            // A command may exit without reading all of its input.
            scope.spawn(move || stdin.write_all(input).is_ok());
            child.wait_with_output().unwrap().into()
        })
    }

    pub fn set_secret(&self, name: &str, value: &str) {
        self.run_with_input(&["secret", "set", name], value.as_bytes())
            .ok();
    }

    /// Returns whether any state file contains `text`.
    pub fn has_stored(&self, text: &str) -> bool {
        let mut grep = Command::new("grep");
        grep.args(["-rqF", "--exclude-dir=secrets", "--", text])
            .arg(self.home().join("state"))
            .status()
            .unwrap()
            .success()
    }

    /// Waits until some call waits for approval, and returns the first.
    pub fn next_approval(&self) -> Value {
        let mut first = Value::Null;
        eventually("a call asks", || {
            first = self.run(&["approvals", "--json"]).json()[0].clone();
            !first.is_null()
        });
        first
    }

    /// The names of the layers in the state directory.
    pub fn layers(&self) -> Vec<String> {
        let entries = fs::read_dir(self.home().join("state/layers")).unwrap();
        let mut layers = Vec::new();
        for entry in entries.flatten() {
            // The base layer is permanent, and the layers of a shared image are links.
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) && entry.file_name() != "base" {
                layers.push(entry.file_name().into_string().unwrap());
            }
        }
        layers
    }

    pub fn controller_pid(&self) -> i32 {
        self.run(&["status", "--json"]).json()["pid"]
            .as_i64()
            .unwrap() as i32
    }
}

impl Rig {
    /// Removes the controller's resources, and stops the controller.
    pub(crate) fn clear(&self) {
        let ids = |listing: &[&str]| {
            let listed: Value =
                serde_json::from_str(&self.run(&[listing, &["--json"]].concat()).stdout)
                    .unwrap_or_default();
            Vec::from_iter(
                listed
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(|item| item["id"].as_str().map(str::to_owned)),
            )
        };
        let _ = self.command(&["rm"]).args(ids(&["ls"])).output();
        if self.home().join("state/snapshots").exists() {
            let _ = self
                .command(&["snapshot", "rm"])
                .args(ids(&["snapshot", "ls"]))
                .output();
        }
        self.run(&["stop", "--now"]);
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.clear();
        let _ = sandboxd_archive::remove_tree(&self.root);
    }
}

/// Waits for something that gives no signal of its own. The deadline only keeps a broken test from hanging.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let give_up = Instant::now() + Duration::from_secs(90);
    while !holds() {
        assert!(Instant::now() < give_up, "it never came true that {what}");
        thread::sleep(Duration::from_millis(20));
    }
}
