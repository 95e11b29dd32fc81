//! The promises of docs/security.md.

use anyhow::{Result, ensure};
use gleaner_e2e::{
    cluster::{self, NODE, Namespace, SYSTEM, Tidy, kubectl, text},
    eventually,
    process::{gleaner, run},
};

const OPERATOR: &str = "--as system:serviceaccount:gleaner-system:gleaner-operator";
const TOKEN: &str = "hf_canary_6f1d";

/// This pod is on the host's network, where 10248 is the kubelet's port.
const NEIGHBOUR: &str = "
apiVersion: v1
kind: Pod
metadata: {name: llama, labels: {job: llama}}
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 1
  tolerations: [{operator: Exists}]
  nodeSelector: {kubernetes.io/hostname: lab-node}
  containers:
    - {name: c, image: 'docker.io/library/busybox:1.37', command: [sleep, '100000'], resources: {requests: {cpu: 4}}}
---
apiVersion: v1
kind: Secret
metadata: {name: neighbours}
stringData: {HF_TOKEN: not-yours}
";

fn is_refused(outcome: Result<String>, cause: &str) {
    let refusal = outcome.expect_err(cause).to_string();
    assert!(refusal.split_once(": ").is_some_and(|(_, said)| said.contains(cause)), "{cause}: {refusal}");
}

fn object(kind: &str, name: &str, spec: &str) -> String {
    format!("apiVersion: gleaner.dev/v1alpha1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {{{spec}}}")
}

/// Applies an object as a user who may edit the namespace `tenant`, and nothing else.
fn apply_as_tenant(kind: &str, name: &str, spec: &str) -> Result<String> {
    run("kubectl", &["--as", "tenant", "-n", "tenant", "apply", "--filename", "-"], &object(kind, name, spec))
}

pub fn an_agent_writes_only_its_own_nodes_status() -> Result<()> {
    let agent = cluster::component("agent-cores")?;
    let bound = format!("--bound-object-kind Pod --bound-object-name {}", text(&agent, "/metadata/name"));
    let token = SYSTEM.kubectl(&format!("create token gleaner-agent {bound}"))?;
    let write = |plan: &str, token: &str| {
        let patch = r#"{"status":{"cores":{"surplusCores":99}}}"#;
        // kubectl's own patch would first read the object, which an agent may not.
        let url = format!("https://10.77.0.1:6443/apis/gleaner.dev/v1alpha1/nodeplans/{plan}");
        let header = format!("Authorization: Bearer {token}");
        let flags = ["-skX", "PATCH", "-H", "Content-Type: application/merge-patch+json", "-H", &header, "-d", patch];
        run("curl", &[&flags[..], &[&format!("{url}?dryRun=All")]].concat(), "")
    };
    eventually("an agent cannot write another node's status", || {
        let answer = write("a-stand-in/status", &token)?;
        ensure!(answer.contains("only the status of its own node"), "{answer}");
        Ok(())
    })?;
    assert!(write(&format!("{NODE}/status"), &token)?.contains("\"NodePlan\""));
    assert!(write(NODE, &token)?.contains("forbidden"));
    let unbound = SYSTEM.kubectl("create token gleaner-agent")?;
    assert!(write(&format!("{NODE}/status"), &unbound)?.contains("only the status of its own node"));
    Ok(())
}

pub fn stay_in_their_namespace(neighbour: Namespace) -> Result<()> {
    let tenant = Namespace::create("tenant")?;
    let mut tidy = Tidy { namespace: tenant, has_passed: false };
    kubectl("label namespace tenant pod-security.kubernetes.io/enforce=restricted")?;
    tenant.kubectl("create rolebinding tenant --clusterrole edit --user tenant")?;
    neighbour.apply(NEIGHBOUR)?;
    eventually("the neighbour trains", || neighbour.ready_pod("job=llama"))?;

    cannot_reach_a_neighbours_pods(tenant)?;
    cannot_run_a_forbidden_pod(tenant)?;
    cannot_lend_a_neighbours_request(tenant)?;
    cannot_aim_a_scrape_elsewhere(neighbour)?;
    see_no_credentials_and_no_neighbours_secret(tenant)?;
    the_operator_is_confined_too(neighbour)?;
    tidy.has_passed = true;
    Ok(())
}

