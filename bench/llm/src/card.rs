//! One model on one GPU: the time and the power of a step, by its tokens and the clock.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use gleaner_policy::clocks::Supported;

/// A step also has logits, sampling and scheduling, which the measured passes leave out. This was fitted to a real run.
const OVERHEAD_SECONDS: f64 = 0.0065;
/// Supported clocks are this far apart, from this one up.
const CLOCKS: (u32, usize) = (210, 15);

/// A pass was measured with this many tokens in all, and this many of context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub tokens: u32,
    pub context: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub shape: Shape,
    pub mhz: u32,
    pub seconds: f64,
    pub joules: f64,
}

#[derive(Clone, Debug)]
pub struct Card {
    /// Each supported clock has a row for each number of tokens, up to the most that was measured.
    clocks: BTreeMap<u32, Table>,
}

#[derive(Clone, Debug)]
pub struct Table {
    pub mhz: u32,
    pub idle_watts: f64,
    rows: Vec<Row>,
}

#[derive(Clone, Copy, Debug)]
struct Row {
    /// The time is that with no context.
    seconds: f64,
    seconds_per_context_token: f64,
    watts: f64,
}

/// Interpolates between points with rising first values, and extends the line beyond their ends.
fn along(points: &[(f64, f64)], at: f64) -> f64 {
    let [_, _, ..] = points else { return points.first().map_or(0.0, |point| point.1) };
    let after = points.partition_point(|(x, _)| *x <= at).clamp(1, points.len() - 1);
    let (low, high) = (points[after - 1], points[after]);
    low.1 + (high.1 - low.1) * (at - low.0) / (high.0 - low.0)
}

/// NVML's energy counter ticks too seldom for one pass, so each point is moved onto a line through its neighbours.
fn smoothed(points: &[(f64, f64)]) -> Vec<(f64, f64)> {
    let on_the_line = |(index, &(x, _)): (usize, &(f64, f64))| {
        let start = index.saturating_sub(2).min(points.len().saturating_sub(5));
        let near = &points[start..points.len().min(start + 5)];
        let mean = |of: &dyn Fn(&(f64, f64)) -> f64| near.iter().map(of).sum::<f64>() / near.len() as f64;
        let centre = (mean(&|it| it.0), mean(&|it| it.1));
        let slope = mean(&|it| (it.0 - centre.0) * (it.1 - centre.1)) / mean(&|it| (it.0 - centre.0).powi(2));
        (x, centre.1 + slope * (x - centre.0))
    };
    points.iter().enumerate().map(on_the_line).collect()
}

impl Card {
    /// `idle_watts` has points by rising clock.
    pub fn new(passes: &[Pass], idle_watts: &[(f64, f64)]) -> Result<Self> {
        let mut shapes = BTreeMap::<_, BTreeMap<_, _>>::new();
        for pass in passes {
            shapes.entry(pass.shape).or_default().insert(pass.mhz, pass);
        }
        ensure!(shapes.values().all(|clocks| clocks.len() >= 2), "every shape needs at least two clocks");
        let curves = |clocks: BTreeMap<u32, &Pass>| {
            let curve =
                |of: fn(&Pass) -> f64| clocks.values().map(|it| (f64::from(it.mhz), of(it))).collect::<Vec<_>>();
            (curve(|it| it.seconds), smoothed(&curve(|it| it.joules / it.seconds)))
        };
        let shapes: BTreeMap<_, _> = shapes.into_iter().map(|(shape, clocks)| (shape, curves(clocks))).collect();
        let lowest = passes.iter().map(|pass| pass.mhz).min().context("there are no passes")?;
        let top = passes.iter().map(|pass| pass.mhz).max().unwrap_or(lowest);
        let most_tokens = passes.iter().map(|pass| pass.shape.tokens).max().unwrap_or(1);

        let table = |mhz: u32| {
            // Below the measured clocks, time grows as the clock falls.
            let measured = f64::from(mhz.max(lowest));
            let slowness = measured / f64::from(mhz);
            let (mut times, mut slopes, mut powers) = (Vec::new(), Vec::new(), Vec::new());
            for alike in Vec::from_iter(&shapes).chunk_by(|a, b| a.0.tokens == b.0.tokens) {
                let [(short, (quick, _)), (long, (slow, watts))] = [alike[0], alike[alike.len() - 1]];
                let tokens = f64::from(long.tokens);
                let seconds = along(slow, measured) * slowness;
                // Large steps were measured with one context, and take the slope of the largest that had two.
                let slope = match long.context - short.context {
                    0 => slopes.last().map_or(0.0, |(_, slope)| *slope),
                    more => (seconds - along(quick, measured) * slowness) / f64::from(more),
                };
                times.push((tokens, seconds - slope * f64::from(long.context)));
                slopes.push((tokens, slope));
                powers.push((tokens, along(watts, measured)));
            }
            let row = |tokens: u32| Row {
                seconds: along(&times, tokens.into()),
                seconds_per_context_token: along(&slopes, tokens.into()),
                watts: along(&powers, tokens.into()),
            };
            (mhz, Table { mhz, idle_watts: along(idle_watts, mhz.into()), rows: (0..=most_tokens).map(row).collect() })
        };
        Ok(Self { clocks: (CLOCKS.0.min(lowest)..top).step_by(CLOCKS.1).chain([top]).map(table).collect() })
    }

    pub fn supported(&self) -> Supported {
        Supported::new(self.clocks.keys().copied().collect()).expect("a card has a clock")
    }

    pub fn top(&self) -> u32 {
        self.supported().top()
    }

    /// Returns the table of the lowest supported clock that is at least this one.
    pub fn at(&self, mhz: u32) -> &Table {
        let mut above = self.clocks.range(mhz..).map(|(_, table)| table);
        above.next().or(self.clocks.values().next_back()).expect("a card has a clock")
    }

    pub fn clocks(&self) -> impl DoubleEndedIterator<Item = u32> {
        self.clocks.keys().copied()
    }
}

impl Table {
    /// Returns a step's seconds and joules. Beyond the most tokens that were measured, both grow in proportion.
    pub fn step(&self, tokens: u32, context: u64) -> (f64, f64) {
        let most = self.rows.len() - 1;
        let row = self.rows[most.min(tokens as usize)];
        let seconds = row.seconds * (f64::from(tokens) / most as f64).max(1.0);
        let seconds = seconds + row.seconds_per_context_token * context as f64;
        (seconds + OVERHEAD_SECONDS, seconds * row.watts + OVERHEAD_SECONDS * self.idle_watts)
    }
}
