//! A replica as a running batch of generations. Prompts are prefilled in turn, and then all answers advance together.

use std::time::Duration;

use super::{FORGET_AFTER, Outcome, Targets, Ticket, WEIGHT, average};

/// Until a replica has been measured, it is taken to prefill a typical prompt at about 10,000 tokens a second.
const FIRST_GUESS: Prefill = Prefill { bytes: 4000.0, seconds: 0.1 };
/// When replicas are compared, each request in flight counts as this many seconds of pending prefill.
const SECONDS_PER_REQUEST: f64 = 0.03;
/// An estimate beyond this share of its target counts as a miss, since estimates are rough.
const MARGIN: f64 = 0.9;
/// A gap's weight falls by a factor of e in this many seconds.
const GAP_MEMORY: f64 = 5.0;
/// A batch is too large once this share of its gaps are late. Less is left to the governor and the operator.
const CROWDED: f64 = 0.1;
/// This many gaps are taken to have been on time, so that the first few decide nothing.
const PRIOR_GAPS: f64 = 20.0;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Batch {
    in_flight: u32,
    /// This many streams have no first token yet, and their prompts have `pending_bytes` between them.
    pending: u32,
    pending_bytes: usize,
    /// The oldest pending prompt's turn began at this time.
    turn_began: Duration,
    prefill: Option<Prefill>,
    gaps: Gaps,
    /// A whole answer takes this many seconds on average.
    answer_seconds: Option<f64>,
    /// The replica last produced something, or was given work after having none, at this time.
    last_active: Duration,
}

/// Size and time are averaged apart, so that a short prompt's fixed costs do not pass for a slow pace.
#[derive(Clone, Copy, Debug)]
struct Prefill {
    bytes: f64,
    seconds: f64,
}

/// These sums over recent gaps fade with time.
#[derive(Clone, Copy, Debug, Default)]
struct Gaps {
    at: Duration,
    all: f64,
    late: f64,
    /// This is the sum, over late gaps, of the requests that were in flight.
    late_batch_sizes: f64,
}

impl Batch {
    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    /// Adds a request, and returns the size of the batch. `prefilling` has the size of a streamed request's prompt.
    pub fn begin(&mut self, now: Duration, prefilling: Option<usize>) -> u32 {
        if self.in_flight == 0 {
            if now.saturating_sub(self.last_active) >= FORGET_AFTER {
                *self = Self::default();
            }
            self.last_active = now;
        }
        if let Some(bytes) = prefilling {
            if self.pending == 0 {
                self.turn_began = now;
            }
            self.pending += 1;
            self.pending_bytes += bytes;
        }
        self.in_flight += 1;
        self.in_flight
    }

    pub fn first_token(&mut self, now: Duration, sent: Duration, bytes: usize) {
        let seconds = now.saturating_sub(self.turn_began.max(sent)).as_secs_f64();
        let known = self.prefill.unwrap_or(FIRST_GUESS);
        // One prompt that was held up, as by a full cache or a parked clock, must not pass for the replica's pace.
        let seconds = seconds.min(4.0 * self.prefill_seconds(bytes).max(known.seconds));
        self.prefill = Some(Prefill {
            bytes: known.bytes + WEIGHT * (bytes.max(1) as f64 - known.bytes),
            seconds: known.seconds + WEIGHT * (seconds - known.seconds),
        });
        self.pending -= 1;
        self.pending_bytes -= bytes;
        self.turn_began = now;
        self.last_active = now;
    }

    pub fn gap(&mut self, now: Duration, is_late: bool) {
        self.last_active = now;
        // A lone prompt slows every stream while it is prefilled, however small the batch.
        if self.pending == 1 {
            return;
        }
        self.gaps = self.gaps.faded(now);
        self.gaps.all += 1.0;
        if is_late {
            self.gaps.late += 1.0;
            self.gaps.late_batch_sizes += f64::from(self.in_flight);
        }
    }

