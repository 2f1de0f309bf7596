//! `sandboxd supervise`: starts one command at a time, and is the parent of all that the command leaves behind.
#![allow(unsafe_code, reason = "spawning needs raw system calls")]

use std::{
    convert::Infallible,
    ffi::{CString, c_char},
    fs::{self, File},
    io::{self, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::net::UnixStream,
    },
    ptr,
    time::Duration,
};

use nix::{
    errno::Errno,
    sched::CloneFlags,
    sys::{
        prctl,
        signal::{self, SigHandler, SigSet, Signal},
    },
};
use prost::Message;
use rustix::{
    net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags},
    process::{Gid, Uid, WaitOptions},
};
use sandboxd_proto::{Failure, Result};

use super::protocol::{Launch, MAX_DESCRIPTORS, Report, Rusage};

/// Makes this process adopt orphans, and has the kernel reap them.
pub(crate) fn become_init() -> Result<()> {
    // SAFETY: this installs no handler.
    let ignored = unsafe { signal::signal(Signal::SIGCHLD, SigHandler::SigIgn) };
    ignored
        .and_then(|_| prctl::set_child_subreaper(true))
        .map_err(|error| Failure::io("adopt orphans", error))
}

pub(crate) fn supervise() -> Result<()> {
    serve().map_err(|error| Failure::io("supervise", error))
}

fn serve() -> io::Result<()> {
    SigSet::all().thread_block()?;
    // An ignored signal stays ignored across `exec`, and commands must start with none.
    for signal in 1..=64 {
        // SAFETY: an action of all zeros, which is no shorter than the kernel's, is the default one. The C library
        // would refuse its own two signals, which `posix_spawn` leaves ignored.
        unsafe {
            libc::syscall(
                libc::SYS_rt_sigaction,
                signal,
                &[0_usize; 4],
                0_usize,
                8_usize,
            )
        };
    }
    prctl::set_child_subreaper(true)?;
    prctl::set_name(c"sandboxd")?;
    // This takes descriptor 3, so those that arrive are all above the numbers that they are moved to.
    let mut daemon = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut stack = vec![0; 64 * 1024];
    let oom_score = OomScore::open();
    while let Some((launch, descriptors)) = receive(&mut daemon)? {
        let started = match &oom_score {
            Some(score) => score.while_highest(|| spawn(launch, descriptors, &mut stack)),
            None => spawn(launch, descriptors, &mut stack),
        };
        if !matches!(started, Report::Started(_)) {
            let _ = rustix::process::wait(WaitOptions::empty());
        }
        daemon.write_all(&started.encode())?;
        if let Report::Started(leader) = started {
            reap(leader, &mut daemon)?;
        }
    }
    Ok(())
}

/// This process's `oom_score_adj`, which a child inherits.
///
/// The file stays open, because under a mounted directory's guard each `open` for writing is a round trip to the daemon.
struct OomScore {
    file: File,
    original: Vec<u8>,
}

impl OomScore {
    fn open() -> Option<Self> {
        const PATH: &str = "/proc/self/oom_score_adj";
        let file = File::options().write(true).open(PATH).ok()?;
        let original = fs::read(PATH).ok()?;
        Some(Self { file, original })
    }

    /// Runs `start` with the highest score, so that the command it spawns is killed first when memory runs out.
    fn while_highest<T>(&self, start: impl FnOnce() -> T) -> T {
        let _ = rustix::io::write(&self.file, b"1000");
        let started = start();
        let _ = rustix::io::write(&self.file, &self.original);
        started
    }
}

fn receive(daemon: &mut UnixStream) -> io::Result<Option<(Launch, Vec<OwnedFd>)>> {
    let mut length = [0; size_of::<usize>()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::WAITALL;
    let received = rustix::net::recvmsg(
        &*daemon,
        &mut [IoSliceMut::new(&mut length)],
        &mut control,
        flags,
    )?;
    if received.bytes == 0 {
        return Ok(None);
    }
    let descriptors = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
        _ => return Err(io::ErrorKind::InvalidData.into()),
    };
    let mut message = vec![0; usize::from_ne_bytes(length)];
    daemon.read_exact(&mut message)?;
    Ok(Some((Launch::decode(message.as_slice())?, descriptors)))
}

/// Reaps until no child is left, and reports the end of `leader` on the way.
fn reap(leader: i32, daemon: &mut UnixStream) -> io::Result<()> {
    let mut usage = Rusage::ZERO;
    let status = loop {
        match wait(0, &mut usage)? {
            Some((child, status)) if child == leader => break status,
            _ => {}
        }
    };
    loop {
        match wait(libc::WNOHANG, &mut usage) {
            Ok(Some(_)) => {}
            Ok(None) => break,
            Err(_) => return daemon.write_all(&Report::Exited(status, usage).encode()),
        }
    }
    daemon.write_all(&Report::ExitedLeavingChildren(status, usage).encode())?;
    let mut usage = Rusage::ZERO;
    while wait(0, &mut usage).is_ok() {}
    daemon.write_all(&Report::Empty(usage).encode())
}

