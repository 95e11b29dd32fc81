//! Which GPUs each planned server holds, and a follower for each that holds them alone.

use std::collections::{BTreeSet, HashMap};

use gleaner_crds::{PlannedGpuServer, PodRef};
use gleaner_kubelet::pod_resources::PodResources;
use tokio::{sync::watch, task::JoinHandle};

use super::{
    follower::{Dependencies, Follower, Overrides, ServerState},
    holdings::{Directory, Holding},
};

pub struct Servers {
    dependencies: Dependencies,
    /// Servers are keyed by pod UID, so a GPU's new owner starts from the default clock.
    followed: HashMap<String, Followed>,
}

struct Followed {
    server: PlannedGpuServer,
    state: watch::Receiver<ServerState>,
    overrides: watch::Sender<Overrides>,
    task: JoinHandle<()>,
}

/// Each variant lists the UUIDs of a pod's GPUs. A MIG slice has a UUID of its own, which is no GPU's, and is left out.
#[derive(Debug, PartialEq)]
enum Held {
    /// The pod has every one of them whole and to itself.
    Alone(Vec<String>),
    /// One of them is sliced or is also another pod's. A replica's clocks change together, so none may change.
    Shared(Vec<String>),
}

impl Servers {
    pub fn new(dependencies: Dependencies) -> Self {
        Self { dependencies, followed: HashMap::new() }
    }

    pub fn follow(
        &mut self,
        servers: &[PlannedGpuServer],
        allocations: &[PodResources],
        directory: Directory,
    ) -> Vec<ServerState> {
        let held: Vec<_> =
            servers.iter().map(|server| (server, gpus_of(&server.pod, allocations, directory))).collect();
        let is_planned = |followed: &Followed| held.iter().any(|(server, gpus)| followed.suits(server, gpus));
        for (_, ended) in self.followed.extract_if(|_, followed| !is_planned(followed)) {
            ended.task.abort();
            ended.state.borrow().uuids.iter().for_each(|uuid| self.dependencies.hardware.withdraw(uuid));
        }
        self.dependencies.accounts.keep_only(servers);

        let state = |(server, gpus): (&PlannedGpuServer, Held)| match gpus {
            Held::Alone(uuids) if uuids.is_empty() => None,
            Held::Alone(uuids) => Some(self.follow_one(server, uuids)),
            Held::Shared(uuids) => {
                Some(ServerState::new(&server.pod, uuids, "Shared", "pods that did not opt in may also use its GPUs"))
            }
        };
        held.into_iter().filter_map(state).collect()
    }

    /// Starts the server's follower unless it has one, and returns its latest state.
    fn follow_one(&mut self, server: &PlannedGpuServer, uuids: Vec<String>) -> ServerState {
        let planned = Overrides { is_late: server.is_late, is_capped: server.is_capped };
        let followed = self.followed.entry(server.pod.uid.clone()).or_insert_with(|| {
            let (overrides, receiver) = watch::channel(planned);
            let (follower, state) = Follower::new(self.dependencies.clone(), server.clone(), uuids, receiver);
            Followed { server: server.clone(), state, overrides, task: tokio::spawn(follower.run()) }
        });
        followed.overrides.send_replace(planned);
        followed.state.borrow().clone()
    }
}

impl Followed {
    /// Returns true if the follower can go on with this plan and these GPUs, with no restart.
    fn suits(&self, server: &PlannedGpuServer, gpus: &Held) -> bool {
        let state = self.state.borrow();
        // A newly learned profile restarts a follower only if it has none, as with a standby.
        let knows = self.server.learned.is_some() || state.measured.learned.is_some();
        let learned = if knows || server.sweep.is_some() { &self.server.learned } else { &server.learned };
        let comparable = PlannedGpuServer {
            learned: learned.clone(),
            is_late: self.server.is_late,
            is_capped: self.server.is_capped,
            ..server.clone()
        };
        comparable == self.server && matches!(gpus, Held::Alone(uuids) if *uuids == state.uuids)
    }
}

