//! One server's loop: read it, decide, and order its GPUs' clock.

use std::time::{Duration, Instant};

use gleaner_crds::{GpuProfile, MeasuredProfiles, Mode, PlannedGpuServer, PodRef, Swept, names};
use gleaner_node::gpus::{Fault, Gpu, Hardware, Order};
use gleaner_policy::{
    clocks::{
        Doubt, Governor, GpuReading, Pacing, Plausibility, Prior, Reading, Reports, StockWindows, Supported,
        profile::{Profile, Target},
        sweep::Recorder,
    },
    signal::wall_clock::WallClock,
};
use gleaner_telemetry::scrape::Scraper;
use tokio::sync::watch;

use super::{
    accounts::{Account, Accounts, Entry},
    ensembles::Ensembles,
    load,
};
use crate::unix_time;

/// A server has this long to answer, or four periods if that is more.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Dependencies {
    pub hardware: Hardware,
    pub accounts: Accounts,
    scraper: Scraper,
    timeout: Duration,
    shortest_period: Duration,
    lower_after: Duration,
}

/// Describes one server's current state.
#[derive(Clone, Debug)]
pub struct ServerState {
    pub uuids: Vec<String>,
    pub reason: &'static str,
    pub message: String,
    /// This clock is locked, or would be in Observe mode.
    pub wanted_mhz: Option<u32>,
    pub measured: MeasuredProfiles,
}

pub struct Follower {
    dependencies: Dependencies,
    server: PlannedGpuServer,
    targets: Vec<Target>,
    state: ServerState,
    published: watch::Sender<ServerState>,
    start: Instant,
    governor: Option<Governor>,
    recorder: Option<Recorder>,
    account: Account,
    reports: Reports,
    ensembles: Ensembles,
    pacing: Pacing,
    overrides: watch::Receiver<Overrides>,
    wall_clock: WallClock,
    plausibility: Plausibility,
    /// A sweep is timed by the wall clock, so it must not go on after that has jumped.
    is_sweep_abandoned: bool,
}

/// These parts of a server's plan change with no restart of its follower, which would lose all that it has learned.
#[derive(Clone, Copy)]
pub struct Overrides {
    pub is_late: bool,
    pub is_capped: bool,
}

/// Holds the wanted clock and the reason for it.
struct Decision {
    mhz: Option<u32>,
    reason: &'static str,
    message: String,
}

impl Dependencies {
    pub fn new(hardware: Hardware, accounts: Accounts, shortest_period: Duration, lower_after: Duration) -> Self {
        let timeout = SHORTEST_TIMEOUT.max(shortest_period * 4);
        Self { hardware, accounts, scraper: Scraper::new(timeout), timeout, shortest_period, lower_after }
    }
}

impl ServerState {
    pub fn new(pod: &PodRef, uuids: Vec<String>, reason: &'static str, message: &str) -> Self {
        let measured = MeasuredProfiles { pod: pod.clone(), ..MeasuredProfiles::default() };
        Self { uuids, reason, message: message.into(), wanted_mhz: None, measured }
    }
}

impl Decision {
    fn new(mhz: Option<u32>, reason: &'static str, message: &str) -> Self {
        Self { mhz, reason, message: message.into() }
    }

    /// Decides what becomes of the governor's clock. `is_stock` is true during a window at the stock clock.
    fn of_governor(mhz: Option<u32>, mode: Mode, overrides: Overrides, is_stock: bool, supported: &Supported) -> Self {
        let Overrides { is_late, is_capped } = overrides;
        match mode {
            Mode::Enforce if is_capped => {
                let capped = supported.capped(mhz.filter(|_| !is_late));
                Self::new(Some(capped), "PowerLimit", "a power limit holds the clock down")
            }
            Mode::Enforce if is_late => {
                Self::new(None, "Late", "the routers see a target missed, so the clock is left alone")
            }
            Mode::Enforce => Self::new(mhz.filter(|_| !is_stock), "Governed", "the clock follows the load"),
            _ => Self::new(mhz, "Observing", "the metrics show the clock that would be locked"),
        }
    }
}

impl Follower {
    pub fn new(
        dependencies: Dependencies,
        server: PlannedGpuServer,
        uuids: Vec<String>,
        overrides: watch::Receiver<Overrides>,
    ) -> (Self, watch::Receiver<ServerState>) {
        let state = ServerState::new(&server.pod, uuids, "Pending", "the server has not been read yet");
        let (published, receiver) = watch::channel(state.clone());
        let targets = gleaner_crds::targets(&server.slo);
        let account = dependencies.accounts.open(&server);
        let follower = Self {
            pacing: Pacing::new(&targets, dependencies.shortest_period),
            dependencies,
            overrides,
            server,
            plausibility: Plausibility::new(&targets),
            targets,
            state,
            published,
            start: Instant::now(),
            governor: None,
            recorder: None,
            account,
            reports: Reports::default(),
            ensembles: Ensembles::default(),
            wall_clock: WallClock::default(),
            is_sweep_abandoned: false,
        };
        (follower, receiver)
    }

