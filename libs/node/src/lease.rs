//! The right to change a node. The kernel ends it when its holder dies, and a heartbeat shows
//! whether the holder still works.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{FlockOperation, fcntl_lock},
    io::Errno,
    process::{Flock, FlockType, Signal, fcntl_getlk, kill_process},
};

use crate::{Error, Result};

pub struct Lease {
    path: PathBuf,
    file: File,
}

impl Lease {
    /// Opens the lease file. A process must do so only once, since closing any copy would release the lock.
    pub fn open(state_folder: &Path) -> Result<Self> {
        std::fs::create_dir_all(state_folder).map_err(Error::io(state_folder))?;
        let path = state_folder.join("lease");
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)
            .map_err(Error::io(&path))?;
        Ok(Self { path, file })
    }

    pub fn try_acquire(&self) -> Result<bool> {
        match fcntl_lock(&self.file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => Ok(false),
            outcome => outcome.map(|()| true).map_err(|errno| self.error(errno)),
        }
    }

    pub fn release(&self) -> Result<()> {
        fcntl_lock(&self.file, FlockOperation::Unlock).map_err(|errno| self.error(errno))
    }

    /// Returns the heartbeat. It is a counter, since a timestamp would be upset by a jump of the wall clock.
    pub fn heartbeat(&self) -> u64 {
        let mut bytes = [0; 8];
        self.file.read_exact_at(&mut bytes, 0).map_or(0, |()| u64::from_le_bytes(bytes))
    }

    pub fn beat(&self) -> Result<()> {
        self.file.write_all_at(&self.heartbeat().wrapping_add(1).to_le_bytes(), 0).map_err(Error::io(&self.path))
    }

    /// Kills the lease's holder. Returns false if nobody holds it, or if the holder is in another PID namespace.
    pub fn kill_holder(&self) -> Result<bool> {
        let lock = fcntl_getlk(&self.file, &Flock::from(FlockType::WriteLock)).map_err(|errno| self.error(errno))?;
        let Some(pid) = lock.and_then(|lock| lock.pid) else { return Ok(false) };
        kill_process(pid, Signal::KILL).map(|()| true).map_err(|errno| self.error(errno))
    }

    fn error(&self, errno: Errno) -> Error {
        Error::io(&self.path)(errno.into())
    }
}
