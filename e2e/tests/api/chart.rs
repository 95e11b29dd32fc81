//! What the chart grants and asks for on other platforms.

use anyhow::Result;
use gleaner_e2e::{
    cluster::{Namespace, helm, kubectl},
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
        assert_eq!(required["nodeSelectorTerms"], json!([{"matchExpressions": [rule]}]));
        assert_eq!(pod["metadata"]["labels"]["sidecar.istio.io/inject"], "false");
    }
    Ok(())
}
