//! Shows a number as a decimal, in scientific notation or as a fraction.

use super::parse::Token;

/// Spreadsheets keep this many significant digits, and round those, so 1.005 becomes 1.01.
const PRECISION: usize = 15;
const MAX_DENOMINATOR_DIGITS: usize = 5;

/// The General format. It keeps every digit, as a column that is wide enough does.
pub(super) fn general(value: f64) -> String {
    let rounded: f64 = format!("{value:.*e}", PRECISION - 1)
        .parse()
        .unwrap_or(value);
    if rounded == 0.0 {
        return "0".into();
    }
    if (1e-9..1e15).contains(&rounded.abs()) {
        return rounded.to_string();
    }
    let scientific = format!("{rounded:E}");
    if scientific.contains("E-") {
        scientific
    } else {
        scientific.replace('E', "E+")
    }
}

pub(super) fn show(tokens: &[Token], magnitude: f64, is_negative: bool) -> String {
    let exponent = tokens
        .iter()
        .position(|token| matches!(token, Token::Exponent { .. }));
    let slash = tokens
        .windows(2)
        .position(|pair| pair[0].is_digit() && pair[1] == Token::Slash);
    let mut shown = String::new();
    let mut is_zero = false;
    if !tokens.iter().any(Token::is_digit) {
        for token in tokens {
            match token {
                Token::General => shown.push_str(&general(magnitude)),
                other => other.write_literally(&mut shown),
            }
        }
    } else if let Some(exponent) = exponent {
        write_scientific(tokens, exponent, magnitude, &mut shown);
    } else if let Some(fraction) = slash.and_then(|before| Fraction::parse(tokens, before + 1)) {
        is_zero = fraction.write(magnitude, &mut shown);
    } else {
        is_zero = write_decimal(tokens, Decimal::new(magnitude), &mut shown);
    }
    let shown = shown.trim();
    if is_negative && !is_zero && !shown.is_empty() {
        format!("-{shown}")
    } else {
        shown.into()
    }
}

/// The number `digits` × 10^`exponent`.
#[derive(Clone, Copy)]
struct Decimal {
    digits: u64,
    exponent: i64,
}

impl Decimal {
    fn new(magnitude: f64) -> Self {
        let text = format!("{magnitude:.*e}", PRECISION - 1);
        let (digits, exponent) = text.split_once('e').unwrap_or_default();
        Self {
            digits: digits.replace('.', "").parse().unwrap_or_default(),
            exponent: exponent.parse::<i64>().unwrap_or_default() - (PRECISION as i64 - 1),
        }
    }

    fn shifted(self, places: i64) -> Self {
        Self {
            exponent: self.exponent + places,
            ..self
        }
    }

    /// Rounds half up. Returns the digits before the point, with no leading zero, and `places` digits after it.
    fn round(self, places: usize) -> (String, String) {
        let shift = self.exponent + places as i64;
        let scaled = match u32::try_from(-shift).map(|dropped| 10_u64.checked_pow(dropped)) {
            Ok(Some(divisor)) => ((self.digits + divisor / 2) / divisor).to_string(),
            Ok(None) => String::new(),
            Err(_) => self.digits.to_string() + &"0".repeat(shift.max(0) as usize),
        };
        let scaled = scaled.trim_start_matches('0');
        let padded = "0".repeat(places.saturating_sub(scaled.len())) + scaled;
        let (whole, decimals) = padded.split_at(padded.len() - places);
        (whole.into(), decimals.into())
    }
}

fn count_digits(tokens: &[Token]) -> usize {
    tokens.iter().filter(|token| token.is_digit()).count()
}

/// The tokens before the decimal point, and those from it on.
fn split_at_point(tokens: &[Token]) -> (&[Token], &[Token]) {
    tokens.split_at(
        tokens
            .iter()
            .position(|token| *token == Token::Point)
            .unwrap_or(tokens.len()),
    )
}

/// Returns whether the number was rounded to zero.
fn write_decimal(tokens: &[Token], mut number: Decimal, shown: &mut String) -> bool {
    let mut is_grouped = false;
    let mut kept: Vec<Token> = Vec::new();
    for (position, token) in tokens.iter().enumerate() {
        let follows_digit = kept
            .last()
            .is_some_and(|last| last.is_digit() || *last == Token::Point);
        let precedes_digit = tokens.get(position + 1).is_some_and(Token::is_digit);
        match token {
            // A comma between digits groups thousands. One after the digits divides by a thousand.
            Token::Comma if follows_digit && precedes_digit => is_grouped = true,
            Token::Comma if follows_digit => number = number.shifted(-3),
            Token::Percent => {
                number = number.shifted(2);
                kept.push(Token::Percent);
            }
            other => kept.push(other.clone()),
        }
    }
    let (whole_tokens, decimal_tokens) = split_at_point(&kept);
    let (whole, decimals) = number.round(count_digits(decimal_tokens));
    let decimals = decimals.trim_end_matches('0');
    write_whole(whole_tokens, &whole, is_grouped, shown);
    let mut digits = decimals.chars();
    for token in decimal_tokens {
        match token {
            Token::Digit(placeholder) => shown.extend(digits.next().or(filler(*placeholder))),
            other => other.write_literally(shown),
        }
    }
    whole.is_empty() && decimals.is_empty()
}

