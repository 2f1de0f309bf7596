//! Tracks which parts of a text differ after several changes, each of which applies to the result of the one before.

use std::ops::Range;

/// A range of the old text, and the range of the new text that took its place.
pub(super) struct Region {
    pub old: Range<usize>,
    pub new: Range<usize>,
}

/// Returns the regions of two changes in a row, as if they were one. Each list must be in ascending order.
pub(super) fn compose(first: Vec<Region>, second: Vec<Region>) -> Vec<Region> {
    let mut first = first.into_iter().peekable();
    let mut second = second.into_iter().peekable();
    // The sweep is over the text between the two changes. These convert its offsets to those of the old and the new text.
    let mut to_old = 0;
    let mut to_new = 0;
    let mut composed = Vec::new();
    loop {
        let starts = [
            first.peek().map(|region| region.new.start),
            second.peek().map(|region| region.old.start),
        ];
        let Some(start) = starts.into_iter().flatten().min() else {
            return composed;
        };
        let old_start = start.saturating_add_signed(to_old);
        let new_start = start.saturating_add_signed(to_new);
        let mut end = start;
        loop {
            if let Some(region) = first.next_if(|region| region.new.start <= end) {
                end = end.max(region.new.end);
                to_old = region.old.end as isize - region.new.end as isize;
            } else if let Some(region) = second.next_if(|region| region.old.start <= end) {
                end = end.max(region.old.end);
                to_new = region.new.end as isize - region.old.end as isize;
            } else {
                break;
            }
        }
        composed.push(Region {
            old: old_start..end.saturating_add_signed(to_old),
            new: new_start..end.saturating_add_signed(to_new),
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_regions_turn_the_first_text_into_the_last(
            original in "[abc]{0,16}", changes in prop::collection::vec(("[abc]{1,2}", "[abc]{0,3}"), 1..5),
        ) {
            let mut text = original.clone();
            let mut regions = Vec::new();
            for (old, new) in changes {
                let found = text.match_indices(&old).enumerate().map(|(earlier, (start, _))| {
                    let new_start = start + earlier * new.len() - earlier * old.len();
                    Region { old: start..start + old.len(), new: new_start..new_start + new.len() }
                });
                regions = compose(regions, found.collect());
                text = text.replace(&old, &new);
            }
            let mut patched = original;
            for region in regions.into_iter().rev() {
                patched.replace_range(region.old, &text[region.new]);
            }
            prop_assert_eq!(patched, text);
        }
    }
}
