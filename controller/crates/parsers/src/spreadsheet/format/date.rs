//! Shows a serial number, which counts days, as a date, a time or a duration.

use jiff::{
    SignedDuration,
    civil::{Date, DateTime, Time, date},
};

use super::parse::Token;

const SECONDS_PER_DAY: i64 = 86_400;
/// The day after 9999-12-31, which is the last that a spreadsheet shows.
const END_SERIAL: f64 = 2_958_466.0;
/// Excel takes 1900 for a leap year. This is the serial number of its 29 February.
const FALSE_LEAP_DAY: i64 = 60;
const MAX_DECIMALS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DateSystem {
    From1900,
    From1904,
}

impl DateSystem {
    /// The day whose serial number is 0, counting back from today's dates.
    fn epoch(self) -> Date {
        match self {
            Self::From1900 => date(1899, 12, 30),
            Self::From1904 => date(1904, 1, 1),
        }
    }

    /// The serial number of a date or a time in ISO 8601.
    pub(crate) fn serial_of(self, text: &str) -> Option<f64> {
        let text = text.trim_end_matches('Z');
        let elapsed = match text.parse::<DateTime>() {
            Ok(moment) => moment.duration_since(self.epoch().into()),
            Err(_) => text.parse::<Time>().ok()?.duration_since(Time::midnight()),
        };
        Some(elapsed.as_secs_f64() / SECONDS_PER_DAY as f64)
    }

    fn date_of(self, serial_day: i64) -> Option<Date> {
        let precedes_false_leap_day = self == Self::From1900 && serial_day < FALSE_LEAP_DAY;
        let days = serial_day + i64::from(precedes_false_leap_day);
        self.epoch()
            .checked_add(SignedDuration::from_secs(days * SECONDS_PER_DAY))
            .ok()
    }
}

/// Returns `None` for a number that is no date.
pub(super) fn show(tokens: &[Token], serial: f64, date_system: DateSystem) -> Option<String> {
    let is_duration = tokens
        .iter()
        .any(|token| matches!(token, Token::Elapsed(..)));
    let may_be_negative = is_duration || date_system == DateSystem::From1904;
    if serial.abs() >= END_SERIAL || (serial < 0.0 && !may_be_negative) {
        return None;
    }
    // The zeros of `ss.00` are decimals of a second.
    let decimals = tokens
        .iter()
        .filter(|token| **token == Token::Digit('0'))
        .count()
        .min(MAX_DECIMALS);
    let ticks_per_second = 10_i64.pow(decimals as u32);
    let ticks = (serial.abs() * (SECONDS_PER_DAY * ticks_per_second) as f64).round() as i64;
    let seconds = ticks / ticks_per_second;
    let decimal_digits = format!("{:0decimals$}", ticks % ticks_per_second);
    let mut decimal_digits = decimal_digits.chars();
    let hour = seconds / 3600 % 24;
    let has_meridiem = tokens
        .iter()
        .any(|token| matches!(token, Token::Meridiem { .. }));
    let day = date_system.date_of(seconds / SECONDS_PER_DAY)?;

    let mut shown = String::from(if serial < 0.0 { "-" } else { "" });
    for (position, token) in tokens.iter().enumerate() {
        let text = match *token {
            Token::Elapsed('h', length) => padded(seconds / 3600, length),
            Token::Elapsed('m', length) => padded(seconds / 60, length),
            Token::Elapsed(_, length) => padded(seconds, length),
            Token::DatePart('h', length) if has_meridiem => padded((hour + 11) % 12 + 1, length),
            Token::DatePart('h', length) => padded(hour, length),
            Token::DatePart('m', length @ ..=2) if is_minute(tokens, position) => {
                padded(seconds / 60 % 60, length)
            }
            Token::DatePart('s', length) => padded(seconds % 60, length),
            Token::DatePart(letter, length) => show_calendar_part(day, letter, length),
            Token::Meridiem { ref am, ref pm } => if hour < 12 { am } else { pm }.clone(),
            Token::Digit('0') => decimal_digits.next().unwrap_or('0').into(),
            ref other => {
                other.write_literally(&mut shown);
                continue;
            }
        };
        shown.push_str(&text);
    }
    Some(shown)
}

fn show_calendar_part(day: Date, letter: char, length: usize) -> String {
    match (letter, length) {
        ('y', ..=2) => padded((day.year() % 100).into(), 2),
        ('y', _) => day.year().to_string(),
        ('m', ..=2) => padded(day.month().into(), length),
        ('m', 3) => day.strftime("%b").to_string(),
        ('m', 5) => day.strftime("%B").to_string().chars().take(1).collect(),
        ('m', _) => day.strftime("%B").to_string(),
        (_, ..=2) => padded(day.day().into(), length),
        (_, 3) => day.strftime("%a").to_string(),
        _ => day.strftime("%A").to_string(),
    }
}

/// `m` is the minute after hours or before seconds, and elsewhere the month.
fn is_minute(tokens: &[Token], position: usize) -> bool {
    let letter = |token: &Token| match token {
        Token::DatePart(letter, _) | Token::Elapsed(letter, _) => Some(*letter),
        _ => None,
    };
    tokens[..position].iter().rev().find_map(letter) == Some('h')
        || tokens[position + 1..].iter().find_map(letter) == Some('s')
}

fn padded(number: i64, length: usize) -> String {
    let width = length.min(2);
    format!("{number:0width$}")
}
