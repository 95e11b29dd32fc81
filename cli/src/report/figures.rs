//! The figures of a report. One that is not known, or that lacks a price, is `None` and never zero.

use serde::Serialize;

/// These figures belong to nodes, so they cover the whole cluster even when a namespace is chosen.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Cluster {
    pub surplus_core_hours: Option<f64>,
    pub would_lend_core_hours: Option<f64>,
    /// This is an upper bound, since nothing shows that there would have been work for those cores.
    pub would_lend_worth: Option<f64>,
    pub all_gpus_kwh: Option<f64>,
    pub all_gpus_energy_cost: Option<f64>,
    pub all_gpus_co2_kg: Option<f64>,
}

/// Holds what a service, a namespace or all of them used and produced. Cores and rows are known only by namespace.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Usage {
    pub online_core_hours: Option<f64>,
    pub offline_core_hours: Option<f64>,
    pub used_core_hours: Option<f64>,
    pub used_cores_worth: Option<f64>,
    pub lent_core_requests: Option<f64>,
    pub rows: Option<f64>,
    pub gpu_hours: Option<f64>,
    pub gpu_hours_cost: Option<f64>,
    pub gpu_requests: Option<f64>,
    pub gpu_output_tokens: Option<f64>,
    pub gpu_kwh: Option<f64>,
    pub energy_cost: Option<f64>,
    pub co2_kg: Option<f64>,
    pub modelled_saving_kwh: Option<f64>,
    pub modelled_saving_money: Option<f64>,
    pub modelled_saving_co2_kg: Option<f64>,
    /// Services in Observe mode would have saved this much under Enforce.
    pub would_save_kwh: Option<f64>,
    pub would_save_money: Option<f64>,
    pub would_save_co2_kg: Option<f64>,
    pub governed_window_kwh: Option<f64>,
    pub stock_window_kwh: Option<f64>,
    pub measured_saving_percent: Option<f64>,
}

/// Holds what a namespace's training jobs gave, and what it cost them.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Lender {
    pub credited_core_hours: Option<f64>,
    pub credit: Option<f64>,
    pub would_lend_core_hours: Option<f64>,
    pub gpu_hours: Option<f64>,
    /// The slowdown was known for this many of those hours, and the loss covers only them.
    pub measured_gpu_hours: Option<f64>,
    /// Noise can make the loss negative.
    pub lost_gpu_hours: Option<f64>,
    pub lost_gpu_hours_margin: Option<f64>,
    pub cost: Option<f64>,
}

/// Holds a training job's means over the period.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Job {
    pub slowdown_percent: Option<f64>,
    pub margin_percent: Option<f64>,
    pub budget_percent: Option<f64>,
}