/// Reaps one child, and returns its PID and wait status. Adds what it and its own reaped children have used to `total`.
///
/// `getrusage` would not do: its peak covers every command that this supervisor has run.
fn wait(options: i32, total: &mut Rusage) -> nix::Result<Option<(i32, i32)>> {
    let mut status = 0;
    // SAFETY: `rusage` holds only numbers.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are valid for the call.
    let child = Errno::result(unsafe { libc::wait4(-1, &mut status, options, &mut usage) })?;
    if child == 0 {
        return Ok(None);
    }
    let duration = |time: libc::timeval| {
        Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64)
    };
    total.add(Rusage {
        cpu_time: duration(usage.ru_utime) + duration(usage.ru_stime),
        peak_memory: usage.ru_maxrss as u64 * 1024,
    });
    Ok(Some((child, status)))
}

/// Strings in the form that `execve` takes.
struct CStringArray {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStringArray {
    /// The daemon has already rejected strings that contain NUL.
    fn new(strings: Vec<Vec<u8>>) -> Self {
        let owned: Vec<_> = strings
            .into_iter()
            .map(|string| CString::new(string).unwrap_or_default())
            .collect();
        Self {
            pointers: owned
                .iter()
                .map(|string| string.as_ptr())
                .chain([ptr::null()])
                .collect(),
            _owned: owned,
        }
    }
}

/// The IDs that a child switches to. They are converted before `clone`, because the child must not allocate.
struct ChildUser {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

/// Spawns the command. The child shares this process's memory until `execve`, which saves copying the page tables.
fn spawn(launch: Launch, descriptors: Vec<OwnedFd>, stack: &mut [u8]) -> Report {
    let Launch {
        programs,
        argv,
        env,
        cwd,
        user,
        terminal,
        enters_cwd_as_root,
    } = launch;
    let programs = CStringArray::new(programs);
    let argv = CStringArray::new(argv);
    let env = CStringArray::new(env);
    let cwd = CString::new(cwd).unwrap_or_default();
    let user = user.map(|user| ChildUser {
        uid: Uid::from_raw(user.uid),
        gid: Gid::from_raw(user.gid),
        groups: user.groups.into_iter().map(Gid::from_raw).collect(),
    });
    let enter_cwd =
        || rustix::process::chdir(&cwd).map_err(|error| Report::CannotEnter(error.raw_os_error()));
    let exec_command = || -> Result<Infallible, Report> {
        if enters_cwd_as_root {
            enter_cwd()?;
        }
        set_up_child(&descriptors, terminal, user.as_ref())
            .map_err(|error| Report::CannotStart(error.raw_os_error()))?;
        if !enters_cwd_as_root {
            enter_cwd()?;
        }
        let _ = SigSet::empty().thread_set_mask();
        let mut cause = Errno::ENOENT;
        for program in programs
            .pointers
            .iter()
            .take_while(|program| !program.is_null())
        {
            // SAFETY: all three point into `CStringArray`, whose lists end in null and outlive the call.
            unsafe { libc::execve(*program, argv.pointers.as_ptr(), env.pointers.as_ptr()) };
            match Errno::last() {
                Errno::ENOENT | Errno::ENOTDIR => {}
                Errno::EACCES => cause = Errno::EACCES,
                other => return Err(Report::CannotExecute(other as i32)),
            }
        }
        Err(Report::CannotExecute(cause as i32))
    };
    let mut failure = None;
    let child = Box::new(|| {
        failure = exec_command().err();
        127
    });
    // SAFETY: this process has one thread, which sleeps until the child has called `execve` or ended. The child only
    // makes system calls, on a stack far larger than they need.
    let pid = unsafe {
        nix::sched::clone(
            child,
            stack,
            CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK,
            Some(libc::SIGCHLD),
        )
    };
    match pid {
        Ok(pid) => failure.unwrap_or(Report::Started(pid.as_raw())),
        Err(error) => Report::CannotStart(error as i32),
    }
}

/// Gives the child its own session, descriptors and user.
fn set_up_child(
    descriptors: &[OwnedFd],
    terminal: bool,
    user: Option<&ChildUser>,
) -> rustix::io::Result<()> {
    rustix::process::setsid()?;
    if terminal && let Some(input) = descriptors.first() {
        rustix::process::ioctl_tiocsctty(input)?;
    }
    for (number, descriptor) in (0..).zip(descriptors) {
        // SAFETY: the child has its own table of descriptors, and will use none of those that this replaces.
        if unsafe { libc::dup2(descriptor.as_raw_fd(), number) } < 0 {
            return Err(rustix::io::Errno::from_raw_os_error(Errno::last_raw()));
        }
    }
    let Some(ChildUser { uid, gid, groups }) = user else {
        return Ok(());
    };
    rustix::thread::set_thread_groups(groups)?;
    rustix::thread::set_thread_res_gid(*gid, *gid, *gid)?;
    rustix::thread::set_thread_res_uid(*uid, *uid, *uid)
}
