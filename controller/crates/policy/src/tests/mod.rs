mod harmless;
mod messages;

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::PermissionsExt,
    process::{Command, Stdio},
};

use proptest::{prelude::*, strategy::ValueTree, test_runner::TestRunner};
use sandboxctl_config::{Mode, Permissions};

use crate::{
    Decision::{self, Allow, Ask, Deny},
    Effect, Intent, Policy, Ruling, SandboxPaths, Subject,
    rule::Rule,
};

fn policy(allow: &[&str], ask: &[&str], deny: &[&str]) -> Policy {
    let owned = |rules: &[&str]| rules.iter().map(|rule| rule.to_string()).collect();
    Policy::new(Permissions {
        mode: Mode::Default,
        allow: owned(allow),
        ask: owned(ask),
        deny: owned(deny),
        approver: None,
    })
    .unwrap()
}

fn judge(policy: &Policy, tool: &str, subject: Subject) -> Ruling {
    let effect = match tool {
        "read" | "grep" => Effect::Read,
        "edit" | "write" => Effect::Edit,
        _ => Effect::Execute,
    };
    let sandbox_paths = SandboxPaths {
        workspace: "/work".into(),
        workdir: "/work".into(),
        home: "/home/me".into(),
        ..SandboxPaths::default()
    };
    policy.judge(
        tool,
        &Intent {
            effect,
            subject,
            summary: String::new(),
        },
        &sandbox_paths,
    )
}

fn bash(policy: &Policy, script: &str) -> Ruling {
    judge(policy, "bash", Subject::Script(script.into(), None))
}

#[track_caller]
fn expect(policy: &Policy, decision: Decision, scripts: &[&str]) {
    for script in scripts {
        let ruling = bash(policy, script);
        assert_eq!(ruling.decision, decision, "{script:?}: {}", ruling.why);
    }
}

#[test]
fn every_command_of_a_compound_must_be_allowed() {
    let one = policy(&["bash(ls *)"], &[], &[]);
    let both = policy(&["bash(ls *)", "bash(touch *)"], &[], &[]);
    for separator in [
        ";",
        " && ",
        "||",
        " | ",
        " & ",
        "\n",
        " |& ",
        " # note\n",
        " &&\n  ",
        "; (cd=1 ls); ",
    ] {
        let script = format!("ls -l{separator}touch x");
        expect(&one, Ask, &[&script]);
        expect(
            &both,
            if separator.contains('=') { Ask } else { Allow },
            &[&script],
        );
    }
    expect(
        &one,
        Allow,
        &[
            "ls",
            "ls 'a;b' \"c && d\" e\\;f *.rs",
            "(ls; ls) | ls",
            "ls \\\n  -l\n",
            "ls é HEAD~1 \"a$\"",
        ],
    );
    expect(
        &one,
        Ask,
        &[
            "lsof",
            "l\\\ns",
            "ls\rtouch x",
            "",
            "./ls",
            "ls() (touch x); ls",
            "((ls))",
            "ls '",
        ],
    );
}

#[test]
fn substitutions_and_files_ask_but_the_null_device_and_descriptor_copies_pass() {
    let policy = policy(&["bash(echo *)", "bash(printf *)"], &[], &[]);
    expect(
        &policy,
        Allow,
        &[
            "echo a 2>/dev/null",
            "echo a >/dev/null 2>&1",
            "echo a >&2",
            "echo a &> /dev/null",
            "echo '$(a) >b'",
        ],
    );
    expect(
        &policy,
        Ask,
        &[
            "echo a >f",
            "echo a >>f",
            "echo a 2>f",
            "echo <f",
            "echo >&f",
            "echo a >/dev/nullx",
            "echo &>/dev/null a",
        ],
    );
    expect(
        &policy,
        Ask,
        &[
            "echo $(echo)",
            "echo `echo`",
            "echo \"$(echo)\"",
            "echo $A",
            "echo <(echo)",
            "echo <<E\n$(a)\nE",
        ],
    );
    expect(
        &policy,
        Ask,
        &[
            "echo {a['$(touch x)']}>/dev/null",
            "echo {PATH}>&2",
            "printf -v PATH x; echo",
            "printf -v 'a[$(touch x)]' 1",
        ],
    );
}

