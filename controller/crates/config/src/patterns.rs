//! Names, and the patterns that match them.

use super::PROVIDER_SEPARATOR;

/// Whether every model API accepts this as the name of a tool. Such a name is also safe as a file name.
pub fn is_valid_tool_name(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

/// Whether this is `OWNER/NAME` with `*` in it as needed, or `*` alone. `**` may stand only at the end.
pub fn is_repository_pattern(pattern: &str) -> bool {
    if pattern == "*" || pattern == "**" {
        return true;
    }
    let is_segment = |segment: &str| {
        !segment.is_empty()
            && segment
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_.*".contains(&byte))
    };
    let has_inner_double_star = pattern.trim_end_matches("**").contains("**");
    pattern.contains('/') && pattern.split('/').all(is_segment) && !has_inner_double_star
}

/// Whether `text` consists of these parts in order, with anything between them. The parts are a pattern split at each `*`.
pub fn matches_wildcard<'a>(parts: impl Iterator<Item = &'a str>, text: &str) -> bool {
    let mut parts = parts.peekable();
    let Some(mut rest) = text.strip_prefix(parts.next().unwrap_or_default()) else {
        return false;
    };
    while let Some(part) = parts.next() {
        let is_last = parts.peek().is_none();
        if is_last {
            return rest.ends_with(part);
        }
        let Some(start) = rest.find(part) else {
            return false;
        };
        rest = &rest[start + part.len()..];
    }
    rest.is_empty()
}

/// Whether a pattern, which may hold `*`, matches `tool`. A pattern that matches a provider matches all of its tools.
pub fn matches_tool(pattern: &str, tool: &str) -> bool {
    if matches_wildcard(pattern.split('*'), tool) {
        return true;
    }
    match tool.split_once(PROVIDER_SEPARATOR) {
        Some((provider, _)) => matches_wildcard(pattern.split('*'), provider),
        None => false,
    }
}

/// The choice for which `wrong` is most likely a typo, if any is close enough.
pub fn closest<'a>(wrong: &str, choices: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    const MIN_SIMILARITY: f64 = 0.85;
    const MAX_COMPARED_BYTES: usize = 100;

    let wrong = wrong[..wrong.floor_char_boundary(MAX_COMPARED_BYTES)].to_lowercase();
    let mut best = None;
    let mut best_similarity = 0.0;
    for choice in choices {
        let similarity = strsim::jaro_winkler(&wrong, choice);
        if similarity > MIN_SIMILARITY && similarity >= best_similarity {
            best = Some(choice);
            best_similarity = similarity;
        }
    }
    best
}
