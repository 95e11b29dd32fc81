//! One node's way off and on again. Each phase is stored before anything is done about it, and what to do follows
//! from the phase and the facts alone, so any step can be repeated after a restart.

use std::time::Duration;

/// A disruption budget may forbid a drain for ever.
const LONGEST_DRAIN: Duration = Duration::from_secs(600);
const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Phase {
    #[default]
    On,
    Draining,
    Stopping,
    Off,
    Waking,
    /// It did not come back, and is left out of plans until it does.
    Failed,
}

impl Phase {
    /// Returns true if a node in this phase is out of service, but can be had.
    pub fn is_asleep(self) -> bool {
        !matches!(self, Self::On | Self::Failed)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Facts {
    pub time_in_phase: Duration,
    /// The plan, a pending pod, the mode, or work that is on it calls for it.
    pub is_wanted: bool,
    /// It has been idle for long enough, and the limits allow one more node off.
    pub may_stop: bool,
    pub has_pods_to_evict: bool,
    /// By its BMC, if that answered.
    pub is_powered: Option<bool>,
    /// It is ready, in another boot than the one that was stopped.
    pub has_returned: bool,
    pub is_ready: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Wait,
    /// This holds the next phase, and the reason for it.
    Enter(Phase, &'static str),
    Evict,
    ShutDown,
    PowerOn,
}

/// `patience` is how long a boot or a shutdown may take.
pub fn next_step(phase: Phase, facts: Facts, patience: Duration) -> Step {
    let Facts { is_wanted, is_powered, .. } = facts;
    let is_overdue = facts.time_in_phase > patience;
    match phase {
        Phase::On if facts.may_stop && !is_wanted && is_powered == Some(true) => {
            Step::Enter(Phase::Draining, "nothing needs it")
        }
        Phase::On => Step::Wait,
        Phase::Draining if is_wanted => Step::Enter(Phase::On, "it is needed after all"),
        Phase::Draining if facts.time_in_phase > LONGEST_DRAIN => Step::Enter(Phase::On, "it could not be drained"),
        Phase::Draining if facts.has_pods_to_evict => Step::Evict,
        Phase::Draining => Step::Enter(Phase::Stopping, "it is empty"),
        _ if facts.has_returned => Step::Enter(Phase::On, "it is back"),
        Phase::Stopping if is_powered == Some(false) => Step::Enter(Phase::Off, "it has shut down"),
        // Power is never cut: whatever holds up a shutdown may matter.
        Phase::Stopping if is_overdue && facts.is_ready => Step::Enter(Phase::On, "it did not shut down"),
        Phase::Stopping if is_overdue => Step::Enter(Phase::Failed, "its shutdown did not finish"),
        Phase::Stopping if facts.is_ready && !is_wanted => Step::ShutDown,
        Phase::Off if is_wanted => Step::Enter(Phase::Waking, "it is needed"),
        Phase::Waking if is_overdue => Step::Enter(Phase::Failed, "it did not come back"),
        Phase::Waking | Phase::Failed if is_powered == Some(false) => Step::PowerOn,
        _ => Step::Wait,
    }
}

/// Of these times, since the Unix epoch, those of the last day.
pub fn recent_cycles(now: Duration, cycles: &[Duration]) -> Vec<Duration> {
    cycles.iter().copied().filter(|at| now.saturating_sub(*at) < DAY).collect()
}

#[cfg(test)]
mod tests {
    use super::{Phase::*, *};

    const PATIENCE: Duration = Duration::from_secs(900);

    fn step(phase: Phase, edit: impl Fn(&mut Facts)) -> Result<Phase, Step> {
        let mut facts = Facts { may_stop: true, is_powered: Some(true), is_ready: true, ..Facts::default() };
        edit(&mut facts);
        match next_step(phase, facts, PATIENCE) {
            Step::Enter(phase, _) => Ok(phase),
            step => Err(step),
        }
    }

    #[test]
    fn a_node_goes_off_and_comes_back() {
        assert_eq!(
            [step(On, |_| ()), step(Draining, |it| it.has_pods_to_evict = true)],
            [Ok(Draining), Err(Step::Evict)]
        );
        assert_eq!([step(Draining, |_| ()), step(Stopping, |_| ())], [Ok(Stopping), Err(Step::ShutDown)]);
        assert_eq!(
            [step(Stopping, |it| it.is_powered = Some(false)), step(Off, |it| it.is_wanted = true)],
            [Ok(Off), Ok(Waking)]
        );
        assert_eq!(
            [step(Waking, |it| it.is_powered = Some(false)), step(Waking, |it| it.has_returned = true)],
            [Err(Step::PowerOn), Ok(On)]
        );
    }

    #[test]
    fn a_node_that_is_wanted_or_out_of_reach_is_never_stopped() {
        assert_eq!(
            [On, Draining, Stopping].map(|phase| step(phase, |it| it.is_wanted = true)),
            [Err(Step::Wait), Ok(On), Err(Step::Wait)]
        );
        assert_eq!([step(On, |it| it.is_powered = None), step(On, |it| it.may_stop = false)], [Err(Step::Wait); 2]);
    }

    #[test]
    fn a_stale_ready_condition_is_no_return_and_nothing_is_waited_for_without_end() {
        assert_eq!(step(Waking, |_| ()), Err(Step::Wait));
        let late = |it: &mut Facts| (it.time_in_phase, it.has_pods_to_evict) = (PATIENCE * 2, true);
        assert_eq!([Draining, Stopping, Waking].map(|phase| step(phase, late)), [Ok(On), Ok(On), Ok(Failed)]);
        assert_eq!(step(Failed, |it| it.has_returned = true), Ok(On));
    }
}
