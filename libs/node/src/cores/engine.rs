//! One turn of the fast loop: measure, decide, enforce.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use gleaner_policy::{
    contention::Repairs,
    cpuset::CpuSet,
    demand::online_cores_wanted,
    guard::{Level, Observations, Offline},
    partition::{self, Borrower, Grant, Node, Partition, Trainer},
    topology::Topology,
};

use super::{
    BorrowerReport, Cgroups, Edits, Obstacle, Plan, Progress, Report, TrainerPlan, caps, cgroups::PodGroup,
    enforcement::Enforcement, guards::Guards, meter::Meter,
};
use crate::Result;

/// The time between looks at training that gives cores back within 50 ms.
pub const PERIOD: Duration = Duration::from_millis(10);
/// How often the tree is searched for pods, and our values are checked.
const SURVEY_PERIOD: Duration = Duration::from_millis(500);
/// How long nothing is lent after a write failed.
const FAULT_PAUSE: Duration = Duration::from_secs(10);
/// How long cpusets are left to a rival.
const CONTENTION_PAUSE: Duration = Duration::from_secs(300);
/// The plan learns of a pod's end a little after its cgroup has gone.
const MISSING_GRACE: Duration = Duration::from_secs(15);

pub struct Host {
    pub cgroups: Cgroups,
    pub topology: Topology,
    /// Usually `/proc`.
    pub procfs: PathBuf,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// How long demand must stay low before cores are lent.
    pub lend_after: Duration,
    /// How long a borrower may have no cores before it is reported as starved.
    pub starve_after: Duration,
    /// Of one borrower, over all its processes.
    pub most_threads: u32,
}

pub struct Engine {
    host: Host,
    settings: Settings,
    edits: Edits,
    meter: Meter,
    guards: Guards,
    /// The plan at the last survey, and the groups of its pods.
    surveyed: Plan,
    pods: HashMap<String, PodGroup>,
    next_survey: Duration,
    /// Each borrower's grant, and when it last had cores.
    grants: HashMap<String, (Grant, Duration)>,
    partition: Partition,
    /// Whether `partition` is in force, and if so whether offline work is paused.
    in_force: Option<bool>,
    /// With its end.
    setback: Option<(Duration, Obstacle)>,
    is_memory_short: bool,
    /// A running trainer that has no cgroup, and when that becomes an obstacle.
    missing: Option<(Duration, String)>,
    recent_repairs: Repairs,
    repairs: u64,
}

impl Engine {
    /// Undoes whatever an earlier agent left in force.
    pub fn start(host: Host, state_folder: &Path, settings: Settings) -> Result<Self> {
        let mut edits = Edits::open(&host.cgroups, state_folder);
        edits.undo_all()?;
        Ok(Self {
            host,
            settings,
            edits,
            meter: Meter::new(settings.lend_after),
            guards: Guards::default(),
            surveyed: Plan::default(),
            pods: HashMap::new(),
            next_survey: Duration::ZERO,
            grants: HashMap::new(),
            partition: Partition::default(),
            in_force: None,
            setback: None,
            is_memory_short: false,
            missing: None,
            recent_repairs: Repairs::default(),
            repairs: 0,
        })
    }

    /// To be asked every [`PERIOD`]. It reads one file for each trainer, and most of the time saves a turn.
    pub fn is_due(&self, now: Duration) -> bool {
        !self.meter.is_calm(now)
    }

    /// For progress that is read more often than turns are due, as the colocation benchmark's is.
    pub fn follow_progress(&mut self, plan: &Plan, progress: &Progress, last: &Report) {
        let offline = Offline { level: last.level, is_paused: last.is_offline_paused, used: Duration::ZERO };
        self.guards.sample(&plan.jobs, progress, offline, self.meter.waiting());
    }

