//! The steps from the replicas that a service has to those that it should have.

/// Reserved replicas stand in for those that have no surplus, and leave once their relief is ready.
pub fn fallback_count(wanted: usize, with_cores: usize, ready_with_cores: usize, standing_in: usize) -> usize {
    wanted.saturating_sub(with_cores).max(standing_in.min(wanted.saturating_sub(ready_with_cores)))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Starting,
    Ready,
    /// Training has taken its cores, or its node is to be emptied. It is kept until it has a successor.
    Displaced,
    /// Rejected, evicted, finished or unschedulable: it will never serve.
    Lost,
    Terminating,
    /// Deleted on a node that has gone. It holds only its name.
    Stranded,
}

#[derive(Clone, Copy, Debug)]
pub struct Replica {
    /// Its rank, if its revision is the current one. The highest is the first to go.
    pub slot: Option<usize>,
    pub health: Health,
}

#[derive(Debug, Default, PartialEq)]
pub struct Steps {
    pub create: usize,
    /// Indexes of the replicas to delete.
    pub delete: Vec<usize>,
}

/// Makes before it breaks. Only where there is no `room` for one more does an old replica go first.
pub fn steps(wanted: usize, replicas: &[Replica], room: bool) -> Steps {
    let having = |keep: &dyn Fn(&Replica) -> bool| -> Vec<usize> {
        let mut found: Vec<_> = (0..replicas.len()).filter(|&index| keep(&replicas[index])).collect();
        found.sort_by_key(|&index| {
            (replicas[index].health != Health::Ready, replicas[index].health != Health::Displaced, replicas[index].slot)
        });
        found
    };
    let live = |replica: &Replica| matches!(replica.health, Health::Starting | Health::Ready);
    let current = having(&|replica| live(replica) && replica.slot.is_some());
    let outdated = having(&|replica| (live(replica) && replica.slot.is_none()) || replica.health == Health::Displaced);
    let ready = |indexes: &[usize]| indexes.iter().filter(|&&index| replicas[index].health == Health::Ready).count();

    let mut delete = having(&|replica| replica.health == Health::Lost);
    delete.extend(current.iter().skip(wanted));
    let displaced = replicas.iter().filter(|replica| replica.health == Health::Displaced).count();
    let mut still_needed = wanted.saturating_sub(ready(&current)).min(ready(&outdated) + displaced);
    let is_settled = replicas.iter().all(|replica| matches!(replica.health, Health::Ready | Health::Stranded));
    if !room && is_settled && current.len() < wanted && still_needed == outdated.len() {
        still_needed = still_needed.saturating_sub(1);
    }
    delete.extend(outdated.iter().skip(still_needed));

    Steps { create: wanted.saturating_sub(current.len()), delete }
}

#[cfg(test)]
mod tests {
    use super::{Health::*, *};

    fn plan(wanted: usize, replicas: &[(Option<usize>, Health)], room: bool) -> (usize, Vec<usize>) {
        let replicas: Vec<_> = replicas.iter().map(|&(slot, health)| Replica { slot, health }).collect();
        let steps = steps(wanted, &replicas, room);
        (steps.create, steps.delete)
    }

    #[test]
    fn a_lost_replica_is_replaced() {
        assert_eq!(plan(2, &[(Some(0), Lost), (Some(1), Ready), (Some(2), Terminating)], true), (1, vec![0]));
    }

    #[test]
    fn scaling_down_removes_replicas_that_are_not_ready_first() {
        assert_eq!(plan(1, &[(Some(0), Starting), (Some(1), Ready)], true), (0, vec![0]));
    }

    #[test]
    fn an_old_replica_serves_until_its_successor_is_ready() {
        assert_eq!(plan(1, &[(None, Ready)], true), (1, vec![]));
        assert_eq!(plan(1, &[(None, Ready), (Some(0), Starting)], false), (0, vec![]));
        assert_eq!(plan(1, &[(None, Ready), (Some(0), Ready)], false), (0, vec![0]));
    }

    #[test]
    fn with_no_room_old_replicas_make_way_one_at_a_time() {
        assert_eq!(plan(2, &[(None, Ready), (None, Ready)], false).1, [1]);
        assert_eq!(plan(2, &[(None, Ready), (None, Terminating)], false).1, []);
        assert_eq!(plan(2, &[(None, Ready), (Some(0), Starting)], false).1, []);
    }

    #[test]
    fn a_replica_that_loses_its_cores_stays_until_it_has_a_successor() {
        assert_eq!(plan(1, &[(Some(0), Displaced)], true), (1, vec![]));
        assert_eq!(plan(1, &[(Some(0), Displaced), (Some(1), Starting)], true), (0, vec![]));
        assert_eq!(plan(1, &[(Some(0), Displaced), (Some(1), Ready)], true), (0, vec![0]));
        assert_eq!(plan(1, &[(Some(0), Ready), (Some(1), Starting)], true), (0, vec![1]));
    }

    #[test]
    fn a_replica_on_a_lost_node_holds_up_nothing() {
        assert_eq!(plan(2, &[(None, Ready), (None, Ready), (Some(0), Stranded)], false), (2, vec![1]));
    }

    #[test]
    fn fallbacks_come_when_surplus_is_short_and_go_when_relieved() {
        assert_eq!(fallback_count(2, 2, 0, 0), 0);
        assert_eq!(fallback_count(2, 1, 1, 0), 1);
        assert_eq!(fallback_count(2, 2, 1, 1), 1);
        assert_eq!(fallback_count(2, 2, 2, 1), 0);
    }
}
