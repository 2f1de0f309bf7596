//! Restricts calls on the protected files of a mounted directory. No mode or allow rule lifts these restrictions.

use sandboxd_proto::host_files::Protection;

use crate::{Decision, Effect, Intent, Ruling, SandboxPaths, Subject};

/// Replaces `ruling` with an ask or a denial if the call touches a protected file. A denial is never replaced.
pub(crate) fn tighten(ruling: Ruling, intent: &Intent, sandbox_paths: &SandboxPaths) -> Ruling {
    if ruling.decision == Decision::Deny {
        return ruling;
    }
    protection_ruling(intent, sandbox_paths).unwrap_or(ruling)
}

fn protection_ruling(intent: &Intent, sandbox_paths: &SandboxPaths) -> Option<Ruling> {
    let rules = sandbox_paths.mount_rules.as_ref()?;
    let Subject::Path(given, resolved) = &intent.subject else {
        return None;
    };
    let path = sandbox_paths.effective_path(given, resolved);
    let relative = path.strip_prefix(&sandbox_paths.workspace).ok()?;
    let name = relative.display();
    let is_edit = intent.effect == Effect::Edit;

    match rules.protection(relative) {
        Some(Protection::Withheld) => {
            let why = format!(
                "{name} {}; an operator can create a sandbox with `--share {name}`",
                Protection::Withheld.describe()
            );
            Some(restriction(Decision::Deny, why))
        }
        Some(Protection::Git) if is_edit => {
            let why = format!("{name} {}", Protection::Git.describe());
            Some(restriction(Decision::Deny, why))
        }
        _ if is_edit && rules.needs_approval(relative) => {
            let why = format!("{name} {}", Protection::Settings.describe());
            Some(restriction(Decision::Ask, why))
        }
        _ => None,
    }
}

fn restriction(decision: Decision, why: String) -> Ruling {
    Ruling {
        decision,
        rules: vec!["mounted directory".into()],
        ..Ruling::denial(why)
    }
}
