//! Decides whether a call may run. It does no I/O.
//!
//! A tool states its [`Intent`], and a [`Policy`] gives a [`Ruling`] on it: deny rules first, then ask rules, then allow
//! rules, then the mode. A tool runs only on a [`Permit`], which owns what the tool prepared and which only a ruling can
//! make. So a path that skips policy does not compile, and what was approved is what runs.

mod commands;
mod mounted;
mod paths;
mod permit;
mod rule;
mod shell;
mod words;

use std::{path::PathBuf, sync::Arc};

use sandboxctl_config::{Mode, Origins, Permissions};
use sandboxd_proto::{Reason, Result};

pub use self::{
    paths::Places,
    permit::{Answer, Held, Permit, Verdict},
    rule::{is_built_in, repository_matches},
};
use self::{
    rule::{Pattern, Rule},
    shell::Script,
};

/// What kind of thing a call does, which is all that a mode looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Changes nothing, or only the agent's own notes.
    Read,
    Edit,
    /// Runs a command, or steers one.
    Execute,
    /// Acts outside the sandbox.
    Remote,
}

/// What a rule's pattern is matched against.
#[derive(Clone, Debug)]
pub enum Subject {
    None,
    Script(String),
    Words(Vec<String>),
    /// As it was given, and once a sandbox has been asked, with its links resolved.
    Path(String, Option<PathBuf>),
    /// A host in its one spelling, and a port.
    Host(String, u16),
    /// A repository, and perhaps a branch.
    Repository(String, Option<String>),
}

/// What a call would do, as far as its input tells.
pub struct Intent {
    pub effect: Effect,
    pub subject: Subject,
    /// What the history and the list of approvals show.
    pub summary: String,
}

impl Intent {
    /// For a tool whose rules take no pattern.
    pub fn bare(effect: Effect, summary: impl Into<String>) -> Self {
        Self {
            effect,
            subject: Subject::None,
            summary: summary.into(),
        }
    }
}

/// Each is stricter than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Decision {
    Allow,
    Ask,
    Deny,
}

