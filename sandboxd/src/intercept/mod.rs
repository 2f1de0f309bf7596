//! Makes system calls on behalf of a sandbox's processes, through seccomp notifications.
//!
//! A filter, built from [`bpf`] instructions, suspends a call and sends it to a [`listener`]. A broker thread then
//! decodes the [`request`], and walks its paths with [`resolve`] as the [`caller`] would. There are two brokers:
//! [`crate::guard`] and [`crate::renames`].

pub(crate) mod bpf;
pub(crate) mod caller;
pub(crate) mod limits;
pub(crate) mod listener;
pub(crate) mod request;
pub(crate) mod resolve;
