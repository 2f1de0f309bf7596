//! What `glob` and `grep` share.

use sandboxctl_policy::{Effect, Intent};
use sandboxctl_tools::tool::Output;
use sandboxd_proto::{
    Reason, Result,
    daemon::{Omissions, Omitted, Scope},
};
use serde_json::{Value, json};

use super::{path_intent, path_or_workdir, quote_name};

const MAX_EXAMPLES: usize = 5;
/// How many of the examples a note names.
const MAX_NAMED: usize = 2;
const MAX_NAMED_BYTES: usize = 80;

/// Suggests the most likely mistake in a glob that matched no file.
pub(super) fn glob_advice(scope: Option<&Scope>) -> &'static str {
    match scope {
        Some(Scope { glob, .. }) if glob.contains('[') => {
            r" Brackets pick one character; for a name that holds them, write \[ and \]."
        }
        Some(Scope { glob, .. }) if glob.contains(',') && !glob.contains('{') => {
            " Put alternatives in braces, as in *.{c,h}."
        }
        Some(Scope { glob, path, .. }) if glob.contains('/') && !path.is_empty() => {
            " The glob is relative to the path."
        }
        _ => "",
    }
}

pub(super) fn search_intent(pattern: &str, path: Option<&str>) -> Result<Intent> {
    let summary = match path {
        Some(path) => format!("{pattern} in {path}"),
        None => pattern.to_owned(),
    };
    Ok(Intent {
        summary,
        ..path_intent(Effect::Read, path_or_workdir(path))?
    })
}

/// One reason for which a search skips paths.
struct OmissionKind {
    /// The key under `omitted` in the result's data.
    key: &'static str,
    paths: Option<Omitted>,
    reason: &'static str,
    advice: &'static str,
}

/// Says what a search left out, in one note and in `data`. The note names paths only if the search found nothing.
pub(super) fn with_omissions(
    mut data: Value,
    omissions: Option<Omissions>,
    has_results: bool,
    output: &mut Output,
) -> Result<Value> {
    let all = omissions
        .ok_or_else(|| Reason::Unavailable.because("the sandbox did not finish the search"))?;
    let kinds = [
        OmissionKind {
            key: "ignored",
            paths: all.ignored,
            reason: "ignored",
            advice: "set include_ignored",
        },
        OmissionKind {
            key: "withheld",
            paths: all.withheld,
            reason: "withheld by a rule",
            advice: "",
        },
        OmissionKind {
            key: "binary",
            paths: all.binary,
            reason: "binary",
            advice: "",
        },
        OmissionKind {
            key: "links",
            paths: all.links,
            reason: "symlinked",
            advice: "give one as the path",
        },
        OmissionKind {
            key: "unreadable",
            paths: all.unreadable,
            reason: "unreadable",
            advice: "",
        },
        OmissionKind {
            key: "too_large",
            paths: all.too_large,
            reason: "too large",
            advice: "",
        },
        OmissionKind {
            key: "not_utf8",
            paths: all.not_utf8,
            reason: "not in UTF-8",
            advice: "use an ASCII pattern",
        },
        OmissionKind {
            key: "utf32",
            paths: all.utf32,
            reason: "in UTF-32",
            advice: "convert with iconv",
        },
    ];
    data["omitted"] = json!({});
    let mut phrases = Vec::new();
    for OmissionKind {
        key,
        paths,
        reason,
        advice,
    } in kinds
    {
        let Some(mut omitted) = paths else { continue };
        omitted.examples.truncate(MAX_EXAMPLES);
        let mut details = Vec::new();
        if !has_results {
            details.extend(name_examples(&omitted, key == "ignored"));
        }
        if !advice.is_empty() {
            details.push(advice.to_owned());
        }
        let mut phrase = format!("{} {reason}", omitted.count);
        if !details.is_empty() {
            phrase += &format!(" ({})", details.join("; "));
        }
        phrases.push(phrase);
        data["omitted"][key] = json!({"count": omitted.count, "examples": omitted.examples});
    }
    if !phrases.is_empty() {
        output.note(format!("[Not searched: {}]", phrases.join(", ")));
    }
    data["complete"] = phrases.is_empty().into();
    Ok(data)
}

/// Ignored files are many and seldom wanted, so for those `directories_only` is set.
fn name_examples(omitted: &Omitted, directories_only: bool) -> Option<String> {
    let mut named: Vec<_> = omitted
        .examples
        .iter()
        .filter(|path| path.len() <= MAX_NAMED_BYTES && (!directories_only || path.ends_with('/')))
        .take(MAX_NAMED)
        .map(|path| quote_name(path))
        .collect();
    if named.is_empty() {
        return None;
    }
    if omitted.count > named.len() as u64 {
        named.push("…".into());
    }
    Some(named.join(", "))
}
