//! Applies a profile's rules and its mode to a call.

use std::{collections::HashSet, iter, path::PathBuf, ptr, sync::Arc};

use sandboxctl_config::{Mode, Origins, Permissions, matches_tool};
use sandboxd_proto::{Reason, Result};

use crate::{
    Decision, Effect, Intent, Ruling, SandboxPaths, Subject, commands, harmless, mounted, prefix,
    rule::{Pattern, Rule},
    shell::{Command, Script},
};

#[derive(Clone)]
pub struct Policy {
    pub permissions: Permissions,
    deny: Arc<[Rule]>,
    ask: Arc<[Rule]>,
    allow: Arc<[Rule]>,
    /// The enclosing policy, which a call must also pass.
    outer: Option<Arc<Self>>,
    /// Set for the policy of an agent with another profile than its sandbox's. No approval can add rules to it.
    is_delegated: bool,
}

/// Why the allow rules do not cover a call.
struct NotAllowed {
    reason: String,
    /// See [`Ruling::narrowest`].
    narrowest: Result<Vec<String>, String>,
    prefix_rules: Vec<String>,
}

/// Why a call is allowed.
#[derive(Default)]
struct Allowed {
    /// Empty if the call consists of harmless commands.
    rules: Vec<String>,
    /// See [`Ruling::listed_paths`].
    listed_paths: Vec<String>,
}

impl NotAllowed {
    /// Explains a call that no added rule could allow either.
    fn by_any_rule(reason: String) -> Self {
        Self {
            narrowest: Err(reason.clone()),
            prefix_rules: Vec::new(),
            reason,
        }
    }
}

impl Policy {
    /// Parses permissions that [`Self::parse`] has already accepted.
    pub fn new(permissions: Permissions) -> Result<Self> {
        Self::parse(permissions, &Origins::default(), &|_| true)
    }

    /// Parses and validates permissions. `is_custom_tool` says whether a name matches any tool that is not built in.
    pub fn parse(
        permissions: Permissions,
        origins: &Origins,
        is_custom_tool: &dyn Fn(&str) -> bool,
    ) -> Result<Self> {
        let parse = |decision, texts| parse_rules(decision, texts, origins, is_custom_tool);
        let deny = parse(Decision::Deny, &permissions.deny)?;
        let ask = parse(Decision::Ask, &permissions.ask)?;
        let allow = parse(Decision::Allow, &permissions.allow)?;
        Ok(Self {
            permissions,
            deny,
            ask,
            allow,
            outer: None,
            is_delegated: false,
        })
    }

    /// Returns this policy for an agent of another profile. The result allows no more than `outer` does.
    pub fn nested_in(&self, outer: Option<Arc<Self>>) -> Self {
        Self {
            outer,
            is_delegated: true,
            ..self.clone()
        }
    }

    /// The strictest mode of this policy and the enclosing ones.
    pub fn mode(&self) -> Mode {
        for mode in [
            Mode::ReadOnly,
            Mode::Default,
            Mode::AcceptEdits,
            Mode::AllowSandbox,
        ] {
            if self.layers().any(|layer| layer.permissions.mode == mode) {
                return mode;
            }
        }
        Mode::AllowAll
    }

    /// Whether the mode lets commands run without approval. A rule may still restrict them.
    pub fn may_run_code(&self) -> bool {
        allows_commands(self.mode())
    }

    /// Whether any rule has a path pattern. If so, symbolic links can change the ruling even on a read-only call.
    pub fn has_path_rules(&self) -> bool {
        self.layers()
            .flat_map(|layer| layer.restrictions().chain(layer.allow.iter()))
            .any(|rule| matches!(rule.pattern, Pattern::Path(_)))
    }

    /// Returns absolute globs of the files that a search of `subject` must skip. A search cannot ask for approval file
    /// by file, so an ask rule withholds files as a deny rule does.
    pub fn withheld_globs(&self, subject: &Subject, sandbox_paths: &SandboxPaths) -> Vec<String> {
        let start = match subject {
            Subject::Path(given, resolved) => sandbox_paths.effective_path(given, resolved),
            _ => PathBuf::new(),
        };
        let deny_rules = self.layers().flat_map(|layer| layer.deny.iter());
        // An ask rule that matches the search itself has been approved with the search.
        let unapproved_ask_rules = self
            .layers()
            .flat_map(|layer| layer.ask.iter())
            .filter(|rule| !rule.catches("grep", subject, None, sandbox_paths));

        let mut globs = Vec::new();
        for rule in deny_rules.chain(unapproved_ask_rules) {
            if let Some(pattern) = rule.path_for("grep") {
                globs.extend(pattern.absolute_globs(&start, sandbox_paths));
            }
        }
        globs
    }

