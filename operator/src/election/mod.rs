//! Leader election over a Lease. Every write names the version that it replaces, so two cannot both win.
//!
//! kube-lease-manager is not used, since its leader goes on leading while it cannot reach the API server.

mod candidate;

use std::time::Duration;

use clap::Args;
use gleaner_crds::names;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use kube::{Api, Client, Config, api::PostParams, client::ClientBuilder};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout, timeout_at},
};
use tower::filter::FilterLayer;

use self::candidate::{Candidate, Observed, renewal_deadline};

const RETRY_PERIOD: Duration = Duration::from_secs(2);

#[derive(Args)]
#[group(id = "election")]
pub struct Options {
    /// This replica's name, which no other may have
    #[arg(long, env = "HOSTNAME", default_value_t = format!("process-{}", std::process::id()))]
    identity: String,
    /// How long a leader that has gone silent is waited for
    #[arg(long, default_value = "15s", value_parser = parse_duration)]
    lease_duration: Duration,
}

fn parse_duration(text: &str) -> anyhow::Result<Duration> {
    let seconds = humantime::parse_duration(text)?.as_secs();
    anyhow::ensure!((10..=3600).contains(&seconds), "it must be from 10s to 1h");
    Ok(Duration::from_secs(seconds))
}

#[derive(PartialEq)]
enum Claim {
    Ours,
    Theirs,
    Unknown,
}

pub struct Election<'a> {
    leases: Api<Lease>,
    options: &'a Options,
    candidate: Candidate,
    start: Instant,
    /// The leader must stop acting at this time, unless the lease is renewed first.
    deadline: watch::Sender<Instant>,
    /// A leader renews the Lease as it last wrote it. Reading it first would double the wait for a slow API server.
    written: Option<Lease>,
}

impl<'a> Election<'a> {
    pub fn new(leases: Api<Lease>, options: &'a Options) -> Self {
        let start = Instant::now();
        Self {
            leases,
            options,
            candidate: Candidate::default(),
            start,
            deadline: watch::Sender::new(start),
            written: None,
        }
    }

    /// Returns a client that sends requests only while this replica leads. After a pause, a task may run before the
    /// election has noticed that the Lease has lapsed.
    pub fn leaders_client(&self, config: Config) -> kube::Result<Client> {
        let deadline = self.deadline.subscribe();
        let while_leading = FilterLayer::new(move |request| match Instant::now() < *deadline.borrow() {
            true => Ok(request),
            false => Err("this replica does not lead"),
        });
        Ok(ClientBuilder::try_from(config)?.with_layer(&while_leading).build())
    }

    pub async fn win(&mut self) {
        while timeout(renewal_deadline(self.options.lease_duration), self.claim()).await != Ok(Claim::Ours) {
            sleep(RETRY_PERIOD).await;
        }
        tracing::info!("leading");
    }

    /// Keeps renewing the lease, and returns once another replica may be leading.
    pub async fn keep(&mut self) {
        loop {
            let deadline = *self.deadline.borrow();
            let renewal = async {
                sleep(RETRY_PERIOD).await;
                self.claim().await
            };
            if matches!(timeout_at(deadline, renewal).await, Err(_) | Ok(Claim::Theirs)) {
                return;
            }
        }
    }

    /// Releases the lease, so that a successor need not wait for it to expire. A failure is harmless, and is ignored.
    pub async fn resign(&self) {
        self.deadline.send_replace(Instant::now());
        let release = async {
            let mut lease = self.leases.get(names::OPERATOR).await.ok()?;
            lease.spec.as_mut()?.holder_identity.take_if(|holder| *holder == self.options.identity)?;
            self.leases.replace(names::OPERATOR, &PostParams::default(), &lease).await.ok()
        };
        _ = timeout(RETRY_PERIOD * 2, release).await;
    }

    async fn claim(&mut self) -> Claim {
        let asked_at = Instant::now();
        match self.try_to_write().await {
            Ok(true) => {
                self.deadline.send_replace(asked_at + renewal_deadline(self.options.lease_duration));
                Claim::Ours
            }
            Ok(false) => Claim::Theirs,
            Err(kube::Error::Api(status)) if status.code == 409 => Claim::Unknown,
            Err(error) => {
                tracing::warn!(%error, "cannot claim the Lease");
                Claim::Unknown
            }
        }
    }

    async fn try_to_write(&mut self) -> kube::Result<bool> {
        let Options { identity, lease_duration } = self.options;
        let mut lease = match self.written.take() {
            Some(written) => written,
            None => self.leases.get_opt(names::OPERATOR).await?.unwrap_or_default(),
        };
        let version = lease.metadata.resource_version.as_deref();
        let spec = lease.spec.get_or_insert_default();
        let observed = Observed {
            holder: spec.holder_identity.as_deref(),
            version: version.unwrap_or_default(),
            duration: Duration::from_secs(spec.lease_duration_seconds.unwrap_or(0).unsigned_abs().into()),
        };
        if !self.candidate.may_take(identity, &observed, self.start.elapsed()) {
            return Ok(false);
        }
        spec.renew_time = Some(MicroTime(Timestamp::now()));
        spec.lease_duration_seconds = Some(lease_duration.as_secs() as i32);
        if spec.holder_identity.replace(identity.clone()).as_ref() != Some(identity) {
            spec.acquire_time.clone_from(&spec.renew_time);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        lease.metadata.name = Some(names::OPERATOR.into());
        self.written = Some(match version {
            Some(_) => self.leases.replace(names::OPERATOR, &PostParams::default(), &lease).await?,
            None => self.leases.create(&PostParams::default(), &lease).await?,
        });
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_leaders_client_sends_nothing_before_or_after_its_term() {
        #[allow(deprecated, reason = "the program itself uses ring")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // Nothing listens on port 0, so a request that is sent fails for another cause.
        let mut config = Config::new("http://127.0.0.1:0".parse().unwrap());
        config.default_retry = false;
        let options = Options { identity: "a".into(), lease_duration: Duration::from_secs(15) };
        let election = Election::new(Api::default_namespaced(Client::try_from(config.clone()).unwrap()), &options);
        let client = election.leaders_client(config).unwrap();
        let is_held_back = async || client.apiserver_version().await.unwrap_err().to_string().contains("does not lead");
        assert!(is_held_back().await);
        election.deadline.send_replace(Instant::now() + Duration::from_hours(1));
        assert!(!is_held_back().await);
        election.resign().await;
        assert!(is_held_back().await);
    }
}
