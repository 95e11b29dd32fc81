//! A model and its task: how an input becomes tensors, and tensors become a result.

mod head;
mod image;
mod resize;
mod source;
mod text;

use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use clap::{Args, ValueEnum};
pub use source::hex;

use self::{head::Head, image::ImageEncoder, source::Source, text::TextEncoder};
use crate::{
    failure::{Failure, Result},
    runtime::{self, Runtime, Session},
    storage::Access,
    tensor::{Signature, Tensor},
};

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

impl std::fmt::Display for Task {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

#[derive(Args, Clone)]
#[group(id = "model options")]
#[command(next_help_heading = "Model")]
pub struct Options {
    /// hf://owner/name[@revision], s3://bucket/folder, https://host/folder, a folder, or an .onnx file
    #[arg(long)]
    pub model: String,
    /// The ONNX file within the model's folder [default: onnx/model.onnx, or model.onnx]
    #[arg(long)]
    file: Option<String>,
    #[arg(long, value_enum, ignore_case = true, default_value = "tensors")]
    pub task: Task,
    /// Cut texts to this many tokens [default: the model's own limit]
    #[arg(long, value_parser = clap::value_parser!(u32).range(8..))]
    pub max_length: Option<u32>,
    /// An S3-compatible server, or a Hugging Face mirror
    #[arg(long, env = "GLEANER_MODEL_ENDPOINT")]
    model_endpoint: Option<String>,
    /// Where downloads are kept [default: ~/.cache/gleaner/downloads]
    #[arg(long, env = "GLEANER_MODEL_CACHE")]
    cache: Option<PathBuf>,
}

impl Options {
    pub fn cache(&self) -> PathBuf {
        let user_cache = || {
            std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")))
        };
        self.cache.clone().unwrap_or_else(|| user_cache().unwrap_or_else(std::env::temp_dir).join("gleaner/downloads"))
    }
}

/// An item is one unit of work.
pub enum Item {
    Text(text::Tokens),
    /// An image is still encoded. The instances decode it, so that the work is spread and accounted for.
    Image(Bytes),
    /// Raw tensors are a whole request. Nothing says that its rows are independent, so it is never batched.
    Tensors {
        inputs: Vec<Tensor>,
        outputs: Vec<Signature>,
    },
}

impl Item {
    /// Returns the length that an item's cost grows with.
    pub fn length(&self) -> usize {
        match self {
            Self::Text(tokens) => tokens.len(),
            Self::Image(_) => image::LENGTH,
            Self::Tensors { inputs, .. } => inputs.iter().map(Tensor::len).sum::<usize>().max(1),
        }
    }
}

#[derive(Debug, Default)]
pub struct Answer {
    /// The values are an embedding, or a score for each label.
    pub values: Vec<f32>,
    pub tensors: Vec<Tensor>,
}

enum Encoder {
    Text(Box<TextEncoder>),
    Image(ImageEncoder),
}

pub struct Model {
    pub task: Task,
    pub inputs: Vec<Signature>,
    pub outputs: Vec<Signature>,
    /// A model that takes raw tensors has no pipeline.
    pipeline: Option<(Encoder, Head)>,
    runtime: Runtime,
    source: Source,
}

impl Model {
    /// Loads a model, and returns it with its first session. A trial run proves that the model fits its task.
    pub fn load(options: &Options, threads: usize) -> anyhow::Result<(Self, Session)> {
        let runtime = Runtime::load()?;
        let access = Access { purpose: "MODEL", endpoint: options.model_endpoint.as_deref() };
        let mut source = Source::open(&options.model, options.file.as_deref(), access, &options.cache())?;
        let session = open(&runtime, &source, threads)?;
        let task = options.task;
        let inputs = session.inputs()?;
        let outputs = session.outputs();
        ensure!(!outputs.is_empty(), "{} has no output that is a tensor", source.describe_model());

        let unfit = format!("{} cannot be used with --task {task}", source.describe_model());
        let encoder = match task {
            Task::Tensors => Ok(None),
            Task::ImageClassification => {
                ImageEncoder::load(&mut source, &inputs).map(|encoder| Some(Encoder::Image(encoder)))
            }
            _ => TextEncoder::load(&mut source, &inputs, options.max_length)
                .map(|encoder| Some(Encoder::Text(encoder.into()))),
        };
        let pipeline = encoder.and_then(|encoder| {
            encoder.map(|encoder| Ok((encoder, Head::load(&mut source, task, &outputs)?))).transpose()
        });
        let model = Self { task, inputs, outputs, pipeline: pipeline.context(unfit.clone())?, runtime, source };
        if let Some(sample) = model.sample(1) {
            model.run(&session, &[&sample]).context(unfit)?;
        }
        Ok((model, session))
    }

