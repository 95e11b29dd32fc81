//! A model and its task: how an input becomes tensors, and tensors become a result.

mod footprint;
mod head;
mod image;
mod int8;
mod onnx;
mod options;
mod source;
mod text;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
pub use options::{Options, Precision, Task};
use ort::value::DynValue;
pub use source::hex;
pub use text::TextOptions;

use self::{head::Head, image::ImageEncoder, int8::Quantised, source::Source, text::TextEncoder};
use crate::{
    failure::{Failure, Result},
    memory::Memory,
    runtime::{self, Runtime, Session},
    tensor::{Signature, Tensor},
};

/// An item is one unit of work.
pub enum Item {
    Text(text::Tokens),
    /// An image is still encoded. The instances decode it, so that the work is spread and accounted for.
    Image {
        encoded: Bytes,
        decoding_bytes: usize,
    },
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
            Self::Image { .. } => image::LENGTH,
            Self::Tensors { inputs, .. } => inputs.iter().map(Tensor::len).sum::<usize>().max(1),
        }
    }

    /// Returns the memory that an item holds while it waits.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Text(tokens) => 2 * size_of::<u32>() * tokens.len(),
            Self::Image { encoded, .. } => encoded.len(),
            Self::Tensors { inputs, .. } => inputs.iter().map(|input| input.data.len()).sum(),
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
    /// Each answer has this many values, unless the model takes raw tensors.
    pub width: usize,
    pub memory: Memory,
    /// This is set if the model was quantised as it loaded.
    pub quantised: Option<Quantised>,
    /// The flag is true if the model was quantised, here or before. Its scales may then span a batch, and even if they
    /// do not, rounding magnifies the last bits that padding changes.
    rounds_activations: bool,
    /// A model that takes raw tensors has no pipeline.
    pipeline: Option<(Encoder, Head)>,
    runtime: Runtime,
    source: Source,
}

impl Model {
    /// Loads a model, and returns it with its first session. A trial run proves that the model fits its task.
    pub fn load(options: &Options, threads: usize) -> anyhow::Result<(Self, Session)> {
        options.check()?;
        let runtime = Runtime::load()?;
        let mut source = Source::open(&options.model, options.file.as_deref(), options.access(), &options.cache())?;
        let rounds_activations = int8::comes_quantised(source.model_path());
        let mut session = open(&runtime, &source, threads)?;
        let task = options.task;
        let inputs = session.inputs()?;
        let outputs = session.outputs();
        ensure!(!outputs.is_empty(), "{} has no output that is a tensor", source.describe_model());

        let unfit = format!("{} cannot be used with --task {task}", source.describe_model());
        let pipeline = pipeline(&mut source, options, &inputs, &outputs).context(unfit.clone())?;
        let mut model = Self {
            task,
            inputs,
            outputs,
            width: 0,
            memory: Memory::uncapped(),
            quantised: None,
            rounds_activations,
            pipeline,
            runtime,
            source,
        };
        if let Some(sample) = model.sample(1) {
            model.width = model.run(&session, &[&sample]).context(unfit)?[0].values.len();
        }
        if options.precision == Precision::Int8 {
            let unfit = format!("{} cannot be used with --precision int8", model.source.describe_model());
            let (quantised, its_session) = int8::quantise(&model, session, options).context(unfit)?;
            session = its_session;
            model.quantised = Some(quantised);
            model.rounds_activations = true;
            model.source.note("precision", int8::SCHEME);
        }
        model.memory = Memory::remaining(options.memory(), task == Task::ImageClassification)?;
        tracing::info!("loaded {}", model.source.describe_model());
        Ok((model, session))
    }

    /// Returns true if the memory cap has room to load another session beside the present one.
    pub fn has_room_for_session(&self) -> bool {
        !self.memory.is_capped || self.loading_bytes() <= self.memory.budget.scratch
    }

    pub fn open_session(&self, threads: usize) -> anyhow::Result<Session> {
        let _reservation = self.memory.is_capped.then(|| self.memory.scratch.reserve(self.loading_bytes()));
        match &self.quantised {
            Some(quantised) => Ok(self.runtime.open(&quantised.graph.path(), threads)?),
            None => open(&self.runtime, &self.source, threads),
        }
    }

    /// ONNX Runtime holds the file's weights and its own packed copy while it loads.
    fn loading_bytes(&self) -> usize {
        2 * self.source.weight_bytes
    }

    /// Returns an estimate of the memory that running an item of this length takes.
    pub fn run_bytes(&self, length: usize) -> usize {
        match &self.pipeline {
            Some((Encoder::Text(encoder), _)) => encoder.run_bytes(length),
            Some((Encoder::Image(encoder), _)) => encoder.run_bytes(),
            None => footprint::tensors_run_bytes(length),
        }
    }

