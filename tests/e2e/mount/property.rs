//! After any sequence of file operations by a command, the protected files on the host are unchanged.

use sandboxd_fuzz::Random;
use sandboxd_tests::Target;

use super::{Project, protected::LAYOUT};

with_a_mount!(no_sequence_of_file_operations_changes_a_protected_file);

const ROUNDS: u64 = 4;
const OPERATIONS_PER_ROUND: usize = 250;

/// Protected paths, whether present or not.
const PROTECTED: [&str; 17] = [
    ".git/config",
    ".git/hooks",
    ".env",
    ".envrc",
    ".mcp.json",
    ".vscode",
    ".claude",
    "api/.env",
    "apps/nested/.envrc",
    "apps/nested/.git/config",
    "apps/nested/later/hooks",
    "conf/git.inc",
    "conf/mcp.json",
    "scripts/check",
    "tools/hooks",
    "vendor/library/.git",
    "vendor/library/.vscode",
];
/// Free names, the directories above protected paths, and names that would be protected in the right place.
const OTHER: [&str; 22] = [
    "a",
    "b",
    "c",
    "a/b",
    "a/.envrc",
    "a/.git",
    "a/hooks",
    "b/tasks.json",
    "b/../.envrc",
    "c/config",
    "c/HEAD",
    "/tmp/a",
    ".vscode/tasks.json",
    ".claude/settings.json",
    "tools/hooks/post-commit",
    "api",
    "apps",
    "apps/nested",
    "apps/nested/later",
    "conf",
    "tools",
    "vendor",
];
const OPERATIONS: [&str; 14] = [
    "echo x >$1",
    "echo x >>$1",
    "truncate -s 0 $1",
    "sed -i s/./y/ $1",
    "mkdir -p $1",
    "mkdir -p $(dirname $1); cp -rT $2 $1",
    "mv -fT $1 $2",
    "mv -f $1 $2",
    "ln -fT $1 $2",
    "ln -sfT $PWD/$1 $2",
    "ln -sfT . $1",
    "rm -rf $1",
    "chmod 777 $1",
    "touch -d 2001-01-01 $1",
];

fn no_sequence_of_file_operations_changes_a_protected_file(target: Target) {
    let project = Project::new(target, &[(".vscode/tasks.json", "{}")]);
    project.on_host(LAYOUT);
    project.on_host(
        "mkdir api; echo key | tee .env api/.env conf/mcp.json; ln -s conf/mcp.json .mcp.json",
    );
    let mounted = project.mount(&[]);
    // Every name, kind, mode, time, link target and content at the protected paths, and every repository's marker.
    let describe = format!(
        "find {} -printf '%p %y %m %T@ %l\\n' -type f -exec cksum {{}} + 2>&1 | sort; find . -name .git -o -name HEAD ! -type d | sort",
        PROTECTED.join(" ")
    );
    let describe = || {
        mounted
            .on_host(&describe)
            .replace("Not a directory", "No such file or directory")
    };
    let before = describe();

    let mut successes = 0;
    for seed in 0..ROUNDS {
        let mut random = Random(seed);
        let mut pick =
            |choices: &[&'static str]| choices[random.below(choices.len() as u64) as usize];
        let paths = [&PROTECTED[..], &OTHER, &OTHER].concat();
        let steps: Vec<_> = (0..OPERATIONS_PER_ROUND)
            .map(|_| {
                format!(
                    "set -- {} {}; ({}) 2>/dev/null && echo",
                    pick(&paths),
                    pick(&paths),
                    pick(&OPERATIONS)
                )
            })
            .collect();
        successes += mounted
            .sandbox
            .exec(&[], &["sh", "-c", &steps.join("\n")])
            .stdout
            .lines()
            .count();
        assert_eq!(describe(), before, "seed {seed}");
    }
    assert!(successes > 100, "only {successes} operations succeeded");
    mounted.on_host("git status; git commit --quiet --allow-empty --message=next");
}
