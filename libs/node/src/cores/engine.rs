//! One iteration of the fast loop: measure, decide, enforce.

use std::{
    collections::HashMap,
    path::Path,
    time::{Duration, Instant},
};

use gleaner_policy::cores::{
    cpuset::CpuSet,
    demand::online_cores_wanted,
    guard::{Borrowing, Observations, Reach, Reading, Restraint, Signal},
    memory::Pressure,
    partition::{self, Borrower, Grant, Node, Partition, Trainer},
};

use super::{
    BorrowerPlan, BorrowerReport, Confinement, Host, JobPlan, Obstacle, Plan, Progress, Rank, Reclaim, Report,
    TrainerPlan,
    borrowers::{Borrowers, Orders},
    cgroups::{Knob, PodGroup},
    guards::Guards,
    memory::MemoryBudget,
    meter::Meter,
};
use crate::{Result, error::read_text};

/// Sampling training's threads at this interval gives cores back within 50 ms.
pub const PERIOD: Duration = Duration::from_millis(10);
/// The fast loop iterates at this interval while no thread is starved.
const CALM_PERIOD: Duration = Duration::from_millis(100);
/// At this interval, the cgroup tree is searched for pods and the values written to it are checked.
const SURVEY_PERIOD: Duration = Duration::from_millis(500);
/// A trainer's cgroup may be missing for this long, since the plan learns of a pod's end a little after it has gone.
const MISSING_GRACE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Demand must stay low for this long before cores are lent.
    pub lend_after: Duration,
    /// A borrower that has had no cores for this long is reported as starved.
    pub starve_after: Duration,
    /// One borrower may have at most this many threads, over all its processes.
    pub most_threads: u32,
}

pub struct Engine {
    host: Host,
    settings: Settings,
    meter: Meter,
    memory: MemoryBudget,
    guards: Guards,
    borrowers: Borrowers,
    /// The last survey of the cgroup tree used this plan, and found its pods' cgroups at `pods`.
    surveyed: Plan,
    pods: HashMap<String, PodGroup>,
    next_survey: Duration,
    next_turn: Duration,
    /// States are keyed by the borrower's UID.
    states: HashMap<String, BorrowerState>,
    partition: Partition,
    /// Borrowers have run under these conditions since the last iteration.
    borrowing: Borrowing,
    /// If a running trainer has no cgroup, this holds the time at which that becomes an obstacle, and its UID.
    missing: Option<(Duration, String)>,
}

#[derive(Clone, Copy)]
struct BorrowerState {
    grant: Grant,
    last_had_cores: Duration,
    has_had_cores: bool,
    cpu_time: Duration,
}

impl Engine {
    /// Starts the engine. The borrowers of an agent that died are stopped until the first iteration has placed them.
    pub fn start(host: Host, state_folder: &Path, settings: Settings) -> Result<Self> {
        let mut confinement = Confinement::open(&host.cgroups, state_folder)?;
        _ = confinement.stop_abandoned().inspect_err(|error| tracing::error!(%error, "cannot stop a borrower"));
        Ok(Self {
            meter: Meter::new(settings.lend_after),
            memory: MemoryBudget::new(confinement.uids().cloned().collect()),
            guards: Guards::new(host.topology.cpus().len()),
            borrowers: Borrowers::new(confinement, settings.most_threads),
            host,
            settings,
            surveyed: Plan::default(),
            pods: HashMap::new(),
            next_survey: Duration::ZERO,
            next_turn: Duration::ZERO,
            states: HashMap::new(),
            partition: Partition::default(),
            borrowing: Borrowing::default(),
            missing: None,
        })
    }

    /// Samples training's threads, which should be done every [`PERIOD`]. Returns true if [`Self::turn`] is due.
    pub fn watch(&mut self, now: Duration) -> bool {
        self.meter.watch(&self.host, now) || now >= self.next_turn
    }

    /// Records one round of readings of a job's progress. `now` is the time since the Unix epoch.
    pub fn read_progress(&mut self, job: &JobPlan, now: Duration, readings: &[(Signal, Reading)]) {
        let used_cpus = self.ranks(job).iter().map(|rank| rank.used_cpus).sum();
        self.guards.read(&job.uid, now, readings, used_cpus);
    }

