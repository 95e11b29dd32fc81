//! The factor by which an estimate is wrong at each clock: a Kalman filter in which nearby clocks have similar errors.

use super::blend;

/// A whole curve's scale, and its shape on top of that, start with these standard deviations.
const SCALE_DOUBT: f64 = 0.3;
const SHAPE_DOUBT: f64 = 0.1;
/// A curve's errors are correlated over this share of the top clock.
const SMOOTHNESS: f64 = 0.6;
/// This share of the initial covariance is added back with each measurement, since a workload changes.
const DRIFT: f64 = 0.001;
/// With a lasting shape, a scale drifts by this standard deviation with each measurement.
const SLOW_DRIFT: f64 = 0.002;
const MOST_NOISE: f64 = 0.3;

#[derive(Clone, Debug)]
pub(super) struct Correction {
    factors: Vec<f64>,
    /// The matrix is stored row by row.
    covariance: Vec<f64>,
    /// This is added to the covariance with each measurement, in proportion to the factors.
    drift: Vec<f64>,
    /// This tracks the mean square of recent relative prediction errors.
    surprise: f64,
}

impl Correction {
    /// Creates a filter for this many independent curves, stored one after the other. `clocks` are shares of the top
    /// clock.
    pub fn new(curves: usize, clocks: &[f64]) -> Self {
        let states: Vec<_> = (0..curves).flat_map(|curve| clocks.iter().map(move |clock| (curve, *clock))).collect();
        let between = |a: (usize, f64), b: (usize, f64)| {
            let shared = SCALE_DOUBT.powi(2) + SHAPE_DOUBT.powi(2) * (-(a.1 - b.1).abs() / SMOOTHNESS).exp();
            if a.0 == b.0 { shared } else { 0.0 }
        };
        let covariance: Vec<_> = states.iter().flat_map(|a| states.iter().map(|b| between(*a, *b))).collect();
        let drift = covariance.iter().map(|cell| cell * DRIFT).collect();
        Self { factors: vec![1.0; states.len()], covariance, drift, surprise: 0.0 }
    }

    /// Lets only each curve's scale drift, and slowly, so that what was seen at a clock is kept while others are used.
    pub fn with_lasting_shape(mut self) -> Self {
        self.drift.iter_mut().for_each(|cell| *cell = cell.min(SLOW_DRIFT.powi(2)));
        self
    }

    pub fn factor(&self, index: usize) -> f64 {
        self.factors[index]
    }

    /// Updates the factors from one measurement. `guessed` has each clock's part in it, were the guess right. `noise`
    /// is the least relative error of the measurement.
    pub fn observe(&mut self, guessed: &[f64], measured: f64, noise: f64) {
        let dot = |values: &[f64]| values.iter().zip(guessed).map(|(value, part)| value * part).sum::<f64>();
        let size = self.factors.len();
        let expected = dot(&self.factors);
        if !(expected > 0.0 && measured > 0.0) {
            return;
        }
        let leverage: Vec<_> = self.covariance.chunks(size).map(dot).collect();
        let noise = self.surprise.sqrt().min(MOST_NOISE).max(noise);
        let variance = dot(&leverage) + (noise * expected).powi(2);
        self.surprise = blend(self.surprise, (measured / expected - 1.0).abs().min(MOST_NOISE).powi(2), 0.1);
        for (factor, leverage) in self.factors.iter_mut().zip(&leverage) {
            *factor = (*factor + leverage * (measured - expected) / variance).max(*factor / 4.0);
        }
        for (index, (cell, drift)) in self.covariance.iter_mut().zip(&self.drift).enumerate() {
            let row = index / size;
            let column = index % size;
            *cell += drift * self.factors[row] * self.factors[column] - leverage[row] * leverage[column] / variance;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn factors(correction: &Correction) -> Vec<f64> {
        correction.factors.iter().map(|factor| (factor * 10.0).round() / 10.0).collect()
    }

    #[test]
    fn one_clock_tells_the_scale_and_a_second_the_shape() {
        let mut correction = Correction::new(1, &[0.4, 0.7, 1.0]);
        (0..5).for_each(|_| correction.observe(&[0.0, 0.0, 10.0], 13.0, 0.02));
        assert_eq!(factors(&correction), [1.3; 3]);
        for _ in 0..50 {
            correction.observe(&[10.0, 0.0, 0.0], 9.0, 0.02);
            correction.observe(&[0.0, 0.0, 10.0], 13.0, 0.02);
        }
        assert_eq!(factors(&correction), [0.9, 1.1, 1.3]);
    }

    #[test]
    fn two_curves_are_told_apart_by_their_mixtures() {
        let mut correction = Correction::new(2, &[1.0]);
        for parts in [[5.0, 1.0], [1.0, 5.0]].repeat(20) {
            correction.observe(&parts, parts[0] * 0.5 + parts[1] * 2.0, 0.02);
        }
        assert_eq!(factors(&correction), [0.5, 2.0]);
    }
}
