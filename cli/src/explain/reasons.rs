//! Puts into words what an object's status and its nodes' plans say.

use gleaner_crds::{
    CoresStatus, GleanerConfigSpec, Mode, NodePlan, OfflineInference, OnlineInference, PodRef, ScheduledInference,
    TrainingJob, names, selects,
};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{ResourceExt, core::Selector};

use super::{Explanation, PodShare, guard, power};
use crate::{
    objects::{self, condition, label},
    output::count,
};

const MOST_NODES_NAMED: usize = 3;

#[derive(Default)]
pub(super) struct Related {
    pub config: GleanerConfigSpec,
    /// The pods are those in the object's namespace, or on the node.
    pub pods: Vec<Pod>,
    pub plans: Vec<NodePlan>,
    /// The nodes are read only if the config has a `nodeSelector`.
    pub nodes: Vec<Node>,
}

pub(super) fn of_training(job: &TrainingJob, related: &Related) -> Explanation {
    let spec = &job.spec;
    let status = job.status.clone().unwrap_or_default();
    let mut reasons = related.preamble(job, status.observed_generation, spec.mode);
    let kept = count(spec.min_cores_per_pod, "core");
    let warmup = spec.warmup;
    reasons.push(format!(
        "Each rank keeps what it uses plus a quarter, on the CPUs that it is bound to, and each pod at least {kept}."
    ));
    reasons.push(format!("For its first {warmup} a pod keeps its whole request."));
    reasons.extend(status.guard.iter().flat_map(|guard| guard::in_words(guard, spec.max_slowdown.0)));
    reasons.extend(guard::ranks_in_words(&status));
    let pods = related.shares(|pod| match &spec.selector {
        Some(selector) => selects(selector, pod.labels()),
        None => label(pod, names::TRAINING_JOB_LABEL) == job.metadata.name.as_deref(),
    });
    let has_pod = |node: &Node| pods.iter().any(|pod| pod.node == node.metadata.name);
    reasons.extend(related.left_out(has_pod, "Its pods there lend nothing"));
    Explanation { reasons, conditions: status.conditions, pods, ..Explanation::default() }
}

pub(super) fn of_service(service: &OnlineInference, related: &Related) -> Explanation {
    let spec = &service.spec;
    let status = service.status.clone().unwrap_or_default();
    let mut reasons = related.preamble(service, status.observed_generation, spec.mode);
    let targets: Vec<_> =
        spec.slo.iter().map(|it| format!("{:?} p{} within {}", it.metric, it.percentile, it.target)).collect();
    reasons.push(format!(
        "It must keep {}, and has {} ready.",
        targets.join(" and "),
        count(status.ready_replicas, "replica")
    ));
    reasons.extend(spec.replicas.map(|replicas| {
        format!("spec.replicas fixes it at {}, whatever its load and its bounds.", count(replicas, "replica"))
    }));
    if let Some(cpu) = &spec.cpu {
        let cores = count(status.wanted_cores, "core");
        let replicas = count(status.wanted_replicas, "CPU replica");
        let bound = match status.wanted_replicas {
            _ if spec.replicas.is_some() => "",
            wanted if wanted >= cpu.max_replicas => ", which is cpu.maxReplicas",
            wanted if wanted <= cpu.min_replicas => ", which is cpu.minReplicas",
            _ => "",
        };
        let min = cpu.cores_per_replica.min;
        let max = cpu.cores_per_replica.max;
        reasons
            .push(format!("Its load calls for {cores} on {replicas}{bound}. A replica has from {min} to {max} cores."));
        reasons.extend(related.supply());
    }
    let selector = spec.gpu.as_ref().and_then(|gpu| gpu.selector.as_ref());
    if let Some(gpu) = &spec.gpu {
        let min = gpu.min_replicas;
        let max = gpu.max_replicas;
        let active = status.active_gpu_replicas.unwrap_or(0);
        reasons.push(match selector {
            Some(_) => "It adopts its pods with gpu.selector, so Gleaner only governs their clocks.".into(),
            None => {
                format!("It may have {min} to {max} GPU replicas. Traffic goes to {active}, and any others stand by.")
            }
        });
    }
    let pods = related.shares(|pod| match selector {
        Some(selector) => selects(selector, pod.labels()),
        None => label(pod, names::ONLINE_INFERENCE_LABEL) == service.metadata.name.as_deref(),
    });
    let serves_on_gpus = |node: &Node| {
        let is_server = |pod: &&Pod| selector.is_some() || label(*pod, names::ROLE_LABEL) == Some("gpu");
        let is_own = |pod: &Pod| pods.iter().any(|own| pod.metadata.name.as_ref() == Some(&own.name));
        related
            .pods
            .iter()
            .filter(is_server)
            .any(|pod| is_own(pod) && objects::node_of(pod) == node.metadata.name.as_deref())
    };
    reasons.extend(related.left_out(serves_on_gpus, "Its pods there keep their default clocks"));
    Explanation { reasons, conditions: status.conditions, pods, ..Explanation::default() }
}

