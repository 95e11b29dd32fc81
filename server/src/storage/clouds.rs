//! A client for each cloud's object store, with the credentials that the environment gives it.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, ensure};
use object_store::{
    ObjectStore, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    azure::{AzureConfigKey, MicrosoftAzureBuilder},
    gcp::GoogleCloudStorageBuilder,
    list::PaginatedListStore,
};
use reqwest::Url;

use super::{Access, variable};

pub trait Client: ObjectStore + PaginatedListStore {}
impl<T: ObjectStore + PaginatedListStore> Client for T {}

#[derive(Clone, Copy, PartialEq)]
pub enum Cloud {
    Aws,
    Google,
    Azure,
}

impl Cloud {
    pub fn of_scheme(scheme: &str) -> Option<Self> {
        match scheme {
            "s3" => Some(Self::Aws),
            "gs" => Some(Self::Google),
            "az" => Some(Self::Azure),
            _ => None,
        }
    }

    pub fn connect(self, bucket: &str, access: Access) -> Result<Arc<dyn Client>> {
        let retry = RetryConfig { max_retries: 0, ..RetryConfig::default() };
        Ok(match self {
            Self::Aws => Arc::new(aws(access)?.with_bucket_name(bucket).with_retry(retry).build()?),
            Self::Google => Arc::new(google(access).with_bucket_name(bucket).with_retry(retry).build()?),
            Self::Azure => {
                ensure!(!bucket.contains(['@', '.']), "write it as az://container/path; {NAME_THE_ACCOUNT}");
                Arc::new(azure(access)?.with_container_name(bucket).with_retry(retry).build()?)
            }
        })
    }
}

const NAME_THE_ACCOUNT: &str =
    "name the account in AZURE_STORAGE_ACCOUNT_NAME, or give the endpoint https://ACCOUNT.blob.core.windows.net";

fn aws(access: Access) -> Result<AmazonS3Builder> {
    let has_own_key = access.own_variable("AWS_ACCESS_KEY_ID").is_some();
    // Another key's session token must not be mixed in.
    let mut builder = if has_own_key { AmazonS3Builder::new() } else { AmazonS3Builder::from_env() };
    let credentials = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
        .map(|name| (name, access.own_variable(name)));
    let settings = ["AWS_DEFAULT_REGION", "AWS_REGION", "AWS_ENDPOINT_URL"].map(|name| (name, access.variable(name)));
    for (name, value) in credentials.into_iter().chain(settings).filter_map(|(name, value)| Some((name, value?))) {
        builder = builder.with_config(name.to_lowercase().parse()?, value);
    }
    if let Some(endpoint) = access.endpoint {
        builder = builder.with_endpoint(endpoint);
    }
    let has_identity = builder.get_config_value(&AmazonS3ConfigKey::AccessKeyId).is_some()
        || ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_FULL_URI"]
            .iter()
            .any(|name| access.variable(name).is_some());
    if !has_identity
        && access.variable("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
    {
        builder = builder.with_skip_signature(true);
    }
    Ok(builder.with_allow_http(true).with_disable_bulk_delete(true))
}

fn google(access: Access) -> GoogleCloudStorageBuilder {
    let credentials = ["_ACCOUNT", "_PATH", "_KEY", "_CREDENTIALS", "_TOKEN"];
    let settings = settings(access, "GOOGLE_", &credentials).into_iter();
    let known = settings.filter_map(|(name, value)| Some((name.parse().ok()?, value)));
    let builder = known.fold(GoogleCloudStorageBuilder::new(), |builder, (key, value)| builder.with_config(key, value));
    access.endpoint.iter().fold(builder, |builder, endpoint| builder.with_base_url(endpoint.trim_end_matches('/')))
}

fn azure(access: Access) -> Result<MicrosoftAzureBuilder> {
    let mut builder = MicrosoftAzureBuilder::new().with_allow_http(true);
    builder = variable("IDENTITY_ENDPOINT").iter().fold(builder, MicrosoftAzureBuilder::with_msi_endpoint);
    for (name, value) in settings(access, "AZURE_", &["_KEY", "_TOKEN", "_TOKEN_FILE", "_SECRET"]) {
        builder = match name.parse() {
            // AKS ends the address with a slash, and the client adds another.
            Ok(AzureConfigKey::AuthorityHost) => builder.with_authority_host(value.trim_end_matches('/')),
            Ok(key) => builder.with_config(key, value),
            Err(_) => builder,
        };
    }
    if let Some(endpoint) = access.endpoint {
        builder = builder.with_endpoint(endpoint.into());
    }
    let of_endpoint = builder.get_config_value(&AzureConfigKey::Endpoint).and_then(|it| account_of(&it));
    let account = of_endpoint.or(builder.get_config_value(&AzureConfigKey::AccountName));
    Ok(builder.with_account(account.context(NAME_THE_ACCOUNT)?))
}

/// Returns the account that an endpoint names: in its host as Azure has it, or in its path as an emulator does.
fn account_of(endpoint: &str) -> Option<String> {
    let url = Url::parse(endpoint).ok()?;
    let in_host = url.host_str()?.split_once(".blob.").and_then(|(account, _)| account.split('.').next());
    in_host.or(url.path_segments()?.next()).filter(|account| !account.is_empty()).map(Into::into)
}

/// Returns the variables that start with `prefix`, by their names in lower case. Names with one of the endings in
/// `credentials` are credentials. If the purpose has one of its own, the shared ones are left out, or they might win.
fn settings(access: Access, prefix: &str, credentials: &[&str]) -> BTreeMap<String, String> {
    let under = |purpose: &str| -> Vec<(String, String)> {
        let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let pairs = names.filter_map(|name| Some((name.strip_prefix(purpose)?.to_owned(), variable(&name)?)));
        pairs.filter(|(name, _)| name.starts_with(prefix)).collect()
    };
    let is_credential = |(name, _): &(String, String)| credentials.iter().any(|ending| name.ends_with(ending));
    let own = under(&format!("GLEANER_{}_", access.purpose));
    let has_own_credentials = own.iter().any(is_credential);
    let shared = under("").into_iter().filter(|setting| !(has_own_credentials && is_credential(setting)));
    shared.chain(own).map(|(name, value)| (name.to_lowercase(), value)).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_azure_endpoint_names_its_account() {
        for endpoint in [
            "https://team.blob.core.windows.net/",
            "https://team.privatelink.blob.core.usgovcloudapi.net",
            "http://127.0.0.1:10000/team",
        ] {
            assert_eq!(super::account_of(endpoint).as_deref(), Some("team"), "{endpoint}");
        }
        assert_eq!(super::account_of("https://files.example.com/"), None);
    }
}
