//! The list of replicas that the operator hands to a service's routers, in a ConfigMap. Routers ignore fields that
//! they do not know, so adding one needs no new version.

use std::net::SocketAddr;

use k8s_openapi::api::core::v1::{Container, PodSpec};
use serde::{Deserialize, Serialize};

use crate::{Objective, Scaling, Span, names};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Backends {
    pub version: u32,
    pub backends: Vec<Backend>,
    /// This is the tightest of the service's latency targets.
    pub target: Option<Span>,
    /// This is the service's `spec.slo`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub objectives: Vec<Objective>,
    /// These pods have lost their cores, whether they are still listed or not. Only a request that is stuck at one of
    /// them is also sent to another replica.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub displaced: Vec<String>,
    /// A request may wait this long for a replica to appear.
    pub hold_for: Span,
}

impl Backends {
    pub const KEY: &str = "backends.json";
    pub const VERSION: u32 = 1;
}

impl Default for Backends {
    fn default() -> Self {
        Self {
            version: Self::VERSION,
            backends: Vec::new(),
            target: None,
            objectives: Vec::new(),
            displaced: Vec::new(),
            hold_for: Scaling::default().hold_for,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backend {
    pub pod: String,
    pub address: SocketAddr,
    /// This is set only if gRPC has a port of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grpc_port: Option<u16>,
    /// A GPU replica has no core count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cores: Option<u32>,
    /// Those cores are lent by training, and not reserved.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_lent: bool,
    /// A replica gets only the requests that lower tiers could not answer in time.
    #[serde(default)]
    pub tier: u32,
    /// By its profile, an LLM replica keeps the targets with this many generations from each router.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub most_in_flight: Option<u32>,
}

/// Routers listen on this port, as does a replica that declares none.
pub const DEFAULT_PORT: i32 = 8000;

/// Returns the pod's own first container. Istio may put its sidecar before it.
pub fn main_container(spec: &PodSpec) -> Option<&Container> {
    spec.containers.iter().find(|container| container.name != names::ISTIO_PROXY)
}

/// Returns the main container's port named `http`, or else its first port.
pub fn request_port(spec: &PodSpec) -> Option<i32> {
    let ports = main_container(spec)?.ports.as_ref()?;
    ports.iter().find(|port| port.name.as_deref() == Some("http")).or(ports.first()).map(|port| port.container_port)
}
