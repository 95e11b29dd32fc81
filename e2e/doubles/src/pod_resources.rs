//! The kubelet's PodResources socket, for an agent that runs with no kubelet.

use std::path::Path;

use gleaner_kubelet::{
    pod_resources::api::{
        AllocatableResourcesRequest, AllocatableResourcesResponse, ContainerDevices, ContainerResources,
        ListPodResourcesRequest, ListPodResourcesResponse, PodResources,
        pod_resources_lister_server::{PodResourcesLister, PodResourcesListerServer},
    },
    socket,
    tonic::{self, Request, Response, Status, transport::Server},
};

struct Holders(Vec<PodResources>);

/// Serves for ever. Each holder is a pod, as `NAMESPACE/NAME`, with the UUID of its GPU.
pub async fn serve(kubelet_root: &Path, holders: Vec<(String, String)>) -> anyhow::Result<()> {
    let resources = |(pod, uuid): (String, String)| {
        let (namespace, name) = pod.split_once('/').unwrap_or(("default", &pod));
        let gpu = ContainerDevices { resource_name: "nvidia.com/gpu".into(), device_ids: vec![uuid], topology: None };
        let containers = vec![ContainerResources { devices: vec![gpu], ..ContainerResources::default() }];
        PodResources { namespace: namespace.into(), name: name.into(), containers, cpu_ids: Vec::new() }
    };
    let folder = kubelet_root.join("pod-resources");
    std::fs::create_dir_all(&folder)?;
    let service = PodResourcesListerServer::new(Holders(holders.into_iter().map(resources).collect()));
    Ok(Server::builder().serve_with_incoming(service, socket::listen(&folder.join("kubelet.sock"))?).await?)
}

#[tonic::async_trait]
impl PodResourcesLister for Holders {
    async fn list(&self, _: Request<ListPodResourcesRequest>) -> Result<Response<ListPodResourcesResponse>, Status> {
        Ok(Response::new(ListPodResourcesResponse { pod_resources: self.0.clone() }))
    }

    async fn get_allocatable_resources(
        &self,
        _: Request<AllocatableResourcesRequest>,
    ) -> Result<Response<AllocatableResourcesResponse>, Status> {
        Ok(Response::new(AllocatableResourcesResponse::default()))
    }
}
