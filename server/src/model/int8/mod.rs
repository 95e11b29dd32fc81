//! Quantises an fp32 model as it loads, and measures what that gains and loses.
//!
//! Weights get a scale for each column. Activations get theirs in each run, from their own values, so that nothing is
//! clipped. An item must therefore run alone, or its batch mates and its padding would change its result.

mod agreement;
mod file;
mod rewrite;
mod samples;
mod weights;

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use self::{file::GraphFile, rewrite::Channels, samples::Samples};
use super::{Item, Model, Options, Task};
use crate::{memory::return_freed, runtime::Session};

/// The model's digest has this in it. It must change with the samples for calibration, or with the arithmetic.
pub const SCHEME: &str = "int8-1";

pub struct Quantised {
    pub graph: GraphFile,
    pub agreement: f64,
    /// It ran the samples this many times as fast as fp32 did.
    pub speedup: f64,
}

/// Returns true if the file is of a graph that already rounds its activations.
pub fn comes_quantised(path: &Path) -> bool {
    file::read_graph(path).is_ok_and(|model| rewrite::is_quantised(&model))
}

/// Takes a model's fp32 session, and returns an int8 one. Each stage gives its memory back before the next begins.
pub fn quantise(model: &Model, exact: Session, options: &Options) -> Result<(Quantised, Session)> {
    ensure!(!model.rounds_activations, "it is quantised already");
    ensure!(model.source.weight_bytes < file::MAX_BYTES, "its weights are over the limit of 2 GiB");
    let samples = Samples::new(model)?;
    let expected = Trial::run(model, &exact, &samples.for_checking)?;
    let threads = exact.threads;
    drop(exact);
    return_freed();

    let factors = calibrate(model, &samples.for_calibration, &options.cache())?;
    return_freed();
    let mut rewritten = file::read_whole(model.source.model_path())?;
    model.source.check_unchanged()?;
    rewrite::quantise(&mut rewritten, &factors)?;
    let graph = GraphFile::write(rewritten, &options.cache())?;
    return_freed();
    let session = model.runtime.open(&graph.path(), threads)?;

    let found = Trial::run(model, &session, &samples.for_checking)?;
    let measure = if model.task == Task::Embedding { agreement::of_embeddings } else { agreement::of_logits };
    let agreement = measure(&expected.results, &found.results);
    let speedup = found.speedup_over(&expected);
    let floor = options.min_agreement;
    ensure!(agreement >= floor, "its agreement with fp32 is {agreement:.4}, which is below --min-agreement {floor}");
    tracing::info!(agreement = %format!("{agreement:.4}"), speedup = %format!("{speedup:.2}"), "quantised to int8");
    if speedup < 1.0 {
        tracing::warn!("int8 is slower than fp32 on this CPU; it is still used, so that precisions are never mixed");
    }
    Ok((Quantised { graph, agreement, speedup }, session))
}

/// Runs the items in fp32, and returns smoothing factors for the channels that the linear layers read.
fn calibrate(model: &Model, items: &[Item], folder: &Path) -> Result<Channels> {
    let mut probe = file::read_whole(model.source.model_path())?;
    let graph = probe.graph.as_mut().context("it has no graph")?;
    let mut ranges = rewrite::linear_inputs(graph)?;
    rewrite::expose(graph, ranges.keys());
    let file = GraphFile::write(probe, folder)?;
    let session = model.runtime.open(&file.path(), 1)?;
    for item in items {
        let names: Vec<_> = ranges.keys().map(String::as_str).collect();
        let values = session.run(&model.encode(&[item])?, &names)?;
        for (ranges, value) in ranges.values_mut().zip(values) {
            weights::widen(ranges, value.try_extract_tensor()?.1);
        }
    }
    Ok(ranges.into_iter().map(|(name, ranges)| (name, weights::smoothing_factors(&ranges))).collect())
}

/// Holds each item's embedding or logits, and the time that the model took for it.
struct Trial {
    results: Vec<Vec<f32>>,
    times: Vec<Duration>,
}

impl Trial {
    fn run(model: &Model, session: &Session, items: &[Item]) -> Result<Self> {
        let (_, head) = model.pipeline.as_ref().context("it has no task")?;
        let mut trial = Self { results: Vec::new(), times: Vec::new() };
        for item in items {
            let inputs = model.encode(&[item])?;
            let start = Instant::now();
            let output = session.run(&inputs, &[head.output()])?.remove(0);
            trial.times.push(start.elapsed());
            trial.results.push(match model.task {
                Task::Embedding => head.finish(&output, &[item])?.remove(0),
                _ => output.try_extract_tensor().context("its logits are not fp32")?.1.to_vec(),
            });
        }
        Ok(trial)
    }

    /// Returns the median over the items, which a freeze does not spoil.
    fn speedup_over(&self, other: &Self) -> f64 {
        let mut ratios: Vec<_> = other.times.iter().zip(&self.times).map(|(a, b)| a.div_duration_f64(*b)).collect();
        ratios.sort_by(f64::total_cmp);
        ratios[ratios.len() / 2]
    }
}
