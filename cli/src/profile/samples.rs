//! The bodies of the sample requests.

use std::{
    fs::File,
    io::Read,
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const MOST_BYTES: u64 = 16 << 20;
/// OpenAI's API, SGLang's and Triton's have the start of a prompt in these places.
const PROMPTS: [&str; 6] =
    ["/prompt", "/prompt/0", "/messages/0/content", "/messages/0/content/0/text", "/text", "/text_input"];

pub struct Samples {
    bodies: Vec<Body>,
    sent: AtomicU64,
}

enum Body {
    AsItIs(Vec<u8>),
    /// The prompt is at this JSON pointer.
    Prompt(Value, &'static str),
}

impl Samples {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
        read.with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(bytes.len() as u64 <= MOST_BYTES, "{} has more than 16 MiB", path.display());
        // The numbers start from the time, so that a second run finds nothing of the first in a cache.
        Ok(Self::parse(bytes, super::unix_time().as_secs() % 1_000_000 * 1000))
    }

    /// Anything but whole JSON values is one body, as with Triton's binary tensors.
    fn parse(bytes: Vec<u8>, first_number: u64) -> Self {
        let text = gleaner_table::decode(&bytes[..], None).ok().and_then(|text| std::io::read_to_string(text).ok());
        let body = |raw: &serde_json::value::RawValue| {
            let value: Value = serde_json::from_str(raw.get()).unwrap_or_default();
            match PROMPTS.into_iter().find(|place| value.pointer(place).is_some_and(Value::is_string)) {
                Some(place) => Body::Prompt(value, place),
                None => Body::AsItIs(raw.get().into()),
            }
        };
        let values: Result<Vec<_>, _> =
            serde_json::Deserializer::from_str(&text.unwrap_or_default()).into_iter().map(|it| it.map(body)).collect();
        let bodies = values.ok().filter(|bodies| !bodies.is_empty());
        Self { bodies: bodies.unwrap_or_else(|| vec![Body::AsItIs(bytes)]), sent: first_number.into() }
    }

    /// Returns the bodies in turn. Each prompt begins with a new number, or a prefix cache would spare it all prefill.
    pub fn next(&self) -> Vec<u8> {
        let number = self.sent.fetch_add(1, Relaxed);
        match &self.bodies[number as usize % self.bodies.len()] {
            Body::AsItIs(bytes) => bytes.clone(),
            Body::Prompt(value, place) => {
                let mut value = value.clone();
                if let Some(Value::String(prompt)) = value.pointer_mut(place) {
                    prompt.insert_str(0, &format!("{number}\n"));
                }
                value.to_string().into()
            }
        }
    }
}

#[test]
fn prompts_come_in_turn_and_never_twice_and_other_bodies_are_untouched() {
    let sent = |file: &str| {
        let samples = Samples::parse(file.into(), 0);
        [(); 3].map(|()| String::from_utf8(samples.next()).unwrap())
    };
    assert_eq!(
        sent("\u{feff}{\"prompt\": \"a\"}\r\n{\"messages\": [{\"content\": \"b\"}]}\r\n"),
        [r#"{"prompt":"0\na"}"#, r#"{"messages":[{"content":"1\nb"}]}"#, r#"{"prompt":"2\na"}"#]
    );
    let utf16 = "\u{feff}{\"prompt\": \"a\"}".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(Samples::parse(utf16, 0).next(), br#"{"prompt":"0\na"}"#);
    for other in ["{\"inputs\": [1.10]}", "{\"inputs\": []}\0\u{1}", ""] {
        assert_eq!(sent(other), [other; 3]);
    }
}
