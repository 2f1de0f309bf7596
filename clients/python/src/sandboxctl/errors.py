"""The client's exceptions. A command or tool that fails returns a result instead of raising one of these."""

from typing import Any, ClassVar

import grpc
from google.rpc import error_details_pb2, status_pb2


class SandboxError(Exception):
    """The base class of the client's exceptions.

    `reason` is a stable error code, `hint` suggests a fix, and `retryable` is true if the same call may succeed later.
    """

    REASONS: ClassVar[tuple[str, ...]] = ("internal",)

    def __init__(self, message: str, hint: str | None = None, reason: str | None = None, retryable: bool = False):
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.retryable = retryable
        self.reason = reason or self.REASONS[0]

    def __str__(self) -> str:
        return f"{self.message} (hint: {self.hint})" if self.hint else self.message


class NotFound(SandboxError):
    """The sandbox, file, command or other resource does not exist."""

    REASONS = ("not_found", "command_not_found")


class AlreadyExists(SandboxError):
    """The name or path is already in use."""

    REASONS = ("already_exists",)


class InvalidInput(SandboxError):
    """An argument is invalid or ambiguous."""

    REASONS = ("invalid_input", "ambiguous_match")


class Unauthorized(SandboxError):
    """Authentication failed."""

    REASONS = ("unauthorized",)


class PermissionDenied(SandboxError):
    """A role, a rule or a file's permissions do not allow the operation."""

    REASONS = ("permission_denied", "denied", "blocked_address", "not_executable")


class SetupError(SandboxError):
    """The configuration is invalid, or the machine cannot provide what it requires."""

    REASONS = ("setup",)


class LimitExceeded(SandboxError):
    """A size limit or a quota was exceeded."""

    REASONS = ("limit_exceeded",)


class Paused(SandboxError):
    """The sandbox is paused, and rejects calls until it is resumed."""

    REASONS = ("paused",)


class LeaseEnded(SandboxError):
    """The sandbox's lease has expired, so the operation did not run. Renew the lease to revive the sandbox."""

    REASONS = ("lease_ended",)


class Cancelled(SandboxError):
    """The operation was cancelled before it finished."""

    REASONS = ("cancelled",)


class TimedOut(SandboxError):
    """The operation exceeded its timeout."""

    REASONS = ("timed_out",)


class Unavailable(SandboxError):
    """The sandbox, or a service that the operation needs, is unavailable."""

    REASONS = ("unavailable",)


class Disconnected(Unavailable):
    """The controller itself is unreachable."""


class OutcomeUnknown(SandboxError):
    """The operation was interrupted, and may or may not have taken effect."""

    REASONS = ("outcome_unknown",)


class CommandFailed(SandboxError):
    """A command failed. Only `ExecResult.check` raises this exception."""

    REASONS = ("command_failed",)


def of_reason(reason: str, message: str, hint: str | None, retryable: bool) -> SandboxError:
    """Creates the exception that corresponds to an error reason."""
    for error_class in SandboxError.__subclasses__():
        if reason in error_class.REASONS:
            return error_class(message, hint, reason, retryable)
    return SandboxError(message, hint, reason, retryable)


def of_rpc(error: Any) -> SandboxError:
    """Converts a gRPC error. A controller that is shutting down counts as `Disconnected`, so that callers retry."""
    message = error.details() or ""
    info = _error_info(error)
    if info is not None and info.metadata.get("controller_stopping") != "true":
        retryable = info.metadata.get("retryable") == "true"
        return of_reason(info.reason, message, info.metadata.get("hint"), retryable)
    if error.code() in (grpc.StatusCode.OUT_OF_RANGE, grpc.StatusCode.RESOURCE_EXHAUSTED):
        return LimitExceeded(message)
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        hint = "use the same version of the client and the controller"
        return SetupError("the controller does not support this method", hint)
    hint = "check that the controller is running, and that its address and certificate are correct"
    return Disconnected(f"cannot reach the controller: {message}", hint, retryable=True)


def _error_info(error: Any) -> Any:
    """Returns the `ErrorInfo` that the controller attached, or None if the error came from gRPC itself."""
    trailers = dict(iter(error.trailing_metadata() or ()))
    status = status_pb2.Status.FromString(trailers.get("grpc-status-details-bin") or b"")
    info = error_details_pb2.ErrorInfo()
    for detail in status.details:
        if detail.Unpack(info):
            return info
    return None
