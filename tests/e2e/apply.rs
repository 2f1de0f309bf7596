//! `apply`.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use sandboxd_fuzz::Random;
use sandboxd_tests::{Ran, Rig, Sandbox, Target, Terminal, eventually};

use crate::copy::{git, repository};

on_local_and_docker!(changes_come_back_again_and_again_and_merge_with_the_users);

const LINES: &str = "1\n2\n3\n4\n5\n6\n7\n8\n9\n";

/// A directory, and a sandbox with a copy of it.
struct Copy {
    sandbox: Sandbox,
    project: PathBuf,
}

impl Copy {
    fn of(target: Target, rig: Rig, project: PathBuf) -> Self {
        let sandbox = target.sandbox_in(rig, &["--copy", project.to_str().unwrap()]);
        Self { sandbox, project }
    }

    fn of_repository(files: &[(&str, &str)]) -> Self {
        let rig = Rig::default();
        let project = repository(&rig, files);
        Self::of(Target::Local, rig, project)
    }

    fn apply(&self, options: &[&str]) -> Ran {
        let arguments = [&["apply", &self.sandbox.id], options].concat();
        self.sandbox.rig.run(&arguments)
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.project.join(path)).unwrap()
    }

    fn write(&self, path: &str, content: &str) {
        fs::write(self.project.join(path), content).unwrap();
    }

    fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let mut files = BTreeMap::new();
        collect_files(&self.project, &self.project, &mut files);
        files
    }
}

fn collect_files(root: &Path, directory: &Path, files: &mut BTreeMap<String, Vec<u8>>) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = path.strip_prefix(root).unwrap().display().to_string();
        if let Ok(target) = fs::read_link(&path) {
            files.insert(name, format!("-> {}", target.display()).into());
        } else if path.is_file() {
            files.insert(name, fs::read(path).unwrap());
        } else if name != ".git" {
            collect_files(root, &path, files);
        }
    }
}

fn changes_come_back_again_and_again_and_merge_with_the_users(target: Target) {
    let rig = target.rig();
    let files = [
        ("file", LINES),
        ("old/gone", "gone\n"),
        ("tool", "true\n"),
        (".gitignore", "*.log\n"),
    ];
    let project = repository(&rig, &files);
    fs::write(project.join("uncommitted"), "mine\n").unwrap();
    let copy = Copy::of(target, rig, project);
    let status = || git(&copy.sandbox.rig, &copy.project, &["status", "--short"]);

    copy.sandbox.sh(
        "sed -i s/1/one/ file; rm -r old; chmod +x tool; mkdir 'néw dir'; printf '\\0\\1' >'néw dir/binary'
         ln -s file link; echo noise >build.log",
    );
    copy.write("file", &LINES.replace('9', "nine"));
    let listed = "merged    file\nadded     link\nadded     néw dir/binary\ndeleted   old/gone\nmodified  tool\n";
    let before = copy.files();
    assert_eq!(copy.apply(&["--dry-run"]).ok(), listed);
    assert_eq!(copy.files(), before);
    assert_eq!(copy.apply(&[]).ok(), listed);
    assert_eq!(copy.read("link"), "one\n2\n3\n4\n5\n6\n7\n8\nnine\n");
    assert_eq!(copy.read("néw dir/binary"), "\0\u{1}");
    assert_eq!(
        status(),
        " M file\n D old/gone\n M tool\n?? link\n?? \"n\\303\\251w dir/\"\n?? uncommitted\n"
    );
    assert!(!copy.project.join("old").exists() && !copy.project.join("build.log").exists());
    assert_eq!(copy.apply(&[]).ok(), "");

    // The user takes one change back and commits, and the sandbox goes on.
    fs::remove_file(copy.project.join("link")).unwrap();
    git(&copy.sandbox.rig, &copy.project, &["add", "."]);
    git(&copy.sandbox.rig, &copy.project, &["commit", "-m", "work"]);
    copy.sandbox
        .sh("sed -i 's/one/first/; s/5/five/' file; chmod -x tool");
    assert_eq!(copy.apply(&[]).ok(), "merged    file\nmodified  tool\n");
    assert_eq!(copy.read("file"), "first\n2\n3\n4\nfive\n6\n7\n8\nnine\n");
    assert_eq!(status(), " M file\n M tool\n");
}

