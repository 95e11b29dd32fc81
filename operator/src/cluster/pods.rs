//! Facts about a pod.

use std::collections::BTreeMap;

use gleaner_crds::{ClockSweep, PodRef, names, quantity_value};
use gleaner_policy::cores::memory::DEFAULT_CAP;
use k8s_openapi::{
    api::core::v1::{
        Container, ContainerStateTerminated, ContainerStatus, Pod, PodCondition, PodSpec, ResourceRequirements,
    },
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::Time},
};
use kube::ResourceExt;

/// This annotation names the node that a replica's affinity sends it to.
pub const PLANNED_NODE_ANNOTATION: &str = "gleaner.dev/planned-node";
/// Memory caps are clamped to this many bytes, so that their sums cannot overflow.
const LARGEST_CAP: u64 = 1 << 50;
/// A container may be restarted fewer times than this before it counts as crash-looping.
const CRASH_LOOP_RESTARTS: i32 = 3;

pub(super) fn trim(pod: &mut Pod) {
    let Some(spec) = &mut pod.spec else { return };
    spec.volumes = None;
    // A pending pod keeps these, since they decide which node may be woken for it.
    if spec.node_name.is_some() {
        (spec.affinity, spec.tolerations) = (None, None);
    }
    for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
        (container.env, container.args, container.command, container.volume_mounts) = (None, None, None, None);
    }
}

pub fn reference(pod: &Pod) -> PodRef {
    PodRef { namespace: pod.namespace().unwrap_or_default(), name: pod.name_any(), uid: pod.uid().unwrap_or_default() }
}

