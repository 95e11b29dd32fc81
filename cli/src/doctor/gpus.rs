//! Which nodes have GPUs, and whether those can be planned and governed.

use gleaner_crds::{GpuType, GpusStatus, NodePlan, names};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::{Check, Facts, Finding};
use crate::objects::{condition, label};

/// These are the chart's default `gpus.nodeLabels`. An empty value stands for any value.
pub(super) const NODE_LABELS: [(&str, &str); 11] = [
    ("cloud.google.com/gke-accelerator", ""),
    ("eks.amazonaws.com/instance-gpu-manufacturer", "nvidia"),
    ("extensions.talos.dev/nvidia-container-toolkit-lts", ""),
    ("extensions.talos.dev/nvidia-container-toolkit-production", ""),
    ("feature.node.kubernetes.io/pci-0300_10de.present", "true"),
    ("feature.node.kubernetes.io/pci-0302_10de.present", "true"),
    ("feature.node.kubernetes.io/pci-10de.present", "true"),
    ("k8s.amazonaws.com/accelerator", ""),
    ("karpenter.k8s.aws/instance-gpu-manufacturer", "nvidia"),
    ("kubernetes.azure.com/accelerator", "nvidia"),
    ("nvidia.com/gpu.present", "true"),
];
/// NVIDIA's managers stop the pods that select this label, and wait until they have gone.
const CLIENT_LABEL: &str = "nvidia.com/gpu.deploy.client";

pub(super) fn has_gpus(facts: &Facts, node: &Node) -> bool {
    NODE_LABELS.iter().any(|(key, wanted)| label(node, key).is_some_and(|it| wanted.is_empty() || it == *wanted))
        || label(node, names::NVIDIA_GPU_PRODUCT).is_some()
        || planned_type(facts, node).is_some()
        || has_device_plugin(node)
}

pub(super) fn has_device_plugin(node: &Node) -> bool {
    offered(node).any(|resource| resource.starts_with("nvidia.com/"))
}

pub(super) fn planned_type<'a>(facts: &'a Facts, node: &Node) -> Option<&'a GpuType> {
    facts.plan(node)?.spec.gpu_type.as_ref()
}

fn offered(node: &Node) -> impl Iterator<Item = &String> {
    let allocatable = node.status.iter().flat_map(|status| status.allocatable.iter().flatten());
    allocatable.filter(|(_, amount)| amount.0 != "0").map(|(resource, _)| resource)
}

pub(super) fn of_node(facts: &Facts, node: &Node) -> impl Iterator<Item = Finding> {
    [Some(sharing(facts, node)), unknown_type(facts, node), released(facts, node), not_awaited(facts, node)]
        .into_iter()
        .flatten()
}

fn unknown_type(facts: &Facts, node: &Node) -> Option<Finding> {
    let is_known = label(node, names::NVIDIA_GPU_PRODUCT).is_some() || planned_type(facts, node).is_some();
    (facts.is_installed() && !is_known).then(|| {
        Check("GPU type").warn(
            "its GPUs' type is not known, so no profile applies there, and gpu.memory cannot be checked",
            "get its GPUs agent to report, or label it with nvidia.com/gpu.product and nvidia.com/gpu.memory",
        )
    })
}

fn sharing(facts: &Facts, node: &Node) -> Finding {
    let check = Check("MIG, sharing");
    let product = label(node, names::NVIDIA_GPU_PRODUCT).unwrap_or_default();
    let mut devices = facts.plan(node).and_then(NodePlan::gpus_status).into_iter().flat_map(|it| &it.devices);
    let has_mig = offered(node).any(|resource| resource.starts_with("nvidia.com/mig-"))
        || product.contains("-MIG-")
        || label(node, "cloud.google.com/gke-gpu-partition-size").is_some()
        || devices.any(|gpu| gpu.mig);
    let keys = ["nvidia.com/gpu.sharing-strategy", "cloud.google.com/gke-gpu-sharing-strategy"];
    let strategy = keys.into_iter().find_map(|key| label(node, key).filter(|strategy| *strategy != "none"));
    let is_sliced = product.ends_with("-SHARED") || offered(node).any(|resource| resource == "nvidia.com/gpu.shared");
    match strategy.or(is_sliced.then_some("time-slicing")) {
        _ if has_mig => check.warn("GPUs under MIG keep their default clocks", "give services whole GPUs; lending cores is not affected"),
        Some(way) => check.warn(
            format!("GPUs under {way} keep their default clocks, and a replica that asks for nvidia.com/gpu is planned a whole card"),
            "give services whole GPUs, or to share a card, turn on renameByDefault and ask for nvidia.com/gpu.shared",
        ),
        None => check.pass("GPUs are handed out whole"),
    }
}

fn released(facts: &Facts, node: &Node) -> Option<Finding> {
    let annotation = names::RELEASE_DRIVER_ANNOTATION;
    let fix = if node.annotations().contains_key(annotation) {
        format!("when the reset is done, remove the node's annotation {annotation}")
    } else {
        "wait for NVIDIA's MIG manager or driver upgrade; if that is stuck, see its log".into()
    };
    let message = "its agent has been told to let go of the driver, so no clock is governed";
    facts.plan(node)?.spec.releases_driver.then(|| Check("GPU resets").warn(message, fix))
}

fn not_awaited(facts: &Facts, node: &Node) -> Option<Finding> {
    label(node, CLIENT_LABEL)?;
    let agent = facts.agent_on(&node.name_any(), names::GPUS_AGENT)?.spec.as_ref()?;
    agent.node_selector.as_ref().is_none_or(|selector| !selector.contains_key(CLIENT_LABEL)).then(|| {
        Check("GPU resets").warn(
            "NVIDIA's managers do not wait for the agent to let go of the driver, so a change of MIG may fail",
            format!("add {CLIENT_LABEL}: \"true\" to the chart's gpus.nodeSelector"),
        )
    })
}

pub(super) fn nvml(status: &GpusStatus) -> Vec<Finding> {
    let check = Check("NVML");
    if let Some(absent) = condition(&status.conditions, "NvmlAvailable").filter(|it| it.status != "True") {
        return vec![match absent.reason.as_str() {
            "NvmlUnavailable" => check.fail(&absent.message, "add the driver's root to the chart's gpus.driverRoots"),
            _ => check.unknown(&absent.message),
        }];
    }
    let faults = status.devices.iter().filter_map(|gpu| {
        let fix = match gpu.reason.as_str() {
            "NoPermission" | "LockRefused" => {
                "let the GPUs agent run privileged; some clouds and vGPUs allow no lock at all"
            }
            "NotSupported" => "this GPU cannot lock its clock, so leave its node out of the chart's gpus.nodeSelector",
            "GpuLost" | "NvmlHung" => "look for Xid errors in the node's kernel log",
            _ => return None,
        };
        Some(check.fail(format!("{} ({}): {}", gpu.product, gpu.reason, gpu.message), fix))
    });
    let faults: Vec<_> = faults.collect();
    match status.devices.iter().any(|gpu| gpu.reason == "Governed") {
        _ if !faults.is_empty() => faults,
        true => vec![check.pass("it answers, and has refused no lock")],
        false => vec![check.pass("it answers; the right to lock a clock shows only at the first lock")],
    }
}
