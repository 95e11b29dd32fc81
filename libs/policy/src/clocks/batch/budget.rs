//! One target's account of late answers. The more of it is spent, the less risk is taken.

use super::profile::OperatingPoint;
use crate::clocks::{blend, profile::Target, reading::Timed};

/// The governor aims to use this share of the allowed late answers.
const AIM: f64 = 0.75;
/// These are in late answers. The balance stays within `MOST_BALANCE` either way, and a debt or a credit of one scale
/// changes the caution by a factor of e.
const MOST_BALANCE: f64 = 60.0;
const DEBT_SCALE: f64 = 20.0;
const CREDIT_SCALE: f64 = 150.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    pub target: Target,
    /// The balance counts late answers that were allowed for and have not happened. It is negative when overspent.
    balance: f64,
}

/// A situation holds the replica's load, and how long it takes to react to a change in it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Situation {
    pub rate: f64,
    pub queue: f64,
    pub reaction_seconds: f64,
}

impl Budget {
    pub fn new(target: Target) -> Self {
        Self { target, balance: 0.0 }
    }

    pub fn spend(&mut self, timed: Timed) {
        let earned = timed.count * self.target.late_share() * AIM;
        self.balance = (self.balance + earned - timed.late).clamp(-MOST_BALANCE, MOST_BALANCE);
    }

    /// Returns a predicate that tells whether the target holds at an operating point.
    pub fn test(&self, now: Situation) -> impl Fn(&OperatingPoint) -> bool {
        // Deep debt means that the model does not fit the server, so in the end no point will do.
        let trust = 1.0 - (self.balance.min(0.0) / MOST_BALANCE).powi(3).abs();
        let limit = self.target.latency.as_secs_f64() * trust;
        // A clock that can be raised in time need not be fast enough for every burst.
        let exposure = blend(0.1, 1.0, now.reaction_seconds / limit);
        let thrift = -self.balance / if self.balance > 0.0 { CREDIT_SCALE } else { DEBT_SCALE };
        let caution = -self.target.late_share().ln() * exposure * thrift.exp();
        move |point| {
            // By Lundberg's bound, the backlog grows by `room` with a chance of under e^-caution.
            let room = (limit - point.latency.as_secs_f64()) * point.capacity - now.queue;
            room > 0.0 && now.rate / point.capacity * (caution / room).exp_m1() <= caution / room
        }
    }
}
