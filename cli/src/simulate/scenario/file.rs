//! A scenario as it is written. Each value is checked as it is read, so that an error has its line.

use std::collections::BTreeMap;

use gleaner_crds::{Objective, PowerBudget};
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Deserializer, de};

pub const VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct File {
    pub version: Option<u32>,
    pub curves: Option<String>,
    pub trace: String,
    #[serde(default)]
    pub score_from_seconds: Amount,
    pub score_until_seconds: Option<Positive>,
    pub step_seconds: Option<Positive>,
    pub hold_seconds: Option<Amount>,
    pub max_utilization: Option<Share>,
    pub noise: Option<Number<false, 1>>,
    pub host: Host,
    pub servers: Vec<Servers>,
    pub services: Vec<ServiceEntry>,
    pub surplus: Option<Surplus>,
    pub power_budget: Option<PowerBudget>,
    #[serde(default)]
    pub training_watts: Amount,
    pub start_time: Option<Timestamp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Host {
    pub idle_watts: Amount,
    #[serde(default)]
    pub load_watts: Amount,
    #[serde(default)]
    pub off_watts: Amount,
    #[serde(default)]
    pub boot_seconds: Number<false, 86_400>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Servers {
    pub gpu: String,
    pub count: u16,
    #[serde(default)]
    pub capacity: BTreeMap<String, Positive>,
    pub replicas: Option<std::num::NonZeroU8>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ServiceEntry {
    pub name: String,
    pub model: Option<String>,
    pub trace: Option<String>,
    pub profile: Option<String>,
    #[serde(default)]
    pub slo: Vec<Objective>,
    pub peak_rate: Option<Amount>,
    #[serde(default)]
    pub priority: i32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Surplus {
    pub cores: u16,
    pub watts_per_core: Amount,
    pub core_seconds: BTreeMap<String, Positive>,
}

#[derive(Clone, Copy, Default)]
pub struct Number<const IS_POSITIVE: bool, const MOST: u32>(pub f64);

pub type Amount = Number<false, 1_000_000_000>;
pub type Positive = Number<true, 1_000_000_000>;
pub type Share = Number<true, 1>;

impl<'de, const IS_POSITIVE: bool, const MOST: u32> Deserialize<'de> for Number<IS_POSITIVE, MOST> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_f64(Self(0.0))
    }
}

impl<const IS_POSITIVE: bool, const MOST: u32> de::Visitor<'_> for Number<IS_POSITIVE, MOST> {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "a number {} 0, up to {MOST}", if IS_POSITIVE { "above" } else { "from" })
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Self, E> {
        let is_within = (if IS_POSITIVE { 1e-9 } else { 0.0 }..=MOST.into()).contains(&value);
        if is_within { Ok(Self(value)) } else { Err(E::invalid_value(de::Unexpected::Float(value), &self)) }
    }
}

/// Returns the number of the first line that has the last of these words, after lines that have the others.
pub fn line_of(text: &str, words: &[&str]) -> usize {
    let has = |line: &str, word: &str| {
        let code = line.split(" #").next().filter(|code| !code.trim_start().starts_with('#')).unwrap_or_default();
        code.split(|letter: char| letter.is_whitespace() || "{}[]:,\"'".contains(letter)).any(|token| token == word)
    };
    words
        .iter()
        .fold(0, |from, word| text.lines().skip(from).position(|line| has(line, word)).map_or(from, |at| from + at))
        + 1
}