    pub fn end(&mut self, now: Duration, ticket: &Ticket, outcome: Outcome) {
        self.in_flight -= 1;
        if let Some(bytes) = ticket.prefilling {
            self.pending -= 1;
            self.pending_bytes -= bytes;
            if ticket.sent <= self.turn_began {
                self.turn_began = now;
            }
        }
        if outcome == Outcome::Answered {
            self.answer_seconds = Some(average(self.answer_seconds, ticket.elapsed(now).as_secs_f64()));
        }
        if outcome != Outcome::Abandoned || self.in_flight == 0 {
            self.last_active = now;
        }
    }

    pub fn silence(&self, now: Duration) -> Duration {
        if self.in_flight == 0 { Duration::ZERO } else { now.saturating_sub(self.last_active) }
    }

    /// Returns a measure of how busy the replica is, in seconds, by which replicas are compared.
    pub fn cost(&self, now: Duration) -> f64 {
        self.wait_seconds(now) + SECONDS_PER_REQUEST * f64::from(self.in_flight)
    }

    /// Returns true if a new request would miss a target here because of the requests that are here already.
    pub fn would_be_late(&self, now: Duration, targets: &Targets, prompt_bytes: usize) -> bool {
        self.delays_first_token(now, targets, prompt_bytes) || self.is_crowded(now, targets)
    }

    /// Returns true if a new request would be late for more reason than one slow prompt. That is worth a standby.
    pub fn is_full(&self, now: Duration, targets: &Targets, prompt_bytes: usize) -> bool {
        (self.pending > 1 && self.delays_first_token(now, targets, prompt_bytes)) || self.is_crowded(now, targets)
    }

    fn delays_first_token(&self, now: Duration, targets: &Targets, prompt_bytes: usize) -> bool {
        targets.first_token.is_some_and(|target| {
            let allowed = target.as_secs_f64() * MARGIN;
            // A prompt that is too long for the target is late anywhere, so only its wait counts.
            let own = Some(self.prefill_seconds(prompt_bytes)).filter(|own| *own <= allowed);
            self.wait_seconds(now) + own.unwrap_or(0.0) > allowed
        })
    }

    /// Returns true if the batch steps too slowly for the target on gaps, or for that on whole answers.
    fn is_crowded(&self, now: Duration, targets: &Targets) -> bool {
        let gaps = self.gaps.faded(now);
        // A batch that has shrunk since its gaps were late has room again.
        let has_late_gaps = gaps.late > CROWDED * (gaps.all + PRIOR_GAPS)
            && f64::from(self.in_flight + 1) * gaps.late > gaps.late_batch_sizes;
        let answers = targets.latency.zip(self.answer_seconds);
        let has_late_answers = answers.is_some_and(|(target, seconds)| seconds > target.as_secs_f64() * MARGIN);
        self.in_flight > 1 && (has_late_gaps || has_late_answers)
    }

    /// Returns how long a new prompt should wait for its turn. Once the pending ones are overdue, the wait is taken to
    /// be as long again, so a replica that stops is avoided before any token shows it.
    fn wait_seconds(&self, now: Duration) -> f64 {
        if self.pending == 0 {
            return 0.0;
        }
        (self.prefill_seconds(self.pending_bytes) - now.saturating_sub(self.turn_began).as_secs_f64()).abs()
    }

    fn prefill_seconds(&self, bytes: usize) -> f64 {
        let known = self.prefill.unwrap_or(FIRST_GUESS);
        bytes as f64 * known.seconds / known.bytes
    }
}

impl Gaps {
    fn faded(self, now: Duration) -> Self {
        let kept = (-now.saturating_sub(self.at).as_secs_f64() / GAP_MEMORY).exp();
        Self { at: now, all: self.all * kept, late: self.late * kept, late_batch_sizes: self.late_batch_sizes * kept }
    }
}
