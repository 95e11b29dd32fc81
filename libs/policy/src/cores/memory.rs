//! How much memory a node can spare for borrowers. Amounts are in bytes.

/// A borrower that states no memory cap gets this one.
pub const DEFAULT_CAP: u64 = 1 << 30;

/// Usage is measured for one cgroup.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub total: u64,
    /// This part of the total is page cache, which the kernel counts as available.
    pub cache: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub total: u64,
    /// The value is the kernel's `MemAvailable`.
    pub available: u64,
    /// Each trainer is one owner, and all the other pods that do not borrow make up one more.
    pub owners: Vec<Owner>,
    /// Borrowers hold this much, not counting cache.
    pub borrowed: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Owner {
    pub usage: Usage,
    pub request: u64,
    /// A trainer's cache is its data set, and losing it would slow the job in a way that no pause shows.
    pub keeps_cache: bool,
}

/// The variants are in order of severity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pressure {
    #[default]
    None,
    /// Borrowers are stopped and evicted.
    Short,
    /// There is no time for an eviction, and the kernel might choose a trainer, so borrowers are killed.
    Critical,
}

/// A claim is one borrower's request for memory.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub cap: u64,
    pub was_admitted: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Admission {
    /// There is one entry for each claim.
    pub admitted: Vec<bool>,
    /// This much is left for new borrowers.
    pub free: u64,
}

impl Memory {
    /// Returns the pressure. Memory is short below a twentieth of the total, and until a tenth is available again.
    pub fn pressure(&self, before: Pressure) -> Pressure {
        let least = self.total / if before == Pressure::None { 20 } else { 10 };
        match self.available {
            available if available < self.total / 40 => Pressure::Critical,
            available if available < least => Pressure::Short,
            _ => Pressure::None,
        }
    }

    /// Returns what borrowers' caps may add up to, so that a tenth of the node stays available when they and every
    /// owner use all that is theirs.
    pub fn spare(&self) -> u64 {
        let still_theirs = |owner: &Owner| {
            let Usage { total, cache } = owner.usage;
            let kept = if owner.keeps_cache { owner.request.max(total) } else { owner.request };
            kept.saturating_sub(total.saturating_sub(cache))
        };
        let theirs = self.owners.iter().map(still_theirs).fold(self.total / 10, u64::saturating_add);
        (self.available + self.borrowed).saturating_sub(theirs)
    }

    /// Admits the borrowers that run already, and then the rest in order. A newcomer must leave a little room, so that
    /// it is not evicted by the next small change.
    pub fn admit(&self, claims: &[Claim]) -> Admission {
        let mut admission = Admission { admitted: vec![false; claims.len()], free: self.spare() };
        for was_admitted in [true, false] {
            if !was_admitted {
                admission.free = admission.free.saturating_sub(self.total / 50);
            }
            for (claim, admitted) in claims.iter().zip(&mut admission.admitted) {
                if claim.was_admitted == was_admitted && claim.cap <= admission.free {
                    admission.free -= claim.cap;
                    *admitted = true;
                }
            }
        }
        admission
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(available: u64, owners: &[Owner]) -> Memory {
        Memory { total: 1000, available, owners: owners.into(), borrowed: 50 }
    }

    #[test]
    fn pressure_does_not_flap() {
        let after = |before| [20, 40, 70, 100].map(|available| node(available, &[]).pressure(before));
        assert_eq!(after(Pressure::None), [Pressure::Critical, Pressure::Short, Pressure::None, Pressure::None]);
        assert_eq!(after(Pressure::Short), [Pressure::Critical, Pressure::Short, Pressure::Short, Pressure::None]);
    }

    #[test]
    fn a_trainers_request_and_its_cache_are_not_spare() {
        let spare = |total, cache, request, keeps_cache| {
            node(800, &[Owner { usage: Usage { total, cache }, request, keeps_cache }]).spare()
        };
        assert_eq!(spare(100, 0, 0, true), 750);
        assert_eq!(spare(100, 0, 600, true), 250);
        assert_eq!(spare(500, 400, 200, true), 350);
        assert_eq!(spare(500, 400, 200, false), 650);
        assert_eq!(spare(100, 0, 2000, true), 0);
    }

    #[test]
    fn caps_are_summed_and_a_newcomer_displaces_nobody() {
        let claims = [(300, false), (300, true), (100, false), (100, true), (1 << 50, false)];
        let admission = node(600, &[]).admit(&claims.map(|(cap, was_admitted)| Claim { cap, was_admitted }));
        assert_eq!(admission, Admission { admitted: vec![false, true, true, true, false], free: 30 });
    }
}
