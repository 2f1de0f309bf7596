//! The long form of the endurance test. It takes a seed, a number of calls and a number of sandboxes.

use std::env;

use sandboxd_tests::endurance::{Plan, run};

fn main() {
    let mut numbers = env::args().skip(1).map(|word| {
        word.parse()
            .expect("usage: endurance [SEED [CALLS [SANDBOXES]]]")
    });
    let [seed, calls, sandboxes] =
        [1, 100_000, 50].map(|default| numbers.next().unwrap_or(default));
    println!(
        "{:#?}",
        run(&Plan {
            seed,
            calls,
            sandboxes,
            calls_per_kill: 150
        })
    );
}
