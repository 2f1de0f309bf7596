//! What `glob` and `grep` share.

use sandboxctl_policy::{Effect, Intent};
use sandboxctl_tools::tool::{Output, count};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Omissions, Omitted, Scope},
};
use serde_json::{Value, json};

use super::{path_intent, path_or_workdir, quote_name};

const MAX_EXAMPLES: usize = 5;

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

/// Says what a search left out, in the text and in `data`.
pub(super) fn with_omissions(
    mut data: Value,
    omissions: Option<Omissions>,
    output: &mut Output,
) -> Result<Value> {
    let all = omissions
        .ok_or_else(|| Reason::Unavailable.because("the sandbox did not finish the search"))?;
    let kinds = [
        OmissionKind {
            key: "ignored",
            paths: all.ignored,
            reason: "hidden by ignore rules",
            advice: "; set include_ignored to true, or name the path",
        },
        OmissionKind {
            key: "withheld",
            paths: all.withheld,
            reason: "withheld by a permission rule",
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
            reason: "symbolic links",
            advice: "; name one as the path to follow it",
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
            reason: "with too much to hold in memory at once",
            advice: "",
        },
        OmissionKind {
            key: "not_utf8",
            paths: all.not_utf8,
            reason: "not in UTF-8, where only an ASCII pattern can match",
            advice: "",
        },
    ];
    data["omitted"] = json!({});
    for OmissionKind {
        key,
        paths,
        reason,
        advice,
    } in kinds
    {
        let Some(mut omitted) = paths else { continue };
        omitted.examples.truncate(MAX_EXAMPLES);
        // Ignored files are many and seldom wanted. Ignored directories say more.
        let named: Vec<_> = omitted
            .examples
            .iter()
            .filter(|path| key != "ignored" || path.ends_with('/'))
            .map(|path| quote_name(path))
            .collect();
        let more = if omitted.count > named.len() as u64 {
            ", …"
        } else {
            ""
        };
        let named = if named.is_empty() {
            String::new()
        } else {
            format!(" ({}{more})", named.join(", "))
        };
        output.note(format!(
            "[Not searched: {}, {reason}{named}{advice}]",
            count(omitted.count, "path", "paths")
        ));
        data["omitted"][key] = json!({"count": omitted.count, "examples": omitted.examples});
    }
    data["complete"] = (data["omitted"] == json!({})).into();
    Ok(data)
}
