//! One node's way off and on again. Each phase is stored before anything is done about it, and what to do follows
//! from the phase and the facts alone, so any step can be repeated after a restart.

use std::time::Duration;

/// A drain is abandoned after this long, since a disruption budget may forbid it for ever.
const LONGEST_DRAIN: Duration = Duration::from_secs(600);
/// A shutdown or a boot gets at most this many commands, `COMMAND_PAUSE` apart.
pub const MOST_COMMANDS: u32 = 3;
const COMMAND_PAUSE: Duration = Duration::from_secs(30);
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
    /// The node has left the list, or its mode is not `Enforce`. It is to be powered on and then let go.
    pub is_released: bool,
    /// A person has taken the node over, so its BMC is not even asked.
    pub is_hands_off: bool,
    /// This many commands have been sent in this phase. A node that failed to wake keeps the count.
    pub commands: u32,
    pub time_since_command: Duration,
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

/// Returns true if the node's next step may depend on what its BMC says.
pub fn needs_bmc(phase: Phase, facts: Facts) -> bool {
    match phase {
        _ if facts.is_hands_off => false,
        Phase::On => facts.may_stop,
        Phase::Draining | Phase::Off => false,
        Phase::Stopping | Phase::Waking => !facts.has_returned,
        Phase::Failed => !facts.has_returned && facts.commands == 0,
    }
}

/// Returns the node's next step. `boot_timeout` is how long a boot or a shutdown may take.
pub fn next_step(phase: Phase, facts: Facts, boot_timeout: Duration) -> PowerStep {
    use PowerStep::Enter;
    let Facts { is_wanted, is_released, is_hands_off, is_ready, commands, .. } = facts;
    let (is_on, is_off) = (facts.is_powered == Some(true), facts.is_powered == Some(false));
    let is_overdue = facts.time_in_phase > boot_timeout;
    let may_command = commands == 0 || (commands < MOST_COMMANDS && facts.time_since_command >= COMMAND_PAUSE);
    match phase {
        Phase::On if facts.may_stop && !is_wanted && is_on => Enter(Phase::Draining, "nothing needs it"),
        Phase::On => PowerStep::Wait,
        Phase::Draining if is_hands_off => Enter(Phase::On, "it is marked hands off"),
        Phase::Draining if is_wanted => Enter(Phase::On, "it is needed after all, or someone has cordoned it"),
        Phase::Draining if facts.time_in_phase > LONGEST_DRAIN => Enter(Phase::On, "it could not be drained"),
        Phase::Draining if facts.has_pods_to_evict => PowerStep::Evict,
        Phase::Draining => Enter(Phase::Stopping, "it is empty"),
        _ if facts.has_returned => Enter(Phase::On, "it is back"),
        _ if is_hands_off && is_released => Enter(Phase::On, "it is marked hands off, so it is let go as it is"),
        Phase::Stopping if is_off => Enter(Phase::Off, "it has shut down"),
        Phase::Stopping if commands == 0 && is_ready && (is_wanted || is_hands_off) => {
            Enter(Phase::On, "its shutdown was called off")
        }
        // Power is never cut: whatever holds up a shutdown may matter.
        Phase::Stopping if is_overdue && is_ready => Enter(Phase::On, "it did not shut down"),
        Phase::Stopping if is_hands_off && !is_ready => Enter(Phase::Off, "it is marked hands off"),
        Phase::Stopping if is_overdue => Enter(Phase::Failed, "its shutdown did not finish"),
        Phase::Stopping if is_on && is_ready && !is_wanted && may_command => PowerStep::ShutDown,
        Phase::Off if is_wanted && !is_hands_off => Enter(Phase::Waking, "it is needed, or is to be let go"),
        Phase::Waking if is_hands_off => Enter(Phase::Off, "it is marked hands off"),
        // An uninstall cannot wait for a boot.
        Phase::Waking if is_released && is_on => Enter(Phase::On, "it has power, and is let go"),
        Phase::Waking if is_overdue => Enter(Phase::Failed, "it did not come back"),
        Phase::Waking if is_off && may_command => PowerStep::PowerOn,
        // Its shutdown was only slow, or its BMC was away. One that was told to boot and did not is left to a person.
        Phase::Failed if is_off && commands == 0 => Enter(Phase::Off, "its BMC now says that it is off"),
        Phase::Failed if is_released => Enter(Phase::On, "it is let go; if it is off, power it on by hand"),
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
            [Err(PowerStep::Wait), Ok(On), Ok(On)]
        );
        assert_eq!(step(Stopping, |it| (it.is_wanted, it.commands) = (true, 1)), Err(PowerStep::Wait));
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

    #[test]
    fn commands_are_few_and_apart_and_a_failed_node_gets_none() {
        for (phase, command) in [(Stopping, PowerStep::ShutDown), (Waking, PowerStep::PowerOn)] {
            let after = |(commands, seconds)| {
                step(phase, |it| {
                    (it.commands, it.time_since_command) = (commands, Duration::from_secs(seconds));
                    it.is_powered = Some(phase == Stopping);
                })
            };
            let wait = PowerStep::Wait;
            assert_eq!([(0, 0), (1, 29), (2, 30), (3, 999)].map(after), [command, wait, command, wait].map(Err));
        }
        let failed_after =
            |commands| step(Failed, |it| (it.commands, it.is_powered, it.is_wanted) = (commands, Some(false), true));
        assert_eq!([0, 1].map(failed_after), [Ok(Off), Err(PowerStep::Wait)]);
    }

    #[test]
    fn a_node_that_is_hands_off_gets_no_command_and_no_eviction() {
        for phase in [On, Draining, Stopping, Off, Waking, Failed] {
            for bits in 0..128 {
                let bit = |place: u32| bits >> place & 1 == 1;
                let facts = Facts {
                    is_hands_off: true,
                    is_wanted: bit(0),
                    is_released: bit(1),
                    may_stop: bit(2),
                    has_pods_to_evict: bit(3),
                    is_ready: bit(4),
                    commands: bit(5).into(),
                    time_in_phase: BOOT_TIMEOUT * 2 * bit(6).into(),
                    ..Facts::default()
                };
                let step = next_step(phase, facts, BOOT_TIMEOUT);
                assert!(!needs_bmc(phase, facts));
                assert!(matches!(step, PowerStep::Wait | PowerStep::Enter(On | Off, _)), "{phase:?} {facts:?}");
            }
        }
    }

    #[test]
    fn a_released_node_is_let_go_once_it_has_power_or_has_failed() {
        let released = |phase, is_powered| {
            step(phase, |it| (it.is_released, it.is_wanted, it.is_powered) = (true, true, is_powered))
        };
        assert_eq!(
            [released(Off, None), released(Waking, None), released(Waking, Some(false))],
            [Ok(Waking), Err(PowerStep::Wait), Err(PowerStep::PowerOn)]
        );
        assert_eq!([released(Waking, Some(true)), released(Failed, None)], [Ok(On); 2]);
    }
}
