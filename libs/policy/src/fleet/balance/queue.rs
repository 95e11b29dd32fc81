//! A replica as a queue of plain requests, which it answers in turn.

use std::time::Duration;

use super::{FORGET_AFTER, Outcome, Ticket, average};

/// An answer is overdue when it has taken this many times as long as expected.
const OVERDUE: f64 = 4.0;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Queue {
    /// Answers that are waiting for their clients are left out of this count, and are counted in `paused`.
    in_flight: u32,
    paused: u32,
    /// Each place in the queue adds this many seconds to an answer.
    pace: Option<f64>,
    /// The replica last answered, or was given work after having none, at this time.
    last_active: Duration,
}

impl Queue {
    pub fn in_flight(&self) -> u32 {
        self.in_flight + self.paused
    }

    /// Adds a request, and returns its place, counted from 1.
    pub fn begin(&mut self, now: Duration) -> u32 {
        if self.in_flight == 0 {
            self.pace = self.known_pace(now);
            self.last_active = now;
        }
        self.in_flight += 1;
        self.in_flight
    }

    pub fn pause(&mut self) {
        self.in_flight -= 1;
        self.paused += 1;
    }

    pub fn resume(&mut self, now: Duration) {
        if self.in_flight == 0 {
            self.last_active = now;
        }
        self.paused -= 1;
        self.in_flight += 1;
    }

    pub fn end(&mut self, now: Duration, ticket: &Ticket, outcome: Outcome) {
        self.in_flight -= 1;
        let seen = ticket.elapsed(now).as_secs_f64() / f64::from(ticket.place);
        match outcome {
            Outcome::Answered => self.pace = Some(average(self.pace, seen)),
            Outcome::Abandoned => self.pace = Some(self.pace.unwrap_or(0.0).max(seen)),
            // Otherwise a replica that declines everything would stay unmeasured, and so always be chosen first.
            Outcome::Declined => _ = self.pace.get_or_insert(1.0),
            Outcome::Refused | Outcome::Unreachable | Outcome::Failed => {}
        }
        if outcome != Outcome::Abandoned || self.in_flight == 0 {
            self.last_active = now;
        }
    }

    pub fn is_stalled(&self, now: Duration, target: Duration) -> bool {
        let usual = self.pace.map_or(target.as_secs_f64(), |pace| pace * OVERDUE);
        self.silence(now) > usual.max(target.as_secs_f64() / 2.0)
    }

    /// Returns how long a new request should take. Silence counts as pace, so a replica that stops is avoided before
    /// any answer shows it.
    pub fn expected_seconds(&self, now: Duration) -> f64 {
        self.known_pace(now).unwrap_or(0.0).max(self.silence(now)) * f64::from(self.in_flight + 1)
    }

    fn silence(&self, now: Duration) -> f64 {
        if self.in_flight == 0 { 0.0 } else { now.saturating_sub(self.last_active).as_secs_f64() }
    }

    fn known_pace(&self, now: Duration) -> Option<f64> {
        self.pace.filter(|_| self.in_flight > 0 || now.saturating_sub(self.last_active) < FORGET_AFTER)
    }
}
