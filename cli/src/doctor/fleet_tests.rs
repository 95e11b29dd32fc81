//! The checks of node power, autoscalers, the node selector and the power budget.

use gleaner_crds::{GleanerConfig, NodePower, names};
use kube::ResourceExt;

use super::{
    Facts,
    tests::{NONE, complaints, conditions, custom, gpu_service, printed},
};
use crate::objects::parse;

fn config(spec: &str) -> Option<GleanerConfig> {
    Some(parse(&format!("{{metadata: {{name: default}}, spec: {{{spec}}}}}")))
}

fn power(facts: &mut Facts, node: &str, annotation: (&str, &str)) {
    facts.config =
        config(&format!("nodePower: {{secretName: bmc, nodes: [{{name: {node}, redfish: 'https://bmc.example'}}]}}"));
    facts.nodes[0].annotations_mut().insert(annotation.0.into(), annotation.1.into());
}

#[test]
fn each_recorded_trouble_of_a_powered_node_has_its_own_fix() {
    for (record, wanted) in [
        (r#"{"error": "it is the machine 1, and this node is 2"}"#, "set its uuid"),
        (r#"{"error": "it has no UUID of its own"}"#, "set its uuid"),
        (r#"{"error": "invalid peer certificate"}"#, "certificateSha256"),
        (r#"{"error": "401", "refusedLogins": {"count": 2}}"#, "correct the Secret bmc"),
        (r#"{"phase": "Failed", "commands": 3}"#, "has stopped trying"),
        (r#"{"phase": "Failed", "commands": 0}"#, "on or off within bootTimeout"),
    ] {
        let change = |facts: &mut Facts| power(facts, "n", (names::POWER_ANNOTATION, record));
        assert_eq!(complaints(change), ["Failure Node power n"]);
        assert!(printed(change).contains(wanted), "{record}");
    }
    assert_eq!(complaints(|it| power(it, "n", (NodePower::HANDS_OFF_ANNOTATION, "yes"))), ["Warning Node power n"]);
    assert_eq!(complaints(|it| power(it, "typo", ("any", ""))), ["Warning Node power typo"]);
    let without_secret = complaints(|facts| {
        power(facts, "n", ("any", ""));
        facts.missing_secrets.insert("bmc".into());
    });
    assert_eq!(without_secret, ["Failure Node power n"]);
}

#[test]
fn the_agents_of_a_node_that_is_off_need_not_be_ready() {
    let in_phase = |phase: &str| {
        complaints(|facts| {
            power(facts, "n", (names::POWER_ANNOTATION, &format!(r#"{{"phase": "{phase}"}}"#)));
            facts.pods[2].status = None;
        })
    };
    assert_eq!([in_phase("Off"), in_phase("On")], [vec![], vec!["Failure Agents n"]]);
}

#[test]
fn an_autoscaler_must_not_manage_a_powered_node() {
    let of_karpenter = complaints(|facts| {
        power(facts, "n", ("any", ""));
        facts.nodes[0].labels_mut().insert("karpenter.sh/nodepool".into(), "gpus".into());
    });
    assert_eq!(of_karpenter, ["Failure Autoscalers n"]);
    let kept = |value| {
        complaints(|facts| {
            power(facts, "n", ("cluster-autoscaler.kubernetes.io/scale-down-disabled", value));
            facts
                .pods
                .push(parse("{metadata: {}, spec: {containers: [{name: c, image: example/cluster-autoscaler}]}}"));
        })
    };
    assert_eq!([kept("true"), kept("false")], [vec![], vec!["Warning Autoscalers n"]]);
}

#[test]
fn karpenter_needs_a_pool_inside_the_selector_and_a_pod_that_names_no_host() {
    let with = |template: &str, selector: &str| {
        complaints(|facts| {
            facts.config = config("nodeSelector: {matchLabels: {pool: pilot, kubernetes.io/os: linux}}");
            facts.nodes[0].labels_mut().extend(
                [("pool", "pilot"), ("kubernetes.io/os", "linux")].map(|(key, value)| (key.into(), value.into())),
            );
            facts.karpenter_pools = vec![custom(&format!("{{metadata: {{}}, spec: {{template: {{{template}}}}}}}"))];
            facts.services = vec![gpu_service(&format!("nodeSelector: {{{selector}}}"), "Planned=False/Short")];
        })
    };
    let labelled = "metadata: {labels: {pool: pilot}}";
    assert_eq!(with(labelled, ""), NONE);
    assert_eq!(with("spec: {requirements: [{key: pool, operator: In, values: [a, pilot]}]}", ""), NONE);
    assert_eq!([with("", ""), with("metadata: {labels: {pool: other}}", "")], [["Warning Autoscalers"]; 2]);
    assert_eq!(with(labelled, "kubernetes.io/hostname: n"), ["Warning Autoscalers a/s"]);
}

#[test]
fn the_selector_is_named_where_it_leaves_out_trainers_or_every_gpu() {
    let with = |product: &str| {
        complaints(|facts| {
            facts.config = config(&format!("nodeSelector: {{matchLabels: {{nvidia.com/gpu.product: {product}}}}}"));
            facts.training_jobs = vec![parse("{metadata: {namespace: a}, spec: {selector: {matchLabels: {job: j}}}}")];
            facts.pods.push(parse("{metadata: {namespace: a, labels: {job: j}}, spec: {nodeName: n, containers: []}}"));
        })
    };
    assert_eq!([with("A100"), with("L4")], [vec![], vec!["Warning nodeSelector n", "Warning nodeSelector"]]);
}

#[test]
fn a_budget_needs_the_operator_to_reach_the_gpus_agents() {
    let with = |spec: &str| {
        let selector = "{matchLabels: {app.kubernetes.io/component: agent-gpus}}";
        let policy =
            format!("{{metadata: {{namespace: system}}, spec: {{podSelector: {selector}, policyTypes: [Ingress]}}}}");
        complaints(|it| (it.config, it.network_policies) = (config(spec), Some(vec![parse(&policy)])))
    };
    assert_eq!([with(""), with("powerBudget: {watts: 1000}")], [vec![], vec!["Failure Network system"]]);
}

#[test]
fn an_exceeded_budget_fails_unless_it_is_only_observed() {
    let with = |condition: &str, enforced: bool| {
        let status = format!("{{enforced: {enforced}, conditions: {}}}", conditions(condition));
        complaints(|it| it.config = Some(parse(&format!("{{metadata: {{}}, spec: {{}}, status: {status}}}"))))
    };
    assert_eq!(with("WithinPowerBudget=True/HoldingBack", true), NONE);
    assert_eq!(with("WithinPowerBudget=False/OverLimit", true), ["Failure Power budget"]);
    assert_eq!(with("WithinPowerBudget=False/OverLimit", false), ["Warning Power budget"]);
    assert_eq!(with("WithinPowerBudget=False/TrainingOverLimit", true), ["Failure Power budget"]);
    assert_eq!(with("PowerMeasured=False/Any", true), ["Warning Power budget"]);
}
