//! One rule: `TOOL`, or `TOOL(PATTERN)`.

use sandboxctl_config as config;
use sandboxctl_config::{HostPattern, matches_wildcard};

use super::{
    Subject,
    commands::{self, CommandPattern},
    paths::{PathPattern, SandboxPaths},
    shell::{Command, Script},
};

/// What the pattern in a tool's rules matches.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// The tool's rules take no pattern.
    Bare,
    Command,
    Path,
    Host,
    Repository,
}

/// The name of every built-in tool, and the kind of pattern that its rules take. No custom tool may use these names.
///
/// Profiles are validated in crates that cannot see the tools themselves. A test in `sandboxctl-builtin` checks that this
/// table matches them, in the same order.
pub const TOOLS: &[(&str, Kind)] = &[
    ("bash", Kind::Command),
    ("process", Kind::Command),
    ("read", Kind::Path),
    ("write", Kind::Path),
    ("edit", Kind::Path),
    ("ls", Kind::Path),
    ("glob", Kind::Path),
    ("grep", Kind::Path),
    ("notebook_edit", Kind::Path),
    ("lsp", Kind::Path),
    ("git_clone", Kind::Repository),
    ("git_fetch", Kind::Repository),
    ("git_push", Kind::Repository),
    ("open_pull_request", Kind::Repository),
    ("read_pull_request", Kind::Repository),
    ("update_pull_request", Kind::Repository),
    ("web_fetch", Kind::Host),
    ("web_search", Kind::Bare),
    ("rss_feed_reader", Kind::Host),
    ("get_current_time", Kind::Bare),
    ("format_datetime", Kind::Bare),
    ("calculate", Kind::Bare),
    ("unit_convert", Kind::Bare),
    ("search_memory", Kind::Bare),
    ("get_memory_subgraph", Kind::Bare),
    ("save_memory", Kind::Bare),
    ("forget_memory", Kind::Bare),
    ("create_memory_entity", Kind::Bare),
    ("create_memory_relation", Kind::Bare),
    ("update_memory_entity", Kind::Bare),
    ("search_knowledge", Kind::Bare),
    ("load_skill", Kind::Bare),
    ("markitdown", Kind::Bare),
    ("artifact", Kind::Bare),
    ("ask_user", Kind::Bare),
    ("computer", Kind::Bare),
    ("computer_screenshot", Kind::Bare),
    ("generate_image", Kind::Bare),
    ("generate_video", Kind::Bare),
    ("spawn_agent", Kind::Bare),
    ("send_message", Kind::Bare),
    ("team_task_create", Kind::Bare),
    ("team_task_claim", Kind::Bare),
    ("team_task_update", Kind::Bare),
    ("handoff", Kind::Bare),
    ("read_tool_result", Kind::Bare),
    ("todo_write", Kind::Bare),
    ("search_tools", Kind::Bare),
    ("call_tool", Kind::Bare),
    ("tool_history", Kind::Bare),
    ("run_code", Kind::Bare),
];

pub fn is_built_in(tool: &str) -> bool {
    TOOLS.iter().any(|(name, _)| *name == tool)
}

pub(super) struct Rule {
    pub text: String,
    /// The tool's name, which may hold `*`. In an allow rule, `*` matches no built-in tool.
    pub tool: String,
    pub pattern: Pattern,
    /// This is a deny or an ask rule. Where there is doubt, such a rule matches, and an allow rule does not.
    restricts: bool,
}

pub(super) enum Pattern {
    Any,
    Command(CommandPattern),
    Path(PathPattern),
    Host(HostPattern),
    Repository(String, Option<String>),
}

/// What is wrong with a rule, completing "the rule ...", and its fix.
pub(super) type RuleError = (String, String);

impl Rule {
    /// `is_own` says whether a name stands for any tool that is not built in.
    pub(super) fn parse(
        text: &str,
        restricts: bool,
        is_own: &dyn Fn(&str) -> bool,
    ) -> Result<Self, RuleError> {
        let (tool, pattern) = split_rule(text.trim())?;
        let kind = pattern_kind(tool, restricts, is_own)?;
        let pattern = match pattern {
            Some(pattern) => parse_pattern(tool, kind, pattern, restricts)?,
            None => Pattern::Any,
        };
        Ok(Self {
            text: text.trim().to_owned(),
            tool: tool.into(),
            pattern,
            restricts,
        })
    }