pub fn node(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// Returns the pod's node, or else its planned node. The annotation is not checked, so use `Snapshot::claimed_node`
/// unless the pod is known to be the operator's own.
pub fn intended_node(pod: &Pod) -> Option<&str> {
    node(pod).or_else(|| pod.annotations().get(PLANNED_NODE_ANNOTATION).map(String::as_str))
}

/// Returns the pod's IP address, if the pod owns this port at that address.
pub fn address(pod: &Pod, port: i32) -> Option<&str> {
    pod.status.as_ref()?.pod_ip.as_deref().filter(|_| owns_port(pod, port))
}

/// Returns true if the port belongs to the pod. On the host's network, a pod owns only the ports that it declares.
pub fn owns_port(pod: &Pod, port: i32) -> bool {
    pod.spec.as_ref().is_some_and(|spec| spec.host_network != Some(true) || declares_port(spec, port))
}

pub fn declares_port(spec: &PodSpec, port: i32) -> bool {
    long_running(spec).flat_map(|container| container.ports.iter().flatten()).any(|it| it.container_port == port)
}

pub fn has_finished(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

pub fn has_succeeded(pod: &Pod) -> bool {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Succeeded")
}

fn container_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status.iter().flat_map(|it| it.container_statuses.iter().chain(&it.init_container_statuses).flatten())
}

/// Returns how the first container that failed ended, or else the first that succeeded.
pub fn exit(pod: &Pod) -> Option<&ContainerStateTerminated> {
    let exits = container_statuses(pod).filter_map(|status| status.state.as_ref()?.terminated.as_ref());
    exits.min_by_key(|exit| exit.exit_code == 0)
}

pub fn is_disruption_target(pod: &Pod) -> bool {
    condition(pod, "DisruptionTarget").is_some_and(|it| it.status == "True")
}

/// Returns since when the scheduler has refused the pod, and why. It has not yet seen a pod that is gated.
pub fn unschedulable(pod: &Pod) -> Option<(&Time, &str)> {
    let refusal = condition(pod, "PodScheduled").filter(|it| it.status == "False")?;
    if refusal.reason.as_deref() == Some("SchedulingGated") {
        return None;
    }
    Some((refusal.last_transition_time.as_ref()?, refusal.message.as_deref().unwrap_or_default()))
}

/// Returns the failed container's exit if the pod failed by itself, and was not evicted, deleted, rejected or lost with
/// its node.
pub fn crash(pod: &Pod) -> Option<&ContainerStateTerminated> {
    let is_disrupted = is_terminating(pod) || is_disruption_target(pod);
    let exit = exit(pod).filter(|_| has_finished(pod) && !has_succeeded(pod) && !is_disrupted)?;
    (exit.exit_code != 0 && exit.reason.as_deref() != Some("ContainerStatusUnknown")).then_some(exit)
}

/// Returns the pod's name with the last message of a container that crashed, or with the reason that one cannot start.
pub fn trouble(pod: &Pod) -> Option<String> {
    let last_words = |exit: &ContainerStateTerminated| {
        let said = exit.message.as_deref().and_then(|log| log.lines().last()).filter(|_| exit.exit_code <= 128);
        let reason = exit.reason.as_deref().unwrap_or("Error");
        said.map_or_else(|| format!("{reason}, with exit code {}", exit.exit_code), Into::into)
    };
    let of_container = |it: &ContainerStatus| {
        let earlier = it.last_state.as_ref().and_then(|state| state.terminated.as_ref()).filter(|_| !it.ready);
        earlier.map(last_words).or_else(|| it.state.as_ref()?.waiting.as_ref()?.message.clone())
    };
    let why = crash(pod).map(last_words).or_else(|| container_statuses(pod).find_map(of_container))?;
    Some(format!("{}: {why}", pod.name_any()))
}

/// Returns true if the pod is not ready, and one of its containers keeps failing. Restarts in the distant past do not
/// count.
pub fn is_crash_looping(pod: &Pod) -> bool {
    let Some(since) = not_ready_since(pod) else { return false };
    container_statuses(pod).filter(|it| !it.ready && it.restart_count >= CRASH_LOOP_RESTARTS).any(|it| {
        // The kubelet forgets its backoff after a long run, and a large model can load for longer before it fails.
        let last_run = it.last_state.as_ref().and_then(|state| state.terminated.as_ref()?.started_at.as_ref());
        let has_succeeded = it.state.as_ref().and_then(|it| it.terminated.as_ref()).is_some_and(|it| it.exit_code == 0);
        !has_succeeded && (waiting_reason(it) == Some("CrashLoopBackOff") || last_run.is_some_and(|run| run > since))
    })
}

/// Returns since when the pod has not been ready, if the kubelet cannot pull the image of a container or create it.
pub fn unable_to_run_since(pod: &Pod) -> Option<&Time> {
    let is_error = |reason: &str| reason.contains("Image") || reason.starts_with("CreateContainer");
    not_ready_since(pod).filter(|_| container_statuses(pod).filter_map(waiting_reason).any(is_error))
}

fn not_ready_since(pod: &Pod) -> Option<&Time> {
    condition(pod, "Ready").filter(|ready| ready.status != "True")?.last_transition_time.as_ref()
}

fn waiting_reason(status: &ContainerStatus) -> Option<&str> {
    status.state.as_ref()?.waiting.as_ref()?.reason.as_deref()
}

/// Returns the clock sweep that the pod's annotation asks for, or `None` if there is none or it is out of bounds.
pub fn sweep(pod: &Pod) -> Option<ClockSweep> {
    let sweep: ClockSweep = serde_json::from_str(pod.annotations().get(names::SWEEP_ANNOTATION)?).ok()?;
    sweep.to_policy().map(|_| sweep)
}

pub fn has_label(pod: &Pod, (key, value): (&str, &str)) -> bool {
    pod.labels().get(key).is_some_and(|own| own == value)
}

/// Returns the number of the main container's port with this name.
pub fn named_port(pod: &Pod, name: &str) -> Option<u16> {
    let ports = gleaner_crds::main_container(pod.spec.as_ref()?)?.ports.as_ref()?;
    ports.iter().find(|port| port.name.as_deref() == Some(name))?.container_port.try_into().ok()
}

/// Returns true if the pod is on a node and has not finished.
pub fn is_placed(pod: &Pod) -> bool {
    node(pod).is_some() && !has_finished(pod)
}

pub fn is_terminating(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

pub fn is_ready(pod: &Pod) -> bool {
    !is_terminating(pod) && !has_finished(pod) && condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

pub fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

/// Returns when the pod's youngest container started, or `None` unless one is running and none is waiting.
pub fn running_since(pod: &Pod) -> Option<&Time> {
    let states = || {
        pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten()).flat_map(|status| &status.state)
    };
    let started = states().filter_map(|state| state.running.as_ref()?.started_at.as_ref()).max();
    started.filter(|_| states().all(|state| state.waiting.is_none()))
}

pub fn is_borrower(pod: &Pod) -> bool {
    [names::SURPLUS_CORES, names::OFFLINE_SLOTS].iter().any(|resource| requested(pod, resource) > 0.0)
}

pub fn requested(pod: &Pod, resource: &str) -> f64 {
    pod.spec.as_ref().map_or(0.0, |spec| requested_by(spec, resource))
}

/// Returns the pod-level request, or else the sum over the containers that run side by side.
pub fn requested_by(spec: &PodSpec, resource: &str) -> f64 {
    let of_containers = || long_running(spec).filter_map(|container| requested_by_container(container, resource)).sum();
    spec.resources.as_ref().and_then(|resources| request(resources, resource)).unwrap_or_else(of_containers)
}

pub fn requested_by_container(container: &Container, resource: &str) -> Option<f64> {
    request(container.resources.as_ref()?, resource)
}

/// Returns the request. A limit with no request counts as one.
fn request(resources: &ResourceRequirements, resource: &str) -> Option<f64> {
    amount(&resources.requests, resource).or_else(|| amount(&resources.limits, resource))
}

/// Returns the amount that the pod is entitled to. During a resize, that is the greater of the old and the new request.
pub fn reserved(pod: &Pod, resource: &str) -> f64 {
    let of_container = |container: &Container| {
        let status = container_statuses(pod).find(|status| status.name == container.name);
        let in_force = status.and_then(|status| request(status.resources.as_ref()?, resource));
        let allocated = status.and_then(|status| amount(&status.allocated_resources, resource));
        [requested_by_container(container, resource), in_force, allocated].into_iter().flatten().fold(0.0, f64::max)
    };
    requested(pod, resource).max(pod.spec.iter().flat_map(long_running).map(of_container).sum())
}

/// Returns the memory limit that the kubelet puts on the whole pod, or `None` unless the pod, or each long-running
/// container, has one.
fn memory_limit(pod: &Pod) -> Option<f64> {
    let spec = pod.spec.as_ref()?;
    let limit = |resources: &Option<ResourceRequirements>| amount(&resources.as_ref()?.limits, "memory");
    let of_containers = || {
        let side_by_side: f64 = long_running(spec).map(|container| limit(&container.resources)).sum::<Option<_>>()?;
        // An init container runs beside the sidecars that were started before it.
        let mut sidecars = 0.0;
        let mut most = side_by_side;
        for container in spec.init_containers.iter().flatten() {
            let own = limit(&container.resources).unwrap_or(0.0);
            most = most.max(sidecars + own);
            sidecars += if is_sidecar(container) { own } else { 0.0 };
        }
        Some(most)
    };
    Some(limit(&spec.resources).or_else(of_containers)? + amount(&spec.overhead, "memory").unwrap_or(0.0))
}

/// Returns a borrower's memory cap in bytes: its memory limit, or else its annotation, or else the default.
pub fn memory_cap(pod: &Pod) -> u64 {
    let asked = || quantity_value(&Quantity(pod.annotations().get(names::MEMORY_ANNOTATION)?.clone()));
    let cap = memory_limit(pod).or_else(asked).filter(|bytes| *bytes > 0.0);
    cap.map_or(DEFAULT_CAP, |bytes| (bytes as u64).min(LARGEST_CAP))
}

fn is_sidecar(init_container: &Container) -> bool {
    init_container.restart_policy.as_deref() == Some("Always")
}

pub fn long_running(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.containers.iter().chain(spec.init_containers.iter().flatten().filter(|container| is_sidecar(container)))
}

pub fn amount(list: &Option<BTreeMap<String, Quantity>>, resource: &str) -> Option<f64> {
    quantity_value(list.as_ref()?.get(resource)?)
}
