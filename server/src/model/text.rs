//! Text to tensors, with the model's own tokenizer and length limit.

use anyhow::{Context, anyhow, bail};
use ort::value::DynValue;
use tokenizers::{Encoding, Tokenizer, TruncationParams};

use super::{Item, source::Source};
use crate::{
    failure::{Failure, Result, require},
    tensor::{DataType, Signature},
};

const MAX_TEXT_BYTES: usize = 1 << 20;
/// A query has a lower limit than a text, since it is tokenized again with each of its texts.
const MAX_QUERY_BYTES: usize = 16 << 10;
const DEFAULT_MAX_TOKENS: u64 = 512;
/// Transformers writes a huge number where a tokenizer has no limit.
const NO_LIMIT: u64 = 1 << 24;
/// Few texts have tokens this long on average.
const BYTES_PER_TOKEN: usize = 16;

pub struct Tokens {
    ids: Vec<u32>,
    type_ids: Vec<u32>,
}

impl Tokens {
    pub fn len(&self) -> usize {
        self.ids.len()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Ids,
    Mask,
    TypeIds,
    Positions,
}

pub struct TextEncoder {
    tokenizer: Tokenizer,
    inputs: Vec<(Signature, Role)>,
    max_tokens: usize,
    /// The length is set if the graph was exported for one length only.
    fixed_length: Option<usize>,
    pad_id: u32,
    lowercase: bool,
}

impl TextEncoder {
    pub fn load(source: &mut Source, inputs: &[Signature], max_length: Option<u32>) -> anyhow::Result<Self> {
        let inputs =
            inputs.iter().map(|input| Ok((input.clone(), role(input)?))).collect::<anyhow::Result<Vec<_>>>()?;
        let name = source.describe("tokenizer.json");
        let path = source.companion("tokenizer.json")?.with_context(|| format!("there is no {name}"))?;
        let mut tokenizer =
            Tokenizer::from_file(path).map_err(|error| anyhow!("{name} is not a tokenizer: {error}"))?;
        let sentence = source.json("sentence_bert_config.json")?;
        let settings = source.json("tokenizer_config.json")?;
        let config = source.json("config.json")?;

        // The limit is chosen as in sentence-transformers and Transformers. tokenizer.json says only
        // how it was last called.
        let limit = |value: &serde_json::Value| value.as_u64().filter(|limit| (8..NO_LIMIT).contains(limit));
        let ceiling =
            [&settings["model_max_length"], &config["max_position_embeddings"]].into_iter().filter_map(limit).min();
        let saved = tokenizer.get_truncation().map(|truncation| truncation.max_length as u64);
        if let Some((asked, ceiling)) = max_length.zip(ceiling).filter(|(asked, ceiling)| u64::from(*asked) > *ceiling)
        {
            bail!("--max-length {asked} is above the model's limit of {ceiling}");
        }
        let max_tokens = max_length.map(u64::from).or(limit(&sentence["max_seq_length"])).or(ceiling).or(saved);
        let fixed_length = inputs.iter().find_map(|(input, _)| usize::try_from(input.shape[1]).ok());
        let max_tokens = (max_tokens.unwrap_or(DEFAULT_MAX_TOKENS) as usize).min(fixed_length.unwrap_or(usize::MAX));

        let pad_id = config["pad_token_id"]
            .as_u64()
            .map(|id| id as u32)
            .or(tokenizer.get_padding().map(|padding| padding.pad_id));
        let truncation = TruncationParams { max_length: max_tokens, ..TruncationParams::default() };
        tokenizer.with_padding(None).with_truncation(Some(truncation)).map_err(|error| anyhow!("{name}: {error}"))?;
        Ok(Self {
            tokenizer,
            inputs,
            max_tokens,
            fixed_length,
            pad_id: pad_id.unwrap_or(0),
            lowercase: sentence["do_lower_case"] == true,
        })
    }

    pub fn has_mask(&self) -> bool {
        self.inputs.iter().any(|(_, role)| *role == Role::Mask)
    }