#[test]
fn restrictions_look_past_every_variable_and_allowances_only_past_harmless_ones() {
    let policy = policy(
        &["bash(make *)", "bash(DEBUG=1 run)", "bash(*-test)"],
        &["bash(curl *)"],
        &["bash(rm *)"],
    );
    expect(&policy, Deny, &["A=1 rm x", "A=1 B=$(c) /bin/rm x"]);
    assert_eq!(bash(&policy, "A=1 curl x").rules, ["bash(curl *)"]);
    expect(
        &policy,
        Allow,
        &["RUST_BACKTRACE=1 LANG=C.UTF-8 make", "DEBUG=1 run"],
    );
    expect(
        &policy,
        Ask,
        &[
            "LD_PRELOAD=x make",
            "PATH=. make",
            "LANG=../x make",
            "PATH=.; make",
            "A=a-test",
            "A=a-test touch",
        ],
    );
}

#[test]
fn a_denied_command_is_never_allowed_behind_a_wrapper_or_an_option() {
    let policy = policy(
        &[
            "bash(git *)",
            "bash(xargs *)",
            "bash(echo *)",
            "bash(./wrap *)",
            "bash(sh *)",
        ],
        &[],
        &["bash(git push *)"],
    );
    expect(
        &policy,
        Deny,
        &[
            "git push",
            "git -C . push x",
            "xargs git push",
            "git 'pu'sh",
            "sudo -u a git --no-pager push",
        ],
    );
    expect(
        &policy,
        Deny,
        &[
            "sh -c 'echo; git push'",
            "echo $(git push)",
            "if a; then git push; fi",
            "eval git push",
            "git 2>&1 push",
            "bash -ce 'git push'",
            "sh -c -- 'git push'",
        ],
    );
    expect(
        &policy,
        Ask,
        &[
            "echo push | xargs git",
            "./wrap git push",
            "git pu?h",
            "git {push,}",
            "git -c alias.p=push p",
        ],
    );
    expect(
        &policy,
        Allow,
        &[
            "git status",
            "git show stash@{0}",
            "git log @{u}..",
            "git -C ~/x status",
            "git add *.rs",
            "git commit -m pushed",
        ],
    );
}

#[test]
fn the_order_is_deny_ask_allow_and_then_the_mode() {
    let ask = ["bash(b *)", "bash(c *)"];
    let deny = ["bash(c *)"];
    let by_rule = policy(&["bash"], &ask, &deny);
    expect(&by_rule, Allow, &["a $(x) >y"]);
    expect(&by_rule, Ask, &["a; b", &"a;".repeat(2 << 20)]);
    expect(&by_rule, Deny, &["b; c"]);

    let mut by_mode = policy(&[], &ask, &deny);
    by_mode.permissions.mode = Mode::AllowAll;
    expect(&by_mode, Ask, &["b"]);
    expect(&by_mode, Allow, &["a", &"(".repeat(20_000)]);
}

#[test]
fn path_rules_cover_every_tool_that_could_touch_the_file() {
    let policy = policy(
        &["edit(src/**)", "write(*.md)"],
        &["edit(.github/**)"],
        &["read(**/.env)", "read(~/.ssh)", "edit(./top)"],
    );
    for (tool, path, decision) in [
        ("write", "src/a/b.rs", Allow),
        ("edit", "docs/a.md", Allow),
        ("edit", "/tmp/a.md", Ask),
        ("edit", "src/../other", Ask),
        ("edit", "vendor/src/a", Ask),
        ("write", "src/repo/.github/ci.yml", Ask),
        ("read", ".env", Deny),
        ("grep", "/srv/a/.env", Deny),
        ("edit", "src/.env", Deny),
        ("read", "/home/me/.ssh/key", Deny),
        ("read", ".env.example", Allow),
        ("write", "top/a.md", Deny),
        ("write", "src/top", Allow),
    ] {
        assert_eq!(
            judge(&policy, tool, Subject::Path(path.into(), None)).decision,
            decision,
            "{tool} {path}"
        );
    }
    for (given, resolved, decision) in [
        ("src/link", "/etc/a", Ask),
        ("link", "/work/.env", Deny),
        (".env", "/work/src/a", Deny),
    ] {
        assert_eq!(
            judge(
                &policy,
                "edit",
                Subject::Path(given.into(), Some(resolved.into()))
            )
            .decision,
            decision,
            "{given}"
        );
    }
}