fn gpus_of(pod: &PodRef, allocations: &[PodResources], directory: Directory) -> Held {
    let holdings = |is_own: bool| -> Vec<_> {
        let holders = allocations.iter().filter(|held| held.is(&pod.namespace, &pod.name) == is_own);
        holders.flat_map(|held| directory.holdings(held)).collect()
    };
    let own = holdings(true);
    let of_others: BTreeSet<_> = holdings(false).iter().filter_map(Holding::uuid).collect();
    let is_alone = own.iter().all(|holding| holding.whole().is_some_and(|uuid| !of_others.contains(uuid)));
    let uuids: BTreeSet<_> = own.iter().filter_map(Holding::uuid).collect();
    let uuids = uuids.into_iter().map(Into::into).collect();
    if is_alone { Held::Alone(uuids) } else { Held::Shared(uuids) }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use gleaner_crds::{ClaimedGpu, names};
    use gleaner_kubelet::pod_resources::api::{ClaimResource, ContainerDevices, ContainerResources, DynamicResource};
    use gleaner_node::gpus::{Gpu, GpuTotals};

    use super::*;

    fn pod(name: &str, container: ContainerResources) -> PodResources {
        PodResources { cpu_ids: Vec::new(), namespace: "team".into(), name: name.into(), containers: vec![container] }
    }

    fn holder(name: &str, ids: &[&str]) -> PodResources {
        let device_ids = ids.iter().map(|id| id.to_string()).collect();
        let devices = vec![ContainerDevices { resource_name: names::NVIDIA_GPU.into(), device_ids, topology: None }];
        pod(name, ContainerResources { devices, ..Default::default() })
    }

    fn claimant(name: &str, claim: &str, device: &str) -> PodResources {
        let device = ClaimResource { driver_name: "gpu.nvidia.com".into(), device_name: device.into() };
        let dynamic_resources = vec![DynamicResource { claim_name: claim.into(), claim_resources: vec![device] }];
        pod(name, ContainerResources { dynamic_resources, ..Default::default() })
    }

    /// Returns the GPUs of the pod named `server`. The GPUs' minor numbers are not in the order of their UUIDs.
    fn gpus_of_server(allocations: &[PodResources]) -> Held {
        let gpus = [("GPU-a", 1), ("GPU-b", 0)];
        let gpus = gpus.map(|(uuid, minor)| Gpu { uuid: uuid.into(), minor: Some(minor), ..Gpu::default() });
        let mut totals = GpuTotals::default();
        totals.advance(Duration::ZERO, &gpus);
        let claimed = [("own", "gpu-1", "GPU-a"), ("slice", "gpu-0-mig-1g5gb-19-0", "MIG-c")];
        let claimed = claimed.map(|(claim, device, uuid)| ClaimedGpu {
            namespace: "team".into(),
            claim: claim.into(),
            device: device.into(),
            uuid: uuid.into(),
            pci_address: None,
        });
        let pod = PodRef { namespace: "team".into(), name: "server".into(), uid: "1".into() };
        gpus_of(&pod, allocations, Directory { claimed: &claimed, totals: &totals })
    }

    #[test]
    fn only_a_pod_with_whole_gpus_to_itself_is_followed() {
        let gpus = |ids| gpus_of_server(&[holder("server", ids), holder("trainer", &["GPU-t"])]);
        assert_eq!(gpus(&["GPU-a", "GPU-b"]), Held::Alone(vec!["GPU-a".into(), "GPU-b".into()]));
        assert_eq!(gpus(&["GPU-a", "GPU-b::3"]), Held::Shared(vec!["GPU-a".into(), "GPU-b".into()]));
        assert_eq!([gpus(&["GPU-t"]), gpus(&["MIG-c"])], [Held::Shared(vec!["GPU-t".into()]), Held::Shared(vec![])]);
    }

    /// The IDs are those of GoogleCloudPlatform/container-engine-accelerators, in `pkg/gpu/nvidia`.
    #[test]
    fn gke_names_a_gpu_by_its_minor_number() {
        let gpus = |id| gpus_of_server(&[holder("server", &[id])]);
        assert_eq!(gpus("nvidia0"), Held::Alone(vec!["GPU-b".into()]));
        for slice in ["nvidia1/vgpu0", "nvidia1/gi2", "nvidia1/gi2/vgpu1"] {
            assert_eq!(gpus(slice), Held::Shared(vec!["GPU-a".into()]), "{slice}");
        }
        assert_eq!(gpus("nvidia7"), Held::Shared(vec![]));
    }

    /// The GPU operator's DCGM exporter has every GPU by a claim for admin access, which the plan leaves out.
    #[test]
    fn a_claimed_gpu_is_followed_unless_another_pod_has_the_claim_too() {
        let beside = |claim| gpus_of_server(&[claimant("server", "own", "gpu-1"), claimant("other", claim, "gpu-1")]);
        assert_eq!(
            [beside("admin"), beside("own")],
            [Held::Alone(vec!["GPU-a".into()]), Held::Shared(vec!["GPU-a".into()])]
        );
        assert_eq!(gpus_of_server(&[claimant("server", "slice", "gpu-0-mig-1g5gb-19-0")]), Held::Shared(vec![]));
        assert_eq!(gpus_of_server(&[claimant("server", "not-yet-planned", "gpu-0")]), Held::Alone(vec![]));
    }
}
