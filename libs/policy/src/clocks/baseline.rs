//! Measures the saving against the stock driver, in short windows at its clock.

use std::time::Duration;

/// Two windows are compared only if their counts of requests differ by no more than this share.
const LIKE_LOAD: f64 = 0.2;

/// Times are since the Unix epoch, so that a service's replicas go to the stock clock together, and its
/// router has no reason to move load between them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StockWindows {
    pub every: Duration,
    pub length: Duration,
}

impl StockWindows {
    pub fn is_stock(&self, now: Duration) -> bool {
        self.window_at(now).is_some_and(|(_, is_stock)| is_stock)
    }

    /// Returns the cycle's number, with true in the stock window and false in the governed one before it. Returns
    /// `None` outside both.
    fn window_at(&self, now: Duration) -> Option<(u128, bool)> {
        let every = self.every.as_millis();
        let length = self.length.as_millis();
        let left = every - now.as_millis().checked_rem(every)?;
        (left <= 2 * length).then_some((now.as_millis() / every, left <= length))
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Usage {
    seconds: f64,
    requests: f64,
    joules: f64,
}

/// A comparison accumulates one replica's pair of windows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Comparison {
    cycle: Option<u128>,
    /// The governed window comes first, and the stock one second.
    windows: [Usage; 2],
}

impl Comparison {
    /// Records what happened since the last call. When a pair of whole windows with similar loads has ended, returns
    /// the joules of the governed one and of the stock one.
    pub fn observe(
        &mut self,
        plan: StockWindows,
        now: Duration,
        elapsed: Duration,
        requests: f64,
        joules: f64,
    ) -> Option<[f64; 2]> {
        let window = plan.window_at(now.saturating_sub(elapsed));
        let cycle = window.map(|(cycle, _)| cycle);
        let ended = (cycle != self.cycle).then(|| std::mem::replace(self, Self { cycle, ..Self::default() }));
        if let Some((_, is_stock)) = window {
            let usage = &mut self.windows[usize::from(is_stock)];
            usage.seconds += elapsed.as_secs_f64();
            usage.requests += requests;
            usage.joules += joules;
        }
        let [governed, stock] = ended?.windows;
        let length = plan.length.as_secs_f64();
        let is_whole = governed.seconds.min(stock.seconds) >= 0.8 * length;
        let rates = [governed, stock].map(|usage| usage.requests / usage.seconds);
        let is_alike = (rates[0] - rates[1]).abs() <= LIKE_LOAD * rates[0].max(rates[1]);
        (is_whole && is_alike).then(|| [governed, stock].map(|usage| usage.joules / usage.seconds * length))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAN: StockWindows = StockWindows { every: Duration::from_secs(100), length: Duration::from_secs(10) };

    fn compared(seconds: std::ops::Range<u64>, stock_rate: f64) -> Vec<[f64; 2]> {
        let mut comparison = Comparison::default();
        let pairs = seconds.filter_map(|second| {
            let is_stock = PLAN.is_stock(Duration::from_secs(second));
            let (rate, watts) = if is_stock { (stock_rate, 100.0) } else { (5.0, 70.0) };
            comparison.observe(PLAN, Duration::from_secs(second + 1), Duration::from_secs(1), rate, watts)
        });
        pairs.collect()
    }

    #[test]
    fn only_whole_windows_under_like_loads_are_compared() {
        assert_eq!(compared(0..250, 5.5), [[700.0, 1000.0]; 2]);
        assert_eq!(compared(85..250, 5.5).len(), 1);
        assert_eq!(compared(0..250, 9.0).len(), 0);
    }
}