pub(super) fn of_batch(batch: &OfflineInference, related: &Related) -> Explanation {
    let status = batch.status.clone().unwrap_or_default();
    let mut reasons = related.preamble(batch, status.observed_generation, Mode::Enforce);
    let left = status.time_left.map(|left| format!(", and about {left} is left")).unwrap_or_default();
    reasons.push(format!(
        "{} of {} shards are done, with {} rows answered and {} rejected{left}.",
        status.completed_shards, status.shards, status.rows_done, status.rows_rejected
    ));
    if status.conditions.iter().all(|condition| condition.status != "True") {
        let workers = count(status.workers, "worker");
        let most = batch.spec.max_workers;
        reasons
            .push(format!("It has {workers} of at most {most}. Each needs a slot on the cores that services leave."));
        reasons.extend(related.supply());
    }
    let pods = related.shares(|pod| label(pod, names::OFFLINE_INFERENCE_LABEL) == batch.metadata.name.as_deref());
    Explanation { reasons, conditions: status.conditions, pods, ..Explanation::default() }
}

pub(super) fn of_schedule(schedule: &ScheduledInference, related: &Related) -> Explanation {
    let status = schedule.status.clone().unwrap_or_default();
    let mut reasons = related.preamble(schedule, status.observed_generation, Mode::Enforce);
    reasons.push(match status.active {
        Some(job) => format!("Its job {job} has not finished. Run `gleaner explain goff/{job}` for more."),
        None => "None of its jobs is running.".into(),
    });
    reasons.extend(status.last_successful_time.map(|time| format!("A job last completed at {}.", time.0)));
    Explanation { reasons, conditions: status.conditions, ..Explanation::default() }
}

pub(super) fn of_node(node: &Node, related: &Related) -> Explanation {
    let effect = "Nothing is lent there, no GPU replica starts, no clock is locked, and it is not powered off";
    let mut reasons = Vec::from_iter(related.left_out(|it| it.metadata.name == node.metadata.name, effect));
    reasons.extend(power::in_words(node));
    let Some(plan) = related.plan(&node.name_any()) else {
        reasons.push("It has no NodePlan.".into());
        return Explanation { reasons, ..Explanation::default() };
    };
    let cores = plan.cores_status();
    let gpus = plan.gpus_status();
    reasons.extend(related.preamble(plan, plan.metadata.generation.unwrap_or(0), Mode::Enforce));
    reasons.push(cores.map_or("No cores agent reports from it.".into(), zones_in_words));
    reasons.extend(
        cores
            .and_then(|it| it.guard_level)
            .map(|level| format!("To protect the most sensitive training job there, {}.", guard::effect(level))),
    );
    let devices = gpus.into_iter().flat_map(|it| &it.devices);
    reasons.extend(devices.map(|gpu| format!("{} ({}) is {}: {}.", gpu.uuid, gpu.product, gpu.reason, gpu.message)));
    let conditions =
        cores.into_iter().flat_map(|it| &it.conditions).chain(gpus.into_iter().flat_map(|it| &it.conditions));
    let pods = related.shares(|pod| planned_share(plan, pod).is_some());
    Explanation { reasons, conditions: conditions.cloned().collect(), pods, ..Explanation::default() }
}

impl Related {
    fn plan(&self, node: &str) -> Option<&NodePlan> {
        self.plans.iter().find(|plan| plan.metadata.name.as_deref() == Some(node))
    }

    /// Returns the reasons that override all others: a spec that the operator has not seen, or a mode
    /// other than Enforce.
    fn preamble(&self, object: &impl ResourceExt, observed: i64, own_mode: Mode) -> Vec<String> {
        let (mode, whose) =
            if self.config.mode < own_mode { (self.config.mode, "GleanerConfig's") } else { (own_mode, "Its") };
        let cautious = (mode != Mode::Enforce)
            .then(|| format!("{whose} mode is {mode:?}, so nothing is lent and no clock is locked."));
        let is_behind = object.meta().generation.is_some_and(|generation| generation > observed);
        let behind =
            is_behind.then(|| "The operator has not seen its latest spec. If that lasts, run `gleaner doctor`.".into());
        behind.into_iter().chain(cautious).collect()
    }

