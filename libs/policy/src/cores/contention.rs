//! Tells a rival that keeps rewriting cpusets from the kubelet and systemd, which do so rarely.

use std::{collections::VecDeque, time::Duration};

const MEMORY: Duration = Duration::from_secs(60);
/// The kubelet's loop runs every 10 s, so it cannot cause this many repairs within `MEMORY`.
const REPAIRS_OF_ONE_FILE: usize = 10;

#[derive(Clone, Debug, Default)]
pub struct Repairs(VecDeque<(Duration, String)>);

impl Repairs {
    /// Records a repair, and returns true if this file has now been repaired too often.
    pub fn record(&mut self, now: Duration, file: &str) -> bool {
        while self.0.pop_front_if(|(at, _)| now - *at > MEMORY).is_some() {}
        self.0.push_back((now, file.into()));
        self.0.iter().filter(|(_, repaired)| repaired == file).count() >= REPAIRS_OF_ONE_FILE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rival_is_noticed_and_a_busy_kubelet_is_not() {
        let is_noticed = |period: u64, files: usize| {
            let mut repairs = Repairs::default();
            (0..100).any(|turn| {
                (0..files).any(|file| repairs.record(Duration::from_secs(turn * period), &file.to_string()))
            })
        };
        assert!(is_noticed(1, 1) && is_noticed(5, 1) && !is_noticed(10, 50));
    }
}
