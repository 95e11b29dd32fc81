//! The real `gleaner-agent cores`, beside a stand-in for a kubelet whose CPU policy is `none`.

use std::{fs, net::SocketAddr, path::Path, process::Command};

use anyhow::Result;
use gleaner_kubelet::{
    pod_resources::api::{
        AllocatableResourcesRequest, AllocatableResourcesResponse, ListPodResourcesRequest, ListPodResourcesResponse,
        pod_resources_lister_server::{PodResourcesLister, PodResourcesListerServer},
    },
    socket,
    tonic::{self, Request, Response, Status, transport::Server},
};

use crate::{sibling, tree::Tree};

/// Starts the kubelet's stand-in, and returns the command that runs the agent. `folder` serves as the agent's state
/// folder, as the kubelet's root and as the folder of pods' logs.
pub fn command(tree: &Tree, folder: &Path, node: &str, address: SocketAddr) -> Result<Command> {
    fs::create_dir(folder.join("pod-resources"))?;
    let incoming = socket::listen(&folder.join("pod-resources/kubelet.sock"))?;
    tokio::spawn(Server::builder().serve_with_incoming(PodResourcesListerServer::new(NoExclusiveCpus), incoming));

    let mut command = tree.command("agent", &sibling("gleaner-agent")?)?;
    command.args(["cores", "--node-name", node, &format!("--metrics-listen={address}")]);
    command.arg("--state").arg(folder).arg("--kubelet-root").arg(folder).arg("--pod-logs").arg(folder);
    command.arg("--cgroup-root").arg(&tree.root);
    Ok(command)
}

struct NoExclusiveCpus;

#[tonic::async_trait]
impl PodResourcesLister for NoExclusiveCpus {
    async fn list(&self, _: Request<ListPodResourcesRequest>) -> Result<Response<ListPodResourcesResponse>, Status> {
        Ok(Response::new(ListPodResourcesResponse::default()))
    }

    async fn get_allocatable_resources(
        &self,
        _: Request<AllocatableResourcesRequest>,
    ) -> Result<Response<AllocatableResourcesResponse>, Status> {
        Ok(Response::new(AllocatableResourcesResponse::default()))
    }
}
