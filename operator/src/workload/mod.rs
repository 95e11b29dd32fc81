//! The pieces from which the operator builds pods.

mod command;
pub mod fields;
mod istio;
pub mod jobs;
pub mod kueue;
pub mod model;
pub mod quota;
pub mod resources;
pub mod server;
mod template;

use std::net::IpAddr;

use clap::Args;
pub use gleaner_crds::names::METRICS_PORT;
use k8s_openapi::api::core::v1::{ContainerPort, EnvVar};
pub use template::Template;

/// Settings that come from the chart.
#[derive(Args)]
pub struct Defaults {
    /// The image of gleaner-server and gleaner-router
    #[arg(long, env = "GLEANER_IMAGE")]
    pub image: String,
    #[arg(long, env = "GLEANER_IMAGE_PULL_POLICY", default_value = "IfNotPresent")]
    pub image_pull_policy: String,
    /// Secrets with which to pull it, which each namespace must have a copy of
    #[arg(long, env = "GLEANER_IMAGE_PULL_SECRETS", value_delimiter = ',')]
    pub image_pull_secrets: Vec<String>,
    /// The architectures that it is built for, such as amd64. By default, any node is taken to run it
    #[arg(long, env = "GLEANER_IMAGE_ARCHITECTURES", value_delimiter = ',')]
    pub image_architectures: Vec<String>,
    /// This pod's address. If it is an IPv6 one, GPU servers are told to listen on IPv6
    #[arg(long, env = "GLEANER_POD_IP")]
    pub pod_ip: Option<IpAddr>,
    /// The PriorityClass of borrowers
    #[arg(long, env = "GLEANER_PRIORITY_CLASS", default_value = "gleaner-borrower")]
    pub priority_class: String,
    /// Routers for each online service
    #[arg(long, env = "GLEANER_ROUTER_REPLICAS", default_value_t = 2)]
    pub router_replicas: i32,
    /// A Hugging Face mirror, for models that name no endpoint
    #[arg(long, env = "HF_ENDPOINT")]
    pub hugging_face_endpoint: Option<String>,
}

pub fn port(name: &str, number: i32) -> ContainerPort {
    ContainerPort { name: Some(name.into()), container_port: number, ..ContainerPort::default() }
}

pub fn variable(name: &str, value: impl ToString) -> EnvVar {
    EnvVar { name: name.into(), value: Some(literal(&value.to_string())), value_from: None }
}

/// Escapes the text, since the kubelet would expand `$(NAME)` in an argument or a variable.
pub fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

#[cfg(test)]
impl Defaults {
    pub fn example() -> Self {
        Self {
            image: "gleaner".into(),
            image_pull_policy: "Never".into(),
            image_pull_secrets: Vec::new(),
            image_architectures: Vec::new(),
            pod_ip: None,
            priority_class: "gleaner-borrower".into(),
            router_replicas: 2,
            hugging_face_endpoint: None,
        }
    }
}
