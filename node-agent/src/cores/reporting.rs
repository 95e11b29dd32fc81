//! Turns the loop's state into the `NodePlan`'s status and into metrics.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use gleaner_crds::{
    ConditionUpdate, CoresStatus, GrantStatus, Mode, NodePlanStatus, TopologySummary, Zones, conditions,
};
use gleaner_policy::cores::{memory::DEFAULT_CAP, reporting::Damper, topology::Topology};
use gleaner_telemetry::Component;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Condition, jiff::Timestamp};
use tokio::sync::watch;

use super::{State, metrics::Metrics};
use crate::{feeds::Planned, status::StatusWriter};

const METRICS_PERIOD: Duration = Duration::from_secs(1);
const RETRY_PERIOD: Duration = Duration::from_secs(1);

/// Receives the status that should be published, with the plan that it reports on.
pub(super) type LastStatus = watch::Receiver<(Arc<Planned>, CoresStatus)>;

/// Starts the metrics, the damping and the status writer as separate tasks, so that only the writer waits while the API
/// server is unreachable.
pub(super) fn start(
    state: watch::Receiver<State>,
    topology: Topology,
    writer: StatusWriter,
    component: &Component,
) -> LastStatus {
    let (teller, last_status) = watch::channel(Default::default());
    tokio::spawn(measure(state.clone(), topology.clone(), Metrics::new(component)));
    tokio::spawn(damp(state, topology, teller));
    tokio::spawn(write(last_status.clone(), writer));
    last_status
}

async fn measure(state: watch::Receiver<State>, topology: Topology, mut metrics: Metrics) {
    loop {
        metrics.update(&state.borrow(), &topology);
        tokio::time::sleep(METRICS_PERIOD).await;
    }
}

async fn damp(
    mut states: watch::Receiver<State>,
    topology: Topology,
    teller: watch::Sender<(Arc<Planned>, CoresStatus)>,
) {
    let start = Instant::now();
    let mut damper = Damper::default();
    while states.changed().await.is_ok() {
        let state = states.borrow_and_update();
        teller.send_if_modified(|(planned, last_status)| {
            let latest = status(&state, &topology, &last_status.conditions);
            let next = damper.observe(start.elapsed(), latest, state.planned.spec.cores.longest_report_delay());
            *planned = state.planned.clone();
            let is_new = next != last_status;
            last_status.clone_from(next);
            is_new
        });
    }
}

async fn write(mut last_status: LastStatus, mut writer: StatusWriter) {
    loop {
        let (planned, status) = last_status.borrow_and_update().clone();
        writer.write(&planned, NodePlanStatus { cores: Some(status), gpus: None }).await;
        if let Ok(Err(_)) = tokio::time::timeout(RETRY_PERIOD, last_status.changed()).await {
            return;
        }
    }
}

fn status(state: &State, topology: &Topology, previous: &[Condition]) -> CoresStatus {
    let plan = &state.planned.spec.cores;
    let partition = &state.report.partition;
    let obstacle = state.report.obstacle.as_ref();
    let surplus_cores = state.surplus_cores(topology);
    let lending = |holds, reason, message: &str| ConditionUpdate::new("Lending", holds, reason, message);
    let condition = match (obstacle, plan.mode) {
        (Some(obstacle), _) => lending(false, obstacle.reason(), &obstacle.to_string()),
        (None, Mode::Disabled) => {
            lending(false, "NoLender", "no training pod on this node has opted in, or Gleaner is disabled")
        }
        (None, Mode::Observe) => lending(false, "Observing", "the zones show what would be lent"),
        (None, Mode::Enforce) if surplus_cores == 0 && state.report.borrowers.iter().any(|it| it.confined) => {
            lending(true, "Gaps", "training keeps every core, and borrowers run only in its gaps")
        }
        (None, Mode::Enforce) if surplus_cores == 0 => lending(false, "NoSurplus", "training keeps every core"),
        (None, Mode::Enforce)
            if state.report.free_memory < DEFAULT_CAP && state.report.borrowers.iter().all(|it| !it.confined) =>
        {
            lending(
                false,
                "NoSpareMemory",
                "training's requests and page cache, and other pods, leave no memory to lend",
            )
        }
        (None, Mode::Enforce) => lending(true, "Surplus", "training leaves cores idle"),
    };
    let grants = plan.borrowers.iter().zip(&state.report.borrowers).map(|(planned, report)| GrantStatus {
        pod: planned.pod.clone(),
        cpus: report.grant.cpus().to_string(),
        dedicated_cores: topology.count_cores(report.grant.dedicated()) as i32,
        starved: report.starved,
        blocked_reason: report.blocked_reason.clone(),
    });
    CoresStatus {
        observed_generation: state.planned.generation,
        topology: TopologySummary {
            cores: topology.cores.len() as i32,
            cpus: topology.cpus().len() as i32,
            numa_nodes: topology.numa_nodes() as i32,
        },
        cgroups: state.cgroups.map(Into::into),
        surplus_cores: surplus_cores as i32,
        online_limit: (partition.online_limit < surplus_cores).then_some(partition.online_limit as i32),
        zones: Zones {
            training: partition.training.to_string(),
            online: partition.online.to_string(),
            offline: partition.offline.to_string(),
        },
        guard_level: (plan.mode == Mode::Enforce).then_some(state.report.restraint.level.into()),
        grants: grants.collect(),
        conditions: conditions(vec![condition], previous, state.planned.generation, Timestamp::now()),
    }
}
