//! Excel's number formats, such as `#,##0.00;(#,##0.00)` or `d mmm yyyy`.
//!
//! A format has up to four sections: for positive numbers, negative numbers, zero and text. [`parse`] turns each into
//! tokens, and [`number`] or [`date`] fills those in. Whatever depends on the reader's locale is shown in English, with a
//! decimal point and with dates as year-month-day.

mod date;
mod number;
mod parse;

pub(super) use self::date::DateSystem;
use self::parse::{Section, Token};

pub(super) struct NumberFormat {
    number_sections: Vec<Section>,
    text_section: Option<Section>,
}

impl NumberFormat {
    pub(super) fn parse(code: &str) -> Self {
        let mut number_sections = parse::sections(if code.is_empty() { "General" } else { code });
        number_sections.truncate(4);
        let has_four = number_sections.len() == 4;
        let text_section =
            number_sections.pop_if(|last| has_four || last.tokens.contains(&Token::Text));
        Self {
            number_sections,
            text_section,
        }
    }

    pub(super) fn show_text(&self, text: &str) -> String {
        let Some(section) = &self.text_section else {
            return text.into();
        };
        let mut shown = String::new();
        for token in &section.tokens {
            match token {
                Token::Text | Token::General => shown.push_str(text),
                Token::Padding => {}
                other => other.write_literally(&mut shown),
            }
        }
        shown
    }

    pub(super) fn show_number(&self, value: f64, date_system: DateSystem) -> String {
        if !value.is_finite() {
            return "#NUM!".into();
        }
        let shown = self
            .section_for(value)
            .and_then(|(section, is_for_negatives)| {
                if section.tokens.iter().any(Token::is_date_or_time) {
                    return date::show(
                        &section.tokens,
                        if is_for_negatives { value.abs() } else { value },
                        date_system,
                    );
                }
                Some(number::show(
                    &section.tokens,
                    value.abs(),
                    value < 0.0 && !is_for_negatives,
                ))
            });
        // Where Excel has no way to show a number it fills the cell with `#`. The number itself is of more use.
        shown.map_or_else(|| number::general(value), |text| text.trim().into())
    }

    /// Returns the section for `value`, and whether it is only for negative numbers. Such a section writes its own sign,
    /// if any.
    fn section_for(&self, value: f64) -> Option<(&Section, bool)> {
        let count = self.number_sections.len();
        for (position, section) in self.number_sections.iter().enumerate() {
            let (matches, is_for_negatives) = match (&section.condition, position) {
                (Some(condition), _) => (condition.matches(value), condition.excludes_positives()),
                (None, 0) => (
                    count == 1 || value > 0.0 || (count == 2 && value == 0.0),
                    false,
                ),
                (None, 1) if count == 3 => (value < 0.0, true),
                (None, 1) => {
                    let first = self.number_sections[0].condition.as_ref();
                    (
                        true,
                        first.is_none_or(parse::Condition::includes_all_positives),
                    )
                }
                (None, _) => (true, false),
            };
            if matches {
                return Some((section, is_for_negatives));
            }
        }
        None
    }
}

/// The formats that a workbook may use without defining them.
pub(super) fn builtin_code(id: u32) -> &'static str {
    match id {
        1 | 59 => "0",
        2 | 60 => "0.00",
        3 | 61 => "#,##0",
        4 | 62 => "#,##0.00",
        // 5 to 8, 42 and 44 add the reader's own currency sign, which the file does not name.
        5 | 6 | 37 | 38 => "#,##0;(#,##0)",
        7 | 8 | 39 | 40 => "#,##0.00;(#,##0.00)",
        9 | 67 => "0%",
        10 | 68 => "0.00%",
        11 => "0.00E+00",
        12 | 69 => "# ?/?",
        13 | 70 => "# ??/??",
        14 | 27..=31 | 36 | 50..=54 | 57 | 58 | 71..=74 | 81 => "yyyy-mm-dd",
        15 => "d-mmm-yy",
        16 => "d-mmm",
        17 => "mmm-yy",
        18 => "h:mm AM/PM",
        19 => "h:mm:ss AM/PM",
        20 | 32 | 75 => "h:mm",
        21 | 33 | 76 => "h:mm:ss",
        // 34, 35, 55 and 56 are dates in some East Asian locales, and times in others.
        22 | 34 | 35 | 55 | 56 | 77 => "yyyy-mm-dd h:mm",
        41 | 42 => "#,##0;(#,##0);-",
        43 | 44 => "#,##0.00;(#,##0.00);-",
        45 | 78 => "mm:ss",
        46 | 79 => "[h]:mm:ss",
        47 | 80 => "mm:ss.0",
        48 => "##0.0E+0",
        _ => "General",
    }
}

#[cfg(test)]
mod tests;
