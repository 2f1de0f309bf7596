//! `sandboxd pod`: what a Kubernetes pod needs done before its daemon serves.

mod files;
mod probe;
mod survey;

use sandboxd_proto::{Reason, Result};

pub(crate) fn run(words: &[&str]) -> Result<()> {
    match words {
        ["install", program, folder @ ..] => files::install(program.as_ref(), folder.first()),
        ["gate", program, folder @ ..] => files::install(program.as_ref(), folder.first())
            .and_then(|()| probe::gate(program.as_ref())),
        ["seed", user, pairs @ ..] => pairs
            .as_chunks()
            .0
            .iter()
            .try_for_each(|[from, to]| files::seed(user, from.as_ref(), to.as_ref())),
        ["survey"] => survey::report(),
        ["listen"] => probe::listen(),
        ["probe", program] => probe::answer(program.as_ref()),
        _ => Err(Reason::InvalidInput
            .because("this daemon does not know that step")
            .hint("use one of the controller's release")),
    }
}
