//! The energy plan: GPU types, and lent cores in place of a GPU.

use std::time::Duration;

use anyhow::{Result, ensure};
use gleaner_e2e::{
    client::{self, Load},
    cluster::{self, Namespace, SYSTEM, configure, kubectl},
    eventually, lender,
};

use crate::stand_ins::StandIns;

const QUICK: &str = "energy: {leadTime: 12s, hold: 15s}";
const ON_STAND_INS: &str = "nodeSelector: {pool: stand-ins}";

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

#[test]
fn services_swap_gpu_types_with_no_failed_request() -> Result<()> {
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
    // Now it is b that gains more from the fast GPU, and a must have somewhere to go first.
    apply_service(namespace, "b", 900)?;
    restart_the_operator()?;
    services_are_on(namespace, ["Slow", "Fast"])?;
    let events = namespace.kubectl("get events --field-selector involvedObject.name=b,reason=LeastPower")?;
    assert!(events.contains("1 on Fast, for the least power"), "{events}");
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
