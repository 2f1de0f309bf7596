//! What `glob` and `grep` share.

use sandboxctl_policy::{Effect, Intent};
use sandboxctl_tools::tool::{Output, count};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Omissions, Scope},
};
use serde_json::{Value, json};

use super::{listed, on_path, or_here};

/// For a glob that picked nothing, the slip that it most likely holds.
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

pub(super) fn search_of(pattern: &str, path: &Option<String>) -> Result<Intent> {
    let summary = path
        .as_ref()
        .map_or_else(|| pattern.to_owned(), |path| format!("{pattern} in {path}"));
    Ok(Intent {
        summary,
        ..on_path(Effect::Read, or_here(path))?
    })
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
        (
            "ignored",
            all.ignored,
            "hidden by ignore rules",
            "; set include_ignored to true, or name the path",
        ),
        (
            "withheld",
            all.withheld,
            "withheld by a permission rule",
            "",
        ),
        ("binary", all.binary, "binary", ""),
        (
            "links",
            all.links,
            "symbolic links",
            "; name one as the path to follow it",
        ),
        ("unreadable", all.unreadable, "unreadable", ""),
        (
            "too_large",
            all.too_large,
            "with too much to hold in memory at once",
            "",
        ),
        (
            "not_utf8",
            all.not_utf8,
            "not in UTF-8, where only an ASCII pattern can match",
            "",
        ),
    ];
    data["omitted"] = json!({});
    for (key, omitted, why, advice) in kinds {
        let Some(mut omitted) = omitted else { continue };
        omitted.examples.truncate(5);
        // Ignored files are many and seldom wanted. Ignored folders say more.
        let named: Vec<_> = omitted
            .examples
            .iter()
            .filter(|path| key != "ignored" || path.ends_with('/'))
            .map(|path| listed(path))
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
            "[Not searched: {}, {why}{named}{advice}]",
            count(omitted.count, "path", "paths")
        ));
        data["omitted"][key] = json!({"count": omitted.count, "examples": omitted.examples});
    }
    data["complete"] = (data["omitted"] == json!({})).into();
    Ok(data)
}
