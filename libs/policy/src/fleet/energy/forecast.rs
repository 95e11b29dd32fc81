//! The rate to plan for: the highest that is expected before a replica started now would be ready.

use std::{collections::VecDeque, time::Duration};

use crate::signal::{NOISE_ALLOWANCE, peak::Peak};

/// Each pair has Holt's weights for the level and the trend. Quick ones suit a clean signal, and slow ones a noisy one.
const WEIGHTS: [(f64, f64); 7] =
    [(1.0, 1.0), (1.0, 0.5), (0.8, 0.4), (0.6, 0.25), (0.45, 0.1), (0.3, 0.05), (0.2, 0.0)];
/// One forecast has this weight in the long-run mean of errors.
const ERROR_WEIGHT: f64 = 0.03;
/// The margins are in mean errors. At least the first is added to a forecast, and the rate to plan for comes down once
/// it is more than the second above it.
const MARGINS: (f64, f64) = (0.25, 1.25);
/// At least this share of the present rate is expected. After a sharp fall a guesser's level can be below zero, and a
/// rate of zero would stop the replica that a waiting request needs.
const LEAST_SHARE: f64 = 0.1;

#[derive(Clone, Debug)]
pub struct Forecast {
    lead_steps: usize,
    guessers: Vec<Guesser>,
    needed: f64,
    steps: usize,
    silent_steps: usize,
    peak: Peak<f64>,
}

#[derive(Clone, Debug)]
struct Guesser {
    weights: (f64, f64),
    level: f64,
    trend: f64,
    /// These forecasts cannot be checked yet.
    guesses: VecDeque<f64>,
    /// Errors are measured as shares of the rate.
    mean_error: f64,
}

impl Forecast {
    /// Creates a forecast. The rate is observed at even steps, and a replica takes `lead_steps` of them to start.
    pub fn new(lead_steps: usize) -> Self {
        Self { lead_steps, guessers: Vec::new(), needed: 0.0, steps: 0, silent_steps: 0, peak: Peak::default() }
    }

    pub fn has_history(&self) -> bool {
        !self.guessers.is_empty()
    }

    /// Returns the rate to plan for. A result stays in force for `hold`, so that replicas are not stopped only to be
    /// started again.
    pub fn observe(&mut self, now: Duration, rate: f64, hold: Duration) -> f64 {
        let rate = if rate.is_finite() { rate.max(0.0) } else { self.peak.highest() };
        if self.guessers.is_empty() {
            let fresh =
                |weights| Guesser { weights, level: rate, trend: 0.0, guesses: VecDeque::new(), mean_error: 0.0 };
            self.guessers = WEIGHTS.map(fresh).into();
        }
        // Rare requests are still a load, until there has been none for as long as a start takes.
        self.silent_steps = if rate == 0.0 { self.silent_steps + 1 } else { 0 };
        self.steps += 1;
        let error_weight = ERROR_WEIGHT.max(1.0 / self.steps.saturating_sub(self.lead_steps).max(1) as f64);
        self.guessers.iter_mut().for_each(|guesser| guesser.observe(rate, self.lead_steps, error_weight));
        // Until a few guesses have been checked, the first noise would pass for a trend, or for a fall.
        let checked = self.guessers.iter().filter(|_| self.steps > self.lead_steps * 2);
        let best = checked.min_by(|a, b| a.mean_error.total_cmp(&b.mean_error));
        let needed = best.map_or(self.needed.clamp(rate, rate * NOISE_ALLOWANCE), |best| {
            let expected = best.level + best.trend.max(0.0) * self.lead_steps as f64;
            // A jump is believed at once, whichever guesser has done best so far.
            let expected = expected.max(rate * (1.0 - 3.0 * best.mean_error).max(LEAST_SHARE));
            let with = |margin: f64| expected * (1.0 + margin * best.mean_error);
            self.needed.min(with(MARGINS.1)).max(with(MARGINS.0))
        });
        self.needed = match self.silent_steps {
            0 => needed,
            steps if steps <= self.lead_steps => self.needed,
            _ => 0.0,
        };
        self.peak.observe(now, self.needed, hold)
    }
}

impl Guesser {
    fn observe(&mut self, rate: f64, lead_steps: usize, error_weight: f64) {
        let surprise = rate - (self.level + self.trend);
        self.level += self.trend + self.weights.0 * surprise;
        self.trend += self.weights.0 * self.weights.1 * surprise;
        self.guesses.push_back((self.level + self.trend * lead_steps as f64).max(0.0));
        if let Some(guess) = (self.guesses.len() > lead_steps).then(|| self.guesses.pop_front()).flatten() {
            let error = (guess - rate).abs() / guess.max(rate).max(f64::MIN_POSITIVE);
            self.mean_error += error_weight * (error - self.mean_error);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(rates: impl IntoIterator<Item = f64>, hold_minutes: u64) -> f64 {
        let mut forecast = Forecast::new(3);
        let observe =
            |(minute, rate)| forecast.observe(Duration::from_mins(minute), rate, Duration::from_mins(hold_minutes));
        (0..).zip(rates).map(observe).last().unwrap()
    }

    #[test]
    fn a_rise_is_met_ahead_and_a_fall_is_followed_behind() {
        assert!((1030.0..1035.0).contains(&after((1..=100).map(|step| f64::from(step) * 10.0), 0)));
        assert!((1040.0..1055.0).contains(&after((100..200).rev().map(|step| f64::from(step) * 10.0), 4)));
    }

    #[test]
    fn noise_is_not_taken_for_a_trend() {
        assert!((100.0..106.0).contains(&after([97.0, 103.0].repeat(100), 0)));
        assert_eq!(after([97.0, 103.0], 9), 103.0);
    }

    #[test]
    fn a_new_forecast_follows_a_fall_but_not_noise() {
        assert_eq!(after([97.0, 103.0, 97.0, 97.0], 0), 103.0);
        assert!(after([103.0, 50.0, 50.0], 0) < 60.0);
    }

    #[test]
    fn a_jump_after_noise_is_believed_and_a_long_silence_needs_nothing() {
        let noise = [97.0, 103.0].repeat(100);
        assert!(after(noise.iter().copied().chain([300.0]), 0) > 240.0);
        assert_eq!([3, 4].map(|steps| after([5.0].into_iter().chain(vec![0.0; steps]), 0)), [5.0, 0.0]);
        assert_eq!(after([5.0, f64::NAN], 0), 5.0);
    }

    #[test]
    fn a_trickle_after_surges_is_never_planned_as_no_load() {
        for (lead_steps, period) in (1..30).flat_map(|lead| (2..40).map(move |period| (lead, period))) {
            let mut forecast = Forecast::new(lead_steps);
            for step in 0..200 {
                let rate = if step % period < period / 2 { 10.0 } else { 1e-3 };
                let planned = forecast.observe(Duration::from_secs(step), rate, Duration::ZERO);
                assert!(planned > 0.0, "with a lead of {lead_steps} and a period of {period}, at step {step}");
            }
        }
    }
}
