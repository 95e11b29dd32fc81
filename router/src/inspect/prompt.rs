//! Reads a generation's JSON for whether it streams, and for the conversation that it belongs to.
//!
//! A conversation is known by its opening, which every later turn repeats: all up to the end of the user's first
//! message. The system prompt alone would put every conversation of an application on one replica.

use std::fmt;

use gleaner_policy::fleet::balance::{Affinity, Key, Request, Work};
use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

/// In a prompt that the client has put through a common chat template, one of these starts the first answer.
const ANSWER_MARKERS: [&str; 7] = [
    "<|im_start|>assistant",
    "<|start_header_id|>assistant",
    "<|start|>assistant",
    "<|assistant|>",
    "<start_of_turn>model",
    "[/INST]",
    r"\nAssistant:",
];

/// Values stay unparsed, so that none is copied and none can have the wrong type.
type Field<'a> = Option<&'a RawValue>;

/// Each API's name for a thing has its own field, since serde refuses a body that has two aliases of one.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Body<'a> {
    model: Field<'a>,
    stream: Field<'a>,
    prompt_cache_key: Field<'a>,
    system: Field<'a>,
    instructions: Field<'a>,
    messages: Field<'a>,
    /// The Responses API has its messages here, or a user's first message alone.
    input: Field<'a>,
    prompt: Field<'a>,
    text_input: Field<'a>,
    text: Field<'a>,
    inputs: Field<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Message<'a> {
    role: Field<'a>,
    content: Field<'a>,
}

pub fn read(bytes: &[u8], always_streams: bool) -> Request {
    let body: Body = serde_json::from_slice(bytes).unwrap_or_default();
    let is_streamed = always_streams || text(body.stream) == "true";
    let work = Work::Generation { prompt_bytes: bytes.len(), is_streamed };
    Request { work, affinity: conversation(&body).map(Affinity::Prefix) }
}

fn conversation(body: &Body) -> Option<Key> {
    let model = Key::of(text(body.model));
    if let Some(key) = body.prompt_cache_key {
        return Some(model.and(key.get()));
    }
    let key = model.and(text(body.system.or(body.instructions)));
    match body.messages.or(body.input).map(RawValue::get) {
        Some(message) if message.starts_with('"') => Some(key.and(message)),
        Some(messages) => serde_json::Deserializer::from_str(messages).deserialize_seq(Opening(key)).ok()?,
        None => {
            let prompt = body.prompt.or(body.text_input).or(body.text).or(body.inputs)?.get();
            let end = ANSWER_MARKERS.iter().filter_map(|marker| prompt.find(marker)).min()?;
            Some(key.and(&prompt[..end]))
        }
    }
}

fn text(field: Field<'_>) -> &str {
    field.map_or("", RawValue::get)
}

/// Adds messages to a key, up to and including the user's first.
struct Opening(Key);

impl<'de> Visitor<'de> for Opening {
    type Value = Option<Key>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of messages")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut messages: A) -> Result<Option<Key>, A::Error> {
        let mut key = self.0;
        while let Some(message) = messages.next_element::<Message>()? {
            key = key.and(text(message.content));
            if text(message.role) == r#""user""# {
                while messages.next_element::<IgnoredAny>()?.is_some() {}
                return Ok(Some(key));
            }
        }
        Ok(None)
    }
}
