//! Everything that the checks look at.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use futures::StreamExt;
use gleaner_crds::{
    GleanerConfig, NodePlan, NodePower, OfflineInference, OfflineInferenceSpec, OnlineInference, ScheduledInference,
    TrainingJob, manifests, names,
};
use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{ConfigMap, LimitRange, Namespace, Node, Pod, PodSpec, ResourceQuota, Secret, ServiceAccount},
        discovery::v1::EndpointSlice,
        networking::v1::NetworkPolicy,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, ListParams, ObjectMeta},
    discovery,
    error::DiscoveryError,
};
use serde_json::Value;

use crate::objects::{self, Kind, in_words};

const CONCURRENT_KUBELETS: usize = 32;

/// Holds what was read from the cluster. A list that could not be read is empty, and `unreadable` says why.
#[derive(Default)]
pub(super) struct Facts {
    /// If a namespace is given, the checks of namespaces cover only that one.
    pub only_namespace: Option<String>,
    /// The chart is installed in this namespace, or would be if the docs were followed.
    pub release_namespace: String,
    pub kubernetes: (u32, u32),
    /// The API server gives this as its version. A cloud puts its own name in it, as in `v1.34.1-gke.100`.
    pub git_version: String,
    /// Each CRD is listed as this program knows it, and as the cluster has it.
    pub definitions: Vec<(Value, Option<Value>)>,
    pub nodes: Vec<Node>,
    /// The map gives each node's kubelet configuration, or why that could not be read.
    pub kubelets: HashMap<String, Result<Value, String>>,
    /// Pods that have finished are left out.
    pub pods: Vec<Pod>,
    pub namespaces: Vec<Namespace>,
    /// The operator's pod with this name holds the Lease.
    pub leader: Option<String>,
    pub config: Option<GleanerConfig>,
    pub plans: Vec<NodePlan>,
    pub training_jobs: Vec<TrainingJob>,
    pub services: Vec<OnlineInference>,
    pub batches: Vec<OfflineInference>,
    pub schedules: Vec<ScheduledInference>,
    /// `nodePower` names these Secrets, which do not exist.
    pub missing_secrets: BTreeSet<String>,
    pub service_accounts: Option<Vec<ServiceAccount>>,
    pub lacks_dra_api: bool,
    pub device_classes: Vec<DynamicObject>,
    pub karpenter_pools: Vec<DynamicObject>,
    pub quotas: Vec<ResourceQuota>,
    pub limit_ranges: Vec<LimitRange>,
    pub network_policies: Option<Vec<NetworkPolicy>>,
    pub api_servers: Vec<EndpointSlice>,
    pub kueue_configs: Vec<ConfigMap>,
    pub local_queues: Vec<DynamicObject>,
    pub cluster_queues: Vec<DynamicObject>,
    pub peer_authentications: Vec<DynamicObject>,
    pub unreadable: Vec<String>,
}

