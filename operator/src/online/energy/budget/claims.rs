//! What each service asks of the budget, and by which lever it yields.

use std::{
    collections::{BTreeMap, HashMap},
    rc::Rc,
    time::Duration,
};

use gleaner_policy::{
    clocks::Supported,
    fleet::energy::{
        Service,
        budget::{Claim, Draw, Extra, Replicas},
    },
};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use super::{
    CpuAllowance, OpenNodes, Step, Uid,
    meter::{self, SETTLING, ServiceDraw},
    zones::Zones,
};
use crate::{
    cluster::{Role, nodes, pods},
    online::{
        Context,
        energy::{
            Planned,
            sites::{self, Site},
        },
        pools,
    },
    writer::digest,
};

/// A cap on the clocks is taken to save this share of a GPU's draw, until the readings show what it does save.
const CAP_SAVES: f64 = 0.25;
/// Capped replicas are loaded to at most this share of what they can then take.
const CAPPED_LOAD: f64 = 0.9;
/// A calibration follows a rise in the readings within about this long.
const RISE: Duration = Duration::from_secs(10);
/// It follows a fall slowly. Where a profile is wrong, a replica would otherwise be stopped and started in turns.
const FALL: Duration = Duration::from_mins(5);

/// Each zone has the number of replicas that its lenders have room for. That takes a look at every lender, so it is kept
/// under a digest of all that it depends on, and serves each service that is placed alike.
type Rooms = HashMap<String, BTreeMap<usize, u32>>;

pub(super) struct Claimant<'a> {
    pub context: Context<'a>,
    pub claim: Claim,
    pub lever: Lever<'a>,
    /// A service that could carry its load at capped clocks has its full clocks as an extra.
    pub full_clocks: Option<Extra>,
}

pub(super) enum Lever<'a> {
    GpuReplicas {
        is_rate_known: bool,
    },
    /// The claim has an entry for each of these zones, which lists the nodes of the service's replicas there.
    CpuReplicas {
        nodes: BTreeMap<usize, Vec<&'a Node>>,
    },
    /// The pods are someone else's, so only their clocks can yield.
    Clocks,
}

/// A calibration holds what the readings have shown of a service. It outlasts the replicas, so that one which was
/// stopped for drawing more than its profile says is not started again on the profile's word.
#[derive(Clone, Copy, Default)]
pub(super) struct Calibration {
    /// The figures were last brought up to date at this time.
    at: Option<Duration>,
    /// One replica drew this much. For an adopted service, all did before their clocks were capped.
    watts: f64,
    /// One replica drew this much more than its profile says.
    excess: f64,
}

/// Returns every claim. What adopted servers draw whatever their clocks is added to `draw`.
pub(super) fn all<'a>(
    contexts: &[Context<'a>],
    step: Step<'a>,
    zones: &Zones,
    draw: &mut meter::Draw,
    calibrations: &mut HashMap<Uid, Calibration>,
) -> Vec<Claimant<'a>> {
    let mut before = std::mem::take(calibrations);
    calibrations
        .extend(contexts.iter().map(|it| (it.service.uid(), before.remove(&it.service.uid()).unwrap_or_default())));
    let mut claimants = Vec::new();
    let planned = step.services.iter().zip(&step.fleet.services).zip(step.counts);
    for ((planned, service), wanted) in planned.filter(|((it, _), _)| meter::can_yield(&it.context)) {
        let uid = planned.context.service.uid();
        let measured = draw.services.get(&uid);
        let (claim, is_rate_known) =
            on_gpus(planned, service, wanted, step.sites, measured, calibrations.entry(uid).or_default());
        let may_cap = is_rate_known && can_spare_clocks(&claim, wanted);
        let full_clocks = measured.filter(|_| may_cap).map(|it| full_clocks(&planned.context, it, zones));
        claimants.push(Claimant {
            context: planned.context,
            claim,
            lever: Lever::GpuReplicas { is_rate_known },
            full_clocks,
        });
    }
    let first_zone = step.sites.len();
    let mut rooms = Rooms::new();
    for context in contexts.iter().filter(|it| meter::can_yield(it)) {
        claimants.extend(on_cpus(context, zones, first_zone, &mut rooms));
        let uid = context.service.uid();
        let Some(measured) = draw.services.get(&uid).filter(|it| context.only_governs_clocks() && it.watts() > 0.0)
        else {
            continue;
        };
        let (capped, saved) = shares_by_clock(context, measured.watts(), calibrations.entry(uid).or_default());
        let running = (!context.snapshot.has_capped_clocks(context.service)).into();
        let mut replicas = Vec::new();
        for (zone, watts) in &measured.watts_by_zone {
            zones.limits[*zone].iter().for_each(|limit| draw.limits[*limit].adopted += watts * capped);
            replicas.push(units(first_zone + zone, watts * saved, running, 1, 1));
        }
        claimants.push(of_units(context, replicas, Lever::Clocks));
    }
    claimants
}

