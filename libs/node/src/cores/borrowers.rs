//! Puts each borrower's grant in force. A failure stops the borrower that it concerns, and no other.

use std::{collections::HashMap, path::PathBuf, time::Duration};

use gleaner_policy::cores::{
    contention::Repairs,
    guard::Reach,
    memory::Pressure,
    partition::{Grant, Partition},
};

use super::{
    BorrowerPlan, Confinement, Host, Obstacle, Plan, caps,
    cgroups::PodGroup,
    confinement::{Run, State},
};
use crate::Result;

/// A borrower stays stopped for this long after a write to its cgroup fails.
const FAULT_PAUSE: Duration = Duration::from_secs(10);
/// The agent stops writing cpusets for this long when another program keeps overwriting them.
const CONTENTION_PAUSE: Duration = Duration::from_secs(300);
/// A replica that has left the plan may keep its cores for this long, to finish its requests.
const DRAIN: Duration = Duration::from_secs(30);

/// Holds the decisions that one iteration of the fast loop must enforce.
pub(super) struct Orders<'a> {
    pub now: Duration,
    pub plan: &'a Plan,
    pub pods: &'a HashMap<String, PodGroup>,
    pub partition: &'a Partition,
    pub reach: Reach,
    pub pressure: Pressure,
    /// If true, every value is read back, and not only those that have changed.
    pub is_survey: bool,
}

#[derive(Default)]
struct Known {
    in_force: Option<State>,
    is_dedicated: bool,
    last_planned: Duration,
    /// After a failed write, the borrower is stopped until this time, for this reason.
    fault: Option<(Duration, String)>,
}

pub(super) struct Borrowers {
    pub confinement: Confinement,
    most_threads: u32,
    /// Borrowers are keyed by pod UID.
    known: HashMap<String, Known>,
    recent_repairs: Repairs,
    pub repairs: u64,
    /// This obstacle keeps the whole node from lending until the given time.
    setback: Option<(Duration, Obstacle)>,
}

impl Borrowers {
    pub fn new(confinement: Confinement, most_threads: u32) -> Self {
        let (known, recent_repairs) = Default::default();
        Self { confinement, most_threads, known, recent_repairs, repairs: 0, setback: None }
    }

    pub fn obstacle(&self, now: Duration) -> Option<Obstacle> {
        self.setback.as_ref().filter(|(end, _)| now < *end).map(|(_, obstacle)| obstacle.clone())
    }

    pub fn fault(&self, uid: &str) -> Option<&str> {
        self.known.get(uid)?.fault.as_ref().map(|(_, why)| why.as_str())
    }

    pub fn is_confined(&self, uid: &str) -> bool {
        self.known.get(uid).and_then(|known| known.in_force).is_some()
    }

    /// Stops borrowers before the agent exits. Replicas go on answering from the cores that they have, so that an
    /// upgrade fails no request.
    pub fn leave(&mut self) -> Result<()> {
        self.confinement
            .leave(|uid| self.known.get(uid).is_some_and(|known| known.is_dedicated && known.in_force.is_some()))
    }

    pub fn enforce(&mut self, host: &Host, orders: &Orders) {
        let Orders { now, plan, pods, .. } = *orders;
        let planned = plan.borrowers.iter().zip(&orders.partition.grants).filter(|_| plan.enforce);
        let planned: Vec<_> = planned.filter_map(|(it, grant)| Some((it, *grant, pods.get(&it.uid)?))).collect();
        self.setback.take_if(|(end, _)| now >= *end);
        if orders.is_survey {
            self.confinement.forget_the_gone();
            planned.iter().for_each(|(borrower, _, pod)| self.confinement.attend(&borrower.uid, pod));
            if let Err(error) = self.confinement.save() {
                tracing::error!(%error, "cannot write the journal; stopping every borrower");
                self.setback = Some((now + FAULT_PAUSE, Obstacle::CgroupWriteFailed(error.to_string())));
            }
        }
        // One that has left the plan holds its memory all the same.
        if orders.pressure == Pressure::Critical {
            self.confinement.groups().for_each(|pod| caps::kill(&host.cgroups, &pod));
        }
        let is_best_effort = |uid: &String| pods.get(uid).is_some_and(PodGroup::is_best_effort);
        let has_weak_trainer = plan.trainers.iter().any(|trainer| is_best_effort(&trainer.uid));
        for (borrower, grant, pod) in planned {
            let state = self.wanted(orders, borrower, grant, has_weak_trainer);
            self.enforce_one(host, orders, borrower, pod, state);
            self.known.entry(borrower.uid.clone()).or_default().is_dedicated = matches!(grant, Grant::Dedicated(_));
        }
        if orders.is_survey {
            self.stop_the_unplanned(now);
        }
    }

