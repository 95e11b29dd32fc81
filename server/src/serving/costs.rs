//! What a batch costs, by its length and its rows, learned from the batches that are run.

use std::time::Duration;

/// Lengths are classed in half-octaves, up to 2^32.
const LENGTH_CLASSES: usize = 64;
/// Batch sizes are classed as 1, 2, 4 ... 64 rows.
const ROW_CLASSES: usize = 7;
/// A batch's rows times its length stay within this. Larger batches only spill out of the cache, and every instance
/// keeps room for the largest.
const MAX_BATCH_UNITS: usize = 1024;
/// The search for the best batch size starts here. A run reads every weight once, which about this many units pay for.
const FIRST_BATCH_UNITS: usize = 512;
/// Longer items never try a larger batch than the first. They have little to gain, and attention's memory grows with
/// the square of the length, so a long job would reach a peak that a short one does not.
const LONGEST_TO_GROW: usize = 128;
/// This share of a batch may be padding until the gain from batching is known.
const FIRST_PADDING: f64 = 0.15;
/// A cell's cost is trusted after this many samples.
const TRUSTED: u32 = 3;
/// A cell is the mean of its first samples, and then a moving average over about this many.
const WINDOW: u32 = 6;
/// Each batch has this weight in the drift.
const DRIFT_WEIGHT: f64 = 0.25;
/// One batch in this many tries a size next to the best.
const EXPLORE_EVERY: u32 = 8;
/// A larger batch must cost less than this share of a smaller one's cost per unit, since it delays its
/// items and takes more memory.
const WORTHWHILE: f64 = 0.99;

#[derive(Clone, Copy, Debug, Default)]
struct Cell {
    seconds_per_unit: f64,
    samples: u32,
}

#[derive(Clone, Debug)]
pub struct Costs {
    cells: Box<[[Cell; ROW_CLASSES]; LENGTH_CLASSES]>,
    batches: [u32; LENGTH_CLASSES],
    /// The drift says how slow the machine is just now. Cells are kept free of it, so that sizes timed at different
    /// moments can be compared although neighbours come and go.
    drift: f64,
}

/// Says how to batch items of one length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Advice {
    pub rows: usize,
    /// At most this share of the batch may be padding.
    pub padding: f64,
}

impl Default for Costs {
    fn default() -> Self {
        Self {
            cells: Box::new([[Cell::default(); ROW_CLASSES]; LENGTH_CLASSES]),
            batches: [0; LENGTH_CLASSES],
            drift: 1.0,
        }
    }
}

impl Costs {
    pub fn is_empty(&self) -> bool {
        self.batches.iter().all(|count| *count == 0)
    }

    /// Records a batch's time. `length` is that of the longest row, to which the others were padded.
    pub fn record(&mut self, length: usize, rows: usize, took: Duration) {
        let class = length_class(length);
        self.batches[class] = self.batches[class].saturating_add(1);
        let cell = &mut self.cells[class][(rows.max(1).ilog2() as usize).min(ROW_CLASSES - 1)];
        let sample = (took.as_secs_f64() / (length.max(1) * rows.max(1)) as f64 / self.drift).max(1e-15);
        cell.samples = (cell.samples + 1).min(WINDOW);
        if cell.samples <= 2 {
            // A shape's first run also pays for its memory.
            cell.seconds_per_unit = if cell.samples == 1 { sample } else { sample.min(cell.seconds_per_unit) };
            return;
        }
        // A batch that was preempted or frozen says little about the next.
        let surprise = (sample / cell.seconds_per_unit).clamp(0.5, 2.0);
        let drifted = if cell.samples == WINDOW { surprise.powf(DRIFT_WEIGHT) } else { 1.0 };
        self.drift *= drifted;
        cell.seconds_per_unit *= (surprise / drifted).powf(1.0 / f64::from(cell.samples));
    }

    /// Returns the time to run one item by itself, going by the nearest length that has been run.
    pub fn alone(&self, length: usize) -> Option<Duration> {
        let cell = self.nearest(length)?.iter().find(|cell| cell.samples > 0)?;
        Duration::try_from_secs_f64(cell.seconds_per_unit * self.drift * length.max(1) as f64).ok()
    }

