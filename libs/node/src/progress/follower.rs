//! Follows the logs of a pod's containers, which the kubelet keeps as `CONTAINER/RESTARTS.log`.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use gleaner_policy::cores::guard::Reading;
use regex::Regex;

use super::{
    cri::Decoder,
    formats::recognise,
    steps::{ContainerId, StepCounter},
    tail::Tail,
};

/// A tenant's own pattern can be made slow, so it sees only the start of each line, and is not tried again after this
/// long in one reading. The log is then left alone for a hundred times as long as the reading took.
const PATTERN_TIME: Duration = Duration::from_millis(50);
const PATTERN_BYTES: usize = 1024;

/// Counts the training steps that a pod logs.
pub struct LogFollower {
    pod_logs: PathBuf,
    pattern: Option<Regex>,
    /// Each container's log is keyed by its folder.
    logs: BTreeMap<PathBuf, ContainerLog>,
    steps: StepCounter,
    rests_until: Instant,
}

struct ContainerLog {
    id: ContainerId,
    restarts: u32,
    tail: Tail,
    decoder: Decoder,
}

impl LogFollower {
    /// `pod_logs` is the pod's folder under `/var/log/pods`, which need not exist yet. If there is a `pattern`, it
    /// replaces the built-in formats, and its first group is the step number.
    pub fn new(pod_logs: PathBuf, pattern: Option<Regex>) -> Self {
        Self { pod_logs, pattern, logs: BTreeMap::new(), steps: StepCounter::default(), rests_until: Instant::now() }
    }

    /// Returns the steps counted so far, with the runtime's timestamp of the last. The total never falls, and the
    /// reading stays the same until another step is logged.
    ///
    /// It reads a bounded amount from the end of each log. A log that cannot be read is tried again next time.
    pub fn read(&mut self) -> Option<Reading> {
        let start = Instant::now();
        if start >= self.rests_until {
            for entry in fs::read_dir(&self.pod_logs).into_iter().flatten().flatten() {
                self.follow(entry.path(), start + PATTERN_TIME);
            }
            if self.pattern.is_some() && start.elapsed() > PATTERN_TIME {
                self.rests_until = start + start.elapsed() * 100;
            }
        }
        self.steps.reading()
    }

    fn follow(&mut self, folder: PathBuf, deadline: Instant) -> Option<()> {
        let restarts = latest_restart(&folder)?;
        let path = folder.join(format!("{restarts}.log"));
        let pattern = self.pattern.as_ref();
        let Some(log) = self.logs.get_mut(&folder) else {
            let tail = Tail::open(&path).ok()?;
            let log = ContainerLog { id: self.logs.len(), restarts, tail, decoder: Decoder::default() };
            self.logs.entry(folder).or_insert(log).read(pattern, deadline, &mut self.steps);
            return Some(());
        };
        // In the middle of a rotation, the latest file is that of the run before.
        let is_replaced = restarts >= log.restarts && log.tail.is_replaced_by(&path);
        log.read(pattern, deadline, &mut self.steps);
        if is_replaced {
            log.tail = Tail::open(&path).ok()?;
            if std::mem::replace(&mut log.restarts, restarts) != restarts {
                log.decoder = Decoder::default();
                self.steps.restart(log.id);
            }
            log.read(pattern, deadline, &mut self.steps);
        }
        Some(())
    }
}

impl ContainerLog {
    fn read(&mut self, pattern: Option<&Regex>, deadline: Instant, steps: &mut StepCounter) {
        let appended = self.tail.read().unwrap_or_default();
        if appended.has_skipped {
            self.decoder = Decoder::default();
            steps.skip(self.id);
        }
        self.decoder.decode(&appended.records, |at, line| {
            if pattern.is_some() && Instant::now() > deadline {
                steps.skip(self.id);
                return true;
            }
            let line = if pattern.is_some() { &line[..line.floor_char_boundary(PATTERN_BYTES)] } else { line };
            recognise(line, pattern).map(|report| steps.observe(self.id, at, report)).is_some()
        });
    }
}

/// Returns the highest restart count among a container's logs. Rotated files have a timestamp after
/// `.log`, and so are skipped.
fn latest_restart(folder: &Path) -> Option<u32> {
    let restarts = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".log")?.parse().ok();
    fs::read_dir(folder).ok()?.flatten().filter_map(restarts).max()
}