/// Returns the claim, and whether the service's rate and capacity are known. If not, every replica counts as needed, at
/// the watts that it was seen to draw.
fn on_gpus(
    planned: &Planned,
    service: &Service,
    wanted: &[u32],
    sites: &[Site],
    measured: Option<&ServiceDraw>,
    calibration: &mut Calibration,
) -> (Claim, bool) {
    let context = &planned.context;
    let targets = gleaner_crds::targets(&context.service.spec.slo);
    let devices = f64::from(planned.request.count.max(1));
    let profiled: BTreeMap<&str, (f64, Draw)> = sites::profiles(sites, planned)
        .into_iter()
        .filter_map(|(product, profile)| {
            let capacity = profile.highest_rate(&targets)?;
            let draw = Draw::new(|load| devices * profile.watts(&targets, load * capacity).unwrap_or(0.0));
            Some((product, (capacity, draw)))
        })
        .collect();
    let (on_cores, on_gpus): (Vec<_>, Vec<_>) = service.offers.iter().zip(wanted).partition(|(offer, _)| offer.is_core);
    let has_profile = on_gpus.iter().any(|(offer, _)| profiled.contains_key(sites[offer.pool].product));
    let replicas = on_gpus.into_iter().map(|(offer, wanted)| {
        let guessed = || (offer.curve.capacity(), Draw::flat(offer.curve.watts(0.0)));
        let (capacity, draw) = profiled.get(sites[offer.pool].product).cloned().unwrap_or_else(guessed);
        Replicas::of(offer, *wanted, capacity, draw)
    });
    let Service { priority, fewest, most, .. } = *service;
    let mut claim = Claim { priority, rate: 0.0, fewest, most, replicas: replicas.collect() };

    let live_rate = context.router_loads().map(|loads| loads.iter().map(|it| it.gpu_requests_per_second).sum::<f64>());
    measured.inspect(|measured| calibration.observe(context.now(), &claim, live_rate, measured));
    let rate = planned.rate.filter(|_| has_profile);
    match rate {
        Some(rate) => {
            let of_cores: f64 = on_cores.iter().map(|(offer, count)| offer.curve.capacity() * f64::from(**count)).sum();
            claim.rate = (rate - of_cores).max(live_rate.unwrap_or(0.0));
            claim
                .replicas
                .iter_mut()
                .for_each(|it| it.draw = Draw::new(|load| it.draw.watts(load) + calibration.excess));
        }
        None => {
            claim.rate = claim.replicas.iter().map(|it| it.capacity * f64::from(it.wanted)).sum();
            let seen = calibration.at.map(|_| calibration.watts);
            claim.replicas.iter_mut().for_each(|it| it.draw = Draw::flat(seen.unwrap_or(it.draw.watts(1.0))));
        }
    }
    (claim, rate.is_some())
}

