//! Every operation that a front end can ask for, as a method of [`Service`].
//!
//! An operation starts with `self.authorize(principal, Operation::...)`, which checks the role and is the only way to reach
//! the controller. Lookups then take the principal too, so what belongs to another team is not found.
//!
//! Requests and responses are the messages of the API. A streaming operation returns a [`ResponseStream`], and takes the
//! client's later messages as a plain stream.

mod access;
mod agent;
mod approvals;
mod artifacts;
mod build;
mod calls;
mod embedded;
mod exec;
mod file_call;
mod file_reads;
mod file_writes;
mod forward;
mod history;
mod images;
mod relay;
mod repositories;
mod rules;
mod sandboxes;
mod secrets;
mod snapshots;
mod status;
mod stream;
mod tokens;
mod tools;
mod transfers;

pub use self::{
    access::{Operation, Service},
    embedded::{EmbeddedRequest, EmbeddedSandbox},
    stream::ResponseStream,
};
