//! The least role that each call takes. A call that is not here takes an operator.

use sandboxctl_host::principal::Role;

pub(super) const HEALTH: &str = "/grpc.health.v1.Health/Check";

pub(super) fn least_role(path: &str) -> Role {
    match path
        .trim_start_matches("/sandboxctl.v1.")
        .split_once('/')
        .unwrap_or((path, ""))
    {
        ("ControllerService", "Status")
        | ("ToolService", "ListTools" | "Call" | "AwaitResult" | "Cancel") => Role::Caller,
        // It takes an operator, or an MCP client's user where the profile says so. Only its handler can tell.
        ("ApprovalService", "Decide") => Role::Caller,
        // It gives a caller only what end users may see.
        ("HistoryService", "Watch") => Role::Caller,
        ("", "mcp") => Role::Caller,
        ("", rest) if rest.starts_with("grpc.health.") || rest.starts_with("grpc.reflection.") => {
            Role::Caller
        }
        ("", "metrics")
        | ("AgentService", "RunAgent")
        | ("ApprovalService", "ListApprovals" | "GetApproval")
        | ("ArtifactService", "ListArtifacts" | "GetArtifact" | "RemoveArtifact")
        | ("ExecService", "Exec" | "Control" | "ReadProcess" | "ListProcesses")
        | ("FileService", "ReadFile" | "WriteFile" | "ListFiles")
        | ("ForwardService", "Forward")
        | ("HistoryService", "Log" | "ListTodos")
        | ("RepositoryService", "Survey" | "Export")
        | (
            "SandboxService",
            "Create" | "Keep" | "ListSandboxes" | "Inspect" | "Update" | "Remove",
        )
        | ("SandboxService", "Renew" | "Pause" | "Resume")
        | ("SnapshotService", "CreateSnapshot" | "ListSnapshots" | "RemoveSnapshot" | "Fork")
        | ("TokenService", "CreateToken" | "ListTokens" | "RevokeToken")
        | ("ToolService", "CheckPolicy")
        | ("TransferService", "Upload" | "Download") => Role::Orchestrator,
        _ => Role::Operator,
    }
}

/// A controller that is stopping takes only these.
pub(super) fn helps_to_end(path: &str) -> bool {
    ["/Stop", "/Control", "/Cancel", "/Remove", "/Renew", "/Keep"]
        .iter()
        .any(|method| path.ends_with(method))
}
