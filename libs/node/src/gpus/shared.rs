//! What the agent and the GPUs' threads share.

use std::{
    collections::BTreeMap,
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use super::{ClockLocks, Fault, Gpu};

/// Says what one pod's governor wants of a GPU. Unless the order is renewed before it expires, the clock is reset.
#[derive(Clone, Debug)]
pub struct Order {
    pub pod_uid: String,
    pub mhz: Option<u32>,
    /// The GPU is read at this interval.
    pub period: Duration,
    pub expires: Instant,
}

pub(super) struct Shared {
    /// One GPU is read no more often than this.
    pub shortest_period: Duration,
    pub locks: ClockLocks,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    /// GPUs are keyed by UUID, each with the time of its thread's last update.
    pub gpus: BTreeMap<String, (Gpu, Instant)>,
    pub orders: BTreeMap<String, Order>,
    /// The fault says why NVML is not loaded, or should be loaded again.
    pub fault: Option<Fault>,
    pub is_released: bool,
    pub is_loaded: bool,
}

impl Shared {
    pub fn new(shortest_period: Duration, locks: ClockLocks, state: State) -> Self {
        Self { shortest_period, locks, state: Mutex::new(state), changed: Condvar::new() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn change(&self, edit: impl FnOnce(&mut State)) {
        edit(&mut self.state());
        self.changed.notify_all();
    }

    pub fn wait_while(&self, longest: Duration, waits: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        self.changed.wait_timeout_while(self.state(), longest, waits).unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn wake_threads(&self) {
        self.changed.notify_all();
    }
}
