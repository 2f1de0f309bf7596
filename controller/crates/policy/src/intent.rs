//! The description of a call that a policy judges.

use std::path::PathBuf;

/// The kind of action that a call takes. A mode decides by this, and by whether an edit is inside the workspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Changes nothing, or only the agent's own notes.
    Read,
    /// Changes files in the sandbox.
    Edit,
    /// Runs a command, or controls a running one.
    Execute,
    /// Acts outside the sandbox.
    Remote,
    /// Discards something outside the sandbox. No mode or rule allows that without approval.
    Overwrite,
}

/// What a rule's pattern is matched against.
#[derive(Clone, Debug)]
pub enum Subject {
    None,
    /// A shell script, and the directory in which it starts if that is not the working directory.
    Script(String, Option<String>),
    /// One command that is already split into words. No shell expands them.
    Words(Vec<String>),
    /// The path as the caller gave it and, once the sandbox has been asked, with its symbolic links resolved.
    Path(String, Option<PathBuf>),
    /// A normalized host name and a port.
    Host(String, u16),
    /// A repository and an optional branch.
    Repository(String, Option<String>),
}

/// What a call would do, as far as its input tells.
pub struct Intent {
    pub effect: Effect,
    pub subject: Subject,
    /// The line that the history and the list of approvals show.
    pub summary: String,
}

impl Intent {
    /// An intent with no subject, for a tool whose rules take no pattern.
    pub fn bare(effect: Effect, summary: impl Into<String>) -> Self {
        Self {
            effect,
            subject: Subject::None,
            summary: summary.into(),
        }
    }
}
