//! A pass looks at one snapshot of the whole cluster, and then reconciles each object in a task of its own.
//!
//! kube-runtime's `Controller` is not used for the tasks, since it can hand an object to its reconciler again before
//! the caches show the last one's writes, and services must be placed in order of priority from one snapshot.

use std::{rc::Rc, sync::Arc};

use gleaner_crds::names;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client, Resource};

use crate::{
    cluster::{Cluster, Snapshot},
    tasks::Tasks,
    writer::{self, Writer, describe},
};

const CONCURRENT_OBJECTS: u32 = 16;

/// A reconciler holds what one loop keeps between its passes.
pub struct Reconciler<'a> {
    cluster: &'a Cluster,
    writer: Rc<Writer>,
    /// Each task is keyed by a description of what it does.
    tasks: Tasks<String, ()>,
    failures: usize,
}

pub struct Pass<'a> {
    pub snapshot: Rc<Snapshot>,
    writer: &'a Rc<Writer>,
    tasks: &'a mut Tasks<String, ()>,
    failures: &'a mut usize,
}

impl<'a> Reconciler<'a> {
    pub fn new(client: &Client, cluster: &'a Cluster) -> Self {
        let writer = Rc::new(Writer::new(client.clone(), cluster));
        let leases = Api::<Lease>::default_namespaced(client.clone());
        let ping = move || {
            let leases = leases.clone();
            async move { _ = leases.get_opt(names::OPERATOR).await }
        };
        Self { cluster, writer, tasks: Tasks::new(CONCURRENT_OBJECTS).sharing(ping), failures: 0 }
    }

    /// Returns a snapshot that shows the writes of every task that has finished. An older one would have their work
    /// done again, or undone. An object whose task has not finished is left out of the next pass.
    pub async fn snapshot(&mut self) -> Snapshot {
        self.failures += self.tasks.take_finished().iter().filter(|finished| finished.output.is_none()).count();
        self.cluster.catch_up_with(self.writer.take_writes()).await;
        self.cluster.snapshot()
    }

    /// Runs a pass, and returns once the tasks that it started have finished or gone into the background.
    pub async fn run(&mut self, snapshot: Snapshot, pass: impl AsyncFnOnce(&mut Pass)) {
        let Self { writer, tasks, failures, .. } = self;
        pass(&mut Pass { snapshot: Rc::new(snapshot), writer, tasks, failures }).await;
        tasks.settle().await;
    }

    /// Waits until a slow task finishes, after which its object may have changes to catch up on.
    pub async fn slow_task_finishes(&mut self) {
        self.tasks.next_finish().await;
    }

    pub async fn finish(mut self) {
        self.tasks.finish_all().await;
    }

    /// Returns the number of tasks that have failed since the last call.
    pub fn take_failures(&mut self) -> usize {
        std::mem::take(&mut self.failures)
    }
}

impl Pass<'_> {
    /// Starts a task that does `verb` to the object, unless the last one that did is still running.
    pub async fn start<K: Resource<DynamicType = ()> + 'static>(
        &mut self,
        verb: &str,
        object: Arc<K>,
        work: impl AsyncFnOnce(&Writer, &Snapshot, &K) -> writer::Result + 'static,
    ) {
        let action = format!("{verb} {}", describe(object.as_ref()));
        self.start_action(action, async move |writer, snapshot| work(writer, snapshot, &object).await).await;
    }

    /// Starts a task, unless one with the same `action` is still running. `action` says what the task does, and to
    /// which object.
    pub async fn start_action(
        &mut self,
        action: String,
        work: impl AsyncFnOnce(&Writer, &Snapshot) -> writer::Result + 'static,
    ) {
        let writer = self.writer.clone();
        let snapshot = self.snapshot.clone();
        let key = action.clone();
        let task = async move {
            let log = |error: &writer::Error| match error {
                writer::Error::BackingOff(_) => {}
                _ => tracing::warn!(%error, "cannot {action}"),
            };
            work(&writer, &snapshot).await.inspect_err(log).ok()
        };
        self.tasks.start(key, task).await;
    }

    /// Counts objects that cannot be reconciled at all.
    pub fn count_failures(&mut self, count: usize) {
        *self.failures += count;
    }
}
