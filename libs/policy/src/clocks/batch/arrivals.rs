//! An estimate of the arrival rate that ignores random variation, and follows a real rise quickly.

use crate::clocks::blend;

/// The two averages span these multiples of the latency target.
const MEMORIES: [f64; 2] = [5.0, 100.0];
/// By chance, the recent average may be this many standard deviations above the long-run one, and below it.
const CHANCE: (f64, f64) = (2.5, 3.75);

#[derive(Clone, Copy, Debug)]
pub(super) struct Arrivals {
    /// Each average is taken over this many seconds.
    memories: [f64; 2],
    /// The recent average comes first, and the long-run one second.
    averages: [f64; 2],
}

impl Arrivals {
    pub fn new(target_seconds: f64) -> Self {
        Self { memories: MEMORIES.map(|targets| targets * target_seconds), averages: [0.0; 2] }
    }

    pub fn observe(&mut self, arrived: f64, seconds: f64) {
        for (average, memory) in self.averages.iter_mut().zip(self.memories) {
            *average = blend(*average, arrived / seconds, seconds / memory);
        }
        // The long-run average is kept within what chance can explain of the recent one.
        let [recent, steady] = self.averages.map(|rate| rate.max(0.0));
        let deviation = (recent.max(steady) / (2.0 * self.memories[0])).sqrt();
        self.averages[1] = steady.clamp(recent - CHANCE.0 * deviation, recent + CHANCE.1 * deviation);
    }

    pub fn per_second(&self) -> f64 {
        self.averages[1]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clump_is_ridden_out_and_a_jump_is_followed() {
        let mut arrivals = Arrivals::new(0.2);
        let mut run = |seconds: u32, rate: f64| {
            (0..seconds * 20).for_each(|_| arrivals.observe(rate / 20.0, 0.05));
            arrivals.per_second()
        };
        run(100, 10.0);
        assert!(run(1, 16.0) < 11.0 && run(2, 100.0) > 65.0 && run(10, 0.0) < 10.0);
    }
}
