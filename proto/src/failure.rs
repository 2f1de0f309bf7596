//! The one error type, and its form on the wire.

use std::{collections::HashMap, fmt, io};

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// What went wrong and what to do next, in words for a person or a model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
    pub hint: Option<String>,
    /// For the programs' own use. It is not part of the library's API.
    #[doc(hidden)]
    pub detail: Option<Detail>,
}

/// A cause that our own code must tell from others of the same [`Reason`], so that it never has to read a message.
///
/// A sandbox can send any detail, so one may only decide how a failure is presented.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// The sandbox has no such user or group.
    UnknownUser,
    /// The sandbox lacks the shell that was asked for.
    MissingShell,
    /// The daemon cannot use its workspace or its working directory.
    UnusableDirectory,
    /// `sandboxd jail` could not isolate a daemon.
    JailFailed,
    /// A backend has already said why the daemon cannot be reached.
    ExplainedByBackend,
    /// The sandbox does not exist, or has just been removed.
    NoSandbox,
    /// The profile's `users` does not list the user that an orchestrator has named.
    UnlistedUser,
    /// A file in the sandbox could not be read, written or run, with this errno.
    File(i32),
    /// A command could not enter its working directory, with this errno.
    WorkingDirectory(i32),
    /// A Dockerfile or one of its steps is at fault.
    BuildFailed,
    /// The backend takes only prebuilt images.
    PrebuiltOnly,
    /// The sandbox can run as no other user than its own.
    SingleUser,
    /// The sandbox was stopped because its files exceed its disk limit.
    DiskLimit,
    /// This process has lost its own connection. It is never sent, because it would not be true of the receiver.
    ConnectionLost,
}

impl Detail {
    /// Every detail that is sent, with `errno` for those that have one.
    fn all(errno: i32) -> [Self; 13] {
        [
            Self::UnknownUser,
            Self::MissingShell,
            Self::UnusableDirectory,
            Self::JailFailed,
            Self::ExplainedByBackend,
            Self::NoSandbox,
            Self::UnlistedUser,
            Self::File(errno),
            Self::WorkingDirectory(errno),
            Self::BuildFailed,
            Self::PrebuiltOnly,
            Self::SingleUser,
            Self::DiskLimit,
        ]
    }

    fn name(self) -> &'static str {
        match self {
            Self::UnknownUser => "unknown_user",
            Self::MissingShell => "missing_shell",
            Self::UnusableDirectory => "unusable_directory",
            Self::JailFailed => "jail_failed",
            Self::ExplainedByBackend => "explained_by_backend",
            Self::NoSandbox => "no_sandbox",
            Self::UnlistedUser => "unlisted_user",
            Self::File(_) => "file",
            Self::WorkingDirectory(_) => "working_directory",
            Self::BuildFailed => "build_failed",
            Self::PrebuiltOnly => "prebuilt_only",
            Self::SingleUser => "single_user",
            Self::DiskLimit => "disk_limit",
            Self::ConnectionLost => "connection_lost",
        }
    }

    pub fn errno(self) -> Option<i32> {
        match self {
            Self::File(errno) | Self::WorkingDirectory(errno) => Some(errno),
            _ => None,
        }
    }

    fn add_to(self, metadata: &mut HashMap<String, String>) {
        if self == Self::ConnectionLost {
            return;
        }
        metadata.insert("detail".to_owned(), self.name().to_owned());
        if let Some(errno) = self.errno() {
            metadata.insert("errno".to_owned(), errno.to_string());
        }
    }

    fn from_metadata(metadata: &HashMap<String, String>) -> Option<Self> {
        let name = metadata.get("detail")?;
        let errno = metadata.get("errno").and_then(|text| text.parse().ok());
        Self::all(errno.unwrap_or_default())
            .into_iter()
            .find(|detail| detail.name() == name)
    }
}

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $code:ident;)*) => {
        /// The kinds of failure that a caller treats differently.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason {
            $($(#[$doc])* $variant,)*
        }

        impl Reason {
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)* _ => None }
            }

            fn code(self) -> Code {
                match self { $(Self::$variant => Code::$code,)* }
            }
        }
    };
}