    /// `now` is monotonic.
    pub fn tick(&mut self, now: Duration, plan: &Plan, progress: &Progress) -> Report {
        let is_survey = now >= self.next_survey || *plan != self.surveyed;
        if is_survey {
            self.survey(now, plan);
        }
        let open = self.host.topology.cpus() - self.partition.online;
        self.meter.measure(now, is_survey, |uid| reach(plan, uid, open));

        self.setback.take_if(|(end, _)| now >= *end);
        let (level, is_paused) = self.guards.restraint(&plan.jobs, progress);
        let is_paused = is_paused && plan.enforce;
        let is_warm = plan.trainers.iter().all(|trainer| !self.keeps_request(trainer));
        let level = if is_warm { level } else { level.max(Level::Apart) };
        let partition = self.decide(plan, level, self.obstacle(now).is_none());
        if partition != self.partition || self.in_force != Some(is_paused) || is_survey {
            self.partition = partition;
            self.enforce_or_restore(now, plan, is_paused, is_survey);
        }

        let report = self.report(now, plan, level, is_paused);
        let offline =
            plan.borrowers.iter().zip(&report.borrowers).filter(|(_, it)| matches!(it.grant, Grant::Offline(_)));
        let used = offline.map(|(borrower, _)| self.meter.just_used(&borrower.uid)).sum();
        self.guards.sample(&plan.jobs, progress, Offline { level, is_paused, used }, self.meter.waiting());
        report
    }

    /// Leaves the node as it was found.
    pub fn restore(&mut self) -> Result<()> {
        self.in_force = None;
        self.edits.undo_all()
    }

