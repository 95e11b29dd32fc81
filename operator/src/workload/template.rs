//! A pod template under construction.

use gleaner_crds::{PodOptions, names};
use k8s_openapi::{
    api::core::v1::{
        Capabilities, Container, EnvVar, LocalObjectReference, NodeSelectorRequirement, NodeSelectorTerm, Pod,
        PodSecurityContext, PodSpec, PodTemplateSpec, SeccompProfile, SecurityContext, Toleration,
    },
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta},
};
use serde::Serialize;

use super::{Defaults, variable};
use crate::{cluster::pods, workload::resources::Resources};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Template {
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    /// The pod's `fsGroup` is Gleaner's choice, and not a user's.
    #[serde(skip)]
    pub(super) has_default_group: bool,
}

/// Only the labels and annotations of a user's metadata are kept.
impl From<&PodTemplateSpec> for Template {
    fn from(template: &PodTemplateSpec) -> Self {
        let ObjectMeta { labels, annotations, .. } = template.metadata.clone().unwrap_or_default();
        Self {
            metadata: ObjectMeta { labels, annotations, ..ObjectMeta::default() },
            spec: template.spec.clone().unwrap_or_default(),
            ..Self::default()
        }
    }
}

impl From<Template> for PodTemplateSpec {
    fn from(template: Template) -> Self {
        Self { metadata: Some(template.metadata), spec: Some(template.spec) }
    }
}

impl Template {
    /// Returns a template that runs one of Gleaner's own programs, within the restricted Pod Security profile.
    pub fn of_program(defaults: &Defaults, container_name: &str, program: &str) -> Self {
        let container = Container {
            name: container_name.into(),
            image: Some(defaults.image.clone()),
            image_pull_policy: Some(defaults.image_pull_policy.clone()),
            command: Some(vec![program.into()]),
            termination_message_policy: Some("FallbackToLogsOnError".into()),
            security_context: Some(SecurityContext {
                allow_privilege_escalation: Some(false),
                capabilities: Some(Capabilities { drop: Some(vec!["ALL".into()]), add: None }),
                read_only_root_filesystem: Some(true),
                ..SecurityContext::default()
            }),
            ..Container::default()
        };
        let pull_secrets = defaults.image_pull_secrets.iter().map(|name| LocalObjectReference { name: name.clone() });
        let spec = PodSpec {
            containers: vec![container],
            image_pull_secrets: Some(pull_secrets.collect()),
            // A Service named gleaner-model would set variables that our programs read.
            enable_service_links: Some(false),
            security_context: Some(PodSecurityContext {
                run_as_non_root: Some(true),
                seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".into(), localhost_profile: None }),
                ..PodSecurityContext::default()
            }),
            ..PodSpec::default()
        };
        let mut template = Self { spec, ..Self::default() };
        if !defaults.image_architectures.is_empty() {
            let values = Some(defaults.image_architectures.clone());
            let rule = NodeSelectorRequirement { key: "kubernetes.io/arch".into(), operator: "In".into(), values };
            template.required_terms().for_each(|term| term.match_expressions = Some(vec![rule.clone()]));
        }
        template
    }

    pub fn into_pod(self, mut metadata: ObjectMeta) -> Pod {
        (metadata.labels, metadata.annotations) = (self.metadata.labels, self.metadata.annotations);
        Pod { metadata, spec: Some(self.spec), status: None }
    }

    /// Returns the first container. A template that has none gets a blank one, which the API server refuses.
    pub fn main(&mut self) -> &mut Container {
        if self.spec.containers.is_empty() {
            self.spec.containers.push(Container::default());
        }
        &mut self.spec.containers[0]
    }

    pub fn label(&mut self, key: &str, value: impl ToString) {
        self.metadata.labels.get_or_insert_default().insert(key.into(), value.to_string());
    }

    pub fn annotate(&mut self, key: &str, value: impl ToString) {
        self.metadata.annotations.get_or_insert_default().insert(key.into(), value.to_string());
    }

    /// Sets these variables in every container that does not set them itself.
    pub fn default_variables(&mut self, variables: &[EnvVar]) {
        self.default_variables_for_each(|_| variables.iter().cloned());
    }

    pub fn default_variables_for_each<V: IntoIterator<Item = EnvVar>>(&mut self, variables: impl Fn(&Container) -> V) {
        for container in &mut self.spec.containers {
            let own = container.env.take().unwrap_or_default();
            let missing = variables(container).into_iter().filter(|it| own.iter().all(|set| set.name != it.name));
            container.env = Some(missing.chain(own.iter().cloned()).collect());
        }
    }

