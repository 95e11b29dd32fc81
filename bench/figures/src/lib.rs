//! The measured numbers, their statistics and their targets.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, ensure};

/// This holds a figure's key, and the bound that it must keep.
pub type Target = (&'static str, Bound);

#[derive(Clone, Copy)]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Default)]
pub struct Figures {
    values: BTreeMap<String, f64>,
    is_partial: bool,
}

impl Figures {
    /// If the user chose only some parts of the benchmark, the other parts' figures may be absent.
    pub fn of_parts<Part>(only: &[Part]) -> Self {
        Self { is_partial: !only.is_empty(), ..Self::default() }
    }

    pub fn set(&mut self, key: impl Into<String>, value: f64) {
        self.values.insert(key.into(), (value * 1e4).round() / 1e4);
    }

    /// Sets a figure that is the worst of several. If any of them is no number, neither is the figure.
    pub fn keep(&mut self, worse: fn(f64, f64) -> f64, key: &str, value: f64) {
        let known = self.values.get(key).copied().unwrap_or(value);
        self.set(key, if known.is_nan() || value.is_nan() { f64::NAN } else { worse(known, value) });
    }

    /// Writes the figures, and then fails if a target's figure is missed or absent.
    pub fn finish(&self, targets: &[Target], output: &Path) -> Result<()> {
        output.parent().map(std::fs::create_dir_all).transpose()?;
        std::fs::write(output, serde_json::to_string_pretty(&self.values)? + "\n")?;
        println!();
        let failed = self.judge(targets);
        ensure!(failed.is_empty(), "these targets are not met: {}", failed.join(", "));
        Ok(())
    }

    /// Prints each verdict, and returns the keys that fail.
    fn judge(&self, targets: &[Target]) -> Vec<&'static str> {
        let fails = |&&(key, bound): &&Target| {
            let Some(&value) = self.values.get(key) else { return !self.is_partial };
            let (relation, limit, is_met) = match bound {
                Bound::AtMost(limit) => ("<=", limit, value <= limit),
                Bound::AtLeast(limit) => (">=", limit, value >= limit),
            };
            println!("{key:<32} {value:>9.3}   {relation} {limit}: {}", if is_met { "met" } else { "MISSED" });
            !is_met
        };
        targets.iter().filter(fails).map(|(key, _)| *key).collect()
    }
}

pub fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

/// Returns the plain mean, with nothing trimmed, and half the width of its 95% interval.
pub fn interval(values: &[f64]) -> (f64, f64) {
    let centre = mean(values.iter().copied());
    let freedom = values.len() - 1;
    let variance = values.iter().map(|value| (value - centre).powi(2)).sum::<f64>() / freedom as f64;
    (centre, student_t(freedom) * (variance / values.len() as f64).sqrt())
}

/// Returns the two-sided 95% point of Student's t, within 1% from two degrees of freedom up.
fn student_t(freedom: usize) -> f64 {
    let inverse = 1.0 / freedom as f64;
    1.96 + inverse * (2.372 + inverse * (2.823 + inverse * (2.556 + inverse * 1.59)))
}

/// Returns the percentile by the nearest-rank method.
pub fn percentile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() as f64 * share).ceil() as usize).max(1) - 1]
}

#[test]
fn a_figure_fails_if_it_is_missed_is_no_number_or_should_have_been_measured() {
    let targets = ["met", "missed", "nan", "absent"].map(|key| (key, Bound::AtMost(1.0)));
    for (only, expected) in [(&[][..], &["missed", "nan", "absent"][..]), (&[()], &["missed", "nan"])] {
        let mut figures = Figures::of_parts(only);
        [("met", 1.0), ("missed", 1.1), ("nan", f64::NAN)].into_iter().for_each(|(key, value)| figures.set(key, value));
        assert_eq!(figures.judge(&targets), expected);
    }
}

#[test]
fn a_part_that_is_no_number_is_not_hidden_by_the_others() {
    let worst = |values: [f64; 3]| {
        let mut figures = Figures::default();
        values.into_iter().for_each(|value| figures.keep(f64::max, "worst", value));
        figures.values["worst"]
    };
    assert_eq!(worst([1.0, 3.0, 2.0]), 3.0);
    assert!(worst([1.0, f64::NAN, 2.0]).is_nan());
}
