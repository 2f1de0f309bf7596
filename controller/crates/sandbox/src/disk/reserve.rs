//! Files that hold disk space and inodes, to be given back when a sandbox has taken the rest.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use sandboxd_archive::DiskSpace;

const FILES: u64 = 64;
const MAX_BYTES: u64 = 32 << 20;

/// What deleting a part of the reserve has freed.
#[derive(Default)]
pub struct Released {
    pub(super) bytes: u64,
    pub(super) inodes: u64,
}

/// The files are named by number. They are created in that order, and deleted from the first on.
pub(super) struct Reserve {
    state: PathBuf,
}

impl Reserve {
    pub(super) fn of(state: &Path) -> Self {
        Self {
            state: state.into(),
        }
    }

    /// Whether a part is missing, and the disk would be well clear of low with all of them.
    pub(super) fn should_fill(&self) -> bool {
        let is_whole = self.file(0).exists() && self.file(FILES - 1).exists();
        let has_room = |space: DiskSpace| space.has_room_for(2 * size(space), 2 * FILES);
        !is_whole && DiskSpace::at(&self.state).is_ok_and(has_room)
    }

    pub(super) fn fill(&self) -> io::Result<()> {
        let length = size(DiskSpace::at(&self.state)?) / FILES;
        match fs::create_dir(self.directory()) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        for number in 0..FILES {
            let file = File::create(self.file(number))?;
            nix::fcntl::posix_fallocate(&file, 0, length.cast_signed())?;
        }
        Ok(())
    }

    /// Half stays, because the sandbox that is started again may take the freed space too.
    fn release_half(&self) -> Released {
        let files = (0..FILES).map(|number| self.file(number));
        let left: Vec<_> = files.filter(|file| file.exists()).collect();
        let mut released = Released::default();
        for file in &left[..left.len().div_ceil(2)] {
            let bytes = file.metadata().map_or(0, |metadata| metadata.len());
            if fs::remove_file(file).is_ok() {
                released.bytes += bytes;
                released.inodes += 1;
            }
        }
        released
    }

    fn directory(&self) -> PathBuf {
        self.state.join("reserve")
    }

    fn file(&self, number: u64) -> PathBuf {
        self.directory().join(number.to_string())
    }
}

fn size(space: DiskSpace) -> u64 {
    MAX_BYTES.min(space.bytes.floor)
}

/// Whether the disk has less left than the first release would free.
pub(super) fn is_needed(space: DiskSpace) -> bool {
    space.bytes.free < size(space) / 2 || space.inodes.free < space.inodes.floor.min(FILES / 2)
}

/// Makes room on the disk of the state directory, if that is all but full.
pub fn release_reserve_if_full(state: &Path) -> Released {
    if DiskSpace::at(state).is_ok_and(is_needed) {
        Reserve::of(state).release_half()
    } else {
        Released::default()
    }
}
