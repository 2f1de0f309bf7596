//! What the protected files of a mounted folder add to a ruling. No mode and no allow rule lifts it.

use sandboxd_proto::host_files::Protection;

use super::{Decision, Effect, Intent, Places, Ruling, Subject};

pub(super) fn tighten(ruling: Ruling, intent: &Intent, places: &Places) -> Ruling {
    let (Some(rules), Subject::Path(given, resolved)) = (&places.mount_rules, &intent.subject)
    else {
        return ruling;
    };
    let path = places.real(given, resolved);
    let Ok(relative) = path.strip_prefix(&places.workspace) else {
        return ruling;
    };
    let shown = relative.display();
    let is_edit = intent.effect == Effect::Edit;
    let (decision, why) = match rules.protection(relative) {
        _ if ruling.decision == Decision::Deny => return ruling,
        Some(Protection::Withheld) => {
            let why = Protection::Withheld.describe();
            (
                Decision::Deny,
                format!("{shown} {why}; an operator can create a sandbox with `--share {shown}`"),
            )
        }
        Some(Protection::Git) if is_edit => (
            Decision::Deny,
            format!("{shown} {}", Protection::Git.describe()),
        ),
        _ if is_edit && rules.needs_approval(relative) => (
            Decision::Ask,
            format!("{shown} {}", Protection::Settings.describe()),
        ),
        _ => return ruling,
    };
    Ruling {
        decision,
        rules: vec!["mounted folder".into()],
        narrowest: Err(why.clone()),
        why,
    }
}
