//! Chooses the host user that a sandbox's one user maps to.

use nix::unistd::{Gid, Uid};
use sandboxctl_layers::is_mapped;
use sandboxctl_sandbox::backend::{Mount, Owner};
use sandboxd_proto::{Reason, Result};

/// Root gives each sandbox a host user from the 16 million that start here, far above any account or subordinate range.
const FIRST_SANDBOX_UID: u32 = 0x7000_0000;
const NOBODY: u32 = 65534;

/// Returns the host user of the sandbox `id`, which is never root.
///
/// With a mounted directory the user is the directory's owner, unless that is root, whose files are then ID-mapped.
pub(crate) fn choose(mount: Option<&Mount>, id: &str) -> Result<Owner> {
    let controller = Owner {
        uid: Uid::effective().as_raw(),
        gid: Gid::effective().as_raw(),
    };
    if controller.uid != 0 {
        if let Some(mount) = mount
            && mount.owner.uid != controller.uid
        {
            return Err(Reason::Setup
                .because(format!(
                    "cannot mount {}: it belongs to another user",
                    mount.path.display()
                ))
                .hint("use --copy"));
        }
        return Ok(controller);
    }
    let unprivileged = unprivileged_id(id)?;
    if let Some(mount) = mount
        && mount.owner.uid != 0
    {
        let Owner { uid, gid } = mount.owner;
        let gid = if gid == 0 { unprivileged } else { gid };
        return Ok(Owner { uid, gid });
    }
    Ok(Owner {
        uid: unprivileged,
        gid: unprivileged,
    })
}

/// Returns a UID derived from the sandbox's ID, or `nobody` if the derived one is not mapped.
fn unprivileged_id(sandbox_id: &str) -> Result<u32> {
    let derived = FIRST_SANDBOX_UID + u32::from_str_radix(&sandbox_id[..6], 16).unwrap_or(0);
    for uid in [derived, NOBODY] {
        if is_mapped(uid) {
            return Ok(uid);
        }
    }
    Err(Reason::Setup
        .because("root is the only user in this user namespace, and a sandbox never runs as root")
        .hint("run sandboxctl as an ordinary user, or use --image with --backend docker"))
}
