//! The GPUs that NVIDIA's DRA driver offers, and the claims on them.

use std::{collections::HashMap, sync::Arc};

use gleaner_crds::{ClaimedGpu, GpuType, names, quantity_value};
use k8s_openapi::api::core::v1::{Container, Node, Pod, PodResourceClaim, PodSpec};
use kube::ResourceExt;

use super::{
    Snapshot,
    dra::{Allocated, ClaimSpec, Device, DeviceClass, ExactRequest, ResourceClaim, ResourceSlice},
    gpus::product_label,
    nodes,
    snapshot::named,
};

/// Claimed MIG devices are counted as this resource, and whole GPUs as `nvidia.com/gpu`.
pub(super) const MIG_DEVICES: &str = "mig.nvidia.com";

/// Holds one node's current slices.
#[derive(Default)]
pub(super) struct NodeSlices {
    slices: Vec<Arc<ResourceSlice>>,
    pub gpu_type: Option<GpuType>,
}

impl NodeSlices {
    pub fn by_node(slices: &[Arc<ResourceSlice>]) -> HashMap<String, Self> {
        let mut nodes = HashMap::<_, Self>::new();
        for slice in slices {
            slice.spec.node_name.iter().for_each(|it| nodes.entry(it.clone()).or_default().slices.push(slice.clone()));
        }
        for node in nodes.values_mut() {
            let newest = node.slices.iter().map(|slice| slice.spec.pool.generation).max();
            node.slices.retain(|slice| Some(slice.spec.pool.generation) == newest);
            let described = node.devices().min_by_key(|device| device.resource() != Some(names::NVIDIA_GPU));
            node.gpu_type = described.and_then(Device::gpu_type);
        }
        nodes
    }

    fn devices(&self) -> impl Iterator<Item = &Device> {
        self.slices.iter().flat_map(|slice| &slice.spec.devices)
    }

    /// Counts the devices that can be allocated. The driver taints one that has failed.
    pub fn offered(&self, resource: &str) -> u32 {
        let is_usable = |device: &&Device| device.taints.iter().all(|taint| taint.effect == "None");
        self.devices().filter(|device| device.resource() == Some(resource)).filter(is_usable).count() as u32
    }
}

impl Device {
    /// A `vfio` device has none, since it is a second name for a GPU.
    fn resource(&self) -> Option<&'static str> {
        match self.attributes.r#type.string.as_deref()? {
            "gpu" => Some(names::NVIDIA_GPU),
            "mig" => Some(MIG_DEVICES),
            _ => None,
        }
    }

    fn gpu_type(&self) -> Option<GpuType> {
        let bytes = self.capacity.memory.as_ref().and_then(|memory| quantity_value(&memory.value));
        Some(GpuType {
            product: product_label(self.attributes.product_name.string.as_ref()?),
            memory_mib: bytes.map(|bytes| bytes as i64 >> 20),
            cards: None,
            dra: true,
        })
    }
}

impl DeviceClass {
    /// Returns the resource that the class's devices count as. Its selectors are searched, and not evaluated.
    fn resource(&self) -> Option<&'static str> {
        let expressions = || self.spec.selectors.iter().flat_map(|selector| &selector.cel);
        let mentions = |word| expressions().any(|cel| cel.expression.split(['\'', '"']).any(|quoted| quoted == word));
        mentions(names::NVIDIA_DRA_DRIVER).then(|| if mentions("mig") { MIG_DEVICES } else { names::NVIDIA_GPU })
    }
}

impl ClaimSpec {
    /// Of a list of alternatives, the first is what the claim asks for.
    fn requests(&self) -> impl Iterator<Item = &ExactRequest> {
        let requests = self.devices.requests.iter();
        requests.filter_map(|it| it.exactly.as_ref().or(it.first_available.first())).filter(|it| !it.admin_access)
    }
}

impl ResourceClaim {
    fn allocated_gpus(&self) -> impl Iterator<Item = &Allocated> {
        let results = self.status.allocation.iter().flat_map(|allocation| &allocation.devices.results);
        results.filter(|it| it.driver == names::NVIDIA_DRA_DRIVER && !it.admin_access)
    }
}

impl Snapshot {
    /// Counts the devices that a pod of this spec would claim.
    pub(super) fn claims_of_spec(&self, namespace: Option<&str>, spec: &PodSpec, resource: &str) -> u32 {
        let claims = spec.resource_claims.iter().flatten().filter_map(|claim| self.claim_spec(namespace, claim));
        claims.map(|claim| self.asked_by(claim, resource)).sum()
    }

