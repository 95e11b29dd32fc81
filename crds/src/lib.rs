//! Gleaner's API, `gleaner.dev/v1alpha1`. The CRD manifests are generated from these types.

// Clippy takes the printer columns of a kind for one attribute given twice.
#![allow(clippy::duplicated_attributes)]

mod backends;
mod conditions;
mod config;
mod energy;
mod gpu_plan;
mod gpu_serving;
mod guard;
mod inference;
pub mod manifests;
mod model_profile;
pub mod names;
mod node_plan;
mod offline;
mod online;
pub mod openshift;
mod power_budget;
pub mod presets;
pub mod reader;
mod reference;
mod rollout;
mod samples;
mod scalars;
mod scheduled;
mod selector;
mod token_profile;
mod training;
pub mod yaml;

pub use backends::*;
pub use conditions::*;
pub use config::*;
pub use energy::*;
pub use gpu_plan::*;
pub use gpu_serving::*;
pub use guard::*;
pub use inference::*;
pub use model_profile::*;
pub use node_plan::*;
pub use offline::*;
pub use online::*;
pub use power_budget::*;
pub use rollout::*;
pub use samples::*;
pub use scalars::*;
pub use scheduled::*;
pub use selector::*;
pub use token_profile::*;
pub use training::*;

const METRIC_NAME: &str = "^[a-zA-Z_:][a-zA-Z0-9_:]*$";
const URL_PATH: &str = "^/[-a-zA-Z0-9._~/]*$";

fn one() -> i32 {
    1
}

fn metrics_path() -> String {
    "/metrics".into()
}
