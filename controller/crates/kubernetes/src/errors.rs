//! Turns the errors of a cluster into failures with hints.

use std::error::Error;

use sandboxd_proto::{Failure, Reason};

pub(crate) fn no_credential() -> Failure {
    Reason::Setup
        .because("the kubeconfig's user gave no credential that can be used")
        .hint("run `kubectl get pods` where the controller runs, and log in if it asks")
}

pub(crate) fn timeout_error(server: &str) -> Failure {
    Reason::Unavailable
        .because(format!("the cluster at {server} does not answer"))
        .hint("try `kubectl get pods`")
}

pub(crate) fn idle_needs_claim() -> Failure {
    Reason::Setup
        .because(
            "a sandbox with no claim cannot be stopped when idle: its files would end with its pod",
        )
        .hint("set `kubernetes.storage_class`, or use a TTL")
}

/// Converts the error of a request, and quotes the cluster's message. `action` completes "cannot ...".
pub(crate) fn api_error(action: &str, error: &kube::Error) -> Failure {
    let kube::Error::Api(status) = error else {
        let first: &dyn Error = error;
        let causes: Vec<_> = std::iter::successors(Some(first), |&cause| cause.source()).collect();
        // The text of an `AuthError` quotes what a credential plugin printed.
        if causes
            .iter()
            .any(|cause| cause.is::<kube::client::AuthError>())
        {
            return no_credential();
        }
        let root_cause = causes.last().unwrap_or(&first);
        return Reason::Unavailable
            .because(format!("cannot {action}: {root_cause}"))
            .hint("check that `kubectl get pods` works where the controller runs");
    };
    let (reason, hint) = match status.code {
        403 if status.message.contains("exceeded quota") => (
            Reason::LimitExceeded,
            "remove a sandbox, or raise the quota",
        ),
        403 if status.message.contains(" cannot ") => (
            Reason::Setup,
            "grant the role that deploy/rbac.yaml defines",
        ),
        401 => (
            Reason::Setup,
            "renew the credentials of the kubeconfig, and run `sandboxctl stop`",
        ),
        404 => (
            Reason::NotFound,
            "check the profile's `kubernetes.namespace`",
        ),
        400 | 403 | 422 => (
            Reason::Setup,
            "change the profile, or the namespace, to suit",
        ),
        _ => (Reason::Unavailable, "try again"),
    };
    reason
        .because(format!("cannot {action}: {:.2000}", status.message))
        .hint(hint)
}
