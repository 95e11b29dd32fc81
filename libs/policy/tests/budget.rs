//! Who yields to a power limit, and in which order.

use gleaner_policy::fleet::energy::{
    Pool,
    budget::{Budget, Claim, Cut, Draw, Extra, Limit, Place, Replicas, allot},
};
use proptest::{prelude::*, test_runner::RngSeed};

/// Returns running replicas that each take 100 requests a second, and draw from 100 W to 200 W.
fn replicas(place: usize, count: u32) -> Replicas {
    Replicas {
        place,
        devices: 1,
        is_core: false,
        capacity: 100.0,
        planned: 80.0,
        draw: Draw::new(|load| 100.0 + 100.0 * load),
        ready: count,
        running: count,
        wanted: count,
        most: u32::MAX,
    }
}

fn service(priority: i32, rate: f64, replicas: Vec<Replicas>) -> Claim {
    Claim { priority, rate, fewest: 1, most: u32::MAX, replicas }
}

fn place(limits: &[usize]) -> Place {
    Place { pool: Pool { spare_devices: 20, ..Pool::default() }, limits: limits.into() }
}

/// Training draws 1,000 W of the limit.
fn under(watts: f64, services: Vec<Claim>) -> Budget {
    Budget { limits: vec![Limit { watts, fixed_watts: 1000.0 }], places: vec![place(&[0])], services, extras: vec![] }
}

#[test]
fn offline_work_yields_first_then_clocks_and_standbys_and_then_services_by_priority() {
    let left = |watts| {
        let services = [0, 9].map(|priority| service(priority, 200.0, vec![replicas(0, 3)]));
        let extras = [50.0, 100.0].map(|watts| Extra { watts: vec![(0, watts)], is_running: true });
        let allotment = allot(&Budget { extras: extras.into(), ..under(watts, services.into()) });
        (allotment.counts.concat(), allotment.refusals.iter().filter(|it| it.is_none()).count())
    };
    assert_eq!(left(2151.0), (vec![3, 3], 2));
    assert_eq!(left(2149.0), (vec![3, 3], 1));
    assert_eq!(left(2049.0), (vec![3, 3], 0));
    assert_eq!(left(1999.0), (vec![2, 3], 0));
    assert_eq!(left(1899.0), (vec![2, 2], 0));
    assert_eq!(left(1650.0), (vec![1, 2], 0));
    assert_eq!(left(1250.0), (vec![0, 1], 0));
    assert_eq!(left(900.0), (vec![0, 0], 0));
}

#[test]
fn a_cut_says_how_many_replicas_and_requests_are_missing() {
    let cut = |watts| allot(&under(watts, vec![service(0, 300.0, vec![replicas(0, 4)])])).cuts[0];
    assert_eq!(cut(1701.0), None);
    assert_eq!(cut(1650.0), Some(Cut { limit: 0, replicas: 1, rate: 0.0 }));
    assert_eq!(cut(1250.0), Some(Cut { limit: 0, replicas: 3, rate: 200.0 }));
}

#[test]
fn services_of_one_priority_lose_like_shares_of_their_load() {
    let services = vec![service(0, 800.0, vec![replicas(0, 10)]), service(0, 400.0, vec![replicas(0, 5)])];
    assert_eq!(allot(&under(2250.0, services)).counts.concat(), [4, 2]);
}

#[test]
fn a_new_service_of_higher_priority_takes_the_place_of_one_that_runs() {
    let new = Replicas { wanted: 2, ..replicas(0, 0) };
    let services = vec![service(0, 300.0, vec![replicas(0, 4)]), service(1, 150.0, vec![new])];
    assert_eq!(allot(&under(1800.0, services)).counts.concat(), [2, 2]);
}

#[test]
fn replicas_leave_a_full_rack_for_one_with_room_and_nobody_is_held_back() {
    let limit = |watts| Limit { watts, fixed_watts: 0.0 };
    let allotment = allot(&Budget {
        limits: vec![limit(450.0), limit(2000.0)],
        places: vec![place(&[0]), place(&[1])],
        services: vec![service(0, 320.0, vec![replicas(0, 4), replicas(1, 0)])],
        extras: vec![Extra { watts: vec![(1, 100.0)], is_running: true }],
    });
    assert_eq!((allotment.counts.concat(), allotment.cuts[0], allotment.refusals[0]), (vec![2, 2], None, None));
}

#[test]
fn a_replica_that_only_just_fits_is_kept_but_not_started() {
    let count = |running| {
        let replicas = Replicas { wanted: 2, ..replicas(0, running) };
        allot(&under(1405.0, vec![service(0, 200.0, vec![replicas])])).counts[0][0]
    };
    assert_eq!([count(2), count(1)], [2, 1]);
}

#[test]
fn a_node_that_must_wake_counts_too() {
    let count = |watts| {
        let mut budget = under(watts, vec![service(0, 200.0, vec![Replicas { wanted: 2, ..replicas(0, 1) }])]);
        budget.places[0].pool = Pool { spare_devices: 1, nodes: 1, devices_per_node: 8, node_watts: 500.0 };
        allot(&budget).counts[0][0]
    };
    assert_eq!([count(1800.0), count(2000.0)], [1, 2]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_limit_is_broken_and_no_device_is_given_twice(
        watts in [0.0..6000.0, 0.0..3000.0, 0.0..3000.0f64],
        services in prop::collection::vec((0..3, 0.0..900.0, [(0..5u32, 0..5u32), (0..5, 0..5)]), 0..5),
    ) {
        let claim = |(priority, rate, counts): (i32, f64, [(u32, u32); 2])| {
            let entry = |(place, (running, wanted))| Replicas { wanted, ..replicas(place, running) };
            service(priority, rate, counts.into_iter().enumerate().map(entry).collect())
        };
        let budget = Budget {
            limits: watts.map(|watts| Limit { watts, fixed_watts: 0.0 }).into(),
            places: vec![place(&[0, 1]), place(&[0, 2])],
            services: services.into_iter().map(claim).collect(),
            extras: vec![],
        };
        let counts = allot(&budget).counts;
        let drawn = [0, 1].map(|place| {
            budget.services.iter().zip(&counts).map(|(it, counts)| it.watts(counts, it.rate)[place]).sum::<f64>()
        });
        prop_assert!([drawn[0] + drawn[1], drawn[0], drawn[1]].iter().zip(watts).all(|(it, limit)| *it <= limit + 1e-6));
        prop_assert!([0, 1].iter().all(|place| counts.iter().map(|it| it[*place]).sum::<u32>() <= 20));
    }
}