    /// Measures, decides and enforces once. `now` is monotonic time.
    pub fn turn(&mut self, now: Duration, plan: &Plan, progress: &Progress) -> Report {
        let began = Instant::now();
        self.next_turn = now + CALM_PERIOD;
        let is_survey = now >= self.next_survey || *plan != self.surveyed;
        if is_survey {
            self.survey(now, plan);
        }
        self.meter.watch(&self.host, now);
        self.meter.measure(&self.host, now, is_survey);
        self.memory.watch_pressure(&self.host);

        let restraint = self.guards.turn(&plan.jobs, progress, self.with_use(plan));
        // In Observe mode, the report shows all that training leaves idle.
        let restraint = if plan.enforce { restraint } else { Restraint::default() };
        let trainers = self.trainers(now, plan);
        let groups = || trainers.iter().flat_map(|trainer| &trainer.groups);
        let demand_cpus = groups().map(|it| it.demand_cpus).sum();
        let used_cpus = groups().map(|it| it.used_cpus).sum();
        let lent_before: CpuSet = self.partition.grants.iter().map(undisputed).collect();
        self.partition = self.decide(now, plan, trainers, restraint);
        let orders = Orders {
            now,
            plan,
            pods: &self.pods,
            partition: &self.partition,
            reach: restraint.reach,
            pressure: self.memory.pressure,
            is_survey,
        };
        self.borrowers.enforce(&self.host, &orders);
        self.borrowing = self.borrowing_under(restraint.reach, used_cpus);

        let returned = lent_before & self.partition.training;
        let starvations =
            self.meter.take_starvations().into_iter().filter(|it| plan.enforce && it.mask.overlaps(&returned));
        Report {
            reclaims: starvations.map(|it| Reclaim { uid: it.uid, took: now - it.since + began.elapsed() }).collect(),
            borrowers: self.report_borrowers(now, plan),
            partition: self.partition.clone(),
            training_demand_cpus: demand_cpus,
            restraint,
            free_memory: self.memory.free,
            obstacle: self.obstacle(now).filter(|_| !plan.trainers.is_empty()),
        }
    }

    /// Leaves the borrowers in a state that is safe without an agent.
    pub fn leave(&mut self) -> Result<()> {
        self.borrowers.leave()
    }

