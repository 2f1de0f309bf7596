//! The changes that an update makes to a sandbox's rules.

use sandboxctl_config::{Origins, PROVIDER_SEPARATOR, Permissions, matches_tool};
use sandboxctl_host::principal::{Principal, Role};
use sandboxctl_policy::{Decision, Policy};
use sandboxctl_sandbox::Spec;
use sandboxd_proto::{Reason, Result, controller::UpdateRequest};

pub(super) struct RuleChanges {
    added: Permissions,
    removed: Vec<String>,
}

impl RuleChanges {
    /// Fails unless the principal may make the changes, and all of them are valid.
    pub(super) fn requested(
        principal: &Principal,
        request: &UpdateRequest,
        spec: &Spec,
    ) -> Result<Self> {
        let changes = Self {
            added: Permissions {
                allow: request.allow_rules.clone(),
                ask: request.ask_rules.clone(),
                deny: request.deny_rules.clone(),
                ..Permissions::default()
            },
            removed: request.remove_rules.clone(),
        };
        if changes.is_empty() {
            return Ok(changes);
        }
        principal.require_role(Role::Operator, "change the rules")?;
        Policy::parse(changes.added.clone(), &Origins::default(), &|pattern| {
            may_name_tool(spec, pattern)
        })?;
        if let Some(rule) = changes
            .removed
            .iter()
            .find(|rule| !spec.has_added_rule(rule))
        {
            return Err(Reason::NotFound
                .because(format!("no update or approval has added the rule {rule:?}"))
                .hint("copy the rule from `sandboxctl inspect`; to remove one of the profile's, edit the profile and add --reload"));
        }
        Ok(changes)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.removed.is_empty() && self.additions().iter().all(|(_, rules)| rules.is_empty())
    }

    /// One line for the history.
    pub(super) fn summary(&self) -> String {
        let mut parts = Vec::from_iter(self.removed.iter().map(|rule| format!("remove {rule}")));
        for (decision, rules) in self.additions() {
            parts.extend(
                rules
                    .iter()
                    .map(|rule| format!("{} {rule}", decision.name())),
            );
        }
        parts.join(", ")
    }

    pub(super) fn apply(&self, spec: &mut Spec) {
        for rule in &self.removed {
            spec.remove_added_rule(rule);
        }
        for (decision, rules) in self.additions() {
            spec.add_rules(decision, rules);
        }
    }

    fn additions(&self) -> [(Decision, &[String]); 3] {
        let added = &self.added;
        [
            (Decision::Allow, &added.allow),
            (Decision::Ask, &added.ask),
            (Decision::Deny, &added.deny),
        ]
    }
}

/// Whether a rule's tool name can match one of the sandbox's declared tools, or a tool of one of its providers.
fn may_name_tool(spec: &Spec, pattern: &str) -> bool {
    let provider = pattern
        .split_once(PROVIDER_SEPARATOR)
        .map(|(provider, _)| provider);
    let mut declared = spec.tools.options.tools.iter();
    declared.any(|name| {
        matches_tool(pattern, name) || provider.is_some_and(|provider| matches_tool(provider, name))
    })
}
