//! Small value types that several kinds share.

use std::{borrow::Cow, fmt, time::Duration};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

// The variants are ordered from the most cautious, so that `min` picks the mode that wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Mode {
    Disabled,
    Observe,
    #[default]
    Enforce,
}

/// A span is a duration in Kubernetes' notation, such as `200ms` or `1m30s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span(pub Duration);

impl Span {
    pub(crate) const PATTERN: &str = "^([0-9]{1,7}([.][0-9]{1,6})?(us|ms|s|m)|[0-9]{1,4}([.][0-9]{1,6})?h){1,3}$";
    /// The schema allows no more seconds than these in one term. What a tenant wrote is copied into plans, and one
    /// value that the API server refuses would hold up the whole plan.
    const LONGEST: Duration = Duration::from_secs(9_999_999);
}

impl TryFrom<String> for Span {
    type Error = kube::core::duration::ParseError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse::<kube::core::Duration>().map(|parsed| Self(Self::LONGEST.min(parsed.into())))
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        span.to_string()
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let micros = self.0.min(Self::LONGEST).as_nanos().div_ceil(1000);
        match micros {
            0 => write!(f, "0s"),
            _ if micros.is_multiple_of(60_000_000) => write!(f, "{}m", micros / 60_000_000),
            1_000_000.. => write!(f, "{}s", micros as f64 / 1e6),
            _ => write!(f, "{}ms", micros as f64 / 1e3),
        }
    }
}

impl JsonSchema for Span {
    fn schema_name() -> Cow<'static, str> {
        "Span".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "string",
            "maxLength": 32,
            "pattern": Self::PATTERN,
        })
    }
}

/// A percentage lies between 0% and 100%, and is written with its percent sign.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Percent(pub f64);

impl Percent {
    pub fn share(self) -> f64 {
        self.0 / 100.0
    }
}

impl TryFrom<String> for Percent {
    type Error = String;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let number = text.strip_suffix('%').and_then(|number| number.parse().ok());
        number.map(Self).ok_or_else(|| format!("{text:?} is not a percentage"))
    }
}

impl From<Percent> for String {
    fn from(percent: Percent) -> Self {
        format!("{}%", percent.0)
    }
}

impl JsonSchema for Percent {
    fn schema_name() -> Cow<'static, str> {
        "Percent".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "string",
            "maxLength": 8,
            "x-kubernetes-validations": [{
                "rule": "self.matches('^([0-9]{1,2}([.][0-9]+)?|100)%$')",
                "message": "must be a percentage from 0% to 100%, such as 2%",
            }],
        })
    }
}

/// Returns the schema of an amount of memory. The floor catches `1m` and `2` written for `1Mi` and `2Gi`.
pub(crate) fn memory_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "x-kubernetes-int-or-string": true,
        "maxLength": 32,
        "x-kubernetes-validations": [{
            "rule": "isQuantity(string(self)) && !quantity(string(self)).isLessThan(quantity('16Mi'))",
            "message": "must be a quantity of at least 16Mi, such as 1Gi",
        }],
    })
}

/// Returns a quantity's value in its base unit: CPUs or bytes.
pub fn quantity_value(quantity: &Quantity) -> Option<f64> {
    const SUFFIXES: [(&str, f64); 15] = [
        ("Ki", (1u64 << 10) as f64),
        ("Mi", (1u64 << 20) as f64),
        ("Gi", (1u64 << 30) as f64),
        ("Ti", (1u64 << 40) as f64),
        ("Pi", (1u64 << 50) as f64),
        ("Ei", (1u64 << 60) as f64),
        ("n", 1e-9),
        ("u", 1e-6),
        ("m", 1e-3),
        ("k", 1e3),
        ("M", 1e6),
        ("G", 1e9),
        ("T", 1e12),
        ("P", 1e15),
        ("E", 1e18),
    ];
    let text = quantity.0.as_str();
    let number = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let scale = match &text[number.len()..] {
        "" => 1.0,
        suffix => SUFFIXES.iter().find(|(known, _)| *known == suffix)?.1,
    };
    let value = number.parse::<f64>().ok()? * scale;
    value.is_finite().then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_survive_a_round_trip() {
        for (text, printed) in [("200ms", "200ms"), ("1m30s", "90s"), ("2h", "120m"), ("250us", "0.25ms"), ("0s", "0s")]
        {
            let span = Span::try_from(text.to_owned()).unwrap();
            assert_eq!(span.to_string(), printed);
            assert_eq!(Span::try_from(printed.to_owned()).unwrap(), span);
        }
    }

    #[test]
    fn any_span_is_written_as_the_schema_allows() {
        let written = |text: &str| Span::try_from(text.to_owned()).unwrap().to_string();
        assert_eq!(["9999h1s", "9999999m9999999m", "0.5us"].map(written), ["9999999s", "9999999s", "0.001ms"]);
        assert_eq!(Span(Duration::MAX).to_string(), "9999999s");
    }

    #[test]
    fn quantities_are_read_in_every_notation() {
        let value = |text: &str| quantity_value(&Quantity(text.into()));
        assert_eq!(value("1.5Gi"), Some(1_610_612_736.0));
        assert_eq!(value("500m"), Some(0.5));
        assert_eq!(value("2e3"), Some(2000.0));
        assert_eq!(value("6"), Some(6.0));
        assert_eq!(value("lots"), None);
        assert_eq!(value("inf"), None);
    }

    #[test]
    fn the_more_cautious_mode_wins() {
        assert_eq!(Mode::Enforce.min(Mode::Observe), Mode::Observe);
        assert_eq!(Mode::Disabled.min(Mode::Observe), Mode::Disabled);
    }
}
