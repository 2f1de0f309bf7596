//! A policy's decision on one call, with the reasons for it.

/// Ordered from the most permissive to the strictest.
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
    /// This field is not public, so that no other crate can create a ruling that allows a call.
    pub(crate) decision: Decision,
    /// The rules that made the decision. Empty if the mode made it.
    pub rules: Vec<String>,
    /// The reason for the decision, in a sentence.
    pub why: String,
    /// The narrowest rules that would allow this call from now on, or the reason that no rule can.
    pub narrowest: Result<Vec<String>, String>,
    /// Rules that would allow this script and the same commands with other arguments. Empty if there are none.
    pub prefix_rules: Vec<String>,
    /// The paths that an allowed script may list. The caller must resolve their links, and judge each as a call of `ls`.
    pub listed_paths: Vec<String>,
}

impl Ruling {
    /// A denial that no rule can lift, for a call that the profile itself rules out.
    pub fn denial(why: String) -> Self {
        Self {
            decision: Decision::Deny,
            rules: Vec::new(),
            narrowest: Err(why.clone()),
            prefix_rules: Vec::new(),
            listed_paths: Vec::new(),
            why,
        }
    }

    /// Records that no rule may be added to allow this call from now on.
    pub fn forbid_new_rules(&mut self, why: &str) {
        self.narrowest = Err(why.into());
        self.prefix_rules.clear();
    }

    pub fn decision(&self) -> Decision {
        self.decision
    }

    /// Turns `Allow` into `Ask` for a call that was already waiting for approval. A later change of mode is not the
    /// operator's answer to that call.
    pub fn keep_asking(&mut self) {
        if self.decision == Decision::Allow {
            self.decision = Decision::Ask;
            self.why = "it asked before the rules were changed".into();
        }
    }

    /// Turns `Allow` into `Ask` for a call that needs approval whatever the mode and the allow rules say. `rule` names the
    /// cause in the history.
    pub fn require_approval(&mut self, rule: &str, why: &str) {
        if self.decision == Decision::Allow {
            self.decision = Decision::Ask;
            self.rules = vec![rule.into()];
            self.why = why.into();
        }
        self.forbid_new_rules(why);
    }

    /// Adds the ruling on one more thing that the call would do. The result never allows more than either.
    pub(crate) fn tighten(&mut self, other: Self) {
        if other.decision > self.decision {
            *self = other;
            return;
        }
        if (self.decision, other.decision) != (Decision::Ask, Decision::Ask) {
            return;
        }
        if self.rules.is_empty() && !other.rules.is_empty() {
            self.why = other.why;
            self.rules = other.rules;
        }
        match other.narrowest {
            Ok(more) => {
                if let Ok(rules) = &mut self.narrowest {
                    rules.extend(more);
                }
            }
            Err(why) => self.forbid_new_rules(&why),
        }
    }

    /// Combines the rulings of two nested policies, and returns the stricter. Between equal decisions, one that a rule
    /// made wins over one that a mode made, and otherwise `outer` wins.
    pub(crate) fn stricter(inner: Self, outer: Self) -> Self {
        if inner.strictness() > outer.strictness() {
            inner.with_objections_of(outer)
        } else {
            outer.with_objections_of(inner)
        }
    }

    fn strictness(&self) -> (Decision, bool) {
        (self.decision, !self.rules.is_empty())
    }

    /// Adds the ask or deny rules behind `other`. Some tools ignore an objection that comes only from a mode, so a
    /// stricter mode must not hide a rule.
    fn with_objections_of(mut self, other: Self) -> Self {
        if other.decision != Decision::Allow {
            self.rules.extend(other.rules);
        }
        self.listed_paths.extend(other.listed_paths);
        self
    }
}