    /// Returns a digest of the model's files and settings, which changes when its results do.
    pub fn fingerprint(&self) -> anyhow::Result<String> {
        self.source.fingerprint()
    }

    /// Returns the most items that can run together.
    pub fn max_rows(&self) -> usize {
        let has_free_rows = self.inputs.iter().all(|input| input.shape.first().is_some_and(|rows| *rows < 0));
        if self.pipeline.is_some() && has_free_rows && !self.rounds_activations { usize::MAX } else { 1 }
    }

    /// Returns true if padding leaves an item's result as it is.
    pub fn can_pad(&self) -> bool {
        matches!(&self.pipeline, Some((Encoder::Text(encoder), _)) if encoder.can_pad)
    }

    /// Returns a made-up item of about this many words, to time the model before any real one comes.
    pub fn sample(&self, words: usize) -> Option<Item> {
        match &self.pipeline.as_ref()?.0 {
            Encoder::Text(_) => self.text(&"the ".repeat(words), (self.task == Task::Reranking).then_some("the")).ok(),
            Encoder::Image(_) => self.image(image::sample()?).ok(),
        }
    }

    /// Tokenizes a text into an item. `query` is given only for reranking.
    pub fn text(&self, text: &str, query: Option<&str>) -> Result<Item> {
        self.text_with(text, query, TextOptions::default())
    }

    pub fn text_with(&self, text: &str, query: Option<&str>, options: TextOptions) -> Result<Item> {
        let Some((Encoder::Text(encoder), _)) = &self.pipeline else {
            return Err(Failure::bad_input(format!("this model's task is {}, which takes no text", self.task)));
        };
        let tokens = encoder.tokenize(text, query, options, &self.memory)?;
        self.memory.check(encoder.run_bytes(tokens.len()), || format!("a text of {} tokens", tokens.len()))?;
        Ok(Item::Text(tokens))
    }

    pub fn image(&self, encoded: Bytes) -> Result<Item> {
        let decoding_bytes = image::decoding_bytes(&encoded)?;
        self.memory.check(decoding_bytes, || "decoding the image".into())?;
        Ok(Item::Image { encoded, decoding_bytes })
    }

    /// Fails unless the model's embeddings may be cut to this many dimensions.
    pub fn check_dimensions(&self, dimensions: usize) -> Result<()> {
        let embedding = self.pipeline.as_ref().and_then(|(_, head)| head.embedding());
        embedding
            .ok_or_else(|| Failure::bad_input("only embeddings have dimensions"))?
            .check_dimensions(dimensions, self.width)
    }

    /// Cuts an embedding to dimensions that [`Self::check_dimensions`] has allowed.
    pub fn shorten(&self, values: &mut Vec<f32>, dimensions: usize) {
        if let Some(embedding) = self.pipeline.as_ref().and_then(|(_, head)| head.embedding()) {
            embedding.shorten(values, dimensions);
        }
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
        let Some((_, head)) = &self.pipeline else {
            return items.iter().map(|item| run_tensors(session, item)).collect();
        };
        let output = session.run(&self.encode(items)?, &[head.output()]).map_err(Failure::internal)?;
        let rows = head.finish(&output[0], items)?;
        Ok(rows.into_iter().map(|values| Answer { values, tensors: Vec::new() }).collect())
    }

    /// Returns the graph's inputs for a batch of texts or images.
    fn encode(&self, items: &[&Item]) -> Result<Vec<(&str, DynValue)>> {
        match &self.pipeline {
            Some((Encoder::Text(encoder), _)) => encoder.batch(items),
            Some((Encoder::Image(encoder), _)) => encoder.batch(items, &self.memory),
            None => Err(Failure::bad_input("this model takes only tensors")),
        }
    }
}

fn pipeline(
    source: &mut Source,
    options: &Options,
    inputs: &[Signature],
    outputs: &[Signature],
) -> anyhow::Result<Option<(Encoder, Head)>> {
    let encoder = match options.task {
        Task::Tensors => return Ok(None),
        Task::ImageClassification => Encoder::Image(ImageEncoder::load(source, inputs)?),
        _ => Encoder::Text(TextEncoder::load(source, inputs, options)?.into()),
    };
    let has_prompts = matches!(&encoder, Encoder::Text(encoder) if !encoder.prompts.are_all_empty());
    Ok(Some((encoder, Head::load(source, options, outputs, has_prompts)?)))
}

fn open(runtime: &Runtime, source: &Source, threads: usize) -> anyhow::Result<Session> {
    source.check_unchanged()?;
    let session = runtime
        .open(source.model_path(), threads)
        .map_err(|error| anyhow!("{} is not a model that ONNX Runtime can load: {error}", source.describe_model()))?;
    source.check_unchanged().map(|()| session)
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
