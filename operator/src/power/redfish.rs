//! A ComputerSystem's power, over Redfish.

use std::time::Duration;

use anyhow::{Context, Result};
use gleaner_crds::{NodePower, PoweredNode};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use reqwest::{Certificate, Client, Method, Url, redirect};
use serde_json::{Value, json};

const TIMEOUT: Duration = Duration::from_secs(20);
const MOST_REPLY_BYTES: usize = 1 << 20;

pub(super) struct System {
    client: Client,
    url: Url,
    username: String,
    password: String,
    description: Value,
}

impl System {
    pub async fn read(secrets: &Api<Secret>, settings: &NodePower, node: &PoweredNode) -> Result<Self> {
        let name = node.secret_name.as_ref().unwrap_or(&settings.secret_name);
        let data =
            secrets.get(name).await.with_context(|| format!("cannot read the Secret {name}"))?.data.unwrap_or_default();
        let text = |key: &str| {
            let value = data.get(key).with_context(|| format!("the Secret {name} has no {key}"))?;
            anyhow::Ok(String::from_utf8_lossy(&value.0).trim_end_matches(['\r', '\n']).to_owned())
        };
        let mut builder = Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none()).no_proxy();
        if let Some(bundle) = data.get("ca.crt") {
            builder = builder.tls_certs_only(Certificate::from_pem_bundle(&bundle.0)?);
        }
        let client = builder.tls_danger_accept_invalid_certs(settings.insecure_skip_tls_verify).build()?;
        let username = text("username")?;
        let password = text("password")?;
        let mut system = Self { client, url: node.redfish.parse()?, username, password, description: Value::Null };
        system.description = serde_json::from_slice(&system.call(Method::GET, system.url.clone(), None).await?)?;
        system.description["PowerState"].as_str().with_context(|| format!("{} has no PowerState", system.url))?;
        Ok(system)
    }

    /// Returns true unless the system is off. One that is still powering off counts as powered.
    pub fn is_powered(&self) -> bool {
        self.description["PowerState"] != "Off"
    }

    pub async fn reset(&self, kind: &str) -> Result<()> {
        let usual = format!("{}/Actions/ComputerSystem.Reset", self.url.path().trim_end_matches('/'));
        let target = self.description["Actions"]["#ComputerSystem.Reset"]["target"].as_str().unwrap_or(&usual);
        // Only the path is taken, so that the password goes to no other host.
        let mut url = self.url.clone();
        url.set_path(self.url.join(target)?.path());
        self.call(Method::POST, url, Some(json!({"ResetType": kind}))).await.map(drop)
    }

    async fn call(&self, method: Method, url: Url, body: Option<Value>) -> Result<Vec<u8>> {
        let mut request = self.client.request(method, url).basic_auth(&self.username, Some(&self.password));
        if let Some(body) = body {
            request = request.header("content-type", "application/json").body(body.to_string());
        }
        let mut response = request.send().await?;
        let mut reply = Vec::new();
        anyhow::ensure!(response.status().is_success(), "{} answered {}", response.url(), response.status());
        while let Some(chunk) = response.chunk().await? {
            reply.extend_from_slice(&chunk);
            anyhow::ensure!(reply.len() <= MOST_REPLY_BYTES, "the BMC's reply has more than 1 MiB");
        }
        Ok(reply)
    }
}
