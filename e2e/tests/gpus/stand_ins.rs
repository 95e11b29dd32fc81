//! GPU nodes with no machine behind them. sushy-tools' emulator is their BMC, and a thread does a kubelet's part:
//! a node is ready while its BMC says that it is on, and its pods are ready at the address of the lab's model hub.

use std::{
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
use gleaner_e2e::{
    cluster::{self, SYSTEM, kubectl, text},
    eventually, process,
};
use serde_json::{Value, json};
use tempfile::TempDir;

const HOST: &str = "10.77.0.1";
const STATE: &str = "/var/lib/gleaner-lab";
/// Each node has a name, and one GPU of this type.
pub const NODES: [(&str, &str); 3] = [("fast", "Fast"), ("slow-1", "Slow"), ("slow-2", "Slow")];

pub struct StandIns {
    emulator: Child,
    _folder: TempDir,
}

pub fn system_url(index: usize) -> String {
    format!("https://{HOST}:8443/redfish/v1/Systems/{}", uuid(index))
}

fn uuid(index: usize) -> String {
    format!("00000000-0000-4000-8000-{index:012}")
}

impl StandIns {
    pub fn start() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let programs = std::env::var("GLEANER_CACHE")? + "/python-redfish/bin";
        let system =
            |index: usize| json!({"uuid": uuid(index), "name": NODES[index].0, "power_state": "On", "nics": []});
        // The settings are Python.
        let settings = format!(
            "import bcrypt\nopen('users', 'w').write('lab:' + bcrypt.hashpw(b'lab-password', bcrypt.gensalt(4)).decode())
SUSHY_EMULATOR_AUTH_FILE = 'users'\nSUSHY_EMULATOR_STATE_DIR = '{}'\nSUSHY_EMULATOR_FAKE_SYSTEMS = {}",
            folder.path().display(),
            json!([0, 1, 2].map(system))
        );
        std::fs::write(folder.path().join("settings"), settings)?;
        let mut command = Command::new(programs + "/sushy-emulator");
        command.args(["--fake", "--interface", HOST, "--port", "8443", "--config"]).arg(folder.path().join("settings"));
        command.args(["--ssl-certificate", &format!("{STATE}/api.crt"), "--ssl-key", &format!("{STATE}/api.key")]);
        let emulator = command.current_dir(&folder).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let stand_ins = Self { emulator: emulator.context("`make test-gpus` installs sushy-tools")?, _folder: folder };
        eventually("the BMCs answer", || is_powered(0))?;

        let secret =
            "create secret generic bmc --from-literal username=lab --from-literal password=lab-password --from-file";
        SYSTEM.kubectl(&format!("{secret} {STATE}/ca.crt"))?;
        for (name, product) in NODES {
            let resources = "{nvidia.com/gpu: 1, pods: 10}";
            SYSTEM.apply(&format!(
                "{{apiVersion: v1, kind: Node, status: {{capacity: {resources}, allocatable: {resources}}},
                  metadata: {{name: {name}, labels: {{pool: stand-ins, nvidia.com/gpu.product: {product}}}}}}}"
            ))?;
        }
        Ok(stand_ins)
    }

    pub fn with_kubelets<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        // A write may race with a deletion, and the next round puts that right.
        gleaner_e2e::client::repeating(1, Duration::from_secs(1), || Ok(_ = do_the_kubelets_part()), body)
    }
}

impl Drop for StandIns {
    fn drop(&mut self) {
        _ = kubectl("delete gleanerconfig default --ignore-not-found");
        _ = kubectl("delete nodes --selector pool=stand-ins");
        _ = SYSTEM.kubectl("delete secret bmc");
        _ = (self.emulator.kill(), self.emulator.wait());
    }
}

pub fn is_powered(index: usize) -> Result<bool> {
    let arguments = format!("--silent --fail --user lab:lab-password --cacert {STATE}/ca.crt {}", system_url(index));
    let system: Value = serde_json::from_str(&process::run("curl", &arguments.split(' ').collect::<Vec<_>>(), "")?)?;
    Ok(system["PowerState"] != "Off")
}

fn do_the_kubelets_part() -> Result<()> {
    let nodes = cluster::get("nodes --selector pool=stand-ins")?;
    for (index, node) in nodes["items"].as_array().into_iter().flatten().enumerate() {
        let is_on = is_powered(index)?;
        if is_on != cluster::has_condition(node, "Ready=True").is_ok() {
            let ready = json!({"type": "Ready", "status": if is_on { "True" } else { "False" }});
            let boot =
                if is_on { text(node, "/metadata/resourceVersion") } else { text(node, "/status/nodeInfo/bootID") };
            set_status(
                &format!("node {}", NODES[index].0),
                &json!({"conditions": [ready], "nodeInfo": {"bootID": boot}}),
            )?;
        }
    }
    let pods = cluster::get("pods --all-namespaces --field-selector spec.nodeName!=lab-node,spec.nodeName!=")?;
    for pod in pods["items"].as_array().into_iter().flatten() {
        let name = format!("pod {} --namespace {}", text(pod, "/metadata/name"), text(pod, "/metadata/namespace"));
        if !pod["metadata"]["deletionTimestamp"].is_null() {
            kubectl(&format!("delete {name} --force --wait=false"))?;
        } else if pod["status"]["phase"] == "Pending" {
            set_status(
                &name,
                &json!({"phase": "Running", "podIP": HOST, "conditions": [{"type": "Ready", "status": "True"}]}),
            )?;
        }
    }
    Ok(())
}

fn set_status(object: &str, status: &Value) -> Result<String> {
    kubectl(&format!("patch {object} --subresource status --patch {}", json!({"status": status})))
}
