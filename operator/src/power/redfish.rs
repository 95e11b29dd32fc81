//! A ComputerSystem's power, over Redfish.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::core::v1::Secret;
use reqwest::{Certificate, Client, Method, StatusCode, Url, header::LOCATION, redirect};
use serde_json::{Value, json};

use super::{address::Address, pinning};

const TIMEOUT: Duration = Duration::from_secs(20);
const MOST_REPLY_BYTES: usize = 1 << 20;
const MOST_ERROR_CHARACTERS: usize = 500;
/// Boards that were never given a UUID have one of these: SMBIOS' two, and the default of AMI's firmware.
const UNSET_UUIDS: [u128; 3] = [0, u128::MAX, 0x03000200_0400_0500_0006_000700080009];

#[derive(Debug, thiserror::Error)]
#[error("the BMC refused the login")]
pub(super) struct LoginRefused;

pub(super) struct System {
    client: Client,
    url: Url,
    username: String,
    password: String,
    description: Value,
}

impl System {
    pub async fn read(secret: &Secret, address: &Address) -> Result<Self> {
        let field = |key: &str| secret.data.as_ref()?.get(key);
        let text = |key: &str| {
            let value = field(key).with_context(|| format!("the Secret {} has no {key}", address.secret_name))?;
            anyhow::Ok(String::from_utf8_lossy(&value.0).trim_end_matches(['\r', '\n']).to_owned())
        };
        let builder = Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none()).no_proxy();
        let builder = match (&address.certificate_sha256, field("ca.crt")) {
            (Some(fingerprint), _) => builder.tls_backend_preconfigured(pinning::trusting_only(fingerprint)?),
            _ if address.insecure_skip_tls_verify => builder.tls_danger_accept_invalid_certs(true),
            (_, Some(bundle)) => builder.tls_certs_only(Certificate::from_pem_bundle(&bundle.0)?),
            (_, None) => builder,
        };
        let (username, password) = (text("username")?, text("password")?);
        let url = address.redfish.parse()?;
        let mut system = Self { client: builder.build()?, url, username, password, description: Value::Null };
        let reply = system.call(Method::GET, system.url.clone(), None).await?;
        system.description = serde_json::from_slice(&reply).with_context(|| format!("{} is not JSON", system.url))?;
        system.description["PowerState"].as_str().with_context(|| format!("{} has no PowerState", system.url))?;
        Ok(system)
    }

    /// Fails unless this is the machine with that UUID.
    pub fn check_uuid(&self, expected: &str) -> Result<()> {
        let url = &self.url;
        let found = self.description["UUID"].as_str().unwrap_or_default();
        let orders = byte_orders(found).filter(|orders| orders.iter().all(|it| !UNSET_UUIDS.contains(it)));
        let orders = orders.with_context(|| format!("{url} has no UUID of its own, so it may be another machine"))?;
        ensure!(
            byte_orders(expected).is_some_and(|[expected, _]| orders.contains(&expected)),
            "{url} is the machine {found}, and this node is {expected}; correct its address in nodePower"
        );
        Ok(())
    }

    pub fn check_can_shut_down(&self) -> Result<()> {
        ensure!(self.allows("GracefulShutdown"), "{} offers no GracefulShutdown, and power is never cut", self.url);
        Ok(())
    }

    /// Returns true unless the system is off. One that is still powering off counts as powered.
    pub fn is_powered(&self) -> bool {
        self.description["PowerState"] != "Off"
    }

    pub async fn shut_down(&self) -> Result<()> {
        self.reset("GracefulShutdown").await
    }

    pub async fn power_on(&self) -> Result<()> {
        self.reset(if !self.allows("On") && self.allows("ForceOn") { "ForceOn" } else { "On" }).await
    }

    /// Returns true unless the system lists its kinds of reset, and this is not one.
    fn allows(&self, kind: &str) -> bool {
        let kinds = self.reset_action()["ResetType@Redfish.AllowableValues"].as_array();
        kinds.is_none_or(|kinds| kinds.iter().any(|it| it == kind))
    }

    fn reset_action(&self) -> &Value {
        &self.description["Actions"]["#ComputerSystem.Reset"]
    }

    async fn reset(&self, kind: &str) -> Result<()> {
        let usual = format!("{}/Actions/ComputerSystem.Reset", self.url.path().trim_end_matches('/'));
        let target = self.reset_action()["target"].as_str().unwrap_or(&usual);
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
        let status = response.status();
        let mut reply = Vec::new();
        let read = async {
            while let Some(chunk) = response.chunk().await? {
                reply.extend_from_slice(&chunk);
                ensure!(reply.len() <= MOST_REPLY_BYTES, "the BMC's reply has more than 1 MiB");
            }
            Ok(())
        };
        let read = read.await;
        if status.is_success() {
            return read.map(|()| reply);
        }
        let moved_to = response.headers().get(LOCATION).map(|to| format!("it redirects to {to:?}"));
        let detail = moved_to.unwrap_or_else(|| error_in_words(&reply));
        // Tenants may be able to read Events and nodes, and an error page may quote its request.
        let detail = if self.password.is_empty() { detail } else { detail.replace(&self.password, "***") };
        let detail = String::from_iter(detail.chars().take(MOST_ERROR_CHARACTERS));
        let error = anyhow!("{}", format!("{} answered {status}: {detail}", response.url()).trim_end_matches(": "));
        Err(if status == StatusCode::UNAUTHORIZED { error.context(LoginRefused) } else { error })
    }
}