    pub fn cgroup_version(&self) -> &'static str {
        if self.host.cgroups.is_v1() { "v1" } else { "v2" }
    }

    /// How many times another program has overwritten one of our values.
    pub fn repairs(&self) -> u64 {
        self.repairs
    }

    /// What the guard has seen of each job, by UID.
    pub fn observations(&self) -> HashMap<String, Observations> {
        self.guards.observations()
    }

    fn survey(&mut self, now: Duration, plan: &Plan) {
        let Host { cgroups, procfs, .. } = &self.host;
        self.next_survey = now + SURVEY_PERIOD;
        self.surveyed.clone_from(plan);
        let paths = if plan.trainers.is_empty() { HashMap::new() } else { cgroups.pods() };
        self.meter.survey(plan, cgroups, &paths);
        let planned = plan.trainers.iter().map(|it| &it.uid).chain(plan.borrowers.iter().map(|it| &it.uid));
        self.pods = planned.filter_map(|uid| Some((uid.clone(), cgroups.pod_group(paths.get(uid)?)?))).collect();

        let missing = plan.trainers.iter().find(|it| !it.is_warming_up && !self.pods.contains_key(&it.uid));
        let known = self.missing.take();
        let deadline = if paths.is_empty() { now } else { now + MISSING_GRACE };
        self.missing = missing.map(|it| known.filter(|(_, uid)| *uid == it.uid).unwrap_or((deadline, it.uid.clone())));
        self.is_memory_short = caps::memory_of_node(procfs)
            .is_some_and(|(available, total)| gleaner_policy::memory::is_short(available, total, self.is_memory_short));
    }

    fn obstacle(&self, now: Duration) -> Option<Obstacle> {
        let missing = self.missing.as_ref().filter(|(deadline, _)| now >= *deadline);
        (self.setback.as_ref().map(|(_, obstacle)| obstacle.clone()))
            .or_else(|| missing.map(|(_, uid)| Obstacle::UnknownLayout(uid.clone())))
            .or(self.is_memory_short.then_some(Obstacle::MemoryShort))
    }

    fn keeps_request(&self, trainer: &TrainerPlan) -> bool {
        trainer.keeps_request || trainer.is_warming_up || !self.meter.is_settled(&trainer.uid)
    }

    fn decide(&self, plan: &Plan, level: Level, may_lend: bool) -> Partition {
        let trainers = plan.trainers.iter().filter(|_| may_lend).map(|trainer| Trainer {
            exclusive: trainer.exclusive.clone(),
            demand_cpus: self.meter.cpus(&trainer.uid),
            min_cores: trainer.min_cores,
            keeps_cpus: self.keeps_request(trainer).then_some(trainer.requested_cpus),
            near_gpus: trainer.near_gpus,
        });
        let threads = self.host.topology.threads_per_core();
        let borrowers = plan.borrowers.iter().map(|borrower| Borrower {
            min_cores: borrower.min_cores,
            wanted_cores: online_cores_wanted(
                self.meter.cpus(&borrower.uid),
                threads,
                borrower.min_cores.max(borrower.wanted_cores.min(borrower.max_cores)),
                borrower.max_cores,
            ),
            offline_slots: borrower.offline_slots,
            priority: borrower.priority,
            may_soak: self.pods.get(&borrower.uid).is_some_and(PodGroup::is_best_effort),
            current: self.grants.get(&borrower.uid).map_or(Grant::Nothing, |(grant, _)| *grant),
        });
        partition::partition(&Node {
            topology: &self.host.topology,
            trainers: trainers.collect(),
            borrowers: borrowers.collect(),
            foreign_exclusive: plan.foreign_exclusive,
            bystander_cpus: self.meter.bystander_cpus(),
            bystander_requests: plan.bystander_requests,
            current_training: self.partition.training,
            level,
        })
    }

    fn enforce_or_restore(&mut self, now: Duration, plan: &Plan, is_paused: bool, is_survey: bool) {
        if matches!(self.setback, Some((_, Obstacle::CgroupWriteFailed(_)))) {
            return;
        }
        let outcome = if plan.enforce { self.enforce(now, plan, is_paused, is_survey) } else { self.edits.undo_all() };
        self.in_force = Some(is_paused);
        if let Err(error) = outcome {
            tracing::error!(%error, "cannot enforce the partition; restoring the node");
            self.setback = Some((now + FAULT_PAUSE, Obstacle::CgroupWriteFailed(error.to_string())));
            _ = self.restore().inspect_err(|error| tracing::error!(%error, "cannot restore the node"));
        }
    }

    fn enforce(&mut self, now: Duration, plan: &Plan, is_offline_paused: bool, is_survey: bool) -> Result<()> {
        let Host { cgroups, procfs, .. } = &self.host;
        let (pods, partition, writes_cpusets) = (&self.pods, &self.partition, self.setback.is_none());
        let enforcement = Enforcement { cgroups, pods, plan, partition, is_offline_paused, writes_cpusets };
        let settings = enforcement.settings();
        let repaired = self.edits.apply(&settings)?;
        self.repairs += repaired.len() as u64;

        let overruled = is_survey.then(|| enforcement.overruled()).flatten();
        let cpusets = repaired.into_iter().filter(|file| file.ends_with("cpuset.cpus"));
        let mut disputed = cpusets.chain(overruled.as_deref().and_then(Path::to_str));
        if let Some(file) = disputed.find(|file| self.recent_repairs.record(now, file)) {
            tracing::error!(file, "another program keeps overruling our cpusets; lending nothing");
            self.setback = Some((now + CONTENTION_PAUSE, Obstacle::CpusetContention(file.into())));
        }
        for borrower in plan.borrowers.iter().filter(|_| is_survey) {
            let Some(pod) = pods.get(&borrower.uid) else { continue };
            caps::cap_memory(cgroups, pod, borrower.memory_bytes)?;
            caps::cap_threads(cgroups, pod, self.settings.most_threads)?;
            if !pod.is_best_effort() {
                caps::make_first_victim(cgroups, procfs, pod);
            }
        }
        Ok(())
    }

    fn report(&mut self, now: Duration, plan: &Plan, level: Level, is_offline_paused: bool) -> Report {
        let is_enforced = plan.enforce && self.in_force.is_some();
        let before = std::mem::take(&mut self.grants);
        let borrowers = plan.borrowers.iter().zip(&self.partition.grants).map(|(borrower, &grant)| {
            let has_cores = is_enforced && grant != Grant::Nothing;
            let last_had_cores = before.get(&borrower.uid).filter(|_| !has_cores).map_or(now, |(_, at)| *at);
            self.grants.insert(borrower.uid.clone(), (grant, last_had_cores));
            BorrowerReport {
                grant: if has_cores { grant } else { Grant::Nothing },
                confined: has_cores && self.pods.contains_key(&borrower.uid),
                starved: now - last_had_cores >= self.settings.starve_after,
            }
        });
        Report {
            borrowers: borrowers.collect(),
            partition: self.partition.clone(),
            training_demand_cpus: plan.trainers.iter().map(|trainer| self.meter.cpus(&trainer.uid)).sum(),
            level,
            is_offline_paused,
            obstacle: self.obstacle(now),
        }
    }
}

/// On how many of these CPUs a trainer may run.
fn reach(plan: &Plan, uid: &str, open: CpuSet) -> usize {
    let exclusive = |trainer: &TrainerPlan| trainer.exclusive.iter().copied().collect::<CpuSet>();
    let own = plan.trainers.iter().find(|trainer| trainer.uid == uid).map(exclusive).filter(|own| !own.is_empty());
    let shared = || open - plan.foreign_exclusive - plan.trainers.iter().map(exclusive).collect();
    own.map_or_else(shared, |own| own & open).len()
}
