//! What makes the options of a profile's catalog a setup error, whatever the machine.

use sandboxctl_config::{JOINT, Profile, Selection, SelectionMode, ToolType, names_tool, wildcard};
use sandboxctl_policy::{Policy, is_built_in};
use sandboxd_proto::{Reason, Result};

const MAX_SELECTED: usize = 128;

pub(super) fn check(profile: &Profile) -> Result<()> {
    let refuse = |key: &str, problem: String, hint: &str| {
        Err(profile
            .origins
            .blame(key, Reason::Setup.because(problem).hint(hint)))
    };
    if let Some(name) = profile.declared.keys().find(|name| is_built_in(name)) {
        let problem = format!("{name} is built in, so it cannot be declared, disabled or shared");
        return refuse(
            &format!("tool.{name}"),
            problem,
            "choose another name, or keep it from running with a deny rule",
        );
    }
    // What a provider has is not known until it is asked.
    let is_own = |pattern: &str| {
        let of_provider = |name: &str| {
            pattern
                .split_once(JOINT)
                .is_some_and(|(own, _)| wildcard(own.split('*'), name))
        };
        let is_provider = |name: &String| {
            profile
                .declared
                .get(name)
                .is_some_and(|tool| tool.kind == Some(ToolType::Mcp))
        };
        let is_named =
            |name: &String| names_tool(pattern, name) || is_provider(name) && of_provider(name);
        profile.has_unknown_tools
            || profile
                .tools
                .iter()
                .chain(&profile.added_tools)
                .any(is_named)
    };
    Policy::checked(profile.permissions.clone(), &profile.origins, &is_own)?;
    let options = profile.options();
    if profile.code_mode == Some(false) && options.code_mode {
        return refuse(
            "code_mode",
            "a tool's exposure needs Code Mode".into(),
            "set code_mode = true",
        );
    }
    let in_sandbox = [
        ("skills", options.skills.is_some()),
        ("documents", options.documents),
        ("artifacts", options.artifacts),
        ("computer", options.computer),
    ];
    if let Some((key, _)) = in_sandbox
        .into_iter()
        .find(|(_, is_on)| *is_on && options.no_workspace)
    {
        return refuse(
            key,
            format!("{key} needs a sandbox, and this profile has none"),
            &format!("remove `sandbox = false`, or `{key}`"),
        );
    }
    for (key, names) in [
        ("subagents", &profile.subagents),
        ("handoffs", &profile.handoffs),
    ] {
        if let Some(name) = names
            .iter()
            .find(|name| !profile.descriptions.contains_key(*name))
        {
            return refuse(
                key,
                format!("there is no profile {name:?}"),
                &format!("add a [profile.{name}] table"),
            );
        }
        if !names.is_empty() && profile.model.is_none() {
            return refuse(
                key,
                format!("{key} needs a model"),
                r#"add model = { base_url = "...", name = "..." }"#,
            );
        }
    }
    if profile.max_iterations == Some(0) {
        return refuse(
            "max_iterations",
            "max_iterations is 0".into(),
            "give 1 or more",
        );
    }
    if let Some(selection) = &options.selection {
        if matches!(
            selection.mode,
            SelectionMode::Vector | SelectionMode::Hybrid
        ) && options.embeddings.is_none()
        {
            let hint =
                r#"add embeddings = { base_url = "...", name = "..." }, or use the mode "keyword""#;
            return refuse(
                "selection",
                "this mode of selection needs embeddings".into(),
                hint,
            );
        }
        if !(1..=MAX_SELECTED).contains(&selection.max) {
            return refuse(
                "selection",
                "selection.max is out of range".into(),
                &format!("give 1 to {MAX_SELECTED}"),
            );
        }
        let is_known =
            |name: &&String| *name == Selection::BUILT_IN || is_built_in(name) || is_own(name);
        if let Some(name) = selection.pinned.iter().find(|name| !is_known(name)) {
            let hint = r#"name a built-in tool, one of the profile's `tools`, or "@built_in""#;
            return refuse(
                "pinned",
                format!("the pinned tool {name:?} is not there"),
                hint,
            );
        }
    }
    Ok(())
}
