//! Why `calculate` could not evaluate an expression.

use sandboxd_proto::{Failure, Reason};
use serde::{Deserialize, Serialize};

/// The error is serialized on its way back from the worker process.
#[derive(Debug, Deserialize, Serialize)]
pub(super) enum EvalError {
    /// A number or the running time exceeded its limit.
    TooLarge,
    Invalid {
        message: String,
        hint: String,
    },
}

impl EvalError {
    pub(super) fn invalid(message: impl Into<String>) -> Self {
        Self::with_hint(message, "correct the expression")
    }

    pub(super) fn with_hint(message: impl Into<String>, hint: &str) -> Self {
        Self::Invalid {
            message: message.into(),
            hint: hint.to_owned(),
        }
    }

    pub(super) fn division_by_zero() -> Self {
        Self::invalid("that divides by zero")
    }

    pub(super) fn not_real() -> Self {
        Self::invalid("that has no value among the real numbers")
    }

    pub(super) fn lost_to_rounding() -> Self {
        Self::with_hint(
            "rounding leaves no digit of the result known",
            "rewrite it so that no nearly equal numbers are subtracted",
        )
    }

    pub(super) fn into_failure(self) -> Failure {
        match self {
            Self::TooLarge => Reason::LimitExceeded
                .because("that takes more than a second, or a number in it is too long")
                .hint("use smaller numbers, or work with logarithms"),
            Self::Invalid { message, hint } => Reason::InvalidInput.because(message).hint(hint),
        }
    }
}
