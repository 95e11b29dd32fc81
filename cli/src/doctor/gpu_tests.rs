//! The checks of GPU nodes and of claims.

use std::collections::BTreeMap;

use gleaner_crds::{names, yaml};
use kube::ResourceExt;

use super::{
    Facts,
    gpus::NODE_LABELS,
    tests::{NONE, complaints, custom, gpu_service, printed},
};
use crate::objects::parse;

fn label_only(facts: &mut Facts, key: &str, value: &str) {
    *facts.nodes[0].labels_mut() = [(key.into(), value.into())].into();
}

#[test]
fn the_labels_of_gpu_nodes_are_the_charts() {
    let values: serde_json::Value = yaml::from_str(include_str!("../../../charts/gleaner/values.yaml")).unwrap();
    assert_eq!(values["gpus"]["nodeLabels"], serde_json::json!(BTreeMap::from(NODE_LABELS)));
}

#[test]
fn a_clouds_node_needs_an_agent_and_a_type_but_no_feature_discovery() {
    let on_gke = |facts: &mut Facts| label_only(facts, "cloud.google.com/gke-accelerator", "nvidia-l4");
    assert_eq!(complaints(on_gke), ["Warning GPU type n"]);
    let typed = |facts: &mut Facts| facts.plans[0].spec.gpu_type = Some(yaml::from_str("{product: L4}").unwrap());
    assert_eq!(
        complaints(|it| {
            on_gke(it);
            typed(it);
        }),
        NONE
    );
    assert_eq!(complaints(|it| label_only(it, "kubernetes.azure.com/accelerator", "amd")), NONE);
    let without_agent = printed(|facts| {
        label_only(facts, "pool", "any");
        typed(facts);
        facts.pods.pop();
    });
    assert!(without_agent.contains("n: it has no gpus agent") && without_agent.contains("gpus.nodeLabels"));
}

#[test]
fn gke_needs_a_quota_for_critical_pods() {
    let with = |version: &str, priority: &str, covered: &str| {
        let scope = format!("{{scopeName: PriorityClass, operator: In, values: [{covered}]}}");
        let quota =
            format!("{{metadata: {{namespace: system}}, spec: {{scopeSelector: {{matchExpressions: [{scope}]}}}}}}");
        complaints(|facts| {
            facts.git_version = version.into();
            facts.pods[1].spec.as_mut().unwrap().priority_class_name = Some(priority.into());
            facts.quotas = vec![parse(&quota)];
        })
    };
    let critical = "system-node-critical";
    assert_eq!(with("v1.34.1-gke.1", critical, "other"), ["Warning GKE system"]);
    assert_eq!(with("v1.34.1-gke.1", critical, critical), NONE);
    assert_eq!(with("v1.34.1-gke.1", "high", "other"), NONE);
    assert_eq!(with("v1.34.1", critical, "other"), NONE);
}

#[test]
fn shared_gpus_and_a_released_driver_are_named() {
    let with = |key: &str, value: &str| complaints(|it| _ = it.nodes[0].labels_mut().insert(key.into(), value.into()));
    assert_eq!(with(names::NVIDIA_GPU_PRODUCT, "L4-SHARED"), ["Warning MIG, sharing n"]);
    assert_eq!(with("cloud.google.com/gke-gpu-sharing-strategy", "time-sharing"), ["Warning MIG, sharing n"]);
    assert_eq!(with("nvidia.com/gpu.sharing-strategy", "none"), NONE);
    assert_eq!(complaints(|it| it.plans[0].spec.releases_driver = true), ["Warning GPU resets n"]);

    let client = "nvidia.com/gpu.deploy.client";
    assert_eq!(with(client, "true"), ["Warning GPU resets n"]);
    let awaited = complaints(|facts| {
        facts.nodes[0].labels_mut().insert(client.into(), "true".into());
        facts.pods[2].spec.as_mut().unwrap().node_selector = Some([(client.into(), "true".into())].into());
    });
    assert_eq!(awaited, NONE);
}

#[test]
fn claims_need_the_api_and_a_template_that_is_known() {
    let with = |source: &str, planned: &str, lacks_dra_api: bool| {
        complaints(|facts| {
            facts.services = vec![gpu_service(&format!("resourceClaims: [{{name: g, {source}: one}}]"), planned)];
            facts.lacks_dra_api = lacks_dra_api;
        })
    };
    assert_eq!(with("resourceClaimTemplateName", "Planned=True/LeastPower", false), NONE);
    assert_eq!(with("resourceClaimTemplateName", "Planned=False/UnknownClaims", false), ["Failure DRA a/s"]);
    assert_eq!(with("resourceClaimTemplateName", "Planned=False/UnknownClaims", true), ["Warning DRA a/s"]);
    assert_eq!(with("resourceClaimName", "Planned=True/LeastPower", false), ["Warning DRA a/s"]);
}

#[test]
fn a_claim_beside_a_device_plugins_gpu_is_left_alone() {
    let mut service = gpu_service("resourceClaims: [{name: nic, resourceClaimName: one}]", "Planned=True/LeastPower");
    let pod = service.spec.gpu.as_mut().and_then(|gpu| gpu.template.as_mut()?.spec.as_mut()).unwrap();
    pod.containers = yaml::from_str("[{name: c, resources: {limits: {nvidia.com/gpu: '1'}}}]").unwrap();
    assert_eq!(complaints(|it| (it.services, it.lacks_dra_api) = (vec![service], true)), NONE);
}

#[test]
fn where_all_gpus_are_dras_a_template_needs_a_claim_or_a_class_for_the_resource() {
    let with = |dra: bool, class: &str| {
        complaints(|facts| {
            facts.services = vec![gpu_service("", "Planned=False/Short")];
            facts.plans[0].spec.gpu_type = Some(yaml::from_str(&format!("{{product: L4, dra: {dra}}}")).unwrap());
            facts.device_classes = vec![custom(&format!("{{metadata: {{}}, spec: {{{class}}}}}"))];
        })
    };
    assert_eq!(with(true, ""), ["Failure DRA a/s"]);
    assert_eq!([with(true, "extendedResourceName: nvidia.com/gpu"), with(false, "")], [NONE; 2]);
}
