//! Whether NetworkPolicies let a TCP connection through, as their specification has it.

use std::net::IpAddr;

use k8s_openapi::{
    api::{
        core::v1::{Namespace, Pod},
        networking::v1::{IPBlock, NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec},
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::{Resource, ResourceExt};

pub(super) struct Network<'a> {
    pub policies: &'a [NetworkPolicy],
    pub namespaces: &'a [Namespace],
}

#[derive(Clone, Copy)]
pub(super) enum End<'a> {
    Pod(&'a Pod),
    Address(IpAddr),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Direction {
    Ingress,
    Egress,
}

type Rule<'a> = (&'a Option<Vec<NetworkPolicyPeer>>, &'a Option<Vec<NetworkPolicyPort>>);

impl Network<'_> {
    /// Returns the namespace whose policies deny a connection, and in which direction.
    pub fn obstacle(&self, from: &Pod, to: End, port: i32) -> Option<(String, Direction)> {
        let stop = |pod: &Pod, direction, peer| {
            let selecting = self.policies.iter().filter(|policy| policy.metadata.namespace == pod.metadata.namespace);
            let specs =
                selecting.flat_map(|policy| &policy.spec).filter(|spec| selects(spec.pod_selector.as_ref(), pod));
            let isolating: Vec<_> = specs.filter_map(|spec| rules(spec, direction)).collect();
            let allows = |(peers, ports): &Rule| {
                is_any(peers, |it| self.is_peer(it, pod, peer)) && is_any(ports, |it| is_port(it, to, port))
            };
            let is_exempt = pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true));
            let is_open = is_exempt || isolating.is_empty() || isolating.iter().flatten().any(allows);
            (!is_open).then(|| (pod.namespace().unwrap_or_default(), direction))
        };
        stop(from, Direction::Egress, to).or_else(|| stop(to.pod()?, Direction::Ingress, End::Pod(from)))
    }

    fn is_peer(&self, peer: &NetworkPolicyPeer, own: &Pod, other: End) -> bool {
        if let Some(block) = &peer.ip_block {
            return other.address().is_some_and(|address| is_in_block(block, address));
        }
        let Some(pod) = other.pod() else { return false };
        let namespace = self.namespaces.iter().find(|namespace| namespace.metadata.name == pod.metadata.namespace);
        let is_in_namespace = match &peer.namespace_selector {
            Some(selector) => namespace.is_some_and(|namespace| selects(Some(selector), namespace)),
            None => pod.metadata.namespace == own.metadata.namespace,
        };
        is_in_namespace && selects(peer.pod_selector.as_ref(), pod)
    }
}

impl<'a> End<'a> {
    pub fn pod(self) -> Option<&'a Pod> {
        if let Self::Pod(pod) = self { Some(pod) } else { None }
    }

    pub fn address(self) -> Option<IpAddr> {
        match self {
            Self::Pod(pod) => pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok(),
            Self::Address(address) => Some(address),
        }
    }
}

/// Returns a policy's rules for a direction, or `None` if it does not cover that direction. The API
/// server has filled in `policyTypes`.
fn rules(spec: &NetworkPolicySpec, direction: Direction) -> Option<Vec<Rule<'_>>> {
    spec.policy_types.as_ref()?.contains(&format!("{direction:?}")).then(|| match direction {
        Direction::Ingress => spec.ingress.iter().flatten().map(|rule| (&rule.from, &rule.ports)).collect(),
        Direction::Egress => spec.egress.iter().flatten().map(|rule| (&rule.to, &rule.ports)).collect(),
    })
}

/// Returns true if any entry matches. An empty or absent list matches everything.
fn is_any<T>(list: &Option<Vec<T>>, matches: impl Fn(&T) -> bool) -> bool {
    list.as_ref().is_none_or(|list| list.is_empty() || list.iter().any(matches))
}

fn selects(selector: Option<&LabelSelector>, object: &impl Resource) -> bool {
    selector.is_none_or(|selector| gleaner_crds::selects(selector, object.labels()))
}

fn is_port(rule: &NetworkPolicyPort, to: End, port: i32) -> bool {
    let containers = to.pod().into_iter().flat_map(|pod| &pod.spec).flat_map(|spec| &spec.containers);
    let mut declared = containers.flat_map(|container| container.ports.iter().flatten());
    rule.protocol.as_deref().is_none_or(|protocol| protocol == "TCP")
        && rule.port.as_ref().is_none_or(|wanted| match wanted {
            IntOrString::Int(first) => (*first..=rule.end_port.unwrap_or(*first)).contains(&port),
            IntOrString::String(name) => declared.any(|it| it.name.as_ref() == Some(name) && it.container_port == port),
        })
}

fn is_in_block(block: &IPBlock, address: IpAddr) -> bool {
    let holds = |cidr: &String| {
        let (base, length) = cidr.split_once('/')?;
        let shared_bits = match (base.parse().ok()?, address) {
            (IpAddr::V4(base), IpAddr::V4(address)) => (base.to_bits() ^ address.to_bits()).leading_zeros(),
            (IpAddr::V6(base), IpAddr::V6(address)) => (base.to_bits() ^ address.to_bits()).leading_zeros(),
            _ => return None,
        };
        Some(shared_bits >= length.parse().ok()?)
    };
    holds(&block.cidr) == Some(true) && block.except.iter().flatten().all(|cidr| holds(cidr) != Some(true))
}
