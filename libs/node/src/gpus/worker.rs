//! One GPU's thread: it carries out the order in force, and reads the GPU.

use std::time::{Duration, Instant};

use super::{
    Driver, Fault, Gpu, Order, Readings,
    counters::CounterReader,
    shared::{Shared, State},
};

/// A GPU that nobody governs is read at this interval, and one that cannot be read is tried every `FAULT_PERIOD`.
const SLOW_PERIOD: Duration = Duration::from_millis(250);
const FAULT_PERIOD: Duration = Duration::from_secs(5);
const USERS_PERIOD: Duration = Duration::from_secs(1);
/// From Hopper on, MIG is turned on and off with no reset, and so with no word to this agent.
const MIG_PERIOD: Duration = Duration::from_secs(2);
/// A GPU that refused a lock is left alone for this long. Each refusal in a row doubles the delay, up
/// to this many times.
const RETRY_AFTER: (Duration, u32) = (Duration::from_secs(30), 5);

pub(super) struct Worker<'a> {
    shared: &'a Shared,
    driver: &'a Driver,
    gpu: Gpu,
    counters: CounterReader<'a>,
    /// No retry can cure this fault, as when the GPU lists no clocks.
    lasting_fault: Option<Fault>,
    read_fault: Option<Fault>,
    /// After the GPU refuses a clock change, the fault stands until this time.
    refusal: Option<(Instant, Fault)>,
    refusals: u32,
    next_reset: Instant,
    next_mig_check: Instant,
    /// The last check of the GPU's processes is cached: its time, the pod's UID, and any fault that it found.
    users: Option<(Instant, String, Option<Fault>)>,
}

impl<'a> Worker<'a> {
    pub fn new(shared: &'a Shared, driver: &'a Driver, gpu: Gpu) -> Self {
        let lasting_fault = gpu.fault.clone();
        let next_reset = Instant::now();
        Self {
            shared,
            driver,
            counters: CounterReader::new(driver, gpu.uuid.clone()),
            gpu,
            lasting_fault,
            read_fault: None,
            refusal: None,
            refusals: 0,
            next_reset,
            next_mig_check: Instant::now() + MIG_PERIOD,
            users: None,
        }
    }

    /// Runs until NVML is released or fails. The first iteration has no order, so it resets what an earlier agent left
    /// locked. The clock is reset at the end too.
    pub fn run(mut self) {
        let uuid = self.gpu.uuid.clone();
        let mut order = None;
        let must_stop = |state: &State| state.fault.is_some();
        let in_force = |state: &State| state.orders.get(&uuid).filter(|order| Instant::now() < order.expires).cloned();
        let mhz = |order: &Option<Order>| order.as_ref().and_then(|order| order.mhz);
        loop {
            self.turn(order.as_ref());
            let period = order.as_ref().map_or(SLOW_PERIOD.max(self.shared.shortest_period), |order| order.period);
            let period = if self.read_fault.is_some() { FAULT_PERIOD } else { period };
            let state =
                self.shared.wait_while(period, |state| !must_stop(state) && mhz(&in_force(state)) == mhz(&order));
            if must_stop(&state) {
                break;
            }
            order = in_force(&state);
        }
        self.next_reset = Instant::now();
        self.set_clock(None);
    }

    fn turn(&mut self, order: Option<&Order>) {
        self.refusal.take_if(|(until, _)| Instant::now() >= *until);
        self.check_mig();
        self.check_users(order);
        self.set_clock(order.and_then(|order| order.mhz).filter(|_| self.fault().is_none()));
        (self.gpu.readings, self.read_fault) = match self.driver.read(&self.gpu.uuid) {
            // A GPU with an order serves requests, and its governor should not wait on counters that nobody uses.
            Ok(readings) if order.is_some() => (readings, None),
            Ok(readings) => (Readings { counters: self.counters.read(), ..readings }, None),
            Err(error) => (Readings::default(), Some(error.into())),
        };
        (self.gpu.fault, self.gpu.locked_mhz) = (self.fault(), self.shared.locks.locked_mhz(&self.gpu.uuid));
        self.shared.state().gpus.insert(self.gpu.uuid.clone(), (self.gpu.clone(), Instant::now()));
        if let Some(fault) = self.read_fault.clone().filter(|fault| fault.reason == Fault::NO_DRIVER) {
            self.shared.change(|state| state.fault = Some(fault));
        }
    }

    fn fault(&self) -> Option<Fault> {
        let mig = self.gpu.has_mig_on.then(|| Fault::new("Shared", "MIG is on, and its slices share one clock"));
        let stranger = self.users.as_ref().and_then(|(.., stranger)| stranger.as_ref());
        let refusal = self.refusal.as_ref().map(|(_, fault)| fault);
        self.read_fault.as_ref().or(mig.as_ref()).or(self.lasting_fault.as_ref()).or(stranger).or(refusal).cloned()
    }

    /// Asks whether MIG is on. If the call fails the last answer stands, so that no shared GPU is locked meanwhile.
    fn check_mig(&mut self) {
        if Instant::now() >= self.next_mig_check {
            self.gpu.has_mig_on = self.driver.has_mig_on(&self.gpu.uuid).unwrap_or(self.gpu.has_mig_on);
            self.next_mig_check = Instant::now() + MIG_PERIOD;
        }
    }

    fn set_clock(&mut self, wanted: Option<u32>) {
        let locks = &self.shared.locks;
        let uuid = &self.gpu.uuid;
        let now = Instant::now();
        let outcome = match wanted {
            _ if wanted == locks.locked_mhz(uuid) => return,
            Some(mhz) => locks.lock(self.driver, uuid, mhz),
            None if now >= self.next_reset => locks.reset(self.driver, uuid),
            None => return,
        };
        match outcome {
            Ok(()) => {
                tracing::debug!(gpu = uuid, mhz = wanted, "set the clock");
                self.refusals = 0;
            }
            Err(error) => {
                tracing::warn!(gpu = uuid, mhz = wanted, %error, "cannot set the clock");
                self.refusal = Some((now + RETRY_AFTER.0 * (1 << self.refusals), error.into()));
                (self.refusals, self.next_reset) = ((self.refusals + 1).min(RETRY_AFTER.1), now + FAULT_PERIOD);
            }
        }
    }

    /// Checks that only the order's pod uses the GPU. The kubelet does not know of a pod that reaches GPUs by
    /// `NVIDIA_VISIBLE_DEVICES`, or of the host's programs.
    fn check_users(&mut self, order: Option<&Order>) {
        self.users.take_if(|(at, uid, _)| at.elapsed() >= USERS_PERIOD || order.is_none_or(|it| it.pod_uid != *uid));
        if let Some(Order { pod_uid, .. }) = order.filter(|_| self.users.is_none()) {
            let fault = match self.driver.processes(&self.gpu.uuid) {
                Ok(pids) if !pids.iter().any(|pid| is_stranger(*pid, pod_uid)) => None,
                Ok(_) => Some(Fault::new("Shared", "a process outside the server's pod uses this GPU")),
                Err(error) => Some(error.into()),
            };
            self.users = Some((Instant::now(), pod_uid.clone(), fault));
        }
    }
}

/// Returns true if a process is outside the pod. One that cannot be found has just ended, and does not count.
fn is_stranger(pid: u32, pod_uid: &str) -> bool {
    let groups = std::fs::read_to_string(format!("/proc/{pid}/cgroup"));
    groups.is_ok_and(|groups| !groups.replace('_', "-").contains(pod_uid))
}
