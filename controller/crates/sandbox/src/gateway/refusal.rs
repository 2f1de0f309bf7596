//! The gateway's recent refusals. Many programs show only the status of a refusal, so tools report the cause from here.

use std::{collections::VecDeque, time::Instant};

use sandboxctl_config::WEB_PORTS;
use sandboxd_proto::{Failure, Reason};

use super::Endpoint;

const MAX_REFUSALS: usize = 20;

/// A request that the gateway answered with an error of its own, or that waits for approval.
#[derive(Clone)]
pub struct Refusal {
    /// `None` for a request to a route, and for a malformed one.
    pub endpoint: Option<Endpoint>,
    pub reason: Reason,
    /// The cause and the hint, with secrets redacted.
    pub message: String,
    /// The approval that the request waits for.
    approval_id: Option<String>,
}

impl Refusal {
    /// Whether the network policy kept a client from `host`, on `port` or on one that a redirect is likely to lead to.
    pub fn blocks(&self, host: &str, port: u16) -> bool {
        let Some(endpoint) = &self.endpoint else {
            return false;
        };
        if endpoint.host != host {
            return false;
        }
        match self.reason {
            Reason::BlockedAddress => true,
            Reason::Denied => endpoint.port == port || WEB_PORTS.contains(&endpoint.port),
            _ => false,
        }
    }
}

/// The latest refusals, oldest first. Each message appears once.
#[derive(Default)]
pub(super) struct RefusalLog(VecDeque<(Instant, Refusal)>);

impl RefusalLog {
    pub(super) fn push(&mut self, failure: Failure, endpoint: Option<Endpoint>) {
        self.add(failure, endpoint, None);
    }

    pub(super) fn push_pending(&mut self, note: Failure, approval_id: String) {
        self.add(note, None, Some(approval_id));
    }

    pub(super) fn remove_pending(&mut self, approval_id: &str) {
        self.0
            .retain(|(_, refusal)| refusal.approval_id.as_deref() != Some(approval_id));
    }

    fn add(&mut self, failure: Failure, endpoint: Option<Endpoint>, approval_id: Option<String>) {
        let message = match failure.hint {
            Some(hint) => format!("{}: {hint}", failure.message),
            None => failure.message,
        };
        self.0.retain(|(_, earlier)| earlier.message != message);
        let refusal = Refusal {
            endpoint,
            reason: failure.reason,
            message,
            approval_id,
        };
        self.0.push_back((Instant::now(), refusal));
        if self.0.len() > MAX_REFUSALS {
            self.0.pop_front();
        }
    }

    pub(super) fn since(&self, start: Instant) -> Vec<Refusal> {
        let recent = self.0.iter().filter(|(time, _)| *time >= start);
        recent.map(|(_, refusal)| refusal.clone()).collect()
    }
}
