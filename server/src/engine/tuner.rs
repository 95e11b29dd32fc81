//! Follows the cores. The count of instances changes at once; a change of threads needs a new
//! session, which is built while the old one goes on working.

use std::{
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{Engine, cores, instance, state::State};
use crate::{
    model::Model,
    runtime::Session,
    serving::{costs::Costs, threads},
};

const PERIOD: Duration = Duration::from_millis(40);
const METRICS_PERIOD: Duration = Duration::from_secs(1);
/// A new count of threads is measured for this long before it may change again.
const TRIAL: Duration = Duration::from_secs(3);
/// What was measured at higher counts of threads is forgotten after this long, so that they are tried again.
const FORGET_AFTER: Duration = Duration::from_secs(1800);
const PROFILE_BUDGET: Duration = Duration::from_millis(500);

/// Times a few made-up items, so that the first real ones can be admitted or refused.
pub(super) fn profile(model: &Model, session: &Session) -> Costs {
    let mut costs = Costs::default();
    let start = Instant::now();
    for item in [8, 32, 128].into_iter().filter_map(|words| model.sample(words)) {
        if !costs.is_empty() && start.elapsed() > PROFILE_BUDGET {
            break;
        }
        // The quicker of the two runs counts, so a freeze during one does no harm.
        for _ in 0..2 {
            let run = Instant::now();
            if model.run(session, &[&item]).is_ok() {
                costs.record(item.length(), 1, run.elapsed());
            }
        }
    }
    costs
}

pub(super) fn start(engine: &Arc<Engine>) -> std::io::Result<()> {
    let now = Instant::now();
    let mut tuner = Tuner {
        engine: engine.clone(),
        spawned: 0,
        building: None,
        last_switch: now,
        last_metrics: now,
        has_warned_of_memory: false,
    };
    tuner.tick()?;
    thread::Builder::new().name("tuner".into()).spawn(move || {
        loop {
            thread::sleep(PERIOD);
            _ = tuner.tick().inspect_err(|error| tracing::warn!(%error, "cannot start a thread"));
        }
    })?;
    Ok(())
}

struct Tuner {
    engine: Arc<Engine>,
    spawned: usize,
    building: Option<JoinHandle<anyhow::Result<Session>>>,
    last_switch: Instant,
    last_metrics: Instant,
    has_warned_of_memory: bool,
}

impl Tuner {
    fn tick(&mut self) -> std::io::Result<()> {
        let engine = self.engine.clone();
        let cores = cores();
        let built = self.finished_session();
        let mut state = engine.state();
        state.freezes.count(engine.now());
        // The old session is dropped after the lock is released, since freeing the weights takes a while.
        let retired = built.map(|session| std::mem::replace(&mut state.session, session.into()));
        let threads = state.session.threads;
        let for_cores = engine.overrides.instances.map_or(threads::instances(cores, threads), Into::into);
        let typical_bytes = state.recent_length(0.5).map_or(0, |length| engine.model.run_bytes(length));
        let instances = engine.model.memory.budget.instances(for_cores, typical_bytes);
        if instances < for_cores && !std::mem::replace(&mut self.has_warned_of_memory, true) {
            tracing::warn!(
                "the memory cap has room for {instances} of {for_cores} instances; raise it to use them all"
            );
        }
        if cores != state.cores || retired.is_some() {
            tracing::info!(cores, instances, threads, "tuned");
        }
        if (cores, instances) != (state.cores, state.instances) {
            (state.cores, state.instances) = (cores, instances);
            engine.wake.notify_all();
        }
        let wanted = self.wanted_threads(&mut state);
        drop(state);
        drop(retired);

        while self.spawned < instances {
            let engine = engine.clone();
            let id = self.spawned;
            thread::Builder::new().name(format!("instance-{id}")).spawn(move || instance::run(&engine, id))?;
            self.spawned += 1;
        }
        if self.last_metrics.elapsed() >= METRICS_PERIOD {
            self.last_metrics = Instant::now();
            let queued = engine.state().queue.len();
            engine.metrics.show(&engine.report(), queued);
        }
        if wanted != threads {
            self.building =
                Some(thread::Builder::new().name("builder".into()).spawn(move || engine.model.open_session(wanted))?);
        }
        Ok(())
    }

    fn finished_session(&mut self) -> Option<Session> {
        let outcome = self.building.take_if(|builder| builder.is_finished())?.join().ok()?;
        self.last_switch = Instant::now();
        outcome.inspect_err(|error| tracing::warn!("keeping the present threads: {error:#}")).ok()
    }

    fn wanted_threads(&mut self, state: &mut State) -> usize {
        let present = state.session.threads;
        // Offline, one thread an instance does the most, and a trial of more would hold a second copy of the weights.
        let Some(target) = self.engine.target else { return present };
        let is_on_trial = self.last_switch.elapsed() < TRIAL && present <= state.cores;
        let is_fixed = self.engine.overrides.threads.is_some() || !self.engine.model.has_room_for_session();
        if is_fixed || self.building.is_some() || is_on_trial {
            return present;
        }
        if self.last_switch.elapsed() > FORGET_AFTER {
            state.costs.retain(|threads, _| *threads <= present);
            self.last_switch = Instant::now();
        }
        let Some(length) = state.recent_length(0.95) else { return present.min(state.cores) };
        let cores = state.cores / self.engine.overrides.instances.map_or(1, usize::from);
        threads::choose(cores, target, |threads| state.costs.get(&threads)?.alone(length))
    }
}
