//! Requests, and the loads that are made from a trace of them.

use fastrand::Rng;

#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// The time is in seconds from the start.
    pub at: f64,
    pub prompt: u32,
    pub output: u32,
}

impl Request {
    pub fn tokens(&self) -> u64 {
        u64::from(self.prompt) + u64::from(self.output)
    }
}

#[derive(Clone, Debug)]
pub struct Trace {
    pub requests: Vec<Request>,
    /// Energy is counted until this time, or until the last answer if that is later.
    pub end: f64,
}

impl Trace {
    /// Takes one request in `one_in`, from this one on.
    pub fn thinned(&self, one_in: usize, first: usize) -> Self {
        Self { requests: self.requests.iter().skip(first).step_by(one_in).copied().collect(), end: self.end }
    }

    /// Gives this trace's lengths, drawn at random, to Poisson arrivals whose rate is a function of the time.
    pub fn poisson(&self, seed: u64, seconds: f64, rate: impl Fn(f64) -> f64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut at = 0.0;
        let next = || {
            at -= (1.0 - random.f64()).ln() / rate(at);
            (at < seconds).then(|| Request { at, ..self.requests[random.usize(..self.requests.len())] })
        };
        Self { requests: std::iter::from_fn(next).collect(), end: seconds }
    }
}
