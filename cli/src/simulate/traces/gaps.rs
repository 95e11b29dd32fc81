//! A trace is interpolated between its samples, but has no load where its file says that there is none.

/// A sample stands for no longer than this on either side, as in Prometheus.
const LOOKBACK_SECONDS: f64 = 300.0;
/// An interval of more than this many usual steps is a gap, so one missing sample is bridged.
const GAP_STEPS: f64 = 2.5;
/// The load takes this long to start or to stop at the edge of a gap.
const EDGE_SECONDS: f64 = 1e-3;

pub struct Gap {
    pub from: f64,
    pub until: f64,
    /// If true, nothing in the file says that the series was absent, so the gap is interpolated like any interval.
    pub is_bridged: bool,
}

/// Finds the gaps of a series in a trace that runs from 0 to `end`. The file marks the series as absent at the times
/// in `absences`. Both lists are sorted, and there is at least one sample.
pub fn find(samples: &[(f64, f64)], absences: &[f64], end: f64) -> Vec<Gap> {
    let mut intervals: Vec<_> = samples.windows(2).map(|pair| pair[1].0 - pair[0].0).collect();
    intervals.sort_by(f64::total_cmp);
    let step = intervals.get(intervals.len().saturating_sub(1) / 2).copied().unwrap_or(0.0);
    let is_regular = intervals.iter().filter(|interval| **interval == step).count() * 5 >= intervals.len() * 4;

    let edges = [(0.0, samples[0].0), (samples[samples.len() - 1].0, end)];
    let edges = edges.into_iter().filter(|(from, until)| until - from > step.min(LOOKBACK_SECONDS));
    let inner = samples.windows(2).map(|pair| (pair[0].0, pair[1].0)).filter_map(|(from, until)| {
        let is_marked = absences.get(absences.partition_point(|time| *time <= from)).is_some_and(|time| *time < until);
        let is_long = until - from > (GAP_STEPS * step).max(LOOKBACK_SECONDS);
        (is_long && (is_marked || is_regular)).then_some(Gap { from, until, is_bridged: !is_marked })
    });
    edges.map(|(from, until)| Gap { from, until, is_bridged: false }).chain(inner).collect()
}

/// Adds the samples that make the rate zero in each gap that is not bridged.
pub fn empty(samples: &mut Vec<(f64, f64)>, gaps: &[Gap]) {
    let ends =
        gaps.iter().filter(|gap| !gap.is_bridged).flat_map(|gap| [gap.from + EDGE_SECONDS, gap.until - EDGE_SECONDS]);
    samples.extend(ends.map(|time| (time, 0.0)));
    samples.sort_by(|a, b| a.0.total_cmp(&b.0));
}
