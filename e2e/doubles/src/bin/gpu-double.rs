//! Stands for NVIDIA's driver and device plugin: it installs the NVML double, answers it over a
//! socket, advertises `nvidia.com/gpu`, and keeps `locks.json` and `calls.json` for tests to read.
//! `faults.json` gives other replies to some questions. Outside the lab, it also stands for the kubelet.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    sync::{Arc, LazyLock},
    time::Duration,
};

use anyhow::Context;
use clap::Parser;
use gleaner_doubles::{
    DRIVER_ROOT,
    gpu::{GPUS, Gpu, MEMORY_BYTES, PRODUCT, supported_clocks},
    pod_resources,
};
use gleaner_kubelet::{
    device_plugin::{
        Resource, advertise,
        api::{ContainerAllocateResponse, Mount},
    },
    socket,
    tonic::{self, Status},
};
use gleaner_telemetry::Component;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::{Mutex, watch},
};

static OPTIONS: LazyLock<Options> = LazyLock::new(Options::parse);

#[derive(Parser)]
struct Options {
    /// Where to put the library, the socket and the files
    #[arg(long, default_value = DRIVER_ROOT)]
    root: PathBuf,
    /// The NVML double
    #[arg(long, default_value = "/usr/local/lib/libnvidia_ml.so")]
    library: PathBuf,
    #[arg(long, default_value = "/var/lib/kubelet")]
    kubelet_root: PathBuf,
    /// With no kubelet: the pods that hold one GPU each, in order, as NAMESPACE/NAME
    #[arg(long)]
    holder: Vec<String>,
}

#[derive(Default)]
struct Driver {
    gpus: Vec<Gpu>,
    calls: BTreeMap<String, u64>,
    faults: BTreeMap<String, String>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    gleaner_telemetry::init_logging();
    let root = &OPTIONS.root;
    let gpus: Vec<_> = (0..GPUS).map(Gpu::new).collect();
    save_locks(&gpus)?;
    save("calls.json", &json!({}))?;
    let listener = socket::listen(&root.join("gpu.sock"))?.into_inner();
    fs::set_permissions(root.join("gpu.sock"), Permissions::from_mode(0o777))?;
    fs::create_dir_all(root.join("usr/lib64"))?;
    fs::copy(&OPTIONS.library, root.join("draft"))?;
    fs::rename(root.join("draft"), root.join("usr/lib64/libnvidia-ml.so.1"))?;

    let plugin = |name, ids| advertise(&OPTIONS.kubelet_root, Arc::new(Plugin(name, watch::Sender::new(ids))));
    let whole = plugin("nvidia.com/gpu", gpus[..GPUS - 1].iter().map(|gpu| gpu.uuid.clone()).collect());
    let shared =
        plugin("nvidia.com/gpu.shared", (0..2).map(|slice| format!("{}::{slice}", gpus[GPUS - 1].uuid)).collect());
    let holders: Vec<_> = OPTIONS.holder.iter().cloned().zip(gpus.iter().map(|gpu| gpu.uuid.clone())).collect();
    let driver = Arc::new(Mutex::new(Driver { gpus, ..Driver::default() }));
    tokio::spawn(follow_faults(driver.clone()));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(converse(stream, driver.clone()));
        }
    });
    let allocate = async {
        if holders.is_empty() {
            tokio::join!(whole, shared);
            return Ok(());
        }
        pod_resources::serve(&OPTIONS.kubelet_root, holders).await
    };
    Component::start()?.shutdown.run_until_cancelled(allocate).await.unwrap_or(Ok(()))
}

