//! Measures a profile. The client and the agent both follow one timetable, so they need not talk.

use std::{collections::HashMap, time::Duration};

use super::{
    GpuReading, Reading, Supported,
    llm::Survey,
    profile::{BatchProfile, OperatingPoint, Profile},
};

/// This share of each step is left for the clock, the load and the two machines' times to settle.
const SETTLING: f64 = 0.25;
const FEWEST_ANSWERS: f64 = 3.0;

/// A pass says what the client does. Each pass goes through every clock, from the top.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    OneAtATime,
    Saturated,
    Idle,
}

/// The saturated pass is last, since its full queue would spill into any pass after it.
const PASSES: [Pass; 3] = [Pass::Idle, Pass::OneAtATime, Pass::Saturated];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sweep {
    /// The start is measured from the Unix epoch.
    pub start: Duration,
    pub step: Duration,
    pub clocks: u32,
}

impl Sweep {
    pub const LONGEST: Duration = Duration::from_secs(30 * 60);

    pub fn length(&self) -> Duration {
        self.step.saturating_mul(self.clocks.saturating_mul(PASSES.len() as u32))
    }

    pub fn end(&self) -> Duration {
        self.start.saturating_add(self.length())
    }

    pub fn pass_at(&self, now: Duration) -> Option<Pass> {
        self.place_at(now).map(|(pass, ..)| pass)
    }

    /// Returns the pass, the clock's index from the lowest, and whether the step has settled.
    fn place_at(&self, now: Duration) -> Option<(Pass, usize, bool)> {
        let elapsed = now.checked_sub(self.start).filter(|_| now < self.end() && self.length() <= Self::LONGEST)?;
        let steps = elapsed.div_duration_f64(self.step);
        let clocks = self.clocks as usize;
        Some((*PASSES.get(steps as usize / clocks)?, clocks - 1 - steps as usize % clocks, steps.fract() >= SETTLING))
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("the server or the GPU could not be read for enough of the step at {0} MHz; try longer steps")]
    Unread(u32),
    #[error("the server answered too few requests in the step at {0} MHz; try longer steps")]
    TooFewAnswers(u32),
    #[error("the server had other requests while it should have been idle")]
    Disturbed,
    #[error("requests never had to wait, so the server was not full; try more of them at once")]
    NotSaturated,
    #[error("too few prompts, answers or joules were counted; try longer steps, or shorter answers")]
    TooFewTokens,
}

/// The totals are seconds, answers, the answers' latencies, and joules.
type Totals = [f64; 4];

#[derive(Clone, Debug)]
pub struct Recorder {
    pub sweep: Sweep,
    clocks: Vec<u32>,
    /// Each step keeps its first and its last totals.
    steps: HashMap<(Pass, usize), (Totals, Totals)>,
    /// An LLM's answer can outlast a step, so such a server is measured token by token.
    tokens: Survey,
}

impl Recorder {
    pub fn new(sweep: Sweep, supported: &Supported) -> Self {
        let clocks = supported.spread(sweep.clocks.min(256) as usize).collect();
        Self { sweep, clocks, steps: HashMap::new(), tokens: Survey::new(supported) }
    }

    /// Records a reading, and returns the clock to lock while the sweep lasts.
    pub fn observe(&mut self, now: Duration, server: &Reading, gpu: GpuReading) -> Option<u32> {
        let (pass, index, is_settled) = self.sweep.place_at(now)?;
        let mhz = *self.clocks.get(index)?;
        self.tokens.observe(now, server, gpu, mhz);
        if let Some(joules) = gpu.joules.filter(|_| is_settled) {
            let totals = [(now - self.sweep.start).as_secs_f64(), server.requests, server.latency_seconds, joules];
            self.steps.entry((pass, index)).or_insert((totals, totals)).1 = totals;
        }
        Some(mhz)
    }

