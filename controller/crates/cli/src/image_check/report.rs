//! The result of each check, and the table or JSON that shows them.

use sandboxd_proto::{Failure, Result};
use serde_json::json;

use crate::display;

pub(super) struct Row {
    pub check: String,
    /// `None` if the check was skipped.
    pub outcome: Option<Result<()>>,
    pub detail: String,
}

impl Row {
    pub(super) fn passed(check: String, detail: String) -> Self {
        Self {
            check,
            outcome: Some(Ok(())),
            detail,
        }
    }

    pub(super) fn failed(check: String, failure: Failure) -> Self {
        Self {
            check,
            outcome: Some(Err(failure)),
            detail: String::new(),
        }
    }

    pub(super) fn skipped(check: String, cause: &str) -> Self {
        Self {
            check,
            outcome: None,
            detail: cause.into(),
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(self.outcome, Some(Err(_)))
    }

    fn result(&self) -> &'static str {
        match self.outcome {
            None => "skipped",
            Some(Ok(())) => "ok",
            Some(Err(_)) => "failed",
        }
    }

    fn message(&self) -> &str {
        match &self.outcome {
            Some(Err(failure)) => &failure.message,
            _ => &self.detail,
        }
    }

    fn fix(&self) -> Option<&str> {
        match &self.outcome {
            Some(Err(failure)) => failure.hint.as_deref().filter(|hint| !hint.is_empty()),
            _ => None,
        }
    }
}

pub(super) fn print_json(image: &str, passed: bool, rows: &[Row]) {
    let mut checks = Vec::new();
    for row in rows {
        checks.push(json!({
            "check": row.check,
            "result": row.result(),
            "detail": row.message(),
            "fix": row.fix(),
        }));
    }
    display::json(&json!({"image": image, "ok": passed, "checks": checks}));
}

pub(super) fn print_table(rows: &[Row]) {
    let mut lines = vec![["CHECK", "RESULT", "DETAIL"].map(str::to_owned)];
    for row in rows {
        let words: Vec<_> = row.message().split_whitespace().collect();
        lines.push([row.check.clone(), row.result().to_owned(), words.join(" ")]);
        if let Some(fix) = row.fix() {
            lines.push([String::new(), String::new(), format!("fix: {fix}")]);
        }
    }
    display::table(lines);
}
