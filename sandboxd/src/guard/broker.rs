//! Checks each intercepted call against the rules, and makes it on the caller's behalf.

use std::{
    collections::HashMap,
    io,
    os::fd::OwnedFd,
    panic::{self, AssertUnwindSafe},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rustix::{
    fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, Stat},
    io::Errno,
};
use sandboxd_proto::host_files::{Protection, Rules, names};

use super::{Guard, git_note::GitNote, own_files::OwnFiles};
use crate::intercept::{
    caller::Caller,
    limits,
    listener::Listener,
    request::{PathAt, Request},
    resolve::{Entry, Resolved, Resolver, file_type, proc_fd_path, real_path},
};
use crate::lock;

/// How often the broker checks whether a named pipe has gained a reader.
const PIPE_RETRY: Duration = Duration::from_millis(2);
/// The kernel's own code for a call that a signal interrupted. It restarts the call or gives `EINTR`, as the handler asks.
const ERESTARTSYS: Errno = Errno::from_raw_os_error(512);
/// Past this many, a file that the sandbox links counts as linked by the host.
const MAX_OWN_LINKS: usize = 100_000;

pub(super) struct Broker {
    guard: Arc<Guard>,
    umask: Mode,
    own_links: OwnLinks,
    git_note: GitNote,
}

/// The names of each file whose hard links the sandbox made, by device and inode.
type OwnLinks = HashMap<(u64, u64), Vec<PathBuf>>;

enum Reply {
    Done,
    Opened {
        file: OwnedFd,
        flags: OFlags,
    },
    /// The call opens a named pipe for writing, and must wait for a reader without holding up other calls.
    AwaitReader {
        pipe: OwnedFd,
        flags: OFlags,
    },
}

impl Broker {
    pub(super) fn new(guard: Arc<Guard>) -> io::Result<Self> {
        let umask = Caller {
            thread_id: std::process::id(),
        }
        .umask()?;
        Ok(Self {
            guard,
            umask,
            own_links: OwnLinks::new(),
            git_note: GitNote::default(),
        })
    }

    pub(super) fn serve(mut self, listener: &Listener) -> ! {
        let mut waiting = Vec::new();
        loop {
            let mut outcomes = Vec::new();
            if (waiting.is_empty() || listener.has_call_within(PIPE_RETRY))
                && let Ok(call) = listener.receive()
                && !limits::answer(listener, &call)
            {
                let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.handle(&call)));
                outcomes.push((call, outcome.unwrap_or(Err(Errno::IO))));
            }
            for (call, pipe, flags) in waiting.drain(..) {
                outcomes.push((call, retry_pipe(listener, &call, pipe, flags)));
            }
            for (call, outcome) in outcomes {
                match outcome {
                    Ok(Reply::Done) => listener.answer(call.id, Ok(0)),
                    Ok(Reply::Opened { file, flags }) => {
                        listener.answer_with_file(call.id, file, flags.contains(OFlags::CLOEXEC));
                    }
                    Ok(Reply::AwaitReader { pipe, flags }) => waiting.push((call, pipe, flags)),
                    Err(errno) => listener.answer(call.id, Err(errno)),
                }
            }
        }
    }

    fn handle(&mut self, notification: &libc::seccomp_notif) -> Result<Reply, Errno> {
        let caller = Caller {
            thread_id: notification.pid,
        };
        let request = Request::decode(&notification.data, caller)?;
        let rules = lock(&self.guard.rules);
        let mut call = Call {
            caller,
            resolver: Resolver::new(caller),
            workspace: &self.guard.workspace,
            main_git_dir: self.guard.main_git_dir.as_deref(),
            git_note: &self.git_note,
            rules: &rules,
            broker_umask: self.umask,
            own_links: &mut self.own_links,
            own_files: &self.guard.own_files,
        };
        match request {
            Request::Open { at, flags, mode } => return call.open(&at, flags, mode),
            Request::Truncate { at, length } => call.truncate(&at, length)?,
            Request::MakeDirectory { at, mode } => call.make_dir(&at, mode)?,
            Request::MakeNode {
                at,
                type_and_mode,
                device,
            } => call.make_node(&at, type_and_mode, device)?,
            Request::Symlink { target, at } => {
                let entry = call.new_entry(&at, FileType::Symlink)?;
                fs::symlinkat(target, &entry.directory, &entry.name)?;
                call.record(entry);
            }
            Request::Link { from, to, flags } => call.link(&from, &to, flags)?,
            Request::Rename { from, to, flags } => call.rename(&from, &to, flags)?,
        }
        Ok(Reply::Done)
    }
}