impl Facts {
    pub async fn gather(client: &Client, only_namespace: Option<String>) -> Result<Self> {
        let version = client.apiserver_version().await.map_err(in_words)?;
        let number = |text: &str| text.trim_end_matches('+').parse().unwrap_or(0);
        let unfinished = ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed");
        let mut facts = Self {
            only_namespace,
            release_namespace: objects::release_namespace(client).await,
            kubernetes: (number(&version.major), number(&version.minor)),
            git_version: version.git_version,
            nodes: objects::all(client).await?,
            pods: objects::list(Api::all(client.clone()), unfinished).await?,
            ..Self::default()
        };
        for known in manifests::definitions()? {
            let name = known["metadata"]["name"].as_str().unwrap_or_default();
            match Api::<CustomResourceDefinition>::all(client.clone()).get_opt(name).await {
                Ok(installed) => facts.definitions.push((known, installed.map(serde_json::to_value).transpose()?)),
                Err(error) => facts.unreadable.push(in_words(error).to_string()),
            }
        }
        facts.config = facts.read_own(client).await.pop();
        facts.plans = facts.read_own(client).await;
        facts.training_jobs = facts.read_own(client).await;
        facts.services = facts.read_own(client).await;
        facts.batches = facts.read_own(client).await;
        facts.schedules = facts.read_own(client).await;
        facts.find_missing_secrets(client).await;
        facts.service_accounts = facts.read(client, "").await;
        let groups = client.list_api_groups().await.map_err(in_words)?.groups;
        facts.lacks_dra_api =
            !groups.iter().flat_map(|it| &it.versions).any(|it| it.group_version == "resource.k8s.io/v1");
        facts.device_classes = facts.read_custom(client, "resource.k8s.io", "DeviceClass").await;
        facts.karpenter_pools = facts.read_custom(client, "karpenter.sh", "NodePool").await;
        facts.namespaces = facts.read(client, "").await.unwrap_or_default();
        let lease = format!("metadata.namespace={},metadata.name={}", facts.release_namespace, names::OPERATOR);
        let leases: Vec<Lease> = facts.read(client, &lease).await.unwrap_or_default();
        facts.leader = leases.into_iter().find_map(|lease| lease.spec?.holder_identity);
        facts.quotas = facts.read(client, "").await.unwrap_or_default();
        facts.limit_ranges = facts.read(client, "").await.unwrap_or_default();
        facts.network_policies = facts.read(client, "").await;
        facts.api_servers =
            facts.read(client, "metadata.namespace=default,metadata.name=kubernetes").await.unwrap_or_default();
        facts.kueue_configs = facts.read(client, "metadata.name=kueue-manager-config").await.unwrap_or_default();
        facts.local_queues = facts.read_custom(client, "kueue.x-k8s.io", "LocalQueue").await;
        facts.cluster_queues = facts.read_custom(client, "kueue.x-k8s.io", "ClusterQueue").await;
        facts.peer_authentications = facts.read_custom(client, "security.istio.io", "PeerAuthentication").await;
        let asked = super::nodes::of_interest(&facts).map(async |node| (node.name_any(), kubelet(client, node).await));
        facts.kubelets = futures::stream::iter(asked).buffer_unordered(CONCURRENT_KUBELETS).collect().await;
        Ok(facts)
    }

    async fn read<K: Kind>(&mut self, client: &Client, fields: &str) -> Option<Vec<K>> {
        let listed = objects::list(Api::all(client.clone()), ListParams::default().fields(fields)).await;
        listed.inspect_err(|error| self.unreadable.push(format!("{error:#}"))).ok()
    }

    /// Lists one of Gleaner's kinds. There are none if its own CRD is missing.
    async fn read_own<K: Kind>(&mut self, client: &Client) -> Vec<K> {
        if self.lacks_definition::<K>() { Vec::new() } else { self.read(client, "").await.unwrap_or_default() }
    }

    pub fn lacks_definition<K: Kind>(&self) -> bool {
        let mut missing = self.definitions.iter().filter(|(_, installed)| installed.is_none());
        missing.any(|(known, _)| known["spec"]["names"]["kind"] == *K::kind(&()))
    }

    /// Asks only for the Secrets' metadata.
    async fn find_missing_secrets(&mut self, client: &Client) {
        let Some(power) = self.node_power() else { return };
        let names = power.nodes.iter().map(|node| node.secret_name.as_ref().unwrap_or(&power.secret_name));
        let secrets = Api::<Secret>::namespaced(client.clone(), &self.release_namespace);
        for name in names.cloned().collect::<BTreeSet<_>>() {
            match secrets.get_metadata_opt(&name).await {
                Ok(Some(_)) => {}
                Ok(None) => _ = self.missing_secrets.insert(name),
                Err(error) => return self.unreadable.push(format!("cannot get Secrets: {}", in_words(error))),
            }
        }
    }

    /// Lists another system's objects, in the version that the cluster prefers. There are none if it is not installed.
    async fn read_custom(&mut self, client: &Client, group: &str, kind: &str) -> Vec<DynamicObject> {
        let listed = async {
            let Some((resource, _)) = discovery::group(client, group).await?.recommended_kind(kind) else {
                return Ok(Vec::new());
            };
            Ok(Api::all_with(client.clone(), &resource).list(&ListParams::default()).await?.items)
        };
        listed.await.unwrap_or_else(|error| {
            if !matches!(error, kube::Error::Discovery(DiscoveryError::MissingApiGroup(_))) {
                self.unreadable.push(format!("cannot list {kind}: {}", in_words(error)));
            }
            Vec::new()
        })
    }

