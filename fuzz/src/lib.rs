//! Feeds a check with damaged copies of samples. It is seeded.
//!
//! By default each check gets the same few thousand inputs. `FUZZ_SECONDS` makes it go on for that long, and `FUZZ_SEED`
//! gives other inputs. Where `tests/fuzz` has built the code with [`coverage`], an input that reaches new code becomes a
//! sample.

mod coverage;

use std::{
    env,
    panic::{self, AssertUnwindSafe},
    time::Instant,
};

const CASES: u64 = 3000;
const MAX_INPUT: usize = 4096;
/// What parsers of text tend to stumble on.
const AWKWARD: &[&[u8]] = &[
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

    fn part(&mut self, length: usize) -> std::ops::Range<usize> {
        let (start, longest) = (self.index(length + 1), 1 << self.index(7));
        start..length.min(start + self.index(longest + 1))
    }
}

/// `check` panics at a wrong result, and returns whether the input was accepted. One that accepts next to none fails.
pub fn run<Sample: AsRef<[u8]>>(samples: &[Sample], mut check: impl FnMut(&[u8]) -> bool) {
    let setting = |name| {
        env::var(name).ok().map(|text| {
            text.parse::<u64>()
                .expect("FUZZ_SECONDS and FUZZ_SEED are numbers")
        })
    };
    let (mut random, seconds) = (
        Random(setting("FUZZ_SEED").unwrap_or(1)),
        setting("FUZZ_SECONDS").unwrap_or(0),
    );
    let (mut samples, start) = (
        Vec::from_iter(samples.iter().map(|sample| sample.as_ref().to_vec())),
        Instant::now(),
    );
    let (mut cases, mut accepted, mut input, mut edges) =
        (0, 0, samples[0].clone(), coverage::edges());
    while cases < CASES || start.elapsed().as_secs() < seconds {
        for _ in 0..=random.below(2) {
            damage(&mut input, &samples, &mut random);
        }
        let Ok(is_accepted) = panic::catch_unwind(AssertUnwindSafe(|| check(&input))) else {
            panic!("input {cases} fails: b\"{}\"", input.escape_ascii());
        };
        if std::mem::replace(&mut edges, coverage::edges()) < edges {
            samples.push(input.clone());
        }
        // One that is still accepted is mostly damaged further.
        if !is_accepted || random.below(16) == 0 {
            input = samples[random.index(samples.len())].clone();
        }
        (cases, accepted) = (cases + 1, accepted + u64::from(is_accepted));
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

fn damage(input: &mut Vec<u8>, samples: &[Vec<u8>], random: &mut Random) {
    let (place, other) = (
        random.part(input.len()),
        &samples[random.index(samples.len())],
    );
    let new = match random.below(6) {
        0 => Vec::new(),
        1 => vec![random.below(256) as u8],
        2 => AWKWARD[random.index(AWKWARD.len())].to_vec(),
        3 => input[place.clone()].repeat(2 + random.index(8)),
        _ => other[random.part(other.len())].to_vec(),
    };
    input.splice(
        if random.below(2) == 0 {
            place
        } else {
            place.start..place.start
        },
        new,
    );
    input.truncate(MAX_INPUT);
}
