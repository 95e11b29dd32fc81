//! Text to tensors, with the model's own tokenizer, prompts and length limit.

mod architecture;
mod inputs;
mod prompts;
mod settings;

use anyhow::{Context, anyhow};
use serde_json::Value;
use tokenizers::{EncodeInput, Encoding, Tokenizer, TruncationDirection, TruncationParams};

use self::{
    architecture::Architecture,
    inputs::{Role, role},
    prompts::Prompts,
    settings::Settings,
};
use super::{Options, Task, footprint::Layer, source::Source};
use crate::{
    failure::{Failure, Result, require},
    memory::{Memory, Reservation},
    tensor::Signature,
};

const MAX_TEXT_BYTES: usize = 1 << 20;
/// A query has a lower limit than a text, since it is tokenized again with each of its texts.
const MAX_QUERY_BYTES: usize = 16 << 10;
/// Few texts have tokens this long on average.
const BYTES_PER_TOKEN: usize = 16;
/// Tokenizing takes up to about this much memory for each byte of text.
const TOKENIZER_BYTES: usize = 200;
/// A text up to this size is tokenized with no reservation, and so never blocks the thread of a small request.
const SHORT_TEXT_BYTES: usize = 32 << 10;

pub struct Tokens {
    ids: Vec<u32>,
    type_ids: Vec<u32>,
    /// The prompt takes up this many of the first tokens.
    pub prompt_length: usize,
}

impl Tokens {
    pub fn len(&self) -> usize {
        self.ids.len()
    }
}

/// Holds what a request may choose about its texts.
#[derive(Clone, Copy, Default)]
pub struct TextOptions<'a> {
    pub prompt_name: Option<&'a str>,
    /// A text that is paired with a query is first cut to this many tokens.
    pub max_document_tokens: Option<usize>,
}

pub struct TextEncoder {
    tokenizer: Tokenizer,
    pub prompts: Prompts,
    inputs: Vec<(Signature, Role)>,
    truncation: TruncationParams,
    /// The length is set if the graph was exported for one length only.
    fixed_length: Option<usize>,
    pad_id: u32,
    first_position: i64,
    has_type_ids: bool,
    /// The flag is true if padding leaves an item's result as it is.
    pub can_pad: bool,
    layer: Layer,
}

impl TextEncoder {
    pub fn load(source: &mut Source, inputs: &[Signature], options: &Options) -> anyhow::Result<Self> {
        let inputs =
            inputs.iter().map(|input| Ok((input.clone(), role(input)?))).collect::<anyhow::Result<Vec<_>>>()?;
        let takes = |wanted| inputs.iter().any(|(_, role)| *role == wanted);
        prefer_transformer_folder(source)?;
        let name = source.describe("tokenizer.json");
        let path = source.companion("tokenizer.json")?.with_context(|| format!("there is no {name}"))?;
        let mut tokenizer =
            Tokenizer::from_file(path).map_err(|error| anyhow!("{name} is not a tokenizer: {error}"))?;
        let settings = Settings::read(source)?;
        let architecture = Architecture(&settings.config);
        let pad_id = architecture.pad_id().or(tokenizer.get_padding().map(|padding| padding.pad_id)).unwrap_or(0);
        let fixed_length = inputs.iter().find_map(|(input, _)| usize::try_from(input.shape[1]).ok());
        let truncation = settings.apply(&mut tokenizer, source, options, fixed_length)?;
        let prompts = load_prompts(source, options, &tokenizer)?;

        let first_position = architecture.first_position() as i64;
        if first_position > 0 && takes(Role::Positions) {
            source.note("first_position", first_position);
        }
        let input_names = settings.tokenizer["model_input_names"].as_array();
        let has_type_ids = input_names.is_none_or(|names| names.iter().any(|name| name == "token_type_ids"));
        if !has_type_ids && takes(Role::TypeIds) && options.task == Task::Reranking {
            source.note("token_type_ids", false);
        }
        let reads_padding = architecture.reads_padding(options.task);
        if reads_padding {
            source.note("padding", false);
        }
        let prompt = &prompts.get(None)?.text;
        tracing::info!(max_tokens = truncation.max_length, prompt, prompts = ?prompts.names(), "text settings");
        Ok(Self {
            can_pad: takes(Role::Mask) && !reads_padding,
            layer: Layer::of(&settings.config),
            tokenizer,
            prompts,
            inputs,
            truncation,
            fixed_length,
            pad_id,
            first_position,
            has_type_ids,
        })
    }

    pub fn run_bytes(&self, tokens: usize) -> usize {
        self.layer.run_bytes(self.fixed_length.unwrap_or(tokens))
    }

