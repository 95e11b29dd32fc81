//! Gathers the cluster for the energy planner, and gives each service with a GPU template its next step.

pub(super) mod budget;
mod demand;
mod explain;
mod failed_starts;
mod offers;
mod scale_up;
mod sites;
mod solver;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Duration,
};

use gleaner_crds::{ConditionUpdate, GpuServing, Mode};
use gleaner_policy::{
    fleet::{
        energy::{Counts, Fleet, Offer, Pool, Service, next_counts},
        margins,
    },
    signal::peak::Peak,
};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use self::{
    budget::{CpuAllowances, PowerBudgeter, Step},
    demand::Demand,
    failed_starts::FailedStarts,
    scale_up::ScaleUp,
    sites::Site,
    solver::Solver,
};
use super::{Context, Role, assignment::Assignment, replica::Revision};
use crate::cluster::{Snapshot, controller, gpus::GpuRequest, pods};

/// A node's replicas get this long to move, after which the decision to empty it is made again.
const LONGEST_EMPTYING: Duration = Duration::from_secs(900);

/// The planner's state is lost in a restart, which holds every service where it is until its load is known again.
#[derive(Default)]
pub struct Planner {
    /// Services are keyed by UID.
    services: HashMap<Option<String>, (Demand, Past)>,
    solver: Solver,
    /// Each node that is being emptied maps to the time at which that began.
    emptying: HashMap<String, Duration>,
    /// The surplus is negated, so that the peak tracks its recent minimum.
    surplus: Peak<i64>,
    /// The plan needs these sleeping nodes.
    pub nodes_to_wake: HashSet<String>,
    pub budget: PowerBudgeter,
    /// The power budget restricts these services' replicas on CPUs.
    pub(super) cpu_allowances: CpuAllowances,
}

struct Planned<'a> {
    context: Context<'a>,
    gpu: &'a GpuServing,
    revision: &'a Revision,
    request: GpuRequest,
    /// A replica requests these CPUs and bytes of memory.
    host_requests: [f64; 2],
    /// This digest is the same for services that fit the same nodes.
    fit: String,
    rate: Option<f64>,
    core_seconds: Option<f64>,
    is_late: bool,
    fewest_active: usize,
    past: Past,
}

/// A share is one service's part of one site.
#[derive(Clone)]
struct Share<'a> {
    offer: &'a Offer,
    planned: u32,
    starting: u32,
    avoided: &'a BTreeSet<String>,
}

/// The planner remembers what each service was last assigned.
#[derive(Clone, Default)]
struct Past {
    /// Replica counts are keyed by the site's name.
    replicas: HashMap<String, u32>,
    cores: u32,
    /// The service has had fewer than `cores` ready since this time.
    cores_missing_since: Option<Duration>,
    /// Until this time, the plan counts only on the cores that are ready.
    cores_doubted_until: Duration,
    failed_starts: FailedStarts,
}

impl Past {
    fn remember(&mut self, snapshot: &Snapshot, sites: &[Site], service: &Service, counts: &[u32]) {
        let (now, groups) = (snapshot.uptime, || service.offers.iter().zip(counts.iter().copied()));
        self.replicas =
            groups().filter_map(|(offer, count)| Some((sites.get(offer.pool)?.name().to_owned(), count))).collect();
        let (ready, cores) =
            groups().find(|(offer, _)| offer.is_core).map_or((0, 0), |(offer, count)| (offer.ready, count));
        (self.cores, self.cores_missing_since) =
            (cores, (ready < cores).then(|| self.cores_missing_since.unwrap_or(now)));
        if self.cores_missing_since.is_some_and(|since| now.saturating_sub(since) > snapshot.config.energy.lead_time.0)
        {
            self.cores_doubted_until = now + snapshot.config.energy.lead_time.0 * 4;
        }
    }
}

/// Returns a predicate that tells whether a pod is a replica of one of these services.
fn owned_by(services: &[Planned]) -> impl Fn(&Pod) -> bool {
    let uids: HashSet<_> = services.iter().filter_map(|it| it.context.service.metadata.uid.as_deref()).collect();
    move |pod| controller(pod).is_some_and(|uid| uids.contains(uid))
}

