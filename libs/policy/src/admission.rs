//! Holds a namespace's borrowers to the cores that it is allowed.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CoreRange {
    pub min: u32,
    pub max: u32,
}

/// Floors are admitted in order while they fit. What is left of the allowance bounds growth.
pub fn admit(requests: &[CoreRange], allowance: Option<u32>) -> Vec<Option<CoreRange>> {
    let mut left = allowance.unwrap_or(u32::MAX);
    let mut admitted = Vec::with_capacity(requests.len());
    for request in requests {
        admitted.push(left.checked_sub(request.min).map(|rest| {
            left = rest;
            *request
        }));
    }
    for range in admitted.iter_mut().flatten() {
        let growth = range.max.saturating_sub(range.min).min(left);
        range.max = range.min + growth;
        left -= growth;
    }
    admitted
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(min: u32, max: u32) -> CoreRange {
        CoreRange { min, max }
    }

    #[test]
    fn floors_come_before_growth_and_the_total_stays_within_the_allowance() {
        let requests = [range(2, 8), range(4, 4), range(1, 8), range(0, 0)];
        assert_eq!(admit(&requests, Some(5)), [Some(range(2, 4)), None, Some(range(1, 1)), Some(range(0, 0))]);
        assert_eq!(admit(&requests, None), requests.map(Some));
    }
}
