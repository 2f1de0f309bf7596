//! Ends a sandbox's daemon on a SIGTERM from outside the sandbox, such as from systemd or a container engine.
//!
//! The kernel drops every signal that PID 1 neither handles nor blocks, which is why a command cannot end the daemon. So
//! the daemon blocks SIGTERM, reads it from a signalfd, and acts only if the sender has no ID in its PID namespace. A
//! [`filter`] refuses the calls with which a command could pass for such a sender.
#![allow(unsafe_code, reason = "registering a descriptor with the runtime")]

mod filter;

use std::{
    future::pending,
    io,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};
use sandboxd_proto::{Failure, Reason};
use tokio::{
    io::{Interest, unix::AsyncFd},
    time,
};

use crate::{process, renames};

/// How long commands have to end by themselves. A machine that shuts down is busy, with all its sandboxes ending at once.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
/// How long a shutdown waits for a directory that is half moved.
const RENAME_TIMEOUT: Duration = Duration::from_secs(2);

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

pub(crate) fn has_begun() -> bool {
    HAS_BEGUN.load(Ordering::Relaxed)
}

/// Starts to collect SIGTERM. Call this on the main thread before any other starts, so that all of them block the signal.
///
/// Returns `None` unless the daemon is PID 1, because any other process dies of SIGTERM anyway. Also returns `None` where
/// the filter cannot be installed, so that the daemon stays out of its commands' reach.
pub(crate) fn watch() -> Option<SignalFd> {
    if std::process::id() != 1 {
        return None;
    }
    filter::install().ok()?;
    let mask = SigSet::from(Signal::SIGTERM);
    let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
    let signals = SignalFd::with_flags(&mask, flags).ok()?;
    mask.thread_block().ok()?;
    Some(signals)
}

/// Waits for a SIGTERM from outside, and ends every command.
///
/// The daemon exits with the returned failure, because Kubernetes does not restart a container that exits with 0.
pub(crate) async fn on_sigterm(signals: Option<SignalFd>) -> Failure {
    let Some(signals) = signals else {
        return pending().await;
    };
    if let Err(error) = wait_for_outside_sender(signals).await {
        return Failure::io("wait for signals", error);
    }
    HAS_BEGUN.store(true, Ordering::Relaxed);
    process::thaw();
    process::terminate_all(GRACE_PERIOD).await;
    let _ = time::timeout(RENAME_TIMEOUT, renames::wait_until_settled()).await;
    Reason::Unavailable.because("the sandbox was stopped by SIGTERM")
}

async fn wait_for_outside_sender(signals: SignalFd) -> io::Result<()> {
    // SAFETY: a `SignalFd` stays open and keeps its number for as long as the `AsyncFd` owns it.
    let signals = unsafe { AsyncFd::register_with_interest(signals, Interest::READABLE) }?;
    loop {
        let mut ready = signals.readable().await?;
        match signals.get_ref().read_signal()? {
            // Only the kernel sets `SI_USER`. With any other code, as from `F_SETSIG`, the ID proves nothing.
            Some(signal) if signal.ssi_code == libc::SI_USER && signal.ssi_pid == 0 => {
                return Ok(());
            }
            Some(_) => tokio::task::yield_now().await,
            None => ready.clear_ready(),
        }
    }
}