    fn wanted(&self, orders: &Orders, borrower: &BorrowerPlan, grant: Grant, has_weak_trainer: bool) -> State {
        let stop = if borrower.freezable { Run::Frozen } else { Run::Throttled };
        let (cpus, run) = match (&self.setback, grant.within(orders.reach)) {
            (Some((_, Obstacle::CpusetContention(_))), _) => (None, stop),
            // The watchdog may not know of this borrower, and so would never thaw it.
            (Some(_), _) => (None, Run::Throttled),
            (None, cpus) if !cpus.is_empty() => (Some(cpus), Run::Running),
            // A paused worker stays where it will most likely run next, so that it need not tune itself again.
            (None, _) if grant == Grant::Nothing => (Some(orders.partition.parking), stop),
            (None, _) if grant.within(Reach::Apart).is_empty() => (Some(grant.cpus()), stop),
            (None, _) => (Some(grant.within(Reach::Apart)), stop),
        };
        // On training's cores, looking idle keeps offline work from pushing training's threads onto replicas' cores.
        let soaks = matches!(grant, Grant::Offline { gaps, .. } if orders.reach == Reach::Soak && !gaps.is_empty());
        State { cpus, run, is_idle: soaks || has_weak_trainer }
    }

    fn enforce_one(&mut self, host: &Host, orders: &Orders, borrower: &BorrowerPlan, pod: &PodGroup, state: State) {
        let now = orders.now;
        let uid = &borrower.uid;
        let known = self.known.entry(uid.clone()).or_default();
        known.last_planned = now;
        let is_stopped = known.fault.as_ref().is_some_and(|(end, _)| now < *end);
        if !orders.is_survey && (known.fault.is_some() || known.in_force == Some(state)) {
            return;
        }
        let outcome = (!is_stopped).then(|| self.apply(host, orders, borrower, pod, state));
        let known = self.known.entry(uid.clone()).or_default();
        match outcome {
            Some(Ok(())) => (known.in_force, known.fault) = (Some(state), None),
            Some(Err(error)) => {
                tracing::error!(%error, uid, "cannot confine a borrower; stopping it");
                (known.in_force, known.fault) = (None, Some((now + FAULT_PAUSE, error.to_string())));
            }
            None => {}
        }
        if known.fault.is_some() {
            let run = if borrower.freezable { Run::Frozen } else { Run::Throttled };
            _ = self
                .confinement
                .stop(uid, pod, run)
                .inspect_err(|error| tracing::error!(%error, uid, "cannot stop a borrower"));
        }
    }

    fn apply(
        &mut self,
        host: &Host,
        orders: &Orders,
        borrower: &BorrowerPlan,
        pod: &PodGroup,
        state: State,
    ) -> Result<()> {
        if orders.is_survey {
            caps::cap_memory(&host.cgroups, pod, borrower.memory_bytes)?;
            caps::cap_threads(&host.cgroups, pod, self.most_threads)?;
            if !pod.is_best_effort() {
                caps::make_first_victim(&host.cgroups, &host.procfs, pod);
            }
        }
        let repaired = self.confinement.apply(&borrower.uid, pod, state)?;
        self.repairs += repaired.len() as u64;
        let overruled = state.cpus.filter(|_| orders.is_survey).and_then(|cpus| self.confinement.overruled(pod, cpus));
        repaired.into_iter().chain(overruled).for_each(|file| self.note_dispute(orders.now, file));
        Ok(())
    }

    fn note_dispute(&mut self, now: Duration, file: PathBuf) {
        let file = file.to_string_lossy();
        if self.recent_repairs.record(now, &file) {
            tracing::error!(%file, "another program keeps overruling our cpusets; lending nothing");
            self.setback = Some((now + CONTENTION_PAUSE, Obstacle::CpusetContention(file.into())));
        }
    }

    /// Throttles borrowers that are no longer in the plan. A borrower can outlive its place there, as when its trainer
    /// has ended and its eviction is refused.
    fn stop_the_unplanned(&mut self, now: Duration) {
        let is_draining =
            |known: &Known| known.is_dedicated && known.in_force.is_some() && now - known.last_planned < DRAIN;
        self.known.retain(|_, known| known.last_planned == now || is_draining(known));
        let unplanned: Vec<_> = self.confinement.uids().filter(|uid| !self.known.contains_key(*uid)).cloned().collect();
        for uid in unplanned {
            _ = self
                .confinement
                .throttle(&uid)
                .inspect_err(|error| tracing::error!(%error, uid, "cannot stop a borrower"));
        }
    }
}
