//! How much a job lets borrowers do, given the evidence.

use std::time::Duration;

use super::{Dose, Estimate, Evidence, Load, Observations, Reach, window::length_for};

/// A dose aims at this share of the budget, and stays until it would pass the whole.
const AIM: f64 = 0.96;
/// A dose is raised only if that gives borrowers this much more, since each change rewrites the job's plans.
const WORTHWHILE_GAIN: f64 = 1.02;
/// The uncertainty of a cost starts at this, and each trial may cut it to a third at the most.
const FIRST_DOUBT: f64 = 0.1;
/// Uncertainties above this count for more, up to twice as much.
const SMALL_DOUBT: f64 = 0.02;
const FEWEST_TRIALS: u32 = 3;
/// One window in forty is always a pause, so that the evidence stays fresh.
const HIGHEST_DUTY: f64 = 0.975;
/// More windows are pauses while the uncertainty is above this. Otherwise it would take up the whole budget, and leave
/// none to try soaking.
const SETTLED_DOUBT: f64 = 0.012;
const UNSETTLED_DUTY: f64 = 0.8;
/// Work that could run for less of the time than this is better off on another node.
const LOWEST_DUTY: f64 = 0.05;
/// This duty applies while an alarm is checked, and brings the next pause within two windows.
const CHECKING_DUTY: f64 = 0.6;
/// Stopped borrowers are tried again after this many windows. Each setback doubles the wait.
const COOL_OFF_WINDOWS: u32 = 200;
const MOST_SETBACKS: u32 = 3;
/// The clocks of a job's nodes and of the operator may differ by this much.
const CLOCK_SKEW: Duration = Duration::from_secs(10);

/// Returns how many cores are lent while their cost is not measured: a quarter of the surplus, or four if that is more.
pub fn cautious_cores(surplus_cores: usize) -> usize {
    (surplus_cores / 4).max(4).min(surplus_cores)
}

/// A level sums up a regime in one word. The numbers are those of the metric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Offline work fills the gaps on training's cores for some of the time.
    Soak = 0,
    /// Offline work keeps to the offline zone.
    #[default]
    Apart = 1,
    NoOffline = 4,
    /// Online replicas are held back.
    OnlineFloors = 5,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// The first trials are still being run.
    Trying,
    /// The job has been slower than the evidence explains, so pauses come sooner.
    Checking,
    #[default]
    Holding,
}

/// Both limits are shares of a node's cores.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OnlineLimit {
    /// Online replicas are known to be within budget up to this. They may always have the cautious share.
    pub earned: f64,
    /// The limit is set once online replicas are found to be over budget, and they may then have no more.
    pub most: Option<f64>,
}

impl OnlineLimit {
    pub fn cores(&self, node_cores: usize, surplus_cores: usize) -> usize {
        let of_node = |share: f64| (share * node_cores as f64).round() as usize;
        let allowed = of_node(self.earned).max(cautious_cores(surplus_cores));
        allowed.min(self.most.map_or(usize::MAX, of_node)).min(surplus_cores)
    }

