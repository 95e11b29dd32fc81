//! The part of a `ModelProfile` that describes an LLM server.

use gleaner_policy::clocks::profile::{Length, LlmProfile, Steps, Workload};
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Span,
    model_profile::{round, round_seconds},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct TokenProfile {
    /// How long prompts are, without what a prefix cache spares.
    #[schemars(length(min = 1, max = 32))]
    pub prompts: Vec<TokenLength>,
    /// How long answers are.
    #[schemars(length(min = 1, max = 32))]
    pub outputs: Vec<TokenLength>,
    /// The most sequences that the batch is known to hold.
    #[schemars(range(min = 1))]
    pub max_sequences: i32,
    /// The clocks that were measured. The governor also uses those between them.
    #[schemars(length(min = 1, max = 64))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["clockMHz".into()]))]
    pub steps: Vec<StepPoint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TokenLength {
    /// A length.
    #[schemars(range(min = 1, max = 10_000_000))]
    pub tokens: i32,
    /// How common it is, in proportion to the others.
    #[serde(default = "crate::one")]
    #[schemars(range(min = 1, max = 1_000_000))]
    pub weight: i32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StepPoint {
    /// The graphics clock.
    #[serde(rename = "clockMHz")]
    #[schemars(range(min = 1, max = 10000))]
    pub clock_mhz: i32,
    /// The time of a step with no prompt in it and an empty batch.
    pub decode: Span,
    /// What each sequence in the batch adds to a step.
    pub per_sequence: Span,
    /// The time of a step whose budget of tokens is full of prompts.
    pub full_step: Span,
    /// The speed of prefill in such steps.
    #[schemars(range(min = 1))]
    pub prompt_tokens_per_second: f64,
    /// The GPU's power while it steps.
    #[schemars(range(min = 1))]
    pub watts: f64,
    /// Its power with no requests, at this clock. By default, the GPU type's idleWatts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub idle_watts: Option<f64>,
}

impl TokenProfile {
    /// Every figure is kept within the schema's bounds, since one that is refused would hold up a node's whole status.
    pub(crate) fn from_policy(LlmProfile { workload, clocks }: &LlmProfile) -> Self {
        let length = |it: &Length| TokenLength {
            tokens: (it.tokens.round() as i32).clamp(1, 10_000_000),
            weight: ((it.share * 1e3).round() as i32).max(1),
        };
        let point = |steps: &Steps| StepPoint {
            clock_mhz: steps.clock_mhz as i32,
            decode: round_seconds(steps.decode),
            per_sequence: round_seconds(steps.per_sequence),
            full_step: round_seconds(steps.longest),
            prompt_tokens_per_second: round(steps.per_prompt_token.recip().min(1e9)).max(1.0),
            watts: round(steps.watts).max(1.0),
            idle_watts: Some(round(steps.idle_watts)),
        };
        Self {
            prompts: workload.prompts.iter().map(length).collect(),
            outputs: workload.outputs.iter().map(length).collect(),
            max_sequences: (workload.most_sequences as i32).max(1),
            steps: clocks.iter().map(point).collect(),
        }
    }

    pub(crate) fn to_policy(&self, idle_watts: f64) -> LlmProfile {
        let lengths = |written: &[TokenLength]| {
            let all: f64 = written.iter().map(|it| f64::from(it.weight)).sum();
            written.iter().map(|it| Length { tokens: it.tokens.into(), share: f64::from(it.weight) / all }).collect()
        };
        let steps = |point: &StepPoint| Steps {
            clock_mhz: point.clock_mhz.unsigned_abs(),
            decode: point.decode.0.as_secs_f64(),
            per_sequence: point.per_sequence.0.as_secs_f64(),
            longest: point.full_step.0.max(point.decode.0).as_secs_f64(),
            per_prompt_token: point.prompt_tokens_per_second.recip(),
            watts: point.watts,
            idle_watts: point.idle_watts.unwrap_or(idle_watts).min(point.watts),
        };
        let workload = Workload {
            prompts: lengths(&self.prompts),
            outputs: lengths(&self.outputs),
            most_sequences: self.max_sequences.into(),
        };
        LlmProfile { workload, clocks: self.steps.iter().map(steps).collect() }
    }
}

#[test]
fn a_profile_is_stored_as_it_was_read() {
    let text = "
prompts: [{tokens: 500, weight: 750}, {tokens: 4000, weight: 250}]
outputs: [{tokens: 200, weight: 1000}]
maxSequences: 64
steps:
  - {clockMHz: 1410, decode: 25ms, perSequence: 0.14ms, fullStep: 76ms, promptTokensPerSecond: 6700, watts: 280, idleWatts: 80}";
    let written: TokenProfile = crate::yaml::from_str(text).unwrap();
    let read = written.to_policy(0.0);
    assert_eq!(read.workload.prompts[1], Length { tokens: 4000.0, share: 0.25 });
    assert_eq!(TokenProfile::from_policy(&read), written);
}