#[test]
fn one_conflict_keeps_every_file_as_it_is() {
    let copy = Copy::of_repository(&[("file", LINES), ("edited", "a\n"), ("binary", "\0")]);
    copy.sandbox.sh(
        "sed -i s/5/theirs/ file; rm edited; echo >>binary; echo theirs >both; echo fine >fine",
    );
    copy.write("file", &LINES.replace('5', "ours"));
    copy.write("edited", "b\n");
    copy.write("binary", "\0\0");
    copy.write("both", "ours\n");
    let before = copy.files();

    copy.apply(&[]).refused(
        1,
        &[
            "file: both sides changed the same lines",
            "edited: you changed it, and the sandbox deleted it",
            "binary: both sides changed it, and it is binary",
            "both: both sides added it",
        ],
    );
    assert_eq!(copy.files(), before);

    let options = "--markers --exclude edited --exclude binary --exclude both";
    let ran = copy.apply(&Vec::from_iter(options.split(' ')));
    assert_eq!(ran.code, 1);
    assert!(ran.stderr.contains("conflict markers in 1 file"), "{ran:?}");
    let merged = copy.read("file");
    assert!(
        merged.contains("<<<<<<< yours\nours\n") && merged.contains("theirs\n>>>>>>> sandbox\n"),
        "{merged}"
    );
    assert_eq!(copy.read("fine") + &copy.read("edited"), "fine\nb\n");
}

#[test]
fn a_file_that_the_host_runs_is_written_only_with_consent() {
    let copy = Copy::of_repository(&[("file", "old\n")]);
    copy.sandbox.sh(
        "echo new >file; printf 'run\\033[2J\\n' >.envrc; mkdir .vscode; echo {} >.vscode/tasks.json
         mkdir .git/hooks; echo evil >.git/hooks/pre-commit",
    );
    let before = copy.files();
    copy.apply(&[])
        .refused(1, &[".envrc", ".vscode/tasks.json", "--trust"]);
    assert_eq!(copy.files(), before);

    let mut terminal = Terminal::run(&copy.sandbox.rig, &["apply", &copy.sandbox.id]);
    let question = terminal.expect("trust .envrc. Make this change? [y/N] ");
    assert!(question.contains("+run\\u{1b}[2J"), "{question}");
    terminal.send("\r");
    terminal.expect("tasks.json. Make this change? [y/N] ");
    terminal.send("y\r");
    assert_eq!(terminal.exit_code(), 0);
    assert_eq!(
        Vec::from_iter(copy.files().into_keys()),
        [".vscode/tasks.json", "file"]
    );

    assert_eq!(
        copy.apply(&["--trust", ".envrc"]).ok(),
        "added     .envrc\n"
    );
    assert!(!copy.project.join(".git/hooks/pre-commit").exists());
}

#[test]
fn nothing_is_written_through_a_link() {
    let copy = Copy::of_repository(&[("file", "old\n")]);
    let outside = copy.sandbox.rig.directory(&[("precious", "kept\n")]);
    symlink(&outside, copy.project.join("mine")).unwrap();
    copy.sandbox.sh("mkdir mine; echo evil >mine/precious");
    copy.apply(&[]).refused(1, &["mine/precious", "in its way"]);

    copy.sandbox
        .sh(&format!("rm -r mine; ln -s {} out", outside.display()));
    copy.apply(&[]).ok();
    copy.sandbox.sh("rm out; mkdir out; echo new >out/precious");
    copy.apply(&[]).ok();

    assert_eq!(copy.read("out/precious"), "new\n");
    assert_eq!(fs::read(outside.join("precious")).unwrap(), b"kept\n");
}

#[test]
fn a_withheld_file_is_neither_deleted_nor_replaced() {
    let rig = Rig::default();
    let project = repository(&rig, &[("file", "old\n")]);
    fs::write(project.join(".env"), "TOKEN=made-up\n").unwrap();
    let copy = Copy::of(Target::Local, rig, project);
    assert_eq!(copy.apply(&[]).ok(), "");
    copy.sandbox.sh("echo TOKEN=example >.env");
    copy.apply(&[]).refused(1, &[".env"]);
    assert_eq!(copy.read(".env"), "TOKEN=made-up\n");
}

