//! One node's way off and on again. Each phase is stored before anything is done about it, and what to do follows
//! from the phase and the facts alone, so any step can be repeated after a restart.

use std::time::Duration;

/// A drain is abandoned after this long, since a disruption budget may forbid it for ever.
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
    /// The node did not shut down or come back in time, and is left out of plans until it returns.
    Failed,
}

impl Phase {
    /// Returns true if a node in this phase is out of service, but can be woken.
    pub fn is_asleep(self) -> bool {
        !matches!(self, Self::On | Self::Failed)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Facts {
    pub time_in_phase: Duration,
    /// The plan, a pending pod, the mode, or work that is on the node calls for it.
    pub is_wanted: bool,
    /// The node has been idle for long enough, and the limits allow one more node off.
    pub may_stop: bool,
    pub has_pods_to_evict: bool,
    /// The node's BMC reports this, and it is `None` if the BMC did not answer.
    pub is_powered: Option<bool>,
    /// The node is ready, and has booted again since it was stopped.
    pub has_returned: bool,
    pub is_ready: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PowerStep {
    Wait,
    /// The fields are the next phase, and the reason for it.
    Enter(Phase, &'static str),
    Evict,
    ShutDown,
    PowerOn,
}

/// Returns the node's next step. `boot_timeout` is how long a boot or a shutdown may take.
pub fn next_step(phase: Phase, facts: Facts, boot_timeout: Duration) -> PowerStep {
    let Facts { is_wanted, is_powered, .. } = facts;
    let is_overdue = facts.time_in_phase > boot_timeout;
    match phase {
        Phase::On if facts.may_stop && !is_wanted && is_powered == Some(true) => {
            PowerStep::Enter(Phase::Draining, "nothing needs it")
        }
        Phase::On => PowerStep::Wait,
        Phase::Draining if is_wanted => PowerStep::Enter(Phase::On, "it is needed after all"),
        Phase::Draining if facts.time_in_phase > LONGEST_DRAIN => {
            PowerStep::Enter(Phase::On, "it could not be drained")
        }
        Phase::Draining if facts.has_pods_to_evict => PowerStep::Evict,
        Phase::Draining => PowerStep::Enter(Phase::Stopping, "it is empty"),
        _ if facts.has_returned => PowerStep::Enter(Phase::On, "it is back"),
        Phase::Stopping if is_powered == Some(false) => PowerStep::Enter(Phase::Off, "it has shut down"),
        // Power is never cut: whatever holds up a shutdown may matter.
        Phase::Stopping if is_overdue && facts.is_ready => PowerStep::Enter(Phase::On, "it did not shut down"),
        Phase::Stopping if is_overdue => PowerStep::Enter(Phase::Failed, "its shutdown did not finish"),
        Phase::Stopping if facts.is_ready && !is_wanted => PowerStep::ShutDown,
        Phase::Off if is_wanted => PowerStep::Enter(Phase::Waking, "it is needed"),
        Phase::Waking if is_overdue => PowerStep::Enter(Phase::Failed, "it did not come back"),
        Phase::Waking | Phase::Failed if is_powered == Some(false) => PowerStep::PowerOn,
        _ => PowerStep::Wait,
    }
}

/// Returns the cycles that began within the last day. Times are since the Unix epoch.
pub fn recent_cycles(now: Duration, cycles: &[Duration]) -> Vec<Duration> {
    cycles.iter().copied().filter(|at| now.saturating_sub(*at) < DAY).collect()
}

#[cfg(test)]
mod tests {
    use super::{Phase::*, *};

    const BOOT_TIMEOUT: Duration = Duration::from_secs(900);

    fn step(phase: Phase, edit: impl Fn(&mut Facts)) -> Result<Phase, PowerStep> {
        let mut facts = Facts { may_stop: true, is_powered: Some(true), is_ready: true, ..Facts::default() };
        edit(&mut facts);
        match next_step(phase, facts, BOOT_TIMEOUT) {
            PowerStep::Enter(phase, _) => Ok(phase),
            step => Err(step),
        }
    }

    #[test]
    fn a_node_goes_off_and_comes_back() {
        assert_eq!(
            [step(On, |_| ()), step(Draining, |it| it.has_pods_to_evict = true)],
            [Ok(Draining), Err(PowerStep::Evict)]
        );
        assert_eq!([step(Draining, |_| ()), step(Stopping, |_| ())], [Ok(Stopping), Err(PowerStep::ShutDown)]);
        assert_eq!(
            [step(Stopping, |it| it.is_powered = Some(false)), step(Off, |it| it.is_wanted = true)],
            [Ok(Off), Ok(Waking)]
        );
        assert_eq!(
            [step(Waking, |it| it.is_powered = Some(false)), step(Waking, |it| it.has_returned = true)],
            [Err(PowerStep::PowerOn), Ok(On)]
        );
    }

    #[test]
    fn a_node_that_is_wanted_or_out_of_reach_is_never_stopped() {
        assert_eq!(
            [On, Draining, Stopping].map(|phase| step(phase, |it| it.is_wanted = true)),
            [Err(PowerStep::Wait), Ok(On), Err(PowerStep::Wait)]
        );
        assert_eq!(
            [step(On, |it| it.is_powered = None), step(On, |it| it.may_stop = false)],
            [Err(PowerStep::Wait); 2]
        );
    }

    #[test]
    fn a_stale_ready_condition_is_no_return_and_nothing_is_waited_for_without_end() {
        assert_eq!(step(Waking, |_| ()), Err(PowerStep::Wait));
        let late = |it: &mut Facts| (it.time_in_phase, it.has_pods_to_evict) = (BOOT_TIMEOUT * 2, true);
        assert_eq!([Draining, Stopping, Waking].map(|phase| step(phase, late)), [Ok(On), Ok(On), Ok(Failed)]);
        assert_eq!(step(Failed, |it| it.has_returned = true), Ok(On));
    }
}
