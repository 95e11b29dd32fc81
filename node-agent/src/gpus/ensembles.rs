//! Which of Triton's models are steps of an ensemble. Its metrics count a request at the ensemble and at every step.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use gleaner_crds::{PlannedGpuServer, presets::TRITON};
use gleaner_node::gpus::Fault;
use gleaner_telemetry::scrape::{Error, Page, Scraper};
use serde_json::Value;

use super::load::{address, no_metrics};

/// A model can be reloaded as an ensemble, or finish loading, with no change in the page's series.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Ensembles {
    /// The steps are those of these models.
    models: BTreeSet<String>,
    steps: Vec<String>,
    asked_at: Option<Instant>,
}

impl Ensembles {
    pub async fn steps(
        &mut self,
        scraper: &Scraper,
        server: &PlannedGpuServer,
        page: &Page,
    ) -> Result<&[String], Fault> {
        let models = page.label_values(TRITON.requests, "model");
        if models.len() < 2 || server.metrics.labels.contains_key("model") {
            return Ok(&[]);
        }
        if models != self.models || self.asked_at.is_none_or(|at| at.elapsed() > ASK_AGAIN_AFTER) {
            let unknown = |why: String| {
                no_metrics(format!(
                    "cannot ask Triton which of its models are ensembles: {why}; name one in gpu.metrics.labels"
                ))
            };
            let address =
                address(server, server.triton_port).map_err(|_| unknown("its HTTP port is not known".into()))?;
            let mut steps = Vec::new();
            for model in &models {
                match scraper.scrape(address, &config_path(model)).await {
                    Ok(config) => steps.extend(steps_of(&config.0).map_err(|error| unknown(error.to_string()))?),
                    // A model that is loading or has been unloaded has series, and no configuration.
                    Err(Error::Status(status)) if status == 400 || status == 404 => {}
                    Err(error) => return Err(unknown(error.to_string())),
                }
            }
            *self = Self { models, steps, asked_at: Some(Instant::now()) };
        }
        Ok(&self.steps)
    }
}

/// Every byte but a letter or a digit is escaped, so that a model's name stays one segment of the path.
fn config_path(model: &str) -> String {
    let escape = |byte: u8| if byte.is_ascii_alphanumeric() { char::from(byte).into() } else { format!("%{byte:02X}") };
    format!("/v2/models/{}/config", model.bytes().map(escape).collect::<String>())
}

fn steps_of(config: &str) -> serde_json::Result<Vec<String>> {
    let config: Value = serde_json::from_str(config)?;
    let steps = config["ensemble_scheduling"]["step"].as_array().into_iter().flatten();
    Ok(steps.filter_map(|step| step["model_name"].as_str().map(Into::into)).collect())
}

#[test]
fn an_ensemble_names_its_steps_and_a_name_stays_a_name() {
    let ensemble = r#"{"name": "e", "ensemble_scheduling": {"step": [{"model_name": "pre"}, {"model_name": "net"}]}}"#;
    assert_eq!(steps_of(ensemble).unwrap(), ["pre", "net"]);
    assert_eq!(steps_of(r#"{"name": "net"}"#).unwrap(), [""; 0]);
    assert_eq!(config_path("a/../b?"), "/v2/models/a%2F%2E%2E%2Fb%3F/config");
}
