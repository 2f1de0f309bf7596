//! Describes the image that this runs in, as its container's termination message.

use std::{env, fs};

use nix::unistd::{getegid, geteuid};
use rustix::fs::Access;
use sandboxd_proto::{Failure, Result};
use serde_json::json;

use crate::users::User;

/// A node keeps no more of a message.
const MAX_MESSAGE: usize = 4000;

pub(super) fn report() -> Result<()> {
    let (uid, workdir) = (
        geteuid().as_raw(),
        env::current_dir()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned(),
    );
    // Where the image sets none, the runtime does.
    let usual_home = User::find(&uid.to_string())?.home.unwrap_or("/".into());
    let mut report = json!({
        "uid": uid,
        "gid": getegid().as_raw(),
        "workdir": workdir,
        "home": env::var("HOME").ok().filter(|home| *home != usual_home),
        "has_tmp": rustix::fs::access("/tmp", Access::WRITE_OK).is_ok(),
        "accounts": [],
    });
    let (mut room, mut accounts) = (
        MAX_MESSAGE.saturating_sub(report.to_string().len()),
        Vec::new(),
    );
    // An image's own users come last.
    for user in User::all().into_iter().rev() {
        let account = json!([user.name, user.uid, user.gid, user.home]);
        let Some(left) = room.checked_sub(account.to_string().len() + 1) else {
            break;
        };
        room = left;
        accounts.insert(0, account);
    }
    report["accounts"] = accounts.into();
    fs::write("/dev/termination-log", report.to_string())
        .map_err(|error| Failure::io("report", error))
}