    /// A rule that allows this one call and as little else as can be.
    pub(super) fn narrowest(tool: &str, subject: &Subject, sandbox_paths: &SandboxPaths) -> String {
        match subject {
            Subject::None | Subject::Script(..) => tool.to_owned(),
            Subject::Words(words) => format!(
                "{tool}({})",
                commands::exact_pattern(&Command::from_words(words)).unwrap_or_default()
            ),
            Subject::Path(given, resolved) => {
                format!(
                    "{tool}({})",
                    PathPattern::escape(&sandbox_paths.effective_path(given, resolved))
                )
            }
            Subject::Host(host, port) => format!("{tool}({host}:{port})"),
            Subject::Repository(name, None) => format!("{tool}({name})"),
            Subject::Repository(name, Some(branch)) => format!("{tool}({name}:{branch})"),
        }
    }

    /// The rule's pattern, if it applies to the paths that `tool` touches. A file can be changed, or read, by several tools.
    pub(super) fn path_for(&self, tool: &str) -> Option<&PathPattern> {
        let applies = match (self.tool.as_str(), tool) {
            ("edit" | "write", "edit" | "write" | "notebook_edit")
            | ("read", "ls" | "glob" | "grep" | "lsp") => true,
            ("notebook_edit", "edit" | "write") => self.restricts,
            // An edit shows the lines around it.
            ("read", "edit" | "notebook_edit") => self.restricts,
            (own, other) => own == other,
        };
        match &self.pattern {
            Pattern::Path(pattern) if applies => Some(pattern),
            _ => None,
        }
    }

    pub(super) fn command_for(&self, tool: &str) -> Option<&CommandPattern> {
        match &self.pattern {
            Pattern::Command(pattern) if self.tool == tool => Some(pattern),
            _ => None,
        }
    }

    /// Whether a deny or an ask rule applies to a call. It also matches a path as it was given, and any one command of a script.
    pub(super) fn catches(
        &self,
        tool: &str,
        subject: &Subject,
        script: Option<&Script>,
        sandbox_paths: &SandboxPaths,
    ) -> bool {
        if let Subject::Path(given, _) = subject
            && let Some(pattern) = self.path_for(tool)
            && pattern.matches(&sandbox_paths.absolute(given), sandbox_paths)
        {
            return true;
        }
        if let Some(script) = script
            && let Some(pattern) = self.command_for(tool)
            && script
                .commands
                .iter()
                .any(|command| pattern.catches(command))
        {
            return true;
        }
        self.allows(tool, subject, sandbox_paths)
    }

    /// Whether the rule matches the whole of a call. A script is matched command by command, and not here.
    pub(super) fn allows(
        &self,
        tool: &str,
        subject: &Subject,
        sandbox_paths: &SandboxPaths,
    ) -> bool {
        match (&self.pattern, subject) {
            (_, Subject::Path(given, resolved)) if let Some(pattern) = self.path_for(tool) => {
                pattern.matches(
                    &sandbox_paths.effective_path(given, resolved),
                    sandbox_paths,
                )
            }
            // A fetch and a pull request show what a clone would.
            (Pattern::Repository(repository, _), Subject::Repository(name, None))
                if self.restricts
                    && self.tool == "git_clone"
                    && matches!(tool, "git_clone" | "git_fetch" | "read_pull_request") =>
            {
                repository_matches(repository, name)
            }
            // The feed reader can fetch what web_fetch would.
            (Pattern::Host(pattern), Subject::Host(host, port))
                if self.tool == tool || (self.restricts && self.tool == "web_fetch") =>
            {
                pattern.matches(host, *port)
            }
            (Pattern::Any, _) if self.restricts || !is_built_in(tool) => {
                config::matches_tool(&self.tool, tool)
            }
            _ if self.tool != tool => false,
            (Pattern::Any, _) => true,
            (Pattern::Command(pattern), Subject::Words(words)) => {
                pattern.allows(&Command::from_words(words))
            }
            (Pattern::Repository(repository, branches), Subject::Repository(name, branch)) => {
                let branch_matches = |pattern: &String| {
                    matches_wildcard(pattern.split('*'), branch.as_deref().unwrap_or_default())
                };
                repository_matches(repository, name) && branches.as_ref().is_none_or(branch_matches)
            }
            _ => false,
        }
    }
}

/// Splits `TOOL(PATTERN)` into its parts.
fn split_rule(text: &str) -> Result<(&str, Option<&str>), RuleError> {
    let Some((tool, rest)) = text.split_once('(') else {
        return Ok((text, None));
    };
    match rest.strip_suffix(')') {
        Some(pattern) => Ok((tool, Some(pattern.trim()))),
        None => Err((
            "does not end in `)`".into(),
            "write it as TOOL or TOOL(PATTERN)".into(),
        )),
    }
}

