//! Types any text. A character that the layout lacks is given a key that has none of its own.

use std::{thread, time::Duration};

use sandboxd_proto::{Reason, Result};
use x11rb::{
    connection::Connection,
    protocol::xproto::{ConnectionExt, KEY_PRESS_EVENT, KEY_RELEASE_EVENT},
};

use super::{Display, broken};

const SHIFT: u32 = 0xffe1;
const F1: u32 = 0xffbe;
/// A character beyond Latin-1 is its code point, with this added.
const UNICODE: u32 = 0x0100_0000;
/// Programs read the layout when they come to a key, so one must stay as it is until they have.
const SETTLING: Duration = Duration::from_millis(300);

const NAMES: [(&str, u32); 24] = [
    ("shift", SHIFT),
    ("ctrl control", 0xffe3),
    ("alt option", 0xffe9),
    ("super win cmd command meta", 0xffeb),
    ("enter return", 0xff0d),
    ("tab", 0xff09),
    ("escape esc", 0xff1b),
    ("backspace", 0xff08),
    ("delete del", 0xffff),
    ("insert", 0xff63),
    ("home", 0xff50),
    ("end", 0xff57),
    ("pageup prior", 0xff55),
    ("pagedown next", 0xff56),
    ("left arrowleft", 0xff51),
    ("up arrowup", 0xff52),
    ("right arrowright", 0xff53),
    ("down arrowdown", 0xff54),
    ("menu", 0xff67),
    ("print", 0xff61),
    ("space", 0x20),
    ("plus", 0x2b),
    ("minus", 0x2d),
    ("equal", 0x3d),
];

pub(super) struct Keyboard<'a> {
    display: &'a Display,
    /// Each key's code, and its symbols without and with Shift.
    keys: Vec<(u8, [u32; 2])>,
    /// The places in `keys` that may be given another symbol, and have not been used yet.
    spare: Vec<usize>,
}

impl<'a> Keyboard<'a> {
    pub(super) fn read(display: &'a Display) -> Result<Self> {
        let (first, last) = (
            display.link.setup().min_keycode,
            display.link.setup().max_keycode,
        );
        let layout = display
            .link
            .get_keyboard_mapping(first, last - first + 1)
            .map_err(broken)?
            .reply()
            .map_err(broken)?;
        let symbols = layout
            .keysyms
            .chunks(usize::from(layout.keysyms_per_keycode).max(1))
            .map(|all| [all[0], all.get(1).copied().unwrap_or(0)]);
        Ok(Self {
            display,
            keys: (first..=last).zip(symbols).collect(),
            spare: Vec::new(),
        })
    }

    pub(super) fn write(mut self, text: &str) -> Result<()> {
        let text = text.replace("\r\n", "\n");
        if text.contains(|character: char| character.is_control() && !"\n\t".contains(character)) {
            return Err(Reason::InvalidInput
                .because("the text holds a control character")
                .hint("press such keys with the action key"));
        }
        text.chars()
            .try_for_each(|character| self.chord(&[symbol_of(character)]))
    }

    /// Such as `ctrl+shift+t`.
    pub(super) fn press(mut self, keys: &str) -> Result<()> {
        let keys = keys
            .trim()
            .strip_suffix('+')
            .filter(|rest| rest.is_empty() || rest.ends_with('+'))
            .map_or(keys.into(), |rest| format!("{rest}plus"));
        let symbol = |given: &str| {
            let name = given.trim().to_lowercase();
            let named = NAMES
                .iter()
                .find(|(names, _)| names.split(' ').any(|own| own == name.replace('_', "")))
                .map(|(_, symbol)| *symbol);
            let function = || {
                Some(
                    F1 + name
                        .strip_prefix('f')?
                        .parse::<u32>()
                        .ok()
                        .filter(|number| (1..=24).contains(number))?
                        - 1,
                )
            };
            // Ctrl+A is written with a capital, and is pressed without Shift.
            let character = || {
                if keys.contains('+') { &name } else { given }
                    .parse()
                    .ok()
                    .map(symbol_of)
            };
            named.or_else(function).or_else(character).ok_or_else(|| {
                Reason::InvalidInput
                    .because(format!("there is no key {given:?}"))
                    .hint("give one such as Enter, PageDown, F5, a or ctrl+a; for text, use the action type")
            })
        };
        self.chord(&keys.split('+').map(symbol).collect::<Result<Vec<_>>>()?)
    }

    fn chord(&mut self, symbols: &[u32]) -> Result<()> {
        let mut codes = Vec::new();
        for symbol in symbols {
            let (code, is_shifted) = self.key_of(*symbol)?;
            codes.extend(
                is_shifted
                    .then(|| self.key_of(SHIFT))
                    .transpose()?
                    .map(|(shift, _)| shift)
                    .into_iter()
                    .chain([code]),
            );
        }
        codes
            .iter()
            .try_for_each(|code| self.display.send(KEY_PRESS_EVENT, *code, (0, 0)))?;
        codes
            .iter()
            .rev()
            .try_for_each(|code| self.display.send(KEY_RELEASE_EVENT, *code, (0, 0)))
    }

    /// Its code, and whether it takes Shift.
    fn key_of(&mut self, symbol: u32) -> Result<(u8, bool)> {
        let level = |level: usize| {
            self.keys
                .iter()
                .position(|(_, symbols)| symbols[level] == symbol)
                .map(|place| (place, level == 1))
        };
        if let Some((place, is_shifted)) = level(0).or_else(|| level(1)) {
            self.spare.retain(|other| *other != place);
            return Ok((self.keys[place].0, is_shifted));
        }
        if self.spare.is_empty() {
            thread::sleep(SETTLING);
            let is_free = |[plain, shifted]: [u32; 2]| {
                plain == shifted
                    && (plain == 0 || (0xa0..0x100).contains(&plain) || plain >> 24 == 1)
            };
            // The first code is one that some programs take for no key.
            self.spare = (1..self.keys.len())
                .filter(|place| is_free(self.keys[*place].1))
                .collect();
        }
        let (code, symbols) = &mut self.keys[self
            .spare
            .pop()
            .ok_or_else(|| broken("its keyboard has no key to spare"))?];
        *symbols = [symbol; 2];
        self.display
            .link
            .change_keyboard_mapping(1, *code, 2, symbols)
            .map_err(broken)?
            .check()
            .map_err(broken)?;
        thread::sleep(super::MOMENT);
        Ok((*code, false))
    }
}

fn symbol_of(character: char) -> u32 {
    match character {
        '\n' => 0xff0d,
        '\t' => 0xff09,
        ..='\u{ff}' => character.into(),
        _ => UNICODE + u32::from(character),
    }
}
