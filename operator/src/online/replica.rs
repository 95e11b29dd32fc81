//! A replica's pod.

use std::cell::OnceCell;

use gleaner_crds::{CpuServing, DEFAULT_PORT, NodePlan, OnlineInferenceSpec, names, quantity_value};
use k8s_openapi::{
    api::core::v1::{HTTPGetAction, Pod, Probe, TCPSocketAction},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::ResourceExt;

use super::{Context, commit, gpu_template, idle_nodes};
use crate::{
    cluster::{Role, Snapshot, gpus::GpuRequest, pods},
    workload::{
        Template, kueue, port, quota,
        resources::{ResourceRequest, fit},
        server,
    },
    writer::{child_metadata, digest},
};

/// This many threads are assumed where no agent has reported a node's topology.
const THREADS_PER_CORE: u64 = 2;

/// A revision has this name until its model's commit is known.
pub(super) const UNRESOLVED: &str = "unresolved";

/// A revision holds what all the replicas of one role have in common.
pub(super) struct Revision {
    pub role: Role,
    pub template: Template,
    pub name: String,
    /// A replica's name is this prefix and then its slot. The prefix changes whenever the replicas must be replaced.
    prefix: String,
}

/// A revision depends only on the service's spec and commit, and is costly to build, so it is kept until they change.
#[derive(Default)]
pub(super) struct Revisions([OnceCell<Option<Revision>>; 3]);

impl<'a> Context<'a> {
    /// Returns `None` if the service has no replicas of this role.
    pub(super) fn revision(&self, role: Role) -> Option<&'a Revision> {
        self.revisions.0[role as usize].get_or_init(|| Revision::new(self, role)).as_ref()
    }

    /// Returns the name of the service's revision, which is made of its replicas' revision labels.
    pub(super) fn revision_name(&self) -> String {
        if commit::is_awaited(self.service) {
            return UNRESOLVED.into();
        }
        let revisions = [Role::Surplus, Role::Gpu].into_iter().filter_map(|role| self.revision(role));
        let names: Vec<_> = revisions.map(|revision| revision.name.as_str()).collect();
        if names.is_empty() { "adopted".into() } else { names.join("-") }
    }

    /// Returns those of `Surplus` and `Gpu` whose replicas differ from the ones that the revision of this name had.
    pub(super) fn roles_changed_since(&self, name: &str) -> Vec<Role> {
        let is_new = |revision: &Revision| name.split('-').all(|part| part != revision.name);
        [Role::Surplus, Role::Gpu].into_iter().filter(|role| self.revision(*role).is_some_and(is_new)).collect()
    }

    pub(super) fn is_updated(&self, pod: &Pod) -> bool {
        let revision = Role::of(pod).and_then(|role| self.revision(role));
        revision.is_some_and(|revision| pods::has_label(pod, (names::REVISION_LABEL, &revision.name)))
    }
}

impl Revision {
    fn new(context: &Context, role: Role) -> Option<Self> {
        let spec = &commit::pinned_spec(context.service);
        let mut template = match role {
            Role::Surplus | Role::Reserved => cpu_template(context, spec, spec.cpu.as_ref()?)?,
            Role::Gpu => gpu_template::build(context.defaults, spec)?,
        };
        // With no probe, a pod is ready, and gets requests, before it listens.
        let listening = tcp_probe(gleaner_crds::request_port(&template.spec).unwrap_or(DEFAULT_PORT));
        template.main().readiness_probe.get_or_insert(listening);
        template.main().termination_message_policy.get_or_insert_with(|| "FallbackToLogsOnError".into());
        // A Service named vllm would set VLLM_PORT to a URI, and vLLM would not start.
        template.spec.enable_service_links.get_or_insert(false);
        if let Some(cpu) = spec.cpu.as_ref().filter(|_| role == Role::Surplus) {
            template.borrow(context.defaults, names::SURPLUS_CORES, cpu.cores_per_replica.min, &cpu.memory);
            template.annotate(names::MAX_CORES_ANNOTATION, cpu.cores_per_replica.max);
            template.annotate(names::PRIORITY_ANNOTATION, spec.priority);
        }
        let sizes =
            spec.cpu.as_ref().filter(|_| role == Role::Reserved).map(|cpu| (cpu.cores_per_replica.min, &cpu.memory));
        let revision = digest(&(&template, sizes, context.service.uid()));
        template.metadata.labels.get_or_insert_default().extend(context.labels(role.name()));
        template.label(names::REVISION_LABEL, &revision);
        let prefix = format!("{}-{}-{revision}-", context.service.name_any(), role.name());
        Some(Self { role, template, name: revision, prefix })
    }

