//! Which replica a request goes to, and when it is sent again.

use std::time::Duration;

/// One answer has this weight in an average.
const WEIGHT: f64 = 0.125;
/// A replica that has been idle for this long is measured afresh, since it may have gained cores.
const FORGET_AFTER: Duration = Duration::from_secs(10);
/// An answer is overdue when it has taken this many times as long as expected.
const OVERDUE: f64 = 4.0;
/// A higher tier is used unless an answer is expected within this share of the target.
const PROMPT: f64 = 0.75;

/// A router keeps this state for each replica.
#[derive(Clone, Copy, Debug, Default)]
pub struct Replica {
    in_flight: u32,
    /// Each place in the replica's queue adds this many seconds to an answer.
    pace: Option<f64>,
    /// The replica last answered, or was given work after having none, at this time.
    last_active: Duration,
    avoided_until: Duration,
}

/// A ticket stands for one request at one replica.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    sent: Duration,
    /// Places in the queue are counted from 1.
    place: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Answered,
    /// The replica declined the request. Errors come fast, so they say nothing of speed.
    Declined,
    /// The replica had an error of its own.
    Failed,
    /// The replica is overloaded or stopping.
    Refused,
    Unreachable,
    /// The client left, or another replica answered first.
    Abandoned,
}

impl Replica {
    pub fn begin(&mut self, now: Duration) -> Ticket {
        if self.in_flight == 0 {
            self.pace = self.known_pace(now);
            self.last_active = now;
        }
        self.in_flight += 1;
        Ticket { sent: now, place: self.in_flight }
    }

    pub fn end(&mut self, now: Duration, ticket: Ticket, outcome: Outcome) {
        self.in_flight -= 1;
        let seen = (now - ticket.sent).as_secs_f64() / f64::from(ticket.place);
        match outcome {
            Outcome::Answered => self.pace = Some(average(self.pace, seen)),
            Outcome::Abandoned => self.pace = Some(self.pace.unwrap_or(0.0).max(seen)),
            Outcome::Refused => self.avoided_until = now + Duration::from_millis(100),
            Outcome::Unreachable => self.avoided_until = now + Duration::from_secs(2),
            Outcome::Failed => self.avoided_until = now + Duration::from_secs(1),
            // Otherwise a replica that declines everything would stay unmeasured, and so always be chosen first.
            Outcome::Declined => _ = self.pace.get_or_insert(1.0),
        }
        if outcome != Outcome::Abandoned || self.in_flight == 0 {
            self.last_active = now;
        }
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight > 0
    }

    pub fn is_avoided(&self, now: Duration) -> bool {
        now < self.avoided_until
    }

    /// Returns true if the replica has answered nothing for far longer than usual, and for half of the target. It has
    /// then probably lost its cores.
    pub fn is_stalled(&self, now: Duration, target: Duration) -> bool {
        let usual = self.pace.map_or(target.as_secs_f64(), |pace| pace * OVERDUE);
        self.silence(now) > usual.max(target.as_secs_f64() / 2.0)
    }

    fn silence(&self, now: Duration) -> f64 {
        if self.in_flight == 0 { 0.0 } else { now.saturating_sub(self.last_active).as_secs_f64() }
    }

    fn known_pace(&self, now: Duration) -> Option<f64> {
        self.pace.filter(|_| self.in_flight > 0 || now.saturating_sub(self.last_active) < FORGET_AFTER)
    }

    /// Returns how long a new request should take. Silence counts as pace, so a replica that stops is avoided before
    /// any answer shows it.
    fn expected_seconds(&self, now: Duration) -> f64 {
        self.known_pace(now).unwrap_or(0.0).max(self.silence(now)) * f64::from(self.in_flight + 1)
    }
}

impl Ticket {
    /// Returns what the request cost a replica with this many cores, which the requests in its queue shared.
    pub fn core_seconds(&self, now: Duration, cores: u32) -> f64 {
        (now - self.sent).as_secs_f64() * (f64::from(cores) / f64::from(self.place)).min(1.0)
    }
}

/// Returns the replica that should answer soonest, in the lowest tier that has a prompt one, so that higher tiers stay
/// idle. Each replica comes with its tier. Ties go to the first.
pub fn choose<'a, Id>(
    now: Duration,
    target: Duration,
    replicas: impl Iterator<Item = (Id, &'a Replica, u32)>,
) -> Option<Id> {
    let rank = |it: &Replica, tier: u32| {
        let seconds = it.expected_seconds(now);
        let is_slow = seconds > target.as_secs_f64() * PROMPT;
        // Floats that are not negative sort as their bits do.
        (it.is_avoided(now), is_slow, if is_slow { 0 } else { tier }, seconds.to_bits(), it.in_flight)
    };
    replicas.min_by_key(|(_, replica, tier)| rank(replica, *tier)).map(|(id, ..)| id)
}

