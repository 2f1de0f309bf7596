//! `sandboxd pod`: what a Kubernetes pod needs done before its daemon serves.

mod files;
mod probe;
mod survey;

use sandboxd_proto::{Reason, Result};

pub(crate) fn run(arguments: &[&str]) -> Result<()> {
    match arguments {
        ["install", program, directory @ ..] => files::install(program.as_ref(), directory.first()),
        ["gate", program, directory @ ..] => {
            files::install(program.as_ref(), directory.first())?;
            probe::gate(program.as_ref())
        }
        ["seed", user, pairs @ ..] => {
            let (pairs, _) = pairs.as_chunks();
            for [from, to] in pairs {
                files::seed(user, from.as_ref(), to.as_ref())?;
            }
            Ok(())
        }
        ["survey"] => survey::report(),
        ["listen"] => probe::listen(),
        ["probe", program] => probe::answer(program.as_ref()),
        _ => Err(Reason::InvalidInput
            .because("this daemon does not know that step")
            .hint("use a daemon of the same release as the controller")),
    }
}
