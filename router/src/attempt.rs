//! One request's use of one replica. Its times are the replica's own: they start when the request is sent, and leave
//! out waits for the client.

use std::{sync::Arc, time::Duration};

use gleaner_crds::{Backend, SloMetric};
use gleaner_policy::fleet::balance::{self, Outcome, Request, Ticket, Work};

use crate::{
    connections::Connections,
    pool::{Pool, Replica},
    tokens::Timing,
};

/// The attempt ends when this is dropped.
pub struct Attempt {
    pool: Arc<Pool>,
    ticket: Ticket,
    pub work: Work,
    pub connections: Arc<Connections>,
    pub is_on_gpu: bool,
    pub outcome: Outcome,
    awaits_first_token: bool,
    /// The attempt was counted as this many requests, which share its cost.
    pub inferences: u32,
    /// The client sent several messages, so the attempt's length is no latency.
    pub is_session: bool,
    /// The client left partway through the answer.
    pub was_left: bool,
    /// The answer was complete at this time, although its call may have stayed open.
    pub ended_at: Option<Duration>,
}

impl Attempt {
    pub fn begin(pool: Arc<Pool>, now: Duration, replica: &mut Replica, request: &Request) -> Self {
        Self {
            pool,
            ticket: replica.seen.begin(now, request),
            work: request.work,
            connections: replica.connections.clone(),
            is_on_gpu: replica.is_on_gpu(),
            outcome: Outcome::Abandoned,
            awaits_first_token: matches!(request.work, Work::Generation { is_streamed: true, .. }),
            inferences: 1,
            is_session: false,
            was_left: false,
            ended_at: None,
        }
    }

    pub fn is_at(&self, replica: &Arc<Connections>) -> bool {
        Arc::ptr_eq(&self.connections, replica)
    }

    pub fn elapsed(&self) -> Duration {
        self.ticket.elapsed(self.pool.now())
    }

    pub fn paused(&self) -> Duration {
        self.ticket.paused(self.pool.now())
    }

    /// Stops the attempt's clock while the answer waits for the client, or starts it again.
    pub fn set_paused(&mut self, is_paused: bool) {
        let mut state = self.pool.state();
        let Some(replica) = state.find(&self.connections) else { return };
        match is_paused {
            true => replica.seen.pause(self.pool.now(), &mut self.ticket),
            false => replica.seen.resume(self.pool.now(), &mut self.ticket),
        }
    }

    /// Notes that the prompt is no longer pending, for an answer whose tokens cannot be told apart.
    pub fn first_bytes(&mut self) {
        if std::mem::take(&mut self.awaits_first_token)
            && let Some(replica) = self.pool.state().find(&self.connections)
        {
            replica.seen.first_token(self.pool.now(), &mut self.ticket);
        }
    }

    pub fn record(&mut self, timing: &Timing) {
        if timing.first_token.is_some() {
            self.first_bytes();
        }
        let mut state = self.pool.state();
        let now = self.pool.now();
        let targets = state.targets;
        if let Some(replica) = state.find(&self.connections) {
            (0..timing.gaps).for_each(|_| replica.seen.gap(now, timing.gap, &targets));
        }
        if self.is_on_gpu {
            timing.first_token.iter().for_each(|took| state.load.judge(now, SloMetric::TimeToFirstToken, *took));
            (0..timing.gaps).for_each(|_| state.load.judge(now, SloMetric::InterTokenLatency, timing.gap));
        }
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        let mut state = self.pool.state();
        let now = self.pool.now();
        let Some(replica) = state.find(&self.connections) else { return };
        let took = self.ended_at.unwrap_or_else(|| self.ticket.elapsed(now));
        let is_answered = self.outcome == Outcome::Answered;
        let is_timed = !self.is_session && self.work != Work::Trivial;
        let stayed_open = self.is_session || self.ended_at.is_some();
        replica.seen.end(now, self.ticket, if is_answered && stayed_open { Outcome::Declined } else { self.outcome });
        let Backend { cores, is_lent, .. } = replica.backend;
        match cores {
            Some(cores) if is_answered && self.work != Work::Trivial => {
                let cost = self.ticket.core_seconds(took, cores) / f64::from(self.inferences);
                state.load.core_seconds = Some(balance::average(state.load.core_seconds, cost));
                if is_lent {
                    state.metrics.lent_core_answers.inc_by(self.inferences.into());
                }
            }
            None if is_timed && is_answered => state.load.judge(now, SloMetric::Latency, took),
            None if is_timed && (self.was_left || self.outcome == Outcome::Abandoned) => {
                state.load.judge_unfinished(now, SloMetric::Latency, took);
                if self.awaits_first_token {
                    state.load.judge_unfinished(now, SloMetric::TimeToFirstToken, took);
                }
            }
            _ => {}
        }
    }
}
