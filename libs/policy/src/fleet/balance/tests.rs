use super::*;

const PLAIN: Request = Request { work: Work::Plain, affinity: None };
const LATENCY: Targets = Targets { latency: Some(Duration::from_millis(200)), first_token: None, gap: None };
const TOKENS: Targets =
    Targets { latency: None, first_token: Some(Duration::from_secs(1)), gap: Some(Duration::from_millis(100)) };

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Returns a replica that has just answered in this time.
fn measured(millis: u64) -> Replica {
    let mut replica = Replica::default();
    let ticket = replica.begin(ms(100 - millis), &PLAIN);
    replica.end(ms(100), ticket, Outcome::Answered);
    replica
}

fn send(now: u64, replicas: &mut [Replica]) -> usize {
    send_by_tier(now, replicas, &[0; 3])
}

fn send_by_tier(now: u64, replicas: &mut [Replica], tiers: &[u32]) -> usize {
    let offered = replicas.iter().enumerate().map(|(index, it)| (index, it, tiers[index]));
    let index = choose(ms(now), &LATENCY, &PLAIN, offered).unwrap();
    replicas[index].begin(ms(now), &PLAIN);
    index
}

#[test]
fn a_burst_is_shared_by_speed() {
    let mut replicas = [measured(41), measured(10)];
    assert_eq!([(); 10].map(|()| send(100, &mut replicas)), [1, 1, 1, 1, 0, 1, 1, 1, 1, 0]);
}

#[test]
fn standbys_wake_one_at_a_time_and_only_when_the_rest_would_be_late() {
    let mut replicas = [measured(60), measured(70), measured(10)];
    assert_eq!([(); 5].map(|()| send_by_tier(100, &mut replicas, &[0, 1, 2])), [0, 0, 1, 1, 2]);
}

#[test]
fn a_replica_that_falls_silent_is_shunned_and_then_stalled() {
    let mut replicas = [measured(10), measured(40)];
    assert_eq!([send(100, &mut replicas), send(121, &mut replicas)], [0, 1]);
    assert!(!replicas[0].is_stalled(ms(190), &LATENCY) && replicas[0].is_stalled(ms(210), &LATENCY));
    assert!(!replicas[1].is_stalled(ms(270), &LATENCY));
}

#[test]
fn fast_failures_attract_no_requests() {
    for outcome in [Outcome::Declined, Outcome::Refused, Outcome::Unreachable, Outcome::Abandoned] {
        let mut replicas = [measured(40), measured(10)];
        for _ in 0..50 {
            let ticket = replicas[0].begin(ms(100), &PLAIN);
            replicas[0].end(ms(100), ticket, outcome);
        }
        assert_eq!(send(3000, &mut replicas), 1, "{outcome:?}");
    }
}

#[test]
fn nor_do_they_at_a_replica_that_has_never_answered() {
    for outcome in [Outcome::Declined, Outcome::Failed] {
        let mut replicas = [Replica::default(), measured(10)];
        let ticket = replicas[0].begin(ms(100), &PLAIN);
        replicas[0].end(ms(100), ticket, outcome);
        assert_eq!(send(900, &mut replicas), 1, "{outcome:?}");
    }
}

#[test]
fn a_slow_replica_is_tried_again_in_time_with_one_request() {
    let mut replicas = [measured(10), measured(90)];
    let ticket = replicas[0].begin(ms(8990), &PLAIN);
    replicas[0].end(ms(9000), ticket, Outcome::Answered);
    assert_eq!([send(10_200, &mut replicas), send(10_211, &mut replicas)], [1, 0]);
}

#[test]
fn retries_are_a_fifth_of_requests_once_the_reserve_is_spent() {
    let mut budget = RetryBudget::default();
    let retried = (0..10_000).filter(|_| (budget.earn(), budget.spend()).1).count();
    assert!((2250..=2256).contains(&retried), "{retried}");
}

