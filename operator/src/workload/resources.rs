//! The CPU and memory values that get a pod past its namespace's ResourceQuotas and LimitRanges.

/// This request is small enough not to matter to the scheduler or to training.
const TOKEN_MILLICPUS: u64 = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bounds {
    pub min: Option<u64>,
    pub max: Option<u64>,
    /// A limit may be at most this multiple of its request.
    pub max_ratio: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rules {
    /// A quota or a LimitRange requires or adds CPU or memory values, so no pod can be BestEffort.
    pub forbid_best_effort: bool,
    /// A quota or a LimitRange requires or adds a CPU limit.
    pub need_cpu_limit: bool,
    pub millicpus: Bounds,
    pub memory_bytes: Bounds,
    /// The quotas have this much left for CPU limits.
    pub spare_limit_millicpus: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct ResourceRequest {
    /// The request is `None` for a borrower, which reserves nothing unless the rules require it.
    pub request_millicpus: Option<u64>,
    /// The pod could use at most this much CPU.
    pub peak_millicpus: u64,
    pub memory_bytes: u64,
    /// This many such pods are about to be made.
    pub pods: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resources {
    pub request_millicpus: u64,
    pub limit_millicpus: Option<u64>,
    /// Memory has the same request and limit.
    pub memory_bytes: u64,
}

/// Returns values that satisfy the rules, or `None` for a BestEffort pod, which has no values at all.
pub fn fit(wanted: ResourceRequest, rules: &Rules) -> Option<Resources> {
    let request = wanted.request_millicpus.or(rules.forbid_best_effort.then_some(TOKEN_MILLICPUS))?;
    let request = rules.millicpus.clamp(request);
    let limit = rules.need_cpu_limit.then(|| {
        // One share of the quota is left over, for the namespace's other pods.
        let share = rules.spare_limit_millicpus.map_or(u64::MAX, |spare| spare / (wanted.pods + 1));
        rules.millicpus.clamp(wanted.peak_millicpus.min(share)).max(request)
    });
    let least_request =
        limit.zip(rules.millicpus.max_ratio).map_or(0, |(limit, ratio)| (limit as f64 / ratio).ceil() as u64);
    Some(Resources {
        request_millicpus: request.max(least_request),
        limit_millicpus: limit,
        // Less memory than was asked for would only crash later, so a maximum is left to refuse it.
        memory_bytes: wanted.memory_bytes.max(rules.memory_bytes.min.unwrap_or(0)),
    })
}

impl Bounds {
    fn clamp(&self, value: u64) -> u64 {
        value.min(self.max.unwrap_or(u64::MAX)).max(self.min.unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BORROWER: ResourceRequest =
        ResourceRequest { request_millicpus: None, peak_millicpus: 8000, memory_bytes: 1 << 30, pods: 1 };

    fn cpu(rules: Rules) -> (u64, Option<u64>) {
        let resources = fit(BORROWER, &Rules { forbid_best_effort: true, ..rules }).unwrap();
        assert_eq!(resources.memory_bytes, 1 << 30);
        (resources.request_millicpus, resources.limit_millicpus)
    }

    #[test]
    fn a_borrower_is_best_effort_where_it_may_be() {
        assert_eq!(fit(BORROWER, &Rules::default()), None);
    }

    #[test]
    fn otherwise_it_asks_for_little_and_is_limited_to_no_less_than_its_grant() {
        assert_eq!(cpu(Rules::default()), (10, None));
        assert_eq!(cpu(Rules { need_cpu_limit: true, ..Rules::default() }), (10, Some(8000)));
    }

    #[test]
    fn it_stays_within_the_range_the_ratio_and_the_quota() {
        let limited = Rules { need_cpu_limit: true, ..Rules::default() };
        let millicpus = Bounds { min: Some(50), max: Some(4000), max_ratio: None };
        assert_eq!(cpu(Rules { millicpus, ..limited }), (50, Some(4000)));
        assert_eq!(
            cpu(Rules { millicpus: Bounds { max_ratio: Some(10.0), ..millicpus }, ..limited }),
            (400, Some(4000))
        );
        assert_eq!(cpu(Rules { spare_limit_millicpus: Some(6000), ..limited }), (10, Some(3000)));
    }
}
