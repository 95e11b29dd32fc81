//! A service's routers, their list of backends, and the Service in front of them.

use std::net::SocketAddr;

use gleaner_crds::{Backend, Backends, DEFAULT_PORT};
use gleaner_policy::clocks::profile::Profile;
use k8s_openapi::{
    api::{
        apps::v1::{Deployment, DeploymentSpec},
        core::v1::{
            ConfigMap, ConfigMapVolumeSource, Pod, Service, ServiceAccount, ServicePort, ServiceSpec,
            TopologySpreadConstraint, Volume,
        },
        policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec},
        rbac::v1::{PolicyRule, Role, RoleBinding, RoleRef, Subject},
    },
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use kube::ResourceExt;

use super::{Context, ROUTER_ROLE as ROLE, idle_nodes, replica::http_probe};
use crate::{
    cluster::{self, pods},
    workload::{
        METRICS_PORT, Template, kueue, port, quota,
        resources::{ResourceRequest, Rules, fit},
    },
    writer::{self, Desired, Namespaced, Writer, child_metadata},
};

const LIST_FOLDER: &str = "/etc/gleaner";
/// A router goes on accepting requests for this many seconds after SIGTERM, which is the default of its `--linger`.
const LINGER_SECONDS: i64 = 5;

/// These children of a service change only when the service, or its namespace's limits, are edited.
pub(super) struct FrontDoor {
    generation: Option<i64>,
    rules: Rules,
    account: Desired<ServiceAccount>,
    role: Desired<Role>,
    binding: Desired<RoleBinding>,
    deployment: Desired<Deployment>,
    service: Desired<Service>,
    budget: Desired<PodDisruptionBudget>,
}

pub(super) async fn reconcile(
    writer: &Writer,
    context: &Context<'_>,
    backends: &Backends,
    kept: &mut Option<FrontDoor>,
) -> writer::Result {
    async fn sync(writer: &Writer, is_wanted: bool, child: &Desired<impl Namespaced>) -> writer::Result {
        if is_wanted { writer.ensure(child).await } else { writer.ensure_absent(child).await }
    }
    let metadata = child_metadata(context.service, &name(context));
    let generation = context.service.metadata.generation;
    // What a quota has left changes, and must not roll the routers when it does.
    let rules = Rules { spare_limit_millicpus: None, ..quota::rules(context.snapshot, context.service) };
    kept.take_if(|kept| kept.generation != generation || kept.rules != rules);
    let door = kept.get_or_insert_with(|| FrontDoor {
        account: Desired::new(ServiceAccount { metadata: metadata.clone(), ..ServiceAccount::default() }),
        role: Desired::new(role(context, &metadata)),
        binding: Desired::new(role_binding(context, &metadata)),
        deployment: Desired::new(deployment(context, &metadata, &rules)),
        service: Desired::new(service(context)),
        budget: Desired::new(disruption_budget(context, &metadata)),
        generation,
        rules,
    });
    let is_wanted = !context.only_governs_clocks();
    sync(writer, is_wanted, &Desired::new(config_map(&metadata, backends))).await?;
    sync(writer, is_wanted, &door.account).await?;
    sync(writer, is_wanted, &door.role).await?;
    sync(writer, is_wanted, &door.binding).await?;
    sync(writer, is_wanted, &door.deployment).await?;
    sync(writer, is_wanted, &door.service).await?;
    sync(writer, is_wanted, &door.budget).await
}

fn name(context: &Context) -> String {
    format!("{}-{ROLE}", context.service.name_any())
}

pub(super) fn backends(context: &Context, leaving: &[&Pod], tier: impl Fn(&Pod) -> u32) -> Backends {
    let spec = &context.service.spec;
    let backend = |pod: &Pod| {
        let port = gleaner_crds::request_port(pod.spec.as_ref()?).unwrap_or(DEFAULT_PORT);
        Some(Backend {
            pod: pod.name_any(),
            address: SocketAddr::new(pods::address(pod, port)?.parse().ok()?, port.try_into().ok()?),
            grpc_port: pods::named_port(pod, "grpc"),
            cores: spec.cpu.as_ref().filter(|_| cluster::Role::of(pod) != Some(cluster::Role::Gpu)).map(|cpu| {
                let granted = context.snapshot.grant(pod).map(|grant| grant.dedicated_cores);
                granted.unwrap_or(cpu.cores_per_replica.min).max(1) as u32
            }),
            is_lent: pods::is_borrower(pod),
            tier: tier(pod),
            most_in_flight: most_in_flight(context, pod),
        })
    };
    let serving =
        context.replicas().filter(|pod| context.can_serve(pod) && leaving.iter().all(|gone| gone.uid() != pod.uid()));
    let (swept, others): (Vec<_>, Vec<_>) = serving.partition(|pod| context.is_being_swept(pod));
    let serving = if others.is_empty() { swept } else { others }.into_iter();
    Backends {
        version: Backends::VERSION,
        backends: serving.filter_map(backend).collect(),
        target: spec.tightest_latency(),
        objectives: spec.slo.clone(),
        displaced: context.replicas().filter(|pod| context.is_displaced(pod)).map(ResourceExt::name_any).collect(),
        hold_for: spec.scaling.hold_for,
    }
}

