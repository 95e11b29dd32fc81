//! A simulated GPU. Its figures are made up, and examples/gpu-service.yaml's profile repeats them.

use std::time::{Duration, Instant};

/// The node has this many GPUs, of which the last is time-sliced.
pub const GPUS: usize = 3;
pub const PRODUCT: &str = "NVIDIA A100-SXM4-40GB";
pub const MEMORY_BYTES: u64 = 40 << 30;

/// Returns the supported clocks, which are more than the 128 that nvml-wrapper can list.
pub fn supported_clocks() -> impl Iterator<Item = u32> {
    (210..=DEFAULT_MHZ).step_by(5)
}

const DEFAULT_MHZ: u32 = 1410;
/// Requests are slow enough for an emulated node to saturate the GPU.
const REQUEST_TIME: Duration = Duration::from_millis(100);
const IDLE_WATTS: f64 = 55.0;
const PEAK_WATTS: f64 = 300.0;

pub struct Gpu {
    pub uuid: String,
    /// The minor numbers are not in the order of the indices, as on many real nodes.
    pub minor: usize,
    pub locked_mhz: Option<u32>,
    started: Instant,
    busy_until: Instant,
    joules_above_idle: f64,
}

impl Gpu {
    pub fn new(index: usize) -> Self {
        let now = Instant::now();
        let uuid = format!("GPU-00000000-0000-0000-0000-{index:012}");
        Self { uuid, minor: GPUS - 1 - index, locked_mhz: None, started: now, busy_until: now, joules_above_idle: 0.0 }
    }

    pub fn clock_mhz(&self) -> u32 {
        self.locked_mhz.unwrap_or(DEFAULT_MHZ)
    }

    pub fn is_busy(&self) -> bool {
        Instant::now() < self.busy_until
    }

    pub fn watts(&self) -> f64 {
        IDLE_WATTS + if self.is_busy() { self.watts_above_idle() } else { 0.0 }
    }

    pub fn joules(&self) -> f64 {
        IDLE_WATTS * self.started.elapsed().as_secs_f64() + self.joules_above_idle
    }

    /// Starts one request, and says how long it takes at the present clock.
    pub fn work(&mut self) -> Duration {
        self.step(REQUEST_TIME, Duration::ZERO)
    }

    /// Starts some work, and says how long it takes. At the default clock it computes for `compute`, which a lower clock
    /// lengthens, and waits on memory for `memory`, which no clock changes.
    pub fn step(&mut self, compute: Duration, memory: Duration) -> Duration {
        let time = compute.div_f64(self.speed()) + memory;
        self.busy_until = Instant::now() + time;
        self.joules_above_idle += self.watts_above_idle() * time.as_secs_f64();
        time
    }

    fn speed(&self) -> f64 {
        f64::from(self.clock_mhz()) / f64::from(DEFAULT_MHZ)
    }

    fn watts_above_idle(&self) -> f64 {
        (PEAK_WATTS - IDLE_WATTS) * self.speed().powi(2)
    }
}
