//! The energy planner, on small fleets whose best plans are known, and on generated ones.

use std::time::Duration;

use gleaner_policy::fleet::energy::{Counts, Curve, Effort, Fleet, Offer, Pool, Service, next_counts, solve};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

fn servers(nodes: u32) -> Pool {
    Pool { spare_devices: 0, nodes, devices_per_node: 1, node_watts: 200.0 }
}

/// Returns a service with one capacity for each pool, whose replicas draw 100 to 300 W.
fn service(rate: f64, capacities: &[f64]) -> Service {
    let offer = |(pool, &capacity): (usize, &f64)| {
        Offer::new(pool, Curve::new(capacity, |rate| 100.0 + 200.0 * rate / capacity).unwrap())
    };
    Service { rate, most: u32::MAX, offers: capacities.iter().enumerate().map(offer).collect(), ..Service::default() }
}

fn fleet(pools: Vec<Pool>, services: Vec<Service>) -> Fleet {
    Fleet { pools, services, start_cost: Duration::from_secs(180) }
}

fn plan(fleet: &Fleet) -> Counts {
    solve(fleet, Effort { time: Duration::MAX, ..Effort::default() }).counts
}

/// Sets the running counts. Whatever was already running becomes ready.
fn apply(fleet: &mut Fleet, counts: &Counts) {
    for (offer, count) in fleet.services.iter_mut().flat_map(|it| &mut it.offers).zip(counts.iter().flatten()) {
        (offer.ready, offer.running) = (offer.running.min(*count), *count);
    }
}

fn running(mut fleet: Fleet, counts: Counts) -> Fleet {
    (0..2).for_each(|_| apply(&mut fleet, &counts));
    fleet
}

#[test]
fn the_better_gpu_goes_to_the_service_that_gains_more_from_it() {
    let fleet =
        fleet(vec![servers(2), servers(9)], vec![service(200.0, &[100.0, 80.0]), service(200.0, &[100.0, 25.0])]);
    assert_eq!(plan(&fleet), [[0, 3], [2, 0]]);
}

#[test]
fn hosts_that_are_on_anyway_are_used_first() {
    let shared = Pool { spare_devices: 2, ..Pool::default() };
    let empty = Pool { devices_per_node: 8, ..servers(1) };
    assert_eq!(plan(&fleet(vec![empty, shared], vec![service(150.0, &[100.0, 90.0])])), [[0, 2]]);
}

#[test]
fn a_small_gain_is_not_worth_a_move() {
    let from_the_second =
        |better| plan(&running(fleet(vec![servers(1); 2], vec![service(50.0, &[better, 100.0])]), vec![vec![0, 1]]));
    assert_eq!([from_the_second(120.0), from_the_second(5000.0)], [[[0, 1]], [[1, 0]]]);
}

#[test]
fn lent_cores_take_the_load_that_they_can_and_gpus_go_down_to_zero() {
    let with_cores = |rate, fewest| {
        let mut service = Service { fewest, ..service(rate, &[100.0]) };
        service.offers.push(Offer { is_core: true, ..Offer::new(1, Curve::new(2.0, |rate| 2.0 * rate).unwrap()) });
        plan(&fleet(vec![servers(9), Pool { spare_devices: 10, ..Pool::default() }], vec![service])).remove(0)
    };
    assert_eq!(
        [with_cores(0.0, 0), with_cores(15.0, 0), with_cores(110.0, 0)[..1].into()],
        [vec![0, 0], vec![0, 8], vec![1]]
    );
    assert_eq!([with_cores(15.0, 1)[0], with_cores(130.0, 0)[0]], [1, 2]);
}

#[test]
fn when_devices_are_short_priority_decides_and_the_lower_makes_way() {
    let services = vec![service(300.0, &[100.0]), Service { priority: 1, ..service(20.0, &[10.0]) }];
    let fleet = running(fleet(vec![servers(3)], services), vec![vec![3], vec![0]]);
    assert_eq!(plan(&fleet), [[1], [2]]);
    assert_eq!(next_counts(&fleet, &plan(&fleet)), [[1], [2]]);
}

