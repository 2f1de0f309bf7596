//! Describes the image that this runs in, as its container's termination message.

use std::{env, fs};

use nix::unistd::{getegid, geteuid};
use rustix::fs::Access;
use sandboxd_proto::{Failure, Result};
use serde_json::json;

use crate::users::User;

/// Kubernetes truncates longer termination messages.
const MAX_MESSAGE: usize = 4000;

pub(super) fn report() -> Result<()> {
    let uid = geteuid().as_raw();
    let workdir = env::current_dir()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    // If the image sets no HOME, the container runtime sets this one.
    let default_home = User::find(&uid.to_string())?.home.unwrap_or("/".into());
    let mut report = json!({
        "uid": uid,
        "gid": getegid().as_raw(),
        "workdir": workdir,
        "home": env::var("HOME").ok().filter(|home| *home != default_home),
        "has_tmp": rustix::fs::access("/tmp", Access::WRITE_OK).is_ok(),
        "accounts": [],
    });
    let mut remaining = MAX_MESSAGE.saturating_sub(report.to_string().len());
    let mut accounts = Vec::new();
    // An image's own users come last.
    for user in User::all().into_iter().rev() {
        let account = json!([user.name, user.uid, user.gid, user.home]);
        let Some(left) = remaining.checked_sub(account.to_string().len() + 1) else {
            break;
        };
        remaining = left;
        accounts.insert(0, account);
    }
    report["accounts"] = accounts.into();
    fs::write("/dev/termination-log", report.to_string())
        .map_err(|error| Failure::io("report", error))
}
