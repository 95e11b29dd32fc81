//! How a service's routers split a steady load, for a simulation that has rates and no single requests.
//!
//! It approximates [`balance::choose`](super::balance::choose), and a test checks that the two agree.

/// A group holds replicas that are alike.
#[derive(Clone, Copy, Debug)]
pub struct Group {
    /// The replicas can take this rate between them.
    pub capacity: f64,
    /// Lent cores are in a lower tier than GPUs.
    pub tier: u32,
}

/// Returns each group's rate. A tier is filled before the next is used, and within one, each request goes to the
/// replica that should answer soonest, which loads them in proportion to their speed. Power plays no part.
pub fn split(groups: &[Group], rate: f64) -> Vec<f64> {
    let capacity = |counts: &dyn Fn(u32) -> bool| -> f64 {
        groups.iter().filter(|group| counts(group.tier)).map(|group| group.capacity).sum()
    };
    let overload = (rate / capacity(&|_| true)).max(1.0);
    let share = |group: &Group| {
        let left = (rate / overload - capacity(&|tier| tier < group.tier)).max(0.0);
        overload * group.capacity * (left / capacity(&|tier| tier == group.tier)).min(1.0)
    };
    groups.iter().map(|group| if group.capacity > 0.0 { share(group) } else { 0.0 }).collect()
}

#[cfg(test)]
mod tests {
    use std::{collections::VecDeque, time::Duration};

    use super::*;
    use crate::fleet::balance::{self, Outcome, Replica, Request, Targets, Ticket};

    /// Sends random arrivals through the router's own choice, to replicas that each serve one request at a time.
    fn routed(groups: &[Group], rate: f64) -> Vec<f64> {
        let mut seen = vec![Replica::default(); groups.len()];
        let mut queues = vec![VecDeque::<(Duration, Ticket)>::new(); groups.len()];
        let mut counts = vec![0.0; groups.len()];
        let mut now = Duration::ZERO;
        let targets = Targets { latency: Some(Duration::from_millis(200)), ..Targets::default() };
        let mut seed = 1_u64;
        for _ in 0..20_000 {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            now += Duration::from_secs_f64(-(1.0 - (seed >> 11) as f64 / 2f64.powi(53)).ln() / rate);
            for (replica, queue) in seen.iter_mut().zip(&mut queues) {
                while let Some((end, ticket)) = queue.pop_front_if(|(end, _)| *end <= now) {
                    replica.end(end, ticket, Outcome::Answered);
                }
            }
            let replicas = seen.iter().zip(groups).enumerate().map(|(index, (it, group))| (index, it, group.tier));
            let index = balance::choose(now, &targets, &Request::default(), replicas).unwrap();
            let start = queues[index].back().map_or(now, |(end, _)| *end);
            let end = start + Duration::from_secs_f64(1.0 / groups[index].capacity);
            queues[index].push_back((end, seen[index].begin(now, &Request::default())));
            counts[index] += 1.0;
        }
        counts.into_iter().map(|count| count / now.as_secs_f64()).collect()
    }

    #[test]
    fn each_share_is_within_a_tenth_of_the_load_of_the_real_routers() {
        let cases: [(&[(f64, u32)], f64); 4] = [
            (&[(100.0, 1), (50.0, 1)], 120.0),
            (&[(200.0, 1), (120.0, 1), (80.0, 1)], 320.0),
            (&[(100.0, 0), (100.0, 1)], 50.0),
            (&[(100.0, 0), (100.0, 1), (50.0, 1)], 200.0),
        ];
        for (groups, rate) in cases {
            let groups: Vec<_> = groups.iter().map(|&(capacity, tier)| Group { capacity, tier }).collect();
            let modelled = split(&groups, rate);
            let real = routed(&groups, rate);
            assert!(modelled.iter().zip(&real).all(|(a, b)| (a - b).abs() < rate / 10.0), "{modelled:?} {real:?}");
        }
    }

    #[test]
    fn an_overload_is_shared_by_every_tier() {
        let groups = [(10.0, 0), (0.0, 1), (30.0, 2)].map(|(capacity, tier)| Group { capacity, tier });
        assert_eq!(split(&groups, 80.0), [20.0, 0.0, 60.0]);
    }
}
