//! Brings a sandbox in line with its profile as the configuration has it now. Its files and processes stay.

use std::{collections::BTreeSet, sync::Arc};

use sandboxctl_config as config;
use sandboxctl_config::{Options, Origins, Profile};
use sandboxctl_host::{lock, principal::Principal};
use sandboxd_proto::{
    Reason, Result,
    controller::{CreateRequest, Reloaded},
};
use serde_json::{Value, json};

use crate::{
    Sandbox, Sandboxes, SetupError, Spec,
    fixed_settings::FixedSettings,
    provenance::{Overrides, Provenance},
    request::SandboxRequest,
    rights, spec,
};

/// Refuses a spec whose tools cannot work.
type ValidateTools<'a> = &'a (dyn Fn(Spec, &Origins) -> Result<()> + Sync);

impl Sandboxes {
    /// Replaces the sandbox's rights and tools at once. If the profile is not valid, nothing changes.
    ///
    /// `created_with` stands in for the creation options of a sandbox that did not record them.
    pub fn reload(
        &self,
        principal: &Principal,
        sandbox: &Sandbox,
        created_with: Option<&CreateRequest>,
        validate_tools: ValidateTools<'_>,
    ) -> Result<Reloaded> {
        let _updating = lock(&sandbox.locks.update);
        let old = sandbox.current_spec();
        let mut profile = config::load(&self.host.home.config, &old.profile)?;
        if let Some(settings) = &mut profile.sandbox {
            // An engine that was installed since must not make the sandbox's backend look outdated.
            settings.lacks_engine =
                old.machine.backend.name() == config::BackendName::DEFAULT.as_str();
        }
        let request = CreateRequest {
            profile: Some(old.profile.clone()),
            ..created_with.cloned().unwrap_or_default()
        };
        rights::check(principal, &request, &profile)?;

        let overrides = overrides_of(sandbox, &old, created_with, &profile);
        // The options are added afterwards, so a host that was removed and then allowed again stays allowed.
        if let Some(network) = &mut profile.network {
            network.remove_hosts(&overrides.removed_hosts);
        }
        // Each override was authorized just above, or when it was recorded.
        let owner = Principal {
            team: Some(sandbox.team().into()),
            ..Principal::controller()
        };
        let merged = SandboxRequest::new(
            &owner,
            overrides.to_request(&old.profile),
            profile,
            &*self.host.tool_validator,
        )?;
        check_same_kind(sandbox, &old, &merged)?;

        let requested = FixedSettings::requested(&merged);
        let fixed = old
            .provenance
            .fixed
            .clone()
            .unwrap_or_else(|| FixedSettings::inferred(sandbox, &requested));
        let mut needs_new_sandbox = fixed.differences(&requested);
        let mut new = with_rights_of(&old, merged.spec.clone());
        new.provenance.overrides = Default::default();
        for (decision, rules) in overrides.rules() {
            new.add_rules(decision, rules);
        }
        new.provenance = Provenance {
            overrides,
            fixed: Some(fixed),
            ..old.provenance
        };
        // The desktop's DISPLAY is among the variables that the daemon starts with.
        if new.tools.options.computer && !new.machine.env.contains_key("DISPLAY") {
            new.tools.options.computer = false;
            needs_new_sandbox.push("computer".into());
        }
        validate_tools(new.clone(), &merged.machine.origins)?;
        merged.check_secrets(&new, &self.host)?;

        let changed = changed_settings(&old, &new);
        if changed.iter().any(|setting| shapes_tools(setting)) {
            new.provenance.tools_revision += 1;
        }
        let mut notes = Vec::new();
        if let Some(note) = describe_overrides(&new, &merged.spec.tools.options) {
            notes.push(note);
        }
        if old.provenance.fixed.is_none()
            && let Some(note) = describe_dropped_grants(&old, &new)
        {
            notes.push(note);
        }
        if changed.is_empty() {
            self.store.set_spec(&sandbox.id, &spec::encode(&new)?)?;
            lock(&sandbox.settings).spec = new;
        } else {
            self.apply_spec(
                principal,
                sandbox,
                &format!("reload {}", changed.join(", ")),
                new,
            )?;
        }
        Ok(Reloaded {
            changed,
            needs_new_sandbox,
            notes,
        })
    }
}

