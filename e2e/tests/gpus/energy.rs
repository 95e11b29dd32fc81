//! The energy plan: GPU types, node power, and lent cores in place of a GPU.

use std::time::Duration;

use anyhow::{Result, ensure};
use gleaner_e2e::{
    client::{self, Load},
    cluster::{self, Namespace, SYSTEM, kubectl, text},
    eventually, lender,
};

use crate::stand_ins::{self, NODES, StandIns};

const QUICK: &str = "energy: {leadTime: 12s, hold: 15s}";
const ON_STAND_INS: &str = "nodeSelector: {pool: stand-ins}";
/// This pod holds up a drain of the one node that no service is on.
const GUARDED_POD: &str = "
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: guarded}
spec: {minAvailable: 1, selector: {matchLabels: {app: guarded}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: guarded}
spec:
  selector: {matchLabels: {app: guarded}}
  template:
    metadata: {labels: {app: guarded}, annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: 'true'}}
    spec: {nodeSelector: {spare: 'true'}, containers: [{name: c, image: none}]}
";

fn configure(spec: &str) -> Result<String> {
    SYSTEM.apply(&format!(
        "{{apiVersion: gleaner.dev/v1alpha1, kind: GleanerConfig, metadata: {{name: default}}, spec: {{{spec}}}}}"
    ))
}

fn configure_power(more: &str) -> Result<String> {
    let nodes =
        [0, 1, 2].map(|index| format!("{{name: {}, redfish: '{}'}}", NODES[index].0, stand_ins::system_url(index)));
    configure(&format!("{QUICK}, nodePower: {{secretName: bmc, idleFor: 10s, nodes: [{}]}}, {more}", nodes.join(", ")))
}

/// Applies a service that draws `slow_watts` on a slow GPU, and 60 W on a fast one.
fn apply_service(namespace: Namespace, name: &str, slow_watts: u32) -> Result<String> {
    let gpu = |product, watts| {
        format!(
            "{{product: {product}, idleWatts: {watts}, points: [{{clockMHz: 900, requestsPerSecond: 100, latency: 10ms, watts: {watts}}}]}}"
        )
    };
    let head = |kind| format!("apiVersion: gleaner.dev/v1alpha1\nkind: {kind}\nmetadata: {{name: {name}}}");
    let template = format!(
        "{{spec: {{{ON_STAND_INS}, containers: [{{name: c, image: none, ports: [{{containerPort: 8080}}]}}]}}}}"
    );
    namespace.apply(&format!(
        "{}\nspec: {{gpus: [{}, {}]}}\n---\n{}\nspec: {{profile: {name}, slo: [{{target: 5s}}], gpu: {{server: Triton, template: {template}}}}}",
        head("ModelProfile"),
        gpu("Fast", 60),
        gpu("Slow", slow_watts),
        head("OnlineInference"),
    ))
}

fn services_are_on(namespace: Namespace, products: [&str; 2]) -> Result<()> {
    eventually(&format!("the services are on {products:?}"), || {
        for (name, product) in ["a", "b"].into_iter().zip(products) {
            let service = namespace.get(&format!("onlineinference {name}"))?;
            ensure!(service["status"]["gpuProduct"] == product, "{}", service["status"]);
            cluster::has_condition(&service, "Ready=True/Serving")
                .and(cluster::has_condition(&service, "Planned=True"))?;
        }
        Ok(())
    })
}

fn phase_of(node: &str) -> Result<String> {
    let node = cluster::get(&format!("node {node}"))?;
    let record: serde_json::Value =
        serde_json::from_str(text(&node, "/metadata/annotations/gleaner.dev~1power")).unwrap_or_default();
    let phase = record["phase"].as_str().unwrap_or("On");
    assert_eq!(node["spec"]["unschedulable"] == true, phase != "On", "{node}");
    Ok(phase.into())
}

fn nodes_are(wanted: [&str; 3]) -> Result<()> {
    eventually(&format!("the nodes are {wanted:?}"), || {
        for (index, phase) in wanted.into_iter().enumerate() {
            let found = phase_of(NODES[index].0)?;
            ensure!(
                found == phase && stand_ins::is_powered(index)? == (phase != "Off"),
                "{} is {found}",
                NODES[index].0
            );
        }
        Ok(())
    })
}

#[test]
fn services_swap_gpu_types_while_nodes_empty_power_off_and_return() -> Result<()> {
    cluster::in_namespace("swap", |namespace| {
        StandIns::start()?.with_kubelets(|| {
            configure(QUICK)?;
            apply_service(namespace, "a", 400)?;
            apply_service(namespace, "b", 100)?;
            services_are_on(namespace, ["Fast", "Slow"])?;
            let url = |name| Ok(namespace.service_url(name)? + "/Xenova/all-MiniLM-L6-v2/resolve/main/config.json");
            let urls: [Result<String>; 2] = ["a", "b"].map(url);
            let urls = urls.into_iter().collect::<Result<Vec<_>>>()?;
            let ask_both = || urls.iter().try_for_each(|url| client::get(url).map(drop));
            eventually("both services answer", ask_both)?;
            client::repeating(1, Duration::from_millis(300), ask_both, || under_load(namespace))
        })
    })
}