    pub async fn run(mut self) {
        let period = self.pacing.pause();
        loop {
            let began = Instant::now();
            let reading = self.read().await;
            let pause = self.pacing.pause();
            self.turn(reading);
            let ServerState { uuids, wanted_mhz, .. } = &self.state;
            let mhz = wanted_mhz.filter(|_| self.server.mode == Mode::Enforce);
            let expires = Instant::now() + pause + self.dependencies.timeout;
            for uuid in uuids {
                self.dependencies
                    .hardware
                    .order(uuid, Order { pod_uid: self.server.pod.uid.clone(), mhz, period, expires });
            }
            self.published.send_replace(self.state.clone());
            tokio::time::sleep_until((began + pause).into()).await;
        }
    }

    async fn read(&mut self) -> Result<Reading, Fault> {
        let scraper = &self.dependencies.scraper;
        let began = Instant::now();
        let page = load::fetch(scraper, &self.server).await?;
        self.pacing.observe(began.elapsed());
        let steps = self.ensembles.steps(scraper, &self.server, &page).await?;
        load::reading(page, &self.server, steps, &self.targets)
    }

    fn turn(&mut self, reading: Result<Reading, Fault>) {
        let gpus: Option<Vec<_>> = self.state.uuids.iter().map(|uuid| self.dependencies.hardware.gpu(uuid)).collect();
        let gpus = gpus.unwrap_or_default();
        let requests = reading.as_ref().ok().map(|reading| reading.requests);
        let output_tokens = reading.as_ref().ok().and_then(|reading| reading.tokens.as_ref()?.output_tokens);
        let joules: Option<f64> = gpus.iter().map(|gpu| gpu.readings.joules).sum();
        let outcome =
            reading.and_then(|reading| self.decide(reading, &gpus, joules.map(|all| all / gpus.len() as f64)));
        let Decision { mhz, reason, message } = outcome.unwrap_or_else(|Fault { reason, message }| {
            self.governor.iter_mut().for_each(Governor::lose_track);
            Decision { mhz: None, reason, message }
        });
        let saved = self.governor.as_mut().map(Governor::take_modelled_saving).unwrap_or_default();
        let locked = gpus.iter().filter(|gpu| gpu.locked_mhz.is_some() && gpu.fault.is_none()).count();
        self.account.enter(Entry {
            joules: joules.filter(|_| !gpus.is_empty()),
            requests,
            output_tokens,
            modelled_saving: saved.made * locked as f64,
            possible_saving: if reason == "Observing" { saved.forgone * gpus.len() as f64 } else { 0.0 },
            windows: self.stock_windows().filter(|_| reason == "Governed"),
        });
        (self.state.wanted_mhz, self.state.reason, self.state.message) = (mhz, reason, message);
        self.report_profiles(gpus.first().map_or("unknown", |gpu| &gpu.product));
    }

    /// Chooses the clock for a server's GPUs. `joules` is the mean of their energy counters.
    fn decide(&mut self, reading: Reading, gpus: &[Gpu], joules: Option<f64>) -> Result<Decision, Fault> {
        if self.wall_clock.has_just_jumped(self.start.elapsed(), unix_time()) {
            (self.recorder, self.is_sweep_abandoned) = (None, true);
            return Err(Fault::new("ClockJumped", "the node's time of day has just been set"));
        }
        // A replica runs at the pace of its slowest GPU, so a fault on one leaves all their clocks alone.
        if let Some(fault) = gpus.iter().find_map(|gpu| gpu.fault.clone()) {
            return Err(fault);
        }
        let supported = gpus.first().and_then(|gpu| gpu.supported.as_ref());
        let supported = supported.ok_or_else(|| Fault::new("GpuLost", "NVML does not list one of the pod's GPUs"))?;
        let utilisation = gpus.iter().filter_map(|gpu| gpu.readings.utilisation).fold(0.0, f64::max);
        self.check_figures(&reading, utilisation)?;
        let gpu = GpuReading {
            clock_mhz: gpus
                .iter()
                .filter_map(|gpu| gpu.readings.clock_mhz.or(gpu.locked_mhz))
                .min()
                .unwrap_or(supported.top()),
            is_throttled: gpus.iter().any(|gpu| gpu.readings.is_throttled),
            joules,
        };
        if let Some(mhz) = self.sweep(&reading, supported, gpu) {
            self.governor.iter_mut().for_each(Governor::lose_track);
            return Ok(Decision::new(Some(mhz), "Profiling", "gleaner profile is sweeping the clocks"));
        }
        let governor = self.governor.get_or_insert_with(|| {
            let [given, learned] =
                [&self.server.profile, &self.server.learned].map(|it| it.as_ref().map(GpuProfile::to_policy));
            let prior =
                given.as_ref().map(Prior::Given).or(learned.as_ref().map(Prior::Learned)).unwrap_or(Prior::None);
            Governor::new(supported.clone(), prior, &self.targets, self.dependencies.lower_after)
        });
        let mhz = governor.decide(self.start.elapsed(), reading, gpu).locked_mhz();
        if governor.has_invalid_metrics() {
            let why = "the server's counters go backwards, or its figures are out of range";
            return Ok(Decision::new(None, "BadMetrics", why));
        }
        let is_stock = self.stock_windows().is_some_and(|windows| windows.is_stock(unix_time()));
        let overrides = *self.overrides.borrow();
        Ok(Decision::of_governor(mhz, self.server.mode, overrides, is_stock, supported))
    }

