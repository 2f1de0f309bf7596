//! Validates a profile's tool settings, as far as that is possible without a sandbox.

use sandboxctl_config::{
    Engine, Options, Origins, PROVIDER_SEPARATOR, Profile, Selection, SelectionMode, ToolType,
    matches_tool, matches_wildcard,
};
use sandboxctl_policy::{Policy, is_built_in};
use sandboxctl_sandbox::ToolSettings;
use sandboxd_proto::{Reason, Result};

const MAX_SELECTED_TOOLS: usize = 128;

/// Fails with a setup error that points at where the configuration sets `key`.
fn refuse(
    origins: &Origins,
    key: &str,
    problem: impl Into<String>,
    hint: impl Into<String>,
) -> Result<()> {
    Err(origins.locate_error(key, Reason::Setup.because(problem).hint(hint)))
}

pub(super) fn validate_profile(profile: &Profile) -> Result<()> {
    let origins = &profile.origins;
    if let Some(name) = profile.declared.keys().find(|name| is_built_in(name)) {
        let problem = format!("{name} is built in, so it cannot be declared, disabled or shared");
        let hint = "choose another name, or keep it from running with a deny rule";
        return refuse(origins, &format!("tool.{name}"), problem, hint);
    }
    Policy::parse(profile.permissions.clone(), origins, &|pattern: &str| {
        may_match_profile_tool(profile, pattern)
    })?;
    let options = profile.options();
    if profile.code_mode == Some(false) && options.code_mode {
        return refuse(
            origins,
            "code_mode",
            "a tool's exposure needs Code Mode",
            "set code_mode = true",
        );
    }
    let needs_sandbox = [
        ("skills", options.skills.is_some()),
        ("documents", options.documents),
        ("artifacts", options.artifacts),
        ("computer", options.computer),
    ];
    for (key, is_enabled) in needs_sandbox {
        if is_enabled && options.no_workspace {
            let problem = format!("{key} needs a sandbox, and this profile has none");
            return refuse(
                origins,
                key,
                problem,
                format!("remove `sandbox = false`, or `{key}`"),
            );
        }
    }
    validate_peers(profile, "subagents", &profile.subagents)?;
    validate_peers(profile, "handoffs", &profile.handoffs)?;
    if profile.max_iterations == Some(0) {
        return refuse(
            origins,
            "max_iterations",
            "max_iterations is 0",
            "give 1 or more",
        );
    }
    validate_selection(profile, &options)
}

/// Whether `pattern` can match a tool that the profile adds. A provider's tools are not known until it is asked.
fn may_match_profile_tool(profile: &Profile, pattern: &str) -> bool {
    if profile.has_unknown_tools {
        return true;
    }
    for name in profile.tools.iter().chain(&profile.added_tools) {
        if matches_tool(pattern, name) {
            return true;
        }
        let is_provider = profile
            .declared
            .get(name)
            .is_some_and(|tool| tool.kind == Some(ToolType::Mcp));
        if is_provider
            && let Some((provider, _)) = pattern.split_once(PROVIDER_SEPARATOR)
            && matches_wildcard(provider.split('*'), name)
        {
            return true;
        }
    }
    false
}

/// Validates the profiles that `key` lists as sub-agents or handoff targets.
fn validate_peers(profile: &Profile, key: &str, names: &[String]) -> Result<()> {
    let origins = &profile.origins;
    for name in names {
        if !profile.descriptions.contains_key(name) {
            return refuse(
                origins,
                key,
                format!("there is no profile {name:?}"),
                format!("add a [profile.{name}] table"),
            );
        }
    }
    if !names.is_empty() && profile.model.is_none() {
        return refuse(
            origins,
            key,
            format!("{key} needs a model"),
            r#"add model = { base_url = "...", name = "..." }"#,
        );
    }
    Ok(())
}

fn validate_selection(profile: &Profile, options: &Options) -> Result<()> {
    let Some(selection) = &options.selection else {
        return Ok(());
    };
    let origins = &profile.origins;
    let needs_embeddings = matches!(
        selection.mode,
        SelectionMode::Vector | SelectionMode::Hybrid
    );
    if needs_embeddings && options.embeddings.is_none() {
        let hint =
            r#"add embeddings = { base_url = "...", name = "..." }, or use the mode "keyword""#;
        return refuse(
            origins,
            "selection",
            "this mode of selection needs embeddings",
            hint,
        );
    }
    if !(1..=MAX_SELECTED_TOOLS).contains(&selection.max) {
        return refuse(
            origins,
            "selection",
            "selection.max is out of range",
            format!("give 1 to {MAX_SELECTED_TOOLS}"),
        );
    }
    for name in &selection.pinned {
        let exists = name == Selection::BUILT_IN
            || is_built_in(name)
            || may_match_profile_tool(profile, name);
        if !exists {
            let hint = r#"name a built-in tool, one of the profile's `tools`, or "@built_in""#;
            return refuse(
                origins,
                "pinned",
                format!("the pinned tool {name:?} is not there"),
                hint,
            );
        }
    }
    Ok(())
}

pub(super) fn validate_web(tools: &ToolSettings, origins: &Origins) -> Result<()> {
    let Some(web) = &tools.web else {
        return Ok(());
    };
    if !web.fetch && !web.feeds && web.search.is_none() && !tools.options.documents {
        return refuse(
            origins,
            "web",
            "the web option turns on no tool",
            "set fetch, search or feeds to true",
        );
    }
    if let Some(search) = &web.search
        && search.first() != Engine::DuckDuckGo
        && search.of(search.first()).key.is_none()
    {
        let engine = &search.backend;
        let hint = format!(r#"add {engine} = {{ key = {{ secret = "NAME" }} }}"#);
        return refuse(origins, "search", format!("{engine} needs a key"), hint);
    }
    Ok(())
}

pub(super) fn validate_lsp(tools: &ToolSettings, origins: &Origins) -> Result<()> {
    let Some(lsp) = &tools.lsp else {
        return Ok(());
    };
    if tools.options.no_workspace {
        return refuse(
            origins,
            "lsp",
            "lsp needs a sandbox, and this profile has none",
            "remove `sandbox = false`, or `lsp`",
        );
    }
    let servers = lsp.servers(false);
    if servers.is_empty() {
        return refuse(
            origins,
            "lsp",
            "lsp names no language",
            r#"add one, as in languages = ["python"]"#,
        );
    }
    for server in &servers {
        if server.command.is_empty() || server.extensions.is_empty() {
            let problem = format!(
                "the server {:?} lacks its command or its extensions",
                server.name
            );
            let hint = r#"give both, as in { command = ["clangd"], extensions = ["c", "h"] }"#;
            return refuse(origins, "lsp", problem, hint);
        }
    }
    Ok(())
}