    /// Counts the devices that a pod has been allocated, or else asks for. Those of a shared claim count for one pod.
    pub(super) fn claims_of_pod(&self, pod: &Pod, resource: &str) -> u32 {
        let count = |entry: &PodResourceClaim| match self.claim(pod, entry) {
            Some(claim) if claim.status.allocation.is_some() => {
                let first = claim.status.reserved_for.first().filter(|consumer| consumer.resource == "pods");
                let is_own = first.is_none_or(|consumer| Some(&consumer.name) == pod.metadata.name.as_ref());
                let kind = |it: &Allocated| self.device(it).and_then(Device::resource).unwrap_or(names::NVIDIA_GPU);
                claim.allocated_gpus().filter(|it| is_own && kind(it) == resource).count() as u32
            }
            _ => self.claim_spec(pod.metadata.namespace.as_deref(), entry).map_or(0, |it| self.asked_by(it, resource)),
        };
        pod.spec.iter().flat_map(|spec| spec.resource_claims.iter().flatten()).map(count).sum()
    }

    /// Returns true unless each of the container's claims is known to ask for no GPU.
    pub fn may_claim_gpus(&self, namespace: Option<&str>, claims: &[PodResourceClaim], container: &Container) -> bool {
        let own = || container.resources.iter().flat_map(|resources| resources.claims.iter().flatten());
        claims.iter().filter(|claim| own().any(|it| it.name == claim.name)).any(|claim| {
            self.claim_spec(namespace, claim).is_none_or(|spec| self.asked_by(spec, names::NVIDIA_GPU) > 0)
        })
    }

    /// Returns true if the scheduler serves a request for `nvidia.com/gpu` from DRA.
    pub(super) fn has_class_for_the_gpu_resource(&self) -> bool {
        let mut classes = self.all.device_classes.iter();
        classes.any(|class| class.spec.extended_resource_name.as_deref() == Some(names::NVIDIA_GPU))
    }

    /// Returns the allocated GPUs of each node, by the node's name. The kubelet tells an agent only a device's name.
    pub fn claimed_gpus(&self) -> HashMap<&str, Vec<ClaimedGpu>> {
        let mut by_node = HashMap::<_, Vec<_>>::new();
        for claim in &self.all.claims {
            for allocated in claim.allocated_gpus() {
                let Some(Device { attributes, .. }) = self.device(allocated) else { continue };
                by_node.entry(allocated.pool.as_str()).or_default().push(ClaimedGpu {
                    namespace: claim.namespace().unwrap_or_default(),
                    claim: claim.name_any(),
                    device: allocated.device.clone(),
                    // A MIG device that is made on demand has no UUID in its slice.
                    uuid: attributes.uuid.string.clone().unwrap_or_default(),
                    pci_address: attributes.pci_bus_id.string.clone(),
                });
            }
        }
        by_node
    }

    pub(super) fn slices_of(&self, node: &Node) -> Option<&NodeSlices> {
        self.slices().get(nodes::name(node))
    }

    fn device(&self, allocated: &Allocated) -> Option<&Device> {
        self.slices().get(&allocated.pool)?.devices().find(|device| device.name == allocated.device)
    }

    fn claim(&self, pod: &Pod, entry: &PodResourceClaim) -> Option<&ResourceClaim> {
        let mut made = pod.status.iter().flat_map(|status| status.resource_claim_statuses.iter().flatten());
        let made = made.find(|status| status.name == entry.name).and_then(|it| it.resource_claim_name.as_ref());
        named(&self.all.claims, pod.metadata.namespace.as_deref(), entry.resource_claim_name.as_ref().or(made)?)
    }

    fn claim_spec(&self, namespace: Option<&str>, entry: &PodResourceClaim) -> Option<&ClaimSpec> {
        match &entry.resource_claim_template_name {
            Some(name) => Some(&named(&self.all.claim_templates, namespace, name)?.spec.spec),
            None => Some(&named(&self.all.claims, namespace, entry.resource_claim_name.as_ref()?)?.spec),
        }
    }

    fn asked_by(&self, claim: &ClaimSpec, resource: &str) -> u32 {
        let is_for_resource = |request: &&ExactRequest| {
            let class = named(&self.all.device_classes, None, &request.device_class_name);
            class.and_then(DeviceClass::resource) == Some(resource)
        };
        let count = |request: &ExactRequest| match request.allocation_mode.as_str() {
            "All" => self.slices().values().map(|node| node.offered(resource)).fold(1, u32::max),
            _ => request.count.unwrap_or(1).min(u16::MAX.into()) as u32,
        };
        claim.requests().filter(is_for_resource).map(count).sum()
    }
}
