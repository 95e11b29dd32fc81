use super::*;
use crate::{online::energy::Planner, workload::Defaults};

/// An adopted service, and a node of two GPUs beside one of four that has no agent. A trainer holds one GPU of each.
const CLUSTER: &str = "{kind: GleanerConfig, metadata: {name: default}, spec: {energy: {hostWatts: 100}, powerBudget: {watts: LIMIT}}}
---
{kind: Node, metadata: {name: m, labels: {nvidia.com/gpu.product: A}}, status: {allocatable: {nvidia.com/gpu: 4}}}
---
{kind: Node, metadata: {name: n, labels: {nvidia.com/gpu.product: A}}, status: {allocatable: {nvidia.com/gpu: 2}}}
---
{kind: Pod, metadata: {name: trainer, namespace: a}, spec: {nodeName: m, containers: [{name: c, resources: {limits: {nvidia.com/gpu: 1}}}]}}
---
{kind: Pod, metadata: {name: agent, namespace: gleaner-system, labels: {app.kubernetes.io/component: agent-gpus}}, spec: {nodeName: n, containers: []}}
---
{kind: OnlineInference, metadata: {name: s, namespace: a}, spec: {mode: Enforce, slo: [{target: 1s}], gpu: {server: VLLM, selector: {}}}}";

/// Runs passes, each of which sees the status of the one before.
#[derive(Default)]
struct Passes {
    planner: Planner,
    status: GleanerConfigStatus,
    elapsed: Duration,
}

impl Passes {
    /// Returns the status after one more pass, in which the trainer's GPU and the server's draw these watts.
    async fn after(&mut self, seconds: u64, cluster: &str, [trainer, server]: [f64; 2]) -> &GleanerConfigStatus {
        let mut snapshot = Snapshot::from_yaml(cluster);
        self.elapsed += Duration::from_secs(seconds);
        snapshot.advance(self.elapsed);
        Arc::make_mut(&mut snapshot.all.configs[0]).status = Some(self.status.clone());
        let gpus = vec![
            GpuPower { uuid: "0".into(), watts: trainer, holder: None },
            GpuPower { uuid: "1".into(), watts: server, holder: Some(("a".into(), "s".into())) },
        ];
        self.planner.budget.readings = Some(Arc::new(Answers::new([("agent", gpus)])));
        let service = &snapshot.all.services[0];
        let context = Context {
            snapshot: &snapshot,
            defaults: &Defaults::example(),
            service,
            revisions: &Default::default(),
            loads: None,
        };
        self.planner.assign(&snapshot, &[context]).await;
        self.status = self.planner.budget.status.take().unwrap();
        &self.status
    }
}

fn under(limit: u32) -> String {
    CLUSTER.replace("LIMIT", &limit.to_string())
}

/// Leaves only the node whose GPUs are measured.
fn measured_under(limit: u32) -> String {
    under(limit).replace("nvidia.com/gpu: 4", "cpu: 1").replace("hostWatts: 100", "hostWatts: 0")
}

#[tokio::test]
async fn a_gpu_with_no_reading_counts_like_the_busiest_if_it_is_held_and_otherwise_like_the_idlest() {
    let mut passes = Passes::default();
    let status = passes.after(1, &under(9000), [600.0, 50.0]).await;
    let limit = &status.power_limits[0];
    assert_eq!([limit.measured_watts, limit.fixed_watts, limit.drawn_watts], [650, 200 + 1200 + 150, 1600]);
    assert_eq!((limit.unmeasured_gpus, status.conditions[1].reason.as_str()), (4, "GpusUnmeasured"));
}

#[tokio::test]
async fn a_pause_in_training_frees_no_watts_until_it_has_lasted_a_minute() {
    let mut passes = Passes::default();
    let mut fixed = Vec::new();
    for (seconds, trainer) in [(1, 600.0), (30, 80.0), (31, 80.0)] {
        fixed.push(passes.after(seconds, &measured_under(9000), [trainer, 50.0]).await.power_limits[0].fixed_watts);
    }
    assert_eq!(fixed, [600, 600, 80]);
}

#[tokio::test]
async fn an_adopted_servers_clocks_stay_capped_until_there_is_room_for_what_it_drew() {
    let mut passes = Passes::default();
    let mut capped = Vec::new();
    for (seconds, limit, server) in
        [(1, 1001, 400.0), (1, 950, 400.0), (1, 950, 400.0), (60, 950, 220.0), (1, 1050, 220.0)]
    {
        capped.push(
            passes
                .after(seconds, &measured_under(limit), [600.0, server])
                .await
                .held_back
                .iter()
                .any(|it| it.clocks_capped),
        );
    }
    assert_eq!(capped, [false, true, true, true, false]);
}

#[tokio::test]
async fn a_service_that_is_only_observed_never_yields() {
    let mut passes = Passes::default();
    let status = passes.after(1, &measured_under(950).replace("mode: Enforce", "mode: Observe"), [600.0, 400.0]).await;
    assert_eq!((status.held_back.len(), status.conditions[0].reason.as_str()), (0, "TrainingOverLimit"));
}

#[tokio::test]
async fn a_disabled_budget_leaves_no_status() {
    let mut passes = Passes::default();
    assert_eq!(passes.after(1, &under(1), [600.0, 400.0]).await.held_back.len(), 1);
    let disabled = under(1).replace("{watts:", "{mode: Disabled, watts:");
    assert_eq!(*passes.after(1, &disabled, [600.0, 400.0]).await, GleanerConfigStatus::default());
}

#[tokio::test]
async fn cpu_replicas_leave_a_full_group_only_for_lenders_that_their_own_service_may_use() {
    let config = "{kind: GleanerConfig, metadata: {name: default}, spec: {energy: {coreWatts: 5},
        powerBudget: {groups: [{name: g, watts: 1, nodeSelector: {matchLabels: {rack: east}}}]}}}";
    let lender = |name: &str| {
        format!(
            "{{kind: Node, metadata: {{name: {name}, labels: {{rack: {name}}}}}}}\n---
             {{kind: NodePlan, metadata: {{name: {name}}}, spec: {{cores: {{mode: Enforce}}}}, status: {{cores: {{surplusCores: 4}}}}}}"
        )
    };
    let service = |name: &str, selector: &str| {
        format!(
            "{{kind: OnlineInference, metadata: {{name: {name}, namespace: a}}, status: {{wantedReplicas: 1, wantedCores: 2}},
              spec: {{slo: [{{target: 1s}}], model: {{uri: 'hf://a/b'}}, cpu: {{coresPerReplica: {{min: 2}}}},
                pod: {{nodeSelector: {{{selector}}}}}}}}}"
        )
    };
    let documents =
        [config.to_owned(), lender("east"), lender("west"), service("free", ""), service("tied", "rack: east")];
    let snapshot = &Snapshot::from_yaml(&documents.join("\n---\n"));
    let (defaults, revisions) = (&Defaults::example(), [Default::default(), Default::default()]);
    let services = snapshot.all.services.iter().zip(&revisions);
    let contexts = services.map(|(service, revisions)| Context { snapshot, defaults, service, revisions, loads: None });
    let mut planner = Planner::default();
    planner.budget.readings = Some(Arc::new(Answers::new([("agent", Vec::new())])));
    planner.assign(snapshot, &Vec::from_iter(contexts)).await;
    let allowed = |name: &str| {
        let allowance = &planner.cpu_allowances[&Some(name.to_owned())];
        (allowance.replicas, ["east", "west"].map(|node| allowance.nodes.contains(node)))
    };
    assert_eq!([allowed("free"), allowed("tied")], [(1, [false, true]), (0, [false, false])]);
}