    /// Judges a call by this policy, by the protected files of a mounted directory, and by the enclosing policies.
    pub fn judge(&self, tool: &str, intent: &Intent, sandbox_paths: &SandboxPaths) -> Ruling {
        let mut ruling = self.judge_layer(tool, intent, sandbox_paths);
        ruling = mounted::tighten(ruling, intent, sandbox_paths);
        if intent.effect == Effect::Overwrite {
            ruling.require_approval(
                "overwrite",
                "the call discards something outside the sandbox",
            );
        }
        if !self.is_delegated {
            return ruling;
        }
        if let Some(outer) = &self.outer {
            ruling = Ruling::stricter(ruling, outer.judge(tool, intent, sandbox_paths));
        }
        ruling.forbid_new_rules("an agent of another profile made this call");
        ruling
    }

    /// Judges a call by this policy's own rules and mode.
    fn judge_layer(&self, tool: &str, intent: &Intent, sandbox_paths: &SandboxPaths) -> Ruling {
        let subject = &intent.subject;
        let mode = self.permissions.mode;
        let is_restricted = self.restrictions().any(|rule| rule.tool == tool);
        // Where the mode allows commands and no rule restricts the tool, parsing could not change the decision.
        let script = match subject {
            Subject::Script(text, _) if is_restricted || !allows_commands(mode) => {
                Some(Script::parse(text))
            }
            _ => None,
        };
        let script = script.as_ref();

        let matches_call = |rule: &&Rule| rule.catches(tool, subject, script, sandbox_paths);
        if let Some(rule) = self.deny.iter().find(matches_call) {
            return restricted_by(rule, Decision::Deny);
        }
        if let Some(rule) = self.ask.iter().find(matches_call) {
            return restricted_by(rule, Decision::Ask);
        }

        let (mode_decision, mode_reason) = judge_by_mode(mode, intent, sandbox_paths);
        // A script that is too large to parse could hide a restricted command, so it needs approval at least.
        if is_restricted && script.is_some_and(|script| !script.is_fully_parsed) {
            let why = "the script is too large or complex to check against the rules";
            return Ruling {
                decision: mode_decision.max(Decision::Ask),
                ..Ruling::denial(why.into())
            };
        }

        let not_allowed = match self.find_allow_rules(tool, subject, script, sandbox_paths) {
            Ok(Allowed {
                rules,
                listed_paths,
            }) => {
                let why = if rules.is_empty() {
                    "its commands change nothing and read no file".into()
                } else {
                    format!("it is allowed by {}", rules.join(", "))
                };
                return Ruling {
                    decision: Decision::Allow,
                    why,
                    rules,
                    narrowest: Ok(Vec::new()),
                    prefix_rules: Vec::new(),
                    listed_paths,
                };
            }
            Err(not_allowed) => not_allowed,
        };

        // No rule applies, so the mode decides.
        let has_allow_rules = self.allow.iter().any(|rule| rule.tool == tool);
        let why = if mode_decision != Decision::Allow && has_allow_rules {
            format!("{}, and {mode_reason}", not_allowed.reason)
        } else {
            mode_reason
        };
        Ruling {
            decision: mode_decision,
            rules: Vec::new(),
            why,
            narrowest: not_allowed.narrowest,
            prefix_rules: not_allowed.prefix_rules,
            listed_paths: Vec::new(),
        }
    }

    /// Returns the allow rules that together cover the call.
    fn find_allow_rules(
        &self,
        tool: &str,
        subject: &Subject,
        script: Option<&Script>,
        sandbox_paths: &SandboxPaths,
    ) -> Result<Allowed, NotAllowed> {
        for rule in self.allow.iter() {
            if rule.allows(tool, subject, sandbox_paths) {
                return Ok(Allowed {
                    rules: vec![rule.text.clone()],
                    listed_paths: Vec::new(),
                });
            }
        }
        match (script, subject) {
            (Some(script), Subject::Script(_, cwd)) => {
                self.find_allow_rules_for_script(tool, script, cwd.as_deref(), sandbox_paths)
            }
            _ => Err(NotAllowed {
                reason: "no allow rule matches".into(),
                narrowest: Ok(vec![Rule::narrowest(tool, subject, sandbox_paths)]),
                prefix_rules: Vec::new(),
            }),
        }
    }

