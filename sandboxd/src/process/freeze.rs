//! Pauses every command with SIGSTOP. The daemon and its supervisors keep running, but command timeouts are paused too.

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

const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// A process that takes more polls than this to stop is asleep in the kernel, and will stop before it runs again.
const MAX_POLLS: usize = 500;

/// While frozen, the processes that the freeze stopped, parents first. Processes that were already stopped are not
/// listed, so they stay stopped after the thaw.
static FROZEN: Mutex<Option<Vec<Pid>>> = Mutex::new(None);
static IS_BRIEF: AtomicBool = AtomicBool::new(false);

/// Counts the time in which commands can run. Their timeouts are measured on it.
pub(crate) static CLOCK: LazyLock<StoppableClock> = LazyLock::new(StoppableClock::default);

/// Waits for a brief freeze to end. Fails during any other freeze.
pub(super) async fn ensure_not_frozen() -> Result<()> {
    while lock(&FROZEN).is_some() {
        if !IS_BRIEF.load(Ordering::Relaxed) {
            return Err(Reason::Paused
                .because("the sandbox is paused")
                .hint("resume it"));
        }
        tokio::time::sleep(10 * POLL_INTERVAL).await;
    }
    Ok(())
}

pub(crate) async fn freeze(is_brief: bool) {
    IS_BRIEF.store(is_brief, Ordering::Relaxed);
    lock(&FROZEN).get_or_insert_default();
    CLOCK.set_stopped(true);
    wait_until_stopped().await
}

/// While frozen, stops processes until none runs. Also called after a launch, which may have raced with the freeze.
pub(super) async fn wait_until_stopped() {
    for _ in 0..MAX_POLLS {
        if stop_running_processes() {
            return;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Sends SIGSTOP to every command process that still runs. Returns true if there was none.
fn stop_running_processes() -> bool {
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
    let all_stopped = running.is_empty();
    let known: std::collections::BTreeSet<Pid> = stopped.iter().copied().collect();
    running.retain(|process| !known.contains(process));
    stopped.extend(running);
    all_stopped
}

/// Resumes the frozen processes. Children resume first, so that no shell sees its job stopped.
pub(crate) fn thaw() {
    for process in lock(&FROZEN).take().into_iter().flatten().rev() {
        let _ = signal::kill(process, Signal::SIGCONT);
    }
    CLOCK.set_stopped(false);
}

/// Ends a brief freeze whose controller has disconnected.
pub(crate) fn thaw_if_brief() {
    if IS_BRIEF.load(Ordering::Relaxed) {
        thaw();
    }
}
