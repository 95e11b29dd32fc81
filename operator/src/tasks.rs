//! Runs many pieces of work, a few at a time, so that one that hangs delays no other.

use std::{collections::HashSet, hash::Hash, rc::Rc, sync::Arc, time::Duration};

use futures::{FutureExt, future::LocalBoxFuture};
use tokio::{
    sync::Semaphore,
    task::{JoinError, JoinSet},
    time::{sleep, timeout},
};

/// Work that takes longer than this gives up its slot, and goes on in the background.
const PROMPT: Duration = Duration::from_millis(250);
/// The API server answers within a minute, so work that takes this long is waiting on a dead connection.
const LONGEST: Duration = Duration::from_secs(90);
/// The keys of objects that have gone are forgotten only when there are this many.
const MOST_STUCK_KEYS: usize = 10_000;

/// At most one task runs for each key. Dropping this cancels them all. It must be used inside a `LocalSet`.
pub struct Tasks<K, T> {
    slots: Arc<Semaphore>,
    slot_count: u32,
    /// This completes when the server that the tasks share has answered a request that nothing of a tenant's can delay.
    ping: Rc<dyn Fn() -> LocalBoxFuture<'static, ()>>,
    running: JoinSet<Finished<K, T>>,
    finished: Vec<Finished<K, T>>,
    /// A key is busy from when its task first has to wait until `take_finished` returns the task's output.
    busy: HashSet<K>,
    /// These keys' last tasks failed slowly, so their next take no slot. Otherwise many would delay the rest.
    stuck: HashSet<K>,
}

pub struct Finished<K, T> {
    pub key: K,
    /// The output is `None` if the task failed or timed out.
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
            stuck: HashSet::new(),
            ping: Rc::new(|| async {}.boxed_local()),
        }
    }

    /// Makes slow work keep its slot while the server that all the work shares is itself slow. More requests at once
    /// would only make that server slower, until the leader could not renew its Lease.
    pub fn sharing<Ping: Future<Output = ()> + 'static>(self, ping: impl Fn() -> Ping + 'static) -> Self {
        Self { ping: Rc::new(move || ping().boxed_local()), ..self }
    }

    /// Waits for a slot, and runs the work until it first has to wait. Work whose key is busy is dropped.
    pub async fn start(&mut self, key: K, work: impl Future<Output = Option<T>> + 'static) {
        if self.busy.contains(&key) {
            return;
        }
        let slot = if self.stuck.contains(&key) { None } else { self.slots.clone().acquire_owned().await.ok() };
        let mut work = Box::pin(work);
        if let std::task::Poll::Ready(output) = futures::poll!(&mut work) {
            // Work that is only backing off is as slow as ever, so its key stays marked.
            return self.finished.push(Finished { was_slow: slot.is_none(), key, output });
        }
        self.busy.insert(key.clone());
        let ping = self.ping.clone();
        self.running.spawn_local(async move {
            let is_slow_by_itself = async {
                sleep(PROMPT).await;
                while timeout(PROMPT, ping()).await.is_err() {
                    sleep(PROMPT).await;
                }
            };
            let mut work = std::pin::pin!(timeout(LONGEST, work));
            let (output, was_slow) = tokio::select! {
                output = &mut work => (output, slot.is_none()),
                () = is_slow_by_itself => {
                    drop(slot);
                    (work.await, true)
                }
            };
            Finished {
                key,
                output: output.inspect_err(|_| tracing::warn!("a task timed out")).ok().flatten(),
                was_slow,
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
        if self.stuck.len() > MOST_STUCK_KEYS {
            self.stuck.clear();
        }
        for Finished { key, output, was_slow } in &self.finished {
            self.busy.remove(key);
            _ = if *was_slow && output.is_none() { self.stuck.insert(key.clone()) } else { self.stuck.remove(key) };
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
            tasks.start(20, async { receiver.await.ok() }).await;
            sender.send("done").unwrap();
            tasks.settle().await;
            assert_eq!(outputs(&mut tasks), ["done"]);
        };
        LocalSet::new().run_until(test).await;
    }

    #[tokio::test]
    async fn work_that_failed_slowly_takes_no_slot_the_next_time() {
        let test = async {
            let mut tasks = Tasks::new(1);
            let (sender, receiver) = oneshot::channel();
            tasks.start(0, async { receiver.await.ok() }).await;
            tasks.settle().await;
            drop(sender);
            tasks.finish_all().await;
            assert_eq!(outputs(&mut tasks), [""; 0]);

            tasks.start(0, std::future::pending()).await;
            assert_eq!((tasks.running.len(), tasks.slots.available_permits()), (1, 1));
        };
        LocalSet::new().run_until(test).await;
    }

    #[tokio::test]
    async fn slow_work_keeps_its_slot_until_the_shared_server_is_prompt() {
        let test = async {
            let (pings, mut pinged) = tokio::sync::watch::channel(0);
            let ping = move || {
                pings.send_modify(|count| *count += 1);
                let is_prompt = *pings.borrow() > 2;
                async move {
                    if !is_prompt {
                        std::future::pending::<()>().await;
                    }
                }
            };
            let mut tasks = Tasks::<_, ()>::new(1).sharing(ping);
            tasks.start(0, std::future::pending()).await;
            tasks.settle().await;
            assert_eq!(*pinged.borrow_and_update(), 3);
        };
        LocalSet::new().run_until(test).await;
    }

    #[tokio::test]
    async fn a_key_is_busy_until_its_output_is_taken() {
        let test = async {
            let mut tasks = Tasks::new(1);
            let (sender, receiver) = oneshot::channel();
            tasks.start(0, async { receiver.await.ok() }).await;
            tasks.start(0, async { Some("while it runs") }).await;
            sender.send("first").unwrap();
            tasks.next_finish().await;
            tasks.start(0, async { Some("before it is taken") }).await;
            assert_eq!(outputs(&mut tasks), ["first"]);

            tasks.start(0, async { Some("second") }).await;
            assert_eq!(outputs(&mut tasks), ["second"]);
        };
        LocalSet::new().run_until(test).await;
    }
}
