//! The messages between the daemon and a supervisor.
//!
//! The daemon sends the length of a [`Launch`] together with its descriptors, then the launch. It gets [`Report`]s
//! back.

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

/// A supervisor's reply. `Started` carries a PID, the `Cannot*` variants an `errno`, and `Exited*` a wait status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Report {
    Started(i32),
    CannotStart(i32),
    CannotEnter(i32),
    CannotExecute(i32),
    /// The command and all of its descendants have exited.
    Exited(i32),
    /// `Empty` will follow.
    ExitedLeavingChildren(i32),
    Empty,
}

impl Report {
    pub(super) fn encode(self) -> [u8; 5] {
        let (kind, value) = match self {
            Self::Started(value) => (0, value),
            Self::CannotStart(value) => (1, value),
            Self::CannotEnter(value) => (2, value),
            Self::CannotExecute(value) => (3, value),
            Self::Exited(value) => (4, value),
            Self::ExitedLeavingChildren(value) => (5, value),
            Self::Empty => (6, 0),
        };
        let [a, b, c, d] = value.to_ne_bytes();
        [kind, a, b, c, d]
    }

    pub(super) fn decode([kind, value @ ..]: [u8; 5]) -> Self {
        let value = i32::from_ne_bytes(value);
        match kind {
            0 => Self::Started(value),
            1 => Self::CannotStart(value),
            2 => Self::CannotEnter(value),
            3 => Self::CannotExecute(value),
            4 => Self::Exited(value),
            5 => Self::ExitedLeavingChildren(value),
            _ => Self::Empty,
        }
    }
}
