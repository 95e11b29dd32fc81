//! Turns a model's output into a result for each item: pooled vectors, or scores.

use std::{borrow::Cow, collections::HashMap};

use anyhow::{Context, bail, ensure};
use half::f16;
use ort::value::DynValue;
use serde_json::Value;

use super::{Item, Task, source::Source};
use crate::{
    failure::{Failure, Result},
    tensor::{DataType, Signature},
};

pub struct Head {
    output: String,
    kind: Kind,
}

enum Kind {
    /// The results of several poolings are joined end to end.
    Embedding {
        poolings: Vec<Pooling>,
        normalize: bool,
    },
    Labels {
        names: HashMap<usize, String>,
        independent: bool,
    },
    Relevance {
        sigmoid: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pooling {
    First,
    Max,
    Mean,
    MeanBySquareRoot,
    WeightedMean,
    Last,
}

/// The poolings are in sentence-transformers' order, each with its old flag and its new name.
const POOLINGS: [(Pooling, &str, &str); 6] = [
    (Pooling::First, "pooling_mode_cls_token", "cls"),
    (Pooling::Max, "pooling_mode_max_tokens", "max"),
    (Pooling::Mean, "pooling_mode_mean_tokens", "mean"),
    (Pooling::MeanBySquareRoot, "pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    (Pooling::WeightedMean, "pooling_mode_weightedmean_tokens", "weightedmean"),
    (Pooling::Last, "pooling_mode_lasttoken", "lasttoken"),
];

impl Head {
    pub fn load(source: &mut Source, task: Task, outputs: &[Signature]) -> anyhow::Result<Self> {
        let preferred: &[_] = if task == Task::Embedding {
            &["sentence_embedding", "last_hidden_state", "token_embeddings"]
        } else {
            &["logits"]
        };
        let floats = || outputs.iter().filter(|output| matches!(output.datatype, DataType::Fp32 | DataType::Fp16));
        let named = preferred.iter().find_map(|name| floats().find(|output| output.name == *name));
        let output = named.or(floats().next()).context("it has no FP32 or FP16 output")?;
        let kind = match task {
            Task::Embedding => embedding(source, output)?,
            Task::Reranking => relevance(&source.json("config.json")?),
            _ => labels(&source.json("config.json")?),
        };
        Ok(Self { output: output.name.clone(), kind })
    }

    pub fn output(&self) -> &str {
        &self.output
    }

    pub fn label(&self, index: usize) -> Option<&str> {
        let Kind::Labels { names, .. } = &self.kind else { return None };
        names.get(&index).map(String::as_str)
    }

    pub fn finish(&self, output: &DynValue, items: &[&Item]) -> Result<Vec<Vec<f32>>> {
        let (shape, values) = match output.try_extract_tensor::<f16>() {
            Ok((shape, values)) => (shape, Cow::Owned(values.iter().map(|value| value.to_f32()).collect())),
            Err(_) => output
                .try_extract_tensor::<f32>()
                .map(|(shape, values)| (shape, Cow::Borrowed(values)))
                .map_err(Failure::internal)?,
        };
        let unfit = || {
            Failure::internal(format!(
                "its output {:?} has the shape {:?} for {} items",
                self.output,
                &shape[..],
                items.len()
            ))
        };
        if shape.first() != Some(&(items.len() as i64)) || values.is_empty() {
            return Err(unfit());
        }
        let finish = |(row, item): (&[f32], &&Item)| match (&self.kind, &shape[1..]) {
            (Kind::Embedding { normalize, .. }, [_]) => Ok(normalized(row.into(), *normalize)),
            (Kind::Embedding { poolings, normalize }, &[tokens, width]) if tokens as usize >= item.length() => {
                let tokens = &row[..item.length() * width as usize];
                Ok(normalized(
                    poolings.iter().flat_map(|pooling| pooling.pool(tokens, width as usize)).collect(),
                    *normalize,
                ))
            }
            (Kind::Labels { independent, .. }, [_] | [_, 1, 1]) => Ok(if *independent || row.len() == 1 {
                row.iter().copied().map(sigmoid).collect()
            } else {
                softmax(row)
            }),
            (Kind::Relevance { sigmoid: squash }, [] | [1]) => Ok(vec![if *squash { sigmoid(row[0]) } else { row[0] }]),
            // With two labels, they are "irrelevant" and "relevant".
            (Kind::Relevance { .. }, [2]) => Ok(vec![softmax(row)[1]]),
            _ => Err(unfit()),
        };
        values.chunks(values.len() / items.len()).zip(items).map(finish).collect()
    }
}

/// Reads how embeddings are pooled and normalised. sentence-transformers' `modules.json` lists what
/// follows the transformer.
fn embedding(source: &mut Source, output: &Signature) -> anyhow::Result<Kind> {
    let modules = source.json("modules.json")?;
    let mut pooling_folder = "1_Pooling";
    let mut normalize = modules.is_null();
    for module in modules.as_array().into_iter().flatten() {
        match module["type"].as_str().and_then(|name| name.rsplit('.').next()).unwrap_or_default() {
            "Transformer" => {}
            "Pooling" => pooling_folder = module["path"].as_str().unwrap_or(pooling_folder),
            "Normalize" => normalize = true,
            _ if output.shape.len() == 2 => {}
            other => bail!(
                "modules.json has a {other} layer that the graph lacks; export it with a sentence_embedding output"
            ),
        }
    }
    let config = source.json(&format!("{pooling_folder}/config.json"))?;
    let poolings = if config.is_null() { vec![Pooling::Mean] } else { poolings(&config) };
    ensure!(!poolings.is_empty(), "{pooling_folder}/config.json names no pooling that is known");
    Ok(Kind::Embedding { poolings, normalize })
}

fn poolings(config: &Value) -> Vec<Pooling> {
    let named = |name: &Value| POOLINGS.iter().find(|(.., known)| name == known).map(|(pooling, ..)| *pooling);
    match &config["pooling_mode"] {
        Value::Array(names) => names.iter().map(named).collect::<Option<_>>().unwrap_or_default(),
        name @ Value::String(_) => named(name).into_iter().collect(),
        _ => POOLINGS.iter().filter(|(_, flag, _)| config[flag] == true).map(|(pooling, ..)| *pooling).collect(),
    }
}

fn labels(config: &Value) -> Kind {
    let by_id =
        config["id2label"].as_object().into_iter().flatten().filter_map(|(id, name)| Some((id.parse().ok()?, name)));
    let in_order = config["label_names"].as_array().into_iter().flatten().enumerate();
    let names = by_id.chain(in_order).filter_map(|(id, name)| Some((id, name.as_str()?.to_owned())));
    Kind::Labels { names: names.collect(), independent: config["problem_type"] == "multi_label_classification" }
}

/// Reads how a cross-encoder scores. Its score goes through a sigmoid unless its configuration says otherwise.
fn relevance(config: &Value) -> Kind {
    let activations =
        [&config["sentence_transformers"]["activation_fn"], &config["sbert_ce_default_activation_function"]];
    Kind::Relevance {
        sigmoid: !activations.into_iter().find_map(Value::as_str).is_some_and(|name| name.ends_with("Identity")),
    }
}

impl Pooling {
    /// Pools token vectors into one. `tokens` has a row of `width` values for each token that is not padding.
    fn pool(self, tokens: &[f32], width: usize) -> Vec<f32> {
        let count = (tokens.len() / width) as f32;
        let sum = |weight: &dyn Fn(f32) -> f32| {
            let mut sums = vec![0.0; width];
            for (token, position) in tokens.chunks(width).zip(1..) {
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
            Self::WeightedMean => sum(&|position| 2.0 * position / (count * (count + 1.0))),
        }
    }
}

fn normalized(mut vector: Vec<f32>, normalize: bool) -> Vec<f32> {
    if normalize {
        let norm = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
        vector.iter_mut().for_each(|value| *value /= norm);
    }
    vector
}

fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

fn softmax(logits: &[f32]) -> Vec<f32> {
    let highest = logits.iter().copied().fold(f32::MIN, f32::max);
    let weights: Vec<_> = logits.iter().map(|logit| (logit - highest).exp()).collect();
    let total: f32 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_pooling_does_what_its_name_says() {
        let tokens = [4.0, 0.0, 0.0, 8.0, -4.0, 0.0, 8.0, 0.0];
        let pooled = POOLINGS.map(|(pooling, ..)| {
            pooling.pool(&tokens, 2).iter().map(|value| (value * 10.0).round() / 10.0).collect::<Vec<_>>()
        });
        assert_eq!(pooled, [[4.0, 0.0], [8.0, 8.0], [2.0, 2.0], [4.0, 4.0], [2.4, 1.6], [8.0, 0.0]]);
    }

    #[test]
    fn poolings_are_read_in_the_old_form_and_the_new() {
        assert_eq!(
            poolings(&json!({"pooling_mode_mean_tokens": true, "pooling_mode_cls_token": true})),
            [Pooling::First, Pooling::Mean]
        );
        assert_eq!(poolings(&json!({"pooling_mode": "lasttoken"})), [Pooling::Last]);
        assert_eq!(poolings(&json!({"pooling_mode": ["max", "median"]})), []);
    }
}
