use std::time::Duration;

use anyhow::{Result, ensure};
use gleaner_e2e::{
    client,
    cluster::{self, Namespace, text},
    eventually,
    node::Container,
};

use crate::{in_namespace, set_cores_kept, start_lender};

const MODEL: &str = "
apiVersion: gleaner.dev/v1alpha1
kind: OnlineInference
metadata: {name: minilm}
spec:
  model: {uri: 'hf://Xenova/all-MiniLM-L6-v2', file: onnx/model_quantized.onnx}
  slo: [{target: 30s}]
  cpu: {coresPerReplica: {max: 1}, maxReplicas: 1}
";

fn own_server(version: &str, fewest: u32, most: u32) -> String {
    format!(
        "apiVersion: gleaner.dev/v1alpha1
kind: OnlineInference
metadata: {{name: own}}
spec:
  slo: [{{target: 3s}}]
  scaling: {{downAfter: 10s}}
  cpu:
    coresPerReplica: {{max: 2}}
    minReplicas: {fewest}
    maxReplicas: {most}
    memory: 64Mi
    fallback: Reserved
    template:
      spec:
        containers:
          - name: server
            image: localhost/gleaner-doubles:latest
            imagePullPolicy: Never
            command: [server-double]
            env: [{{name: VERSION, value: {version}}}]
            ports: [{{containerPort: 8080}}]"
    )
}

/// Waits until these are all the replicas that there are, and they are ready.
fn replicas_are(namespace: Namespace, roles: &[&str]) -> Result<()> {
    eventually(&format!("the replicas are {roles:?}"), || {
        let pods = namespace.pods("gleaner.dev/online-inference,gleaner.dev/role!=router")?;
        let found: Vec<_> = pods.iter().map(|pod| text(pod, "/metadata/labels/gleaner.dev~1role")).collect();
        ensure!(found == roles, "{found:?}");
        pods.iter().try_for_each(|pod| cluster::has_condition(pod, "Ready=True"))
    })
}

fn serving_url(namespace: Namespace, name: &str) -> Result<String> {
    namespace.wait_for(&format!("onlineinference {name}"), "Ready=True/Serving")?;
    let url = namespace.service_url(name)?;
    eventually("the Service answers", || client::get(&format!("{url}/readyz")))?;
    Ok(url)
}

#[test]
fn no_request_fails_while_a_replica_is_killed_reclaimed_and_rolled() -> Result<()> {
    in_namespace("storm", |namespace| {
        start_lender(namespace)?;
        namespace.apply(&own_server("one", 1, 1))?;
        replicas_are(namespace, &["surplus"])?;
        let url = serving_url(namespace, "own")?;
        let request = || client::get(&url).map(drop);
        client::repeating(3, Duration::from_millis(300), request, || {
            let replica = || namespace.ready_pod("gleaner.dev/role=surplus");
            Container::of(&replica()?)?.signal("KILL")?;
            eventually("the killed replica is back", || {
                ensure!(replica()?["status"]["containerStatuses"][0]["restartCount"] == 1);
                Ok(())
            })?;

            set_cores_kept(namespace, 4)?;
            eventually("a reserved replica stands in", || namespace.ready_pod("gleaner.dev/role=reserved"))?;
            // If the cores came back first, the frozen replica would answer its own requests.
            eventually("the frozen replica's requests are sent again", || {
                let router = namespace.ready_pod("gleaner.dev/role=router")?;
                ensure!(client::metric(&router, "gleaner_router_retries_total{cause=\"stalled\"}")? > 0.0);
                Ok(())
            })?;
            set_cores_kept(namespace, 1)?;
            replicas_are(namespace, &["surplus"])?;

            namespace.apply(&own_server("broken", 1, 1))?;
            let service = namespace.wait_for("onlineinference own", "Ready=False/RolloutFailed")?;
            assert!(text(&service, "/status/conditions/0/message").contains("this version is broken"), "{service}");
            replicas_are(namespace, &["surplus"])?;
            assert_eq!(client::get(&url)?, "one");
            namespace.apply(&own_server("two", 1, 1))?;
            eventually("the new version answers", || {
                ensure!(client::get(&url)? == "two");
                Ok(())
            })?;
            replicas_are(namespace, &["surplus"])
        })
    })
}

#[test]
fn a_service_sleeps_wakes_and_follows_its_load() -> Result<()> {
    in_namespace("tide", |namespace| {
        start_lender(namespace)?;
        namespace.apply(&own_server("one", 0, 2))?;
        namespace.wait_for("onlineinference own", "Ready=True/Asleep")?;
        replicas_are(namespace, &[])?;
        let url = namespace.service_url("own")?;
        assert_eq!(client::get(&url)?, "one");

        let request = || client::get(&url).map(drop);
        client::repeating(8, Duration::ZERO, request, || replicas_are(namespace, &["surplus", "surplus"]))?;
        client::repeating(1, Duration::from_secs(1), request, || replicas_are(namespace, &["surplus"]))
    })
}

#[test]
fn a_real_model_rolls_and_a_missing_one_leaves_it_serving() -> Result<()> {
    in_namespace("roll", |namespace| {
        start_lender(namespace)?;
        namespace.apply(MODEL)?;
        let url = serving_url(namespace, "minilm")?;
        let old = namespace.ready_pod("gleaner.dev/role=surplus")?;
        client::repeating(
            1,
            Duration::from_secs(1),
            || client::embed(&url, "Still here.").map(drop),
            || {
                namespace.patch("onlineinference minilm", "{model: {uri: 'hf://Xenova/no-such-model'}}")?;
                let service = namespace.wait_for("onlineinference minilm", "Ready=False/RolloutFailed")?;
                assert!(text(&service, "/status/conditions/0/message").contains("no-such-model"), "{service}");
                let next = format!("hf://Xenova/all-MiniLM-L6-v2@{}", "f".repeat(40));
                namespace.patch("onlineinference minilm", &format!("{{model: {{uri: '{next}'}}}}"))?;
                eventually("the old replica has gone", || {
                    ensure!(namespace.get(&format!("pod {}", text(&old, "/metadata/name"))).is_err());
                    Ok(())
                })?;
                replicas_are(namespace, &["surplus"])
            },
        )
    })
}
