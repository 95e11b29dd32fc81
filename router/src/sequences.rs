//! The sequences that are under way at one replica. Hashing finds a sequence's replica only while the list stays as it
//! is, so these keep it there when replicas come and go.

use std::{collections::HashMap, time::Duration};

use gleaner_policy::fleet::balance::Key;

use crate::inspect::Sequence;

/// A sequence is forgotten after this long with no request. Triton's own default is a second.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Further sequences are placed by their hashes alone.
const MOST_SEQUENCES: usize = 8192;

/// The map gives the time of each sequence's latest request.
#[derive(Default)]
pub struct Sequences(HashMap<Key, Duration>);

impl Sequences {
    pub fn has(&self, now: Duration, key: Key) -> bool {
        self.0.get(&key).is_some_and(|latest| now - *latest < IDLE_TIMEOUT)
    }

    pub fn note(&mut self, now: Duration, sequence: Sequence) {
        self.forget(sequence.key);
        if !sequence.is_end && self.0.len() < MOST_SEQUENCES {
            self.0.insert(sequence.key, now);
        }
    }

    pub fn forget(&mut self, key: Key) {
        self.0.remove(&key);
    }

    pub fn forget_idle(&mut self, now: Duration) {
        self.0.retain(|_, latest| now - *latest < IDLE_TIMEOUT);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
