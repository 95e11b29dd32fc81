//! One instance's loop.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, PoisonError},
    time::{Duration, Instant},
};

use super::{Engine, Job, state::State};
use crate::{
    failure::{Failure, Result},
    model::Answer,
    runtime::Session,
    serving::{costs::Advice, queue::Entry},
};

/// Runs batches for ever. Any thread may take the next batch while fewer are running than there should be instances, so
/// losing a core stops no thread, and an item is never tied to one.
pub(super) fn run(engine: &Engine, id: usize) {
    loop {
        let (batch, session, freezes) = take_batch(engine, id);
        let start = Instant::now();
        let outcome = run_together(engine, &session, &batch);
        let took = start.elapsed();
        if outcome.is_ok() {
            finish(engine, id, &session, &batch, took, freezes);
        }
        match outcome {
            Ok(answers) => {
                batch.into_iter().zip(answers).for_each(|(entry, answer)| _ = entry.item.reply.send(Ok(answer)));
            }
            // One bad item must not fail the rest of its batch.
            Err(_) if batch.len() > 1 => batch.into_iter().for_each(|entry| {
                let alone = run_together(engine, &session, std::slice::from_ref(&entry));
                _ = entry.item.reply.send(alone.map(|mut answers| answers.remove(0)));
            }),
            Err(failure) => _ = batch.into_iter().next().map(|entry| entry.item.reply.send(Err(failure))),
        }
    }
}

/// Waits for a batch. Returns it with the session to run it on, and the count of freezes so far.
fn take_batch(engine: &Engine, id: usize) -> (Vec<Entry<Job>>, Arc<Session>, u64) {
    let mut state = engine.state();
    state.running.remove(&id);
    loop {
        let has_nothing_to_do = |state: &mut State| state.queue.is_empty() || state.running.len() >= state.instances;
        state = engine.wake.wait_while(state, has_nothing_to_do).unwrap_or_else(PoisonError::into_inner);
        if engine.target.is_some() {
            state.queue.retain(|job| !job.reply.is_closed());
        }
        let outlook = state.outlook(engine.now());
        let session = state.session.clone();
        let State { queue, costs, running, freezes, .. } = &mut *state;
        let batch = queue.next_batch(&outlook, |length| {
            let advice = costs.entry(session.threads).or_default().advise(length);
            within_limits(engine, advice, length, outlook.instances)
        });
        if !batch.is_empty() {
            running.insert(id, outlook.now + estimate(&batch).mul_f64(outlook.pace));
            return (batch, session, freezes.count(outlook.now));
        }
    }
}

fn within_limits(engine: &Engine, advice: Advice, length: usize, instances: usize) -> Advice {
    let fitting = engine.model.memory.budget.rows(instances, engine.model.run_bytes(length));
    let most = engine.overrides.max_batch.map_or(usize::MAX, Into::into).min(engine.model.max_rows()).min(fitting);
    Advice { rows: advice.rows.min(most), padding: if engine.model.can_pad() { advice.padding } else { 0.0 } }
}

fn longest(batch: &[Entry<Job>]) -> usize {
    batch.iter().map(|entry| entry.length).max().unwrap_or(0)
}

fn estimate(batch: &[Entry<Job>]) -> Duration {
    batch.iter().map(|entry| entry.cost).sum()
}

/// Runs a batch and catches any panic. An instance must outlive one, or the server would lose a core for good.
fn run_together(engine: &Engine, session: &Session, batch: &[Entry<Job>]) -> Result<Vec<Answer>> {
    let items: Vec<_> = batch.iter().map(|entry| &entry.item.item).collect();
    let _reservation = engine.model.memory.runs.reserve(batch.len() * engine.model.run_bytes(longest(batch)));
    catch_unwind(AssertUnwindSafe(|| engine.model.run(session, &items)))
        .unwrap_or_else(|_| Err(Failure::internal("the model's code panicked")))
}

/// Records a batch's timing, unless the process has been frozen since it counted `freezes`.
fn finish(engine: &Engine, id: usize, session: &Session, batch: &[Entry<Job>], took: Duration, freezes: u64) {
    engine.metrics.count_batch(batch.len(), took);
    let mut state = engine.state();
    // This happens before the answers go out, so that a client's next request finds the instance free.
    state.running.remove(&id);
    if state.freezes.count(engine.now()) != freezes {
        return;
    }
    state.costs.entry(session.threads).or_default().record(longest(batch), batch.len(), took);
    state.note_pace(took, estimate(batch));
    let cores = state.cores;
    let instances = state.instances;
    state.capacity.record(cores, instances, batch.len(), took);
}