    /// Returns the allow rules that cover a script. Each of its commands needs one, unless it is harmless.
    fn find_allow_rules_for_script(
        &self,
        tool: &str,
        script: &Script,
        cwd: Option<&str>,
        sandbox_paths: &SandboxPaths,
    ) -> Result<Allowed, NotAllowed> {
        if let Some(construct) = &script.unsupported {
            let reason = format!("no rule can allow a script with {construct}");
            return Err(NotAllowed::by_any_rule(reason));
        }
        let commands = Vec::from_iter(script.commands.iter().filter(|command| !command.is_nested));
        let mut allowed = Allowed::default();
        let mut unmatched = Vec::new();
        for &command in &commands {
            if let Some(rule) = self.restriction_that_may_match(tool, command) {
                let reason = format!("`{command}` might match the rule {}", rule.text);
                return Err(NotAllowed::by_any_rule(reason));
            }
            let Some(rule) = self.allow_rule_for(tool, command) else {
                unmatched.push(command);
                continue;
            };
            if !allowed.rules.contains(&rule.text) {
                allowed.rules.push(rule.text.clone());
            }
        }

        let feeds_a_program = harmless::may_feed_a_program(&commands);
        if self.exempts_harmless_commands(&commands, sandbox_paths) {
            let mut exempt = Vec::from_iter(unmatched.iter().copied().filter(|command| {
                harmless::is_harmless(command)
                    && (!feeds_a_program || harmless::is_cd(command))
                    && (!sandbox_paths.has_workspace_on_path || harmless::is_builtin(command))
            }));
            match self.readable_listings(&commands, &exempt, cwd, sandbox_paths) {
                Some(paths) => allowed.listed_paths = paths,
                None => exempt.retain(|command| !harmless::is_ls(command)),
            }
            let exempt: HashSet<_> = exempt.into_iter().map(ptr::from_ref).collect();
            unmatched.retain(|command| !exempt.contains(&ptr::from_ref(*command)));
        }
        match unmatched.first() {
            None => Ok(allowed),
            Some(first) => Err(NotAllowed {
                reason: format!("no allow rule matches `{first}`"),
                narrowest: exact_rules(tool, &unmatched),
                prefix_rules: prefix::rules(tool, &unmatched),
            }),
        }
    }

    /// Whether the harmless commands of a script need no allow rule.
    fn exempts_harmless_commands(
        &self,
        commands: &[&Command],
        sandbox_paths: &SandboxPaths,
    ) -> bool {
        let mode = self.permissions.mode;
        if allows_commands(mode) {
            return false;
        }
        // A script of nothing but harmless commands would start a shell that no rule has allowed.
        let may_start_shell = mode != Mode::ReadOnly && !sandbox_paths.has_startup_script;
        may_start_shell
            || !commands
                .iter()
                .all(|command| harmless::is_harmless(command))
    }

    /// The paths that the `ls` commands among `exempt` may list, if the rules restrict reading. `None` if a rule restricts
    /// one of those paths, or if they are not known.
    fn readable_listings(
        &self,
        commands: &[&Command],
        exempt: &[&Command],
        cwd: Option<&str>,
        sandbox_paths: &SandboxPaths,
    ) -> Option<Vec<String>> {
        let restricts_ls =
            |rule: &Rule| rule.path_for("ls").is_some() || matches_tool(&rule.tool, "ls");
        if !exempt.iter().any(|command| harmless::is_ls(command))
            || !self.restrictions().any(restricts_ls)
        {
            return Some(Vec::new());
        }
        let paths = harmless::listed_paths(commands, cwd)?;
        for path in &paths {
            let subject = Subject::Path(path.clone(), None);
            if self
                .restrictions()
                .any(|rule| rule.catches("ls", &subject, None, sandbox_paths))
            {
                return None;
            }
        }
        Some(paths)
    }