#[test]
fn a_malformed_rule_is_refused() {
    for rule in [
        "bsh(ls)",
        "bash(ls",
        "bash()",
        "bash(ls; rm)",
        "bash(echo $A)",
        "read([)",
        "read(../a)",
        "todo_write(a)",
        "bash(git:*)",
        "process(foo)",
        "",
    ] {
        assert!(Rule::parse(rule, false, &|_| false).is_err(), "{rule}");
    }
}

#[test]
fn the_narrowest_rule_allows_the_call_and_not_its_neighbours() {
    let script = |text: &str| Subject::Script(text.into(), None);
    let path = |text: &str| Subject::Path(text.into(), None);
    for (tool, call, others) in [
        (
            "bash",
            script("A='x y' rm '*' \"it's\" && make"),
            vec![
                script("A='x y' rm * \"it's\""),
                script("make -j"),
                script("rm '*' \"it's\""),
            ],
        ),
        (
            "edit",
            path("a[1]*\\ "),
            vec![path("a1"), path("a[1]x\\ "), path("sub/a[1]*\\ ")],
        ),
        (
            "process",
            Subject::Words(vec!["kill".into(), "p1".into()]),
            vec![Subject::Words(vec!["kill".into(), "p2".into()])],
        ),
    ] {
        let rules = judge(&policy(&[], &[], &[]), tool, call.clone())
            .narrowest
            .unwrap();
        let granted = policy(
            &rules.iter().map(String::as_str).collect::<Vec<_>>(),
            &[],
            &[],
        );
        assert_eq!(judge(&granted, tool, call).decision, Allow, "{rules:?}");
        assert!(
            others
                .into_iter()
                .all(|other| judge(&granted, tool, other).decision == Ask),
            "{rules:?}"
        );
    }
    for script in ["rm *", "echo $A", "a >b"] {
        assert!(bash(&policy(&[], &[], &[]), script).narrowest.is_err());
    }
}

