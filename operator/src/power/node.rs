//! Takes one node's next step. Each command is counted in the node's record before it is sent.

use anyhow::{Context, Result, ensure};
use gleaner_crds::names;
use gleaner_policy::fleet::power::{Facts, Phase, PowerStep, needs_bmc, next_step};
use k8s_openapi::api::core::v1::{Node, Secret};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;

use super::{
    address::{self, Address},
    redfish::{LoginRefused, System},
};
use crate::{
    cluster::{
        PowerRecord, Snapshot,
        draining::{DrainClass, drain_class},
        nodes,
    },
    writer::{Writer, digest},
};

pub(super) struct NodeTask<'a> {
    client: &'a Client,
    writer: &'a Writer,
    snapshot: &'a Snapshot,
    node: &'a Node,
    /// This is the record as it is stored, and follows the task's own writes.
    record: PowerRecord,
    /// This identifies the address and the Secret's version, once the Secret has been read.
    login: String,
}

impl<'a> NodeTask<'a> {
    pub fn new(client: &'a Client, writer: &'a Writer, snapshot: &'a Snapshot, node: &'a Node) -> Self {
        Self { client, writer, snapshot, node, record: PowerRecord::of(node), login: String::new() }
    }

    pub async fn reconcile(mut self, listed: Option<Address>, facts: Facts) -> Result<()> {
        let phase = self.record.phase;
        let address = match listed {
            Some(address) => Some(address),
            None => Address::recall(self.client, self.node).await?,
        };
        let Some(address) = address else {
            let why = "it is not listed, and its BMC is not known; if it is off, power it on by hand";
            return self.enter(Phase::On, why).await;
        };
        // The address was kept before the drain. That it cannot be kept again must not leave the node off.
        if phase != Phase::On
            && let Err(error) = self.keep(&address).await
        {
            tracing::warn!(%error, node = self.node.name_any(), "cannot keep the BMC's address");
        }
        if !self.record.is_shown_on(self.node) && (phase == Phase::On || !facts.has_returned) {
            return self.write(self.record.clone().migrated()).await.map(drop);
        }
        let system = if needs_bmc(phase, facts) { Some(self.read(&address).await) } else { None };
        let is_powered = system.as_ref().and_then(|it| it.as_ref().ok()).map(System::is_powered);
        let step = next_step(phase, Facts { is_powered, ..facts }, address.boot_timeout.0);
        let outcome = match (step, system) {
            (PowerStep::ShutDown | PowerStep::PowerOn, Some(Ok(system))) => Some(self.command(&system, step).await),
            (_, system) => system.map(|it| it.map(drop)),
        };
        match step {
            PowerStep::Enter(Phase::Draining, why) => {
                self.keep(&address).await?;
                self.enter(Phase::Draining, why).await?;
            }
            PowerStep::Enter(phase, why) => self.enter(phase, why).await?,
            PowerStep::Evict => self.evict().await,
            PowerStep::ShutDown | PowerStep::PowerOn | PowerStep::Wait => {}
        }
        match outcome {
            // A good read does not erase the refusal of the command that is being waited for.
            Some(Ok(())) if step == PowerStep::Wait && facts.commands > 0 => Ok(()),
            Some(outcome) => self.report(outcome).await,
            None => Ok(()),
        }
    }

    pub async fn enter(&mut self, phase: Phase, why: &str) -> Result<()> {
        if self.write(self.record.entering(phase, self.snapshot, self.node)).await? {
            tracing::info!(node = self.node.name_any(), ?phase, why, "the node's power changes");
            let note = format!("The node is now {phase:?}: {why}");
            self.writer
                .announce(&self.node.object_ref(&()), phase == Phase::Failed, &format!("Power{phase:?}"), note)
                .await;
            if phase == Phase::On {
                self.writer.ensure_absent(&address::config_map(self.client, self.node, None)).await?;
            }
        }
        Ok(())
    }

    async fn keep(&self, address: &Address) -> Result<()> {
        Ok(self.writer.ensure(&address::config_map(self.client, self.node, Some(address))).await?)
    }

