"""The client's exceptions. A command or tool that fails returns a result instead of raising one of these."""

import errno
from typing import Any, ClassVar

import grpc
from google.rpc import error_details_pb2, status_pb2

HOST_ERRNOS = (errno.EIO, errno.ENOMEM, errno.ENOSPC)
"""The errors of a file in a sandbox that the host's own state can cause."""


class SandboxError(Exception):
    """The base class of the client's exceptions.

    `reason` is a stable error code, `hint` suggests a fix, and `retryable` is true if the same call may succeed later.
    """

    REASONS: ClassVar[tuple[str, ...]] = ("internal",)
    errno: int | None = None
    """The Linux error number, if the error concerns a file, directory or program in the sandbox."""
    stdout_bytes = b""
    """If the error cut a command short, the output until then. The same goes for `stderr_bytes`."""
    stderr_bytes = b""

    def __init__(self, message: str, hint: str | None = None, reason: str | None = None, retryable: bool = False):
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.retryable = retryable
        self.reason = reason or self.REASONS[0]

    def __str__(self) -> str:
        return f"{self.message} (hint: {self.hint})" if self.hint else self.message

    @property
    def caused_by_task(self) -> bool:
        """Whether the cause lies in the sandbox's own files, commands or Dockerfile, and not in the infrastructure."""
        if self.errno is not None:
            return self.errno not in HOST_ERRNOS
        return isinstance(self, _TASK_ERRORS)

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


class NotFound(SandboxError):
    """The sandbox, file, command or other resource does not exist."""

    REASONS: ClassVar[tuple[str, ...]] = ("not_found",)


class SandboxNotFound(NotFound):
    """The sandbox does not exist."""


class FileNotFound(NotFound):
    """A file or directory in the sandbox does not exist."""


class WorkingDirectoryNotFound(NotFound):
    """A command's `cwd` does not exist."""


class CommandNotFound(NotFound):
    """The program that a list of arguments names does not exist. A shell reports that as `exit_status`."""

    REASONS = ("command_not_found",)
    exit_status = 127


class AlreadyExists(SandboxError):
    """The name or path is already in use."""

    REASONS = ("already_exists",)


class InvalidInput(SandboxError):
    """An argument is invalid or ambiguous."""

    REASONS: ClassVar[tuple[str, ...]] = ("invalid_input", "ambiguous_match")


class IsADirectory(InvalidInput):
    """A path in the sandbox names a directory where a file is needed."""


class NotADirectory(InvalidInput):
    """A path in the sandbox names or leads through a file where a directory is needed."""


class NoMatch(InvalidInput):
    """The text to replace is not in the file."""


class SeveralMatches(InvalidInput):
    """The text to replace is in the file more than once."""

    REASONS = ("ambiguous_match",)


class Unauthorized(SandboxError):
    """Authentication failed."""

    REASONS = ("unauthorized",)


class PermissionDenied(SandboxError):
    """A role, a rule or a file's permissions do not allow the operation."""

    REASONS: ClassVar[tuple[str, ...]] = ("permission_denied", "denied", "blocked_address")


class FileAccessDenied(PermissionDenied):
    """The permissions of a file or directory in the sandbox do not allow the operation."""


class NotExecutable(PermissionDenied):
    """The program that a list of arguments names cannot be run. A shell reports that as `exit_status`."""

    REASONS = ("not_executable",)
    exit_status = 126


class UserNotAllowed(PermissionDenied):
    """An orchestrator named a user that the profile's `users` does not list."""


class SetupError(SandboxError):
    """The configuration is invalid, or the machine cannot provide what it requires."""

    REASONS = ("setup",)


class UnknownUser(SetupError):
    """The sandbox has no such user or group."""


class SingleUser(SetupError):
    """The sandbox can run as no other user than its own, because of its backend, its profile or the host."""


class PrebuiltOnly(SetupError):
    """The backend cannot run an image that the controller has built."""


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

    REASONS: ClassVar[tuple[str, ...]] = ("cancelled",)


