//! Stands for NVIDIA's DRA driver: it publishes `gpu-double`'s whole GPUs in a ResourceSlice, and prepares claims for the
//! kubelet through CDI. Its names and attributes follow `cmd/gpu-kubelet-plugin` of NVIDIA/k8s-dra-driver-gpu.

use std::{fs, path::PathBuf, sync::Arc};

use anyhow::Context;
use clap::Parser;
use gleaner_doubles::{
    DRIVER_ROOT,
    gpu::{GPUS, Gpu, MEMORY_BYTES, PRODUCT},
};
use gleaner_kubelet::socket;
use gleaner_telemetry::Component;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tonic::{Request, Response, Status, transport::Server};

use self::{
    dra::{
        Claim, Claims, Device, Outcome, Outcomes,
        dra_plugin_server::{DraPlugin, DraPluginServer},
    },
    registration::{
        Empty, PluginInfo, RegistrationStatus,
        registration_server::{Registration, RegistrationServer},
    },
};

mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

mod registration {
    tonic::include_proto!("pluginregistration");
}

const DRIVER: &str = "gpu.nvidia.com";
const CDI_KIND: &str = "k8s.gpu.nvidia.com/claim";
/// The kubelet sends this socket's percent-encoded path as the authority, and h2 allows a `%` there only before an `@`.
const REGISTRATION_SOCKET: &str = "plugins_registry/registration@gpu.nvidia.com.sock";

#[derive(Parser)]
struct Options {
    #[arg(long, env = "NODE_NAME")]
    node_name: String,
    #[arg(long, default_value = "/var/lib/kubelet")]
    kubelet_root: PathBuf,
    #[arg(long, default_value = "/var/run/cdi")]
    cdi_root: PathBuf,
}

struct Driver {
    options: Options,
    client: Client,
    registered: Notify,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    gleaner_telemetry::init_logging();
    let component = Component::start()?;
    let driver = Arc::new(Driver { options, client: Client::try_default().await?, registered: Notify::new() });
    let sockets = [driver.endpoint(), driver.options.kubelet_root.join(REGISTRATION_SOCKET)];
    sockets.iter().flat_map(|socket| socket.parent()).try_for_each(fs::create_dir_all)?;
    let plugin = DraPluginServer::from_arc(driver.clone());
    let registration = RegistrationServer::from_arc(driver.clone());
    let serve = async {
        tokio::try_join!(
            Server::builder().serve_with_incoming(plugin, socket::listen(&sockets[0])?),
            Server::builder().serve_with_incoming(registration, socket::listen(&sockets[1])?),
        )?;
        anyhow::Ok(())
    };
    // A kubelet that starts removes its node's slices, and then registers each driver again.
    let publish = async {
        loop {
            driver.registered.notified().await;
            driver.publish().await?;
        }
    };
    let run = async {
        tokio::select! { outcome = serve => outcome, outcome = publish => outcome }
    };
    let outcome = component.shutdown.run_until_cancelled(run).await;
    sockets.iter().try_for_each(fs::remove_file)?;
    outcome.unwrap_or(Ok(()))
}

fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("resource.k8s.io", "v1", kind))
}

/// Returns the GPUs that are not time-sliced, each with its device's name.
fn devices() -> impl Iterator<Item = (String, Gpu)> {
    (0..GPUS - 1).map(Gpu::new).map(|gpu| (format!("gpu-{}", gpu.minor), gpu))
}

impl Driver {
    fn endpoint(&self) -> PathBuf {
        self.options.kubelet_root.join("plugins").join(DRIVER).join("dra.sock")
    }

    fn cdi_spec(&self, claim: &Claim) -> PathBuf {
        self.options.cdi_root.join(format!("{}_{}.json", CDI_KIND.replace('/', "-"), claim.uid))
    }

