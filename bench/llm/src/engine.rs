//! vLLM's continuous batching with chunked prefill, step by step, and the figures that it and NVML publish.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

use gleaner_policy::clocks::{Clock, GpuReading, Histogram, Reading, Tokens};

use crate::{
    card::{Card, Table},
    traces::Request,
};

/// These are the upper bounds of vLLM 0.33's buckets, in seconds.
const FIRST_TOKEN_BOUNDS: &[f64] = &[
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0,
    160.0, 640.0, 2560.0,
];
const GAP_BOUNDS: &[f64] =
    &[0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0];
const ANSWER_BOUNDS: &[f64] = &[
    0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0, 480.0, 960.0,
    1920.0, 7680.0,
];
const MOST_SEQUENCES: usize = 256;
/// This is what 80 GB leave beside the weights of a model with 14 billion parameters.
const CACHE_TOKENS: u64 = 200_000;
const SWITCH_SECONDS: f64 = 0.05;
/// NVML's energy counter moves this often.
const ENERGY_PERIOD: f64 = 0.1;

/// Each event has its time, and a first token or an answer has its request's number.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    FirstToken { at: f64, request: usize, seconds: f64 },
    Gaps { at: f64, count: usize, seconds: f64 },
    Answer { at: f64, request: usize, seconds: f64 },
}

pub struct Engine<'a> {
    card: &'a Card,
    /// Each request is kept with its caller's number for it.
    requests: Vec<(usize, Request)>,
    /// A step has at most this many tokens.
    budget: u32,
    now: f64,
    table: &'a Table,
    wanted_mhz: u32,
    /// A switch under way has an end time and a new clock. One switch must end before the next begins.
    switch: Option<(f64, u32)>,
    /// Each request that has no first token yet is listed with the tokens of its prompt that are done.
    waiting: VecDeque<(usize, u32)>,
    /// Each decoding request is listed after the number of the step that ends it.
    running: BinaryHeap<Reverse<(u64, usize)>>,
    step: Option<Step>,
    steps: u64,
    context: u64,
    reserved: u64,
    published: Reading,
    tokens: Tokens,
    counted: (f64, f64),
    pub joules: f64,
    pub switches: usize,
}

struct Step {
    began: f64,
    tokens: u32,
    context: u64,
    /// This share of the step is still to do.
    left: f64,
    prefilled: Vec<usize>,
}

fn histogram(bounds: &[f64]) -> Histogram {
    Histogram { seconds: 0.0, buckets: bounds.iter().chain(&[f64::INFINITY]).map(|bound| (*bound, 0.0)).collect() }
}

fn record(histogram: &mut Histogram, seconds: f64, count: f64) {
    histogram.seconds += seconds * count;
    histogram
        .buckets
        .iter_mut()
        .rev()
        .take_while(|(bound, _)| seconds <= *bound)
        .for_each(|(_, total)| *total += count);
}

impl<'a> Engine<'a> {
    pub fn new(card: &'a Card, budget: u32, mhz: u32) -> Self {
        let [first, gaps, answers] = [FIRST_TOKEN_BOUNDS, GAP_BOUNDS, ANSWER_BOUNDS].map(histogram);
        let zero = Some(0.0);
        Self {
            card,
            requests: Vec::new(),
            budget,
            now: 0.0,
            table: card.at(mhz),
            wanted_mhz: card.at(mhz).mhz,
            switch: None,
            waiting: VecDeque::new(),
            running: BinaryHeap::new(),
            step: None,
            steps: 0,
            context: 0,
            reserved: 0,
            published: Reading::default(),
            tokens: Tokens {
                first,
                gaps,
                answers,
                prompt_tokens: zero,
                output_tokens: None,
                running: zero,
                cache_usage: zero,
            },
            counted: (0.0, 0.0),
            joules: 0.0,
            switches: 0,
        }
    }

    pub fn accept(&mut self, number: usize, request: Request) {
        self.waiting.push_back((self.requests.len(), 0));
        self.requests.push((number, request));
        self.start_what_waits();
    }

    pub fn set_clock(&mut self, clock: Clock) {
        self.wanted_mhz = self.card.at(clock.locked_mhz().unwrap_or(u32::MAX)).mhz;
        self.start_what_waits();
    }

    pub fn is_idle(&self) -> bool {
        self.step.is_none()
    }

