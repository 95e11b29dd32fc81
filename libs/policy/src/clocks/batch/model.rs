//! A replica's speed and power at each clock: its profile, or a guess, corrected by live traffic.

use std::time::Duration;

use super::profile::{BatchProfile, OperatingPoint};
use crate::clocks::{
    GpuReading, Prior, Reading, Supported, blend, correction::Correction, profile::Profile, reading::Interval,
    supported::voltage,
};

const GUESSED_CLOCKS: usize = 11;
const FEWEST_ANSWERS: f64 = 500.0;
/// A batch of measurements ends with at least so many answers and seconds, or with a minute of anything.
const BATCH: (f64, f64) = (16.0, 2.0);
const LONGEST_BATCH_SECONDS: f64 = 60.0;
/// A throttled clock is taken to be the highest that can be reached for this long.
const THROTTLE_MEMORY: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub(super) struct Model {
    clocks: Vec<u32>,
    /// Without a profile, the estimate is `None` until something has been measured.
    estimate: Option<Estimate>,
    batch: Batch,
    last_reading: Option<(Duration, Reading)>,
    last_joules: Option<f64>,
    is_after_gap: bool,
    /// The GPU was last seen throttled at this time, to this clock.
    ceiling: Option<(Duration, u32)>,
    points: Vec<OperatingPoint>,
}

#[derive(Clone, Debug)]
struct Estimate {
    guess: Vec<OperatingPoint>,
    latency: Correction,
    /// The first curve corrects the idle watts, and the second the joules above those for each request.
    energy: Correction,
    /// The concurrency is `None` if a given profile states the capacity.
    concurrency: Option<Concurrency>,
    answers: f64,
}

/// This tracks the mean requests in service and in the queue, and how many the server can serve at once.
#[derive(Clone, Copy, Debug, Default)]
struct Concurrency {
    serving: f64,
    waiting: f64,
    at_once: f64,
}

#[derive(Clone, Debug, Default)]
struct Batch {
    /// `seconds` and `answers` have an entry for each clock.
    seconds: Vec<f64>,
    answers: Vec<f64>,
    service_seconds: f64,
    queue_seconds: f64,
    joules: f64,
}

impl Model {
    pub fn new(supported: &Supported, prior: Prior) -> Self {
        let (profile, is_learned) = match prior {
            Prior::Given(Profile::Batch(profile)) => (Some(profile), false),
            Prior::Learned(Profile::Batch(profile)) => (Some(profile), true),
            _ => (None, false),
        };
        let snap =
            |point: &OperatingPoint| OperatingPoint { clock_mhz: supported.at_least(point.clock_mhz.into()), ..*point };
        let mut guess: Vec<_> = profile.iter().flat_map(|it| &it.points).filter(|it| it.is_sane()).map(snap).collect();
        guess.sort_by_key(|point| point.clock_mhz);
        guess.dedup_by_key(|point| point.clock_mhz);
        let mut clocks: Vec<_> = match guess.is_empty() {
            true => supported.spread(GUESSED_CLOCKS).collect(),
            false => guess.iter().map(|point| point.clock_mhz).collect(),
        };
        clocks.dedup();
        let batch = Batch::new(clocks.len());
        let points = guess.clone();
        // A learned capacity is only what the load so far has shown, so that goes on being learned.
        let at_once = guess.last().map(|top| top.capacity * top.latency.as_secs_f64());
        let concurrency =
            at_once.filter(|_| is_learned).map(|at_once| Concurrency { at_once, ..Concurrency::default() });
        guess.iter_mut().filter(|_| is_learned).for_each(|point| point.set_capacity(1.0 / point.latency.as_secs_f64()));
        let estimate = (!guess.is_empty()).then(|| Estimate::new(guess, concurrency));
        Self {
            clocks,
            estimate,
            batch,
            last_reading: None,
            last_joules: None,
            is_after_gap: false,
            ceiling: None,
            points,
        }
    }

    /// Returns the operating points by rising clock, allowing for any throttling. There are none while nothing is
    /// known.
    pub fn points(&self) -> &[OperatingPoint] {
        &self.points
    }

    pub fn nearest(&self, mhz: u32) -> usize {
        (0..self.clocks.len()).min_by_key(|index| self.clocks[*index].abs_diff(mhz)).unwrap_or(0)
    }

