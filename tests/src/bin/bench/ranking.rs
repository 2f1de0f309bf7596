//! Selection among tools, and searches of memories and passages, by keywords. The floor is the same among a hundredth.

use std::cell::RefCell;

use sandboxd_fuzz::Random;
use sandboxd_tests::{Api, Rig, Sandbox, Target};
use serde_json::json;

use crate::{
    figures::{heading, turns, verdict},
    timed,
};

/// Of 30,000 words, a few are in most texts, as in a real language.
fn words(random: &mut Random, count: usize) -> String {
    let word = |_| {
        format!(
            "w{}",
            30_000_f64.powf(random.below(1 << 20) as f64 / f64::from(1 << 20)) as u32
        )
    };
    Vec::from_iter((0..count).map(word)).join(" ")
}

fn filled(scale: usize, random: &mut Random) -> (Sandbox, Api) {
    let rig = Rig::default();
    let mut page = || {
        (0..100)
            .map(|_| format!("# {}\n\n{}\n\n", words(random, 3), words(random, 80)))
            .collect::<String>()
    };
    let files = Vec::from_iter((0..scale * 10).map(|number| (format!("{number}.md"), page())));
    let directory = rig.directory(&Vec::from_iter(
        files.iter().map(|(name, text)| (name.as_str(), text)),
    ));
    let tool = |number| {
        format!(
            "[tool.t{number}]\ntype = 'http'\nurl = 'https://example.com'\ndescription = '{}'\n",
            words(random, 30)
        )
    };
    let tools: String = (0..scale * 10).map(tool).collect();
    rig.configure(&format!(
        "[profile.default]\nsandbox = false\ntools = ['*']\nselection = true\nmemory = true\nknowledge.paths = [{directory:?}]\n{tools}"
    ));
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);
    let api = Api::connect(&sandbox.rig);
    for _ in 0..scale * 1000 {
        assert_eq!(
            api.call(
                &sandbox.id,
                "save_memory",
                &json!({"content": words(random, 20)})
            )
            .status,
            "ok"
        );
    }
    (sandbox, api)
}

pub(crate) fn measure() {
    heading("Ranking, beside a hundredth as many");
    let random = RefCell::new(Random(1));
    let mut sides = [100, 1].map(|scale| filled(scale, &mut random.borrow_mut()));
    let query = || format!("w1 w2 {}", words(&mut random.borrow_mut(), 8));
    let search = |(sandbox, api): &(Sandbox, Api), tool: &str| {
        let input = json!({"query": query()});
        timed(|| assert!(api.call(&sandbox.id, tool, &input).text.contains("w1")))
    };
    let row = |what: &str, goal: Option<f64>, times: Vec<crate::figures::Times>| {
        let verdict = goal.map_or("|".into(), |goal| {
            verdict(format!("{goal} ms"), times[0].p50 < goal)
        });
        println!(
            "| {what} | {} | {} | {:.1}× | {verdict} |",
            times[0],
            times[1],
            times[0].p50 / times[1].p50
        );
    };
    let select = |who: usize| {
        let ((sandbox, api), message) = (&sides[who], query());
        timed(|| assert!(api.select(&sandbox.id, message) > 5))
    };
    row(
        "Selection among 1,000 tools",
        Some(5.0),
        turns(2, 500, select),
    );
    for (what, tool) in [
        ("memories", "search_memory"),
        ("passages in 1,000 files", "search_knowledge"),
    ] {
        row(
            &format!("A search of 100,000 {what}"),
            Some(50.0),
            turns(2, 300, |who| search(&sides[who], tool)),
        );
        let first = |who: usize| {
            let (sandbox, api) = &mut sides[who];
            sandbox.rig.run(&["stop"]).ok();
            sandbox.rig.run(&["ls"]).ok();
            *api = Api::connect(&sandbox.rig);
            search(&sides[who], tool)
        };
        row(
            "The first, after the controller's start",
            None,
            turns(2, 3, first),
        );
    }
}
