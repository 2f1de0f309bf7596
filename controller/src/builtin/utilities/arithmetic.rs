//! fend, made to read an expression as people do. By itself it takes `sin(1)^2` for `sin(1^2)`, and rounds through a float.

use num_bigint::BigInt;

pub(super) const APPROXIMATE: &str = "approx. ";
const FUNCTIONS: &str =
    "abs acos acosh asin asinh atan atanh cbrt ceil cos cosh exp floor ln log10 log2 round sin sinh sqrt tan tanh";

pub(super) fn evaluate(expression: &str) -> Result<String, String> {
    Ok(fend_core::evaluate(&with_calls_closed(expression)?, &mut fend_core::Context::new())?.get_main_result().into())
}

fn is_function(word: &str) -> bool {
    FUNCTIONS.split(' ').any(|name| name == word)
}

/// Puts each call of a function in brackets, and for one that rounds, its value.
fn with_calls_closed(expression: &str) -> Result<String, String> {
    let word = regex::Regex::new(r"([a-z][a-z0-9]*)\s*(\(?)").map_err(|error| error.to_string())?;
    if let Some(bare) = word.captures_iter(expression).find(|found| is_function(&found[1]) && found[2].is_empty()) {
        return Err(format!("{} needs brackets around what it takes", &bare[1]));
    }
    // For each bracket that is open: where its function, if any, starts, and where the bracket is.
    let (mut text, mut open) = (String::new(), Vec::new());
    for sign in expression.chars() {
        if sign == '(' {
            let before = text.trim_end();
            let word = before[before.trim_end_matches(|sign: char| sign.is_ascii_alphanumeric()).len()..]
                .trim_start_matches(|sign: char| sign.is_ascii_digit());
            open.push((is_function(word).then(|| before.len() - word.len()), text.len()));
        }
        text.push(sign);
        if sign == ')'
            && let Some((Some(start), bracket)) = open.pop()
        {
            let (name, argument) = (text[start..bracket].trim(), &text[bracket..]);
            let call = if ["floor", "ceil", "round"].contains(&name) {
                rounded(name, argument)?.to_string()
            } else {
                format!("{name}{argument}")
            };
            text.replace_range(start.., &format!("({call})"));
        }
    }
    Ok(text)
}

/// Halves round away from zero.
fn rounded(how: &str, argument: &str) -> Result<BigInt, String> {
    let value = fend_core::evaluate(&format!("{argument} to fraction"), &mut fend_core::Context::new())?;
    let fraction = value.get_main_result().trim_start_matches(APPROXIMATE);
    let (above, below) = fraction.split_once('/').unwrap_or((fraction, "1"));
    let (above, below): (BigInt, BigInt) =
        above.parse().ok().zip(below.parse().ok()).ok_or(format!("{how} takes a plain number"))?;
    let (whole, rest) = (&above / &below, &above % &below);
    let step = i8::from(rest > BigInt::ZERO) - i8::from(rest < BigInt::ZERO);
    // An approximation is good to 13 digits. In halves of `below`, this is how far it is from where the result changes.
    let twice: BigInt = &rest * 2 * step;
    let margin =
        if how == "round" { (&twice - &below).max(&below - &twice) } else { (&below * 2u8 - &twice).min(twice) };
    if value.get_main_result().starts_with(APPROXIMATE)
        && margin * 10_u64.pow(13) <= (&above * step).max(below.clone()) * 2
    {
        return Err(format!("what {how} is given is approximate, and so near an edge that it could go either way"));
    }
    Ok(whole
        + match how {
            "floor" => step.min(0),
            "ceil" => step.max(0),
            _ if rest * 2 * step >= below => step,
            _ => 0,
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_agrees_with_whole_number_division() {
        let mut random = sandboxd_fuzz::Random(1);
        for _ in 0..300 {
            let scale = 10_i128.pow(random.below(28) as u32);
            let (above, below) = ((random.below(2001) as i128 - 1000) * scale + 1, random.below(40) as i128 + 1);
            let nearest = (2 * above.abs() + below) / (2 * below) * above.signum();
            for (how, value) in
                [("floor", above.div_euclid(below)), ("ceil", -(-above).div_euclid(below)), ("round", nearest)]
            {
                assert_eq!(
                    evaluate(&format!("{how} ({above} / {below})")),
                    Ok(value.to_string()),
                    "{how}({above} / {below})"
                );
            }
        }
    }
}