impl Calibration {
    /// Learns from the readings, if they cover exactly the ready replicas.
    fn observe(&mut self, now: Duration, claim: &Claim, rate: Option<f64>, measured: &ServiceDraw) {
        let ready: Vec<_> = claim.replicas.iter().map(|it| it.ready).collect();
        if measured.gpus != claim.replicas.iter().map(|it| it.ready * it.devices).sum::<u32>() {
            return;
        }
        let elapsed = self.at.replace(now).map_or(FALL, |at| now.saturating_sub(at));
        let follow = |known: f64, seen: f64| {
            known + (seen - known) * elapsed.div_duration_f64(if seen > known { RISE } else { FALL }).min(1.0)
        };
        let count = f64::from(ready.iter().sum::<u32>());
        self.watts = follow(self.watts, measured.watts() / count);
        if let Some(rate) = rate {
            let excess = (measured.watts() - claim.watts(&ready, rate).iter().sum::<f64>()) / count;
            self.excess = follow(self.excess, excess);
        }
    }
}

/// Returns true if these replicas would take all the load with their clocks capped. Capacity falls at most as the clock
/// does.
pub(super) fn can_spare_clocks(claim: &Claim, counts: &[u32]) -> bool {
    let capacity: f64 = claim.replicas.iter().zip(counts).map(|(it, count)| it.capacity * f64::from(*count)).sum();
    capacity > 0.0 && claim.rate <= capacity * Supported::EFFICIENT * CAPPED_LOAD
}

/// Returns what lifting a cap on the service's clocks would add. Without one, the readings include that already.
fn full_clocks(context: &Context, measured: &ServiceDraw, zones: &Zones) -> Extra {
    let is_capped = context.snapshot.has_capped_clocks(context.service);
    let share = if is_capped { CAP_SAVES / (1.0 - CAP_SAVES) } else { 0.0 };
    let mut watts = BTreeMap::<usize, f64>::new();
    for (zone, drawn) in &measured.watts_by_zone {
        zones.limits[*zone].iter().for_each(|limit| *watts.entry(*limit).or_default() += drawn * share);
    }
    Extra { watts: watts.into_iter().collect(), is_running: !is_capped }
}

/// Returns what an adopted service draws at capped clocks, and what full clocks add, as shares of what it draws now.
fn shares_by_clock(context: &Context, watts: f64, uncapped: &mut Calibration) -> (f64, f64) {
    if !context.snapshot.has_capped_clocks(context.service) {
        (uncapped.at, uncapped.watts) = (Some(context.now()), watts);
        return (1.0 - CAP_SAVES, CAP_SAVES);
    }
    let is_settling = uncapped.at.is_some_and(|at| context.now().saturating_sub(at) < SETTLING);
    let capped = if is_settling { watts.min(uncapped.watts * (1.0 - CAP_SAVES)) } else { watts };
    let saved = (uncapped.watts - capped).clamp(capped * CAP_SAVES / (1.0 - CAP_SAVES), capped);
    (capped / watts, saved / watts)
}

