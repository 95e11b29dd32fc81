//! Serves one extended resource to the kubelet, and registers again whenever the kubelet forgets it.

use std::{
    path::{Path, PathBuf},
    pin::Pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::{Stream, StreamExt};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, transport::Server};

use self::api::{
    AllocateRequest, AllocateResponse, ContainerAllocateResponse, Device, DevicePluginOptions, Empty,
    ListAndWatchResponse, PreStartContainerRequest, RegisterRequest,
    device_plugin_server::{DevicePlugin, DevicePluginServer},
    registration_client::RegistrationClient,
};
use crate::socket;

pub mod api {
    tonic::include_proto!("v1beta1");
}

const OPTIONS: DevicePluginOptions = DevicePluginOptions { pre_start_required: true };
const CHECK_PERIOD: Duration = Duration::from_millis(500);

#[tonic::async_trait]
pub trait Resource: Send + Sync + 'static {
    fn name(&self) -> &str;
    /// Returns the IDs of the healthy devices. The kubelet rewrites its checkpoint on every change.
    fn devices(&self) -> watch::Receiver<Vec<String>>;
    /// Handles the allocation of devices to a container. It must not block: the kubelet admits no other pod meanwhile.
    fn allocate(&self, ids: &[String]) -> ContainerAllocateResponse;
    /// Holds back the start of the container that has these devices. The kubelet allows 30 s.
    async fn pre_start(&self, ids: &[String]) -> Result<(), Status>;
    /// Receives notice of whether the resource is registered with the kubelet.
    fn registered(&self, _is_registered: bool) {}
}

/// Advertises a resource to the kubelet until the future is dropped.
pub async fn advertise(kubelet_root: &Path, resource: Arc<impl Resource>) {
    let folder = kubelet_root.join("device-plugins");
    let mut last_failure = String::new();
    loop {
        match serve_one_registration(&folder, &resource).await {
            Ok(()) => last_failure.clear(),
            Err(error) if error.to_string() == last_failure => {}
            Err(error) => {
                last_failure = error.to_string();
                tracing::warn!(resource = resource.name(), %error, "cannot register with the kubelet; retrying");
            }
        }
        resource.registered(false);
        tokio::time::sleep(CHECK_PERIOD).await;
    }
}

async fn serve_one_registration(
    folder: &Path,
    resource: &Arc<impl Resource>,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    // Newer kubelets refuse a socket path that they believe to be connected, so none is reused.
    let unique = SystemTime::UNIX_EPOCH.elapsed()?.as_millis();
    let endpoint = format!("{}-{unique:x}.sock", resource.name().replace('/', "-"));
    let path = RemoveOnDrop(folder.join(&endpoint));
    let ended = CancellationToken::new();
    let _end_on_return = ended.clone().drop_guard();

    // The kubelet calls back before it answers Register.
    let service = DevicePluginServer::new(Plugin { resource: resource.clone(), ended: ended.clone() });
    tokio::spawn(Server::builder().serve_with_incoming_shutdown(
        service,
        socket::listen(&path.0)?,
        ended.clone().cancelled_owned(),
    ));
    let kubelet = socket::channel(&folder.join("kubelet.sock"), Duration::from_secs(30))?;
    let request = RegisterRequest {
        version: "v1beta1".into(),
        endpoint,
        resource_name: resource.name().into(),
        options: Some(OPTIONS),
    };
    RegistrationClient::new(kubelet).register(request).await?;
    tracing::info!(resource = resource.name(), "registered with the kubelet");
    resource.registered(true);

    // A starting kubelet deletes our socket, and a kubelet whose stream ended never dials again.
    while path.0.exists() && !ended.is_cancelled() {
        tokio::time::sleep(CHECK_PERIOD).await;
    }
    Ok(())
}

struct RemoveOnDrop(PathBuf);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.0);
    }
}

struct Plugin<R> {
    resource: Arc<R>,
    ended: CancellationToken,
}

#[tonic::async_trait]
impl<R: Resource> DevicePlugin for Plugin<R> {
    type ListAndWatchStream = Pin<Box<dyn Stream<Item = Result<ListAndWatchResponse, Status>> + Send>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Result<Response<DevicePluginOptions>, Status> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let end_on_drop = self.ended.clone().drop_guard();
        let lists = WatchStream::new(self.resource.devices()).map(move |ids| {
            let _held_by_the_stream = &end_on_drop;
            let devices = ids.into_iter().map(|id| Device { id, health: "Healthy".into() });
            Ok(ListAndWatchResponse { devices: devices.collect() })
        });
        Ok(Response::new(lists.take_until(self.ended.clone().cancelled_owned()).boxed()))
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Result<Response<AllocateResponse>, Status> {
        let requests = request.into_inner().container_requests;
        let container_responses =
            requests.iter().map(|container| self.resource.allocate(&container.devices_ids)).collect();
        Ok(Response::new(AllocateResponse { container_responses }))
    }

    async fn pre_start_container(&self, request: Request<PreStartContainerRequest>) -> Result<Response<Empty>, Status> {
        self.resource.pre_start(&request.into_inner().devices_ids).await?;
        Ok(Response::new(Empty {}))
    }
}