async fn follow_faults(driver: Arc<Mutex<Driver>>) {
    loop {
        let text = fs::read(OPTIONS.root.join("faults.json")).unwrap_or_default();
        driver.lock().await.faults = serde_json::from_slice(&text).unwrap_or_default();
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

async fn converse(stream: UnixStream, driver: Arc<Mutex<Driver>>) -> std::io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut question = String::new();
    stream.read_line(&mut question).await?;
    let words: Vec<_> = question.split_whitespace().take(2).collect();
    while driver.lock().await.faults.get(&words.join(" ")).is_some_and(|reply| reply == "hang") {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let mut driver = driver.lock().await;
    if let Some(&command @ ("lock" | "reset" | "init" | "shutdown")) = words.first() {
        *driver.calls.entry(command.into()).or_default() += 1;
        save("calls.json", &json!(driver.calls))?;
    }
    let reply = driver.faults.get(&words.join(" ")).cloned().unwrap_or_else(|| {
        answer(&question, &mut driver.gpus).map_or_else(|error| error.to_string(), |value| format!("ok {value}"))
    });
    drop(driver);
    stream.write_all(reply.as_bytes()).await
}

/// Answers a question of the form `COMMAND [GPU [NUMBER...]]`, where the GPU is a UUID or a handle.
fn answer(question: &str, gpus: &mut [Gpu]) -> anyhow::Result<String> {
    let words: Vec<_> = question.split_whitespace().collect();
    let [command, name, arguments @ ..] = &words[..] else { return Ok(gpus.len().to_string()) };
    let is_named = |index: &usize| gpus[*index].uuid == *name || name.parse() == Ok(index + 1);
    let index = (0..gpus.len()).find(is_named).context("no such GPU")?;
    let gpu = &mut gpus[index];
    Ok(match (*command, arguments) {
        ("handle", []) => (index + 1).to_string(),
        ("uuid", []) => gpu.uuid.clone(),
        ("name", []) => PRODUCT.into(),
        ("minor", []) => gpu.minor.to_string(),
        ("memory", []) => MEMORY_BYTES.to_string(),
        ("clock", []) => gpu.clock_mhz().to_string(),
        ("memory-clocks", []) => "1215".into(),
        ("clocks", []) => supported_clocks().map(|mhz| format!("{mhz} ")).collect(),
        ("processes", []) => String::new(),
        ("mig", []) => "0".into(),
        ("power", []) => format!("{:.0}", gpu.watts() * 1e3),
        ("utilisation", []) => (100 * u32::from(gpu.is_busy())).to_string(),
        ("energy", []) => format!("{:.0}", gpu.joules() * 1e3),
        ("work", []) => gpu.work().as_micros().to_string(),
        ("step", [compute, memory]) => gpu
            .step(Duration::from_micros(compute.parse()?), Duration::from_micros(memory.parse()?))
            .as_micros()
            .to_string(),
        ("lock", [_]) | ("reset", []) => {
            let mhz = arguments.first().map(|mhz| mhz.parse()).transpose()?;
            anyhow::ensure!(mhz.is_none_or(|mhz| supported_clocks().any(|it| it == mhz)), "err 2");
            gpu.locked_mhz = mhz;
            save_locks(gpus)?;
            String::new()
        }
        _ => anyhow::bail!("no such command"),
    })
}

/// Writes each locked GPU's MHz to `locks.json`, by UUID.
fn save_locks(gpus: &[Gpu]) -> anyhow::Result<()> {
    let locks: BTreeMap<_, _> = gpus.iter().filter_map(|gpu| Some((&gpu.uuid, gpu.locked_mhz?))).collect();
    Ok(save("locks.json", &json!(locks))?)
}

fn save(name: &str, value: &Value) -> std::io::Result<()> {
    let root = &OPTIONS.root;
    fs::write(root.join("draft"), value.to_string())?;
    fs::rename(root.join("draft"), root.join(name))
}

struct Plugin(&'static str, watch::Sender<Vec<String>>);

#[tonic::async_trait]
impl Resource for Plugin {
    fn name(&self) -> &str {
        self.0
    }

    fn devices(&self) -> watch::Receiver<Vec<String>> {
        self.1.subscribe()
    }

    fn allocate(&self, ids: &[String]) -> ContainerAllocateResponse {
        ContainerAllocateResponse {
            envs: [(
                "NVIDIA_VISIBLE_DEVICES".into(),
                ids.iter().flat_map(|id| id.split("::").next()).collect::<Vec<_>>().join(","),
            )]
            .into(),
            mounts: vec![Mount { container_path: DRIVER_ROOT.into(), host_path: DRIVER_ROOT.into(), read_only: true }],
        }
    }

    async fn pre_start(&self, _: &[String]) -> Result<(), Status> {
        Ok(())
    }
}