/// Returns a UUID as it is written, and with its first three fields reversed. SMBIOS stores those as little-endian,
/// and BMCs differ in whether they undo that.
fn byte_orders(uuid: &str) -> Option<[u128; 2]> {
    let written = u128::from_str_radix(&uuid.replace('-', ""), 16).ok()?;
    let mut bytes = written.to_be_bytes();
    [0..4, 4..6, 6..8].into_iter().for_each(|field| bytes[field].reverse());
    Some([written, u128::from_be_bytes(bytes)])
}

/// Returns the messages of a Redfish error, or else the body's text, on one line.
fn error_in_words(body: &[u8]) -> String {
    let reply: Value = serde_json::from_slice(body).unwrap_or_default();
    let extended = reply["error"]["@Message.ExtendedInfo"].as_array().into_iter().flatten();
    let details = extended.flat_map(|it| ["MessageId", "Message", "Resolution"].map(|key| &it[key]));
    let parts: Vec<_> = details.chain([&reply["error"]["message"]]).filter_map(Value::as_str).collect();
    let text = if parts.is_empty() { String::from_utf8_lossy(body).into_owned() } else { parts.join(" ") };
    Vec::from_iter(text.split(|it: char| it.is_whitespace() || it.is_control()).filter(|it| !it.is_empty())).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn system(description: Value) -> System {
        #[expect(deprecated, reason = "the workspace builds only ring")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = Client::builder().tls_certs_only([]).build().unwrap();
        let url = "https://bmc.invalid/".parse().unwrap();
        System { client, url, username: String::new(), password: String::new(), description }
    }

    /// Supermicro's firmware has used both orders: https://github.com/metal-stack/go-hal/issues/57.
    #[test]
    fn a_machine_is_known_by_its_uuid_in_either_byte_order() {
        let is_same = |of_bmc: &str, of_node| system(json!({"UUID": of_bmc})).check_uuid(of_node).is_ok();
        let node = "00112233-4455-6677-8899-aabbccddeeff";
        assert!(is_same(&node.to_uppercase(), node) && is_same("33221100-5544-7766-8899-AABBCCDDEEFF", node));
        assert!(!is_same("00112233-4455-6677-8899-aabbccddeef0", node) && !is_same("", node));
        for unset in [
            "",
            "00000000-0000-0000-0000-000000000000",
            "FFFFFFFF-FFFF-FFFF-FFFF-FFFFFFFFFFFF",
            "03000200-0400-0500-0006-000700080009",
            "00020003-0004-0005-0006-000700080009",
        ] {
            assert!(!is_same(unset, unset), "{unset}");
        }
    }

    #[test]
    fn a_system_that_cannot_shut_down_gracefully_is_refused() {
        let offering = |kinds: Value| {
            let actions = json!({"#ComputerSystem.Reset": {"ResetType@Redfish.AllowableValues": kinds}});
            system(json!({"Actions": actions})).check_can_shut_down().is_ok()
        };
        let kinds = [json!(["On", "ForceOff", "PushPowerButton"]), json!(["GracefulShutdown"]), Value::Null];
        assert_eq!(kinds.map(offering), [false, true, true]);
    }

    #[test]
    fn an_error_is_told_in_the_vendors_words() {
        let extended = json!([{"MessageId": "Acme.1.0.Busy", "Message": "It is busy.", "Resolution": "Wait."}]);
        let bodies = [
            json!({"error": {"@Message.ExtendedInfo": extended}}).to_string(),
            json!({"error": {"message": "No."}}).to_string(),
            "<h1>Bad\r\n\x1b gateway</h1>".into(),
        ];
        assert_eq!(
            bodies.map(|body| error_in_words(body.as_bytes())),
            ["Acme.1.0.Busy It is busy. Wait.", "No.", "<h1>Bad gateway</h1>"]
        );
    }
}
