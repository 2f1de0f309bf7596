//! Gives each name that a program may reach a made-up address, which stays the same while the name is in use.

use std::{collections::VecDeque, net::Ipv4Addr};

/// A pattern such as `*.example.com` allows any number of names, so the least recently used are forgotten.
const MAX_NAMES: usize = 4096;
/// Far more than [`MAX_NAMES`], so that a forgotten address does not soon stand for another name.
const ADDRESS_COUNT: u32 = 130_000;

#[derive(Default)]
pub(super) struct Names {
    /// Each name with its offset from the first address, the most recently used first.
    entries: VecDeque<(String, u32)>,
    next_offset: u32,
}

impl Names {
    pub(super) fn address_of(&mut self, first: Ipv4Addr, name: &str) -> Ipv4Addr {
        let offset = match self.touch(|(known, _)| known == name) {
            Some((_, offset)) => *offset,
            None => self.add(name),
        };
        Ipv4Addr::from_bits(first.to_bits() + offset)
    }

    pub(super) fn name_of(&mut self, first: Ipv4Addr, address: Ipv4Addr) -> Option<String> {
        let offset = address.to_bits().checked_sub(first.to_bits())?;
        let (name, _) = self.touch(|(_, known)| *known == offset)?;
        Some(name.clone())
    }

    /// Finds an entry, and makes it the most recently used.
    fn touch(&mut self, is_match: impl Fn(&(String, u32)) -> bool) -> Option<&(String, u32)> {
        let index = self.entries.iter().position(is_match)?;
        let entry = self.entries.remove(index)?;
        self.entries.push_front(entry);
        self.entries.front()
    }

    fn add(&mut self, name: &str) -> u32 {
        self.entries.truncate(MAX_NAMES - 1);
        loop {
            let offset = self.next_offset;
            self.next_offset = (offset + 1) % ADDRESS_COUNT;
            if self.entries.iter().all(|(_, taken)| *taken != offset) {
                self.entries.push_front((name.to_owned(), offset));
                return offset;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: Ipv4Addr = Ipv4Addr::new(198, 18, 1, 1);

    #[test]
    fn a_name_in_use_keeps_its_address_through_a_flood_and_when_the_addresses_wrap() {
        let mut names = Names::default();
        let kept = names.address_of(FIRST, "kept");
        let forgotten = names.address_of(FIRST, "forgotten");
        for number in 0..MAX_NAMES {
            names.address_of(FIRST, &number.to_string());
            assert_eq!(names.name_of(FIRST, kept).as_deref(), Some("kept"));
        }
        assert_eq!(names.entries.len(), MAX_NAMES);
        assert_eq!(names.name_of(FIRST, forgotten), None);

        names.next_offset = ADDRESS_COUNT - 1;
        let last = names.address_of(FIRST, "last");
        assert_eq!(last.octets()[..2], [198, 19]);
        assert_eq!(names.address_of(FIRST, "wrapped"), forgotten);
        assert_eq!(names.address_of(FIRST, "kept"), kept);
    }
}