    fn min(self, other: Self) -> Self {
        Self { earned: self.earned.min(other.earned), most: self.most.into_iter().chain(other.most).reduce(f64::min) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Regime {
    /// The job's windows have this length. It is `None` until a signal is found, and offline work is then never paused.
    pub window: Option<Duration>,
    /// The job is not measured while no node has a steady signal. Only the cautious share is then lent.
    pub is_measured: bool,
    pub dose: Dose,
    pub online: OnlineLimit,
    pub phase: Phase,
    /// Borrowers were last stopped, or tried again, at this time.
    pub since: Duration,
    pub setbacks: u32,
}

impl Default for Regime {
    fn default() -> Self {
        Self {
            window: None,
            is_measured: false,
            dose: Dose { duty: 1.0, soak: 0.0 },
            online: OnlineLimit::default(),
            phase: Phase::Holding,
            since: Duration::ZERO,
            setbacks: 0,
        }
    }
}

/// A restraint combines the regimes of all of a node's jobs into the limits on its borrowers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Restraint {
    pub level: Level,
    /// The reach says where offline work may run at this moment.
    pub reach: Reach,
    /// The node is cautious if it has no job, or if some job's progress is not measured.
    pub is_cautious: bool,
    pub online: OnlineLimit,
}

impl Restraint {
    pub fn of(regimes: &[Regime], now: Duration) -> Self {
        let reach = |regime: &Regime| match regime.window {
            Some(window) => regime.dose.reach_at(now, window),
            None if regime.dose == Dose::NONE => Reach::Paused,
            None => Reach::Apart,
        };
        Self {
            level: regimes.iter().map(Regime::level).max().unwrap_or_default(),
            reach: regimes.iter().map(reach).min().unwrap_or_default(),
            is_cautious: regimes.is_empty() || regimes.iter().any(|regime| !regime.is_measured),
            online: regimes.iter().map(|regime| regime.online).reduce(OnlineLimit::min).unwrap_or_default(),
        }
    }
}

impl Regime {
    pub fn level(&self) -> Level {
        match self.dose {
            Dose::NONE if self.online.most.is_some() => Level::OnlineFloors,
            Dose::NONE => Level::NoOffline,
            Dose { soak: 0.0, .. } => Level::Apart,
            _ => Level::Soak,
        }
    }

    /// Adds what the nodes have seen to the evidence, and returns the regime that it supports.
    pub fn next(self, now: Duration, budget: f64, evidence: &mut Evidence, nodes: &[Observations]) -> Self {
        // A clock that was set back would otherwise hide every new window.
        if evidence.until > now + CLOCK_SKEW {
            evidence.until = now;
        }
        self.window.inspect(|length| evidence.absorb(nodes, *length));
        let Some(step) = nodes.iter().filter_map(|node| node.signal).map(|(_, step)| step).min() else {
            let has_learned = evidence.trials > 0 || self.dose == Dose::NONE || self.online.most.is_some();
            return if has_learned { self.unmeasured() } else { Self::default() };
        };
        let window = length_for(step, self.window);
        let mut next = Self { window: Some(window), is_measured: true, since: self.since.min(now), ..self };
        let cool_off = window * (COOL_OFF_WINDOWS << self.setbacks.saturating_sub(1).min(MOST_SETBACKS));
        if self.is_holding_back() && now - next.since >= cool_off {
            if self.online.most.is_some() {
                evidence.forget_online();
            }
            if self.dose == Dose::NONE {
                evidence.forget_offline();
            }
            next = Self { dose: Self::default().dose, online: OnlineLimit::default(), since: now, ..next };
        }
        let was_holding_back = next.is_holding_back();
        next.online = online_limit(evidence, budget, next.online);
        next.dose = next.dose_for(evidence, budget);
        next.phase = match evidence.trials {
            _ if next.dose == Dose::NONE => Phase::Holding,
            _ if evidence.is_alarmed() => Phase::Checking,
            ..FEWEST_TRIALS => Phase::Trying,
            _ => Phase::Holding,
        };
        if next.is_holding_back() && !was_holding_back {
            next.since = now;
            next.setbacks = self.setbacks.saturating_add(1);
        }
        next
    }

    /// Returns the regime for a job without a signal. Nothing soaks and no more than the cautious share is lent, but
    /// what was found to harm training stays as limited as it was.
    pub fn unmeasured(self) -> Self {
        let online = OnlineLimit { earned: 0.0, ..self.online };
        Self { is_measured: false, dose: Dose { soak: 0.0, ..self.dose }, online, phase: Phase::Holding, ..self }
    }

    /// Returns the stricter of each of the two regimes' limits, with this one's windows.
    pub fn min(self, other: Self) -> Self {
        let is_measured = self.is_measured && other.is_measured;
        Self { is_measured, dose: self.dose.min(other.dose), online: self.online.min(other.online), ..self }
    }

    /// Returns what borrowers cost the job under this regime, or `None` while there is too little evidence. Online
    /// replicas are included if [`Self::covers_online`].
    pub fn slowdown(&self, evidence: &Evidence) -> Option<Estimate> {
        let has_offline = evidence.trials >= FEWEST_TRIALS || self.dose == Dose::NONE;
        let has_online = Self::covers_online(evidence) && evidence.online >= 0.25;
        let online = if Self::covers_online(evidence) { evidence.online_load() } else { Load::default() };
        let load = if has_offline { mean_load(self.dose, evidence, online) } else { online };
        (self.is_measured && (has_offline || (has_online && evidence.trials == 0))).then(|| evidence.cost(load))
    }

    /// Returns false while online replicas have a load that has not varied enough to tell its cost.
    pub fn covers_online(evidence: &Evidence) -> bool {
        evidence.cost(evidence.online_load()).deviation <= 1.5 * SMALL_DOUBT
    }

    /// Returns true if the evidence shows this regime to be over the budget, however few trials it has.
    pub fn is_over(&self, evidence: &Evidence, budget: f64) -> bool {
        evidence.cost(mean_load(self.dose, evidence, evidence.online_load())).lower_bound() > budget
    }

    fn is_holding_back(&self) -> bool {
        self.dose == Dose::NONE || self.online.most.is_some()
    }

    /// Returns the dose of offline work that fits the budget that online replicas leave.
    fn dose_for(&self, evidence: &Evidence, budget: f64) -> Dose {
        let online = evidence.cost(evidence.online_load());
        let of_online = online.mean.max(0.0) + online.deviation.min(budget / 2.0);
        // Only a cost that is certain may take the last of the budget, or the trials would end.
        let left = (budget - of_online).max(if online.lower_bound() > budget / 2.0 { 0.0 } else { budget / 4.0 });
        let least_doubt = FIRST_DOUBT / 3f64.powi(evidence.trials.min(9) as i32);
        let while_running = |dose: Dose| {
            let always = Dose { duty: 1.0, soak: if dose.duty > 0.0 { dose.soak / dose.duty } else { 0.0 } };
            evidence.cost(mean_load(always, evidence, Load::default()))
        };
        let price = |dose: Dose| dose.duty * price(while_running(dose), least_doubt);
        let gain = |dose: Dose| dose.gain(evidence.apart_yield);

        let duty = match () {
            () if evidence.is_alarmed() => CHECKING_DUTY,
            () if while_running(self.dose).deviation > SETTLED_DOUBT && self.dose.soak < self.dose.duty => {
                UNSETTLED_DUTY
            }
            () => HIGHEST_DUTY,
        };
        // Training's own cores come last, unless there is little else. A few gaps are not worth the risk.
        let may_soak = evidence.apart_yield < if evidence.trials >= FEWEST_TRIALS { 0.95 } else { 0.15 };
        let most = Dose { duty, soak: if may_soak { duty } else { 0.0 } };
        let best = Dose::best(most, evidence.apart_yield, |dose| price(dose) <= left * AIM);

        let is_gross = while_running(best).lower_bound() * LOWEST_DUTY > budget;
        let still_fits = self.dose.min(most) == self.dose && price(self.dose) <= left;
        match () {
            () if self.dose == Dose::NONE || is_gross => Dose::NONE,
            () if still_fits && gain(best) <= gain(self.dose) * WORTHWHILE_GAIN && best != most => self.dose,
            () => best,
        }
    }
}

/// Returns the load of an average window at this dose, beside this online load.
fn mean_load(Dose { duty, soak }: Dose, evidence: &Evidence, online: Load) -> Load {
    let offline_cpus = (duty - soak) * evidence.apart_cpus + soak * evidence.soak_cpus.max(evidence.apart_cpus);
    Load { offline: duty, soak, offline_cpus, ..online }
}

/// Returns the cost to plan with. Training comes first, so uncertainty counts as cost, and counts twice if it is large.
fn price(cost: Estimate, least_doubt: f64) -> f64 {
    let doubt = cost.deviation.max(least_doubt);
    cost.mean.max(0.0) + doubt * (doubt / SMALL_DOUBT).clamp(1.0, 2.0)
}

/// Returns the new limit on online replicas. A limit that was imposed can only tighten, until its cool-off ends.
fn online_limit(evidence: &Evidence, budget: f64, current: OnlineLimit) -> OnlineLimit {
    const SHARES: [f64; 10] = [0.01, 0.03, 0.06, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 1.0];
    let cost = |online_cpus| evidence.cost(Load { online: 1.0, online_cpus, ..Load::default() });
    let largest = |fits: &dyn Fn(Estimate) -> bool| SHARES.into_iter().rfind(|it| fits(cost(*it))).unwrap_or(0.0);
    // If the cost is not proportional to the load, it is still over budget after a cut. A further cut needs more proof.
    let now = evidence.cost(evidence.online_load());
    let least = if current.most.is_some() { now.lower_bound() } else { now.mean - now.deviation };
    let most = (least > budget).then(|| (evidence.online_cpus * budget * AIM / now.mean * 1e3).floor() / 1e3);
    // What has been earned is kept until it is in real doubt, so that replicas do not come and go with the noise.
    let kept = current.earned.min(largest(&|cost| cost.mean + cost.deviation / 2.0 <= budget));
    let earned = largest(&|cost| price(cost, 0.0) <= budget).max(kept);
    OnlineLimit { earned, most }.min(OnlineLimit { earned, most: current.most })
}