reasons! {
    NotFound = "not_found", NotFound;
    AlreadyExists = "already_exists", AlreadyExists;
    InvalidInput = "invalid_input", InvalidArgument;
    AmbiguousMatch = "ambiguous_match", InvalidArgument;
    /// The file is no longer what the caller saw.
    StaleFile = "stale_file", Aborted;
    /// The operating system refused.
    PermissionDenied = "permission_denied", PermissionDenied;
    /// Policy or an operator refused.
    Denied = "denied", PermissionDenied;
    /// The controller or an outside service refused the credential.
    Unauthorized = "unauthorized", Unauthenticated;
    /// An outside service refused the request itself.
    Rejected = "rejected", FailedPrecondition;
    /// A tool ran, and its answer is not what it declares.
    InvalidOutput = "invalid_output", DataLoss;
    /// A user's own tool reported that it failed.
    ToolFailed = "tool_failed", Aborted;
    /// The tool is there, but `search_tools` must bind it first.
    NotBound = "not_bound", FailedPrecondition;
    /// The account with an outside service is used up.
    NoCredit = "no_credit", ResourceExhausted;
    RateLimited = "rate_limited", ResourceExhausted;
    /// Outgoing data holds one of the operator's secrets.
    SecretFound = "secret_found", PermissionDenied;
    BlockedAddress = "blocked_address", PermissionDenied;
    CommandNotFound = "command_not_found", NotFound;
    NotExecutable = "not_executable", FailedPrecondition;
    /// The profile, the options or the machine cannot give what was asked for.
    Setup = "setup", FailedPrecondition;
    /// The sandbox takes no calls until it is resumed.
    Paused = "paused", FailedPrecondition;
    /// The sandbox takes no calls until its lease is renewed. Nothing has run.
    LeaseEnded = "lease_ended", FailedPrecondition;
    LimitExceeded = "limit_exceeded", ResourceExhausted;
    Unavailable = "unavailable", Unavailable;
    TimedOut = "timed_out", DeadlineExceeded;
    Cancelled = "cancelled", Cancelled;
    /// The call was cut off, and may or may not have taken effect.
    OutcomeUnknown = "outcome_unknown", Unknown;
    Internal = "internal", Internal;
}

impl Reason {
    /// A failure for this reason.
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure {
            reason: self,
            message: message.into(),
            hint: None,
            detail: None,
        }
    }

    /// Whether the same call may work later.
    pub fn retryable(self) -> bool {
        matches!(self, Self::Unavailable | Self::TimedOut | Self::RateLimited)
    }
}

impl Failure {
    #[must_use]
    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self {
            hint: Some(hint.into()),
            ..self
        }
    }

    /// Sets the hint, unless there already is one.
    #[must_use]
    pub fn default_hint(mut self, hint: impl Into<String>) -> Self {
        self.hint.get_or_insert_with(|| hint.into());
        self
    }

    #[doc(hidden)]
    #[must_use]
    pub fn detail(self, detail: Detail) -> Self {
        Self {
            detail: Some(detail),
            ..self
        }
    }

    /// The failure of work whose caller has disconnected.
    pub fn caller_gone() -> Self {
        Reason::Cancelled.because("the caller has gone")
    }

    /// Converts an operating system error. `action` completes "cannot ...".
    pub fn io(action: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        use io::ErrorKind as Kind;
        let error = error.into();
        let reason = match error.kind() {
            Kind::NotFound => Reason::NotFound,
            Kind::AlreadyExists | Kind::DirectoryNotEmpty => Reason::AlreadyExists,
            Kind::PermissionDenied | Kind::ReadOnlyFilesystem => Reason::PermissionDenied,
            Kind::StorageFull | Kind::QuotaExceeded | Kind::FileTooLarge | Kind::OutOfMemory => {
                Reason::LimitExceeded
            }
            Kind::ArgumentListTooLong => Reason::LimitExceeded,
            Kind::InvalidInput | Kind::InvalidData | Kind::InvalidFilename => Reason::InvalidInput,
            Kind::IsADirectory | Kind::NotADirectory => Reason::InvalidInput,
            Kind::TimedOut => Reason::TimedOut,
            Kind::BrokenPipe | Kind::ConnectionRefused | Kind::ConnectionReset => {
                Reason::Unavailable
            }
            Kind::UnexpectedEof | Kind::WouldBlock => Reason::Unavailable,
            _ => Reason::Internal,
        };
        let cause = error.to_string();
        let cause = cause.split(" (os error").next().unwrap_or_default();
        reason.because(format!("cannot {action}: {cause}"))
    }
}

const MESSAGE_PREFIX: &str = "error: ";
const HINT_PREFIX: &str = "\nhint: ";

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{MESSAGE_PREFIX}{}", self.message)?;
        if let Some(hint) = &self.hint {
            write!(out, "{HINT_PREFIX}{hint}")?;
        }
        Ok(())
    }
}

impl Failure {
    /// Reads back a failure that another process has printed with `Display`. Any other text becomes the message.
    #[doc(hidden)]
    pub fn from_printed(reason: Reason, printed: &str) -> Self {
        let text = printed.trim().trim_start_matches(MESSAGE_PREFIX);
        match text.split_once(HINT_PREFIX) {
            Some((message, hint)) => reason.because(message).hint(hint),
            None => reason.because(text),
        }
    }
}

