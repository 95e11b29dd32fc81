//! What the instances, the tuner and the requests share, under one lock.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use super::Job;
use crate::{
    runtime::Session,
    serving::{
        capacity::Capacity,
        costs::Costs,
        freezes::Freezes,
        queue::{Outlook, Queue},
    },
};

const RECENT_LENGTHS: usize = 256;
/// Each batch has this weight in the moving averages of `State::pace`.
const PACE_WEIGHT: f64 = 0.05;

pub(super) struct State {
    pub queue: Queue<Job>,
    pub session: Arc<Session>,
    pub cores: usize,
    pub instances: usize,
    /// The map gives the time at which each running batch should end, by its instance.
    pub running: BTreeMap<usize, Duration>,
    /// Costs are keyed by the count of threads.
    pub costs: BTreeMap<usize, Costs>,
    pub capacity: Capacity,
    pub freezes: Freezes,
    /// The pace is the ratio of two moving averages: batches' real times and their estimated times.
    pace: (f64, f64),
    recent_lengths: VecDeque<usize>,
}

impl State {
    pub fn new(session: Session) -> Self {
        Self {
            queue: Queue::default(),
            session: session.into(),
            cores: 0,
            instances: 0,
            running: BTreeMap::new(),
            costs: BTreeMap::new(),
            capacity: Capacity::default(),
            freezes: Freezes::default(),
            pace: (0.0, 0.0),
            recent_lengths: VecDeque::new(),
        }
    }

    /// Sets the costs of the present session.
    pub fn adopt_costs(&mut self, costs: Costs) {
        self.costs.insert(self.session.threads, costs);
    }

    /// Returns the estimated time to run one item alone, which is zero until something has been timed.
    pub fn cost(&self, length: usize) -> Duration {
        let present = self.costs.get(&self.session.threads).and_then(|costs| costs.alone(length));
        present.or_else(|| self.costs.values().find_map(|costs| costs.alone(length))).unwrap_or_default()
    }

    pub fn outlook(&self, now: Duration) -> Outlook {
        // A batch that is overdue still holds its instance.
        let running = self.running.values().map(|end| end.saturating_sub(now).max(Duration::from_micros(1))).sum();
        let pace = if self.pace.1 > 0.0 { self.pace.0 / self.pace.1 } else { 1.0 };
        Outlook { now, instances: self.instances, running, pace }
    }

    /// Adds a batch to the pace. One that took far longer than its estimate was preempted, so its time is capped.
    pub fn note_pace(&mut self, took: Duration, estimate: Duration) {
        let follow = |average: f64, time: Duration| average + PACE_WEIGHT * (time.as_secs_f64() - average);
        self.pace = (follow(self.pace.0, took.min(estimate * 4)), follow(self.pace.1, estimate));
    }

    pub fn note_length(&mut self, length: usize) {
        self.recent_lengths.truncate(RECENT_LENGTHS - 1);
        self.recent_lengths.push_front(length);
    }

    /// Returns the length that this share of recent items did not exceed.
    pub fn recent_length(&self, share: f64) -> Option<usize> {
        let mut lengths = Vec::from(self.recent_lengths.clone());
        lengths.sort_unstable();
        lengths.get((lengths.len() as f64 * share) as usize).copied()
    }
}
