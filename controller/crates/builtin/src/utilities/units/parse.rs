//! Reads an expression such as `kg m/s^2`, `miles per gallon` or `W/(m²·K)` into the units that it may stand for.

use num_traits::Zero;

use super::{
    lookup::{self, Search},
    unit::{Unit, UnitError, parse_decimal},
};

const MAX_LENGTH: usize = 60;
const MAX_POWER: i32 = 9;
const MAX_READINGS: usize = 256;
const MAX_WORDS_IN_NAME: usize = 4;

#[derive(Clone, PartialEq)]
enum Token {
    Word(String),
    Number(String),
    Power(i32),
    Times,
    Per,
    Open,
    Close,
}

/// One unit or number of an expression, with all its readings.
struct Term {
    readings: Vec<Unit>,
    power: i32,
}

pub(super) fn readings(text: &str, search: Search) -> Result<Vec<Unit>, UnitError> {
    let unknown = || {
        let shown = format!("{text:.MAX_LENGTH$}");
        UnitError::new(
            format!("there is no unit {shown:?}"),
            "give a symbol or a name, such as km, miles, celsius or km/h",
        )
    };
    if text.len() > MAX_LENGTH {
        return Err(unknown());
    }
    let tokens = tokenize(text).ok_or_else(unknown)?;
    if !has_numbers_only_in_rates(&tokens) {
        return Err(unknown());
    }
    if multiplies_after_dividing(&tokens) {
        let message = format!("it is not clear how much of {text} is below the line");
        return Err(UnitError::new(message, "add parentheses, as in W/(m*K)"));
    }
    expand(&tokens, search).ok_or_else(unknown)
}

/// Reads a definition of the table, which must have one reading.
pub(super) fn definition(text: &str) -> Option<Unit> {
    let [unit] = expand(&tokenize(text)?, Search::Exact)?.try_into().ok()?;
    Some(unit)
}

/// An amount is no part of a unit, but for those in `1/s` and `L/100km`.
fn has_numbers_only_in_rates(tokens: &[Token]) -> bool {
    tokens.iter().enumerate().all(|(position, token)| {
        match (token, &tokens[..position], &tokens[position + 1..]) {
            (Token::Number(number), [], [Token::Per, ..]) => number == "1",
            (Token::Number(number), [.., Token::Per], [Token::Word(_), ..]) => {
                number.parse::<u32>().is_ok()
            }
            (Token::Number(_), ..) => false,
            _ => true,
        }
    })
}

/// `W/m*K` is (W/m)*K by the rules of arithmetic, and is mostly written for W/(m*K).
fn multiplies_after_dividing(tokens: &[Token]) -> bool {
    let mut has_divided = false;
    let mut outer = Vec::new();
    for token in tokens {
        match token {
            Token::Times if has_divided => return true,
            Token::Per => has_divided = true,
            Token::Open => outer.push(std::mem::take(&mut has_divided)),
            Token::Close => has_divided = outer.pop().unwrap_or_default(),
            _ => {}
        }
    }
    false
}

/// Every combination of the terms' readings.
fn expand(mut tokens: &[Token], search: Search) -> Option<Vec<Unit>> {
    let terms = take_terms(&mut tokens, search)?;
    if !tokens.is_empty() {
        return None;
    }
    let mut products = vec![Unit::one()];
    for Term { readings, power } in terms {
        if products.len() * readings.len() > MAX_READINGS {
            return None;
        }
        products = products
            .iter()
            .flat_map(|product| readings.iter().map(move |unit| product.times(unit, power)))
            .collect();
    }
    Some(products)
}

/// Takes terms up to a closing parenthesis or the end. All that follows a slash is below the line, as in `J/kg K`.
fn take_terms(tokens: &mut &[Token], search: Search) -> Option<Vec<Term>> {
    let mut terms = Vec::new();
    let mut sign = 1;
    let mut awaits_term = true;
    loop {
        match tokens.first() {
            None | Some(Token::Close) => return (!awaits_term).then_some(terms),
            Some(operator @ (Token::Per | Token::Times)) => {
                if awaits_term && !(terms.is_empty() && *operator == Token::Per && sign == 1) {
                    return None;
                }
                if *operator == Token::Per {
                    sign = -1;
                }
                awaits_term = true;
                *tokens = &tokens[1..];
            }
            Some(_) => {
                terms.extend(take_power(tokens, sign, search)?);
                awaits_term = false;
            }
        }
    }
}