    /// Returns the profile without throttling, which is temporary, or `None` until it rests on enough traffic.
    pub fn learned(&self) -> Option<BatchProfile> {
        self.estimate.as_ref().filter(|it| it.answers >= FEWEST_ANSWERS).map(|it| BatchProfile { points: it.points() })
    }

    pub fn skip_gap(&mut self) {
        self.is_after_gap = true;
    }

    /// `interval` ends with the reading `server`.
    pub fn observe(&mut self, now: Duration, server: &Reading, mut interval: Interval, gpu: GpuReading) {
        let index = self.nearest(gpu.clock_mhz);
        let before = std::mem::replace(&mut self.last_joules, gpu.joules);
        let last_reading = self.last_reading.replace((now, server.clone()));
        if std::mem::take(&mut self.is_after_gap) {
            let Some((then, last)) = last_reading else { return };
            // Under a standing queue a batch is long, and would never end if each gap began it anew.
            let Some(whole_gap) = Interval::across_gap(&last, server, now.saturating_sub(then)) else {
                // With a queue at either end, the batch's waits and its latencies are of different requests.
                if last.queue + server.queue > 0.0 {
                    self.batch = Batch::new(self.clocks.len());
                }
                return;
            };
            interval = whole_gap;
        }
        if gpu.clock_mhz > self.clocks[index] + self.clocks[index] / 20 && index + 1 == self.clocks.len() {
            // The default clock is beyond this profile.
            return;
        }
        let batch = &mut self.batch;
        batch.seconds[index] += interval.seconds;
        batch.answers[index] += interval.answered;
        batch.service_seconds += interval.service_seconds;
        batch.queue_seconds += interval.queue_seconds;
        // A batch with a missing or reset count says nothing of energy.
        batch.joules +=
            gpu.joules.zip(before).map(|(after, before)| after - before).filter(|it| *it >= 0.0).unwrap_or(f64::NAN);

        let ceiling = self.ceiling.map(|(_, mhz)| mhz);
        self.ceiling.take_if(|(at, mhz)| now - *at > THROTTLE_MEMORY || gpu.clock_mhz > *mhz);
        self.ceiling = gpu.is_throttled.then_some((now, gpu.clock_mhz)).or(self.ceiling);
        let is_whole = self.batch.is_whole(interval.queue);
        if is_whole {
            let batch = std::mem::replace(&mut self.batch, Batch::new(self.clocks.len()));
            self.estimate = self.estimate.take().or_else(|| Estimate::first(&self.clocks, &batch));
            self.estimate.iter_mut().for_each(|estimate| estimate.learn(&batch));
        }
        if is_whole || ceiling != self.ceiling.map(|(_, mhz)| mhz) {
            self.points = self.estimate.as_ref().map(Estimate::points).unwrap_or_default();
            self.ceiling.inspect(|(_, mhz)| hold_down(&mut self.points, *mhz));
        }
    }
}

/// Slows the points above the ceiling, so that none is faster than the ceiling is.
fn hold_down(points: &mut [OperatingPoint], ceiling: u32) {
    let (below, above) = points.split_at_mut(points.partition_point(|point| point.clock_mhz <= ceiling));
    let Some(nearest) = below.last().or(above.first()).copied() else { return };
    let speed = f64::from(ceiling.max(1)) / f64::from(nearest.clock_mhz);
    for point in above {
        point.latency = point.latency.max(nearest.latency.div_f64(speed));
        point.set_capacity(point.capacity.min(nearest.capacity * speed));
    }
}

impl Concurrency {
    /// Updates the estimate of concurrency. The server is taken to be at least half full, and as much fuller as its
    /// queue shows by M/D/1. Only a queue shows that it can do less than it has been seen to.
    fn observe(&mut self, serving: f64, waiting: f64) {
        (self.serving, self.waiting) = (blend(self.serving, serving, 0.1), blend(self.waiting, waiting, 0.1));
        let fullness = 2.0 * self.waiting / (self.serving + 2.0 * self.waiting);
        self.at_once =
            if fullness > 0.5 { self.serving / fullness } else { self.at_once.max(2.0 * self.serving) }.max(1.0);
    }
}

impl Batch {
    fn new(clocks: usize) -> Self {
        Self { seconds: vec![0.0; clocks], answers: vec![0.0; clocks], ..Self::default() }
    }