    /// Tokenizes a text, or a query and a text. The prompt goes before whichever comes first.
    pub fn tokenize(&self, text: &str, query: Option<&str>, options: TextOptions, memory: &Memory) -> Result<Tokens> {
        for (what, size, limit) in
            [("text", text.len(), MAX_TEXT_BYTES), ("query", query.map_or(0, str::len), MAX_QUERY_BYTES)]
        {
            if size > limit {
                return Err(Failure::TooLarge(format!("a {what} has {size} bytes, and the limit is {limit}")));
            }
        }
        let prompt = self.prompts.get(options.prompt_name)?;
        let first = [&prompt.text, query.unwrap_or(text)].concat();
        let encoding = match query {
            None => self.encode_enough(&first, memory)?.1,
            Some(_) => {
                let text = if self.is_short(text) { text } else { self.encode_enough(text, memory)?.0 };
                let _reservation = reserve_for(text, memory)?;
                self.encode_pair(&first, text, options)?
            }
        };
        require!(!encoding.is_empty(), "the text has no tokens");
        let type_ids = if self.has_type_ids { encoding.get_type_ids().into() } else { vec![0; encoding.len()] };
        Ok(Tokens { ids: encoding.get_ids().into(), type_ids, prompt_length: prompt.tokens })
    }

    fn encode_pair(&self, query: &str, text: &str, options: TextOptions) -> Result<Encoding> {
        let Some(limit) = options.max_document_tokens else { return encode(&self.tokenizer, (query, text), true) };
        let [mut query, mut text] = [encode(&self.tokenizer, query, false)?, encode(&self.tokenizer, text, false)?];
        text.truncate(limit, 0, self.truncation.direction);
        text.set_type_ids(vec![1; text.len()]);
        query.set_overflowing(Vec::new());
        text.set_overflowing(Vec::new());
        self.tokenizer.post_process(query, Some(text), true).map_err(Failure::internal)
    }

    fn is_short(&self, text: &str) -> bool {
        text.len() < 2 * self.truncation.max_length * BYTES_PER_TOKEN
    }

    /// Returns enough of a text to fill the token limit, with its encoding. A whole book would take longer than the
    /// model, and far more memory. The part is doubled until it fills the limit and doubling it changes nothing.
    fn encode_enough<'a>(&self, text: &'a str, memory: &Memory) -> Result<(&'a str, Encoding)> {
        let limit = self.truncation.max_length;
        let mut size = if self.is_short(text) { text.len() } else { limit * BYTES_PER_TOKEN };
        let mut previous = Vec::new();
        loop {
            let part = match self.truncation.direction {
                TruncationDirection::Right => &text[..text.floor_char_boundary(size)],
                TruncationDirection::Left => &text[text.ceil_char_boundary(text.len().saturating_sub(size))..],
            };
            let _reservation = reserve_for(part, memory)?;
            let encoding = encode(&self.tokenizer, part, true)?;
            if part.len() == text.len() || (previous.len() >= limit && previous == encoding.get_ids()) {
                return Ok((part, encoding));
            }
            previous = encoding.get_ids().into();
            size *= 2;
        }
    }
}

/// Waits for the memory to tokenize a text, unless it is short.
fn reserve_for(text: &str, memory: &Memory) -> Result<Option<Reservation>> {
    let bytes = text.len() * TOKENIZER_BYTES;
    memory.check(bytes, || format!("tokenizing {} bytes of text", text.len()))?;
    Ok((text.len() > SHORT_TEXT_BYTES).then(|| memory.scratch.reserve(bytes)))
}

fn encode<'a>(tokenizer: &Tokenizer, input: impl Into<EncodeInput<'a>>, adds_special_tokens: bool) -> Result<Encoding> {
    let encoding = tokenizer.encode_fast(input, adds_special_tokens);
    encoding.map_err(|error| Failure::bad_input(format!("the text cannot be tokenized: {error}")))
}

/// Early releases of sentence-transformers kept the tokenizer and its settings in a folder that `modules.json` names.
fn prefer_transformer_folder(source: &mut Source) -> anyhow::Result<()> {
    let first = &source.json_aside("modules.json")?[0];
    let is_transformer = first["type"].as_str().is_some_and(|kind| kind.ends_with(".Transformer"));
    if let Some(folder) = first["path"].as_str().filter(|folder| is_transformer && !folder.is_empty()) {
        source.prefer(folder);
    }
    Ok(())
}

fn load_prompts(source: &mut Source, options: &Options, tokenizer: &Tokenizer) -> anyhow::Result<Prompts> {
    let config = match options.task {
        // Transformers classifies texts, and it knows of no prompts.
        Task::TextClassification => Value::Null,
        _ => source.json_aside("config_sentence_transformers.json")?,
    };
    let added = tokenizer.get_added_tokens_decoder();
    let prompts = Prompts::new(&config, options, |prompt| {
        let encoding = encode(tokenizer, prompt, true)?;
        let last = encoding.get_ids().last().and_then(|id| added.get(id));
        Ok(encoding.len() - usize::from(last.is_some_and(|token| token.special)))
    })?;
    let default = &prompts.get(None)?.text;
    if !default.is_empty() {
        // A `Debug` form of text follows the compiler's Unicode tables, and one of bytes does not.
        source.note("prompt", default.as_bytes());
    }
    Ok(prompts)
}