class SandboxRemoved(Cancelled, SandboxNotFound):
    """The sandbox was removed during the operation, as happens when its TTL ends."""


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


class DiskLimitExceeded(OutcomeUnknown):
    """The sandbox was stopped during the operation, because its files exceed its disk limit."""


class Interrupted(Disconnected, OutcomeUnknown):
    """The controller was lost while it was making a change. The message says how to find out whether it did."""


class CommandFailed(SandboxError):
    """A command failed. Only `ExecResult.check` raises this exception."""

    REASONS = ("command_failed",)


class BuildFailed(SandboxError):
    """A Dockerfile is invalid, or one of its steps failed. `stdout` has the build's log."""

    REASONS = ("tool_failed",)


class ComposeError(SandboxError):
    """A Compose file is invalid, or has a key that sandboxes cannot honour."""

    REASONS = ("invalid_input",)


class ServiceFailed(SandboxError):
    """A Compose service exited with an error, or did not become healthy. `stdout` has its output."""

    REASONS = ("command_failed",)


_TASK_ERRORS = (
    BuildFailed,
    CommandFailed,
    ComposeError,
    DiskLimitExceeded,
    NoMatch,
    ServiceFailed,
    SeveralMatches,
    UnknownUser,
)
_GENERAL_ERRORS: list[type[SandboxError]] = [*SandboxError.__subclasses__(), CommandNotFound, NotExecutable]
_CLASS_BY_REASON = {
    reason: error_class
    for error_class in _GENERAL_ERRORS
    for reason in error_class.REASONS
    if error_class not in _TASK_ERRORS
}
_CLASS_BY_DETAIL: dict[tuple[str, str], type[SandboxError]] = {
    ("not_found", "no_sandbox"): SandboxNotFound,
    ("cancelled", "no_sandbox"): SandboxRemoved,
    ("not_found", "file"): FileNotFound,
    ("not_found", "working_directory"): WorkingDirectoryNotFound,
    ("permission_denied", "file"): FileAccessDenied,
    ("permission_denied", "working_directory"): FileAccessDenied,
    ("permission_denied", "unlisted_user"): UserNotAllowed,
    ("outcome_unknown", "disk_limit"): DiskLimitExceeded,
    ("setup", "prebuilt_only"): PrebuiltOnly,
    ("setup", "single_user"): SingleUser,
    ("setup", "unknown_user"): UnknownUser,
}
_CLASS_BY_ERRNO: dict[int | None, type[SandboxError]] = {errno.EISDIR: IsADirectory, errno.ENOTDIR: NotADirectory}


def of_reason(
    reason: str, message: str, hint: str | None, retryable: bool, detail: str = "", number: int | None = None
) -> SandboxError:
    """Creates the most specific exception for an error's reason, detail and error number."""
    error_class = _CLASS_BY_DETAIL.get((reason, detail)) or _CLASS_BY_REASON.get(reason, SandboxError)
    if detail == "build_failed":
        error_class = BuildFailed
    elif error_class is InvalidInput:
        error_class = _CLASS_BY_ERRNO.get(number, InvalidInput)
    error = error_class(message, hint, reason, retryable)
    error.errno = number
    return error


def interrupted(outcome: str, hint: str) -> Interrupted:
    """`outcome` says what may have happened, and `hint` how to find out."""
    return Interrupted(f"the connection to the controller was lost, so {outcome}", hint, "outcome_unknown")


def of_rpc(error: Any) -> SandboxError:
    """Converts a gRPC error. A controller that is shutting down counts as `Disconnected`, so that callers retry."""
    message = error.details() or ""
    info = _error_info(error)
    if info is not None and info.metadata.get("controller_stopping") != "true":
        metadata = dict(info.metadata)
        retryable = metadata.get("retryable") == "true"
        number = int(metadata["errno"]) if "errno" in metadata else None
        return of_reason(info.reason, message, metadata.get("hint"), retryable, metadata.get("detail", ""), number)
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
