//! Which pod holds which devices and exclusive CPUs.

use std::{collections::BTreeSet, path::Path, time::Duration};

use tonic::{Status, transport::Channel};

pub use self::api::PodResources;
use self::api::{
    AllocatableResourcesRequest, ListPodResourcesRequest, pod_resources_lister_client::PodResourcesListerClient,
};

pub mod api {
    tonic::include_proto!("v1");
}

#[derive(Clone)]
pub struct Lister(PodResourcesListerClient<Channel>);

impl Lister {
    pub fn new(kubelet_root: &Path) -> Result<Self, tonic::transport::Error> {
        let socket = kubelet_root.join("pod-resources/kubelet.sock");
        Ok(Self(PodResourcesListerClient::new(crate::socket::channel(&socket, Duration::from_secs(10))?)))
    }

    pub async fn list(&self) -> Result<Vec<PodResources>, Status> {
        Ok(self.0.clone().list(ListPodResourcesRequest {}).await?.into_inner().pod_resources)
    }

    /// Returns the CPUs that the kubelet does not reserve for the host. There are none unless its CPU policy is static.
    pub async fn allocatable_cpus(&self) -> Result<Vec<i64>, Status> {
        Ok(self.0.clone().get_allocatable_resources(AllocatableResourcesRequest {}).await?.into_inner().cpu_ids)
    }
}

impl PodResources {
    pub fn is(&self, namespace: &str, name: &str) -> bool {
        self.namespace == namespace && self.name == name
    }

    pub fn exclusive_cpus(&self) -> impl Iterator<Item = usize> {
        let of_containers = self.containers.iter().flat_map(|container| &container.cpu_ids);
        of_containers.chain(&self.cpu_ids).map(|cpu| *cpu as usize)
    }

    /// Returns the pod's devices of a resource, as a set, since the kubelet lists each once for each of its NUMA nodes.
    pub fn device_ids(&self, resource: &str) -> BTreeSet<&str> {
        self.devices(resource).flat_map(|device| &device.device_ids).map(String::as_str).collect()
    }

    /// Returns the NUMA nodes of the pod's devices of a resource.
    pub fn numa_nodes(&self, resource: &str) -> impl Iterator<Item = usize> {
        self.devices(resource).flat_map(|device| &device.topology).flat_map(|it| &it.nodes).map(|node| node.id as usize)
    }

    /// Returns true if the pod has this DRA device through this claim.
    pub fn has_claimed(&self, claim: &str, driver: &str, device: &str) -> bool {
        let claims = self.containers.iter().flat_map(|container| &container.dynamic_resources);
        let mut devices = claims.filter(|it| it.claim_name == claim).flat_map(|it| &it.claim_resources);
        devices.any(|it| it.driver_name == driver && it.device_name == device)
    }

    fn devices<'a>(&'a self, resource: &str) -> impl Iterator<Item = &'a api::ContainerDevices> {
        let devices = self.containers.iter().flat_map(|container| &container.devices);
        devices.filter(move |device| device.resource_name == resource)
    }
}
