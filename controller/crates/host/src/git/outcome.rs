//! Converts the way that git exited into a failure with a reason and a hint.
//!
//! Git has one exit status for all errors, so they are told apart by its messages. `LC_ALL=C` keeps those in English.

use sandboxd_proto::{Reason, Result};

use super::Remote;

/// The outcome of a git command.
pub struct GitOutput {
    pub succeeded: bool,
    pub output: Vec<u8>,
    /// The last lines of git's standard error, without its progress reports.
    pub stderr_tail: String,
}

impl GitOutput {
    /// Returns the output of a local command, or an error if the command failed.
    pub fn checked(self) -> Result<Vec<u8>> {
        if self.succeeded {
            return Ok(self.output);
        }
        if self.stderr_mentions(&["out of memory"]) {
            return Err(Reason::LimitExceeded
                .because("the commits need more memory to check than git on the host may take"));
        }
        Err(Reason::Internal.because(format!("git failed on the host: {}", self.stderr_tail)))
    }

    /// Returns the output of a command that contacted `remote`, or an error that quotes the forge's own message.
    pub fn checked_remote(self, remote: &Remote) -> Result<Vec<u8>> {
        if self.succeeded {
            return Ok(self.output);
        }
        let mut lines = Vec::new();
        for line in self.stderr_tail.lines() {
            // Git says this when the forge asks for a login and prompts are off.
            if line.contains("could not read Username") {
                lines.push("authentication failed");
            } else {
                lines.push(line);
            }
        }
        let (reason, hint) = self.classify_remote_error(remote);
        Err(reason
            .because(format!("{}: {}", remote.url, lines.join("\n")))
            .hint(hint))
    }

    /// Returns a reason and a hint.
    fn classify_remote_error(&self, remote: &Remote) -> (Reason, &'static str) {
        const UNAUTHORIZED: [&str; 4] = [
            "could not read username",
            "authentication failed",
            "error: 401",
            "error: 403",
        ];
        if self.stderr_mentions(&["error: 429", "rate limit"]) {
            return (Reason::RateLimited, "wait, and try again");
        }
        if self.stderr_mentions(&UNAUTHORIZED) {
            let hint = if remote.authorization.is_some() {
                "the forge refused the profile's credential; the operator must check that it is valid and has this right"
            } else {
                "check the name; a private repository needs `credential` in the profile"
            };
            return (Reason::Unauthorized, hint);
        }
        if self.stderr_mentions(&["not found", "error: 404"]) {
            let hint = "check the name, and that the profile's credential can see it";
            return (Reason::NotFound, hint);
        }
        if self.stderr_mentions(&["returned error: 30"]) {
            let hint = "the forge redirects, which is never followed; use the repository's current name, and check forge_url";
            return (Reason::NotFound, hint);
        }
        (Reason::Unavailable, "try again")
    }

    /// `phrases` must be in lower case.
    fn stderr_mentions(&self, phrases: &[&str]) -> bool {
        let stderr = self.stderr_tail.to_lowercase();
        phrases.iter().any(|phrase| stderr.contains(phrase))
    }
}