    pub fn run_until(&mut self, end: f64, report: &mut impl FnMut(Event)) {
        while self.now < end {
            let cost = self.step.as_ref().map(|step| (step.left, self.table.step(step.tokens, step.context)));
            let step_end = cost.map_or(f64::INFINITY, |(left, (seconds, _))| self.now + left * seconds);
            let next = end.min(step_end).min(self.switch.map_or(f64::INFINITY, |(at, _)| at));
            let elapsed = next - std::mem::replace(&mut self.now, next);
            match self.step.as_mut().zip(cost) {
                Some((step, (_, (seconds, joules)))) => {
                    step.left -= elapsed / seconds;
                    self.joules += joules * elapsed / seconds;
                }
                None => self.joules += self.table.idle_watts * elapsed,
            }
            if let Some(step) = self.step.take_if(|_| next == step_end) {
                self.finish(step, report);
            }
            if let Some((_, mhz)) = self.switch.take_if(|(at, _)| *at <= next) {
                self.table = self.card.at(mhz);
            }
            self.start_what_waits();
        }
    }

    fn start_what_waits(&mut self) {
        if self.switch.is_none() && self.wanted_mhz != self.table.mhz {
            self.switch = Some((self.now + SWITCH_SECONDS, self.wanted_mhz));
            self.switches += 1;
        }
        if self.step.is_some() || (self.waiting.is_empty() && self.running.is_empty()) {
            return;
        }
        let tokens = self.running.len() as u32;
        let mut step = Step { began: self.now, tokens, context: self.context, left: 1.0, prefilled: Vec::new() };
        while step.tokens < self.budget && self.running.len() + step.prefilled.len() < MOST_SEQUENCES {
            let Some((number, done)) = self.waiting.front_mut() else { break };
            let (_, request) = self.requests[*number];
            if *done == 0 {
                // A request that is too large for the cache runs alone.
                if self.reserved > 0 && self.reserved + request.tokens() > CACHE_TOKENS {
                    break;
                }
                self.reserved += request.tokens();
            }
            let taken = (self.budget - step.tokens).min(request.prompt - *done);
            step.context += u64::from(*done);
            step.tokens += taken;
            *done += taken;
            if *done == request.prompt {
                step.prefilled.push(*number);
                self.waiting.pop_front();
            }
        }
        self.step = Some(step);
    }

    fn finish(&mut self, step: Step, report: &mut impl FnMut(Event)) {
        let at = self.now;
        let count = self.running.len();
        self.steps += 1;
        self.context += count as u64;
        if count > 0 {
            record(&mut self.tokens.gaps, at - step.began, count as f64);
            report(Event::Gaps { at, count, seconds: at - step.began });
        }
        for number in step.prefilled {
            let (callers, request) = self.requests[number];
            record(&mut self.tokens.first, at - request.at, 1.0);
            self.tokens.prompt_tokens = self.tokens.prompt_tokens.map(|total| total + f64::from(request.prompt));
            self.context += u64::from(request.prompt) + 1;
            self.running.push(Reverse((self.steps + u64::from(request.output) - 1, number)));
            report(Event::FirstToken { at, request: callers, seconds: at - request.at });
        }
        while let Some(&Reverse((_, number))) = self.running.peek().filter(|Reverse((last, _))| *last <= self.steps) {
            self.running.pop();
            let (callers, request) = self.requests[number];
            self.context -= request.tokens();
            self.reserved -= request.tokens();
            record(&mut self.tokens.answers, at - request.at, 1.0);
            self.published.requests += 1.0;
            self.published.latency_seconds += at - request.at;
            report(Event::Answer { at, request: callers, seconds: at - request.at });
        }
        // The gauges move only when a step ends. A prompt that has begun counts as running.
        let begun = self.waiting.front().map_or(0, |(_, done)| *done);
        self.tokens.running = Some((self.running.len() + usize::from(begun > 0)) as f64);
        self.tokens.cache_usage = Some((self.context + u64::from(begun)) as f64 / CACHE_TOKENS as f64);
        self.published.queue = (self.waiting.len() - usize::from(begun > 0)) as f64;
    }

    pub fn read(&mut self) -> (Reading, GpuReading) {
        if self.now - self.counted.0 >= ENERGY_PERIOD {
            self.counted = (self.now, self.joules);
        }
        let server = Reading { tokens: Some(self.tokens.clone()), ..self.published.clone() };
        (server, GpuReading { clock_mhz: self.table.mhz, is_throttled: false, joules: Some(self.counted.1) })
    }
}
