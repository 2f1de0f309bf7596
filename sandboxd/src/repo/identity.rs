//! Gives commits in a copied directory an author, if neither the host nor the image has named one.

use git2::{Config, Repository};
use sandboxd_proto::daemon::SetDefaultAuthorRequest;

use crate::setup::DaemonContext;

/// Writes to the user's global configuration, so that it holds in submodules too, and any repository's own identity wins.
pub(super) fn set_default(
    author: &SetDefaultAuthorRequest,
    context: &DaemonContext,
) -> Result<(), git2::Error> {
    let global = context.absolute("~/.gitconfig");
    let (current, mut target) = if global.starts_with(&context.workspace) {
        // A new file there would be part of the project.
        let repository = Repository::open(&context.workspace)?;
        (repository.config()?, repository.config()?)
    } else {
        (Config::open_default()?, Config::open(&global)?)
    };
    for (key, value) in [("user.name", &author.name), ("user.email", &author.email)] {
        if current.get_entry(key).is_err() {
            target.set_str(key, value)?;
        }
    }
    Ok(())
}
