//! A server on a GPU, request by request. Times are in seconds.

use std::collections::VecDeque;

use gleaner_policy::clocks::{Clock, GpuReading, Reading, Timing};

use crate::card::{Card, Run};

/// NVML's energy counter moves this often.
const ENERGY_PERIOD: f64 = 0.1;

pub struct Gpu<'a, Tag> {
    card: &'a Card,
    switch_seconds: f64,
    now: f64,
    run: Run,
    idle_watts: f64,
    wanted_mhz: u32,
    /// A clock switch in progress has an end time and a new clock. One switch must end before the next begins.
    switch: Option<(f64, u32)>,
    /// Each request is queued with its arrival time. The first `serving` are in service.
    requests: VecDeque<(f64, Tag)>,
    serving: usize,
    /// This much of the current batch is left, where a batch of one request counts as 1.
    work: f64,
    answered: f64,
    latency_seconds: f64,
    counted: (f64, f64),
    pub joules: f64,
    pub switches: usize,
}

impl<'a, Tag> Gpu<'a, Tag> {
    pub fn new(card: &'a Card, switch_seconds: f64, mhz: u32) -> Self {
        Self {
            card,
            switch_seconds,
            now: 0.0,
            run: card.run_at(mhz),
            idle_watts: card.idle_watts_at(mhz),
            wanted_mhz: mhz,
            switch: None,
            requests: VecDeque::new(),
            serving: 0,
            work: 0.0,
            answered: 0.0,
            latency_seconds: 0.0,
            counted: (0.0, 0.0),
            joules: 0.0,
            switches: 0,
        }
    }

    pub fn accept(&mut self, tag: Tag) {
        self.requests.push_back((self.now, tag));
        self.start_what_waits();
    }

    pub fn set_clock(&mut self, clock: Clock) {
        self.wanted_mhz = clock.locked_mhz().unwrap_or(self.card.top().locked_mhz);
        self.start_what_waits();
    }

    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }

    /// Advances the simulation to `end`. `answer` gets the time of each answer, its latency and its tag.
    pub fn run_until(&mut self, end: f64, mut answer: impl FnMut(f64, f64, Tag)) {
        while self.now < end {
            let batch_end = if self.serving > 0 { self.now + self.work * self.run.seconds } else { f64::INFINITY };
            let next = end.min(batch_end).min(self.switch.map_or(f64::INFINITY, |(at, _)| at));
            let elapsed = next - std::mem::replace(&mut self.now, next);
            self.work -= elapsed / self.run.seconds;
            self.joules +=
                elapsed * if self.serving > 0 { self.run.joules / self.run.seconds } else { self.idle_watts };
            if next == batch_end {
                for (arrived, tag) in self.requests.drain(..std::mem::take(&mut self.serving)) {
                    self.answered += 1.0;
                    self.latency_seconds += next - arrived;
                    answer(next, next - arrived, tag);
                }
            }
            if let Some((_, mhz)) = self.switch.take_if(|(at, _)| *at <= next) {
                (self.run, self.idle_watts) = (self.card.run_at(mhz), self.card.idle_watts_at(mhz));
            }
            self.start_what_waits();
        }
    }

    fn start_what_waits(&mut self) {
        if self.switch.is_none() && self.wanted_mhz != self.run.locked_mhz {
            self.switch = Some((self.now + self.switch_seconds, self.wanted_mhz));
            self.switches += 1;
        }
        if self.serving == 0 {
            self.serving = self.requests.len().min(self.card.most_batched);
            self.work = (self.serving as f64).sqrt();
        }
    }

    /// Returns what Triton publishes by default, with no percentiles, and what NVML reports.
    pub fn read(&mut self) -> (Reading, GpuReading) {
        if self.now - self.counted.0 >= ENERGY_PERIOD {
            self.counted = (self.now, self.joules);
        }
        let server = Reading {
            requests: self.answered,
            latency_seconds: self.latency_seconds,
            queue: (self.requests.len() - self.serving) as f64,
            timings: vec![Timing { count: self.answered, seconds: self.latency_seconds, ..Timing::default() }],
            tokens: None,
        };
        let clock_mhz = if self.serving > 0 { self.run.reached_mhz } else { self.run.locked_mhz };
        (server, GpuReading { clock_mhz, is_throttled: clock_mhz < self.run.locked_mhz, joules: Some(self.counted.1) })
    }
}
