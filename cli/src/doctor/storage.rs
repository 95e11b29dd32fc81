//! Whether pods have a way to log in to their buckets, and whether a service's model is pinned. No store is called.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use gleaner_crds::{Access, PodOptions, names};
use k8s_openapi::api::core::v1::{EnvVar, Pod, PodSpec, PodTemplateSpec};
use kube::{ResourceExt, api::ObjectMeta};

use super::{
    Check, Facts, Finding,
    network_policy::{End, Network},
};
use crate::objects::{condition, label};

const CHECK: Check = Check("Storage");
/// A cloud's variable is taken for a credential if its name has one of these words.
const CREDENTIALS: [&str; 6] = ["KEY", "TOKEN", "SECRET", "CREDENTIALS", "SERVICE_ACCOUNT", "SKIP_SIGNATURE"];
/// EKS gives this variable to the pods of a service account that has a Pod Identity association.
const POD_IDENTITY_VARIABLE: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";

/// Describes one kind of pod that a service or a batch job runs.
struct Client<'a> {
    owner: &'a ObjectMeta,
    /// Gleaner gives the pods these labels.
    labels: Vec<(&'a str, &'a str)>,
    options: &'a PodOptions,
    template: Option<&'a PodTemplateSpec>,
    stores: Vec<(&'a String, &'a Access)>,
}

pub(super) fn check(facts: &Facts) -> Vec<Finding> {
    let mut findings = Vec::new();
    for client in clients(facts) {
        let keyless = client.stores.iter().filter(|(_, access)| access.secret_ref.is_none());
        let found = keyless.filter_map(|(uri, _)| identity(facts, &client, uri.split_once("://")?.0));
        findings.extend(found.map(|it| it.about_object(client.owner)));
    }
    findings.extend(facts.judged_services().filter_map(|service| {
        let unpinned = condition(&service.status.as_ref()?.conditions, "Unpinned").filter(|it| it.status == "True")?;
        let fix = "let its resolver pod reach the hub, or name the commit in model.uri";
        Some(CHECK.warn(&unpinned.message, fix).about_object(&service.metadata))
    }));
    findings
}

fn clients(facts: &Facts) -> Vec<Client<'_>> {
    let mut clients = Vec::new();
    for service in facts.judged_services() {
        let (owner, spec) = (&service.metadata, &service.spec);
        let on_cpus = spec.cpu.as_ref().map(|cpu| ("surplus", cpu.template.as_ref()));
        let on_gpus = spec.gpu.as_ref().filter(|gpu| gpu.template.is_some()).map(|gpu| ("gpu", gpu.template.as_ref()));
        clients.extend(on_cpus.into_iter().chain(on_gpus).map(|(role, template)| Client {
            owner,
            labels: vec![
                (names::ONLINE_INFERENCE_LABEL, owner.name.as_deref().unwrap_or_default()),
                (names::ROLE_LABEL, role),
            ],
            options: &spec.pod,
            template,
            stores: spec.model.iter().map(|model| (&model.uri, &model.access)).collect(),
        }));
    }
    clients.extend(facts.batch_specs().map(|(owner, spec)| {
        let data = [(&spec.input.uri, &spec.input.access), (&spec.output.uri, &spec.output.access)];
        Client {
            owner,
            labels: vec![(names::OFFLINE_INFERENCE_LABEL, owner.name.as_deref().unwrap_or_default())],
            options: &spec.pod,
            template: spec.template.as_ref(),
            stores: spec.model.iter().map(|model| (&model.uri, &model.access)).chain(data).collect(),
        }
    }));
    clients
}

