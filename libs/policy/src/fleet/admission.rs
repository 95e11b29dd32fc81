//! Holds a namespace's borrowers to the cores and the memory that it is allowed.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    pub min_cores: u32,
    pub max_cores: u32,
    pub is_offline: bool,
    pub memory_bytes: u64,
}

/// A field that is `None` sets no limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Allowance {
    pub cores: Option<u32>,
    pub memory_bytes: Option<u64>,
}

impl Allowance {
    /// Returns how many borrowers of this size fit beside those that hold these cores and bytes.
    pub fn room_for(&self, cores: u32, memory_bytes: u64, held: impl Iterator<Item = (u32, u64)>) -> usize {
        if self.cores.is_none() && self.memory_bytes.is_none() {
            return usize::MAX;
        }
        let all = (self.cores.unwrap_or(u32::MAX), self.memory_bytes.unwrap_or(u64::MAX));
        let left = held.fold(all, |left, held| (left.0.saturating_sub(held.0), left.1.saturating_sub(held.1)));
        u64::from(left.0 / cores.max(1)).min(left.1 / memory_bytes.max(1)) as usize
    }
}

/// Returns how far each borrower may grow, or `None` for one that is not admitted. Floors are admitted in order
/// while they fit, online replicas before offline work. The cores that are left go to the replicas' growth
/// and then, evenly, to offline work.
pub fn admit(requests: &[Request], allowance: Allowance) -> Vec<Option<u32>> {
    let mut cores = allowance.cores.unwrap_or(u32::MAX);
    let mut memory = allowance.memory_bytes.unwrap_or(u64::MAX);
    let mut order: Vec<_> = (0..requests.len()).collect();
    order.sort_by_key(|index| requests[*index].is_offline);
    order.retain(|index| {
        let left = cores.checked_sub(requests[*index].min_cores).zip(memory.checked_sub(requests[*index].memory_bytes));
        left.inspect(|left| (cores, memory) = *left).is_some()
    });

    let mut ceilings = vec![None; requests.len()];
    for (position, &index) in order.iter().enumerate() {
        let request = requests[index];
        let sharers = if request.is_offline { (order.len() - position) as u32 } else { 1 };
        let growth = request.max_cores.saturating_sub(request.min_cores).min(cores.div_ceil(sharers));
        ceilings[index] = Some(request.min_cores + growth);
        cores -= growth;
    }
    ceilings
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORKER: Request = Request { min_cores: 1, max_cores: 1024, is_offline: true, memory_bytes: 10 };

    fn replica(min_cores: u32, max_cores: u32) -> Request {
        Request { min_cores, max_cores, is_offline: false, ..WORKER }
    }

    fn cores(cores: u32) -> Allowance {
        Allowance { cores: Some(cores), memory_bytes: None }
    }

    #[test]
    fn floors_come_before_growth_and_the_total_stays_within_the_allowance() {
        let requests = [replica(2, 8), replica(4, 4), replica(1, 8)];
        assert_eq!(admit(&requests, cores(5)), [Some(4), None, Some(1)]);
        assert_eq!(admit(&requests, Allowance::default()), [Some(8), Some(4), Some(8)]);
    }

    #[test]
    fn offline_work_shares_what_replicas_leave_of_the_allowance() {
        let requests = [WORKER, replica(2, 3), WORKER];
        assert_eq!(admit(&requests, cores(10)), [Some(4), Some(3), Some(3)]);
        assert_eq!(admit(&requests, cores(3)), [Some(1), Some(2), None]);
    }

    #[test]
    fn caps_are_summed_against_the_memory_allowance() {
        let allowance = Allowance { cores: None, memory_bytes: Some(25) };
        assert_eq!(admit(&[WORKER, WORKER, replica(1, 1)], allowance), [Some(1024), None, Some(1)]);
        assert_eq!([allowance, cores(7)].map(|it| it.room_for(2, 10, [(1, 6)].into_iter())), [1, 3]);
    }
}
