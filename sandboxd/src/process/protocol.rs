//! The messages between the daemon and a supervisor.
//!
//! The daemon sends the length of a [`Launch`] together with its descriptors, then the launch. It gets [`Report`]s
//! back.

use std::time::Duration;

use bytes::{Buf, BufMut};
use sandboxd_proto::usage::ResourceUsage;

/// Standard input, output and error, and a script.
pub(super) const MAX_DESCRIPTORS: usize = 4;

#[derive(prost::Message)]
pub(super) struct Launch {
    /// The files to try, in order.
    #[prost(bytes = "vec", repeated, tag = "1")]
    pub programs: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "2")]
    pub argv: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "3")]
    pub env: Vec<Vec<u8>>,
    #[prost(bytes = "vec", tag = "4")]
    pub cwd: Vec<u8>,
    /// `None` if the supervisor already runs as the right user.
    #[prost(message, optional, tag = "5")]
    pub user: Option<Credentials>,
    /// Standard input is a terminal, and becomes the controlling one.
    #[prost(bool, tag = "6")]
    pub terminal: bool,
    /// The command gets `cwd` even if its user may not enter that directory.
    #[prost(bool, tag = "7")]
    pub enters_cwd_as_root: bool,
}

#[derive(prost::Message)]
pub(super) struct Credentials {
    #[prost(uint32, tag = "1")]
    pub uid: u32,
    #[prost(uint32, tag = "2")]
    pub gid: u32,
    #[prost(uint32, repeated, tag = "3")]
    pub groups: Vec<u32>,
}

/// What some processes have used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Rusage {
    pub cpu_time: Duration,
    /// The largest resident set of any one of them, in bytes.
    pub peak_memory: u64,
}

impl Rusage {
    pub(super) const ZERO: Self = Self {
        cpu_time: Duration::ZERO,
        peak_memory: 0,
    };

    /// Counts the processes of `other` too.
    pub(super) fn add(&mut self, other: Self) {
        self.cpu_time = self.cpu_time.saturating_add(other.cpu_time);
        self.peak_memory = self.peak_memory.max(other.peak_memory);
    }
}

impl From<Rusage> for ResourceUsage {
    fn from(usage: Rusage) -> Self {
        Self {
            cpu_time: Some(usage.cpu_time),
            peak_memory: Some(usage.peak_memory),
        }
    }
}

/// A supervisor's reply. `Started` carries a PID, the `Cannot*` variants an `errno`, and `Exited*` a wait status. A
/// [`Rusage`] covers the processes that were reaped since the report before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Report {
    Started(i32),
    CannotStart(i32),
    CannotEnter(i32),
    CannotExecute(i32),
    /// The command and all of its descendants have exited.
    Exited(i32, Rusage),
    /// `Empty` will follow.
    ExitedLeavingChildren(i32, Rusage),
    Empty(Rusage),
}

impl Report {
    /// The size of the kind, the value, the CPU time in microseconds and the peak memory.
    pub(super) const BYTES: usize = 1 + 4 + 8 + 8;

    pub(super) fn encode(self) -> [u8; Self::BYTES] {
        let (kind, value, usage) = match self {
            Self::Started(value) => (0, value, Rusage::ZERO),
            Self::CannotStart(value) => (1, value, Rusage::ZERO),
            Self::CannotEnter(value) => (2, value, Rusage::ZERO),
            Self::CannotExecute(value) => (3, value, Rusage::ZERO),
            Self::Exited(value, usage) => (4, value, usage),
            Self::ExitedLeavingChildren(value, usage) => (5, value, usage),
            Self::Empty(usage) => (6, 0, usage),
        };
        let mut bytes = [0; Self::BYTES];
        let mut rest = bytes.as_mut_slice();
        rest.put_u8(kind);
        rest.put_i32_ne(value);
        rest.put_u64_ne(usage.cpu_time.as_micros() as u64);
        rest.put_u64_ne(usage.peak_memory);
        bytes
    }

    pub(super) fn decode(bytes: [u8; Self::BYTES]) -> Self {
        let mut rest = bytes.as_slice();
        let kind = rest.get_u8();
        let value = rest.get_i32_ne();
        let usage = Rusage {
            cpu_time: Duration::from_micros(rest.get_u64_ne()),
            peak_memory: rest.get_u64_ne(),
        };
        match kind {
            0 => Self::Started(value),
            1 => Self::CannotStart(value),
            2 => Self::CannotEnter(value),
            3 => Self::CannotExecute(value),
            4 => Self::Exited(value, usage),
            5 => Self::ExitedLeavingChildren(value, usage),
            _ => Self::Empty(usage),
        }
    }
}