    /// Names those of the chosen nodes that are outside the config's `nodeSelector`, and says what follows from that.
    fn left_out(&self, is_chosen: impl Fn(&Node) -> bool, effect: &str) -> Option<String> {
        let selector = self.config.node_selector.as_ref()?;
        let outside = self.nodes.iter().filter(|node| !selects(selector, node.labels()) && is_chosen(node));
        let mut names: Vec<_> = outside.map(ResourceExt::name_any).collect();
        names.first()?;
        let more = names.len().saturating_sub(MOST_NODES_NAMED);
        names.truncate(MOST_NODES_NAMED);
        let nodes = names.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() };
        let selector = Selector::try_from(selector.clone()).map_or_else(|error| error.to_string(), |it| it.to_string());
        Some(format!("GleanerConfig's nodeSelector ({selector}) leaves out {nodes}. {effect}."))
    }

    /// Describes the cluster's surplus cores, and the training that is kept from lending.
    fn supply(&self) -> impl Iterator<Item = String> {
        let trains = |node: &Node| self.plan(&node.name_any()).is_some_and(|it| !it.spec.cores.trainers.is_empty());
        self.surplus().into_iter().chain(self.left_out(trains, "Training there lends nothing"))
    }

    /// Returns `None` if the plans could not be read.
    fn surplus(&self) -> Option<String> {
        self.plans.first()?;
        let lending: Vec<_> = self.plans.iter().filter(|plan| plan.spec.cores.mode == Mode::Enforce).collect();
        let surplus = lending.iter().filter_map(|plan| plan.cores_status()).map(|cores| cores.surplus_cores).sum();
        let promised: i32 = lending.iter().flat_map(|plan| &plan.spec.cores.borrowers).map(|it| it.min_cores).sum();
        Some(match lending.len() as i32 {
            0 => "No node lends, since none has a pod of a TrainingJob in mode Enforce.".into(),
            nodes => format!(
                "Training leaves {} on {}, with {promised} promised to replicas.",
                count(surplus, "core"),
                count(nodes, "node")
            ),
        })
    }

    fn shares(&self, is_own: impl Fn(&Pod) -> bool) -> Vec<PodShare> {
        let share = |pod: &Pod| {
            let node = objects::node_of(pod);
            let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending");
            let state = (objects::why_not_running(pod).map(|why| format!("{phase}: {why}")))
                .or_else(|| planned_share(self.plan(node?)?, pod))
                .unwrap_or_else(|| if objects::is_ready(pod) { "Ready" } else { phase }.into());
            PodShare { name: pod.name_any(), node: node.map(Into::into), state }
        };
        self.pods.iter().filter(|pod| is_own(pod)).map(share).collect()
    }
}

fn planned_share(plan: &NodePlan, pod: &Pod) -> Option<String> {
    let is_it = |reference: &PodRef| Some(&reference.uid) == pod.metadata.uid.as_ref();
    let as_trainer = || {
        let trainer = plan.spec.cores.trainers.iter().find(|trainer| is_it(&trainer.pod))?;
        let cores = plan.cores_status().filter(|_| !trainer.warming_up);
        let lending = cores.and_then(|cores| Some((cores.surplus_cores, condition(&cores.conditions, "Lending")?)));
        Some(lending.map_or("trains, and keeps its whole request".into(), |(surplus, lending)| {
            format!("trains; its node has {} ({}: {})", count(surplus, "surplus core"), lending.reason, lending.message)
        }))
    };
    let as_borrower = || {
        let grant = plan.cores_status()?.grants.iter().find(|grant| is_it(&grant.pod))?;
        Some(match (grant.dedicated_cores, grant.cpus.as_str()) {
            (_, "") if let Some(blocked_reason) = &grant.blocked_reason => format!("has no cores: {blocked_reason}"),
            (_, "") => "has no cores: training needs them, or the guard has stopped offline work".into(),
            (0, cpus) => format!("runs at the lowest weight on CPUs {cpus}"),
            (cores, cpus) => format!("has {} to itself: CPUs {cpus}", count(cores, "core")),
        })
    };
    let as_server = || {
        let held = plan.gpus_status()?.devices.iter().filter(|gpu| gpu.pod.as_ref().is_some_and(is_it));
        let held: Vec<_> = held.collect();
        let gpu = held.first()?;
        Some(format!("has {} x {} ({}: {})", held.len(), gpu.product, gpu.reason, gpu.message))
    };
    as_trainer().or_else(as_borrower).or_else(as_server)
}