impl Decision {
    pub fn name(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Ask => "ask",
            Self::Deny => "deny",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Ruling {
    decision: Decision,
    /// The rules that decided. None where the mode did.
    pub rules: Vec<String>,
    /// In a sentence.
    pub why: String,
    /// The narrowest rules that would allow the call from now on, or why there are none.
    pub narrowest: Result<Vec<String>, String>,
}

#[derive(Clone)]
pub struct Policy {
    pub permissions: Permissions,
    deny: Arc<[Rule]>,
    ask: Arc<[Rule]>,
    allow: Arc<[Rule]>,
    /// A call must pass this one too.
    outer: Option<Arc<Self>>,
    /// It is not a sandbox's own, so no approval can add to it.
    is_fixed: bool,
}

impl Policy {
    /// For permissions that have been through [`Self::checked`].
    pub fn new(permissions: Permissions) -> Result<Self> {
        Self::checked(permissions, &Origins::default(), &|_| true)
    }

    /// `is_own` says whether a name stands for any tool that is not built in.
    pub fn checked(
        permissions: Permissions,
        origins: &Origins,
        is_own: &dyn Fn(&str) -> bool,
    ) -> Result<Self> {
        let parse = |list: &str, rules: &[String]| {
            let parse = |(index, text): (usize, &String)| {
                Rule::parse(text, list != "allow", is_own).map_err(|(problem, hint)| {
                    let failure = Reason::Setup
                        .because(format!("the rule {text:?} {problem}"))
                        .hint(hint);
                    origins.blame(&format!("permissions.{list}.{index}"), failure)
                })
            };
            rules
                .iter()
                .enumerate()
                .map(parse)
                .collect::<Result<Arc<_>>>()
        };
        let (deny, ask, allow) = (
            parse("deny", &permissions.deny)?,
            parse("ask", &permissions.ask)?,
            parse("allow", &permissions.allow)?,
        );
        Ok(Self {
            permissions,
            deny,
            ask,
            allow,
            outer: None,
            is_fixed: false,
        })
    }

    /// For an agent of another profile. It allows no more than `outer` does.
    pub fn within(&self, outer: Option<Arc<Self>>) -> Self {
        Self {
            outer,
            is_fixed: true,
            ..self.clone()
        }
    }

    fn layers(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |policy| policy.outer.as_deref())
    }

    /// The rules that deny or ask.
    fn guards(&self) -> impl Iterator<Item = &Rule> {
        self.deny.iter().chain(&*self.ask)
    }

    /// Whether a command would run without asking, but for rules.
    pub fn may_run_code(&self) -> bool {
        self.mode() == Mode::AllowAll
    }

    /// Whether a path's links can change a ruling even for a call that only reads.
    pub fn has_path_rules(&self) -> bool {
        self.layers()
            .flat_map(|policy| policy.guards().chain(&*policy.allow))
            .any(|rule| matches!(rule.pattern, Pattern::Path(_)))
    }

    /// Absolute globs of the files that a search of `subject` must not open. It cannot ask about each.
    pub fn withheld(&self, subject: &Subject, places: &Places) -> Vec<String> {
        let start = match subject {
            Subject::Path(given, resolved) => places.real(given, resolved),
            _ => PathBuf::new(),
        };
        let unanswered = self
            .layers()
            .flat_map(|policy| &*policy.ask)
            .filter(|rule| !rule.catches("grep", subject, None, places));
        self.layers()
            .flat_map(|policy| &*policy.deny)
            .chain(unanswered)
            .filter_map(|rule| rule.path_for("grep"))
            .flat_map(|pattern| pattern.absolute(&start, places))
            .collect()
    }

    pub fn judge(&self, tool: &str, intent: &Intent, places: &Places) -> Ruling {
        let own = mounted::tighten(self.judge_alone(tool, intent, places), intent, places);
        if !self.is_fixed {
            return own;
        }
        let mut both = Vec::from_iter(
            [own].into_iter().chain(
                self.outer
                    .as_ref()
                    .map(|outer| outer.judge(tool, intent, places)),
            ),
        );
        both.sort_by_key(|ruling| (ruling.decision, !ruling.rules.is_empty()));
        let mut ruling = both.remove(both.len() - 1);
        // Some tools pass over what only a mode objects to, and a rule must not hide behind that.
        ruling.rules.extend(
            both.into_iter()
                .filter(|other| other.decision != Decision::Allow)
                .flat_map(|other| other.rules),
        );
        Ruling {
            narrowest: Err("an agent of another profile made this call".into()),
            ..ruling
        }
    }

    /// The strictest of its layers'.
    pub fn mode(&self) -> Mode {
        let has = |mode: &Mode| self.layers().any(|policy| policy.permissions.mode == *mode);
        [Mode::ReadOnly, Mode::Default, Mode::AcceptEdits]
            .into_iter()
            .find(has)
            .unwrap_or(Mode::AllowAll)
    }

    fn judge_alone(&self, tool: &str, intent: &Intent, places: &Places) -> Ruling {
        let Intent { subject, .. } = intent;
        let guards = || self.guards().filter(|rule| rule.tool == tool);
        let unguarded = self.permissions.mode == Mode::AllowAll && guards().next().is_none();
        let script = match subject {
            Subject::Script(text) if !unguarded => Some(Script::parse(text)),
            _ => None,
        };
        for (decision, rules) in [(Decision::Deny, &self.deny), (Decision::Ask, &self.ask)] {
            if let Some(rule) = rules
                .iter()
                .find(|rule| rule.catches(tool, subject, script.as_ref(), places))
            {
                let why = format!("it matches the {} rule {}", decision.name(), rule.text);
                return Ruling {
                    decision,
                    rules: vec![rule.text.clone()],
                    narrowest: Err(format!("{why}, which comes first")),
                    why,
                };
            }
        }
        let (decision, by_mode) = self.by_mode(intent, places);
        // What the rules could not even look at must not slip past them.
        if script.as_ref().is_some_and(|script| !script.read) && guards().next().is_some() {
            let why = "the script has more in it than the rules can be checked against".to_owned();
            return Ruling {
                decision: if decision == Decision::Deny {
                    Decision::Deny
                } else {
                    Decision::Ask
                },
                ..Ruling::refusal(why)
            };
        }
        match self.allowing(tool, subject, script.as_ref(), places) {
            Ok(rules) => Ruling {
                decision: Decision::Allow,
                why: format!("it is allowed by {}", rules.join(", ")),
                rules,
                narrowest: Ok(Vec::new()),
            },
            Err((lack, narrowest)) => {
                let explains =
                    decision != Decision::Allow && self.allow.iter().any(|rule| rule.tool == tool);
                Ruling {
                    decision,
                    rules: Vec::new(),
                    why: if explains {
                        format!("{lack}, and {by_mode}")
                    } else {
                        by_mode
                    },
                    narrowest,
                }
            }
        }
    }

    fn by_mode(
        &self,
        Intent {
            effect, subject, ..
        }: &Intent,
        places: &Places,
    ) -> (Decision, String) {
        let mode = self.permissions.mode;
        let inside = matches!(subject, Subject::Path(given, resolved) if places.real(given, resolved).starts_with(&places.workspace));
        let (decision, what) = match (mode, effect) {
            (Mode::AllowAll, _) => (Decision::Allow, "allows everything"),
            (_, Effect::Read) => (Decision::Allow, "allows what only reads"),
            (Mode::AcceptEdits, Effect::Edit) if inside => {
                (Decision::Allow, "allows edits inside the workspace")
            }
            (Mode::AcceptEdits, _) => (
                Decision::Ask,
                "asks for all but reading, and edits inside the workspace",
            ),
            (Mode::Default, _) => (Decision::Ask, "asks for all but reading"),
            (Mode::ReadOnly, _) => (Decision::Deny, "denies all but reading"),
        };
        (decision, format!("mode {mode} {what}"))
    }

    /// The rules that together allow the call. Failing that, what is lacking, and the rules that would make up for it.
    fn allowing(
        &self,
        tool: &str,
        subject: &Subject,
        script: Option<&Script>,
        places: &Places,
    ) -> Result<Vec<String>, Lack> {
        if let Some(rule) = self
            .allow
            .iter()
            .find(|rule| rule.allows(tool, subject, places))
        {
            return Ok(vec![rule.text.clone()]);
        }
        let Some(script) = script else {
            return Err((
                "no allow rule matches".into(),
                Ok(vec![Rule::narrowest(tool, subject, places)]),
            ));
        };
        let never = |why: String| Err((why.clone(), Err(why)));
        if let Some(obstacle) = &script.obstacle {
            return never(format!("no rule can allow a script with {obstacle}"));
        }
        let (mut used, mut missing) = (Vec::new(), Vec::new());
        for command in script.commands.iter().filter(|command| !command.inner) {
            if let Some(rule) = self.guards().find(|rule| {
                rule.command_for(tool)
                    .is_some_and(|pattern| pattern.resembles(command))
            }) {
                return never(format!("`{command}` could be what {} is about", rule.text));
            }
            match self.allow.iter().find(|rule| {
                rule.command_for(tool)
                    .is_some_and(|pattern| pattern.allows(command))
            }) {
                Some(rule) if used.contains(&rule.text) => {}
                Some(rule) => used.push(rule.text.clone()),
                None => missing.push(command),
            }
        }
        let Some(first) = missing.first() else {
            return Ok(used);
        };
        let exact = missing.iter().map(|command| {
            let pattern = commands::exactly(command).ok_or_else(|| {
                format!("what `{command}` stands for depends on the files that are there")
            })?;
            Ok(format!("{tool}({pattern})"))
        });
        Err((format!("no allow rule matches `{first}`"), exact.collect()))
    }
}

type Lack = (String, Result<Vec<String>, String>);

pub use self::rule::TOOLS;
#[cfg(test)]
mod tests;