impl Sandbox {
    /// The part of a reload that waits for the daemon. The new rights already hold, so a failure is only a note.
    pub async fn finish_reload(self: &Arc<Self>, reloaded: &mut Reloaded) {
        let has_changed = |options: &[&str]| {
            reloaded
                .changed
                .iter()
                .any(|setting| options.contains(&setting.split('.').next().unwrap_or_default()))
        };
        let network_changed = has_changed(&["network"]);
        let needs_programs = has_changed(&["lsp", "documents", "tools", "computer"]);
        if network_changed && let Err(failure) = self.refresh_gateway().await {
            reloaded.notes.push(format!(
                "Commands still get the old proxy variables: {}.",
                failure.message
            ));
        }
        let takes_calls = self.refuse_if_paused().is_ok() && !self.lease_has_ended();
        if needs_programs
            && takes_calls
            && let Err(SetupError { failure, .. }) =
                self.host.tool_validator.check_requirements(self).await
        {
            let hint = failure
                .hint
                .map(|hint| format!(": {hint}"))
                .unwrap_or_default();
            reloaded.notes.push(format!(
                "A tool of the profile cannot work, as {}{hint}.",
                failure.message
            ));
        }
    }

    pub(crate) async fn refresh_gateway(self: &Arc<Self>) -> Result<()> {
        match self.running_daemon().await? {
            Some(daemon) => self.open_gateway(&daemon).await,
            None => Ok(()),
        }
    }
}

/// The recorded overrides, or for a sandbox that recorded none, those that its spec implies.
fn overrides_of(
    sandbox: &Sandbox,
    spec: &Spec,
    created_with: Option<&CreateRequest>,
    profile: &Profile,
) -> Overrides {
    let recorded = spec.provenance.overrides.clone();
    if spec.provenance.fixed.is_some() {
        return recorded;
    }
    let mut overrides = created_with
        .map(Overrides::from_request)
        .unwrap_or_default();
    overrides.allow_hosts.extend(recorded.allow_hosts);
    overrides.allow_rules = recorded.allow_rules;
    overrides.ask_rules = recorded.ask_rules;
    overrides.deny_rules = recorded.deny_rules;
    // `options.mode` is the mode that the profile had, so any other came from an operator.
    if recorded.mode.is_some() || spec.permissions.mode != spec.tools.options.mode {
        overrides.mode = Some(spec.permissions.mode.to_string());
    }
    if profile
        .sandbox
        .as_ref()
        .is_some_and(|settings| settings.image.is_none())
    {
        overrides.image = sandbox.image();
    }
    overrides
}

/// A profile that has gained or lost its sandbox has other tools altogether, so none of it can be applied.
fn check_same_kind(sandbox: &Sandbox, old: &Spec, merged: &SandboxRequest) -> Result<()> {
    let has_workspace = old.has_files() && !old.tools.options.no_workspace;
    let wants_workspace = !merged.spec.tools.options.no_workspace;
    let setting = if has_workspace != wants_workspace {
        "sandbox"
    } else if merged.backend.is_some() && !old.has_files() {
        "code_mode"
    } else {
        return Ok(());
    };
    let failure = Reason::Setup
        .because(format!(
            "`{setting}` has changed in the profile {}, and that needs a new sandbox",
            old.profile
        ))
        .hint(format!(
            "change it back, or copy out what you need and run `sandboxctl rm {}`",
            sandbox.name
        ));
    Err(merged.machine.blame(setting, failure))
}

