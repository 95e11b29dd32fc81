//! Turns figures into money and CO2. There are no default prices, since any would be wrong for most clusters.

use clap::Args;
use serde::Serialize;

use super::{Report, figures::Usage};

#[derive(Args, Clone, Default, Serialize)]
#[command(next_help_heading = "Prices")]
#[serde(rename_all = "camelCase")]
pub(super) struct Prices {
    /// What a kWh costs you
    #[arg(long = "price-per-kwh", value_name = "PRICE", value_parser = amount, allow_negative_numbers = true)]
    pub per_kwh: Option<f64>,
    /// What an hour of a physical core would cost you elsewhere. That is two vCPUs on most clouds
    #[arg(long = "price-per-core-hour", value_name = "PRICE", value_parser = amount, allow_negative_numbers = true)]
    pub per_core_hour: Option<f64>,
    /// What an hour of a GPU costs you
    #[arg(long = "price-per-gpu-hour", value_name = "PRICE", value_parser = amount, allow_negative_numbers = true)]
    pub per_gpu_hour: Option<f64>,
    /// Your electricity's carbon intensity
    #[arg(long, value_name = "GRAMS", value_parser = amount, allow_negative_numbers = true)]
    pub co2_grams_per_kwh: Option<f64>,
    /// The prices' currency, such as EUR. It is only a label
    #[arg(long)]
    pub currency: Option<String>,
}

fn amount(text: &str) -> Result<f64, &'static str> {
    let amount = text.parse().ok().filter(|amount| (0.0..1e15).contains(amount));
    amount.ok_or("give a plain number that is not negative, such as 0.25")
}

impl Prices {
    pub fn apply_to(&self, report: &mut Report) {
        report.prices = self.clone();
        let cluster = &mut report.cluster;
        cluster.would_lend_worth = times(cluster.would_lend_core_hours, self.per_core_hour);
        cluster.all_gpus_energy_cost = times(cluster.all_gpus_kwh, self.per_kwh);
        cluster.all_gpus_co2_kg = self.co2_kg(cluster.all_gpus_kwh);
        let usages = report.namespaces.values_mut().chain(report.services.values_mut()).chain([&mut report.total]);
        usages.for_each(|usage| self.apply_to_usage(usage));
        for lender in report.lenders.values_mut() {
            lender.credit = times(lender.credited_core_hours, self.per_core_hour);
            lender.cost = times(lender.lost_gpu_hours.map(|hours| hours.max(0.0)), self.per_gpu_hour);
        }
    }

    fn apply_to_usage(&self, usage: &mut Usage) {
        // A core that was granted and left idle has replaced nothing.
        usage.used_cores_worth = times(usage.used_core_hours, self.per_core_hour);
        usage.gpu_hours_cost = times(usage.gpu_hours, self.per_gpu_hour);
        usage.energy_cost = times(usage.gpu_kwh, self.per_kwh);
        usage.co2_kg = self.co2_kg(usage.gpu_kwh);
        usage.modelled_saving_money = times(usage.modelled_saving_kwh, self.per_kwh);
        usage.modelled_saving_co2_kg = self.co2_kg(usage.modelled_saving_kwh);
        usage.would_save_money = times(usage.would_save_kwh, self.per_kwh);
        usage.would_save_co2_kg = self.co2_kg(usage.would_save_kwh);
    }

    fn co2_kg(&self, kwh: Option<f64>) -> Option<f64> {
        times(kwh, self.co2_grams_per_kwh).map(|grams| grams / 1e3)
    }
}

fn times(amount: Option<f64>, price: Option<f64>) -> Option<f64> {
    Some(amount? * price?)
}
