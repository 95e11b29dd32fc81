//! How often a server is read. Each reading costs the server some of the process that also streams its answers.

use std::{collections::VecDeque, time::Duration};

use super::{profile::Target, server::horizon};

/// By default, readings are at least this far apart.
pub const PERIOD: Duration = Duration::from_millis(50);
/// Readings take at most 3% of the server's time. This is less, since the quickest is cheaper than the mean.
const SHARE: f64 = 0.027;
/// A page's cost is the quickest of this many readings. The slower ones also waited for the server's other work.
const REMEMBERED: usize = 9;
/// No clock stays locked if readings are further apart than this, and than this many periods.
const LONGEST: (Duration, u32) = (Duration::from_secs(5), 20);

#[derive(Clone, Debug)]
pub struct Pacing {
    period: Duration,
    recent: VecDeque<Duration>,
}

impl Pacing {
    pub fn new(targets: &[Target], shortest: Duration) -> Self {
        // A loose target needs fewer readings.
        Self { period: (horizon(targets) / 8).min(Duration::from_millis(500)).max(shortest), recent: VecDeque::new() }
    }

    /// Records how long the server took to send its page.
    pub fn observe(&mut self, took: Duration) {
        self.recent.truncate(REMEMBERED - 1);
        self.recent.push_front(took);
    }

    /// Returns the time from the start of one reading to the start of the next.
    pub fn pause(&self) -> Duration {
        // A first page is slow, since it opens a connection and warms the server's code.
        let cost = self.recent.iter().min().filter(|_| self.recent.len() > 1);
        cost.map_or(self.period, |cost| cost.div_f64(SHARE).max(self.period))
    }

    pub fn is_too_slow(&self) -> bool {
        self.pause() > LONGEST.0.max(self.period * LONGEST.1)
    }
}

#[test]
fn a_costly_page_is_read_less_often_and_a_busy_server_is_not() {
    let paced = |millis: &[u64]| {
        let mut pacing = Pacing::new(&super::profile::tests::p99(1000), PERIOD);
        millis.iter().for_each(|took| pacing.observe(Duration::from_millis(*took)));
        (pacing.pause().as_millis(), pacing.is_too_slow())
    };
    assert_eq!([paced(&[900]), paced(&[900, 1]), paced(&[10, 60, 80])], [(125, false), (125, false), (370, false)]);
    assert_eq!(paced(&[&[1], &[200; 9][..]].concat()), (7407, true));
}