/// Returns what keeps pods that have no `secretRef` from logging in to a store of this scheme, if anything.
fn identity(facts: &Facts, client: &Client, scheme: &str) -> Option<Finding> {
    let (prefix, annotation) = match scheme {
        "s3" => ("AWS_", "eks.amazonaws.com/role-arn"),
        "gs" => ("GOOGLE_", "iam.gke.io/gcp-service-account"),
        "az" => ("AZURE_", "azure.workload.identity/client-id"),
        _ => return None,
    };
    if client.may_have_credentials(prefix) {
        return None;
    }
    let is_own =
        |it: &ObjectMeta| it.namespace == client.owner.namespace && it.name.as_deref() == Some(client.account());
    let mut accounts = facts.service_accounts.as_ref()?.iter().filter(|it| is_own(&it.metadata));
    let is_annotated = accounts.any(|account| account.annotations().contains_key(annotation));
    let server = match scheme {
        "s3" if !is_annotated => pod_identity_agent(facts, client),
        "gs" => gke_metadata_server(facts),
        _ => None,
    };
    let Some((name, address, port)) = server else {
        let message = format!("it uses {scheme}:// with no secretRef, and with no sign of workload identity");
        let fix = format!("add a secretRef, or name a pod.serviceAccountName that has an identity, as by {annotation}");
        return (!is_annotated).then(|| CHECK.warn(message, fix));
    };
    let network = Network { policies: facts.network_policies.as_ref()?, namespaces: &facts.namespaces };
    network.obstacle(&client.pod(), End::Address(address), port)?;
    Some(CHECK.fail(
        format!("NetworkPolicies keep its pods from {name}, so they get no identity"),
        format!("allow egress to {address} on port {port}, or list its namespace in the chart's networkPolicies"),
    ))
}

/// An association is kept outside the cluster, so its only sign is a pod of the service account.
fn pod_identity_agent(facts: &Facts, client: &Client) -> Option<(&'static str, IpAddr, i32)> {
    let specs =
        facts.pods.iter().filter(|pod| pod.metadata.namespace == client.owner.namespace).flat_map(|it| &it.spec);
    let alike = specs.filter(|spec| spec.service_account_name.as_deref() == Some(client.account()));
    let url = alike.flat_map(variables).find(|it| it.name == POD_IDENTITY_VARIABLE)?.value.as_ref()?;
    let address = if url.contains('[') {
        Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23).into()
    } else {
        Ipv4Addr::new(169, 254, 170, 23).into()
    };
    Some(("EKS Pod Identity's agent", address, 80))
}

/// Policies see the server at another address under Dataplane V2, whose agent is `anetd`.
fn gke_metadata_server(facts: &Facts) -> Option<(&'static str, IpAddr, i32)> {
    facts.nodes.iter().find(|node| label(*node, "iam.gke.io/gke-metadata-server-enabled") == Some("true"))?;
    let is_anetd =
        |pod: &Pod| pod.metadata.namespace.as_deref() == Some("kube-system") && pod.name_any().starts_with("anetd-");
    let (host, port) = if facts.pods.iter().any(is_anetd) { (254, 80) } else { (252, 988) };
    Some(("GKE's metadata server", Ipv4Addr::new(169, 254, 169, host).into(), port))
}

fn variables(pod: &PodSpec) -> impl Iterator<Item = &EnvVar> {
    pod.containers.iter().flat_map(|container| container.env.iter().flatten())
}

impl Client<'_> {
    fn spec(&self) -> Option<&PodSpec> {
        self.template?.spec.as_ref()
    }

    fn account(&self) -> &str {
        let of_template = self.spec().and_then(|spec| spec.service_account_name.as_deref());
        self.options.service_account_name.as_deref().or(of_template).unwrap_or("default")
    }

    /// What `envFrom` brings cannot be seen, so it is given the benefit of the doubt.
    fn may_have_credentials(&self, prefix: &str) -> bool {
        let mut variables = self.options.env.iter().chain(self.spec().into_iter().flat_map(variables));
        !self.options.env_from.is_empty()
            || self.spec().into_iter().flat_map(|spec| &spec.containers).any(|it| it.env_from.is_some())
            || variables.any(|it| it.name.starts_with(prefix) && CREDENTIALS.iter().any(|word| it.name.contains(word)))
    }

    /// Returns a pod as policies would see it, since a job that has failed or is not yet due has none.
    fn pod(&self) -> Pod {
        let metadata = self.template.and_then(|it| it.metadata.clone()).unwrap_or_default();
        let metadata = ObjectMeta { namespace: self.owner.namespace.clone(), ..metadata };
        let mut pod = Pod { metadata, spec: self.spec().cloned(), status: None };
        pod.labels_mut().extend(self.options.labels.clone());
        let own = self.labels.iter().chain([&names::MANAGED_BY]);
        pod.labels_mut().extend(own.map(|&(key, value)| (key.into(), value.into())));
        pod
    }
}
