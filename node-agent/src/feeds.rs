//! The agent's inputs. Each keeps its last value while its source is unreachable.

use std::{
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::{Stream, StreamExt};
use gleaner_crds::{NodePlan, NodePlanSpec};
use gleaner_kubelet::pod_resources::{Lister, PodResources};
use gleaner_node::stored;
use gleaner_policy::cores::cpuset::CpuSet;
use kube::{
    Api,
    runtime::{WatchStreamExt, watcher::watch_object},
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

const KUBELET_POLL_PERIOD: Duration = Duration::from_secs(1);
const STORE_RETRY_PERIOD: Duration = Duration::from_secs(10);

/// Holds a `NodePlan` without its status. The default, for a node that has none, changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Planned {
    pub uid: String,
    pub generation: i64,
    pub spec: NodePlanSpec,
}

pub type PlanFeed = watch::Receiver<Arc<Planned>>;
/// Receives the kubelet's allocations, which are `None` until it first answers.
pub type AllocationFeed = watch::Receiver<Option<Arc<Allocations>>>;

/// Lists what the kubelet has allocated to pods, and the CPUs that it may allocate.
#[derive(Debug, Default, PartialEq)]
pub struct Allocations {
    pub pods: Vec<PodResources>,
    /// The set is empty unless the kubelet's CPU policy is static.
    pub allocatable_cpus: CpuSet,
}

/// Watches the node's plan. It starts from the copy on disk, so that a restarted agent needs no API server.
pub fn plans(api: Api<NodePlan>, node_name: &str, state_folder: &Path) -> PlanFeed {
    let path = state_folder.join("plan.json");
    let last = stored::read::<Planned>(&path).inspect_err(|error| tracing::warn!(%error, "ignoring the stored plan"));
    let (sender, receiver) = watch::channel(Arc::new(last.ok().flatten().unwrap_or_default()));
    let plans = watch_object(api, node_name).default_backoff().filter_map(|update| async {
        let plan =
            update.inspect_err(|error| tracing::warn!(%error, "cannot watch the NodePlan; keeping the last one"));
        Some(plan.ok()?.map(Planned::from).unwrap_or_default())
    });
    tokio::spawn(store_and_send(plans, path, sender, STORE_RETRY_PERIOD));
    receiver
}

/// Passes each new plan on, even if it cannot be stored. Storing it is then tried again until that works.
async fn store_and_send(
    plans: impl Stream<Item = Planned>,
    path: PathBuf,
    sender: watch::Sender<Arc<Planned>>,
    retry_period: Duration,
) {
    let mut plans = pin!(plans.fuse());
    let mut is_stored = true;
    loop {
        tokio::select! {
            Some(planned) = plans.next() => {
                if **sender.borrow() != planned {
                    is_stored = store(&path, &planned);
                    sender.send_replace(Arc::new(planned));
                }
            }
            () = tokio::time::sleep(retry_period), if !is_stored => is_stored = store(&path, &sender.borrow()),
            else => return,
        }
    }
}

fn store(path: &Path, planned: &Planned) -> bool {
    let Err(error) = stored::write(path, planned) else { return true };
    tracing::warn!(%error, "cannot store the plan");
    // Starting with no plan is safer than starting with a stale one.
    stored::remove(path);
    false
}

pub fn allocations(kubelet_root: &Path) -> anyhow::Result<AllocationFeed> {
    let lister = Lister::new(kubelet_root)?;
    let (sender, receiver) = watch::channel(None);
    tokio::spawn(async move {
        let mut was_answering = true;
        loop {
            let answer = tokio::try_join!(lister.list(), lister.allocatable_cpus());
            if let Some(status) = answer.as_ref().err().filter(|_| was_answering) {
                tracing::warn!(cause = status.message(), "the kubelet's PodResources socket does not answer");
            }
            was_answering = answer.is_ok();
            if let Ok((pods, cpus)) = answer {
                let allocatable_cpus = cpus.into_iter().map(|cpu| cpu as usize).collect();
                sender.send_replace(Some(Arc::new(Allocations { pods, allocatable_cpus })));
            }
            tokio::time::sleep(KUBELET_POLL_PERIOD).await;
        }
    });
    Ok(receiver)
}

impl From<NodePlan> for Planned {
    fn from(plan: NodePlan) -> Self {
        Self {
            uid: plan.metadata.uid.unwrap_or_default(),
            generation: plan.metadata.generation.unwrap_or(0),
            spec: plan.spec,
        }
    }
}

#[test]
fn the_plans_that_the_first_release_stored_are_read() {
    for agent in ["cores", "gpus"] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../e2e/released/version-1/node").join(agent);
        let Planned { generation, spec, .. } = stored::read(&folder.join("plan.json")).unwrap().unwrap();
        let counts =
            [spec.cores.trainers.len(), spec.cores.jobs.len(), spec.cores.borrowers.len(), spec.gpu_servers.len()];
        assert_eq!((generation, counts), (87, [2, 2, 2, 1]));
    }
}

#[tokio::test]
async fn a_plan_that_could_not_be_stored_is_stored_once_it_can_be() {
    let folder = tempfile::tempdir().unwrap();
    let obstacle = folder.path().join("state");
    std::fs::write(&obstacle, "").unwrap();
    let path = obstacle.join("plan.json");
    let planned = Planned { generation: 7, ..Planned::default() };
    let (sender, mut receiver) = watch::channel(Arc::default());
    let plans = futures::stream::iter([planned.clone()]);
    let storing = tokio::spawn(store_and_send(plans, path.clone(), sender, Duration::from_millis(1)));

    receiver.changed().await.unwrap();
    assert_eq!(**receiver.borrow(), planned);
    std::fs::remove_file(&obstacle).unwrap();
    std::fs::create_dir(&obstacle).unwrap();
    storing.await.unwrap();
    assert_eq!(stored::read(&path).unwrap(), Some(planned));
}
