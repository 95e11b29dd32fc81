//! Keeps the `Planned` condition still while a load moves about the capacity of the replicas that it can have.

use std::time::Duration;

use gleaner_crds::ConditionUpdate;

use super::assignment::Assignment;

/// A shortage has ended once the same replicas have been enough for this long.
const ENDS_AFTER: Duration = Duration::from_mins(5);

#[derive(Default)]
pub(super) struct Shortage(Option<Seen>);

struct Seen {
    at: Duration,
    generation: Option<i64>,
    replicas: u32,
    condition: ConditionUpdate,
}

impl Shortage {
    /// Puts a recent shortage in place of the assignment's condition. An edit or another number of replicas ends it.
    pub fn prolong(&mut self, now: Duration, generation: Option<i64>, assignment: &mut Assignment) {
        let replicas = assignment.gpus.iter().map(|(_, count)| count).sum();
        self.steady(now, generation, replicas, &mut assignment.condition);
    }

    fn steady(&mut self, now: Duration, generation: Option<i64>, replicas: u32, condition: &mut ConditionUpdate) {
        if condition.reason == "Short" {
            self.0 = Some(Seen { at: now, generation, replicas, condition: condition.clone() });
            return;
        }
        self.0.take_if(|it| it.generation != generation || it.replicas != replicas || now >= it.at + ENDS_AFTER);
        if let Some(seen) = self.0.as_ref().filter(|_| condition.holds != Some(false)) {
            condition.clone_from(&seen.condition);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_outlasts_a_dip_in_the_load_but_not_a_cure() {
        let mut shortage = Shortage::default();
        let mut is_short = |(minute, generation, replicas, is_short): (u64, i64, u32, bool)| {
            let mut condition =
                ConditionUpdate::new("Planned", !is_short, if is_short { "Short" } else { "LeastPower" }, "");
            shortage.steady(Duration::from_mins(minute), Some(generation), replicas, &mut condition);
            condition.holds == Some(false)
        };
        let dips = [(0, 1, 2, true), (1, 1, 2, false), (2, 1, 2, true), (6, 1, 2, false), (7, 1, 2, false)];
        assert_eq!(dips.map(&mut is_short), [true, true, true, true, false]);
        let cures = [(8, 1, 2, true), (8, 1, 3, false), (9, 1, 3, true), (9, 2, 3, false)];
        assert_eq!(cures.map(&mut is_short), [true, false, true, false]);
    }
}