#[test]
fn two_services_swap_through_one_free_device_and_are_never_short() {
    let services = vec![service(40.0, &[50.0, 900.0]), service(40.0, &[900.0, 50.0])];
    let mut fleet = running(fleet(vec![servers(1), servers(2)], services), vec![vec![1, 0], vec![0, 1]]);
    for _ in 0..8 {
        let counts = next_counts(&fleet, &plan(&fleet));
        apply(&mut fleet, &counts);
        assert!(fleet.services.iter().zip(fleet.counts(|it| it.ready)).all(|(it, ready)| it.shortfall(&ready) == 0.0));
    }
    assert_eq!(fleet.counts(|offer| offer.running), [[0, 1], [1, 0]]);
}

#[test]
fn with_no_time_to_solve_the_plan_still_serves() {
    let fleet = fleet(vec![servers(30); 2], vec![service(990.0, &[100.0, 80.0]); 4]);
    let plan = solve(&fleet, Effort { time: Duration::ZERO, ..Effort::default() });
    assert!(
        fleet.services.iter().zip(&plan.counts).all(|(service, counts)| service.shortfall(counts) == 0.0),
        "{plan:?}"
    );
}

fn fleets() -> impl Strategy<Value = Fleet> {
    let pool = (0..3u32, 0..4u32, 1..5u32).prop_map(|(spare_devices, nodes, devices_per_node)| Pool {
        spare_devices,
        nodes,
        devices_per_node,
        node_watts: 300.0,
    });
    let one = (0.0..400.0, vec(10.0..200.0, 3), 0..3i32, 0..3u32, 0..6u32, 1..3u32).prop_map(
        |(rate, capacities, priority, fewest, more, devices)| {
            let mut service = Service { priority, fewest, most: fewest + more, ..service(rate, &capacities) };
            service.offers.iter_mut().for_each(|offer| offer.devices = devices);
            service
        },
    );
    (vec(pool, 3), vec(one, 1..5)).prop_map(|(pools, services)| fleet(pools, services))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_pool_is_overfilled_and_a_steady_load_comes_to_rest(mut fleet in fleets(), factor in 0.2..3.0) {
        for step in 0..40 {
            if step == 10 {
                fleet.services.iter_mut().step_by(2).for_each(|service| service.rate *= factor);
            }
            let planned = plan(&fleet);
            let counts = next_counts(&fleet, &planned);
            prop_assert!(fleet.services.iter().zip(&planned).all(|(it, counts)| it.replicas(counts) <= it.most));
            for counts in [&planned, &counts] {
                prop_assert!(fleet.pools.iter().zip(fleet.devices_used(counts)).all(|(pool, used)| used <= pool.devices()));
            }
            prop_assert!(step < 36 || counts == fleet.counts(|offer| offer.running));
            apply(&mut fleet, &counts);
        }
    }
}

#[test]
fn a_fleet_too_large_to_branch_on_gets_a_plan_that_fits_and_a_tight_bound() {
    let capacities = |index: u32| [1, 2, 3, 5].map(|step| f64::from(40 + (index * step * 17) % 90));
    let services = (0..20).map(|index| service(f64::from(150 + 23 * index), &capacities(index))).collect();
    let fleet = fleet(vec![servers(12), servers(15), servers(40), servers(40)], services);
    let plan = solve(&fleet, Effort { time: Duration::MAX, ..Effort::default() });
    assert!(fleet.services.iter().zip(&plan.counts).all(|(service, counts)| service.shortfall(counts) == 0.0));
    assert!(fleet.pools.iter().zip(fleet.devices_used(&plan.counts)).all(|(pool, used)| used <= pool.devices()));
    // A bound above the plan's own cost would read as no gap at all.
    assert!(plan.gap.is_some_and(|gap| gap > 0.0 && gap < 0.02), "{:?}", plan.gap);
}
