//! The cores that are not lent.

use super::{
    Group, Node, Trainer,
    cores::{Cores, Layout, pick},
};
use crate::cores::{cpuset::CpuSet, demand::HEADROOM};

/// A group that wants less than this of a NUMA node, in CPUs, gets no core there for that.
const SMALLEST_RESIDENCY: f64 = 0.25;
/// A group that uses this share of its mask leaves no gaps worth filling.
const SATURATED: f64 = 0.9;
/// Even an idle group must have a core inside its mask.
const SMALLEST_CLAIM: f64 = 0.01;

pub(super) struct Kept {
    pub all: Cores,
    /// Not even gaps are lent on these kept cores.
    pub guarded: Cores,
}

pub(super) fn keep(node: &Node, layout: &Layout, shared_pool: CpuSet) -> Kept {
    if node.trainers.is_empty() {
        return Kept { all: layout.all, guarded: layout.all };
    }
    let neighbours = &node.neighbours;
    let set_aside = layout.cores(neighbours.exclusive | neighbours.reserved);
    let mut ledger = Ledger::new(node, layout, set_aside);
    let pool = layout.cores(shared_pool);
    let threads = layout.topology.threads_per_core() as f64;
    // The neighbours are one more owner, after the trainers.
    let neighbour = node.trainers.len();

    let saturated = claim_for_groups(node, &mut ledger);
    for (owner, trainer) in node.trainers.iter().enumerate() {
        top_up_trainer(&mut ledger, owner, trainer, pool);
    }
    let numa_nodes: Vec<_> = layout.numa_nodes.keys().copied().collect();
    // Pods that nobody opted in may use both threads of a core, whereas training gets a core for each thread.
    ledger.top_up(neighbour, pool, (neighbours.requested_cpus / threads).ceil() as usize, &numa_nodes);

    let beyond_requests = neighbours.used_cpus / threads - ledger.owned[neighbour].len() as f64;
    let beyond_reserved = neighbours.host_cpus / threads - layout.cores(neighbours.reserved).len() as f64;
    let unowned = beyond_requests.max(0.0) + beyond_reserved.max(0.0);
    let unowned = ledger.use_room(pool & ledger.kept, unowned.max(SMALLEST_CLAIM));
    ledger.add_cores(neighbour, pool, unowned);

    let is_wary = |trainer: &Trainer| trainer.keeps_cpus.is_some() || trainer.is_best_effort;
    let wary = node.trainers.iter().zip(&ledger.owned).filter(|(trainer, _)| is_wary(trainer));
    let wary: Cores = wary.map(|(_, owned)| *owned).collect();
    Kept { all: ledger.kept, guarded: (set_aside | ledger.owned[neighbour] | wary | saturated) & ledger.kept }
}

/// Claims cores for each group, the narrowest masks first, since they have the least choice. Returns the masks that
/// have no gaps.
fn claim_for_groups(node: &Node, ledger: &mut Ledger) -> Cores {
    let layout = ledger.layout;
    let of_trainers = node.trainers.iter().map(|trainer| (&trainer.groups, &trainer.gpu_nodes[..]));
    let owners = of_trainers.chain([(&node.neighbours.bound, &[][..])]).enumerate();
    let groups = owners.flat_map(|(owner, (groups, gpu_nodes))| {
        groups.iter().map(move |group| Claimant { owner, group, mask: layout.cores(group.mask), gpu_nodes })
    });
    let mut claimants: Vec<_> = groups.collect();
    claimants.sort_by_key(|claimant| claimant.mask.len());
    for (position, claimant) in claimants.iter().enumerate() {
        let unmet = claimant.claim(ledger);
        if unmet > 0.0 {
            // Others hold cores of this mask, and the kernel can move them out if there is room in their own.
            let served = claimants[..position].iter().map(|other| other.mask);
            let overlapping = served.filter(|mask| mask.overlaps(&claimant.mask));
            ledger.claim(claimant.owner, overlapping.collect(), unmet);
        }
    }
    let is_saturated = |it: &&Claimant| it.group.used_cpus >= SATURATED * it.mask.len() as f64;
    claimants.iter().filter(is_saturated).map(|claimant| claimant.mask).collect()
}

