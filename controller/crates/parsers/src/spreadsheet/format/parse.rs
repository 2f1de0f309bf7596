//! Splits a format code into sections and tokens.

use std::cmp::Ordering;

#[derive(Default)]
pub(super) struct Section {
    pub condition: Option<Condition>,
    pub tokens: Vec<Token>,
}

#[derive(Clone, PartialEq)]
pub(super) enum Token {
    Literal(String),
    /// Space that only serves alignment.
    Padding,
    /// A placeholder. Where the number has no digit for it, `0` shows a zero, `?` a space, and `#` nothing.
    Digit(char),
    Point,
    Comma,
    Percent,
    Slash,
    Exponent {
        letter: char,
        shows_plus: bool,
    },
    General,
    Text,
    /// A run of `y`, `m`, `d`, `h` or `s`, and its length.
    DatePart(char, usize),
    /// Hours, minutes or seconds that do not wrap around, as in `[h]`.
    Elapsed(char, usize),
    Meridiem {
        am: String,
        pm: String,
    },
}

impl Token {
    pub(super) fn is_date_or_time(&self) -> bool {
        matches!(
            self,
            Self::DatePart(..) | Self::Elapsed(..) | Self::Meridiem { .. }
        )
    }

    pub(super) fn is_digit(&self) -> bool {
        matches!(self, Self::Digit(_))
    }

    /// Writes what the token shows in a place where it has no special meaning.
    pub(super) fn write_literally(&self, shown: &mut String) {
        match self {
            Self::Literal(text) => shown.push_str(text),
            Self::Padding => shown.push(' '),
            Self::Digit(placeholder) => shown.push(*placeholder),
            Self::Point => shown.push('.'),
            Self::Comma => shown.push(','),
            Self::Percent => shown.push('%'),
            Self::Slash => shown.push('/'),
            _ => {}
        }
    }
}

/// A test such as `[>=100]`.
pub(super) struct Condition {
    accepted: &'static [Ordering],
    threshold: f64,
}

impl Condition {
    fn parse(text: &str) -> Option<Self> {
        let (operator, threshold) =
            text.split_at(text.find(|sign| !matches!(sign, '<' | '=' | '>'))?);
        let accepted: &[Ordering] = match operator {
            "<" => &[Ordering::Less],
            "<=" => &[Ordering::Less, Ordering::Equal],
            "=" => &[Ordering::Equal],
            ">=" => &[Ordering::Greater, Ordering::Equal],
            ">" => &[Ordering::Greater],
            "<>" => &[Ordering::Less, Ordering::Greater],
            _ => return None,
        };
        Some(Self {
            accepted,
            threshold: threshold.trim().parse().ok()?,
        })
    }

    pub(super) fn matches(&self, value: f64) -> bool {
        value
            .partial_cmp(&self.threshold)
            .is_some_and(|ordering| self.accepted.contains(&ordering))
    }

    pub(super) fn excludes_positives(&self) -> bool {
        self.threshold <= 0.0 && !self.accepted.contains(&Ordering::Greater)
    }

    pub(super) fn includes_all_positives(&self) -> bool {
        self.threshold <= 0.0 && self.accepted.contains(&Ordering::Greater)
    }
}

pub(super) fn sections(code: &str) -> Vec<Section> {
    let mut sections = Vec::new();
    let mut section = Section::default();
    let mut rest = code;
    while !rest.is_empty() {
        if let Some(after) = rest.strip_prefix(';') {
            sections.push(std::mem::take(&mut section));
            rest = after;
        } else if let Some(after) = rest.strip_prefix('[') {
            let (inside, after) = after.split_once(']').unwrap_or((after, ""));
            section.condition = section.condition.or_else(|| Condition::parse(inside));
            section.tokens.extend(bracketed_token(inside));
            rest = after;
        } else {
            section
                .tokens
                .extend(take_word(&mut rest).or_else(|| take_sign(&mut rest)));
        }
    }
    sections.push(section);
    sections
}

/// Colours, conditions and locales show nothing.
fn bracketed_token(inside: &str) -> Option<Token> {
    if let Some(currency) = inside.strip_prefix('$') {
        let (symbol, _locale) = currency.split_once('-').unwrap_or((currency, ""));
        return Some(Token::Literal(symbol.into()));
    }
    let inside = inside.to_ascii_lowercase();
    let letter = inside.chars().next()?;
    let is_elapsed =
        matches!(letter, 'h' | 'm' | 's') && inside.chars().all(|other| other == letter);
    is_elapsed.then_some(Token::Elapsed(letter, inside.len()))
}

/// Takes a token of several characters, if `rest` starts with one.
fn take_word(rest: &mut &str) -> Option<Token> {
    const WORDS: [&str; 9] = [
        "general",
        "g/通用格式",
        "am/pm",
        "a/p",
        "上午/下午",
        "e+",
        "e-",
        "aaaa",
        "aaa",
    ];
    let starts_with = |word: &&str| {
        rest.get(..word.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(word))
    };
    let word = WORDS.into_iter().find(starts_with)?;
    let (written, after) = rest.split_at(word.len());
    // Without a digit after it, `e-` is a year and a hyphen.
    if word.starts_with('e') && !after.starts_with(['0', '#', '?']) {
        return None;
    }
    *rest = after;
    Some(match word {
        "general" | "g/通用格式" => Token::General,
        "e+" | "e-" => Token::Exponent {
            letter: written.chars().next()?,
            shows_plus: word == "e+",
        },
        "aaaa" | "aaa" => Token::DatePart('d', word.len()),
        "am/pm" => Token::Meridiem {
            am: "AM".into(),
            pm: "PM".into(),
        },
        _ => {
            let (am, pm) = written.split_once('/')?;
            Token::Meridiem {
                am: am.into(),
                pm: pm.into(),
            }
        }
    })
}

/// Takes the next character, with those that belong to it. Some of them show nothing.
fn take_sign(rest: &mut &str) -> Option<Token> {
    let sign = take_character(rest)?;
    Some(match sign.to_ascii_lowercase() {
        '"' => {
            let (text, after) = rest.split_once('"').unwrap_or((rest, ""));
            *rest = after;
            Token::Literal(text.into())
        }
        '\\' => Token::Literal(take_character(rest)?.into()),
        '_' => take_character(rest).map(|_| Token::Padding)?,
        // The next character fills the column's width, which a table in text does not have.
        '*' => take_character(rest).and(None)?,
        '0' | '#' | '?' => Token::Digit(sign),
        '.' => Token::Point,
        ',' => Token::Comma,
        '%' => Token::Percent,
        '/' => Token::Slash,
        '@' => Token::Text,
        letter @ ('y' | 'm' | 'd' | 'h' | 's' | 'e' | 'g') => {
            let after = rest.trim_start_matches([letter, letter.to_ascii_uppercase()]);
            let length = 1 + rest.len() - after.len();
            *rest = after;
            match letter {
                // `g` is the name of an era and `e` the year within it. The common year stands for both.
                'g' => return None,
                'e' => Token::DatePart('y', 4),
                _ => Token::DatePart(letter, length),
            }
        }
        _ => Token::Literal(sign.into()),
    })
}

fn take_character(rest: &mut &str) -> Option<char> {
    let mut characters = rest.chars();
    let first = characters.next();
    *rest = characters.as_str();
    first
}
