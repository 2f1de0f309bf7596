//! Says what became of a command whose controller was lost on the way, or how to find out.

use sandboxd_proto::{Detail, Failure, Reason};

use crate::{
    args::{Command, Snapshot},
    copy,
};

/// A change that a command asks the controller to make.
#[derive(Clone, Copy)]
pub(crate) enum Change {
    Create,
    Fork,
    Remove,
    Rollback,
    Snapshot,
    Upload,
    Download,
}

impl Change {
    pub(crate) fn of_command(command: &Command) -> Option<Self> {
        Some(match command {
            Command::Create(_) => Self::Create,
            Command::Fork(_) => Self::Fork,
            Command::Rm(_) => Self::Remove,
            Command::Rollback { .. } => Self::Rollback,
            Command::Snapshot(Snapshot::Create { .. }) => Self::Snapshot,
            Command::Cp { source, .. } if copy::parse_sandbox_path(source).is_some() => {
                Self::Download
            }
            Command::Cp { .. } => Self::Upload,
            _ => return None,
        })
    }

    /// Rewrites the failure of a lost connection, and returns any other as it is.
    pub(crate) fn explain(self, failure: Failure) -> Failure {
        if failure.detail != Some(Detail::ConnectionLost) {
            return failure;
        }
        let (outcome, hint) = match self {
            Self::Create => (
                "the sandbox may or may not have been created",
                "`sandboxctl ls` lists it if it was. With --idempotency-key, a create is safe to repeat",
            ),
            Self::Fork => (
                "the forks may or may not have been created",
                "`sandboxctl ls` lists those that were",
            ),
            Self::Remove => (
                "the sandbox may or may not have been removed",
                "`sandboxctl ls` lists it if it was not, and `rm` is safe to repeat",
            ),
            Self::Rollback => (
                "the sandbox has either its own files or the snapshot's",
                "run the rollback again",
            ),
            Self::Snapshot => (
                "the snapshot may or may not have been taken",
                "`sandboxctl snapshot ls` lists it if it was",
            ),
            Self::Upload => (
                "the sandbox has either the whole copy or none of it",
                "run the copy again",
            ),
            Self::Download => ("nothing was copied", "run the copy again"),
        };
        let reason = match self {
            Self::Download => Reason::Unavailable,
            _ => Reason::OutcomeUnknown,
        };
        reason
            .because(format!(
                "the connection to the controller was lost, so {outcome}"
            ))
            .hint(hint)
    }
}
