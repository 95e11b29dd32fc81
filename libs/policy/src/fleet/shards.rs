//! How a batch job is divided, and when a shard is given up or run twice.

use std::time::Duration;

/// This many shards let fast workers take more than slow ones, and are few enough that starting pods costs little.
const SHARDS_PER_WORKER: u64 = 8;
const MOST_SHARDS: u64 = 2048;
const SHORTEST_STRAGGLE: Duration = Duration::from_secs(60);

/// Returns the number of shards. `chunks` is about how many chunks the input has, if that is known.
pub fn count(workers: u32, chunks: Option<u64>) -> u32 {
    (u64::from(workers) * SHARDS_PER_WORKER).min(MOST_SHARDS).min(chunks.unwrap_or(u64::MAX)).max(1) as u32
}

/// A layout puts the input's files end to end, and cuts them into equal ranges. A shard reads only the files that reach
/// into its range.
pub struct Layout {
    /// The list has the start of each file, and then the end of the last.
    starts: Vec<u128>,
    shards: u128,
}

impl Layout {
    pub fn new(sizes: impl Iterator<Item = u64>, shards: u32) -> Self {
        let ends = sizes.scan(0, |end, size| {
            *end += u128::from(size.max(1));
            Some(*end)
        });
        Self { starts: std::iter::once(0).chain(ends).collect(), shards: shards.into() }
    }

    pub fn reads(&self, shard: u32, file: usize) -> bool {
        (self.shard_at(self.starts[file])..=self.shard_at(self.starts[file + 1] - 1)).contains(&shard)
    }

    /// Returns the shard that owns a chunk. A file's number of chunks is not known in advance, and reversing the bits
    /// spreads any number of them evenly over it.
    pub fn owner(&self, file: usize, chunk: usize) -> u32 {
        let start = self.starts[file];
        let size = self.starts[file + 1] - self.starts[file];
        self.shard_at(start + ((size * u128::from((chunk as u32).reverse_bits())) >> 32))
    }

    fn shard_at(&self, position: u128) -> u32 {
        (position * self.shards / self.starts[self.starts.len() - 1]) as u32
    }
}

/// Returns true if the exit codes of one shard's crashes mean that it has failed for good. An error that a worker
/// reports counts for more than a kill, since it is likelier to recur.
pub fn has_failed(exit_codes: impl Iterator<Item = i32>) -> bool {
    exit_codes.map(|code| if code > 128 { 1 } else { 3 }).sum::<u32>() >= 9
}

/// Returns how long a shard may run, once none is waiting, before a backup worker starts on it. That is twice the
/// median time, and at least `SHORTEST_STRAGGLE`.
pub fn straggles_after(mut finished: Vec<Duration>) -> Option<Duration> {
    finished.sort();
    finished.get(finished.len() / 2).map(|median| (*median * 2).max(SHORTEST_STRAGGLE))
}

/// Estimates a job's rows from those done so far and their share. It keeps two digits, so that a status seldom changes.
pub fn total_rows(rows: u64, share: f64) -> Option<u64> {
    let total = (rows > 0 && share > 0.0).then(|| (rows as f64 / share.min(1.0)) as u64)?;
    total.checked_next_multiple_of(10u64.pow(total.ilog10().saturating_sub(1)))
}

/// Estimates the time left. `share` is the part of the whole job that the `rows` done so far make up.
pub fn time_left(rows: u64, share: f64, rows_per_second: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(rows as f64 * (1.0 / share - 1.0).max(0.0) / rows_per_second).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_total_is_estimated_to_two_digits_and_is_never_below_the_rows_done() {
        let totals =
            [(0, 0.5), (5, 0.0), (5, 0.5), (1234, 0.1), (101, 1.5)].map(|(rows, share)| total_rows(rows, share));
        assert_eq!(totals, [None, None, Some(10), Some(13_000), Some(110)]);
    }

    #[test]
    fn there_are_many_more_shards_than_workers_unless_the_input_is_small() {
        assert_eq!([count(4, None), count(4, Some(5)), count(4, Some(0)), count(1000, None)], [32, 5, 1, 2048]);
    }

    #[test]
    fn shards_are_even_whatever_the_files_and_read_little_more_than_their_own() {
        for (chunks, most_read) in [(vec![1000], 1), (vec![900, 0, 50, 1, 49], 5), (vec![2; 500], 73)] {
            let layout = Layout::new(chunks.iter().map(|chunks| *chunks as u64 * 1000), 7);
            let mut owned = [0; 7];
            for (file, chunk) in chunks.iter().enumerate().flat_map(|(file, n)| (0..*n).map(move |at| (file, at))) {
                assert!(layout.reads(layout.owner(file, chunk), file));
                owned[layout.owner(file, chunk) as usize] += 1;
            }
            assert!(owned.iter().all(|count| (138..=148).contains(count)), "{owned:?}");
            assert!((0..7).all(|it| (0..chunks.len()).filter(|file| layout.reads(it, *file)).count() <= most_read));
        }
    }

    #[test]
    fn three_errors_or_nine_kills_fail_a_shard() {
        let verdicts = [&[1; 2][..], &[1; 3], &[137; 8], &[137; 9]].map(|codes| has_failed(codes.iter().copied()));
        assert_eq!(verdicts, [false, true, false, true]);
    }

    #[test]
    fn nothing_is_estimated_without_evidence() {
        assert_eq!([straggles_after(vec![]), time_left(0, 0.0, 5.0), time_left(9, 0.5, 0.0)], [None; 3]);
        assert_eq!(time_left(1000, 0.25, 10.0), Some(Duration::from_secs(300)));
        assert_eq!(straggles_after([50, 900, 40].map(Duration::from_secs).into()), Some(Duration::from_secs(100)));
    }
}