    pub fn cgroup_version(&self) -> &'static str {
        if self.host.cgroups.is_v1() { "v1" } else { "v2" }
    }

    /// Returns how many times another program has overwritten a borrower's cpuset.
    pub fn repairs(&self) -> u64 {
        self.borrowers.repairs
    }

    /// Returns what the guard has seen of each job, by UID.
    pub fn observations(&self) -> HashMap<String, Observations> {
        self.guards.observations()
    }

    pub fn ranks(&self, job: &JobPlan) -> Vec<Rank> {
        job.pods.iter().flat_map(|uid| self.meter.ranks(uid)).collect()
    }

    /// Returns a process of a pod, through which its network namespace can be read. The lowest ID is chosen, since the
    /// oldest process is the likeliest to last.
    pub fn process_of(&self, uid: &str) -> Option<u32> {
        let lists = self
            .pods
            .get(uid)?
            .leaves()
            .filter_map(|leaf| read_text(&self.host.cgroups.path(leaf, Knob::PROCESSES)).ok());
        lists.filter_map(|list| list.lines().filter_map(|id| id.parse().ok()).min()).min()
    }

    fn survey(&mut self, now: Duration, plan: &Plan) {
        let cgroups = &self.host.cgroups;
        self.next_survey = now + SURVEY_PERIOD;
        let paths = if plan.trainers.is_empty() { HashMap::new() } else { cgroups.pods() };
        self.meter.survey(&self.host, now, plan, &paths);
        self.memory.admit(&self.host, now, plan, &paths, *plan != self.surveyed);
        self.surveyed.clone_from(plan);
        let planned = plan.trainers.iter().map(|it| &it.uid).chain(plan.borrowers.iter().map(|it| &it.uid));
        self.pods = planned.filter_map(|uid| Some((uid.clone(), cgroups.pod_group(paths.get(uid)?)?))).collect();

        let missing = plan.trainers.iter().find(|it| !it.is_warming_up && !self.pods.contains_key(&it.uid));
        let known = self.missing.take();
        let deadline = if paths.is_empty() { now } else { now + MISSING_GRACE };
        self.missing = missing.map(|it| known.filter(|(_, uid)| *uid == it.uid).unwrap_or((deadline, it.uid.clone())));
    }

    fn obstacle(&self, now: Duration) -> Option<Obstacle> {
        let missing = self.missing.as_ref().filter(|(deadline, _)| now >= *deadline);
        (self.borrowers.obstacle(now))
            .or_else(|| missing.map(|(_, uid)| Obstacle::UnknownLayout(uid.clone())))
            .or((self.memory.pressure != Pressure::None).then_some(Obstacle::MemoryShort))
    }

    fn trainers(&self, now: Duration, plan: &Plan) -> Vec<Trainer> {
        let trainer = |planned: &TrainerPlan| {
            let keeps = planned.keeps_request || planned.is_warming_up || !self.meter.is_settled(&planned.uid, now);
            Trainer {
                groups: self.meter.groups(&planned.uid),
                exclusive: planned.exclusive,
                min_cores: planned.min_cores,
                keeps_cpus: keeps.then_some(planned.requested_cpus),
                gpu_nodes: planned.gpu_nodes.clone(),
                is_best_effort: self.pods.get(&planned.uid).is_some_and(PodGroup::is_best_effort),
            }
        };
        plan.trainers.iter().map(trainer).collect()
    }

    fn decide(&self, now: Duration, plan: &Plan, trainers: Vec<Trainer>, restraint: Restraint) -> Partition {
        let threads = self.host.topology.threads_per_core();
        let borrower = |planned: &BorrowerPlan| {
            let floor = planned.min_cores.max(planned.wanted_cores.min(planned.max_cores));
            let wanted_cores = online_cores_wanted(self.meter.cpus(&planned.uid), threads, floor, planned.max_cores);
            Borrower {
                min_cores: planned.min_cores,
                wanted_cores: if planned.min_cores > 0 { wanted_cores } else { 0 },
                offline_slots: planned.offline_slots,
                max_cores: Some(planned.max_cores).filter(|most| *most > 0),
                priority: planned.priority,
                may_soak: self.pods.get(&planned.uid).is_some_and(PodGroup::is_best_effort),
                current: self.states.get(&planned.uid).map_or(Grant::Nothing, |state| state.grant),
            }
        };
        let if_admitted =
            |it: &BorrowerPlan| if self.memory.admitted.contains(&it.uid) { borrower(it) } else { Borrower::default() };
        partition::partition(&Node {
            topology: &self.host.topology,
            trainers: if self.obstacle(now).is_none() { trainers } else { Vec::new() },
            neighbours: self.meter.neighbours(&self.host, plan),
            borrowers: plan.borrowers.iter().map(if_admitted).collect(),
            current: &self.partition,
            restraint,
        })
    }

    fn borrowing_under(&self, reach: Reach, training_cpus: f64) -> Borrowing {
        let Self { partition, host, .. } = self;
        let dosed = || partition.grants.iter().filter(|grant| grant.dedicated().is_empty());
        let apart = host.topology.count_cores(partition.offline | partition.withheld) as f64;
        let gaps = (host.topology.count_cores(partition.gaps) as f64 - training_cpus).max(0.0);
        Borrowing {
            is_offline_running: dosed().any(|grant| !grant.within(reach).is_empty()),
            is_soaking: dosed().any(|grant| grant.within(reach) != grant.within(Reach::Apart) && reach == Reach::Soak),
            apart_yield: if apart + gaps > 0.0 { apart / (apart + gaps) } else { 1.0 },
            ..Borrowing::default()
        }
    }

    /// Returns the conditions in force since the last iteration, with the CPU time that borrowers used under them.
    fn with_use(&self, plan: &Plan) -> Borrowing {
        let is_dedicated = |borrower: &BorrowerPlan| {
            self.states.get(&borrower.uid).is_some_and(|state| !state.grant.dedicated().is_empty())
        };
        let used = |is_online: bool| {
            let borrowers = plan.borrowers.iter().filter(|borrower| is_dedicated(borrower) == is_online);
            borrowers.map(|borrower| self.meter.just_used(&borrower.uid)).sum()
        };
        Borrowing { offline_used: used(false), online_used: used(true), ..self.borrowing }
    }

    fn report_borrowers(&mut self, now: Duration, plan: &Plan) -> Vec<BorrowerReport> {
        let before = std::mem::take(&mut self.states);
        let is_lending = plan.enforce && self.obstacle(now).is_none();
        let report = |(BorrowerPlan { uid, .. }, &grant): (&BorrowerPlan, &Grant)| {
            let lacks_memory = !self.memory.admitted.contains(uid) || self.memory.pressure != Pressure::None;
            let fault = self.borrowers.fault(uid);
            let has_cores = is_lending && grant != Grant::Nothing && fault.is_none();
            let earlier = before.get(uid).filter(|_| !has_cores);
            let last_had_cores = earlier.map_or(now, |earlier| earlier.last_had_cores);
            let has_had_cores = earlier.map_or(has_cores, |earlier| earlier.has_had_cores);
            let cpu_time = before.get(uid).map_or(Duration::ZERO, |it| it.cpu_time) + self.meter.just_used(uid);
            self.states.insert(uid.clone(), BorrowerState { grant, last_had_cores, has_had_cores, cpu_time });
            BorrowerReport {
                cpu_time,
                grant: if has_cores { grant } else { Grant::Nothing },
                confined: has_cores && self.borrowers.is_confined(uid),
                // Stopping a borrower frees none of its memory.
                starved: (lacks_memory && has_had_cores) || now - last_had_cores >= self.settings.starve_after,
                blocked_reason: fault
                    .map(Into::into)
                    .or(lacks_memory.then(|| "the node has no memory to spare for its cap".into())),
            }
        };
        plan.borrowers.iter().zip(&self.partition.grants).map(report).collect()
    }
}

/// Returns the CPUs of a grant that lie outside training's cores.
fn undisputed(grant: &Grant) -> CpuSet {
    if let Grant::Displaced(_) = grant { CpuSet::default() } else { grant.within(Reach::Apart) }
}
