use std::{collections::BTreeSet, time::Duration};

use gleaner_crds::{ConditionUpdate, OnlineInferenceStatus, conditions, names};
use gleaner_policy::fleet::sizing::Size;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{Context, assignment::Assignment, clocks, commit::Resolution, gpu_pods, pools::Shortfall};
use crate::{cluster::pods, workload::kueue};

const FIRST_REPORT_WITHIN: Duration = Duration::from_secs(15);

pub(super) fn status(
    context: &Context,
    size: Size,
    standbys: &[&Pod],
    assignment: Option<&Assignment>,
    resolution: &Resolution,
    shortfall: Option<Shortfall>,
) -> OnlineInferenceStatus {
    let Context { snapshot, service, .. } = *context;
    let on_gpus: Vec<_> = gpu_pods(snapshot, service).collect();
    let replicas = if context.only_governs_clocks() { on_gpus.clone() } else { context.replicas().collect() };
    let ready = replicas.iter().filter(|pod| context.can_serve(pod)).count();
    let products: BTreeSet<_> = on_gpus.iter().filter_map(|pod| snapshot.gpu_product(snapshot.node_of(pod)?)).collect();

    let may_wake = service.spec.cpu.is_some() && service.spec.replicas != Some(0);
    let is_asleep = may_wake && size.replicas == 0 && context.fewest_gpu_replicas() == 0 && on_gpus.is_empty();
    let mut updates = vec![availability(context, &replicas, ready, is_asleep, shortfall)];
    updates.extend(service.spec.gpu.as_ref().map(|_| clocks::governed(context, &on_gpus)));
    updates.extend(assignment.map(|it| it.condition.clone()));
    updates.extend(assignment.filter(|it| it.is_late).map(|_| clocks::late()));
    updates.extend(clocks::autoscaler_conflict(context, &on_gpus));
    updates.extend(held(context));
    updates.extend(snapshot.held_back(service).map(|it| ConditionUpdate::new("HeldBack", true, "PowerLimit", it)));
    updates.extend(resolution.condition());
    let ready_on_gpus = on_gpus.iter().filter(|pod| pods::is_ready(pod)).count();
    let generation = service.metadata.generation.unwrap_or(0);
    let previous = service.status.as_ref().map_or(&[][..], |status| &status.conditions);
    OnlineInferenceStatus {
        observed_generation: generation,
        url: (!context.only_governs_clocks())
            .then(|| format!("http://{}.{}.svc", service.name_any(), service.namespace().unwrap_or_default())),
        ready_replicas: ready as i32,
        wanted_replicas: size.replicas as i32,
        wanted_cores: size.cores as i32,
        gpu_product: (!products.is_empty()).then(|| Vec::from_iter(products).join(",")),
        active_gpu_replicas: service.spec.gpu.as_ref().map(|_| ready_on_gpus.saturating_sub(standbys.len()) as i32),
        models: resolution.models(service),
        conditions: conditions(updates, previous, generation, snapshot.now),
        ..OnlineInferenceStatus::default()
    }
}

/// Returns the `Available` condition, which is true if requests are answered. Its reason still reports any missing replica.
fn availability(
    context: &Context,
    replicas: &[&Pod],
    ready: usize,
    is_asleep: bool,
    shortfall: Option<Shortfall>,
) -> ConditionUpdate {
    let has_router = context.only_governs_clocks() || context.routers().any(pods::is_ready);
    let trouble =
        replicas.iter().filter(|pod| !pods::is_terminating(pod)).find_map(|pod| trouble(context, pod)).or(shortfall);
    let (reason, message) = trouble.unwrap_or_else(|| match (ready, has_router) {
        (0, _) if replicas.is_empty() && context.only_governs_clocks() => {
            ("NoPods", "gpu.selector matches no pod".into())
        }
        (0, _) if context.service.spec.replicas == Some(0) => ("ScaledToZero", "spec.replicas is 0".into()),
        (_, true) if is_asleep => ("Asleep", "there is no load; the next request wakes a replica".into()),
        (_, false) if let Some(why) = context.routers().find_map(kueue::held_pod) => ("Queued", why),
        (0, _) => ("Starting", "no replica is ready yet".into()),
        (_, false) => ("NoRouter", "no router is ready yet".into()),
        _ => ("Serving", "requests are being answered".into()),
    });
    ConditionUpdate::new("Available", (ready > 0 || is_asleep) && has_router, reason, message)
}

/// Returns the `Held` condition while a router's load is not known, since the service then neither grows nor shrinks.
fn held(context: &Context) -> Option<ConditionUpdate> {
    let has_been_asked = |router: &&Pod| {
        let ready_since = pods::condition(router, "Ready").and_then(|it| it.last_transition_time.as_ref());
        pods::is_ready(router) && ready_since.is_some_and(|since| context.snapshot.age(since) > FIRST_REPORT_WITHIN)
    };
    let silent =
        context.loads.and(context.routers().filter(has_been_asked).find(|it| context.load_of(it).is_none()))?;
    let mut message =
        format!("{} gives no sound report of its load, so the replicas stay as they are", silent.name_any());
    if silent.annotations().contains_key(names::ISTIO_AMBIENT_ANNOTATION) {
        message += ". It is in Istio's ambient mesh, where strict mTLS refuses an operator that is not";
    }
    Some(ConditionUpdate::new("Held", true, "LoadUnknown", message))
}

fn trouble(context: &Context, pod: &Pod) -> Option<Shortfall> {
    if context.is_displaced(pod) {
        return Some(("Reclaimed", format!("training has taken the cores of {}", pod.name_any())));
    }
    context.trouble(pod).map(|why| ("ReplicaFailed", why)).or_else(|| Some(("Queued", kueue::held_pod(pod)?)))
}
