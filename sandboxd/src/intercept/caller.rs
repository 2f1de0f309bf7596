//! The thread whose system call a broker is making.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, Read},
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStringExt, fs::FileExt},
    },
    path::Path,
    sync::OnceLock,
};

use nix::sys::prctl;
use rustix::{
    fs::{FileType, Mode, OFlags},
    io::Errno,
};

const PATH_MAX: usize = libc::PATH_MAX as usize;

/// The daemon is not dumpable, and so cannot open even its own `mem` file later.
static DAEMON_MEMORY: OnceLock<File> = OnceLock::new();

/// Call this before any command runs: the daemon is dumpable for a moment.
pub(crate) fn open_daemon_memory() -> io::Result<()> {
    prctl::set_dumpable(true)?;
    let memory = File::open("/proc/self/mem");
    prctl::set_dumpable(false)?;
    let _ = DAEMON_MEMORY.set(memory?);
    Ok(())
}

pub(crate) struct Credentials {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// The effective capabilities, as a bit mask.
    pub capabilities: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub thread_id: u32,
}

impl Caller {
    /// Copies a path out of the caller's memory. Container engines may forbid `process_vm_readv`, so this uses `/proc`.
    pub(crate) fn read_path(self, address: u64) -> Result<OsString, Errno> {
        let opened = File::open(format!("/proc/{}/mem", self.thread_id));
        let memory = match &opened {
            Ok(memory) => memory,
            Err(_) if self.is_daemon() => DAEMON_MEMORY.get().ok_or(Errno::PERM)?,
            Err(_) => return Err(Errno::PERM),
        };
        let mut path = Vec::new();
        let mut piece = [0; 256];
        while path.len() < PATH_MAX {
            let length = match memory.read_at(&mut piece, address.wrapping_add(path.len() as u64)) {
                Ok(0) | Err(_) => return Err(Errno::FAULT),
                Ok(length) => length,
            };
            if let Some(end) = memchr::memchr(0, &piece[..length]) {
                path.extend_from_slice(&piece[..end]);
                return Ok(OsString::from_vec(path));
            }
            path.extend_from_slice(&piece[..length]);
        }
        Err(Errno::NAMETOOLONG)
    }

    /// What one of the caller's descriptors refers to, or for `AT_FDCWD` its working directory.
    pub(crate) fn descriptor(self, number: i32) -> Result<OwnedFd, Errno> {
        let link = match number {
            libc::AT_FDCWD => format!("/proc/{}/cwd", self.thread_id),
            _ => format!("/proc/{}/fd/{number}", self.thread_id),
        };
        match rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::NOENT) => Err(Errno::BADF),
            opened => opened,
        }
    }

    pub(crate) fn umask(self) -> Result<Mode, Errno> {
        // The mask is on the second line.
        let mut start = [0; 256];
        let mut status =
            File::open(format!("/proc/{}/status", self.thread_id)).map_err(|_| Errno::SRCH)?;
        let length = status.read(&mut start).map_err(|_| Errno::SRCH)?;
        let text = String::from_utf8_lossy(&start[..length]);
        let digits = text
            .lines()
            .find_map(|line| line.strip_prefix("Umask:\t"))
            .ok_or(Errno::SRCH)?;
        u32::from_str_radix(digits, 8)
            .map(Mode::from_raw_mode)
            .map_err(|_| Errno::SRCH)
    }

    /// The IDs and capabilities with which the caller accesses files.
    pub(crate) fn credentials(self) -> Option<Credentials> {
        let status = fs::read(format!("/proc/{}/status", self.thread_id)).ok()?;
        let status = String::from_utf8_lossy(&status);
        let field = |name: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(name))?;
            Some(line.split_whitespace())
        };
        // The ID for file access follows the real, the effective and the saved one.
        Some(Credentials {
            uid: field("Uid:")?.nth(3)?.parse().ok()?,
            gid: field("Gid:")?.nth(3)?.parse().ok()?,
            groups: field("Groups:")?.flat_map(str::parse).collect(),
            capabilities: u64::from_str_radix(field("CapEff:")?.next()?, 16).ok()?,
        })
    }

    /// The path of the terminal that `/dev/tty` stands for in the caller.
    pub(crate) fn terminal(self) -> Result<String, Errno> {
        let stat = fs::read(format!("/proc/{}/stat", self.thread_id)).map_err(|_| Errno::SRCH)?;
        let stat = String::from_utf8_lossy(&stat);
        let (_, after_name) = stat.rsplit_once(')').ok_or(Errno::SRCH)?;
        match after_name
            .split_whitespace()
            .nth(4)
            .and_then(|number| number.parse().ok())
        {
            None | Some(0) => Err(Errno::NXIO),
            Some(device) => Ok(format!("/dev/pts/{}", rustix::fs::minor(device))),
        }
    }

    /// Whether a signal waits for this thread to leave the kernel.
    pub(crate) fn has_pending_signal(self) -> bool {
        let status = fs::read(format!("/proc/{}/status", self.thread_id)).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let field = |name: &str| {
            status
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .unwrap_or_default()
                .trim()
        };
        let signals = |name: &str| u64::from_str_radix(field(name), 16).unwrap_or(0);
        // The kernel gives a signal for the whole process to the main thread, unless that blocks it.
        let for_process = if field("Tgid:") == field("Pid:") {
            signals("ShdPnd:")
        } else {
            0
        };
        (signals("SigPnd:") | for_process) & !signals("SigBlk:") != 0
    }

    pub(crate) fn is_daemon(self) -> bool {
        Path::new(&format!("/proc/self/task/{}", self.thread_id)).exists()
    }

    /// Explains a refusal on the caller's standard error, since an error number cannot say why.
    pub(crate) fn write_to_stderr(self, message: &str) {
        let Ok(stderr) = self.descriptor(libc::STDERR_FILENO) else {
            return;
        };
        let kind = rustix::fs::fstat(&stderr).map(|stat| FileType::from_raw_mode(stat.st_mode));
        // Opening a regular file again would write at the wrong offset.
        if self.is_daemon() || !matches!(kind, Ok(FileType::Fifo | FileType::CharacterDevice)) {
            return;
        }
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        if let Ok(stream) =
            rustix::fs::open(super::resolve::proc_fd_path(&stderr), flags, Mode::empty())
        {
            let _ = rustix::io::write(stream, format!("sandboxd: {message}\n").as_bytes());
        }
    }
}