fn top_up_trainer(ledger: &mut Ledger, owner: usize, trainer: &Trainer, pool: Cores) {
    let layout = ledger.layout;
    let exclusive = layout.cores(trainer.exclusive);
    if let Some(request) = trainer.keeps_cpus {
        ledger.top_up(owner, exclusive, exclusive.len(), &[]);
        let shared = (request - trainer.exclusive.len() as f64) / layout.topology.threads_per_core() as f64;
        ledger.top_up(owner, pool - exclusive, shared.max(0.0).ceil() as usize, &trainer.gpu_nodes);
    }
    ledger.top_up(owner, exclusive, trainer.min_cores, &[]);
    let masks: CpuSet = trainer.groups.iter().map(|group| group.mask).collect();
    let reach = [layout.cores(masks) | exclusive, pool].into_iter().find(|cores| !cores.is_empty());
    ledger.top_up(owner, reach.unwrap_or_default(), trainer.min_cores.max(1), &[]);
}

struct Claimant<'a> {
    owner: usize,
    group: &'a Group,
    mask: Cores,
    gpu_nodes: &'a [usize],
}

impl Claimant<'_> {
    /// A group that may roam keeps its share on the NUMA nodes where it runs and on those of its GPUs, since the
    /// kernel is slow to move threads between nodes. Returns the part of its claim that its mask cannot meet.
    fn claim(&self, ledger: &mut Ledger) -> f64 {
        let whole = (self.group.demand_cpus * HEADROOM).clamp(SMALLEST_CLAIM, (self.mask.len() as f64).max(1.0));
        let layout = ledger.layout;
        let is_reachable = |node: &&usize| layout.numa_node(**node).overlaps(&self.mask);
        let gpus = self.gpu_nodes.iter().filter(is_reachable).count().max(1) as f64;
        let mut unmet = whole;
        for (node, cores) in layout.numa_nodes.iter().filter(|(node, _)| is_reachable(node)) {
            let near_gpus = whole * self.gpu_nodes.iter().filter(|gpu| *gpu == node).count() as f64 / gpus;
            let resident = whole * self.group.residency.get(node).unwrap_or(&0.0);
            let local = if resident >= SMALLEST_RESIDENCY { near_gpus.max(resident) } else { near_gpus };
            unmet -= local - ledger.claim(self.owner, self.mask & *cores, local);
        }
        ledger.claim(self.owner, self.mask, unmet)
    }
}

/// The ledger records who owns each kept core, and how much of it is unclaimed. One owner's groups may share a core.
struct Ledger<'a> {
    layout: &'a Layout<'a>,
    kept: Cores,
    owned: Vec<Cores>,
    room: Vec<f64>,
    /// Training keeps the cores that it has, and takes offline work's before an online replica's.
    preferences: [Cores; 3],
}

impl<'a> Ledger<'a> {
    fn new(node: &Node, layout: &'a Layout, set_aside: Cores) -> Self {
        let current = node.current;
        let unlent = [current.training - current.withheld, current.training, current.training | current.offline];
        Self {
            layout,
            kept: set_aside,
            owned: vec![Cores::default(); node.trainers.len() + 1],
            room: vec![0.0; layout.all.len()],
            preferences: unlent.map(|cpus| layout.cores(cpus)),
        }
    }

    /// Claims `cpus` for an owner. Like `use_room` and `add_cores`, it returns the part that it could not meet.
    fn claim(&mut self, owner: usize, within: Cores, cpus: f64) -> f64 {
        let left = self.use_room(within & self.owned[owner], cpus);
        self.add_cores(owner, within, left)
    }

    fn use_room(&mut self, cores: Cores, mut cpus: f64) -> f64 {
        for core in cores.iter() {
            let taken = self.room[core].min(cpus).max(0.0);
            self.room[core] -= taken;
            cpus -= taken;
        }
        // Rounding must not cost a core.
        if cpus < 1e-6 { 0.0 } else { cpus }
    }

    fn add_cores(&mut self, owner: usize, within: Cores, cpus: f64) -> f64 {
        let added = self.take(owner, within, (cpus - 1e-6).ceil() as usize);
        self.use_room(added, cpus)
    }

    /// Gives an owner at least `count` of these cores, spread over the listed NUMA nodes in proportion.
    fn top_up(&mut self, owner: usize, within: Cores, count: usize, numa_nodes: &[usize]) {
        for node in numa_nodes {
            let share = count * numa_nodes.iter().filter(|other| *other == node).count() / numa_nodes.len();
            self.top_up(owner, within & self.layout.numa_node(*node), share, &[]);
        }
        self.take(owner, within, count.saturating_sub((self.owned[owner] & within).len()));
    }

    fn take(&mut self, owner: usize, within: Cores, count: usize) -> Cores {
        let taken = pick(within - self.kept, count, &self.preferences);
        taken.iter().for_each(|core| self.room[core] = 1.0);
        self.kept = self.kept | taken;
        self.owned[owner] = self.owned[owner] | taken;
        taken
    }
}
