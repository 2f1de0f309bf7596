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
    /// Waits for a tool call's result.
    AwaitResult,
    /// Builds an image from a Dockerfile.
    Build,
    /// Calls a tool.
    Call,
    /// Cancels a tool call.
    Cancel,
    /// Asks what the policy would decide on a call, without running it.
    CheckPolicy,
    /// Sends input, a signal or a terminal size to a running command, or kills it.
    Control,
    /// Creates a sandbox.
    Create,
    /// Takes a snapshot of a sandbox.
    CreateSnapshot,
    /// Creates a bearer token.
    CreateToken,
    /// Approves or denies a pending call, or answers its questions.
    Decide,
    /// Reads a file or a directory from a sandbox, as an archive.
    Download,
    /// Replaces text in a file in a sandbox.
    EditFile,
    /// Sets up or discards the sandbox of a program that embeds the controller.
    Embed,
    /// Runs a command directly, and not as a tool call.
    Exec,
    /// Reads a git pack, an LFS object or a patch from a sandbox.
    Export,
    /// Reads an image, as an archive.
    ExportImage,
    /// Finds files in a sandbox by name.
    FindFiles,
    /// Creates sandboxes from a copy of another.
    Fork,
    /// Connects to a port in a sandbox.
    Forward,
    /// Reads one pending approval, with its detail.
    GetApproval,
    /// Reads an artifact.
    GetArtifact,
    /// Stores the images of an archive.
    ImportImages,
    /// Reads a sandbox's settings and state.
    Inspect,
    /// Makes a provisional sandbox permanent.
    Keep,
    /// Lists the pending approvals.
    ListApprovals,
    /// Lists artifacts.
    ListArtifacts,
    /// Lists a directory in a sandbox.
    ListFiles,
    /// Lists images.
    ListImages,
    /// Lists the commands whose output `ReadProcess` can read.
    ListProcesses,
    /// Lists sandboxes.
    ListSandboxes,
    /// Lists secrets, without their values.
    ListSecrets,
    /// Lists snapshots.
    ListSnapshots,
    /// Reads an agent's to-do list.
    ListTodos,
    /// Lists tokens.
    ListTokens,
    /// Lists the tools of a sandbox or a profile.
    ListTools,
    /// Reads the history.
    Log,
    /// Reads the Prometheus metrics.
    Metrics,
    /// Suspends a sandbox's processes.
    Pause,
    /// Deletes expired and lost sandboxes, and old history.
    Prune,
    /// Deletes unused images and the build cache.
    PruneImages,
    /// Downloads an image from its registry.
    PullImage,
    /// Reads a file in a sandbox.
    ReadFile,
    /// Reads several files in a sandbox.
    ReadFiles,
    /// Reads lines of a text file in a sandbox.
    ReadLines,
    /// Reads a background command's output.
    ReadProcess,
    /// Deletes a sandbox.
    Remove,
    /// Deletes an artifact.
    RemoveArtifact,
    /// Deletes an image, or one of its names.
    RemoveImage,
    /// Deletes a secret.
    RemoveSecret,
    /// Deletes a snapshot.
    RemoveSnapshot,
    /// Renews the leases of sandboxes and snapshots.
    Renew,
    /// Resumes a paused sandbox.
    Resume,
    /// Revokes a token, and the tokens that it created.
    RevokeToken,
    /// Replaces a sandbox's files with those of a snapshot.
    Rollback,
    /// Runs one task in the agent loop.
    RunAgent,
    /// Searches the content of files in a sandbox.
    SearchFiles,
    /// Stores a secret.
    SetSecret,
    /// Reads the controller's status.
    Status,
    /// Stops the controller.
    Stop,
    /// Reads the refs and remotes of a git repository in a sandbox.
    Survey,
    /// Changes a sandbox's settings.
    Update,
    /// Unpacks an archive in a sandbox.
    Upload,
    /// Follows the history as it changes.
    Watch,
    /// Writes a file in a sandbox.
    WriteFile,
    /// Writes several files in a sandbox.
    WriteFiles,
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
            CreateSnapshot | ListSnapshots | RemoveSnapshot | Fork | Rollback => Role::Orchestrator,
            Exec | Control | ReadProcess | ListProcesses | Forward => Role::Orchestrator,
            ReadFile | ReadFiles | ReadLines | WriteFile | WriteFiles | EditFile => {
                Role::Orchestrator
            }
            ListFiles | FindFiles | SearchFiles => Role::Orchestrator,
            Upload | Download | Survey | Export => Role::Orchestrator,
            RunAgent | CheckPolicy | ListApprovals | GetApproval => Role::Orchestrator,
            ListArtifacts | GetArtifact | RemoveArtifact => Role::Orchestrator,
            CreateToken | ListTokens | RevokeToken => Role::Orchestrator,
            Log | ListTodos | Metrics => Role::Orchestrator,
            ListImages => Role::Orchestrator,
            PullImage | ImportImages | ExportImage | RemoveImage | PruneImages => Role::Operator,
            // An orchestrator also needs a profile with `builds`.
            Build => Role::Orchestrator,
            SetSecret | ListSecrets | RemoveSecret | Stop | Prune | Embed => Role::Operator,
        }
    }

    /// Whether a controller that is stopping still accepts the operation, because work in progress needs it to end.
    pub fn is_allowed_while_stopping(self) -> bool {
        use Operation::*;
        matches!(self, Stop | Control | Cancel | Remove | Renew | Keep)
    }
}