/// The machine of `old`, with the rules, the network and the tools of `profile`.
fn with_rights_of(old: &Spec, profile: Spec) -> Spec {
    let mut spec = old.clone();
    spec.permissions = profile.permissions;
    spec.users = profile.users;
    spec.network = profile.network;
    spec.network.cluster = old.network.cluster;
    spec.tools = profile.tools;
    spec.tools.options.memory_scope = old.tools.options.memory_scope.clone();
    spec
}

/// The keys of the profile whose values differ, in order.
fn changed_settings(old: &Spec, new: &Spec) -> Vec<String> {
    let tools = |spec: &Spec| json!({"git": spec.tools.git, "web": spec.tools.web, "lsp": spec.tools.lsp, "users": spec.users});
    let mut changed = changed_keys(
        "permissions.",
        &json!(old.permissions),
        &json!(new.permissions),
    );
    changed.extend(changed_keys(
        "network.",
        &json!(old.network),
        &json!(new.network),
    ));
    changed.extend(changed_keys("", &tools(old), &tools(new)));
    for option in changed_keys("", &json!(old.tools.options), &json!(new.tools.options)) {
        // These three options are derived, and are no keys of a profile.
        match option.as_str() {
            "mode" | "team" => {}
            "browser" => {
                changed.insert("tools".into());
            }
            _ => {
                changed.insert(option);
            }
        }
    }
    changed.into_iter().collect()
}

/// `old` and `new` are objects with the same keys.
fn changed_keys(prefix: &str, old: &Value, new: &Value) -> BTreeSet<String> {
    let entries = new.as_object().into_iter().flatten();
    entries
        .filter(|(key, value)| old[key.as_str()] != **value)
        .map(|(key, _)| format!("{prefix}{key}"))
        .collect()
}

/// Rules, users, hosts and routes are looked up at each use. A catalog holds on to all other settings.
fn shapes_tools(setting: &str) -> bool {
    !setting.starts_with("permissions.")
        && !["network.allow", "network.ask", "network.routes", "users"].contains(&setting)
}

/// Names the rights that do not follow the profile.
fn describe_overrides(spec: &Spec, profile: &Options) -> Option<String> {
    let overrides = &spec.provenance.overrides;
    let mut kept = Vec::new();
    if spec.permissions.mode != profile.mode {
        kept.push(format!("mode {}", spec.permissions.mode));
    }
    for host in &overrides.allow_hosts {
        kept.push(format!("host {host}"));
    }
    for host in &overrides.allow_private {
        kept.push(format!("private host {host}"));
    }
    for host in &overrides.removed_hosts {
        if !spec.network.listed_hosts().any(|listed| host.names(listed)) {
            kept.push(format!("removed host {host}"));
        }
    }
    for (decision, rules) in overrides.rules() {
        for rule in rules {
            kept.push(format!("{} rule {rule}", decision.name()));
        }
    }
    if kept.is_empty() {
        return None;
    }
    Some(format!(
        "Options and approvals still override the profile: {}.",
        kept.join(", ")
    ))
}

/// Where options were not recorded, what they granted looks like something that the profile has since lost.
fn describe_dropped_grants(old: &Spec, new: &Spec) -> Option<String> {
    let dropped: Vec<_> = grants(old).difference(&grants(new)).cloned().collect();
    if dropped.is_empty() {
        return None;
    }
    Some(format!(
        "An earlier release made this sandbox and did not record its options. Dropped, as the profile lacks them: {}.",
        dropped.join(", ")
    ))
}

fn grants(spec: &Spec) -> BTreeSet<String> {
    let mut grants = BTreeSet::new();
    for host in &spec.network.allow {
        grants.insert(format!("host {host}"));
    }
    for rule in &spec.permissions.allow {
        grants.insert(format!("allow rule {rule}"));
    }
    if let Some(lsp) = &spec.tools.lsp {
        for language in &lsp.languages {
            grants.insert(format!("language {language}"));
        }
    }
    grants
}
