//! Why a model's reply ended. Each provider has its own values for `finish_reason`.

/// The variants are ordered from best to worst, so that `max` keeps the worst.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum FinishReason {
    Complete,
    ToolCalls,
    /// A limit on tokens cut the reply short.
    Length,
    /// A content filter cut the reply short, or the model refused.
    Filtered,
    /// Holds the provider's `finish_reason`.
    Failed(String),
}

const FAILED_KEYWORDS: [&str; 11] = [
    "error",
    "fail",
    "malformed",
    "invalid",
    "unexpected",
    "abort",
    "cancel",
    "timeout",
    "insufficient",
    "missing",
    "too_many",
];
const FILTERED_KEYWORDS: [&str; 9] = [
    "filter",
    "safety",
    "refusal",
    "recitation",
    "blocklist",
    "prohibited",
    "spii",
    "sensitive",
    "guardrail",
];
const LENGTH_KEYWORDS: [&str; 4] = [
    "length",
    "max_tokens",
    "max_output_tokens",
    "context_window",
];

impl FinishReason {
    /// Matches substrings, since servers combine reasons, as in `function_call_filter: MALFORMED_FUNCTION_CALL`. Any
    /// other reason is one of the many words for a normal end, such as `stop`, `end_turn` or `eos`.
    pub(super) fn parse(reason: &str) -> Self {
        let lower_case = reason.to_lowercase();
        let has_any = |words: &[&str]| words.iter().any(|word| lower_case.contains(word));
        match lower_case.as_str() {
            "tool_calls" | "function_call" | "tool_use" => Self::ToolCalls,
            "other" => Self::Failed(reason.into()),
            _ if has_any(&FAILED_KEYWORDS) => Self::Failed(reason.into()),
            _ if has_any(&FILTERED_KEYWORDS) => Self::Filtered,
            _ if has_any(&LENGTH_KEYWORDS) => Self::Length,
            _ => Self::Complete,
        }
    }
}