    /// Fails if the server's figures cannot be governed by.
    fn check_figures(&mut self, reading: &Reading, utilisation: f64) -> Result<(), Fault> {
        match self.plausibility.doubt(self.start.elapsed(), reading, utilisation) {
            Some(Doubt::Stuck) => {
                Err(Fault::new("StuckMetrics", "the GPU is busy, but the server's figures stand still"))
            }
            Some(Doubt::TooQuick) => {
                // Whatever was learned from such figures is false too.
                (self.governor, self.state.measured.learned, self.reports) = (None, None, Reports::default());
                let why = "the GPU works for far longer than the server says that its answers take, as when a decoupled \
                           model returns early; for Triton's vLLM backend, set gpu.server to TritonVLLM";
                Err(Fault::new(names::IMPLAUSIBLE_METRICS, why))
            }
            None if self.pacing.is_too_slow() => {
                Err(Fault::new("SlowMetrics", "the metrics page costs the server too much to be read often enough"))
            }
            None => Ok(()),
        }
    }

    fn sweep(&mut self, reading: &Reading, supported: &Supported, gpu: GpuReading) -> Option<u32> {
        let sweep =
            self.server.sweep?.to_policy().filter(|_| self.server.mode == Mode::Enforce && !self.is_sweep_abandoned)?;
        self.recorder.get_or_insert_with(|| Recorder::new(sweep, supported)).observe(unix_time(), reading, gpu)
    }

    fn stock_windows(&self) -> Option<StockWindows> {
        self.server.stock_windows.map(|windows| StockWindows { every: windows.every.0, length: windows.length.0 })
    }

    fn report_profiles(&mut self, product: &str) {
        let measured = &mut self.state.measured;
        let has_ended = self.server.sweep.and_then(|it| it.to_policy()).is_some_and(|sweep| unix_time() >= sweep.end());
        if let Some(sweep) =
            self.server.sweep.filter(|_| (has_ended || self.is_sweep_abandoned) && measured.swept.is_none())
        {
            let outcome = self.recorder.as_ref().ok_or_else(|| self.state.message.clone());
            let outcome = outcome.and_then(|recorder| recorder.profile().map_err(|failure| failure.to_string()));
            let profile = outcome.as_ref().ok().map(|profile| GpuProfile::from_policy(product, profile));
            measured.swept = Some(Swept { start: sweep.start, profile, failure: outcome.err() });
        }
        let has_profile = self.server.profile.is_some();
        // A given profile has the lengths of its sample, so an LLM's live ones are still of use.
        let learn = || self.governor.as_ref()?.learned().filter(|it| !has_profile || matches!(it, Profile::Llm(_)));
        if let Some(learned) = self.reports.next(self.start.elapsed(), &self.targets, learn) {
            measured.learned = Some(GpuProfile::from_policy(product, &learned));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_power_limit_overrides_lateness_and_stock_windows_but_only_in_enforce() {
        let supported = Supported::new(vec![500, 1100, 1500]).unwrap();
        let decide = |mhz, mode, is_late, is_capped, is_stock| {
            let overrides = Overrides { is_late, is_capped };
            let decision = Decision::of_governor(Some(mhz), mode, overrides, is_stock, &supported);
            (decision.mhz, decision.reason)
        };
        assert_eq!(decide(500, Mode::Enforce, false, false, false), (Some(500), "Governed"));
        assert_eq!(decide(500, Mode::Enforce, false, false, true), (None, "Governed"));
        assert_eq!(decide(500, Mode::Enforce, true, false, false), (None, "Late"));
        assert_eq!(decide(1500, Mode::Enforce, false, true, false), (Some(1100), "PowerLimit"));
        assert_eq!(decide(500, Mode::Enforce, false, true, true), (Some(500), "PowerLimit"));
        assert_eq!(decide(500, Mode::Enforce, true, true, false), (Some(1100), "PowerLimit"));
        assert_eq!(decide(1500, Mode::Observe, true, true, false), (Some(1500), "Observing"));
    }
}
