//! Keeps the work in progress within the memory cap.

mod loading;
mod process;

use std::sync::Arc;

use anyhow::ensure;
pub use loading::within_cap;
pub use process::{parse_size, return_freed, return_large_blocks};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    failure::{Failure, Result},
    serving::budget::Budget,
};

const KIB: usize = 1 << 10;

pub struct Memory {
    pub budget: Budget,
    pub is_capped: bool,
    pub requests: Pool,
    pub runs: Pool,
    pub scratch: Pool,
}

impl Memory {
    pub fn uncapped() -> Self {
        Self::new(Budget::UNCAPPED, false)
    }

    /// Shares out what the process has not yet used of its cap.
    pub fn remaining(given: Option<usize>, decodes_images: bool) -> anyhow::Result<Self> {
        let Some(cap) = process::cap(given) else { return Ok(Self::uncapped()) };
        let used = process::used()?;
        let (cap_mib, model_mib) = (cap >> 20, used >> 20);
        ensure!(used < cap, "the model takes {model_mib} MiB, and the memory cap is {cap_mib} MiB; raise the cap");
        tracing::info!(cap_mib, model_mib, "keeping within the memory cap");
        Ok(Self::new(Budget::within(cap, used, decodes_images), true))
    }

    fn new(budget: Budget, is_capped: bool) -> Self {
        let [requests, runs, scratch] = [budget.requests, budget.runs, budget.scratch].map(Pool::new);
        Self { budget, is_capped, requests, runs, scratch }
    }

    /// Refuses work that would not fit even alone. `what` describes it.
    pub fn check(&self, bytes: usize, what: impl FnOnce() -> String) -> Result<()> {
        if bytes <= self.budget.largest {
            return Ok(());
        }
        Err(Failure::OverCap(format!(
            "{} needs about {} MiB, and the memory cap leaves {} MiB; raise the cap",
            what(),
            bytes >> 20,
            self.budget.largest >> 20
        )))
    }
}

/// Counts memory that is reserved before it is used. A reservation that is larger than the pool takes all of it.
#[derive(Clone)]
pub struct Pool {
    free_kib: Arc<Semaphore>,
    size_kib: usize,
}

/// Returns its memory to the pool when it is dropped.
pub struct Reservation(OwnedSemaphorePermit);

impl Pool {
    fn new(bytes: usize) -> Self {
        Self { free_kib: Semaphore::new(bytes / KIB).into(), size_kib: bytes / KIB }
    }

    fn kib(&self, bytes: usize) -> usize {
        bytes.div_ceil(KIB).min(self.size_kib)
    }

    /// Blocks until there is room. Those that wait are served in order.
    pub fn reserve(&self, bytes: usize) -> Reservation {
        let permit = futures::executor::block_on(self.free_kib.clone().acquire_many_owned(self.kib(bytes) as u32));
        Reservation(permit.expect("a pool is never closed"))
    }

    /// Grows or shrinks a reservation without waiting. Returns false, and leaves it as it is, if there is no room.
    pub fn resize(&self, reservation: &mut Option<Reservation>, bytes: usize) -> bool {
        let wanted = self.kib(bytes);
        let held = reservation.as_ref().map_or(0, |held| held.0.num_permits());
        let Ok(more) = self.free_kib.clone().try_acquire_many_owned(wanted.saturating_sub(held) as u32) else {
            return false;
        };
        match reservation {
            Some(Reservation(permit)) => {
                permit.merge(more);
                drop(permit.split(held.saturating_sub(wanted)));
            }
            None => *reservation = Some(Reservation(more)),
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_lends_no_more_than_it_has_and_gets_it_back() {
        let pool = Pool::new(10 * KIB);
        let [mut first, mut second] = [None, None];
        assert!(pool.resize(&mut first, 8 * KIB) && !pool.resize(&mut second, 3 * KIB));
        assert!(pool.resize(&mut first, 7 * KIB) && pool.resize(&mut second, 3 * KIB));
        drop(second);
        assert!(pool.resize(&mut first, 99 * KIB) && !pool.resize(&mut None, 1));
    }
}
