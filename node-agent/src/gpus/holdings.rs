//! Which GPUs a pod holds. Each device plugin has its own names for them, and so has DRA.

use std::collections::BTreeSet;

use gleaner_crds::{ClaimedGpu, names};
use gleaner_kubelet::pod_resources::PodResources;
use gleaner_node::gpus::GpuTotals;

/// NVIDIA's device plugin can offer the slices of a GPU under this name.
const SHARED_GPU: &str = "nvidia.com/gpu.shared";

/// Holds what it takes to turn the kubelet's names for GPUs into UUIDs.
#[derive(Clone, Copy)]
pub struct Directory<'a> {
    pub claimed: &'a [ClaimedGpu],
    pub totals: &'a GpuTotals,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holding<'a> {
    /// The pod has the GPU with this UUID.
    Whole(&'a str),
    /// The pod has a slice of the GPU with this UUID.
    Slice(&'a str),
    /// The pod has a MIG device, or a GPU that NVML does not list.
    Unknown,
}

impl<'a> Holding<'a> {
    pub fn uuid(&self) -> Option<&'a str> {
        match self {
            Self::Whole(uuid) | Self::Slice(uuid) => Some(uuid),
            Self::Unknown => None,
        }
    }

    pub fn whole(&self) -> Option<&'a str> {
        self.uuid().filter(|_| matches!(self, Self::Whole(_)))
    }
}

impl<'a> Directory<'a> {
    pub fn holdings(self, pod: &'a PodResources) -> BTreeSet<Holding<'a>> {
        let of_plugins = [names::NVIDIA_GPU, SHARED_GPU].into_iter().flat_map(|resource| pod.device_ids(resource));
        let of_claims = claimed_by(pod, self.claimed).map(|gpu| gpu.uuid.as_str());
        of_plugins.chain(of_claims).map(|id| self.identify(id)).collect()
    }

    /// NVIDIA's IDs are `GPU-…`, with `::N` after a slice. GKE's are `nvidiaMINOR`, with `/vgpuN` or `/giN` after one.
    fn identify(self, id: &'a str) -> Holding<'a> {
        let name = id.split([':', '/']).next().unwrap_or(id);
        let by_minor = || self.totals.uuid_of_minor(name.strip_prefix("nvidia")?.parse().ok()?);
        match name.starts_with("GPU-").then_some(name).or_else(by_minor) {
            Some(uuid) if name == id => Holding::Whole(uuid),
            Some(uuid) => Holding::Slice(uuid),
            None => Holding::Unknown,
        }
    }
}

/// Returns those of the plan's claimed GPUs that the kubelet has prepared for this pod.
pub fn claimed_by<'a>(pod: &'a PodResources, claimed: &'a [ClaimedGpu]) -> impl Iterator<Item = &'a ClaimedGpu> {
    claimed.iter().filter(|gpu| {
        gpu.namespace == pod.namespace && pod.has_claimed(&gpu.claim, names::NVIDIA_DRA_DRIVER, &gpu.device)
    })
}
