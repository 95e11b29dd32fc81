//! Which GPUs a node has and a pod takes, whether a device plugin or DRA hands them out.

use gleaner_crds::{GpuType, GpusStatus, names};
use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};
use kube::ResourceExt;
use serde::Serialize;

use super::{Snapshot, claims::MIG_DEVICES, nodes, pods};

const GKE_SLICES_PER_CARD: &str = "cloud.google.com/gke-max-shared-clients-per-gpu";
const GKE_MIG_SIZE: &str = "cloud.google.com/gke-gpu-partition-size";

/// Describes the GPUs that a pod asks for.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GpuRequest {
    /// This is `nvidia.com/gpu` for whole GPUs, even claimed ones, and otherwise names a kind of slice.
    pub resource: String,
    /// The count is zero if the pod has only claims that are missing, or are not for NVIDIA's GPUs.
    pub count: u32,
    pub is_claim: bool,
}

impl GpuRequest {
    pub fn is_for_slices(&self) -> bool {
        self.resource != names::NVIDIA_GPU
    }
}

/// Returns the resource by which the pod asks a device plugin for GPUs, or for slices of them.
pub fn plugin_resource(spec: &PodSpec) -> Option<&str> {
    let resources = pods::long_running(spec).flat_map(|container| &container.resources);
    let asked = resources.flat_map(|it| it.limits.iter().chain(&it.requests).flatten()).map(|(name, _)| name.as_str());
    let is_gpu = |name: &&str| name.starts_with(names::NVIDIA_GPU) || name.starts_with("nvidia.com/mig-");
    asked.filter(is_gpu).filter(|name| pods::requested_by(spec, name) > 0.0).min()
}

pub fn has_claims(spec: &PodSpec) -> bool {
    spec.resource_claims.as_ref().is_some_and(|claims| !claims.is_empty())
}

/// Spells NVML's name for a GPU as NVIDIA's feature discovery does, so that a profile serves with it and without.
pub(super) fn product_label(name: &str) -> String {
    let kept: String = name.chars().filter(|it| it.is_ascii_alphanumeric() || "-_. ".contains(*it)).collect();
    kept.split_whitespace().collect::<Vec<_>>().join("-")
}

impl Snapshot {
    pub fn gpu_request(&self, namespace: Option<&str>, spec: &PodSpec) -> GpuRequest {
        let claimed = |resource| self.claims_of_spec(namespace, spec, resource);
        let of_claims = || [names::NVIDIA_GPU, MIG_DEVICES].into_iter().find(|resource| claimed(resource) > 0);
        let resource = plugin_resource(spec).or_else(of_claims).unwrap_or(names::NVIDIA_GPU);
        let count = (pods::requested_by(spec, resource) as u32).saturating_add(claimed(resource));
        GpuRequest { resource: resource.into(), count, is_claim: claimed(resource) > 0 }
    }

    /// Counts the devices of this resource that the pod holds, or waits for.
    pub fn gpus_held(&self, pod: &Pod, resource: &str) -> u32 {
        (pods::requested(pod, resource) as u32).saturating_add(self.claims_of_pod(pod, resource))
    }

    /// Counts the devices of this resource that the node offers now. A time-sliced card counts as one GPU.
    pub fn gpus_offered(&self, node: &Node, resource: &str) -> u32 {
        let of_plugin = nodes::allocatable(node, resource) as u32;
        let of_plugin = if resource == names::NVIDIA_GPU { self.cards_behind(node, of_plugin) } else { of_plugin };
        of_plugin.saturating_add(self.slices_of(node).map_or(0, |slices| slices.offered(resource)))
    }

    /// Returns true if the node hands out GPUs in the way that the request asks for them.
    pub fn hands_out(&self, node: &Node, request: &GpuRequest) -> bool {
        let has_dra = self.gpu_type(node).is_some_and(|it| it.dra);
        let has_plugin = !has_dra || nodes::allocatable(node, &request.resource) > 0.0;
        request.count > 0
            && if request.is_claim { has_dra } else { has_plugin || self.has_class_for_the_gpu_resource() }
    }

    pub fn gpu_product<'a>(&'a self, node: &'a Node) -> Option<&'a str> {
        label(node, names::NVIDIA_GPU_PRODUCT).or_else(|| Some(&self.gpu_type(node)?.product))
    }

    pub fn gpu_memory_bytes(&self, node: &Node) -> Option<f64> {
        let labelled = label(node, names::NVIDIA_GPU_MEMORY).and_then(|mib| mib.parse().ok());
        Some(labelled.or_else(|| self.gpu_type(node)?.memory_mib)? as f64 * f64::from(1 << 20))
    }

    /// Returns the type for the node's plan. The last one stands while the node is off or its driver is away.
    pub fn gpu_type_to_plan(&self, node: &Node) -> Option<GpuType> {
        let plan = self.plan(nodes::name(node));
        let has_plugin = nodes::allocatable(node, names::NVIDIA_GPU) > 0.0;
        let last =
            plan.and_then(|plan| plan.spec.gpu_type.clone()).map(|it| GpuType { dra: it.dra && !has_plugin, ..it });
        let reported = || {
            let report = plan?.gpus_status().filter(|_| label(node, names::NVIDIA_GPU_PRODUCT).is_none())?;
            Some(GpuType { dra: last.as_ref().is_some_and(|it| it.dra), ..reported_type(node, report)? })
        };
        self.slices_of(node).and_then(|slices| slices.gpu_type.clone()).or_else(reported).or(last)
    }

    fn gpu_type(&self, node: &Node) -> Option<&GpuType> {
        let of_slices = self.slices_of(node).and_then(|slices| slices.gpu_type.as_ref());
        of_slices.or_else(|| self.plan(nodes::name(node))?.spec.gpu_type.as_ref())
    }

    /// Returns the number of cards behind the device plugin's count, which has each time slice as a GPU.
    fn cards_behind(&self, node: &Node, count: u32) -> u32 {
        let product = label(node, names::NVIDIA_GPU_PRODUCT);
        // The suffix is absent if the slices have a resource of their own.
        let key = if product.is_some_and(|it| it.ends_with("-SHARED")) {
            "nvidia.com/gpu.replicas"
        } else {
            GKE_SLICES_PER_CARD
        };
        let slices_per_card = label(node, key).and_then(|it| it.parse().ok()).unwrap_or(1_u32).max(1);
        let counted = self.gpu_type(node).and_then(|it| it.cards).filter(|_| product.is_none());
        count.div_ceil(slices_per_card).min(counted.map_or(u32::MAX, i32::unsigned_abs))
    }
}

/// Where every GPU is under MIG, a pod gets a slice, which has neither the card's memory nor its speed.
fn reported_type(node: &Node, report: &GpusStatus) -> Option<GpuType> {
    let described = report.devices.iter().filter(|gpu| !gpu.product.is_empty()).min_by_key(|gpu| gpu.mig)?;
    let mig = described.mig.then_some(["MIG", label(node, GKE_MIG_SIZE).unwrap_or_default()].join(" "));
    Some(GpuType {
        product: product_label(&format!("{} {}", described.product, mig.unwrap_or_default())),
        memory_mib: described.memory_mib.filter(|_| !described.mig),
        cards: report.devices.iter().all(|gpu| !gpu.mig).then_some(report.devices.len() as i32),
        dra: false,
    })
}

fn label<'a>(node: &'a Node, key: &str) -> Option<&'a str> {
    node.labels().get(key).map(String::as_str)
}
