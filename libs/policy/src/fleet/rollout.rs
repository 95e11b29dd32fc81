//! Rollouts and fallback: the steps from the replicas that a service has to those that it should have.

/// Returns the number of reserved replicas to run. They stand in for replicas that have no surplus, and leave once
/// their replacements are ready.
pub fn fallback_count(wanted: usize, with_cores: usize, ready_with_cores: usize, standing_in: usize) -> usize {
    wanted.saturating_sub(with_cores).max(standing_in.min(wanted.saturating_sub(ready_with_cores)))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Starting,
    Ready,
    /// Training has taken the replica's cores, or its node is to be emptied. It is kept until it has a successor.
    Displaced,
    /// The replica was rejected or evicted, has finished or is unschedulable, so it will never serve.
    Lost,
    Terminating,
    /// The replica was deleted on a node that has gone. It holds only its name.
    Stranded,
}

#[derive(Clone, Copy, Debug)]
pub struct Replica {
    /// The slot ranks a replica of the current revision, and is `None` for an outdated one. The highest is deleted
    /// first.
    pub slot: Option<usize>,
    pub health: Health,
}

/// A group holds a service's replicas of one role that are counted together.
#[derive(Clone, Copy, Debug)]
pub struct Group<'a> {
    pub replicas: &'a [Replica],
    pub wanted: usize,
    /// At most this many pods may exist at once, old ones included.
    pub allowed: usize,
    /// This counts the whole service's replicas that can take requests, whatever their role.
    pub serving: usize,
    /// One of the serving replicas is in this group, and of an old revision.
    pub does_outdated_serve: bool,
}

/// The room says where a replica of the current revision could go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Room {
    /// The scheduler alone places the replica, so the room is not known.
    Unknown,
    OnSomeNode,
    /// The replica would fit only in the place of an outdated one, and any of those would do.
    InPlaceOfOutdated,
    Nowhere,
}

#[derive(Debug, Default, PartialEq)]
pub struct Steps {
    pub create: usize,
    /// These are indexes into the group's replicas.
    pub delete: Vec<usize>,
    /// The rollout could go on only by deleting the last replica that serves.
    pub is_blocked: bool,
}

/// Decides a rollout. A new replica is made before an old one is deleted, unless only that deletion can make room.
/// `room` is called only while some replica is outdated, since it looks at every node.
pub fn plan(group: Group, room: impl FnOnce() -> Room) -> Steps {
    let Group { replicas, wanted, allowed, .. } = group;
    let may_add = allowed.saturating_sub(replicas.iter().filter(|it| it.health != Health::Stranded).count());
    let must_break_first = replicas.iter().any(|it| it.slot.is_none())
        && match room() {
            Room::OnSomeNode => may_add == 0,
            Room::InPlaceOfOutdated => true,
            // An edit that would not fit even then must not cost the service its old replicas.
            Room::Nowhere | Room::Unknown => false,
        };
    let is_last = must_break_first && group.serving <= 1;
    let Steps { create, delete, .. } = steps(wanted, replicas, !must_break_first || is_last);
    let is_settled = replicas.iter().all(|it| it.health != Health::Starting);
    Steps {
        create: create.min(may_add),
        delete,
        is_blocked: is_last && is_settled && create > 0 && group.does_outdated_serve,
    }
}

/// Returns the replicas to create and delete. Without `room` for one more replica, an old one is deleted first.
fn steps(wanted: usize, replicas: &[Replica], room: bool) -> Steps {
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

    Steps { create: wanted.saturating_sub(current.len()), delete, is_blocked: false }
}

#[cfg(test)]
mod tests {
    use super::{Health::*, *};

    #[test]
    fn an_old_replica_goes_first_only_if_that_makes_room_and_another_serves() {
        let outdated = [Replica { slot: None, health: Ready }; 2];
        let roll = |count: usize, allowed, room| {
            let replicas = &outdated[..count];
            let group = Group { replicas, wanted: count, allowed, serving: count, does_outdated_serve: true };
            let Steps { create, delete, is_blocked } = super::plan(group, || room);
            (create, delete.len(), is_blocked)
        };
        assert_eq!(roll(2, 9, Room::OnSomeNode), (2, 0, false));
        assert_eq!(roll(2, 2, Room::OnSomeNode), (0, 1, false));
        assert_eq!(roll(2, 9, Room::InPlaceOfOutdated), (2, 1, false));
        assert_eq!(roll(2, 9, Room::Nowhere), (2, 0, false));
        assert_eq!(roll(1, 9, Room::InPlaceOfOutdated), (1, 0, true));
    }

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
