//! Conditions whose transition time moves only when their status does.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

/// An update is a condition that has no transition time yet.
#[derive(Clone, Debug, PartialEq)]
pub struct ConditionUpdate {
    pub kind: &'static str,
    /// `None` stands for the status `Unknown`.
    pub holds: Option<bool>,
    pub reason: String,
    pub message: String,
}

impl ConditionUpdate {
    pub fn new(kind: &'static str, holds: impl Into<Option<bool>>, reason: &str, message: impl ToString) -> Self {
        Self { kind, holds: holds.into(), reason: reason.into(), message: message.to_string() }
    }
}

pub fn conditions(
    updates: Vec<ConditionUpdate>,
    previous: &[Condition],
    generation: i64,
    now: Timestamp,
) -> Vec<Condition> {
    let stamp = |condition: ConditionUpdate| {
        let status = match condition.holds {
            Some(true) => "True",
            Some(false) => "False",
            None => "Unknown",
        };
        let unchanged = previous.iter().find(|old| old.type_ == condition.kind && old.status == status);
        // The API server keeps whole seconds, and a status must compare equal to its stored self.
        let now = Time(Timestamp::from_second(now.as_second()).unwrap_or(now));
        Condition {
            type_: condition.kind.into(),
            status: status.into(),
            reason: condition.reason,
            message: condition.message,
            observed_generation: Some(generation),
            last_transition_time: unchanged.map_or(now, |old| old.last_transition_time.clone()),
        }
    };
    updates.into_iter().map(stamp).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_moves_with_the_status_and_not_with_the_reason() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let first = conditions(vec![ConditionUpdate::new("Ready", false, "A", "")], &[], 1, at(10));
        let second = conditions(vec![ConditionUpdate::new("Ready", false, "B", "")], &first, 1, at(20));
        let third = conditions(vec![ConditionUpdate::new("Ready", true, "B", "")], &second, 1, at(30));
        assert_eq!(second[0].last_transition_time.0, at(10));
        assert_eq!(third[0].last_transition_time.0, at(30));
    }
}
