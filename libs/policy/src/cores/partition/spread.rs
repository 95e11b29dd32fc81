//! Spreads lent cores over the node, so that no rank, cache or socket bears them all.

use std::cmp::Reverse;

use super::{
    Node,
    cores::{Cores, Layout},
};

pub(super) struct Spread<'a> {
    node: &'a Node<'a>,
    layout: &'a Layout<'a>,
    /// These cores have been chosen so far.
    pub lent: Cores,
}

impl<'a> Spread<'a> {
    pub fn new(node: &'a Node, layout: &'a Layout, lent: Cores) -> Self {
        Self { node, layout, lent }
    }

    /// Returns the NUMA node that lends the least, preferring those with room for `count` of the free cores.
    pub fn home(&self, free: Cores, count: usize) -> Cores {
        let nodes = self.layout.numa_nodes.values().filter(|cores| cores.overlaps(&free));
        let rank = |cores: &&Cores| {
            let room = (**cores & free).len();
            (Reverse(room.min(count)), self.burden(**cores), Reverse(room))
        };
        nodes.min_by_key(rank).copied().unwrap_or_default()
    }

    /// Takes up to `count` of the free cores, each from the mask and the cache that have lent the least.
    /// `preferences` come before that.
    pub fn take(&mut self, free: Cores, count: usize, preferences: &[Cores]) -> Cores {
        let mut taken = Cores::default();
        if count == 0 {
            return taken;
        }
        let groups = self.node.trainers.iter().flat_map(|trainer| &trainer.groups).chain(&self.node.neighbours.bound);
        let masks: Vec<_> = groups.map(|group| self.layout.cores(group.mask)).collect();
        let levels = [masks, self.layout.numa_nodes.values().copied().collect(), self.layout.caches().collect()];
        for _ in 0..count {
            let candidates =
                preferences.iter().fold(free - taken, |cores, preferred| cores.avoiding(cores - *preferred));
            let candidates = levels.iter().fold(candidates, |cores, domains| self.least_burdened(cores, domains));
            let Some(core) = candidates.iter().next() else { break };
            taken.insert(core);
            self.lent.insert(core);
        }
        taken
    }

    /// Leaves out the candidates in each domain, the most burdened first, for as long as some remain.
    fn least_burdened(&self, candidates: Cores, domains: &[Cores]) -> Cores {
        let mut burdens: Vec<_> = domains.iter().map(|domain| (self.burden(*domain), *domain)).collect();
        burdens.sort_by_key(|(burden, _)| Reverse(*burden));
        let tiers = burdens.chunk_by(|a, b| a.0 == b.0).map(|tier| tier.iter().map(|(_, domain)| *domain).collect());
        tiers.fold(candidates, Cores::avoiding)
    }

    /// Returns the share of these cores that is lent, in thousandths.
    fn burden(&self, cores: Cores) -> usize {
        1000 * (cores & self.lent).len() / cores.len().max(1)
    }
}
