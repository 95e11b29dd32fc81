//! How the vectors of a text's tokens become one.

use clap::ValueEnum;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Pooling {
    #[value(name = "cls")]
    First,
    Max,
    Mean,
    #[value(name = "mean_sqrt_len_tokens")]
    MeanBySquareRoot,
    #[value(name = "weightedmean")]
    WeightedMean,
    #[value(name = "lasttoken")]
    Last,
}

/// The poolings are in sentence-transformers' order, each with its old flag.
const FLAGS: [(Pooling, &str); 6] = [
    (Pooling::First, "pooling_mode_cls_token"),
    (Pooling::Max, "pooling_mode_max_tokens"),
    (Pooling::Mean, "pooling_mode_mean_tokens"),
    (Pooling::MeanBySquareRoot, "pooling_mode_mean_sqrt_len_tokens"),
    (Pooling::WeightedMean, "pooling_mode_weightedmean_tokens"),
    (Pooling::Last, "pooling_mode_lasttoken"),
];

impl Pooling {
    /// Reads the poolings of a Pooling module's `config.json`. Returns `None` if one is unknown.
    pub fn listed_in(config: &Value) -> Option<Vec<Self>> {
        let named = |name: &Value| Self::from_str(name.as_str()?, false).ok();
        let poolings: Vec<_> = match &config["pooling_mode"] {
            Value::Null => FLAGS.iter().filter(|(_, flag)| config[flag] == true).map(|(pooling, _)| *pooling).collect(),
            Value::Array(names) => names.iter().map(named).collect::<Option<_>>()?,
            name => vec![named(name)?],
        };
        Some(if poolings.is_empty() { vec![Self::Mean] } else { poolings })
    }

    /// Returns sentence-transformers' names for these poolings, joined by `+`.
    pub fn names(poolings: &[Self]) -> String {
        let names = poolings.iter().filter_map(|pooling| Some(pooling.to_possible_value()?.get_name().to_owned()));
        Vec::from_iter(names).join("+")
    }

    /// Pools token vectors into one. `tokens` has a row of `width` values for each token that counts, and `skipped`
    /// tokens came before them.
    pub fn pool(self, tokens: &[f32], width: usize, skipped: usize) -> Vec<f32> {
        let count = (tokens.len() / width) as f32;
        let sum = |weight: &dyn Fn(f32) -> f32| {
            let mut sums = vec![0.0; width];
            for (token, position) in tokens.chunks(width).zip(skipped + 1..) {
                let weight = weight(position as f32);
                sums.iter_mut().zip(token).for_each(|(sum, value)| *sum += value * weight);
            }
            sums
        };
        let highest = |column: usize| tokens[column..].iter().step_by(width).copied().fold(f32::MIN, f32::max);
        match self {
            Self::First => tokens[..width].into(),
            Self::Last => tokens[tokens.len() - width..].into(),
            Self::Max => (0..width).map(highest).collect(),
            Self::Mean => sum(&|_| 1.0 / count),
            Self::MeanBySquareRoot => sum(&|_| 1.0 / count.sqrt()),
            Self::WeightedMean => sum(&|position| 2.0 * position / (count * (count + 1.0 + 2.0 * skipped as f32))),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_pooling_does_what_its_name_says() {
        let tokens = [4.0, 0.0, 0.0, 8.0, -4.0, 0.0, 8.0, 0.0];
        let pooled = FLAGS.map(|(pooling, _)| {
            pooling.pool(&tokens, 2, 0).iter().map(|value| (value * 10.0).round() / 10.0).collect::<Vec<_>>()
        });
        assert_eq!(pooled, [[4.0, 0.0], [8.0, 8.0], [2.0, 2.0], [4.0, 4.0], [2.4, 1.6], [8.0, 0.0]]);
    }

    #[test]
    fn poolings_are_read_in_the_old_form_and_the_new() {
        let read = |config| Pooling::listed_in(&config).map(|poolings| Pooling::names(&poolings));
        assert_eq!(
            read(json!({"pooling_mode_mean_tokens": true, "pooling_mode_cls_token": true})).unwrap(),
            "cls+mean"
        );
        assert_eq!(read(json!({"pooling_mode": "lasttoken"})).unwrap(), "lasttoken");
        assert_eq!(read(json!({"pooling_mode": ["max", "median"]})), None);
    }
}