    fn restriction_that_may_match(&self, tool: &str, command: &Command) -> Option<&Rule> {
        self.restrictions().find(|rule| {
            rule.command_for(tool)
                .is_some_and(|pattern| pattern.may_match(command))
        })
    }

    fn allow_rule_for(&self, tool: &str, command: &Command) -> Option<&Rule> {
        self.allow.iter().find(|rule| {
            rule.command_for(tool)
                .is_some_and(|pattern| pattern.allows(command))
        })
    }

    /// This policy, and then each enclosing one.
    fn layers(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |policy| policy.outer.as_deref())
    }

    /// The deny rules, and then the ask rules.
    fn restrictions(&self) -> impl Iterator<Item = &Rule> {
        self.deny.iter().chain(self.ask.iter())
    }
}

/// Parses the list of rules that lead to `decision`.
fn parse_rules(
    decision: Decision,
    texts: &[String],
    origins: &Origins,
    is_custom_tool: &dyn Fn(&str) -> bool,
) -> Result<Arc<[Rule]>> {
    let restricts = decision != Decision::Allow;
    let mut rules = Vec::new();
    for (index, text) in texts.iter().enumerate() {
        match Rule::parse(text, restricts, is_custom_tool) {
            Ok(rule) => rules.push(rule),
            Err((problem, hint)) => {
                let failure = Reason::Setup
                    .because(format!("the rule {text:?} {problem}"))
                    .hint(hint);
                let key = format!("permissions.{}.{index}", decision.name());
                return Err(origins.locate_error(&key, failure));
            }
        }
    }
    Ok(rules.into())
}

/// The ruling on a call that matches a deny or ask rule.
fn restricted_by(rule: &Rule, decision: Decision) -> Ruling {
    let why = format!("it matches the {} rule {}", decision.name(), rule.text);
    Ruling {
        decision,
        rules: vec![rule.text.clone()],
        narrowest: Err(format!("{why}, which takes precedence")),
        ..Ruling::denial(why)
    }
}

fn allows_commands(mode: Mode) -> bool {
    matches!(mode, Mode::AllowSandbox | Mode::AllowAll)
}

/// Returns the mode's decision and the reason for it.
fn judge_by_mode(mode: Mode, intent: &Intent, sandbox_paths: &SandboxPaths) -> (Decision, String) {
    let allow = |calls: &str| (Decision::Allow, format!("mode {mode} allows {calls}"));
    let calls = match intent.effect {
        Effect::Read => "read-only calls",
        Effect::Edit => "edits",
        Effect::Execute => "commands",
        Effect::Remote | Effect::Overwrite => "actions outside the sandbox",
    };
    let ask = |calls: &str| {
        let reason = format!("{calls} need approval in mode {mode}");
        (Decision::Ask, reason)
    };
    match (mode, intent.effect) {
        (Mode::AllowAll, _) => allow("everything"),
        (_, Effect::Read) | (Mode::AllowSandbox, Effect::Edit | Effect::Execute) => allow(calls),
        (Mode::AcceptEdits, Effect::Edit) if is_in_workspace(&intent.subject, sandbox_paths) => {
            allow("edits inside the workspace")
        }
        (Mode::AcceptEdits, Effect::Edit) => match intent.subject {
            Subject::Path(..) => ask("edits outside the workspace"),
            _ => ask("changes other than edits of a workspace file"),
        },
        (Mode::AllowSandbox | Mode::AcceptEdits | Mode::Default, _) => ask(calls),
        (Mode::ReadOnly, _) => (Decision::Deny, format!("mode {mode} denies {calls}")),
    }
}

fn is_in_workspace(subject: &Subject, sandbox_paths: &SandboxPaths) -> bool {
    let Subject::Path(given, resolved) = subject else {
        return false;
    };
    sandbox_paths
        .effective_path(given, resolved)
        .starts_with(&sandbox_paths.workspace)
}

/// Returns a rule for each command that allows only that command, or the reason that one of them can have none.
fn exact_rules(tool: &str, commands: &[&Command]) -> Result<Vec<String>, String> {
    let mut rules = Vec::new();
    for command in commands {
        let Some(pattern) = commands::exact_pattern(command) else {
            return Err(format!(
                "`{command}` has a word that the shell expands, so no rule matches it exactly"
            ));
        };
        rules.push(format!("{tool}({pattern})"));
    }
    Ok(rules)
}