/// One call in progress.
struct Call<'a> {
    caller: Caller,
    resolver: Resolver,
    workspace: &'a Path,
    main_git_dir: Option<&'a Path>,
    git_note: &'a GitNote,
    rules: &'a Rules,
    broker_umask: Mode,
    own_links: &'a mut OwnLinks,
    own_files: &'a OwnFiles,
}

impl Call<'_> {
    fn open(&mut self, at: &PathAt, flags: OFlags, mode: Mode) -> Result<Reply, Errno> {
        let is_exclusive = flags.contains(OFlags::CREATE | OFlags::EXCL);
        let follow = !is_exclusive && !flags.contains(OFlags::NOFOLLOW);
        let entry = self.resolver.entry(at)?;
        match self.resolver.finish(entry, follow)? {
            Resolved::Existing(_) if is_exclusive => Err(Errno::EXIST),
            Resolved::Existing(file) => self.open_existing(file, flags, mode),
            Resolved::Missing(entry) if flags.contains(OFlags::CREATE) => {
                let path = entry.path()?;
                self.check_new_name(&path, FileType::RegularFile)?;
                let own_flags = flags | OFlags::NOFOLLOW | OFlags::NOCTTY | OFlags::CLOEXEC;
                let file = self.create(&entry, mode, |mode| {
                    fs::openat(&entry.directory, &entry.name, own_flags, mode)
                })?;
                self.record_opened(&path, || entry.open_path());
                self.record_settings(&path, &entry);
                Ok(Reply::Opened { file, flags })
            }
            Resolved::Missing(_) => Err(Errno::NOENT),
        }
    }

    fn open_existing(
        &mut self,
        existing: OwnedFd,
        flags: OFlags,
        mode: Mode,
    ) -> Result<Reply, Errno> {
        let stat = fs::fstat(&existing)?;
        let file = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Symlink => return Err(Errno::LOOP),
            FileType::Fifo => return open_pipe(existing, flags),
            FileType::CharacterDevice if stat.st_rdev == fs::makedev(5, 0) => {
                reopen(&self.caller.terminal()?, flags, mode)?
            }
            FileType::RegularFile => {
                self.resolver.refuse_daemon_internals(&existing)?;
                let path = real_path(&existing)?;
                self.check_change(&path)?;
                self.check_hard_links(&path, &stat)?;
                let file = reopen(&proc_fd_path(&existing), flags, mode)?;
                self.record_opened(&path, || Ok(existing));
                file
            }
            _ => reopen(&proc_fd_path(&existing), flags, mode)?,
        };
        Ok(Reply::Opened { file, flags })
    }

    fn truncate(&mut self, at: &PathAt, length: i64) -> Result<(), Errno> {
        let length = u64::try_from(length).map_err(|_| Errno::INVAL)?;
        match self.open(at, OFlags::WRONLY | OFlags::NONBLOCK, Mode::empty())? {
            Reply::Opened { file, .. } => fs::ftruncate(file, length),
            _ => Err(Errno::INVAL),
        }
    }

    fn make_dir(&mut self, at: &PathAt, mode: Mode) -> Result<(), Errno> {
        let entry = self.new_entry(at, FileType::Directory)?;
        self.create(&entry, mode, |mode| {
            fs::mkdirat(&entry.directory, &entry.name, mode)
        })?;
        self.record(entry);
        Ok(())
    }

    fn make_node(&mut self, at: &PathAt, type_and_mode: u32, device: u64) -> Result<(), Errno> {
        let kind = match type_and_mode & libc::S_IFMT {
            0 => FileType::RegularFile,
            _ => FileType::from_raw_mode(type_and_mode),
        };
        let entry = self.new_entry(at, FileType::RegularFile)?;
        let mode = Mode::from_raw_mode(type_and_mode);
        self.create(&entry, mode, |mode| {
            fs::mknodat(&entry.directory, &entry.name, kind, mode, device)
        })
    }

    fn link(&mut self, from: &PathAt, to: &PathAt, flags: AtFlags) -> Result<(), Errno> {
        let source = if from.path.is_empty() && flags.contains(AtFlags::EMPTY_PATH) {
            self.caller.descriptor(from.directory)?
        } else {
            let entry = self.resolver.entry(from)?;
            match self
                .resolver
                .finish(entry, flags.contains(AtFlags::SYMLINK_FOLLOW))?
            {
                Resolved::Existing(file) => file,
                Resolved::Missing(_) => return Err(Errno::NOENT),
            }
        };
        let entry = self.new_entry(to, FileType::RegularFile)?;
        let source_path = real_path(&source)?;
        self.check_change(&source_path)?;
        let before = fs::fstat(&source)?;
        fs::linkat(
            CWD,
            proc_fd_path(&source),
            &entry.directory,
            &entry.name,
            AtFlags::SYMLINK_FOLLOW,
        )?;
        if before.st_nlink == 1 && self.own_links.len() < MAX_OWN_LINKS {
            self.own_links
                .insert((before.st_dev, before.st_ino), vec![source_path]);
        }
        if let Some(names) = self.own_links.get_mut(&(before.st_dev, before.st_ino)) {
            let new_name = entry.path()?;
            names.retain(|name| *name != new_name);
            names.push(new_name);
        }
        self.record(entry);
        Ok(())
    }

    fn rename(&mut self, from: &PathAt, to: &PathAt, flags: RenameFlags) -> Result<(), Errno> {
        let source = self.resolver.entry(from)?;
        let destination = self.resolver.entry(to)?;
        source.stat()?;
        for entry in [&source, &destination] {
            let path = entry.path()?;
            self.check_change(&path)?;
            self.check_not_pinned(&path)?;
        }
        fs::renameat_with(
            &source.directory,
            &source.name,
            &destination.directory,
            &destination.name,
            flags,
        )?;
        self.record(destination);
        Ok(())
    }

    /// Resolves and checks the name of a file that is to be made.
    fn new_entry(&mut self, at: &PathAt, kind: FileType) -> Result<Entry, Errno> {
        let entry = self.resolver.entry(at)?;
        // `mkdir -p` relies on this error coming first.
        if entry.stat().is_ok() {
            return Err(Errno::EXIST);
        }
        self.check_new_name(&entry.path()?, kind)?;
        Ok(entry)
    }

    /// Runs `make` so that the new file gets the mode that the caller's umask gives.
    fn create<T>(
        &self,
        entry: &Entry,
        mode: Mode,
        make: impl Fn(Mode) -> Result<T, Errno>,
    ) -> Result<T, Errno> {
        let umask = self.caller.umask()?;
        if umask == self.broker_umask {
            return make(mode);
        }
        // The broker shares its umask with the daemon's other threads, and so cannot change it.
        let made = make(mode & !umask)?;
        let masked_by_broker = mode & !umask & self.broker_umask;
        if !masked_by_broker.is_empty() {
            let file = entry.open_path()?;
            let actual = Mode::from_raw_mode(fs::fstat(&file)?.st_mode);
            // A file system that has no modes refuses this, and has ignored the umask too.
            let _ = fs::chmod(proc_fd_path(&file), actual | masked_by_broker);
        }
        Ok(made)
    }

    fn check_new_name(&self, path: &Path, kind: FileType) -> Result<(), Errno> {
        match path.parent() {
            // Only a file of this name makes a repository.
            Some(parent) if kind.is_dir() && path.ends_with(names::GIT_HEAD) => {
                self.check_change(parent)
            }
            // A new directory is empty, and each name in it is checked in turn. A link could lead to anything.
            _ if kind.is_dir() => self.check_change(path),
            _ => self
                .check_change(path)
                .and_then(|()| self.check_not_pinned(path)),
        }
    }

    fn check_change(&self, path: &Path) -> Result<(), Errno> {
        if self
            .main_git_dir
            .is_some_and(|git_dir| path.starts_with(git_dir))
        {
            self.git_note.explain(self.caller, path);
            return Err(Errno::ROFS);
        }
        let Ok(relative) = path.strip_prefix(self.workspace) else {
            return Ok(());
        };
        let Some(protection) = self.rules.protection(relative) else {
            return Ok(());
        };
        let next_step = match protection {
            Protection::Settings => {
                "The write and edit tools can ask for approval to make or change it"
            }
            Protection::Git => {
                "Commit on the host, and keep new repositories outside the mounted directory"
            }
            Protection::Withheld => "An operator can share it with --share",
        };
        if relative
            .parent()
            .is_some_and(|directory| directory.iter().any(names::is_dot_git))
        {
            self.git_note.explain(self.caller, path);
        } else {
            self.caller.write_to_stderr(&format!(
                "{relative:?} {}. {next_step}.",
                protection.describe()
            ));
        }
        Err(Errno::ROFS)
    }

    fn check_not_pinned(&self, path: &Path) -> Result<(), Errno> {
        let is_pinned = match path.strip_prefix(self.workspace) {
            Ok(relative) => self.rules.is_pinned(relative),
            // The controller finds both directories by their paths when it adds mounts.
            Err(_) => {
                self.workspace.starts_with(path)
                    || self
                        .main_git_dir
                        .is_some_and(|git_dir| git_dir.starts_with(path))
            }
        };
        if !is_pinned {
            return Ok(());
        }
        self.caller.write_to_stderr(&format!(
            "{path:?} cannot be renamed or replaced, because a path inside it is protected."
        ));
        Err(Errno::BUSY)
    }

    /// A write through a hard link would also change the file's other names, such as those in a package manager's cache.
    fn check_hard_links(&self, path: &Path, stat: &Stat) -> Result<(), Errno> {
        if stat.st_nlink <= 1 || !path.starts_with(self.workspace) {
            return Ok(());
        }
        if self.made_every_link(stat) {
            return Ok(());
        }
        self.caller.write_to_stderr(&format!(
            "{path:?} has another hard link, which may lie outside the mounted directory. Replace the file instead of \
             writing into it, as the edit tool and `sed -i` do."
        ));
        Err(Errno::PERM)
    }

    fn made_every_link(&self, file: &Stat) -> bool {
        let names = self
            .own_links
            .get(&(file.st_dev, file.st_ino))
            .into_iter()
            .flatten();
        let is_this_file = |name: &&PathBuf| {
            fs::lstat(*name).is_ok_and(|now| (now.st_dev, now.st_ino) == (file.st_dev, file.st_ino))
        };
        names.filter(is_this_file).count() == file.st_nlink as usize
    }

    /// Remembers that the sandbox has put a file at this name, if the name is on the list.
    fn record(&mut self, entry: Entry) {
        let Ok(path) = entry.path() else { return };
        self.record_settings(&path, &entry);
        // Behind a symbolic link, it is the target that would be withheld.
        if self.is_listed(&path)
            && let Ok(Resolved::Existing(file)) = self.resolver.finish(entry, true)
            && let Ok(target) = real_path(&file)
            && target.starts_with(self.workspace)
        {
            match file_type(&file) {
                Ok(FileType::RegularFile) => self.own_files.add_complete_file(&file),
                Ok(FileType::Directory) if target == path => self.own_files.add_complete_dir(&path),
                _ => {}
            }
        }
    }

    fn record_settings(&self, path: &Path, entry: &Entry) {
        if path.starts_with(self.workspace)
            && path.file_name().is_some_and(names::is_settings)
            && let Ok(file) = entry.open_path()
        {
            self.own_files.add_settings(file);
        }
    }

    fn record_opened(&self, path: &Path, open_path: impl FnOnce() -> Result<OwnedFd, Errno>) {
        if self.is_listed(path)
            && let Ok(file) = open_path()
        {
            // A file that cannot be recorded is withheld, which is safe.
            let _ = self.own_files.add_open_file(file);
        }
    }

    /// Whether a file is a credential or part of some settings.
    fn is_listed(&self, path: &Path) -> bool {
        let relative = path.strip_prefix(self.workspace);
        relative.is_ok_and(|relative| {
            names::is_credential(relative) || relative.iter().any(names::is_settings)
        })
    }
}