fn cannot_reach_a_neighbours_pods(tenant: Namespace) -> Result<()> {
    let selector = "selector: {matchLabels: {job: llama}}";
    eventually("the tenant may make a TrainingJob", || {
        apply_as_tenant("TrainingJob", "thief", &format!("{selector}, warmup: 1s"))
    })?;
    apply_as_tenant(
        "OnlineInference",
        "thief",
        &format!("slo: [{{target: 1s}}], gpu: {{server: Triton, {selector}}}"),
    )?;
    tenant.wait_for("trainingjob thief", "Lending=False/NoPods")?;
    tenant.wait_for("onlineinference thief", "Ready=False/NoPods")?;
    assert!(!cluster::get(&format!("nodeplan {NODE}"))?.to_string().contains("llama"));

    is_refused(apply_as_tenant("GleanerConfig", "default", "lenders: [{groupBy: job}]"), "forbidden");
    is_refused(apply_as_tenant("NodePlan", NODE, ""), "forbidden");
    is_refused(tenant.kubectl("--as tenant create configmap x.offlineinference-reader"), "only the operator may");
    is_refused(
        tenant.kubectl(r#"--as tenant patch gtj thief --subresource status --type merge -p {"status":{"pods":1}}"#),
        "forbidden",
    );
    let told = gleaner(&["--as", "tenant", "-n", "tenant", "explain", "gtj/thief"], "")?;
    assert!(told.contains("NoPods") && told.contains("you cannot list nodeplans"), "{told}");
    Ok(())
}

fn cannot_run_a_forbidden_pod(tenant: Namespace) -> Result<()> {
    let template = "template: {spec: {containers: [{name: c, image: busybox, securityContext: {privileged: true}}]}}";
    apply_as_tenant("OnlineInference", "root", &format!("slo: [{{target: 1s}}], gpu: {{server: Triton, {template}}}"))?;
    apply_as_tenant("TrainingJob", "root", template)?;
    eventually("Pod Security refuses the replica and the trainer", || {
        let status = tenant.get("onlineinference root")?["status"].to_string();
        let events = tenant.kubectl("get events --field-selector involvedObject.name=root-train")?;
        ensure!(
            status.contains("violates PodSecurity") && events.contains("violates PodSecurity"),
            "{status} {events}"
        );
        Ok(())
    })?;
    assert_eq!(tenant.kubectl("get pods --output name --selector gleaner.dev/role!=router")?, "");
    tenant.kubectl("delete gon/root gtj/root").map(drop)
}

fn cannot_lend_a_neighbours_request(tenant: Namespace) -> Result<()> {
    let pod = "terminationGracePeriodSeconds: 1, nodeSelector: {kubernetes.io/hostname: lab-node},
        securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}},
        containers: [{name: c, image: 'docker.io/library/busybox:1.37', command: [sleep, '100000'],
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}}]";
    apply_as_tenant("TrainingJob", "idler", &format!("warmup: 1s, template: {{spec: {{{pod}}}}}"))?;
    tenant.wait_for("trainingjob idler", "Lending=True")?;
    // The node's own daemons can take the surplus for a while.
    let surplus = eventually("the node has a surplus", || {
        let surplus = cluster::get(&format!("nodeplan {NODE}"))?["status"]["cores"]["surplusCores"].take();
        ensure!(surplus.as_u64() > Some(0));
        Ok(surplus)
    })?;
    // Of four cores, the idler keeps one, and the neighbour's four CPUs are two.
    assert_eq!(surplus, 1);
    tenant.kubectl("delete gtj/idler").map(drop)
}

