//! One workload on one card, as it was measured.

use std::time::Duration;

use gleaner_policy::clocks::{
    Supported,
    profile::{BatchProfile, OperatingPoint, Profile},
};

/// A run is the measurement of one batch at one locked clock.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub locked_mhz: u32,
    pub reached_mhz: u32,
    pub seconds: f64,
    pub joules: f64,
}

#[derive(Clone, Debug)]
pub struct Card {
    pub workload: String,
    /// The runs are sorted by rising clock.
    pub runs: Vec<Run>,
    /// The idle power is listed for every supported clock, in rising order.
    pub idle_watts: Vec<(u32, f64)>,
    /// One batch takes at most this many waiting requests.
    pub most_batched: usize,
}

impl Card {
    /// Returns the run at the highest clock at which this workload was measured.
    pub fn top(&self) -> Run {
        self.runs[self.runs.len() - 1]
    }

    pub fn supported(&self) -> Supported {
        let clocks = self.idle_watts.iter().map(|(mhz, _)| *mhz).filter(|mhz| *mhz < self.top().locked_mhz);
        Supported::new(clocks.chain([self.top().locked_mhz]).collect()).expect("it has a top clock")
    }

    pub fn idle_watts_at(&self, mhz: u32) -> f64 {
        self.idle_watts[self.idle_watts.partition_point(|(clock, _)| *clock < mhz).min(self.idle_watts.len() - 1)].1
    }

    /// Interpolates between measured clocks. Below them, time grows as the clock falls, at the same power.
    pub fn run_at(&self, mhz: u32) -> Run {
        let above = self.runs.partition_point(|run| run.locked_mhz < mhz);
        let high = self.runs[above];
        let Some(low) = self.runs[..above].last() else {
            let slowness = f64::from(high.locked_mhz) / f64::from(mhz);
            return Run {
                locked_mhz: mhz,
                reached_mhz: mhz,
                seconds: high.seconds * slowness,
                joules: high.joules * slowness,
            };
        };
        let share = f64::from(mhz - low.locked_mhz) / f64::from(high.locked_mhz - low.locked_mhz);
        let between = |low: f64, high: f64| low + share * (high - low);
        let seconds = between(low.seconds, high.seconds);
        let joules = between(low.joules, high.joules);
        Run { locked_mhz: mhz, reached_mhz: mhz.min(high.reached_mhz), seconds, joules }
    }

    /// Builds a profile with errors in it. `error` takes a clock's place, from 0 to 1, and returns the factors on its
    /// time and on its power.
    pub fn profile(&self, error: impl Fn(f64) -> (f64, f64)) -> Profile {
        let point = |(index, run): (usize, &Run)| {
            let (time, power) = error(index as f64 / (self.runs.len() - 1).max(1) as f64);
            OperatingPoint {
                clock_mhz: run.locked_mhz,
                capacity: 1.0 / (run.seconds * time),
                latency: Duration::from_secs_f64(run.seconds * time),
                watts: run.joules / run.seconds * power,
                idle_watts: self.idle_watts_at(run.locked_mhz) * power,
            }
        };
        Profile::Batch(BatchProfile { points: self.runs.iter().enumerate().map(point).collect() })
    }

    pub fn true_profile(&self) -> Profile {
        self.profile(|_| (1.0, 1.0))
    }
}
