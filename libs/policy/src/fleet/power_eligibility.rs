//! Which of the managed nodes are wanted on, and which may be powered off.

use std::time::Duration;

use super::power::Phase;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub min_nodes_on: u32,
    pub idle_for: Duration,
    pub max_cycles_per_day: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Node {
    pub phase: Phase,
    /// The node is ready and not cordoned.
    pub is_in_service: bool,
    /// A person has cordoned the node or marked it hands off, so it neither stops nor makes up the minimum.
    pub is_held: bool,
    /// The plan, a pending pod, the mode or work that is on the node calls for it.
    pub is_needed: bool,
    pub has_gpus: bool,
    pub cycles_today: usize,
    /// The caller carries this over from the node's last verdict.
    pub idle_since: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Verdict {
    pub is_wanted: bool,
    pub may_stop: bool,
    pub idle_since: Option<Duration>,
}

/// Returns a verdict for each node. Earlier nodes are the first to be woken to make up the minimum, and to be stopped.
pub fn judge(now: Duration, limits: Limits, nodes: &[Node]) -> Vec<Verdict> {
    let mut spare = nodes.iter().filter(|node| node.is_in_service).count() as i64 - i64::from(limits.min_nodes_on);
    let verdict = |node: &Node| {
        let makes_up_the_minimum = node.phase.is_asleep() && !node.is_held && spare < 0;
        let is_wanted = node.is_needed || makes_up_the_minimum;
        let idle_since =
            (!is_wanted && !node.is_held && node.phase == Phase::On).then(|| node.idle_since.unwrap_or(now));
        let may_stop = idle_since.is_some_and(|since| now - since >= limits.idle_for)
            && node.is_in_service
            && spare > 0
            // Nothing would ever ask for a node that has no GPUs again.
            && node.has_gpus
            && node.cycles_today < limits.max_cycles_per_day;
        spare += i64::from(makes_up_the_minimum) - i64::from(may_stop);
        Verdict { is_wanted, may_stop, idle_since }
    };
    nodes.iter().map(verdict).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Duration = Duration::from_secs(600);
    const LIMITS: Limits = Limits { min_nodes_on: 1, idle_for: NOW, max_cycles_per_day: 2 };

    fn idle() -> Node {
        Node { is_in_service: true, has_gpus: true, idle_since: Some(Duration::ZERO), ..Node::default() }
    }

    #[test]
    fn idle_nodes_stop_down_to_the_minimum() {
        let stopping = |nodes: &[Node]| Vec::from_iter(judge(NOW, LIMITS, nodes).iter().map(|it| it.may_stop));
        assert_eq!(stopping(&[idle(); 3]), [true, true, false]);
        for kept in [
            Node { is_needed: true, ..idle() },
            Node { is_held: true, ..idle() },
            Node { idle_since: None, ..idle() },
            Node { has_gpus: false, ..idle() },
            Node { cycles_today: 2, ..idle() },
        ] {
            assert_eq!(stopping(&[kept, idle()]), [false, true], "{kept:?}");
        }
    }

    #[test]
    fn only_enough_nodes_are_woken_to_make_up_the_minimum() {
        let nodes = [Phase::Failed, Phase::Off, Phase::Off].map(|phase| Node { phase, ..Node::default() });
        assert_eq!(Vec::from_iter(judge(NOW, LIMITS, &nodes).iter().map(|it| it.is_wanted)), [false, true, false]);
    }
}
