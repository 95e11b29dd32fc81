//! Curves of some cost against the clock: a guess at their shape, fitted to sums of what was measured.

use crate::clocks::correction::Correction;

/// A measurement counts as no further off than this many of its standard deviations.
const OUTLIER: f64 = 3.0;

#[derive(Clone, Debug)]
pub(super) struct Fit {
    clocks: usize,
    /// The curves are stored one after the other, here and in `amounts`.
    guess: Vec<f64>,
    /// A guess that is only a shape has no scale until something has been measured.
    scale: Option<f64>,
    correction: Correction,
    /// So much of each cost has been incurred at each clock, towards the next measurement.
    amounts: Vec<f64>,
    measured: f64,
}

impl Fit {
    /// `clocks` are shares of the top clock.
    pub fn new(clocks: &[f64], curves: &[Vec<f64>], is_to_scale: bool) -> Self {
        let guess = curves.concat();
        Self {
            clocks: clocks.len(),
            amounts: vec![0.0; guess.len()],
            guess,
            scale: is_to_scale.then_some(1.0),
            correction: Correction::new(curves.len(), clocks).with_lasting_shape(),
            measured: 0.0,
        }
    }

    pub fn is_known(&self) -> bool {
        self.scale.is_some()
    }

    pub fn cost(&self, curve: usize, clock: usize) -> f64 {
        let index = curve * self.clocks + clock;
        self.guess[index] * self.scale.unwrap_or(1.0) * self.correction.factor(index)
    }

    pub fn incur(&mut self, curve: usize, clock: usize, amount: f64) {
        self.amounts[curve * self.clocks + clock] += amount;
    }

    /// Adds to the measurement under way, and returns its total.
    pub fn measure(&mut self, total: f64) -> f64 {
        self.measured += total;
        self.measured
    }

    /// Ends the measurement, which has this relative error, and learns from it.
    pub fn conclude(&mut self, noise: f64) {
        let mut parts: Vec<_> = self.amounts.iter().zip(&self.guess).map(|(amount, guess)| amount * guess).collect();
        let ratio = self.measured / parts.iter().sum::<f64>();
        if ratio.is_normal() && ratio > 0.0 {
            let scale = *self.scale.get_or_insert(ratio);
            parts.iter_mut().for_each(|part| *part *= scale);
            // A shape is kept for good, so one wild measurement must not bend it.
            let expected: f64 =
                parts.iter().enumerate().map(|(index, part)| part * self.correction.factor(index)).sum();
            let widest = 1.0 + OUTLIER * noise;
            self.correction.observe(&parts, self.measured.max(expected / widest).min(expected * widest), noise);
        }
        self.discard();
    }

    pub fn discard(&mut self) {
        self.amounts.fill(0.0);
        self.measured = 0.0;
    }
}
