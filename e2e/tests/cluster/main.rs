//! End-to-end tests. They share one lab, so `make test-lab` runs them one at a time.

mod api;
mod commands;
mod cores;
mod docs;
mod gpus;
mod guard;
mod lifecycle;
mod monitoring;
mod ranks;
mod repairs;

use anyhow::Result;
use gleaner_e2e::{
    cluster::{self, Namespace, Tidy, kubectl},
    lending::Trainer,
    node,
    prometheus::Prometheus,
    repository,
};

const RESTRICTIONS: &str = "
apiVersion: v1
kind: ResourceQuota
metadata: {name: compute}
spec:
  hard: {requests.cpu: 8, limits.cpu: 32, requests.memory: 4Gi, limits.memory: 4Gi}
---
apiVersion: v1
kind: LimitRange
metadata: {name: defaults}
spec:
  limits:
    - type: Container
      min: {cpu: 20m, memory: 16Mi}
      default: {cpu: 500m, memory: 128Mi}
      defaultRequest: {cpu: 50m, memory: 64Mi}
";

#[test]
fn with_the_none_policy_in_an_open_namespace() -> Result<()> {
    journey("none", "open", |namespace| {
        docs::every_manifest_is_accepted(namespace, &repository())?;
        let trainer = cores::train_from_a_template(namespace)?;
        Ok((trainer, "BestEffort"))
    })
}

#[test]
fn with_the_static_policy_in_a_restricted_namespace() -> Result<()> {
    journey("static", "restricted", |namespace| {
        kubectl("label namespace restricted pod-security.kubernetes.io/enforce=restricted")?;
        namespace.apply(RESTRICTIONS)?;
        let trainer = cores::adopt_a_running_trainer(namespace)?;
        Ok((trainer, "Burstable"))
    })
}

/// From `helm install` to `helm uninstall`. `set_up` gives the trainer, and the borrowers' QoS class.
fn journey(policy: &str, name: &'static str, set_up: fn(Namespace) -> Result<(Trainer, &'static str)>) -> Result<()> {
    node::set_cpu_policy(policy)?;
    cluster::install()?;
    let namespace = Namespace::create(name)?;
    let mut tidy = Tidy { namespace, has_passed: false };
    let (trainer, qos_class) = set_up(namespace)?;
    assert_eq!(trainer.own_cpus.len(), if policy == "static" { 6 } else { 8 });

    cores::surplus_appears_in_allocatable()?;
    namespace.apply_example("gpu-service")?;
    let replica = cores::online_inference_answers_from_dedicated_cores(namespace, &trainer, qos_class)?;
    cores::offline_inference_completes_on_the_rest(namespace, &replica)?;
    let mut lending = cores::training_takes_its_cores_back_and_lends_them_again(namespace, trainer, replica)?;
    gpus::the_service_lands_on_the_efficient_gpu(namespace)?;
    // The slow checks each run in one journey.
    if policy == "static" {
        gpus::the_clock_follows_the_load(namespace)?;
        commands::top_and_explain_show_what_is_in_force(namespace)?;
        commands::doctor_finds_what_is_wrong_and_sees_it_mended(namespace)?;
    } else {
        let prometheus = Prometheus::start()?;
        gpus::the_clock_follows_the_load(namespace)?;
        monitoring::observe_a_service_for_a_while(namespace, &prometheus)?;
        guard::measures_a_job_by_its_counter(namespace, &mut lending, &prometheus)?;
        monitoring::every_dashboard_query_has_data(namespace, &prometheus)?;
        monitoring::the_alerts_see_their_series_and_none_fires(&prometheus)?;
        monitoring::the_report_sums_it_up(namespace)?;
    }

    lifecycle::every_component_serves_its_endpoints(namespace)?;
    lifecycle::the_watchdogs_throttle_borrowers_and_reset_clocks(&lending, "KILL")?;
    if policy == "static" {
        repairs::after_systemd_reloads(&lending)?;
        repairs::after_the_kubelet_restarts(&lending)?;
        lifecycle::the_watchdogs_throttle_borrowers_and_reset_clocks(&lending, "STOP")?;
        // Last, since the kubelet takes its time to put that CPU back in the shared pool.
        repairs::after_a_new_exclusive_pod(namespace, &lending)?;
    } else {
        lifecycle::components_stop_cleanly_on_sigterm(namespace, &lending)?;
    }
    lifecycle::uninstalling_drains_borrowers_and_resets_clocks(namespace, &lending)?;
    tidy.has_passed = true;
    Ok(())
}