/// Takes a unit, a number or a group in parentheses, with the power that stands before or after it.
fn take_power(tokens: &mut &[Token], mut power: i32, search: Search) -> Option<Vec<Term>> {
    if take_keyword(tokens, &["square", "sq"]) {
        power *= 2;
    } else if take_keyword(tokens, &["cubic", "cu"]) {
        power *= 3;
    }
    let mut terms = match tokens.first()? {
        Token::Open => {
            *tokens = &tokens[1..];
            let terms = take_terms(tokens, search)?;
            *tokens = tokens.strip_prefix(&[Token::Close])?;
            terms
        }
        Token::Number(text) => {
            let number = parse_decimal(text).filter(|number| !number.is_zero())?;
            *tokens = &tokens[1..];
            vec![Term {
                readings: vec![Unit::number(text.clone(), number)],
                power: 1,
            }]
        }
        _ => vec![Term {
            readings: take_unit(tokens, search)?,
            power: 1,
        }],
    };
    if let [Token::Power(exponent), rest @ ..] = *tokens {
        power *= exponent;
        *tokens = rest;
    } else if take_keyword(tokens, &["squared"]) {
        power *= 2;
    } else if take_keyword(tokens, &["cubed"]) {
        power *= 3;
    }
    for term in &mut terms {
        term.power *= power;
        if term.power == 0 || term.power.abs() > MAX_POWER {
            return None;
        }
    }
    Some(terms)
}

fn take_keyword(tokens: &mut &[Token], keywords: &[&str]) -> bool {
    let [Token::Word(word), rest @ ..] = *tokens else {
        return false;
    };
    let is_keyword = keywords
        .iter()
        .any(|keyword| word.eq_ignore_ascii_case(keyword));
    if is_keyword {
        *tokens = rest;
    }
    is_keyword
}

/// Takes the longest run of words that names a unit, so that `light year` is not a product.
fn take_unit(tokens: &mut &[Token], search: Search) -> Option<Vec<Unit>> {
    let words = tokens.iter().map_while(|token| match token {
        Token::Word(word) => Some(word.as_str()),
        _ => None,
    });
    let words = Vec::from_iter(words.take(MAX_WORDS_IN_NAME));
    for count in (1..=words.len()).rev() {
        let readings = lookup::readings(&words[..count].join(" "), search);
        if !readings.is_empty() {
            *tokens = &tokens[count..];
            return Some(readings);
        }
    }
    None
}

fn tokenize(text: &str) -> Option<Vec<Token>> {
    let text = normalize(text);
    let is_in_word = |sign: char| sign.is_alphabetic() || "°%‰'\"".contains(sign);
    let mut tokens = Vec::new();
    let mut rest = text.as_str();
    while let Some(first) = rest.chars().next() {
        if is_in_word(first) {
            let word = take_while(&mut rest, is_in_word);
            tokens.push(if word.eq_ignore_ascii_case("per") {
                Token::Per
            } else {
                Token::Word(word.into())
            });
            // A number that touches a word is its power, as in `m2` and `s-1`.
            tokens.extend(take_integer(&mut rest).map(Token::Power));
            rest = rest.strip_prefix(['.', '-']).unwrap_or(rest);
        } else if first.is_ascii_digit() {
            tokens.push(Token::Number(take_number(&mut rest).into()));
        } else {
            rest = &rest[first.len_utf8()..];
            match first {
                '^' => tokens.push(Token::Power(take_integer(&mut rest)?)),
                '*' => tokens.push(Token::Times),
                '/' => tokens.push(Token::Per),
                '(' => tokens.push(Token::Open),
                ')' => tokens.push(Token::Close),
                '_' | '·' | '⋅' => {}
                _ if first.is_whitespace() => {}
                _ => return None,
            }
        }
    }
    Some(tokens)
}

/// Gives one spelling to signs that have several.
fn normalize(text: &str) -> String {
    const SPELLINGS: [(&str, &str); 19] = [
        ("**", "^"),
        ("×", "*"),
        ("−", "-"),
        ("⁻", "-"),
        ("¹", "1"),
        ("²", "2"),
        ("³", "3"),
        ("⁴", "4"),
        ("\u{b5}", "u"),
        ("\u{3bc}", "u"),
        ("\u{2126}", "Ω"),
        ("\u{212a}", "K"),
        ("\u{212b}", "Å"),
        ("℃", "°C"),
        ("℉", "°F"),
        ("º", "°"),
        ("° ", "°"),
        ("H2O", " water"),
        ("h2o", " water"),
    ];
    SPELLINGS
        .iter()
        .fold(text.into(), |text: String, (variant, usual)| {
            text.replace(variant, usual)
        })
}

fn take_while<'a>(rest: &mut &'a str, belongs: impl Fn(char) -> bool) -> &'a str {
    let (taken, after) = rest.split_at(rest.find(|sign| !belongs(sign)).unwrap_or(rest.len()));
    *rest = after;
    taken
}

fn take_integer(rest: &mut &str) -> Option<i32> {
    let sign = if rest.starts_with('-') { -1 } else { 1 };
    let mut after = rest.strip_prefix('-').unwrap_or(rest);
    let magnitude: u8 = take_while(&mut after, |sign| sign.is_ascii_digit())
        .parse()
        .ok()?;
    *rest = after;
    Some(sign * i32::from(magnitude))
}

fn take_number<'a>(rest: &mut &'a str) -> &'a str {
    let start = *rest;
    take_while(rest, |sign| sign.is_ascii_digit() || sign == '.');
    if let Some(mut exponent) = rest.strip_prefix('e')
        && take_integer(&mut exponent).is_some()
    {
        *rest = exponent;
    }
    &start[..start.len() - rest.len()]
}
