"""What can go wrong. A command that fails, and a tool that does, are results and not errors."""

from typing import Any, ClassVar

import grpc
from google.rpc import error_details_pb2, status_pb2


class SandboxError(Exception):
    """`reason` is a stable word, `hint` is the next step, and `retryable` says that the same call may work later."""

    REASONS: ClassVar[tuple[str, ...]] = ("internal",)

    def __init__(self, message: str, hint: str | None = None, reason: str | None = None, retryable: bool = False):
        super().__init__(message)
        self.message, self.hint, self.retryable = message, hint, retryable
        self.reason = reason or self.REASONS[0]

    def __str__(self) -> str:
        return f"{self.message} (hint: {self.hint})" if self.hint else self.message


class NotFound(SandboxError):
    REASONS = ("not_found", "command_not_found")


class AlreadyExists(SandboxError):
    REASONS = ("already_exists",)


class InvalidInput(SandboxError):
    REASONS = ("invalid_input", "ambiguous_match")


class Unauthorized(SandboxError):
    REASONS = ("unauthorized",)


class PermissionDenied(SandboxError):
    REASONS = ("permission_denied", "denied", "blocked_address", "not_executable")


class SetupError(SandboxError):
    REASONS = ("setup",)


class LimitExceeded(SandboxError):
    REASONS = ("limit_exceeded",)


class Paused(SandboxError):
    REASONS = ("paused",)


class LeaseEnded(SandboxError):
    """The sandbox is stopped until its lease is renewed. Nothing has run."""

    REASONS = ("lease_ended",)


class Cancelled(SandboxError):
    REASONS = ("cancelled",)


class TimedOut(SandboxError):
    REASONS = ("timed_out",)


class Unavailable(SandboxError):
    REASONS = ("unavailable",)


class Disconnected(Unavailable):
    """It is the controller itself that cannot be reached."""


class OutcomeUnknown(SandboxError):
    """It was cut off, and may or may not have taken effect."""

    REASONS = ("outcome_unknown",)


class CommandFailed(SandboxError):
    """Only `ExecResult.check` raises it."""

    REASONS = ("command_failed",)


def of_reason(reason: str, message: str, hint: str | None, retryable: bool) -> SandboxError:
    kind = next((kind for kind in SandboxError.__subclasses__() if reason in kind.REASONS), SandboxError)
    return kind(message, hint, reason, retryable)


def of_rpc(error: Any) -> SandboxError:
    message, details = error.details() or "", dict(iter(error.trailing_metadata() or ())).get("grpc-status-details-bin")
    info = error_details_pb2.ErrorInfo()
    is_ours = any(detail.Unpack(info) for detail in status_pb2.Status.FromString(details or b"").details)
    if is_ours and message != "the controller is stopping":
        return of_reason(info.reason, message, info.metadata.get("hint"), info.metadata.get("retryable") == "true")
    if error.code() in (grpc.StatusCode.OUT_OF_RANGE, grpc.StatusCode.RESOURCE_EXHAUSTED):
        return LimitExceeded(message)
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return SetupError("the controller does not know this call", "use a client and a controller of one release")
    hint = "check that it runs, and its address and certificate"
    return Disconnected(f"the controller cannot be reached: {message}", hint, retryable=True)
