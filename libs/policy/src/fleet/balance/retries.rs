//! How many requests may be sent again.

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
