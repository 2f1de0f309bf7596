//! Builds images for `local` sandboxes from Dockerfiles.
//!
//! A [`Dockerfile`] is the stages that a target needs. Once their base images are known, they become a [`Plan`]: every variable is
//! expanded and every instruction checked, so whatever is wrong or unsupported is refused before anything runs.
//!
//! A [`Builder`] carries out the plan. Each step that changes files gives an untagged image, which is cached for the team. `COPY`
//! and `ADD` are jobs of the layer helper. `RUN` takes a sandbox, which the caller provides as a [`Runner`].
//!
//! [`DockerIgnore`] is for the client, which selects the context.

mod builder;
mod dockerfile;
mod expand;
mod ignore;
mod lines;
mod metadata;
mod pattern;
mod plan;
mod steps;

use sandboxd_proto::{Failure, Reason};

pub use self::{
    builder::{Builder, Runner},
    dockerfile::{Dockerfile, MAX_DOCKERFILE_BYTES},
    ignore::DockerIgnore,
    plan::Plan,
    steps::RunCommand,
};

fn invalid(problem: impl Into<String>) -> Failure {
    Reason::InvalidInput.because(problem)
}

fn unsupported(feature: impl std::fmt::Display) -> Failure {
    invalid(format!("{feature} is not supported by the local builder"))
        .hint("do without it, or build with Docker and use `sandboxctl image import`")
}
