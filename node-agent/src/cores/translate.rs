//! Joins the operator's plan with what the kubelet has allocated.

use std::path::Path;

use gleaner_crds::{Mode, NodePlanSpec, PlannedTrainer, names};
use gleaner_kubelet::pod_resources::PodResources;
use gleaner_node::{
    cores::{BorrowerPlan, JobPlan, Plan, TrainerPlan},
    gpus::numa_node,
};
use gleaner_policy::cores::{cpuset::CpuSet, topology::Topology};

use crate::{feeds::Allocations, gpus::holdings::claimed_by};

pub fn engine_plan(spec: &NodePlanSpec, allocations: &Allocations, topology: &Topology, sysfs: &Path) -> Plan {
    let plan = &spec.cores;
    if plan.mode == Mode::Disabled {
        return Plan::default();
    }
    let trainer = |trainer: &PlannedTrainer| {
        let held = allocations.pods.iter().find(|held| held.is(&trainer.pod.namespace, &trainer.pod.name));
        let mut gpu_nodes: Vec<_> = held.into_iter().flat_map(|held| held.numa_nodes(names::NVIDIA_GPU)).collect();
        // The kubelet does not know where DRA's devices are.
        let claimed = held.into_iter().flat_map(|held| claimed_by(held, &spec.claimed_gpus));
        gpu_nodes.extend(claimed.filter_map(|gpu| numa_node(sysfs, gpu.pci_address.as_ref()?)));
        // The kubelet lists devices in no fixed order, and the same plan must compare equal.
        gpu_nodes.sort_unstable();
        TrainerPlan {
            uid: trainer.pod.uid.clone(),
            min_cores: trainer.min_cores as usize,
            requested_cpus: trainer.requested_millicpus as f64 / 1e3,
            memory_bytes: trainer.memory_bytes as u64,
            keeps_request: trainer.mode < plan.mode,
            is_warming_up: trainer.warming_up,
            exclusive: held.into_iter().flat_map(PodResources::exclusive_cpus).collect(),
            gpu_nodes,
        }
    };
    let trainers: Vec<_> = plan.trainers.iter().map(trainer).collect();
    let borrowers = plan.borrowers.iter().map(|borrower| BorrowerPlan {
        uid: borrower.pod.uid.clone(),
        min_cores: borrower.min_cores as usize,
        max_cores: borrower.max_cores as usize,
        wanted_cores: borrower.wanted_cores as usize,
        offline_slots: borrower.offline_slots as usize,
        priority: borrower.priority,
        memory_bytes: borrower.memory_bytes as u64,
        freezable: borrower.freezable,
    });
    let jobs = plan.jobs.iter().map(|job| JobPlan {
        uid: job.uid.clone(),
        pods: job.pods.iter().map(|pod| pod.uid.clone()).collect(),
        budget: job.max_slowdown.share(),
        regime: job.regime.to_policy(),
    });
    let all_exclusive: CpuSet = allocations.pods.iter().flat_map(PodResources::exclusive_cpus).collect();
    let foreign_exclusive = all_exclusive - trainers.iter().map(|trainer| trainer.exclusive).collect();
    let unreserved =
        if allocations.allocatable_cpus.is_empty() { topology.cpus() } else { allocations.allocatable_cpus };
    Plan {
        enforce: plan.mode == Mode::Enforce,
        trainers,
        jobs: jobs.collect(),
        borrowers: borrowers.collect(),
        foreign_exclusive,
        neighbour_cpus: (plan.neighbour_millicpus as f64 / 1e3 - foreign_exclusive.len() as f64).max(0.0),
        neighbour_memory_bytes: plan.neighbour_memory_bytes as u64,
        reserved: topology.cpus() - unreserved - all_exclusive,
    }
}

#[cfg(test)]
mod tests {
    use gleaner_crds::{ClaimedGpu, CorePlan, PodRef};
    use gleaner_kubelet::pod_resources::api::{
        ClaimResource, ContainerDevices, ContainerResources, DynamicResource, NumaNode, TopologyInfo,
    };

    use super::*;

    fn holder(namespace: &str, cpu_ids: Vec<i64>) -> PodResources {
        let topology = Some(TopologyInfo { nodes: vec![NumaNode { id: 1 }] });
        let devices = vec![ContainerDevices { resource_name: names::NVIDIA_GPU.into(), device_ids: vec![], topology }];
        let claimed = ClaimResource { driver_name: names::NVIDIA_DRA_DRIVER.into(), device_name: "gpu-0".into() };
        let dynamic_resources = vec![DynamicResource { claim_name: "gpu".into(), claim_resources: vec![claimed] }];
        let containers = vec![
            ContainerResources { cpu_ids, devices, ..Default::default() },
            ContainerResources { dynamic_resources, ..Default::default() },
        ];
        PodResources { namespace: namespace.into(), name: "train".into(), containers, cpu_ids: Vec::new() }
    }

    fn plan(node_mode: Mode, trainer_mode: Mode) -> Plan {
        let pod = PodRef { namespace: "ours".into(), name: "train".into(), uid: "1".into() };
        let trainer = PlannedTrainer {
            pod,
            mode: trainer_mode,
            min_cores: 1,
            requested_millicpus: 2000,
            memory_bytes: 0,
            warming_up: false,
        };
        let cores =
            CorePlan { mode: node_mode, trainers: vec![trainer], neighbour_millicpus: 3500, ..CorePlan::default() };
        let pods = vec![holder("ours", vec![3, 2]), holder("theirs", vec![4, 5])];
        let claimed = ClaimedGpu {
            namespace: "ours".into(),
            claim: "gpu".into(),
            device: "gpu-0".into(),
            uuid: "GPU-a".into(),
            pci_address: Some("0000:3B:00.0".into()),
        };
        let sysfs = tempfile::tempdir().unwrap();
        let device = sysfs.path().join("bus/pci/devices/0000:3b:00.0");
        std::fs::create_dir_all(&device).unwrap();
        std::fs::write(device.join("numa_node"), "0\n").unwrap();
        let spec = NodePlanSpec { cores, claimed_gpus: vec![claimed], ..NodePlanSpec::default() };
        let allocations = Allocations { pods, allocatable_cpus: (1..8).collect() };
        engine_plan(&spec, &allocations, &Topology::regular(2, 2, 2), sysfs.path())
    }

    #[test]
    fn a_namesake_in_another_namespace_keeps_its_exclusive_cpus() {
        let plan = plan(Mode::Enforce, Mode::Enforce);
        assert_eq!(plan.trainers[0].exclusive, "2-3".parse().unwrap());
        assert_eq!((plan.foreign_exclusive.to_string().as_str(), plan.neighbour_cpus), ("4-5", 1.5));
    }

    #[test]
    fn the_kubelet_and_sysfs_tell_where_gpus_are_and_which_cpus_are_reserved() {
        let plan = plan(Mode::Enforce, Mode::Enforce);
        assert_eq!((&plan.trainers[0].gpu_nodes[..], plan.reserved.to_string().as_str()), (&[0, 1][..], "0"));
    }

    #[test]
    fn a_trainer_more_cautious_than_its_node_does_not_lend() {
        assert!(plan(Mode::Enforce, Mode::Observe).trainers[0].keeps_request);
        let observed = plan(Mode::Observe, Mode::Observe);
        assert!(!observed.enforce && !observed.trainers[0].keeps_request);
        assert_eq!(plan(Mode::Disabled, Mode::Enforce), Plan::default());
    }
}
