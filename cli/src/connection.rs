//! kubectl's flags for reaching a cluster.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use clap::Args;
use hyper::Uri;
use kube::{
    Client, Config,
    config::{AuthInfo, KubeConfigOptions, Kubeconfig},
};

#[derive(Args)]
#[command(next_help_heading = "Connection, as in kubectl")]
pub struct Connection {
    /// By default, that of the context; for doctor and report, all of them
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// By default, $KUBECONFIG or ~/.kube/config
    #[arg(long, global = true)]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig's cluster to use
    #[arg(long, global = true)]
    cluster: Option<String>,
    /// The kubeconfig's user to use
    #[arg(long, global = true)]
    user: Option<String>,
    /// The API server's URL
    #[arg(short, long, global = true)]
    server: Option<Uri>,
    /// A bearer token for it
    #[arg(long, global = true)]
    token: Option<String>,
    /// A file with the certificates that it is trusted by
    #[arg(long, global = true)]
    certificate_authority: Option<PathBuf>,
    /// Trust any certificate
    #[arg(long, global = true, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    insecure_skip_tls_verify: Option<bool>,
    /// A user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    as_user: Option<String>,
    /// A group to impersonate; may be repeated
    #[arg(long, global = true, value_name = "GROUP", requires = "as_user")]
    as_group: Vec<String>,
    /// How long to wait for each answer; 0 for no limit
    #[arg(long, global = true, default_value = "2m", value_parser = parse_timeout)]
    request_timeout: Duration,
}

/// Parses a timeout. As in kubectl, a bare number means seconds.
fn parse_timeout(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))
}

impl Connection {
    pub async fn client(&self) -> Result<Client> {
        Ok(self.config().await?.try_into()?)
    }

    /// Returns a client that waits for ever, since a log may be silent for any time.
    pub async fn client_for_streams(&self) -> Result<Client> {
        let mut config = self.config().await?;
        config.read_timeout = None;
        Ok(config.try_into()?)
    }

    async fn config(&self) -> Result<Config> {
        let mut config = match (self.stored_config().await, &self.server) {
            (Err(_), Some(server)) if self.kubeconfig.is_none() && self.context.is_none() => {
                Config::new(server.clone())
            }
            (config, _) => config?,
        };
        config.cluster_url = self.server.clone().unwrap_or(config.cluster_url);
        config.default_namespace = self.namespace.clone().unwrap_or(config.default_namespace);
        if let Some(token) = &self.token {
            config.auth_info = AuthInfo { token: Some(token.clone().into()), ..AuthInfo::default() };
        }
        if let Some(path) = &self.certificate_authority {
            use rustls::pki_types::{CertificateDer, pem::PemObject};
            let read = CertificateDer::pem_file_iter(path).and_then(|all| all.map(|it| Ok(it?.to_vec())).collect());
            let certificates = read.with_context(|| format!("cannot read {}", path.display()))?;
            (config.root_cert, config.root_cert_file) = (Some(certificates), None);
        }
        if self.as_user.is_some() {
            config.auth_info.impersonate.clone_from(&self.as_user);
            config.auth_info.impersonate_groups = Some(self.as_group.clone());
        }
        config.accept_invalid_certs = self.insecure_skip_tls_verify.unwrap_or(config.accept_invalid_certs);
        config.read_timeout = self.timeout();
        // kube's retries would keep a person waiting for minutes on an agent that is down.
        config.default_retry = false;
        Ok(config)
    }

    pub fn timeout(&self) -> Option<Duration> {
        Some(self.request_timeout).filter(|timeout| !timeout.is_zero())
    }

    async fn stored_config(&self) -> Result<Config> {
        let context = self.context.clone();
        let cluster = self.cluster.clone();
        let user = self.user.clone();
        let is_chosen = context.is_some() || cluster.is_some() || user.is_some();
        let options = KubeConfigOptions { context, cluster, user };
        Ok(match &self.kubeconfig {
            Some(path) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?,
            None if is_chosen => Config::from_kubeconfig(&options).await?,
            None => Config::infer().await.ok().context(NO_CLUSTER)?,
        })
    }
}

const NO_CLUSTER: &str =
    "no cluster: neither $KUBECONFIG nor ~/.kube/config has a usable current context; see --kubeconfig";
