//! Keeps the start and the end of a process's output in bounded memory.

use std::collections::VecDeque;

use sandboxd_proto::daemon::ReadOutputResponse;

const MAX_HEAD: usize = 64 * 1024;
const MAX_TAIL: usize = 1024 * 1024;

#[derive(Default)]
pub(super) struct Spool {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total: u64,
}

impl Spool {
    pub(super) fn total(&self) -> u64 {
        self.total
    }

    pub(super) fn push(&mut self, data: &[u8]) {
        self.total += data.len() as u64;
        let (head, rest) = data.split_at(data.len().min(MAX_HEAD - self.head.len()));
        self.head.extend_from_slice(head);
        let rest = &rest[rest.len().saturating_sub(MAX_TAIL)..];
        self.tail
            .drain(..(self.tail.len() + rest.len()).saturating_sub(MAX_TAIL));
        self.tail.extend(rest);
    }

    /// Returns the stored output from `cursor` on. With `more_expected`, a trailing partial UTF-8 character is held
    /// back.
    pub(super) fn read(&self, cursor: u64, more_expected: bool) -> ReadOutputResponse {
        let cursor = cursor.min(self.total);
        let tail_start = self.total - self.tail.len() as u64;
        let mut head = self
            .head
            .get(cursor as usize..)
            .unwrap_or_default()
            .to_vec();
        let dropped = tail_start.saturating_sub(cursor + head.len() as u64);
        let mut tail = if dropped == 0 {
            std::mem::take(&mut head)
        } else {
            Vec::new()
        };
        tail.extend(
            self.tail
                .range(cursor.saturating_sub(tail_start) as usize..),
        );
        let held_back = if more_expected {
            incomplete_utf8_len(&tail)
        } else {
            0
        };
        tail.truncate(tail.len() - held_back);
        let next_cursor = self.total - held_back as u64;
        ReadOutputResponse {
            head: head.into(),
            dropped,
            tail: tail.into(),
            next_cursor,
            process: None,
        }
    }
}

/// How many bytes at the end are the start of a UTF-8 character.
fn incomplete_utf8_len(data: &[u8]) -> usize {
    let is_start = |end: &[u8]| {
        str::from_utf8(end).is_err_and(|e| e.valid_up_to() == 0 && e.error_len().is_none())
    };
    (1..=data.len().min(3))
        .find(|length| is_start(&data[data.len() - length..]))
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn half_a_character_waits_for_the_rest() {
        let mut spool = Spool::default();
        spool.push(&"a€".as_bytes()[..3]);
        let first = spool.read(0, true);
        assert_eq!((&first.tail[..], first.next_cursor), (&b"a"[..], 1));
        assert_eq!(spool.read(0, false).tail.len(), 3);
        spool.push(&"€".as_bytes()[2..]);
        assert_eq!(spool.read(first.next_cursor, true).tail, "€");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_byte_after_the_cursor_is_sent_or_counted(
            sizes in prop::collection::vec(prop_oneof![0..70_000_usize, 0..1_200_000_usize], 0..4),
            cursor in prop_oneof![0..70_000_usize, 0..2_000_000_usize],
        ) {
            let all: Vec<u8> = (0..sizes.iter().sum()).map(|index: usize| (index % 251) as u8).collect();
            let mut spool = Spool::default();
            for size in sizes {
                spool.push(&all[spool.total() as usize..][..size]);
            }
            let (read, rest) = (spool.read(cursor as u64, false), all.get(cursor..).unwrap_or_default());
            prop_assert!(rest.starts_with(&read.head) && rest.ends_with(&read.tail));
            prop_assert_eq!(read.head.len() + read.dropped as usize + read.tail.len(), rest.len());
            prop_assert!(read.dropped == 0 || read.tail.len() == MAX_TAIL);
        }
    }
}