#[test]
fn line_endings_modes_and_encodings_are_kept() {
    let rig = Rig::default();
    let crlf = LINES.replace('\n', "\r\n");
    let project = repository(
        &rig,
        &[
            (".gitattributes", "converted text eol=crlf\n"),
            ("converted", &crlf),
            ("plain", &format!("\u{feff}{crlf}")),
        ],
    );
    fs::write(project.join("latin"), b"caf\xe9\n2\n3\n4\n5\n").unwrap();
    fs::set_permissions(project.join("plain"), PermissionsExt::from_mode(0o640)).unwrap();
    let copy = Copy::of(Target::Local, rig, project);
    copy.sandbox.sh("sed -i s/5/five/ converted plain latin");
    copy.write("converted", &crlf.replace('9', "nine"));
    fs::write(copy.project.join("latin"), b"th\xe9\n2\n3\n4\n5\n").unwrap();

    copy.apply(&[]).ok();

    let expected = crlf.replace('5', "five");
    assert_eq!(copy.read("converted"), expected.replace('9', "nine"));
    assert_eq!(copy.read("plain"), format!("\u{feff}{expected}"));
    assert_eq!(copy.files()["latin"], b"th\xe9\n2\n3\n4\nfive\n");
    let metadata = fs::metadata(copy.project.join("plain")).unwrap();
    assert_eq!(metadata.permissions().mode() & 0o777, 0o640);
}

#[test]
fn every_layout_gives_a_patch_and_can_be_applied() {
    let files = [("top", "top\n"), ("app/file", "old\n"), ("docs/a", "a\n")];
    let layouts: [(&str, &[&str], &str); 5] = [
        ("a subfolder", &["status"], "app"),
        ("a split index", &["update-index", "--split-index"], ""),
        (
            "a sparse index",
            &["sparse-checkout", "set", "--sparse-index", "app"],
            "",
        ),
        (
            "a linked worktree",
            &["worktree", "add", "linked"],
            "linked",
        ),
        ("no repository", &[], ""),
    ];
    for (layout, command, folder) in layouts {
        let rig = Rig::default();
        let root = if command.is_empty() {
            rig.directory(&files)
        } else {
            let root = repository(&rig, &files);
            git(&rig, &root, command);
            root
        };
        let copy = Copy::of(Target::Local, rig, root.join(folder));
        let diff = |options: &[&str]| {
            let arguments = [&["diff", &copy.sandbox.id], options].concat();
            copy.sandbox.rig.run(&arguments).ok()
        };
        assert_eq!(diff(&[]), "", "{layout}");
        let path = if folder == "app" { "file" } else { "app/file" };
        copy.sandbox.sh(&format!("echo new >{path}"));

        let patch = diff(&[]);
        assert!(
            patch.starts_with("diff --git a/app/file b/app/file\n")
                && patch.ends_with("@@\n-old\n+new\n"),
            "{layout}: {patch}"
        );
        let summary = diff(&["--stat"]);
        assert!(
            summary.contains("file | 2 +-") && summary.contains("1 file changed"),
            "{layout}: {summary}"
        );
        assert_eq!(
            copy.apply(&[]).ok(),
            format!("modified  {path}\n"),
            "{layout}"
        );
        assert_eq!(copy.read(path), "new\n");
    }
}

#[test]
fn a_fork_and_a_rollback_apply_to_the_same_directory() {
    let mut copy = Copy::of_repository(&[("file", "old\n")]);
    let rig = &copy.sandbox.rig;
    let start = rig.run(&["snapshot", "create", &copy.sandbox.id]).ok();
    copy.sandbox.sh("echo new >file; echo added >added");
    copy.apply(&[]).ok();
    let fork = rig.run(&["fork", &copy.sandbox.id]).ok();
    rig.run(&["exec", fork.trim(), "sh", "-c", "echo newer >file"])
        .ok();
    assert_eq!(
        rig.run(&["apply", "--dry-run", fork.trim()]).ok(),
        "modified  file\n"
    );
    rig.run(&["rollback", &copy.sandbox.id, start.trim()]).ok();
    assert_eq!(copy.apply(&[]).ok(), "deleted   added\nmodified  file\n");
    assert_eq!(copy.read("file"), "old\n");

    copy.sandbox.id = fork.trim().into();
    assert_eq!(
        copy.apply(&["--again"]).ok(),
        "added     added\nmodified  file\n"
    );
    let rig = &copy.sandbox.rig;
    rig.run(&["snapshot", "rm", start.trim()]).ok();
    let sandboxes = rig.run(&["ls", "--json"]).json();
    for sandbox in sandboxes.as_array().unwrap() {
        rig.run(&["rm", sandbox["id"].as_str().unwrap()]).ok();
    }
    eventually("no record is left", || {
        rig.home().join("state/applied").read_dir().unwrap().count() == 0
    });
}

