//! A distribution of recent times or lengths, with a far finer resolution than a server's histogram.

use super::profile::Length;

/// Bins are 1% wide, and start from this value.
const LOWEST: f64 = 1e-3;
const BINS_PER_E: f64 = 100.0;
const MOST_BINS: usize = 2400;

#[derive(Clone, Debug, Default)]
pub(super) struct Distribution {
    /// Each entry is the weight of its bin and of all those above it.
    tails: Vec<f64>,
}

fn place(value: f64) -> f64 {
    ((value.max(LOWEST) / LOWEST).ln() * BINS_PER_E).min((MOST_BINS - 1) as f64)
}

fn value_at(place: f64) -> f64 {
    LOWEST * (place / BINS_PER_E).exp()
}

impl Distribution {
    pub fn weight(&self) -> f64 {
        self.tails.first().copied().unwrap_or(0.0)
    }

    /// Adds a weight, spread evenly from `low` to `high`.
    pub fn add_between(&mut self, low: f64, high: f64, weight: f64) {
        let (low, high) = (place(low), place(high));
        self.tails.resize(self.tails.len().max(high as usize + 1), 0.0);
        let (whole, part) = self.tails[..=high as usize].split_at_mut(low as usize + 1);
        whole.iter_mut().for_each(|tail| *tail += weight);
        for (index, tail) in (whole.len()..).zip(part) {
            *tail += weight * (high - index as f64) / (high - low);
        }
    }

    pub fn add(&mut self, value: f64, weight: f64) {
        self.add_between(value, value, weight);
    }

    /// Forgets the older weight by this share, but keeps at least `kept` of it.
    pub fn fade(&mut self, share: f64, kept: f64) {
        let factor = (1.0 - share).max(kept / self.weight());
        if factor < 1.0 {
            self.tails.iter_mut().for_each(|tail| *tail *= factor);
        }
    }

    pub fn weight_above(&self, value: f64) -> f64 {
        let place = place(value);
        let tail = |index: usize| self.tails.get(index).copied().unwrap_or(0.0);
        let own = tail(place as usize);
        own + (tail(place as usize + 1) - own) * place.fract()
    }

    /// Returns the value that this share of the weight is above.
    pub fn exceeded_by(&self, share: f64) -> f64 {
        value_at(self.tails.partition_point(|tail| *tail > share * self.weight()) as f64 - 0.5)
    }

    /// Returns the mean of the values between two shares of the weight, counted from the top.
    pub fn mean_between(&self, top: f64, bottom: f64) -> f64 {
        let (top, bottom) = (top * self.weight(), bottom * self.weight());
        let above = self.tails.iter().skip(1).chain(&[0.0]);
        let weights = self.tails.iter().zip(above).map(|(own, above)| own.min(bottom) - above.max(top));
        let bins = weights.enumerate().filter(|(_, weight)| *weight > 0.0);
        bins.map(|(index, weight)| weight * value_at(index as f64 + 0.5)).sum::<f64>() / (bottom - top)
    }

    /// Sums the distribution up in a few lengths, which are finer towards the long end, since that sets a percentile.
    pub fn lengths(&self) -> Vec<Length> {
        const SHARES_ABOVE: [f64; 14] =
            [1.0, 0.75, 0.5, 0.25, 0.15, 0.1, 0.06, 0.03, 0.016, 0.008, 0.004, 0.002, 0.001, 0.0];
        let length = |pair: &[f64]| Length { tokens: self.mean_between(pair[1], pair[0]), share: pair[0] - pair[1] };
        SHARES_ABOVE.windows(2).map(length).collect()
    }
}

#[test]
fn tails_quantiles_and_means_are_within_a_bin() {
    let mut distribution = Distribution::default();
    distribution.add(0.03, 90.0);
    distribution.add_between(0.1, 0.4, 10.0);
    let is_near = |value: f64, expected: f64| (value / expected - 1.0).abs() < 0.011;
    assert_eq!([0.01, 0.05, 0.2, 0.5].map(|value| distribution.weight_above(value).round()), [100.0, 10.0, 5.0, 0.0]);
    assert!(is_near(distribution.exceeded_by(0.05), 0.2) && is_near(distribution.mean_between(0.2, 1.0), 0.03));

    distribution.fade(0.9, 50.0);
    assert_eq!([distribution.weight(), distribution.weight_above(0.05)].map(f64::round), [50.0, 5.0]);
}