    pub fn profile(&self) -> Result<Profile, Failure> {
        if self.tokens.has_seen_generation() {
            return self.tokens.profile().map(Profile::Llm).ok_or(Failure::TooFewTokens);
        }
        let point = |(index, &clock_mhz): (usize, &u32)| {
            let change = |pass| {
                let change =
                    self.steps.get(&(pass, index)).map(|(first, last)| [0, 1, 2, 3].map(|at| last[at] - first[at]));
                let is_sound =
                    |it: &Totals| it[0] >= self.sweep.step.as_secs_f64() / 4.0 && it.iter().all(|it| *it >= 0.0);
                change.filter(is_sound).ok_or(Failure::Unread(clock_mhz))
            };
            let single = change(Pass::OneAtATime)?;
            let full = change(Pass::Saturated)?;
            let idle = change(Pass::Idle)?;
            if single[1].min(full[1]) < FEWEST_ANSWERS {
                return Err(Failure::TooFewAnswers(clock_mhz));
            }
            if full[2] / full[1] < 1.2 * single[2] / single[1] {
                return Err(Failure::NotSaturated);
            }
            if idle[1] > full[1] / 10.0 {
                return Err(Failure::Disturbed);
            }
            let latency = Duration::try_from_secs_f64(single[2] / single[1]).map_err(|_| Failure::Unread(clock_mhz))?;
            let watts = full[3] / full[0];
            let idle_watts = idle[3] / idle[0];
            Ok(OperatingPoint {
                clock_mhz,
                capacity: full[1] / full[0],
                latency,
                watts,
                idle_watts: idle_watts.min(watts),
            })
        };
        let mut points: Vec<_> = self.clocks.iter().enumerate().map(point).collect::<Result<_, _>>()?;
        points.dedup_by_key(|point| point.clock_mhz);
        Ok(Profile::Batch(BatchProfile { points }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SWEEP: Sweep = Sweep { start: Duration::from_secs(10), step: Duration::from_secs(4), clocks: 2 };

    /// Sweeps a GPU that answers a tenth of its MHz each second, and has `stray` requests a second besides the
    /// client's.
    fn swept(speed: f64, stray: f64) -> Result<Profile, Failure> {
        let mut recorder = Recorder::new(SWEEP, &Supported::new(vec![400, 1000]).unwrap());
        let mut server = Reading::default();
        let mut joules = 0.0;
        for now in (0..400).map(|tick| Duration::from_millis(tick * 100)) {
            let gpu = GpuReading { joules: Some(joules), ..GpuReading::default() };
            let Some(mhz) = recorder.observe(now, &server, gpu) else { continue };
            let capacity = speed * f64::from(mhz) / 10.0;
            let (rate, latency, watts) = match SWEEP.pass_at(now).unwrap() {
                Pass::OneAtATime => (capacity / 2.0, 1.0 / capacity, 100.0),
                Pass::Saturated => (capacity, 1.0, f64::from(mhz) / 4.0),
                Pass::Idle => (stray, 0.0, 50.0),
            };
            server.requests += rate / 10.0;
            server.latency_seconds += rate * latency / 10.0;
            joules += watts / 10.0;
        }
        recorder.profile()
    }

    #[test]
    fn each_pass_gives_its_figure() {
        let figures = |it: &OperatingPoint| {
            [it.clock_mhz.into(), it.capacity, it.latency.as_secs_f64() * 1e3, it.watts, it.idle_watts].map(f64::round)
        };
        let Ok(Profile::Batch(profile)) = swept(1.0, 0.0) else { panic!("the sweep failed") };
        let points: Vec<_> = profile.points.iter().map(figures).collect();
        assert_eq!(points, [[400.0, 40.0, 25.0, 100.0, 50.0], [1000.0, 100.0, 10.0, 250.0, 50.0]]);
    }

    #[test]
    fn a_spoilt_sweep_leaves_no_profile() {
        assert_eq!([swept(0.01, 0.0), swept(1.0, 9.0)], [Err(Failure::TooFewAnswers(400)), Err(Failure::Disturbed)]);
    }

    #[test]
    fn a_sweep_that_is_too_long_or_empty_never_runs() {
        let endless = Sweep { step: Duration::from_secs(301), ..SWEEP };
        let empty = Sweep { clocks: 0, ..SWEEP };
        assert_eq!([SWEEP, endless, empty].map(|it| it.pass_at(SWEEP.start)), [Some(Pass::Idle), None, None]);
    }
}
