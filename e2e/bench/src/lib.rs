//! The measured numbers, their statistics and their targets.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;

/// A key, whether its bound is an upper one, and the bound.
pub type Target = (&'static str, bool, f64);

#[derive(Default)]
pub struct Figures(BTreeMap<String, f64>);

impl Figures {
    pub fn set(&mut self, key: impl Into<String>, value: f64) {
        self.0.insert(key.into(), (value * 1e4).round() / 1e4);
    }

    /// For a figure that is the worst of several.
    pub fn keep(&mut self, worse: fn(f64, f64) -> f64, key: &str, value: f64) {
        self.set(key, self.0.get(key).map_or(value, |known| worse(*known, value)));
    }

    pub fn finish(&self, targets: &[Target], output: &Path) -> Result<()> {
        println!();
        for &(key, is_upper, bound) in targets {
            let Some(&value) = self.0.get(key) else { continue };
            let (relation, is_met) = if is_upper { ("<=", value <= bound) } else { (">=", value >= bound) };
            println!("{key:<32} {value:>9.3}   {relation} {bound}: {}", if is_met { "met" } else { "MISSED" });
        }
        output.parent().map(std::fs::create_dir_all).transpose()?;
        Ok(std::fs::write(output, serde_json::to_string_pretty(&self.0)? + "\n")?)
    }
}

pub fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

/// The plain mean, with nothing trimmed, and half the width of its 95% interval.
pub fn interval(values: &[f64]) -> (f64, f64) {
    let (centre, freedom) = (mean(values.iter().copied()), values.len() - 1);
    let variance = values.iter().map(|value| (value - centre).powi(2)).sum::<f64>() / freedom as f64;
    (centre, student_t(freedom) * (variance / values.len() as f64).sqrt())
}

/// The two-sided 95% point, within 1% from two degrees of freedom up.
fn student_t(freedom: usize) -> f64 {
    let inverse = 1.0 / freedom as f64;
    1.96 + inverse * (2.372 + inverse * (2.823 + inverse * (2.556 + inverse * 1.59)))
}

/// By nearest rank.
pub fn percentile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() as f64 * share).ceil() as usize).max(1) - 1]
}
