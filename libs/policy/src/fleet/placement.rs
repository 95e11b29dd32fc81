//! Which node a new replica goes to.

use std::cmp::Reverse;

/// A candidate is a node that the replica is allowed on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Candidate {
    /// Nobody holds this many of the node's surplus cores or GPUs.
    pub free: u64,
    /// This many replicas of the same service are already on the node.
    pub siblings: usize,
    /// A replica of this service recently failed to start on the node.
    pub failed_recently: bool,
    /// The node has no pod that keeps it on.
    pub is_empty: bool,
}

/// Picks a node for a CPU replica. Lent cores can vanish, so replicas are spread over the nodes with the most room.
pub fn for_cores(candidates: &[Candidate], cores: u64) -> Option<usize> {
    best(candidates, cores, |node| (node.failed_recently, node.siblings, Reverse(node.free)))
}

/// Picks a node for a GPU replica. Replicas are packed, so that other nodes can empty.
pub fn for_gpus(candidates: &[Candidate], gpus: u64) -> Option<usize> {
    best(candidates, gpus, |node| (node.failed_recently, node.is_empty, node.free))
}

/// Returns how many nodes, taken in order, the replicas need. `rooms` has each node's free GPUs, and `replicas` each
/// replica's GPUs.
pub fn nodes_needed(rooms: &[u32], replicas: &[u32]) -> usize {
    pack(rooms, replicas).flatten().map(|node| node + 1).max().unwrap_or(0)
}

/// Returns each replica's node, the largest replica first.
fn pack(rooms: &[u32], replicas: &[u32]) -> impl Iterator<Item = Option<usize>> + use<> {
    let mut rooms = rooms.to_vec();
    let mut replicas = replicas.to_vec();
    replicas.sort_by_key(|gpus| Reverse(*gpus));
    replicas
        .into_iter()
        .map(move |gpus| rooms.iter().position(|room| *room >= gpus).inspect(|node| rooms[*node] -= gpus))
}

#[derive(Clone, Copy, Debug)]
pub struct Occupancy<'a> {
    /// Our replicas may have this many of the node's GPUs.
    pub gpus: u32,
    /// Each entry is the GPU count of one replica on the node.
    pub replicas: &'a [u32],
    pub is_on_anyway: bool,
}

/// Returns the least used node, if its replicas fit on others that are in use.
pub fn node_to_empty(nodes: &[Occupancy]) -> Option<usize> {
    let used = |node: &Occupancy| node.replicas.iter().sum::<u32>();
    let emptiable = nodes.iter().enumerate().filter(|(_, node)| !node.is_on_anyway && used(node) > 0);
    let (index, node) = emptiable.min_by_key(|(_, node)| used(node))?;
    let others = nodes.iter().enumerate().filter(|(other, it)| *other != index && (it.is_on_anyway || used(it) > 0));
    let rooms: Vec<_> = others.map(|(_, it)| it.gpus.saturating_sub(used(it))).collect();
    pack(&rooms, node.replicas).all(|place| place.is_some()).then_some(index)
}

/// Returns training's preference for each GPU type, from 1 to 100. It is highest where inference would lose least. Each
/// service comes with its replicas, and its joules for a request on each type that meets its target.
pub fn training_weights(types: usize, services: &[(u32, Vec<Option<f64>>)]) -> Vec<i32> {
    let need = |index: usize| -> f64 {
        let of = |(replicas, joules): &(u32, Vec<Option<f64>>)| {
            Some(f64::from(*replicas) * joules.iter().flatten().copied().reduce(f64::min)? / joules[index]?)
        };
        services.iter().filter_map(of).sum()
    };
    let most = (0..types).map(need).fold(f64::MIN_POSITIVE, f64::max);
    (0..types).map(|index| 100 - (99.0 * need(index) / most).round() as i32).collect()
}

fn best<Rank: Ord>(candidates: &[Candidate], needed: u64, rank: impl Fn(&Candidate) -> Rank) -> Option<usize> {
    let roomy = candidates.iter().enumerate().filter(|(_, node)| node.free >= needed);
    roomy.min_by_key(|(_, node)| rank(node)).map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(free: u64, siblings: usize) -> Candidate {
        Candidate { free, siblings, ..Candidate::default() }
    }

    #[test]
    fn cpu_replicas_spread_over_nodes_with_room() {
        let nodes = [node(9, 1), node(1, 0), node(3, 0), node(2, 0)];
        assert_eq!([2, 4, 10].map(|cores| for_cores(&nodes, cores)), [Some(2), Some(0), None]);
    }

    #[test]
    fn gpu_replicas_pack_onto_nodes_that_are_in_use() {
        assert_eq!(
            for_gpus(&[Candidate { is_empty: true, ..node(1, 0) }, node(8, 0), node(2, 0), node(0, 0)], 1),
            Some(2)
        );
        assert_eq!([&[][..], &[1, 1, 1], &[2, 2, 1]].map(|replicas| nodes_needed(&[3, 1, 4, 4], replicas)), [0, 1, 3]);
    }

    #[test]
    fn a_node_that_just_failed_is_the_last_resort() {
        let failed = Candidate { failed_recently: true, ..node(1, 0) };
        assert_eq!([for_gpus(&[failed, node(8, 0)], 1), for_gpus(&[failed], 1)], [Some(1), Some(0)]);
    }

    #[test]
    fn a_node_is_emptied_only_into_room_that_is_on_anyway() {
        let node = |replicas, is_on_anyway| Occupancy { gpus: 4, replicas, is_on_anyway };
        assert_eq!(node_to_empty(&[node(&[1, 1], false), node(&[1], false)]), Some(1));
        assert_eq!(node_to_empty(&[node(&[2], false), node(&[3], false), node(&[], false)]), None);
        assert_eq!(node_to_empty(&[node(&[1], true), node(&[2], false)]), Some(1));
    }

    #[test]
    fn training_prefers_the_types_that_inference_gains_least_from() {
        assert_eq!(training_weights(3, &[(4, vec![Some(1.0), Some(3.0), None])]), [1, 67, 100]);
        assert_eq!(training_weights(2, &[]), [100, 100]);
    }
}
