//! grep and glob beside ripgrep.

use std::{collections::BTreeSet, fs, process::Command};

use sandboxd_tests::{Api, Rig, Target};
use serde_json::json;

use crate::{compare, direct, figures::heading, size, sources, timed};

pub(crate) fn measure() {
    heading("Searching");
    let rig = Rig::default();
    let corpus = rig.root.join("corpus");
    fs::create_dir(&corpus).unwrap();
    for copy in 0..1_000_000_000_u64.div_ceil(size(&sources())) {
        direct(
            Command::new("cp")
                .arg("-r")
                .arg(sources())
                .arg(corpus.join(copy.to_string())),
        );
    }
    // Some crates ship files that only their owner can read.
    direct(Command::new("chmod").args(["-R", "a+rX"]).arg(&corpus));
    direct(&mut Command::new("sync"));
    rig.configure(&format!(
        "profile.default.sandbox = {{ host_paths = ['{0}'] }}",
        corpus.display()
    ));
    let sandbox = Target::Local.sandbox_in(rig, &[]);
    let api = Api::connect(&sandbox.rig);
    let megabytes = size(&corpus) / 1_000_000;
    let greps = ["fn main", r"impl<.*> Drop for \w+", "unsafe"]
        .map(|pattern| ("grep", pattern, vec!["--line-number", pattern]));
    for (tool, pattern, options) in
        greps
            .into_iter()
            .chain([("glob", "**/*.rs", vec!["--files", "--type=rust"])])
    {
        let input = json!({"pattern": pattern, "path": corpus});
        let ripgrep = || {
            let mut ripgrep = Command::new("rg");
            ripgrep
                .args([
                    "--no-config",
                    "--hidden",
                    "--no-require-git",
                    "--no-ignore-global",
                ])
                .args(&options)
                .arg(&corpus);
            ripgrep
        };
        // Each place, without its text, since grep shows only a part of a long line.
        let places = |text: &str| {
            BTreeSet::from_iter(
                text.lines()
                    .map(|line| Vec::from_iter(line.split(':').take(2)).join(":")),
            )
        };
        let theirs = places(&String::from_utf8_lossy(
            &ripgrep().output().unwrap().stdout,
        ));
        let ours = places(&sandbox.whole_output(&sandbox.call(tool, input.clone())));
        assert_eq!(
            Vec::from_iter(ours.symmetric_difference(&theirs).take(5)),
            [""; 0],
            "{pattern}"
        );
        let what = format!(
            "{tool} `{pattern}` in {megabytes} MB, {} matches; ripgrep",
            theirs.len()
        );
        compare(
            &what,
            Some(1.1),
            20,
            || timed(|| assert_eq!(api.call(&sandbox.id, tool, &input).status, "ok")),
            || direct(&mut ripgrep()),
        );
    }
}
