//! Gleaner dials pods by their addresses and in plain text, which Istio refuses under strict mTLS.

use gleaner_crds::names;
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::DynamicObject};

use super::{
    Check, Facts, Finding,
    flows::{Flow, flows},
};
use crate::objects::label;

const CHECK: Check = Check("Istio");
/// A policy in this namespace covers the whole mesh, unless Istio was installed with another `rootNamespace`.
const ROOT_NAMESPACE: &str = "istio-system";
const EXCLUDED_PORTS: &str = "traffic.sidecar.istio.io/excludeInboundPorts";

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    let mut findings = Vec::new();
    for Flow { purpose, from, to, port } in flows(facts) {
        let Some(to) = to.pod() else { continue };
        let namespace = to.namespace().unwrap_or_default();
        if !facts.is_judged(&namespace) || !is_strict(facts, to, port) {
            continue;
        }
        let refuse = |fix: String| CHECK.fail(format!("strict mTLS refuses port {port}, so {purpose}"), fix);
        let finding = match () {
            () if has_sidecar(to) && !is_excluded(to, port) => {
                refuse(format!("list the port in the pods' annotation {EXCLUDED_PORTS}, or give them no sidecar"))
            }
            () if is_ambient(to) && !is_ambient(from) => {
                let caller = from.namespace().unwrap_or_default();
                refuse(format!("kubectl label namespace {caller} istio.io/dataplane-mode=ambient"))
            }
            () if has_sidecar(from) && label(from, names::ROLE_LABEL) == Some("router") && !has_sidecar(to) => CHECK.warn(
                "the mesh guards the routers, but replicas have no sidecar and take plain text at their own addresses",
                "admit only routers to them with a NetworkPolicy, as the chart's networkPolicies does",
            ),
            () => continue,
        };
        findings.push(finding.about(namespace));
    }
    findings
}

fn has_sidecar(pod: &Pod) -> bool {
    let mut containers = pod.spec.iter().flat_map(|it| it.containers.iter().chain(it.init_containers.iter().flatten()));
    containers.any(|container| container.name == names::ISTIO_PROXY)
}

fn is_ambient(pod: &Pod) -> bool {
    pod.annotations().get(names::ISTIO_AMBIENT_ANNOTATION).is_some_and(|it| it == "enabled")
}

fn is_excluded(pod: &Pod, port: i32) -> bool {
    pod.annotations().get(EXCLUDED_PORTS).is_some_and(|ports| ports.split(',').any(|it| it.trim().parse() == Ok(port)))
}

/// The narrowest policy that sets a mode decides, and in each scope only the oldest counts.
fn is_strict(facts: &Facts, pod: &Pod, port: i32) -> bool {
    let oldest = |namespace: &str, for_workload: bool| {
        let applies = |policy: &&DynamicObject| {
            let wanted = policy.data["spec"]["selector"]["matchLabels"].as_object().filter(|it| !it.is_empty());
            policy.metadata.namespace.as_deref() == Some(namespace)
                && wanted.is_some() == for_workload
                && wanted.into_iter().flatten().all(|(key, value)| label(pod, key) == value.as_str())
        };
        facts
            .peer_authentications
            .iter()
            .filter(applies)
            .min_by_key(|it| it.creation_timestamp())
            .map(|it| &it.data["spec"])
    };
    let namespace = pod.namespace().unwrap_or_default();
    let workload = oldest(&namespace, true);
    let of_port = workload.map(|spec| &spec["portLevelMtls"][port.to_string()]);
    let wider = [workload, oldest(&namespace, false), oldest(ROOT_NAMESPACE, false)].into_iter().flatten();
    let mut modes = of_port.into_iter().chain(wider.map(|spec| &spec["mtls"])).filter_map(|it| it["mode"].as_str());
    modes.find(|mode| *mode != "UNSET") == Some("STRICT")
}
