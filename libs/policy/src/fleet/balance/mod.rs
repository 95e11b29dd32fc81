//! Which replica a request goes to, and when it is sent again.
//!
//! A caller [`choose`]s a replica, and then tells it of the request's [`begin`](Replica::begin), its
//! [`first_token`](Replica::first_token), each [`gap`](Replica::gap) and its [`end`](Replica::end).

mod affinity;
mod batch;
mod choice;
mod queue;
mod retries;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use self::{affinity::Key, choice::choose, retries::RetryBudget};
use self::{batch::Batch, queue::Queue};
use crate::clocks::profile::{Metric, Target};

/// One answer has this weight in an average.
const WEIGHT: f64 = 0.125;
/// A replica that has been idle for this long is measured afresh, since it may have gained cores or a faster clock.
const FORGET_AFTER: Duration = Duration::from_secs(10);

/// These are a service's tightest targets, one for each metric.
#[derive(Clone, Copy, Debug, Default)]
pub struct Targets {
    pub latency: Option<Duration>,
    pub first_token: Option<Duration>,
    pub gap: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Request {
    pub work: Work,
    pub affinity: Option<Affinity>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Work {
    /// The request waits its turn in a queue, and takes about as long as any other.
    #[default]
    Plain,
    /// The request joins a running batch. Its first token can be seen only if it is streamed.
    Generation { prompt_bytes: usize, is_streamed: bool },
    /// The request costs next to nothing, as a health check does, so its speed says nothing of the replica's.
    Trivial,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Affinity {
    /// Generations with this key share a prefix, so they go to one active replica unless that would make them late.
    Prefix(Key),
    /// Requests with this key share state, so they go to one replica whatever its tier, load or health.
    Sequence(Key),
}

/// A router keeps this state for each replica.
#[derive(Clone, Copy, Debug, Default)]
pub struct Replica {
    name: Key,
    in_flight: u32,
    queue: Queue,
    batch: Batch,
    avoided_until: Duration,
    /// An answer that is not streamed shows no token times, so for it the replica is full with this many generations.
    pub most_in_flight: Option<u32>,
}

/// A ticket stands for one request at one replica.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    work: Work,
    sent: Duration,
    /// The request shared the replica with this many, counting itself, when it was sent.
    place: u32,
    /// The prompt has this size. It is `None` unless a first token is still awaited.
    prefilling: Option<usize>,
    /// The answer has been waiting for its client since this time.
    paused_at: Option<Duration>,
    /// Earlier pauses took this long in all.
    paused_for: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Answered,
    /// The request ended in a way that says nothing of speed, such as an error of the client's, which comes fast.
    Declined,
    /// The replica had an error of its own.
    Failed,
    /// The replica is overloaded or stopping.
    Refused,
    Unreachable,
    /// The client left, or another replica answered first.
    Abandoned,
}

impl Targets {
    pub fn of(targets: &[Target]) -> Self {
        let tightest = |metric| targets.iter().filter(|it| it.metric == metric).map(|it| it.latency).min();
        Self {
            latency: tightest(Metric::Latency),
            first_token: tightest(Metric::TimeToFirstToken),
            gap: tightest(Metric::InterTokenLatency),
        }
    }

    pub fn are_for_tokens(&self) -> bool {
        self.first_token.is_some() || self.gap.is_some()
    }

    /// Returns the time within which a whole answer is wanted, which is a minute if no target says.
    pub fn deadline(&self) -> Duration {
        self.latency.unwrap_or(Duration::from_secs(60))
    }
}

impl Request {
    /// Returns a streamed generation. Requests with the same `prefix` prefer the same replica.
    pub fn stream(prompt_bytes: usize, prefix: Option<Key>) -> Self {
        Self { work: Work::Generation { prompt_bytes, is_streamed: true }, affinity: prefix.map(Affinity::Prefix) }
    }
}

impl Replica {
    /// Affinity goes by the name, so each replica needs its own, and every router must give it the same one.
    pub fn named(name: &str) -> Self {
        Self { name: Key::of(name), ..Self::default() }
    }

    pub fn begin(&mut self, now: Duration, request: &Request) -> Ticket {
        self.in_flight += 1;
        let (place, prefilling) = match request.work {
            Work::Plain => (self.queue.begin(now), None),
            Work::Generation { prompt_bytes, is_streamed } => {
                let prefilling = is_streamed.then_some(prompt_bytes);
                (self.batch.begin(now, prefilling), prefilling)
            }
            Work::Trivial => (1, None),
        };
        Ticket { work: request.work, sent: now, place, prefilling, paused_at: None, paused_for: Duration::ZERO }
    }

    pub fn first_token(&mut self, now: Duration, ticket: &mut Ticket) {
        if let Some(prompt_bytes) = ticket.prefilling.take() {
            self.batch.first_token(now, ticket.sent + ticket.paused_for, prompt_bytes);
        }
    }

    /// Records the time between two tokens of any one of the replica's streams.
    pub fn gap(&mut self, now: Duration, gap: Duration, targets: &Targets) {
        self.batch.gap(now, targets.gap.is_some_and(|target| gap > target));
    }

    /// Notes that the answer is waiting for its client to read. That time is not held against the replica.
    pub fn pause(&mut self, now: Duration, ticket: &mut Ticket) {
        if ticket.paused_at.is_none() {
            ticket.paused_at = Some(now);
            if ticket.work == Work::Plain {
                self.queue.pause();
            }
        }
    }

    pub fn resume(&mut self, now: Duration, ticket: &mut Ticket) {
        let Some(pause) = ticket.paused_at.take().map(|at| now.saturating_sub(at)) else { return };
        ticket.paused_for += pause;
        if ticket.work == Work::Plain {
            self.queue.resume(now);
        }
    }

    pub fn end(&mut self, now: Duration, mut ticket: Ticket, outcome: Outcome) {
        self.resume(now, &mut ticket);
        self.in_flight -= 1;
        match ticket.work {
            Work::Plain => self.queue.end(now, &ticket, outcome),
            Work::Generation { .. } => self.batch.end(now, &ticket, outcome),
            Work::Trivial => {}
        }
        match outcome {
            Outcome::Unreachable => self.avoided_until = now + Duration::from_secs(2),
            // A server may answer a check with an error, as for a model that it lacks, and yet serve well.
            _ if ticket.work == Work::Trivial => {}
            Outcome::Refused => self.avoided_until = now + Duration::from_millis(100),
            Outcome::Failed => self.avoided_until = now + Duration::from_secs(1),
            Outcome::Answered | Outcome::Declined | Outcome::Abandoned => {}
        }
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight > 0
    }

    /// Returns the number of requests in flight, apart from trivial ones.
    pub fn load(&self) -> u32 {
        self.queue.in_flight() + self.batch.in_flight()
    }

    pub fn is_avoided(&self, now: Duration) -> bool {
        now < self.avoided_until
    }

    /// Returns true if the replica has answered nothing for far longer than usual, and for half of the deadline. A long
    /// request looks just the same, so this alone is no reason to send one again.
    pub fn is_stalled(&self, now: Duration, targets: &Targets) -> bool {
        self.queue.is_stalled(now, targets.deadline()) || self.batch.silence(now) > targets.deadline() / 2
    }
}

impl Ticket {
    /// Returns how long the replica has had the request, less the pauses.
    pub fn elapsed(&self, now: Duration) -> Duration {
        self.paused_at.unwrap_or(now).saturating_sub(self.sent + self.paused_for)
    }

    /// Returns how long the answer has waited for its client.
    pub fn paused(&self, now: Duration) -> Duration {
        now.saturating_sub(self.sent) - self.elapsed(now)
    }

    /// Returns what the request cost, if it `took` this long at a replica whose cores it shared with its queue.
    pub fn core_seconds(&self, took: Duration, cores: u32) -> f64 {
        took.as_secs_f64() * (f64::from(cores) / f64::from(self.place)).min(1.0)
    }
}

/// Updates a moving average, which one outlier cannot move far.
pub fn average(known: Option<f64>, seen: f64) -> f64 {
    known.filter(|known| *known > 0.0).map_or(seen, |known| known + WEIGHT * (seen.min(known * 8.0) - known))
}
