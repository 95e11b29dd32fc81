//! Keeps inference within `GleanerConfig`'s power budget. docs/power-budget.md gives the rules.
//!
//! The [`meter`] says what is drawn, [`claims`] and [`offline`] say what inference wants, and the policy allots the
//! watts. Replicas are cut in the same pass. The other loops learn of capped clocks and paused nodes from the [`status`].

mod claims;
mod meter;
mod offline;
mod report;
mod status;
#[cfg(test)]
mod tests;
mod zones;

use std::{
    collections::{BTreeSet, HashMap},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use gleaner_crds::{GleanerConfigStatus, HeldBack};
use gleaner_policy::fleet::energy::{
    Counts, Fleet, Pool,
    budget::{Allotment, Budget, Limit, Place, allot},
};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use self::{
    claims::{Calibration, Claimant, Lever},
    meter::Meter,
    zones::Zones,
};
use super::{Planned, sites::Site};
use crate::{cluster::Snapshot, gpu_power::GpuPower, online::Context, polls::Answers};

type Uid = Option<String>;

#[derive(Default)]
pub struct PowerBudgeter {
    /// These are the GPUs agents' answers, once each has been asked.
    pub readings: Option<Arc<Answers<Vec<GpuPower>>>>,
    zones: Zones,
    meter: Meter,
    calibrations: HashMap<Uid, Calibration>,
    /// The last pass came to this status, which has yet to be written.
    status: Option<GleanerConfigStatus>,
    written_at: Duration,
}

/// The energy plan's next step, before any limit.
#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    pub services: &'a [Planned<'a>],
    pub sites: &'a [Site<'a>],
    pub fleet: &'a Fleet,
    pub counts: &'a Counts,
}

/// A verdict holds what the budget changes in one pass. Services are keyed by UID.
#[derive(Default)]
pub(super) struct Verdict {
    /// Each service has a count for each of its offers of GPUs.
    pub gpu_counts: HashMap<Uid, Vec<u32>>,
    /// These services get fewer GPU replicas than the plan gives them.
    pub short_of_gpus: HashMap<Uid, HeldBack>,
    pub cpu_allowances: CpuAllowances,
}

pub(in crate::online) type CpuAllowances = HashMap<Uid, Rc<CpuAllowance>>;

/// The budget allows a service this many replicas on CPUs, on these nodes.
pub(in crate::online) struct CpuAllowance {
    pub replicas: usize,
    pub nodes: OpenNodes,
}

pub(in crate::online) struct OpenNodes {
    /// These nodes have replicas that may stay.
    kept: BTreeSet<String>,
    /// Every lender of these zones may get a new replica.
    growing: Vec<usize>,
    /// Each lender's name maps to its zone. All services share the one map.
    lenders: Rc<HashMap<String, usize>>,
}

impl OpenNodes {
    pub fn contains(&self, node: &str) -> bool {
        self.kept.contains(node) || self.lenders.get(node).is_some_and(|zone| self.growing.contains(zone))
    }
}

