//! Runs items on as many instances as there are cores for. An instance is a thread that takes
//! batches from one queue and runs them on the one shared session.

mod instance;
mod metrics;
mod state;
mod tuner;

use std::{
    num::NonZeroUsize,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use clap::Args;
use gleaner_telemetry::Component;
use tokio::sync::oneshot;

use self::{metrics::Metrics, state::State};
use crate::{
    failure::{Failure, Result},
    memory::{self, Reservation},
    model::{self, Answer, Item, Model},
    serving::{capacity::Estimate, queue::Entry},
};

/// Bounds the queue where items cost next to nothing, or the target is very long.
const MAX_QUEUED_ITEMS: usize = 16_384;

#[derive(Args, Clone, Copy, Default)]
#[command(next_help_heading = "Tuning (automatic unless set)")]
pub struct Overrides {
    /// Batches that run at once
    #[arg(long)]
    instances: Option<NonZeroUsize>,
    /// Threads for each instance
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// The most items in a batch
    #[arg(long)]
    max_batch: Option<NonZeroUsize>,
}

/// Waits for an item's answer. Dropping it withdraws the item.
pub struct Pending(oneshot::Receiver<Result<Answer>>);

impl Pending {
    pub async fn wait(self) -> Result<Answer> {
        self.0.await.unwrap_or_else(|_| Err(stopped()))
    }

    pub fn wait_blocking(self) -> Result<Answer> {
        self.0.blocking_recv().unwrap_or_else(|_| Err(stopped()))
    }
}

fn stopped() -> Failure {
    Failure::internal("the instance stopped")
}

struct Job {
    item: Item,
    reply: oneshot::Sender<Result<Answer>>,
    /// Offline items hold their memory here. A request holds it for its own.
    _reservation: Option<Arc<Reservation>>,
}

pub struct Engine {
    pub model: Model,
    /// Offline work has no latency target.
    target: Option<Duration>,
    overrides: Overrides,
    state: Mutex<State>,
    /// Instances are woken when there is work, or room for another instance.
    wake: Condvar,
    epoch: Instant,
    metrics: Metrics,
}

/// Describes the present tuning, and what the model can do with each count of cores.
pub struct EngineReport {
    pub cores: usize,
    pub instances: usize,
    pub threads: usize,
    pub capacity: Vec<(usize, Estimate)>,
}

/// Returns the number of CPUs in this thread's affinity mask, or its cgroup's quota if that is less.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

impl Engine {
    /// Starts the engine. It blocks until the model is loaded and, if there is a target, timed.
    pub fn start(
        options: &model::Options,
        target: Option<Duration>,
        overrides: Overrides,
        component: &Component,
    ) -> anyhow::Result<Arc<Self>> {
        anyhow::ensure!(
            target.is_some() || options.prompts.is_empty() || options.prompt_name.is_some(),
            "--prompt only defines a prompt; choose it with --prompt-name"
        );
        let threads = overrides.threads.map_or(1, NonZeroUsize::get);
        let (model, session) = memory::within_cap(options.memory(), || Model::load(options, threads))?;
        let mut state = State::new(session);
        if target.is_some() {
            state.adopt_costs(tuner::profile(&model, &state.session));
        }
        let state = Mutex::new(state);
        let metrics = Metrics::new(component, &model);
        let engine =
            Arc::new(Self { model, target, overrides, state, wake: Condvar::new(), epoch: Instant::now(), metrics });
        tuner::start(&engine)?;
        Ok(engine)
    }

    /// Refuses if the queue is too long for any request, before one is read or prepared.
    pub fn check_room(&self) -> Result<()> {
        self.deadline(&self.state(), Instant::now(), &[]).map(drop)
    }

    /// Queues all of a request's items, or none of them. Offline work waits until there is memory for them.
    pub fn submit(&self, items: Vec<Item>, arrived: Instant) -> Result<Vec<Pending>> {
        let reserve = || Arc::new(self.model.memory.requests.reserve(items.iter().map(Item::bytes).sum()));
        let reservation = self.target.is_none().then(reserve);
        let mut state = self.state();
        let costs: Vec<_> = items.iter().map(|item| state.cost(item.length())).collect();
        let deadline = self.deadline(&state, arrived, &costs)?;
        let enqueue = |(item, cost): (Item, Duration)| {
            let (reply, pending) = oneshot::channel();
            state.note_length(item.length());
            let job = Job { item, reply, _reservation: reservation.clone() };
            state.queue.push(Entry { length: job.item.length(), cost, deadline, item: job });
            self.wake.notify_one();
            Pending(pending)
        };
        Ok(items.into_iter().zip(costs).map(enqueue).collect())
    }

    pub fn report(&self) -> EngineReport {
        let state = self.state();
        let mut counts: Vec<_> = (0..7).map(|doublings| 1 << doublings).chain([state.cores]).collect();
        counts.sort_unstable();
        counts.dedup();
        let capacity = counts.into_iter().filter_map(|cores| Some((cores, state.capacity.at(cores)?))).collect();
        EngineReport { cores: state.cores, instances: state.instances, threads: state.session.threads, capacity }
    }

    fn deadline(&self, state: &State, arrived: Instant, costs: &[Duration]) -> Result<Option<Duration>> {
        let Some(target) = self.target else { return Ok(None) };
        if state.queue.len() + costs.len() > MAX_QUEUED_ITEMS {
            return Err(Failure::Full("its queue is at its limit of items"));
        }
        let admitted =
            state.queue.admit(&state.outlook(self.now()), arrived.saturating_duration_since(self.epoch), target, costs);
        admitted.map(Some).map_err(|refusal| Failure::Overloaded { retry_after: refusal.retry_after })
    }

    fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