#[test]
fn a_file_that_leaves_the_patch_is_applied_as_it_is_now() {
    let attributes = "*.bin filter=lfs -text\ncrlf text eol=crlf\n";
    let rig = Rig::default();
    let project = repository(
        &rig,
        &[
            (".gitattributes", attributes),
            ("crlf", "a\r\n"),
            ("locked", "a\n"),
        ],
    );
    fs::write(project.join("model.bin"), "weights").unwrap();
    let copy = Copy::of(Target::Local, rig, project);
    copy.sandbox.sh(
        "mkdir pkg; for file in data.csv pkg/a locked crlf model.bin; do echo new >$file; done",
    );
    copy.apply(&[]).ok();

    copy.sandbox.sh(
        "echo data.csv >.gitignore; git init -q pkg; chmod 000 locked; printf 'a\\r\\n' >crlf; printf weights >model.bin",
    );

    assert_eq!(
        copy.apply(&[]).ok(),
        "added     .gitignore\nmodified  crlf\nmodified  model.bin\n"
    );
    assert_eq!(copy.read("crlf") + &copy.read("model.bin"), "a\r\nweights");
}

#[test]
fn a_subfolder_keeps_its_tracked_files_and_its_parents_protections() {
    let rig = Rig::default();
    let files = [
        (".gitignore", "build/\n"),
        ("app/build/run", "old\n"),
        ("app/env", "old\n"),
    ];
    let root = repository(&rig, &files);
    symlink("app/env", root.join(".envrc")).unwrap();
    let copy = Copy::of(Target::Local, rig, root.join("app"));
    copy.sandbox
        .sh("rm -rf ~/.cache; for file in build/run build/output env; do echo new >$file; done");

    copy.apply(&[]).refused(1, &["these files: env"]);

    let ran = copy.apply(&["--exclude", "env"]);
    assert!(
        ran.stderr.contains("git ignores them: build/output"),
        "{ran:?}"
    );
    assert_eq!(ran.ok(), "modified  build/run\n");
}

#[test]
fn diff_points_to_changes_beside_the_only_repository() {
    let rig = Rig::default();
    let project = rig.directory(&[("notes", "old\n")]);
    fs::rename(repository(&rig, &[("file", "old\n")]), project.join("app")).unwrap();
    let copy = Copy::of(Target::Local, rig, project);
    let Sandbox { rig, id, .. } = &copy.sandbox;
    copy.sandbox.sh("echo new >app/file");
    assert_eq!(rig.run(&["diff", id]).stderr, "");
    copy.sandbox.sh("echo new >notes");
    assert!(
        rig.run(&["diff", id])
            .stderr
            .contains("use --path /workspace")
    );
    assert!(
        rig.run(&["diff", id, "--path", "/workspace"])
            .ok()
            .contains("+++ b/notes")
    );
    assert_eq!(
        copy.apply(&[]).ok(),
        "modified  app/file\nmodified  notes\n"
    );
}

#[test]
fn a_sandbox_that_is_no_copy_is_refused() {
    let rig = Rig::default();
    let project = rig.directory(&[("file", "")]);
    let mounted = rig
        .run(&[
            "create",
            "--backend",
            "local",
            "--mount",
            project.to_str().unwrap(),
        ])
        .ok();
    rig.run(&["apply", mounted.trim()])
        .refused(2, &["there already"]);
    let empty = Target::Local.sandbox_in(rig, &[]);
    empty.rig.run(&["apply", &empty.id]).refused(2, &["--to"]);
}

/// Files and directories take each other's places, and the user works on files of their own meanwhile.
#[test]
fn after_any_series_of_changes_the_directory_equals_the_sandbox() {
    let copy = Copy::of_repository(&[("a", "a\n"), ("b/c", "c\n")]);
    let mut random = Random(1);
    let mut change = || {
        let path = ["a", "b", "a/c", "b/c", "b/c/d", "é f"][random.below(6) as usize];
        let number = random.below(3);
        match random.below(5) {
            0 => format!("rm -rf '{path}'"),
            1 => format!("rm -rf '{path}'; mkdir '{path}' && echo {number} >'{path}/c'"),
            2 => format!("rm -rf '{path}'; ln -s missing/{number} '{path}'"),
            3 => format!("rm -rf '{path}'; echo {number} >'{path}'"),
            _ => format!("echo {number} >>'{path}'"),
        }
    };
    for round in 0..60 {
        let script = format!("{}; {}", change(), change());
        copy.sandbox.sh(&format!("{script}; true"));
        copy.write("mine", &round.to_string());

        let ran = copy.apply(&[]);

        assert_eq!(ran.code, 0, "{script}: {ran:?}");
        let fetched = copy.sandbox.fetch(".");
        let mut expected = BTreeMap::from([("mine".into(), round.to_string().into())]);
        collect_files(&fetched, &fetched, &mut expected);
        assert_eq!(copy.files(), expected, "{script}");
    }
}
