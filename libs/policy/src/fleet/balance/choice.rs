//! The choice among replicas. Lower tiers are filled first, so that higher ones stay idle.

use std::time::Duration;

use super::{Affinity, Key, Replica, Request, Targets, Work};

/// A plain request goes to a higher tier unless an answer is expected within this share of the target.
const PROMPT: f64 = 0.75;
/// A prefix's replica may have half as many requests again as the emptiest of its tier, and this many more. That is
/// more than chance gives it, so only a key that many conversations share is spread.
const SLACK: u32 = 8;

/// Returns the replica for a request. Each replica comes with its tier. Ties go to the first.
pub fn choose<'a, Id>(
    now: Duration,
    targets: &Targets,
    request: &Request,
    replicas: impl Iterator<Item = (Id, &'a Replica, u32)>,
) -> Option<Id> {
    let chosen = match (request.work, request.affinity) {
        (_, Some(Affinity::Sequence(key))) => replicas.max_by_key(|(_, it, _)| key.weight(it.name)),
        (Work::Trivial, _) => replicas.min_by_key(|(_, it, tier)| (it.is_avoided(now), *tier, it.in_flight)),
        (Work::Plain, _) => replicas.min_by_key(|(_, it, tier)| {
            let seconds = it.queue.expected_seconds(now);
            let is_slow = seconds > targets.deadline().as_secs_f64() * PROMPT;
            // Floats that are not negative sort as their bits do.
            (it.is_avoided(now), is_slow, if is_slow { 0 } else { *tier }, seconds.to_bits(), it.in_flight)
        }),
        (Work::Generation { prompt_bytes, is_streamed }, affinity) => {
            let prefix = if let Some(Affinity::Prefix(key)) = affinity { Some(key) } else { None };
            for_generation(now, targets, prompt_bytes, is_streamed, prefix, replicas.collect())
        }
    };
    chosen.map(|(id, ..)| id)
}

/// Picks, in the lowest tier that has room, the prefix's replica or else the least busy. If every replica is full,
/// tiers and prefixes play no part.
fn for_generation<'a, Id>(
    now: Duration,
    targets: &Targets,
    prompt_bytes: usize,
    is_streamed: bool,
    prefix: Option<Key>,
    mut replicas: Vec<(Id, &'a Replica, u32)>,
) -> Option<(Id, &'a Replica, u32)> {
    let class = |it: &Replica, tier: u32| {
        let is_at_its_limit = !is_streamed && it.most_in_flight.is_some_and(|most| it.batch.in_flight() >= most);
        let is_full = is_at_its_limit || it.batch.is_full(now, targets, prompt_bytes);
        (it.is_avoided(now), is_full, if is_full { 0 } else { tier })
    };
    let best = replicas.iter().map(|(_, it, tier)| class(it, *tier)).min()?;
    replicas.retain(|(_, it, tier)| class(it, *tier) == best);

    let fewest = replicas.iter().map(|(_, it, _)| it.batch.in_flight()).min()?;
    replicas.into_iter().min_by_key(|(_, it, _)| {
        let is_late = it.batch.would_be_late(now, targets, prompt_bytes);
        let has_room = !is_late && it.batch.in_flight() <= fewest + fewest / 2 + SLACK;
        // A prefix that must give way goes to its next heaviest replica, which will then have it cached as well.
        let weight = prefix.filter(|_| has_room).map(|key| key.weight(it.name));
        (is_late, std::cmp::Reverse(weight), it.batch.cost(now).to_bits())
    })
}

#[test]
fn a_burst_that_is_not_streamed_wakes_a_standby_at_the_profiles_limit() {
    let mut replicas = [Replica { most_in_flight: Some(3), ..Replica::default() }; 2];
    let request = Request { work: Work::Generation { prompt_bytes: 100, is_streamed: false }, affinity: None };
    let send = |()| {
        let tiers = replicas.iter().enumerate().map(|(index, it)| (index, it, index as u32));
        let index = choose(Duration::ZERO, &Targets::of(&[]), &request, tiers).unwrap();
        replicas[index].begin(Duration::ZERO, &request);
        index
    };
    assert_eq!([(); 5].map(send), [0, 0, 0, 1, 1]);
}
