//! Splits JSON into its parts and leaves each as text, so that no number loses digits. `NaN`, `Infinity` and
//! `-Infinity` are accepted, since Python writes them.

use std::{borrow::Cow, fmt};

use serde::{
    Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

const NOT_FINITE: [&str; 2] = ["NaN", "Infinity"];

/// Returns the names and the values of an object, in their order.
pub fn members(json: &str) -> serde_json::Result<Vec<(String, &str)>> {
    let strict = as_strict(json);
    let mut parser = serde_json::Deserializer::from_str(&strict);
    let members = parser.deserialize_map(Members)?;
    parser.end()?;
    Ok(members.into_iter().map(|(name, value)| (name, original(json, &strict, value))).collect())
}

pub fn elements(json: &str) -> serde_json::Result<Vec<&str>> {
    let strict = as_strict(json);
    let elements: Vec<&RawValue> = serde_json::from_str(&strict)?;
    Ok(elements.into_iter().map(|value| original(json, &strict, value)).collect())
}

pub fn string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Replaces each number that is not finite with digits of the same length, so that every value stays in its place.
fn as_strict(json: &str) -> Cow<'_, str> {
    let mut strict = Cow::Borrowed(json);
    if !NOT_FINITE.iter().any(|word| json.contains(word)) {
        return strict;
    }
    let mut is_in_string = false;
    let mut is_escaped = false;
    for (at, letter) in json.char_indices() {
        is_in_string ^= letter == '"' && !is_escaped;
        is_escaped = letter == '\\' && !is_escaped;
        if let Some(word) = NOT_FINITE.iter().find(|word| !is_in_string && json[at..].starts_with(**word)) {
            // Spaces follow the digit, so that a word that is only the start of something longer stays invalid.
            strict.to_mut().replace_range(at..at + word.len(), &format!("{:1$}", "0", word.len()));
        }
    }
    strict
}

fn original<'a>(json: &'a str, strict: &str, value: &RawValue) -> &'a str {
    let start = value.get().as_ptr().addr() - strict.as_ptr().addr();
    let last = start + value.get().len() - 1;
    let length = NOT_FINITE.iter().find(|word| json[last..].starts_with(**word)).map_or(1, |word| word.len());
    &json[start..last + length]
}

struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_come_back_as_they_were_written() {
        let values = ["NaN", "-Infinity", r#""a \" NaN \\""#, "[1.10, Infinity]", "18446744073709551617", "\"é\""];
        assert_eq!(elements(&format!("[{}]", values.join(" ,"))).unwrap(), values);
        assert_eq!(members(r#"{"NaN":NaN}"#).unwrap(), [("NaN".into(), "NaN")]);
        assert!(["[NaN1]", "[NaN.5]", "[Infinityx]"].iter().all(|json| elements(json).is_err()));
    }
}
