//! Splits JSON into its parts and leaves each as text, so that no number loses digits. `NaN`, `Infinity` and
//! `-Infinity` are accepted, since Python writes them.

use std::{borrow::Cow, fmt};

use serde::{
    Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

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

/// Replaces each number that is not finite with an empty list of the same length, so that every value stays in its
/// place. Unlike a digit, a list cannot join what stands beside it to make something valid.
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
        if let Some(word) = NOT_FINITE.iter().find(|word| !is_in_string && strict[at..].starts_with(**word)) {
            strict.to_mut().replace_range(at..at + word.len(), &format!("[{}]", " ".repeat(word.len() - 2)));
        }
    }
    strict
}

fn original<'a>(json: &'a str, strict: &str, value: &RawValue) -> &'a str {
    let start = value.get().as_ptr().addr() - strict.as_ptr().addr();
    &json[start..start + value.get().len()]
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
        let malformed = ["[NaN1]", "[NaN.5]", "[Infinityx]", "[1NaN]", "[1.NaN]", "[1e-Infinity]", "[{NaN:1}]"];
        assert!(malformed.iter().all(|json| elements(json).is_err()));
    }
}
