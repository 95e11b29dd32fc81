//! The flags that say which model to run, and how. `serve` and `batch` share them.

use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, ValueEnum};

use super::{head::Pooling, source};
use crate::{memory::parse_size, storage::Access};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Task {
    /// A vector for each text
    Embedding,
    /// A label and its score for each text
    #[value(alias = "classification")]
    TextClassification,
    /// A score for each pair of a query and a text
    #[value(alias = "rerank")]
    Reranking,
    /// A label and its score for each JPEG or PNG
    ImageClassification,
    /// The model's own inputs and outputs
    #[value(alias = "raw")]
    Tensors,
}

impl Task {
    pub fn takes_text(self) -> bool {
        !matches!(self, Self::ImageClassification | Self::Tensors)
    }
}

impl std::fmt::Display for Task {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Precision {
    /// Run the graph as it is
    Fp32,
    /// Quantise a transformer's fp32 graph as it loads, for speed
    Int8,
}

#[derive(Args, Clone)]
#[group(id = "model options")]
#[command(next_help_heading = "Model")]
pub struct Options {
    /// hf://owner/name[@revision], s3://bucket/folder, gs://bucket/folder, az://container/folder, https://host/folder, a folder, or an .onnx file
    #[arg(long)]
    pub model: String,
    /// The ONNX file within the model's folder [default: onnx/model.onnx, or model.onnx]
    #[arg(long)]
    pub(super) file: Option<String>,
    #[arg(long, value_enum, ignore_case = true, default_value = "tensors")]
    pub task: Task,
    #[arg(long, value_enum, ignore_case = true, default_value = "fp32")]
    pub precision: Precision,
    /// With int8, refuse to run if the agreement with fp32 is below this
    #[arg(long, env = "GLEANER_MIN_AGREEMENT", value_name = "SHARE", default_value_t = 0.99, value_parser = share)]
    pub(super) min_agreement: f64,
    /// Cut texts to this many tokens [default: the model's own limit]
    #[arg(long, value_parser = clap::value_parser!(u32).range(8..))]
    pub max_length: Option<u32>,
    /// The prompt to put before each text, unless a request names another [default: the model's own, if it has one]
    #[arg(long, value_name = "NAME")]
    pub prompt_name: Option<String>,
    /// Add a prompt to those in the model's files, as in --prompt 'query=query: '; may be repeated
    #[arg(long = "prompt", value_name = "NAME=TEXT", value_parser = named_prompt)]
    pub prompts: Vec<(String, String)>,
    /// How to pool an embedding, where the model's files do not say [default: mean]
    #[arg(long, value_enum, ignore_case = true)]
    pub(super) pooling: Option<Pooling>,
    /// Let requests shorten embeddings with `dimensions`, where the model's files do not say that it was trained so
    #[arg(long)]
    pub(super) matryoshka: bool,
    /// The memory to stay within, such as 1Gi [default: the cgroup's limit, which also applies if it is lower]
    #[arg(long, env = "GLEANER_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    memory: Option<usize>,
    /// The address of the model's store, or of a Hugging Face mirror
    #[arg(long, env = "GLEANER_MODEL_ENDPOINT")]
    model_endpoint: Option<String>,
    /// Where downloads are kept [default: ~/.cache/gleaner/downloads]
    #[arg(long, env = "GLEANER_MODEL_CACHE")]
    cache: Option<PathBuf>,
}

fn named_prompt(text: &str) -> anyhow::Result<(String, String)> {
    let parts = text.split_once('=').filter(|(name, _)| !name.is_empty());
    let (name, prompt) = parts.context("write it as NAME=TEXT; to choose a prompt, use --prompt-name")?;
    Ok((name.into(), prompt.into()))
}

fn share(text: &str) -> anyhow::Result<f64> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).context("write a number from 0 to 1")
}

impl Options {
    pub fn cache(&self) -> PathBuf {
        let user_cache = || {
            std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")))
        };
        self.cache.clone().unwrap_or_else(|| user_cache().unwrap_or_else(std::env::temp_dir).join("gleaner/downloads"))
    }

    pub(super) fn access(&self) -> Access<'_> {
        Access { purpose: "MODEL", endpoint: self.model_endpoint.as_deref() }
    }

    /// Asks the hub which commit the model's revision is at.
    pub fn commit(&self) -> anyhow::Result<String> {
        source::commit(&self.model, self.file.as_deref(), self.access())
            .with_context(|| format!("cannot tell the commit of {}", self.model))
    }

    /// Returns these options with a commit, if one is given, in place of the hub revision.
    pub fn at(&self, commit: Option<&str>) -> Self {
        let repository = self.model.split('@').next().unwrap_or_default();
        let model = commit.map_or(self.model.clone(), |commit| format!("{repository}@{commit}"));
        Self { model, ..self.clone() }
    }

    pub fn memory(&self) -> Option<usize> {
        self.memory.filter(|bytes| *bytes < usize::MAX)
    }

    /// Refuses flags that would do nothing for the task.
    pub(super) fn check(&self) -> anyhow::Result<()> {
        let is_embedding = self.task == Task::Embedding;
        let takes_text = self.task.takes_text();
        let unused = [
            ("pooling", self.pooling.is_some() && !is_embedding),
            ("matryoshka", self.matryoshka && !is_embedding),
            ("prompt", !self.prompts.is_empty() && !takes_text),
            ("prompt-name", self.prompt_name.is_some() && !takes_text),
        ];
        anyhow::ensure!(
            self.precision == Precision::Fp32 || self.task != Task::Tensors,
            "--precision int8 does not apply to --task tensors, which has no sample inputs to check its results on"
        );
        for (flag, is_unused) in unused {
            anyhow::ensure!(!is_unused, "--{flag} does not apply to --task {}", self.task);
        }
        Ok(())
    }
}
