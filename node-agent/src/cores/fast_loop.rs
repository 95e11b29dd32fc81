//! Drives the engine. It waits for nothing but the clock, so training is protected whatever else is unreachable.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use gleaner_node::{
    cores::{Engine, Obstacle, Plan, Progress, Report},
    lease::Lease,
};
use gleaner_policy::{
    cores::{guard::Reach, topology::Topology},
    signal::wall_clock::WallClock,
};
use gleaner_telemetry::Component;
use tokio::sync::watch;

use super::{
    State,
    progress::ReadingFeed,
    samples::{PollFeed, Sampling},
    translate,
};
use crate::{
    feeds::{AllocationFeed, PlanFeed, Planned},
    unix_time,
};

/// The state is published and the lease renewed at this interval. On a node with no trainer, the whole
/// loop slows to it.
const SLOW_PERIOD: Duration = Duration::from_millis(200);
const OPERATOR_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct FastLoop {
    pub engine: Result<Engine, Obstacle>,
    pub topology: Topology,
    pub lease: Lease,
    pub plans: PlanFeed,
    pub allocations: AllocationFeed,
    pub readings: ReadingFeed,
    pub polls: PollFeed,
    pub sampling: Sampling,
    pub states: watch::Sender<State>,
}

#[derive(Default)]
struct Inputs {
    planned: Arc<Planned>,
    /// There is no plan until the kubelet first answers.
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
            if self.engine.as_mut().is_ok_and(|engine| !engine.watch(now)) {
                std::thread::sleep(period);
                continue;
            }
            self.refresh(now, &mut inputs);
            let report = self.turn(now, &inputs);
            let elapsed = now - std::mem::replace(&mut last_turn, now);
            if report.restraint.reach == Reach::Paused {
                paused += elapsed;
            }
            if now >= next_publication {
                next_publication = now + SLOW_PERIOD;
                self.publish(now, &inputs, report, paused);
                self.lease.beat()?;
            }
            let is_idle = inputs.planned.spec.cores.trainers.is_empty();
            std::thread::sleep(if is_idle { period.max(SLOW_PERIOD) } else { period });
        }
        if let Ok(engine) = &mut self.engine {
            engine.leave()?;
        }
        Ok(())
    }

    fn refresh(&mut self, now: Duration, inputs: &mut Inputs) {
        if is_fresh(&self.plans) || is_fresh(&self.allocations) {
            inputs.planned = self.plans.borrow_and_update().clone();
            let allocations = self.allocations.borrow_and_update().clone();
            inputs.plan = allocations
                .map(|held| translate::engine_plan(&inputs.planned.spec, &held, &self.topology, "/sys".as_ref()));
        }
        inputs.progress.now = unix_time();
        inputs.progress.has_clock_jumped = inputs.wall_clock.has_just_jumped(now, inputs.progress.now);
        inputs.progress.is_operator_watching = self.polls.borrow().is_some_and(|at| at.elapsed() < OPERATOR_TIMEOUT);
    }

    fn turn(&mut self, now: Duration, inputs: &Inputs) -> Report {
        let blocked = |obstacle| Report { obstacle: Some(obstacle), ..Report::default() };
        let (engine, plan) = match (&mut self.engine, &inputs.plan) {
            (Ok(engine), Some(plan)) => (engine, plan),
            (Ok(_), None) => return blocked(Obstacle::KubeletUnreachable),
            (Err(obstacle), _) => return blocked(obstacle.clone()),
        };
        let report = engine.turn(now, plan, &inputs.progress);
        self.sampling.count(plan, &report.reclaims);
        if is_fresh(&self.readings) {
            let readings = self.readings.borrow_and_update();
            for job in &plan.jobs {
                engine.read_progress(job, inputs.progress.now, readings.get(&job.uid).map_or(&[], Vec::as_slice));
            }
        }
        report
    }

    fn publish(&mut self, now: Duration, inputs: &Inputs, report: Report, paused: Duration) {
        let engine = self.engine.as_ref().ok();
        if let Some((engine, plan)) = engine.zip(inputs.plan.as_ref()) {
            self.sampling.refresh(now, engine, plan);
        }
        self.states.send_replace(State {
            uptime: now,
            planned: Arc::clone(&inputs.planned),
            report,
            samples: Arc::clone(&self.sampling.samples),
            processes: Arc::clone(&self.sampling.processes),
            repairs: engine.map_or(0, Engine::repairs),
            paused,
            cgroups: engine.map(Engine::cgroup_version),
        });
    }
}

fn is_fresh<T>(feed: &watch::Receiver<T>) -> bool {
    feed.has_changed().unwrap_or(false)
}