fn under_load(namespace: Namespace) -> Result<()> {
    assert_eq!(
        text(&namespace.ready_pod("gleaner.dev/online-inference=b,gleaner.dev/role=gpu")?, "/spec/nodeName"),
        "slow-1"
    );
    kubectl("label node slow-2 spare=true")?;
    namespace.apply(GUARDED_POD)?;
    eventually("the guarded pod runs", || namespace.ready_pod("app=guarded"))?;
    configure_power("")?;
    nodes_are(["On", "On", "Draining"])?;
    restart_the_operator()?;
    assert_eq!(phase_of("slow-2")?, "Draining");
    namespace.kubectl("delete poddisruptionbudget guarded")?;
    nodes_are(["On", "On", "Off"])?;
    namespace.kubectl("delete deployment guarded")?;

    // Now it is b that gains more from the fast GPU, and a must have somewhere to go first.
    apply_service(namespace, "b", 900)?;
    eventually("the spare node is woken", || {
        ensure!(phase_of("slow-2")? != "Off");
        Ok(())
    })?;
    restart_the_operator()?;
    services_are_on(namespace, ["Slow", "Fast"])?;
    nodes_are(["On", "Off", "On"])?;
    let events = namespace.kubectl("get events --field-selector involvedObject.name=b,reason=LeastPower")?;
    assert!(events.contains("1 on Fast, for the least power"), "{events}");

    let gpu_pod = format!(
        "{{{ON_STAND_INS}, containers: [{{name: c, image: none, resources: {{limits: {{nvidia.com/gpu: 1}}}}}}]}}"
    );
    namespace.apply(&format!(
        "{{apiVersion: v1, kind: Pod, metadata: {{name: other, labels: {{app: other}}}}, spec: {gpu_pod}}}"
    ))?;
    eventually("someone's pending pod has had a node woken", || namespace.ready_pod("app=other"))?;
    namespace.kubectl("delete pod other")?;
    nodes_are(["On", "Off", "On"])?;
    configure_power("mode: Disabled")?;
    nodes_are(["On"; 3])?;
    assert!(!SYSTEM.kubectl("logs deployment/gleaner-operator")?.contains("lab-password"));
    Ok(())
}

fn restart_the_operator() -> Result<()> {
    SYSTEM.kubectl("delete pod --selector app.kubernetes.io/component=operator")?;
    eventually("a new operator is ready", || cluster::component("operator")).map(drop)
}

const ON_CORES_TOO: &str = "{scaling: {downAfter: 10s}, gpu: {minReplicas: 0, maxReplicas: 1}, cpu: {
    coresPerReplica: {max: 1}, maxReplicas: 1, memory: 64Mi, template: {spec: {containers: [{name: server,
    image: 'localhost/gleaner-doubles:latest', imagePullPolicy: Never, command: [server-double],
    env: [{name: VERSION, value: cpu}], ports: [{containerPort: 8080}]}]}}}}";

#[test]
fn a_service_goes_from_its_gpu_to_lent_cores_and_back_with_no_failed_request() -> Result<()> {
    cluster::in_namespace("hybrid", |namespace| {
        configure(QUICK)?;
        namespace.apply_example("gpu-service")?;
        namespace.wait_for("onlineinference ranker", "Ready=True/Serving")?;
        let url = namespace.service_url("ranker")?;
        eventually("the service answers", || client::infer(&url))?;
        let has_gpus = |why: &str, count: usize| {
            eventually(&format!("{why}: it has {count} GPU replicas"), || {
                let pods = namespace.pods("gleaner.dev/role=gpu")?;
                ensure!(pods.len() == count, "{}", namespace.get("onlineinference ranker")?["status"]);
                pods.iter().try_for_each(|pod| cluster::has_condition(pod, "Ready=True"))
            })
        };
        client::under_load(&url, Load::Low, || {
            lender::start(namespace)?;
            namespace.patch("onlineinference ranker", ON_CORES_TOO)?;
            has_gpus("cores are lent", 0)?;
            client::under_load(&url, Load::High, || has_gpus("the load has surged", 1))?;
            has_gpus("the surge is over", 0)?;
            lender::set_cores_kept(namespace, 4)?;
            has_gpus("training has taken its cores back", 1)
        })?;
        kubectl("delete gleanerconfig default").map(drop)
    })
}
