//! Every GPU of the node. NVML may be missing, arrive late or hang, so it is only ever called on other threads.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::{
    ClockLocks, Driver, Fault, Gpu, Order, Readings,
    shared::{Shared, State},
    worker::Worker,
};
use crate::Result;

const RELOAD_PERIOD: Duration = Duration::from_secs(10);
/// A GPU whose thread has been silent for this long is in a call that hangs.
const HUNG_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Hardware(Arc<Shared>);

impl Hardware {
    /// Starts the GPUs' threads. Once the driver is found under one of the roots, they reset whatever
    /// an earlier agent left locked.
    pub fn start(
        driver_roots: Vec<PathBuf>,
        state_folder: &Path,
        shortest_period: Duration,
        is_released: bool,
    ) -> Self {
        let state = State { fault: Some(loading()), ..State::default() };
        let shared = Arc::new(Shared::new(shortest_period, ClockLocks::open(state_folder), state));
        let hardware = Self(shared.clone());
        hardware.set_released(is_released);
        thread::spawn(move || shared.supervise(&driver_roots));
        hardware
    }

    pub fn gpus(&self) -> std::result::Result<Vec<Gpu>, Fault> {
        let state = self.0.state();
        state.fault.clone().map_or_else(|| Ok(state.gpus.values().map(as_last_heard).collect()), Err)
    }

    pub fn gpu(&self, uuid: &str) -> Option<Gpu> {
        self.0.state().gpus.get(uuid).map(as_last_heard)
    }

    pub fn order(&self, uuid: &str, order: Order) {
        let mhz = order.mhz;
        if self.0.state().orders.insert(uuid.into(), order).is_none_or(|before| before.mhz != mhz) {
            self.0.wake_threads();
        }
    }

    pub fn withdraw(&self, uuid: &str) {
        self.0.change(|state| _ = state.orders.remove(uuid));
    }

    /// Releases NVML or takes it back. While it is released, clocks are reset and the library is unloaded, so that the
    /// driver can be replaced or a GPU reset.
    pub fn set_released(&self, is_released: bool) {
        if self.0.state().is_released != is_released {
            // The fault stays until NVML is loaded again, so every thread stops, however brief the release.
            let why = "NVML is let go while the driver is replaced, MIG is changed or a GPU is reset";
            let fault = is_released.then(|| Fault::new("DriverUpgrade", why));
            self.0.change(|state| (state.is_released, state.fault) = (is_released, fault.or(state.fault.take())));
        }
    }

    /// Resets every clock, waiting at most `timeout`, and returns the UUIDs of the GPUs that are still locked.
    pub fn restore(&self, timeout: Duration) -> Vec<String> {
        self.set_released(true);
        drop(self.0.wait_while(timeout, |state| state.is_loaded));
        self.0.locks.uuids()
    }
}

fn loading() -> Fault {
    Fault::new("Loading", "NVML is being loaded")
}

fn as_last_heard((gpu, at): &(Gpu, Instant)) -> Gpu {
    match at.elapsed() < HUNG_AFTER {
        true => gpu.clone(),
        false => {
            let fault = Some(Fault::new("NvmlHung", "a call to NVML has not returned"));
            Gpu { readings: Readings::default(), fault, ..gpu.clone() }
        }
    }
}

impl Shared {
    fn supervise(&self, driver_roots: &[PathBuf]) {
        loop {
            let outcome = if self.state().is_released && !self.locks.has_changes() {
                Ok(())
            } else {
                self.run_workers(driver_roots)
            };
            let is_released = self.state().is_released;
            self.change(|state| {
                state.fault = outcome.err().filter(|_| !is_released).map(Fault::from).or(state.fault.take());
                state.is_loaded = false;
                state.gpus.clear();
            });
            drop(self.wait_while(RELOAD_PERIOD, |state| state.is_released == is_released));
        }
    }

    /// Runs a thread for each GPU until NVML is released, or its driver has gone.
    fn run_workers(&self, driver_roots: &[PathBuf]) -> Result<()> {
        let driver = Driver::load(driver_roots)?;
        self.locks.recover(&driver);
        let gpus = driver.gpus()?;
        self.change(|state| {
            (state.fault, state.is_loaded) = (state.fault.take().filter(|_| state.is_released), true);
            state.gpus = gpus.iter().map(|gpu| (gpu.uuid.clone(), (gpu.clone(), Instant::now()))).collect();
        });
        let faulty = |gpus: &[Gpu]| gpus.iter().filter(|gpu| gpu.fault.is_some()).count();
        thread::scope(|scope| {
            for gpu in &gpus {
                scope.spawn(|| Worker::new(self, &driver, gpu.clone()).run());
            }
            // A GPU that could not be listed has no thread of its own, and it may yet recover.
            loop {
                let unlisted = self.locks.uuids().into_iter().filter(|uuid| gpus.iter().all(|gpu| gpu.uuid != *uuid));
                unlisted.for_each(|uuid| _ = self.locks.reset(&driver, &uuid));
                if self.wait_while(RELOAD_PERIOD, |state| state.fault.is_none()).fault.is_some() {
                    break;
                }
                if faulty(&gpus) > 0 && driver.gpus().is_ok_and(|now| faulty(&now) < faulty(&gpus)) {
                    self.change(|state| _ = state.fault.get_or_insert_with(loading));
                }
            }
        });
        Ok(())
    }
}
