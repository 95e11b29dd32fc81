//! Kubernetes' version, the CRDs, and the chart's pods.

use gleaner_crds::names;
use kube::ResourceExt;
use serde_json::Value;

use super::{Check, Facts, Finding};
use crate::objects::{self, label};

const OLDEST_KUBERNETES: (u32, u32) = (1, 30);

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    [kubernetes(facts), operator(facts)].into_iter().chain(definitions(facts)).chain(pod_security(facts)).collect()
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
            (_, Some(field)) => check.warn(format!("this command does not know {field}"), "upgrade it").about(kind),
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