    /// Reads the node's system, and fails unless it is proved to be the node's.
    async fn read(&mut self, address: &Address) -> Result<System> {
        let name = &address.secret_name;
        let secrets = Api::<Secret>::default_namespaced(self.client.clone());
        let secret = secrets.get(name).await.with_context(|| format!("cannot read the Secret {name}"))?;
        self.login = digest(&(&address.redfish, secret.uid(), secret.resource_version()));
        ensure!(
            self.record.may_log_in(&self.login, self.snapshot.unix_time()),
            "the BMC refused the login, which is held back so that the account is not locked; any edit of the Secret \
             {name} has it tried again"
        );
        let uuid = self.expected_uuid(address)?;
        let system = System::read(&secret, address).await?;
        system.check_uuid(uuid)?;
        if self.record.phase == Phase::On {
            system.check_can_shut_down()?;
        }
        Ok(system)
    }

    fn expected_uuid<'b>(&'b self, address: &'b Address) -> Result<&'b str> {
        if let Some(uuid) = &address.uuid {
            return Ok(uuid);
        }
        let uuid = system_uuid(self.node);
        ensure!(!uuid.is_empty(), "the Node has no systemUUID to know its BMC by; set its uuid in nodePower");
        let mut others = self.snapshot.all.nodes.iter().filter(|other| nodes::name(other) != nodes::name(self.node));
        // A machine that was renamed leaves a Node behind, which is not ready.
        if let Some(twin) = others.find(|other| system_uuid(other) == uuid && nodes::is_ready(other)) {
            anyhow::bail!("the node {} has the systemUUID {uuid} too, so it proves nothing", twin.name_any());
        }
        Ok(uuid)
    }

    /// Sends the command, unless the node has changed since the snapshot: it may have just been marked hands off.
    async fn command(&mut self, system: &System, step: PowerStep) -> Result<()> {
        if !self.write(self.record.commanding(self.snapshot.unix_time())).await? {
            return Ok(());
        }
        if step == PowerStep::PowerOn { system.power_on().await } else { system.shut_down().await }
    }

    async fn evict(&self) {
        let pods = self.snapshot.pods_for(self.node).filter(|pod| pod.metadata.deletion_timestamp.is_none());
        // A disruption budget's refusal is no failure. The drain just waits.
        for pod in pods.filter(|pod| drain_class(self.snapshot, pod) == DrainClass::Evictable) {
            _ = self.writer.evict(pod, "its node is to be powered off").await;
        }
    }

    /// Records how the calls to the BMC went. This must not be lost to a conflict, so only the annotation is written.
    async fn report(&self, outcome: Result<()>) -> Result<()> {
        let mut record = self.record.clone();
        record.error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        match &outcome {
            Ok(()) => record.note_login(),
            Err(error) if error.is::<LoginRefused>() => record.note_refusal(&self.login, self.snapshot.unix_time()),
            Err(_) => {}
        }
        if record != self.record {
            let annotations = json!({names::POWER_ANNOTATION: serde_json::to_string(&record)?});
            self.writer.patch_node(self.node, json!({"metadata": {"annotations": annotations}})).await?;
        }
        if let Some(error) = record.error {
            self.writer.announce(&self.node.object_ref(&()), true, "PowerFailed", error).await;
        }
        outcome
    }

    /// Stores the record together with the taint. Returns false if the node has changed since the snapshot.
    async fn write(&mut self, record: PowerRecord) -> Result<bool> {
        let annotations = json!({names::POWER_ANNOTATION: serde_json::to_string(&record)?});
        let mut patch = json!({
            "metadata": {"resourceVersion": self.node.resource_version(), "annotations": annotations},
            "spec": {"taints": record.wanted_taints(self.node)},
        });
        if self.record.owns_cordon() {
            patch["spec"]["unschedulable"] = false.into();
        }
        let is_written = self.writer.patch_node(self.node, patch).await?;
        if is_written {
            self.record = record;
        }
        Ok(is_written)
    }
}

fn system_uuid(node: &Node) -> &str {
    node.status.as_ref().and_then(|status| status.node_info.as_ref()).map_or("", |info| &info.system_uuid)
}