fn most_in_flight(context: &Context, pod: &Pod) -> Option<u32> {
    let Context { snapshot, service, .. } = *context;
    let node = snapshot.node_of(pod).filter(|_| cluster::Role::of(pod) == Some(cluster::Role::Gpu))?;
    let Profile::Llm(profile) = snapshot.gpu_profile(service, node)? else { return None };
    let most = profile.most_in_flight(&gleaner_crds::targets(&service.spec.slo))?;
    Some((most / f64::from(context.defaults.router_replicas.max(1))).ceil() as u32)
}

fn config_map(metadata: &ObjectMeta, backends: &Backends) -> ConfigMap {
    let data = [(Backends::KEY.to_owned(), serde_json::json!(backends).to_string())];
    ConfigMap { metadata: metadata.clone(), data: Some(data.into()), ..ConfigMap::default() }
}

/// Returns a Role that lets a router read its own list of backends, and nothing else.
fn role(context: &Context, metadata: &ObjectMeta) -> Role {
    let rule = PolicyRule {
        api_groups: Some(vec![String::new()]),
        resources: Some(vec!["configmaps".into()]),
        resource_names: Some(vec![name(context)]),
        verbs: ["get", "list", "watch"].map(Into::into).into(),
        non_resource_urls: None,
    };
    Role { metadata: metadata.clone(), rules: Some(vec![rule]) }
}

fn role_binding(context: &Context, metadata: &ObjectMeta) -> RoleBinding {
    RoleBinding {
        metadata: metadata.clone(),
        role_ref: RoleRef { api_group: "rbac.authorization.k8s.io".into(), kind: "Role".into(), name: name(context) },
        subjects: Some(vec![Subject { kind: "ServiceAccount".into(), name: name(context), ..Subject::default() }]),
    }
}

pub(super) fn deployment(context: &Context, metadata: &ObjectMeta, rules: &Rules) -> Deployment {
    let selector = context.router_selector();
    let mut template = Template::of_program(context.defaults, ROLE, "gleaner-router");
    template.flag("backends", name(context));
    // The kubelet's copy lets a router restart while the API server is away.
    template.flag("backends-file", format!("{LIST_FOLDER}/{}", Backends::KEY));
    let config_map = Some(ConfigMapVolumeSource { name: name(context), ..ConfigMapVolumeSource::default() });
    template.mount(LIST_FOLDER, Volume { name: "backends".into(), config_map, ..Volume::default() });
    template.apply_placement(&context.service.spec.pod);
    idle_nodes::avoid_gpu_nodes(&mut template);
    template.metadata.labels.get_or_insert_default().extend(context.labels(ROLE));
    template.confine_sidecar_to_clients();
    template.spec.service_account_name = Some(name(context));
    // A router exits as soon as its requests have ended, so only a long one makes it use this time.
    let drain_seconds = context.service.spec.scaling.drain_for.0.as_secs_f64().ceil() as i64;
    template.spec.termination_grace_period_seconds = Some(LINGER_SECONDS + drain_seconds);
    template.spec.topology_spread_constraints = Some(vec![TopologySpreadConstraint {
        label_selector: Some(selector.clone()),
        max_skew: 1,
        topology_key: "kubernetes.io/hostname".into(),
        when_unsatisfiable: "ScheduleAnyway".into(),
        ..TopologySpreadConstraint::default()
    }]);
    let container = template.main();
    container.ports = Some(vec![port("http", DEFAULT_PORT), port("metrics", METRICS_PORT)]);
    container.readiness_probe = Some(http_probe("/readyz", "metrics"));

    let request =
        ResourceRequest { request_millicpus: Some(50), peak_millicpus: 1000, memory_bytes: 256 << 20, pods: 1 };
    template.default_resources(fit(request, rules));

    let mut metadata = metadata.clone();
    kueue::enqueue(&mut metadata, context.service, &template);
    let spec = DeploymentSpec {
        replicas: Some(context.defaults.router_replicas),
        revision_history_limit: Some(1),
        selector,
        template: template.into(),
        ..DeploymentSpec::default()
    };
    Deployment { metadata, spec: Some(spec), status: None }
}

/// Lets routers be evicted one at a time. It never holds a node for good, even for a sole router or one that is broken.
fn disruption_budget(context: &Context, metadata: &ObjectMeta) -> PodDisruptionBudget {
    let spec = PodDisruptionBudgetSpec {
        selector: Some(context.router_selector()),
        max_unavailable: Some(IntOrString::Int(1)),
        min_available: None,
        unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
    };
    PodDisruptionBudget { metadata: metadata.clone(), spec: Some(spec), status: None }
}

/// Returns the routers' Service. The chart's ServiceMonitor selects it by its labels and its `metrics` port.
fn service(context: &Context) -> Service {
    let port = |name: &str, port| ServicePort {
        name: Some(name.into()),
        port,
        target_port: Some(IntOrString::String(name.into())),
        ..ServicePort::default()
    };
    let spec = ServiceSpec {
        selector: Some(context.labels(ROLE).into()),
        ports: Some(vec![port("http", 80), port("metrics", METRICS_PORT)]),
        ip_family_policy: Some("PreferDualStack".into()),
        ..ServiceSpec::default()
    };
    let mut metadata = child_metadata(context.service, &context.service.name_any());
    metadata.labels.get_or_insert_default().extend(context.labels(ROLE));
    Service { metadata, spec: Some(spec), status: None }
}