    async fn publish(&self) -> anyhow::Result<()> {
        let node = &self.options.node_name;
        let device = |(name, gpu): (String, Gpu)| {
            let attributes = json!({
                "type": {"string": "gpu"},
                "uuid": {"string": gpu.uuid},
                "productName": {"string": PRODUCT},
                "architecture": {"string": "Ampere"},
                "cudaComputeCapability": {"version": "8.0.0"},
                "resource.kubernetes.io/pciBusID": {"string": format!("0000:b{}:00.0", gpu.minor)},
            });
            let memory = format!("{}Mi", MEMORY_BYTES >> 20);
            json!({"name": name, "attributes": attributes, "capacity": {"memory": {"value": memory}}})
        };
        let name = format!("{node}-{DRIVER}");
        let slice = json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": name},
            "spec": {
                "driver": DRIVER, "nodeName": node, "devices": devices().map(device).collect::<Value>(),
                "pool": {"name": node, "generation": 1, "resourceSliceCount": 1},
            },
        });
        let slices = Api::<DynamicObject>::all_with(self.client.clone(), &resource("ResourceSlice"));
        slices.patch(&name, &PatchParams::apply(DRIVER), &Patch::Apply(slice)).await?;
        Ok(())
    }

    /// Writes the claim's CDI spec. In place of a device file, a container gets `gpu-double`'s socket and its GPU's UUID.
    async fn prepare(&self, claim: &Claim) -> anyhow::Result<Outcome> {
        let claims = Api::namespaced_with(self.client.clone(), &claim.namespace, &resource("ResourceClaim"));
        let object: DynamicObject = claims.get(&claim.name).await?;
        let results = object.data["status"]["allocation"]["devices"]["results"].as_array();
        let mut outcome = Outcome::default();
        let mut cdi_devices = Vec::new();
        for result in results.context("the claim is not allocated")? {
            let (name, gpu) = devices().find(|(name, _)| result["device"] == *name).context("no such device")?;
            let cdi_name = format!("{}-{name}", claim.uid);
            let edits = json!({
                "env": [format!("NVIDIA_VISIBLE_DEVICES={}", gpu.uuid)],
                "mounts": [{"hostPath": DRIVER_ROOT, "containerPath": DRIVER_ROOT, "options": ["ro", "bind"]}],
            });
            cdi_devices.push(json!({"name": cdi_name, "containerEdits": edits}));
            outcome.devices.push(Device {
                request_names: result["request"].as_str().map(Into::into).into_iter().collect(),
                pool_name: self.options.node_name.clone(),
                device_name: name,
                cdi_device_ids: vec![format!("{CDI_KIND}={cdi_name}")],
            });
        }
        let draft = self.cdi_spec(claim).with_extension("draft");
        fs::write(&draft, json!({"cdiVersion": "0.5.0", "kind": CDI_KIND, "devices": cdi_devices}).to_string())?;
        fs::rename(draft, self.cdi_spec(claim))?;
        Ok(outcome)
    }
}

#[tonic::async_trait]
impl DraPlugin for Driver {
    async fn node_prepare_resources(&self, request: Request<Claims>) -> Result<Response<Outcomes>, Status> {
        let mut outcomes = Outcomes::default();
        for claim in request.into_inner().claims {
            let outcome = self.prepare(&claim).await.map_err(|error| Status::internal(format!("{error:#}")))?;
            outcomes.claims.insert(claim.uid, outcome);
        }
        Ok(Response::new(outcomes))
    }

    async fn node_unprepare_resources(&self, request: Request<Claims>) -> Result<Response<Outcomes>, Status> {
        let claims = request.into_inner().claims;
        claims.iter().for_each(|claim| _ = fs::remove_file(self.cdi_spec(claim)));
        Ok(Response::new(Outcomes { claims: claims.into_iter().map(|it| (it.uid, Outcome::default())).collect() }))
    }
}

#[tonic::async_trait]
impl Registration for Driver {
    async fn get_info(&self, _: Request<Empty>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(PluginInfo {
            r#type: "DRAPlugin".into(),
            name: DRIVER.into(),
            endpoint: self.endpoint().display().to_string(),
            supported_versions: vec!["v1.DRAPlugin".into()],
        }))
    }

    async fn notify_registration_status(&self, status: Request<RegistrationStatus>) -> Result<Response<Empty>, Status> {
        match status.into_inner() {
            RegistrationStatus { plugin_registered: true, .. } => self.registered.notify_one(),
            RegistrationStatus { error, .. } => eprintln!("the kubelet has refused the driver: {error}"),
        }
        Ok(Response::new(Empty {}))
    }
}
