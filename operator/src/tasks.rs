//! Runs many pieces of work, a few at a time, so that one that hangs delays no other.

use std::{collections::HashSet, hash::Hash, sync::Arc, time::Duration};

use tokio::{
    sync::Semaphore,
    task::{JoinError, JoinSet},
    time::timeout,
};

/// Work that takes longer than this gives up its slot, and goes on in the background.
const PROMPT: Duration = Duration::from_millis(250);
/// The API server answers within a minute, so work that takes this long is waiting on a dead connection.
const LONGEST: Duration = Duration::from_secs(90);
/// The keys of objects that have gone are forgotten only when there are this many.
const MOST_SLOW_KEYS: usize = 10_000;

/// At most one task runs for each key. Dropping this cancels them all. It must be used inside a `LocalSet`.
pub struct Tasks<K, T> {
    slots: Arc<Semaphore>,
    slot_count: u32,
    running: JoinSet<Finished<K, T>>,
    finished: Vec<Finished<K, T>>,
    /// A key is busy from when its task first has to wait until `take_finished` returns the task's output.
    busy: HashSet<K>,
    /// These keys' last tasks were slow, so their next take no slot. Otherwise many stuck ones would delay the rest.
    slow: HashSet<K>,
}

pub struct Finished<K, T> {
    pub key: K,
    /// The output is `None` if the task timed out.
    pub output: Option<T>,
    was_slow: bool,
}

impl<K: Clone + Eq + Hash + 'static, T: 'static> Tasks<K, T> {
    pub fn new(slot_count: u32) -> Self {
        Self {
            slots: Arc::new(Semaphore::new(slot_count as usize)),
            slot_count,
            running: JoinSet::new(),
            finished: Vec::new(),
            busy: HashSet::new(),
            slow: HashSet::new(),
        }
    }

    /// Waits for a slot, and runs the work until it first has to wait. Work whose key is busy is dropped.
    pub async fn start(&mut self, key: K, work: impl Future<Output = T> + 'static) {
        if self.busy.contains(&key) {
            return;
        }
        let slot = if self.slow.contains(&key) { None } else { self.slots.clone().acquire_owned().await.ok() };
        let mut work = Box::pin(work);
        if let std::task::Poll::Ready(output) = futures::poll!(&mut work) {
            // Work that is only backing off is as slow as ever, so its key stays marked.
            return self.finished.push(Finished { was_slow: slot.is_none(), key, output: Some(output) });
        }
        self.busy.insert(key.clone());
        self.running.spawn_local(async move {
            let prompt = timeout(PROMPT, &mut work).await;
            drop(slot);
            match prompt {
                Ok(output) => Finished { key, output: Some(output), was_slow: false },
                Err(_) => Finished { key, output: timeout(LONGEST, work).await.ok(), was_slow: true },
            }
        });
    }

    /// Waits until every task has finished or gone into the background.
    pub async fn settle(&mut self) {
        drop(self.slots.acquire_many(self.slot_count).await);
        self.collect();
    }

    /// Waits until one more task has finished. With none running it waits for ever.
    pub async fn next_finish(&mut self) {
        match self.running.join_next().await {
            Some(joined) => self.keep(joined),
            None => std::future::pending().await,
        }
    }

    pub async fn finish_all(&mut self) {
        while !self.running.is_empty() {
            self.next_finish().await;
        }
    }

    pub fn take_finished(&mut self) -> Vec<Finished<K, T>> {
        self.collect();
        if self.slow.len() > MOST_SLOW_KEYS {
            self.slow.clear();
        }
        for Finished { key, was_slow, .. } in &self.finished {
            self.busy.remove(key);
            _ = if *was_slow { self.slow.insert(key.clone()) } else { self.slow.remove(key) };
        }
        std::mem::take(&mut self.finished)
    }

    fn collect(&mut self) {
        while let Some(joined) = self.running.try_join_next() {
            self.keep(joined);
        }
    }

    fn keep(&mut self, joined: Result<Finished<K, T>, JoinError>) {
        self.finished.push(joined.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())));
    }
}

#[cfg(test)]
mod tests {
    use tokio::{sync::oneshot, task::LocalSet};

    use super::*;

    fn outputs(tasks: &mut Tasks<u32, &'static str>) -> Vec<&'static str> {
        tasks.take_finished().into_iter().filter_map(|finished| finished.output).collect()
    }

    #[tokio::test]
    async fn work_is_done_though_more_tasks_hang_than_there_are_slots() {
        let test = async {
            let mut tasks = Tasks::new(16);
            for key in 0..20 {
                tasks.start(key, std::future::pending()).await;
            }
            let (sender, receiver) = oneshot::channel();
            tasks.start(20, async { receiver.await.unwrap() }).await;
            sender.send("done").unwrap();
            tasks.settle().await;
            assert_eq!(outputs(&mut tasks), ["done"]);
        };
        LocalSet::new().run_until(test).await;
    }

    #[tokio::test]
    async fn work_that_was_slow_takes_no_slot_the_next_time() {
        let test = async {
            let mut tasks = Tasks::new(1);
            let (sender, receiver) = oneshot::channel();
            tasks.start(0, async { receiver.await.unwrap() }).await;
            tasks.settle().await;
            sender.send("late").unwrap();
            tasks.finish_all().await;
            assert_eq!(outputs(&mut tasks), ["late"]);

            tasks.start(0, std::future::pending()).await;
            assert_eq!((tasks.running.len(), tasks.slots.available_permits()), (1, 1));
        };
        LocalSet::new().run_until(test).await;
    }

    #[tokio::test]
    async fn a_key_is_busy_until_its_output_is_taken() {
        let test = async {
            let mut tasks = Tasks::new(1);
            let (sender, receiver) = oneshot::channel();
            tasks.start(0, async { receiver.await.unwrap() }).await;
            tasks.start(0, async { "while it runs" }).await;
            sender.send("first").unwrap();
            tasks.next_finish().await;
            tasks.start(0, async { "before it is taken" }).await;
            assert_eq!(outputs(&mut tasks), ["first"]);

            tasks.start(0, async { "second" }).await;
            assert_eq!(outputs(&mut tasks), ["second"]);
        };
        LocalSet::new().run_until(test).await;
    }
}
