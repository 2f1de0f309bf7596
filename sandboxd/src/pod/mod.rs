//! `sandboxd pod`: what a Kubernetes pod needs done before its daemon serves.

mod files;
mod probe;
mod survey;

use sandboxd_proto::{Reason, Result};

pub(crate) fn run(words: &[&str]) -> Result<()> {
    match words {
        ["install", program, folders @ ..] => files::install(program.as_ref(), folders),
        ["seed", user, pairs @ ..] => {
            pairs.as_chunks().0.iter().try_for_each(|[from, to]| files::seed(user, from.as_ref(), to.as_ref()))
        }
        ["survey", folders @ ..] => survey::report(folders),
        ["listen"] => probe::listen(),
        ["probe"] => probe::answer(),
        _ => Err(Reason::InvalidInput
            .because("this daemon does not know that step")
            .hint("use one of the controller's release")),
    }
}
