//! Finds users in `/etc/passwd` and `/etc/group`. Static glibc's own lookup loads the image's libraries and can crash.

use std::fs;

use sandboxd_proto::{Reason, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// Absent for a number with no entry, as is `home`.
    pub name: Option<String>,
    pub home: Option<String>,
}

impl User {
    /// Takes NAME, UID, or either with :GROUP, and reads them as Docker does.
    pub(crate) fn find(wanted: &str) -> Result<Self> {
        Self::find_in(wanted, &table("/etc/passwd"), &table("/etc/group"))
    }

    /// Those that have an account, without their other groups.
    pub(crate) fn all() -> Vec<Self> {
        let passwd = table("/etc/passwd");
        passwd
            .lines()
            .filter_map(|line| Self::find_in(line.split(':').next()?, line, "").ok())
            .filter(|user| user.name.is_some())
            .collect()
    }

    pub(crate) fn label(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.uid.to_string())
    }

    fn find_in(wanted: &str, passwd: &str, groups: &str) -> Result<Self> {
        let (user, group) = wanted
            .split_once(':')
            .map_or((wanted, None), |(user, group)| (user, Some(group)));
        let unknown = |kind: &str, name: &str, file: &str| {
            Reason::Setup
                .because(format!("the sandbox has no {kind} {name:?}"))
                .hint(format!("name one from its {file}, or give a number"))
        };
        let entry = rows(passwd).find(|row| row.len() >= 6 && (row[0] == user || row[2] == user));
        let uid = id(entry.as_ref().map_or(user, |row| row[2]))
            .ok_or_else(|| unknown("user", user, "/etc/passwd"))?;
        let name = entry.as_ref().map(|row| row[0]);
        let gid = match group {
            Some(group) => id(rows(groups)
                .find(|row| row[0] == group)
                .map_or(group, |row| row[2]))
            .ok_or_else(|| unknown("group", group, "/etc/group"))?,
            None => entry.as_ref().and_then(|row| id(row[3])).unwrap_or(0),
        };
        let member = |row: &Vec<&str>| {
            group.is_none() && row[3].split(',').any(|member| Some(member) == name)
        };
        let others = rows(groups)
            .filter(member)
            .filter_map(|row| id(row[2]))
            .filter(|other| *other != gid);
        Ok(Self {
            uid,
            gid,
            groups: [gid].into_iter().chain(others).collect(),
            name: name.map(str::to_owned),
            home: entry.map(|row| row[5].to_owned()),
        })
    }
}

fn table(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table
        .lines()
        .map(|line| line.split(':').collect::<Vec<_>>())
        .filter(|row| row.len() >= 4)
}

/// The highest number tells the kernel "leave it as it is", which here would be root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(wanted: &str) -> Result<(u32, u32, Vec<u32>)> {
        let passwd = "root:x:0:0::/root:/bin/sh\r\nbroken\napp:x:1000:100::/home/app:/bin/sh\n";
        User::find_in(wanted, passwd, "users:x:100:\naudio:x:29:other,app\r\n")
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
    fn what_is_unknown_is_refused() {
        for wanted in ["nobody", "app:nothing", "", "-1", "4294967295"] {
            assert_eq!(find(wanted).unwrap_err().reason, Reason::Setup, "{wanted}");
        }
    }
}
