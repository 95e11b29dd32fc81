//! What is drawn under each limit, and whose draw it is. GPUs are measured, and hosts and lent cores are declared.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use gleaner_crds::{Mode, names};
use gleaner_policy::{fleet::power::Phase, signal::peak::Peak};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use super::{Uid, offline, zones::Zones};
use crate::{
    cluster::{PowerRecord, Role, Snapshot, nodes, pods},
    gpu_power::GpuPower,
    online::Context,
    polls::Answers,
};

/// Training's draw swings with each step and each checkpoint, so it counts at its highest of this long.
const PEAK_OF: Duration = Duration::from_secs(60);
/// A node's last readings stand in for this long, which covers a restart of its agent.
const READINGS_KEPT_FOR: Duration = Duration::from_mins(5);
/// A cut shows in the readings within this time. Until then, what it saves must not be cut a second time.
pub(super) const SETTLING: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Meter {
    /// Each node's name maps to its last readings, and their time.
    readings: HashMap<String, (Duration, Vec<GpuPower>)>,
    /// Each GPU's UUID maps to the last time at which it was held by a replica that can be stopped.
    last_held: HashMap<String, Duration>,
    /// Each limit has the peak of its fixed draw. They start anew with each generation of the `GleanerConfig`.
    peaks: (Option<i64>, Vec<Peak<f64>>),
}

pub(super) struct Draw {
    pub limits: Vec<Drawn>,
    /// Each service that can yield has the readings of its GPUs.
    pub services: HashMap<Uid, ServiceDraw>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Drawn {
    pub nodes: u32,
    pub total: f64,
    pub measured: f64,
    /// This part of the total never yields.
    pub fixed: f64,
    /// Adopted servers would draw this much even with their clocks capped.
    pub adopted: f64,
    pub unmeasured_gpus: u32,
}

#[derive(Default)]
pub(super) struct ServiceDraw {
    pub gpus: u32,
    pub watts_by_zone: BTreeMap<usize, f64>,
}

/// Maps a service's namespace and name to its context.
type Yielding<'a> = HashMap<(String, String), &'a Context<'a>>;

impl ServiceDraw {
    pub fn watts(&self) -> f64 {
        self.watts_by_zone.values().sum()
    }
}

/// Returns true if the budget may hold the service back. One that is not in `Enforce` is like any other pod.
pub(super) fn can_yield(context: &Context) -> bool {
    context.service.spec.mode == Mode::Enforce
}

impl Meter {
    pub fn read(
        &mut self,
        snapshot: &Snapshot,
        zones: &Zones,
        answers: &Answers<Vec<GpuPower>>,
        contexts: &[Context],
    ) -> Draw {
        self.keep_readings(snapshot, answers);
        let key = |it: &Context| (it.service.namespace().unwrap_or_default(), it.service.name_any());
        let yielding: Yielding = contexts.iter().filter(|it| can_yield(it)).map(|it| (key(it), it)).collect();
        let ranges = self.ranges_by_product(snapshot);
        let count = snapshot.power_budget().map_or(0, |budget| budget.limits().count());
        let mut draw = Draw { limits: vec![Drawn::default(); count], services: HashMap::new() };
        for node in &snapshot.all.nodes {
            let mut here = Drawn::default();
            if PowerRecord::of(node).phase != Phase::Off {
                here = self.of_gpus(snapshot, node, zones.of(node), &yielding, &mut draw.services);
                add_unmeasured_gpus(&mut here, snapshot, node, self.count_on(node), &ranges);
                add_host(&mut here, snapshot, node);
            }
            for limit in zones.limits_of(node) {
                let sum = &mut draw.limits[*limit];
                sum.nodes += 1;
                sum.total += here.total;
                sum.measured += here.measured;
                sum.fixed += here.fixed;
                sum.unmeasured_gpus += here.unmeasured_gpus;
            }
        }
        let generation = snapshot.all.configs.first().and_then(|config| config.metadata.generation);
        if self.peaks.0 != generation || self.peaks.1.len() != count {
            self.peaks = (generation, vec![Peak::default(); count]);
        }
        for (drawn, peak) in draw.limits.iter_mut().zip(&mut self.peaks.1) {
            drawn.fixed = peak.observe(snapshot.uptime, drawn.fixed, PEAK_OF);
        }
        draw
    }

    fn keep_readings(&mut self, snapshot: &Snapshot, answers: &Answers<Vec<GpuPower>>) {
        let now = snapshot.uptime;
        for agent in snapshot.all.pods.iter().filter(|pod| snapshot.is_agent(pod, names::GPUS_AGENT)) {
            if let Some((node, gpus)) = pods::node(agent).zip(answers.of(agent).filter(|gpus| !gpus.is_empty())) {
                self.readings.insert(node.into(), (now, gpus.clone()));
            }
        }
        self.readings.retain(|_, (at, _)| now.saturating_sub(*at) < READINGS_KEPT_FOR);
        self.last_held.retain(|_, at| now.saturating_sub(*at) < SETTLING);
    }

