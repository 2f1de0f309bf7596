//! Types any text. A character that the layout lacks is mapped to an unused key first.

use std::{thread, time::Duration};

use sandboxd_proto::{Reason, Result};
use x11rb::{
    connection::Connection,
    protocol::xproto::{ConnectionExt, KEY_PRESS_EVENT, KEY_RELEASE_EVENT},
};

use super::{Display, Point, desktop_error};

const SHIFT: u32 = 0xffe1;
const F1: u32 = 0xffbe;
/// A character beyond Latin-1 is its code point, with this added.
const UNICODE_OFFSET: u32 = 0x0100_0000;
/// Programs read the layout when they process a key, so a mapping must stay in place for this long.
const REMAP_DELAY: Duration = Duration::from_millis(300);

const KEY_NAMES: [(&str, u32); 24] = [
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
        let first = display.connection.setup().min_keycode;
        let last = display.connection.setup().max_keycode;
        let layout = display
            .connection
            .get_keyboard_mapping(first, last - first + 1)
            .map_err(desktop_error)?
            .reply()
            .map_err(desktop_error)?;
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
        for character in text.chars() {
            self.chord(&[symbol_of(character)])?;
        }
        Ok(())
    }

    /// Presses a key or a combination, such as `ctrl+shift+t`.
    pub(super) fn press(mut self, keys: &str) -> Result<()> {
        // In `+` and `ctrl++`, the last plus sign is a key and not a separator.
        let keys = match keys.trim().strip_suffix('+') {
            Some(rest) if rest.is_empty() || rest.ends_with('+') => format!("{rest}plus"),
            _ => keys.to_owned(),
        };
        let is_combination = keys.contains('+');
        let mut symbols = Vec::new();
        for key in keys.split('+') {
            symbols.push(parse_key(key, is_combination)?);
        }
        self.chord(&symbols)
    }

    /// Presses the keys in order, and releases them in reverse.
    fn chord(&mut self, symbols: &[u32]) -> Result<()> {
        let mut codes = Vec::new();
        for symbol in symbols {
            let (code, is_shifted) = self.key_of(*symbol)?;
            if is_shifted {
                let (shift, _) = self.key_of(SHIFT)?;
                codes.push(shift);
            }
            codes.push(code);
        }
        for code in &codes {
            self.display
                .send(KEY_PRESS_EVENT, *code, Point::default())?;
        }
        for code in codes.iter().rev() {
            self.display
                .send(KEY_RELEASE_EVENT, *code, Point::default())?;
        }
        Ok(())
    }

    /// Returns the key code that types `symbol`, and whether it needs Shift. Remaps a spare key if there is none.
    fn key_of(&mut self, symbol: u32) -> Result<(u8, bool)> {
        let level = |level: usize| {
            self.keys
                .iter()
                .position(|(_, symbols)| symbols[level] == symbol)
                .map(|index| (index, level == 1))
        };
        if let Some((index, is_shifted)) = level(0).or_else(|| level(1)) {
            self.spare.retain(|other| *other != index);
            return Ok((self.keys[index].0, is_shifted));
        }
        if self.spare.is_empty() {
            thread::sleep(REMAP_DELAY);
            let is_free = |[plain, shifted]: [u32; 2]| {
                plain == shifted
                    && (plain == 0 || (0xa0..0x100).contains(&plain) || plain >> 24 == 1)
            };
            // The first code is one that some programs take for no key.
            self.spare = (1..self.keys.len())
                .filter(|index| is_free(self.keys[*index].1))
                .collect();
        }
        let Some(index) = self.spare.pop() else {
            return Err(desktop_error("its keyboard has no key to spare"));
        };
        let (code, symbols) = &mut self.keys[index];
        *symbols = [symbol; 2];
        self.display
            .connection
            .change_keyboard_mapping(1, *code, 2, symbols)
            .map_err(desktop_error)?
            .check()
            .map_err(desktop_error)?;
        thread::sleep(super::EVENT_DELAY);
        Ok((*code, false))
    }
}

/// Returns the symbol for a key's name or character.
fn parse_key(key: &str, is_in_combination: bool) -> Result<u32> {
    let name = key.trim().to_lowercase();
    let plain_name = name.replace('_', "");
    for (aliases, symbol) in KEY_NAMES {
        if aliases.split(' ').any(|alias| alias == plain_name) {
            return Ok(symbol);
        }
    }
    if let Some(digits) = name.strip_prefix('f')
        && let Ok(number @ 1..=24) = digits.parse::<u32>()
    {
        return Ok(F1 + number - 1);
    }
    // Ctrl+A is written with a capital, but is pressed without Shift.
    let character = if is_in_combination { &name } else { key };
    character.parse().map(symbol_of).map_err(|_| {
        Reason::InvalidInput
            .because(format!("there is no key {key:?}"))
            .hint(
                "give one such as Enter, PageDown, F5, a or ctrl+a; for text, use the action type",
            )
    })
}

fn symbol_of(character: char) -> u32 {
    match character {
        '\n' => 0xff0d,
        '\t' => 0xff09,
        ..='\u{ff}' => character.into(),
        _ => UNICODE_OFFSET + u32::from(character),
    }
}
