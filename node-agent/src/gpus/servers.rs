//! Which GPUs each planned server holds, and a follower for each that holds them alone.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use gleaner_crds::{PlannedGpuServer, PodRef, names};
use gleaner_kubelet::pod_resources::PodResources;
use tokio::{sync::watch, task::JoinHandle};

use super::follower::{Dependencies, Follower, ServerState};

pub struct Servers {
    dependencies: Dependencies,
    /// Servers are keyed by pod UID, so a GPU's new owner starts from the default clock.
    followed: HashMap<String, Followed>,
}

struct Followed {
    server: PlannedGpuServer,
    state: watch::Receiver<ServerState>,
    is_late: Arc<AtomicBool>,
    task: JoinHandle<()>,
}

impl Servers {
    pub fn new(dependencies: Dependencies) -> Self {
        Self { dependencies, followed: HashMap::new() }
    }

    pub fn follow(&mut self, servers: &[PlannedGpuServer], allocations: &[PodResources]) -> Vec<ServerState> {
        let held: Vec<_> = servers.iter().map(|server| (server, gpus_of(&server.pod, allocations))).collect();
        let is_planned = |followed: &Followed| {
            // A newly learned profile restarts a follower only if it has none, as with a standby.
            let knows = followed.server.learned.is_some() || followed.state.borrow().measured.learned.is_some();
            let is_same = |server: &PlannedGpuServer| {
                let learned = if knows || server.sweep.is_some() { &followed.server.learned } else { &server.learned };
                PlannedGpuServer { learned: learned.clone(), is_late: followed.server.is_late, ..server.clone() }
                    == followed.server
            };
            held.iter().any(|(server, gpus)| is_same(server) && gpus.as_ref() == Ok(&followed.state.borrow().uuids))
        };
        for (_, ended) in self.followed.extract_if(|_, followed| !is_planned(followed)) {
            ended.task.abort();
            ended.state.borrow().uuids.iter().for_each(|uuid| self.dependencies.hardware.withdraw(uuid));
        }
        self.dependencies.accounts.keep_only(servers);

        let state = |(server, gpus): (&PlannedGpuServer, Result<Vec<String>, Vec<String>>)| match gpus {
            Err(uuids) => {
                ServerState::new(&server.pod, uuids, "Shared", "pods that did not opt in may also use its GPUs")
            }
            Ok(uuids) => {
                let followed = self.followed.entry(server.pod.uid.clone()).or_insert_with(|| {
                    let (follower, state) = Follower::new(self.dependencies.clone(), server.clone(), uuids);
                    let is_late = follower.is_late.clone();
                    Followed { server: server.clone(), state, is_late, task: tokio::spawn(follower.run()) }
                });
                followed.is_late.store(server.is_late, Relaxed);
                followed.state.borrow().clone()
            }
        };
        held.into_iter().filter(|(_, gpus)| !gpus.as_ref().is_ok_and(Vec::is_empty)).map(state).collect()
    }
}

/// Returns the UUIDs of a pod's GPUs, as an error if any is time-sliced, under MPS or also another pod's, since their
/// clocks change together or not at all. A MIG slice has a UUID of its own, which is no GPU's.
fn gpus_of(pod: &PodRef, allocations: &[PodResources]) -> Result<Vec<String>, Vec<String>> {
    let ids = |is_own: bool| -> BTreeSet<_> {
        let holders = allocations.iter().filter(|held| held.is(&pod.namespace, &pod.name) == is_own);
        holders
            .flat_map(|held| [names::NVIDIA_GPU, "nvidia.com/gpu.shared"].map(|name| held.device_ids(name)))
            .flatten()
            .collect()
    };
    let own = ids(true);
    let others = ids(false);
    let uuids: BTreeSet<_> =
        own.iter().filter_map(|id| id.split("::").next()).filter(|id| id.starts_with("GPU-")).collect();
    let is_shared = own.iter().any(|id| !uuids.contains(id) || others.contains(id));
    let uuids = uuids.into_iter().map(Into::into).collect();
    if is_shared { Err(uuids) } else { Ok(uuids) }
}

#[cfg(test)]
mod tests {
    use gleaner_kubelet::pod_resources::api::{ContainerDevices, ContainerResources};

    use super::*;

    fn holder(name: &str, ids: &[&str]) -> PodResources {
        let device_ids = ids.iter().map(|id| id.to_string()).collect();
        let devices = vec![ContainerDevices { resource_name: names::NVIDIA_GPU.into(), device_ids, topology: None }];
        PodResources {
            cpu_ids: Vec::new(),
            namespace: "team".into(),
            name: name.into(),
            containers: vec![ContainerResources { devices, ..Default::default() }],
        }
    }

    #[test]
    fn only_a_pod_with_whole_gpus_to_itself_is_followed() {
        let pod = PodRef { namespace: "team".into(), name: "server".into(), uid: "1".into() };
        let gpus = |ids| gpus_of(&pod, &[holder("server", ids), holder("trainer", &["GPU-t"])]);
        assert_eq!(gpus(&["GPU-a", "GPU-b"]), Ok(vec!["GPU-a".into(), "GPU-b".into()]));
        assert_eq!(gpus(&["GPU-a", "GPU-b::3"]), Err(vec!["GPU-a".into(), "GPU-b".into()]));
        assert_eq!([gpus(&["GPU-t"]), gpus(&["MIG-c"])], [Err(vec!["GPU-t".into()]), Err(vec![])]);
    }
}