fn cannot_aim_a_scrape_elsewhere(neighbour: Namespace) -> Result<()> {
    let job = |path: &str| {
        let progress = format!("progress: {{prometheus: {{port: 10248, path: '{path}', metric: steps}}}}");
        neighbour.apply(&object(
            "TrainingJob",
            "llama",
            &format!("selector: {{matchLabels: {{job: llama}}}}, warmup: 1s, {progress}"),
        ))
    };
    is_refused(job("@10.77.0.1:8080/"), "spec.progress.prometheus.path");
    job("/healthz")?;
    let planned = eventually("the neighbour's job is in its node's plan", || {
        let job = cluster::get(&format!("nodeplan {NODE}"))?["spec"]["cores"]["jobs"][0].clone();
        ensure!(job["name"] == "platform/llama", "{job}");
        Ok(job)
    })?;
    assert_eq!((&planned["counter"]["port"], &planned["addresses"]), (&10248.into(), &serde_json::json!([])));
    Ok(())
}

fn see_no_credentials_and_no_neighbours_secret(tenant: Namespace) -> Result<()> {
    let serve = |model: &str| {
        apply_as_tenant(
            "OnlineInference",
            "leaky",
            &format!("model: {{{model}}}, slo: [{{target: 1s}}], cpu: {{memory: 256Mi}}"),
        )
    };
    let fails_with = |cause: &str| {
        eventually(&format!("the service fails with {cause:?}"), || {
            let status = tenant.get("onlineinference leaky")?["status"]["conditions"].to_string();
            ensure!(status.contains(cause), "{status}");
            Ok(())
        })
    };
    is_refused(serve("uri: 'https://me:secret@models.example/a'"), "must hold no credentials");
    is_refused(serve("uri: 'hf://a/b', endpoint: 'https://me:secret@hub.example'"), "spec.model.endpoint");
    is_refused(serve("uri: 'hf://a/b', secretRef: {name: neighbours, namespace: platform}"), "secretRef.namespace");
    serve("uri: 'hf://no/such', secretRef: {name: neighbours}")?;
    fails_with(r#"secret \"neighbours\" not found"#)?;

    tenant.kubectl(&format!("create secret generic neighbours --from-literal HF_TOKEN={TOKEN}"))?;
    fails_with("no/such")?;
    // The pod that resolves the model's commit may fail before the replica has started.
    let replicas_log = eventually("the replica has failed too", || {
        let log = tenant.kubectl("logs --selector gleaner.dev/role=surplus --tail -1")?;
        ensure!(log.contains("no/such"), "{log}");
        Ok(log)
    })?;
    let everything = [
        kubectl("get gleaner,pods,deployments,configmaps,events --all-namespaces --output json")?,
        replicas_log,
        SYSTEM.kubectl("logs --selector app.kubernetes.io/name=gleaner --all-containers --tail -1")?,
    ];
    assert!(everything.iter().all(|said| !said.contains(TOKEN)), "the token has leaked");
    Ok(())
}

fn the_operator_is_confined_too(neighbour: Namespace) -> Result<()> {
    is_refused(neighbour.kubectl(&format!("{OPERATOR} get secret neighbours")), "forbidden");
    is_refused(
        neighbour.kubectl(&format!("{OPERATOR} delete pod llama --dry-run=server")),
        "only the pods and Jobs that it made",
    );
    is_refused(
        neighbour.kubectl(&format!("{OPERATOR} label pod llama gleaner.dev/active=true --dry-run=server")),
        "only the pods and Jobs that it made",
    );
    // The operator may not get a node, as `kubectl label` would, but it may list them.
    let relabel = format!("{OPERATOR} label nodes --selector kubernetes.io/hostname={NODE} a=b --dry-run=server");
    is_refused(kubectl(&relabel), "not change its labels or taints");
    let operator = cluster::component("operator")?;
    let mut copy =
        serde_json::json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "copy"}, "spec": operator["spec"]});
    copy["spec"]
        .as_object_mut()
        .into_iter()
        .for_each(|spec| spec.retain(|field, _| !field.starts_with("serviceAccount")));
    run("kubectl", &["-n", "tenant", "create", "--dry-run=server", "--filename", "-"], &copy.to_string()).map(drop)
}