/// Opens a file that has been resolved and checked.
fn reopen(path: &str, flags: OFlags, mode: Mode) -> Result<OwnedFd, Errno> {
    fs::open(
        path,
        (flags - OFlags::NOFOLLOW) | OFlags::NOCTTY | OFlags::CLOEXEC,
        mode,
    )
}

fn retry_pipe(
    listener: &Listener,
    call: &libc::seccomp_notif,
    pipe: OwnedFd,
    flags: OFlags,
) -> Result<Reply, Errno> {
    if !listener.is_waiting(call.id) {
        return Err(Errno::INTR);
    }
    if (Caller {
        thread_id: call.pid,
    })
    .has_pending_signal()
    {
        return Err(ERESTARTSYS);
    }
    open_pipe(pipe, flags)
}

fn open_pipe(pipe: OwnedFd, flags: OFlags) -> Result<Reply, Errno> {
    let may_block = !flags.contains(OFlags::NONBLOCK);
    match reopen(
        &proc_fd_path(&pipe),
        flags | OFlags::NONBLOCK,
        Mode::empty(),
    ) {
        Err(Errno::NXIO) if may_block => Ok(Reply::AwaitReader { pipe, flags }),
        Err(errno) => Err(errno),
        Ok(file) => {
            if may_block {
                fs::fcntl_setfl(&file, fs::fcntl_getfl(&file)? - OFlags::NONBLOCK)?;
            }
            Ok(Reply::Opened { file, flags })
        }
    }
}
