//! The role that each operation requires, and the check that every operation must pass.

use std::sync::Arc;

use sandboxctl_host::principal::{Principal, Role};
use sandboxd_proto::Result;

use crate::{controller::Controller, tokens::Grant};

/// The operations of a controller. Clones share the controller.
#[derive(Clone)]
pub struct Service {
    /// Private to this module, so that an operation can reach it only through [`Self::authorize`].
    controller: Arc<Controller>,
}

impl Service {
    pub fn new(controller: Arc<Controller>) -> Self {
        Self { controller }
    }

    /// Returns the controller if the principal's role allows the operation.
    pub(super) fn authorize(
        &self,
        principal: &Principal,
        operation: Operation,
    ) -> Result<&Arc<Controller>> {
        principal.require_role(operation.required_role(), &format!("call {operation:?}"))?;
        Ok(&self.controller)
    }

    /// Finds the principal that a bearer token stands for.
    pub fn authenticate(&self, secret: &str) -> Result<Arc<Grant>> {
        self.controller.tokens.authenticate(secret)
    }

    pub fn is_stopping(&self) -> bool {
        self.controller.stopping.is_cancelled()
    }

    /// A warning to send with a response while the history cannot be written.
    ///
    /// A caller gets none, because its tool results say when the history lacks them.
    pub fn history_warning(&self, role: Role) -> Option<String> {
        if role == Role::Caller {
            return None;
        }
        self.controller.store.history_warning()
    }
}

/// What a principal can ask for. Errors show the variant's name, which is that of the gRPC method where there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    AwaitResult,
    Call,
    Cancel,
    CheckPolicy,
    Control,
    Create,
    CreateSnapshot,
    CreateToken,
    Decide,
    Download,
    /// Setting up and discarding the sandbox of a program that embeds the controller.
    Embed,
    Exec,
    Export,
    Fork,
    Forward,
    GetApproval,
    GetArtifact,
    Inspect,
    Keep,
    ListApprovals,
    ListArtifacts,
    ListFiles,
    ListProcesses,
    ListSandboxes,
    ListSecrets,
    ListSnapshots,
    ListTodos,
    ListTokens,
    ListTools,
    Log,
    Metrics,
    Pause,
    Prune,
    ReadFile,
    ReadProcess,
    Remove,
    RemoveArtifact,
    RemoveSecret,
    RemoveSnapshot,
    Renew,
    Resume,
    RevokeToken,
    RunAgent,
    SetSecret,
    Status,
    Stop,
    Survey,
    Update,
    Upload,
    Watch,
    WriteFile,
}

impl Operation {
    /// The lowest role that may start the operation. Some options of an operation require a higher one.
    pub fn required_role(self) -> Role {
        use Operation::*;
        match self {
            Status | ListTools | Call | AwaitResult | Cancel => Role::Caller,
            // Deciding takes an operator, or an MCP client's user where the profile says so. That depends on the call.
            Decide => Role::Caller,
            // A caller is shown only what end users may see.
            Watch => Role::Caller,
            Create | Keep | ListSandboxes | Inspect | Update | Remove | Renew | Pause | Resume => {
                Role::Orchestrator
            }
            CreateSnapshot | ListSnapshots | RemoveSnapshot | Fork => Role::Orchestrator,
            Exec | Control | ReadProcess | ListProcesses | Forward => Role::Orchestrator,
            ReadFile | WriteFile | ListFiles | Upload | Download | Survey | Export => {
                Role::Orchestrator
            }
            RunAgent | CheckPolicy | ListApprovals | GetApproval => Role::Orchestrator,
            ListArtifacts | GetArtifact | RemoveArtifact => Role::Orchestrator,
            CreateToken | ListTokens | RevokeToken => Role::Orchestrator,
            Log | ListTodos | Metrics => Role::Orchestrator,
            SetSecret | ListSecrets | RemoveSecret | Stop | Prune | Embed => Role::Operator,
        }
    }

    /// Whether a controller that is stopping still accepts the operation, because work in progress needs it to end.
    pub fn is_allowed_while_stopping(self) -> bool {
        use Operation::*;
        matches!(self, Stop | Control | Cancel | Remove | Renew | Keep)
    }
}
