//! `gleaner-device-plugin`: tells the kubelet what can be lent, and holds each borrower back until
//! the agent has confined it. It only counts and gates: the cpuset is the grant.

mod resource;

use std::{
    net::SocketAddr,
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use clap::Parser;
use gleaner_crds::names;
use gleaner_kubelet::{
    device_plugin::advertise,
    lender::{OfferRequest, lender_client::LenderClient},
    pod_resources::Lister,
    socket,
};
use gleaner_telemetry::Component;

use self::resource::LentResource;

const REFRESH_PERIOD: Duration = Duration::from_secs(1);

#[derive(Parser)]
#[command(name = "gleaner-device-plugin", version, about = "Advertises lent cores to the kubelet")]
struct Options {
    #[arg(long, default_value = "/var/lib/kubelet")]
    kubelet_root: PathBuf,
    /// The cores agent's socket
    #[arg(long)]
    agent_socket: PathBuf,
    /// How long the surplus must differ before the advertised total follows it
    #[arg(long, default_value = "5s", value_parser = humantime::parse_duration)]
    settle: Duration,
    /// The address of /metrics, /healthz and /readyz
    #[arg(long, default_value = "[::]:9092")]
    metrics_listen: SocketAddr,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options::parse();
    gleaner_telemetry::init_logging();
    gleaner_telemetry::exit_code(run(options).await)
}

async fn run(options: Options) -> anyhow::Result<()> {
    let component = Component::start()?;
    component.serve_routes(options.metrics_listen).await?;
    let advertised = component.gauge("gleaner_advertised_devices", "What the kubelet has been offered.", &["resource"]);
    let kubelet = Lister::new(&options.kubelet_root)?;
    // The timeout is within the 30 s that the kubelet allows for PreStartContainer.
    let agent = LenderClient::new(socket::channel(&options.agent_socket, Duration::from_secs(25))?);
    let [cores, slots] = [(names::SURPLUS_CORES, "core-"), (names::OFFLINE_SLOTS, "slot-")].map(|(name, prefix)| {
        Arc::new(LentResource::new(name, prefix, options.settle, agent.clone(), kubelet.clone()))
    });

    let start = Instant::now();
    let refresh = async || {
        // An agent that does not answer can confine nobody, so it offers nothing.
        let offer = agent.clone().get_offer(OfferRequest {}).await.map(|reply| reply.into_inner()).unwrap_or_default();
        let pods = kubelet.list().await.ok();
        for (resource, total) in [(&cores, offer.surplus_cores), (&slots, offer.offline_slots)] {
            let devices = resource.refresh(start.elapsed(), total as usize, pods.as_deref());
            advertised.with_label_values(&[resource.name]).set(devices as f64);
        }
        component.set_ready(cores.is_registered() && slots.is_registered());
    };
    let work = async {
        // The first list must already hold the devices of pods that are running.
        refresh().await;
        let keep_fresh = async {
            loop {
                tokio::time::sleep(REFRESH_PERIOD).await;
                refresh().await;
            }
        };
        tokio::join!(
            keep_fresh,
            advertise(&options.kubelet_root, cores.clone()),
            advertise(&options.kubelet_root, slots.clone())
        )
    };
    component.shutdown.run_until_cancelled(work).await;
    Ok(())
}