/// The kind of pattern that rules for `tool` take. Fails if the name matches no tool.
fn pattern_kind(
    tool: &str,
    restricts: bool,
    is_own: &dyn Fn(&str) -> bool,
) -> Result<Kind, RuleError> {
    if tool == "call_tool" {
        return Err((
            "names call_tool, which is judged as the tool that it calls".into(),
            "name that tool".into(),
        ));
    }
    if let Some((_, kind)) = TOOLS.iter().find(|(name, _)| *name == tool) {
        return Ok(*kind);
    }
    let built_in_names = || TOOLS.iter().map(|(name, _)| *name);
    let matches_built_in =
        restricts && built_in_names().any(|name| matches_wildcard(tool.split('*'), name));
    if config::is_valid_tool_name(&tool.replace('*', "_")) && (matches_built_in || is_own(tool)) {
        return Ok(Kind::Bare);
    }
    let hint = match config::closest(tool, built_in_names()) {
        Some(name) => format!("write `{name}`"),
        None => format!(
            "name a tool as `sandboxctl tools` lists it, such as one of: {}",
            built_in_names().collect::<Vec<_>>().join(", ")
        ),
    };
    Err(("names no tool".into(), hint))
}

fn parse_pattern(
    tool: &str,
    kind: Kind,
    pattern: &str,
    restricts: bool,
) -> Result<Pattern, RuleError> {
    if pattern.is_empty() {
        return Err((
            "has an empty pattern".into(),
            format!("write `{tool}` to mean every call"),
        ));
    }
    match kind {
        Kind::Bare => Err((
            "has a pattern, and its tool takes none".into(),
            format!("write `{tool}`"),
        )),
        Kind::Command => parse_command(tool, pattern),
        Kind::Path => Ok(Pattern::Path(PathPattern::parse(pattern, restricts)?)),
        Kind::Host => match pattern.parse::<HostPattern>() {
            Ok(host) => Ok(Pattern::Host(host)),
            Err(form) => Err(("is not about a host".into(), form.into())),
        },
        Kind::Repository => parse_repository(tool, pattern),
    }
}

fn parse_command(tool: &str, pattern: &str) -> Result<Pattern, RuleError> {
    if pattern == "*" {
        return Ok(Pattern::Any);
    }
    let first_word = pattern.split(' ').next().unwrap_or_default();
    if tool == "process" && !["list", "read", "write", "kill", "*"].contains(&first_word) {
        return Err((
            "names no action".into(),
            "start it with list, read, write or kill".into(),
        ));
    }
    if pattern.ends_with(":*") && !pattern.contains(' ') {
        return Err((
            "would match no program".into(),
            format!("write `{tool}({} *)`", pattern.trim_end_matches(":*")),
        ));
    }
    Ok(Pattern::Command(CommandPattern::parse(pattern)?))
}

fn parse_repository(tool: &str, pattern: &str) -> Result<Pattern, RuleError> {
    let (repository, branch) = match pattern.split_once(':') {
        Some((repository, branch)) => (repository, Some(branch)),
        None => (pattern, None),
    };
    if branch.is_some()
        && config::is_repository_pattern(repository)
        && !matches!(tool, "git_push" | "open_pull_request")
    {
        return Err((
            "names a branch, and its tool is judged by repository".into(),
            format!("write `{tool}({repository})`"),
        ));
    }
    let branch_is_wrong =
        branch.is_some_and(|branch| branch.is_empty() || branch.contains([' ', ':', '?', '[']));
    if branch_is_wrong || !config::is_repository_pattern(repository) {
        return Err((
            "is not about a repository".into(),
            format!("write it as `{tool}(OWNER/NAME)`, with `*` and `:BRANCH` as needed"),
        ));
    }
    Ok(Pattern::Repository(
        repository.to_owned(),
        branch.map(|branch| branch.trim_start_matches("refs/heads/").to_owned()),
    ))
}

/// `*` stays within one part of the name, `**` at the end takes any parts, and `*` alone is every repository. Forges
/// take names in either case, so this does too.
pub fn repository_matches(pattern: &str, name: &str) -> bool {
    let pattern = pattern.trim_end_matches(".git").to_lowercase();
    let name = name.to_lowercase();
    let mut parts = name.split('/');
    for expected in pattern.split('/') {
        match parts.next() {
            Some(_) if expected == "**" || pattern == "*" => return true,
            Some(part) if matches_wildcard(expected.split('*'), part) => {}
            _ => return false,
        }
    }
    parts.next().is_none()
}
