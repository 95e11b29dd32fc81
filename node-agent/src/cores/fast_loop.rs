//! Drives the engine. It waits for nothing but the clock, so training is protected whatever else is away.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use gleaner_node::{
    cores::{Engine, Obstacle, Plan, Progress, Report},
    lease::Lease,
};
use gleaner_policy::{topology::Topology, wall_clock::WallClock};
use gleaner_telemetry::Component;
use tokio::sync::watch;

use super::{
    State,
    progress::{PollFeed, ReadingFeed},
    translate,
};
use crate::{
    feeds::{AllocationFeed, PlanFeed, Planned},
    unix_time,
};

/// How often the state is published and the lease renewed, and the period on a node that does not train.
const SLOW_PERIOD: Duration = Duration::from_millis(200);
const OPERATOR_PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct FastLoop {
    pub engine: Result<Engine, Obstacle>,
    pub topology: Topology,
    pub lease: Lease,
    pub plans: PlanFeed,
    pub allocations: AllocationFeed,
    pub readings: ReadingFeed,
    pub polls: PollFeed,
    pub states: watch::Sender<State>,
}

#[derive(Default)]
struct Inputs {
    planned: Arc<Planned>,
    /// `None` until the kubelet first answers.
    plan: Option<Plan>,
    progress: Progress,
    wall_clock: WallClock,
}

impl FastLoop {
    pub fn run(mut self, period: Duration, component: &Component) -> anyhow::Result<()> {
        let start = Instant::now();
        let mut inputs = Inputs::default();
        let [mut last_turn, mut next_publication, mut paused] = [Duration::ZERO; 3];
        self.plans.mark_changed();
        while !component.shutdown.is_cancelled() {
            let now = start.elapsed();
            if self.engine.as_ref().is_ok_and(|engine| !engine.is_due(now)) {
                std::thread::sleep(period);
                continue;
            }
            self.refresh(now, &mut inputs);
            let report = self.turn(now, &inputs);
            let elapsed = now - std::mem::replace(&mut last_turn, now);
            if report.is_offline_paused {
                paused += elapsed;
            }
            if now >= next_publication {
                next_publication = now + SLOW_PERIOD;
                self.publish(Arc::clone(&inputs.planned), report, paused);
                self.lease.beat()?;
            }
            let is_idle = inputs.planned.spec.cores.trainers.is_empty();
            std::thread::sleep(if is_idle { period.max(SLOW_PERIOD) } else { period });
        }
        if let Ok(engine) = &mut self.engine {
            engine.restore()?;
        }
        Ok(())
    }

    fn refresh(&mut self, now: Duration, inputs: &mut Inputs) {
        if is_fresh(&self.plans) || is_fresh(&self.allocations) {
            inputs.planned = self.plans.borrow_and_update().clone();
            let allocations = self.allocations.borrow_and_update().clone();
            inputs.plan =
                allocations.map(|pods| translate::engine_plan(&inputs.planned.spec.cores, &pods, &self.topology));
        }
        if is_fresh(&self.readings) {
            inputs.progress.readings.clone_from(&self.readings.borrow_and_update());
        }
        inputs.progress.now = unix_time();
        inputs.progress.has_clock_jumped = inputs.wall_clock.has_just_jumped(now, inputs.progress.now);
        inputs.progress.is_operator_watching = self.polls.borrow().is_some_and(|at| at.elapsed() < OPERATOR_PATIENCE);
    }

    fn turn(&mut self, now: Duration, inputs: &Inputs) -> Report {
        let blocked = |obstacle| Report { obstacle: Some(obstacle), ..Report::default() };
        match (&mut self.engine, &inputs.plan) {
            (Ok(engine), Some(plan)) => engine.tick(now, plan, &inputs.progress),
            (Ok(_), None) => blocked(Obstacle::KubeletUnreachable),
            (Err(obstacle), _) => blocked(obstacle.clone()),
        }
    }

    fn publish(&self, planned: Arc<Planned>, report: Report, paused: Duration) {
        let (observations, repairs) =
            self.engine.as_ref().map(|engine| (engine.observations(), engine.repairs())).unwrap_or_default();
        let cgroups = self.engine.as_ref().ok().map(Engine::cgroup_version);
        self.states.send_replace(State { planned, report, observations, repairs, paused, cgroups });
    }
}

fn is_fresh<T>(feed: &watch::Receiver<T>) -> bool {
    feed.has_changed().unwrap_or(false)
}
