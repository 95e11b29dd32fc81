//! Each node's agents grant what their plan asks for, and report through the real agent's damper.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::StreamExt;
use gleaner_crds::{
    ConditionUpdate, CoresStatus, GpuStatus, GpusStatus, GrantStatus, Mode, NodePlan, NodePlanSpec, PlannedBorrower,
    Zones, conditions, names,
};
use gleaner_policy::cores::reporting::Damper;
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::json;
use tokio::sync::Notify;

use crate::{Shared, api, kubelets};

pub const CORES: u32 = 64;
/// The real agent publishes its state this often.
const PUBLICATION: Duration = Duration::from_millis(200);
/// With noise, a surplus moves about this often, to within two cores of its usual one.
const WOBBLE: Duration = Duration::from_secs(10);

pub struct Agent {
    pub plan: NodePlanSpec,
    generation: i64,
    usual_surplus: u32,
    wobble: i32,
    damper: Damper<CoresStatus>,
    told: CoresStatus,
    start: Instant,
    skipped: Duration,
    woken: Arc<Notify>,
    /// The status would have changed this many times with no damper.
    pub undamped_changes: usize,
}

impl Agent {
    pub const USUAL_SURPLUS: u32 = 20;

    pub fn set_surplus(&mut self, cores: u32) {
        (self.usual_surplus, self.wobble) = (cores, 0);
        self.woken.notify_one();
    }

    /// Simulates this much time of noise at once. Returns how many reports the agent would have written.
    pub fn skip(&mut self, time: Duration) -> usize {
        let step = WOBBLE / 2;
        let mut writes = 0;
        for _ in 0..time.as_secs() / step.as_secs() {
            self.skipped += step;
            self.shake(step);
            writes += usize::from(self.report());
        }
        writes
    }

    fn shake(&mut self, elapsed: Duration) {
        if self.usual_surplus > 0 && fastrand::f64() < elapsed.div_duration_f64(WOBBLE) {
            let before = std::mem::replace(&mut self.wobble, fastrand::i32(-2..=2));
            self.undamped_changes += usize::from(before != self.wobble);
        }
    }

    /// Updates the reported status, and returns true if it changed.
    fn report(&mut self) -> bool {
        let latest = self.status();
        let next =
            self.damper.observe(self.start.elapsed() + self.skipped, latest, self.plan.cores.longest_report_delay());
        *next != std::mem::replace(&mut self.told, next.clone())
    }

    fn status(&self) -> CoresStatus {
        let lends = self.plan.cores.mode != Mode::Disabled;
        let surplus = if lends { self.usual_surplus.saturating_add_signed(self.wobble) } else { 0 };
        let cpus = |from: u32, to: u32| if from < to { format!("{from}-{}", to - 1) } else { String::new() };
        let mut next = 0;
        let grant = |borrower: &PlannedBorrower| {
            let wanted = borrower.min_cores.max(borrower.wanted_cores).unsigned_abs();
            let dedicated = wanted.min(surplus - next);
            next += dedicated;
            let cpus = if dedicated > 0 { cpus(next - dedicated, next) } else { cpus(next, surplus) };
            GrantStatus { pod: borrower.pod.clone(), cpus, dedicated_cores: dedicated as i32, ..GrantStatus::default() }
        };
        let grants = self.plan.cores.borrowers.iter().map(grant).collect();
        let condition = ConditionUpdate::new(
            "Lending",
            surplus > 0,
            if surplus > 0 { "Surplus" } else { "NoSurplus" },
            "a stand-in",
        );
        CoresStatus {
            observed_generation: self.generation,
            surplus_cores: surplus as i32,
            zones: Zones { online: cpus(0, next), offline: cpus(next, surplus), training: cpus(surplus, CORES) },
            grants,
            conditions: conditions(vec![condition], &self.told.conditions, self.generation, Timestamp::now()),
            ..CoresStatus::default()
        }
    }

    fn gpus(&self) -> GpusStatus {
        let devices = self.plan.gpu_servers.iter().map(|server| GpuStatus {
            uuid: format!("GPU-{}", server.pod.uid),
            product: "a stand-in".into(),
            pod: Some(server.pod.clone()),
            reason: "Governed".into(),
            message: "a stand-in".into(),
            ..GpuStatus::default()
        });
        GpusStatus { observed_generation: self.generation, devices: devices.collect(), ..GpusStatus::default() }
    }
}

pub async fn run(shared: Arc<Shared>) {
    let plans = watcher(Api::<NodePlan>::all(shared.client.clone()), watcher::Config::default());
    let mut plans = plans.default_backoff().applied_objects().boxed();
    while let Some(plan) = plans.next().await {
        let Ok(plan) = plan else { continue };
        let mut state = shared.state();
        let agent = state.agents.entry(plan.name_any()).or_insert_with(|| {
            let woken = Arc::new(Notify::new());
            tokio::spawn(keep_reporting(shared.clone(), plan.name_any(), woken.clone()));
            tokio::spawn(kubelets::keep_beating(shared.clone(), plan.name_any()));
            Agent {
                plan: NodePlanSpec::default(),
                generation: 0,
                usual_surplus: Agent::USUAL_SURPLUS,
                wobble: 0,
                damper: Damper::default(),
                told: CoresStatus::default(),
                start: Instant::now(),
                skipped: Duration::ZERO,
                woken,
                undamped_changes: 0,
            }
        });
        if plan.metadata.generation != Some(agent.generation) {
            (agent.generation, agent.plan) = (plan.metadata.generation.unwrap_or(0), plan.spec);
            agent.woken.notify_one();
        }
    }
}

async fn keep_reporting(shared: Arc<Shared>, node: String, woken: Arc<Notify>) {
    let plans = api::of(&shared.client, "gleaner.dev/v1alpha1", "NodePlan", None);
    let nodes = api::of(&shared.client, "v1", "Node", None);
    let mut cores = CoresStatus::default();
    let mut gpus = GpusStatus::default();
    let mut last_turn = Instant::now();
    loop {
        _ = tokio::time::timeout(WOBBLE / 5, woken.notified()).await;
        tokio::time::sleep(PUBLICATION.mul_f64(fastrand::f64())).await;
        let (new_cores, new_gpus) = {
            let mut state = shared.state();
            let is_noisy = state.are_surpluses_noisy;
            let elapsed = std::mem::replace(&mut last_turn, Instant::now()).elapsed();
            let Some(agent) = state.agents.get_mut(&node) else { return };
            agent.shake(if is_noisy { elapsed } else { Duration::ZERO });
            agent.report();
            (agent.told.clone(), agent.gpus())
        };
        let offered =
            json!({names::SURPLUS_CORES: new_cores.surplus_cores, names::OFFLINE_SLOTS: new_cores.surplus_cores});
        let writes = [
            (new_cores != cores).then(|| (&plans, json!({"cores": new_cores}))),
            (new_cores.surplus_cores != cores.surplus_cores)
                .then(|| (&nodes, json!({"capacity": offered, "allocatable": offered}))),
            (new_gpus != gpus).then(|| (&plans, json!({"gpus": new_gpus}))),
        ];
        for (api, status) in writes.into_iter().flatten() {
            shared.state().writes += 1;
            api::patch_status(api, &node, json!({"status": status})).await;
        }
        (cores, gpus) = (new_cores, new_gpus);
    }
}
