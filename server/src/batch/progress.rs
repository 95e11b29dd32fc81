//! A bar on a terminal, and a log line now and then elsewhere.

use std::time::{Duration, Instant};

use gleaner_telemetry::reports::ShardProgress;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use prometheus::CounterVec;
use tokio::sync::watch;

use super::output::Tally;

const DRAW_PERIOD: Duration = Duration::from_millis(250);
const LOG_PERIOD: Duration = Duration::from_secs(10);
const BAR_STEPS: u64 = 1000;

/// Tracks a shard's progress. The number of rows is not known ahead, so the share that is done goes by
/// the input's bytes.
pub struct Progress {
    pub tally: Tally,
    bar: ProgressBar,
    rows: CounterVec,
    reports: watch::Sender<ShardProgress>,
    /// The worker's report stood so when this shard began.
    before: ShardProgress,
    total_bytes: f64,
    passed_bytes: f64,
    /// This run has worked on this many rows and bytes, not counting skipped ones.
    worked: (u64, f64),
    /// Each worker reads this many bytes for every one that it works on.
    stride: f64,
    start: Instant,
    shown: Instant,
}

impl Progress {
    pub fn new(
        total_bytes: u64,
        own_bytes: u64,
        rows: CounterVec,
        reports: watch::Sender<ShardProgress>,
    ) -> anyhow::Result<Self> {
        let bar = ProgressBar::new(BAR_STEPS).with_style(ProgressStyle::with_template("{wide_bar} {msg}")?);
        let start = Instant::now();
        let total_bytes = total_bytes.max(1) as f64;
        let before = *reports.borrow();
        Ok(Self {
            tally: Tally::default(),
            bar,
            rows,
            reports,
            before,
            total_bytes,
            passed_bytes: 0.0,
            worked: (0, 0.0),
            stride: total_bytes / own_bytes.max(1) as f64,
            start,
            shown: start,
        })
    }

    /// Counts rows and bytes as done, as for a chunk that an earlier run finished or that belongs to another shard.
    pub fn skip(&mut self, tally: Tally, bytes: f64) {
        self.tally = Tally { rows: self.tally.rows + tally.rows, rejected: self.tally.rejected + tally.rejected };
        self.passed_bytes += bytes;
        self.show();
    }

    pub fn count_row(&mut self, is_rejected: bool, bytes: f64) {
        self.rows.with_label_values(&[if is_rejected { "rejected" } else { "answered" }]).inc();
        self.worked = (self.worked.0 + 1, self.worked.1 + bytes);
        self.skip(Tally { rows: 1, rejected: is_rejected.into() }, bytes);
    }

    fn show(&mut self) {
        let seconds = self.start.elapsed().as_secs_f64();
        let share = (self.passed_bytes / self.total_bytes).min(1.0);
        let Tally { rows, rejected } = self.tally;
        let rows_per_second = self.worked.0 as f64 / seconds.max(1e-3);
        self.reports.send_replace(ShardProgress {
            rows: self.before.rows + rows,
            rejected: self.before.rejected + rejected,
            rows_per_second,
            share,
            ..self.before
        });
        if self.shown.elapsed() < if self.bar.is_hidden() { LOG_PERIOD } else { DRAW_PERIOD } {
            return;
        }
        self.shown = Instant::now();
        let left =
            Duration::try_from_secs_f64((1.0 - share) * self.total_bytes / self.stride * seconds / self.worked.1);
        let left = left.map_or("unknown time".into(), |left| HumanDuration(left).to_string());
        let text = format!(
            "{:.0}%, {rows} rows, {rejected} rejected, {:.0} rows/s, {left} left",
            share * 100.0,
            rows_per_second
        );
        if self.bar.is_hidden() {
            tracing::info!("{text}");
        }
        self.bar.set_position((share * BAR_STEPS as f64) as u64);
        self.bar.set_message(text);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
