//! Stops every command where it is. The daemon and its supervisors go on, but the commands' timeouts stand still.

use std::{
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use nix::{
    sys::signal::{self, Signal},
    unistd::Pid,
};
use sandboxd_proto::{Reason, Result, clock::StoppableClock};

use super::{pool, tree};
use crate::lock;

const POLL: Duration = Duration::from_millis(2);
/// A process that is slower than this to stop sleeps in the kernel, and stops before it runs again.
const MAX_POLLS: usize = 500;

/// What was stopped here, parents first. What was stopped before stays so afterwards.
static FROZEN: Mutex<Option<Vec<Pid>>> = Mutex::new(None);
static IS_BRIEF: AtomicBool = AtomicBool::new(false);

/// Counts the time in which commands can run. Their timeouts are measured on it.
pub(crate) static CLOCK: LazyLock<StoppableClock> = LazyLock::new(StoppableClock::default);

/// A command waits out a brief freeze, and is refused in any other.
pub(super) async fn check() -> Result<()> {
    while lock(&FROZEN).is_some() {
        if !IS_BRIEF.load(Ordering::Relaxed) {
            return Err(Reason::Paused
                .because("the sandbox is paused")
                .hint("resume it"));
        }
        tokio::time::sleep(10 * POLL).await;
    }
    Ok(())
}

pub(crate) async fn freeze(is_brief: bool) {
    IS_BRIEF.store(is_brief, Ordering::Relaxed);
    lock(&FROZEN).get_or_insert_default();
    CLOCK.set_stopped(true);
    settle().await
}

/// Also for a command that was on its way as the freeze began.
pub(super) async fn settle() {
    for _ in 0..MAX_POLLS {
        if is_still() {
            return;
        }
        tokio::time::sleep(POLL).await;
    }
}

/// Signals whatever still runs.
fn is_still() -> bool {
    let mut frozen = lock(&FROZEN);
    let Some(stopped) = frozen.as_mut() else {
        return true;
    };
    let supervisors = pool::supervisors();
    let mut running = tree::descendants(Pid::this(), &Default::default());
    running.retain(|process| !supervisors.contains(process) && tree::is_running(*process));
    for process in &running {
        let _ = signal::kill(*process, Signal::SIGSTOP);
    }
    let (is_still, known) = (
        running.is_empty(),
        std::collections::BTreeSet::from_iter(stopped.iter().copied()),
    );
    stopped.extend(
        running
            .into_iter()
            .filter(|process| !known.contains(process)),
    );
    is_still
}

/// Children go first, so that no shell finds its job stopped.
pub(crate) fn thaw() {
    for process in lock(&FROZEN).take().into_iter().flatten().rev() {
        let _ = signal::kill(process, Signal::SIGCONT);
    }
    CLOCK.set_stopped(false);
}

/// For when the controller has gone.
pub(crate) fn thaw_if_brief() {
    if IS_BRIEF.load(Ordering::Relaxed) {
        thaw();
    }
}
