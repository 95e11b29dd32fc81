//! Routers and reserved replicas need no GPU, and must not be what keeps a GPU node running.

use k8s_openapi::api::core::v1::{
    Node, NodeSelectorRequirement, NodeSelectorTerm, Pod, PodSpec, PreferredSchedulingTerm,
};
use kube::ResourceExt;

use super::{Context, Role};
use crate::{
    cluster::{
        PowerRecord, Snapshot,
        draining::{DrainClass, FREE_TO_DISRUPT, SAFE_TO_EVICT, drain_class},
        nodes, pods,
    },
    workload::Template,
    writer::Writer,
};

/// A GPU node has one of these, from NVIDIA's GPU operator, GKE, Karpenter on AWS, EKS Auto Mode or AKS.
const GPU_LABELS: [&str; 5] = [
    "nvidia.com/gpu.present",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
    "kubernetes.azure.com/accelerator",
];

/// Makes the pod prefer nodes with no GPUs, and drops those of its selectors that were meant for GPU replicas.
pub(super) fn avoid_gpu_nodes(template: &mut Template) {
    if let Some(selector) = &mut template.spec.node_selector {
        selector.retain(|key, _| !key.starts_with("nvidia.com/") && !GPU_LABELS.contains(&key.as_str()));
    }
    prefer_nodes_without_gpus(template);
}

pub(super) fn prefer_nodes_without_gpus(template: &mut Template) {
    let lacks = |key: &str| NodeSelectorRequirement { key: key.into(), operator: "DoesNotExist".into(), values: None };
    let preference = NodeSelectorTerm { match_expressions: Some(GPU_LABELS.map(lacks).into()), match_fields: None };
    let affinity = template.spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    let preferences = affinity.preferred_during_scheduling_ignored_during_execution.get_or_insert_default();
    preferences.push(PreferredSchedulingTerm { preference, weight: 100 });
}

/// Tells the autoscalers that they may move those pods that have a GPU node to themselves, and somewhere else to go.
/// The marks cannot be in the template: Karpenter would then remove any node that has only routers, add one for them,
/// and remove that too. A failure is only logged, since the rest of the service must not wait for it.
pub(super) async fn reconcile(writer: &Writer, context: &Context<'_>) {
    for (pod, key, value) in changes(context) {
        if let Err(error) = writer.annotate(pod, key, value).await {
            tracing::warn!(%error, "cannot annotate {}", pod.name_any());
        }
    }
}

fn changes<'a>(context: &Context<'a>) -> Vec<(&'a Pod, &'static str, Option<&'static str>)> {
    let Context { snapshot, service, .. } = *context;
    let mut router = Template::default();
    router.apply_placement(&service.spec.pod);
    avoid_gpu_nodes(&mut router);
    // The cluster autoscaler moves a Deployment's pods without being told.
    let routers = context.routers().map(|pod| (pod, &router, &[FREE_TO_DISRUPT][..]));
    let reserved = context.replicas().filter(|pod| Role::of(pod) == Some(Role::Reserved)).filter_map(|pod| {
        Some((pod, &context.revision(Role::Reserved)?.template, &[FREE_TO_DISRUPT, SAFE_TO_EVICT][..]))
    });
    let mut changes = Vec::new();
    for (pod, template, marks) in routers.chain(reserved).filter(|(pod, ..)| !pods::is_terminating(pod)) {
        let may_move = snapshot.node_of(pod).is_some_and(|node| is_idle_gpu_node(snapshot, node))
            && snapshot.all.nodes.iter().any(|node| could_take(snapshot, node, pod, &template.spec));
        for &(key, value) in marks {
            let is_users_own = template.metadata.annotations.as_ref().is_some_and(|it| it.contains_key(key));
            if !is_users_own && may_move != pod.annotations().get(key).is_some_and(|it| it == value) {
                changes.push((pod, key, may_move.then_some(value)));
            }
        }
    }
    changes
}

fn is_idle_gpu_node(snapshot: &Snapshot, node: &Node) -> bool {
    let could_leave = |pod: &Pod| {
        snapshot.is_router(pod)
            || snapshot.replica_role(pod) == Some(Role::Reserved)
            || drain_class(snapshot, pod) != DrainClass::Work
    };
    snapshot.pods_for(node).all(could_leave) && PowerRecord::of(node).gpus_of(snapshot, node) > 0
}

fn could_take(snapshot: &Snapshot, node: &Node, pod: &Pod, spec: &PodSpec) -> bool {
    let has_room = |resource| {
        let held: f64 = snapshot.pods_for(node).map(|other| pods::requested(other, resource)).sum();
        held + pods::requested(pod, resource) <= nodes::allocatable(node, resource)
    };
    nodes::admits(node, spec) && !is_idle_gpu_node(snapshot, node) && has_room("cpu") && has_room("memory")
}
