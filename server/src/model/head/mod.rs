//! Turns a model's output into a result for each item: pooled vectors, or scores.

mod embedding;
mod pooling;

use std::{borrow::Cow, collections::HashMap};

use anyhow::{bail, ensure};
pub use embedding::Embedding;
use half::f16;
use ort::value::DynValue;
pub use pooling::Pooling;
use serde_json::Value;

use super::{Item, Options, Task, source::Source};
use crate::{
    failure::{Failure, Result},
    tensor::{DataType, Signature},
};

pub struct Head {
    output: String,
    kind: Kind,
}

enum Kind {
    Embedding(Embedding),
    Labels { names: HashMap<usize, String>, activation: Activation },
    Relevance(Activation),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Activation {
    Identity,
    Sigmoid,
    Softmax,
    Tanh,
}

impl Head {
    pub fn load(
        source: &mut Source,
        options: &Options,
        outputs: &[Signature],
        has_prompts: bool,
    ) -> anyhow::Result<Self> {
        let is_float = |output: &&Signature| matches!(output.datatype, DataType::Fp32 | DataType::Fp16);
        let floats: Vec<_> = outputs.iter().filter(is_float).collect();
        ensure!(!floats.is_empty(), "it has no FP32 or FP16 output");
        let logits = floats.iter().copied().find(|output| output.name == "logits").unwrap_or(floats[0]);
        let (kind, output) = match options.task {
            Task::Embedding => {
                let (embedding, output) = Embedding::load(source, options, &floats, has_prompts)?;
                (Kind::Embedding(embedding), output)
            }
            _ if matches!(logits.name.as_str(), "sentence_embedding" | "pooler_output") => {
                bail!("its output is {}, and not logits; export it with its classification head", logits.name)
            }
            Task::Reranking => (relevance(source)?, logits),
            _ => (labels(source)?, logits),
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

    pub fn embedding(&self) -> Option<&Embedding> {
        if let Kind::Embedding(embedding) = &self.kind { Some(embedding) } else { None }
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
        let finish = |(row, item): (&[f32], &&Item)| match (&self.kind, &shape[1..], item) {
            (Kind::Embedding(embedding), [_], _) => embedding.finish(row.into()),
            (Kind::Embedding(embedding), &[length, width], Item::Text(text)) if length as usize >= text.len() => {
                let tokens = finite(&row[..text.len() * width as usize])?;
                embedding.finish(embedding.pool(tokens, width as usize, text.prompt_length)?)
            }
            (Kind::Labels { activation, .. }, [_] | [_, 1, 1], _) => activation.apply(row),
            (Kind::Relevance(activation), [] | [1], _) => activation.apply(row),
            // With two labels, they are "irrelevant" and "relevant".
            (Kind::Relevance(_), [2], _) => Ok(Activation::Softmax.apply(row)?.split_off(1)),
            _ => Err(unfit()),
        };
        values.chunks(values.len() / items.len()).zip(items).map(finish).collect()
    }
}

/// Reads the labels, and the activation that Transformers' pipelines give them.
fn labels(source: &mut Source) -> anyhow::Result<Kind> {
    let config = source.json("config.json")?;
    let by_id =
        config["id2label"].as_object().into_iter().flatten().filter_map(|(id, name)| Some((id.parse().ok()?, name)));
    let in_order = config["label_names"].as_array().into_iter().flatten().enumerate();
    let names = by_id.chain(in_order).filter_map(|(id, name)| Some((id, name.as_str()?.to_owned())));
    let activation = match config["problem_type"].as_str() {
        None | Some("single_label_classification") => Activation::Softmax,
        Some("multi_label_classification") => Activation::Sigmoid,
        Some("regression") => {
            source.note("activation", "Identity");
            Activation::Identity
        }
        Some(other) => bail!("problem_type in config.json is {other:?}, which is not supported"),
    };
    tracing::info!(?activation, "classification settings");
    Ok(Kind::Labels { names: names.collect(), activation })
}

/// Reads how a cross-encoder scores. Releases of sentence-transformers have kept that in three places.
fn relevance(source: &mut Source) -> anyhow::Result<Kind> {
    let config = source.json("config.json")?;
    let library = source.json_aside("config_sentence_transformers.json")?;
    let in_config =
        [&config["sentence_transformers"]["activation_fn"], &config["sbert_ce_default_activation_function"]];
    let in_config = in_config.into_iter().find_map(Value::as_str);
    let name = library["activation_fn"].as_str().or(in_config).unwrap_or("torch.nn.Sigmoid");
    let activation = match name.rsplit('.').next().filter(|_| name.starts_with("torch.")) {
        Some("Identity") => Activation::Identity,
        Some("Sigmoid") => Activation::Sigmoid,
        Some("Tanh") => Activation::Tanh,
        _ => bail!("its activation_fn is {name}, and only PyTorch's Identity, Sigmoid and Tanh are supported"),
    };
    // The digest implies the identity if `config.json` names it, and otherwise the sigmoid.
    let is_identity = in_config.is_some_and(|name| name.ends_with("Identity"));
    if activation != if is_identity { Activation::Identity } else { Activation::Sigmoid } {
        source.note("activation", name);
    }
    for module in source.json_aside("modules.json")?.as_array().into_iter().flatten() {
        let class = module["type"].as_str().unwrap_or_default();
        ensure!(class.ends_with(".Transformer"), "modules.json has a {class} layer, which reranking does not support");
    }
    tracing::info!(?activation, "reranking settings");
    Ok(Kind::Relevance(activation))
}

impl Activation {
    fn apply(self, logits: &[f32]) -> Result<Vec<f32>> {
        let each = |activate: fn(f32) -> f32| Ok(finite(logits)?.iter().copied().map(activate).collect());
        match self {
            Self::Identity => each(|logit| logit),
            Self::Tanh => each(f32::tanh),
            // A logit of minus infinity is allowed here, since graphs rule a label out that way.
            Self::Softmax if logits.len() > 1 => {
                let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let weights: Vec<_> = logits.iter().map(|logit| (logit - highest).exp()).collect();
                let total: f32 = finite(&weights)?.iter().sum();
                Ok(weights.into_iter().map(|weight| weight / total).collect())
            }
            Self::Sigmoid | Self::Softmax => each(|logit| 1.0 / (1.0 + (-logit).exp())),
        }
    }
}

/// Checks values before they are pooled or squashed, either of which could hide one that is not finite.
fn finite(values: &[f32]) -> Result<&[f32]> {
    // Not stopping early lets this be vectorised.
    if values.iter().fold(true, |all, value| all & value.is_finite()) { Ok(values) } else { Err(not_finite()) }
}

/// The input is blamed, since the model passed its trial run and trying again would give the same result.
fn not_finite() -> Failure {
    Failure::bad_input("the model's result is not a number: it gave NaN or an infinity for this input")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_activation_hides_a_logit_that_is_not_finite() {
        for activation in [Activation::Identity, Activation::Sigmoid, Activation::Softmax, Activation::Tanh] {
            for logits in [[0.0, f32::NAN], [0.0, f32::INFINITY], [f32::NEG_INFINITY; 2]] {
                assert!(activation.apply(&logits).is_err(), "{activation:?} of {logits:?}");
            }
        }
        assert_eq!(Activation::Softmax.apply(&[3.0, f32::NEG_INFINITY]).unwrap(), [1.0, 0.0]);
    }
}
