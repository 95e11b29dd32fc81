//! Notices when the wall clock is set, by comparing it with a monotonic clock.

use std::time::Duration;

/// Slewing, and a thread that is held up between its two readings, stay under this many seconds.
const SMALLEST_JUMP: f64 = 5.0;
/// The wall clock is distrusted for this long after a jump, since one is often followed by another.
const DOUBTED_FOR: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub struct WallClock {
    offset: Option<f64>,
    doubted_until: Duration,
}

impl WallClock {
    pub fn has_just_jumped(&mut self, uptime: Duration, unix_time: Duration) -> bool {
        let offset = unix_time.as_secs_f64() - uptime.as_secs_f64();
        if self.offset.replace(offset).is_some_and(|before| (offset - before).abs() > SMALLEST_JUMP) {
            self.doubted_until = uptime + DOUBTED_FOR;
        }
        uptime < self.doubted_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_either_way_is_doubted_for_a_while_and_drift_is_not() {
        let mut clock = WallClock::default();
        let readings = [(0, 9000), (10, 9012), (11, 5000), (40, 5029), (41, 5030), (42, 9999)];
        let doubts =
            readings.map(|(up, wall)| clock.has_just_jumped(Duration::from_secs(up), Duration::from_secs(wall)));
        assert_eq!(doubts, [false, false, true, true, false, true]);
    }
}
