//! The connections that Gleaner's running pods need, against the cluster's NetworkPolicies.

use gleaner_crds::{DEFAULT_PORT, names, request_port};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{
    Check, Facts, Finding,
    network_policy::{End, Network},
};
use crate::objects::label;

const CHECK: Check = Check("Network");
const FIX: &str = "set the chart's networkPolicies.enabled, and list tenants' namespaces in networkPolicies.namespaces";

pub(super) struct Flow<'a> {
    /// The purpose says what fails if the connection is denied.
    pub purpose: &'static str,
    pub from: &'a Pod,
    pub to: End<'a>,
    pub port: i32,
}

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    let Some(policies) = facts.network_policies.as_ref().filter(|_| facts.is_installed()) else { return Vec::new() };
    let network = Network { policies, namespaces: &facts.namespaces };
    let blocked = flows(facts).into_iter().filter_map(|Flow { purpose, from, to, port }| {
        let (namespace, direction) =
            network.obstacle(from, to, port).filter(|(namespace, _)| facts.is_judged(namespace))?;
        Some(
            CHECK
                .fail(format!("NetworkPolicies deny {direction:?} on port {port}, so {purpose}"), FIX)
                .about(namespace),
        )
    });
    let blocked: Vec<_> = blocked.collect();
    if blocked.is_empty() { vec![CHECK.pass("no NetworkPolicy denies what the running pods need")] } else { blocked }
}

pub(super) fn flows(facts: &Facts) -> Vec<Flow<'_>> {
    let mut flows = Vec::new();
    let operator = facts.component(names::OPERATOR_COMPONENT).next();
    let is_router = |pod: &Pod| label(pod, names::ROLE_LABEL) == Some("router");
    let is_replica = |pod: &Pod| matches!(label(pod, names::ROLE_LABEL), Some("surplus" | "reserved" | "gpu"));
    let has_budget = facts.config.as_ref().is_some_and(|config| config.spec.power_budget.is_some());
    for pod in &facts.pods {
        let polled = match () {
            () if is_router(pod) => Some("the operator cannot see a service's load"),
            () if facts.is_component(pod, names::CORES_AGENT) => Some("the operator cannot read the guard's samples"),
            () if has_budget && facts.is_component(pod, names::GPUS_AGENT) => {
                Some("the operator cannot read GPUs' draw")
            }
            () => label(pod, names::OFFLINE_INFERENCE_LABEL).map(|_| "the operator cannot see a batch job's progress"),
        };
        flows.extend(operator.zip(polled).map(|(from, purpose)| Flow {
            purpose,
            from,
            to: End::Pod(pod),
            port: names::METRICS_PORT,
        }));
        if is_router(pod) || names::COMPONENTS.iter().any(|name| facts.is_component(pod, name)) {
            flows.extend(to_the_api_server(facts, pod));
        }
        if is_router(pod) {
            let service = |it: &'_ Pod| (it.namespace(), label(it, names::ONLINE_INFERENCE_LABEL).map(String::from));
            let own = service(pod);
            let served =
                facts.pods.iter().filter(|it| it.metadata.namespace == own.0 && is_replica(it) && service(it) == own);
            flows.extend(served.map(|replica| {
                let port = replica.spec.as_ref().and_then(request_port).unwrap_or(DEFAULT_PORT);
                Flow { purpose: "routers cannot reach replicas", from: pod, to: End::Pod(replica), port }
            }));
        }
    }
    flows.extend(scrapes(facts));
    flows
}

fn to_the_api_server<'a>(facts: &'a Facts, from: &'a Pod) -> Option<Flow<'a>> {
    let slice = facts.api_servers.first()?;
    let address = slice.endpoints.first()?.addresses.first()?.parse().ok()?;
    let port = slice.ports.as_ref()?.first()?.port?;
    Some(Flow { purpose: "Gleaner's pods cannot reach the API server", from, to: End::Address(address), port })
}

fn scrapes(facts: &Facts) -> Vec<Flow<'_>> {
    let at = |address: &String| {
        facts.pods.iter().find(|pod| pod.status.as_ref().is_some_and(|it| it.pod_ip.as_ref() == Some(address)))
    };
    let mut flows = Vec::new();
    for plan in &facts.plans {
        let mut add = |agent, purpose, address, port: Option<i32>| {
            let ends = facts.agent_on(&plan.name_any(), agent).zip(at(address)).zip(port);
            flows.extend(ends.map(|((from, to), port)| Flow { purpose, from, to: End::Pod(to), port }));
        };
        for (job, address) in plan.spec.cores.jobs.iter().flat_map(|job| job.addresses.iter().map(move |it| (job, it)))
        {
            add(
                names::CORES_AGENT,
                "the guard cannot read training's progress",
                address,
                job.counter.as_ref().map(|it| it.port),
            );
        }
        for server in &plan.spec.gpu_servers {
            add(names::GPUS_AGENT, "the governor cannot read a server's load", &server.address, server.metrics.port);
        }
    }
    flows
}
