//! Finds users in `/etc/passwd` and `/etc/group`. Static glibc's own lookup loads the image's libraries and can crash.

use std::{fs::File, io::Read, os::unix::fs::OpenOptionsExt};

use sandboxd_proto::{Detail, Reason, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// `None` for a UID that has no entry in `/etc/passwd`. The same goes for `home`.
    pub name: Option<String>,
    pub home: Option<String>,
}

impl User {
    /// Takes NAME, UID, or either with :GROUP, and reads them as Docker does.
    pub(crate) fn find(spec: &str) -> Result<Self> {
        Self::find_in(spec, &read_table("/etc/passwd"), &read_table("/etc/group"))
    }

    /// Returns the users in `/etc/passwd`, without their supplementary groups.
    pub(crate) fn all() -> Vec<Self> {
        let passwd = read_table("/etc/passwd");
        passwd
            .lines()
            .filter_map(|line| Self::find_in(line.split(':').next()?, line, "").ok())
            .filter(|user| user.name.is_some())
            .collect()
    }

    pub(crate) fn label(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.uid.to_string())
    }

    fn find_in(spec: &str, passwd: &str, groups: &str) -> Result<Self> {
        let (user, group) = match spec.split_once(':') {
            Some((user, group)) => (user, Some(group)),
            None => (spec, None),
        };
        let unknown = |kind: &str, name: &str, file: &str| {
            Reason::Setup
                .because(format!("the sandbox has no {kind} {name:?}"))
                .hint(format!("name one from its {file}, or give a number"))
                .detail(Detail::UnknownUser)
        };
        let entry = rows(passwd).find(|row| row.len() >= 6 && (row[0] == user || row[2] == user));
        let id = match &entry {
            Some(row) => row[2],
            // Harnesses copy files as root, even in an image that has no account files.
            None if user == "root" => "0",
            None => user,
        };
        let uid = parse_id(id).ok_or_else(|| unknown("user", user, "/etc/passwd"))?;
        let name = entry.as_ref().map(|row| row[0]);
        let gid = match group {
            Some(group) => {
                let row = rows(groups).find(|row| row[0] == group);
                parse_id(row.map_or(group, |row| row[2]))
                    .ok_or_else(|| unknown("group", group, "/etc/group"))?
            }
            None => entry.as_ref().and_then(|row| parse_id(row[3])).unwrap_or(0),
        };
        let is_member = |row: &Vec<&str>| {
            group.is_none() && row[3].split(',').any(|listed| Some(listed) == name)
        };
        let other_groups = rows(groups)
            .filter(is_member)
            .filter_map(|row| parse_id(row[2]))
            .filter(|other| *other != gid);
        Ok(Self {
            uid,
            gid,
            groups: [gid].into_iter().chain(other_groups).collect(),
            name: name.map(str::to_owned),
            home: entry.map(|row| row[5].to_owned()),
        })
    }
}

/// The file is the image's, and may be a pipe or a link to a device.
fn read_table(path: &str) -> String {
    const MAX_BYTES: u64 = 16 << 20;
    let mut content = Vec::new();
    if let Ok(file) = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
    {
        let _ = file.take(MAX_BYTES).read_to_end(&mut content);
    }
    String::from_utf8_lossy(&content).into_owned()
}

fn rows(text: &str) -> impl Iterator<Item = Vec<&str>> {
    text.lines()
        .map(|line| line.split(':').collect::<Vec<_>>())
        .filter(|row| row.len() >= 4)
}

/// Rejects `u32::MAX`, which the kernel reads as "leave unchanged" and which would therefore mean root.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|number| *number != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(spec: &str) -> Result<(u32, u32, Vec<u32>)> {
        let passwd = "root:x:0:0::/root:/bin/sh\r\nbroken\napp:x:1000:100::/home/app:/bin/sh\n";
        User::find_in(spec, passwd, "users:x:100:\naudio:x:29:other,app\r\n")
            .map(|u| (u.uid, u.gid, u.groups))
    }

    #[test]
    fn names_and_numbers_are_read_as_docker_reads_them() {
        assert_eq!(find("app"), Ok((1000, 100, vec![100, 29])));
        assert_eq!(find("1000"), Ok((1000, 100, vec![100, 29])));
        assert_eq!(find("app:audio"), Ok((1000, 29, vec![29])));
        assert_eq!(find("4242"), Ok((4242, 0, vec![0])));
        assert_eq!(find("4242:7"), Ok((4242, 7, vec![7])));
    }

    #[test]
    fn root_needs_no_entry() {
        assert_eq!(
            User::find_in("root", "", "").map(|user| (user.uid, user.gid)),
            Ok((0, 0))
        );
    }

    #[test]
    fn what_is_unknown_is_refused() {
        for spec in ["nobody", "app:nothing", "", "-1", "4294967295"] {
            let failure = find(spec).unwrap_err();
            assert_eq!(failure.reason, Reason::Setup, "{spec}");
            assert_eq!(failure.detail, Some(Detail::UnknownUser), "{spec}");
        }
    }
}
