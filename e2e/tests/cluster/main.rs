//! End-to-end tests. They share one lab, so `make test-lab` runs them one at a time.
//!
//! They run in the order of their names, and are numbered so that the one that ends a journey comes last.

mod commands;
mod cores;
mod gpus;
mod guard;
mod journey;
mod lifecycle;
mod monitoring;
mod ranks;
mod repairs;

mod with_the_none_policy_in_an_open_namespace {
    use anyhow::Result;
    use gleaner_e2e::{cluster::kubectl, prometheus::Prometheus};

    use crate::{gpus, guard, journey::Setting::Open, lifecycle, monitoring};

    #[test]
    fn step_1_cores_are_lent_and_every_component_answers() -> Result<()> {
        Open.test(|namespace, _| lifecycle::every_component_serves_its_endpoints(namespace))
    }

    #[test]
    fn step_2_prometheus_sees_the_clocks_and_the_guard() -> Result<()> {
        Open.test(|namespace, lending| {
            let prometheus = Prometheus::start()?;
            monitoring::set_a_generous_power_budget()?;
            gpus::the_clock_follows_the_load(namespace)?;
            monitoring::observe_a_service_for_a_while(namespace, &prometheus)?;
            guard::measures_a_job_by_its_counter(namespace, lending, &prometheus)?;
            monitoring::every_dashboard_query_has_data(namespace, &prometheus)?;
            monitoring::the_alerts_see_their_series_and_none_fires(&prometheus)?;
            monitoring::the_report_sums_it_up(namespace)?;
            kubectl("delete gleanerconfig default").map(drop)
        })
    }

    #[test]
    fn step_3_the_watchdogs_act_when_the_agents_are_killed() -> Result<()> {
        Open.test(|_, lending| lifecycle::the_watchdogs_throttle_borrowers_and_reset_clocks(lending, "KILL"))
    }

    #[test]
    fn step_4_components_stop_cleanly() -> Result<()> {
        Open.test(|namespace, lending| lifecycle::components_stop_cleanly_on_sigterm(namespace, lending))
    }

    #[test]
    fn step_5_uninstalling_restores_the_node() -> Result<()> {
        Open.last_test(|namespace, lending| {
            lifecycle::uninstalling_drains_borrowers_and_resets_clocks(namespace, lending)
        })
    }
}

mod with_the_static_policy_in_a_restricted_namespace {
    use anyhow::Result;
    use gleaner_e2e::client::Load;

    use crate::{commands, gpus, journey::Setting::Restricted, lifecycle, repairs};

    #[test]
    fn step_1_cores_are_lent_and_every_component_answers() -> Result<()> {
        Restricted.test(|namespace, _| lifecycle::every_component_serves_its_endpoints(namespace))
    }

    #[test]
    fn step_2_the_commands_show_what_is_in_force() -> Result<()> {
        Restricted.test(|namespace, _| {
            gpus::the_clock_comes_to(namespace, Load::Low, gpus::LOW_MHZ)?;
            commands::top_and_explain_show_what_is_in_force(namespace)?;
            commands::doctor_finds_what_is_wrong_and_sees_it_mended(namespace)
        })
    }

    #[test]
    fn step_3_the_watchdogs_act_when_the_agents_are_killed() -> Result<()> {
        Restricted.test(|_, lending| lifecycle::the_watchdogs_throttle_borrowers_and_reset_clocks(lending, "KILL"))
    }

    #[test]
    fn step_4_cpusets_are_repaired_after_systemd_and_the_kubelet() -> Result<()> {
        Restricted.test(|_, lending| {
            repairs::after_systemd_reloads(lending)?;
            repairs::after_the_kubelet_restarts(lending)
        })
    }

    #[test]
    fn step_5_the_watchdogs_act_when_the_agents_hang() -> Result<()> {
        Restricted.test(|_, lending| lifecycle::the_watchdogs_throttle_borrowers_and_reset_clocks(lending, "STOP"))
    }

    /// No test can follow the exclusive pod, since the kubelet takes its time to put that CPU back in the shared pool.
    #[test]
    fn step_6_an_exclusive_pod_gets_its_cpu_and_uninstalling_restores_the_node() -> Result<()> {
        Restricted.last_test(|namespace, lending| {
            repairs::after_a_new_exclusive_pod(namespace, lending)?;
            lifecycle::uninstalling_drains_borrowers_and_resets_clocks(namespace, lending)
        })
    }
}
