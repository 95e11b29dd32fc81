//! Probes, routers and agents reach a pod at its first address, so a server must listen on that family.

use gleaner_crds::{main_container, names};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{Check, Facts, Finding, network_policy::End};
use crate::objects::{is_ready, label};

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    let judge = |pod: &Pod| {
        let service = label(pod, names::ONLINE_INFERENCE_LABEL)?;
        let namespace = pod.namespace().filter(|namespace| facts.is_judged(namespace))?;
        let main = main_container(pod.spec.as_ref()?)?;
        let binds_ipv4 = main.command.iter().chain(&main.args).flatten().any(|word| word.contains("0.0.0.0"));
        (End::Pod(pod).address()?.is_ipv6() && binds_ipv4 && !is_ready(pod)).then(|| {
            let fix = "give the server the address :: in its template, or for Triton ipv6:::";
            let message = "its replicas have IPv6 addresses, and their command listens on 0.0.0.0";
            Check("IPv6").fail(message, fix).about(format!("{namespace}/{service}"))
        })
    };
    facts.pods.iter().filter_map(judge).collect()
}