    /// Returns the cheapest batch size so far, and now and then one next to it.
    pub fn advise(&self, length: usize) -> Advice {
        let class = length_class(length);
        let cells = &self.cells[class];
        let fitting = |units: usize| ((units / length.max(1)).max(1).ilog2() as usize).min(ROW_CLASSES - 1);
        let first = fitting(FIRST_BATCH_UNITS);
        let largest = if length > LONGEST_TO_GROW { first } else { fitting(MAX_BATCH_UNITS) };
        let cost = |index: usize| (cells[index].samples >= TRUSTED).then_some(cells[index].seconds_per_unit);
        let cheaper = |best: (usize, f64), next: (usize, f64)| if next.1 < best.1 * WORTHWHILE { next } else { best };
        // Under a light load only small batches are seen, and they must not win unopposed.
        let known = (0..=largest).filter_map(|index| Some((index, cost(index)?))).filter(|_| cost(first).is_some());
        let Some((best, least)) = known.reduce(cheaper) else {
            return Advice { rows: 1 << first, padding: FIRST_PADDING };
        };
        let rows = match self.batches[class] % (2 * EXPLORE_EVERY) {
            0 => (best + 1).min(largest),
            EXPLORE_EVERY => best.saturating_sub(1),
            _ => best,
        };
        // Padding may eat up to half of what batching gains.
        let padding = cost(0).map_or(FIRST_PADDING, |alone| ((1.0 - least / alone) / 2.0).max(0.01));
        Advice { rows: 1 << rows, padding }
    }

    fn nearest(&self, length: usize) -> Option<&[Cell; ROW_CLASSES]> {
        let class = length_class(length);
        let mut outwards = (0..LENGTH_CLASSES).flat_map(|distance| [class + distance, class.wrapping_sub(distance)]);
        outwards.find(|class| self.batches.get(*class).is_some_and(|count| *count > 0)).map(|class| &self.cells[class])
    }
}

fn length_class(length: usize) -> usize {
    (((length.max(1) as f64).log2() * 2.0) as usize).min(LENGTH_CLASSES - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs the advised batches on a made-up machine, and returns the size advised most often.
    fn settle(costs: &mut Costs, length: usize, microseconds: impl Fn(usize) -> usize) -> usize {
        let mut chosen = Vec::new();
        for _ in 0..1000 {
            let rows = costs.advise(length).rows;
            costs.record(length, rows, Duration::from_micros(microseconds(rows * length) as u64));
            chosen.push(rows);
        }
        chosen[900..].sort_unstable();
        chosen[950]
    }

    /// Models a machine with a fixed cost for each run, and a cache that holds 256 units.
    fn machine(units: usize) -> usize {
        500 + units * if units > 256 { 60 } else { 40 }
    }

    #[test]
    fn finds_the_cheapest_batch_for_each_length() {
        let mut costs = Costs::default();
        assert_eq!([8, 64, 300].map(|length| settle(&mut costs, length, machine)), [32, 4, 1]);
        assert!(costs.advise(8).padding > 0.1 && costs.advise(300).padding < 0.02);
    }

    #[test]
    fn only_short_items_grow_past_the_first_batch() {
        let rows = |length| settle(&mut Costs::default(), length, |units| 5000 + units);
        assert_eq!([128, 256, 512].map(rows), [8, 2, 1]);
    }

    #[test]
    fn follows_the_machine_when_it_changes() {
        let mut costs = Costs::default();
        settle(&mut costs, 64, machine);
        assert_eq!(settle(&mut costs, 64, |units| units * (20 + units / 3)), 1);
    }

    #[test]
    fn a_noisy_neighbour_does_not_change_the_best_size() {
        let mut costs = Costs::default();
        settle(&mut costs, 64, machine);
        let calm = costs.alone(64).unwrap();
        assert_eq!(settle(&mut costs, 64, |units| 2 * machine(units)), 4);
        assert!((costs.alone(64).unwrap().div_duration_f64(calm) - 2.0).abs() < 0.1);
    }

    #[test]
    fn estimates_unseen_lengths_and_shrugs_off_a_freeze() {
        let mut costs = Costs::default();
        assert_eq!(costs.alone(10), None);
        (0..20).for_each(|_| costs.record(100, 1, Duration::from_millis(10)));
        assert_eq!(costs.alone(400).map(|time| time.as_secs_f64().mul_add(1e3, 0.5) as u32), Some(40));
        costs.record(100, 1, Duration::from_secs(60));
        assert!(costs.alone(100).unwrap() < Duration::from_millis(14));
    }
}