    pub fn open_session(&self, threads: usize) -> anyhow::Result<Session> {
        open(&self.runtime, &self.source, threads)
    }

    pub fn fingerprint(&self) -> anyhow::Result<String> {
        self.source.fingerprint()
    }

    /// Returns the most items that can run together.
    pub fn max_rows(&self) -> usize {
        let has_free_rows = self.inputs.iter().all(|input| input.shape.first().is_some_and(|rows| *rows < 0));
        if self.pipeline.is_some() && has_free_rows { usize::MAX } else { 1 }
    }

    /// Returns true if padding leaves an item's result as it is.
    pub fn can_pad(&self) -> bool {
        matches!(&self.pipeline, Some((Encoder::Text(encoder), _)) if encoder.has_mask())
    }

    /// Returns a made-up item of about this many words, to time the model before any real one comes.
    pub fn sample(&self, words: usize) -> Option<Item> {
        match &self.pipeline.as_ref()?.0 {
            Encoder::Text(_) => self.text(&"the ".repeat(words), (self.task == Task::Reranking).then_some("the")).ok(),
            Encoder::Image(_) => image::sample().map(Item::Image),
        }
    }

    /// Tokenizes a text into an item. `query` is given only for reranking.
    pub fn text(&self, text: &str, query: Option<&str>) -> Result<Item> {
        match &self.pipeline {
            Some((Encoder::Text(encoder), _)) => encoder.tokenize(text, query).map(Item::Text),
            _ => Err(Failure::bad_input(format!("this model's task is {}, which takes no text", self.task))),
        }
    }

    pub fn image(&self, encoded: Bytes) -> Result<Item> {
        image::check(&encoded).map(|()| Item::Image(encoded))
    }

    /// Returns the best label and its score.
    pub fn top_label(&self, scores: &[f32]) -> (String, f32) {
        let (index, score) =
            scores.iter().copied().enumerate().rev().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
        let label = self.pipeline.as_ref().and_then(|(_, head)| head.label(index));
        (label.map_or_else(|| format!("LABEL_{index}"), Into::into), score)
    }

    /// Returns one answer for each item, or a failure that any one of them may have caused.
    pub fn run(&self, session: &Session, items: &[&Item]) -> Result<Vec<Answer>> {
        let Some((encoder, head)) = &self.pipeline else {
            return items.iter().map(|item| run_tensors(session, item)).collect();
        };
        let inputs = match encoder {
            Encoder::Text(encoder) => encoder.batch(items)?,
            Encoder::Image(encoder) => encoder.batch(items)?,
        };
        let output = session.run(&inputs, &[head.output()]).map_err(Failure::internal)?;
        let rows = head.finish(&output[0], items)?;
        Ok(rows.into_iter().map(|values| Answer { values, tensors: Vec::new() }).collect())
    }
}

fn open(runtime: &Runtime, source: &Source, threads: usize) -> anyhow::Result<Session> {
    runtime
        .open(source.model_path(), threads)
        .map_err(|error| anyhow!("{} is not a model that ONNX Runtime can load: {error}", source.describe_model()))
}

fn run_tensors(session: &Session, item: &Item) -> Result<Answer> {
    let Item::Tensors { inputs, outputs } = item else {
        return Err(Failure::bad_input("this model takes only tensors"));
    };
    let values =
        inputs.iter().map(|input| Ok((input.name.as_str(), runtime::to_value(input)?))).collect::<Result<Vec<_>>>()?;
    let names: Vec<_> = outputs.iter().map(|output| output.name.as_str()).collect();
    // The model loaded, so what it refuses is these values: an index out of range, or sizes that disagree.
    let results = session
        .run(&values, &names)
        .map_err(|error| Failure::bad_input(format!("the model refused the inputs: {error}")))?;
    let tensors = outputs.iter().zip(&results).map(|(signature, value)| runtime::from_value(signature, value));
    Ok(Answer { values: Vec::new(), tensors: tensors.collect::<Result<_>>()? })
}
