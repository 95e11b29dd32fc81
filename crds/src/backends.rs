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
    /// This is the tightest of the service's latency targets.
    pub target: Option<Span>,
    /// A request may wait this long for a replica to appear.
    pub hold_for: Span,
}

impl Backends {
    pub const KEY: &str = "backends.json";
    pub const VERSION: u32 = 1;

    /// Returns the time by which a router judges that a replica has stalled.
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
    /// This is set only if gRPC has a port of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grpc_port: Option<u16>,
    /// A GPU replica has no core count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cores: Option<u32>,
    /// A replica gets only the requests that lower tiers could not answer in time.
    #[serde(default)]
    pub tier: u32,
}

/// Routers listen on this port, as does a replica that declares none.
pub const DEFAULT_PORT: i32 = 8000;

/// Returns the first container's port named `http`, or else its first port.
pub fn request_port(spec: &PodSpec) -> Option<i32> {
    let ports = spec.containers.first()?.ports.as_ref()?;
    ports.iter().find(|port| port.name.as_deref() == Some("http")).or(ports.first()).map(|port| port.container_port)
}