impl Planner {
    /// Returns the assignment of each planned service, keyed by its UID.
    pub(super) async fn assign(
        &mut self,
        snapshot: &Snapshot,
        contexts: &[Context<'_>],
    ) -> HashMap<Option<String>, Assignment> {
        let now = snapshot.uptime;
        let services = self.follow(contexts);
        let sites = self.budget.split(snapshot, sites::sites(snapshot, &services));
        let has_replicas = |name: &str| {
            snapshot
                .node(name)
                .is_some_and(|node| snapshot.pods_for(node).any(|pod| snapshot.replica_role(pod) == Some(Role::Gpu)))
        };
        self.emptying.retain(|name, since| now.saturating_sub(*since) < LONGEST_EMPTYING && has_replicas(name));
        let emptying: HashSet<_> = self.emptying.keys().cloned().collect();
        let is_leaving = |pod: &Pod| pods::intended_node(pod).is_some_and(|node| emptying.contains(node));

        let settings = &snapshot.config.energy;
        let (offered, avoided): (Vec<_>, Vec<_>) =
            services.iter().map(|planned| offers::service(planned, &sites, is_leaving)).unzip();
        // Cores that no service could use would only have the plan solved again whenever they change.
        let usable =
            offered.iter().flat_map(|it| &it.offers).filter(|offer| offer.is_core).map(|offer| offer.most).sum();
        let cores = Pool { spare_devices: self.lent_cores(snapshot, &services).min(usable), ..Pool::default() };
        let fleet = Fleet {
            pools: sites.iter().map(|site| site.pool(settings.host_watts)).chain([cores]).collect(),
            services: offered,
            start_cost: settings.lead_time.0 + settings.hold.0,
        };
        let plan = self.solver.plan(now, &fleet).await;
        let wanted = next_counts(&fleet, &plan);
        let step = Step { services: &services, sites: &sites, fleet: &fleet, counts: &wanted };
        let verdict = self.budget.decide(snapshot, contexts, step);
        let counts = verdict.cut(step);
        self.cpu_allowances = verdict.cpu_allowances;
        self.follow_sites(snapshot, &fleet, &sites, [&plan, &counts], &emptying, &avoided);

        let plans = [&plan, &counts];
        let full_limits: BTreeSet<_> = verdict.short_of_gpus.values().map(|it| it.limit.as_str()).collect();
        let mut pending_pods: Option<ScaleUp> = None;
        let mut room_outside_by_fit = HashMap::<String, bool>::new();
        let assignments = services.iter().zip(&fleet.services).zip(plan.iter().zip(&counts)).zip(avoided).map(
            |(((planned, service), (plan, counts)), avoided)| {
                let groups = || service.offers.iter().zip(counts);
                let (_, past) = self.services.entry(planned.context.service.uid()).or_default();
                past.remember(snapshot, &sites, service, counts);
                let is_held = planned.rate.is_none_or(|rate| rate != service.rate);
                // A plan is reused while the load moves, and the next step makes up for that. It is no shortage.
                let is_outgrown = service.shortfall(counts) < service.shortfall(plan);
                let plan = if is_outgrown { counts } else { plan };
                let mut condition = explain::condition(&fleet, service, plan, &sites, is_held);
                let could_grow = condition.holds == Some(false) && service.replicas(plan) < service.most;
                let has_room_outside = || sites::has_room_outside_the_selector(&sites, planned);
                if could_grow && *room_outside_by_fit.entry(planned.fit.clone()).or_insert_with(has_room_outside) {
                    condition.message += "; GleanerConfig's nodeSelector leaves out nodes that have free GPUs";
                }
                let held_back = verdict.short_of_gpus.get(&planned.context.service.metadata.uid);
                let asks_for_node = could_grow && held_back.is_none() && !past.failed_starts.suspects_template(now);
                let scale_up = if asks_for_node {
                    let new = || ScaleUp::new(snapshot, &sites, &fleet, plans, &full_limits);
                    pending_pods.get_or_insert_with(new).requirements(planned, service, &avoided)
                } else {
                    None
                };
                condition.message += &past.failed_starts.explain(now);
                if planned.request.count == 0 && condition.holds == Some(false) {
                    condition = explain::unknown_claims();
                }
                if let Some(held) = held_back {
                    condition = ConditionUpdate::new("Planned", false, "PowerLimit", held);
                }
                let is_unplanned = is_held || planned.core_seconds.is_none();
                let used = groups().filter(|(_, count)| **count > 0).filter_map(|(offer, _)| sites.get(offer.pool));
                let mut members = used.flat_map(|site| &site.members);
                let assignment = Assignment {
                    gpus: groups()
                        .filter_map(|(offer, count)| Some((sites.get(offer.pool)?.node_names.clone(), *count)))
                        .collect(),
                    emptying: emptying.clone(),
                    avoided,
                    has_failed_everywhere: members.all(|member| past.failed_starts.blames(snapshot, member.node)),
                    scale_up,
                    cores: (!is_unplanned).then_some(past.cores),
                    rate: planned.rate,
                    is_late: planned.is_late,
                    fewest_active: planned.fewest_active,
                    condition,
                };

                (planned.context.service.uid(), assignment)
            },
        );
        assignments.collect()
    }

    fn follow<'a>(&mut self, contexts: &[Context<'a>]) -> Vec<Planned<'a>> {
        let mut before = std::mem::take(&mut self.services);
        let planned = contexts.iter().filter_map(|context| {
            let gpu = context.service.spec.gpu.as_ref()?;
            let revision = context.revision(Role::Gpu)?;
            let (mut demand, mut past) = before.remove(&context.service.uid()).unwrap_or_default();
            past.failed_starts.observe(context, revision);
            let rate = demand.rate(context);
            let core_seconds = demand.core_seconds;
            let is_late = demand.lateness.is_late();
            let fewest_active = demand.lateness.fewest_replicas();
            self.services.insert(context.service.uid(), (demand, past.clone()));
            let request = revision.gpu_request(context);
            let fit = sites::fit(gpu, &revision.template.spec, &request);
            Some(Planned {
                context: *context,
                gpu,
                revision,
                request,
                host_requests: sites::host_requests(&revision.template.spec),
                fit,
                rate,
                core_seconds,
                is_late,
                fewest_active,
                past,
            })
        });
        planned.collect()
    }

    /// Returns the lent cores that the plan may count on, after those held by borrowers that it does not plan.
    fn lent_cores(&mut self, snapshot: &Snapshot, services: &[Planned]) -> u32 {
        let is_planned = owned_by(services);
        let rooms = snapshot.all.nodes.iter().filter_map(|node| snapshot.room_beside(node, |pod| !is_planned(pod)));
        let least =
            -self.surplus.observe(snapshot.uptime, -i64::from(rooms.sum::<u32>()), snapshot.config.energy.hold.0);
        margins::cores_relied_on(least as u32)
    }

    /// Picks the nodes to wake, and one node to empty in each site whose replicas have settled.
    fn follow_sites(
        &mut self,
        snapshot: &Snapshot,
        fleet: &Fleet,
        sites: &[Site],
        [plan, next]: [&Counts; 2],
        emptying: &HashSet<String>,
        avoided: &[BTreeSet<String>],
    ) {
        self.nodes_to_wake.clear();
        let mut by_pool: Vec<Vec<Share>> = vec![Vec::new(); fleet.pools.len()];
        for ((service, avoided), (plan, next)) in fleet.services.iter().zip(avoided).zip(plan.iter().zip(next)) {
            for (offer, (&planned, &next)) in service.offers.iter().zip(plan.iter().zip(next)) {
                let starting = next.saturating_sub(offer.running);
                by_pool[offer.pool].push(Share { offer, planned, starting, avoided });
            }
        }
        for (site, here) in sites.iter().zip(&by_pool) {
            let replicas = here.iter().flat_map(|it| std::iter::repeat_n(it.offer.devices, it.starting as usize));
            let starting = here.iter().filter(|it| it.starting > 0);
            let closed: BTreeSet<_> = starting.flat_map(|it| it.avoided).map(String::as_str).collect();
            self.nodes_to_wake.extend(site.to_wake(&replicas.collect::<Vec<_>>(), &closed));
            let is_at_rest = here.iter().all(|Share { offer, planned, .. }| {
                offer.ready == *planned
                    && offer.running == offer.ready
                    && (offer.running == 0 || offer.most > offer.running)
            });
            if is_at_rest && !site.is_emptying(emptying) && snapshot.config.mode == Mode::Enforce {
                self.emptying.extend(site.to_empty().map(|node| (node, snapshot.uptime)));
            }
        }
    }
}
