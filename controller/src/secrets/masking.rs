//! Blots secrets out of bytes that stream by. Lengths stay as they are, and no byte waits unless a secret may start there.

use std::sync::Arc;

use regex_automata::{
    Anchored,
    hybrid::dfa::{Cache, DFA},
    util::start,
};

use super::Redactor;

pub(crate) struct Masking {
    redactor: Arc<Redactor>,
    cache: Option<Cache>,
    held: Vec<u8>,
}

impl Masking {
    pub(crate) fn new(redactor: Arc<Redactor>) -> Self {
        Self { redactor, cache: None, held: Vec::new() }
    }

    /// Returns the bytes that are now sure.
    pub(crate) fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(piece);
        let mut open = self.held.len();
        if let Some(automaton) = &self.redactor.automaton {
            let cache = self.cache.get_or_insert_with(|| automaton.create_cache());
            let mut starts = self.held.len().saturating_sub(self.redactor.reach)..self.held.len();
            open =
                starts.find(|start| may_go_on(automaton, cache, &self.held[*start..]).unwrap_or(true)).unwrap_or(open);
        }
        self.release(open)
    }

    pub(crate) fn finish(mut self) -> Vec<u8> {
        self.release(self.held.len())
    }

    fn release(&mut self, mut end: usize) -> Vec<u8> {
        let found = self
            .redactor
            .pattern
            .iter()
            .flat_map(|pattern| pattern.find_iter(&self.held))
            .take_while(|found| found.start() < end);
        for range in found.map(|found| found.range()).collect::<Vec<_>>() {
            end = end.max(range.end);
            self.held[range].fill(b'*');
        }
        let rest = self.held.split_off(end);
        std::mem::replace(&mut self.held, rest)
    }
}

/// Whether all of `tail` is the start of some form of a secret.
fn may_go_on(automaton: &DFA, cache: &mut Cache, tail: &[u8]) -> Option<bool> {
    let mut state = automaton.start_state(cache, &start::Config::new().anchored(Anchored::Yes)).ok()?;
    for byte in tail {
        state = automaton.next_state(cache, state, *byte).ok()?;
        if state.is_dead() {
            return Some(false);
        }
    }
    Some(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_wherever_pieces_end_and_other_bytes_do_not_wait() {
        let redactor = Arc::new(Redactor::new(&["made-up-key".into(), "made-up".into()]).unwrap());
        let stream = b"\xff made-up-keymade%2Dup-key made-u bWFkZS11cC1rZXk= made-up";
        for size in 1..stream.len() {
            let mut masking = Masking::new(redactor.clone());
            let masked: Vec<u8> = stream.chunks(size).flat_map(|piece| masking.push(piece)).collect();
            assert_eq!(
                [masked, masking.finish()].concat(),
                b"\xff ************************ made-u **************k= *******",
                "{size}"
            );
        }
        assert_eq!(Masking::new(redactor).push(b"data: {\"n\": 1}\n\n"), b"data: {\"n\": 1}\n\n");
    }
}