/// Fills the placeholders from the right. The first one takes all the digits that are left over.
fn write_whole(tokens: &[Token], digits: &str, is_grouped: bool, shown: &mut String) {
    // A place is counted from the right, from 0.
    let write_place = |place: usize, placeholder: char, shown: &mut String| {
        let digit = digits
            .len()
            .checked_sub(place + 1)
            .map(|index| char::from(digits.as_bytes()[index]));
        let character = digit.or(filler(placeholder));
        shown.extend(character);
        if is_grouped
            && place > 0
            && place.is_multiple_of(3)
            && character.is_some_and(|sign| sign.is_ascii_digit())
        {
            shown.push(',');
        }
    };
    let placeholders = count_digits(tokens);
    let mut next_place = placeholders.max(digits.len());
    let mut placeholders_left = placeholders;
    for token in tokens {
        let Token::Digit(placeholder) = token else {
            token.write_literally(shown);
            continue;
        };
        placeholders_left -= 1;
        while next_place > placeholders_left {
            next_place -= 1;
            write_place(next_place, *placeholder, shown);
        }
    }
    if placeholders == 0 {
        shown.push_str(digits);
    }
}

/// What a placeholder shows where the number has no digit for it.
fn filler(placeholder: char) -> Option<char> {
    match placeholder {
        '0' => Some('0'),
        '?' => Some(' '),
        _ => None,
    }
}

fn write_scientific(
    tokens: &[Token],
    exponent_position: usize,
    magnitude: f64,
    shown: &mut String,
) {
    let (mantissa_tokens, [Token::Exponent { letter, shows_plus }, exponent_tokens @ ..]) =
        tokens.split_at(exponent_position)
    else {
        return;
    };
    let (whole_tokens, decimal_tokens) = split_at_point(mantissa_tokens);
    let number = Decimal::new(magnitude);
    // With several digits before the point, as in `##0.0E+0`, the exponent is a multiple of their count.
    let step = count_digits(whole_tokens).max(1);
    let leading_power = number.exponent + PRECISION as i64 - 1;
    let mut exponent = leading_power - leading_power.rem_euclid(step as i64);
    let (whole, _) = number
        .shifted(-exponent)
        .round(count_digits(decimal_tokens));
    if whole.len() > step {
        exponent += step as i64;
    }
    write_decimal(mantissa_tokens, number.shifted(-exponent), shown);
    shown.push(*letter);
    if exponent < 0 {
        shown.push('-');
    } else if *shows_plus {
        shown.push('+');
    }
    write_whole(
        exponent_tokens,
        &exponent.unsigned_abs().to_string(),
        false,
        shown,
    );
}

/// A format such as `# ?/?` or `0/16`.
struct Fraction<'a> {
    /// The tokens before the numerator. If they include no placeholder, the fraction may be above 1.
    whole: &'a [Token],
    denominators: std::ops::RangeInclusive<u32>,
    suffix: &'a [Token],
}

impl<'a> Fraction<'a> {
    fn parse(tokens: &'a [Token], slash: usize) -> Option<Self> {
        let numerator_start = tokens[..slash]
            .iter()
            .rposition(|token| !token.is_digit())
            .map_or(0, |last| last + 1);
        let is_in_denominator = |token: &&Token| match token {
            Token::Literal(text) => text.parse::<u32>().is_ok(),
            other => other.is_digit(),
        };
        let after_slash = &tokens[slash + 1..];
        let (denominator, suffix) =
            after_slash.split_at(after_slash.iter().take_while(is_in_denominator).count());
        let mut written = String::new();
        for token in denominator {
            token.write_literally(&mut written);
        }
        let denominators = match written.parse() {
            _ if written.is_empty() => return None,
            Ok(fixed) if fixed > 0 => fixed..=fixed,
            _ => 1..=10_u32.pow(written.len().min(MAX_DENOMINATOR_DIGITS) as u32) - 1,
        };
        Some(Self {
            whole: &tokens[..numerator_start],
            denominators,
            suffix,
        })
    }

    /// Returns whether the number was rounded to zero.
    fn write(&self, magnitude: f64, shown: &mut String) -> bool {
        let is_mixed = count_digits(self.whole) > 0;
        let mut whole = if is_mixed { magnitude.trunc() } else { 0.0 };
        let rest = magnitude - whole;
        let error = |denominator: f64| ((rest * denominator).round() / denominator - rest).abs();
        let candidates = self.denominators.clone().map(f64::from);
        let denominator = candidates
            .min_by(|one, other| error(*one).total_cmp(&error(*other)))
            .unwrap_or(1.0);
        let mut numerator = (rest * denominator).round();
        if is_mixed && numerator == denominator {
            whole += 1.0;
            numerator = 0.0;
        }
        let has_fraction = !is_mixed || numerator > 0.0;
        if whole == 0.0 && !has_fraction {
            write_whole(self.whole, "0", false, shown);
        } else {
            write_decimal(self.whole, Decimal::new(whole), shown);
        }
        if has_fraction {
            shown.push_str(&format!("{numerator}/{denominator}"));
        }
        for token in self.suffix {
            token.write_literally(shown);
        }
        whole == 0.0 && numerator == 0.0
    }
}