/// Updates a moving average, which one outlier cannot move far.
pub fn average(known: Option<f64>, seen: f64) -> f64 {
    known.filter(|known| *known > 0.0).map_or(seen, |known| known + WEIGHT * (seen.min(known * 8.0) - known))
}

/// The budget keeps retries to a fifth of the requests, beyond a reserve for all that one replica may have held.
#[derive(Clone, Copy, Debug, Default)]
pub struct RetryBudget {
    debt: f64,
}

impl RetryBudget {
    pub const RESERVE: f64 = 256.0;

    pub fn earn(&mut self) {
        self.debt = (self.debt - 0.2).max(0.0);
    }

    pub fn spend(&mut self) -> bool {
        let is_allowed = self.debt + 1.0 <= Self::RESERVE;
        self.debt += f64::from(is_allowed);
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    /// Returns a replica that has just answered in this time.
    fn measured(millis: u64) -> Replica {
        let mut replica = Replica::default();
        let ticket = replica.begin(ms(100 - millis));
        replica.end(ms(100), ticket, Outcome::Answered);
        replica
    }

    fn send(now: u64, replicas: &mut [Replica]) -> usize {
        send_by_tier(now, replicas, &[0; 3])
    }

    fn send_by_tier(now: u64, replicas: &mut [Replica], tiers: &[u32]) -> usize {
        let offered = replicas.iter().enumerate().map(|(index, it)| (index, it, tiers[index]));
        let index = choose(ms(now), ms(200), offered).unwrap();
        replicas[index].begin(ms(now));
        index
    }

    #[test]
    fn a_burst_is_shared_by_speed() {
        let mut replicas = [measured(41), measured(10)];
        assert_eq!([(); 10].map(|()| send(100, &mut replicas)), [1, 1, 1, 1, 0, 1, 1, 1, 1, 0]);
    }

    #[test]
    fn standbys_wake_one_at_a_time_and_only_when_the_rest_would_be_late() {
        let mut replicas = [measured(60), measured(70), measured(10)];
        assert_eq!([(); 5].map(|()| send_by_tier(100, &mut replicas, &[0, 1, 2])), [0, 0, 1, 1, 2]);
    }

    #[test]
    fn a_replica_that_falls_silent_is_shunned_and_then_stalled() {
        let mut replicas = [measured(10), measured(40)];
        assert_eq!([send(100, &mut replicas), send(121, &mut replicas)], [0, 1]);
        assert!(!replicas[0].is_stalled(ms(190), ms(200)) && replicas[0].is_stalled(ms(210), ms(200)));
        assert!(!replicas[1].is_stalled(ms(270), ms(200)));
    }

    #[test]
    fn fast_failures_attract_no_requests() {
        for outcome in [Outcome::Declined, Outcome::Refused, Outcome::Unreachable, Outcome::Abandoned] {
            let mut replicas = [measured(40), measured(10)];
            for _ in 0..50 {
                let ticket = replicas[0].begin(ms(100));
                replicas[0].end(ms(100), ticket, outcome);
            }
            assert_eq!(send(3000, &mut replicas), 1, "{outcome:?}");
        }
    }

    #[test]
    fn nor_do_they_at_a_replica_that_has_never_answered() {
        for outcome in [Outcome::Declined, Outcome::Failed] {
            let mut replicas = [Replica::default(), measured(10)];
            let ticket = replicas[0].begin(ms(100));
            replicas[0].end(ms(100), ticket, outcome);
            assert_eq!(send(900, &mut replicas), 1, "{outcome:?}");
        }
    }

    #[test]
    fn a_slow_replica_is_tried_again_in_time_with_one_request() {
        let mut replicas = [measured(10), measured(90)];
        replicas[0].last_active = ms(9000);
        assert_eq!([send(10_200, &mut replicas), send(10_211, &mut replicas)], [1, 0]);
    }

    #[test]
    fn retries_are_a_fifth_of_requests_once_the_reserve_is_spent() {
        let mut budget = RetryBudget::default();
        let retried = (0..10_000).filter(|_| (budget.earn(), budget.spend()).1).count();
        assert!((2250..=2256).contains(&retried), "{retried}");
    }
}
