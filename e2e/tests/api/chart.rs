//! What the chart grants and asks for on other platforms.

use anyhow::{Context, Result, ensure};
use gleaner_e2e::{
    cluster::{Namespace, helm, kubectl},
    eventually,
    process::run,
};
use serde_json::{Value, json};

fn render(templates: &[&str]) -> Result<String> {
    let only: String = templates.iter().map(|name| format!(" --show-only templates/{name}.yaml")).collect();
    helm("helm", &format!("template charts/gleaner --set image.architectures={{arm64}}{only}"))
}

/// OpenShift asks the authorizer exactly this, in `ConstraintAppliesTo` of openshift/apiserver-library-go's
/// `pkg/securitycontextconstraints/sccmatching/matcher.go`.
#[test]
fn only_the_agents_may_use_openshifts_privileged_scc() -> Result<()> {
    let may_use = |account: &str, namespace: &str| {
        let attributes = json!({
            "verb": "use", "group": "security.openshift.io", "resource": "securitycontextconstraints",
            "name": "privileged", "namespace": namespace,
        });
        let spec = json!({"user": format!("system:serviceaccount:gleaner-system:{account}"), "resourceAttributes": attributes});
        let review = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec});
        run("kubectl", &["create", "--filename", "-", "--output", "jsonpath={.status.allowed}"], &review.to_string())
    };
    let namespace = Namespace::create("gleaner-system")?;
    let rights = render(&["agent-rbac", "operator-rbac"])?;
    namespace.apply(&rights)?;
    let answers = [
        may_use("gleaner-agent", namespace.0),
        may_use("gleaner-agent", "other"),
        may_use("gleaner-operator", namespace.0),
    ];
    run("kubectl", &["delete", "--filename", "-"], &rights)?;
    kubectl("delete namespace gleaner-system --wait=false")?;
    assert_eq!(answers.into_iter().collect::<Result<Vec<_>>>()?, ["true", "false", "false"]);
    Ok(())
}

#[test]
fn each_pod_keeps_to_the_images_architectures_and_gets_no_sidecar() -> Result<()> {
    let manifests = render(&["agent-cores", "agent-gpus", "operator", "uninstall"])?;
    let objects = run("kubectl", &["create", "--dry-run=client", "--filename", "-", "--output", "json"], &manifests)?;
    let mut objects =
        serde_json::Deserializer::from_str(&objects).into_iter::<Value>().collect::<Result<Vec<_>, _>>()?;
    objects.retain(|object| object["spec"]["template"].is_object());
    assert_eq!(objects.len(), 4);
    for pod in objects.iter().map(|object| &object["spec"]["template"]) {
        let required = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let rule = json!({"key": "kubernetes.io/arch", "operator": "In", "values": ["arm64"]});
        let terms = required["nodeSelectorTerms"].as_array().context("there is no affinity")?;
        assert!(!terms.is_empty() && terms.iter().all(|term| term["matchExpressions"][0] == rule), "{terms:?}");
        assert_eq!(pod["metadata"]["labels"]["sidecar.istio.io/inject"], "false");
    }
    Ok(())
}

#[test]
fn the_gpus_agent_goes_to_each_platforms_gpu_nodes_and_to_no_other() -> Result<()> {
    let nodes = [
        ("gpu-aks", "kubernetes.azure.com/accelerator", "nvidia"),
        ("gpu-eks", "nvidia.com/gpu.present", "true"),
        ("gpu-gke", "cloud.google.com/gke-accelerator", "nvidia-l4"),
        ("gpu-karpenter", "karpenter.k8s.aws/instance-gpu-manufacturer", "nvidia"),
        ("gpu-talos", "extensions.talos.dev/nvidia-container-toolkit-lts", "580.105.08-v1.18.1"),
        ("other-amd", "karpenter.k8s.aws/instance-gpu-manufacturer", "amd"),
        ("other-emptied", "nvidia.com/gpu.present", "false"),
    ];
    let objects = nodes.map(|(name, key, value)| {
        let labels = json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": "arm64", key: value});
        let status = json!({"allocatable": {"cpu": 1, "memory": "1Gi", "pods": 1}});
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status})
    });
    let nodes_list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    let namespace = Namespace::create("gpu-nodes")?;
    namespace.kubectl("create serviceaccount gleaner-agent")?;
    let manifests = format!("{nodes_list}\n{}", render(&["agent-gpus"])?.replace("gleaner-system", namespace.0));
    namespace.apply(&format!("---\n{manifests}"))?;
    let outcome = eventually("the GPU nodes have an agent", || {
        let pods = namespace.pods("app.kubernetes.io/component=agent-gpus")?;
        let mut placed: Vec<_> = pods.iter().filter_map(|pod| pod["spec"]["nodeName"].as_str()).collect();
        placed.sort_unstable();
        let wanted = nodes.iter().map(|(name, ..)| *name).filter(|name| name.starts_with("gpu-"));
        ensure!(wanted.eq(placed.iter().copied()), "{placed:?}");
        Ok(())
    });
    // No kubelet would ever confirm that these pods have ended.
    namespace.kubectl("delete daemonset,pods --all --force --grace-period 0")?;
    kubectl("delete namespace gpu-nodes --wait=false")?;
    kubectl(&format!("delete node {}", nodes.map(|(name, ..)| name).join(" ")))?;
    outcome
}

#[test]
fn gke_gets_the_quota_without_which_it_refuses_critical_pods() -> Result<()> {
    for (version, has_quota) in [("v1.34.1-gke.3355000", true), ("v1.34.1", false)] {
        let manifests = helm("helm", &format!("template charts/gleaner --kube-version {version}"))?;
        assert_eq!(manifests.contains("name: gleaner-critical-pods"), has_quota, "{version}");
    }
    Ok(())
}
