//! A service's size over time: it grows at once, shrinks slowly, and stays put through noise and silence.

use std::{ops::RangeInclusive, time::Duration};

use crate::{
    fleet::scaling::{self, Goal, Load},
    signal::{peak::Peak, steady::Steady},
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Size {
    pub cores: u32,
    pub replicas: u32,
}

/// The input holds what is known of a service at one moment.
#[derive(Clone, Debug)]
pub struct SizingInput {
    /// The generation changes with every edit of the service's spec.
    pub generation: i64,
    pub goals: Vec<Goal>,
    pub replicas: RangeInclusive<u32>,
    pub cores_per_replica: RangeInclusive<u32>,
    pub down_after: Duration,
    /// The service has this size when it is first seen.
    pub initial: Size,
    /// While the load is unknown it is `None`, and the size is held.
    pub load: Option<Load>,
    /// The energy plan wants this many cores, whatever the load.
    pub planned_cores: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Sizer {
    last: Option<Size>,
    generation: i64,
    /// The load has called for this many cores under the current spec. Only they are kept through noise, so an edit
    /// that is undone leaves no extra cores.
    earned_cores: u32,
    busy_cores: Steady,
    cores: Peak<u32>,
    replicas: Peak<u32>,
}

impl Sizer {
    /// Returns the service's size. `rooms` is given a number of cores, and lists the nodes for them as
    /// [`scaling::replicas_for`] takes them.
    pub fn size(&mut self, now: Duration, service: &SizingInput, rooms: impl FnOnce(u32) -> Vec<u32>) -> Size {
        if std::mem::replace(&mut self.generation, service.generation) != service.generation {
            self.earned_cores = 0;
        }
        let (floor, ceiling) = service.cores_per_replica.clone().into_inner();
        let needed = match (self.last, service.load) {
            (None, _) => self.earn(service.initial),
            (Some(last), None) => last,
            (Some(_), Some(load)) => {
                let load = self.steady(now, load);
                let cores = scaling::cores_to_keep(self.earned_cores, load, &service.goals).max(service.planned_cores);
                self.earn(Size { cores, replicas: scaling::replicas_for(cores, floor, ceiling, &rooms(cores)) })
            }
        };
        let replicas = self.replicas.observe(now, needed.replicas, service.down_after);
        let replicas = replicas.min(*service.replicas.end()).max(*service.replicas.start());
        let cores = self.cores.observe(now, needed.cores, service.down_after);
        let cores = cores.min(replicas.saturating_mul(ceiling)).max(replicas.saturating_mul(floor));
        self.earned_cores = self.earned_cores.min(cores);
        *self.last.insert(Size { cores, replicas })
    }

    fn earn(&mut self, needed: Size) -> Size {
        self.earned_cores = self.earned_cores.max(needed.cores);
        needed
    }

    /// Smooths the load, since sizing allows for random arrivals already. Every new peak that is due to chance would
    /// otherwise cost a core, and writes.
    fn steady(&mut self, now: Duration, load: Load) -> Load {
        let Some(cost) = load.core_seconds.filter(|cost| *cost > 0.0) else { return load };
        let busy = self.busy_cores.observe(now, load.requests_per_second * cost);
        Load { requests_per_second: busy / cost, ..load }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service(requests_per_second: Option<f64>) -> SizingInput {
        SizingInput {
            generation: 1,
            goals: vec![Goal { seconds: 0.2, late_share: 0.01 }],
            replicas: 0..=4,
            cores_per_replica: 1..=8,
            down_after: Duration::from_mins(2),
            initial: Size { cores: 1, replicas: 1 },
            load: requests_per_second.map(|requests_per_second| Load { requests_per_second, core_seconds: Some(0.02) }),
            planned_cores: 0,
        }
    }

    /// Returns the cores after each step. The steps are three minutes apart.
    fn cores<const STEPS: usize>(steps: [SizingInput; STEPS]) -> [u32; STEPS] {
        let mut sizer = Sizer::default();
        let mut now = Duration::ZERO;
        steps.map(|service| {
            now += Duration::from_mins(3);
            sizer.size(now, &service, |_| vec![8; 4]).cores
        })
    }

    #[test]
    fn an_unknown_load_holds_the_size_and_no_load_ends_it() {
        assert_eq!(cores([Some(100.0), Some(100.0), None, None, Some(0.0)].map(service)), [1, 3, 3, 3, 0]);
    }

    #[test]
    fn the_spec_bounds_what_the_load_and_the_plan_call_for() {
        let planned = SizingInput { planned_cores: 5, ..service(Some(0.0)) };
        let always_on = SizingInput { replicas: 2..=4, cores_per_replica: 3..=8, ..service(Some(0.0)) };
        assert_eq!(cores([service(None), service(Some(1e5)), planned, always_on]), [1, 32, 5, 6]);
    }

    #[test]
    fn cores_that_an_edit_called_for_go_when_it_is_undone() {
        let usual = |generation| SizingInput { generation, ..service(Some(100.0)) };
        let higher_floor = SizingInput { cores_per_replica: 4..=8, ..usual(2) };
        let tighter_goal = SizingInput { goals: vec![Goal { seconds: 0.1, late_share: 0.01 }], ..usual(2) };
        for edited in [higher_floor, tighter_goal] {
            assert_eq!(cores([usual(1), usual(1), edited, usual(3), usual(3)]), [1, 3, 4, 3, 3]);
        }
    }
}