    pub fn namespace(&self, name: &str) -> Option<&Namespace> {
        self.namespaces.iter().find(|namespace| namespace.name_any() == name)
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().find(|node| node.metadata.name.as_deref() == Some(name))
    }

    pub fn plan(&self, node: &Node) -> Option<&NodePlan> {
        self.plans.iter().find(|plan| plan.metadata.name == node.metadata.name)
    }

    pub fn node_power(&self) -> Option<&NodePower> {
        self.config.as_ref()?.spec.node_power.as_ref()
    }

    pub fn is_gke(&self) -> bool {
        self.git_version.contains("-gke")
    }

    pub fn judged_services(&self) -> impl Iterator<Item = &OnlineInference> {
        self.services.iter().filter(|it| self.is_judged(it.metadata.namespace.as_deref().unwrap_or_default()))
    }

    /// Returns the batch jobs and the schedules' templates in the judged namespaces, each with its object's metadata.
    pub fn batch_specs(&self) -> impl Iterator<Item = (&ObjectMeta, &OfflineInferenceSpec)> {
        let scheduled = self.schedules.iter().map(|it| (&it.metadata, &it.spec.job_template.spec));
        let all = self.batches.iter().map(|it| (&it.metadata, &it.spec)).chain(scheduled);
        all.filter(|(owner, _)| self.is_judged(owner.namespace.as_deref().unwrap_or_default()))
    }

    /// Returns the judged namespaces that have a service, a batch job or a schedule, or the one that was asked about.
    pub fn inference_namespaces(&self) -> impl Iterator<Item = String> {
        let services = self.services.iter().filter_map(ResourceExt::namespace);
        let batches = self.batch_specs().filter_map(|(owner, _)| owner.namespace.clone());
        let namespaces: BTreeSet<_> = services.chain(batches).chain(self.only_namespace.clone()).collect();
        namespaces.into_iter().filter(|namespace| self.is_judged(namespace))
    }

    /// Returns the pod templates that users wrote in the judged namespaces, each with its object's metadata.
    pub fn templates(&self) -> impl Iterator<Item = (&ObjectMeta, &PodSpec)> {
        let training = self.training_jobs.iter().map(|it| (&it.metadata, &it.spec.template));
        let batches = self.batch_specs().map(|(owner, spec)| (owner, &spec.template));
        let on_cpus = self.services.iter().filter_map(|it| Some((&it.metadata, &it.spec.cpu.as_ref()?.template)));
        let on_gpus = self.services.iter().filter_map(|it| Some((&it.metadata, &it.spec.gpu.as_ref()?.template)));
        let all = training.chain(batches).chain(on_cpus).chain(on_gpus);
        all.filter(|(owner, _)| self.is_judged(owner.namespace.as_deref().unwrap_or_default()))
            .filter_map(|(owner, template)| Some((owner, template.as_ref()?.spec.as_ref()?)))
    }

    pub fn component(&self, name: &'static str) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(move |pod| self.is_component(pod, name))
    }

    pub fn is_component(&self, pod: &Pod, name: &str) -> bool {
        pod.metadata.namespace.as_ref() == Some(&self.release_namespace) && objects::is_component(pod, name)
    }

    pub fn is_installed(&self) -> bool {
        names::COMPONENTS.into_iter().any(|name| self.component(name).next().is_some())
    }

    pub fn agent_on(&self, node: &str, name: &'static str) -> Option<&Pod> {
        self.component(name).find(|pod| objects::node_of(pod) == Some(node))
    }

    pub fn is_judged(&self, namespace: &str) -> bool {
        self.only_namespace.as_ref().is_none_or(|only| only == namespace)
    }
}

async fn kubelet(client: &Client, node: &Node) -> Result<Value, String> {
    let page = objects::proxied(client, &format!("/api/v1/nodes/{}/proxy/configz", node.name_any())).await;
    // The node's name is removed, so that nodes that fail for the same cause are reported together.
    let page = page.map_err(|error| error.to_string().replace(&format!(" {:?}", node.name_any()), ""))?;
    Ok(page.parse::<Value>().map_err(|error| error.to_string())?["kubeletconfig"].take())
}
