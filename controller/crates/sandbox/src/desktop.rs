//! A sandbox's X desktop, which `sandboxd desktop` starts and drives.

use std::time::Duration;

use sandboxd_proto::{Failure, Reason, Result};
use serde_json::{Value, json};

use crate::{Clock, Daemon, ProgramOutput, helper_program, with_timeout};

const START_TIMEOUT: Duration = Duration::from_secs(50);
/// The X display, unless the profile names another.
pub(crate) const DISPLAY: &str = ":99";
const MAX_SCREENSHOT: usize = 5 << 20;

impl Daemon {
    /// Returns what the action prints, which for a screenshot is a PNG.
    pub async fn desktop(&self, action: &Value) -> Result<Vec<u8>> {
        let ProgramOutput {
            stdout,
            stderr_tail,
            exit,
        } = self
            .run(
                helper_program("desktop"),
                action.to_string().as_bytes(),
                MAX_SCREENSHOT,
            )
            .await?;
        let reason = match exit.code {
            Some(0) => return Ok(stdout),
            Some(2) => Reason::InvalidInput,
            _ => Reason::Setup,
        };
        Err(Failure::from_printed(reason, &stderr_tail).default_hint("try again"))
    }

    /// Starts the desktop, unless it already runs.
    pub async fn start_desktop(&self) -> Result<()> {
        let timed_out = || {
            Reason::TimedOut
                .because("the desktop did not start in time")
                .hint("try again")
        };
        with_timeout(
            Clock::Real,
            START_TIMEOUT,
            self.desktop(&json!({"action": "start"})),
            timed_out,
        )
        .await?;
        Ok(())
    }
}