impl PowerBudgeter {
    /// Splits each site so that all of its nodes count against the same limits.
    pub(super) fn split<'a>(&mut self, snapshot: &Snapshot, sites: Vec<Site<'a>>) -> Vec<Site<'a>> {
        let Some(budget) = snapshot.power_budget() else { return sites };
        self.zones.follow(snapshot, budget);
        sites.into_iter().flat_map(|site| site.split_by(|node: &Node| self.zones.of(node))).collect()
    }

    /// Decides who yields, and keeps the status for [`Self::report`]. In `Observe`, the verdict changes nothing.
    pub(super) fn decide(&mut self, snapshot: &Snapshot, contexts: &[Context], step: Step) -> Verdict {
        let Some(spec) = snapshot.power_budget() else {
            *self = Self { status: Some(GleanerConfigStatus::default()), ..Self::default() };
            return Verdict::default();
        };
        let Some(readings) = &self.readings else { return Verdict::default() };
        let mut draw = self.meter.read(snapshot, &self.zones, readings, contexts);
        let claimants = claims::all(contexts, step, &self.zones, &mut draw, &mut self.calibrations);
        let lenders = offline::lenders(snapshot, &self.zones);

        let lowest = |ahead| spec.limits().map(|it| it.lowest_watts(snapshot.now, ahead)).collect::<Vec<_>>();
        let limits = lowest(snapshot.config.energy.lead_time.0).into_iter().zip(&draw.limits);
        let clocks: Vec<_> = claimants.iter().filter_map(|it| it.full_clocks.clone()).collect();
        let first_lender = clocks.len();
        let allotment = allot(&Budget {
            limits: limits.map(|(watts, drawn)| Limit { watts, fixed_watts: drawn.fixed + drawn.adopted }).collect(),
            places: self.places(snapshot, step.sites),
            services: claimants.iter().map(|it| it.claim.clone()).collect(),
            extras: clocks.into_iter().chain(lenders.iter().map(|it| it.extra.clone())).collect(),
        });

        let names: Vec<_> = spec.limits().map(|limit| limit.name).collect();
        let (verdict, mut held_back) = self.verdict(snapshot, &claimants, &allotment, &names);
        let paused = offline::paused(&lenders, &allotment.refusals[first_lender..]);
        held_back.extend(offline::held_back(snapshot, &paused, &names));
        let paused = paused.into_keys().map(Into::into).collect();
        self.status = Some(status::status(snapshot, spec, &lowest(Duration::ZERO), &draw.limits, held_back, paused));
        if snapshot.enforces_power_budget() { verdict } else { Verdict::default() }
    }

    /// Returns the sites, and after them the zones, in which replicas that take no GPU of the plan's are counted.
    fn places(&self, snapshot: &Snapshot, sites: &[Site]) -> Vec<Place> {
        let of_sites = sites.iter().map(|site| Place {
            pool: site.pool_as_powered(snapshot.config.energy.host_watts),
            limits: self.zones.limits_of(site.members[0].node).into(),
        });
        let of_zones = self.zones.limits.iter().map(|limits| Place { pool: Pool::default(), limits: limits.clone() });
        of_sites.chain(of_zones).collect()
    }

    /// Returns the verdict on the services, and an entry for each that is held back.
    fn verdict(
        &self,
        snapshot: &Snapshot,
        claimants: &[Claimant],
        allotment: &Allotment,
        limits: &[&str],
    ) -> (Verdict, Vec<HeldBack>) {
        let lenders = snapshot.lenders().iter().map(|(node, _)| (node.name_any(), self.zones.of(node)));
        let lenders = Rc::new(lenders.collect::<HashMap<_, _>>());
        let mut verdict = Verdict::default();
        let mut held_back = HashMap::<Uid, HeldBack>::new();
        let mut clock_refusals = allotment.refusals.iter();
        for ((claimant, counts), cut) in claimants.iter().zip(&allotment.counts).zip(&allotment.cuts) {
            let service = claimant.context.service;
            let refusal = claimant.full_clocks.as_ref().and_then(|_| *clock_refusals.next()?);
            let capped_by = refusal.filter(|_| claims::can_spare_clocks(&claimant.claim, counts));
            match &claimant.lever {
                Lever::GpuReplicas { .. } => _ = verdict.gpu_counts.insert(service.uid(), counts.clone()),
                Lever::CpuReplicas { nodes } => {
                    let allowance = claims::cpu_allowance(&claimant.claim, nodes, counts, &lenders);
                    verdict.cpu_allowances.extend(allowance.map(|it| (service.uid(), it.into())));
                }
                Lever::Clocks => {}
            }
            let Some(limit) = cut.map(|cut| cut.limit).or(capped_by) else { continue };
            let entry = held_back.entry(service.uid()).or_insert_with(|| status::entry(service, limits[limit]));
            entry.clocks_capped |= capped_by.is_some();
            match (&claimant.lever, cut) {
                (Lever::GpuReplicas { is_rate_known }, Some(cut)) => {
                    entry.pods += cut.replicas;
                    entry.requests_per_second =
                        (*is_rate_known && cut.rate > 0.0).then(|| super::explain::rounded(cut.rate, 1));
                    verdict.short_of_gpus.insert(service.uid(), entry.clone());
                }
                (Lever::CpuReplicas { .. }, Some(cut)) => entry.pods += cut.replicas,
                (Lever::Clocks, Some(_)) => entry.clocks_capped = true,
                (_, None) => {}
            }
        }
        (verdict, held_back.into_values().collect())
    }
}

impl Verdict {
    /// Returns the step's counts, with those of GPUs cut to the budget.
    pub fn cut(&self, step: Step) -> Counts {
        let cut = |(planned, wanted): (&Planned, &Vec<u32>)| {
            let allowed = self.gpu_counts.get(&planned.context.service.metadata.uid).map_or(&[][..], Vec::as_slice);
            allowed.iter().chain(&wanted[allowed.len()..]).copied().collect()
        };
        step.services.iter().zip(step.counts).map(cut).collect()
    }
}
