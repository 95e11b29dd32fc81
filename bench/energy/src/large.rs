//! Plans for 1,000 generated nodes of 8 types, and 100 services that fill most of them.

use std::time::{Duration, Instant};

use fastrand::Rng;
use gleaner_bench::Figures;
use gleaner_policy::fleet::energy::{Curve, Effort, Fleet, Offer, Pool, Service, solve};

/// Plans from nothing and then after a change of load, for nodes of several sizes. The worst result counts.
pub fn plan(figures: &mut Figures) {
    for (seed, gpus_per_node) in [(1, 1), (2, 4), (3, 8)] {
        let mut random = Rng::with_seed(seed);
        let mut fleet = fleet(&mut random, gpus_per_node);
        for when in ["from nothing", "after a change"] {
            let start = Instant::now();
            let plan = solve(&fleet, Effort::default());
            let seconds = start.elapsed().as_secs_f64();
            let gap = 100.0 * plan.gap.unwrap_or(1.0);
            println!("{gpus_per_node} GPUs to a node, {when:<14} {seconds:>5.2} s, {gap:.2}% from the bound");
            figures.keep(f64::max, "large_plan_s", seconds);
            figures.keep(f64::max, "large_plan_gap_pct", gap);
            for (service, counts) in fleet.services.iter_mut().zip(plan.counts) {
                service.rate *= 0.8 + 0.4 * random.f64();
                service
                    .offers
                    .iter_mut()
                    .zip(counts)
                    .for_each(|(offer, count)| (offer.running, offer.ready) = (count, count));
            }
        }
    }
}

fn fleet(random: &mut Rng, gpus_per_node: u32) -> Fleet {
    let mut between = |low: f64, high: f64| low + (high - low) * random.f64();
    let types = [(); 8].map(|()| (between(0.5, 2.0), between(150.0, 700.0)));
    let service = |_| {
        let base = between(10.0, 1000.0);
        let offer = |(pool, (speed, watts)): (usize, &(f64, f64))| {
            let capacity = base * speed * between(0.6, 1.4);
            let watts = watts * between(0.6, 1.0);
            let curve =
                Curve::new(capacity, |rate| watts * (0.2 + 0.4 * rate / capacity + 0.4 * (rate / capacity).powi(3)));
            Offer::new(pool, curve.expect("its figures are positive"))
        };
        let offers = types.iter().enumerate().map(offer).collect();
        Service {
            rate: base * f64::from(gpus_per_node) * between(1.0, 17.0),
            priority: 0,
            fewest: 1,
            most: 1000,
            offers,
        }
    };
    let pool = Pool { spare_devices: 0, nodes: 125, devices_per_node: gpus_per_node, node_watts: 250.0 };
    Fleet { pools: vec![pool; 8], services: (0..100).map(service).collect(), start_cost: Duration::from_secs(240) }
}
