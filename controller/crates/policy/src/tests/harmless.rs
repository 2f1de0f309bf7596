//! The commands that need no allow rule, and the prefix rules that are offered for the others.

use std::{
    collections::BTreeSet,
    fs,
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::fs::symlink},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use proptest::{prelude::*, sample::select, strategy::ValueTree, test_runner::TestRunner};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::{bash, expect, judge, policy};
use crate::{
    Decision::{Allow, Ask, Deny},
    Policy, Subject,
};

#[test]
fn looking_around_and_filtering_need_no_rule() {
    let git = policy(&["bash(git *)"], &[], &[]);
    expect(
        &git,
        Allow,
        &[
            "ls",
            "pwd",
            "ls -la src/*.rs",
            "cd app && git status | head",
            "git log | grep -i fix | sort -u | tail -n 5 | wc -l",
            "cd ~/app; git diff 2>&1 | head -50; echo done",
        ],
    );
    expect(
        &git,
        Ask,
        &[
            "head file",
            "git log | head - file",
            "git log | grep -r fix",
            "git log | grep -f patterns",
            "git log | sort -o file",
            "git log | sort --compress-program=sh",
            "git log | uniq - file",
            "git log | tail -f",
            "echo $HOME",
            "echo *",
            "echo text >file",
            "PATH=. ls",
            "./ls",
            "echo '!rm file' | git am",
        ],
    );
}

#[test]
fn rules_take_precedence_over_the_exemption() {
    expect(&policy(&[], &[], &["bash(ls *)"]), Deny, &["ls"]);
    expect(&policy(&[], &["bash"], &[]), Ask, &["pwd"]);
    expect(&policy(&[], &[], &["ls"]), Ask, &["ls"]);
    let secret = policy(&[], &[], &["read(./secret/**)"]);
    expect(&secret, Allow, &["ls", "ls src", "cd src && ls -l"]);
    expect(
        &secret,
        Ask,
        &[
            "ls secret/a",
            "cd secret; ls a",
            "ls -R",
            "ls s*/a",
            "cd src/..; ls secret/a",
        ],
    );
}

#[test]
fn a_prefix_is_offered_unless_it_would_allow_any_command() {
    let none = policy(&[], &[], &[]);
    let cases: [(&str, &[&str]); 10] = [
        ("cargo test --lib", &["bash(cargo test *)"]),
        ("cd app && pytest -x | tail", &["bash(pytest *)"]),
        ("npm run lint -- --fix", &["bash(npm run lint *)"]),
        ("python3 -m pytest a", &["bash(python3 -m pytest *)"]),
        ("make a; make b", &["bash(make a *)", "bash(make b *)"]),
        ("python3 -c 'print(1)'", &[]),
        ("git -C app status", &[]),
        ("uv run python a.py", &[]),
        ("sudo make", &[]),
        ("make a && sh -c true", &[]),
    ];
    for (script, rules) in cases {
        assert_eq!(bash(&none, script).prefix_rules, rules, "{script}");
        if !rules.is_empty() {
            expect(&policy(rules, &[], &[]), Allow, &[script]);
        }
    }
}

/// A workspace in which the kernel reports every change, and every opening of `secret` or a file in it.
struct Watched {
    root: PathBuf,
    events: OwnedFd,
    _directory: tempfile::TempDir,
}

impl Watched {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        for name in ["secret", "src"] {
            fs::create_dir(root.join(name)).unwrap();
        }
        for name in ["secret/key", "src/main", "file"] {
            fs::write(root.join(name), "b\na\n").unwrap();
        }
        symlink("secret", root.join("link")).unwrap();
        symlink("../secret/key", root.join("src/key")).unwrap();
        let events = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).unwrap();
        let changes = WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE;
        for (name, flags) in [
            (".", changes),
            ("src", changes),
            ("secret", changes | WatchFlags::OPEN),
        ] {
            inotify::add_watch(&events, root.join(name), flags).unwrap();
        }
        Self {
            root,
            events,
            _directory: directory,
        }
    }

    fn notices(&self, shell: &str, script: &str) -> bool {
        Command::new(shell)
            .args(["-c", script])
            .current_dir(&self.root)
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", &self.root)
            .stdin(Stdio::null())
            .output()
            .unwrap();
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.events, &mut buffer);
        let mut has_events = false;
        while reader.next().is_ok() {
            has_events = true;
        }
        has_events
    }

    /// Decides as the controller does, which resolves the links in each path that `ls` may list.
    fn runs_unasked(&self, policy: &Policy, script: &str) -> bool {
        let ruling = bash(policy, script);
        let is_readable = |path: &String| {
            let real = self.root.join(path).canonicalize().unwrap_or_default();
            let resolved = real
                .strip_prefix(&self.root)
                .ok()
                .map(|relative| Path::new("/work").join(relative));
            judge(policy, "read", Subject::Path(path.clone(), resolved)).decision == Allow
        };
        ruling.decision == Allow && ruling.listed_paths.iter().all(is_readable)
    }
}

#[test]
fn no_script_that_runs_without_a_rule_changes_anything_or_opens_a_denied_file() {
    let workspace = Watched::new();
    for script in [
        "head link/key",
        "ls link",
        "sort -o file",
        "uniq - src/new",
        "grep -r a",
    ] {
        assert!(workspace.notices("/bin/sh", script), "{script}");
    }

    let programs = "cat cd cd cut echo grep head ls ls ls pwd sort tail tr true uniq wc tee";
    let words = "- -- -1 -5 -A -L -R -a -c -d -e -f -f1 -l -n -o -r -t -u -T -ro -ofile -fsecret/key --file=secret/key \
                 --files0-from=secret/key --output=file --recursive . .. '' a 1 file new src src/key src/../secret secret \
                 secret/ secret/key link link/ link/key ~ ~/secret * s*/* {src,secret} 's'ecret \\secret $PWD/secret \
                 >file <secret/key >/dev/null 2>&1";
    let choose = |list: &'static str| select(Vec::from_iter(list.split_whitespace()));
    let command = (choose(programs), prop::collection::vec(choose(words), 0..4))
        .prop_map(|(program, words)| format!("{program} {}", words.join(" ")));
    let scripts = prop::collection::vec((choose("; && || | |"), command), 1..4);
    let policy = policy(&[], &[], &["read(./secret)"]);
    let mut runner = TestRunner::deterministic();
    let mut allowed = BTreeSet::new();
    for _ in 0..12_000 {
        let commands = scripts.new_tree(&mut runner).unwrap().current();
        let words = commands
            .iter()
            .flat_map(|(separator, command)| [*separator, command]);
        let script = Vec::from_iter(words.skip(1)).join(" ");
        if workspace.runs_unasked(&policy, &script) && allowed.insert(script.clone()) {
            for shell in ["/bin/bash", "/bin/sh"] {
                assert!(!workspace.notices(shell, &script), "{shell}: {script}");
            }
        }
    }
    assert!(allowed.len() > 500, "only {} were allowed", allowed.len());
}
