//! The cores agent's metrics. No label names a pod, so the series do not churn with them.

use std::time::Duration;

use gleaner_crds::Mode;
use gleaner_policy::cores::topology::Topology;
use gleaner_telemetry::Component;
use prometheus::{Counter, CounterVec, Gauge, GaugeVec};

use super::{State, accounts::Accounts};

pub(super) struct Metrics {
    zone_cores: GaugeVec,
    surplus: CounterVec,
    accounts: Accounts,
    training_demand: Gauge,
    rank_used: GaugeVec,
    rank_waiting: GaugeVec,
    free_memory: Gauge,
    repairs: Counter,
    paused: Counter,
    component: Component,
    /// The last state that was counted had this uptime.
    counted_until: Duration,
}

impl Metrics {
    pub fn new(component: &Component) -> Self {
        let counter = |name, help| component.plain_counter(name, help);
        let surplus = "Core-time that training did not need. In Observe, none of it was lent.";
        let demand = "Training's recent peak of use plus waiting.";
        let of_ranks = |name, help| component.gauge(name, help, &["training_namespace", "training_job", "cpus"]);
        Self {
            zone_cores: component.gauge("gleaner_zone_cores", "Physical cores in each zone.", &["zone"]),
            surplus: component.counter("gleaner_surplus_core_seconds_total", surplus, &["mode"]),
            accounts: Accounts::new(component),
            training_demand: component.plain_gauge("gleaner_training_demand_cpus", demand),
            rank_used: of_ranks("gleaner_rank_used_cpus", "The use of a job's threads that share an affinity mask."),
            rank_waiting: of_ranks(
                "gleaner_rank_waiting_cpus",
                "How many of those threads wait for a CPU, on average.",
            ),
            free_memory: component
                .plain_gauge("gleaner_lendable_memory_bytes", "The memory that is left for new borrowers."),
            repairs: counter("gleaner_cgroup_repairs_total", "Cpusets that another program overwrote."),
            paused: counter("gleaner_offline_paused_seconds_total", "Time for which the guard paused offline work."),
            component: component.clone(),
            counted_until: Duration::ZERO,
        }
    }

    pub fn update(&mut self, state: &State, topology: &Topology) {
        let partition = &state.report.partition;
        // A state's CPU times are as old as it is, so they are set against its own clock.
        let since = std::mem::replace(&mut self.counted_until, state.uptime);
        let seconds = state.uptime.saturating_sub(since).as_secs_f64();
        for (zone, cpus) in
            [("training", partition.training), ("online", partition.online), ("offline", partition.offline)]
        {
            self.zone_cores.with_label_values(&[zone]).set(topology.count_cores(cpus) as f64);
        }
        for (mode, label) in [(Mode::Enforce, "Enforce"), (Mode::Observe, "Observe")] {
            let cores = if mode == state.planned.spec.cores.mode { state.surplus_cores(topology) } else { 0 };
            self.surplus.with_label_values(&[label]).inc_by(cores as f64 * seconds);
        }
        self.accounts.enter(state, topology, seconds);
        self.training_demand.set(state.report.training_demand_cpus);
        self.free_memory.set(state.report.free_memory as f64);
        self.component.between_scrapes(|| self.set_ranks(state));
        for (counter, total) in [(&self.repairs, state.repairs as f64), (&self.paused, state.paused.as_secs_f64())] {
            counter.inc_by((total - counter.get()).max(0.0));
        }
    }

    fn set_ranks(&self, state: &State) {
        self.rank_used.reset();
        self.rank_waiting.reset();
        for job in &state.planned.spec.cores.jobs {
            let (namespace, name) = job.name.split_once('/').unwrap_or_default();
            for rank in state.samples.jobs.get(&job.uid).into_iter().flat_map(|samples| &samples.ranks) {
                self.rank_used.with_label_values(&[namespace, name, &rank.cpus]).set(rank.used_cpus);
                self.rank_waiting.with_label_values(&[namespace, name, &rank.cpus]).set(rank.waiting_cpus);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::feeds::Planned;

    #[test]
    fn core_time_is_counted_between_states_whenever_they_are_read() {
        let topology = Topology::regular(1, 4, 1);
        let mut planned = Planned::default();
        planned.spec.cores.mode = Mode::Observe;
        let mut state = State { planned: Arc::new(planned), ..State::default() };
        state.report.partition.offline = topology.cpus();
        let mut metrics = Metrics::new(&Component::default());
        let totals = [750, 750, 2000].map(|millis| {
            state.uptime = Duration::from_millis(millis);
            metrics.update(&state, &topology);
            metrics.surplus.with_label_values(&["Observe"]).get()
        });
        assert_eq!(totals, [3.0, 3.0, 8.0]);
    }
}
