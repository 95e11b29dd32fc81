//! Trials, and what can be concluded from them.

use std::time::Duration;

use super::{Level, TRIALS_KEPT};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Trial {
    /// When its pause began.
    pub at: Duration,
    /// How offline work ran before the pause. `None` if there was none.
    pub level: Option<Level>,
    /// The share by which steps were longer than in the pause. `None` if that could not be seen.
    pub slowdown: Option<f64>,
}

/// What one node has seen of one job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observations {
    /// The time between changes of its progress. `None` if that cannot be read.
    pub step: Option<Duration>,
    pub trials: Vec<Trial>,
    /// The share of recent time in which the node's training waited for a CPU.
    pub waiting: f64,
}

/// The trials from `since` on in which some node had offline work. A distributed job moves at its
/// slowest rank, so its nodes all see the same thing, and a trial counts once however many saw it.
pub(super) fn pool(nodes: &[Observations], since: Duration) -> Vec<Trial> {
    let mut views: Vec<_> = nodes.iter().flat_map(|node| &node.trials).filter(|trial| trial.at >= since).collect();
    views.sort_by_key(|view| view.at);
    let merge = |views: &[&Trial]| {
        let level = views.iter().filter_map(|view| view.level).min()?;
        let seen = || views.iter().filter_map(|view| view.slowdown);
        let slowdown = seen().reduce(|a, b| a + b).map(|sum| sum / seen().count() as f64);
        Some(Trial { at: views[0].at, level: Some(level), slowdown })
    };
    let mut trials: Vec<_> = views.chunk_by(|a, b| a.at == b.at).filter_map(merge).collect();
    trials.drain(..trials.len().saturating_sub(TRIALS_KEPT));
    trials
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub slowdown: f64,
    /// Half the width of its 95% interval. Infinite with too few trials to say.
    pub margin: f64,
    pub trials: usize,
}

impl Estimate {
    pub const FEWEST_TRIALS: usize = 3;
    const NO_DOUBT_AFTER: usize = 32;

    /// Yuen's trimmed mean, so that one trial in ten may be spoilt by something else on the node.
    pub fn of(trials: impl IntoIterator<Item = Trial>) -> Option<Self> {
        let mut values: Vec<_> = trials.into_iter().filter_map(|trial| trial.slowdown).collect();
        values.sort_by(f64::total_cmp);
        let (count, trimmed) = (values.len(), values.len() / 10);
        let kept = &values[trimmed..count - trimmed];
        let (lowest, highest) = (*kept.first()?, *kept.last()?);
        let clamped: Vec<_> = values.iter().map(|value| value.clamp(lowest, highest)).collect();
        let centre = mean(&clamped);
        let squares: f64 = clamped.iter().map(|value| (value - centre).powi(2)).sum();
        let freedom = kept.len() - 1;
        let margin = match count {
            ..Self::FEWEST_TRIALS => f64::INFINITY,
            _ => student_t(freedom) * (squares / (kept.len() * freedom) as f64).sqrt(),
        };
        Some(Self { slowdown: mean(kept), margin, trials: count })
    }

    pub fn is_within(&self, budget: f64) -> bool {
        self.trials >= 5 && self.slowdown + self.margin <= budget
    }

    /// Lending has the benefit of the doubt at first. Training comes first, so that runs out.
    pub fn is_over(&self, budget: f64) -> bool {
        let doubt = (Self::NO_DOUBT_AFTER.saturating_sub(self.trials) as f64 / 24.0).min(1.0);
        self.slowdown - self.margin * doubt > budget
    }

    /// How far from the estimate one trial in twenty falls.
    pub(super) fn scatter(&self) -> Option<f64> {
        Some(self.margin * (self.trials as f64).sqrt()).filter(|scatter| scatter.is_finite())
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The two-sided 95% point, within 1% from two degrees of freedom up.
pub fn student_t(freedom: usize) -> f64 {
    let inverse = 1.0 / freedom as f64;
    1.96 + inverse * (2.372 + inverse * (2.823 + inverse * (2.556 + inverse * 1.59)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trial(second: u64, level: Option<Level>, slowdown: Option<f64>) -> Trial {
        Trial { at: Duration::from_secs(second), level, slowdown }
    }

    fn estimate(values: &[f64]) -> Option<Estimate> {
        Estimate::of(values.iter().map(|value| trial(0, None, Some(*value))))
    }

    #[test]
    fn the_interval_is_students() {
        let estimate = estimate(&[1.0, 2.0, 3.0, 4.0, 5.0]).unwrap();
        assert!(estimate.slowdown == 3.0 && (estimate.margin - 1.963).abs() < 0.005, "{estimate:?}");
        assert!((student_t(2) / 4.303 - 1.0).abs() < 0.01 && (student_t(30) / 2.042 - 1.0).abs() < 0.01);
    }

    #[test]
    fn too_few_trials_prove_nothing() {
        assert_eq!(estimate(&[]), None);
        assert!(!estimate(&[0.5, 0.5]).unwrap().is_over(0.02) && estimate(&[0.5; 3]).unwrap().is_over(0.02));
        assert!(!estimate(&[0.0; 4]).unwrap().is_within(0.02) && estimate(&[0.0; 5]).unwrap().is_within(0.02));
    }

    #[test]
    fn a_noisy_estimate_just_over_budget_counts_only_in_the_end() {
        let is_over = |pairs| estimate(&[-0.05, 0.10].repeat(pairs)).unwrap().is_over(0.02);
        assert_eq!([3, 6, 10, 16].map(is_over), [false, false, false, true]);
    }

    #[test]
    fn one_spoilt_trial_does_not_hide_a_slowdown() {
        assert!(estimate(&[[0.05; 9].as_slice(), &[-0.6]].concat()).unwrap().is_over(0.02));
    }

    #[test]
    fn one_node_may_see_the_progress_while_another_has_the_offline_work() {
        let node = |trials| Observations { trials, ..Observations::default() };
        let leader = node(vec![trial(1, None, Some(0.9)), trial(2, None, Some(0.1)), trial(3, None, Some(0.0))]);
        let worker = node(vec![trial(1, Some(Level::Soak), None), trial(2, Some(Level::Soak), None)]);
        assert_eq!(pool(&[leader, worker], Duration::from_secs(2)), [trial(2, Some(Level::Soak), Some(0.1))]);
    }
}