    /// The request is not kept with the revision, since it depends on claim templates and classes that can change.
    pub fn gpu_request(&self, context: &Context) -> GpuRequest {
        context.snapshot.gpu_request(context.service.metadata.namespace.as_deref(), &self.template.spec)
    }

    pub fn slot_of(&self, pod: &Pod) -> Option<usize> {
        pod.name_any().strip_prefix(&self.prefix)?.parse().ok()
    }

    /// Builds a replica's pod. `siblings` is the number of pods being made together, which share what the quota has
    /// left.
    pub fn pod(&self, context: &Context, slot: usize, node: Option<&str>, siblings: usize) -> Pod {
        let mut template = self.template.clone();
        template.use_allotted_group(context.snapshot, context.service);
        kueue::enqueue(&mut template.metadata, context.service, &self.template);
        if let Some(cpu) = context.service.spec.cpu.as_ref().filter(|_| self.role != Role::Gpu) {
            let millicpus = |cores: i32| millicpus_of(context.snapshot, node, cores as u64);
            let range = &cpu.cores_per_replica;
            let request = ResourceRequest {
                request_millicpus: (self.role == Role::Reserved).then(|| millicpus(range.min)),
                peak_millicpus: millicpus(if self.role == Role::Reserved { range.min } else { range.max }),
                memory_bytes: quantity_value(&cpu.memory).unwrap_or_default() as u64,
                pods: siblings as u64,
            };
            template.default_resources(fit(request, &quota::rules(context.snapshot, context.service)));
        }
        if self.role == Role::Reserved {
            idle_nodes::prefer_nodes_without_gpus(&mut template);
        }
        node.iter().for_each(|node| template.pin_to(node));
        template.into_pod(child_metadata(context.service, &format!("{}{slot}", self.prefix)))
    }
}

/// Returns what these cores come to on the node, or else on the node that has most threads in a core. Arm's have one.
fn millicpus_of(snapshot: &Snapshot, node: Option<&str>, cores: u64) -> u64 {
    let by_plan = |plan: &NodePlan| {
        let topology = &plan.cores_status()?.topology;
        (1000 * cores * topology.cpus as u64).checked_div(topology.cores as u64)
    };
    let most = || snapshot.all.plans.iter().filter_map(|plan| by_plan(plan)).max();
    node.and_then(|node| by_plan(snapshot.plan(node)?)).or_else(most).unwrap_or(1000 * cores * THREADS_PER_CORE)
}

fn cpu_template(context: &Context, spec: &OnlineInferenceSpec, cpu: &CpuServing) -> Option<Template> {
    if let Some(mut template) = cpu.template.as_ref().map(Template::from) {
        template.apply_options(&spec.pod);
        spec.model.iter().for_each(|model| _ = template.provide_model(context.defaults, model));
        return Some(template);
    }
    let mut template = server::template(context.defaults, "serve", spec.model.as_ref()?);
    template.flag("name", context.service.name_any());
    template.flag("listen", format!("[::]:{DEFAULT_PORT}"));
    spec.tightest_latency().iter().for_each(|target| template.flag("latency", target));
    template.main().ports = Some(vec![port("http", DEFAULT_PORT)]);
    template.main().readiness_probe = Some(http_probe("/readyz", "http"));
    template.apply_options(&spec.pod);
    Some(template)
}

pub(super) fn tcp_probe(port: i32) -> Probe {
    Probe {
        tcp_socket: Some(TCPSocketAction { port: IntOrString::Int(port), host: None }),
        period_seconds: Some(2),
        ..Probe::default()
    }
}

pub(super) fn http_probe(path: &str, port: &str) -> Probe {
    Probe {
        http_get: Some(HTTPGetAction {
            path: Some(path.into()),
            port: IntOrString::String(port.into()),
            ..HTTPGetAction::default()
        }),
        period_seconds: Some(3),
        timeout_seconds: Some(5),
        ..Probe::default()
    }
}
