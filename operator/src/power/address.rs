//! How to reach a node's BMC. While the node is not on this is kept in a ConfigMap, so that the node can still be
//! powered on after it has left the list. An annotation would let the node choose where the password goes.

use anyhow::{Context, Result, ensure};
use gleaner_crds::{NodePower, PoweredNode, Span};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};

use crate::writer::{Desired, child_metadata};

const VERSION: u32 = 1;
const KEY: &str = "bmc.json";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Address {
    version: u32,
    pub redfish: String,
    pub secret_name: String,
    pub certificate_sha256: Option<String>,
    pub insecure_skip_tls_verify: bool,
    pub uuid: Option<String>,
    pub boot_timeout: Span,
}

impl Address {
    pub fn new(settings: &NodePower, node: &PoweredNode) -> Self {
        Self {
            version: VERSION,
            redfish: node.redfish.clone(),
            secret_name: node.secret_name.as_ref().unwrap_or(&settings.secret_name).clone(),
            certificate_sha256: node.certificate_sha256.clone(),
            insecure_skip_tls_verify: settings.insecure_skip_tls_verify,
            uuid: node.uuid.clone(),
            boot_timeout: settings.boot_timeout,
        }
    }

    /// Returns the address that was kept for the node, if any.
    pub async fn recall(client: &Client, node: &Node) -> Result<Option<Self>> {
        let name = name(node);
        let kept = Api::<ConfigMap>::default_namespaced(client.clone()).get_opt(&name).await?;
        let Some(text) = kept.and_then(|it| it.data?.remove(KEY)) else { return Ok(None) };
        let address: Self = serde_json::from_str(&text).with_context(|| format!("cannot read the ConfigMap {name}"))?;
        ensure!(address.version <= VERSION, "the ConfigMap {name} was written by a later release");
        Ok(Some(address))
    }
}

/// Returns the node's ConfigMap. It needs no address to be deleted.
pub(super) fn config_map(client: &Client, node: &Node, address: Option<&Address>) -> Desired<ConfigMap> {
    let mut metadata = child_metadata(node, &name(node));
    metadata.namespace = Some(client.default_namespace().into());
    let data = address.map(|address| [(KEY.to_owned(), serde_json::json!(address).to_string())].into());
    Desired::new(ConfigMap { metadata, data, ..ConfigMap::default() })
}

fn name(node: &Node) -> String {
    format!("gleaner-bmc-{}", node.uid().unwrap_or_default())
}
