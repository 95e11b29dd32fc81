//! Journaled clock locks. NVML cannot report a lock, and one outlives its process, so the journal
//! is the only record of them.

use std::{
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
};

use nvml_wrapper::error::NvmlError::{InvalidArg, NoPermission, NotFound, NotSupported};

use super::Driver;
use crate::{Error, Result, journal::Journal};

/// Records each locked clock in MHz, by the GPU's UUID. The mutex is never held during a call to NVML, which may hang.
pub struct ClockLocks(Mutex<Journal<u32>>);

impl ClockLocks {
    pub fn open(state_folder: &Path) -> Self {
        Self(Mutex::new(Journal::open(state_folder)))
    }

    pub(super) fn has_changes(&self) -> bool {
        self.journal().has_changes()
    }

    /// Assumes, if the journal is damaged, that every GPU is locked at an unknown clock.
    pub(super) fn recover(&self, driver: &Driver) {
        self.journal().recover(|| driver.uuids().map(|uuid| (uuid.into(), 0)).collect());
    }

    pub(super) fn locked_mhz(&self, uuid: &str) -> Option<u32> {
        self.journal().entries().get(uuid).copied()
    }

    pub(super) fn uuids(&self) -> Vec<String> {
        self.journal().entries().keys().cloned().collect()
    }

    /// Resets every locked GPU in parallel, so that one that fails or hangs holds up no other.
    pub fn reset_all(&self, driver: &Driver) -> Result<()> {
        self.recover(driver);
        let uuids = self.uuids();
        std::thread::scope(|scope| {
            let resets: Vec<_> = uuids.iter().map(|uuid| scope.spawn(|| self.reset(driver, uuid))).collect();
            resets.into_iter().try_for_each(|reset| reset.join().unwrap_or_else(|it| std::panic::resume_unwind(it)))
        })
    }

    pub(super) fn lock(&self, driver: &Driver, uuid: &str, mhz: u32) -> Result<()> {
        let was_locked = self.locked_mhz(uuid).is_some();
        let recorded = self.journal().record(uuid, mhz);
        recorded.and_then(|()| driver.lock(uuid, mhz)).inspect_err(|error| {
            // An earlier, perhaps lower, lock must not stay, and nor must one that may have taken effect.
            let is_untouched = !was_locked
                && matches!(error, Error::Io { .. } | Error::Nvml(NoPermission | NotSupported | InvalidArg));
            if is_untouched { self.journal().forget(uuid) } else { _ = self.reset(driver, uuid) }
        })
    }

    pub(super) fn reset(&self, driver: &Driver, uuid: &str) -> Result<()> {
        match driver.reset(uuid) {
            Ok(()) | Err(Error::Nvml(NotFound | NotSupported)) => self.journal().forget(uuid),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn journal(&self) -> MutexGuard<'_, Journal<u32>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[test]
fn a_lock_that_the_first_release_took_is_known() {
    let folder = tempfile::tempdir().unwrap();
    let released = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../e2e/released/version-1/node/gpus/journal.json");
    std::fs::copy(released, folder.path().join("journal.json")).unwrap();
    assert_eq!(ClockLocks::open(folder.path()).locked_mhz("GPU-00000000-0000-0000-0000-000000000000"), Some(495));
}
