//! What `GleanerConfig`'s `nodeSelector` leaves out.

use gleaner_crds::{TrainingJob, names, selects};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use super::{Check, Facts, Finding, gpus};
use crate::objects::{label, node_of};

const CHECK: Check = Check("nodeSelector");
const FIX: &str = "if that is not meant, label the nodes, or widen GleanerConfig's nodeSelector";

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    let Some(selector) = facts.config.as_ref().and_then(|it| it.spec.node_selector.as_ref()) else { return Vec::new() };
    let is_outside = |node: &Node| !selects(selector, node.labels());
    let trainers = facts.pods.iter().filter(|pod| is_trainer(facts, pod));
    let left_out = trainers.filter_map(|pod| facts.node(node_of(pod)?)).filter(|node| is_outside(node));
    let message = "it is outside the selector, so its trainers lend nothing";
    let mut findings = Vec::from_iter(left_out.map(|node| CHECK.warn(message, FIX).about(node.name_any())));
    let mut gpu_nodes = facts.nodes.iter().filter(|node| gpus::has_gpus(facts, node)).peekable();
    if gpu_nodes.peek().is_some() && gpu_nodes.all(is_outside) {
        findings.push(CHECK.warn("it matches no GPU node, so no GPU replica starts and no clock is governed", FIX));
    }
    findings
}

fn is_trainer(facts: &Facts, pod: &Pod) -> bool {
    let is_its_job = |job: &TrainingJob| {
        job.metadata.namespace == pod.metadata.namespace
            && match &job.spec.selector {
                Some(selector) => selects(selector, pod.labels()),
                None => label(pod, names::TRAINING_JOB_LABEL) == job.metadata.name.as_deref(),
            }
    };
    facts.is_judged(pod.metadata.namespace.as_deref().unwrap_or_default()) && facts.training_jobs.iter().any(is_its_job)
}