/// Runs each generated script that the rules allow in the real shells, where every program only logs how it was called.
#[test]
fn no_script_runs_unasked_unless_the_shell_would_run_only_allowed_commands() {
    let pieces = [
        "ok",
        "ok",
        "ok ",
        "ok a",
        " ok",
        "exact one",
        "exact",
        "one",
        "bad",
        " bad",
        " ",
        " ",
        "\t",
        "\n",
        "\r",
        ";",
        "; ",
        "&",
        "&&",
        "|",
        "||",
        "(",
        ")",
        "{",
        "}",
        "'",
        "\"",
        "\\",
        "\\\n",
        " \\\n",
        "#",
        " #",
        "$",
        "$(",
        "`",
        ">",
        "<",
        "2",
        "&1",
        ">/dev/null",
        " 2>&1",
        "&>",
        "<<",
        "=",
        "A=",
        "CI=1 ",
        "*",
        "[",
        "]",
        "!",
        "~",
        ",",
        "\u{a0}",
        "'bad'",
        " {A}",
        " {a['$(bad)']}",
        ">&2",
        "\"a\"",
        "-",
    ];
    let scripts = (
        prop::sample::select(&["ok", "ok ", "exact one", "(ok", ""][..]),
        prop::collection::vec(prop::sample::select(pieces.to_vec()), 1..8),
    );
    let policy = policy(&["bash(ok *)", "bash(exact one)"], &[], &[]);
    let directory = tempfile::tempdir().unwrap();
    let programs = directory.path().join("programs");
    let work = directory.path().join("work");
    fs::create_dir(&programs).unwrap();
    fs::create_dir(&work).unwrap();
    let logger = directory.path().join("logger");
    fs::write(
        &logger,
        "#!/bin/sh\ncase ${0##*/}:$A:$#:$1 in ok::*|exact::1:one) ;; *) echo \"$0 $*\" >>\"$LOG\" ;; esac\n",
    )
    .unwrap();
    // Another process makes the copies, so that no thread here has one open for writing when it is run.
    for name in ["ok", "exact", "bad", "one", "a"] {
        assert!(
            Command::new("cp")
                .arg(&logger)
                .arg(programs.join(name))
                .status()
                .unwrap()
                .success()
        );
        fs::set_permissions(programs.join(name), PermissionsExt::from_mode(0o755)).unwrap();
    }
    let mut runner = TestRunner::deterministic();
    let mut allowed = BTreeSet::new();
    for _ in 0..20_000 {
        let (start, rest) = scripts.new_tree(&mut runner).unwrap().current();
        let script = format!("{start}{}", rest.concat());
        if bash(&policy, &script).decision != Allow || !allowed.insert(script.clone()) {
            continue;
        }
        for shell in ["/bin/bash", "/bin/sh"] {
            let mut command = Command::new(shell);
            command
                .args(["-c", &script])
                .current_dir(&work)
                .env_clear()
                .env("PATH", &programs)
                .env("LOG", work.join("log"));
            let stderr =
                String::from_utf8_lossy(&command.stdin(Stdio::null()).output().unwrap().stderr)
                    .into_owned();
            assert!(
                !stderr.contains("not found"),
                "{shell}: {script:?}: {stderr}"
            );
            assert_eq!(
                work.read_dir().unwrap().count(),
                0,
                "{shell}: {script:?}: {:?}",
                fs::read_to_string(work.join("log"))
            );
        }
    }
    assert!(
        allowed.len() > 500,
        "only {} scripts were allowed",
        allowed.len()
    );
}

#[test]
fn fuzzed_rules_are_refused_or_never_allow_what_they_deny() {
    let rules = [
        "bash(git push *)",
        "bash(a 'b c')",
        "edit(~/src/**/*.{rs,md})",
        "read(/etc/[a-z]*)",
        "web_fetch(*.example.com)",
        "git_push(acme/*:main)",
    ];
    sandboxd_fuzz::run(&rules, |rule| {
        let rule = vec![String::from_utf8_lossy(rule).into_owned()];
        let with = |deny| {
            Policy::new(Permissions {
                allow: rule.clone(),
                deny,
                ..Default::default()
            })
        };
        let (Ok(allowing), Ok(both)) = (with(Vec::new()), with(rule.clone())) else {
            return false;
        };
        for script in ["git push origin", "a 'b c'", "git", "a b"] {
            assert!(
                bash(&allowing, script).decision != Allow || bash(&both, script).decision == Deny,
                "{script}"
            );
        }
        let edit = |policy| {
            judge(
                policy,
                "edit",
                Subject::Path("a".into(), Some("/home/me/src/a/b.rs".into())),
            )
            .decision
        };
        assert!(edit(&allowing) != Allow || edit(&both) == Deny);
        true
    });
}

#[test]
fn fuzzed_scripts_are_allowed_by_their_own_narrowest_rules() {
    let scripts = [
        "make -j2 test && ls 'a b' | wc -l",
        "A=b cargo \"x y\" 2>&1; (cd é\nrm \\* )",
        "echo $(a) >b # c",
        "sh -c 'rm a' <<E\nb\nE",
    ];
    let strict = policy(&[], &[], &[]);
    sandboxd_fuzz::run(&scripts, |script| {
        let script = String::from_utf8_lossy(script);
        let Ruling {
            decision: Ask,
            narrowest: Ok(rules),
            ..
        } = bash(&strict, &script)
        else {
            return false;
        };
        expect(
            &policy(&Vec::from_iter(rules.iter().map(String::as_str)), &[], &[]),
            Allow,
            &[&script],
        );
        true
    });
}