    fn count_on(&self, node: &Node) -> u32 {
        self.readings.get(nodes::name(node)).map_or(0, |(_, gpus)| gpus.len() as u32)
    }

    /// Returns the lowest and the highest reading of each type of GPU.
    fn ranges_by_product<'a>(&self, snapshot: &'a Snapshot) -> Ranges<'a> {
        let mut ranges = Ranges::new();
        for (node, (_, gpus)) in &self.readings {
            let product = snapshot.node(node).and_then(|node| snapshot.gpu_product(node));
            for gpu in gpus {
                let (lowest, highest) = ranges.entry(product).or_insert((gpu.watts, gpu.watts));
                (*lowest, *highest) = (lowest.min(gpu.watts), highest.max(gpu.watts));
            }
        }
        ranges
    }

    /// Returns the draw of the node's measured GPUs, and adds those of yielding services to `services`.
    fn of_gpus(
        &mut self,
        snapshot: &Snapshot,
        node: &Node,
        zone: usize,
        yielding: &Yielding,
        services: &mut HashMap<Uid, ServiceDraw>,
    ) -> Drawn {
        let mut drawn = Drawn::default();
        let is_draining = snapshot.pods_for(node).any(|pod| is_gpu_replica(snapshot, pod) && pods::is_terminating(pod));
        for gpu in self.readings.get(nodes::name(node)).into_iter().flat_map(|(_, gpus)| gpus) {
            let holder = gpu.holder.as_ref().and_then(|holder| yielding.get(holder));
            let was_held = self.last_held.contains_key(&gpu.uuid);
            if holder.map_or(was_held && is_draining, |it| !it.only_governs_clocks()) {
                self.last_held.insert(gpu.uuid.clone(), snapshot.uptime);
            }
            drawn.measured += gpu.watts;
            match holder {
                Some(context) => {
                    let own = services.entry(context.service.uid()).or_default();
                    own.gpus += 1;
                    *own.watts_by_zone.entry(zone).or_default() += gpu.watts;
                }
                None if was_held => {}
                None => drawn.fixed += gpu.watts,
            }
        }
        Drawn { total: drawn.measured, ..drawn }
    }
}

type Ranges<'a> = HashMap<Option<&'a str>, (f64, f64)>;

fn is_gpu_replica(snapshot: &Snapshot, pod: &Pod) -> bool {
    snapshot.replica_role(pod) == Some(Role::Gpu) && is_of_yielding_service(snapshot, pod)
}

fn is_of_yielding_service(snapshot: &Snapshot, pod: &Pod) -> bool {
    snapshot.service_of(pod).is_some_and(|service| service.spec.mode == Mode::Enforce)
}

/// Counts each GPU that has no reading like the busiest of its type if a pod holds it, and otherwise like the idlest.
/// Those of replicas are no part of the fixed draw, since their profile stands for them.
fn add_unmeasured_gpus(drawn: &mut Drawn, snapshot: &Snapshot, node: &Node, measured: u32, ranges: &Ranges) {
    let unmeasured = snapshot.gpus_offered(node, names::NVIDIA_GPU).saturating_sub(measured);
    if unmeasured == 0 {
        return;
    }
    let held_by = |is_replica: bool| -> u32 {
        let holders = snapshot.pods_for(node).filter(|pod| is_gpu_replica(snapshot, pod) == is_replica);
        holders.map(|pod| snapshot.gpus_held(pod, names::NVIDIA_GPU)).sum()
    };
    let of_others = held_by(false).min(unmeasured);
    let of_replicas = held_by(true).min(unmeasured - of_others);
    let (lowest, highest) = ranges.get(&snapshot.gpu_product(node)).copied().unwrap_or_default();
    let fixed = f64::from(of_others) * highest + f64::from(unmeasured - of_others - of_replicas) * lowest;
    drawn.fixed += fixed;
    drawn.total += fixed + f64::from(of_replicas) * highest;
    drawn.unmeasured_gpus = unmeasured;
}

/// Adds the declared watts of the host, and of the cores that it lends.
fn add_host(drawn: &mut Drawn, snapshot: &Snapshot, node: &Node) {
    let settings = &snapshot.config.energy;
    drawn.fixed += settings.host_watts;
    drawn.total += settings.host_watts + offline::running_watts(snapshot, node);
    for pod in snapshot.pods_for(node) {
        let watts = snapshot.grant(pod).map_or(0.0, |grant| f64::from(grant.dedicated_cores) * settings.core_watts);
        drawn.total += watts;
        drawn.fixed += if watts > 0.0 && !is_of_yielding_service(snapshot, pod) { watts } else { 0.0 };
    }
}