/// A fleet holds replicas and their tiers.
struct Fleet(Vec<(Replica, u32)>);

impl Fleet {
    fn of(tiers: &[u32]) -> Self {
        Self(tiers.iter().enumerate().map(|(index, tier)| (Replica::named(&format!("pod-{index}")), *tier)).collect())
    }

    fn pick(&self, now: u64, request: &Request) -> usize {
        let offered = self.0.iter().enumerate().map(|(index, (it, tier))| (index, it, *tier));
        choose(ms(now), &TOKENS, request, offered).unwrap()
    }

    /// Sends a prompt that stays pending.
    fn send(&mut self, now: u64, bytes: usize) -> usize {
        let index = self.pick(now, &Request::stream(bytes, None));
        self.0[index].0.begin(ms(now), &Request::stream(bytes, None));
        index
    }

    /// Starts streams at a replica, each of which has its first token after `prefill`.
    fn decode(&mut self, index: usize, count: u64, prefill: u64) -> Vec<Ticket> {
        let replica = &mut self.0[index].0;
        let start = |turn| {
            let mut ticket = replica.begin(ms(turn * prefill), &Request::stream(4000, None));
            replica.first_token(ms((turn + 1) * prefill), &mut ticket);
            ticket
        };
        (0..count).map(start).collect()
    }

    fn gaps(&mut self, index: usize, now: u64, gap: u64) {
        (0..200).for_each(|_| self.0[index].0.gap(ms(now), ms(gap), &TOKENS));
    }
}

fn turn(conversation: u32) -> Request {
    Request::stream(4000, Some(Key::of(conversation.to_string())))
}

#[test]
fn generations_go_by_pending_prefill_and_then_by_requests_in_flight() {
    let mut fleet = Fleet::of(&[1, 1]);
    fleet.decode(1, 5, 100);
    assert_eq!([400, 400, 30_000, 400, 400].map(|bytes| fleet.send(500, bytes)), [0, 0, 0, 1, 1]);
}

#[test]
fn a_large_batch_that_keeps_its_targets_wakes_no_standby() {
    let mut fleet = Fleet::of(&[1, 2]);
    fleet.decode(0, 200, 100);
    fleet.gaps(0, 20_000, 90);
    assert_eq!(fleet.send(20_000, 4000), 0);
}

#[test]
fn standbys_wake_in_order_once_the_measured_prefill_would_miss_the_target() {
    let sent = |prefill| {
        let mut fleet = Fleet::of(&[1, 3, 2]);
        fleet.decode(0, 40, prefill);
        [(); 5].map(|()| fleet.send(40 * prefill, 4000))
    };
    assert_eq!([sent(100), sent(250)], [[0; 5], [0, 0, 0, 2, 2]]);
}

#[test]
fn one_slow_long_prompt_wakes_no_standby_before_during_or_after() {
    let mut fleet = Fleet::of(&[1, 2]);
    fleet.decode(0, 10, 100);
    let long = Request::stream(120_000, None);
    assert_eq!(fleet.pick(1000, &long), 0);
    let mut ticket = fleet.0[0].0.begin(ms(1000), &long);
    for now in [1100, 4000, 6000] {
        fleet.gaps(0, now, 150);
        assert_eq!(fleet.pick(now, &turn(1)), 0);
    }
    fleet.0[0].0.first_token(ms(6000), &mut ticket);
    assert_eq!([(); 3].map(|()| fleet.send(6000, 4000)), [0; 3]);
}

#[test]
fn a_replica_that_gives_no_first_tokens_is_passed_over() {
    let mut fleet = Fleet::of(&[1, 2]);
    assert_eq!([0, 100, 200, 1500].map(|now| fleet.send(now, 400)), [0, 0, 0, 1]);
}

