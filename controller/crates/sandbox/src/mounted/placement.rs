//! Puts a mounted folder at its own path, so that the absolute paths in it hold on both sides.
//!
//! A virtual environment is the usual case: its scripts and its editable installs name the project by its full path.

use std::path::Path;

use crate::{Spec, local, wanted::SandboxRequest};

/// Moves the workspace to the path that it has on the host. Its usual place becomes a symbolic link to that path.
///
/// `can_link` says whether the backend can put a link at a path.
pub(crate) fn use_own_path(
    wanted: &SandboxRequest,
    spec: &mut Spec,
    can_link: impl Fn(&Path) -> bool,
) {
    // A snapshot of a mounted folder keeps both spellings.
    if let Some(original) = wanted
        .from
        .as_ref()
        .filter(|original| original.workspace_alias.is_some())
    {
        spec.workspace = original.workspace.clone();
        spec.workspace_alias = original.workspace_alias.clone();
        return;
    }
    let Some(own_path) = spec.mount.as_ref().map(|mount| mount.path.clone()) else {
        return;
    };
    if spec.workspace.starts_with(&own_path) {
        // The working directory was given by its path on the host.
        spec.workspace = own_path;
        return;
    }
    let usual_path = spec.workspace.clone();
    if local::would_hide_system_files(&own_path) || !can_link(&usual_path) {
        return;
    }
    if let Ok(inside) = spec.working_directory.strip_prefix(&usual_path) {
        spec.working_directory = own_path.join(inside).components().collect();
    }
    if !own_path.starts_with(&usual_path) {
        spec.workspace_alias = Some(usual_path);
    }
    spec.workspace = own_path;
}
