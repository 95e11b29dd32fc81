//! The list of replicas that the operator hands to a service's routers, in a ConfigMap.

use std::{net::SocketAddr, time::Duration};

use k8s_openapi::api::core::v1::PodSpec;
use serde::{Deserialize, Serialize};

use crate::{Scaling, Span};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Backends {
    pub version: u32,
    pub backends: Vec<Backend>,
    /// The service's tightest latency target.
    pub target: Option<Span>,
    /// How long a request may wait for a replica to appear.
    pub hold_for: Span,
}

impl Backends {
    pub const KEY: &str = "backends.json";
    pub const VERSION: u32 = 1;

    /// By which a router judges that a replica has stalled.
    pub fn stall_timeout(&self) -> Duration {
        self.target.map_or(Duration::from_secs(60), |target| target.0)
    }
}

impl Default for Backends {
    fn default() -> Self {
        Self { version: Self::VERSION, backends: Vec::new(), target: None, hold_for: Scaling::default().hold_for }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backend {
    pub pod: String,
    pub address: SocketAddr,
    /// If gRPC has a port of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grpc_port: Option<u16>,
    /// Absent for a GPU replica.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cores: Option<u32>,
    /// It gets only what lower tiers could not answer in time.
    #[serde(default)]
    pub tier: u32,
}

/// Of routers, and of a replica that declares none.
pub const DEFAULT_PORT: i32 = 8000;

/// The first container's port named `http`, or else its first port.
pub fn request_port(spec: &PodSpec) -> Option<i32> {
    let ports = spec.containers.first()?.ports.as_ref()?;
    ports.iter().find(|port| port.name.as_deref() == Some("http")).or(ports.first()).map(|port| port.container_port)
}
