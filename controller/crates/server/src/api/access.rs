//! Refuses a request by its path, before its body is read.
//!
//! This only saves work. The service checks the role again, by the same [`Operation::required_role`].

use sandboxctl_core::service::{Operation, Service};
use sandboxctl_host::principal::{Principal, Role};
use sandboxd_proto::{Failure, Reason, Result};
use tonic::Status;

pub(super) const HEALTH_PATH: &str = "/grpc.health.v1.Health/Check";
pub(super) const MCP_PATH: &str = "/mcp";
pub(super) const METRICS_PATH: &str = "/metrics";

/// Why a request is not admitted.
pub(super) enum Rejection {
    /// The controller is shutting down. Clients retry, as after a lost connection.
    Stopping,
    Other(Failure),
}

impl Rejection {
    pub(super) fn into_failure(self) -> Failure {
        match self {
            Self::Stopping => Reason::Unavailable
                .because("the controller is stopping")
                .hint("try again"),
            Self::Other(failure) => failure,
        }
    }

    pub(super) fn into_status(self) -> Status {
        match self {
            Self::Stopping => self.into_failure().into_stopping_status(),
            Self::Other(failure) => failure.into(),
        }
    }
}

impl From<Failure> for Rejection {
    fn from(failure: Failure) -> Self {
        Self::Other(failure)
    }
}

pub(super) fn check(service: &Service, principal: &Principal, path: &str) -> Result<(), Rejection> {
    let operation = operation_at(path);
    let required_role = match operation {
        Some(operation) => operation.required_role(),
        None if is_open_to_callers(path) => Role::Caller,
        None => Role::Operator,
    };
    let method = path.rsplit('/').next().unwrap_or(path);
    principal.require_role(required_role, &format!("call {method:.100}"))?;
    if service.is_stopping() && !operation.is_some_and(Operation::is_allowed_while_stopping) {
        return Err(Rejection::Stopping);
    }
    Ok(())
}

/// Whether the path is one that the server answers by itself for any role. MCP calls back into gRPC for all that it does.
fn is_open_to_callers(path: &str) -> bool {
    path == MCP_PATH || path.starts_with("/grpc.health.") || path.starts_with("/grpc.reflection.")
}

fn operation_at(path: &str) -> Option<Operation> {
    if path == METRICS_PATH {
        return Some(Operation::Metrics);
    }
    let operation = match path.strip_prefix("/sandboxctl.v1.")?.split_once('/')? {
        ("ControllerService", "Status") => Operation::Status,
        ("ControllerService", "Stop") => Operation::Stop,
        ("ControllerService", "Prune") => Operation::Prune,
        ("SandboxService", "Create") => Operation::Create,
        ("SandboxService", "Keep") => Operation::Keep,
        ("SandboxService", "ListSandboxes") => Operation::ListSandboxes,
        ("SandboxService", "Inspect") => Operation::Inspect,
        ("SandboxService", "Update") => Operation::Update,
        ("SandboxService", "Remove") => Operation::Remove,
        ("SandboxService", "Renew") => Operation::Renew,
        ("SandboxService", "Pause") => Operation::Pause,
        ("SandboxService", "Resume") => Operation::Resume,
        ("SnapshotService", "CreateSnapshot") => Operation::CreateSnapshot,
        ("SnapshotService", "ListSnapshots") => Operation::ListSnapshots,
        ("SnapshotService", "RemoveSnapshot") => Operation::RemoveSnapshot,
        ("SnapshotService", "Fork") => Operation::Fork,
        ("SnapshotService", "Rollback") => Operation::Rollback,
        ("ImageService", "PullImage") => Operation::PullImage,
        ("ImageService", "ImportImages") => Operation::ImportImages,
        ("ImageService", "ExportImage") => Operation::ExportImage,
        ("ImageService", "ListImages") => Operation::ListImages,
        ("ImageService", "RemoveImage") => Operation::RemoveImage,
        ("ImageService", "PruneImages") => Operation::PruneImages,
        ("BuildService", "Build") => Operation::Build,
        ("ToolService", "ListTools" | "GetInstructions") => Operation::ListTools,
        ("ToolService", "CheckPolicy") => Operation::CheckPolicy,
        ("ToolService", "Call") => Operation::Call,
        ("ToolService", "AwaitResult") => Operation::AwaitResult,
        ("ToolService", "Cancel") => Operation::Cancel,
        ("AgentService", "RunAgent") => Operation::RunAgent,
        ("ApprovalService", "ListApprovals") => Operation::ListApprovals,
        ("ApprovalService", "GetApproval") => Operation::GetApproval,
        ("ApprovalService", "Decide") => Operation::Decide,
        ("HistoryService", "Log") => Operation::Log,
        ("HistoryService", "Watch") => Operation::Watch,
        ("HistoryService", "ListTodos") => Operation::ListTodos,
        ("ArtifactService", "ListArtifacts") => Operation::ListArtifacts,
        ("ArtifactService", "GetArtifact") => Operation::GetArtifact,
        ("ArtifactService", "RemoveArtifact") => Operation::RemoveArtifact,
        ("ExecService", "Exec") => Operation::Exec,
        ("ExecService", "Control") => Operation::Control,
        ("ExecService", "ReadProcess") => Operation::ReadProcess,
        ("ExecService", "ListProcesses") => Operation::ListProcesses,
        ("FileService", "ReadFile") => Operation::ReadFile,
        ("FileService", "ReadFiles") => Operation::ReadFiles,
        ("FileService", "ReadLines") => Operation::ReadLines,
        ("FileService", "WriteFiles") => Operation::WriteFiles,
        ("FileService", "EditFile") => Operation::EditFile,
        ("FileService", "FindFiles") => Operation::FindFiles,
        ("FileService", "SearchFiles") => Operation::SearchFiles,
        ("FileService", "WriteFile") => Operation::WriteFile,
        ("FileService", "ListFiles") => Operation::ListFiles,
        ("TransferService", "Upload") => Operation::Upload,
        ("TransferService", "Download") => Operation::Download,
        ("RepositoryService", "Survey" | "ListUnpushed") => Operation::Survey,
        ("RepositoryService", "Export") => Operation::Export,
        ("ForwardService", "Forward") => Operation::Forward,
        ("SecretService", "SetSecret") => Operation::SetSecret,
        ("SecretService", "ListSecrets") => Operation::ListSecrets,
        ("SecretService", "RemoveSecret") => Operation::RemoveSecret,
        ("TokenService", "CreateToken") => Operation::CreateToken,
        ("TokenService", "ListTokens") => Operation::ListTokens,
        ("TokenService", "RevokeToken") => Operation::RevokeToken,
        _ => return None,
    };
    Some(operation)
}