/// Returns the claim of a service's replicas on lent cores.
fn on_cpus<'a>(context: &Context<'a>, zones: &Zones, first_zone: usize, rooms: &mut Rooms) -> Option<Claimant<'a>> {
    let Context { snapshot, service, .. } = *context;
    let cpu = service.spec.cpu.as_ref()?;
    let revision = context.revision(Role::Surplus)?;
    let status = service.status.as_ref()?;
    let sized = status.wanted_replicas.unsigned_abs() as usize;
    let mut unplaced = pools::allowance(context, sized).0.min(sized) as u32;

    let is_staying = |pod: &&Pod| {
        Role::of(pod) == Some(Role::Surplus)
            && !pods::is_terminating(pod)
            && !pods::has_finished(pod)
            && !context.is_displaced(pod)
    };
    let replicas: Vec<_> = context.replicas().filter(is_staying).collect();
    let granted: i32 = replicas.iter().filter_map(|pod| snapshot.grant(pod)).map(|grant| grant.dedicated_cores).sum();
    let due = f64::from(status.wanted_cores) / f64::from(status.wanted_replicas.max(1));
    let cores =
        (f64::from(granted) / replicas.len().max(1) as f64).max(due.ceil()).max(cpu.cores_per_replica.min.into());

    let mut by_zone = BTreeMap::<usize, Vec<&Node>>::new();
    for node in replicas.iter().filter_map(|pod| snapshot.node(pods::intended_node(pod)?)) {
        by_zone.entry(zones.of(node)).or_default().push(node);
    }
    let spec = &revision.template.spec;
    let floor = cpu.cores_per_replica.min.unsigned_abs().max(1);
    let node_affinity = spec.affinity.as_ref().and_then(|it| it.node_affinity.as_ref());
    let placement = digest(&(&spec.node_selector, node_affinity, &spec.tolerations, floor));
    let room = &*rooms.entry(placement).or_insert_with(|| {
        let mut room = BTreeMap::<usize, u32>::new();
        for (node, free) in snapshot.lenders().iter().filter(|(node, _)| nodes::admits(node, spec)) {
            *room.entry(zones.of(node)).or_default() += free / floor;
        }
        room
    });
    for zone in room.keys() {
        by_zone.entry(*zone).or_default();
    }
    let entry = |(zone, nodes): (&usize, &Vec<&Node>)| {
        let running = nodes.len() as u32;
        let most = running + room.get(zone).copied().unwrap_or(0);
        units(first_zone + zone, cores * snapshot.config.energy.core_watts, running, 0, most)
    };
    let mut entries: Vec<_> = by_zone.iter().map(entry).collect();
    // The replicas that run are wanted where they are, and the rest wherever there are cores.
    for bound in [|it: &Replicas| it.running, |it: &Replicas| it.most] {
        for entry in &mut entries {
            let more = (bound(entry) - entry.wanted).min(unplaced);
            entry.wanted += more;
            unplaced -= more;
        }
    }
    Some(of_units(context, entries, Lever::CpuReplicas { nodes: by_zone }))
}

/// Returns where the service's CPU replicas may run, or `None` if it gets all that it wants.
pub(super) fn cpu_allowance(
    claim: &Claim,
    by_zone: &BTreeMap<usize, Vec<&Node>>,
    counts: &[u32],
    lenders: &Rc<HashMap<String, usize>>,
) -> Option<CpuAllowance> {
    if claim.replicas.iter().map(|it| &it.wanted).eq(counts) {
        return None;
    }
    let allotted = || by_zone.iter().zip(counts.iter().map(|count| *count as usize));
    let kept = allotted().flat_map(|((_, nodes), count)| nodes.iter().copied().take(count));
    let growing: Vec<_> =
        allotted().filter(|((_, nodes), count)| *count > nodes.len()).map(|((zone, _), _)| *zone).collect();
    Some(CpuAllowance {
        replicas: counts.iter().sum::<u32>() as usize,
        nodes: OpenNodes { kept: kept.map(Node::name_any).collect(), growing, lenders: lenders.clone() },
    })
}

/// Describes things that each meet one unit of a service's needs, and draw the same at any load.
fn units(place: usize, watts: f64, running: u32, wanted: u32, most: u32) -> Replicas {
    let draw = Draw::flat(watts);
    Replicas {
        place,
        devices: 0,
        is_core: false,
        capacity: 1.0,
        planned: 1.0,
        draw,
        ready: running,
        running,
        wanted,
        most,
    }
}

fn of_units<'a>(context: &Context<'a>, replicas: Vec<Replicas>, lever: Lever<'a>) -> Claimant<'a> {
    let wanted = replicas.iter().map(|it| it.wanted).sum::<u32>();
    let claim = Claim { priority: context.priority(), rate: wanted.into(), fewest: 0, most: wanted, replicas };
    Claimant { context: *context, claim, lever, full_clocks: None }
}
