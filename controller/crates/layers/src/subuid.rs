//! An ordinary user's subordinate IDs, which `/etc/subuid` and `/etc/subgid` grant and `newuidmap` maps.

use std::{
    fs::{self, File},
    os::fd::AsRawFd,
    path::Path,
    process,
};

use nix::unistd::User;
use sandboxd_proto::{Failure, Reason, Result};
use tokio::{io::AsyncReadExt, process::Command};

use crate::{UserMode, helper, owners::HostIds};

/// Images use the IDs up to 65534, which is `nobody`. A shorter range would fail in the middle of `apt-get`.
const MIN_RANGE: u32 = 65534;

#[derive(Debug, PartialEq)]
struct Range {
    first: u32,
    count: u32,
}

pub(crate) fn granted_ids(uid: u32, gid: u32) -> Option<HostIds> {
    let name = User::from_uid(uid.into()).ok()??.name;
    let granted = |table| largest_range(&fs::read_to_string(table).ok()?, &name, uid);
    let users = granted("/etc/subuid")?;
    let groups = granted("/etc/subgid")?;
    let others = users.count.min(groups.count);
    (others >= MIN_RANGE).then_some(HostIds {
        mode: UserMode::Subuid,
        root_uid: uid,
        root_gid: gid,
        first_other_uid: users.first,
        first_other_gid: groups.first,
        others,
    })
}

/// Each line of `table` is `USER:FIRST:COUNT`, with the user as a name or a number.
fn largest_range(table: &str, name: &str, uid: u32) -> Option<Range> {
    let mut ranges = Vec::new();
    for line in table.lines() {
        if let [user, first, count] = line.trim().split(':').collect::<Vec<_>>()[..]
            && (user == name || user.parse() == Ok(uid))
            && let Ok(first) = first.parse()
            && let Ok(count) = count.parse()
        {
            ranges.push(Range { first, count });
        }
    }
    ranges.into_iter().max_by_key(|range| range.count)
}

/// Creates a user namespace whose root is this user, and whose other users are its subordinate IDs.
pub(crate) async fn create_namespace(program: &Path, ids: HostIds) -> Result<File> {
    let mut holder = helper::spawn(program, "user-namespace").await?;
    let is_ready = match &mut holder.stdout {
        Some(output) => output.read_u8().await.is_ok(),
        None => false,
    };
    let (true, Some(pid)) = (is_ready, holder.id()) else {
        return Err(Reason::Setup
            .because("cannot create a user namespace")
            .hint("`sandboxctl doctor` says how to mend this"));
    };
    write_map(
        "newuidmap",
        [pid, 0, ids.root_uid, 1, 1, ids.first_other_uid, ids.others],
    )
    .await?;
    write_map(
        "newgidmap",
        [pid, 0, ids.root_gid, 1, 1, ids.first_other_gid, ids.others],
    )
    .await?;
    File::open(format!("/proc/{pid}/ns/user"))
        .map_err(|error| Failure::io("open the user namespace", error))
}

/// The arguments are a process ID, and then the first ID inside, the first ID outside and the length of each range.
async fn write_map(program: &str, arguments: [u32; 7]) -> Result<()> {
    let arguments = arguments.map(|number| number.to_string());
    let cause = match Command::new(program).args(arguments).output().await {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => Failure::io(format_args!("run {program}"), error).message,
    };
    Err(Reason::Setup
        .because(format!("cannot map the subordinate IDs that own the stored images: {cause}"))
        .hint("install uidmap, and keep this user's ranges in /etc/subuid and /etc/subgid as they were"))
}

/// A path through which this process's children can open one of its files.
pub(crate) fn path_for_children(file: &File) -> String {
    format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_found_by_name_or_number() {
        let table = "other:100000:65536\r\nbuild:165536:10\r\n# note\r\n1000:231072:65536\r\n";
        let range = |first, count| Some(Range { first, count });
        assert_eq!(largest_range(table, "build", 1000), range(231072, 65536));
        assert_eq!(largest_range(table, "build", 1001), range(165536, 10));
        assert_eq!(largest_range(table, "absent", 1002), None);
    }
}
