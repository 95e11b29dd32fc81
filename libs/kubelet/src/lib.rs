//! The protocols spoken on a node's Unix sockets: with the kubelet, and between plugin and agent.

pub mod device_plugin;
pub mod pod_resources;
pub mod socket;

pub mod lender {
    tonic::include_proto!("gleaner.lender.v1");
}

pub use tonic;