fn zones_in_words(CoresStatus { surplus_cores, topology, zones, .. }: &CoresStatus) -> String {
    let [training, online, offline] =
        [&zones.training, &zones.online, &zones.offline].map(|cpus| if cpus.is_empty() { "none" } else { cpus });
    let zones = format!("training {training}, online {online}, offline {offline}");
    format!("{surplus_cores} of its {} cores are surplus. CPUs by zone: {zones}.", topology.cores)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::objects::parse;

    #[test]
    fn a_service_is_told_what_each_replica_has_and_why_one_waits() {
        let service = parse(
            "{metadata: {name: s, generation: 2}, spec: {slo: [{target: 200ms}], cpu: {maxReplicas: 2}},
              status: {observedGeneration: 2, readyReplicas: 1, wantedReplicas: 2, wantedCores: 5}}",
        );
        let labels = "labels: {gleaner.dev/online-inference: s}";
        let pods = vec![
            parse(&format!("{{metadata: {{name: a, uid: a, {labels}}}, spec: {{nodeName: n, containers: []}}}}")),
            parse(&format!(
                "{{metadata: {{name: b, {labels}}}, status: {{conditions: [{{type: PodScheduled, status: 'False', message: Insufficient}}]}}}}"
            )),
            parse("{metadata: {name: stranger}}"),
        ];
        let pod = "{namespace: t, name: a, uid: a}";
        let plan = parse(&format!(
            "{{metadata: {{name: n}}, spec: {{cores: {{mode: Enforce, borrowers: [
                {{pod: {pod}, minCores: 1, maxCores: 4, offlineSlots: 0, memoryBytes: 1, freezable: true}}]}}}},
              status: {{cores: {{surplusCores: 3, grants: [{{pod: {pod}, cpus: 2-7, dedicatedCores: 3, starved: false}}]}}}}}}"
        ));
        let told = of_service(&service, &Related { pods, plans: vec![plan], ..Related::default() });
        assert_eq!(
            told.reasons,
            [
                "It must keep Latency p99 within 200ms, and has 1 replica ready.",
                "Its load calls for 5 cores on 2 CPU replicas, which is cpu.maxReplicas. A replica has from 1 to 16 cores.",
                "Training leaves 3 cores on 1 node, with 1 promised to replicas.",
            ]
        );
        let states: Vec<_> = told.pods.iter().map(|pod| pod.state.as_str()).collect();
        assert_eq!(states, ["has 3 cores to itself: CPUs 2-7", "Pending: Insufficient"]);
    }

    #[test]
    fn the_node_selector_is_named_where_it_is_the_cause() {
        let trainer = "{pod: {namespace: t, name: p, uid: p}, mode: Disabled, minCores: 1, requestedMillicpus: 0, warmingUp: false}";
        let labels = "labels: {a: b, gleaner.dev/online-inference: s, gleaner.dev/role: gpu}";
        let told = |pool: &str| {
            let related = Related {
                config: gleaner_crds::yaml::from_str("{nodeSelector: {matchLabels: {pool: pilot}}}").unwrap(),
                pods: vec![parse(&format!(
                    "{{metadata: {{name: p, {labels}}}, spec: {{nodeName: m, containers: []}}}}"
                ))],
                plans: vec![parse(&format!("{{metadata: {{name: m}}, spec: {{cores: {{trainers: [{trainer}]}}}}}}"))],
                nodes: vec![
                    parse(&format!("{{metadata: {{name: m, labels: {{pool: {pool}}}}}}}")),
                    parse("{metadata: {name: unrelated}}"),
                ],
            };
            let job = parse("{metadata: {name: j}, spec: {selector: {matchLabels: {a: b}}}}");
            let service = parse("{metadata: {name: s}, spec: {slo: [{target: 1s}], cpu: {}}}");
            let all =
                [of_training(&job, &related), of_service(&service, &related), of_node(&related.nodes[0], &related)];
            let effect = |reason: String| {
                reason
                    .contains("nodeSelector")
                    .then(|| reason.replace("GleanerConfig's nodeSelector (pool=pilot) leaves out m. ", ""))
            };
            Vec::from_iter(all.into_iter().flat_map(|it| it.reasons).filter_map(effect))
        };
        assert_eq!(told("pilot"), [""; 0]);
        assert_eq!(
            told("other"),
            [
                "Its pods there lend nothing.",
                "Training there lends nothing.",
                "Its pods there keep their default clocks.",
                "Nothing is lent there, no GPU replica starts, no clock is locked, and it is not powered off.",
            ]
        );
    }

    #[test]
    fn an_unseen_edit_and_a_cautious_mode_come_first() {
        let job = parse("{metadata: {name: j, generation: 1}, spec: {selector: {matchLabels: {a: b}}}}");
        let told = of_training(
            &job,
            &Related { config: gleaner_crds::yaml::from_str("{mode: Observe}").unwrap(), ..Related::default() },
        );
        assert!(
            told.reasons[0].contains("has not seen") && told.reasons[1].starts_with("GleanerConfig's mode is Observe")
        );
    }
}