    /// Sets a variable of the main container, unless it sets it itself. It goes first, so that the others can use it.
    pub fn default_main_variable(&mut self, name: &str, value: impl ToString) {
        let variables = self.main().env.get_or_insert_default();
        if variables.iter().all(|set| set.name != name) {
            variables.insert(0, variable(name, value));
        }
    }

    pub fn tolerate_gpu_nodes(&mut self) {
        self.spec.tolerations.get_or_insert_default().push(Toleration {
            key: Some(names::NVIDIA_GPU.into()),
            operator: Some("Exists".into()),
            effect: Some("NoSchedule".into()),
            ..Toleration::default()
        });
    }

    /// Applies the options for a pod's metadata, its placement and its pull secrets. Routers get only these.
    pub fn apply_placement(&mut self, options: &PodOptions) {
        self.metadata.labels.get_or_insert_default().extend(options.labels.clone());
        self.metadata.annotations.get_or_insert_default().extend(options.annotations.clone());
        self.spec.node_selector.get_or_insert_default().extend(options.node_selector.clone());
        self.spec.tolerations.get_or_insert_default().extend(options.tolerations.clone());
        let secrets = self.spec.image_pull_secrets.get_or_insert_default();
        secrets.retain(|secret| !options.image_pull_secrets.contains(secret));
        secrets.extend(options.image_pull_secrets.clone());
        self.tolerate_gpu_nodes();
        self.label(names::MANAGED_BY.0, names::MANAGED_BY.1);
    }

    pub fn apply_options(&mut self, options: &PodOptions) {
        self.apply_placement(options);
        self.decline_sidecar();
        self.spec.service_account_name = options.service_account_name.clone().or(self.spec.service_account_name.take());
        self.spec.volumes.get_or_insert_default().extend(options.volumes.clone());
        let main = self.main();
        main.env.get_or_insert_default().extend(options.env.clone());
        main.env_from.get_or_insert_default().extend(options.env_from.clone());
        main.volume_mounts.get_or_insert_default().extend(options.volume_mounts.clone());
    }

    /// Asks for an extended resource.
    pub fn request(&mut self, resource: &str, count: i32) {
        let resources = self.main().resources.get_or_insert_default();
        resources.requests.iter_mut().for_each(|requests| _ = requests.remove(resource));
        resources.limits.get_or_insert_default().insert(resource.into(), Quantity(count.to_string()));
    }

    pub fn borrow(&mut self, defaults: &Defaults, resource: &str, count: i32, memory: &Quantity) {
        self.request(resource, count);
        self.annotate(names::MEMORY_ANNOTATION, &memory.0);
        self.spec.priority_class_name = Some(defaults.priority_class.clone());
    }

    /// Fills in CPU and memory, except where the template has values of its own.
    pub fn default_resources(&mut self, values: Option<Resources>) {
        let Some(values) = values else { return };
        let millicpus = |count: u64| Quantity(format!("{count}m"));
        let bytes = Quantity(values.memory_bytes.to_string());
        let resources = self.main().resources.get_or_insert_default();
        let requests = resources.requests.get_or_insert_default();
        let limits = resources.limits.get_or_insert_default();
        let wanted = [
            ("cpu", millicpus(values.request_millicpus), values.limit_millicpus.map(millicpus)),
            ("memory", bytes.clone(), Some(bytes)),
        ];
        for (resource, request, limit) in wanted {
            if !requests.contains_key(resource) && !limits.contains_key(resource) {
                requests.insert(resource.into(), request);
                limits.extend(limit.map(|limit| (resource.into(), limit)));
            }
        }
    }

    /// Pins the pod to a node. It uses an affinity, not `nodeName`, so that the scheduler still checks everything else.
    pub fn pin_to(&mut self, node: &str) {
        self.annotate(pods::PLANNED_NODE_ANNOTATION, node);
        let name = NodeSelectorRequirement {
            key: "metadata.name".into(),
            operator: "In".into(),
            values: Some(vec![node.into()]),
        };
        self.required_terms().for_each(|term| term.match_fields.get_or_insert_default().push(name.clone()));
    }

    pub fn require(&mut self, rules: &[NodeSelectorRequirement]) {
        if !rules.is_empty() {
            self.required_terms().for_each(|it| it.match_expressions.get_or_insert_default().extend_from_slice(rules));
        }
    }

    /// Returns the required node affinity's terms, adding an empty one if there is none. A node must match any one of
    /// them.
    fn required_terms(&mut self) -> impl Iterator<Item = &mut NodeSelectorTerm> {
        let affinity = self.spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
        let terms = &mut affinity
            .required_during_scheduling_ignored_during_execution
            .get_or_insert_default()
            .node_selector_terms;
        if terms.is_empty() {
            terms.push(NodeSelectorTerm::default());
        }
        terms.iter_mut()
    }
}
