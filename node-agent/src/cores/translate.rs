//! Joins the operator's plan with what the kubelet has allocated.

use gleaner_crds::{CorePlan, Mode, PodRef, names};
use gleaner_kubelet::pod_resources::PodResources;
use gleaner_node::cores::{BorrowerPlan, JobPlan, Plan, TrainerPlan};
use gleaner_policy::{cpuset::CpuSet, topology::Topology};

pub fn engine_plan(plan: &CorePlan, allocations: &[PodResources], topology: &Topology) -> Plan {
    if plan.mode == Mode::Disabled {
        return Plan::default();
    }
    let held_by = |pod: &PodRef| allocations.iter().find(|held| held.is(&pod.namespace, &pod.name));
    let near_gpus =
        |held: &PodResources| topology.numa_cpus(|node| held.numa_nodes(names::NVIDIA_GPU).any(|near| near == node));
    let trainers: Vec<_> = (plan.trainers.iter())
        .map(|trainer| TrainerPlan {
            uid: trainer.pod.uid.clone(),
            min_cores: trainer.min_cores as usize,
            requested_cpus: trainer.requested_millicpus as f64 / 1e3,
            keeps_request: trainer.mode < plan.mode,
            is_warming_up: trainer.warming_up,
            fenced: trainer.mode == Mode::Enforce,
            exclusive: held_by(&trainer.pod).into_iter().flat_map(exclusive_sets).collect(),
            near_gpus: held_by(&trainer.pod).map(near_gpus).unwrap_or_default(),
        })
        .collect();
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
        budget: job.max_slowdown.share(),
        regime: job.regime.to_policy(),
    });
    let all_exclusive: CpuSet = allocations.iter().flat_map(exclusive_sets).collect();
    let lenders_exclusive: CpuSet = trainers.iter().flat_map(|trainer| trainer.exclusive.iter().copied()).collect();
    let foreign_exclusive = all_exclusive - lenders_exclusive;
    Plan {
        enforce: plan.mode == Mode::Enforce,
        trainers,
        jobs: jobs.collect(),
        borrowers: borrowers.collect(),
        foreign_exclusive,
        bystander_requests: (plan.neighbour_millicpus as f64 / 1e3 - foreign_exclusive.len() as f64).max(0.0),
    }
}

fn exclusive_sets(pod: &PodResources) -> impl Iterator<Item = CpuSet> {
    let containers = pod.containers.iter().filter(|container| !container.cpu_ids.is_empty());
    containers.map(|container| container.cpu_ids.iter().map(|cpu| *cpu as usize).collect())
}

#[cfg(test)]
mod tests {
    use gleaner_crds::PlannedTrainer;
    use gleaner_kubelet::pod_resources::api::{ContainerDevices, ContainerResources, NumaNode, TopologyInfo};

    use super::*;

    fn holder(namespace: &str, cpu_ids: Vec<i64>) -> PodResources {
        let topology = Some(TopologyInfo { nodes: vec![NumaNode { id: 1 }] });
        let devices = vec![ContainerDevices { resource_name: names::NVIDIA_GPU.into(), device_ids: vec![], topology }];
        let containers =
            vec![ContainerResources { cpu_ids, devices, ..Default::default() }, ContainerResources::default()];
        PodResources { namespace: namespace.into(), name: "train".into(), containers }
    }

    fn plan(node_mode: Mode, trainer_mode: Mode) -> Plan {
        let pod = PodRef { namespace: "ours".into(), name: "train".into(), uid: "1".into() };
        let trainer =
            PlannedTrainer { pod, mode: trainer_mode, min_cores: 1, requested_millicpus: 2000, warming_up: false };
        let plan =
            CorePlan { mode: node_mode, trainers: vec![trainer], neighbour_millicpus: 3500, ..CorePlan::default() };
        engine_plan(&plan, &[holder("ours", vec![3, 2]), holder("theirs", vec![4, 5])], &Topology::regular(2, 2, 2))
    }

    #[test]
    fn a_namesake_in_another_namespace_keeps_its_exclusive_cpus() {
        let plan = plan(Mode::Enforce, Mode::Enforce);
        assert_eq!(plan.trainers[0].exclusive, ["2-3".parse().unwrap()]);
        assert_eq!((plan.foreign_exclusive.to_string().as_str(), plan.bystander_requests), ("4-5", 1.5));
    }

    #[test]
    fn a_trainer_is_near_its_gpus_numa_node() {
        assert_eq!(plan(Mode::Enforce, Mode::Enforce).trainers[0].near_gpus.to_string(), "4-7");
    }

    #[test]
    fn a_trainer_more_cautious_than_its_node_neither_lends_nor_is_fenced() {
        let cautious = &plan(Mode::Enforce, Mode::Observe).trainers[0];
        assert!(cautious.keeps_request && !cautious.fenced);
        let observed = plan(Mode::Observe, Mode::Observe);
        assert!(!observed.enforce && !observed.trainers[0].keeps_request);
        assert_eq!(plan(Mode::Disabled, Mode::Enforce), Plan::default());
    }
}