    pub fn tokenize(&self, text: &str, query: Option<&str>) -> Result<Tokens> {
        for (what, size, limit) in
            [("text", text.len(), MAX_TEXT_BYTES), ("query", query.map_or(0, str::len), MAX_QUERY_BYTES)]
        {
            if size > limit {
                return Err(Failure::TooLarge(format!("a {what} has {size} bytes, and the limit is {limit}")));
            }
        }
        let lowered = self.lowercase.then(|| text.to_lowercase());
        let text = self.enough_of(lowered.as_deref().unwrap_or(text));
        let encoding = match query {
            Some(query) => self.tokenizer.encode_fast((query, text), true),
            None => self.tokenizer.encode_fast(text, true),
        };
        let encoding: Encoding =
            encoding.map_err(|error| Failure::bad_input(format!("the text cannot be tokenized: {error}")))?;
        require!(!encoding.is_empty(), "the text has no tokens");
        Ok(Tokens { ids: encoding.get_ids().into(), type_ids: encoding.get_type_ids().into() })
    }

    /// Returns enough of a text to fill the token limit. Tokenizing a book in order to keep its first page would take
    /// longer than the model.
    fn enough_of<'a>(&self, text: &'a str) -> &'a str {
        let budget = self.max_tokens * BYTES_PER_TOKEN;
        if text.len() < 2 * budget {
            return text;
        }
        let start = &text[..text.floor_char_boundary(budget)];
        let fills_the_limit =
            self.tokenizer.encode_fast(start, true).is_ok_and(|encoding| encoding.len() >= self.max_tokens);
        // Twice as much is kept, so that the word that the cut splits is far past the limit.
        if fills_the_limit { &text[..text.floor_char_boundary(2 * budget)] } else { text }
    }

    /// Builds the input tensors for a batch, padded on the right to the longest item or to the graph's fixed length.
    pub fn batch(&self, items: &[&Item]) -> Result<Vec<(&str, DynValue)>> {
        let length = self.fixed_length.or(items.iter().map(|item| item.length()).max()).unwrap_or(0);
        let tensor = |input: &Signature, role: Role| {
            let mut values = vec![if role == Role::Ids { i64::from(self.pad_id) } else { 0 }; items.len() * length];
            for (row, item) in values.chunks_mut(length).zip(items) {
                let Item::Text(tokens) = item else { continue };
                for (index, value) in row[..tokens.len()].iter_mut().enumerate() {
                    *value = match role {
                        Role::Ids => tokens.ids[index].into(),
                        Role::TypeIds => tokens.type_ids[index].into(),
                        Role::Mask => 1,
                        Role::Positions => index as i64,
                    };
                }
            }
            let shape = [items.len(), length];
            match input.datatype {
                DataType::Int32 => {
                    let values: Vec<_> = values.into_iter().map(|value| value as i32).collect();
                    ort::value::Tensor::from_array((shape, values)).map(|tensor| tensor.into_dyn())
                }
                _ => ort::value::Tensor::from_array((shape, values)).map(|tensor| tensor.into_dyn()),
            }
        };
        self.inputs
            .iter()
            .map(|(input, role)| Ok((input.name.as_str(), tensor(input, *role).map_err(Failure::internal)?)))
            .collect()
    }
}

fn role(input: &Signature) -> anyhow::Result<Role> {
    let is_token_matrix = matches!(input.datatype, DataType::Int64 | DataType::Int32) && input.shape.len() == 2;
    match input.name.as_str() {
        "input_ids" if is_token_matrix => Ok(Role::Ids),
        "attention_mask" | "input_mask" if is_token_matrix => Ok(Role::Mask),
        "token_type_ids" | "segment_ids" if is_token_matrix => Ok(Role::TypeIds),
        "position_ids" if is_token_matrix => Ok(Role::Positions),
        name => bail!("its input {name:?}, {} {:?}, is not one that a tokenizer makes", input.datatype, input.shape),
    }
}
