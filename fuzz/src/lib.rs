//! A small seeded fuzzer: [`run`] calls a check with mutated copies of sample inputs, drawn from [`Random`].
//!
//! By default each check gets the same few thousand inputs. `FUZZ_SECONDS` makes it go on for that long, and
//! `FUZZ_SEED` gives other inputs. Where `tests/fuzz` has built the code with [`coverage`], an input that reaches new
//! code becomes a sample.

mod coverage;

use std::{
    env,
    panic::{self, AssertUnwindSafe},
    time::Instant,
};

const CASES: u64 = 3000;
const MAX_INPUT: usize = 4096;
/// Byte sequences that text parsers often mishandle.
const SPECIAL_TOKENS: &[&[u8]] = &[
    b"\0",
    b"\r",
    b"\n",
    b"\r\n",
    b"\x1b",
    b"\\",
    b"\"",
    b"'",
    b" ",
    b"/",
    b"..",
    b"*",
    b"-1",
    b"0",
    b"99999999999999999999",
    b"\xff",
    b"\xc3",
    b"\xc3\xa9",
    b"\xef\xbb\xbf",
    b"\xf0\x9f\x98\x80",
    b"\\ud800",
    b"null",
    b"[]",
    b"{}",
];

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % limit
    }

    fn index(&mut self, length: usize) -> usize {
        self.below(length as u64) as usize
    }

    fn range(&mut self, length: usize) -> std::ops::Range<usize> {
        let start = self.index(length + 1);
        let longest = 1 << self.index(7);
        start..length.min(start + self.index(longest + 1))
    }
}

/// `check` panics on a wrong result, and returns whether the input was accepted. The run fails if almost none is.
pub fn run<Sample: AsRef<[u8]>>(samples: &[Sample], mut check: impl FnMut(&[u8]) -> bool) {
    let setting = |name| {
        env::var(name).ok().map(|text| {
            text.parse::<u64>()
                .expect("FUZZ_SECONDS and FUZZ_SEED are numbers")
        })
    };
    let mut random = Random(setting("FUZZ_SEED").unwrap_or(1));
    let seconds = setting("FUZZ_SECONDS").unwrap_or(0);
    let mut samples: Vec<Vec<u8>> = samples
        .iter()
        .map(|sample| sample.as_ref().to_vec())
        .collect();
    let start = Instant::now();
    let mut cases = 0;
    let mut accepted = 0;
    let mut input = samples[0].clone();
    let mut edges = coverage::edges();
    while cases < CASES || start.elapsed().as_secs() < seconds {
        for _ in 0..=random.below(2) {
            mutate(&mut input, &samples, &mut random);
        }
        let Ok(is_accepted) = panic::catch_unwind(AssertUnwindSafe(|| check(&input))) else {
            panic!("input {cases} fails: b\"{}\"", input.escape_ascii());
        };
        let earlier_edges = edges;
        edges = coverage::edges();
        if edges > earlier_edges {
            samples.push(input.clone());
        }
        // An input that is still accepted is usually mutated further.
        if !is_accepted || random.below(16) == 0 {
            input = samples[random.index(samples.len())].clone();
        }
        cases += 1;
        accepted += u64::from(is_accepted);
    }
    println!(
        "{cases} inputs, {accepted} accepted, {} samples",
        samples.len()
    );
    assert!(
        accepted > cases / 100,
        "only {accepted} of {cases} inputs were accepted"
    );
}

fn mutate(input: &mut Vec<u8>, samples: &[Vec<u8>], random: &mut Random) {
    let target = random.range(input.len());
    let other = &samples[random.index(samples.len())];
    let new = match random.below(6) {
        0 => Vec::new(),
        1 => vec![random.below(256) as u8],
        2 => SPECIAL_TOKENS[random.index(SPECIAL_TOKENS.len())].to_vec(),
        3 => input[target.clone()].repeat(2 + random.index(8)),
        _ => other[random.range(other.len())].to_vec(),
    };
    let overwrites = random.below(2) == 0;
    let replaced = if overwrites {
        target
    } else {
        target.start..target.start
    };
    input.splice(replaced, new);
    input.truncate(MAX_INPUT);
}
