//! Reads the parameters of Triton's sequence extension from an inference, as JSON or as a protocol buffer.

use gleaner_policy::fleet::balance::Key;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::grpc::PREFIX_BYTES;

/// An inference with this belongs to a sequence, whose state one replica holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sequence {
    pub key: Key,
    pub is_start: bool,
    pub is_end: bool,
}

impl Sequence {
    /// The same sequence has the same key over HTTP and gRPC. An ID of zero, or an empty one, means no sequence.
    fn new(model: &[u8], id: &[u8], is_start: bool, is_end: bool) -> Option<Self> {
        (!matches!(id, b"" | b"0")).then(|| Self { key: Key::of(model).and(id), is_start, is_end })
    }
}

#[derive(Deserialize)]
struct Inference<'a> {
    #[serde(borrow)]
    parameters: Parameters<'a>,
}

#[derive(Deserialize)]
struct Parameters<'a> {
    #[serde(borrow)]
    sequence_id: &'a RawValue,
    #[serde(default)]
    sequence_start: bool,
    #[serde(default)]
    sequence_end: bool,
}

pub fn in_json(model: &str, body: &[u8]) -> Option<Sequence> {
    // Most inferences are in no sequence, and a search costs far less than parsing.
    memchr::memmem::find(body, br#""sequence_id""#)?;
    // Binary tensors may follow the JSON.
    let found = Inference::deserialize(&mut serde_json::Deserializer::from_slice(body)).ok()?.parameters;
    let raw = found.sequence_id.get();
    let text = serde_json::from_str::<Option<String>>(raw).map(Option::unwrap_or_default);
    Sequence::new(model.as_bytes(), text.as_deref().unwrap_or(raw).as_bytes(), found.sequence_start, found.sequence_end)
}

/// Reads the start of an uncompressed `ModelInferRequest`. A generated decoder would need the whole message.
pub fn in_message(start: &[u8]) -> Option<Sequence> {
    const MODEL_NAME: u64 = 1;
    const PARAMETERS: u64 = 4;
    let ([0, length @ ..], rest) = start.split_first_chunk::<PREFIX_BYTES>()? else { return None };
    let message = &rest[..rest.len().min(u32::from_be_bytes(*length) as usize)];
    // A map's entry has its key in field 1 and its value in field 2. An `InferParameter` has only one field set.
    let parameter = |name: &[u8]| {
        let mut entries = delimited(message, PARAMETERS);
        let entry = entries.find(|entry| delimited(entry, 1).next() == Some(name))?;
        Some(Fields(delimited(entry, 2).next()?).next()?.1)
    };
    let id = match parameter(b"sequence_id")? {
        Value::Number(number) => number.to_string().into_bytes(),
        Value::Bytes(text) => text.to_vec(),
    };
    let is_set = |name| matches!(parameter(name), Some(Value::Number(1)));
    Sequence::new(delimited(message, MODEL_NAME).next()?, &id, is_set(b"sequence_start"), is_set(b"sequence_end"))
}

/// Returns the strings or messages that have this field number.
fn delimited(message: &[u8], wanted: u64) -> impl Iterator<Item = &[u8]> {
    Fields(message).filter_map(move |field| match field {
        (number, Value::Bytes(bytes)) if number == wanted => Some(bytes),
        _ => None,
    })
}

enum Value<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// Yields a message's fields with their numbers, up to the first that is cut short or is of another wire type.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn varint(&mut self) -> Option<u64> {
        let length = self.0.iter().take(10).position(|byte| *byte < 0x80)? + 1;
        Some(self.0.split_off(..length)?.iter().rfold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = (u64, Value<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        let tag = self.varint()?;
        let value = match (tag & 7, self.varint()?) {
            (0, number) => Value::Number(number),
            (2, length) => Value::Bytes(self.0.split_off(..usize::try_from(length).ok()?)?),
            _ => return None,
        };
        Some((tag >> 3, value))
    }
}