#[test]
fn late_gaps_wake_a_standby_until_the_batch_has_shrunk() {
    let mut fleet = Fleet::of(&[1, 2]);
    let tickets = fleet.decode(0, 30, 100);
    fleet.gaps(0, 3000, 120);
    assert_eq!(fleet.pick(3000, &turn(1)), 1);
    tickets[..3].iter().for_each(|ticket| fleet.0[0].0.end(ms(3100), *ticket, Outcome::Answered));
    assert_eq!(fleet.pick(3100, &turn(1)), 0);
}

#[test]
fn conversations_spread_evenly_and_only_a_new_standbys_own_move() {
    let homes = |fleet: &Fleet| Vec::from_iter((0..900).map(|conversation| fleet.pick(0, &turn(conversation))));
    let three = homes(&Fleet::of(&[1, 1, 1, 2]));
    let counts = [0, 1, 2].map(|index| three.iter().filter(|home| **home == index).count());
    assert!(counts.iter().all(|count| (260..340).contains(count)) && !three.contains(&3), "{counts:?}");

    let mut other_router = Fleet::of(&[1, 1, 1, 2]);
    other_router.decode(1, 6, 0);
    assert_eq!(homes(&other_router), three);
    let two = homes(&Fleet::of(&[1, 1, 2, 3]));
    assert!(two.iter().zip(&three).all(|(after, before)| *after < 2 && (after == before || *before == 2)));
}

#[test]
fn a_conversation_gives_way_when_its_replica_is_late_far_fuller_or_failing() {
    let home = Fleet::of(&[1; 3]).pick(0, &turn(7));
    let after = |change: &dyn Fn(&mut Fleet)| {
        let mut fleet = Fleet::of(&[1; 3]);
        change(&mut fleet);
        fleet.pick(0, &turn(7))
    };
    let late = after(&|fleet| _ = fleet.0[home].0.begin(ms(0), &Request::stream(60_000, None)));
    let fuller = after(&|fleet| _ = fleet.decode(home, 9, 0));
    let failing = after(&|fleet| {
        let ticket = fleet.decode(home, 1, 0)[0];
        fleet.0[home].0.end(ms(0), ticket, Outcome::Failed);
    });
    assert!(late != home && [fuller, failing] == [late; 2], "{home} {late} {fuller} {failing}");
}

#[test]
fn a_sequence_stays_whatever_its_replicas_tier_load_or_health() {
    let request = Request { affinity: Some(Affinity::Sequence(Key::of("7"))), ..PLAIN };
    let mut fleet = Fleet::of(&[1; 3]);
    let home = fleet.pick(0, &request);
    let ticket = fleet.decode(home, 50, 0)[0];
    fleet.0[home].0.end(ms(0), ticket, Outcome::Unreachable);
    fleet.0[home].1 = 2;
    assert_eq!(fleet.pick(0, &request), home);
}

#[test]
fn neither_checks_nor_generations_change_where_plain_requests_go() {
    let mut replicas = [measured(40), measured(10)];
    let check = Request { work: Work::Trivial, affinity: None };
    for _ in 0..50 {
        let ticket = replicas[0].begin(ms(100), &check);
        replicas[0].end(ms(100), ticket, Outcome::Answered);
    }
    replicas[1].begin(ms(100), &Request::stream(4000, None));
    assert_eq!(send(5000, &mut replicas), 1);
}

#[test]
fn a_slow_reader_does_not_make_its_replica_look_slow() {
    let mut replicas = [measured(10), measured(10)];
    let mut ticket = replicas[0].begin(ms(100), &PLAIN);
    replicas[0].pause(ms(110), &mut ticket);
    assert_eq!(send_by_tier(5000, &mut replicas.clone(), &[1, 2]), 0);
    assert_eq!([ticket.elapsed(ms(5000)), ticket.paused(ms(5000))], [ms(10), ms(4890)]);
    replicas[0].end(ms(5000), ticket, Outcome::Answered);
    assert_eq!([(); 10].map(|()| send_by_tier(5000, &mut replicas, &[1, 2])), [0; 10]);
}