    fn totals(&self) -> (f64, f64) {
        (self.answers.iter().sum(), self.seconds.iter().sum())
    }

    /// Returns true if the batch can end. The queue must be nearly empty, so that every wait in the batch belongs to a
    /// request that it counts.
    fn is_whole(&self, queue: f64) -> bool {
        let (answers, seconds) = self.totals();
        let is_full = (answers >= BATCH.0 && seconds >= BATCH.1) || seconds >= LONGEST_BATCH_SECONDS;
        is_full && queue * 4.0 * BATCH.0 <= answers
    }
}

impl Estimate {
    fn new(guess: Vec<OperatingPoint>, concurrency: Option<Concurrency>) -> Self {
        let top = guess.last().map_or(1, |point| point.clock_mhz);
        let clocks: Vec<_> = guess.iter().map(|point| f64::from(point.clock_mhz) / f64::from(top)).collect();
        Self {
            latency: Correction::new(1, &clocks),
            energy: Correction::new(2, &clocks),
            guess,
            concurrency,
            answers: 0.0,
        }
    }

    /// Guesses a curve from the first batch. Time is guessed to grow as fast as the clock falls, which is the worst
    /// case. Energy follows the square of the voltage.
    fn first(clocks: &[u32], batch: &Batch) -> Option<Self> {
        let (answers, seconds) = batch.totals();
        let cycles: f64 = batch.answers.iter().zip(clocks).map(|(answers, mhz)| answers / f64::from(*mhz)).sum();
        let watts = if batch.joules > 0.0 { batch.joules / seconds } else { 100.0 };
        let point = |&clock_mhz: &u32| {
            let share = f64::from(clock_mhz) / f64::from(clocks[clocks.len() - 1]);
            let voltage = voltage(share);
            let latency = Duration::try_from_secs_f64(batch.service_seconds / cycles / f64::from(clock_mhz)).ok()?;
            let idle_watts = watts / 2.0 * voltage.powi(2) * (0.9 + 0.1 * share);
            let joules = watts / 2.0 * seconds / answers * voltage.powi(2);
            let capacity = 1.0 / latency.as_secs_f64();
            Some(OperatingPoint { clock_mhz, capacity, latency, idle_watts, watts: idle_watts + joules * capacity })
        };
        let guess: Vec<_> = clocks.iter().map(point).collect::<Option<_>>()?;
        let concurrency = Concurrency {
            serving: batch.service_seconds / seconds,
            waiting: batch.queue_seconds / seconds,
            at_once: 1.0,
        };
        (answers >= 4.0 && guess.iter().all(OperatingPoint::is_sane)).then(|| Self::new(guess, Some(concurrency)))
    }

    fn learn(&mut self, batch: &Batch) {
        let (answers, seconds) = batch.totals();
        let parts = |amounts: &[f64], each: fn(&OperatingPoint) -> f64| -> Vec<f64> {
            amounts.iter().zip(&self.guess).map(|(amount, point)| amount * each(point)).collect()
        };
        let time = parts(&batch.answers, |point| point.latency.as_secs_f64());
        let energy = [parts(&batch.seconds, |point| point.idle_watts), parts(&batch.answers, OperatingPoint::joules)];
        // A request may straddle each end, and NVML's count moves ten times a second.
        self.latency.observe(&time, batch.service_seconds, 0.3 / answers.max(1.0).sqrt());
        self.energy.observe(&energy.concat(), batch.joules, 0.3 / answers.max(4.0) + 0.1 / seconds);
        self.answers += answers;
        self.concurrency
            .iter_mut()
            .for_each(|it| it.observe(batch.service_seconds / seconds, batch.queue_seconds / seconds));
    }

    fn points(&self) -> Vec<OperatingPoint> {
        let corrected = |(index, guess): (usize, &OperatingPoint)| {
            let slowness = self.latency.factor(index).clamp(1e-3, 1e3);
            let idle_watts = guess.idle_watts * self.energy.factor(index);
            let joules = guess.joules() * self.energy.factor(self.guess.len() + index);
            let latency = guess.latency.mul_f64(slowness);
            let capacity = guess.capacity / slowness * self.concurrency.map_or(1.0, |it| it.at_once);
            OperatingPoint { latency, capacity, idle_watts, watts: idle_watts + joules * capacity, ..*guess }
        };
        self.guess.iter().enumerate().map(corrected).collect()
    }
}
