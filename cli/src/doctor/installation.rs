//! Kubernetes' version, the CRDs, and the chart's pods.

use gleaner_crds::names;
use k8s_openapi::api::core::v1::ResourceQuota;
use kube::ResourceExt;
use serde_json::Value;

use super::{Check, Facts, Finding};
use crate::objects::{self, label};

const OLDEST_KUBERNETES: (u32, u32) = (1, 30);

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    [kubernetes(facts), operator(facts)]
        .into_iter()
        .chain(definitions(facts))
        .chain(pod_security(facts))
        .chain(critical_quota(facts))
        .collect()
}

fn kubernetes(facts: &Facts) -> Finding {
    let check = Check("Kubernetes");
    let (major, minor) = facts.kubernetes;
    if facts.kubernetes < OLDEST_KUBERNETES {
        return check.fail(format!("{major}.{minor} is too old"), "upgrade to 1.30 or later");
    }
    check.pass(format!("{major}.{minor}"))
}

fn operator(facts: &Facts) -> Finding {
    let check = Check("Operator");
    let pods = Vec::from_iter(facts.component(names::OPERATOR_COMPONENT));
    let ready = pods.iter().filter(|pod| objects::is_ready(pod)).count();
    let stalled = pods.iter().find(|pod| pod.metadata.name == facts.leader && !objects::is_ready(pod));
    match stalled.or(pods.first()) {
        _ if !facts.is_installed() => {
            check.warn("Gleaner is not installed", "install the chart, and run this again for the agents' findings")
        }
        None => check.fail("it has no pod", "see the Events of the Deployment gleaner-operator"),
        Some(pod) if ready == 0 || stalled.is_some() => check.fail(
            objects::why_not_running(pod).unwrap_or(match stalled {
                Some(_) => "the leader is not ready: it cannot fill its caches, or one of its loops has stalled".into(),
                None => "no replica is ready".into(),
            }),
            format!("kubectl -n {} logs {}", pod.namespace().unwrap_or_default(), pod.name_any()),
        ),
        Some(_) => check.pass(format!("{ready} of {} replicas are ready", pods.len())),
    }
}

fn definitions(facts: &Facts) -> Vec<Finding> {
    let check = Check("CRDs");
    let fix = "upgrade the chart with crds.enabled=true, or apply crds/ of the same version";
    let judge = |(known, installed): &(Value, Option<Value>)| {
        let kind = known["spec"]["names"]["kind"].as_str().unwrap_or_default();
        let Some(installed) = installed else {
            return facts.is_installed().then(|| check.fail("missing", fix).about(kind));
        };
        let [known, installed] = [known, installed].map(|it| &it["spec"]["versions"][0]["schema"]["openAPIV3Schema"]);
        Some(match (first_missing(known, installed), first_missing(installed, known)) {
            (Some(field), _) => check.fail(format!("it is stale: the API server would drop {field}"), fix).about(kind),
            (_, Some(field)) => {
                check.warn(format!("this command does not know {field}"), "upgrade this command").about(kind)
            }
            _ => check.pass("they have every field of this version"),
        })
    };
    facts.definitions.iter().filter_map(judge).collect()
}

/// Returns the path of a field that `whole` has and `other` lacks.
fn first_missing(whole: &Value, other: &Value) -> Option<String> {
    let [whole, other] = [whole, other].map(|schema| &schema.get("items").unwrap_or(schema)["properties"]);
    whole.as_object()?.iter().find_map(|(name, field)| match other.get(name) {
        None => Some(format!(".{name}")),
        Some(other) => first_missing(field, other).map(|rest| format!(".{name}{rest}")),
    })
}

fn pod_security(facts: &Facts) -> Option<Finding> {
    const LABEL: &str = "pod-security.kubernetes.io/enforce";
    let name = &facts.release_namespace;
    let level = label(facts.namespaces.iter().find(|namespace| namespace.name_any() == *name)?, LABEL)?;
    let fix = format!("kubectl label namespace {name} {LABEL}=privileged --overwrite");
    (level != "privileged")
        .then(|| Check("Pod Security").fail(format!("the level {level} refuses the agents"), fix).about(name))
}

/// Outside `kube-system`, GKE admits a pod of a critical priority only under a quota that names that priority.
fn critical_quota(facts: &Facts) -> Option<Finding> {
    const CRITICAL: [&str; 2] = ["system-node-critical", "system-cluster-critical"];
    let namespace = &facts.release_namespace;
    let is_for_critical_pods = |quota: &ResourceQuota| {
        let scopes =
            quota.spec.iter().flat_map(|it| &it.scope_selector).flat_map(|it| it.match_expressions.iter().flatten());
        quota.metadata.namespace.as_ref() == Some(namespace)
            && scopes.flat_map(|scope| scope.values.iter().flatten()).any(|it| CRITICAL.contains(&it.as_str()))
    };
    // A refused pod never exists, so the CRDs may be the only sign of the chart.
    let has_chart = facts.is_installed() || facts.definitions.iter().any(|(_, installed)| installed.is_some());
    let pods = Vec::from_iter(names::COMPONENTS.into_iter().flat_map(|name| facts.component(name)));
    let mut priorities = pods.iter().filter_map(|pod| pod.spec.as_ref()?.priority_class_name.as_deref());
    let may_need_one = pods.is_empty() || priorities.any(|it| CRITICAL.contains(&it));
    let is_limited = facts.is_gke() && namespace != "kube-system" && !facts.quotas.iter().any(is_for_critical_pods);
    (has_chart && may_need_one && is_limited).then(|| {
        let message = "it has no ResourceQuota for critical pods, so GKE refuses those of the chart";
        let fix = "render the chart with the cluster's --kube-version, or change operator.priorityClassName and agents.priorityClassName";
        Check("GKE").warn(message, fix).about(namespace)
    })
}