impl std::error::Error for Failure {}

impl From<crate::controller::ToolError> for Failure {
    fn from(error: crate::controller::ToolError) -> Self {
        Self {
            reason: Reason::from_name(&error.reason).unwrap_or(Reason::Internal),
            message: error.message,
            hint: error.hint,
            detail: None,
        }
    }
}

/// A status travels in HTTP/2 headers, where a long one would break the stream.
const MAX_WIRE_TEXT: usize = 2000;

fn truncate(text: &str) -> String {
    match text.floor_char_boundary(MAX_WIRE_TEXT) {
        end if end < text.len() => format!("{}…", &text[..end]),
        _ => text.to_owned(),
    }
}

impl Failure {
    /// Converts to a status whose `ErrorInfo` also has `controller_stopping: "true"`. Clients treat such a status as a
    /// lost connection, which the reason alone (`unavailable`) does not tell them.
    pub fn into_stopping_status(self) -> Status {
        let metadata = HashMap::from([("controller_stopping".to_owned(), "true".to_owned())]);
        self.into_status(metadata)
    }

    fn into_status(self, mut metadata: HashMap<String, String>) -> Status {
        metadata.insert("retryable".to_owned(), self.reason.retryable().to_string());
        if let Some(hint) = &self.hint {
            metadata.insert("hint".to_owned(), truncate(hint));
        }
        if let Some(detail) = self.detail {
            detail.add_to(&mut metadata);
        }
        let details = ErrorDetails::with_error_info(self.reason.name(), "sandboxd", metadata);
        Status::with_error_details(self.reason.code(), truncate(&self.message), details)
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        failure.into_status(HashMap::new())
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let message = truncate(status.message());
        if let Some(info) = status.get_details_error_info() {
            let reason = Reason::from_name(&info.reason).unwrap_or(Reason::Internal);
            return Self {
                reason,
                message,
                hint: info.metadata.get("hint").map(|hint| truncate(hint)),
                detail: Detail::from_metadata(&info.metadata),
            };
        }
        match status.code() {
            Code::OutOfRange | Code::ResourceExhausted => Reason::LimitExceeded.because(message),
            Code::Unimplemented => Reason::Setup
                .because("the other end is of another version and does not know this call")
                .hint("run `sandboxctl stop`, then try again"),
            _ => Reason::Unavailable
                .because(format!("the connection was lost ({message})"))
                .detail(Detail::ConnectionLost),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_crosses_the_wire_whole() {
        let failure = Reason::StaleFile
            .because("café changed\nsince")
            .hint("read it again");
        assert_eq!(Failure::from(Status::from(failure.clone())), failure);
    }

    #[test]
    fn each_detail_crosses_the_wire() {
        for detail in Detail::all(21) {
            let status = Status::from(Reason::Setup.because("any").detail(detail));
            assert_eq!(Failure::from(status).detail, Some(detail));
        }
    }

    #[test]
    fn a_lost_connection_is_not_passed_on_as_the_receivers_own() {
        let lost = Failure::from(Status::unknown("h2 protocol error"));
        assert_eq!(lost.detail, Some(Detail::ConnectionLost));
        assert_eq!(Failure::from(Status::from(lost)).detail, None);
    }

    #[test]
    fn a_detail_of_a_later_release_is_ignored() {
        let failure = Reason::Setup.because("any");
        let metadata = HashMap::from([("detail".to_owned(), "unheard_of".to_owned())]);
        assert_eq!(
            Failure::from(failure.clone().into_status(metadata)),
            failure
        );
    }

    #[test]
    fn a_printed_failure_is_read_back() {
        let plain = Reason::Setup.because("first line\nsecond line");
        for failure in [plain.clone(), plain.hint("try again")] {
            let printed = format!("{failure}\n");
            assert_eq!(Failure::from_printed(Reason::Setup, &printed), failure);
        }
    }

    #[test]
    fn a_stopping_status_has_the_flag_that_clients_read() {
        let failure = Reason::Unavailable.because("stopping").hint("try again");
        let status = failure.clone().into_stopping_status();
        let info = status.get_details_error_info().unwrap();
        assert_eq!(info.metadata["controller_stopping"], "true");
        assert_eq!(Failure::from(status), failure);
    }

    #[test]
    fn a_long_message_is_cut_on_a_character() {
        let status = Status::from(Reason::NotFound.because("€".repeat(5000)));
        assert_eq!(status.message(), format!("{}…", "€".repeat(666)));
    }
}
