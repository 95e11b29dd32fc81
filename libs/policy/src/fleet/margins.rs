//! The room that the energy plan leaves for what it cannot foresee. The operator and the simulator both plan with it.

use std::time::Duration;

use super::scaling::{self, Goal, Load};

/// By default, the load must stay low for this long before a replica is given up.
pub const HOLD: Duration = Duration::from_secs(30);
/// At most this share of a replica's capacity is planned, so that a surge has room while another starts.
pub const UTILISATION: f64 = 0.8;
/// The plan counts on this share of the lowest recent surplus, since training may take some back.
const SURPLUS_RELIED_ON: f64 = 0.8;

pub fn cores_relied_on(least_recent_surplus: u32) -> u32 {
    (f64::from(least_recent_surplus) * SURPLUS_RELIED_ON).round() as u32
}

/// Returns the rate to plan for one lent core. A small service needs more room for random arrivals than a large one.
pub fn core_capacity(rate: f64, core_seconds: f64, goals: &[Goal]) -> f64 {
    let load = Load { requests_per_second: rate.max(0.01 / core_seconds), core_seconds: Some(core_seconds) };
    load.requests_per_second / f64::from(scaling::cores_for(load, goals))
}

#[test]
fn a_small_service_plans_less_on_each_core_than_a_large_one() {
    let capacity = |rate| core_capacity(rate, 0.1, &[Goal { seconds: 0.2, late_share: 0.01 }]);
    assert_eq!([capacity(10.0), capacity(8000.0)], [2.5, 8.0]);
}
